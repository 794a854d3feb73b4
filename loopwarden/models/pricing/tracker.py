"""Cost tracking for people who run their own loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from loopwarden.amounts import MONEY, ZERO, Amount, count, show_dollars
from loopwarden.budget import BudgetAction, BudgetEnforcer, BudgetSummary
from loopwarden.concurrency import Callback
from loopwarden.errors import UsageError
from loopwarden.messages import Usage
from loopwarden.models.pricing.prices import IF_NEW, Price
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.models.profiles import split
from loopwarden.text import brief, counted


@dataclass(frozen=True, slots=True)
class ModelCost:
    """The totals for one model."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = ZERO


@dataclass(frozen=True, slots=True)
class CostSummary:
    budget: BudgetSummary
    models: Mapping[str, ModelCost]

    def __str__(self) -> str:
        lines = (
            f"  {brief(name)}: {show_dollars(m.cost)} for {counted(m.calls, 'call')}, "
            f"{m.input_tokens:,} tokens in and {m.output_tokens:,} out"
            for name, m in self.models.items()
        )
        return "\n".join([str(self.budget), *lines])


class CostTracker:
    """Prices calls that have been made, and adds them up against a budget in dollars. Thread-safe.

    It counts after the fact, so the last call can pass the cap. `prices` adds to the listed prices or
    replaces them, by model. `on_exhausted` is given the summary when the spend reaches the cap.
    """

    def __init__(
        self,
        budget: Amount | BudgetEnforcer | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        on_exhausted: Callable[..., object] | None = None,
    ) -> None:
        self.budget = budget if isinstance(budget, BudgetEnforcer) else BudgetEnforcer(budget)
        if self.budget.unit != "usd":
            raise UsageError(f"a CostTracker needs a budget in dollars, not in {self.budget.unit}")
        self._prices = dict(prices or {})
        if not all(isinstance(price, Price) for price in self._prices.values()):
            raise UsageError("each price must be a Price, such as Price(3, 15) in dollars per million tokens")
        self._models: dict[str, ModelCost] = {}
        self._lock = threading.Lock()
        if on_exhausted:
            tell = Callback(on_exhausted, 1).call_sync
            self.budget.on_crossing(lambda action: action is BudgetAction.STOP and tell(self.summary()))

    @property
    def spent(self) -> Decimal:
        """The dollars recorded so far."""
        return self.budget.spent

    @property
    def exhausted(self) -> bool:
        """Whether the spend has reached the cap."""
        return self.budget.action is BudgetAction.STOP

    def record(
        self, model: str, input_tokens: int, output_tokens: int, *, cache_read: int = 0, cache_write: int = 0
    ) -> Decimal:
        """Add one call to `provider:name`, and return its cost. The cache counts are parts of the input."""
        usage = Usage(
            count(input_tokens, "input_tokens"),
            count(output_tokens, "output_tokens"),
            count(cache_read, "cache_read"),
            count(cache_write, "cache_write"),
        )
        if usage.cache_read + usage.cache_write > usage.input:
            raise UsageError(
                "input_tokens must include cache_read and cache_write, but is less than their sum"
            )
        cost = self._cost(model, usage)
        with self._lock:
            was = self._models.get(model, ModelCost())
            self._models[model] = ModelCost(
                was.calls + 1,
                was.input_tokens + usage.input,
                was.output_tokens + usage.output,
                MONEY.add(was.cost, cost),
            )
        self.budget.record(cost)
        return cost

    def summary(self) -> CostSummary:
        """The state of the budget, and the totals for each model."""
        budget = self.budget.summary()
        with self._lock:
            return CostSummary(budget, dict(self._models))

    def _cost(self, model: str, usage: Usage) -> Decimal:
        price = self._prices.get(model)
        provider, name = model.partition(":")[::2] if price else split(model)
        if (cost := Tariff(provider, name, price).cost(usage)) is None:
            raise UsageError(
                f"no price is known for {brief(model)}: give one in the tracker's prices, or {IF_NEW}"
            )
        return cost
