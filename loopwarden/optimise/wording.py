"""Scores and verdicts in words, for the worker and for the report."""

from __future__ import annotations

import math

from loopwarden.optimise.acceptance import Acceptance, Standing, Verdict
from loopwarden.optimise.noise import Noise
from loopwarden.text import counted


def show_score(score: float | None) -> str:
    """As its command printed it. A raw float, such as a timer's, is rounded to about six digits."""
    if score is None:
        return "none"
    if float(text := f"{score:.12g}") == score:
        return text
    return f"{score:.0f}" if 1e5 <= abs(score) < 1e16 else f"{score:.6g}"


def show_gain(attempt: Verdict) -> str:
    """Such as "+0.52 ± 0.11" or "-0.02 ± 0.3, within noise". It is "" if there was nothing to compare."""
    if attempt.gain is None:
        return ""
    gain = show_estimate(attempt.gain, attempt.spread)
    signed = gain if gain.startswith("-") else f"+{gain}"
    return f"{signed}, within noise" if attempt.within_noise else signed


def show_best_then(attempt: Verdict) -> str:
    """The score that a noisy gain is counted from, or ""."""
    return "" if attempt.best_then is None else rounded(attempt.best_then, attempt.spread)


def show_estimate(value: float, spread: float | None) -> str:
    """Such as "0.52 ± 0.11"."""
    return rounded(value, spread) + (f" ± {rounded(spread, spread)}" if spread else "")


def rounded(value: float | None, spread: float | None) -> str:
    """To the place of the spread's second digit."""
    if value is None or not spread or not math.isfinite(spread):
        return show_score(value)
    return show_score(round(value, 1 - math.floor(math.log10(spread))) + 0.0)


def show_measured(base: Verdict) -> str:
    """A baseline's score, with its spread if it has one."""
    return "none" if base.score is None else show_estimate(base.score, base.spread)


def noisiness(noise: Noise) -> str:
    deviation = show_score(float(f"{noise.deviation():.2g}"))
    return (
        f"The score is noisy: its standard deviation is about {deviation}. "
        "A gain is kept only if fresh measurements confirm it."
    )


def exhaustion(acceptance: Acceptance, so_far: Standing) -> str:
    """Why a run should stop trying, with what it has achieved. It is "" if it should go on."""
    if acceptance.is_out_of_patience(so_far):
        last = "attempt" if so_far.fruitless == 1 else f"{so_far.fruitless} attempts"
        best = "gave no score" if acceptance.rule else "failed the check"
        best = "mended no more tests" if so_far.is_ranked_by_tests else best
        best = best if so_far.best is None else f"did not beat {rounded(so_far.best, so_far.spread)}"
        why = f"the last {last} {best}"
    elif acceptance.is_out_of_ideas(so_far):
        why = "the model has nothing more to try"
    else:
        return ""
    return "; ".join(filter(None, [why, _gains(so_far)]))


def _gains(so_far: Standing) -> str:
    """What the run has achieved. It is "" if there was no score to start from."""
    if so_far.start is None:
        return ""
    attempts = counted(so_far.attempts, "attempt")
    if not so_far.gains:
        return f"no gain in {attempts}"
    start, best = (rounded(each, so_far.spread) for each in (so_far.start, so_far.best))
    scores = f"the score went from {start} to {best}"
    edits = ", with your edits" if so_far.moved_by_edits else ""
    return f"{counted(so_far.gains, 'gain')} in {attempts}: {scores}{edits}"


def of_the_score(standing: Standing) -> str:
    """A holdout comes first, since the search flatters the score that it goes by."""
    words = f"the score {_went(standing.start, standing.best, standing.spread)}"
    words += ", with your edits" if standing.moved_by_edits else ""
    if standing.holdout and standing.holdout[1] is None:
        words += ", but the best version has no score on the holdout"
    elif standing.holdout:
        words = f"the holdout {_went(*standing.holdout)}, and {words}"
    return f"{counted(standing.gains, 'gain') if standing.gains else 'No gain'}: {words}"


def _went(first: float | None, last: float | None, spread: float | None = None) -> str:
    start, end = rounded(first, spread), rounded(last, spread)
    return f"stayed at {end}" if start == end else f"went from {start} to {end}"
