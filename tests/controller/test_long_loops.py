"""A run that has been working is ended only by a person, a limit or success."""

import itertools
from dataclasses import dataclass
from decimal import Decimal

import pytest
import typing_extensions

from loopwarden import Agent, Controller, State, UsageError, open_store
from loopwarden.errors import RunBusy, UnknownRun
from loopwarden.models import Fault, ModelError
from loopwarden.testing import ManualClock, ScriptedModel
from tests.controller.test_calls import Grade
from tests.support.provider import Answer, Provider


def polling(home, down_for, **options):
    """A perpetual loop whose queue goes down in its fifth cycle, after a paid call."""
    clock, outage = ManualClock(), []
    model = ScriptedModel(map(str, itertools.count()))
    controller = Controller(home=home, clock=clock, max_steps=6, **options)

    @controller.on_enter_execute
    def poll(ctx):
        reply = ctx.call(model, "Plan.")
        outage.append(clock.now()) if ctx.cycle == 5 else None
        if ctx.cycle == 5 and clock.now() <= outage[0] + down_for:
            raise ConnectionError("the queue is down")
        return reply

    return controller, clock


def test_a_callback_that_keeps_failing_parks_the_run_with_its_finished_calls(home):
    controller, clock = polling(home, 6)
    parked = controller.run()
    assert (parked.stop_reason, parked.detail) == ("callback_failed", "ConnectionError: the queue is down")
    assert (parked.exit_status, open_store(home).run(parked.run_id).needs_person) == (4, True)
    assert (controller.run().stop_reason, controller.result.content) == ("max_steps", "5")
    assert clock.sleeps == [2, 4, 2]


@pytest.mark.parametrize(("down_for", "reason"), [(3000, "max_steps"), (4000, "callback_failed")])
def test_wait_out_covers_a_failing_callback(home, down_for, reason):
    controller, clock = polling(home, down_for, wait_out="1h")
    assert (controller.run().stop_reason, max(clock.sleeps)) == (reason, 300)
    assert sum(clock.sleeps) <= 3600


def test_a_run_in_which_nothing_has_worked_ends_with_its_error(home):
    controller = Controller(home=home, clock=ManualClock(), wait_out="1h")
    controller.on_enter_execute(lambda: 1 / 0)
    assert (controller.run().state, controller.result.stop_reason) == (State.EXIT, "error")


def test_one_bad_reply_among_many_parks_and_only_that_call_is_bought_again(home):
    bad = ["I would say seven."] * 3

    def script(seen):
        return bad.pop() if seen.messages[0].text == "essay 13" and bad else '{"score": 7}'

    with Provider(script) as server:
        controller, model = Controller(home=home), server.model()
        controller.on_enter_evaluate(
            lambda ctx: len(ctx.map(lambda n: ctx.call(model, f"essay {n}", output=Grade), range(40))) == 40
        )
        assert controller.run().stop_reason == "callback_failed"
        assert (controller.run().state, server.count) == (State.COMPLETE, 43)


def test_an_agent_that_has_worked_parks_when_its_request_is_refused():
    refusal = ModelError("a field is malformed", Fault.FATAL, billed=False)
    agent = Agent(ScriptedModel([("clock", {}), refusal, "Done."]))
    parked = agent.run("Work.")
    assert (parked.stop_reason, agent.resume(parked.run_id).content) == ("provider_refused", "Done.")


def test_an_opening_hook_that_fails_at_a_resume_does_not_end_the_run(home):
    controller, hooks = Controller(home=home), iter([1, 0, 1])
    controller.on_open(lambda: 1 / next(hooks))
    controller.on_enter_plan(lambda: "a plan")
    controller.on_enter_evaluate(lambda ctx: ctx.ask("Done?"))
    controller.run()
    controller.approve()
    assert [controller.run().stop_reason for _ in range(2)] == ["callback_failed", "completed"]


def deployed(home, kind, **options):
    """A loop whose state has this type, and that parks in each cycle."""
    controller = Controller(home=home, run_id="loop", **options)

    def improve(ctx):
        return kind(count=ctx.cycle)

    improve.__annotations__["return"] = kind
    controller.on_enter_improve(improve)
    controller.on_enter_plan(lambda ctx: ctx.cycle > 1 and ctx.ask("Go on?"))
    return controller


@dataclass
class Old:
    count: int


@dataclass
class New:
    count: int
    owner: str


class OldDict(typing_extensions.TypedDict):
    count: int


class NewDict(typing_extensions.TypedDict):
    count: int
    owner: str


@pytest.mark.parametrize(("old", "new"), [(Old, New), (OldDict, NewDict)])
def test_a_resume_whose_state_no_longer_fits_is_refused_and_leaves_the_run_as_it_was(home, old, new):
    deployed(home, old).run()
    store, changed = open_store(home), deployed(home, new)
    store.answer("loop", approved=True)
    before = store.export("loop")
    for _ in range(2):
        with pytest.raises(UsageError, match=r"no longer fits New.*owner: Field required.*a default"):
            changed.resume()
    assert store.export("loop") == before
    restored = deployed(home, old)
    assert (restored.resume().steps, restored.context.improvement) == (2, old(count=2))


@pytest.mark.parametrize(
    ("own", "asked", "run_id"), [("night", None, "night"), (None, "night", "night"), ("mine", "x", "mine")]
)
def test_a_run_that_cannot_be_found_can_be_started(home, own, asked, run_id):
    controller = Controller(home=home, run_id=own, max_steps=1)
    with pytest.raises(UnknownRun):
        controller.resume(asked)
    assert (controller.run().steps, open_store(home).run(run_id).status) == (1, "stopped")


def spender(home, budget, **options):
    """It spends 25 cents a cycle."""
    options = {"on_escalate": "continue", "cooldown": 0} | options
    controller = Controller(budget, home=home, run_id="loop", **options)

    @controller.on_enter_plan
    def plan(ctx):
        with ctx.reserve("0.25") as hold:
            hold.settle("0.25")

    return controller


def parked_at_half_a_dollar(home, budget):
    controller = spender(home, budget)
    controller.on_enter_improve(lambda ctx: ctx.cycle == 2 and controller.pause())
    assert controller.run().cost == Decimal("0.5")


@pytest.mark.parametrize(("stored", "given", "cap"), [(5, 1, 1), (1, 5, 1), (0, 1, 1), (2, 0, 2)])
def test_a_resume_is_under_the_lower_of_two_budgets(home, stored, given, cap):
    parked_at_half_a_dollar(home, stored)
    result = spender(home, given).resume()
    assert (result.stop_reason, result.cost, result.budget) == ("budget", cap, cap)


def test_a_resume_takes_lower_limits_and_refuses_another_unit(home):
    parked_at_half_a_dollar(home, 5)
    with pytest.raises(UsageError, match="counts its budget in usd, not in tokens"):
        spender(home, 1000, budget_unit="tokens").resume()
    assert spender(home, 5, max_steps=3).resume().steps == 3


def test_the_same_program_does_not_undo_a_raise(home):
    assert spender(home, 1, on_escalate="ask").run().stop_reason == "escalation"
    open_store(home).answer("loop", approved=True, budget=3)
    assert spender(home, 1).resume().cost == Decimal("2.75")
    open_store(home).answer("loop", approved=True)
    assert spender(home, 1).resume().cost == 3


def test_an_agent_with_a_lower_budget_resumes_under_it():
    with Provider(lambda seen: Answer(calls=[("clock", {})], output_tokens=1000), price=(0, 100)) as server:
        options = {"on_escalate": "continue", "stuck_threshold": "unlimited", "cooldown": 0}
        first = Agent(server.model(), budget=5, **options)
        first.on("step", lambda: first.pause())
        result = Agent(server.model(), budget=1, **options).resume(first.run("Work.").run_id)
    assert (result.stop_reason, result.cost) == ("budget", server.bill)
    assert server.bill <= 1


def test_a_controller_takes_unlimited_for_any_limit():
    names = ("budget", "max_steps", "max_tokens", "max_tool_calls", "timeout", "tool_timeout", "max_errors")
    controller, tries = (
        Controller(clock=ManualClock(), **dict.fromkeys(names, "Unlimited")),
        itertools.count(),
    )
    controller.on_enter_evaluate(lambda: 1 / (next(tries) > 10) == 1)
    assert controller.run().state is State.COMPLETE


def improver(home, **options):
    controller = Controller(home=home, max_steps=2, **options)
    controller.on_enter_plan(lambda ctx: ctx.spend(1))

    @controller.on_enter_improve
    def improve(ctx) -> Old:
        state = Old((ctx.improvement.count if ctx.improvement else 0) + 1)
        if state.count == 1:
            ctx.offer("the best")
        return state

    return controller


def test_continue_from_carries_the_state_the_best_result_and_what_was_said(home):
    first = improver(home, budget=9, goal="Improve it")
    first.on_open(lambda: first.say("Keep it short"))
    ended = first.run()
    second = improver(home)
    result = second.continue_from(ended.run_id)
    assert (second.context.improvement, result.content, second.context.goal) == (
        Old(4),
        "the best",
        "Improve it",
    )
    assert (result.budget, result.cost, second.context.guidance) == (7, 2, ("Keep it short",))
    assert open_store(home).run(ended.run_id).result == ended
    third = improver(home, budget=50)
    assert (third.continue_from(result.run_id).budget, third.context.improvement) == (50, Old(6))


def test_a_continued_run_keeps_its_state_across_a_restart_and_shows_its_own_outcome(home):
    first = improver(home)
    second = improver(home, run_id="second")
    second.on_open(lambda: second.pause())
    assert second.continue_from(first.run().run_id).stop_reason == "paused"
    third = improver(home)
    assert (third.resume("second").steps, third.context.improvement) == (2, Old(4))
    plain = [Controller(home=home, max_steps=1) for _ in range(2)]
    for number, controller in enumerate(plain):
        controller.on_enter_execute(lambda number=number: f"draft {number}")
    assert plain[1].continue_from(plain[0].run().run_id).content == "draft 1"


def test_continue_from_refuses_what_it_cannot_continue_and_starts_nothing(home):
    deployed(home, Old).run()
    with pytest.raises(UsageError, match="has not ended"):
        improver(home).continue_from("loop")
    with pytest.raises(UsageError, match="is an agent's"):
        improver(home).continue_from(Agent().run("Calculate 6 * 7").run_id)
    changed = Controller(home=home)
    changed.on_enter_improve(improve_new)
    with pytest.raises(UsageError, match="no longer fits New"):
        changed.continue_from(improver(home).run().run_id)
    assert len(open_store(home).runs()) == 3


def improve_new(ctx) -> New:
    return New(1, "me")


def test_what_is_left_of_a_budget_is_given_out_once(home):
    with Provider(lambda seen: Answer(calls=[("clock", {})], output_tokens=600), price=(0, 100)) as server:
        options = {"on_escalate": "continue", "stuck_threshold": "unlimited", "cooldown": 0}
        first = Agent(server.model(), budget="0.50", **options)
        first.on("step", lambda: first.pause())
        source = first.run("Work.").run_id
        short = Agent(server.model(), max_steps=2, **options)
        budgets = [short.continue_from(source, from_step=0).budget for _ in range(2)]
        assert budgets[0] - budgets[1] == Decimal("0.12")
        assert Agent(server.model(), **options).resume(source).stop_reason == "budget"
        assert Decimal("0.45") < server.bill <= Decimal("0.50")


def test_money_that_a_live_run_is_spending_cannot_be_given_to_another(home):
    source, refusals = improver(home, budget=9).run().run_id, []
    second = improver(home)

    @second.on_enter_execute
    def meanwhile():
        with pytest.raises(RunBusy, match=f"run {second.run_id} has what run {source} had left") as caught:
            improver(home, parent=None).continue_from(source)
        refusals.append(caught)

    assert (second.continue_from(source).cost, len(refusals)) == (2, 2)
