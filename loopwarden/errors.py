"""The root of the exception tree, and the errors that more than one package raises."""

from __future__ import annotations

import importlib
from types import ModuleType


class LoopwardenError(Exception):
    """Every error that loopwarden raises on purpose. Its message is fit to show to a user."""


class UsageError(LoopwardenError, ValueError):
    """A bad argument, flag, setting or file. Nothing was spent or changed."""


class UnknownRun(UsageError):
    """The store has no run with this id."""


class RunBusy(LoopwardenError):
    """Another live driver holds the run."""


class StoreError(LoopwardenError):
    """The store is full, locked, damaged, out of reach or written by a newer version."""


class LeaseLost(StoreError):
    """Another driver has taken the run over, so this one may write no more."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this needs the '{extra}' extra ({error}); "
            f'in the loopwarden checkout, run: pip install ".[{extra}]"'
        ) from error


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed."""
