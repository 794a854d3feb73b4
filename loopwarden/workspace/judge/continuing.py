"""What the judge of a run takes over from the run that it continues.

A run that did not pass can leave changes to the tests or the check that were never questioned. They are
still the worker's, though the new run finds them there when it starts. A command that the earlier run did not
have is another matter: its worker had nothing to gain from it, and may have been asked to prepare it.
"""

from __future__ import annotations

from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge.checks import Checks, Elsewhere
from loopwarden.workspace.judge.harness import Harness
from loopwarden.workspace.record import Changed, ScoreUnit
from loopwarden.workspace.versions.history import History


async def take_over(copy: Copy, checks: Checks, earlier: History, step: int | None) -> None:
    """Call it before the start is measured. A second call changes nothing.

    `step` is None if the run goes on from the end.
    """
    progress, tree = copy.progress, copy.progress.versions.start
    if earlier.snapshots.root != copy.snapshots.root:
        return
    for source, unit in earlier.progress.judged.units.items():  # `--target` is in that unit
        if source not in progress.judged.units:
            copy.note(ScoreUnit(source, unit))
    start, alters_the_score = await blocking(_trusted_start, copy, checks, earlier, step)
    if start != tree:
        # If they sway the result, the version to beat lacks them too, and they are the worker's draft.
        sways = alters_the_score or await _does_better(checks, tree, start)
        copy.note(Changed(progress.versions.tree, "us", base=start if sways else None, start=start))


def _trusted_start(copy: Copy, checks: Checks, earlier: History, step: int | None) -> tuple[str, bool]:
    """The start without the earlier worker's changes to the harness, and whether one is to a scorer."""
    snapshots, tree, then = copy.snapshots, copy.progress.versions.start, earlier.progress
    start, left = then.versions.start, then.result if step is None else earlier.seen(step)
    leader = then.judged.standing.leader
    has_passed = step is None and leader and leader.passed is not False and not then.has_unchecked_work
    if has_passed or then.has_list or snapshots.present([start, left]) != {start, left}:
        return tree, False
    not_edited_since = snapshots.paths(start, left) - snapshots.paths(left, tree)
    before, trusted, alters_the_score = snapshots.mix(tree, start, not_edited_since), tree, False
    old, new = earlier.opened, copy.opened
    for command in filter(
        None, [new.until and old.until, new.score and old.score, new.holdout and old.holdout]
    ):
        harness = Harness(snapshots, before, tree, command, None)
        put_back = harness.put_back(checks.may_change)
        changes = put_back.everything if harness.has_tests else put_back.but_for_new_tests
        trusted = snapshots.changed(trusted, changes)
        if command == old.score:
            alters_the_score = any(each.path in harness.invocation.scorers for each in changes)
    return trusted, alters_the_score


async def _does_better(checks: Checks, tree: str, start: str) -> bool:
    if not (until := checks.options.until):
        return False
    now, then = [await checks.check(until, Elsewhere(each)) for each in (tree, start)]
    return now.passed > then.passed or not set(then.failing) <= set(now.failing)
