"""Markdown in which text from users, models and tools stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from loopwarden.text import brief, cut, printable

_MARKUP = re.compile(r"[\\`*\[\]<>|~&!#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.I)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [titles, ["---"] * len(titles), *([inline(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def inline(value: object, limit: int = 200) -> str:
    """One line in which nothing is markup or a link."""
    return _MARKUP.sub(r"\\\g<0>", brief(str(value), limit))


def block(text: str) -> str:
    text = printable(cut(text.strip("\n"), 4000))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def more(number: int) -> list[str]:
    return [f"And {number:,} more."] if number > 0 else []
