"""The report's account of what the judge found."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Standing
from loopwarden.optimise.search import Search
from loopwarden.optimise.wording import show_best_then, show_gain, show_measured, show_score
from loopwarden.report.markdown import block, inline, more, table
from loopwarden.text import brief, counted
from loopwarden.workspace.judge import doubts, outcomes
from loopwarden.workspace.record import Attempt, read
from loopwarden.workspace.versions.history import History
from loopwarden.workspace.wording import listed

Attempts = list[tuple[int, Attempt]]
"""Each with its step."""

_ROWS = 20
_BARS = "▁▂▃▄▅▆▇█"
_SUMMARY_LINES = 12


def tests(history: History, run: str) -> Iterator[str]:
    """`run` is how a command names the run."""
    attempts, judged = history.attempts, history.progress.judged
    if not (attempts and history.opened.until):
        return
    if len(counts := [each.tests.passing for _, each in attempts if each.tests]) > 1:
        shown = [f"{count:,}" for count in counts]
        if len(shown) > 16:
            shown[5:-10] = ["…"]
        trend = f" {_sparkline(counts)}" if len(set(counts)) > 1 else ""
        yield f"Passing, from the start on: {', '.join(shown)}.{trend}"
    elif not counts:
        yield (
            "The check gave no result for each test, so less is known: a missing test would not show. "
            "If it can write JUnit XML, name that with `--results`."
        )
    if (best := judged.standing.tests) and (best.lost or best.skipped):
        yield f"Skipped: {best.skipped:,}. Ran at the start, and now missing or skipped: {best.lost:,}."
    if best and best.failing:
        yield from ("These still fail:", block("\n".join(best.failing[:_ROWS])))
        yield from more(best.failed - len(best.failing[:_ROWS]))
    if judged.flaky:
        yield f"Flaky, as they both passed and failed with one version: {inline(listed(judged.flaky), 1000)}."
    if judged.altered:
        yield f"The result has changes to the tests or the check: {inline(listed(judged.altered), 1000)}."
    if judged.approved:
        yield f"This was accepted: {inline(doubts.what_is_wrong(judged.approved.doubt), 1000)}"
    if judged.protected or judged.denied:
        denied = inline(listed(judged.protected or judged.denied), 1000)
        yield f"You denied changes to these, so the result lacks them: {denied}."
    step, last = attempts[-1]
    if last.doubt:
        yield f"The last attempt did not count. {inline(doubts.what_is_wrong(last.doubt), 1000)}"
    if (last.kept_as or not (last.kept or last.baseline)) and judged.standing.best is None:
        yield "The result is the best version, and not the last one. This gets the last:"
        yield block(f"loopwarden restore {run} --snapshot {last.tree[:12]}")
    if last.failed_holdout is not None:
        yield from ("The holdout failed, and said:", block(last.failed_holdout))
    elif last.score is None and (said := last.output.strip().splitlines()[-_SUMMARY_LINES:]):
        yield from (
            f"The last check, at {f'step {step}' if step else 'the start'}, ended:",
            block("\n".join(said)),
        )


def overview(history: History, run: str) -> Iterator[str]:
    attempts, opened, progress = history.attempts, history.opened, history.progress
    if not attempts:
        return
    if opened.score:
        yield _best(attempts, progress.judged.standing, maximize=opened.maximize)
        best = show_score(attempts[-1][1].best)
        if progress.judged.standing.best is not None and not progress.judged.current:
            yield (
                "The folder holds later edits that have not been judged, so it may score differently. "
                f"For the version that scored {best}:"
            )
            yield block(f"loopwarden restore {run} --snapshot {progress.versions.best[:12]}")
        yield from _trend(attempts)
    yield from _table(attempts, checked=bool(opened.until), scored=bool(opened.score), said="The model said")
    if (last := attempts[-1][1]).best is None and last.output and not opened.until:
        yield from ("The score command said:", block(last.output))


def of_an_optimiser(store: Store, run_id: str) -> Iterator[str]:
    """The same for a run with no folder."""
    search = Search()
    attempts: Attempts = []
    for entry in store.events(run_id, kinds=[ev.Noted.kind]):
        search.apply(entry)
        if isinstance(note := read(entry.event), Attempt):
            attempts.append((entry.step if attempts else 0, note))
    if not (search.opened and attempts):
        return
    yield _best(attempts, search.standing, maximize=search.opened.maximize)
    if search.standing.holdout:
        yield "Trust the holdout more: the best candidate was chosen for its score, which flatters it."
    yield from _trend(attempts)
    yield from _table(attempts, checked=False, scored=True, said="Candidate")


def _best(attempts: Attempts, standing: Standing, *, maximize: bool) -> str:
    first, best = show_measured(attempts[0][1]), show_score(attempts[-1][1].best)
    better, tried = "Higher" if maximize else "Lower", counted(standing.attempts, "attempt")
    return f"**Best score: {best}.** At the start: {first}. {better} is better. It made {tried}."


def _trend(attempts: Attempts) -> Iterator[str]:
    if any(each.spread for _, each in attempts):
        yield (
            "The score is noisy, so a gain was kept only if fresh measurements confirmed it. "
            "Each ± is about a 95% interval. Scores can drift over the hours, so a gain is counted from "
            "what the best version scored at that time, in the column Against."
        )
    if len(scores := [each.score for _, each in attempts if each.score is not None]) > 1:
        low, high = show_score(min(scores)), show_score(max(scores))
        yield f"Each score in turn, on a scale of {low} to {high}: {_sparkline(scores)}"


def _table(attempts: Attempts, *, checked: bool, scored: bool, said: str) -> Iterator[str]:
    # Of many attempts, the start, the latest gains and the last few say the most.
    gains = [at for at, (_, each) in enumerate(attempts) if each.kept and not each.tied][-_ROWS // 2 :]
    latest = range(len(attempts))[-_ROWS // 2 if len(attempts) > _ROWS else 0 :]
    shown = [attempts[at] for at in sorted({0, *gains, *latest})]
    noisy = any(each.spread for _, each in attempts)
    counts_tests = any(each.tests for _, each in attempts)
    columns = {
        "Step": [step or "start" for step, _ in shown],
        "Check": checked and [outcomes.check(each) for _, each in shown],
        "Tests that pass": counts_tests and [outcomes.tests(each) for _, each in shown],
        "Score": scored and [show_score(each.score) for _, each in shown],
        "Against": noisy and [show_best_then(each) for _, each in shown],
        "Gain": noisy and [show_gain(each) for _, each in shown],
        "Verdict": (scored or counts_tests) and [_verdict(step, each) for step, each in shown],
        said: [brief(each.idea, 100) for _, each in shown],
    }
    filled = {title: cells for title, cells in columns.items() if cells}
    yield table(list(filled), zip(*filled.values(), strict=True))
    yield from more(len(attempts) - len(shown))


def _verdict(step: int, attempt: Attempt) -> str:
    if attempt.baseline:
        return "your edits" if step else "baseline"
    if not attempt.measurements:
        return "no change"
    if attempt.kept:
        return "no better" if attempt.tied and not attempt.passed else "kept"
    return "too small a gain" if attempt.too_small else "not kept"


def _sparkline(scores: Sequence[float]) -> str:
    low, high = min(scores), max(scores)
    points = scores[::-1][:: math.ceil(len(scores) / 60)][::-1]
    shares = ((point / 2 - low / 2) / (high / 2 - low / 2 or 1) for point in points)  # halved: no overflow
    return "".join(_BARS[round(share * (len(_BARS) - 1))] for share in shares)
