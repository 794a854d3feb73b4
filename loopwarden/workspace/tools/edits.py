"""Judging the model's edits: where one that failed came nearest, and whether one leaves code out."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

from loopwarden.text import brief
from loopwarden.tools import ToolError

_COMPARED = 200  # characters of a line, since the time to compare grows with the square
_LEAST_LOST_LINES = 3
_COMMENT = re.compile(r"#|//|/\*|\*|\{/\*|<!--|--|;|%|[\[(<]|\.\.\.|…")
_DOTS = re.compile(r"\.\.\.|…")
_HINT = re.compile(r"\b(rest|remain\w*|existing|previous|other|original|unchanged|same|omitted)\b", re.I)
_PHRASE = re.compile(
    r"\b(rest of|remaining|existing|previous|other|original)\b.*\b(unchanged|the same|as before|as is|here)\b"
    r"|^\W*(the )?rest of (the )?\w+\W*$|\bfor brevity\b|\bsame as before\b",
    re.I,
)


def refuse_placeholder(old: str, new: str) -> None:
    """Refuse text in which a remark such as "... rest of the code unchanged ..." stands for lost lines."""
    before, after = ([line.strip() for line in text.splitlines() if line.strip()] for text in (old, new))
    if len(before) - len(after) < _LEAST_LOST_LINES:
        return
    known = set(before)
    for line in after:
        is_remark = line not in known and len(line) < _COMPARED and _COMMENT.match(line)
        if is_remark and (_PHRASE.search(line) or (_DOTS.search(line) and _HINT.search(line))):
            raise ToolError(
                f"nothing was written: the line {brief(line)!r} seems to stand for text that you left out, "
                f"and {len(before):,} lines would become {len(after):,}. Give all of the text, or change "
                "only one part with edit_file. To delete the rest, leave that line out",
                "placeholder",
            )


def nearest(lines: Sequence[str], wanted: Sequence[str]) -> range:
    """The indexes of the `lines` that are most like those `wanted`. It is empty if none are alike."""
    have, want = ([" ".join(line[:_COMPARED].split()) for line in each] for each in (lines, wanted))
    places = defaultdict(list)
    for at, line in enumerate(have):
        places[line].append(at)
    # Each wanted line votes for the starts that would put it in place. A common line says little.
    votes: Counter[int] = Counter()
    for offset, line in enumerate(want[:200]):
        for at in places.get(line, [])[:100]:
            votes[at - offset] += len(line) * 100 // len(places[line])
    if not +votes:
        longest = max(want, key=len)
        if not longest or (alike := _most_alike(longest, list(places))) is None:
            return range(0)
        votes[places[alike][0] - want.index(longest)] = 1
    start = votes.most_common(1)[0][0]
    return range(max(start, 0), min(start + len(want), len(have)))


def _most_alike(line: str, others: Sequence[str]) -> str | None:
    """Only the lines that share the most words with it are compared closely."""
    words = set(re.findall(r"\w+", line.lower()))
    likely = heapq.nlargest(
        100, others, lambda other: len(words.intersection(re.findall(r"\w+", other.lower())))
    )
    ratio, best = max((SequenceMatcher(None, line, other, autojunk=False).ratio(), other) for other in likely)
    return best if ratio >= 0.5 else None
