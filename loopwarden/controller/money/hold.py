"""Money set aside for one call."""

from __future__ import annotations

import asyncio
import time
from contextvars import ContextVar
from functools import partial
from types import TracebackType

from loopwarden.amounts import MONEY, Amount
from loopwarden.budget import Quote, Spend
from loopwarden.concurrency import on_event_loop
from loopwarden.controller.interrupts import Stop, Wait
from loopwarden.controller.money.accounting import Reservation
from loopwarden.controller.replaying.scope import CURRENT, queueing
from loopwarden.controller.run import Run
from loopwarden.errors import UsageError
from loopwarden.journal import Reason

_AROUND: ContextVar[tuple[Hold, ...]] = ContextVar("holds_around", default=())
_NESTED_SECONDS = 60.0
_NOTHING = Spend()


def holds_around() -> list[Hold]:
    """The open holds whose `with` blocks the caller is inside."""
    return [hold for hold in _AROUND.get() if not hold._settled]


class Hold:
    """Enter it with `with` or `async with`, and `settle` it inside.

    Leaving the block unsettled charges the whole hold, as uncertain.
    """

    def __init__(self, run: Run, quote: Quote, label: str, model: str = "", key: str = "") -> None:
        run.open()
        self._run, self._accounts, self._quote = run, run.accounts, quote
        self._label, self._model, self._key = label, model, key
        self._reservation: Reservation | None = None
        self._settled = False
        self._waited = self._stalled = 0.0
        self._spent_then: Spend | None = None
        self.amount = Spend()
        self.output_tokens = 0
        """How much of a quote's output fitted."""

    def settle(self, actual: Amount | Spend, *, uncertain: bool = False) -> None:
        """Charge what the call really took, even if that is more than was held."""
        amount = self._accounts.amount(actual)
        if self._settled or not self._reservation:
            raise UsageError("this hold is not open: settle it once, inside its `with` block")
        self._settled = True
        was_open = self._accounts.settle(self._reservation, amount, uncertain=uncertain)
        if not was_open and amount.cost > self.amount.cost:
            # The run stopped meanwhile and charged the hold, so only the excess is still owed.
            self._run.context.spend(Spend(MONEY.subtract(amount.cost, self.amount.cost)), self._label)

    def release(self) -> None:
        """Charge nothing: the call was refused before any work."""
        self.settle(Spend())

    def forfeit(self) -> None:
        """Charge the whole hold as uncertain, unless it is settled."""
        if self._reservation and not self._settled:
            self.settle(self.amount, uncertain=True)

    def make_fee(self) -> None:
        """It will be charged whole, so a call that it stands in the way of need not wait for it."""
        assert self._reservation
        self._reservation.is_fee = True

    def covers_calls_in(self, run: Run) -> bool:
        """Whether its holder reports to that run what is spent inside it. A tool's price does not."""
        return self._run is run and not (self._reservation and self._reservation.is_fee)

    def __enter__(self) -> Hold:
        blocks_the_run = self._run.driven and on_event_loop()
        while pause := self._try(None if blocks_the_run else self._exempt()):
            if blocks_the_run:  # the holds in its way need that loop to settle
                raise UsageError("in a coroutine, take a hold with `async with`")
            time.sleep(pause)
        return self._entered()

    async def __aenter__(self) -> Hold:
        store = self._run.recorder.store
        while True:
            take = partial(self._try, self._exempt())
            if not (pause := await store.call(take, late=self._unused) if store else take()):
                break
            with queueing():
                await asyncio.sleep(pause)
        if self._run.interrupted:  # while the hold was being saved
            self.release()
            self._run.check_going()
        return self._entered()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.forfeit()

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.forfeit()

    def _exempt(self) -> Spend | None:
        """The holds that may be waiting for this one, so that it must not wait for them in turn.

        A model call always ends by itself. Any other hold may be around this one, and outside a callback's
        own context we cannot see which are. A user's hold may also await this one from another task. That
        is likely if it is the larger, or if nothing has been settled for a long time.
        """
        if not self._model and (self._key or CURRENT.get() is None or self._stalled > _NESTED_SECONDS):
            return None
        if not (self._accounts.root.not_for_models or holds_around()):
            return _NOTHING
        others = [each for each in list(self._accounts.root.not_for_models) if self._is_exempt(each)]
        around = [hold._reservation for hold in holds_around() if hold._reservation]
        return sum((each.amount for each in {*others, *around}), _NOTHING)

    def _is_exempt(self, other: Reservation) -> bool:
        own = self._quote.fixed
        return (
            bool(self._model)
            or other.is_fee
            or other.amount.cost > own.cost
            or other.amount.tokens > own.tokens
        )

    def _try(self, exempt: Spend | None) -> float:
        """Take the hold, or say how long to wait before trying again."""
        self._run.check_going()
        try:
            made = self._accounts.reserve(self._quote, self._label, self._model, self._key, exempt)
        except Wait as wait:
            # A call that a tool makes, or that a tool's child run makes, would wait for that tool for ever.
            callers = self._accounts.family if self._key else self._accounts.parents
            if wait.reason is Reason.FUNDS_HELD and any(each.charge_fees() for each in callers):
                return self._try(self._exempt())
            # Cooldown starts the callback again. So if it has already spent, or this call comes from a
            # user's own code (it has a key), wait here for other calls to free the money.
            if wait.reason is not Reason.FUNDS_HELD or not (self._accounts.in_use or self._key):
                raise
            self._waited += wait.seconds or 0
            spent = self._accounts.root.fold.spent
            self._stalled = self._stalled + (wait.seconds or 0) if spent is self._spent_then else 0
            self._spent_then = spent
            if self._waited > _NESTED_SECONDS and holds_around():
                raise Stop(
                    Reason.BUDGET, "the budget cannot cover this hold and the open one around it"
                ) from None
            return wait.seconds or 0.01
        self._reservation, self.amount, self.output_tokens = made, made.amount, made.output_tokens
        return 0

    def _unused(self, pause: float) -> None:
        if not pause:
            self.release()

    def _entered(self) -> Hold:
        _AROUND.set((*holds_around(), self))
        return self
