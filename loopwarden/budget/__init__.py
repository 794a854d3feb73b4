"""Thresholds and reservation arithmetic, in exact amounts. No I/O."""

from loopwarden.budget.enforcer import BudgetAction, BudgetEnforcer, BudgetSummary, Thresholds, Unit
from loopwarden.budget.reservation import Quote, Spend

__all__ = [
    "BudgetAction",
    "BudgetEnforcer",
    "BudgetSummary",
    "Quote",
    "Spend",
    "Thresholds",
    "Unit",
]
