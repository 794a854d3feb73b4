"""What was wrong with some data, in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


def problem(path: Iterable[object], message: str, whole: str) -> str:
    """What is wrong at a place in some data. `whole` names the data, for a fault in all of it."""
    return f"{'.'.join(map(str, path))[:200] or whole}: {message[:300]}"


def problems(error: ValidationError, whole: str, under: Sequence[str] = ()) -> str:
    """The first ten that pydantic found, in the part of the data at the path `under`. No value is quoted."""
    return "; ".join(problem([*under, *each["loc"]], each["msg"], whole) for each in error.errors()[:10])
