"""Whether a candidate replaces the best one, and whether the work is done.

A noisy score needs more measurements than the first. So a judgement is a generator: it yields the version
that it wants measured next, and is sent the measurement. Whoever drives it does the I/O, and after a crash
can feed it from a record.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.optimise.noise import Comparison, Noise, Rule, Version, decimal_median
from loopwarden.optimise.paired import PairedRule, Pairing
from loopwarden.settings import Settings

_IDLE_ATTEMPTS = 2
"""So many in a row that change nothing are how a worker says that it has nothing more to try."""
FRESH_START = 4
"""After so many attempts that mend no more tests, a worker starts afresh from the best version."""
PATIENCE = 8
"""After so many it stops, unless the user says otherwise."""


@dataclass(frozen=True, kw_only=True)
class Verdict(Measurement):
    """What became of a candidate. A `baseline` is no candidate, but the version to beat."""

    kept: bool
    best: float | None
    """The best score after this verdict."""
    baseline: bool = False
    gain: float | None = None
    """How much better it is than the best version, in the score's units. Negative if it is worse."""
    spread: float | None = None
    """How far noise could have moved `gain` either way, or a baseline's score. None for an exact score."""
    within_noise: bool = False
    """The measurements cannot tell it from the best version."""
    measurements: int = 1
    """How often the score was taken for this verdict, the best version's turns included."""
    noise: Noise | None = None
    """What is known of the score's noise after this verdict, if it added to that."""
    pairing: Pairing | None = None
    """The same for a score that has parts."""
    best_then: float | None = None
    """What the best version scored at the time, which `gain` is counted from. None for an exact score."""
    tied: bool = False
    """It is kept for being the later version, and not for being better."""
    holdout: float | None = None
    """The second score of a version that is kept."""

    @property
    def too_small(self) -> bool:
        """It is better, but by less than the least gain that is worth keeping."""
        return not (self.kept or self.within_noise) and (self.gain or 0) > 0


Judging = Generator[Version, Measurement, Verdict]


@dataclass
class Standing:
    """What the verdicts so far add up to."""

    start: float | None = None
    best: float | None = None
    spread: float | None = None
    """That of the best version's verdict, which says how many digits of a score mean anything."""
    noise: Noise = field(default_factory=Noise)
    pairing: Pairing | None = None
    attempts: int = 0
    gains: int = 0
    fruitless: int = 0
    """The attempts in a row that were not kept."""
    idle: int = 0
    """The attempts in a row that changed nothing, though there was a score to beat."""
    moved_by_edits: bool = False
    """Whether a later baseline has changed the best score."""
    leader: Measurement | None = None
    """The best version's check and tests."""
    passed_at_start: bool | None = None
    tests_at_start: Tally | None = None
    holdout: tuple[float | None, float | None] | None = None
    """The second score, at the start and of the best version."""

    @property
    def tests(self) -> Tally | None:
        """The best version's. If there are any, they rank the versions until one has a score."""
        return self.leader.tests if self.leader else None

    @property
    def is_ranked_by_tests(self) -> bool:
        return self.best is None and self.tests is not None

    def add(self, verdict: Verdict, *, idle: bool = False) -> None:
        if self.leader is None and verdict.baseline:
            self.passed_at_start, self.tests_at_start = verdict.passed, verdict.tests
        if verdict.holdout is not None or (self.holdout and verdict.kept):
            first = self.holdout[0] if self.holdout else verdict.holdout if self.best is None else None
            self.holdout = first, verdict.holdout
        if verdict.kept or verdict.baseline:
            self.leader, self.spread = Measurement(verdict.passed, tests=verdict.tests), verdict.spread
        if self.best is None and self.start is None:
            self.start = verdict.best
        elif verdict.baseline:
            self.moved_by_edits |= verdict.best != self.best
        elif verdict.kept and self.best is not None:
            self.gains += 1
        self.idle = self.idle + 1 if idle and self.best is not None and not verdict.baseline else 0
        self.fruitless = 0 if (verdict.kept and not verdict.tied) or verdict.baseline else self.fruitless + 1
        self.attempts += not verdict.baseline
        self.best = verdict.best
        self.noise = verdict.noise or (Noise() if verdict.baseline else self.noise)
        self.pairing = verdict.pairing or (None if verdict.baseline else self.pairing)


@dataclass(frozen=True)
class Acceptance:
    rule: Rule | None = None
    """How scores are compared. With none, the first candidate that passes is the last."""
    target: float | None = None
    patience: int | None = None

    @classmethod
    def of(cls, options: Settings) -> Acceptance:
        """Scores are compared if the settings give a direction."""
        is_scored = options.maximize or options.minimize
        rule = Rule(options.maximize, options.repeats, options.min_gain) if is_scored else None
        return cls(rule, None if options.target is None else float(options.target), options.patience)

    def baseline(self, first: Measurement) -> Judging:
        """Make this the version to beat, and find out how noisy its score is."""
        verdict = Verdict(first.passed, None, first.output, first.tests, kept=False, best=None, baseline=True)
        if self.rule is None or first.score is None:
            return verdict
        if first.parts:
            pairing, taken = yield from _feeding(PairedRule(self.rule).calibrate(first.parts), first)
            verdict = replace(verdict, score=pairing.score, spread=pairing.spread, pairing=pairing)
        else:
            noise, taken = yield from _feeding(self.rule.calibrate(first.score, Noise()), first)
            verdict = replace(verdict, score=decimal_median(noise.recent), spread=noise.spread, noise=noise)
        return replace(verdict, kept=True, best=verdict.score, measurements=taken)

    def judge(self, first: Measurement, standing: Standing) -> Judging:
        """The verdict on a candidate whose first measurement is `first`."""
        rule, best = self.rule, standing.best
        verdict = Verdict(first.passed, first.score, first.output, first.tests, kept=False, best=best)
        if rule is None or first.score is None:
            return self.unscored(verdict, standing)
        if best is None and first.parts:
            return replace((yield from self.baseline(first)), baseline=False, spread=None)
        if best is None:
            return replace(verdict, kept=True, best=first.score)
        comparing: Generator[Version, Any, Comparison[Any]]
        if pairing := first.parts and standing.pairing:
            comparing = PairedRule(rule).compare(first.parts or [], pairing)
        else:
            comparing = rule.compare(first.score, best, standing.noise)
        found, taken = yield from _feeding(comparing, first)
        if isinstance(found, Measurement):
            output = f"It passed once, but not when it was measured again.\n{found.output}"
            return Verdict(found.passed, None, output, found.tests, kept=False, best=best, measurements=taken)
        return replace(
            verdict,
            score=found.score,
            kept=found.kept,
            best=found.score if found.kept else best,
            gain=found.gain,
            spread=found.spread,
            within_noise=found.within_noise,
            measurements=taken,
            noise=None if pairing else found.noise,
            pairing=found.noise if pairing else None,
            best_then=rule.without(found.gain, found.score) if found.spread else None,
        )

    def unscored(self, verdict: Verdict, standing: Standing) -> Verdict:
        """Until a version has a score, the best is the latest of those that pass the most tests."""
        leader = standing.leader or Measurement(False)
        if standing.best is not None or verdict.passed is None:
            return replace(verdict, kept=self.rule is None)
        lost, lost_before = (each.tests.lost if each.tests else 0 for each in (verdict, leader))
        kept = (*verdict.progress, -lost) >= (*leader.progress, -lost_before)
        if self.rule is None:
            kept |= verdict.passed or not standing.tests
        return replace(verdict, kept=kept, tied=kept and verdict.progress <= leader.progress)

    def is_done(self, latest: Verdict, standing: Standing) -> bool:
        if self.rule is None:
            return latest.passed is not False
        if self.target is None or standing.best is None:
            return False
        return self.rule.gain(standing.best, self.target) >= 0

    def is_a_loss(self, baseline: Verdict, standing: Standing) -> bool:
        """Whether a new baseline is plainly worse than the best version that it replaces."""
        if self.rule is None or standing.best is None:
            return False
        noise = baseline.noise or Noise()
        return baseline.score is None or self.rule.clearly_worse(baseline.score, standing.best, noise)

    def is_out_of_patience(self, standing: Standing) -> bool:
        patience = self.patience or (PATIENCE if standing.is_ranked_by_tests else None)
        return patience is not None and standing.fruitless >= patience

    def needs_a_fresh_start(self, standing: Standing) -> bool:
        return standing.is_ranked_by_tests and standing.fruitless > 0 and not standing.fruitless % FRESH_START

    def is_out_of_ideas(self, standing: Standing) -> bool:
        return standing.idle >= _IDLE_ATTEMPTS


def _feeding(
    rule: Generator[Version, Any, Any], first: Measurement
) -> Generator[Version, Measurement, tuple[Any, int]]:
    """Send a rule the scores that it asks for, and count them with the first.

    It returns the rule's finding, or else the attempt's measurement that gave no score.
    """
    taken, score = 1, None
    try:
        while True:
            found, taken = (yield (version := rule.send(score))), taken + 1
            if found.score is None and version == "attempt":
                return found, taken
            score = found.parts if first.parts else found.score
    except StopIteration as end:
        return end.value, taken
