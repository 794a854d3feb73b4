"""What follows a model's fault: a retry, another model, a long wait, a person, or the end."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence

from loopwarden.amounts import show_seconds
from loopwarden.clock import backoff
from loopwarden.controller.interrupts import Wait
from loopwarden.controller.run import Run
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.models.base import CallFailed, Fault, ModelError

LONGEST_BACKOFF = 60.0
_LONGEST_RETRY_AFTER = 900.0
# With a fallback at hand, a model gets one short retry, since a switch loses its cache and its reasoning.
_LONGEST_BEFORE_FALLBACK = 10.0
_SHORTEST_ON_FALLBACK = 60.0
LONGEST_BETWEEN_TRIES = 300.0
LONGEST_BETWEEN_DEAR_TRIES = 1800.0  # for tries that cost money, and faults that need a person
_PASSING = (Fault.TRANSIENT, Fault.UNREACHABLE)


def first_available(run: Run, names: Sequence[str]) -> str:
    """The first of these models that is up or due another try, or else the one that is due soonest."""
    if len(names) == 1:
        return names[0]
    down, now = run.fold.down, run.recorder.clock.now()
    with run.lock:
        for name in names:
            if name not in down or not down[name].since <= now < down[name].until:
                return name
        return min(names, key=lambda name: (down[name].reason is not Reason.OUTAGE, down[name].until))


def after_fault(
    run: Run, error: ModelError, name: str, choices: Sequence[str], key: str, has_worked: bool | None
) -> Wait | CallFailed:
    """Record a fault of the model `name`, which is one of the call's `choices`, and say what follows."""
    with run.lock:
        fold, options = run.fold, run.options
        message = run.recorder.record(ev.ModelFailed(error.fault.value, str(error), key)).error
        faults, failed = fold.faults.get(key, 0), CallFailed(message, error.fault, billed=error.billed)
        others = [each for each in choices if each != name]
        # Before anything has worked, a refusal or a silent server is more likely a mistake in the settings.
        if has_worked is None:
            has_worked = bool(fold.planned or fold.replies or fold.answers or run.parent)
        if error.fault is Fault.OVERFLOW or (error.fault is Fault.FATAL and name == choices[0]):
            return Wait(Reason.PROVIDER_REFUSED, message) if error.curable and has_worked else failed
        unreachable = [fold.down[each].fault if each in fold.down else None for each in others]
        if not has_worked and faults == 1 and {error.fault, *unreachable} == {Fault.UNREACHABLE}:
            return failed
        if options.wait_out or others:
            return _Outage(run, error, message, name, choices, key).next()
        if error.fault is Fault.NO_CREDIT:
            return Wait(Reason.NO_CREDIT, message)
        if faults > options.model_retries or (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
            return Wait(Reason.OUTAGE, message)
        return Wait(Reason.BACKOFF, message, _backoff(run, faults, error.retry_after))


class _Outage:
    """One fault in a run that can wait it out, or fall back."""

    def __init__(
        self, run: Run, error: ModelError, message: str, name: str, choices: Sequence[str], key: str
    ) -> None:
        self._run, self._error, self._message, self._name, self._choices = run, error, message, name, choices
        fold, self._now = run.fold, run.recorder.clock.now()
        self._down, self._faults = fold.down, fold.faults.get(key, 0)
        self._since = min(self._now, fold.down[name].since if name in fold.down else fold.faults_since[key])
        self._spare = next((each for each in choices if each != name and each not in fold.down), None)
        self._asked = max(error.retry_after or 0, error.reset.left(self._now) if error.reset else 0)
        # --wait-out counts from when the last working model failed.
        began = max([self._since, *(fold.down[each].since for each in choices if each in fold.down)])
        self._left = min(began, self._now) + run.options.wait_out - self._now

    def next(self) -> Wait:
        if (pause := self._retry()) is not None:
            return Wait(Reason.BACKOFF, self._message, pause)
        self._mark_down()
        if self._spare:
            return Wait(Reason.BACKOFF, f"going on with {self._spare}, after {self._message}", 0)
        soonest = self._down[first_available(self._run, self._choices)]
        if soonest.reason is not Reason.OUTAGE:
            soonest = min(
                (self._down[each] for each in self._choices), key=lambda each: each.reason != "outage"
            )
        pause, allowed = max(0.0, soonest.until - self._now), self._run.options.wait_out
        if soonest.reason is not Reason.OUTAGE or not allowed:
            return Wait(soonest.reason, self._messages())
        if self._left <= 0:
            return Wait(Reason.OUTAGE, f"still failing after {show_seconds(allowed)}: {self._messages()}")
        if pause > self._left + 0.001:
            why = f"the next try is due at {_show_time(soonest.until)}, which is more than --wait-out allows"
            return Wait(Reason.OUTAGE, f"{why}: {self._messages()}")
        when = f"going on at {_show_time(soonest.until)}, in {show_seconds(pause)}"
        return Wait(Reason.WAITING_OUT, f"{when}: {self._messages()}", pause)

    def _retry(self) -> float | None:
        """The pause before an ordinary retry, if the model has one left."""
        options = self._run.options
        if self._spare:
            retries, longest = min(1, options.model_retries), _LONGEST_BEFORE_FALLBACK
        else:
            retries = options.model_retries
            longest = LONGEST_BACKOFF if options.wait_out else _LONGEST_RETRY_AFTER
        if self._error.fault not in _PASSING or self._name in self._down:
            return None
        pause = _backoff(self._run, self._faults, self._asked or None)
        in_time = not options.wait_out or pause <= self._left
        return pause if self._faults <= retries and self._asked <= longest and in_time else None

    def _mark_down(self) -> None:
        error = self._error
        # An empty account with a reset time is a subscription's limit, which passes.
        if error.fault in _PASSING or (error.fault is Fault.NO_CREDIT and self._asked):
            reason = Reason.OUTAGE
        else:
            reason = Reason.NO_CREDIT if error.fault is Fault.NO_CREDIT else Reason.PROVIDER_REFUSED
        dear = error.billed or reason is not Reason.OUTAGE
        least = _SHORTEST_ON_FALLBACK if self._spare else max(1.0, self._run.fold.policy.cooldown)
        most = LONGEST_BETWEEN_DEAR_TRIES if dear else LONGEST_BETWEEN_TRIES
        # Wait about as long as the model has been down. That doubles each pause.
        pause = max(least, min((self._now - self._since) * random.uniform(0.75, 1), most))
        if self._asked:  # and a little more, so that the runs of one account do not all come back at once
            pause = max(pause, self._asked + random.uniform(0, 2))
        if not self._spare and self._left > 0:  # try once more, just as --wait-out runs out
            pause = max(min(pause, self._left), self._asked)
        down = ev.ModelDown(
            self._name, error.fault.value, reason, self._message, self._since, self._now + pause
        )
        self._run.recorder.record(down)

    def _messages(self) -> str:
        return "; ".join(self._down[each].error for each in self._choices)


def _backoff(run: Run, faults: int, asked: float | None) -> float:
    pause = backoff(run.fold.policy.cooldown, faults, LONGEST_BACKOFF) * random.uniform(0.5, 1)
    return pause if asked is None else asked + pause / 4


def _show_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(min(at, 1e11)))
