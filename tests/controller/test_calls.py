"""`ctx.call` and `ctx.run_tool`, judged by the bill of a server that counts for itself."""

import asyncio
import itertools
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from loopwarden import Agent, Controller, State, ToolContext, ToolError, UsageError, open_store, tool
from loopwarden.controller import Wait
from loopwarden.journal import Reason
from loopwarden.models import CallFailed, HttpModel, OutputError, Price
from loopwarden.testing import ManualClock, ScriptedModel
from tests.models.asking import every_format
from tests.support.processes import until
from tests.support.provider import Answer, Provider


class Grade(BaseModel):
    score: int = Field(le=10)
    why: str = ""


def once(callback, phase=State.PLANNING, **options):
    """A Controller with one callback, that is done after one cycle."""
    controller = Controller(**{"clock": ManualClock(), "on_escalate": "continue"} | options)
    controller.on_enter(phase, callback)
    controller.on_enter_evaluate(lambda: True)
    return controller


def value_of(callback, **options):
    values = []
    result = once(lambda ctx: values.append(callback(ctx)), **options).run()
    assert result.state is State.COMPLETE, result.detail
    return values[-1]


def dime(seen, **answer):
    """At a price of (0, 1000), and echoing the prompt."""
    return Answer(f"{seen.messages[0].text} #{seen.number}", output_tokens=100, **answer)


def ask(ctx, model, prompt):
    return ctx.call(model, prompt, max_output_tokens=100)


@every_format
@pytest.mark.parametrize("phase", [State.PLANNING, State.EXECUTING, State.EVALUATING, State.IMPROVING])
def test_a_model_in_any_phase_is_under_the_cap(format, phase):
    with Provider(lambda _: Answer("fine", output_tokens=300), price=(3, 15)) as server:
        controller = Controller("0.05", on_escalate="continue", cooldown=0)
        controller.on_enter(
            phase, lambda ctx: ctx.call(server.model(format), "Judge this.", system="Be fair.")
        )
        result = controller.run()
    assert (result.stop_reason, server.requests[0].system) == ("budget", "Be fair.")
    assert Decimal("0.04") < server.bill == result.cost <= Decimal("0.05")
    assert result.tokens_used == server.input_tokens + server.output_tokens


def test_an_agents_evaluator_improver_and_tools_call_under_its_cap_and_outside_its_conversation():
    with Provider(lambda _: Answer("no", output_tokens=300), price=(3, 15)) as server:
        judge, sent = server.model(), []

        def summarise(text: str, call: ToolContext):
            return call.call(judge, text)

        def script(request):
            sent[:] = [message.text for message in request.messages]
            return ("summarise", {"text": f"page {len(sent)}"}) if len(sent) % 4 == 1 else "an answer"

        result = Agent(
            ScriptedModel(itertools.repeat(script)),
            [summarise],
            evaluate=lambda answer, turn: turn.context.call(judge, "Good?") == "yes",
            improve=lambda turn: turn.context.call(judge, "Any advice?") and None,
            budget="0.05",
            on_escalate="continue",
            cooldown=0,
            stuck_threshold="unlimited",
            max_steps=99,
        ).run("Work.")
    assert (result.stop_reason, server.bill) == ("budget", result.cost)
    assert {seen.messages[0].text for seen in server.requests} >= {"page 1", "Good?", "Any advice?"}
    assert (server.bill <= Decimal("0.05"), sent[:4]) == (True, ["Work.", "", "no", "an answer"])


def test_a_name_finds_the_runs_own_model_with_its_address_and_price():
    with Provider(["an answer", "yes"]) as server:
        model = server.model()
        evaluate = lambda answer, turn: turn.context.call(model.name, "Good?") == "yes"  # noqa: E731
        result = Agent(model, [], evaluate=evaluate, budget=1).run("Work.")
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)


def test_calls_are_not_paid_for_again_after_an_escalation():
    with Provider(dime, price=(0, 1000)) as server:
        model, replies = server.model(), []

        def plan(ctx):
            replies[:] = [ask(ctx, model, "the same") for _ in range(10)]

        controller = once(plan, budget="0.80", on_escalate="ask")
        assert (controller.run().stop_reason, server.count) == ("escalation", 7)
        controller.approve(budget=2)
        result = controller.run()
    assert replies == [f"the same #{n}" for n in range(10)]
    assert (result.state, result.cost, server.bill) == (State.COMPLETE, 1, 1)


def test_the_same_prompt_in_another_callback_or_cycle_is_another_call():
    model, replies = ScriptedModel(map(str, itertools.count())), []
    controller = Controller(max_steps=2)
    for phase in (State.PLANNING, State.PLANNING, State.IMPROVING):
        controller.on_enter(phase, lambda ctx: replies.append(ctx.call(model, "the same")))
    controller.run()
    assert replies == list("012345")


async def gathered(ctx, model):
    return await asyncio.gather(*(ctx.acall(model, f"q{n}", max_output_tokens=100) for n in range(12)))


async def grouped(ctx, model):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ctx.acall(model, f"q{n}", max_output_tokens=100)) for n in range(12)]
    return [task.result() for task in tasks]


def threaded(ctx, model):
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda n: ask(ctx, model, f"q{n}"), range(12)))


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("fan_out", [gathered, grouped, threaded])
def test_calls_run_side_by_side_and_a_question_loses_none_that_is_in_flight(fan_out, durable, home):
    two = asyncio.Barrier(2)

    async def script(seen):
        if seen.number < 2:
            await asyncio.wait_for(two.wait(), 60)
        if seen.number == 2:
            return Answer(status=402)
        return dime(seen, latency=0.1)

    with Provider(script, price=(0, 1000)) as server:
        model = server.model()
        controller = once(lambda ctx: fan_out(ctx, model), budget=2, home=home if durable else None)
        assert controller.run().stop_reason == "no_credit"
        result = controller.run()
    assert [reply.split()[0] for reply in controller.context.plan] == [f"q{n}" for n in range(12)]
    assert (result.cost, result.cost_uncertain, server.bill) == (Decimal("1.2"), 0, Decimal("1.2"))


KILLED = """
import os, sys
from pydantic import BaseModel
from loopwarden import Controller
from loopwarden.models import HttpModel, Price

class Row(BaseModel):
    n: int

def send(n: int) -> list[Row]:
    print("sent", n, flush=True)
    if n == 1 and "in the tool" in sys.argv:
        os._exit(9)
    return [Row(n=n)]

model = HttpModel("compatible:test", base_url=sys.argv[2], price=Price(0, 1000))
controller = Controller(5, home=sys.argv[1], run_id="night")
controller.on_enter_evaluate(lambda: True)

@controller.on_enter_plan
def plan(ctx):
    done = []
    for n in range(3):
        done += [ctx.call(model, "again", max_output_tokens=100), ctx.run_tool(send, n=n)[0].n]
        if n == 1 and "after it" in sys.argv:
            os._exit(9)
    print(done)

print((controller.resume() if "resume" in sys.argv else controller.run()).stop_reason)
"""
ALL_DONE = ["['again #0', 0, 'again #1', 1, 'again #2', 2]", "completed"]


def process(home, server, word):
    done = subprocess.run(
        [sys.executable, "-c", KILLED, home, server.url, word], capture_output=True, text=True
    )
    assert not done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_after_a_crash_nothing_is_bought_or_done_twice(home):
    with Provider(dime, price=(0, 1000)) as server:
        assert process(home, server, "after it") == ["sent 0", "sent 1"]
        assert process(home, server, "resume") == ["sent 2", *ALL_DONE]
    result = open_store(home).run("night").result
    assert (result.cost, result.tool_calls, server.count) == (server.bill, 3, 3)


@pytest.mark.slow
def test_a_write_that_a_crash_interrupts_runs_again_only_with_approval(home):
    with Provider(dime, price=(0, 1000)) as server:
        process(home, server, "in the tool")
        assert process(home, server, "resume") == ["unknown_outcome"]
        assert 'send({"n": 1}) was interrupted' in open_store(home).run("night").result.question.text
        open_store(home).answer("night", approved=True)
        assert process(home, server, "resume") == ["sent 1", "sent 2", *ALL_DONE]


def test_a_fault_is_retried_in_place_and_an_outage_parks():
    entered = []
    with Provider([Answer(status=503)] * 2 + ["one"] + [Answer(status=529)] * 4 + ["two"]) as server:

        def plan(ctx):
            entered.append(1)
            return [ctx.call(server.model(), prompt) for prompt in "ab"]

        controller = once(plan, model_retries=3)
        assert (controller.run().stop_reason, len(entered), server.count) == ("outage", 1, 7)
        assert controller.run().cost == server.bill
    assert controller.context.plan == ["one", "two"]


def test_a_long_rate_limit_is_waited_out_in_cooldown():
    clock = ManualClock()
    with Provider([Answer(status=429, headers={"retry-after": "300"}), "back"]) as server:
        controller = once(lambda ctx: ctx.call(server.model(), "hello"), clock=clock)
        assert controller.run().state is State.COMPLETE
    assert (State.COOLDOWN in [move.target for move in controller.history], sum(clock.sleeps) > 300) == (
        True,
        True,
    )


def test_a_refused_request_can_be_caught_and_otherwise_ends_the_run_at_once():
    with Provider(lambda _: Answer(status=400)) as server:

        def careful(ctx):
            with pytest.raises(CallFailed, match="HTTP 400") as caught:
                ctx.call(server.model(), "hello")
            return caught.value.fault

        assert value_of(careful) == "fatal"
        result = once(lambda ctx: ctx.call(server.model(), "hello")).run()
    assert (result.stop_reason, server.count, result.cost) == ("error", 2, 0)


def test_a_provider_that_takes_more_than_was_held_stops_the_run():
    with Provider([Answer("long", output_tokens=5000, ignore_cap=True)]) as server:
        result = once(lambda ctx: ask(ctx, server.model(), "hello"), budget=1).run()
    assert (result.stop_reason, result.cost) == ("overspend", server.bill)


@pytest.mark.usefixtures("no_grace")
def test_a_pause_reaches_a_plain_callback_inside_its_call(home):
    with Provider([Answer("never read", latency=100), "back"]) as server:
        controller = once(lambda ctx: ctx.call(server.model(), "hello"), budget=1, home=home)
        threading.Thread(target=lambda: until(lambda: server.count) and controller.pause()).start()
        paused = controller.run()
        assert (paused.detail, paused.cost_uncertain > 0) == ("paused on request", True)
        assert (controller.run().state, controller.context.plan) == (State.COMPLETE, "back")


def test_a_run_that_is_moved_by_hand_can_call_too():
    controller = Controller(1)
    controller.on_enter_plan(lambda ctx: ctx.call(ScriptedModel(["a plan"], price=Price(3, 15)), "Plan."))
    controller.start()
    assert controller.context.run_tool(lambda text: text.upper(), text=controller.context.plan) == "A PLAN"
    assert (controller.result.cost > 0, controller.result.tool_calls) == (True, 1)


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (Grade, '{"score": 7}', Grade(score=7)),
        (Grade, 'Here it is:\n```json\n{"score": 7}\n```', Grade(score=7)),
        (Grade, Grade(score=7), Grade(score=7)),
        (list[Point], '{"value": [{"x": 1}]}', [Point(1)]),
        (list[Point], '[{"x": 1}]', [Point(1)]),
        (dict[str, int], {"value": 1}, {"value": 1}),
        (dict[str, str], '```json\n{"code": "```sh\\nls\\n```"}\n```\nDone.', {"code": "```sh\nls\n```"}),
        (list[int], "It is ```[1]```.", [1]),
        (float, "0.5", 0.5),
        (Literal["yes", "no"], '"no"', "no"),
        (str, "just text", "just text"),
    ],
)
def test_a_reply_is_validated_into_the_type_wanted(output, reply, value):
    assert value_of(lambda ctx: ctx.call(ScriptedModel([reply]), "Go.", output=output)) == value


@every_format
def test_an_invalid_reply_is_repaired_at_a_price(format):
    with Provider(['{"score": 11}', "", '{"score": 9}']) as server:
        controller = once(lambda ctx: ctx.call(server.model(format), "Grade it.", output=Grade), budget=1)
        assert controller.run().cost == server.bill
    assert controller.context.plan == Grade(score=9)
    assert '"maximum": 10' in server.requests[0].system
    assert "score: Input should be less than or equal to 10" in server.requests[1].messages[-1].text


def test_the_providers_own_structured_output_is_used_within_the_bound():
    with Provider(['{"score": 9, "why": ""}'], price=(10, 0)) as server:
        model = HttpModel(
            "openai-responses:gpt-6.1-terra", base_url=server.url, price=Price(10, 0), api_key="k"
        )
        result = once(lambda ctx: ctx.call(model, "Grade it.", output=Grade), budget=1).run()
    assert "score" in server.requests[0].body["text"]["format"]["schema"]["properties"]
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)


def test_repairs_are_bounded_and_end_in_a_clear_error():
    errors = []
    with Provider(lambda _: "I would say seven.") as server:
        controller = once(lambda ctx: ctx.call(server.model(), "Grade it.", output=Grade))
        controller.on_error(lambda state, error: errors.append(error))
        result = controller.run()
    assert (result.stop_reason, server.count) == ("error", 3)
    assert "no usable reply in 3 tries" in result.detail
    assert (type(errors[0]), errors[0].text) == (OutputError, "I would say seven.")


def test_a_cut_reply_is_returned_only_where_the_caller_set_that_cap():
    long = Answer("word " * 20_000)
    with Provider([long, long, "short"]) as server:
        assert (
            value_of(lambda ctx: ctx.call(server.model(), "Write.", max_output_tokens=2)).strip()
            == "word word"
        )
        assert value_of(lambda ctx: ctx.call(server.model(), "Write.")) == "short"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ctx: ctx.call("mimo:unlisted", "hi"), "no price is known for mimo:unlisted"),
        (lambda ctx: ctx.call("gpt", "hi"), "PROVIDER:NAME"),
        (lambda ctx: ctx.call(None, "hi"), "or is a Model"),
        (lambda ctx: ctx.call(ScriptedModel([]), " "), "the prompt is empty"),
        (lambda ctx: ctx.call(ScriptedModel([]), 7), "must be text"),
        (lambda ctx: ctx.call(ScriptedModel([]), "hi", max_output_tokens=0), "at least 1"),
        (
            lambda ctx: ctx.call(ScriptedModel([]), "hi", output=threading.Thread),
            "a type that pydantic validates",
        ),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(call, words, monkeypatch):
    monkeypatch.setenv("MIMO_API_KEY", "made-up")
    controller = Controller(1)
    with pytest.raises(UsageError, match=words):
        call(controller.context)
    assert controller.result.cost == 0


def test_a_coroutine_that_would_block_its_run_is_told_what_to_await():
    async def plan(ctx):
        ctx.call(ScriptedModel(["hi"]), "hi")

    assert "await ctx.acall" in once(plan).run().detail


@pytest.mark.parametrize(("answer", "sent", "cost"), [("approve", ["a"], 3), ("deny", [], 1)])
def test_a_tool_has_its_approval_and_its_price_and_earlier_ones_do_not_run_again(answer, sent, cost):
    ran, rows = [], []
    fetch = tool(lambda: rows.append(1) or [("a",)], name="fetch", effect="read", price=1)
    send = tool(lambda to: ran.append(to), name="send", approval=True, price=2)

    async def plan(ctx):
        (to,) = (await ctx.arun_tool(fetch)).pop()
        try:
            await ctx.arun_tool(send, to=to)
        except ToolError as error:
            return error.kind

    controller = once(plan, budget=10)
    assert controller.run().question.text == 'Run send({"to": "a"})?'
    getattr(controller, answer)()
    result = controller.run()
    assert (ran, rows, result.cost, result.tool_calls) == (sent, [1], cost, 2)
    assert controller.context.plan == (None if sent else "denied")


def test_a_tool_is_bound_by_the_cap_the_limits_and_its_time():
    paid = tool(lambda: None, name="paid", price=3)
    assert once(lambda ctx: [ctx.run_tool(paid) for _ in range(9)], budget=10).run().cost == 9
    limited = once(lambda ctx: [ctx.run_tool(lambda: None) for _ in range(9)], max_tool_calls=4).run()
    assert (limited.stop_reason, limited.tool_calls) == ("max_tool_calls", 4)
    slow = tool(lambda: asyncio.sleep(600), name="slow", effect="read")
    assert "passed its limit" in once(lambda ctx: ctx.run_tool(slow), tool_timeout=0.01).run().detail


def test_bad_arguments_and_exceptions_are_tool_errors():
    def halve(n: int):
        return 1 / n

    def plan(ctx):
        with pytest.raises(ToolError, match="n: Input should be a valid integer"):
            ctx.run_tool(halve, n="x")
        with pytest.raises(ToolError) as caught:
            ctx.run_tool(halve, n=0)
        return type(caught.value.__cause__)

    assert value_of(plan) is ZeroDivisionError


@pytest.mark.parametrize(
    ("effect", "reason", "runs"), [("read", "completed", 2), ("write", "unknown_outcome", 1)]
)
def test_when_a_tool_fails_its_callback_only_that_tool_is_tried_again(effect, reason, runs):
    count = Counter()
    steady = tool(lambda: count.update(["steady"]), name="steady")
    flaky = tool(lambda: count.update(["flaky"]) or 1 / (count["flaky"] - 1), name="flaky", effect=effect)
    result = once(lambda ctx: (ctx.run_tool(steady), ctx.run_tool(flaky))).run()
    assert (result.stop_reason, count) == (reason, {"steady": 1, "flaky": runs})


def test_a_tool_that_runs_again_gets_its_own_calls_back():
    model, waits, replies = ScriptedModel(map(str, itertools.count())), [Wait(Reason.PAUSED)], []

    @tool(effect="read")
    async def research(call: ToolContext):
        replies.append(await call.acall(model, "the same"))
        if len(replies) == 2 and waits:
            raise waits.pop()

    agent = Agent(ScriptedModel([("research", {}), ("research", {}), "done"]), [research])
    assert agent.resume(agent.run("go").run_id).content == "done"
    assert replies == ["0", "1", "1"]


def test_a_key_in_a_prompt_or_a_result_is_not_stored(home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-0123456789")

    def plan(ctx):
        ctx.call(ScriptedModel(["ok"]), f"Is {key} safe?")
        ctx.run_tool(lambda secret: {"env": [secret]}, secret=key)
        raise RuntimeError(key)

    result = once(plan, home=home, max_errors=1).run()
    stored = str(open_store(home).export(result.run_id))
    assert (key in stored, "Is [API key] safe?" in stored) == (False, True)


def test_a_polling_tool_is_asked_again_after_a_wait_and_no_other_is():
    ran, states = [], iter(["running", "running", "done"])
    start = tool(lambda: ran.append("start"), name="start")

    @tool(polling=True)
    def status():
        return next(states)

    def watch(ctx):
        ctx.run_tool(start)
        if (state := ctx.run_tool(status)) != "done" and len(ran) < 9:
            ran.append(state)
            raise Wait(Reason.BACKOFF, "the job is running", 60)
        return state

    assert value_of(watch) == "done"
    assert ran == ["start", "running", "running"]
