import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwarden.messages import Message, ToolCall
from loopwarden.models.formats.repair import repair
from tests.models.asking import GOAL, answered, ask, chat_events, chat_reply, every_format, request
from tests.support.provider import Answer, Provider


def call_with(arguments="{}", name="search"):
    message = {"tool_calls": [{"id": "a", "function": {"name": name, "arguments": arguments}}]}
    with Provider([Answer(body=chat_reply(message)), "done"]) as server:
        reply = ask(server.model())
        assert ask(server.model(), GOAL, *answered(reply.message)).message.text == "done"
    return reply.message.calls[0]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"query": "x"}, {"query": "x"}),
        ("", {}),
        (None, {}),
        ("null", {}),
        ('```json\n{"query": "x"}\n```', {"query": "x"}),
        (json.dumps('{"query": "x"}'), {"query": "x"}),
        ('{"query": "two\nlines"}', {"query": "two\nlines"}),
        ('{"query": "it\'s True,}", "all": [1, 2,],}', {"query": "it's True,}", "all": [1, 2]}),
        ("{'query': 'say \"x\"', 'all': True, 'n': None}", {"query": 'say "x"', "all": True, "n": None}),
        ('{}{"query": "x"}', {"query": "x"}),
    ],
)
def test_arguments_with_one_possible_meaning_are_mended(written, meant):
    assert call_with(written) == ToolCall("a", "search", meant)


@pytest.mark.parametrize(
    "written",
    [
        '{"query": "rm -r /tm',
        '{"query": "x"',
        '{"query": "x"}{"query": "y"}',
        '{"query": "x" "y"}',
        "[1]",
        7,
        '{"n": NaN}',
        '{"n": 1e999}',
        pytest.param('{"a":' * 100 + "1" + "}" * 100, id="deep"),
        pytest.param("[" * 100_000, id="deeper than the stack"),
        pytest.param("'\\\"" * 100_000, id="unclosed quotes"),
    ],
)
def test_other_arguments_become_a_problem_for_the_model(written):
    call = call_with(written)
    assert call.arguments == {}
    assert "not one JSON object" in call.problem
    assert len(call.problem) < 400


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("functions.search", "search"),
        (" Search", "search"),
        ("search<|channel|>commentary", "search"),
        ("web search!", "web_search_"),
        (None, "unnamed"),
    ],
)
def test_a_name_is_mended_or_made_safe_to_send_back(written, name):
    assert call_with(name=written).name == name


@every_format
def test_ids_are_unique_over_the_conversation(format):
    calls = [("search", {}, id) for id in ("old", "", "new", "new", "functions.search:0")]
    past = [GOAL, *answered(Message("assistant", calls=(ToolCall("old", "search"),)))]
    with Provider([calls, "done"]) as server:
        reply = ask(server.model(format), *past)
        assert ask(server.model(format), *past, *answered(reply.message)).message.text == "done"
    ids = [call.id for call in reply.message.calls]
    assert (len({"old", "", *ids}), ids[2]) == (7, "new")


def piece(arguments, name=None, **rest):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} | rest]}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            piece('{"n":', "search", index=0),
            piece('{"n":', "search", index=1),
            piece("1}", index=0),
            piece("2}", index=1),
        ],
        [piece('{"n":1}', "search", index=0, id="a"), piece('{"n":2}', "search", index=0, id="b")],
        [piece({"n": 1}, "search"), piece({"n": 2}, "search")],
        [
            piece('{"n":', "search", index=0, id="a"),
            piece("1}", "search", index=0, id="a"),
            piece('{"n":2}', "search", index=1),
        ],
    ],
    ids=["interleaved", "one index", "no index or id", "repeated name"],
)
def test_streamed_calls_are_kept_apart(deltas):
    with Provider([Answer(body=chat_events(*deltas))]) as server:
        calls = ask(server.model(stream=True)).message.calls
    assert [(call.name, call.arguments) for call in calls] == [("search", {"n": 1}), ("search", {"n": 2})]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@given(st.dictionaries(st.text(), VALUES, min_size=1, max_size=3), st.data())
def test_whole_arguments_are_never_changed_and_a_part_of_them_never_runs(arguments, data):
    text = json.dumps(arguments)
    part = text[: data.draw(st.integers(1, len(text) - 1))]
    whole, comma, cut = repair(
        [("", "search", t) for t in (text, text[:-1] + ",}", part)], request(), cut=False
    )
    assert whole.arguments == comma.arguments == arguments
    assert cut.problem
