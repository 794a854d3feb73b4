"""A typed, thread-safe wrapper around a private `transitions` machine."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from transitions import EventData, Machine, MachineError, Transition

from loopwarden.concurrency import Callback
from loopwarden.errors import LoopwardenError, UsageError
from loopwarden.fsm.table import TABLE, State

_STATES = {state.value: state for state in State}

Listener = TypeVar("Listener", bound=Callable[..., object])


class IllegalTransition(LoopwardenError):
    """The table has no such move. Nothing was changed."""

    def __init__(self, source: State, target: State) -> None:
        super().__init__(source, target)
        self.source = source
        self.target = target
        self.allowed = TABLE[source]

    def __str__(self) -> str:
        allowed = ", ".join(state.title() for state in self.allowed) or "none, as the run has ended"
        return f"cannot move from {self.source.title()} to {self.target.title()}; allowed: {allowed}"


class Move(NamedTuple):
    """One change of state. `at` is in seconds since the epoch."""

    source: State
    target: State
    at: float
    reason: str = ""


class _BareTransition(Transition):
    """Changes the state and runs none of the library's callbacks: work inside them would recurse, and
    hold up a cancel from another thread. Looking for them is also half of a move's cost."""

    def execute(self, event_data: EventData) -> bool:
        event_data.model.state = self.dest  # type: ignore[attr-defined]
        return True


class _Machine(Machine):
    transition_cls = _BareTransition


class StateMachine:
    """Makes the table's moves and refuses all others. It remembers the last `history_limit`."""

    def __init__(self, initial: State = State.IDLE, *, history_limit: int = 1000) -> None:
        self._machine: Any = _Machine(  # unqueued, or refused moves are reported as made
            states=[state.value for state in State],
            initial=_state(initial).value,
            transitions=[[f"go_{to}", at.value, to.value] for at, targets in TABLE.items() for to in targets],
            auto_transitions=False,
        )
        self._history: deque[Move] = deque(maxlen=history_limit)
        self._listeners: list[Callback] = []
        self._untold: deque[Move] = deque()
        self._telling = False
        self._lock = threading.Lock()

    @property
    def state(self) -> State:
        """The current state."""
        return _STATES[self._machine.state]

    @property
    def history(self) -> list[Move]:
        """The latest moves, oldest first."""
        with self._lock:
            return list(self._history)

    def can(self, target: State) -> bool:
        """Whether the table allows a move from the current state to this one."""
        return target in TABLE[self.state]

    def on_change(self, listener: Listener) -> Listener:
        """Call `listener(source, target)` after each move, in the order of the moves.

        A listener that raises is logged, and the move stands.
        """
        self._listeners.append(Callback(listener, 2))
        return listener

    def transition(self, target: State, reason: str = "") -> Move:
        """Move to `target`, or raise IllegalTransition."""
        target = _state(target)
        with self._lock:
            source = self.state
            try:
                self._machine.events["go_" + target].trigger(self._machine)
            except (MachineError, KeyError):  # no move leads to Idle, so it has no trigger
                raise IllegalTransition(source, target) from None
            move = Move(source, target, time.time(), reason)
            self._history.append(move)
            if not self._listeners:
                return move
            self._untold.append(move)
            if self._telling:  # whoever is telling listeners now will tell this move too
                return move
            self._telling = True
        self._tell()
        return move

    def _tell(self) -> None:
        while True:
            with self._lock:
                self._telling = bool(self._untold)
                if not self._telling:
                    return
                move = self._untold.popleft()
            for listener in self._listeners:
                try:
                    listener.notify(move.source, move.target)
                except BaseException:
                    self._telling = False
                    raise


def _state(value: State) -> State:
    try:
        return _STATES[value]
    except (KeyError, TypeError):
        raise UsageError(f"{value!r} is not a state; the states are {', '.join(State)}") from None
