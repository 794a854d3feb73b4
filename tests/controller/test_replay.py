"""A callback that is entered again: no call gets another's result, and no write is repeated unasked."""

import asyncio
import itertools
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial, wraps

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr

from loopwarden import Agent, Controller, State, ToolContext, ToolError, tool
from loopwarden.controller import Wait
from loopwarden.controller.replaying import replay
from loopwarden.journal import Reason, Store
from loopwarden.testing import ManualClock, ScriptedModel
from loopwarden.testing.machine import _Journal
from tests.controller.test_calls import once
from tests.support.provider import Provider


@pytest.fixture(autouse=True)
def ask_at_once(monkeypatch):
    monkeypatch.setattr(replay, "_CATCH_UP", 0)


def to_the_end(controller, answer="approve"):
    """The run's result, and the questions on the way."""
    questions = []
    while (result := controller.run()).question:
        questions.append(result.question.text)
        getattr(controller, answer)()
        assert len(questions) < 20
    return result, questions


class Job:
    def __init__(self, number, ship):
        self.number, self._ship, self._lock = number, ship, LOCK

    def send(self):
        return self._ship(self.number)


@dataclass
class Quiet:
    number: int = field(repr=False)


def logged(function):
    @wraps(function)
    def wrapper():
        return function()

    return wrapper


def ship_anything(ship, thing):
    return ship(int(thing.get_secret_value()) if isinstance(thing, SecretStr) else thing.number)


def by_handle(ship, number):
    HANDLES[handle := object()] = number
    return partial(lambda handle: ship(HANDLES[handle]), handle)


def by_reused_dict(ship, number):
    REUSED["number"] = number
    return partial(lambda order: ship(order["number"]), REUSED)


HANDLES, REUSED, LOCK = {}, {}, threading.Lock()
FORMS = {
    "argument": lambda ship, n: (ship, {"number": n}),
    "method": lambda ship, n: (Job(n, ship).send, {}),
    "partial of an object": lambda ship, n: (partial(Job.send, Job(n, ship)), {}),
    "closure": lambda ship, n: (lambda: ship(n), {}),
    "default": lambda ship, n: (lambda number=n: ship(number), {}),
    "partial of a dict": lambda ship, n: (partial(lambda order: ship(order["n"]), {"n": n}), {}),
    "partial of a dict that is used again": lambda ship, n: (by_reused_dict(ship, n), {}),
    "partial of a handle": lambda ship, n: (by_handle(ship, n), {}),
    "tool made in the callback": lambda ship, n: (tool(Job(n, ship).send), {}),
    "decorated method": lambda ship, n: (logged(Job(n, ship).send), {}),
    "argument with no repr": lambda ship, n: (partial(ship_anything, ship), {"thing": Job(n, None)}),
    "argument with a hidden field": lambda ship, n: (partial(ship_anything, ship), {"thing": Quiet(n)}),
    "secret argument": lambda ship, n: (partial(ship_anything, ship), {"thing": SecretStr(str(n))}),
}


def shipping(form, pending):
    """Six orders, and a callback that fails once after the third."""
    shipped, results, failures = [], {}, [ConnectionError()]

    def ship(number):
        shipped.append(number)
        return f"parcel {number}"

    def execute(ctx):
        for number in pending(shipped):
            function, arguments = FORMS[form](ship, number)
            results[number] = ctx.run_tool(function, **arguments)
            assert results[number] == f"parcel {number}"
            if number == 2 and failures:
                raise failures.pop()

    return once(execute, State.EXECUTING), shipped


@pytest.mark.parametrize("form", FORMS)
def test_orders_that_are_still_pending_do_not_get_the_results_of_those_that_shipped(form):
    controller, shipped = shipping(form, lambda shipped: [n for n in range(6) if n not in shipped])
    result, questions = to_the_end(controller)
    assert (result.state, shipped, len(questions)) == (State.COMPLETE, list(range(6)), 1)
    assert "get whatever changes, such as the time or a list of work, with ctx.run_tool" in questions[0]


@pytest.mark.parametrize("form", [form for form in FORMS if "handle" not in form])
def test_the_same_orders_come_back_with_no_question_even_in_another_order(form):
    entries = iter([range(6), [2, 0, 1, 5, 4, 3]])
    controller, shipped = shipping(form, lambda _: next(entries))
    assert (controller.run().state, shipped) == (State.COMPLETE, [0, 1, 2, 5, 4, 3])


def test_a_work_list_that_is_read_with_a_tool_needs_no_question():
    shipped, failures = [], [ConnectionError()]
    pending = tool(lambda: [n for n in range(6) if n not in shipped], name="pending", effect="read")
    ship = tool(lambda number: shipped.append(number), name="ship")

    def execute(ctx):
        for number in ctx.run_tool(pending):
            ctx.run_tool(ship, number=number)
            if number == 2 and failures:
                raise failures.pop()

    assert (once(execute, State.EXECUTING).run().state, shipped) == (State.COMPLETE, list(range(6)))


def test_what_a_tool_does_to_its_own_object_does_not_make_it_another_call():
    class Order:
        sends = 0

        def send(self):
            self.sends += 1

    orders = [Order(), Order()]
    controller = once(lambda ctx: ([ctx.run_tool(order.send) for order in orders], ctx.ask("More?")))
    assert (to_the_end(controller)[1], [order.sends for order in orders]) == (["More?"], [1, 1])


def test_two_functions_of_one_name_are_two_tools():
    steps = [lambda: "first", lambda: "second"]

    def plan(ctx):
        got = ctx.run_tool(tool(steps.pop(0), name="step", effect="read"))
        return ctx.ask("Go on?") and got

    controller = once(plan)
    assert (to_the_end(controller)[0].state, controller.context.plan) == (State.COMPLETE, "second")


@pytest.mark.parametrize("kind", ["agent", "controller"])
def test_children_that_differ_only_in_their_code_are_different_children(kind):
    shipped, failures = [], [ConnectionError()]

    def start(number):
        if kind == "agent":
            return Agent(ScriptedModel([("send", {}), "Sent."]), [Job(number, shipped.append).send]).run(
                "Send."
            )
        child = Controller()
        child.on_enter_evaluate(lambda: not shipped.append(number))
        return child.run()

    def execute(ctx):
        for number in [n for n in range(4) if n not in shipped]:
            start(number)
            if number == 1 and failures:
                raise failures.pop()

    result, questions = to_the_end(once(execute, State.EXECUTING))
    assert (result.state, shipped, len(questions)) == (State.COMPLETE, [0, 1, 2, 3], 1)


@pytest.mark.parametrize(
    "calls",
    [
        [{"prompt": "What is at 0x7f10?"}, {"prompt": "What is at 0x7f20?"}],
        [{"prompt": "Judge.", "system": "Be kind."}, {"prompt": "Judge.", "system": "Be harsh."}],
        [{"prompt": "Write.", "max_output_tokens": 20}, {"prompt": "Write.", "max_output_tokens": 30}],
    ],
)
def test_model_calls_that_differ_in_anything_get_their_own_replies(calls):
    model, entries = ScriptedModel(["first", "second"]), iter(calls)

    def plan(ctx):
        reply = ctx.call(model, **next(entries))
        return ctx.ask("Go on?") and reply

    controller = once(plan)
    assert (to_the_end(controller)[0].state, controller.context.plan) == (State.COMPLETE, "second")


def test_two_models_of_one_name_get_their_own_replies():
    with Provider(lambda seen: str(seen.body["temperature"])) as server:
        temperatures = iter([0, 1])

        def plan(ctx):
            reply = ctx.call(server.model(extra={"temperature": next(temperatures)}), "Write.")
            return ctx.ask("Go on?") and reply

        controller = once(plan)
        assert (to_the_end(controller)[0].state, controller.context.plan) == (State.COMPLETE, "1")


def test_a_write_is_on_disk_before_it_runs(home):
    def send():
        with sqlite3.connect(home / "journal.db") as db:
            return db.execute("SELECT COUNT(*) FROM events WHERE kind = 'tool_started'").fetchone()[0]

    controller = once(lambda ctx: ctx.run_tool(send), home=home)
    assert (controller.run().state, controller.context.plan) == (State.COMPLETE, 1)


POSTER = """
import os, sqlite3, sys, time
from functools import partial
from loopwarden import Controller
from loopwarden.testing import ScriptedModel

home, what, dies = sys.argv[1:]
model, db = ScriptedModel([lambda request: request.messages[0].text]), sqlite3.connect(":memory:")

def post(db, text: str):
    print("posted", flush=True)
    dies == "in the write" and os._exit(9)

def plan(ctx):
    text = ctx.call(model, f"It is {time.time() if what == 'the time' else 'late'}.")
    ctx.run_tool(partial(post, sqlite3.connect(":memory:") if what == "a new handle" else db), text=text)
    dies == "after it" and os._exit(9)

controller = Controller(home=home, run_id="poster", max_steps=1)
controller.on_enter_plan(plan)
print((controller.resume() if dies == "never" else controller.run()).stop_reason)
"""


@pytest.mark.parametrize(
    ("what", "dies", "reason"),
    [
        ("the time", "after it", "unknown_outcome"),
        ("the time", "in the write", "unknown_outcome"),
        ("a new handle", "after it", "unknown_outcome"),
        ("the program's own connection", "after it", "max_steps"),
    ],
)
@pytest.mark.slow
def test_after_a_kill_a_write_is_matched_or_asked_about_and_never_just_repeated(home, what, dies, reason):
    printed = [
        subprocess.run([sys.executable, "-c", POSTER, home, what, how], capture_output=True, text=True).stdout
        for how in (dies, "never")
    ]
    assert printed == ["posted\n", f"{reason}\n"]


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_a_denial_refuses_the_write_and_can_be_thought_over(effect, home):
    posts, clock = [], itertools.count()

    @tool(effect=effect)
    def post(text: str, call: ToolContext):
        posts.append(text)

    def plan(ctx):
        ctx.run_tool(post, text=f"It is {next(clock)}.")
        ctx.ask("Go on?")

    controller = once(plan, home=home, max_errors=1)
    controller.run()
    controller.approve()
    assert 'Earlier it ran post({"text": "It is 0."})' in controller.run().question.text
    controller.deny()
    assert (controller.run().stop_reason, posts) == ("callback_failed", ["It is 0."])
    assert (to_the_end(controller)[0].state, len(posts)) == (State.COMPLETE, 2)


@pytest.mark.parametrize("fan_out", ["map", "gather"])
def test_a_new_write_lets_the_others_catch_up_before_it_asks(fan_out, monkeypatch):
    monkeypatch.setattr(replay, "_CATCH_UP", 60)
    monkeypatch.setattr(replay, "_CATCH_UP_IN_A_FAN_OUT", 60)
    shipped, entries = [], []
    ship = tool(lambda number: shipped.append(number), name="ship")

    async def execute(ctx):
        async def one(number):
            if number == 0 and len(entries) == 1:
                while len(shipped) < 3:
                    await asyncio.sleep(0.01)
                raise ConnectionError
            await asyncio.sleep(0.01 * number)
            await ctx.arun_tool(ship, number=number)

        entries.append(1)
        await (ctx.amap(one, range(4)) if fan_out == "map" else asyncio.gather(*map(one, range(4))))

    assert (once(execute, State.EXECUTING).run().state, sorted(shipped)) == (State.COMPLETE, [0, 1, 2, 3])


def test_a_priced_tool_that_has_to_ask_is_charged_once():
    @tool(effect="read", price=1)
    def search(call: ToolContext):
        return [call.run.ask(text) for text in ("This source?", "And that one?")]

    result, questions = to_the_end(once(lambda ctx: ctx.run_tool(search), budget=10))
    assert (len(questions), result.cost, result.cost_uncertain, result.tool_calls) == (2, 1, 0, 1)
    agent = Agent(ScriptedModel([("search", {}), "Found."]), [search], budget=10)
    result = agent.run("Search.")
    while result.question:
        agent.approve(result.run_id)
        result = agent.resume(result.run_id)
    assert (result.state, result.cost) == (State.COMPLETE, 1)


@pytest.mark.parametrize("leaving", [Wait(Reason.BACKOFF, seconds=60), RuntimeError("not yet")])
def test_a_polling_tool_is_asked_again_however_its_callback_was_left(leaving):
    states = ["done", "running"]
    status = tool(lambda: states.pop(), name="status", polling=True)

    def watch(ctx):
        if ctx.run_tool(status) != "done":
            raise leaving

    controller = Controller(clock=ManualClock(), max_steps=1)
    controller.on_enter(State.PLANNING, watch, reentrant=True)
    assert (controller.run().stop_reason, states) == ("max_steps", [])


class Warehouse:
    """Six orders, shipped by a callback whose entries go as the test has drawn them."""

    def __init__(self, form, changing, entries):
        self.form, self.changing, self.entries = form, changing, iter(entries)
        self.journal, self.clock = _Journal(None), itertools.count()
        self.store = Store(self.journal)
        self.shipped, self.asked_since, self.faults = Counter(), set(), []

    def start_process(self):
        def ship(number):
            number = number % 10
            if self.shipped[number] and number not in self.asked_since:
                self.faults.append(f"order {number} was shipped again unasked")
            self.shipped[number] += 1
            self.asked_since.discard(number)
            return f"parcel {number}"

        def execute(ctx):
            order, shrinks, at, how, fuse = next(self.entries, (range(6), False, None, None, 0))
            for place, number in enumerate(n for n in order if not (shrinks and self.shipped[n])):
                if place == at and how != "kill":
                    raise ConnectionError if how == "exception" else Wait(Reason.BACKOFF, seconds=1)
                if place == at:
                    self.journal.fuse = fuse
                stamp = 10 * next(self.clock) if number in self.changing else 0
                function, arguments = FORMS[self.form](ship, number + stamp)
                try:
                    parcel = ctx.run_tool(function, **arguments)
                except ToolError:
                    continue  # a person has seen to it
                if parcel != f"parcel {number}":
                    self.faults.append(f"order {number} got {parcel}")

        controller = Controller(home=self.store, run_id="orders", clock=ManualClock(), max_errors=99)
        controller.attach("fuse", self.journal)
        controller.on_enter(State.EXECUTING, execute, reentrant=True)
        controller.on_enter_evaluate(lambda: True)
        self.journal.fuse = None
        return controller


ENTRY = st.tuples(
    st.permutations(range(6)),
    st.booleans(),
    st.integers(0, 5),
    st.sampled_from(["exception", "wait", "kill"]),
    st.integers(1, 4),
)


@settings(max_examples=50)
@given(
    st.sampled_from(list(FORMS)),
    st.sets(st.integers(0, 5), max_size=2),
    st.lists(ENTRY, min_size=1, max_size=4),
    st.lists(st.booleans(), max_size=3),
)
def test_however_a_callback_is_entered_again_each_write_happens_once_or_is_asked_about(
    form, changing, entries, answers
):
    warehouse = Warehouse(form, changing, entries)
    controller, denied = warehouse.start_process(), not all(answers)
    result, answers = controller.run(), iter(answers)
    for _ in range(30):
        if warehouse.journal.fuse is not None:
            controller = warehouse.start_process()
        elif not result.question:
            break
        elif next(answers, True):
            warehouse.asked_since = set(warehouse.shipped)
            controller.approve()
        else:
            controller.deny()
        result = controller.resume()
    assert (result.state, warehouse.faults) == (State.COMPLETE, [])
    assert denied or sorted(warehouse.shipped) == list(range(6))
