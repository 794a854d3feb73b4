"""One rule says whether a request's price is bounded, whoever sends the request."""

from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI

from loopwarden import Agent, UsageError
from loopwarden.integrations.langchain import GuardMiddleware
from loopwarden.journal import events as ev
from loopwarden.models import HttpModel, Price
from tests.gateway.programs import Served, Unchecked, body, post
from tests.support.provider import KEY, Answer, Provider

MODEL = "gpt-6.1-terra"  # $1 in and $5 out, and twice that on the priority tier


def our_own(server, fields, price):
    options = {"base_url": server.url, "api_key": KEY, "price": price and Price(*price), "extra": fields}
    return Agent(HttpModel(f"openai-chat:{MODEL}", **options), [], budget=1).run("Hello").cost


def langchain(server, fields, price, content="Hello", tools=()):
    model = ChatOpenAI(model=MODEL, base_url=server.url, api_key=KEY, max_retries=0, extra_body=fields)
    agent = create_agent(model, list(tools), middleware=[GuardMiddleware(budget=1, price=price)])
    return Decimal(str(agent.invoke({"messages": [HumanMessage(content)]})["loopwarden"]["cost"]))


def gateway(server, fields, price):
    request = body("chat", model=MODEL, **fields)
    run = Served(server, lambda serving: post(serving, "chat", request), settings={"price": price}).run()
    if run.value.is_error:
        raise UsageError(run.value.text)
    return run.result.cost


every_sender = pytest.mark.parametrize("send", [our_own, langchain, gateway])


@every_sender
@pytest.mark.parametrize(
    ("fields", "price", "cause"),
    [
        ({"service_tier": "ultrafast"}, None, "service_tier ultrafast"),
        ({"service_tier": "priority"}, (1, 5), "service_tier priority"),
        ({"speed": "fast"}, None, "speed fast"),
        ({"reasoning": {"mode": "pro"}}, None, "reasoning.mode"),
        ({"turbo": True}, (1, 5), "turbo"),
    ],
)
def test_a_tier_or_a_field_with_no_known_price_is_refused_under_a_cap(send, fields, price, cause):
    with Provider(["Hi"]) as server, pytest.raises(UsageError, match=cause):
        send(server, fields, price)
    assert server.count == 0


@every_sender
def test_a_listed_tier_is_charged_at_its_price(send):
    with Provider(["Hi"], price=(2, 10)) as server:
        assert send(server, {"service_tier": "priority", "seed": 1}, None) == server.bill > 0


@every_sender
def test_a_model_that_costs_nothing_takes_any_tier_and_field(send):
    with Provider(["Hi"]) as server:
        assert send(server, {"service_tier": "ultrafast", "turbo": True}, (0, 0)) == 0
    assert server.requests[0].body["turbo"] is True


def test_langchain_cannot_pass_a_hosted_tool_under_a_cap():
    with Provider(["Hi"]) as server, pytest.raises(UsageError, match="hosted tool web_search"):
        langchain(server, {}, None, tools=[{"type": "web_search"}])


def marked(kind, ttl):
    return [{"type": kind, "text": "7" * 10_000, "prompt_cache_breakpoint": {"mode": "explicit", "ttl": ttl}}]


def writing(format, long=None):
    """A reply of one token, whose 10,000 tokens of input were all written to the cache."""
    names = ("prompt", "completion") if format == "chat" else ("input", "output")
    details = {"cache_write_tokens": 10_000}
    if long is not None:
        details["cache_write_tokens_details"] = {"ttl_12h_tokens": long, "ttl_30m_tokens": 10_000 - long}
    counts = {f"{names[0]}_tokens": 10_000, f"{names[1]}_tokens": 1, "total_tokens": 10_001}
    return Answer("Hi", usage=counts | {f"{names[0]}_tokens_details": details})


@pytest.mark.parametrize("price", [None, (1, 5)], ids=["listed", "given"])
@pytest.mark.parametrize(
    ("format", "ttl", "long", "cost"),
    [
        ("responses", "12h", 10_000, "0.025005"),
        ("responses", "12h", 4_000, "0.017505"),
        ("chat", "12h", None, "0.025005"),  # this format does not say which writes were long-lived
        ("chat", "30m", None, "0.012505"),
    ],
)
def test_a_long_lived_cache_write_is_held_and_charged_at_its_rate(format, ttl, long, cost, price):
    history = [{"role": "user", "content": marked("text" if format == "chat" else "input_text", ttl)}]
    cap = {"max_tokens" if format == "chat" else "max_output_tokens": 1}
    request = body(format, history, model=MODEL, **cap)
    with Provider([writing(format, long)]) as server:
        run = Served(server, lambda serving: post(serving, format, request), settings={"price": price}).run()
    assert (run.result.stop_reason, run.result.cost) == ("completed", Decimal(cost))
    assert run.of(ev.Held)[0].amount.cost >= Decimal(cost)


def test_langchain_is_charged_for_a_long_lived_cache_write():
    with Provider([writing("chat")]) as server:
        assert langchain(server, {}, None, marked("text", "12h")) == Decimal("0.025005")


def saying(block):
    return {"history": [{"role": "user", "content": [{"type": "text", "text": "Hi"} | block]}]}


@pytest.mark.parametrize(
    ("format", "fields", "cause"),
    [
        ("chat", saying({"boost": 2}), "messages.content.boost"),
        ("chat", saying({"prompt_cache_breakpoint": {"ttl": "7d"}}), "prompt_cache_breakpoint.ttl"),
        ("chat", {"history": [{"role": "user", "content": "Hi", "tier": "gold"}]}, "messages.tier"),
        ("messages", saying({"cache_control": {"type": "ephemeral", "pin": True}}), "cache_control.pin"),
        ("messages", {"system": [{"type": "text", "text": "Hi", "boost": {}}]}, "system.boost"),
        ("messages", {"cache_control": {"type": "ephemeral", "ttl": "24h"}}, "cache_control.ttl"),
        ("responses", {"tools": [{"type": "function", "name": "f", "hosted": True}]}, "tools.hosted"),
    ],
)
def test_an_unknown_field_inside_a_block_is_refused_as_one_at_the_top_is(format, fields, cause):
    with Unchecked(["Hi"]) as server:
        run = Served(server, lambda serving: post(serving, format, body(format, **fields))).run()
    assert (run.value.status_code, server.count) == (400, 0) and cause in run.value.text


def test_the_names_in_a_tools_schema_and_arguments_are_not_taken_for_fields():
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"cache_control": {"ttl": "9d"}}}
    history = [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
    ]
    tools = [{"name": "f", "input_schema": {"type": "object", "properties": {"boost": {"type": "number"}}}}]
    request = body("messages", history, tools=tools)
    with Provider(["Hi"]) as server:
        assert Served(server, lambda serving: post(serving, "messages", request)).run().value.is_success
