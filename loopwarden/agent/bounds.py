"""Making sure that a run is bounded, and that its bounds can be kept."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from loopwarden.journal.values import LIMIT_NAMES
from loopwarden.models import Model
from loopwarden.settings import Settings

DEFAULT_LIMITS = {"max_steps": 30, "max_tokens": 100_000, "max_tool_calls": 100}


def in_dollars(settings: Settings) -> bool:
    return bool(settings.shared_budget) or isinstance(settings.budget, Decimal)


def is_free(model: Model) -> bool:
    rates = model.rates(0)
    return rates is not None and not (rates.input or rates.output)


def limits(settings: Settings, *, paid: bool, defaults: Mapping[str, int] = DEFAULT_LIMITS) -> dict[str, Any]:
    """The Controller's limits: those named, or the defaults if nothing else could end the run."""
    named = {name: getattr(settings, name) for name in LIMIT_NAMES}
    other_budget = settings.budget is not None and not isinstance(settings.budget, Decimal)
    if not (any(named.values()) or other_budget or (in_dollars(settings) and paid)):
        return dict(defaults)
    return named
