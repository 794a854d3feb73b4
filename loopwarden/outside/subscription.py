"""A program that uses its own login: we see none of its calls, only what it says when they fail."""

from __future__ import annotations

import re
from dataclasses import dataclass

from loopwarden.amounts import ZERO
from loopwarden.controller import Context
from loopwarden.controller.calling.model_call import ModelCall
from loopwarden.journal import events as ev
from loopwarden.messages import Message, Usage
from loopwarden.models.base import Fault, ModelError, Rates, Reply, Reset

_LIMIT = re.compile(
    r"(usage|rate|session|weekly|your)[ _-]limit|limit (reached|exceeded)|too many requests", re.I
)
_NEEDS_A_PERSON = re.compile(r"\b(40[0-4]|unauthori[sz]ed|(log|sign)(ged|ned)?[ -]?in|too long)\b", re.I)
_KEY = "own login"


def is_temporary(error: str, *, is_outage: bool) -> bool:
    """Whether waiting may help. Programs word an outage in many ways, so the caller says what seems one."""
    return bool(_LIMIT.search(error)) or (is_outage and not _NEEDS_A_PERSON.search(error))


@dataclass(frozen=True, slots=True)
class Subscription:
    """It stands for the program as a free model, so that its limit is waited out as any model's is."""

    name: str

    def rates(self, input_tokens: int) -> Rates:
        return Rates(ZERO, ZERO)

    async def answered(self, ctx: Context, prompt: str, answer: str) -> None:
        """Record one run of the program as one call. That ends an earlier wait's allowance."""
        ctx.record(ev.Asked(_KEY, prompt, conversation=_KEY))
        async with (call := self._call(ctx)).hold:
            call.replied(Reply(Message("assistant", answer), usage=Usage(), cost=ZERO))

    async def limited(self, ctx: Context, error: str, reset: float) -> None:
        """Raise the wait for a limit that ends at `reset`. With 0, the program is tried from time to time."""
        fault = ModelError(error, Fault.TRANSIENT, billed=False, reset=Reset(at=reset) if reset else None)
        async with (call := self._call(ctx)).hold:
            raise call.failed(fault)

    def _call(self, ctx: Context) -> ModelCall:
        return ctx.lowlevel.relayed_call(self, 0, 1, whole=1, key=_KEY, conversation=_KEY)
