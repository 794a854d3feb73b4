"""Noticing that a job has produced the same version, or the same failure, as before."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field

from loopwarden.controller import Context
from loopwarden.guards import Verdict
from loopwarden.guards.stuck import GRACE
from loopwarden.text import brief
from loopwarden.workspace.record import Attempt

_REMEMBERED = 200
# What differs between two runs of one failing check: times of day, addresses, temporary names, durations.
_NOISE = re.compile(r"\d+:\d\d:\d\d\S*|0x[0-9a-f]{9,}|/tmp/\S+")
_DURATION = re.compile(r"\d+(?:\.\d+)? ?(?:[mµn]?s|sec\w*)\b")
_COMPLAINT = re.compile(r"assert|expect|exceed|limit|must|slow|target|\s[<>]=?\s", re.I)


def gist(output: str) -> str:
    """A failure without its noise. A duration that the check complains of is no noise: it may be falling."""
    lines = _NOISE.sub("", output).splitlines()
    return "\n".join(line if _COMPLAINT.search(line) else _DURATION.sub("", line) for line in lines)


def _ending(attempt: Attempt | None) -> str:
    """A check's last lines usually sum it up."""
    return brief("\n".join(attempt.output.strip().splitlines()[-2:]) if attempt else "", 300)


@dataclass
class Streak:
    """The steps, in a row, that produced only what had been seen before."""

    seen: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)

    def observe(self, thing: str, step: int) -> None:
        digest = hashlib.sha256(thing.encode()).hexdigest()[:12]
        if digest in self.seen:
            self.steps = [*self.steps[-_REMEMBERED:], step]
        else:
            self.seen, self.steps = [*self.seen[-_REMEMBERED:], digest], []


@dataclass
class Circles:
    states: Streak = field(default_factory=Streak)
    """Of the versions within an attempt."""
    versions: Streak = field(default_factory=Streak)
    failures: Streak = field(default_factory=Streak)
    paced: bool = False
    """Different ideas often fail in the same way. So where patience counts them, only it may stop the run."""

    def add(self, attempt: Attempt, step: int, *, optimising: bool, paced: bool) -> None:
        self.paced = paced
        failed = attempt.passed is False or (optimising and attempt.score is None)
        if attempt.baseline:
            self.versions = Streak()
        if failed and not (attempt.baseline or attempt.new_work):
            self.failures.observe(gist(attempt.output), step)
        else:
            self.failures = Streak()
        if optimising:
            self.versions.observe(attempt.tree, step)
            self.states = Streak()  # the next attempt may rightly retrace the steps of one that we undid

    def guard(self, ctx: Context, threshold: int, latest: Attempt | None) -> None:
        """Nudge the worker or stop the run, if this step has made a streak long enough."""
        again = "only put the files back as they had been before."
        failure = f"attempts failed as an earlier one had: {_ending(latest)}"
        for name, steps, what, may_stop in (
            ("repeated_state", self.states.steps, f"changes {again}", True),
            ("repeated_state", self.versions.steps, f"attempts {again}", True),
            ("same_failure", self.failures.steps, failure, not self.paced),
        ):
            if steps[-1:] == [ctx.cycle] and len(steps) + 1 >= threshold:
                stop = may_stop and len(steps) + 1 >= threshold + GRACE
                ctx.flag(
                    name, Verdict.STOP if stop else Verdict.NUDGE, f"The last {len(steps)} {what}", steps
                )
