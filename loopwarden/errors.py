"""The root of the exception tree, and the errors that more than one package raises."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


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


def problem(path: Iterable[object], message: str, whole: str) -> str:
    """What is wrong at a place in some data. `whole` names the data, for a fault in all of it."""
    return f"{'.'.join(map(str, path))[:200] or whole}: {message[:300]}"


def problems(error: ValidationError, whole: str, under: Sequence[str] = ()) -> str:
    """The first ten that pydantic found, in the part of the data at the path `under`. No value is quoted."""
    return "; ".join(problem([*under, *each["loc"]], each["msg"], whole) for each in error.errors()[:10])


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed."""
