"""Many calls at once: how many are in flight, and what a pause or a kill then costs."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

from loopwarden import Agent, State, ToolContext, UsageError, open_store, tool
from tests.controller.test_calls import once
from tests.support.processes import until
from tests.support.provider import Answer, Provider


class Narrow:
    """The script of a server that takes so many calls at once, and refuses any more."""

    def __init__(self, places, seconds=0.02):
        self.places, self.seconds = places, seconds
        self.busy = self.peak = self.refused = 0

    async def __call__(self, seen):
        if self.busy >= self.places:
            self.refused += 1
            return Answer(status=429)
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await asyncio.sleep(self.seconds)
        self.busy -= 1
        return seen.messages[0].text


def gathered(model, calls, **options):
    async def plan(ctx):
        return await asyncio.gather(*(ctx.acall(model, f"q{n}") for n in range(calls)), **options)

    return plan


@pytest.mark.parametrize("calls", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_gathered_calls_shrink_to_what_the_server_takes(calls):
    with Provider(script := Narrow(8), price=(3, 15)) as server:
        controller = once(gathered(server.model(), calls), budget=20, clock=None, cooldown=0.05)
        result = controller.run()
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)
    assert controller.context.plan == [f"q{n}" for n in range(calls)]
    assert 0 < script.refused <= 8 + calls * 0.03


def test_the_limit_grows_back_when_the_server_takes_more():
    script = Narrow(1, seconds=0.005)

    async def plan(ctx):
        await gathered(model, 6)(ctx)
        script.places = 99
        await gathered(model, 130)(ctx)

    with Provider(script) as server:
        model = server.model()
        assert once(plan, max_concurrency=3, clock=None, cooldown=0.02).run().state is State.COMPLETE
    assert script.refused and script.peak == 3


def test_children_share_their_parents_limit_on_calls_in_flight():
    with Provider(script := Narrow(99)) as server:
        child = Agent(server.model(), [])

        async def plan(ctx):
            await asyncio.gather(*(child.arun(f"q{n}", parent=ctx) for n in range(8)))

        assert once(plan, max_concurrency=2).run().state is State.COMPLETE
    assert (server.count, script.peak) == (8, 2)


def test_a_limit_of_no_calls_is_refused():
    with pytest.raises(UsageError, match="max_concurrency must be at least 1"):
        once(print, max_concurrency=0)


def test_an_outage_is_not_tried_by_every_call_in_the_queue():
    with Provider(lambda _: Answer(status=503)) as server:
        result = once(gathered(server.model(), 300), max_concurrency=4, model_retries=2).run()
    assert (result.stop_reason, server.count <= 4 * 3 + 4) == ("outage", True)


@pytest.mark.parametrize(
    ("calls", "swallowing"), [(60, False), (60, True), pytest.param(2000, False, marks=pytest.mark.slow)]
)
def test_after_a_pause_at_any_moment_the_cost_is_the_bill(calls, swallowing, home):
    moment, script = random.Random(calls + swallowing).randrange(calls - 20), Narrow(8)

    def pausing(seen):
        if seen.number == moment:
            controller.pause()
        return script(seen)

    with Provider(pausing, price=(3, 15)) as server:
        plan = gathered(server.model(), calls, return_exceptions=swallowing)
        controller = once(plan, budget=20, home=home, clock=None, cooldown=0.05)
        paused = controller.run()
        assert (paused.stop_reason, paused.cost, paused.cost_uncertain) == ("paused", server.bill, 0)
        assert controller.run().cost == server.bill
    assert controller.context.plan == [f"q{n}" for n in range(calls)]
    assert server.count - script.refused == calls


def test_a_pause_lets_the_calls_of_children_finish(home):
    def script(seen):
        if seen.number == 3:
            controller.pause()
        return Answer("done", latency=0.3)

    with Provider(script, price=(3, 15)) as server:
        child = Agent(server.model(), [])

        async def plan(ctx):
            await asyncio.gather(*(child.arun(f"q{n}", parent=ctx) for n in range(4)))

        controller = once(plan, budget=20, home=home)
        assert (controller.run().stop_reason, controller.result.cost) == ("paused", server.bill)
        assert (controller.run().state, server.count) == (State.COMPLETE, 4)


@pytest.mark.parametrize("ends_the_wait", ["its time", "a cancel"])
def test_a_pause_does_not_wait_for_ever(ends_the_wait, monkeypatch):
    monkeypatch.setenv("LOOPWARDEN_PAUSE_GRACE", "50ms" if ends_the_wait == "its time" else "1h")

    def script(seen):
        controller.pause()
        if ends_the_wait == "a cancel":
            threading.Timer(0.1, controller.cancel).start()
        return Answer("never read", latency=1000)

    with Provider(script) as server:
        controller = once(lambda ctx: ctx.call(server.model(), "hello"), budget=1)
        result = controller.run()
    assert result.stop_reason == ("paused" if ends_the_wait == "its time" else "cancelled")
    assert result.cost == result.cost_uncertain > 0


FAN_OUT = """
import asyncio, signal, sys
from loopwarden import Controller
from loopwarden.models import HttpModel, Price

model = HttpModel("compatible:test", base_url=sys.argv[2], price=Price(3, 15))
controller = Controller(sys.argv[3], home=sys.argv[1], run_id="fan", on_escalate="continue")

async def own(ctx):
    async with ctx.reserve("0.12"):
        print("held", flush=True)
        await asyncio.sleep(600)

@controller.on_enter_plan
async def plan(ctx):
    await asyncio.gather(*(own(ctx) if "own" in sys.argv else ctx.acall(model, f"q{n}") for n in range(200)))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
controller.run()
"""


def fan_out(home, server, *words):
    command = [sys.executable, "-c", FAN_OUT, home, server.url, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.slow
@pytest.mark.parametrize("calls", ["model", "own"])
def test_a_kill_leaves_at_least_half_of_the_budget(home, calls):
    store = open_store(home)
    with Provider(lambda _: Answer("never read", latency=1000)) as server:
        with fan_out(home, server, "1", calls) as process:
            until(lambda: store.runs() and store.run("fan").held > Decimal("0.45"))
            threading.Event().wait(0.5)  # for any hold too many
            process.kill()
        assert Decimal("0.45") < store.run("fan").result.cost <= Decimal("0.5")


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_lets_the_calls_finish_and_a_second_cuts_them(home, presses):
    release = threading.Event()

    async def script(seen):
        while not release.is_set():
            await asyncio.sleep(0.01)
        return "done"

    with Provider(script, price=(3, 15)) as server, fan_out(home, server, "20") as process:
        until(lambda: server.count == 16)
        for _ in range(presses):
            os.kill(process.pid, signal.SIGINT)
            threading.Event().wait(0.5)
        if presses == 1:
            release.set()
        assert b"KeyboardInterrupt" in process.communicate(timeout=40)[1]
    result = open_store(home).run("fan").result
    assert (server.count, result.cost_uncertain > 0) == (16, presses == 2)
    assert result.cost == server.bill or presses == 2


@pytest.mark.parametrize("kind", ["plain", "coroutine", "plain, giving a coroutine"])
def test_map_gives_the_results_in_order_and_keeps_to_the_limit(kind):
    with Provider(script := Narrow(99), price=(3, 15)) as server:
        model = server.model()

        def plan(ctx):
            async def ask(n):
                return await ctx.acall(model, f"q{n}")

            plain = (lambda n: ctx.call(model, f"q{n}")) if kind == "plain" else lambda n: ask(n)
            return ctx.map(ask if kind == "coroutine" else plain, iter(range(20)))

        controller = once(plan, max_concurrency=3, budget=5)
        assert controller.run().cost == server.bill
    assert (controller.context.plan, script.peak <= 3) == ([f"q{n}" for n in range(20)], True)


def test_map_runs_its_items_side_by_side_also_inside_another_and_with_none():
    together = threading.Barrier(4, timeout=60)

    def plan(ctx):
        return ctx.map(lambda row: ctx.map(lambda n: n + 0 * together.wait(), row), [[1, 2], [3, 4], []])

    controller = once(plan)
    assert (controller.run().state, controller.context.plan) == (State.COMPLETE, [[1, 2], [3, 4], []])


def test_after_an_exception_map_begins_no_more_items_and_lets_the_others_finish():
    failed, finished = asyncio.Event(), []

    async def one(n):
        if n == 1:
            failed.set()
            raise ValueError("item 1")
        await failed.wait()
        await asyncio.sleep(0.01)
        finished.append(n)

    result = once(lambda ctx: ctx.amap(one, range(9)), max_concurrency=2, max_errors=1).run()
    assert (result.detail, finished) == ("ValueError: item 1", [0])


@pytest.mark.slow
def test_a_question_inside_map_parks_the_run_and_loses_no_call():
    with Provider(lambda seen: Answer("fine", output_tokens=100), price=(0, 1000)) as server:
        model = server.model()
        controller = once(
            lambda ctx: ctx.map(lambda n: ctx.call(model, f"q{n}", max_output_tokens=100), range(12)),
            budget="0.80",
            on_escalate="ask",
        )
        assert controller.run().stop_reason == "escalation"
        controller.approve(budget=5)
        assert (controller.run().cost, server.count) == (server.bill, 12)


def test_the_time_that_a_tools_call_spends_in_the_queue_is_not_the_tools():
    async def script(seen):
        await asyncio.sleep(1.2 if seen.number == 0 else 0)
        return "done"

    with Provider(script) as server:
        model = server.model()

        @tool(effect="read", timeout=1)
        async def consult(call: ToolContext):
            return await call.acall(model, "second")

        async def plan(ctx):
            return await asyncio.gather(ctx.acall(model, "first"), ctx.arun_tool(consult))

        result = once(plan, max_concurrency=1, max_errors=1).run()
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)


@pytest.mark.parametrize("inner", ["0.01", "0.30"])
def test_a_hold_can_await_another_that_a_sibling_task_takes(inner, monkeypatch):
    monkeypatch.setattr("loopwarden.controller.money.hold._NESTED_SECONDS", 0.1 if inner == "0.30" else 1000)
    held = asyncio.Event()

    async def plan(ctx):
        async def sibling():
            await held.wait()
            async with ctx.reserve(inner) as hold:
                hold.release()

        task = asyncio.create_task(sibling())
        async with ctx.reserve("0.30" if inner == "0.30" else "0.60") as hold:
            held.set()
            await task
            hold.release()

    assert once(plan, budget=1).run().state is State.COMPLETE


async def in_a_task_group(function):
    """As a framework runs its tools."""

    async def task():
        return function()

    async with asyncio.TaskGroup() as group:
        started = group.create_task(task())
    return started.result()


def test_a_question_from_a_task_group_inside_a_map_is_not_lost():
    def plan(ctx):
        return ctx.map(lambda n: asyncio.run(in_a_task_group(lambda: ctx.ask("Go on?") and n)), [1, 2])

    controller = once(plan)
    assert controller.run().parked
    controller.approve()
    assert (controller.run().state, controller.context.plan) == (State.COMPLETE, [1, 2])


def test_a_question_from_a_task_group_inside_a_tool_does_not_charge_its_price_twice():
    @tool(price="0.1", effect="read")
    async def consult() -> bool:
        return await in_a_task_group(lambda: controller.context.ask("Go on?"))

    controller = once(lambda ctx: ctx.run_tool(consult), budget=1)
    assert controller.run().parked
    controller.approve()
    assert (controller.run().cost, controller.context.plan) == (Decimal("0.1"), True)
