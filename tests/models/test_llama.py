"""Against a real server and model. The model is too weak for tasks, so these check protocol and counts."""

from typing import Literal

import pytest
from pydantic import BaseModel

from loopwarden import Agent, Controller, Image, tool
from loopwarden.messages import Message, ToolCall, ToolSpec
from loopwarden.models import Fault, HttpModel, Price
from loopwarden.models.pricing.token_bounds import carried, message_size, request_size
from tests.models.asking import answered, ask, every_format, failure
from tests.support.images import png
from tests.support.llama import WINDOW, llama_server
from tests.support.provider import SPECS

GOAL = 'Reply with JSON only: {"name": "lookup", "arguments": {"kind": "hex"}}'
LOOKUP = ToolSpec(
    "lookup", "Look up.", {"type": "object", "properties": {"kind": {"enum": ["hex"]}}, "required": ["kind"]}
)
DENSE = {"digits": "8675309142" * 30, "hex": "9f3a7c1e5b" * 30, "cjk": "鬱齉龘靐麤纛饕餮魑魅" * 10}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as server:
        yield server


def model(llama, format, **options):
    forced = {"tool_choice": {"type": "any"} if format == "messages" else "required"}
    return HttpModel(
        SPECS[format],
        base_url=llama.url,
        api_key="none",
        price=Price(1, 2, cache_read=1),
        extra=forced,
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("format", "kind"), list(zip(SPECS, DENSE, strict=True)))
def test_a_streamed_call_and_its_result_stay_under_the_tightened_bound(llama, format, kind):
    streaming, goal = model(llama, format, stream=True), Message("user", GOAL)
    first = ask(streaming, goal, tools=[LOOKUP], cap=64)
    assert [(c.name, c.arguments, c.problem) for c in first.message.calls] == [
        ("lookup", {"kind": "hex"}, "")
    ]
    assert first.usage.input <= request_size("Be brief.", [LOOKUP]) + message_size(goal)
    said, result = answered(first.message, DENSE[kind])
    second = ask(streaming, goal, said, result, tools=[LOOKUP], cap=2)
    assert 250 < second.usage.input - first.usage.input <= carried(said, first.usage) + message_size(result)
    assert llama.counts(last=2) == [(reply.usage.input, reply.usage.output) for reply in (first, second)]


@every_format
@pytest.mark.parametrize("kind", DENSE)
def test_dense_text_stays_under_the_first_bound_and_the_cap_is_obeyed(llama, format, kind):
    goal = Message("user", DENSE[kind])
    reply = ask(model(llama, format), goal, system="", tools=(), cap=1)
    assert 250 < reply.usage.input <= request_size("", ()) + message_size(goal)
    assert (reply.usage.output, reply.finish) == (1, "length")


@every_format
def test_a_prompt_past_the_window_is_an_overflow(llama, format):
    error = failure(model(llama, format), Message("user", "7" * WINDOW), tools=())
    assert (error.fault, error.billed) == (Fault.OVERFLOW, False)


@pytest.mark.slow
@every_format
def test_the_whole_loop_records_the_servers_own_counts(llama, format):
    @tool(effect="read")
    def lookup(kind: Literal["hex"]) -> str:
        """Look up."""
        return "9f3a7c1e5b" * 4

    agent = Agent(
        model(llama, format), [lookup], system="Be brief.", budget=1, max_steps=2, max_output_tokens=64
    )
    result = agent.run(GOAL)
    replies = [entry.event.usage for entry in agent.store.events(result.run_id, kinds=["replied"])]
    holds = [entry.event.amount.tokens - 64 for entry in agent.store.events(result.run_id, kinds=["held"])]
    counts = llama.counts(last=2)
    assert (result.stop_reason, result.steps, result.tool_calls) == ("max_steps", 2, 2)
    assert [(usage.input, usage.output) for usage in replies] == counts
    assert all(input <= bound for (input, _), bound in zip(counts, holds, strict=True))
    assert result.tokens_used == sum(map(sum, counts))
    assert result.cost * 10**6 == sum(input + 2 * output for input, output in counts)


class Verdict(BaseModel):
    mood: Literal["happy", "sad"]
    certain: bool


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["compatible:test", "openai:test"])
def test_a_model_too_weak_to_write_json_by_itself_gives_a_reply_of_the_type_wanted(llama, spec):
    own = HttpModel(spec, base_url=llama.url, api_key="none", price=Price(1, 2))
    controller, found = Controller(1), []

    @controller.on_enter_execute
    def execute(ctx):
        for text in ("I won the race.", "My dog died."):
            found.append(ctx.call(own, f"What is the mood of: {text}", output=Verdict, max_output_tokens=64))

    controller.on_enter_evaluate(lambda: True)
    assert (controller.run().stop_reason, [type(each) for each in found]) == ("completed", [Verdict] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("format", SPECS)
def test_a_model_that_takes_only_text_is_asked_again_without_a_tools_image(llama, format):
    call = Message("assistant", calls=(ToolCall("a", "lookup", {"kind": "hex"}),))
    result = Message("tool", "A chart", call_id="a", images=(Image(png()),))
    blind = HttpModel(SPECS[format], base_url=llama.url, api_key="none")
    assert ask(blind, Message("user", "Look."), call, result, cap=4).usage.output
