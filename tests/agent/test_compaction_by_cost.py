import random
from decimal import Decimal

import pytest

from loopwarden import Agent, State, tool
from loopwarden.journal import open_store
from loopwarden.models import Price
from tests.support.provider import Answer, Provider

TO_THE_END = {"on_escalate": "continue", "cooldown": 0, "max_steps": "unlimited"}
PROSE = "through those long winter nights nothing moves outside unless storms shift snowdrifts"


@tool(effect="read")
def page(n: int, kind: str, size: int) -> str:
    pick = random.Random(n).choices
    text = (
        "".join(pick("0123456789", k=size))
        if kind == "digits"
        else " ".join(pick(PROSE.split(), k=size // 7))
    )
    return f"{text[: size // 2]} RULE-{n}. {text[size // 2 :]}"


def reading(kind, size, steps=10**6):
    numbers = iter(range(steps))

    def script(seen):
        if not seen.tools:
            return Answer("Notes on the pages.", output_tokens=min(400, seen.cap))
        if (n := next(numbers, None)) is None:
            return "done"
        return Answer(calls=[("page", {"n": n, "kind": kind, "size": size})], output_tokens=60)

    return script


def run(script, *, cache=True, price=(3, 15), window=None, model=None, **settings):
    with Provider(script, price=price, cache=cache, window=window) as server:
        agent = Agent(server.model("messages", **model or {}), [page], **TO_THE_END | settings)
        result = agent.run("Read.")
    steps = [entry.step for entry in agent.store.events(result.run_id, kinds=["compacted"])]
    return result, server, steps


def never_by_cost(monkeypatch):
    monkeypatch.setattr("loopwarden.agent.compaction._LEAST_TOKENS", 10**9)


def summarised(server):
    return "".join(seen.messages[0].text for seen in server.requests if not seen.tools and seen.status == 200)


@pytest.mark.parametrize(("kind", "size"), [("digits", 2000), ("words", 6000)])
def test_a_cached_conversation_uses_its_cap_and_gets_more_steps_for_it(kind, size, monkeypatch):
    result, server, compacted = run(reading(kind, size), budget=1)
    never_by_cost(monkeypatch)
    plain, plain_server, _ = run(reading(kind, size), budget=1)
    print(f"{server.bill:.0%} in {result.steps} steps; uncompacted, {plain_server.bill:.0%} in {plain.steps}")
    assert result.stop_reason == "budget"
    assert Decimal("0.85") <= server.bill == result.cost <= 1
    assert result.steps > plain.steps
    assert len(compacted) <= 3


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.slow
def test_a_long_run_with_no_cap_is_compacted_seldom_and_costs_less(cache, monkeypatch):
    result, server, compacted = run(reading("digits", 2000, 90), cache=cache)
    never_by_cost(monkeypatch)
    _, plain, _ = run(reading("digits", 2000, 90), cache=cache)
    print(f"${server.bill:.2f}, compacted at {compacted}; uncompacted, ${plain.bill:.2f}")
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)
    assert server.bill < plain.bill * Decimal("0.8")
    assert min(after - before for before, after in zip([0, *compacted], compacted, strict=False)) >= 20


@pytest.mark.parametrize(("size", "steps"), [(10_000, 15), (200, 60)])
def test_a_run_of_few_calls_or_few_tokens_is_not_compacted(size, steps):
    result, _, compacted = run(reading("digits", size, steps), cache=False, budget=100)
    assert (result.state, compacted) == (State.COMPLETE, [])


@pytest.mark.parametrize("price", [Price(0, 0), None])
def test_a_free_or_unpriced_model_is_not_compacted_by_cost(price):
    result, _, compacted = run(reading("digits", 3000, 30), cache=False, model={"price": price})
    assert (result.state, compacted) == (State.COMPLETE, [])


def test_a_conversation_is_kept_small_enough_for_a_budget_that_refills(home):
    open_store(home).budgets.set("nightly", "0.12", per=0.05)
    result, _, compacted = run(reading("digits", 2000, 18), shared_budget="nightly")
    assert result.state is State.COMPLETE
    assert compacted


def test_a_long_run_can_be_continued_with_less_money_than_its_conversation_would_hold():
    with Provider(reading("digits", 8000, 12), price=(3, 15), cache=True) as server:
        first = Agent(server.model("messages"), [page], max_steps=12).run("Read.")
        agent = Agent(server.model("messages"), [page], budget="0.30", **TO_THE_END)
        result = agent.continue_from(first.run_id)
    assert (result.state, first.cost + result.cost) == (State.COMPLETE, server.bill)


@pytest.mark.parametrize(
    "settings",
    [{"context_window": 20_000, "window": 20_000}, {"window": 20_000}, {"budget": "0.5"}],
    ids=["full", "overflow", "money"],
)
def test_the_summariser_sees_all_that_the_model_saw(settings):
    _, server, compacted = run(reading("words", 6000, 30), max_output_tokens=1000, **settings)
    last = next(seen for seen in reversed(server.requests) if seen.tools and seen.status == 200)
    dropped = {text for seen in server.requests for text in seen.results} - set(last.results)
    assert compacted and dropped
    assert all(f"RULE-{text.split('RULE-')[1][:20]}" in summarised(server) for text in dropped)


def test_a_record_that_overflows_the_summariser_is_shown_in_parts():
    too_long = Answer(status=400, body={"error": {"message": "prompt is too long"}})
    ordinary = reading("words", 6000, 12)

    def script(seen):
        return too_long if not seen.tools and seen.input_tokens > 4000 else ordinary(seen)

    result, server, _ = run(script, context_window=20_000, max_output_tokens=1000)
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)
    assert all(f"RULE-{n}." in summarised(server) for n in range(5))


def test_a_summary_is_not_what_stops_a_run_at_its_token_limit():
    settings = {"context_window": 40_000, "max_output_tokens": 1000, "model": {"price": Price(0, 0)}}
    whole, _, _ = run(reading("words", 19_000, 6), **settings)
    result, _, compacted = run(reading("words", 19_000, 6), max_tokens=whole.tokens_used + 30_000, **settings)
    assert (result.state, bool(compacted)) == (State.COMPLETE, True)


@pytest.mark.slow
def test_a_wait_between_the_parts_of_a_summary_repeats_none_of_them():
    ordinary, asked = reading("words", 6000, 30), []

    def script(seen):
        asked.extend([] if seen.tools else [seen.messages[0].text])
        return Answer(status=429) if not seen.tools and len(asked) == 2 else ordinary(seen)

    run(script, budget="0.5", max_output_tokens=1000)
    assert len(asked) > 2
    assert [part for part in asked if "RULE-0." in part] == asked[:1]
