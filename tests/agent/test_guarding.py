import asyncio
import itertools
import json
import threading

import pytest

from loopwarden import Agent, State, ToolContext, tool
from loopwarden.guards import Verdict
from loopwarden.testing import ScriptedModel
from tests.support.provider import Answer, Provider


def recorded(name, answer, **options):
    """A tool that notes its calls, and answers with `answer` of its argument."""
    calls = []

    def handler(n: int = 0):
        calls.append(n)
        return answer(n)

    return tool(handler, name=name, **options), calls


def run(script, tools, **options):
    agent, seen = Agent(ScriptedModel(script), tools, home=":memory:", **options), []
    agent.on("tool_call", seen.append)
    return agent.run("go"), seen


def working(name="work"):
    return ((name, {"n": n}) for n in itertools.count())


WORK = recorded("work", lambda n: f"item {n} is done", effect="read")[0]


@pytest.mark.parametrize("threshold", [3, 6])
def test_a_repeat_earns_a_nudge_and_two_more_stop_the_run(threshold):
    search, calls = recorded("search", lambda n: "no hits", effect="read")
    with Provider(itertools.repeat(Answer("Still looking.", [("search", {})]))) as server:
        result = Agent(server.model(), [search], stuck_threshold=threshold).run("go")
    last = [request.messages[-1] for request in server.requests[1:]]
    assert [turn.role for turn in last] == ["tool"] * (threshold - 1) + ["user"] * 2
    assert "search" in last[-1].text
    assert (result.stop_reason, result.guards_hit, len(calls)) == ("stuck", ("stuck",), threshold + 2)
    assert (result.degraded, result.content) == (
        True,
        "Still looking.\n\nLatest results:\n- search({}): no hits",
    )


@pytest.mark.parametrize("length", [2, 3])
def test_a_cycle_is_stopped_though_every_id_is_fresh(length):
    result, _ = run(itertools.cycle(("work", {"n": n}) for n in range(length)), [WORK], max_steps=100)
    assert result.stop_reason == "stuck"
    assert result.steps <= 5 * length


def test_equal_arguments_with_advancing_results_are_no_loop_and_are_never_cached():
    percents = iter(range(10, 101, 10))
    status, _ = recorded("status", lambda n: f"{next(percents)}%", effect="read")
    result, seen = run([("status", {})] * 10 + ["done"], [status])
    assert (result.state, result.guards_hit, seen[-1].result) == (State.COMPLETE, (), "100%")


def test_a_polling_tool_may_repeat_itself():
    answers = iter(["running"] * 10 + ["done"])
    poll, _ = recorded("poll", lambda n: next(answers), effect="read", polling=True)
    result, _ = run([("poll", {})] * 11 + ["finished"], [poll])
    assert (result.state, result.guards_hit) == (State.COMPLETE, ())


def test_the_same_rejected_answer_is_a_loop_but_a_perpetual_run_is_not():
    assert run(itertools.repeat("done"), [], evaluate=lambda: "tests fail")[0].steps == 5
    drafts = (f"draft {n}" for n in itertools.count())
    assert run(drafts, [], evaluate=lambda: False, max_steps=60)[0].stop_reason == "max_steps"


def test_a_tool_that_always_fails_is_refused_and_then_the_run_stops():
    broken, calls = recorded("broken", lambda n: 1 / 0)
    result, seen = run(itertools.repeat(("broken", {})), [broken])
    assert (len(calls), json.loads(seen[-1].result)["error"]) == (4, "refused")
    assert (result.stop_reason, set(result.guards_hit)) == ("stuck", {"stuck", "max_retries"})
    assert run(working("broken"), [broken])[0].stop_reason == "stuck"


def test_a_write_in_between_lets_a_failing_call_be_tried_again():
    check, calls = recorded("check", lambda n: 1 / 0, effect="read")
    edit, _ = recorded("edit", lambda n: f"edited {n}")
    run([("check", {}), ("check", {}), ("edit", {}), ("check", {}), "done"], [check, edit], max_retries=0)
    assert len(calls) == 2


def test_only_pure_calls_are_cached_within_the_window_and_a_write_clears_it():
    pure, calls = recorded("pure", lambda n: n, effect="pure")
    write, _ = recorded("write", lambda n: "ok")
    one, fill = ("pure", {"n": 1}), list(itertools.islice(working(), 3))
    script = [one, one, ("write", {}), one, *fill, one, "done"]
    _, seen = run(script, [pure, write, WORK], duplicate_window=3, stuck_threshold="unlimited")
    assert ([each.cached for each in seen if each.name == "pure"], len(calls)) == (
        [False, True, False, False],
        3,
    )


def test_a_cached_answer_still_counts_as_a_repeat():
    pure, calls = recorded("pure", lambda n: n, effect="pure")
    result, _ = run(itertools.repeat(("pure", {})), [pure])
    assert (result.stop_reason, result.tool_calls, len(calls)) == ("stuck", 5, 1)


@pytest.mark.parametrize(
    ("options", "reason", "steps"),
    [
        ({}, "max_steps", 30),
        ({"budget": 5}, "max_steps", 30),  # a dollar budget cannot bound a free model
        ({"max_steps": 120}, "max_steps", 120),
        ({"max_tool_calls": 40}, "max_tool_calls", 41),
        ({"budget": 50, "budget_unit": "calls", "on_escalate": "continue", "cooldown": 0}, "budget", 50),
        ({"budget": "unlimited"}, "completed", 151),
        ({"timeout": "1h"}, "completed", 151),
    ],
)
def test_defaults_bound_a_run_until_the_user_names_a_bound(options, reason, steps):
    result, _ = run([*itertools.islice(working(), 150), "done"], [WORK], **options)
    assert (result.stop_reason, result.steps) == (reason, steps)
    assert result.content


def test_the_token_limit_is_never_passed():
    with Provider(working()) as server:
        result = Agent(server.model(), [WORK], max_tokens=20_000).run("go")
    assert (result.stop_reason, result.guards_hit) == ("max_tokens", ("max_tokens",))
    assert 15_000 < server.input_tokens + server.output_tokens == result.tokens_used <= 20_000


def test_the_tool_call_limit_holds_inside_one_reply():
    work, calls = recorded("work", lambda n: n, effect="read")
    result, seen = run([list(itertools.islice(working(), 8))], [work], max_tool_calls=5)
    assert (result.stop_reason, result.tool_calls, len(calls), len(seen)) == ("max_tool_calls", 5, 5, 8)


@pytest.mark.slow
def test_the_timeout_interrupts_a_model_call_whose_hold_stays_charged():
    with Provider([Answer("late", latency=600)]) as server:
        result = Agent(server.model(), timeout=2).run("go")
    assert (result.stop_reason, result.cost_uncertain) == ("timeout", result.cost)
    assert result.cost >= server.bill


def test_a_slow_tool_is_told_to_stop_and_the_model_hears_why():
    @tool
    def blocking(call: ToolContext):
        call.cancelled.wait(60)

    @tool(timeout=0.05, effect="read")
    async def waiting():
        await asyncio.sleep(600)

    result, seen = run([("blocking", {}), ("waiting", {}), "done"], [blocking, waiting], tool_timeout=0.05)
    assert [json.loads(each.result)["error"] for each in seen] == ["timeout", "timeout"]
    assert result.state is State.COMPLETE


def test_a_guard_of_your_own_uses_the_same_protocol():
    class NoSevens:
        evidence = "Seven is unlucky."

        def observe(self, tool, args, result, *, error=False):
            return Verdict.STOP if args["n"] == 7 else Verdict.OK

        def reset(self): ...

    result, _ = run(working(), [WORK], guards=[NoSevens])
    assert (result.stop_reason, result.guards_hit, result.detail) == (
        "guard",
        ("NoSevens",),
        "Seven is unlucky.",
    )


def test_the_detector_comes_back_after_a_restart_and_restarts_on_continue():
    ask, _ = recorded("ask", lambda n: "no", approval=True)

    def agent(script):
        return Agent(ScriptedModel(script, price=(1, 1)), [ask], budget=1)

    result = agent([("ask", {})]).run("go")
    while result.parked:
        agent([]).approve(result.run_id)
        result = agent([("ask", {})]).resume(result.run_id)
    assert (result.stop_reason, result.steps) == ("stuck", 5)
    again = agent([lambda request: request.messages[-1].text]).continue_from(
        result.run_id, say="Just say so."
    )
    assert (again.content, again.guards_hit, again.budget) == ("Just say so.", (), 1 - result.cost)


def missing(n):
    raise FileNotFoundError(f"there is no file src/app/{n}")


def test_failures_in_one_reply_earn_a_nudge_and_two_more_replies_before_the_stop():
    replies = ([("read", {"n": 10 * step + n}) for n in range(8)] for step in itertools.count())
    agent, verdicts = Agent(ScriptedModel(replies), [recorded("read", missing)[0]]), []
    agent.on("guard_triggered", lambda hit: verdicts.append(hit.verdict))
    assert (agent.run("go").steps, verdicts) == (3, ["nudge", "nudge", "stop"])


def test_a_reply_that_ends_in_progress_is_not_stuck():
    reply = [*(("read", {"n": n}) for n in range(8)), ("work", {})]
    result, _ = run([reply, "done"], [recorded("read", missing)[0], WORK])
    assert (result.state, result.guards_hit) == (State.COMPLETE, ())


def test_identical_calls_in_one_reply_are_nudged_and_stop_the_run_only_if_it_goes_on():
    burst = [("work", {})] * 8
    heeded, _ = run([burst, "done"], [WORK])
    ignored, _ = run([burst, ("work", {}), "done"], [WORK])
    assert (heeded.stop_reason, heeded.guards_hit) == ("completed", ("stuck",))
    assert (ignored.stop_reason, ignored.steps) == ("stuck", 2)


def test_a_generator_tool_is_read_within_its_time_limit_and_its_errors_are_errors():
    released = threading.Event()

    def rows(n: int):
        yield 1 / n

    async def later():
        yield "a"

    def stalls():
        yield released.wait()

    script = [("rows", {"n": 2}), ("rows", {"n": 0}), ("later", {}), ("stalls", {}), "done"]
    _, seen = run(script, [rows, later, tool(stalls, timeout=0.05)])
    released.set()
    outcomes = [json.loads(each.result)["error"] if each.error else each.result for each in seen]
    assert outcomes == ["[0.5]", "exception", '["a"]', "timeout"]


@pytest.mark.parametrize(
    ("reason", "bound"),
    [
        ("budget", {"budget": "0.02", "on_escalate": "continue", "cooldown": 0}),
        ("max_steps", {"max_steps": 3}),
        ("max_tokens", {"max_tokens": 6000}),
        ("max_tool_calls", {"max_tool_calls": 3}),
    ],
)
def test_a_stop_gives_the_partial_result_its_reason_the_cost_and_the_record(reason, bound):
    agent = Agent(ScriptedModel(working(), price=(3, 15)), [WORK], home=":memory:", **bound)
    result = agent.run("go")
    assert (result.stop_reason, result.degraded) == (reason, True)
    assert f"item {result.tool_calls - 1} is done" in result.content
    events = [entry.event for entry in agent.store.events(result.run_id)]
    assert 0 < result.cost == sum(event.amount.cost for event in events if event.kind == "spent")
    assert [(event.reason, event.detail) for event in events if event.kind == "stopping"] == [
        (reason, result.detail)
    ]
    assert agent.store.run(result.run_id).result == result
