"""Dataclasses to JSON and back."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from math import isfinite, log10
from typing import Any, TypeVar

from loopwarden.errors import StoreError
from loopwarden.text import encodable

T = TypeVar("T")

_DEEPEST = 60
_MOST_DIGITS = 4299  # Python and pydantic refuse to read integers that are much longer
_HUGE = 10**_MOST_DIGITS
_LONG_NUMBER = re.compile(rf"[:,\[]-?\d{{{_MOST_DIGITS + 1}}}")


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter  # a Controller without a home never needs it

    return TypeAdapter(kind)


def encode(value: object) -> str:
    """The stored form, in which money is a decimal string and defaults may be left out.

    A class that `holds_any` of a user's objects takes the slow way, since pydantic would use up an iterator.
    """
    if not hasattr(value, "holds_any"):
        serializer = _adapter(type(value)).serializer  # type: ignore[arg-type]
        try:
            text = str(serializer.to_json(value, exclude_defaults=True, warnings=False), "utf-8")
            if len(text) < _MOST_DIGITS or not _LONG_NUMBER.search(text):  # which could not be read back
                return text
        except ValueError:  # an odd object, or broken text: an effect must still be recorded
            pass
    return json.dumps(plain(value, money=str), separators=(",", ":"))


def decode(kind: type[T], text: str) -> T:
    try:
        value: T = _adapter(kind).validate_json(text)  # type: ignore[arg-type]
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise StoreError(f"the journal is damaged: a {kind.__name__} cannot be read ({cause})") from error
    return value


def plain(value: Any, *, money: type = float, inside: tuple[int, ...] = ()) -> Any:
    """Any value as JSON data: no field is left out, and money is a number. A cycle is cut with "...".

    What JSON cannot carry, such as binary data, is named in angle brackets. With `money=str`, for the
    stored form, infinity is text too, which pydantic reads back as a float.
    """
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, bytes | bytearray):
        text = value.decode(errors="replace")
        return f"<{len(value):,} bytes of binary data>" if "\0" in text or "\ufffd" in text else text
    if isinstance(value, int) and abs(value) >= _HUGE:
        return f"<an integer of about {int(log10(abs(value))) + 1:,} digits>"
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else str(value) if money is str else None
    if isinstance(value, Decimal):
        return money(value)
    if id(value) in inside or len(inside) > _DEEPEST:
        return "..."
    inner = partial(plain, money=money, inside=(*inside, id(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            _shown(key.value if isinstance(key, Enum) else key, str): inner(part)
            for key, part in value.items()
        }
    if isinstance(value, set | frozenset):  # whose own order differs from one process to the next
        return sorted(
            map(inner, value), key=lambda part: (part, "") if type(part) is int else (0, repr(part))
        )
    if isinstance(value, list | tuple | deque):
        return [inner(part) for part in value]
    if hasattr(type(value), "model_dump"):  # a pydantic model
        return inner(value.root if getattr(value, "__pydantic_root_model__", 0) else dict(value))
    return _shown(value, str if isinstance(value, date | os.PathLike) else _standard)


def _standard(value: object) -> str:
    """Text that pydantic reads back, as for a UUID, a duration or a URL, or else the value's repr."""
    from pydantic_core import to_jsonable_python

    text = None if isinstance(value, Iterable) else to_jsonable_python(value, fallback=repr)
    return text if isinstance(text, str) else repr(value)


def _shown(value: object, show: Callable[[object], str]) -> str:
    try:
        return encodable(show(value))
    except Exception:  # the work that made the value is done, and must still be recorded
        return f"<a value of type {type(value).__name__} that cannot be shown>"
