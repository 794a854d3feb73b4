"""Whether an attempt beats the best version, when the score is the mean over some examples. No I/O is here.

The terms are those of noise.py: any score can count against an attempt, and only fresh pairs can count for
it. But a pass over the examples says far more than its mean does, and that saves passes in two ways:

- Two passes of one version differ in each example, so they give the noise that a mean needs eight for.
- Each example is compared with the best version's score on that example, so hard and easy ones cancel out.
  Part of a pass is then enough to show that the rest cannot make it a winner.
"""

from __future__ import annotations

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from statistics import fmean
from typing import TypeVar

from loopwarden.optimise.noise import TURNS, Comparison, Rule, Version

T = TypeVar("T")
Parts = Sequence[float | None]
"""A score for each example. None for one that was not scored."""
Passing = Generator[Version, Parts | None, T]
"""As `Measuring`, but it is sent a whole pass."""

# benchmarks/examples.py shows what these numbers give. They were chosen on other seeds than it reports.
_BATCHES = 10
_LEAST_BATCH = 10
_MOST_AT_START = 5  # passes
_ENOUGH_FREEDOM = 10
_MOST_PAIRS = 4
_REPEATS = 12  # the latest, which give the noise
# The rest are in standard errors.
_PROMISING = 0.8  # a pass that leads the best version by this much earns another
_UNLIKELY = 2.6  # the rest of a pass will not make up this much
_SPREAD = 2.0  # for 95%; a gain must pass it
_TOGETHER = 4.0  # by this much more than expected, the means vary only if the examples move together


@dataclass(frozen=True)
class Pairing:
    """What the passes so far say of one version, and of the noise."""

    means: list[float]
    passes: int = 1
    repeats: list[list[float]] = field(default_factory=list)
    """How each of the latest passes differed from the earlier ones of its version: how far the mean moved,
    how far it would be expected to if each example has noise of its own, and on about how many examples
    that rests."""

    @property
    def score(self) -> float:
        return mean(self.means)

    @property
    def spread(self) -> float | None:
        """How far `score` may be from the truth."""
        return _SPREAD * self.error(1 / self.passes) or None

    def repeated(self, parts: Parts) -> Pairing:
        size, passes = len(self.means), self.passes + 1
        moves = [(new or 0.0) - old for new, old in zip(parts, self.means, strict=True)]
        length, scale = math.hypot(*moves), size * math.sqrt(passes / self.passes)
        freedom = 1 / math.fsum((move / length) ** 4 for move in moves) if length else 0.0
        repeat = [math.fsum(moves) / scale, length / scale, freedom]
        means = [old + move / passes for old, move in zip(self.means, moves, strict=True)]
        return Pairing(means, passes, [*self.repeats, repeat][-_REPEATS:])

    def noise(self) -> tuple[float, float]:
        """The standard deviation of one pass's mean, and the degrees of freedom of that estimate."""
        if not (count := len(self.repeats)):
            return 0.0, 0.0
        gaps, deviations, freedoms = zip(*self.repeats, strict=True)
        seen, expected = (math.hypot(*each) / math.sqrt(count) for each in (gaps, deviations))
        if seen > expected * math.sqrt(1 + _TOGETHER * math.sqrt(2 / count)):
            return seen, count  # the examples move together, as timings on a busy machine do
        return expected, sum(freedoms)

    def error(self, variances: float) -> float:
        """That of an estimate with this many times one pass's variance, widened about as Student's t is."""
        deviation, freedom = self.noise()
        return deviation and deviation * math.sqrt(variances) * (1 + 2 / freedom)


@dataclass(frozen=True)
class PairedRule:
    rule: Rule
    """It gives the direction, the least gain and the number of repeats."""

    def calibrate(self, first: Parts) -> Passing[Pairing]:
        """Find out how noisy the score is, by taking more passes of the best version."""
        best = Pairing(_scored(first))
        for _ in range(1, 1 if self.rule.repeats == 1 else _MOST_AT_START):
            if best.noise()[1] < _ENOUGH_FREEDOM and (parts := (yield "best")):
                best = best.repeated(parts)
        return best

    def race(self, best: Pairing, seed: int) -> Generator[list[int], list[float], Parts]:
        """An attempt's first pass, which ends early if it plainly loses. It yields the examples to score."""
        size = len(best.means)
        parts: list[float | None] = [None] * size
        order, step = random.Random(seed).sample(range(size), size), max(_LEAST_BATCH, size // _BATCHES)
        for start in range(0, size, step):
            batch = order[start : start + step]
            for example, score in zip(batch, (yield batch), strict=True):
                parts[example] = score
            lead, doubt = self._lead(parts, best)
            if lead + _UNLIKELY * doubt < self._bar(best):
                break
        return parts

    def compare(self, first: Parts, best: Pairing) -> Passing[Comparison[Pairing]]:
        """Judge an attempt whose first pass, or part of one, is `first`."""
        rule, (lead, doubt) = self.rule, self._lead(first, best)
        if None in first or (lead <= self._bar(best) and not self._is_enough(lead, best)):
            score = mean(_scored(first)) if None not in first else mean([rule.without(-lead, best.score)])
            return self._result(False, score, lead, math.hypot(doubt, best.error(1 + 1 / best.passes)), best)
        attempt = Pairing(_scored(first), repeats=best.repeats)
        if rule.repeats == 1:
            return self._result(True, attempt.score, lead, 0.0, attempt)
        fresh: dict[Version, list[float]] = {"attempt": [], "best": []}
        for version in islice(cycle(TURNS), 2 * (rule.repeats or _MOST_PAIRS)):
            parts = yield version
            fresh[version].append(mean(_scored(parts)) if parts else best.score)
            if parts and version == "best":
                best = best.repeated(parts)
                attempt = replace(attempt, repeats=best.repeats)
            elif parts:
                attempt = attempt.repeated(parts)
                best = replace(best, repeats=attempt.repeats)
            score, pairs = mean(fresh["attempt"]), len(fresh["best"])
            lead = rule.gain(score, best.score)
            error = best.error(1 / len(fresh["attempt"]) + 1 / best.passes)
            if lead < self._bar(best):
                break
            if pairs == len(fresh["attempt"]) >= (rule.repeats or 1):
                # A slow spell in the best version's turn is no gain, so its earlier passes count too.
                gain, doubt = rule.gain(score, mean(fresh["best"])), best.error(2 / pairs)
                if gain > _SPREAD * doubt and lead > _SPREAD * error and gain >= rule.least_gain(best.score):
                    return self._result(True, score, gain, doubt, attempt)
        return self._result(False, score, lead, error, best)

    def _is_enough(self, lead: float, best: Pairing) -> bool:
        """An exact gain may be just the least one that is worth keeping."""
        return lead > 0 and lead == self.rule.least_gain(best.score)

    def _bar(self, best: Pairing) -> float:
        """The lead that a whole pass needs if the attempt is to be measured again."""
        error = best.error(1 + 1 / best.passes)
        # With `repeats`, the user wants small gains found, so only a plain loss is spared them.
        bar = -_UNLIKELY * error if self.rule.repeats else _PROMISING * error
        least = self.rule.least_gain(best.score)
        return max(bar, least - _PROMISING * error) if least else bar

    def _lead(self, parts: Parts, best: Pairing) -> tuple[float, float]:
        """The mean gain on the examples that are scored, and the standard error that the others leave."""
        pairs = [(new, old) for new, old in zip(parts, best.means, strict=True) if new is not None]
        new_scores, old_scores = zip(*pairs, strict=True)
        moves, size = [new - old for new, old in pairs], len(best.means)
        # The gain may lie in a few examples that are yet to come, so one as large as any is assumed.
        middle, widest = fmean(moves), max(*new_scores, *best.means) - min(*new_scores, *best.means)
        deviation = math.hypot(widest, *(move - middle for move in moves)) / math.sqrt(len(moves))
        return self.rule.gain(mean(new_scores), mean(old_scores)), deviation * math.sqrt(
            1 / len(moves) - 1 / size
        )

    def _result(
        self, kept: bool, score: float, gain: float, error: float, best: Pairing
    ) -> Comparison[Pairing]:
        spread = _SPREAD * error
        if spread:  # an estimate has no more digits than are known
            score = round(score, 2 - math.floor(math.log10(spread)))
        within_noise = not kept and self.rule.is_within_noise(gain, spread, best.score)
        return Comparison(kept, score, gain, spread or None, within_noise, best)


def mean(scores: Sequence[float]) -> float:
    """Rounded, so that the order of a sum can never make a gain."""
    return float(f"{fmean(scores):.13g}")


def _scored(parts: Parts) -> list[float]:
    return [score for score in parts if score is not None]
