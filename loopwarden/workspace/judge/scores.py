"""Reading a score from what a command printed."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable

from loopwarden.text import brief
from loopwarden.workspace.judge.units import Reading, unit_of
from loopwarden.workspace.wording import uncoloured

# Not the digits of a name such as f1 or top-5. Commas are read only where they cannot be decimal marks.
_NUMBER = re.compile(
    r"(?<![\w.])(?<![^\W\d]-)[-+]?"
    r"(?:\d{1,3}(?:,\d{3})+\.\d+|\d{1,3}(?:,\d{3}){2,}|\d+(?:_\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
)
# More to the number than the above would read: 1.2.3, 0m1.5s, 1.1k.
_COMPOUND = re.compile(r"\.\d+\.\d|(?<!\w)\d+(?:\.\d+)?(?:(?![eE]\d)[^\W\d_]+\d|[kKMGB]\b)")
_WORD = r"[^\W\d][\w./@-]{0,60}+"
# A name with its value, as in `loss: 1.17`, `loss=1.17`, `"loss": 1.17` or `val loss (mean) 1.17`.
# A value that is no number is matched too, or the loss before a `nan` would be taken for the last.
_METRIC = re.compile(
    rf"""(?<![\w./@-])(?P<name>{_WORD}(?:\ {_WORD}){{0,3}}?)(?:\ ?\([^()\n]{{0,20}}\))?["']?
    (?:[ \t]*+(?P<sign>[:=|])[ \t]*+|[ \t]++)["'$]?
    (?P<value>[-+]?\.?\d(?:[^\s,;|"'}})\]]|,(?=\d))*|(?i:[-+]?(?:nan|inf|infinity)|none|null|n/a)\b)""",
    re.VERBOSE,
)
_MOST_NAMED = 8


class Ambiguous(ValueError):
    """The output has numbers, and only the user can say which of them is the score."""


def read_score(output: str, metric: str | None = None, *, first: bool = False) -> Reading:
    """The last value of `metric`, or else the one number on the last line.

    A guess could optimise the wrong number all night. So the `first` score of a run must also have no rival
    on an earlier line. After that, the last line is known to be the score, whatever else gets printed.
    """
    lines = uncoloured(output).replace("−", "-").strip().splitlines() or [""]
    if metric:
        return _named(lines, metric)
    score = _only_number(lines[-1])
    plain = re.fullmatch(r"(?i)\W*(score\W+)?[\d.,_e+-]+\W*", lines[-1])
    if first and not plain:
        last = {found["name"] for found in _METRIC.finditer(lines[-1])}
        rivals = {found["name"] for line in lines[:-1] for found in _METRIC.finditer(line) if _leads(found)}
        if len(last) > 1 or rivals - last or (last and len(_NUMBER.findall(lines[-1])) > 1):
            raise Ambiguous(
                f"its output has no one number that is plainly the score; {_choices(_metrics(lines))}"
            )
    if score is None:
        raise ValueError(f"its last line must hold exactly one number, but is {brief(lines[-1])!r}")
    return score


def _named(lines: list[str], metric: str) -> Reading:
    metrics, wanted = _metrics(lines), metric.strip(" :=").casefold()
    names = [name for name in metrics if name.casefold() == wanted]
    names = names or [name for name in metrics if name.casefold().endswith(f" {wanted}")]
    if len(names) != 1:
        lack = f"it prints {'more than one' if names else 'no'} number named {metric!r}"
        raise Ambiguous(f"{lack}; {_choices(metrics)}") if metrics else ValueError(lack)
    found = metrics[names[0]]
    label, rest = found.string[found.start() : found.start("value")], found.string[found.end() :]
    if (score := _only_number(found["value"], label, rest)) is None:
        raise ValueError(f"its {metric} must be exactly one number, but is {brief(found['value'])!r}")
    return score


def _metrics(lines: list[str]) -> dict[str, re.Match[str]]:
    """The last value of each name."""
    return {found["name"]: found for line in lines for found in _METRIC.finditer(line)}


def _leads(found: re.Match[str]) -> bool:
    """Whether it is given as a result, unlike the number in "Loaded 200 examples"."""
    return bool(found["sign"]) or len(found.string[found.end() :].strip()) <= len("sec")


def _choices(metrics: Iterable[str]) -> str:
    flags = [f"--metric {shlex.quote(name)}" for name in list(metrics)[-_MOST_NAMED:]]
    return f"name it with {' or '.join(flags)}"


def _only_number(text: str, before: str = "", after: str = "") -> Reading | None:
    """Its unit may also be in what stands `before` or `after` the text."""
    found = list(_NUMBER.finditer(text))
    if len(found) != 1 or _COMPOUND.search(text):
        return None
    number, (start, end) = float(found[0][0].replace(",", "")), found[0].span()
    return (
        Reading(number, unit_of(before + text[:start], text[end:] + after)) if math.isfinite(number) else None
    )
