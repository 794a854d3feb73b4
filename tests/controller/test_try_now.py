"""Another process can end a live run's wait."""

import asyncio

from loopwarden import Controller, Reason, open_store
from loopwarden.controller import Wait


def test_a_retry_ends_one_wait_and_does_not_displace_a_pause(home):
    controller, store, tries = Controller(home=home, run_id="r"), open_store(home), []

    @controller.on_enter_execute
    def fail():
        tries.append(len(tries))
        raise Wait(Reason.WAITING_OUT, f"try {len(tries)}", 3600)

    async def waits_after(detail):
        while not any(info.result.detail == detail for info in store.runs()):
            await asyncio.sleep(0.02)

    async def steer():
        running = asyncio.create_task(controller.arun())
        await waits_after("try 1")
        store.request("r", "retry")
        await waits_after("try 2")
        assert store.run("r").request is None
        store.request("r", "pause")
        store.request("r", "retry")
        return await running

    result = asyncio.run(asyncio.wait_for(steer(), 60))
    assert (result.stop_reason, tries) == (Reason.PAUSED, [0, 1])
