"""A job's results in words, for the model and for the report."""

from __future__ import annotations

from loopwarden.optimise.acceptance import Standing
from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.optimise.wording import noisiness, show_gain, show_measured, show_score
from loopwarden.workspace.record import Attempt
from loopwarden.workspace.wording import listed

_HOLDOUT_FAILED = (
    "The check passes, but a second check, which you cannot see, fails. "
    "Make the code right in general, and not only for the cases that you can see."
)
FRESH_START = "Those attempts got no further, so the files are back at the best version. Try another way."
RECONSIDER = (
    "Before you give up, think again: is there another honest way, or a part that can be done? "
    "If there is none, answer with BLOCKED: and the reason again, and the run ends."
)


def at_the_start(base: Attempt, *, optimising: bool) -> str:
    score = "there is no score" if base.score is None else f"the score is {show_measured(base)}"
    verdict = {True: "the check passes", False: "the check fails", None: ""}[base.passed]
    if base.failed_holdout is not None:
        verdict = "the check passes, but a second one that you cannot see fails"
    verdict += f" ({tests(base)} tests pass)" if tests(base) else ""
    facts = " and ".join(filter(None, [verdict, score if optimising else ""]))
    noise = f" {noisiness(base.noise)}" if base.noise and base.spread else ""
    return f"Before any change, {facts}.{noise}\n{base.output}".strip()


def check(attempt: Attempt) -> str:
    if attempt.doubt:
        return "doubted"
    if attempt.failed_holdout is not None:
        return "failed the holdout"
    if attempt.passed is False and attempt.flaky:
        return "flaky"
    return {True: "passed", False: "failed", None: ""}[attempt.passed]


def tests(attempt: Measurement) -> str:
    tally = attempt.tests
    return f"{tally.passing:,} of {tally.total:,}" if tally and tally.total else ""


def changes_in_tests(attempt: Attempt) -> list[str]:
    found = attempt.tests or Tally(0, 0)
    parts = {"You mended": found.mended, "You broke": found.broke}
    return [f"{what}: {listed(names)}." for what, names in parts.items() if names]


def outcome(attempt: Attempt, so_far: Standing, *, optimising: bool = True) -> str:
    """What became of the latest attempt."""
    name = f"Attempt {so_far.attempts}"
    if attempt.tree == attempt.against and attempt.best is not None and not attempt.kept:
        return f"{name} left every file as it was."
    if attempt.doubt:
        return f"{name} did not count, as it depended on changes to the tests or the check."
    if so_far.is_ranked_by_tests and attempt.passed is False:
        verdict = "the best so far" if attempt.kept and not attempt.tied else "no new best"
        return f"{name} passed {tests(attempt) or 'no'} tests, {verdict}."
    if attempt.passed and not optimising:
        return f"{name} passed the check."
    measured = "gave no score" if attempt.score is None else f"scored {show_score(attempt.score)}"
    start = f"{name} {'failed the check' if attempt.passed is False else measured}"
    if attempt.spread:
        start += f" (gain {show_gain(attempt)})"
    if attempt.kept and attempt.best is not None:
        return f"{start}, the best so far, and was kept."
    if attempt.best is None:
        return f"{start}. There is no best version yet, so its changes are still there."
    if attempt.too_small:
        start += ", too small a gain to keep,"
    return f"{start} and was undone: the files are back at the best, {show_score(attempt.best)}."


def feedback(attempt: Attempt, so_far: Standing, *, optimising: bool) -> str:
    if attempt.failed_holdout is not None:
        return _HOLDOUT_FAILED
    if attempt.passed is False and attempt.flaky:
        return (
            f"The check passed, but not when it ran again. Flaky: {listed(attempt.flaky)}.\n{attempt.output}"
        )
    if not optimising or (so_far.is_ranked_by_tests and attempt.passed is False):
        best = so_far.tests.passing if so_far.tests and not attempt.kept else None
        lines = [
            tests(attempt) and f"{tests(attempt)} tests pass.",
            "" if best is None else f"The best version so far passes {best:,}.",
            f"That is counted without your changes to {listed(attempt.put_back)}."
            if attempt.put_back
            else "",
            *changes_in_tests(attempt),
        ]
        return f"{' '.join(filter(None, ['The check fails.', *lines]))}\n{attempt.output}"
    if so_far.idle:
        advice = "Try another idea. If you have none, change no file again, and the run ends."
        return f"{outcome(attempt, so_far)} {advice}"
    return f"{outcome(attempt, so_far)} Try for a better score.\n{attempt.output}"


def standing(so_far: Standing) -> str:
    """What an attempt that starts afresh is told, beside the lessons and the last outcome."""
    if so_far.is_ranked_by_tests and so_far.leader and so_far.attempts:
        return f"The best version so far passes {tests(so_far.leader) or 'no'} tests."
    if so_far.best is None or not so_far.attempts:
        return ""
    noise = f" {noisiness(so_far.noise)}" if so_far.noise.recent and not so_far.noise.exact else ""
    return f"The best score so far is {show_score(so_far.best)}, and the folder holds that version.{noise}"
