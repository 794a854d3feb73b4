import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwarden import State
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from tests.gateway.programs import FORMATS, Served, ToolLoop, Unchecked, body, post
from tests.support.provider import Answer, Provider

LS = ("shell", {"command": "ls"})
SESSION = {"x-claude-code-session-id": "one"}


def looping(seen):
    return Answer(calls=[LS], thinking=9)


def added(seen):
    """The user's words after the goal, with their places in the history."""
    return [(at, turn.text) for at, turn in enumerate(seen.messages) if at and turn.role == "user"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_loop_is_nudged_and_then_stopped(format):
    with Provider(looping) as server:
        run = Served(server, ToolLoop(format)).run()
    assert (run.verdicts, run.result.stop_reason) == (["nudge", "nudge", "stop"], Reason.STUCK)
    assert [len(added(seen)) for seen in server.requests] == [0, 0, 0, 1, 2]
    assert "was called 3 times" in added(server.requests[3])[0][1]
    assert (run.result.tool_calls, len(run.of(ev.ToolFinished))) == (5, 5)


@pytest.mark.parametrize("format", FORMATS)
def test_a_nudge_is_the_same_in_every_later_request_also_in_a_new_process(format, tmp_path):
    """The server refuses signed thinking whose history has changed."""
    other = [Answer(calls=[("shell", {"command": f"cat {n}"})], thinking=9) for n in range(2)]
    loop = ToolLoop(format, lambda arguments: f"I ran {arguments}")
    with Provider([looping(0)] * 3 + [other[0], Answer(status=402), other[1], "Done"]) as server:
        first = Served(server, loop, home=tmp_path).run()
        second = Served(server, loop, home=tmp_path).resume(first.result.run_id)
    nudges = [added(seen) for seen in server.requests[3:]]
    assert len(nudges[0]) == 1 and nudges == [nudges[0]] * 4
    assert (second.result.state, second.result.tool_calls, second.verdicts) == (State.COMPLETE, 5, [])
    assert len({each.conversation for run in (first, second) for each in run.of(ev.Asked)}) == 1


def test_a_loop_is_still_known_after_a_resume(tmp_path):
    loop = ToolLoop("responses")
    with Provider(lambda seen: Answer(status=402) if seen.number == 3 else looping(seen)) as server:
        first = Served(server, loop, home=tmp_path).run()
        second = Served(server, loop, home=tmp_path).resume(first.result.run_id)
    assert (first.verdicts, second.verdicts) == (["nudge"], ["nudge", "stop"])


def test_a_sub_agent_that_inherits_a_history_inherits_its_nudge():
    parent = ToolLoop("messages", headers=SESSION)

    def program(serving):
        parent(serving)
        child = parent.request()
        child["messages"] = [*parent.history, {"role": "user", "content": "Your part"}]
        return post(serving, "messages", child, headers=SESSION | {"x-claude-code-agent-id": "a"})

    with Provider([looping(0)] * 3 + [Answer("Enough", thinking=9), "Done"]) as server:
        run = Served(server, program).run()
    assert run.value.is_success and added(server.requests[4])[0] == added(server.requests[3])[0]
    assert (run.serving.text, run.result.tool_calls) == ("Enough", 3)


@pytest.mark.parametrize(
    "noise",
    [
        lambda n: f"a.py\n<system-reminder>\n{9000 - n * 137} tokens left\n</system-reminder>",
        lambda n: json.dumps({"chunk_id": f"{n * 7919:x}a", "wall_time_seconds": n / 7, "output": "a.py"}),
        lambda n: f"Chunk ID: {n * 7919:x}a\nWall time: {n / 7} seconds\nOutput:\na.py",
    ],
)
def test_what_coding_agents_add_to_a_result_does_not_hide_a_loop(noise):
    count = itertools.count(1)
    with Provider(looping) as server:
        run = Served(server, ToolLoop("messages", lambda _: noise(next(count)))).run()
    assert (run.result.stop_reason, server.count) == (Reason.STUCK, 5)
    assert server.requests[-1].results[0] == noise(1)


@pytest.mark.parametrize("named", [False, True])
def test_conversations_that_make_the_same_calls_are_judged_apart(named):
    def program(serving):
        headers = [SESSION | {"x-claude-code-agent-id": str(n)} if named else {} for n in range(6)]
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda each: ToolLoop("messages", headers=each)(serving), headers))

    with Provider(lambda seen: LS if len(seen.results) < 2 else "Done") as server:
        run = Served(server, program).run()
    assert (run.verdicts, run.result.tool_calls) == ([], 12)
    assert len({each.conversation for each in run.of(ev.ToolFinished)}) == 6


def test_side_calls_neither_hide_a_loop_nor_speak_for_the_conversation():
    loop = ToolLoop("messages", headers=SESSION)

    def program(serving):
        while loop(serving, 1).is_success:
            post(serving, "messages", body("messages"), headers=SESSION)

    with Provider(lambda seen: Answer("Listing", [LS]) if seen.tools else "A title") as server:
        run = Served(server, program).run()
    assert (run.result.stop_reason, run.serving.text) == (Reason.STUCK, "Listing")


def test_a_call_may_be_made_again_for_each_new_task():
    loop = ToolLoop("chat")

    def program(serving):
        for number in range(6):
            loop(serving)
            loop.history.append({"role": "user", "content": f"And now {number}?"})

    with Provider(lambda seen: "The same" if seen.messages[-1].role == "tool" else LS) as server:
        run = Served(server, program).run()
    assert (run.verdicts, run.result.tool_calls) == ([], 6)
    assert [asked.prompt for asked in run.of(ev.Asked)][:3] == ["Do the work", "", "And now 0?"]


def test_a_loop_is_caught_where_the_provider_gives_every_call_one_id():
    with Unchecked(lambda _: Answer(calls=[(*LS, "call_0")])) as server:
        run = Served(server, ToolLoop("chat")).run()
    assert (run.verdicts, run.result.tool_calls) == (["nudge", "nudge", "stop"], 5)


def test_tool_calls_past_the_limit_stop_the_run_and_are_on_record_since_they_ran():
    with Provider(lambda _: [("shell", {"command": str(n)}) for n in range(3)]) as server:
        run = Served(server, ToolLoop("chat", str), max_tool_calls=2).run()
    assert (run.result.stop_reason, server.count) == (Reason.MAX_TOOL_CALLS, 1)
    assert run.result.tool_calls == len(run.of(ev.ToolFinished)) == 3


@pytest.mark.parametrize("format", FORMATS)
def test_what_a_person_says_follows_the_next_tool_result_and_stays_there(format, tmp_path):
    def tool(arguments):
        if server.count == 1:
            run.controller.say("Leave b.py alone")
        return f"I ran {arguments}"

    with Provider([looping(0), Answer(calls=[("shell", {})], thinking=9), "Done"]) as server:
        run = Served(server, ToolLoop(format, tool), home=tmp_path)
        run.run()
    words = [(3, "The user says: Leave b.py alone")]
    assert [added(seen) for seen in server.requests] == [[], words, words]


def test_an_encrypted_message_from_another_agent_is_relayed_and_held_at_an_allowance():
    content = [
        {"type": "input_text", "text": "A task"},
        {"type": "encrypted_content", "encrypted_content": "gA"},
    ]
    request = body("responses", [{"type": "agent_message", "content": content}], max_output_tokens=100)
    with Unchecked(["Yes"]) as server:
        run = Served(server, lambda serving: post(serving, "responses", request)).run()
    assert run.value.is_success and run.of(ev.Held)[0].amount.tokens > 16_384
    assert run.of(ev.Asked)[0].prompt == "A task"


def test_a_nudge_comes_back_from_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("loopwarden.controller.recorder.SNAPSHOT_EVENTS", 10)
    loop = ToolLoop("messages")
    with Provider([looping(0)] * 3 + ["Enough", Answer(status=402), "Done"]) as server:
        first = Served(server, loop, home=tmp_path)
        first.controller.on_enter_evaluate(lambda: loop.history.append({"role": "user", "content": "Go on"}))
        first.controller.on_enter_evaluate(lambda: False)
        first.run()
        second = Served(server, loop, home=tmp_path).resume(first.result.run_id)
    assert (
        second.result.state is State.COMPLETE and added(server.requests[5])[0] == added(server.requests[3])[0]
    )


def test_a_result_that_comes_after_the_run_has_stopped_is_still_recorded():
    loop = ToolLoop("chat")

    def program(serving):
        loop(serving, 1)
        post(serving, "chat", body("chat", [{"role": "user", "content": "x" * 2_000_000}]))
        return loop(serving, 1)

    with Provider([LS]) as server:
        run = Served(server, program).run()
    assert (run.result.stop_reason, run.result.tool_calls) == (Reason.BUDGET, 1)
    assert "the run has stopped" in run.value.text
