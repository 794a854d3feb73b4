"""Which calls are the same, in programs as people write them. A new Controller stands for a restart."""

import asyncio
import sqlite3
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import pytest
from pydantic import BaseModel

from loopwarden import Controller, State, tool
from loopwarden.controller.replaying import replay
from tests.controller.shop import Mailer
from tests.controller.test_calls import once
from tests.controller.test_replay import to_the_end


@pytest.fixture(autouse=True)
def ask_at_once(monkeypatch):
    monkeypatch.setattr(replay, "_CATCH_UP", 0)


def restarted(home, make_callback):
    """The result of a second process, after the first has parked at `ctx.ask` and been approved."""
    first = once(make_callback(), home=home, run_id="shop")
    assert first.run().stop_reason == "approval"
    first.approve()
    return once(make_callback(), home=home).resume("shop")


@pytest.mark.parametrize("form", ["method", "partial made beforehand", "closure"])
def test_an_object_that_the_callback_sets_up_anew_for_each_call_tells_the_calls_apart(form):
    mailer, failures = Mailer(), [ConnectionError()]
    prepared = partial(Mailer.send, mailer)

    def execute(ctx):
        for name in [name for name in "abcd" if name not in mailer.sent]:
            mailer.to = name
            send = {"method": mailer.send, "closure": lambda: mailer.send()}.get(form, prepared)
            assert ctx.run_tool(send) == f"sent to {name}"
            if name == "b" and failures:
                raise failures.pop()

    assert (to_the_end(once(execute))[0].state, mailer.sent) == (State.COMPLETE, list("abcd"))


def test_a_name_that_the_callback_assigns_does_not_vouch_for_a_handle_after_a_restart(home):
    class App:
        def execute(self, ctx):
            self.shard = sqlite3.connect(":memory:", check_same_thread=False)
            ctx.run_tool(partial(lambda db: db.total_changes, self.shard))
            ctx.ask("Go on?")

    assert restarted(home, lambda: App().execute).stop_reason == "unknown_outcome"


@pytest.mark.parametrize("through", ["a method", "a closure"])
@pytest.mark.slow
def test_the_bookkeeping_of_a_class_based_program_does_not_make_its_calls_new(home, through):
    class App:
        def __init__(self):
            self.db = sqlite3.connect(home / "orders.db", check_same_thread=False, isolation_level=None)
            self.db.execute("CREATE TABLE IF NOT EXISTS shipped (number)")
            self.prices, self.handled = {number: [number] for number in range(30_000)}, 0

        def ship(self, number: int):
            self._save(number * len(self.prices[number]))

        def _save(self, number):
            self.db.execute("INSERT INTO shipped VALUES (?)", (number,))

        def execute(self, ctx):
            self.last_seen = time.time()
            for number in (1, 2):
                if through == "a method":
                    ctx.run_tool(self.ship, number=number)
                else:
                    ctx.run_tool(lambda number=number: self.ship(number))
                self.handled += 1
            ctx.ask("Go on?")

    assert restarted(home, lambda: App().execute).state is State.COMPLETE
    assert App().db.execute("SELECT * FROM shipped").fetchall() == [(1,), (2,)]


class Order(BaseModel):
    number: int
    note: str = ""


@dataclass
class Parcel:
    order: Order
    at: datetime
    weight: float


def test_a_value_that_has_been_through_the_journal_is_still_the_same_argument(home):
    shipped = []

    @tool(effect="read")
    def pending() -> list[Parcel]:
        return [Parcel(Order(number=1), datetime(2026, 1, 1, tzinfo=UTC), 10)]

    @tool
    def ship(parcel: Parcel):
        shipped.append(parcel.order.number)

    def execute(ctx):
        for parcel in ctx.run_tool(pending):
            ctx.run_tool(ship, parcel=parcel)
        ctx.ask("Go on?")

    assert (restarted(home, lambda: execute).state, shipped) == (State.COMPLETE, [1])


def test_equal_calls_of_a_maps_items_keep_their_own_results():
    labels, entries = iter(range(100)), []
    new_label = tool(lambda: next(labels), name="new_label")

    async def plan(ctx):
        async def label(item):
            await asyncio.sleep(0.02 * (item["number"] if entries else 3 - item["number"]))
            item["label"] = await ctx.arun_tool(new_label)
            return item["label"]

        entries.append(await ctx.amap(label, items))
        ctx.ask("Go on?")

    items = [{"number": number} for number in range(4)]
    assert to_the_end(once(plan))[1] == ["Go on?"]
    assert entries[0] == entries[1]


def test_the_time_can_be_had_from_a_built_in_function_and_stays_the_same():
    times = []
    to_the_end(once(lambda ctx: (times.append(ctx.run_tool(time.time)), ctx.ask("Go on?"))))
    assert times[0] == times[1] > 0


def test_state_that_never_came_back_as_its_type_does_not_keep_unchanged_code_from_resuming(home):
    def program():
        def improve(ctx) -> Parcel:
            return Parcel(Order(number=1), None, 7.5)

        controller = Controller(home=home, run_id="shop", max_steps=2)
        controller.on_enter_improve(improve)
        controller.on_enter_plan(lambda ctx: ctx.cycle == 2 and ctx.ask("Go on?"))
        return controller

    first = program()
    first.run()
    first.approve()
    assert program().resume().steps == 2
