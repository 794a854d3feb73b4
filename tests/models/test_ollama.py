"""Ollama drops what does not fit its window, so a request must be seen to fit before it is sent."""

import json

import httpx
import pytest

from loopwarden import Agent, Controller, tool
from loopwarden.errors import UsageError
from loopwarden.messages import Message
from loopwarden.models import Fault, HttpModel
from tests.gateway.programs import FORMATS, Served, body, post
from tests.models.asking import ask, failure
from tests.support.ollama import Ollama
from tests.support.provider import Answer

WINDOW = 2000
TOO_LONG = {
    "an old message": [("user", "7" * 2500), ("assistant", "Noted."), ("user", "Which number?")],
    "the last message": [("user", "7" * 2500)],
}
WORDY = [("user", "long text " * 500), ("assistant", "Noted."), ("user", "Which text?")]


def model(server):
    return HttpModel("ollama:tiny", base_url=server.url)


@pytest.mark.parametrize("turns", TOO_LONG.values(), ids=TOO_LONG)
def test_a_request_that_would_lose_input_is_an_overflow_that_names_the_cure(turns):
    with Ollama(lambda _: "Made up.", WINDOW) as server:
        error = failure(model(server), *(Message(*turn) for turn in turns), tools=())
    assert (error.fault, error.billed, server.calls) == (Fault.OVERFLOW, False, [])
    assert "2,000 tokens" in str(error) and "OLLAMA_CONTEXT_LENGTH" in str(error)


def test_a_request_with_more_bytes_than_the_window_is_sent_if_its_tokens_fit():
    with Ollama(lambda _: "That one.", WINDOW) as server:
        reply = ask(model(server), *(Message(*turn) for turn in WORDY), tools=())
    (sent,) = server.calls
    assert (reply.message.text, len(sent.messages), server.lost_input) == ("That one.", 3, False)
    assert sent.input_tokens + sent.cap == WINDOW


def test_a_reply_that_runs_out_of_window_is_an_overflow():
    with Ollama(lambda _: Answer("On and on.", output_tokens=WINDOW), WINDOW) as server:
        assert failure(model(server), tools=()).fault is Fault.OVERFLOW


def test_a_request_that_surely_fits_is_sent_once():
    with Ollama(lambda _: "Hi.", 100_000) as server:
        controller = Controller()
        controller.on_enter_execute(lambda ctx: ctx.call(model(server), "Hello"))
        controller.on_enter_evaluate(lambda: True)
        assert controller.run().content == "Hi."
    assert len(server.requests) == 1


def test_the_output_cap_has_the_name_that_ollama_heeds_whichever_provider_is_named():
    sent = []

    def answer(request):
        if request.url.path.startswith("/api/"):
            return httpx.Response(200, json={"models": []})
        sent.append(json.loads(request.content))
        return httpx.Response(
            200, json={"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]}
        )

    way = {"base_url": "http://localhost:11434", "transport": httpx.MockTransport(answer)}
    ask(HttpModel("openai:tiny", api_key="none", **way), tools=())
    assert [name for name in sent[0] if name.startswith("max_")] == ["max_tokens"]


def test_an_agent_compacts_to_the_real_window_and_keeps_its_goal():
    pages = iter(range(6))

    @tool(effect="read")
    def read(page: int) -> str:
        """Read a page."""
        return str(page) * 500

    def script(seen):
        if not seen.tools:
            return "Notes."
        return "Done." if (page := next(pages, None)) is None else ("read", {"page": page})

    with Ollama(script, WINDOW) as server:
        result = Agent(model(server), [read], system="Be brief.", max_steps=20).run("Read the book")
    assert (result.content, server.lost_input) == ("Done.", False)
    assert any(not seen.tools for seen in server.calls)


def test_an_agent_whose_goal_cannot_fit_stops_with_the_cause():
    with Ollama(lambda _: "Made up.", WINDOW) as server:
        result = Agent(model(server)).run("7" * 2500)
    assert (result.stop_reason, "OLLAMA_CONTEXT_LENGTH" in result.detail) == ("context_overflow", True)


def test_a_price_that_was_given_is_not_lost_with_a_change_of_model():
    with Ollama(lambda _: "Done.", 100_000) as server:
        first = Agent("ollama:old", base_url=server.url, price="1,2", budget=1).run("go")
        with pytest.raises(UsageError, match="would count as free"):
            Agent("ollama:new", base_url=server.url, budget=1).continue_from(first.run_id)


@pytest.mark.parametrize("format", FORMATS)
def test_a_program_behind_the_gateway_is_told_that_its_prompt_is_too_long(format):
    def program(serving):
        histories = (
            [{"role": role, "content": text} for role, text in turns] for turns in (WORDY, *TOO_LONG.values())
        )
        return [post(serving, format, body(format, history)) for history in histories]

    with Ollama(lambda _: "That one.", WINDOW) as server:
        fits, *refused = Served(server, program, settings={"model": "ollama:tiny"}).run().value
    assert "That one." in fits.text and len(server.calls) == 1
    assert all(each.status_code == 400 and "prompt is too long" in each.text for each in refused)


@pytest.mark.parametrize("stream", [False, True])
def test_a_relayed_reply_that_runs_out_of_window_is_recorded_as_the_cut_reply_that_its_program_got(stream):
    def program(serving):
        return [post(serving, format, body(format, stream=stream)).status_code for format in FORMATS]

    with Ollama(lambda _: Answer("On and on.", output_tokens=WINDOW), WINDOW) as server:
        run = Served(server, program, settings={"model": "ollama:tiny"}).run()
    assert (run.value, run.serving.refusal, run.result.tokens_used) == ([200] * 3, "", 3 * WINDOW)
    ((cause, count),) = run.serving.cuts.items()
    assert count == 3 and "OLLAMA_CONTEXT_LENGTH" in cause
