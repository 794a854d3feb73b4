"""Candidates to JSON and back."""

from __future__ import annotations

import json
from typing import Any, Generic, TypeVar

from loopwarden.errors import UsageError
from loopwarden.journal.codec import plain
from loopwarden.text import brief

C = TypeVar("C")

LARGEST = 1_000_000
_STORABLE = "a candidate is text, a number, JSON data, or a dataclass or pydantic model of the start's type"


class Codec(Generic[C]):
    """Every candidate comes back as the type of the start, so what is scored is just what a resume finds."""

    def __init__(self, start: C) -> None:
        from pydantic import PydanticUserError, TypeAdapter  # it is slow to import

        is_json = type(start) in (str, int, float, bool, list, dict, type(None))
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(Any if is_json else type(start))
        except PydanticUserError:
            raise UsageError(f"a {type(start).__name__} cannot be stored; {_STORABLE}") from None

    def dump(self, candidate: object) -> str:
        """It may be JSON data already, as a callback's result is after a restart."""
        text = json.dumps(data := plain(candidate, money=str), ensure_ascii=False)
        if len(text) > LARGEST:
            raise UsageError(f"the candidate has {len(text):,} characters, and the limit is {LARGEST:,}")
        try:
            whole = bool(data == candidate or self.load(text) == candidate)
        except (TypeError, ValueError):  # also from an array, which has no plain equality
            whole = False
        if not whole:
            raise UsageError(
                f"{brief(repr(candidate))} would not come back from the journal as it is; {_STORABLE}"
            )
        return json.dumps(plain(self.load(text), money=str), ensure_ascii=False)

    def load(self, text: str) -> C:
        try:
            candidate: C = self._adapter.validate_json(text, by_name=True)
        except ValueError as error:
            raise UsageError(f"the candidate {brief(text)} does not fit: {brief(str(error), 300)}") from None
        return candidate


def shown(text: str) -> str:
    """A stored candidate for a reader: text as it is, and anything else as JSON."""
    value = json.loads(text)
    return value if isinstance(value, str) and value else text
