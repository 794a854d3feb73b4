"""Callbacks that fan out, outlive their run, or return what cannot be stored."""

import asyncio
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest

from loopwarden import Controller, State, open_store
from loopwarden.testing import ManualClock
from tests.support.processes import until


@pytest.mark.parametrize("durable", [False, True])
def test_calls_that_fan_out_wait_for_each_others_holds_and_none_is_repeated(durable, home):
    loop, sent = Controller(10, home=home if durable else None), []

    async def call(ctx, number):
        async with ctx.reserve(2) as hold:
            sent.append(number)
            await asyncio.sleep(0.01)
            hold.settle("0.25")

    @loop.on_enter_execute
    async def fan_out(ctx):
        await asyncio.gather(*(call(ctx, number) for number in range(8)))

    loop.on_enter_evaluate(lambda: True)
    assert (loop.run().state, loop.result.cost, sorted(sent)) == (State.COMPLETE, 2, list(range(8)))


def test_a_hold_that_cannot_fit_inside_another_stops_the_run(monkeypatch):
    monkeypatch.setattr("loopwarden.controller.money.hold._NESTED_SECONDS", 0)
    loop = Controller(10)

    @loop.on_enter_plan
    def nested(ctx):
        with ctx.reserve(6), ctx.reserve(6):
            pass

    assert (loop.run().stop_reason, loop.result.cost) == ("budget", 6)


@pytest.mark.parametrize("how", ["cancel", "pause"])
@pytest.mark.usefixtures("no_grace")
def test_a_blocking_callback_that_outlives_its_run_gets_no_more_holds(how, home):
    loop, go_on, over, calls = Controller(100, home=home), threading.Event(), threading.Event(), []

    @loop.on_enter_plan
    def plan(ctx):
        try:
            for _ in range(10):
                with ctx.reserve(2) as hold:
                    calls.append(1)
                    getattr(loop, how)()
                    go_on.wait(60)
                    hold.settle(3)
        finally:
            over.set()

    assert loop.run().cost == 2
    go_on.set()
    assert over.wait(60)
    info = open_store(home).run(loop.run_id)
    assert (calls, info.result.cost, info.live) == ([1], 3, False)


def test_a_callback_that_could_not_be_stopped_is_not_entered_again_until_it_ends():
    loop, go_on, log = Controller(max_steps=1), threading.Event(), []

    @loop.on_enter_plan
    def plan():
        log.append("in")
        if len(log) == 1:
            loop.pause()
            go_on.wait(60)
        log.append("out")

    loop.run()
    threading.Timer(0.2, go_on.set).start()
    loop.run()
    assert log == ["in", "out", "in", "out"]


def test_every_evaluator_must_pass():
    loop = Controller(max_steps=2)
    loop.on_enter_evaluate(lambda: "the tests fail")
    loop.on_enter_evaluate(lambda: True)
    assert loop.run().stop_reason == "max_steps"


def test_time_parked_is_not_counted_against_the_timeout():
    clock = ManualClock()
    loop = Controller(timeout="1h", clock=clock)
    loop.on_enter_evaluate(lambda ctx: ctx.cycle == 2 or not ctx.ask("Go on?"))
    loop.run()
    clock.advance(86400)
    loop.approve()
    assert loop.run().state is State.COMPLETE


def test_a_cancel_that_comes_while_the_run_parks_is_not_lost(home):
    loop = Controller(100, home=home)
    loop.on_enter_plan(lambda ctx: ctx.spend(96))
    loop.on_phase_change(lambda _, target: target is State.COOLDOWN and loop.cancel())
    assert loop.run().stop_reason == open_store(home).run(loop.run_id).result.stop_reason == "cancelled"


@dataclass
class Node:
    parent: object = None
    children: list = field(default_factory=list)


def test_recording_a_result_neither_uses_it_up_nor_follows_its_cycles(home):
    loop, root = Controller(home=home), Node()
    root.children = [Node(root) for _ in range(3)]
    loop.on_enter_plan(lambda: {"tree": root, "items": (n for n in range(3))})
    loop.on_enter_execute(lambda ctx: list(ctx.plan["items"]))
    loop.on_enter_evaluate(lambda: True)
    assert loop.run().content == "[0, 1, 2]"


def test_a_stop_in_a_later_cycle_still_returns_the_last_outcome():
    loop = Controller(3, on_escalate="continue")
    loop.on_enter_plan(lambda ctx: ctx.spend(1))
    loop.on_enter_execute(lambda ctx: f"draft {ctx.cycle}")
    assert (loop.run().stop_reason, loop.result.content) == ("budget", "draft 2")


def test_a_listener_hears_only_what_is_on_record(home):
    loop, behind = Controller(home=home, max_steps=2), []
    loop.on_event(lambda entry: behind.append(entry.seq > open_store(home).run(entry.run_id).seq))
    loop.run()
    assert set(behind) == {False}


def test_a_closing_hook_that_reserves_cannot_keep_the_run_from_ending():
    loop, errors = Controller(1, max_steps=1), []
    loop.on_close(lambda ctx: ctx.reserve(5).__enter__())
    loop.on_error(lambda state, error: errors.append(state))
    assert (loop.run().state, errors) == (State.EXIT, [State.DRAIN])


def test_an_exception_that_is_not_ours_to_handle_leaves_the_run_parked(home):
    loop = Controller(home=home)
    loop.on_enter_evaluate(lambda: pytest.fail("no good"))
    with pytest.raises(pytest.fail.Exception):
        loop.run()
    assert open_store(home).run(loop.run_id).status == "parked"


def test_spend_before_the_start_keeps_the_bounds(home):
    loop = Controller(10, home=home, max_steps=2)
    with loop.context.reserve(2) as hold:
        hold.settle(1)
    assert (loop.run().steps, loop.result.cost) == (2, 1)


def test_a_crash_in_a_hand_driven_callback_is_an_unknown_outcome_too(home):
    program = (
        "import os, sys; from loopwarden import Controller\n"
        "loop = Controller(home=sys.argv[1], run_id='r'); loop.on_enter_execute(lambda: os._exit(7))\n"
        "loop.start(); loop.advance()"
    )
    assert subprocess.run([sys.executable, "-c", program, home]).returncode == 7
    loop = Controller(home=home)
    loop.on_enter_execute(lambda: None)
    assert loop.resume("r").stop_reason == "unknown_outcome"


@pytest.mark.parametrize("call", ["loop.run()", "asyncio.new_event_loop().run_until_complete(cell())"])
def test_ctrl_c_pauses_a_run_in_a_script_or_a_notebook(home, call):
    program = (
        "import asyncio, sys; from loopwarden import Controller\n"
        "loop = Controller(home=sys.argv[1], run_id='r'); loop.on_enter_plan(lambda: asyncio.sleep(600))\n"
        f"async def cell(): loop.run()\n{call}"
    )
    store = open_store(home)
    with subprocess.Popen([sys.executable, "-c", program, home], stderr=subprocess.PIPE) as process:
        until(lambda: store.runs() and store.run("r").result.state is State.PLANNING)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert store.run("r").result.stop_reason == "paused"
