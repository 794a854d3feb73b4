import gzip
import json
import socket
import time
import traceback
import zlib
from email.utils import formatdate

import pytest

from loopwarden import Agent
from loopwarden.models import Fault, HttpModel
from loopwarden.testing import ManualClock
from tests.models.asking import ask, chat_events, chat_reply, every_format, failure, streamed_or_not
from tests.models.test_cap import page
from tests.support.provider import KEY, Answer, Provider
from tests.support.provider_formats import FORMATS, Output


def fault_of(answer, format="chat", **options):
    with Provider([answer]) as server:
        return failure(server.model(format, **options))


def error(message="no", **rest):
    return {"error": {"message": message, **rest}}


@pytest.mark.parametrize(
    ("status", "body", "fault", "billed"),
    [
        *((status, None, Fault.FATAL, False) for status in (307, 400, 401, 403, 404, 422)),
        *((status, None, Fault.TRANSIENT, False) for status in (408, 409, 429, 503, 529)),
        *((status, "<html>Bad gateway</html>", Fault.TRANSIENT, True) for status in (500, 502, 504)),
        (402, error("Insufficient Balance"), Fault.NO_CREDIT, False),
        (429, error(code="insufficient_quota"), Fault.NO_CREDIT, False),
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), Fault.NO_CREDIT, False),
        (400, error("Your credit balance is too low to access the API"), Fault.NO_CREDIT, False),
        (400, error("You have reached your specified API usage limits"), Fault.NO_CREDIT, False),
        (429, [error("Quota exceeded for input token count per minute")], Fault.TRANSIENT, False),
        (400, [error("The input token count (9) exceeds the maximum")], Fault.OVERFLOW, False),
        (400, error("the request exceeds the available context size"), Fault.OVERFLOW, False),
        (413, "Request Entity Too Large", Fault.OVERFLOW, False),
        *((status, error(), Fault.TRANSIENT, status == 504) for status in (500, 502, 504)),
        (200, error(code=502), Fault.TRANSIENT, False),
        (200, error(code=504), Fault.TRANSIENT, True),
        (200, error(code=402), Fault.NO_CREDIT, False),
        (200, error(code=401), Fault.FATAL, False),
        (200, error(code="context_length_exceeded"), Fault.OVERFLOW, False),
        (200, chat_reply() | error(code=502), Fault.TRANSIENT, True),
        (200, chat_reply(finish="insufficient_system_resource"), Fault.TRANSIENT, True),
        (200, [*chat_events({"content": "half"})[:1], error(code=429)], Fault.TRANSIENT, True),
    ],
)
def test_an_error_is_classed_by_status_and_body(status, body, fault, billed):
    found = fault_of(Answer(status=status, body=body))
    assert (found.fault, found.billed) == (fault, billed)


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("messages", [{"type": "error", "error": {"type": "overloaded_error", "message": "Try later"}}]),
        ("responses", [{"type": "error", "code": "server_error", "message": "Try later"}]),
        ("responses", [{"type": "response.failed", "response": {"status": "failed"} | error("Try later")}]),
        ("responses", {"status": "failed", "output": []} | error("Try later")),
    ],
)
def test_an_error_inside_a_good_response_is_no_reply(format, body):
    found = fault_of(Answer(body=body), format)
    assert (found.fault, found.billed) == (Fault.TRANSIENT, False)
    assert str(found).endswith("Try later")


@every_format
@pytest.mark.parametrize("thinking", [0, 3])
def test_an_error_in_a_stream_is_free_only_until_the_model_has_begun(format, thinking):
    events = FORMATS[format].events(Output(0, "Some words", [], thinking, False, 9, 9, True), {"model": "m"})
    prelude = 2 if format == "messages" else 1
    for sent in range(prelude + 3):
        found = fault_of(Answer(body=[*events[:sent], FORMATS[format].error(529, "Busy")]), format)
        assert found.billed is (sent > prelude)


@pytest.mark.parametrize(
    "failing",
    [Answer(status=500), Answer(body=[{"type": "error"} | error("Overloaded", type="overloaded_error")])],
    ids=["500", "event"],
)
def test_twenty_errors_before_any_output_leave_the_budget_for_the_work(failing):
    with Provider([failing] * 20 + ["done"], price=(0, 30)) as server:
        result = Agent(server.model("messages"), budget=1, model_retries=20, cooldown=0).run("Work.")
    assert (result.content, result.cost, result.cost_uncertain) == ("done", server.requests[-1].cost, 0)


@pytest.mark.parametrize(
    ("words", "delay"),
    [
        ("Rate limit reached on tokens per min. Please try again in 14s. Visit the docs.", 14),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in 1m26.5s. Need more tokens?", 86.5),
        ("Please retry after 6 seconds.", 6),
        ("Please retry in 41.5s", 41.5),
        ("Please try again in a moment.", None),
        ("Please try again in 3 stages.", None),
    ],
)
def test_a_delay_in_an_errors_words_is_read(words, delay):
    assert fault_of(Answer(status=429, body=error(words))).retry_after == delay
    assert fault_of(Answer(body=[error(words, code="rate_limit_exceeded")])).retry_after == delay


def test_a_run_waits_as_long_as_an_errors_words_ask():
    clock = ManualClock()
    began = clock.now()
    with Provider([Answer(status=429, body=error("Please try again in 14s.")), "done"]) as server:
        assert Agent(server.model(), clock=clock).run("Work.").content == "done"
    assert 14 <= clock.now() - began < 15


@pytest.mark.parametrize(
    ("status", "body", "throttled"),
    [
        (429, None, True),
        (529, None, True),
        (503, [error("The model is overloaded. Please try again later.")], True),
        (200, [{"type": "error"} | error("Overloaded", type="overloaded_error")], True),
        (200, [{"type": "error"} | error("Rate limit reached", code="rate_limit_exceeded")], True),
        (200, [error(code=429)], True),
        (429, error(code="insufficient_quota"), False),
        (503, "<html>Down for maintenance</html>", False),
        (500, error(), False),
    ],
)
def test_a_rate_limit_or_an_overload_is_told_from_other_errors(status, body, throttled):
    assert fault_of(Answer(status=status, body=body)).throttled is throttled


@every_format
def test_a_conversation_past_the_window_is_an_overflow(format):
    with Provider(["never"], window=500) as server:
        assert failure(server.model(format)).fault is Fault.OVERFLOW


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "0.5"}, 0.5),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": text}, None) for text in ("soon", "nan", "inf", "-3", "")),
    ],
)
def test_the_delay_that_a_provider_asks_for_is_read(headers, delay):
    assert fault_of(Answer(status=429, headers=headers)).retry_after == delay


def test_a_delay_can_be_a_date():
    headers = {"retry-after": formatdate(time.time() + 86400, usegmt=True)}
    assert 80000 < fault_of(Answer(status=503, headers=headers)).retry_after <= 86400


def test_headers_can_overrule_the_status():
    assert fault_of(Answer(status=402, headers={"retry-after": "2"})).fault is Fault.TRANSIENT
    assert fault_of(Answer(status=500, headers={"x-should-retry": "false"})).fault is Fault.FATAL


def test_a_dead_server_is_unreachable_and_costs_nothing():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        found = failure(HttpModel("compatible:x", base_url=url))
    assert (found.fault, found.billed) == (Fault.UNREACHABLE, False)
    assert url in str(found)


@every_format
@streamed_or_not
def test_a_cut_reply_may_have_been_billed(format, stream):
    found = fault_of(Answer("some words", cut=True), format, stream=stream)
    assert (found.fault, found.billed) == (Fault.TRANSIENT, True)


def test_a_cut_refusal_is_still_a_refusal():
    found = fault_of(Answer(status=429, cut=True))
    assert (found.fault, found.billed) == (Fault.TRANSIENT, False)


@every_format
@pytest.mark.parametrize(
    "body",
    [
        b"",
        "<html>Sign in</html>",
        {},
        {"choices": [{"message": {"content": 5}}], "output": [5], "content": [{"type": "text", "text": 5}]},
        ["not json"],
        [{"type": "ping", "choices": [{"delta": {"content": "half"}}]}],
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_reply_of_the_wrong_shape_is_a_fault_and_no_crash(format, body):
    found = fault_of(Answer(body=body), format)
    assert (found.fault, found.billed) == (Fault.TRANSIENT, True)


@streamed_or_not
def test_keep_alives_do_not_extend_the_deadline(stream):
    found = fault_of(Answer("late", drip=3600), stream=stream, timeout=0.2)
    assert (found.fault, found.billed) == (Fault.TRANSIENT, True)
    assert "within 0.2s" in str(found)


@streamed_or_not
def test_keep_alives_before_a_reply_are_skipped(stream):
    with Provider([Answer("late", drip=0.05)]) as server:
        assert ask(server.model(stream=stream)).message.text == "late"


@pytest.mark.parametrize("compressed", [False, True])
def test_a_reply_past_the_size_limit_is_refused(compressed):
    body = b" " * (65 * 2**20) + json.dumps(chat_reply()).encode()
    headers = {"content-encoding": "deflate"} if compressed else {}
    found = fault_of(Answer(body=zlib.compress(body, 1) if compressed else body, headers=headers))
    assert "larger than the limit" in str(found)
    assert found.billed


def test_a_compressed_reply_is_read():
    answer = Answer(
        body=gzip.compress(json.dumps(chat_reply()).encode()), headers={"content-encoding": "gzip"}
    )
    with Provider([answer]) as server:
        assert ask(server.model()).message.text == "ok"


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("padding", [0, 350])
def test_an_error_is_one_printable_line_without_the_key(status, padding):
    found = fault_of(Answer(status=status, body=error(f"{'x' * padding}Bad\n\x1b[2J key {KEY} \ud800" * 50)))
    assert str(found).isprintable()
    assert len(str(found)) < 450
    assert KEY[:6] not in "".join(traceback.format_exception(found))
    assert found.__context__ is None


def test_an_error_gives_the_providers_explanation():
    body = "data:" + json.dumps(error("Param Incorrect", param="reasoning_content is missing"))
    assert str(fault_of(Answer(status=400, body=body))) == (
        "compatible:test: HTTP 400: Param Incorrect: reasoning_content is missing"
    )
    assert "LOOPWARDEN_API_KEY" in str(fault_of(Answer(status=401)))


@pytest.mark.parametrize(
    ("status", "body", "fault", "billed"),
    [
        (400, error("prompt too long; exceeded max context length by 9 tokens"), Fault.OVERFLOW, False),
        (400, error("the prompt is longer than the context length"), Fault.OVERFLOW, False),
        (400, error("The total length of all messages is too long"), Fault.OVERFLOW, False),
        (400, error(code="tool_use_failed", failed_generation="credit balance"), Fault.TRANSIENT, True),
        (400, error("Budget has been exceeded! Current cost: 7, Max budget: 5"), Fault.NO_CREDIT, False),
        (401, error("ExceededBudget: End User=a over budget"), Fault.NO_CREDIT, False),
        (429, error(type="budget_exceeded"), Fault.NO_CREDIT, False),
        (403, error("Your team has reached its monthly spending limit"), Fault.NO_CREDIT, False),
        (400, error("thinking budget exceeded the model's maximum"), Fault.FATAL, False),
    ],
)
def test_the_wordings_of_gateways_and_smaller_hosts_are_classed(status, body, fault, billed):
    found = fault_of(Answer(status=status, body=body))
    assert (found.fault, found.billed) == (fault, billed)


@pytest.mark.parametrize(
    ("status", "body", "options", "advice"),
    [
        (401, error(), {}, "check LOOPWARDEN_API_KEY"),
        (400, [error("API key not valid")], {}, "check LOOPWARDEN_API_KEY"),
        (400, error("This organization has been disabled."), {}, "check LOOPWARDEN_API_KEY"),
        (403, error(), {}, "allowed to use"),
        (404, error("model: claude-sonnet-4-5", type="not_found_error"), {}, "name another with --model"),
        (400, error("The model `x` has been decommissioned"), {}, "name another with --model"),
        (404, "Not Found", {}, "--base-url"),
        (400, error("'none' is not supported", param="reasoning_effort"), {"thinking": "off"}, "--thinking"),
        (400, error("Unknown field: stream_options"), {"stream": True}, "leave out --stream"),
        (400, error("max_tokens: 4096 > 2048, the most allowed"), {}, "--max-output-tokens"),
        (400, error("'max_tokens' is not supported. Use 'max_completion_tokens'"), {}, "openai-chat:"),
        (400, error("`temperature` is deprecated"), {"extra": {"temperature": 0}}, "temperature in extra"),
    ],
)
def test_a_working_run_parks_on_an_error_that_a_person_can_cure_and_says_how(status, body, options, advice):
    refusal = Answer(status=status, body=body)
    with Provider([refusal, ("page", {"number": 1}), refusal, "done"]) as server:
        agent = Agent(server.model(**options), [page], max_output_tokens=4096)
        assert agent.run("Read.").stop_reason == "error"
        parked = agent.run("Read.")
        assert (parked.stop_reason, advice in parked.detail) == ("provider_refused", True)
        assert agent.resume(parked.run_id).content == "done"


def test_a_setting_that_was_not_sent_is_not_blamed():
    found = fault_of(Answer(status=400, body=error("bad thinking block in the stream")))
    assert (found.curable, "--" in str(found)) == (False, False)
