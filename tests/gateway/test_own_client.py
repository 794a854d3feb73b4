"""`Controller.http_client`, with the real SDKs."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import anthropic
import openai
import pytest

from loopwarden import Agent, Controller, UsageError, open_store, tool
from loopwarden.errors import StoreError
from loopwarden.journal import events as ev
from loopwarden.journal import writer
from loopwarden.testing import ScriptedModel
from tests.gateway.own_clients import KINDS, asker, pydantic_agent, sdk
from tests.gateway.programs import FORMATS, ask, held_until
from tests.support.llama import llama_server
from tests.support.processes import until
from tests.support.provider import Answer, Provider

HELLO = [{"role": "user", "content": "Hello"}]


def once(budget=1, **options):
    return Controller(budget, **{"max_steps": 1, "max_errors": 1, "cooldown": 0.001} | options)


def run(controller, callback):
    controller.on_enter_plan(callback)
    return controller.run()


def recorded(controller, kind):
    return [entry.event for entry in open_store().events(controller.run_id, kinds=[kind.kind])]


def numbered(seen):
    return f"This is reply {seen.number}"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_call_is_held_and_recorded_and_comes_back_in_a_new_controller(format, streamed, home):
    entries = []

    def make():
        controller = once(home=home)
        client = sdk(controller, server.url, format, server.price)

        @controller.on_enter_plan
        def plan(ctx):
            entries.append([ask(client, format, stream=streamed) for _ in range(2)])
            ctx.ask("Go on?")

        return controller

    with Provider(numbered) as server:
        first = make()
        first.run()
        first.approve()
        result = make().resume(first.run_id)
    assert entries == [["This is reply 0", "This is reply 1"]] * 2
    assert (result.stop_reason, result.cost, server.count, server.connections) == (
        "max_steps",
        server.bill,
        2,
        1,
    )
    assert [asked.prompt for asked in recorded(first, ev.Asked)] == ["Hello"] * 2
    assert [reply.message.text for reply in recorded(first, ev.Replied)] == entries[0]


def through_a_question_and_a_kill(url, price, budget, cap, kinds):
    command = [
        sys.executable,
        "-m",
        "tests.gateway.own_clients",
        url,
        *map(str, (price, budget, cap)),
        *kinds,
    ]

    def start():
        return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])

    asking = start()
    open_store().answer("own", approved=True)
    killed = start()
    until(lambda: not open_store().run("own").live)
    ended = start()
    assert [each.returncode for each in (asking, killed, ended)] == [0, -signal.SIGKILL, 0], ended.stderr
    lines = [each.stdout.splitlines() for each in (asking, killed, ended)]
    assert (lines[0], lines[1], len(lines[1])) == (lines[2][:2], lines[2][:5], 5)
    result = open_store().run("own").result
    assert (result.stop_reason, result.cost_uncertain) == ("budget", 0)
    return result, len(lines[2])


@pytest.mark.slow
def test_each_sdk_runs_to_the_cap_across_a_question_and_a_kill_and_buys_nothing_twice():
    with Provider(lambda seen: Answer(numbered(seen), output_tokens=200), price=(200, 200)) as server:
        result, replies = through_a_question_and_a_kill(server.url, 200, 1, 250, KINDS)
    assert Decimal("0.8") < result.cost == server.bill <= 1
    assert [seen.messages[0].text for seen in server.requests] == [f"Count to {n}" for n in range(replies)]
    assert replies > 2 * len(KINDS)


@pytest.mark.slow
def test_the_same_holds_against_a_real_server(tmp_path):
    with llama_server(tmp_path) as llama:
        result, replies = through_a_question_and_a_kill(llama.url, 1000, "0.6", 8, KINDS)
        counts = llama.counts(1000)
    assert len(counts) == replies > len(KINDS)
    assert result.cost == Decimal(sum(map(sum, counts))) / 1000 <= Decimal("0.6")


@pytest.mark.parametrize("kind", [*KINDS[:-1], pytest.param(KINDS[-1], marks=pytest.mark.slow)])
def test_a_stop_reaches_the_run_even_if_the_callback_swallows_it_and_tries_again(kind):
    async def plan(ctx):
        for number in range(30):
            with contextlib.suppress(BaseException):
                await send("Hello", number % 2 == 1)
        return "all done"

    with Provider(lambda seen: Answer("Hi", output_tokens=200), price=(500, 500)) as server:
        controller = once(on_escalate="continue")
        send = asker(controller, kind, server.url, server.price, 250)
        result = run(controller, plan)
    assert (result.stop_reason, controller.context.plan) == ("budget", None)
    assert Decimal("0.6") < result.cost == server.bill <= 1


@pytest.mark.slow
def test_a_frameworks_tool_loop_on_its_own_event_loop_comes_back_from_the_record():
    def add(a: int, b: int) -> int:
        return a + b

    def plan(ctx):
        answer = agent.run_sync("Add them.").output
        ctx.ask("Go on?")
        return answer

    with Provider([("add", {"a": 2, "b": 3}), "Five"]) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price, asynchronous=True)
        agent = pydantic_agent(client, tools=[add])
        run(controller, plan)
        controller.approve()
        result = controller.run()
    assert (controller.context.plan, result.cost, server.requests[1].results) == ("Five", server.bill, ["5"])


@pytest.mark.parametrize("side_by_side", ["threads", "map"])
def test_calls_from_many_threads_stay_under_the_cap_and_a_question_loses_none(side_by_side):
    def one(number):
        return ask(client, "chat", f"Essay {number}", stream=number % 2 == 1, cap=300)

    def plan(ctx):
        if side_by_side == "map":
            return ctx.map(one, range(30))
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(one, range(30)))

    with Provider(lambda seen: Answer(seen.messages[0].text, output_tokens=280), price=(1, 150)) as server:
        controller = once("1.03")
        client = sdk(controller, server.url, "chat", server.price)
        parked = run(controller, plan)
        assert parked.stop_reason == "escalation" and parked.cost == server.bill <= 1
        controller.approve(budget=2)
        result = controller.run()
    assert controller.context.plan == [f"Essay {number}" for number in range(30)]
    assert (server.count, result.cost) == (30, server.bill)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_that_the_budget_cut_short_is_never_taken_for_whole(streamed):
    texts = []
    with Provider(lambda seen: Answer("word " * 2500), price=(1, 500)) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price)
        parked = run(controller, lambda: texts.append(ask(client, "chat", stream=streamed, cap=3000)))
        assert (parked.stop_reason, texts) == ("budget", [])
        assert parked.cost == server.bill <= 1


def test_after_a_raise_a_reply_that_was_cut_short_is_asked_for_again():
    with Provider(lambda seen: Answer("Long", output_tokens=9900), price=(1, 100)) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price)
        assert run(controller, lambda: ask(client, "chat", cap=10_000)).stop_reason == "escalation"
        controller.approve(budget=5)
        result = controller.run()
    assert [seen.output_tokens < 9900 for seen in server.requests] == [True, False]
    assert (controller.context.plan, result.cost) == ("Long", server.bill)


@pytest.mark.parametrize("format", ["messages", "chat"])
def test_faults_are_retried_by_the_run_and_a_broken_stream_starts_the_callback_again(format):
    script = [Answer(status=503), Answer("word " * 400, cut=True), "Whole"]
    with Provider(script) as server:
        controller = once()
        client = sdk(controller, server.url, format, server.price)
        result = run(controller, lambda: ask(client, format, stream=True))
    assert (controller.context.plan, server.count) == ("Whole", 3)
    assert result.cost - result.cost_uncertain == server.requests[2].cost and result.cost >= server.bill


def test_an_outage_parks_the_run_and_the_sdk_adds_no_retries():
    with Provider(lambda seen: Answer(status=503)) as server:
        controller = once(model_retries=2)
        client = sdk(controller, server.url, "messages", server.price, max_retries=9)
        assert (run(controller, lambda: ask(client, "messages")).stop_reason, server.count) == ("outage", 3)


def test_a_store_that_fails_parks_the_run_and_the_sdks_retry_buys_nothing(home, monkeypatch):
    commit, failures = writer.commit, [StoreError("the disk is full")]

    def failing(store, lease, batch):
        if failures and any(isinstance(entry.event, ev.Replied) for entry in batch.entries):
            raise failures.pop()
        return commit(store, lease, batch)

    monkeypatch.setattr(writer, "commit", failing)
    with Provider(numbered) as server:
        controller = once(home=home)
        client = sdk(controller, server.url, "messages", server.price, max_retries=1)
        assert run(controller, lambda: ask(client, "messages")).stop_reason == "store_failed"
        controller.run()
    assert (controller.context.plan, server.count) == ("This is reply 0", 1)


def test_the_providers_own_refusal_is_the_sdks_error():
    def plan():
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            ask(client, "chat")

    with Provider([], window=100) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price)
        result = run(controller, plan)
    assert (result.stop_reason, result.cost, server.count) == ("max_steps", 0, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_that_is_left_unread_is_settled_at_its_cost(fails, monkeypatch):
    monkeypatch.setattr("loopwarden.gateway.outlet._LONGEST_PRELUDE", 0)

    def plan():
        client.chat.completions.create(model="test", messages=HELLO, stream=True).close()
        assert not fails

    with Provider([Answer("Hi there", drip=0.2)]) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price)
        result = run(controller, plan)
    assert (result.cost, result.cost_uncertain) == (server.bill, 0)


@pytest.mark.parametrize("kind", ["openai", "async openai"])
def test_a_cancel_cuts_a_call_in_flight_and_a_pause_lets_it_finish(kind):
    def interrupted(how):
        arrived, release, controller = threading.Event(), threading.Event(), once()

        def interrupt():
            arrived.wait()
            getattr(controller, how)()
            release.set() if how == "pause" else None

        with Provider(held_until(release, arrived)) as server:
            send = asker(controller, kind, server.url, server.price, 2000)
            threading.Thread(target=interrupt).start()
            result = run(controller, lambda: send("Hello", False))
            release.set()
        return result, server

    cancelled, _ = interrupted("cancel")
    assert cancelled.stop_reason == "cancelled" and cancelled.cost == cancelled.cost_uncertain > 0
    paused, server = interrupted("pause")
    assert (paused.stop_reason, paused.cost, paused.cost_uncertain) == ("paused", server.bill, 0)


def test_the_sdks_key_and_headers_go_up_and_the_key_is_never_stored(home):
    key, headers = "sk-not-in-any-variable-0123456789", {"x-team-token": "ours", "x-title": "my loop"}

    def plan():
        with pytest.raises(openai.BadRequestError):
            ask(client, "chat")
        return ask(client, "chat", f"My settings.py says KEY = {key!r}")

    with Provider([Answer(status=400, body={"error": f"odd, for {key}"}), "Hi"]) as server:
        controller = once(home=home)
        client = sdk(controller, server.url, "chat", server.price, api_key=key, default_headers=headers)
        run(controller, plan)
    assert server.requests[1].headers.items() >= (headers | {"authorization": f"Bearer {key}"}).items()
    assert key not in str(open_store().export(controller.run_id, private=True))


@pytest.mark.parametrize(("format", "error"), [("chat", openai), ("messages", anthropic)])
def test_a_call_from_outside_any_callback_is_refused(format, error):
    with Provider(["Hi"]) as server:
        controller = once()
        client = sdk(controller, server.url, format, server.price)
        for _ in ("before the run", "after it"):
            with pytest.raises(error.BadRequestError, match="only inside that run's callbacks"):
                ask(client, format)
            controller.run()
    assert server.count == 0


@pytest.mark.parametrize(
    ("price", "call", "cause"),
    [
        (None, lambda c: ask(c, "chat"), "http_client(price=(IN, OUT))"),
        (
            (1, 2),
            lambda c: c.responses.create(model="m", input="x", tools=[{"type": "web_search"}]),
            "hosted",
        ),
        ((1, 2), lambda c: c.images.generate(prompt="A cat"), "does not serve POST /v1/images/generations"),
        ((1, 2), lambda c: c.post("/models/gemini-3-pro:generateContent", cast_to=object), "Gemini's own"),
    ],
    ids=range(4),
)
def test_what_has_no_bound_is_refused_with_its_cause(price, call, cause):
    with Provider([]) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", price)
        result = run(controller, lambda: call(client))
    assert cause in result.detail and (server.count, result.cost) == (0, 0)


def test_a_listed_model_needs_no_price_and_embeddings_and_look_ups_work():
    def plan():
        vector = client.embeddings.create(model="text-embedding-3-small", input="Hello").data[0].embedding
        return vector, client.models.list().data[0].id

    with Provider([], price=("0.02", 0)) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", None)
        result = run(controller, plan)
    assert (controller.context.plan, result.cost) == (([5, 0.5], "test"), server.bill) and server.bill
    with pytest.raises(UsageError, match="such as"):
        controller.http_client(price=3)


def test_a_blocking_client_in_a_coroutine_is_refused_and_does_not_hang():
    async def plan():
        ask(client, "chat")

    with Provider([]) as server:
        controller = once()
        client = sdk(controller, server.url, "chat", server.price)
        assert "async_http_client" in run(controller, plan).detail


def test_a_call_that_is_cancelled_is_charged_at_its_hold_and_the_callback_goes_on():
    arrived, release = threading.Event(), threading.Event()

    async def plan():
        call = asyncio.ensure_future(send("Hello", False))
        await asyncio.to_thread(arrived.wait)
        call.cancel()
        return "went on"

    with Provider(held_until(release, arrived)) as server:
        controller = once()
        send = asker(controller, "async anthropic", server.url, server.price, 2000)
        result = run(controller, plan)
        release.set()
    assert controller.context.plan == "went on" and result.cost == result.cost_uncertain > 0


def test_a_run_that_is_moved_by_hand_can_use_it(home):
    with Provider(["Hi there"]) as server:
        controller = once(home=home)
        client = sdk(controller, server.url, "messages", server.price)
        controller.on_enter_plan(lambda: ask(client, "messages", stream=True))
        controller.start()
    assert (controller.context.plan, controller.result.cost) == ("Hi there", server.bill)
    controller.cancel()


@pytest.mark.slow
def test_a_call_from_a_childs_tool_is_under_the_childs_cap_too():
    @tool
    def consult() -> str:
        """Ask an expert."""
        return ask(client, "chat")

    def plan():
        return Agent(ScriptedModel([("consult", {})] * 2), [consult], budget="0.4", on_escalate="stop").run(
            "Go."
        )

    with Provider(lambda seen: Answer("Hi", output_tokens=1900), price=(1, 190)) as server:
        controller = once(5)
        client = sdk(controller, server.url, "chat", server.price)
        result = run(controller, plan)
    child = controller.context.plan
    assert child.stop_reason == "budget" and 0 < child.cost == result.cost == server.bill <= Decimal("0.4")


@pytest.mark.slow
def test_it_needs_no_server_and_is_loaded_only_when_it_is_asked_for():
    code = (
        "import sys, loopwarden; c = loopwarden.Controller(); assert 'httpx2' not in sys.modules; "
        "c.http_client(); assert not {'uvicorn', 'starlette'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
