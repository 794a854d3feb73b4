"""The ways out of a phase other than finishing it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from loopwarden.journal import Question, Reason


class Interrupt(BaseException):
    """Raised in a callback to leave the phase. Like a cancel, it passes through `except Exception`."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = Reason(reason)
        self.detail = detail


class Stop(Interrupt):
    """End the run, through Drain to Exit."""

    run_id: str | None = None
    """For a stop at a cap, the run whose cap it is, which may be a parent."""


class Wait(Interrupt):
    """Go to Cooldown for `seconds`, or with None park until resumed. Then the callback is entered again."""

    def __init__(
        self, reason: Reason, detail: str = "", seconds: float | None = None, question: Question | None = None
    ) -> None:
        super().__init__(reason, detail)
        self.seconds = seconds
        self.question = question

    @classmethod
    def asking(cls, question: Question) -> Wait:
        """A wait that parks the run until a person answers the question."""
        return cls(question.reason, question.text, question=question)


class TryNow(Interrupt):
    """End the timed wait that the run is in. It is only ever signalled, and interrupts no work."""


REQUESTS: dict[str, Callable[[], Interrupt]] = {
    "cancel": lambda: Stop(Reason.CANCELLED, "cancelled on request"),
    "pause": lambda: Wait(Reason.PAUSED, "paused on request"),
    "retry": lambda: TryNow(Reason.RECOVERING),
    "lost": lambda: Wait(Reason.STORE_FAILED, "another driver has taken the run over"),
}
"""What another process can ask of a run's driver, through the store."""


class NotStarted(asyncio.CancelledError):
    """A call was asked for after a pause or a stop. Its callback is cut short, as by a cancel."""

    def __init__(self) -> None:
        super().__init__("it was interrupted")
