import itertools

import pytest

from loopwarden import Agent, State, tool
from tests.support.provider import Answer, Provider

OVERFLOW = Answer(status=400, body={"error": {"message": "This model's maximum context length is exceeded"}})


@tool(effect="read")
def page(n: int, size: int = 60) -> str:
    return f"page {n}: " + "some words to read " * size


def reader(steps, size=lambda n: 60, calls=1):
    numbers = itertools.count()

    def script(seen):
        if not seen.tools:
            return "Notes on the pages."
        n = next(numbers)
        return (
            [("page", {"n": n * calls + k, "size": size(n)}) for k in range(calls)] if n < steps else "done"
        )

    return script


def compactions(agent, result):
    return [entry.event for entry in agent.store.events(result.run_id, kinds=["compacted"])]


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
def test_a_known_window_is_never_overflowed_and_the_goal_and_lessons_stay(wire):
    def improve(turn):
        if turn.step == 1:
            turn.learn("Page 0 is a preface.")

    with Provider(reader(40), window=6000) as server:
        agent = Agent(server.model(wire), [page], improve=improve, context_window=6000, max_steps=50)
        result = agent.run("Read the book")
    assert (result.state, result.cost) == (State.COMPLETE, server.bill)
    assert {request.status for request in server.requests} == {200}
    assert 2 <= len(compactions(agent, result)) <= 10
    opening = server.requests[-1].messages[0].text
    assert all(part in opening for part in ("Read the book", "Page 0 is a preface.", "Notes on the pages."))


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.slow
def test_at_every_cut_point_calls_stay_with_their_results(calls):
    kept = set()
    for stride in (1, 7, 13, 29):
        with Provider(reader(30, lambda n, stride=stride: n * stride % 40, calls), window=3500) as server:
            agent = Agent(server.model(), [page], max_output_tokens=300, max_steps=50, home=":memory:")
            result = agent.run("Read the book")
        assert result.state is State.COMPLETE, result.detail  # the server refuses a parted pair
        kept |= {event.kept for event in compactions(agent, result)}
    assert len(kept) > 1


def test_compaction_that_cannot_help_is_charged_bounded_and_named():
    ordinary = reader(20)
    with Provider(lambda seen: OVERFLOW if seen.tools and seen.number >= 20 else ordinary(seen)) as server:
        agent = Agent(server.model(), [page], max_steps=50)
        result = agent.run("Read the book")
    sizes = [request.input_tokens for request in server.requests[20:] if request.tools]
    assert (result.stop_reason, result.cost) == ("context_overflow", server.bill)
    assert 2 <= len(sizes) <= 4
    assert sizes == sorted(set(sizes), reverse=True)


def test_a_goal_too_long_for_the_window_stops_at_once():
    with Provider(["done"], window=1000) as server:
        result = Agent(server.model(), []).run("long " * 5000)
    assert (result.stop_reason, server.count, result.cost) == ("context_overflow", 1, 0)


def test_long_output_is_cut_for_the_model_and_kept_in_the_record():
    with Provider(reader(1, lambda n: 5000)) as server:
        agent = Agent(server.model(), [page], max_tool_output=1000)
        result = agent.run("go")
    (shown,), (entry,) = (
        server.requests[1].results,
        agent.store.events(result.run_id, kinds=["tool_finished"]),
    )
    assert len(shown) < 1100
    assert "characters cut" in shown
    assert entry.event.result == page(0, 5000)


@pytest.mark.parametrize("known", [None, 12_000])
def test_results_that_the_model_has_not_read_are_not_compacted_away(known):
    with Provider(reader(6, lambda n: 280, calls=3), window=12_000) as server:
        agent = Agent(server.model(), [page], context_window=known, max_output_tokens=300, max_steps=9)
        result = agent.run("Read the book")
    read = {text for seen in server.requests if seen.status == 200 for text in seen.results}
    assert compactions(agent, result)
    assert (result.state, read) == (State.COMPLETE, {page(n, 280) for n in range(18)})


def test_what_the_user_said_on_continuing_outlives_compaction():
    with Provider(reader(60)) as server:
        agent = Agent(server.model(), [page], context_window=6000, max_steps=20)
        told = agent.continue_from(agent.run("Read the book").run_id, say="Skip the index.")
        result = agent.continue_from(told.run_id)
    assert compactions(agent, result)
    assert "Skip the index." in server.requests[-1].messages[0].text
