"""What a job has achieved, in one sentence. It is made from the measurements alone."""

from __future__ import annotations

from loopwarden.controller import Context
from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Standing
from loopwarden.optimise.wording import of_the_score
from loopwarden.text import counted
from loopwarden.workspace.progress import Progress
from loopwarden.workspace.record import Doubt


def announce(ctx: Context, progress: Progress) -> None:
    if (words := headline(progress)) and words != ctx.result.achieved:
        ctx.record(ev.Headline(words))


def headline(progress: Progress) -> str:
    """It is "" until something has been measured."""
    judged, standing = progress.judged, progress.judged.standing
    if standing.best is not None:
        measured = of_the_score(standing)
    elif standing.leader is None:
        return ""
    elif standing.leader.passed is None:
        measured = "No version gave a score"
    else:
        measured = _of_the_check(standing) + _caveat(progress)
    has_a_check, doubt = progress.opened and progress.opened.until, judged.open_doubt
    remarks = {
        f"{_changes(judged.approved.doubt if judged.approved else None)} were accepted": judged.approved,
        f"{_changes(judged.last_denied)} were denied": judged.denied,
        f"{_changes(doubt)} await approval": judged.stands_by,
        f"a later pass depended on {_changes(doubt)}": doubt and not judged.stands_by,
        "later changes were not checked": progress.has_unchecked_work,
        "no version gave a score": progress.optimising and standing.best is None and has_a_check,
    }
    return "; ".join([measured, *(remark for remark, applies in remarks.items() if applies)])


def _changes(doubt: Doubt | None) -> str:
    return "changes to ignored files" if doubt and doubt.of_ignored_files else "changes to the tests"


def _caveat(progress: Progress) -> str:
    """What the count of tests alone would hide."""
    judged, leader = progress.judged, progress.judged.standing.leader
    assert leader
    assert progress.opened
    if judged.holdout_failed:
        return ", but the holdout fails"
    if not leader.passed:
        tests_pass = leader.tests and not (leader.tests.failed or leader.tests.lost)
        return ", but the check fails" if tests_pass and not judged.was_put_back else ""
    is_unchanged = judged.best == progress.opened.tree
    if judged.standing.passed_at_start:
        unchanged = ", and no change was kept" if is_unchanged and judged.attempt else ""
        return f", which proves little, since the check passed before any work{unchanged}"
    return ", though only ignored files, or none, were changed" if is_unchanged else ""


def _of_the_check(standing: Standing) -> str:
    assert standing.leader
    now, then = standing.leader.tests, standing.tests_at_start
    if not (now and now.total):
        return "The check passes" if standing.leader.passed else "The check fails"
    was = then.passing if then else 0
    if was == now.passing:
        trend = "as at the start"
    else:
        trend = f"{'up' if was < now.passing else 'down'} from {was:,}"
    verb = "passes" if now.total == 1 else "pass"
    return f"{now.passing:,} of {counted(now.total, 'test')} {verb}, {trend}"
