"""Giving a recorded result back the type that its function says it returns."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar, get_type_hints

from loopwarden.errors import UsageError
from loopwarden.journal.codec import plain
from loopwarden.log import log
from loopwarden.validation import problems

T = TypeVar("T")


def restored(data: Any, function: Callable[..., Any], *, strict: bool) -> Any:
    """`data`, which is JSON data, as the type of `function`'s return annotation, or as it is without one.

    If it does not fit and we are `strict`, the type has changed since it was stored, and that is an error.
    """
    from pydantic import ValidationError

    try:
        return _validated(data, function)
    except Exception as error:  # also for a type that pydantic does not know
        name = _annotated(function).__qualname__
        if not (strict and isinstance(error, ValidationError)):
            log(logging.WARNING, "result_left_as_json", function=name, error=str(error))
            return data
        raise UsageError(
            f"what {name} returned earlier no longer fits {error.title} ({problems(error, 'it')}); "
            "give each new field a default, or go back to the old type"
        ) from None


def is_untyped(value: Any, function: Callable[..., Any]) -> bool:
    """Whether it would not come back from the store as the type of the function's return annotation."""
    named = getattr(function, "__annotations__", {}).get("return")
    if type(value) in (str, int, bool) and named in (type(value), type(value).__name__):
        return False
    try:
        _validated(value, function)
    except Exception:
        return True
    return False


def _validated(value: Any, function: Callable[..., Any]) -> Any:
    function = _annotated(function)
    if value is None or "return" not in getattr(function, "__annotations__", {}):
        return value
    kind, text = _return_type(function), json.dumps(plain(value, money=str))
    return _adapter(kind).validate_json(text, by_name=True)


def cached_by_type(make: Callable[[Any], T]) -> Callable[[Any], T]:
    """Pydantic is slow to prepare a type, so keep what `make` gives for each."""
    cached = lru_cache(maxsize=128, typed=True)(make)

    def get(kind: Any) -> T:
        try:
            return cached(kind)
        except TypeError:  # a type whose annotations cannot be hashed
            return make(kind)

    return get


@cached_by_type
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _annotated(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else function.__call__)


def _return_type(function: Any) -> Any:
    def only_return() -> None:
        """The parameters' annotations may name types that are imported only for type checking."""

    only_return.__annotations__ = {"return": function.__annotations__["return"]}
    nearby = inspect.getclosurevars(function).nonlocals  # for a class that is defined in a function
    return get_type_hints(only_return, function.__globals__, dict(nearby), include_extras=True)["return"]
