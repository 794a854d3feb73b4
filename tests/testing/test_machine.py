import itertools
import subprocess
import sys
import warnings
from dataclasses import dataclass

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from loopwarden import Agent, IllegalTransition, State, StateMachine, UsageError, tool
from loopwarden.models import Price
from loopwarden.testing import ScriptedModel, callback_machine, strategies


def check(plan, **options):
    quick = settings(
        max_examples=20, stateful_step_count=10, phases=[Phase.generate], report_multiple_bugs=False
    )
    machine = callback_machine(lambda loop: loop.on_enter_plan(lambda ctx: plan(ctx, loop)), **options)
    run_state_machine_as_test(machine, settings=quick)


def settling(held, spent):
    def plan(ctx, loop):
        with ctx.reserve(held) as hold:
            hold.settle(spent)

    return plan


def test_a_callback_that_reserves_passes():
    cycles = []
    check(lambda ctx, loop: (settling("0.50", "0.40")(ctx, loop), cycles.append(ctx.cycle)))
    assert max(cycles) > 1


def test_an_invariant_is_checked_in_the_middle_of_a_run():
    def never_in_step_25(controller):
        return controller.context.cycle != 25

    check(lambda ctx, loop: None, invariants=[never_in_step_25], max_steps=3)
    with pytest.raises(AssertionError, match="the invariant never_in_step_25 does not hold"):
        check(lambda ctx, loop: None, invariants=[never_in_step_25], max_steps=30)


def test_an_invariant_gets_what_bind_returned_and_may_raise():
    def raising(controller, bound):
        raise KeyError(bound.__name__)

    with pytest.raises(KeyError, match="lambda"):
        check(lambda ctx, loop: None, invariants=[raising])


@pytest.mark.parametrize("options", [{"max_steps": 0}, {"invariants": [lambda a, b, c: True]}])
def test_a_machine_that_could_not_run_is_refused(options):
    with pytest.raises(UsageError):
        callback_machine(print, **options)


def test_a_callback_that_spends_without_a_hold_fails():
    with pytest.raises(AssertionError, match=r"\$0.01 was spent without a hold, in planning"):
        check(lambda ctx, loop: ctx.spend("0.01"))


def test_a_callback_that_holds_too_little_fails():
    with pytest.raises(AssertionError, match=r"\$0.02 was spent on a hold of \$0.01"):
        check(settling("0.01", "0.02"))


def test_a_callback_that_makes_an_illegal_move_fails():
    with pytest.raises(Exception, match=r"(?i)planning.*complete|cannot be moved by hand"):
        check(lambda ctx, loop: loop.complete())


@settings(max_examples=30)
@given(strategies.walks(), strategies.illegal_moves())
def test_walks_are_legal_and_illegal_moves_are_not(walk, move):
    machine = StateMachine()
    assert [machine.transition(state).target for state in walk] == walk
    with pytest.raises(IllegalTransition):
        StateMachine(move[0]).transition(move[1])


@settings(max_examples=10)
@given(strategies.scripts({"echo": st.fixed_dictionaries({"n": st.integers()})}, longest=4))
def test_a_drawn_script_runs_to_its_answer(script):
    echo = tool(lambda n: n, name="echo")
    result = Agent(ScriptedModel(script), [echo], home=":memory:", stuck_threshold="unlimited").run("go")
    assert (result.state, result.steps) == (State.COMPLETE, len(script))


@pytest.mark.parametrize(
    ("library", "extra", "use"),
    [
        ("hypothesis", "testing", "callback_machine(print)"),
        ("mcp", "mcp", "from loopwarden.integrations.mcp import MCP; MCP('server')"),
        ("opentelemetry", "otel", "from loopwarden.integrations.otel import Tracing; Tracing()"),
        ("langchain", "langchain", "import loopwarden.integrations.langchain"),
    ],
)
def test_only_what_needs_a_missing_extra_fails_and_says_how_to_install_it(library, extra, use):
    code = (
        f"import sys; sys.modules[{library!r}] = None; from loopwarden.testing import *; print('ok'); {use}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "ok\n"
    assert f'pip install ".[{extra}]"' in done.stderr


def check_all(bind):
    quick = settings(
        max_examples=25, stateful_step_count=8, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(callback_machine(bind), settings=quick)


@dataclass
class Tally:
    n: int


def counting(improve):
    def bind(controller):
        model = ScriptedModel(itertools.repeat("fine"), price=Price(3, 15))
        controller.on_enter_plan(lambda ctx: ctx.call(model, f"Step {ctx.improvement and ctx.improvement.n}"))
        controller.on_enter_improve(improve)

    return bind


@pytest.mark.slow
def test_callbacks_that_call_a_model_and_name_their_types_pass():
    def improve(ctx) -> Tally:
        return Tally(ctx.cycle)

    check_all(counting(improve))


def test_state_that_would_not_come_back_from_a_crash_fails():
    with pytest.raises(AttributeError, match="'dict' object has no attribute 'n'"):
        check_all(counting(lambda ctx: Tally(ctx.cycle)))


@pytest.mark.slow
def test_an_agent_that_a_callback_runs_is_under_the_cap():
    judge = Agent(ScriptedModel(itertools.repeat("no"), price=(3, 15)), [], home=":memory:")
    check(lambda ctx, loop: ctx.cycle < 3 and judge.run("Well?").content)


def test_the_machine_gives_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_state_machine_as_test(
            callback_machine(lambda controller: None), settings=settings(max_examples=2)
        )
    assert [str(each.message) for each in caught] == []
