"""When a rate limit or a usage limit ends, from the many places where providers say it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from loopwarden.amounts import seconds
from loopwarden.models.base import Reset
from loopwarden.models.formats.wire import dig

_EPOCH = 1e9  # a larger number is a time, not a length of time
_HEADER = re.compile(r"(x-|anthropic-)?ratelimit-(.+-)?reset(-.+)?")


def reset_of(status: int, error: Any, headers: Mapping[str, str]) -> Reset | None:
    """When the limit ends, if the response says so outside Retry-After. `error` is its parsed body."""
    error = error[0] if isinstance(error, list) and error else error  # Gemini wraps its error in a list
    places = (dig(error, "error"), dig(error, "detail"), error)
    details = dig(error, "error", "details")
    said = [dig(place, name) for name in ("resets_in_seconds", "resets_at") for place in places]
    said += (dig(detail, "retryDelay") for detail in (details if isinstance(details, list) else ()))
    if status == 429 and "retry-after" not in headers:
        said += (value for name, value in headers.items() if _is_for_a_spent_limit(name, headers))
    return next(filter(None, map(_read, said)), None)


def _is_for_a_spent_limit(name: str, headers: Mapping[str, str]) -> bool:
    """Every response gives the resets of all its limits, and also what is left of each."""
    left, verdict = (name.replace("reset", word) for word in ("remaining", "status"))
    spent = headers.get(left, "0") == "0" and headers.get(verdict, "rejected") == "rejected"
    return spent and bool(_HEADER.fullmatch(name))


def _read(value: Any) -> Reset | None:
    """Seconds, a duration such as 6m0s, seconds or milliseconds since the epoch, or an ISO date."""
    if type(value) not in (str, int, float):
        return None
    with suppress(ValueError, OverflowError):
        number = float(value) if re.fullmatch(r"[\d.]+", str(value)) else seconds(value)
        if number < _EPOCH:
            return Reset(after=number)
        number /= 1000 if number > 1000 * _EPOCH else 1
        return Reset(at=number) if number < 10 * _EPOCH else None
    with suppress(ValueError, OverflowError):
        date = datetime.fromisoformat(str(value))
        return Reset(at=date.replace(tzinfo=date.tzinfo or UTC).timestamp())
    return None
