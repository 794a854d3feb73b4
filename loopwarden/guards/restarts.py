"""Spotting a job that is started again and again, and fails the same way under each new id."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwarden.guards.fingerprint import Gist, steady

_TOKEN = re.compile(r"[^\W_]+")
_COMPARED = 24  # words of a result: few enough to lie within its opening, however long the id


class PastCall(NamedTuple):
    gist: Gist
    progress: bool


class _Job(NamedTuple):
    """A call whose result gave an id, and the calls after it that passed the id back."""

    start: Gist
    ids: frozenset[str]
    calls: frozenset[tuple[str, ...]]
    """Without the ids."""
    last: Gist
    last_ago: int

    def repeats(self, other: _Job) -> bool:
        ours, theirs = (_TOKEN.findall(steady(job.last.opening))[:_COMPARED] for job in (self, other))
        return (
            (self.start.call, self.calls, len(ours)) == (other.start.call, other.calls, len(theirs))
            and self.ids != other.ids
            and all(a == b or (a in self.ids and b in other.ids) for a, b in zip(ours, theirs, strict=True))
        )


def failed_restarts(steps: Sequence[PastCall]) -> tuple[int, ...]:
    """The ends of the jobs that were like the one that failed at `steps[0]`, with no progress between."""
    jobs = _jobs(steps)
    if not (latest := next(jobs, None)) or latest.last_ago:
        return ()
    found = [0]
    for job in jobs:
        if not job.repeats(latest):
            break
        found.append(job.last_ago)
    return tuple(found)


def _jobs(steps: Sequence[PastCall]) -> Iterator[_Job]:
    """The latest jobs, back to the first progress that is no part of one."""
    since: list[tuple[int, PastCall, frozenset[str]]] = []
    passed: set[str] = set()
    for ago, step in enumerate(steps):
        named = _ids(" ".join(step.gist.lines.values()))
        ids = (_ids(step.gist.opening) - named) & passed
        if ids:
            own = [(at, later) for at, later, theirs in since if theirs & ids]
            if any(later.progress for _, later, theirs in since if not theirs & ids):
                return
            calls = frozenset(_without(ids, later.gist) for _, later in own)
            yield _Job(step.gist, ids, calls, own[0][1].gist, own[0][0])
            since, passed = [], set()
        elif step.progress and not named:
            return
        else:
            since.append((ago, step, named))
            passed |= named


def _ids(text: str) -> frozenset[str]:
    return frozenset(token for token in _TOKEN.findall(text) if not token.isalpha())


def _without(ids: frozenset[str], gist: Gist) -> tuple[str, ...]:
    return gist.tool, *(token for token in _TOKEN.findall(" ".join(gist.lines.values())) if token not in ids)
