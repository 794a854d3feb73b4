"""Reading the JSON lines that a coding agent prints as it works."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loopwarden.models.formats.wire import dig
from loopwarden.text import encodable

_LONGEST_LINE = 2**22


@dataclass(frozen=True, slots=True)
class Field:
    """The value at `path`, in a line that has the values of `where`. A dot leads into an object."""

    path: str
    where: Mapping[str, object]

    def read(self, line: Any) -> Any:
        fits = all(dig(line, *path.split(".")) == value for path, value in self.where.items())
        return dig(line, *self.path.split(".")) if fits else None


@dataclass(frozen=True, slots=True)
class Fields:
    """Where a program says each thing. The last line that says it counts."""

    conversation: Field
    answer: Field
    error: Field
    work: Field
    """Anything that shows that a model has answered."""
    reset: Field | None = None
    """When a usage limit ends, in seconds since the epoch."""


class Transcript:
    """What one run of a program has said so far. Without `fields`, only when it last spoke is known."""

    def __init__(self, fields: Fields | None) -> None:
        self._fields, self._line = fields, bytearray()
        self._heard = time.monotonic()
        self.conversation = self.answer = self.error = ""
        self.worked = False
        self.reset = 0.0

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def feed(self, data: bytes) -> None:
        """Take a piece of output. An empty one is the end."""
        self._heard = time.monotonic()
        if not self._fields:
            return
        *ends, rest = (data or b"\n").split(b"\n")
        for end in ends:
            with contextlib.suppress(ValueError, RecursionError, OverflowError):
                self._read(self._fields, json.loads(self._line + end))
            self._line.clear()
        if len(self._line) < _LONGEST_LINE:  # a longer one is a tool's result, and is passed over
            self._line += rest

    def _read(self, fields: Fields, line: Any) -> None:
        self.conversation = _text(fields.conversation.read(line)) or self.conversation
        if answer := _text(fields.answer.read(line)):  # so it has got past any earlier error
            self.answer, self.error = answer, ""
        self.error = _text(fields.error.read(line)) or self.error
        self.worked |= bool(fields.work.read(line))
        if fields.reset and isinstance(reset := fields.reset.read(line), int | float):
            self.reset = float(reset)


def _text(value: Any) -> str:
    return encodable(value) if isinstance(value, str) else ""
