"""Reading a score from what a command printed."""

from __future__ import annotations

import math
import re

from loopwarden.text import brief

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Not the digits of a name such as f1 or top-5. Commas are read only where they cannot be decimal marks.
_NUMBER = re.compile(
    r"(?<![\w.])(?<![^\W\d]-)[-+]?"
    r"(?:\d{1,3}(?:,\d{3})+\.\d+|\d{1,3}(?:,\d{3}){2,}|\d+(?:_\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
)
# More to the number than the above would read: 1.2.3, 0m1.5s, 1.1k.
_COMPOUND = re.compile(r"\.\d+\.\d|(?<!\w)\d+(?:\.\d+)?(?:(?![eE]\d)[^\W\d_]+\d|[kKMGB]\b)")


def read_score(output: str) -> float:
    """The one number on the last line. With several, a guess could optimise the wrong one all night."""
    lines = _COLOUR.sub("", output).replace("−", "-").strip().splitlines() or [""]
    numbers = [float(found.replace(",", "")) for found in _NUMBER.findall(lines[-1])]
    if len(numbers) != 1 or not math.isfinite(numbers[0]) or _COMPOUND.search(lines[-1]):
        raise ValueError(f"its last line must hold exactly one number, but is {brief(lines[-1])!r}")
    return numbers[0]
