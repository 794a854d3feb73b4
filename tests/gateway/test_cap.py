import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anthropic
import openai
import pytest

from loopwarden import Controller, State
from loopwarden.gateway import Gateway
from loopwarden.journal import Reason, open_store
from loopwarden.journal import events as ev
from loopwarden.settings import Settings
from loopwarden.testing import ManualClock
from tests.gateway.programs import FORMATS, Served, ToolLoop, ask, body, client, post
from tests.support.provider import Answer, Provider


def until_refused(format, threads, cap):
    def program(serving):
        def work(number):
            with contextlib.suppress(anthropic.APIStatusError, openai.APIStatusError):
                while True:
                    ask(api, format, stream=bool(number % 2), cap=cap)

        with client(serving, format) as api, ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))

    return program


def thirty_cents(seen):
    return Answer("More", output_tokens=15_000, latency=0.02)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("format", FORMATS)
def test_thirty_cent_calls_stay_under_a_dollar(format, threads):
    with Provider(thirty_cents, price=(4, 20)) as server:
        run = Served(server, until_refused(format, threads, 16_000)).run()
    assert run.result.stop_reason is Reason.BUDGET
    assert Decimal("0.9") < server.bill == run.result.cost <= 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_small_calls_in_eight_threads_use_nine_tenths_of_the_cap_before_a_person_is_asked(format):
    with Provider(lambda _: Answer("More", output_tokens=1000, latency=0.01), price=(4, 20)) as server:
        run = Served(server, until_refused(format, 8, 4000), on_escalate="ask").run()
    assert run.result.stop_reason is Reason.ESCALATION
    assert Decimal("0.9") <= server.bill == run.result.cost <= Decimal("0.95")


def test_money_that_is_only_held_makes_requests_wait_for_their_whole_cap():
    def program(serving):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: post(serving, "chat", body("chat")).status_code, range(4)))

    with Provider(lambda _: Answer("Brief", latency=0.05), price=(1, 50)) as server:
        run = Served(server, program).run()
    assert run.value == [200] * 4 and {seen.cap for seen in server.requests} == {16_384}


@pytest.mark.parametrize(
    ("format", "own", "setting", "sent"),
    [
        ("responses", {}, None, {"max_output_tokens": 16_384}),
        ("chat", {}, 500, {"max_completion_tokens": 500}),
        ("chat", {"max_tokens": 700, "max_completion_tokens": 900}, None, {"max_completion_tokens": 700}),
        ("messages", {"max_tokens": 128_000}, None, {"max_tokens": 16_384}),
        ("messages", {"max_tokens": 128_000}, 8192, {"max_tokens": 8192}),
        ("messages", {"max_tokens": 128_000}, 64_000, {"max_tokens": 64_000}),
    ],
)
def test_the_output_cap_is_set_or_lowered_and_never_raised(format, own, setting, sent):
    with Provider(["Yes"]) as server:
        settings = {"max_output_tokens": setting}
        Served(server, lambda serving: post(serving, format, body(format, **own)), settings=settings).run()
    assert {name: value for name, value in server.requests[0].body.items() if "max" in name} == sent


@pytest.mark.parametrize(("cap", "budget"), [(32_000, 31_999), (8000, 6000), (1100, 1024), (1024, None)])
def test_the_thinking_budget_is_lowered_with_the_cap(cap, budget):
    request = body("messages", max_tokens=32_000, thinking={"type": "enabled", "budget_tokens": 31_999})
    with Provider(["Yes"]) as server:
        settings = {"max_output_tokens": cap}
        run = Served(server, lambda serving: post(serving, "messages", request), settings=settings).run()
    assert run.value.is_success and server.requests[0].body["thinking"].get("budget_tokens") == budget


def test_an_escalation_parks_and_after_approval_a_new_process_goes_on(tmp_path):
    def program(serving):
        while server.count < 6 and post(serving, "chat", body("chat")).is_success:
            pass

    with Provider(thirty_cents, price=(4, 20)) as server:
        first = Served(server, program, home=tmp_path, on_escalate="ask").run()
        assert first.result.stop_reason is Reason.ESCALATION and server.bill <= Decimal("0.95")
        open_store(tmp_path).answer(first.result.run_id, approved=True, budget=Decimal(3))
        second = Served(server, program, home=tmp_path).resume(first.result.run_id)
    assert (second.result.state, second.result.cost, server.count) == (State.COMPLETE, server.bill, 6)
    assert not {each.key for each in first.of(ev.Asked)} & {each.key for each in second.of(ev.Asked)}


@pytest.mark.parametrize(("choice", "reason"), [("ask", Reason.ESCALATION), ("continue", Reason.BUDGET)])
def test_a_program_that_leaves_with_a_reply_that_the_budget_cut_has_not_finished(choice, reason):
    with Provider(thirty_cents, price=(4, 20)) as server:
        run = Served(server, lambda s: post(s, "chat", body("chat")), "0.2", on_escalate=choice).run()
    assert run.value.is_success and run.result.stop_reason is reason


@pytest.mark.slow
def test_the_cooldown_threshold_holds_one_request_for_one_rest():
    clock = ManualClock()
    with Provider(lambda _: Answer("More", output_tokens=1000), price=(0, 20)) as server:
        run = Served(server, until_refused("chat", 1, 1000), clock=clock, cooldown=7).run()
    assert (clock.sleeps, server.bill, run.result.stop_reason) == ([7], 1, Reason.BUDGET)


def test_two_runs_share_a_budget(tmp_path):
    open_store(tmp_path).budgets.set("team", 1)
    with Provider(thirty_cents, price=(4, 20)) as server, ThreadPoolExecutor(2) as pool:
        program = until_refused("messages", 2, 16_000)
        runs = [Served(server, program, 5, home=tmp_path, shared_budget="team") for _ in range(2)]
        results = [run.result for run in pool.map(Served.run, runs)]
    assert Decimal("0.9") < server.bill == sum(result.cost for result in results) <= 1


def test_a_short_wait_for_a_refill_holds_the_request(tmp_path):
    open_store(tmp_path).budgets.set("team", "0.33", per=1)
    starts = []

    def program(serving):
        starts.append([post(serving, "chat", body("chat")).status_code for _ in range(3)])

    with Provider(thirty_cents, price=(4, 20)) as server:
        Served(server, program, 5, home=tmp_path, shared_budget="team").run()
    assert starts[0] == [200] * 3


def test_a_provider_that_ignores_the_cap_stops_the_run_after_the_program_has_its_reply():
    with Provider([Answer("Long", output_tokens=5000, ignore_cap=True)]) as server:
        run = Served(server, lambda serving: ask(client(serving, "chat"), "chat")).run()
    assert (run.value, run.result.stop_reason, run.result.cost) == ("Long", Reason.OVERSPEND, server.bill)


def test_a_program_that_outstays_its_refusal_is_cancelled():
    controller, cancelled = Controller("0.001"), []

    async def program(serving):
        await asyncio.to_thread(post, serving, "chat", body("chat"))
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    @controller.on_enter_execute
    async def execute(ctx):
        async with gateway.serve(ctx) as serving:
            await serving.until(program(serving), grace=0.3)

    with Provider([]) as server:
        gateway = Gateway(controller, Settings(base_url=server.url, price=(4, 20)))
        assert (controller.run().stop_reason, cancelled) == (Reason.BUDGET, [True])


# The bound on the input


def held_input(run):
    caps = [replied.output_cap for replied in run.of(ev.Replied)]
    return [held.amount.tokens - cap for held, cap in zip(run.of(ev.Held), caps, strict=True)]


def reading(seen):
    return Answer(calls=[("shell", {"command": f"cat {seen.number}"})], thinking=300)


@pytest.mark.parametrize("text", ["plain words ", "0a9f", "你好😀", '\n"\\'])
@pytest.mark.parametrize("format", FORMATS)
def test_every_hold_covers_what_the_provider_counts(format, text):
    loop = ToolLoop(format, lambda arguments: f"{arguments} {text * 500}")
    with Provider(reading) as server:
        run = Served(server, lambda serving: loop(serving, 5)).run()
    assert all(held >= seen.input_tokens for held, seen in zip(held_input(run), server.requests, strict=True))


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_history_is_held_at_the_providers_count_even_after_a_resume(format, tmp_path):
    loop = ToolLoop(format, lambda arguments: f"{arguments} done")
    loop.history[0]["content"] = "long words " * 10_000
    script = [Answer(calls=[("shell", {})], thinking=300), Answer(status=402), "End"]
    with Provider(script) as server:
        first = Served(server, loop, home=tmp_path).run()
        second = Served(server, loop, home=tmp_path).resume(first.result.run_id)
    counted = server.requests[-1].input_tokens
    assert counted <= held_input(second)[0] < counted + 3000 < 110_000 / 2


def test_a_rewritten_history_is_held_by_its_bytes_again():
    def program(serving):
        for middle in ("a", "9" * 20_000):
            texts = ["Begin", middle, *"bcdefg", "End"]
            history = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
            post(serving, "chat", body("chat", history), headers={"x-session-id": "one"})

    with Provider(["One", "Two"]) as server:
        run = Served(server, program).run()
    assert held_input(run)[1] >= server.requests[1].input_tokens > 20_000


def test_encrypted_reasoning_is_held_at_the_tokens_that_were_billed_for_it():
    sealed = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "short"}
    usage = {"input_tokens": 9, "output_tokens": 9000, "output_tokens_details": {"reasoning_tokens": 8990}}
    said = {"role": "assistant", "content": "Yes"}

    def program(serving):
        post(serving, "responses", body("responses"))
        for content in ("short", "unseen"):
            history = [{"role": "user", "content": content}, sealed | {"encrypted_content": content}, said]
            post(serving, "responses", body("responses", history))

    with Provider([Answer(body={"output": [sealed], "usage": usage}), "Two", "Three"]) as server:
        _, seen, unseen = held_input(Served(server, program).run())
    assert 8990 < seen < 10_000 and unseen > 16_384


@pytest.mark.parametrize("size", [100, 2_000_000])
@pytest.mark.parametrize(
    ("format", "image", "tokens"),
    [
        ("messages", lambda data: {"type": "image", "source": {"type": "base64", "data": data}}, 5000),
        ("responses", lambda data: {"type": "input_image", "image_url": f"data:,{data}"}, 50_000),
        ("chat", lambda data: {"type": "image_url", "image_url": {"url": f"data:,{data}"}}, 50_000),
    ],
)
def test_an_image_is_held_at_an_allowance_whatever_its_bytes(format, image, tokens, size):
    request = body(format, [{"role": "user", "content": [image("A" * size)]}])
    with Provider([]) as server:
        run = Served(server, lambda serving: post(serving, format, request), 100, budget_unit="tokens").run()
    needed = int(run.result.detail.split("may take ")[1].split()[0].replace(",", ""))
    assert tokens < needed < tokens + 1000


def test_a_request_for_the_one_hour_cache_is_held_at_its_rate():
    def program(serving):
        for mark in ({}, {"ttl": "1h"}):
            block = {"type": "text", "text": "x" * 100_000, "cache_control": {"type": "ephemeral"} | mark}
            post(serving, "messages", body("messages", [{"role": "user", "content": [block]}]))

    with Provider(["One", "Two"], price=(1, 0)) as server:
        short, long = Served(server, program).run().of(ev.Held)
    assert long.amount.cost / short.amount.cost == Decimal(2) / Decimal("1.25")
