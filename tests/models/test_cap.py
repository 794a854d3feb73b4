"""The cap, judged by the bill of a server that counts for itself."""

import asyncio
import json
import os
import random
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopwarden import Agent, tool
from loopwarden.journal import open_store
from tests.models.asking import every_format, streamed_or_not
from tests.support.provider import KEYS, SPECS, Answer, Provider

ALPHABETS = {"digits": "0123456789", "hex": "0123456789abcdef", "cjk": "漢字鬱齉龘靐麤纛饕餮魑魅"}
TO_THE_END = {"on_escalate": "continue", "cooldown": 0, "max_steps": "unlimited"}


@tool(effect="read")
def page(number: int, kind: str = "digits", size: int = 20) -> str:
    """Read a page."""
    return "".join(random.Random(number).choices(ALPHABETS[kind], k=size))


def reading(seen, kind="digits", size=20, **answer):
    """A reply that asks for a page that no other has."""
    return Answer(calls=[("page", {"number": seen.number, "kind": kind, "size": size})], **answer)


def dollars(server, input_tokens, output_tokens):
    return (server.price[0] * input_tokens + server.price[1] * output_tokens) / 10**6


RATES = st.decimals("0.01", "80", places=2)
TROUBLE = [{"cut": True}, {"usage": False}, *({"status": status} for status in (429, 500, 503, 529))]
STEPS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(list(ALPHABETS)),
        "size": st.integers(20, 3000),
        "output_tokens": st.integers(50, 3000),
        "thinking": st.sampled_from([0, 0, 40, 1500]),
    }
)


@pytest.mark.slow
@settings(max_examples=50)
@given(
    format=st.sampled_from(list(SPECS)),
    stream=st.booleans(),
    cache=st.booleans(),
    price=st.tuples(RATES, RATES),
    room=st.integers(500, 40_000),
    max_output_tokens=st.sampled_from([600, 2048, 8192]),
    steps=st.lists(st.tuples(STEPS, st.just({}) | st.sampled_from(TROUBLE)), min_size=1, max_size=8),
)
def test_the_bill_never_passes_the_cap_or_the_cost(
    format, stream, cache, price, room, max_output_tokens, steps
):
    def script(seen):
        step, trouble = steps[seen.number % len(steps)]
        return reading(seen, **step, **trouble)

    with Provider(script, price=price, cache=cache) as server:
        cap = dollars(server, room, room // 10)
        model = server.model(format, stream=stream)
        result = Agent(model, [page], budget=cap, max_output_tokens=max_output_tokens, **TO_THE_END).run(
            "Read."
        )
    assert result.stop_reason in ("budget", "no_answer", "outage")
    assert result.cost - result.cost_uncertain <= server.bill <= result.cost <= cap


@pytest.mark.parametrize("kind", ALPHABETS)
def test_a_dense_result_that_a_quarter_of_its_length_would_let_through_is_not_sent(kind):
    with Provider(lambda seen: reading(seen, kind, 8000), price=(10, 10)) as server:
        cap = dollars(server, 6000, 0)
        result = Agent(server.model(), [page], budget=cap, **TO_THE_END).run("Read.")
    assert (result.stop_reason, result.tool_calls, server.count) == ("budget", 1, 1)


@every_format
def test_small_calls_use_nine_tenths_of_the_cap(format):
    with Provider(lambda seen: reading(seen, output_tokens=1000), price=(1, 15)) as server:
        result = Agent(server.model(format), [page], budget="0.80", **TO_THE_END).run("Read.")
    assert max(seen.cost for seen in server.requests) < Decimal("0.80") * Decimal("0.03")
    assert result.stop_reason == "budget"
    assert Decimal("0.72") <= server.bill == result.cost <= Decimal("0.80")


def test_the_last_twentieth_waits_for_a_person_even_if_one_call_would_jump_the_line():
    with Provider(lambda seen: reading(seen, output_tokens=8000), price=(1, 30)) as server:
        agent = Agent(server.model(), [page], budget=1, cooldown=0)
        parked = agent.run("Read.")
        assert (parked.stop_reason, parked.exit_status) == ("escalation", 4)
        assert Decimal("0.9") < server.bill <= Decimal("0.95")
        agent.approve(parked.run_id)
        result = agent.resume(parked.run_id)
    assert Decimal("0.95") < server.bill == result.cost <= 1


@every_format
def test_a_cut_stream_stays_charged_and_its_retry_is_reserved_anew(format):
    with Provider([Answer("lost " * 50, cut=True), "done"]) as server:
        agent = Agent(server.model(format, stream=True), [], budget=1, cooldown=0)
        result = agent.run("Answer.")
    first, _ = (entry.event.amount.cost for entry in agent.store.events(result.run_id, kinds=["held"]))
    assert result.content == "done"
    assert result.cost_uncertain == first > server.requests[0].cost
    assert result.cost == first + server.requests[1].cost


@streamed_or_not
def test_a_run_is_charged_for_cache_writes_once(stream):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 12304, "output_tokens": 550}
    with Provider([Answer("done", usage=usage)], price=(3, 15)) as server:
        result = Agent(server.model("messages", stream=stream), [], budget=1).run("7" * 12_000)
    assert (result.content, result.cost) == ("done", Decimal("0.054399"))


@every_format
def test_thinking_the_allowance_away_starts_no_paid_loop(format):
    with Provider(lambda _: Answer("never", thinking=10**6)) as server:
        result = Agent(server.model(format), [], budget=100, max_output_tokens=2000).run("Think.")
    assert (result.stop_reason, server.count, result.cost) == ("no_answer", 3, server.bill)


def test_a_provider_that_ignores_the_output_cap_is_charged_truly_and_the_run_stops():
    with Provider(lambda seen: reading(seen, output_tokens=50_000, ignore_cap=True)) as server:
        result = Agent(server.model(), [page], budget=5).run("Read.")
    assert (result.stop_reason, server.count, result.cost) == ("overspend", 1, server.bill)


def test_of_eight_callers_with_funds_for_one_only_one_is_heard(home):
    async def together(agent):
        return await asyncio.gather(*(agent.arun("Answer.") for _ in range(8)))

    with Provider(lambda _: Answer("done", output_tokens=1000, latency=0.1), price=(0, 1000)) as server:
        open_store(home).budgets.set("team", "1.10")
        agent = Agent(server.model(), [], shared_budget="team", max_output_tokens=1024, **TO_THE_END)
        results = asyncio.run(together(agent))
    assert (server.count, server.bill) == (1, 1)
    assert [result.content for result in results].count("done") == 1


@pytest.mark.slow
def test_eight_processes_keep_to_one_shared_budget(tmp_path):
    def cli(*arguments):
        command = [sys.executable, "-m", "loopwarden", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(command, env=os.environ | KEYS, cwd=tmp_path, **pipes)

    everyone = asyncio.Barrier(8)

    async def script(seen):
        if seen.number < 8:  # so that all eight are spending at once, however slowly they start
            await asyncio.wait_for(everyone.wait(), 120)
        trouble = {3: {"cut": True}, 7: {"status": 429}, 11: {"status": 500}}.get(seen.number % 20, {})
        calls = [("calculate", {"expression": f"{seen.number + 7} ** 40"})]
        return Answer(calls=calls, output_tokens=900, **trouble)

    assert cli("budget", "set", "team", "1").wait() == 0
    options = [
        "--shared-budget=team",
        "--on-escalate=continue",
        "--cooldown=0",
        "--max-output-tokens=1024",
        "--json",
    ]
    with Provider(script, price=(1, 15)) as server:
        runs = [
            cli("run", "Work.", *server.flags(list(SPECS)[n % 3]), *options, *["--stream"] * (n % 2))
            for n in range(8)
        ]
        results = [json.loads(run.communicate()[0]) for run in runs]
    assert [run.returncode for run in runs] == [3] * 8
    assert {result["stop_reason"] for result in results} == {"budget"}
    assert Decimal("0.9") <= server.bill <= sum(Decimal(str(result["cost"])) for result in results) <= 1


@pytest.mark.parametrize(("size", "least"), [(20, "0.91"), (400, "0.85"), (2000, "0.85")])
@pytest.mark.slow
def test_a_cached_conversation_keeps_its_cap_though_it_must_hold_for_a_miss(size, least):
    with Provider(
        lambda seen: reading(seen, size=size, output_tokens=60), price=(3, 15), cache=True
    ) as server:
        result = Agent(server.model("messages"), [page], budget=1, **TO_THE_END).run("Read.")
    print(f"{server.bill:.0%} of the cap was used")
    assert result.stop_reason == "budget"
    assert Decimal(least) <= server.bill == result.cost <= 1
