import subprocess
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from loopwarden import IllegalTransition, State, StateMachine, UsageError
from loopwarden.fsm import mermaid
from tests.support.processes import race
from tests.support.table import LEGAL


class AnyMoves(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.machine, self.made, self.heard = StateMachine(), [], []
        self.machine.on_change(lambda *move: self.heard.append(move))

    @rule(target_state=st.sampled_from(State))
    def try_a_move(self, target_state):
        move = (self.machine.state, target_state)
        if move in LEGAL:
            self.machine.transition(target_state)
            self.made.append(move)
        else:
            with pytest.raises(IllegalTransition):
                self.machine.transition(target_state)

    @invariant()
    def only_legal_moves_leave_a_trace(self):
        assert [(move.source, move.target) for move in self.machine.history] == self.made == self.heard
        assert self.machine.state is (self.made[-1][1] if self.made else State.IDLE)

    @invariant()
    def ends_are_final_and_verdicts_come_from_evaluating(self):
        for source, target in self.heard:
            assert source not in (State.COMPLETE, State.EXIT)
            assert source is State.EVALUATING or target not in (State.IMPROVING, State.COMPLETE)


TestAnyMoves = AnyMoves.TestCase
TestAnyMoves.settings = settings(max_examples=40, stateful_step_count=40)


def test_exactly_the_nineteen_moves_are_possible():
    made = set()
    for source in State:
        for target in State:
            machine = StateMachine(source)
            try:
                machine.transition(target)
                made.add((source, machine.state))
            except IllegalTransition:
                assert (machine.state, machine.history) == (source, [])
    assert made == LEGAL
    assert (len(made), len(State)) == (19, 9)


def test_a_refusal_names_the_allowed_moves():
    with pytest.raises(IllegalTransition, match="from Idle to Complete; allowed: Planning, Cooldown, Drain"):
        StateMachine().transition(State.COMPLETE)
    with pytest.raises(UsageError, match="not a state"):
        StateMachine().transition("planing")


def test_history_has_time_and_reason_and_is_bounded():
    machine = StateMachine(history_limit=10)
    for number in range(500):
        machine.transition((State.PLANNING, State.COOLDOWN)[number % 2], f"reason {number}")
    assert [move.reason for move in machine.history] == [f"reason {number}" for number in range(490, 500)]
    assert 0 < machine.history[0].at <= machine.history[-1].at


def test_racing_threads_make_each_move_once():
    machine = StateMachine()
    for target in [State.PLANNING, State.EXECUTING, State.EVALUATING, State.IMPROVING] * 10:
        ends = race(lambda target=target: machine.transition(target))
        assert sum(not isinstance(end, IllegalTransition) for end in ends) == 1
    assert len(machine.history) == 40


def test_a_loop_driven_from_a_listener_does_not_overflow_the_stack():
    machine, heard = StateMachine(), []

    @machine.on_change
    def bounce(source, target):
        if len(heard) < 3000:
            machine.transition(State.COOLDOWN if target is State.PLANNING else State.PLANNING)

    machine.on_change(lambda source, target: heard.append(target))
    machine.transition(State.PLANNING)
    assert heard == [State.PLANNING, State.COOLDOWN] * 1500 + [State.PLANNING]


def test_a_faulty_listener_neither_undoes_the_move_nor_silences_others(caplog):
    machine, heard = StateMachine(), []
    machine.on_change(lambda *_: 1 / 0)
    machine.on_change(lambda _, target: heard.append(target))
    machine.transition(State.PLANNING)
    assert heard == [machine.state] == [State.PLANNING]
    assert "ZeroDivisionError" in caplog.text


def test_there_is_no_way_round_the_table():
    public = {name for name in dir(StateMachine()) if not name.startswith("_")}
    assert public == {"can", "history", "on_change", "state", "transition"}
    with pytest.raises(AttributeError):
        StateMachine(State.EXIT).state = State.PLANNING


def test_the_diagram_draws_every_move():
    arrows = {tuple(line.lower().split()[::2]) for line in mermaid().splitlines()[1:] if "[*]" not in line}
    assert arrows == LEGAL


@pytest.mark.slow
def test_a_type_checker_accepts_a_move_and_catches_a_misspelt_one(tmp_path):
    (tmp_path / "use.py").write_text(
        "from loopwarden import State, StateMachine\n"
        "StateMachine().transition(State.PLANNING)\n"
        "StateMachine().transition(State.PLANING)\n"
        "StateMachine().transitoin(State.PLANNING)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["3", "4"]
