"""When a run is next due on a worker, judged from the journal. There is no I/O here."""

from __future__ import annotations

from dataclasses import dataclass

from loopwarden.clock import backoff
from loopwarden.integrations.temporal.workflows import Ticket
from loopwarden.journal import Reason, Result, RunInfo

_LONGEST_RETRY = 900.0
_SKEW = 5.0  # seconds by which the clocks of two workers may differ


@dataclass(frozen=True, slots=True)
class Schedule:
    """In seconds. `Fleet.work` says what each is."""

    slice: float
    recheck: float
    retry: float
    grace: float

    def wait(self, info: RunInfo, turn: Ticket, budget: str, now: float) -> float:
        """How long until the run needs another look. Zero means that it should be driven now."""
        result, reason = info.result, info.result.stop_reason
        if info.live:
            return self.when_busy(turn)
        if info.request == "cancel" or not result.parked:
            return 0
        if info.request == "pause":
            return self.when_idle(info, now)
        if (
            turn.woken
            or info.answer
            or (reason in (Reason.ESCALATION, Reason.REFILL) and budget != turn.budget)
        ):
            return 0
        if result.question:
            return self.when_idle(info, now)
        if now < info.updated - _SKEW:  # the clock has gone back, so it cannot time the wait
            return 0
        due = result.resume_at or (info.updated + self.after_setback(turn) if turn.setbacks else now)
        return max(0, min(due - now, self.recheck))

    def after_setback(self, turn: Ticket) -> float:
        return backoff(self.retry, turn.setbacks, _LONGEST_RETRY)

    def when_busy(self, turn: Ticket) -> float:
        return min(turn.lease / 4, self.recheck)

    def when_idle(self, info: RunInfo, now: float) -> float:
        """An answer in the journal sends no signal, so look for it: less often, the longer it takes."""
        return min(max(1, (now - info.updated) / 4), self.recheck)


def setbacks(before: Result, after: Result, turn: Ticket) -> int:
    """How many slices in a row ended in an outage or a store failure. Those are retried with back-off."""
    if after.stop_reason is not Reason.STORE_FAILED:
        if after.stop_reason is Reason.HANDOVER or after.resume_at or after.question:
            return 0
        if after.steps > before.steps:
            return 1
    return turn.setbacks + 1
