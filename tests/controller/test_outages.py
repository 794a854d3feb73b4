"""A run waits out an outage or a limit, or goes on with another model."""

import asyncio
import time
from decimal import Decimal
from email.utils import formatdate

import pytest

from loopwarden import Agent, Controller, launch, open_store
from loopwarden.errors import UsageError
from loopwarden.models import HttpModel, Price
from loopwarden.models.network.resets import reset_of
from loopwarden.settings import Settings
from loopwarden.testing import ManualClock
from loopwarden.workspace import Workspace
from tests.support.processes import cli_json, start, until
from tests.support.provider import KEY, Answer, Provider

HOUR = 3600
EMPTY, DOWN = Answer(status=402), Answer(status=503)


def work(n: int):
    return f"did {n}"


def steps(seen, total=3, **options):
    done = len(seen.results)
    return Answer(calls=[("work", {"n": done})], **options) if done < total else Answer("done", **options)


def limited(**said):
    return Answer(status=429, body={"error": {"type": "usage_limit_reached", "message": "limit", **said}})


def events(run_id, kind):
    return [entry.event for entry in open_store().events(run_id, kinds=[kind])]


@pytest.fixture
def clock():
    return ManualClock(0.0 + int(time.time()))


@pytest.mark.parametrize("how", ["resets_at", "resets_in_seconds", "header"])
def test_a_run_sits_through_a_five_hour_limit_and_a_twenty_minute_outage(clock, how):
    began, outage = clock.now(), []

    def script(seen):
        if len(seen.results) == 1 and (left := began + 5 * HOUR - clock.now()) > 0:
            if how == "header":
                return Answer(status=429, headers={"retry-after": formatdate(began + 5 * HOUR + 1)})
            return limited(**{how: left if how == "resets_in_seconds" else began + 5 * HOUR})
        if len(seen.results) == 2:
            outage.append(clock.now())
            if clock.now() < outage[0] + 1200:
                return DOWN
        return steps(seen)

    with Provider(script) as server:
        result = Agent(server.model(), [work], budget=1, wait_out="6h", clock=clock).run("go")
    statuses = [seen.status for seen in server.requests]
    assert (result.content, result.cost, result.cost_uncertain) == ("done", server.bill, 0)
    assert (statuses.count(429), statuses.count(200)) == (1, 4)
    assert statuses.count(503) <= 14
    assert 5 * HOUR + 1200 <= clock.now() - began < 5 * HOUR + 1200 + 310
    first = events(result.run_id, "waiting")[0]
    assert (first.reason, first.until) == ("waiting_out", pytest.approx(began + 5 * HOUR, abs=30))
    assert time.strftime("%Y-%m-%d %H:%M", time.localtime(first.until)) in first.detail


@pytest.mark.parametrize(("status", "most"), [(503, 90), (504, 28)])
def test_it_parks_when_the_time_is_up_and_spaces_out_tries_that_may_be_billed(clock, status, most):
    began = clock.now()
    with Provider(lambda seen: Answer(status=status)) as server:
        result = Agent(server.model(), budget=5, wait_out="6h", clock=clock).run("go")
    assert (result.stop_reason, result.resume_at) == ("outage", None)
    assert clock.now() - began == pytest.approx(6 * HOUR, abs=1)
    assert server.count <= most
    assert result.cost == result.cost_uncertain >= server.bill


def test_a_limit_that_outlasts_the_allowance_parks_at_once(clock):
    with Provider([limited(resets_in_seconds=7 * HOUR)]) as server:
        result = Agent(server.model(), wait_out="6h", clock=clock).run("go")
    assert (result.stop_reason, clock.sleeps, "--wait-out" in result.detail) == ("outage", [], True)


@pytest.mark.slow
def test_a_kill_restarts_neither_the_wait_nor_the_allowance():
    with Provider(lambda seen: DOWN if seen.number else limited(resets_in_seconds=5 * HOUR)) as server:
        with start("run", "go", "--run-id", "r", "--wait-out", "6h", *server.flags()) as process:
            until(lambda: server.count and open_store().run("r").result.resume_at)
            process.kill()
        began = events("r", "model_down")[0].since
        clock = ManualClock(began + 2 * HOUR)
        result = Agent(server.model(), clock=clock).resume("r")
    assert clock.sleeps[0] == pytest.approx(3 * HOUR, abs=3)
    assert (result.stop_reason, clock.now()) == ("outage", pytest.approx(began + 6 * HOUR, abs=1))


def test_switching_the_model_ends_the_wait():
    with Provider([limited(resets_in_seconds=5 * HOUR), "done"]) as server:
        agent = Agent(server.model(), wait_out="6h")
        assert asyncio.run(agent.arun("go", run_id="r", slice="1h")).stop_reason == "waiting_out"
        assert agent.resume("r", model="compatible:other", base_url=server.url).content == "done"


@pytest.mark.parametrize(
    ("named", "waits"), [({}, True), ({"model_retries": 5}, False), ({"wait_out": 0}, False)]
)
@pytest.mark.parametrize("built", [True, False])
def test_a_workspace_run_waits_six_hours_unless_it_names_its_retries(clock, tmp_path, named, waits, built):
    with Provider(lambda seen: DOWN) as server:
        if built:
            where = {"model": "compatible:test", "base_url": server.url, "workspace": tmp_path}
            agent = launch.build(Settings().updated(Settings(**where, **named).to_dict()))
            agent.clock = clock
        else:
            agent = Agent(server.model(), extensions=[Workspace(tmp_path)], clock=clock, **named)
        assert agent.run("go").stop_reason == "outage"
    assert sum(clock.sleeps) == pytest.approx(6 * HOUR, abs=1) if waits else server.count == 6


def test_other_runs_park_after_their_retries(clock):
    with Provider(lambda seen: limited(resets_in_seconds=HOUR)) as server:
        assert (Agent(server.model(), clock=clock).run("go").stop_reason, server.count) == ("outage", 6)


def test_a_callbacks_call_waits_and_pays_once_for_what_came_before(clock):
    with Provider(["one", limited(resets_in_seconds=HOUR), "two"]) as server:
        controller, model = Controller(1, wait_out="2h", max_steps=1, clock=clock), server.model()
        controller.on_enter_execute(lambda ctx: ctx.call(model, "a") + ctx.call(model, "b"))
        result = controller.run()
    assert (result.content, result.cost, server.count) == ("onetwo", server.bill, 3)


@pytest.mark.parametrize("fault", [limited(resets_in_seconds=HOUR), EMPTY])
def test_a_child_run_waits_and_falls_back_as_its_parent_does(clock, fault):
    with Provider([fault, "first"]) as first, Provider([limited(resets_in_seconds=1800), "spare"]) as spare:
        controller = Controller(1, wait_out="2h", fallback=spare.model("messages"), max_steps=1, clock=clock)
        child = Agent(first.model(), clock=clock)
        controller.on_enter_execute(lambda ctx: child.run("go", parent=ctx).content)
        result = controller.run()
    assert (result.content, result.cost) == ("first" if fault is EMPTY else "spare", first.bill + spare.bill)


@pytest.mark.parametrize("formats", [("messages", "responses"), ("responses", "chat"), ("chat", "messages")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_fallback_takes_over_across_formats_and_the_first_model_comes_back(clock, formats, order):
    def slow(n: int):
        clock.advance(400)
        return "result 7f3a " * 200

    def script(seen):
        done = len(seen.results)
        return Answer("so", [("slow", {"n": done})] * (done < 6), thinking=300)

    def first_script(seen):
        return limited(resets_in_seconds=700) if seen.number == 2 else script(seen)

    with Provider(first_script, price=(3, 15)) as first, Provider(script, price=(10, 40)) as spare:
        one, other = (
            s.model(f, thinking="low") for s, f in zip((first, spare), formats[::order], strict=True)
        )
        agent = Agent(one, [slow], fallback=[other], budget=5, stuck_threshold="unlimited", clock=clock)
        result = agent.run("go")
    assert (result.stop_reason, result.cost) == ("completed", first.bill + spare.bill)
    assert [seen.status for seen in first.requests] == [200, 200, 429, 200, 200, 200]
    assert [(seen.status, len(seen.results)) for seen in spare.requests] == [(200, 2), (200, 3)]
    sent = [*first.requests[:3], *spare.requests, *first.requests[3:]]
    holds = events(result.run_id, "held")
    assert all(
        held.amount.tokens - seen.cap >= seen.input_tokens for held, seen in zip(holds, sent, strict=True)
    )
    thought = [[bool(turn.reasoning) for turn in seen.messages if turn.role == "assistant"] for seen in sent]
    assert thought[3] == [False, False]
    assert thought[-1][2:4] == [False, False]
    assert thought[-1][-1] and thought[4][-1]  # each still gets its own


@pytest.mark.parametrize(("fault", "tries"), [(DOWN, 2), (Answer(status=429), 2), (EMPTY, 1)])
@pytest.mark.slow
def test_fallbacks_are_tried_in_order_with_the_first_models_address_and_price(fault, tries):
    def script(seen):
        return "done" if seen.body["model"] == "c" else fault

    with Provider(script) as server:
        flags = ["--fallback", "compatible:b", "--fallback", "compatible:c", "--budget", 1, "--cooldown", 0]
        result = cli_json("run", "go", *server.flags(), *flags)
    assert [seen.body["model"] for seen in server.requests] == ["test"] * tries + ["b"] * tries + ["c"]
    assert result["cost"] == float(server.bill) > 0


def test_a_callbacks_call_falls_back(clock):
    with Provider(lambda seen: "spare" if seen.body["model"] == "b" else DOWN) as server:
        controller, model = Controller(1, fallback="compatible:b", max_steps=3, clock=clock), server.model()
        controller.on_enter_execute(lambda ctx: ctx.call(model, "hello"))
        result = controller.run()
    assert (result.content, result.cost, server.count) == ("spare", server.bill, 2 + 3)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [(EMPTY, EMPTY, "no_credit"), (EMPTY, DOWN, "outage"), (DOWN, Answer(status=401), "outage")],
)
def test_with_every_model_down_it_parks_and_a_resume_tries_the_first(clock, first, second, reason):
    replies = {"test": first, "b": second}
    with Provider(lambda seen: replies[seen.body["model"]]) as server:
        agent = Agent(server.model(), fallback="compatible:b", clock=clock)
        result = agent.run("go", run_id="r")
        assert (result.stop_reason, "compatible:test" in result.detail) == (reason, True)
        replies["test"] = "done"
        assert agent.resume("r").content == "done"


def test_a_dear_fallback_is_under_the_same_cap(clock):
    with Provider([EMPTY]) as first, Provider(lambda seen: steps(seen, 99), price=(30, 60)) as spare:
        options = {"budget": "0.25", "on_escalate": "continue", "clock": clock}
        result = Agent(first.model(), [work], fallback=spare.model("messages"), **options).run("go")
    assert result.stop_reason == "budget"
    assert 0 < result.cost == spare.bill <= Decimal("0.25")


@pytest.mark.parametrize(
    ("fallback", "cause"),
    [
        ("openai:no-such-model", "no price is known for the fallback"),
        ("anthropic:claude-sonnet-5-5", "ANTHROPIC_API_KEY"),
        ("nonsense", "PROVIDER:NAME"),
        ([3], "a fallback is written"),
    ],
)
def test_a_fallback_that_could_not_work_is_refused_at_the_start(fallback, cause):
    with Provider([]) as server:
        with pytest.raises(UsageError, match=cause):
            Agent(server.model(), fallback=fallback).run("go")
        with pytest.raises(UsageError, match=cause):
            Controller(1, fallback=fallback)
    assert (server.count, open_store().runs()) == (0, [])


def test_a_listed_price_is_not_replaced_by_the_first_models():
    first = HttpModel("anthropic:private", base_url="http://127.0.0.1:1", price=Price(1, 2), api_key=KEY)
    listed = "anthropic:claude-sonnet-5-5"
    assert first.stand_in(listed).rates(0) == HttpModel(listed).rates(0) != first.rates(0)
    assert first.stand_in("anthropic:other").rates(0) == first.rates(0)
    assert first.stand_in("openai:other").rates(0) is None


@pytest.mark.parametrize(
    ("body", "headers", "left"),
    [
        ({"error": {"resets_at": "2033-05-18T03:35:00Z"}}, {}, 100),
        ({"resets_at": 2_000_000_100_000}, {}, 100),
        ([{"error": {"details": [{}, {"retryDelay": "37s"}]}}], {}, 37),
        ("", {"anthropic-ratelimit-unified-reset": "2000000100"}, 100),
        ("", {"x-ratelimit-reset-tokens": "6m0s", "x-ratelimit-remaining-tokens": "0"}, 360),
        ("", {"x-ratelimit-reset-tokens": "6m0s", "x-ratelimit-remaining-tokens": "9"}, None),
        ("", {"x-ratelimit-reset": "500", "retry-after": "1"}, None),
        *(
            ({"error": {"resets_at": odd}}, {}, None)
            for odd in ("soon", -5, 1e300, float("nan"), [], True, "1.2.3")
        ),
    ],
)
def test_the_reset_time_is_read_wherever_a_provider_puts_it(body, headers, left):
    reset = reset_of(429, body, headers)
    assert (reset and reset.left(2_000_000_000)) == left
