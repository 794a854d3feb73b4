import tomllib
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import genai_prices
import httpx
import pytest
from genai_prices.data_snapshot import get_snapshot
from packaging.requirements import Requirement
from packaging.version import Version

from loopwarden import Agent
from loopwarden.errors import UsageError
from loopwarden.messages import Usage
from loopwarden.models import HttpModel, Price, Rates
from loopwarden.models.pricing.prices import listing
from tests.models.asking import ask, chat_reply, every_format, streamed_or_not
from tests.support.provider import KEY, Answer, Provider

MILLION = 10**6


def reply_with(usage, spec="compatible:x", **options):
    with Provider([Answer("ok", usage=usage)]) as server:
        return ask(HttpModel(spec, base_url=server.url, api_key=KEY, **options))


def counts(input=1000, output=100, **rest):
    return {"prompt_tokens": input, "completion_tokens": output} | rest


@streamed_or_not
@pytest.mark.parametrize("price", [None, Price(3, 15)], ids=["listed", "given"])
def test_cache_writes_are_not_charged_as_input_too(stream, price):
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 12304, "output_tokens": 550}
    reply = reply_with(usage, "anthropic:claude-sonnet-4-5", stream=stream, price=price)
    assert (reply.cost, reply.usage.input) == (Decimal("0.054399"), 12307)


def test_cache_writes_that_an_early_breakdown_misses_are_priced_at_the_rate_that_was_asked_for():
    breakdown = {"ephemeral_5m_input_tokens": 31490, "ephemeral_1h_input_tokens": 0}
    early = {"input_tokens": 3, "cache_creation_input_tokens": 31490, "cache_creation": breakdown}
    final = {"cache_creation_input_tokens": 184457, "output_tokens": 10}
    events = [
        {"type": "message_start", "message": {"usage": early}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": final},
        {"type": "message_stop"},
    ]
    with Provider([Answer(body=events)]) as server:
        model = HttpModel("anthropic:claude-sonnet-4-5", base_url=server.url, api_key=KEY, stream=True)
        reply = ask(model)
    assert reply.cost * MILLION == 3 * 3 + 184457 * Decimal("3.75") + 10 * 15
    rates = model.rates(reply.usage.input)
    assert reply.cost <= rates.input * reply.usage.input + rates.output * 10


@every_format
@streamed_or_not
def test_a_reply_without_usage_has_no_cost(format, stream):
    with Provider([Answer("ok", usage=False)]) as server:
        reply = ask(server.model(format, stream=stream))
    assert (reply.message.text, reply.usage, reply.cost) == ("ok", None, None)


@pytest.mark.parametrize(
    "usage",
    [
        *(counts(input=bad) for bad in (-1, 0, None, "12", 1.5, True, [], 10**30)),
        *(counts(output=bad) for bad in (-1, 0, None, "12", float("nan"))),
        counts(0, 0, total_tokens=0, cost=0),
        counts(prompt_tokens_details={"cached_tokens": -5}),
        "lots",
    ],
)
def test_counts_that_cannot_be_believed_are_no_usage(usage):
    reply = reply_with(usage, price=Price(1, 1))
    assert (reply.usage, reply.cost) == (None, None)


@pytest.mark.parametrize(
    "shown", [{"total_tokens": 1500}, {"completion_tokens_details": {"reasoning_tokens": 400}}]
)
def test_thinking_left_out_of_the_output_is_charged(shown):
    assert reply_with(counts(**shown)).usage == Usage(1000, 500, reasoning=400)


def test_deepseeks_cache_hits_are_read():
    reply = reply_with(counts(prompt_cache_hit_tokens=900), "deepseek:x", price=Price(1, 2, cache_read="0.1"))
    assert reply.cost * MILLION == 100 + 90 + 200


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ({"cost": 0.0123}, "0.0123"),
        ({"cost": 0}, "0"),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, "0.021"),
        *(({"cost": bad}, "0.0012") for bad in (-1, float("inf"), {"total": 1}, True)),
    ],
)
def test_a_sound_cost_from_the_provider_wins(reported, cost):
    assert reply_with(counts(**reported), "openrouter:a/b", price=Price(1, 2)).cost == Decimal(cost)


def test_openrouter_may_use_only_upstreams_that_the_hold_covers():
    extra = {"provider": {"sort": "latency", "max_price": {"completion": 999}}}
    with Provider(["ok"]) as server:
        ask(HttpModel("openrouter:a/b", base_url=server.url, api_key=KEY, price=Price(4, 8), extra=extra))
    ceiling = {"prompt": 5, "completion": 8}
    assert server.requests[0].body["provider"] == {
        "sort": "latency",
        "require_parameters": True,
        "max_price": ceiling,
    }


@pytest.mark.parametrize("vendor", ["openai", "anthropic", "deepseek", "google", "openrouter"])
def test_every_listed_cost_equals_the_librarys_and_is_covered_by_the_rates(vendor):
    models = get_snapshot().find_provider(None, vendor, None).models
    entries = [
        (m.id, entry)
        for m in models[:: 10 if vendor == "openrouter" else 1]
        if (entry := listing(vendor, m.id))
    ]
    assert len(entries) > 5
    for name, entry in entries:
        for size, hour in ((1000, 2), (1000, 20), (300_000, 7)):
            when = datetime.now(UTC).replace(hour=hour)
            theirs = genai_prices.Usage(
                input_tokens=size, output_tokens=50, cache_read_tokens=100, cache_write_tokens=800
            )
            expected = genai_prices.calc_price(theirs, name, provider_id=vendor, genai_request_timestamp=when)
            cost, rates = entry.cost(Usage(size, 50, 100, 800), when), entry.rates(size)
            assert abs(cost - expected.total_price) < Decimal("1e-20"), name
            assert cost <= rates.input * size + rates.output * 50, name


def test_rates_are_the_dearest_of_cache_writes_size_and_hour():
    model = HttpModel("openai:gpt-6-sol")
    assert model.rates(272_000) == Price("2.5", 10).rates()
    assert model.rates(272_001) == Price(5, 15).rates()
    assert HttpModel("deepseek:deepseek-v4-flash").rates(1) == Price("0.3", "1.2").rates()


@pytest.mark.parametrize(("tier", "output"), [("flex", "2"), ("priority", "3.6"), ("auto", "3.6")])
def test_rates_cover_the_service_tier_asked_for(tier, output):
    assert HttpModel("openai:gpt-5-mini", extra={"service_tier": tier}).rates(1).output * MILLION == Decimal(
        output
    )


def test_a_call_is_charged_at_the_service_tier_that_served_it():
    with Provider([Answer(body=chat_reply(service_tier="priority"))]) as server:
        reply = ask(HttpModel("openai:gpt-5-mini", base_url=server.url, api_key=KEY))
    assert reply.cost * MILLION == 10 * Decimal("0.45") + 5 * Decimal("3.6")


@pytest.mark.parametrize(
    ("spec", "base_url", "free"),
    [
        ("ollama:deepseek-r1:8b", None, True),
        *(
            ("compatible:gpt-5", f"http://{host}:8080", False)
            for host in ("localhost", "[::1]", "10.0.0.2", "box.local")
        ),
        *(
            ("compatible:gpt-5", f"https://{host}", False)
            for host in ("example.com", "localhost.example.com", "134744072")
        ),
        ("ollama:gpt-oss:120b-cloud", None, False),
        ("mimo:mimo-v2.5", None, False),
        ("anthropic:gpt-5", None, False),
        ("openai:no-such-model", "http://localhost:8080", False),
    ],
)
def test_ollamas_own_models_are_free_and_unknown_ones_unpriced(spec, base_url, free):
    assert HttpModel(spec, base_url=base_url).rates(1) == (Rates(0, 0) if free else None)


def test_a_local_server_may_be_a_paid_proxy_so_only_a_dollar_cap_needs_its_price():
    with Provider(lambda _: "Done.") as server:
        with pytest.raises(UsageError, match="0,0 if it is free"):
            Agent("compatible:mine", base_url=server.url, budget=1).run("go")
        assert not server.requests
        for given in ({}, {"budget": 1, "price": "0,0"}):
            result = Agent("compatible:mine", base_url=server.url, **given).run("go")
            assert (result.content, result.cost) == ("Done.", 0)


def test_an_unpriced_model_reports_tokens_and_no_cost():
    reply = reply_with(counts(), "mimo:mimo-v2.5")
    assert (reply.usage, reply.cost) == (Usage(1000, 100), None)


def test_the_window_is_the_listed_one_unless_given():
    assert HttpModel("openai:gpt-5-mini", price=Price(1, 1)).context_window == 400_000
    assert HttpModel("openai:gpt-5-mini", context_window=9000).context_window == 9000
    assert HttpModel("ollama:x").context_window is None


def test_a_price_is_exact():
    assert Price(0.1, "$0.20").cost(Usage(3, 1)) == Decimal("0.0000005")


@pytest.mark.parametrize("bad", [-1, float("nan"), "cheap", None])
def test_a_bad_price_is_refused(bad):
    with pytest.raises(UsageError, match="the output price"):
        Price(1, bad)


@pytest.mark.parametrize(
    ("usage", "read"),
    [
        (counts(prompt_tokens_details={"cached_tokens": 5000}), Usage(6000, 100, 5000)),
        (counts(total_tokens=6100, prompt_tokens_details={"cached_tokens": 5000}), Usage(6000, 100, 5000)),
        (counts(num_cached_tokens=900), Usage(1000, 100, 900)),
    ],
)
def test_cache_counts_are_read_in_every_known_shape(usage, read):
    assert reply_with(usage).usage == read


@pytest.mark.parametrize("last", [{"usage": counts()}, {"x_groq": {"usage": counts()}}])
@pytest.mark.parametrize(("cap", "finish"), [(4096, "stop"), (100, "length")])
def test_a_stream_that_ends_with_its_usage_needs_no_finish_reason(last, cap, finish):
    with Provider([Answer(body=[{"choices": [{"delta": {"content": "ok"}}]}, last, "[DONE]"])]) as server:
        reply = ask(server.model(stream=True), cap=cap)
    assert (reply.message.text, reply.usage, reply.finish) == ("ok", Usage(1000, 100), finish)


@streamed_or_not
def test_a_reported_cost_wins_in_the_responses_format_too(stream):
    usage = {"input_tokens": 10, "output_tokens": 5, "cost": 0.25}
    assert reply_with(usage, "openai-responses:a/b", stream=stream).cost == Decimal("0.25")


def test_one_hour_writes_that_a_gateway_reports_are_charged_as_such():
    breakdown = {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 900}
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 1000, "cache_creation": breakdown}
    reply = reply_with(usage | {"output_tokens": 1}, "anthropic:claude-sonnet-5-5")
    assert reply.cost * MILLION == 250 + 3600 + 10


@pytest.mark.parametrize(
    ("spec", "host", "usual", "factor"),
    [
        ("openai:gpt-6.1-terra", "eu.api.openai.com", "api.openai.com", "1.1"),
        ("compatible:gpt-5.4", "us.api.openai.com", "api.openai.com", "1.1"),
        ("openai:gpt-5.2", "eu.api.openai.com", "api.openai.com", "1"),
        ("openai:gpt-4.1", "eu.api.openai.com", "api.openai.com", "1"),
        ("compatible:grok-4.6", "us.api.x.ai", "api.x.ai", "1.1"),
    ],
)
def test_a_regional_address_is_held_and_charged_at_its_price(spec, host, usual, factor):
    reply = chat_reply(output=[], usage=counts() | {"input_tokens": 1000, "output_tokens": 100})
    options = {"api_key": KEY, "transport": httpx.MockTransport(lambda _: httpx.Response(200, json=reply))}
    here, there = (HttpModel(spec, base_url=f"https://{each}/v1", **options) for each in (host, usual))
    assert here.rates(0).output == there.rates(0).output * Decimal(factor)
    assert ask(here, tools=()).cost == ask(there, tools=()).cost * Decimal(factor) > 0
    given = HttpModel(spec, base_url=f"https://{host}/v1", price=Price(0, 2), **options)
    assert given.rates(0).output * MILLION == 2


def test_a_model_that_is_newer_than_the_price_list_names_an_upgrade_that_our_pin_allows():
    with pytest.raises(UsageError, match="pip install --upgrade genai-prices"):
        Agent("anthropic:claude-sonnet-9-9", budget=1).run("Work")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [pin] = [each for each in map(Requirement, project["dependencies"]) if each.name == "genai-prices"]
    assert f"0.{Version(genai_prices.__version__).minor + 1}" in pin.specifier
