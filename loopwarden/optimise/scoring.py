"""Measuring a candidate with the user's function."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from loopwarden.concurrency import invoke
from loopwarden.controller import Context
from loopwarden.errors import UsageError
from loopwarden.journal.codec import plain
from loopwarden.optimise.measurement import Measurement
from loopwarden.optimise.paired import Parts, mean
from loopwarden.optimise.search import digest
from loopwarden.text import brief, cut, encodable

Race = Generator[list[int], list[float], Parts]
_Scored = tuple[float | None, str]

_LONGEST_FEEDBACK = 2000
_LARGEST = 1e150  # its square is still a float


@dataclass(frozen=True, kw_only=True)
class Pass(Measurement):
    feedback: list[str] | None = None


@dataclass
class Scorer:
    function: Callable[..., Any]
    examples: Sequence[Any] | None
    """With none, one call gives the whole score, or all its parts."""
    name: str
    digest: str = field(init=False)
    """Of its examples as they were given. It is the same in every process."""

    def __post_init__(self) -> None:
        wanted = ("ctx", "candidate") if self.examples is None else ("ctx", "candidate", "example")
        try:
            with contextlib.suppress(ValueError):  # some built-ins have no signature
                inspect.signature(self.function).bind(*wanted)
        except TypeError:
            hint = "; a third parameter needs examples=[...]" if self.examples is None else ""
            raise UsageError(f"{self.name} must be a function of ({', '.join(wanted)}){hint}") from None
        self.digest = digest(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(plain(self.examples, money=str))))

    async def measure(
        self, ctx: Context, name: str, load: Callable[[], Any], race: Race | None = None
    ) -> Pass:
        """`name` tells this measurement's calls from every other's, so that none gets another's replies.

        A `race` chooses the examples, and may end the pass early.
        """

        async def one(number: int) -> Any:
            example = () if self.examples is None else (self.examples[number],)
            return await invoke(self.function, ctx, load(), *example)

        async with ctx.lowlevel.part(name, self.function):
            if self.examples is None:
                return self._whole((await ctx.amap(one, [0]))[0])
            found: dict[int, _Scored] = {}
            with contextlib.suppress(StopIteration):
                batch: Sequence[int] = next(race) if race else range(len(self.examples))
                while True:
                    found |= zip(batch, map(self._read, await ctx.amap(one, batch)), strict=True)
                    scores = [score for number in batch if (score := found[number][0]) is not None]
                    if not race or len(scores) < len(batch):
                        break
                    batch = race.send(scores)
            return _of_examples(found, len(self.examples))

    def _whole(self, value: Any) -> Pass:
        if _has_feedback(value) or isinstance(value, str | bytes | Mapping) or not _is_list(value):
            score, feedback = self._read(value)
            return Pass(score=score, output=feedback)
        if not (found := dict(enumerate(map(self._read, value)))):
            raise UsageError(f"{self.name} returned an empty list")
        return _of_examples(found, len(found))

    def _read(self, value: Any) -> _Scored:
        score, feedback = value if _has_feedback(value) else (value, "")
        if score is not None and (not isinstance(score, SupportsFloat) or _is_list(score)):
            raise UsageError(
                f"{self.name} returned {brief(repr(value))}; a score is a number, (number, feedback) or None"
            )
        number = math.nan if score is None else float(score)
        return number if abs(number) < _LARGEST else None, encodable(cut(feedback or "", _LONGEST_FEEDBACK))


def _has_feedback(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str | None)


def _is_list(value: Any) -> bool:
    """An array of NumPy's or PyTorch's is one, unless it has no dimension."""
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _of_examples(found: Mapping[int, _Scored], size: int) -> Pass:
    for number, (score, feedback) in found.items():
        if score is None:
            return Pass(output=f"Example {number} gave no score. {feedback}".strip())
    parts, feedback_on = zip(*(found.get(number, (None, "")) for number in range(size)), strict=True)
    return Pass(
        score=mean([part for part in parts if part is not None]),
        output="" if len(found) == size else f"It was dropped after {len(found):,} of {size:,} examples.",
        parts=list(parts),
        feedback=list(feedback_on) if any(feedback_on) else None,
    )
