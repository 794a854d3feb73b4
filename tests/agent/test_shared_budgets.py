import asyncio
from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, State, open_store, tool
from loopwarden.testing import ManualClock
from tests.support.processes import race
from tests.support.provider import Answer, Provider


@tool(effect="read")
def work(n: int) -> str:
    return f"item {n} is done"


def busy(seen):
    return Answer(calls=[("work", {"n": len(seen.results)})], output_tokens=250)


def team(server, **options):
    return Agent(server.model(), [work], shared_budget="team", max_output_tokens=300, cooldown=0, **options)


def together(agent, runs):
    async def main():
        return await asyncio.gather(*(agent.arun("go") for _ in range(runs)))

    return asyncio.run(main())


@pytest.mark.slow
def test_threads_and_tasks_draw_on_one_cap():
    open_store().budgets.set("team", 1)
    with Provider(busy, price=(5, 15)) as server:
        results = [
            each
            for batch in race(lambda: together(team(server, on_escalate="continue"), 3), 3)
            for each in batch
        ]
    assert {result.stop_reason for result in results} == {"budget"}
    assert Decimal("0.9") <= sum(result.cost for result in results) == server.bill <= 1
    budget = open_store().budgets.get("team")
    assert (budget.spent, budget.held) == (server.bill, 0)


@pytest.mark.slow
def test_money_that_others_only_hold_means_wait():
    open_store().budgets.set("team", "0.5")  # one hold of $0.30 fits, and two do not
    with Provider(lambda seen: Answer("done", latency=0.05), price=(0, 1000)) as server:
        agent = team(server)
        results = together(agent, 6)
    assert {result.state for result in results} == {State.COMPLETE}
    waits = {
        entry.event.reason for each in results for entry in agent.store.events(each.run_id, kinds=["waiting"])
    }
    assert waits == {"funds_held"}


@pytest.mark.parametrize(("answer", "reason"), [("approve", "budget"), ("deny", "denied")])
@pytest.mark.slow
def test_a_shared_budget_has_one_escalation(answer, reason):
    open_store().budgets.set("team", "0.5")
    with Provider(busy, price=(1, 15)) as server:
        agent = team(server)
        parked = together(agent, 3)
        assert {result.stop_reason for result in parked} == {"escalation"}
        assert server.bill <= Decimal("0.475")
        getattr(agent, answer)(parked[0].run_id)
        assert {info.status for info in agent.store.runs()} == {"parked"}
        assert {agent.resume(result.run_id).stop_reason for result in parked} == {reason}
    assert (server.bill > Decimal("0.475")) == (answer == "approve")


@pytest.mark.slow
def test_a_budget_that_refills_never_asks_or_stops():
    open_store().budgets.set("team", 10, per=0.4)
    loop = Controller(home=open_store(), shared_budget="team", cooldown=0, max_steps=5)

    @loop.on_enter_plan
    def spend(ctx):
        with ctx.reserve(10) as hold:
            hold.settle(10)

    assert (loop.run().stop_reason, loop.result.cost) == ("max_steps", 50)
    assert "refill" in {move.reason for move in loop.history}


def test_spend_without_a_hold_counts_against_the_shared_cap_too():
    open_store().budgets.set("team", 10)
    first, second = (Controller(home=open_store(), shared_budget="team") for _ in range(2))
    first.record_spend(6)
    second.record_spend(4)
    assert (first.start(), second.state, first.result.stop_reason) == (State.EXIT, State.EXIT, "budget")


@pytest.mark.slow
def test_approving_the_end_of_one_cap_does_not_open_the_end_of_a_higher_one():
    open_store().budgets.set("team", "0.2")
    with Provider(busy, price=(1, 15)) as server:
        agent = team(server)
        parked = agent.run("go")
        agent.store.budgets.set("team", "0.4")
        agent.approve(parked.run_id)
        assert agent.resume(parked.run_id).stop_reason == "escalation"
    assert Decimal("0.3") < server.bill <= Decimal("0.38")


def test_a_waiting_run_notices_that_the_window_has_changed():
    class Shortening(ManualClock):
        async def sleep(self, seconds):
            open_store().budgets.set("team", 10, per=0.01)
            await super().sleep(seconds)

    open_store().budgets.set("team", 10, per="1h")
    clock = Shortening()
    loop = Controller(home=open_store(), shared_budget="team", cooldown=0, max_steps=2, clock=clock)
    loop.on_enter_plan(lambda ctx: ctx.cycle == 1 and ctx.spend(10))
    assert loop.run().stop_reason == "max_steps"
    assert 0 < sum(clock.sleeps) < 600


@pytest.mark.parametrize(("raised_to", "reason"), [(1, "denied"), (5, "completed")])
def test_a_raise_supersedes_a_denial_that_no_driver_has_taken_up(raised_to, reason):
    budgets = open_store().budgets
    budgets.set("team", 1)
    with Provider(["done"], price=(0, 3300)) as server:
        agent = team(server)
        first, second = (agent.run("go").run_id for _ in range(2))
        agent.deny(first)
        budgets.set("team", raised_to)
        assert agent.resume(second).stop_reason == reason
