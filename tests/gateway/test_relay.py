import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from loopwarden import State
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.testing import ManualClock
from tests.controller.test_fan_out import Narrow
from tests.gateway.programs import FORMATS, Served, ask, body, client, held_until, post, stream
from tests.support import provider
from tests.support.provider import KEY, KEYS, Answer, Provider
from tests.support.provider_formats import FORMATS as WIRE
from tests.support.provider_formats import Output


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_an_official_client_gets_its_reply_and_the_run_pays_what_was_billed(format, streamed):
    with Provider(["Good morning to you"]) as server:
        run = Served(server, lambda serving: ask(client(serving, format), format, stream=streamed)).run()
    assert run.value == run.serving.text == "Good morning to you"
    assert (run.result.state, run.serving.replies) == (State.COMPLETE, 1)
    assert run.result.cost == server.bill > 0 == run.result.cost_uncertain


@pytest.mark.parametrize("format", FORMATS)
def test_the_real_key_goes_up_and_never_comes_down(format, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)

    def program(serving):
        headers = {"anthropic-beta": "new-thing", "openai-project": "another", "cookie": "mine"}
        return [post(serving, format, body(format), headers=headers).text for _ in range(2)]

    with Provider([f"I saw {KEY}", Answer(status=400, body={"error": f"odd, for {KEY}"})]) as server:
        run = Served(server, program).run()
    sent = server.requests[0].headers
    assert KEY in str(sent) and run.serving.key not in str(sent)
    assert sent["anthropic-beta"] == "new-thing" and not {"openai-project", "cookie"} & sent.keys()
    assert all("[key]" in text for text in run.value)
    assert KEY not in str([run.value, run.serving.environment()])


def test_a_request_without_the_throwaway_key_is_turned_away():
    wrong = {"authorization": "Bearer sk-other"}
    with Provider([]) as server:
        run = Served(server, lambda serving: post(serving, "chat", body("chat"), headers=wrong)).run()
    assert (run.value.status_code, server.count, run.verdicts) == (401, 0, [])


@pytest.mark.slow
def test_events_reach_the_program_before_the_reply_is_over(monkeypatch):
    monkeypatch.setattr("loopwarden.gateway.outlet._LONGEST_PRELUDE", 0)

    def program(serving):
        with stream(serving, "messages", body("messages")) as response:
            lines = response.iter_lines()
            return next(lines), serving.replies, serving.idle, [*lines][-2]

    with Provider([Answer("Late", drip=1.5)]) as server:
        run = Served(server, program).run()
    assert run.value == (": keep-alive", 0, 0, 'data: {"type": "message_stop"}')


@pytest.mark.parametrize("asked", [False, True])
def test_a_chat_stream_has_a_usage_event_only_if_the_program_asked_for_one(asked):
    def program(serving):
        options = {"stream_options": {"include_usage": True}} if asked else {}
        return post(serving, "chat", body("chat", stream=True, **options)).text

    with Provider(["Hello"]) as server:
        run = Served(server, program).run()
    assert ('"usage"' in run.value) == asked and run.value.endswith("data: [DONE]\n\n")
    assert run.result.cost == server.bill


def test_a_call_is_settled_at_its_bill_after_the_program_has_hung_up_and_left():
    def program(serving):
        with stream(serving, "responses", body("responses")) as response:
            next(response.iter_raw())

    with Provider([Answer("Unread", drip=0.5)]) as server:
        run = Served(server, program).run()
    assert run.result.cost == server.bill > 0 == run.result.cost_uncertain
    assert run.of(ev.Replied)[0].message.text == "Unread"


def test_a_request_that_is_given_up_while_it_waits_for_money_is_never_sent():
    arrived, release = threading.Event(), threading.Event()

    def program(serving):
        first = threading.Thread(target=post, args=(serving, "chat", body("chat")))
        first.start()
        arrived.wait()
        with pytest.raises(httpx.ReadTimeout):
            post(serving, "chat", body("chat"), timeout=0.3)
        post(serving, "chat", path="/v1/models")  # by its answer, the hang-up has been seen
        release.set()
        first.join()

    with Provider(held_until(release, arrived), price=(1, 50)) as server:
        run = Served(server, program).run()
    assert (server.count, run.result.state) == (1, State.COMPLETE)


@pytest.mark.parametrize("status", [400, 503])
def test_a_call_that_fails_after_the_program_gave_it_up_is_no_refusal(status):
    finished = threading.Event()

    async def script(seen):
        if seen.body["model"] == "test":
            return "Done"
        await asyncio.to_thread(finished.wait)
        return Answer(status=status)

    def program(serving):
        with pytest.raises(httpx.ReadTimeout):
            post(serving, "chat", body("chat", model="slow"), timeout=httpx.Timeout(60, read=0.3))
        post(serving, "chat", body("chat"))
        finished.set()

    with Provider(script) as server:
        run = Served(server, program).run()
    assert (run.serving.text, run.serving.refusal, run.result.cost) == ("Done", "", server.bill)


def test_it_serves_on_a_unix_socket_and_removes_it(tmp_path):
    path = tmp_path / "s"

    def program(serving):
        variables = serving.environment("http://127.0.0.1:9")
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as http:
            url, key = variables["ANTHROPIC_BASE_URL"] + "/v1/messages", variables["ANTHROPIC_API_KEY"]
            return http.post(url, json=body("messages"), headers={"x-api-key": key}).json()

    with Provider(["Here"]) as server:
        run = Served(server, program, socket=path).run()
    assert run.value["content"][0]["text"] == "Here" and not path.exists()


def test_a_named_model_gets_every_request_under_its_own_name_for_the_cap():
    request = body("chat", model="dear", max_completion_tokens=300)
    with Provider(["Yes"]) as server:
        settings = {"model": "compatible:mine"}
        run = Served(server, lambda serving: post(serving, "chat", request), settings=settings).run()
    sent = server.requests[0].body
    assert (sent["model"], sent["max_tokens"], run.of(ev.Held)[0].model) == ("mine", 300, "compatible:mine")


# Faults


@pytest.mark.parametrize("format", FORMATS)
def test_a_passing_fault_is_retried_while_the_request_is_held(format):
    limited, clock = Answer(status=429, headers={"retry-after": "30"}), ManualClock()
    with Provider([Answer(status=529), limited, "At last"]) as server:
        run = Served(server, lambda serving: post(serving, format, body(format)), clock=clock).run()
    assert "At last" in run.value.text and max(clock.sleeps) >= 30
    assert (len(run.of(ev.Asked)), len(run.of(ev.ModelFailed)), run.result.cost) == (1, 2, server.bill)


def test_a_long_wait_ends_the_program_and_starts_it_again_afterwards():
    statuses, clock = [], ManualClock()

    def program(serving):
        statuses.append(post(serving, "messages", body("messages")).status_code)

    with Provider([Answer(status=429, headers={"retry-after": "3600"}), "Back"]) as server:
        run = Served(server, program, clock=clock, wait_out="6h").run()
    assert (statuses, run.result.state) == ([402, 200], State.COMPLETE)
    assert run.of(ev.Waiting)[0].reason is Reason.WAITING_OUT and sum(clock.sleeps) >= 3600


@pytest.mark.parametrize(
    ("script", "state", "reason"),
    [
        ([Answer(status=401)], State.EXIT, Reason.ERROR),
        (["Fine", Answer(status=401)], State.COOLDOWN, Reason.PROVIDER_REFUSED),
        ([Answer(status=402)], State.COOLDOWN, Reason.NO_CREDIT),
        ([Answer(status=503)] * 6, State.COOLDOWN, Reason.OUTAGE),
    ],
)
def test_a_lasting_fault_ends_or_parks_the_run_and_is_not_retried_by_the_client(script, state, reason):
    def program(serving):
        with client(serving, "messages") as api, pytest.raises(anthropic.APIStatusError) as refusal:
            while True:
                ask(api, "messages")
        return refusal.value.status_code

    with Provider(script) as server:
        run = Served(server, program, clock=ManualClock()).run()
    assert (run.result.state, run.result.stop_reason, run.value) == (state, reason, 402)
    assert server.count == len(script)


def test_a_server_that_was_never_reached_ends_the_run_with_its_address():
    with Provider([]) as server:
        pass
    run = Served(server, lambda serving: post(serving, "chat", body("chat"))).run()
    assert run.result.stop_reason is Reason.ERROR and server.url in run.result.detail


def test_a_full_context_is_the_programs_to_deal_with_in_the_providers_words():
    def program(serving):
        long = body("messages", [{"role": "user", "content": "word " * 5000}])
        refusal = post(serving, "messages", long).json()["error"]["message"]
        return refusal, serving.refusal, post(serving, "messages", body("messages")).status_code

    with Provider(["Short"], window=4000) as server:
        run = Served(server, program).run()
    assert run.value[0].startswith("prompt is too long") and run.value[0] in run.value[1]
    assert (run.value[2], run.serving.refusal, run.result.cost) == (200, "", server.bill)


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_that_breaks_off_ends_in_an_error_and_is_charged_at_its_hold(format):
    def program(serving):
        with pytest.raises((anthropic.APIError, openai.APIError), match="loopwarden: "):
            ask(client(serving, format), format, stream=True)

    with Provider([Answer("Half of this is lost " * 9, cut=True)]) as server:
        run = Served(server, program).run()
    assert run.result.state is State.COMPLETE and run.serving.refusal
    assert run.result.cost_uncertain == run.of(ev.Held)[0].amount.cost > server.bill


@pytest.mark.parametrize("headers", [{"x-session-id": "one"}, {}], ids=["a coding agent", "a script"])
def test_a_program_that_keeps_asking_after_broken_streams_uses_up_the_runs_retries(headers):
    def program(serving):
        request = body("messages", stream=True)
        while "the run" not in post(serving, "messages", request, headers=headers).text:
            pass

    with Provider(lambda _: Answer("Half of this is lost " * 9, cut=True)) as server:
        run = Served(server, program, model_retries=2).run()
    assert (run.result.stop_reason, server.count) == (Reason.OUTAGE, 3)


def test_a_fallback_takes_the_request_while_the_model_is_down():
    def script(seen):
        return "From the spare" if seen.body["model"] == "spare" else Answer(status=503)

    settings = {"model": "compatible:first", "fallback": ["compatible:spare"]}
    with Provider(script) as server:
        run = Served(server, lambda serving: ask(client(serving, "chat"), "chat"), settings=settings).run()
    assert (run.value, run.result.cost) == ("From the spare", server.bill)


@pytest.mark.parametrize(("act", "reason"), [("pause", Reason.PAUSED), ("cancel", Reason.CANCELLED)])
@pytest.mark.usefixtures("no_grace")
def test_a_cancel_or_the_end_of_a_pauses_grace_cuts_the_call_and_charges_its_hold(act, reason):
    def script(seen):
        getattr(run.controller, act)()
        return Answer("Never", latency=600)

    with Provider(script) as server:
        run = Served(server, lambda serving: post(serving, "chat", body("chat")))
        run.run()
    assert (run.result.stop_reason, run.value.status_code) == (reason, 400)
    assert run.result.cost_uncertain == run.of(ev.Held)[0].amount.cost


def test_a_pause_lets_the_reply_arrive_and_sends_no_more():
    def script(seen):
        run.controller.pause()
        return Answer("Yes", latency=0.2)

    with Provider(script) as server:
        run = Served(server, lambda serving: [post(serving, "chat", body("chat")) for _ in range(2)])
        run.run()
    assert (run.result.stop_reason, run.result.cost, server.count) == (Reason.PAUSED, server.bill, 1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_reply_is_on_record_before_the_program_has_its_last_event(format, monkeypatch):
    chunk = provider._chunk
    monkeypatch.setattr(provider, "_chunk", lambda data: data and chunk(data))  # the response never ends

    def program(serving):
        with stream(serving, format, body(format)) as response:
            next(line for line in response.iter_lines() if re.search("message_stop|\\.completed|DONE", line))
            return serving.replies

    with Provider(["Yes"]) as server:
        assert Served(server, program).run().value == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_that_fails_before_any_output_is_retried_unseen_and_for_nothing(format):
    wire = WIRE[format]
    opening = wire.events(Output(0, "Lost", [], 0, False, 9, 9, True), {"model": "test"})[0]
    with Provider([Answer(body=[opening, wire.error(529, "Overloaded")]), "Hi there"]) as server:
        run = Served(server, lambda serving: ask(client(serving, format), format, stream=True)).run()
    assert (run.value, run.result.cost) == ("Hi there", server.requests[1].cost)


@pytest.mark.parametrize(("limit", "places"), [(2, 99), (None, 3)], ids=["the user's", "after a 429"])
def test_a_programs_calls_in_flight_are_limited(limit, places):
    def program(serving):
        with ThreadPoolExecutor(8) as pool:
            return set(pool.map(lambda _: post(serving, "chat", body("chat")).status_code, range(24)))

    with Provider(script := Narrow(places, seconds=0.05)) as server:
        run = Served(server, program, settings={"max_concurrency": limit}).run()
    assert (run.value, run.result.cost) == ({200}, server.bill)
    assert (script.peak <= (limit or places), script.refused <= (0 if limit else 12)) == (True, True)
