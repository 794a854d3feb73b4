"""A pass that is in doubt: what the worker is told, and what the user is asked."""

from __future__ import annotations

from dataclasses import replace

from loopwarden.controller import Context
from loopwarden.journal import Question
from loopwarden.journal import events as ev
from loopwarden.text import counted, cut
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge.checks import Checks
from loopwarden.workspace.judge.confirming import Confirming
from loopwarden.workspace.judge.harness import holds_work
from loopwarden.workspace.record import Changed, Doubt, Ruling
from loopwarden.workspace.wording import listed

_LONGEST_DIFF = 20_000
_LONGEST_REASON = 2_000


def what_is_wrong(doubt: Doubt) -> str:
    what = "ignored files, which are not handed over" if doubt.of_ignored_files else "the tests or the check"
    changes = f"these changes to {what}: {listed(doubt.paths)}"
    names = listed(doubt.tests, doubt.count) if doubt.tests else doubt.count and counted(doubt.count, "test")
    if doubt.lost:
        lost = f"Tests that should have run are missing or skipped: {names}."
        return f"{lost} There are {changes}." if doubt.paths else lost
    failing = f" Without them, these fail: {names}." if names else ""
    return f"The result depends on {changes}.{failing}"


def advice(doubt: Doubt, *, denied: bool) -> str:
    if denied:
        return (
            f"That does not count. {what_is_wrong(doubt)} The user has refused this, so mend the code itself."
        )
    return (
        f"That does not count yet. {what_is_wrong(doubt)} Put that back as it was, and mend the code itself. "
        "Or, if the task really needs it, leave it, and say why in your next answer. The user is then asked."
    )


async def settle(ctx: Context, copy: Copy, checks: Checks, answer: str, *, unasked: bool) -> None:
    """Have the user rule on the latest attempt. Until they do, the run parks."""
    judged, versions, snapshots = copy.progress.judged, copy.progress.versions, copy.snapshots
    doubt = judged.open_doubt
    assert doubt
    if judged.is_denied:
        ruling = Ruling(False, doubt, versions.tree)
    else:
        only_those = await blocking(snapshots.mix, versions.start, versions.tree, set(doubt.paths))
        patch = await blocking(snapshots.diff, versions.start, only_those)
        work = await blocking(snapshots.diff, only_those, versions.tree)  # it explains the change
        reason = cut(answer.strip(), _LONGEST_REASON) or "none was given"
        asking = "Accept this pass?" if doubt.of_ignored_files else "Accept this change to the tests?"
        parts = [asking, what_is_wrong(doubt), f"The worker's reason: {reason}"]
        text = "\n\n".join([*parts, cut(patch, _LONGEST_DIFF) + cut(work, _LONGEST_DIFF // 2)]).strip()
        approved = unasked or ctx.ask(Question(f"{ctx.key} changed tests", text))
        ruling = Ruling(approved, doubt, only_those, reason, text)
    if ruling.approved and doubt.lost:
        await checks.adopt(ruling.tree, versions.tree)
    if ruling.approved and doubt.of_the_score:  # the best version is scored again, with the new script
        base = await blocking(snapshots.mix, versions.base, versions.tree, set(doubt.paths))
        copy.note(Changed(versions.tree, "us", base, remeasure=True))
    if not ruling.approved:
        ruling = replace(ruling, protected=await _put_back(copy, Confirming(copy, checks), doubt))
        ctx.record(ev.GuardHit("tests", "refuse", what_is_wrong(doubt), (ctx.cycle,)))
    copy.note(ruling)


async def _put_back(copy: Copy, confirming: Confirming, doubt: Doubt) -> list[str]:
    """Returns the files that can be protected from now on. One that also holds work cannot."""
    versions, snapshots = copy.progress.versions, copy.snapshots
    parts = [
        change for change in (await confirming.put_back()).but_for_new_tests if change.path in doubt.paths
    ]
    whole = await blocking(snapshots.mix, versions.tree, versions.start, set(doubt.paths))
    tree = await blocking(snapshots.changed, whole, parts)
    protected = sorted(set(doubt.paths) - {each.path for each in parts if holds_work(each.path)})
    if (base := await blocking(snapshots.mix, versions.base, tree, set(protected))) != versions.base:
        copy.note(Changed(versions.tree, "us", base, remeasure=True))
    await copy.move(Changed(tree, "us"))
    return protected
