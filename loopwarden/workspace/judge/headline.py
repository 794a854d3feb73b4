"""What a job has achieved, in one sentence. It is made from the measurements alone."""

from __future__ import annotations

from loopwarden.controller import Context
from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Standing
from loopwarden.optimise.wording import of_the_score
from loopwarden.text import counted
from loopwarden.workspace.progress import Progress


def announce(ctx: Context, progress: Progress) -> None:
    if (words := headline(progress)) and words != ctx.result.achieved:
        ctx.record(ev.Headline(words))


def headline(progress: Progress) -> str:
    """It is "" until something has been measured."""
    judged, standing = progress.judged, progress.judged.standing
    accepted = ", with changes to the tests that were accepted" if judged.approved else ""
    if standing.best is not None:
        return of_the_score(standing) + accepted
    if standing.leader is None:
        return ""
    leader = standing.leader
    if leader.passed is None:
        return "No version gave a score"
    if standing.passed_at_start and leader.passed:
        remark = ", but the check passed before any work, so that proves little"
    elif judged.holdout_failed:
        remark = ", but the holdout fails"
    elif (
        not (leader.passed or judged.was_put_back)
        and leader.tests
        and not leader.tests.failed
        and not leader.tests.lost
    ):
        remark = ", but the check fails"
    elif leader.passed and progress.opened and judged.best == progress.opened.tree:
        remark = ", though only ignored files, or none, were changed"
    else:
        remark = ""
    remark += accepted
    if judged.open_doubt:
        remark += "; a later pass is in doubt"
    elif progress.has_unchecked_work:
        remark += "; later changes were not checked"
    if progress.optimising:
        remark += "; no version gave a score"
    return _of_the_check(standing) + remark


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
