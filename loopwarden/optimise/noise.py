"""Whether an attempt beats the best version, when the score may be noisy. There is no I/O here.

The rule is a generator: it yields the version that it wants measured next, and is sent the score. So the
job can feed it from the record after a crash, and the simulation runs the very same code.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import cycle, islice, pairwise
from statistics import median, median_high, median_low
from typing import Generic, Literal, TypeVar

from loopwarden.amounts import MONEY

T = TypeVar("T")
Version = Literal["best", "attempt"]
Measuring = Generator[Version, float | None, T]
"""Only the best version may give no score. An attempt that gives none has failed, whatever the rule says."""

# benchmarks/noise.py shows what these numbers give. They were chosen on other seeds than it reports.
_EXACT_AFTER = 5  # equal scores
_AT_START = 8  # measurements of a noisy score
_MOST_PAIRS = 10
_RECENT = 9  # scores that give the best version's level
_GAPS = 90  # differences that give the noise
_STALE_AFTER = 2  # attempts in a row that told nothing of the level
_RESCALING = 1.5  # a score that has changed by this factor has other noise too
# The rest are in standard deviations of one measurement.
_FAR = 2.5  # a score this far from the level is an outlier, or of a version that really differs
_CROWDED = 0.25  # noise hardly ever puts two thirds of the recent scores this close together
_HALFWAY = 1.5  # between no gain and the gain of three deviations that the rule is to find
_WINNING = 0.6  # a pair counts for the attempt if it wins by more than this
_KEEP_AT = 2.0
_DROP_AT = -1.0
_SPREAD = 2.2  # for 95%, given that the deviation is itself an estimate
_CERTAIN = 1.2  # spreads, which a gain must pass when the number of pairs is fixed

# This order cancels a steady drift, and needs one change of the folder for each pair.
TURNS: tuple[Version, ...] = ("attempt", "best", "best", "attempt")


@dataclass(frozen=True)
class Noise:
    """What the measurements so far say of the score."""

    gaps: list[float] = field(default_factory=list)
    """Differences between scores of one version, taken close together so that drift is no part of them."""
    recent: list[float] = field(default_factory=list)
    """The latest scores of the best version, and of attempts that were like it. Empty if not yet measured."""
    age: int = 0
    """The attempts since a score was last added to `recent`."""
    size: float = 0.0
    """How large the score was when its noise was last measured afresh."""

    @property
    def exact(self) -> bool:
        return bool(self.recent) and not any(self.gaps)

    @property
    def level(self) -> float:
        """What the best version would score now."""
        return median(self.recent)

    @property
    def step(self) -> float:
        """The least amount by which two scores have differed."""
        return min(filter(None, self.gaps), default=0.0)

    @property
    def spread(self) -> float | None:
        """How far the level may be from the truth."""
        return _SPREAD * self.deviation() * _error_of_median(len(self.recent)) or None

    @property
    def shrunk(self) -> bool:
        """Whether the recent scores are too close together for this much noise, as when a machine goes quiet.

        The gaps cannot show it, since an attempt that seems to be within the noise is measured only once.
        """
        scores, most = sorted(self.recent), _RECENT * 2 // 3
        if len(scores) < most:
            return False
        width = min(high - low for low, high in zip(scores, scores[most - 1 :], strict=False))
        steps = [self.step, *(high - low for low, high in pairwise(scores) if high > low)]
        # Scores with few digits are often equal, so they count as one step apart.
        return width + min(steps) < _CROWDED * self.deviation(*scores)

    def forgotten(self) -> Noise:
        """To be measured afresh. One gap stays, so that a score that was noisy is never taken for exact."""
        return Noise([self.step])

    def deviation(self, *others: float) -> float:
        """The standard deviation of one measurement, with the outliers left out by sigma clipping.

        A score with few digits has mostly gaps of zero, and yet one step of it can be noise. The scores of
        `others`, which are other versions, may show that its steps are finer than its gaps.
        """
        gaps = sorted(self.gaps) or [0.0]
        deviation = gaps[len(gaps) // 3] / 0.609  # a third of a normal distribution's gaps are below that
        for _ in range(2):
            usual = [gap for gap in gaps if gap <= 2.8 * deviation]
            deviation = math.hypot(*usual) / math.sqrt(2 * len(usual)) * 1.07  # for the tail that is cut
        steps = (abs(other - score) for other in others for score in self.recent if other != score)
        return max(deviation, min([self.step, *steps]) * 2 / 3)

    def repeated(self, scores: list[float]) -> Noise:
        """With the last of these scores of one version compared with those just before it."""
        return replace(self, gaps=[*self.gaps, *(abs(scores[-1] - other) for other in scores[-4:-1])])

    def seen(self, *scores: float) -> Noise:
        return replace(self, recent=[*self.recent, *scores][-_RECENT:], age=0) if scores else self


@dataclass(frozen=True)
class Comparison(Generic[T]):
    kept: bool
    score: float
    gain: float
    spread: float | None
    within_noise: bool
    noise: T
    """What is now known of the best version and its noise."""


@dataclass(frozen=True)
class Rule:
    maximize: bool
    repeats: int | None = None
    min_gain: str | None = None

    def gain(self, score: float, over: float) -> float:
        """Scores count as the decimals that were printed, so that 0.3 beats 0.2 by no less than 0.1."""
        gain = float(MONEY.subtract(Decimal(repr(score)), Decimal(repr(over))))
        return (gain if self.maximize else -gain) + 0.0  # never a negative zero

    def without(self, gain: float, score: float) -> float:
        """The score that `score` beats by `gain`."""
        return score - gain if self.maximize else score + gain

    def least_gain(self, best: float) -> float:
        least = Decimal((self.min_gain or "0").removesuffix("%"))
        if (self.min_gain or "").endswith("%"):
            least = MONEY.multiply(least, Decimal(repr(abs(best)))).scaleb(-2, MONEY)
        return float(least)

    def clearly_worse(self, score: float, best: float, noise: Noise) -> bool:
        """Whether one measurement is worse than the best by more than noise would explain."""
        return self.gain(score, best) < -_FAR * noise.deviation(score)

    def is_within_noise(self, gain: float, spread: float, best: float) -> bool:
        """Whether a gain that is not kept is neither plainly a loss, nor plainly too small."""
        return bool(spread) and not (gain < -spread or spread < gain < self.least_gain(best))

    def calibrate(self, first: float, noise: Noise) -> Measuring[Noise]:
        """Find out how noisy the score is, by measuring the best version again. `first` is its score."""
        scores = [first]
        for taken in range(1, 1 if self.repeats == 1 else _AT_START):
            if taken >= _EXACT_AFTER and not any(noise.gaps):
                break
            if (score := (yield "best")) is not None:
                scores.append(score)
                noise = noise.repeated(scores)
        return replace(noise, size=abs(median(scores))).seen(*scores)

    def compare(self, first: float, best: float, noise: Noise) -> Measuring[Comparison[Noise]]:
        """Judge an attempt whose first score is `first`."""
        if not noise.recent:
            noise = yield from self.calibrate(best, noise)
        elif noise.shrunk:
            noise = yield from self.calibrate(noise.level, noise.forgotten())
        if self.repeats == 1 or (noise.exact and not self.repeats):
            gain = self.gain(first, best)
            kept = gain > 0 and gain >= self.least_gain(best)
            if not (kept and self.repeats != 1 and (gap := (yield from self._find_gap(first, best)))):
                noise = replace(noise, recent=[first if kept else best])
                return Comparison(kept, first, gain, None, False, noise)
            noise = yield from self.calibrate(best, Noise([gap]))
        if noise.age >= _STALE_AFTER and self.clearly_worse(first, noise.level, noise):
            noise = yield from self._check_level(noise)
        test = _Test(self, first, replace(noise, age=noise.age + 1))
        for version in islice(cycle(TURNS), 2 * (self.repeats or _MOST_PAIRS)):
            if test.hopeless or (test.confirmed and not self.repeats):
                break
            test.add(version, (yield version))
        return test.result()

    def _find_gap(self, first: float, best: float) -> Measuring[float]:
        """By how much either version now differs from its earlier score, if it does.

        A score can look exact and not be, such as a pass rate that is still zero, or a timer with few digits.
        """
        for version, earlier in zip(TURNS, (first, best), strict=False):
            if (score := (yield version)) is not None and score != earlier:
                return abs(self.gain(score, earlier))
        return 0.0

    def _check_level(self, noise: Noise) -> Measuring[Noise]:
        """When attempt after attempt is much worse, it may be the machine that has got slower."""
        scores: list[float] = []
        while len(scores) < 2:  # one could be an outlier
            if (score := (yield "best")) is None:
                return noise
            if not self.clearly_worse(score, noise.level, noise):
                return noise.seen(score)
            scores.append(score)
        return replace(noise, recent=scores, age=0)


class _Test:
    """Wald's sequential test, with each measurement's evidence clipped as Huber proposed.

    Every score of the attempt can count against it. Only fresh pairs can count for it.
    """

    def __init__(self, rule: Rule, first: float, noise: Noise) -> None:
        self._rule, self._noise = rule, noise
        self._sign = 1 if rule.maximize else -1
        self._attempt = [first]
        self._best: list[float] = []
        self._deviation = noise.deviation(first)

    def add(self, version: Version, score: float | None) -> None:
        scores = self._best if version == "best" else self._attempt
        scores.append(self._noise.level if score is None else score)
        if score is not None:
            noise = self._noise.repeated(scores)
            self._noise = noise.seen(score) if version == "best" else noise
            self._deviation = self._noise.deviation(self._attempt[0])

    @property
    def hopeless(self) -> bool:
        if self._rule.repeats:  # the user wants small gains found, so only a plain loss is spared the repeats
            return len(self._attempt) > 1 and max(self._leads()) < -self._far
        deviation, least = self._deviation, self._least
        bar = max(_HALFWAY * deviation, least - deviation)
        # A score far below the level may be an outlier, so it takes two of them to drop an attempt.
        evidence = (
            _DROP_AT / 2 if lead < -self._far else _clip((lead - bar) / deviation, -_HALFWAY)
            for lead in self._leads()
        )
        return sum(evidence) <= _DROP_AT

    @property
    def confirmed(self) -> bool:
        if len(margins := self._margins(0)) < (self._rule.repeats or 1):
            return False
        gain, spread = self._estimate()
        if gain <= spread or gain < self._least:
            return False
        if self._rule.repeats:
            return gain > _CERTAIN * spread
        return sum(_clip(margin / self._deviation - _WINNING, -1) for margin in margins) >= _KEEP_AT

    def result(self) -> Comparison[Noise]:
        noise, kept, score = self._noise, self.confirmed, decimal_median(self._fresh)
        gaps, sizes = noise.gaps[-_GAPS:], sorted([abs(score), noise.size])
        if not kept:
            alike = (each for each in self._attempt if abs(each - noise.level) < self._far)
            noise = replace(noise, gaps=gaps).seen(*alike)
        elif sizes[1] > _RESCALING * sizes[0] and any(gaps):
            noise = noise.forgotten()
        else:
            noise = Noise(gaps, size=noise.size).seen(*self._attempt)
        gain, spread = self._estimate()
        within_noise = not kept and self._rule.is_within_noise(gain, spread, self._noise.level)
        return Comparison(kept, score, gain, spread or None, within_noise, noise)

    @property
    def _fresh(self) -> list[float]:
        """The attempt's scores without the first, which may have looked good only by luck."""
        return self._attempt[1:] or self._attempt

    @property
    def _far(self) -> float:
        return _FAR * self._deviation

    @property
    def _least(self) -> float:
        return self._rule.least_gain(self._noise.level)

    def _leads(self) -> list[float]:
        """By how much each score of the attempt beats the level."""
        return [self._sign * (score - self._noise.level) for score in self._attempt]

    def _margins(self, slack: float) -> list[float]:
        """By how much the attempt won each pair. A slow spell in the best version's turn is no gain, so that
        version counts as at most `slack` worse than its level."""
        pairs = zip(self._attempt[1:], self._best, self._leads()[1:], strict=False)
        return [min(self._rule.gain(score, best), lead + slack) for score, best, lead in pairs]

    def _estimate(self) -> tuple[float, float]:
        """The gain, and half the width of its 95% interval."""
        if margins := self._margins(self._far):
            gain, error = median(margins), math.sqrt(2) * _error_of_median(len(margins))
        else:
            gain = self._rule.gain(median(self._fresh), self._noise.level)
            error = math.hypot(_error_of_median(len(self._fresh)), _error_of_median(len(self._noise.recent)))
        return gain, _SPREAD * self._deviation * error


def decimal_median(scores: list[float]) -> float:
    """The median for a person to read: that of 0.1 and 0.2 is 0.15, not 0.15000000000000002."""
    middle = (Decimal(repr(pick(scores))) for pick in (median_low, median_high))
    return float(MONEY.divide(MONEY.add(*middle), 2))


def _clip(evidence: float, least: float) -> float:
    return max(least, min(evidence, 1.0))


def _error_of_median(count: int) -> float:
    """Its standard error, in deviations of one measurement. That of one or two is the mean's."""
    return (1.2 if count > 2 else 1.0) / math.sqrt(count)
