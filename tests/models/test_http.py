import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from loopwarden.errors import UsageError
from loopwarden.models import KEY_VARIABLES, HttpModel
from tests.models.asking import ask, chat_reply, every_format, request, streamed_or_not
from tests.support.provider import Answer, Provider


def sent_by(spec, **options):
    """The request that a model makes, caught before it leaves the process."""
    caught = []

    def catch(request):
        caught.append(request)
        return httpx.Response(200, json=chat_reply() | {"output": [], "content": []})

    ask(HttpModel(spec, transport=httpx.MockTransport(catch), **options))
    return caught[0]


def test_importing_and_building_a_model_loads_no_heavy_library():
    code = "import sys, loopwarden.models as m; m.HttpModel('openai:gpt-5'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"httpx", "genai_prices"} & set(loaded.split())


@pytest.mark.parametrize(
    ("provider", "variable", "url"),
    [
        ("openai", "OPENAI_API_KEY", "https://api.openai.com/v1/responses"),
        ("anthropic", "ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
        ("deepseek", "DEEPSEEK_API_KEY", "https://api.deepseek.com/v1/chat/completions"),
        ("openrouter", "OPENROUTER_API_KEY", "https://openrouter.ai/api/v1/chat/completions"),
        ("mimo", "MIMO_API_KEY", "https://api.xiaomimimo.com/v1/chat/completions"),
        (
            "gemini",
            "GOOGLE_API_KEY",
            "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        ),
    ],
)
def test_a_hosted_provider_needs_its_own_key(provider, variable, url, monkeypatch):
    monkeypatch.setenv("LOOPWARDEN_API_KEY", "another")
    with pytest.raises(UsageError, match=variable):
        HttpModel(f"{provider}:x").connect()
    monkeypatch.setenv(variable, "secret\n")
    sent = sent_by(f"{provider}:x")
    assert sent.url == url
    assert sent.headers.get("x-api-key") == "secret" or sent.headers["authorization"] == "Bearer secret"
    assert variable in KEY_VARIABLES


def test_a_compatible_server_is_not_sent_another_providers_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert "authorization" not in sent_by("compatible:x", base_url="http://localhost:1").headers


def test_openai_is_asked_for_the_tier_that_was_priced():
    assert b'"service_tier":"default"' in sent_by("openai:gpt-5-mini", api_key="k").content


@pytest.mark.parametrize(
    ("provider", "base", "path"),
    [
        ("compatible", "", "/v1/chat/completions"),
        ("compatible", "/api/v4/", "/api/v4/chat/completions"),
        ("compatible", "/chat/completions", "/chat/completions"),
        ("compatible", "/d?api-version=1", "/d/chat/completions?api-version=1"),
        ("anthropic", "/anthropic", "/anthropic/v1/messages"),
    ],
)
def test_a_base_url_is_taken_as_people_write_it(provider, base, path):
    sent = sent_by(f"{provider}:x", base_url=f"http://localhost:1{base}", api_key="k")
    assert sent.url == f"http://localhost:1{path}"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *(({"spec": spec}, "PROVIDER:NAME") for spec in ("gpt-5", "openai:", "opnai:gpt-5", "openai:a\x1bb")),
        ({"spec": "compatible:x"}, "needs a base URL"),
        *(
            ({"base_url": url}, "http or https")
            for url in ("", "localhost:80", "ftp://x", "http://x:hunter2", "http://[")
        ),
        *(
            ({"base_url": url}, "credentials")
            for url in ("https://me:hunter2@x/v1", "https://x/v1?key=hunter2")
        ),
        *(({"thinking": value}, "thinking must be") for value in ("lots", -1, True, 1.5)),
        ({"timeout": 0}, "timeout"),
        ({"context_window": -1}, "context window"),
        ({"price": (1, 2)}, "must be a Price"),
        ({"extra": {"temperature": float("nan")}}, "JSON"),
        *(
            ({"extra": {name: 9}}, f"cannot set {name}")
            for name in ("max_tokens", "n", "tools", "stream_options")
        ),
        ({"api_key": "hunter2\r\nx: y"}, "OPENAI_API_KEY"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_repeated(options, named):
    with pytest.raises(UsageError, match=named) as caught:
        HttpModel(**{"spec": "openai:gpt-5"} | options).connect()
    assert "hunter2" not in str(caught.value)
    assert str(caught.value).isprintable()


def test_extra_fields_are_sent_but_no_tool_choice_without_tools():
    with Provider(["ok", "ok"]) as server:
        model = server.model(extra={"temperature": 0, "tool_choice": "required"})
        ask(model)
        ask(model, tools=())
    assert [(r.body["temperature"], r.body.get("tool_choice")) for r in server.requests] == [
        (0, "required"),
        (0, None),
    ]


def test_a_local_server_is_not_called_through_the_proxy(monkeypatch):
    with Provider(["direct"]) as server, Provider([]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert ask(server.model()).message.text == "direct"
        assert proxy.connections == 0


@every_format
@streamed_or_not
def test_one_connection_serves_every_call_while_any_run_is_connected(format, stream):
    async def calls(model):
        async with model.connect():
            for _ in range(3):
                async with model.connect():
                    await model.complete(request())

    with Provider(lambda _: "ok") as server:
        asyncio.run(calls(server.model(format, stream=stream)))
    assert (server.count, server.connections) == (3, 1)


def test_a_cancelled_call_leaves_the_model_usable():
    async def calls(model):
        async with model.connect():
            slow = asyncio.create_task(model.complete(request()))
            while not server.count:
                await asyncio.sleep(0.01)
            slow.cancel()
            with pytest.raises(asyncio.CancelledError):
                await slow
            return await model.complete(request())

    with Provider([Answer("slow", drip=3600), "next"]) as server:
        assert asyncio.run(calls(server.model(stream=True))).message.text == "next"


def test_one_model_serves_several_event_loops_at_once():
    with Provider(lambda _: Answer("ok", latency=0.01)) as server, ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(ask, [server.model()] * 16))
    assert sum(reply.cost for reply in replies) == server.bill


@pytest.mark.slow
def test_hundreds_of_calls_are_in_flight_together():
    many, barrier = 400, asyncio.Barrier(400)  # both ends of each fit the usual limit of 1,024 open files

    async def when_all_have_come(_):
        await barrier.wait()
        return "ok"

    async def calls(model):
        return await asyncio.gather(*(model.complete(request()) for _ in range(many)))

    with Provider(when_all_have_come) as server:
        replies = asyncio.run(calls(server.model(timeout=120)))
    assert sum(reply.cost for reply in replies) == server.bill
