"""How much of a call fits under a set of caps, and what to do when too little does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

from loopwarden.amounts import MONEY, ZERO, exactly
from loopwarden.budget.enforcer import Unit


@dataclass(frozen=True, slots=True)
class Spend:
    """An amount in every unit that a cap can count."""

    cost: Decimal = ZERO
    tokens: int = 0
    calls: int = 0
    tool_calls: int = 0

    def __add__(self, other: Spend) -> Spend:
        return Spend(
            MONEY.add(self.cost, other.cost),
            self.tokens + other.tokens,
            self.calls + other.calls,
            self.tool_calls + other.tool_calls,
        )

    def of(self, unit: Unit) -> Decimal:
        """The amount in one unit."""
        return self.cost if unit is Unit.USD else Decimal(getattr(self, unit))


@dataclass(frozen=True, slots=True)
class Quote:
    """The worst case of a call: a fixed part, and output tokens that can be cut down to fit."""

    fixed: Spend
    output_rate: Decimal = ZERO
    most: int = 0
    """The output tokens wanted."""
    whole: int = 0
    """The fewest that make a whole reply. With less, waiting or asking is better than sending."""
    least: int = 0
    """The fewest worth sending at all."""
    patient: bool = False
    """Whether to wait for other calls to settle, rather than accept a lower output cap."""

    def at(self, output_tokens: int) -> Spend:
        """The worst case with this many output tokens."""
        if not output_tokens:
            return self.fixed
        fixed, cost = self.fixed, MONEY.fma(self.output_rate, output_tokens, self.fixed.cost)
        return Spend(cost, fixed.tokens + output_tokens, fixed.calls, fixed.tool_calls)

    @exactly
    def within(self, room: Decimal, unit: Unit) -> int:
        """The output tokens that fit in `room`, or -1 when not even the fixed part does."""
        fixed = self.fixed.of(unit)
        rate = self.output_rate if unit is Unit.USD else int(unit is Unit.TOKENS)
        worst = fixed + rate * self.most
        if worst <= room or not worst:
            return self.most
        return int((room - fixed) // rate) if fixed <= room else -1


class Account(NamedTuple):
    """One cap as it stands at this moment."""

    name: str
    unit: Unit
    cap: Decimal
    spent: Decimal
    held: Decimal
    line: Decimal | None = None
    """The escalation line, while holds must stay under it."""
    shared: bool = False
    refills: bool = False
    limit: str = ""
    """For a limit rather than a budget, the setting that names it."""

    @property
    def left(self) -> Decimal:
        return max(ZERO, MONEY.subtract(self.cap, self.spent))


@dataclass(frozen=True, slots=True)
class Refusal:
    why: Literal["held", "refill", "escalate", "stop"]
    account: Account
    needed: Decimal


_SEVERITY = ("held", "refill", "escalate", "stop")


@exactly
def fit(quote: Quote, accounts: Sequence[Account], exempt: Spend | None = None) -> int | Refusal:
    """The most output tokens that every account allows, or the gravest refusal.

    A crash forfeits every open hold. So a hold waits rather than take those of a cap past half of what is
    left of it. The `exempt` part of what is held does not count for that, and with None nothing does.
    """
    tokens = quote.most
    refusals = []
    for account in accounts:
        answer = _fit_one(quote, account)
        if isinstance(answer, Refusal):
            refusals.append(answer)
        else:
            tokens = min(tokens, answer)
    if refusals:
        return max(refusals, key=lambda refusal: _SEVERITY.index(refusal.why))
    for account in accounts:
        if exempt is not None and account.held and account.unit in (Unit.USD, Unit.TOKENS):
            others, own = account.held - exempt.of(account.unit), quote.at(tokens).of(account.unit)
            if others > 0 and own and 2 * (others + own) > account.left:
                return Refusal("held", account, own)
    return tokens


def _fit_one(quote: Quote, account: Account) -> int | Refusal:
    unit = account.unit
    ceiling = account.cap if account.line is None else account.line
    now = quote.within(ceiling - account.spent - account.held, unit)
    if now >= (quote.most if quote.patient else quote.whole):
        return now

    def refuse(why: Literal["held", "refill", "escalate", "stop"], tokens: int) -> Refusal:
        return Refusal(why, account, quote.at(tokens).of(unit))

    alone = quote.within(ceiling - account.spent, unit)
    at_best = quote.within(account.cap if account.refills else account.cap - account.spent, unit)
    if at_best < quote.least:  # no approval and no refill could pay for it
        return refuse("stop", quote.least)
    if account.refills and alone < min(quote.whole, at_best):
        return refuse("refill", quote.whole)
    if account.line is not None and alone < quote.whole:
        return refuse("escalate", quote.whole)
    return now if now == alone else refuse("held", quote.least)
