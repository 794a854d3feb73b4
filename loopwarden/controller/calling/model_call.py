"""One model call: price, bound, hold, send, settle, check, record, and class the fault."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from loopwarden.amounts import MONEY, ZERO
from loopwarden.budget import Quote, Spend, Unit
from loopwarden.controller.calling.outages import after_fault
from loopwarden.controller.interrupts import Stop, Wait
from loopwarden.controller.money.hold import Hold
from loopwarden.controller.run import Run
from loopwarden.errors import UsageError
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.models.base import CallFailed, Model, ModelError, Priced, Rates, Reply, Request
from loopwarden.models.pricing.prices import IF_NEW

WHOLE_REPLY = 1024
LEAST_REPLY = 256
_CAP_SLACK = 8  # tokens by which honest servers overshoot, for an end marker or the like
_FREE = Rates(ZERO, ZERO)


def check_priced(model: Priced) -> None:
    if why := getattr(model, "unbounded", ""):
        raise UsageError(f"{why}, so a dollar cap cannot be kept")
    if model.rates(0) is None:
        raise UsageError(
            f"no price is known for {model.name}, so a dollar cap cannot be kept; "
            "give its price in dollars per million tokens, as --price IN,OUT or price=(IN, OUT), "
            "which is 0,0 if it is free; "
            f"or {IF_NEW}"
        )


class ModelCall:
    """One attempt, of at most `input_bound` tokens in and `most` out.

    `send` does all of it. Whoever sends the request in another way enters `hold`, caps the reply at
    `hold.output_tokens`, and then calls `replied` or `failed`.
    """

    def __init__(
        self,
        run: Run,
        model: Priced,
        input_bound: int,
        most: int,
        whole: int,
        purpose: str,
        key: str,
        conversation: str = "",
        patient: bool = False,
    ) -> None:
        """With room for fewer than `whole` tokens out, the run waits or asks. `patient` is as in Quote."""
        self._run, self._name, self._purpose, self._key = run, model.name, purpose, key
        self._conversation, self._input_bound = conversation, input_bound
        self.choices: Sequence[str] = (model.name,)
        """The models that its caller can send it to, the preferred one first."""
        self.has_worked: bool | None = None
        """Whether one of those has answered in this run, if its caller knows. Else any progress counts."""
        self.reply: Reply | None = None
        self.error: ModelError | None = None
        run.open()
        if (rates := model.rates(input_bound)) is None and run.accounts.capped(Unit.USD):
            check_priced(model)
        rates = rates or _FREE
        fixed = Spend(MONEY.multiply(rates.input, input_bound), input_bound, calls=1)
        self.quote = Quote(fixed, rates.output, most, min(whole, most), min(LEAST_REPLY, most), patient)
        self.hold = Hold(run, self.quote, purpose, model.name, key)

    async def send(self, model: Model, request: Request, frame: int = 0) -> Reply:
        """After a fault it raises a Wait, or CallFailed where the same request would fail again."""
        async with self.hold as hold:
            request = replace(request, max_output_tokens=hold.output_tokens, input_bound=self._input_bound)
            try:
                reply = await model.complete(request)
            except ModelError as error:
                raise self.failed(error) from error
            self.replied(reply, frame)
        return reply

    def replied(self, reply: Reply, frame: int = 0) -> None:
        """Settle and record. What the provider did not report is charged at the hold.

        No cap can be kept with a provider that takes more than was held, so that raises a Stop.
        """
        self.reply, hold, usage = reply, self.hold, reply.usage
        cost, cap = hold.amount.cost if reply.cost is None else reply.cost, hold.output_tokens
        hold.settle(
            Spend(cost, usage.total if usage else hold.amount.tokens, 1), uncertain=reply.cost is None
        )
        for throttle in self._run.throttles:
            throttle.replied()
        if self._name in self._run.fold.down:
            self._run.recorder.record(ev.ModelUp(self._name))
        if self._purpose != "summary":  # a summary is recorded in its `Compacted` event
            replied = ev.Replied(
                reply.message, usage, reply.finish, cap, frame, self._key, self._conversation
            )
            self._run.recorder.record(replied)
        if usage and usage.output > cap + _CAP_SLACK:
            raise Stop(Reason.OVERSPEND, f"{self._name} wrote {usage.output:,} tokens under a cap of {cap:,}")
        if cost > hold.amount.cost and self._run.accounts.capped(Unit.USD):
            detail = f"{self._name} charged ${cost:f} for a call whose worst case was ${hold.amount.cost:f}"
            raise Stop(Reason.OVERSPEND, detail)

    def failed(self, error: ModelError) -> Wait | CallFailed:
        """Settle and record a fault, and return what should follow from it."""
        self.error, run = error, self._run
        if error.billed:
            self.hold.forfeit()
        else:
            self.hold.release()
        for throttle in run.throttles if error.throttled else ():
            throttle.refused()
        return after_fault(run, error, self._name, self.choices, self._key, self.has_worked)
