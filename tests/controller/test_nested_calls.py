"""Calls that are gathered, made inside other calls, or asked for again in another shape."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest

from loopwarden import Agent, State, ToolContext, tool
from tests.controller.test_calls import ask, dime, once
from tests.support.provider import Answer, Provider


def run_or_give_up(controller):
    """A run that hangs is cancelled, so that its test fails."""
    timer = threading.Timer(20, controller.cancel)
    timer.start()
    try:
        return controller.run()
    finally:
        timer.cancel()


@pytest.mark.parametrize("use", [list, lambda replies: [reply.upper() for reply in replies]])
def test_a_question_that_gather_returns_as_a_value_is_still_asked(use):
    with Provider(dime, price=(0, 1000)) as server:
        model, got = server.model(), []

        async def plan(ctx):
            calls = [ctx.acall(model, f"q{n}", max_output_tokens=100) for n in range(6)]
            got[:] = use(await asyncio.gather(*calls, return_exceptions=True))

        controller = once(plan, budget="0.40", on_escalate="ask", max_errors=1)
        assert controller.run().stop_reason == "escalation"
        controller.approve(budget=1)
        result = controller.run()
    assert [reply[:2].lower() for reply in got] == [f"q{n}" for n in range(6)]
    assert (result.state, result.cost, server.count) == (State.COMPLETE, server.bill, 6)


def test_a_callback_that_swallows_a_question_acts_no_further_until_it_is_answered():
    reports = []
    send = tool(lambda: "sent", name="send", approval=True)

    async def execute(ctx):
        [outcome] = await asyncio.gather(ctx.arun_tool(send), return_exceptions=True)
        await ctx.arun_tool(lambda text: reports.append(text), text=str(outcome))

    controller = once(execute, State.EXECUTING)
    assert (controller.run().stop_reason, reports) == ("approval", [])
    controller.approve()
    assert (controller.run().state, reports) == (State.COMPLETE, ["sent"])


@pytest.mark.parametrize("role", ["evaluate", "improve"])
def test_an_agent_takes_no_verdict_or_advice_that_was_made_without_its_calls(role):
    send = tool(lambda: "sent", name="send", approval=True)

    async def advise(turn):
        [outcome] = await asyncio.gather(turn.context.arun_tool(send), return_exceptions=True)
        return f"It was {outcome}."

    callbacks = {"evaluate": lambda answer, turn: advise(turn)}
    if role == "improve":
        callbacks = {"evaluate": lambda: False, "improve": advise}
    with Provider(["first", "second"]) as server:
        agent = Agent(server.model(), [], **callbacks)
        agent.approve(run_id := agent.run("Work.").run_id)
        agent.resume(run_id)
    told = " ".join(turn.text for turn in server.requests[1].messages)
    assert ("It was sent." in told, told.count("It was")) == (True, 1)


def test_a_swallowed_overspend_still_stops_the_run():
    with Provider(lambda _: Answer("long", output_tokens=900, ignore_cap=True), price=(0, 1000)) as server:

        async def plan(ctx):
            for _ in range(3):
                call = ctx.acall(server.model(), "q", max_output_tokens=100)
                await asyncio.gather(call, return_exceptions=True)

        result = once(plan, budget=5).run()
    assert (result.stop_reason, server.count) == ("overspend", 1)


def from_a_tools_threads(ctx, model, *, price=0):
    @tool(effect="read", timeout="unlimited", price=price)
    def survey(call: ToolContext):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda n: ask(call, model, f"q{n}"), range(6)))

    ctx.run_tool(survey)


def from_a_tools_threads_by_closure(ctx, model):
    @tool(effect="read", timeout="unlimited")
    def survey():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda n: ask(ctx, model, f"q{n}"), range(6)))

    ctx.run_tool(survey)


def from_a_childs_evaluator(ctx, model):
    child = Agent(evaluate=lambda: all(ask(ctx, model, f"q{n}") for n in range(6)))
    child.run("Calculate 6 * 7", parent=ctx)


@pytest.mark.parametrize(
    ("plan", "fees"),
    [
        (from_a_tools_threads, 0),
        (from_a_tools_threads_by_closure, 0),
        (from_a_childs_evaluator, 0),
        (partial(from_a_tools_threads, price="0.10"), Decimal("0.10")),
    ],
)
def test_a_call_inside_another_asks_for_more_budget_and_does_not_wait_for_itself(plan, fees):
    with Provider(dime, price=(0, 1000)) as server:
        controller = once(lambda ctx: plan(ctx, server.model()), budget="0.40", on_escalate="ask")
        assert run_or_give_up(controller).stop_reason == "escalation"
        controller.approve(budget=2)
        result = run_or_give_up(controller)
    assert (result.state, server.count, result.cost) == (State.COMPLETE, 6, server.bill + fees)


def test_partials_that_bind_different_values_are_different_calls():
    unsent, log = ["ann", "bob", "cy"], []

    def send(log, to):
        unsent.remove(to)
        log.append(to)

    def execute(ctx):
        ctx.run_tool(partial(lambda log: log.append("begun"), log))
        for name in list(unsent):
            if name != "cy" or ctx.ask("Cy too?"):
                ctx.run_tool(partial(send, log, to=name))

    controller = once(execute, State.EXECUTING)
    controller.run()
    controller.approve()
    assert controller.run().stop_reason == "unknown_outcome"  # the list has shrunk
    controller.approve()
    assert (controller.run().state, log) == (State.COMPLETE, ["begun", "ann", "bob", "cy"])


MAILER = """
import sys
from dataclasses import dataclass
from pydantic import BaseModel
from loopwarden import Controller

class Mail(BaseModel):
    to: set[str]

@dataclass
class Batch:
    mail: Mail
    tags: frozenset[str]

def send(batch: Batch):
    print("sent")

def execute(ctx):
    ctx.run_tool(send, batch=Batch(Mail(to=set("abcdefgh")), frozenset("ijklmnop")))
    ctx.ask("More?")

controller = Controller(home=sys.argv[1], run_id="mailer")
controller.on_enter_execute(execute)
controller.resume() if sys.argv[2] == "2" else controller.run()
"""


@pytest.mark.slow
def test_an_argument_that_holds_a_set_is_the_same_in_the_next_process(home):
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", MAILER, home, seed], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]
    assert printed == ["sent\n", ""]
