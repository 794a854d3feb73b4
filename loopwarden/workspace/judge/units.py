"""The unit of a score. Many tools choose one to suit the number, as in `900 ms` and then `1.2 s`."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import NamedTuple

_SECONDS = {
    "ns nsec nanosecond": Fraction(1, 10**9),
    "us µs μs usec microsecond": Fraction(1, 10**6),  # the micro sign, and the Greek letter
    "ms msec millisecond": Fraction(1, 10**3),
    "s sec second": Fraction(1),
    "min minute": Fraction(60),
    "h hr hour": Fraction(3600),
}
# KB and MB are left out, since some tools count them in thousands, and others in 1,024s.
_BYTES = {"B byte": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_KNOWN = {
    name: (base, Fraction(size))
    for base, sizes in (("s", _SECONDS), ("B", _BYTES))
    for names, size in sizes.items()
    for name in names.split()
}
_UNIT = r"(?:%|[^\W\d]\w*+)(?:/\w++)*+"
_AFTER = re.compile(rf"[^\S\n]*({_UNIT})(?![ \t]*[:=])")  # and not the name of the next number
_IN_BRACKETS = re.compile(rf"[(\[]({_UNIT})[)\]]")
_ENDING = re.compile(r"(?<=\w\w)[iesy]+$")
"""Without it, a word is the same in the singular and the plural."""


class Reading(NamedTuple):
    number: float
    unit: str = ""


def unit_of(before: str, after: str) -> str:
    """The word that follows a number, or else a unit in brackets beside it, as in `time (ms): 900`."""
    if word := _AFTER.match(after):
        return word[1]
    beside = filter(None, [_IN_BRACKETS.match(after.lstrip()), *_IN_BRACKETS.finditer(before)])
    return next((each[1] for each in beside if _looks_like_a_unit(each[1])), "")


def converted(reading: Reading, unit: str) -> float:
    """The number in that unit. Raises ValueError if the two cannot be compared."""
    if reading.unit == unit or not reading.number:
        return reading.number
    (kind, size), (wanted_kind, wanted_size) = _measure(reading.unit), _measure(unit)
    if kind != wanted_kind:
        now, then = (repr(each) if each else "none" for each in (reading.unit, unit))
        raise ValueError(f"its unit is {now}, and the first score's was {then}; it must print the same unit")
    return float(Fraction(repr(reading.number)) * size / wanted_size)


def _looks_like_a_unit(word: str) -> bool:
    """As `ms`, `KB` and `rows/s` do, and a remark such as `best` does not."""
    return len(word) <= len("KB") or "/" in word or _part(word) in _KNOWN.values()


def _measure(unit: str) -> tuple[list[str], Fraction]:
    """What a unit such as `MiB/s` measures, and how large it is."""
    (kind, size), *divisors = map(_part, unit.split("/"))
    for _, divisor in divisors:
        size /= divisor
    return [kind, *(each for each, _ in divisors)], size


def _part(word: str) -> tuple[str, Fraction]:
    singular = word.lower().removesuffix("s") if len(word) > len("ms") else word
    return _KNOWN.get(word) or _KNOWN.get(singular) or (_ENDING.sub("", word), Fraction(1))
