import copy
import json
import random

import anthropic
import pytest

from loopwarden import Controller, State, UsageError
from loopwarden.gateway import Gateway
from loopwarden.journal import events as ev
from loopwarden.models import KEY_VARIABLES
from loopwarden.settings import Settings
from tests.gateway.programs import FORMATS, Served, ToolLoop, Unchecked, body, client, post
from tests.support.provider import Answer, Provider


def saying(*blocks):
    return {"history": [{"role": "user", "content": list(blocks)}]}


SEARCH = {"type": "web_search"}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBER"}}
UNBOUNDED = [
    ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "hosted tool web_search_2025"),
    ("messages", {"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
    ("messages", {"compaction": {}}, "compaction"),
    ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
    ("messages", {"speed": "fast"}, "speed fast"),
    ("messages", {"max_tokens": -1}, "above zero"),
    ("messages", saying(PDF), "document"),
    ("messages", saying({"type": "tool_result", "tool_use_id": "a", "content": [PDF]}), "document"),
    ("messages", saying({"type": "tool_addition", "tool": {"definition": SEARCH}}), "hosted tool"),
    ("responses", {"tools": [SEARCH]}, "hosted tool web_search"),
    ("responses", {"tools": [{"type": "namespace", "tools": [SEARCH]}]}, "hosted tool"),
    ("responses", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "hosted tool"),
    ("responses", {"history": [{"type": "additional_tools", "tools": [SEARCH]}]}, "hosted tool"),
    ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ("responses", {"background": True}, "background"),
    ("responses", {"history": [{"id": "msg_1"}]}, "item_reference"),
    ("responses", {"history": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
    ("responses", {"history": [{"type": "configuration_update", "tools": [SEARCH]}]}, "configuration_up"),
    ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ("responses", saying({"type": "input_file", "file_url": "x"}), "input_file"),
    ("chat", {"n": 129}, "the limit is 128"),
    ("chat", {"max_tokens": 0}, "above zero"),
    ("chat", {"modalities": ["text", "audio"]}, "audio"),
    ("chat", {"web_search_options": {}}, "web_search_options"),
    ("chat", {"service_tier": "priority"}, "service_tier priority"),
    ("chat", {"model": "gpt-5-search-api"}, "fees beyond its tokens"),
    ("chat", {"model": None}, "names no model"),
    ("chat", {"messages": "Hello"}, "not in the Chat format"),
    ("chat", saying({"type": "input_audio"}), "input_audio"),
]


def test_what_cannot_be_bounded_is_refused_with_its_cause_and_the_run_goes_on():
    def program(serving):
        return [post(serving, format, body(format, **fields)) for format, fields, _ in UNBOUNDED]

    with Provider([]) as server:
        run = Served(server, program).run()
    for response, (_, _, cause) in zip(run.value, UNBOUNDED, strict=True):
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
        assert any(cause in hit.evidence for hit in run.of(ev.GuardHit))
    assert (server.count, run.result.cost, run.result.state) == (0, 0, State.COMPLETE)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"path": "/v1/batches", "json": {}}, 404, "does not serve POST /v1/batches"),
        ({"content": b"{"}, 400, "JSONDecodeError"),
        ({"content": b"[" * 100_000}, 400, "RecursionError"),
        ({"content": b'{"temperature": NaN}'}, 400, "NaN"),
        ({"content": b"x", "headers": {"content-encoding": "gzip"}}, 415, "compressed"),
        ({"content": bytes(2**25 + 1)}, 413, "larger than the limit"),
        ({"content": (bytes(2**20) for _ in range(33))}, 413, "larger than the limit"),
        ({"json": body("chat", [{"role": "user"}] * 100_001)}, 413, "100,000 messages"),
    ],
    ids=range(8),
)
@pytest.mark.slow
def test_a_request_that_cannot_be_read_is_refused(options, status, cause):
    with Provider([]) as server:
        run = Served(server, lambda serving: post(serving, "chat", **options)).run()
    assert run.value.status_code == status and cause in run.serving.refusal and not server.count


def test_an_unpriced_model_is_refused_under_a_dollar_cap_and_a_listed_one_is_served():
    def program(serving):
        return [post(serving, "chat", body("chat", model=name)) for name in ("gpt-unknown", "gpt-4.1")]

    with Provider(["Yes"], price=(2, 8)) as server:
        run = Served(server, program, settings={"price": None}).run()
    assert "--price" in run.value[0].text and run.value[1].is_success
    assert run.result.cost == server.bill


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("chat", {"modalities": ["text"], "functions": []}),
        ("messages", {"mcp_servers": []}),
        ("responses", {"context_management": []}),
    ],
)
def test_a_field_that_turns_nothing_on_is_not_refused(format, fields):
    with Provider(["Yes"]) as server:
        run = Served(server, lambda serving: post(serving, format, body(format, **fields))).run()
    assert run.value.is_success and run.result.cost == server.bill


@pytest.mark.parametrize(
    ("format", "maker", "name", "usual"),
    [
        ("chat", "OPENAI", "OPENAI_BASE_URL", "https://api.openai.com/v1"),
        ("responses", "OPENAI", "OPENAI_API_BASE", "https://api.openai.com/v1/"),
        ("messages", "ANTHROPIC", "ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    ],
)
def test_the_key_for_another_server_is_not_sent_to_the_maker(format, maker, name, usual, monkeypatch):
    def check(**settings):
        Gateway(Controller(), Settings(**settings)).check(format)

    monkeypatch.setenv(f"{maker}_API_KEY", "the-key-of-a-proxy")
    monkeypatch.setenv(name, "https://proxy.example/v1")
    with pytest.raises(UsageError, match=f"{name} .* --base-url"):
        check()
    check(base_url="https://proxy.example/v1")
    check(model=f"{maker.lower()}:named")
    monkeypatch.setenv(name, usual)
    check()


@pytest.mark.parametrize(("budget", "price"), [(0, None), (1, (0, 0))])
def test_a_local_or_free_model_takes_fields_that_we_do_not_know(budget, price):
    with Provider(["Yes"]) as server:
        settings = {"model": "compatible:mine", "price": price}
        run = Served(server, lambda s: post(s, "chat", body("chat", grammar="x")), budget, settings=settings)
        run.run()
    assert (server.requests[0].body["grammar"], run.result.cost) == ("x", 0)


def test_a_field_that_is_given_twice_reaches_the_provider_once():
    text = json.dumps(body("chat"))[:-1] + ', "n": 9, "n": 1}'
    with Provider(["Yes"]) as server:
        Served(server, lambda serving: post(serving, "chat", content=text)).run()
    sent = server.requests[0]
    assert int(sent.headers["content-length"]) == len(json.dumps(sent.body, separators=(",", ":")))


@pytest.mark.parametrize(
    ("settings", "formats", "cause"),
    [
        ({}, [], "OPENAI_API_KEY; or .* ANTHROPIC_API_KEY"),
        ({"model": "compatible:mine"}, [], "needs a base URL"),
        ({"model": "compatible:x", "base_url": "http://localhost:1/v1", "budget": 1}, [], "--price"),
        ({"model": "anthropic:claude-opus-5-5"}, ["responses"], "does not translate"),
        ({"model": "compatible:x", "base_url": "https://models.example/v1", "budget": 1}, [], "--price"),
    ],
)
def test_settings_that_can_serve_nothing_are_refused_before_the_run(settings, formats, cause, monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError, match=cause):
        Gateway(Controller(), Settings(**settings)).check(*formats)


def damaged(value, chance):
    """A copy in which one value, at any depth, is of another type."""
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        value, at = copy.copy(value), chance.choice(list(value if type(value) is dict else range(len(value))))
        value[at] = damaged(value[at], chance)
        return value
    return chance.choice([None, True, -1, 10**30, 0.5, "", "\ud800\0", [], [[]], {}, {"type": {}}])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_no_damaged_request_fails_the_run(format, tmp_path):
    loop, chance = ToolLoop(format), random.Random(1)

    def program(serving):
        loop(serving, 2)
        whole = loop.request() | {"stream": True, "stream_options": {}, "thinking": {"budget_tokens": 1024}}
        whole.pop("include", None)  # which the test server trusts
        texts = (json.dumps(damaged(whole, chance)) for _ in range(150))
        return {post(serving, format, content=text).status_code for text in texts}

    def script(seen):
        return Answer(calls=[("shell", {"command": str(seen.number)})], thinking=3, usage=False)

    with Unchecked(script) as server:
        settings = {"stuck_threshold": "unlimited"}
        run = Served(server, program, 1000, home=tmp_path, settings=settings).run()
    assert (run.value, run.result.state, run.of(ev.Failed)) == ({200, 400}, State.COMPLETE, [])


def test_anthropics_tool_runner_goes_on_without_the_thread_that_it_asks_for():
    @anthropic.beta_tool
    def look(place: str) -> str:
        """Look there."""
        return f"nothing in the {place}"

    def program(serving):
        request = body("messages", tools=[look])
        return client(serving, "messages").beta.messages.tool_runner(**request).until_done().content[0].text

    with Provider([("look", {"place": "attic"}), "Not found"]) as server:
        run = Served(server, program).run()
    assert (run.value, run.serving.refusal, run.result.cost) == ("Not found", "", server.bill)
    assert server.requests[1].results == ["nothing in the attic"]
    assert not any("thread" in seen.body for seen in server.requests)
