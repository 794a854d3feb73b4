import asyncio
import itertools
import json
import sys
import threading
from decimal import Decimal

import pytest

from loopwarden import Agent, State, Tool, ToolContext, UsageError, tool
from loopwarden.testing import ScriptedModel
from tests.support.provider import KEY, Answer, Provider


@tool(effect="read")
def echo(text: str) -> str:
    return text


def results(agent, goal="go"):
    seen = []
    agent.on("tool_call", seen.append)
    return agent.run(goal), seen


def test_a_goal_goes_in_and_a_result_comes_out_over_http():
    with Provider([("echo", {"text": "hello"}), "It said hello."]) as server:
        result = Agent(server.model(), [echo], budget=1).run("Say hello")
    assert (result.state, result.content, result.steps, result.tool_calls) == (
        State.COMPLETE,
        "It said hello.",
        2,
        1,
    )
    assert server.requests[1].results == ["hello"]
    assert (result.cost, result.tokens_used) == (server.bill, server.input_tokens + server.output_tokens)


def test_reads_run_side_by_side_and_writes_in_order():
    together, order = threading.Barrier(2, timeout=30), []

    @tool(effect="read")
    def look(n: int) -> int:
        together.wait()
        return n

    @tool
    async def write(n: int) -> None:
        await asyncio.sleep(0.01 / n)
        order.append(n)

    calls = [("write", {"n": 1}), ("write", {"n": 9}), ("look", {"n": 1}), ("look", {"n": 2})]
    with Provider([calls, "done"]) as server:
        Agent(server.model(), [look, write]).run("go")
    assert (order, server.requests[1].results) == ([1, 9], ["null", "null", "1", "2"])


def fails(call: ToolContext, how: str):
    call.remember("saved", "by a failing call")
    if how == "exit":
        sys.exit(3)
    raise {"value": ValueError("no good"), "cancel": asyncio.CancelledError(), "timeout": TimeoutError()}[how]


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (("missing", {}), "unknown_tool"),
        (("echo", {"txet": "x"}), "invalid_arguments"),
        (("broken", {"x": 1}), "invalid_arguments"),
        *((("fails", {"how": how}), "exception") for how in ("value", "exit", "cancel", "timeout")),
    ],
)
def test_whatever_goes_wrong_is_a_structured_error_and_saves_nothing(call, kind):
    broken = Tool("broken", {"properties": {"x": {"$ref": "#/nowhere"}}}, print)
    agent = Agent(ScriptedModel([call, "done"]), [echo, fails, broken])
    result, (seen,) = results(agent)
    assert (result.state, seen.error, json.loads(seen.result)["error"]) == (State.COMPLETE, True, kind)
    assert agent.store.memory.recent() == []


def test_the_evaluator_decides_and_its_feedback_reaches_the_model():
    def improve(turn):
        return f"Attempt {turn.step} got: {turn.feedback}"

    with Provider(["41", "42"]) as server:
        agent = Agent(
            server.model(), [], evaluate=lambda answer: answer == "42" or "one more", improve=improve
        )
        assert agent.run("Guess").content == "42"
    told = server.requests[1].messages[-1].text
    assert told == "Attempt 1 got: one more\n\nThat is not done yet. one more"


def test_an_evaluator_that_returns_nonsense_does_not_pass_the_work():
    result = Agent(ScriptedModel(["bad"]), evaluate=lambda: (False, "why"), cooldown=0).run("go")
    assert (result.stop_reason, result.content) == ("callback_failed", "bad")
    assert "returns True, False or feedback" in result.detail


@pytest.mark.parametrize(
    "blank", [Answer(" "), Answer("so long " * 50, [("echo", {"text": "x"})]), Answer("hm", thinking=10**6)]
)
def test_three_empty_or_truncated_replies_stop_the_run_and_run_nothing(blank):
    with Provider(itertools.repeat(blank)) as server:
        result = Agent(server.model(), [echo], max_output_tokens=20).run("go")
    assert (result.stop_reason, result.tool_calls, server.count, result.cost) == (
        "no_answer",
        0,
        3,
        server.bill,
    )


def test_listeners_hear_each_topic_in_order():
    heard = []
    with Provider([Answer(status=503), *[("echo", {"text": "x"})] * 3, "all done"]) as server:
        agent = Agent(server.model(stream=True), [echo], cooldown=0)
        for topic in ("step", "text", "tool_call", "guard_triggered", "error", "complete", "waiting"):
            agent.on(topic, lambda topic=topic: heard.append(topic))
        agent.on("step", lambda: 1 / 0)
        agent.run("go")
    topics = [topic for topic, _ in itertools.groupby(heard)]
    assert topics == ["error", *["step", "tool_call"] * 3, "guard_triggered", "text", "step", "complete"]
    with pytest.raises(UsageError, match="no event 'steps'"):
        agent.on("steps", print)


def test_a_dry_run_shows_the_calls_and_its_cost_and_runs_none():
    ran = []
    with Provider([("send", {"to": "all"})]) as server:
        plan = Agent(server.model(), [tool(lambda to: ran.append(to), name="send")]).dry_run("go")
    assert ([(call.name, call.arguments) for call in plan.calls], ran) == ([("send", {"to": "all"})], [])
    assert plan.cost == server.bill > 0


def test_a_dry_run_that_was_parked_stays_dry_when_it_is_resumed():
    with Provider([Answer(status=402), ("remember", {"key": "k", "value": "v"})]) as server:
        agent = Agent(server.model())
        result = agent.resume(agent.dry_run("go").result.run_id)
    assert (result.stop_reason, agent.store.memory.recent()) == ("dry_run", [])


def test_stats_add_up_until_reset():
    agent = Agent()
    agent.run("Calculate 1 + 1")
    agent.run("Keep recalling treasure")
    stats = agent.stats()
    assert (stats.runs, stats.steps, stats.stop_reasons) == (2, 7, {"completed": 1, "stuck": 1})
    agent.reset()
    assert (agent.stats().runs, len(agent.store.runs())) == (0, 2)


def test_the_demo_planner_says_what_it_is_and_how_to_connect_a_model():
    content = Agent().run("Write a sonnet").content
    assert "not an LLM" in content
    assert "--model" in content


def test_an_agent_in_memory_remembers_and_writes_no_file(home):
    agent = Agent(home=":memory:")
    agent.run("Remember Colour as blue")
    assert agent.run("Recall colour").content.startswith("colour is blue")
    assert list(home.iterdir()) == []


def test_a_paid_tool_is_reserved_like_a_model_call():
    ran = []
    lookup = tool(lambda n: ran.append(n), name="lookup", price="0.30")
    model = ScriptedModel(("lookup", {"n": n}) for n in itertools.count())
    result = Agent(model, [lookup], budget=1, cooldown=0).run("go")
    assert (result.stop_reason, result.cost, ran) == ("budget", Decimal("0.9"), [0, 1, 2])


def test_keys_never_reach_the_journal(home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    leak = tool(lambda: f"the key is {KEY}", name="leak")
    with Provider(
        [("leak", {}), Answer(status=401, body={"error": {"message": f"bad key {KEY}"}})]
    ) as server:
        agent = Agent("openai:gpt-5-mini", [leak], base_url=server.url)
        result = agent.run("go")
    assert (result.stop_reason, result.tool_calls) == ("provider_refused", 1)
    assert not any(KEY.encode() in file.read_bytes() for file in home.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0}, "unlimited"),
        ({"budget": -1.5}, "unlimited"),
        ({"max_steps": 0}, "unlimited"),
        ({"budgt": 5}, "did you mean budget"),
        ({"until": "pytest"}, "needs an extension"),
        ({"tools": [echo, tool(lambda: 1, name="echo")]}, "two tools"),
        ({"shared_budget": "nobody's"}, "no shared budget"),
        ({"model": "openrouter:no/such-model", "budget": 1}, "no price is known"),
    ],
)
def test_bad_settings_are_refused_before_any_run_exists(options, cause):
    with pytest.raises(UsageError, match=cause):
        Agent(**options).run("go")
    assert Agent().store.runs() == []


@pytest.mark.parametrize("goal", [" ", None, "x" * 1_000_001], ids=["blank", "none", "huge"])
def test_a_bad_goal_is_refused(goal):
    with pytest.raises(UsageError, match="goal"):
        Agent().run(goal)


def test_a_recorded_run_becomes_a_script(tmp_path):
    agent = Agent()
    incident = agent.run("Keep recalling treasure")
    (tmp_path / "run.json").write_text(json.dumps(agent.store.export(incident.run_id)))
    for source in (incident.run_id, tmp_path / "run.json"):
        again = Agent(ScriptedModel.from_run(source)).run("again")
        assert (again.stop_reason, again.steps, again.detail) == ("stuck", 5, incident.detail)
