"""What every store promises. Each test runs on SQLite and on PostgreSQL."""

import random
import subprocess
import sys
from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, open_store
from loopwarden.budget import Spend
from loopwarden.controller import recorder
from loopwarden.errors import LeaseLost, RunBusy, StoreError, UnknownRun, UsageError
from loopwarden.gateway.state import GatewayState
from loopwarden.journal import Entry, Policy, Question, Reason, Store, writer
from loopwarden.journal import events as ev
from loopwarden.journal.leases import Lease
from loopwarden.journal.sql import database
from loopwarden.journal.state import RunState
from loopwarden.testing import ScriptedModel
from tests.support.postgres import shared_cluster
from tests.support.processes import race, until

ODD = "nul \0 quote ' mark ? %s %(x)s \\ ; -- 日本語 🦉"


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, home):
    return str(home) if request.param == "sqlite" else shared_cluster().new_database()


@pytest.fixture
def store(place):
    return open_store(place)


class Driver:
    """Writes as the Controller does, but can go silent, repeat itself or come back too late."""

    def __init__(self, store, run_id="run", *, goal="", budget=None, takes_over=False):
        self.store, self.state, self.heard = store, RunState(), []
        self.lease = Lease(run_id, random.getrandbits(62), self.heard.append)
        if takes_over:
            writer.claim(store, self.lease)
            self.seq = store.replay(run_id, {"run": self.state})
        else:
            self.seq = 0
            [first] = self.batch(
                ev.Started(goal, Policy(shared_budget=budget, on_escalate="continue"))
            ).entries
            writer.create(store, self.lease, first, self.state.result())

    def batch(self, *events, release=False):
        entries = [
            Entry(self.lease.run_id, seq, 0, 1.5 + seq, each) for seq, each in enumerate(events, self.seq + 1)
        ]
        for entry in entries:
            self.state.apply(entry)
        self.seq += len(entries)
        held = sum((each.cost for each in self.state.holds.values()), Decimal(0))
        return writer.Batch(entries, self.seq, self.state.result(), held, self.state.policy, None, release)

    def send(self, batch):
        return writer.commit(self.store, self.lease, batch)

    def write(self, *events, release=False):
        return self.send(self.batch(*events, release=release))

    def hold(self, number, amount):
        return number in self.write(ev.Held(number, Spend(Decimal(amount)))).admitted

    def settle(self, number, amount):
        self.write(ev.Spent(Spend(Decimal(amount)), number))

    def ask(self, question):
        self.write(ev.Waiting(question.reason, question=question), release=True)

    def freeze(self):
        self.store.leases.forget(self.lease)
        self.store.db.write(
            lambda tx: tx.execute("UPDATE runs SET lease_until = 1 WHERE id = ?", (self.lease.run_id,))
        )


def together(script, *arguments, processes=4):
    """Start a script in several processes at the same moment, and return what each prints."""
    start = "import sys, psycopg; from loopwarden import Controller, open_store; print(flush=True); input()\n"
    command = [sys.executable, "-c", start + script, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, **pipes) for _ in range(processes)]
    for process in started:
        process.stdout.readline()
    for process in started:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate()[0] for process in started]
    assert [process.returncode for process in started] == [0] * processes
    return outputs


def test_events_come_back_in_order_as_they_were_written(store):
    events = [ev.Noted("n", {"i": i}) if i % 2 else ev.Spent(Spend(Decimal("1e-12"))) for i in range(2100)]
    Driver(store).write(*events)

    entries = list(store.events("run", after=1))
    assert [(each.seq, each.at, each.event) for each in entries] == [
        (n, n + 1.5, each) for n, each in enumerate(events, 2)
    ]
    assert [each.seq for each in store.events("run", after=2095, kinds=["noted"])] == [2097, 2099, 2101]
    assert store.run("run").result.cost == Decimal("1.05e-9")


def test_runs_are_listed_searched_and_paged(store):
    for name, goal in [("a", "100% sure"), ("b", "100 Apples"), ("c", "snake_case")]:
        driver = Driver(store, name, goal=goal)
    driver.ask(Question("q", "May I?"))

    def listed(**options):
        return "".join(info.run_id for info in store.runs(**options))

    assert (listed(), listed(limit=1, offset=1), listed(limit=None, waiting_first=True)) == (
        "abc",
        "b",
        "cab",
    )
    assert (listed(search="0%"), listed(search="apples"), listed(search="_"), listed(search="\0")) == (
        "a",
        "b",
        "c",
        "",
    )
    with pytest.raises(UnknownRun):
        store.run("d\0")


def test_an_id_is_given_once_however_many_race_for_it(store):
    ends = race(lambda: Driver(store))
    assert sorted(type(end).__name__ for end in ends) == ["Driver"] + ["UsageError"] * 7


def test_a_commit_that_is_sent_twice_counts_once(store):
    store.budgets.set("team", 10)
    driver = Driver(store, budget="team")
    batch = driver.batch(ev.Held(1, Spend(Decimal(3))), ev.Spent(Spend(Decimal(2))))

    assert driver.send(batch) == driver.send(batch)
    budget = store.budgets.get("team")
    assert (budget.spent, budget.held, len(list(store.events("run")))) == (2, 3, 3)


def test_a_parking_that_is_sent_again_after_the_next_driver_came_is_no_error(store):
    first = Driver(store)
    batch = first.batch(ev.Waiting(Reason.HANDOVER), release=True)
    first.send(batch)
    second = Driver(store, takes_over=True)

    first.send(batch)
    second.write(ev.Resumed())
    assert store.run("run").live
    with pytest.raises(LeaseLost):
        first.write(ev.Waiting(Reason.PAUSED), release=True)


def test_a_run_can_be_claimed_only_once_its_lease_has_ended_and_then_by_one(store):
    first = Driver(store)
    with pytest.raises(RunBusy):
        Driver(store, takes_over=True)
    first.freeze()

    ends = race(lambda: Driver(store, takes_over=True))
    assert sorted(type(end).__name__ for end in ends) == ["Driver"] + ["RunBusy"] * 7


def test_a_driver_that_wakes_too_late_can_neither_write_nor_evict_its_successor(store):
    sleeper = Driver(store)
    sleeper.freeze()
    successor = Driver(store, takes_over=True)

    with pytest.raises(LeaseLost):
        sleeper.write(ev.Noted("stale"))
    with pytest.raises(RunBusy):
        writer.claim(store, sleeper.lease)
    writer.release(store, sleeper.lease)
    successor.write(ev.Noted("fresh"))
    assert store.run("run").live
    assert [entry.event.name for entry in store.events("run", after=1)] == ["fresh"]


def test_a_lease_is_renewed_while_it_is_kept_and_then_ends_by_the_stores_clock(place, monkeypatch):
    monkeypatch.setenv("LOOPWARDEN_LEASE", "0.5")
    store = open_store(place)
    driver = Driver(store)

    def ends():
        return store.db.read("SELECT lease_until FROM runs")[0][0]

    first = ends()
    until(lambda: ends() > first)
    store.leases.forget(driver.lease)
    until(lambda: not store.run("run").live)


def test_a_request_reaches_the_driver_and_a_cancel_cannot_be_withdrawn(store):
    driver = Driver(store)
    store.request("run", "pause")
    until(lambda: "pause" in driver.heard)

    assert store.request("run", None).request is None
    assert [store.request("run", each).request for each in ("cancel", "pause", None)] == ["cancel"] * 3


def test_a_question_is_answered_once_and_the_answer_does_not_reach_the_next(store):
    driver = Driver(store)
    driver.ask(Question("first", "May I?"))

    ends = race(lambda: store.answer("run", approved=True))
    assert sorted(type(end).__name__ for end in ends) == ["RunInfo"] + ["UsageError"] * 7
    assert store.run("run").answer == ev.Answered("first", True)
    Driver(store, takes_over=True).ask(Question("second", "And this?"))
    assert (store.run("run").answer, store.run("run").status) == (None, "waiting")


def test_one_of_many_racing_answers_serves_every_run_of_a_shared_budget(store):
    store.budgets.set("team", 10)
    names = [f"run-{n}" for n in range(4)]
    for name in names:
        Driver(store, name, budget="team").ask(Question("more", "More?", Reason.ESCALATION, "team"))

    targets = iter(names)
    ends = race(lambda: store.answer(next(targets), approved=True, budget=20), threads=4)
    assert sorted(type(end).__name__ for end in ends) == ["RunInfo"] + ["UsageError"] * 3
    assert [store.run(name).answer.approved for name in names] == [True] * 4
    assert store.budgets.get("team").cap == 20


def test_holds_are_admitted_to_the_last_digit_and_settled_exactly(store):
    store.budgets.set("team", "0.3")
    one, other = Driver(store, "one", budget="team"), Driver(store, "other", budget="team")

    assert [one.hold(1, "0.1"), other.hold(1, "0.2"), one.hold(2, "1e-15")] == [True, True, False]
    one.settle(2, 0)
    other.settle(1, "0.000000000000007")
    budget = store.budgets.get("team")
    assert (budget.spent, budget.held, budget.uncertain) == (Decimal("7e-15"), Decimal("0.1"), 0)
    assert store.budgets.set("team", 5).spent == budget.spent


def test_a_dead_drivers_hold_is_charged_once_as_uncertain(store):
    store.budgets.set("team", 10)
    dead = Driver(store, budget="team")
    dead.hold(1, 4)
    dead.freeze()

    assert {(each.spent, each.uncertain, each.held) for each in race(lambda: store.budgets.get("team"))} == {
        (4, 4, 0)
    }
    Driver(store, takes_over=True).write(ev.Spent(Spend(Decimal(4)), 1, uncertain=True))
    assert (store.budgets.get("team").spent, store.run("run").result.cost_uncertain) == (4, 4)


def test_a_window_refills_and_holds_in_flight_carry_over(store):
    store.budgets.set("team", 10, per="1d")
    driver = Driver(store, budget="team")
    assert driver.hold(1, 6) and driver.hold(2, 4)
    driver.settle(1, 6)
    assert not driver.hold(3, 1)
    due = store.budgets.get("team").refills_at
    store.db.write(lambda tx: tx.execute("UPDATE budgets SET refills_at = refills_at - 3 * per"))

    budget = store.budgets.get("team")
    assert (budget.spent, budget.held, budget.refills_at) == (0, 4, pytest.approx(due, abs=0.001))
    assert [driver.hold(4, 7), driver.hold(5, 6)] == [False, True]


@pytest.mark.slow
def test_racing_processes_spend_a_shared_budget_exactly(store, place):
    store.budgets.set("team", "1.20")
    script = """
loop, calls = Controller(home=sys.argv[1], shared_budget="team", on_escalate="continue", cooldown=0), []
@loop.on_enter_plan
def call(ctx):
    with ctx.reserve("0.01") as hold:
        calls.append(1)
        hold.settle("0.01")
print(loop.run().stop_reason, len(calls))
"""
    reasons, calls = zip(*map(str.split, together(script, place, processes=3)), strict=True)

    budget = store.budgets.get("team")
    assert (set(reasons), sum(map(int, calls))) == ({"budget"}, 120)
    assert (budget.spent, budget.held) == (Decimal("1.20"), 0)


def test_memory_is_committed_with_its_tool_result_under_a_key_of_any_length(store):
    long = "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 5000)))
    facts = {"My  Key": "old", "my key": "new", long + "a": "A", long + "b": "B"}
    Driver(store).write(ev.ToolFinished("1", "remember", "ok", remembered=facts))

    assert [store.memory.get(key) for key in ("MY KEY", long + "a", long + "b", "no")] == [
        "new",
        "A",
        "B",
        None,
    ]
    assert [each.run_id for each in store.memory.recent()] == ["run"] * 3


def test_a_commit_that_fails_part_way_leaves_nothing(store):
    driver = Driver(store, budget="missing")
    with pytest.raises(UsageError, match="no shared budget"):
        driver.write(ev.ToolFinished("1", "remember", "ok", remembered={"key": "value"}))

    assert (store.run("run").seq, len(list(store.events("run"))), store.memory.get("key")) == (1, 1, None)


def test_odd_text_stays_text(store):
    model = ScriptedModel([("remember", {"key": ODD, "value": ODD}), ODD])
    run_id = Agent(model, home=store).run(ODD).run_id
    Driver(store).ask(Question(ODD, ODD))

    assert store.started(run_id).goal == store.run(run_id).result.content == ODD
    assert store.run(run_id).goal == store.memory.get(ODD) == ODD.replace("\0", "\ufffd")
    assert store.answer("run", approved=True).answer.key == ODD


def test_a_pruned_run_resumes_from_its_snapshot_and_keeps_its_totals(store, monkeypatch):
    monkeypatch.setattr(recorder, "SNAPSHOT_EVENTS", 20)

    def counting():
        loop = Controller(home=store, run_id="run")
        loop.on_enter_plan(lambda ctx: ctx.spend("0.1") and None)
        loop.on_enter_evaluate(lambda ctx: ctx.cycle == 12 or (ctx.cycle == 9 and not ctx.ask("Go on?")))
        return loop

    assert counting().run().question
    assert store.prune(0) > 0
    store.answer("run", approved=True)
    result = counting().resume()
    assert (result.stop_reason, result.steps, result.cost) == ("completed", 12, Decimal("1.2"))

    assert [end for end in race(lambda: store.prune(0), threads=3) if not isinstance(end, int)] == []
    assert [entry.event.kind for entry in store.events("run")] == ["started", "ended"]
    assert store.run("run").result == result == counting().resume()


@pytest.mark.slow
def test_processes_that_open_a_new_store_together_migrate_it_once(place):
    together("open_store(sys.argv[1])", place, processes=3)
    versions = open_store(place).db.read("SELECT version FROM journal_format ORDER BY version")
    assert versions == [(number,) for number in range(1, database.FORMAT + 1)]


def test_a_migration_is_all_or_nothing_and_keeps_the_runs(store, monkeypatch):
    Driver(store, goal="old")
    released, step = database.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra TEXT"
    monkeypatch.setattr(database, "FORMAT", len(released) + 1)

    monkeypatch.setattr(database, "MIGRATIONS", (*released, (step, "not SQL")))
    with pytest.raises(StoreError):
        Store(store.db)
    monkeypatch.setattr(database, "MIGRATIONS", (*released, (step,)))
    assert Store(store.db).db.read("SELECT goal, extra FROM runs") == [("old", None)]


def test_the_gateways_state_in_a_snapshot_of_format_2_is_read_whole(place, monkeypatch):
    stored = r'{"requests":2,"added":{"a":"He said \"sealed\": no"},"sealed":{"b":700}}'
    with monkeypatch.context() as released:
        released.setattr(database, "MIGRATIONS", database.MIGRATIONS[:2])
        released.setattr(database, "FORMAT", 2)
        db = open_store(place).db
        db.write(lambda tx: tx.execute("INSERT INTO snapshots VALUES ('run', 'gateway', 1, ?)", (stored,)))
    store, state = Store(db), GatewayState()
    Driver(store)
    store.replay("run", {"gateway": state})
    assert state == GatewayState(2, added={"a": 'He said "sealed": no'}, reasoning_tokens={"b": 700})


def test_a_newer_format_is_refused_on_opening_and_by_a_process_that_had_it_open(store):
    store.db.write(lambda tx: tx.execute("INSERT INTO journal_format VALUES (?)", (database.FORMAT + 1,)))

    for attempt in (lambda: Store(store.db), lambda: Driver(store)):
        with pytest.raises(StoreError, match="upgrade loopwarden"):
            attempt()
    assert store.runs() == []
