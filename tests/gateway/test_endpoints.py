"""What ordinary programs send beyond a plain chat, each served under the cap."""

from decimal import Decimal

import openai
import pytest

from loopwarden.journal import events as ev
from tests.gateway.programs import SCHEMA, Served, Unchecked, body, client, post
from tests.support.provider import KEY, KEYS, Answer, Provider

HELLO = [{"role": "user", "content": "Hello"}]


def until_refused(call):
    def program(serving):
        sdk = client(serving, "chat")
        with pytest.raises(openai.BadRequestError, match="the run has stopped"):
            while True:
                call(sdk)

    return program


@pytest.mark.parametrize("given", ["7" * 900, ["7" * 300] * 3, [7] * 900, [[7] * 300] * 3], ids=range(4))
def test_embeddings_of_texts_or_tokens_are_served_up_to_the_cap(given):
    vectors = []

    def embed(sdk):
        vectors.append(sdk.embeddings.create(model="test", input=given, dimensions=2).data[0].embedding)

    with Provider([], price=(100, 0)) as server:
        run = Served(server, until_refused(embed)).run()
    assert run.result.stop_reason == "budget" and Decimal("0.6") < run.result.cost == server.bill <= 1
    assert len(vectors) == server.count and vectors[0][1] == 0.5


def test_embeddings_keep_their_own_model_and_its_listed_price(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    request = {"model": "text-embedding-3-small", "input": "Hello"}
    with Provider([], price=("0.02", 0)) as server:
        settings = {"model": "openai:gpt-4.1", "price": (2, 8)}
        run = Served(server, lambda s: post(s, "chat", request, path="/embeddings"), settings=settings).run()
    assert server.requests[0].body == request and run.result.cost == server.bill > 0


def test_models_are_listed_and_tokens_are_counted_for_nothing(monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)

    def program(serving):
        gpt, claude = client(serving, "chat"), client(serving, "messages")
        listed = [sdk.models.list().data[0].id for sdk in (gpt, claude)]
        gpt.models.retrieve("gpt-4.1")
        thinking = {"type": "enabled", "budget_tokens": 2000}
        counts = [
            claude.beta.messages.count_tokens(model="claude-test", messages=HELLO, thinking=thinking),
            gpt.responses.input_tokens.count(model="test", input="Hello"),
        ]
        return listed, [count.input_tokens > 0 for count in counts]

    with Provider([]) as server:
        run = Served(server, program, "0.000001").run()
    assert (run.value, run.result.state, run.of(ev.Held)) == ((["test"] * 2, [True] * 2), "complete", [])
    paths = ["models", "models", "models/gpt-4.1", "messages/count_tokens", "responses/input_tokens"]
    assert [path for path, *_ in server.look_ups] == [f"/v1/{path}" for path in paths]
    assert all(KEY in str(sent) and run.serving.key not in str(sent) for _, sent, _ in server.look_ups)
    assert server.look_ups[3][2]["thinking"]["budget_tokens"] == 2000


@pytest.mark.parametrize("streamed", [False, True])
def test_several_replies_share_one_hold_and_stay_under_the_cap(streamed):
    choices = set()

    def ask(sdk):
        reply = sdk.chat.completions.create(
            model="test", messages=HELLO, n=5, max_tokens=900, stream=streamed
        )
        choices.update(choice.index for each in (reply if streamed else [reply]) for choice in each.choices)

    with Provider(lambda seen: Answer("One of five", output_tokens=900), price=(1, 50)) as server:
        run = Served(server, until_refused(ask)).run()
    assert run.result.stop_reason == "budget" and Decimal("0.9") < run.result.cost == server.bill <= 1
    assert [seen.cap for seen in server.requests][:4] == [900] * 4 and server.requests[-1].cap < 900
    assert (choices, run.of(ev.Replied)[0].message.text) == (set(range(5)), "One of five")


@pytest.mark.parametrize("streamed", [False, True])
def test_the_older_functions_are_served_and_a_loop_of_them_is_stopped(streamed):
    history = list(HELLO)

    def ask(sdk):
        functions = [{"name": "shell", "parameters": SCHEMA}]
        reply = sdk.chat.completions.create(
            model="test", messages=history, functions=functions, function_call="auto", stream=streamed
        )
        said = [chunk.choices[0].delta for chunk in reply] if streamed else [reply.choices[0].message]
        arguments = "".join(each.function_call.arguments for each in said if each.function_call)
        history.append({"role": "assistant", "function_call": {"name": "shell", "arguments": arguments}})
        history.append({"role": "function", "name": "shell", "content": "the same"})

    with Provider(lambda seen: ("shell", {"command": "ls"})) as server:
        run = Served(server, until_refused(ask)).run()
    assert (run.result.stop_reason, run.result.cost) == ("stuck", server.bill)
    assert run.of(ev.Replied)[0].message.calls[0].arguments == {"command": "ls"}
    assert len({reply.conversation for reply in run.of(ev.Replied)}) == 1


def test_an_output_cap_of_zero_fills_the_cache_and_holds_no_output():
    marked = [{"type": "text", "text": "7" * 2000, "cache_control": {"type": "ephemeral"}}]
    request = body("messages", max_tokens=0, system=marked)
    with Provider(["Unsaid"], price=(3, 10_000), cache=True) as server:
        run = Served(server, lambda serving: post(serving, "messages", request), "0.01").run()
    assert (run.value.json()["content"], server.requests[0].cap) == ([], 0)
    assert (run.result.state, run.result.cost, run.serving.cuts) == ("complete", server.bill, {})


def document(source):
    block = {"type": "document", "source": source, "title": "Notes", "citations": {"enabled": True}}
    return {"history": [{"role": "user", "content": [block]}]}


def clicked(*content):
    call = {"type": "tool_use", "id": "a", "name": "navigate", "toolset_name": "browser", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "toolset_name": "browser", "content": [*content]}
    return [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def screenshots(images):
    history = list(HELLO)
    for number, image in enumerate(images):
        call = {"type": "computer_call", "call_id": f"call_{number}", "actions": [{"type": "screenshot"}]}
        output = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{image}"}
        history.append(call | {"pending_safety_checks": [{"id": "a"}]})
        history.append({"type": "computer_call_output", "call_id": call["call_id"], "output": output})
    return history


TEXT = "7" * 9000
TABS = {"type": "browser_state", "tabs": [{"tab_id": "1", "title": TEXT, "url": "", "active": True}]}
BROWSER = {"type": "browser_toolset_20260801", "configs": {"zoom": {"enabled": False}}}
PREVIEW = {
    "type": "computer_use_preview",
    "display_width": 800,
    "display_height": 600,
    "environment": "linux",
}
BOUNDED = [
    ("chat", {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}, 0),
    ("responses", {"prompt_cache_options": {"prewarm": True, "ttl": "12h"}}, 0),
    ("messages", {"server_timeout_minutes": 15}, 0),
    ("messages", document({"type": "text", "media_type": "text/plain", "data": TEXT}), 10_000),
    ("messages", document({"type": "content", "content": [{"type": "text", "text": TEXT}]}), 10_000),
    ("messages", {"tools": [{"type": "computer_20251124", "name": "computer", "enable_zoom": True}]}, 4096),
    ("messages", {"tools": [{"type": "computer_toolset_20260801"}]}, 16_384),
    ("messages", {"tools": [BROWSER], "history": clicked(TABS)}, 25_000),
    ("responses", {"tools": [PREVIEW]}, 4096),
    ("responses", {"tools": [{"type": "computer"}], "history": screenshots("AB")}, 100_000),
]


@pytest.mark.parametrize(("format", "fields", "hidden"), BOUNDED, ids=range(len(BOUNDED)))
def test_these_reach_the_provider_as_they_are_and_the_hold_covers_them(format, fields, hidden):
    request = body(format, **fields)
    with Unchecked(["Yes"]) as server:
        run = Served(server, lambda serving: post(serving, format, request)).run()
    assert run.value.is_success, run.value.text
    assert server.requests[0].body.items() >= request.items()
    assert run.of(ev.Held)[0].amount.tokens - run.of(ev.Replied)[0].output_cap > hidden


@pytest.mark.parametrize(("images", "reason"), [("ABCDEFG", "completed"), ("AAAAAAA", "stuck")])
def test_new_screenshots_are_progress_and_the_same_one_is_a_loop(images, reason):
    def program(serving):
        for number in range(len(images) + 1):
            request = body("responses", screenshots(images[:number]), tools=[{"type": "computer"}])
            post(serving, "responses", request, headers={"thread-id": "main"})

    with Unchecked(lambda seen: "Looking") as server:
        assert Served(server, program, 10).run().result.stop_reason == reason


def test_geminis_own_client_is_told_what_to_use():
    def program(serving):
        path, headers = (
            "/v1beta/models/gemini-3-pro:generateContent",
            {"authorization": "", "x-goog-api-key": "k"},
        )
        return post(serving, "chat", {"contents": []}, path=path, headers=headers)

    with Provider([]) as server:
        assert "Gemini's own clients" in Served(server, program).run().value.json()["error"]["message"]


def test_a_lone_reply_is_read_whole_however_its_pieces_are_numbered():
    pieces = [{"choices": [{"index": at, "delta": {"content": word}}]} for at, word in enumerate(["A", "B"])]
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    last = {"choices": [{"index": 2, "delta": {}, "finish_reason": "stop"}], "usage": usage}
    with Provider([Answer(body=[*pieces, last])]) as server:
        run = Served(server, lambda serving: post(serving, "chat", body("chat", stream=True))).run()
    assert (run.serving.text, run.result.cost_uncertain) == ("AB", 0)
