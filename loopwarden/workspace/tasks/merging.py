"""The work so far: adding a finished task's work to it, and taking a denied one's out again."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from loopwarden.controller import Context, Wait
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.settings import Settings
from loopwarden.text import cut
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.copies.objections import elsewhere
from loopwarden.workspace.copies.packages import pass_on_packages
from loopwarden.workspace.judge.checks import Checks
from loopwarden.workspace.judge.confirming import Confirming
from loopwarden.workspace.judge.harness import holds_work
from loopwarden.workspace.record import Busy, Changed
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.writing import apply
from loopwarden.workspace.tasks.board import Board, Card, Ended, FinalCheck, Listed, Status, noted
from loopwarden.workspace.tasks.boxes import Boxes
from loopwarden.workspace.tasks.checks import MergeChecks, check_of
from loopwarden.workspace.tasks.matching import undone
from loopwarden.workspace.versions.history import History, own_folder
from loopwarden.workspace.wording import listed

_LONGEST_PATCH = 20_000


class WorkSoFar:
    """It is the `base` of the list's own copy. Only one of these methods may run at a time."""

    def __init__(self, ctx: Context, copy: Copy, board: Board, boxes: Boxes, options: Settings) -> None:
        self._ctx, self._copy, self._board, self._boxes, self._options = ctx, copy, board, boxes, options
        self._snapshots, self._kept_lock, self.list_path = copy.snapshots, asyncio.Lock(), boxes.path

    @property
    def tree(self) -> str:
        return self._copy.progress.versions.base

    def with_work(self, start: str, work: str) -> str:
        """The work so far with a turn's changes, or "" if it made none, or they conflict or are pruned."""
        if start == work or self._snapshots.present([start, work]) != {start, work}:
            return ""
        tree, conflicts = merge(self._snapshots, start, work, self.tree)
        return "" if conflicts else tree

    async def add(self, card: Card, done: Ended, written: set[str]) -> None:
        """Merge a turn's work and record that it is `done`, or else that it must be redone on top.

        Only the paths that the worker has `written` can conflict, and not a log that each check writes.
        """
        before = self.tree
        merged, conflicts = await blocking(merge, self._snapshots, done.start, done.work, before)
        redo = Ended(done.key, done.run_id, Status.WAITING, start=done.start, cost=done.cost)
        if conflicts := sorted(written.intersection(conflicts)):
            patch = cut(await blocking(self._snapshots.diff, done.start, done.work), _LONGEST_PATCH)
            advice = (
                f"This task was done once, but other work has since changed {listed(conflicts)}. Do it again "
                f"on the files as they are now, and keep that other work. The first try was:\n{patch}"
            )
            why = f"its work conflicted with other work in {listed(conflicts)}"
            return self.end(replace(redo, why=why, advice=advice))
        after = await blocking(self._boxes.marked, merged, [done.key], "x")
        await self._copy.move(Changed(after, "model"))
        await blocking(self._take_packages, done.run_id)
        is_judged = merged == done.work
        if not is_judged and (output := await self._objection(card, done.work)):
            await self._copy.revert()
            why = "the check failed once its work was merged"
            advice = (
                "This task was done once, but the check failed when that was merged with other work. "
                f"Make it pass, and keep the other work. It said:\n{output}"
            )
            return self.end(replace(redo, why=why, work=done.work, advice=advice))
        return await self._move_on(replace(done, before=before, after=after))

    async def take_out(self, card: Card) -> None:
        """A person has denied a task's changes to the tests. Its next turn has the rest of its work."""
        done, snapshots, before = card.last, self._snapshots, self.tree
        assert done

        def without() -> tuple[str, str]:
            """Where later tasks have changed the same lines, theirs stay, unless the file is such a test."""
            tree, conflicts = merge(snapshots, done.work, done.start, before)
            tree = snapshots.mix(tree, done.start, set(conflicts).intersection(done.changed_tests))
            rest = snapshots.mix(done.work, done.start, done.changed_tests)
            return self._boxes.marked(tree, [done.key], " "), rest

        after, rest = await blocking(without)
        await self._copy.move(Changed(after, "us"))
        tests = listed(done.changed_tests)
        await self._move_on(
            Ended(
                done.key,
                done.run_id,
                Status.WAITING,
                why=f"its changes to {tests} were denied",
                start=done.start,
                work=rest,
                before=before,
                after=after,
                advice=f"The user refused this task's changes to {tests}. Do the task without changing them.",
                protect=[path for path in done.changed_tests if not holds_work(path)],
            )
        )

    async def read_list(self) -> None:
        """Take the list as it is now. A finished task's box is ticked again, unless its work has gone too."""
        versions, board = self._copy.progress.versions, self._board
        done = {card.task.key for card in board.having(Status.DONE)}
        boxes = await blocking(self._boxes.read, self.tree)
        tasks = [box.task for box in boxes if box.is_open or box.task.key in done]
        if tasks != [card.task for card in board.cards.values()] or not board.file:
            self._ctx.record(noted(Listed(str(self._options.tasks), self._options.until, tasks)))
        if lost := {box.task.key for box in boxes if box.is_open and box.task.key in done}:
            finished = [card.last for card in board.having(Status.DONE) if card.last]
            for note in await blocking(undone, self._snapshots, self._copy.layout, finished, self.tree):
                if note.key in lost:
                    lost.remove(note.key)
                    self.end(Ended(note.key, note.run_id, Status.WAITING, why="its work was undone"))
        if lost and self.list_path:
            tree, base = [
                await blocking(self._boxes.marked, each, lost, "x") for each in (versions.tree, self.tree)
            ]
            await self._copy.move(Changed(tree, "user", base=base))

    async def take_up_list(self) -> None:
        """Before a hand-over, tick the user's own list, so that their edits to it conflict with nothing."""
        shared = self._copy.progress.versions.shared.work
        if await blocking(elsewhere, self._copy.layout):
            return
        if (theirs := await blocking(self._boxes.as_saved, shared)) != shared:
            base = await blocking(self._snapshots.mix, self.tree, theirs, {self._boxes.path})
            await blocking(self._boxes.read, base)
            done = [card.task.key for card in self._board.having(Status.DONE)]
            base = await blocking(self._boxes.marked, base, done, "x")
            await self._copy.move(Changed(base, "user", base=base, shared=theirs))

    async def try_check(self) -> None:
        """Learn whether the check can run at all, while somebody may still be there to see."""
        checks = Checks(self._copy, self._options, self._options.max_tool_output)
        if until := self._options.until:
            await checks.check(until, starting="check")
            await self._copy.revert()
        if checks.withheld:
            raise Wait(Reason.WITHHELD, f"{checks.withheld}. Start a new run with that, or resume without it")

    async def check_the_whole(self) -> None:
        """A task may have been done while other tasks' tests still failed."""
        options, problem, output = self._options, "", ""
        checks = Checks(self._copy, options, options.max_tool_output)
        if options.until and not (checked := await checks.check(options.until)).passed:
            problem, output = "the check fails", checks.shown(checked)
        await self._copy.revert()
        if options.holdout and not problem and len(self._board.having(Status.DONE)) == len(self._board.cards):
            if not (found := await Confirming(self._copy, checks).holdout()).passed:
                problem, output = "the holdout fails", found.output
            await self._copy.revert()
        self._ctx.record(noted(FinalCheck(self.tree, problem, output)))

    def end(self, note: Ended) -> None:
        self._ctx.record(noted(note))
        self._ctx.record(ev.Headline(self._board.headline))
        title = self._board.cards[note.key].task.title
        facts = {"status": note.status, "task": title, "why": note.why}
        log(logging.INFO, "task_ended", **{name: str(fact) for name, fact in facts.items() if fact})

    def expect_turn_in_place(self) -> None:
        """Put on record that it is about to change the folder."""
        if self._copy.opened.in_place:
            self._copy.note(Busy())

    async def store_turn_in_place(self) -> None:
        """Store what it has done to the folder."""
        if self._copy.opened.in_place:
            self._copy.folder = self._copy.project.folder()  # the turn has used the old one's index
            await self._copy.snapshot("model")

    async def kept_files(self) -> str:
        """The `--keep` files, as a snapshot."""
        async with self._kept_lock:
            return await blocking(self._copy.folder.take_kept)

    async def take_kept_files(self, turn: History) -> None:
        """Add what a turn wrote in the `--keep` files, whatever came of it."""
        folder, theirs = self._copy.folder, turn.progress.versions.shared.kept

        def add() -> None:
            notes = merge(self._snapshots, turn.opened.kept, theirs, ours := folder.take_kept(), union=True)
            apply(folder, self._snapshots.changes(ours, notes.tree))

        if theirs != turn.opened.kept:
            async with self._kept_lock:
                await blocking(add)

    def _take_packages(self, run_id: str) -> None:
        if self._ctx.store and not self._copy.opened.in_place:
            pass_on_packages(own_folder(self._ctx.store, run_id, self._copy.layout.home), self._copy.own)

    async def _move_on(self, note: Ended) -> None:
        await self._copy.move(Changed(note.after, "us"))  # a check may have left files
        start = self._copy.progress.versions.start  # the holdout gets its tests, with those that are allowed
        start = await blocking(self._snapshots.mix, start, note.after, {*note.changed_tests, *note.protect})
        with self._ctx.lowlevel.together():
            self._copy.note(Changed(note.after, "model", base=note.after, start=start))
            self.end(note)

    async def _objection(self, card: Card, alone: str) -> str:
        """What the checks say against the version in the copy. `alone` is the task's work, unmerged."""
        until, own = self._options.until, card.task.check
        if not (command := check_of(until, own)):
            return ""
        options = self._options.updated({"until": command})
        checks = MergeChecks(self._copy, options, options.max_tool_output, until=until, own=own)
        checks.parents = self.tree, alone
        return "" if (checked := await checks.check(command)).passed else checks.shown(checked) or "Nothing."
