import subprocess
import sys
from dataclasses import dataclass

import pytest

from loopwarden import BudgetEnforcer, Controller, State, UsageError, open_store
from loopwarden.errors import UnknownRun
from loopwarden.journal.events import Noted

# Lambdas throughout: nothing but plain data is stored, and the machine is built anew.
KILLED = """
import os, sys
from loopwarden import Controller
loop = Controller(100, home=sys.argv[1], run_id="night", cooldown=0, max_steps=3)
loop.on_enter_plan(lambda ctx: (ctx.spend(45), {"step": ctx.cycle})[1])
loop.on_enter_execute(lambda ctx: ctx.cycle == 2 and ctx.reserve(2).__enter__() and os.kill(os.getpid(), 9))
loop.run()
"""


@pytest.mark.parametrize(("answer", "executed"), [("approve", [{"step": 2}, "new"]), ("deny", ["new"])])
def test_after_a_kill_everything_comes_back_and_a_person_decides_on_the_unknown(home, answer, executed):
    assert subprocess.run([sys.executable, "-c", KILLED, home]).returncode == -9
    loop, seen = Controller(home=home), []
    loop.on_enter_plan(lambda: "new")
    loop.on_enter_execute(lambda ctx: seen.append(ctx.plan))
    parked = loop.resume("night")
    assert (parked.stop_reason, parked.cost, parked.cost_uncertain, seen) == ("unknown_outcome", 92, 2, [])
    getattr(loop, answer)()
    assert (loop.run().stop_reason, seen, loop.budget.cap, loop.budget.spent) == (
        "max_steps",
        executed,
        100,
        92,
    )
    waits = [entry.event.reason for entry in open_store(home).events("night", kinds=["waiting"])]
    assert waits.count("budget_cooldown") == 1


@dataclass
class Tally:
    total: int = 0

    def apply(self, entry):
        if isinstance(entry.event, Noted):
            self.total += entry.event.data["n"]


def counting(home, pause_at):
    loop, tally = Controller(home=home, run_id="long", max_steps=1500), Tally()
    loop.attach("tally", tally)

    async def plan(ctx):
        for _ in range(10):
            ctx.record(Noted("n", {"n": ctx.cycle}))
        if ctx.cycle == pause_at:
            loop.pause()

    loop.on_enter(State.PLANNING, plan, reentrant=True)
    return loop, tally


@pytest.mark.slow
def test_a_pruned_run_resumes_from_its_snapshot_with_the_same_totals(home):
    before = counting(home, 1450)[0].run()
    store = open_store(home)
    assert store.prune(0) > 5000
    assert store.run("long").result == before
    loop, tally = counting(home, None)
    assert (loop.resume().steps, tally.total) == (1500, 10 * sum(range(1501)))


def test_results_that_are_not_json_are_still_recorded(home):
    loop, circular = Controller(home=home, max_steps=1), []
    circular.append(circular)
    loop.on_enter_plan(lambda: object())
    loop.on_enter_execute(lambda: {"broken": "\ud800", "nan": float("nan"), "loop": circular})
    assert loop.run().stop_reason == "max_steps"
    plan, outcome = (entry.event.value for entry in open_store(home).events(loop.run_id, kinds=["finished"]))
    assert (plan[:14], outcome["broken"]) == ("<object object", "\ufffd")


def test_ids_are_not_reused_and_unknown_ones_are_named(home):
    Controller(home=home, run_id="once", max_steps=1).run()
    with pytest.raises(UsageError, match="already exists"):
        Controller(home=home, run_id="once").run()
    with pytest.raises(UnknownRun, match="twice"):
        Controller(home=home).resume("twice")
    assert Controller(home=home).resume("once").stop_reason == "max_steps"


def test_an_enforcer_counts_a_resumed_runs_spend_once(home):
    budget = BudgetEnforcer(100)
    first = Controller(budget, home=home)
    first.record_spend(50)
    first.pause()
    second = Controller(budget, home=home)
    second.on_enter_evaluate(lambda: True)
    assert (second.resume(first.run_id).state, budget.spent) == (State.COMPLETE, 50)
