"""The hand-over: merging a run's result into the project, or else putting it on a branch or in a patch."""

from __future__ import annotations

import contextlib
import os
import stat
from dataclasses import replace

from loopwarden.controller import Context
from loopwarden.errors import UsageError
from loopwarden.text import encodable
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.copies.objections import discarded, elsewhere
from loopwarden.workspace.progress import Stage
from loopwarden.workspace.record import Delivered, Delivering
from loopwarden.workspace.store.folder import Contents
from loopwarden.workspace.store.git import WorkspaceError, hide_from_git
from loopwarden.workspace.store.project import Delivery
from loopwarden.workspace.versions.commits import update_branch
from loopwarden.workspace.versions.history import required
from loopwarden.workspace.wording import listed


class HandOver:
    def __init__(self, ctx: Context, copy: Copy, result: Contents, ignored: list[str]) -> None:
        """`ignored` are the paths outside the snapshots that the run has changed."""
        self._ctx, self._copy, self._result, self._ignored = ctx, copy, result, ignored
        self._progress, self._snapshots = copy.progress, copy.snapshots
        self._shared, last = self._progress.versions.shared, self._progress.delivered
        self._nothing = Delivered(
            "", *self._shared, branch=last.branch if last else "", tip=last.tip if last else ""
        )

    async def make(self) -> None:
        await self._ctx.commit()  # a branch is made from the record
        if branch := self._copy.opened.branch:
            done = await blocking(self._to_branch, branch)
        else:
            done = await self._to_folder()
        notes = await blocking(self._snapshots.paths, done.kept, self._result.kept)
        if left := {*self._ignored, *notes}:
            where = f"They stay in {self._copy.folder.path}."
            more = f"The run also changed paths that are not handed over: {listed(left)}. {where}"
            done = replace(done, text=f"{done.text} {more}")
        if notes:
            done = replace(done, whole=await blocking(self._snapshots.joined, *self._result))
        self._copy.note(done)
        await self._ctx.commit()

    async def _to_folder(self) -> Delivered:
        begun = self._progress.stage is Stage.DELIVERING
        with contextlib.ExitStack() as stack:
            folder = await blocking(stack.enter_context, self._copy.project.turn())
            delivery = await blocking(Delivery, folder, self._shared, self._result)
            if not begun and (why := await blocking(self._objection, delivery)):
                why += ", so the folder was left as it is"
                return await blocking(
                    self._diverted, replace(self._nothing, conflicts=delivery.conflicts), why
                )
            if not (begun or delivery.changes_nothing):
                self._copy.note(Delivering(*self._result, before=delivery.before))
                await self._ctx.commit()
                self._snapshots.last_run = self._ctx.run_id
            shared = await blocking(self._write, delivery)
        done = replace(self._nothing, shared=shared.work, kept=shared.kept, folder=delivery.after)
        if delivery.conflicts:  # the user saved them while we wrote the others
            why = f"{_conflicting(delivery)}, and the folder got only the rest"
            return await blocking(self._diverted, replace(done, conflicts=delivery.conflicts), why)
        return replace(done, text=self._merged(done))

    def _objection(self, delivery: Delivery) -> str:
        assert self._ctx.store
        if self._result != self._shared and (where := elsewhere(self._copy.layout)):
            return f"your repository is {where}"
        if delivery.conflicts:
            return _conflicting(delivery)
        if lost := discarded(required(self._ctx.store, self._ctx.run_id), self._shared, self._result):
            return f"the work drops your uncommitted changes to {listed(lost)}"
        return ""

    def _write(self, delivery: Delivery) -> Contents:
        """A snapshot lacks empty folders, and modes that keep others out. Those that are new are added."""
        copy, layout = self._copy.folder, self._copy.layout
        for change in self._snapshots.changes(self._shared.work, self._result.work):
            with contextlib.suppress(OSError):
                mode = stat.S_IMODE(os.lstat(copy.path / change.path).st_mode)
                if change.status == "A" and not mode & stat.S_IROTH:
                    layout.rules.modes[encodable(change.path)] = mode
        shared = delivery.write()
        for path in set(copy.scan().empty).difference(layout.rules.empty):
            place = layout.root / path
            if not layout.ignored(path, folder=True) and os.path.realpath(place) == str(place):
                with contextlib.suppress(OSError):
                    place.mkdir(parents=True)
        return shared

    def _merged(self, done: Delivered) -> str:
        opened, result, folder = self._copy.opened, self._result.work, done.folder
        if result == (opened.found or opened.tree):
            if done.kept != opened.kept:
                return "The folder has the run's --keep files. It has no other change to hand over."
            return "The run has no change to hand over."
        if not (opened.until or opened.score or self._progress.has_list):
            return (
                "The work is in the folder." if folder == result else "The work was merged with your edits."
            )
        if folder == result and (self._progress.judged.current or self._progress.has_list):
            return "The work is in the folder."
        return "The work was merged with your edits. The merged folder was not itself checked."

    def _to_branch(self, name: str) -> Delivered:
        try:
            done = self._on_branch(self._nothing, name)
        except (UsageError, WorkspaceError) as error:
            return replace(self._nothing, text=f"No branch could be made: {error}. {self._in_patch()}")
        if not done.tip:
            return replace(done, text="The run has no change to commit, and the folder was left alone.")
        return replace(done, text=f"{done.text} The folder was left alone.")

    def _diverted(self, done: Delivered, why: str) -> Delivered:
        with contextlib.suppress(UsageError, WorkspaceError):  # as when there is no repository
            done = self._on_branch(done, f"loopwarden/{self._ctx.run_id}")
        self._ctx.remark(why)
        return replace(done, text=f"{why[0].upper()}{why[1:]}. {done.text or self._in_patch()}")

    def _on_branch(self, done: Delivered, name: str) -> Delivered:
        assert self._ctx.store
        made = update_branch(self._ctx.store, self._ctx.run_id, done.branch or name, done.tip)
        if made is None:
            return done
        text = f"The work is on the branch {made.name}."
        text += f" It leaves out {listed(made.left_out)}." if made.left_out else ""
        return replace(done, text=text, branch=made.name, tip=made.tip)

    def _in_patch(self) -> str:
        patch = self._snapshots.diff(self._shared.work, self._result.work, whole=True)
        (folder := self._copy.layout.home / "patches").mkdir(mode=0o700, exist_ok=True)
        hide_from_git(folder)
        file = folder / f"{self._copy.own.name}.patch"
        file.write_bytes(patch.encode(errors="surrogateescape"))
        return f"The work is in the patch {file}."


def _conflicting(delivery: Delivery) -> str:
    edited = [path for path in delivery.conflicts if path not in delivery.blocked]
    blocked = [path for path in delivery.conflicts if path in delivery.blocked]
    causes = [f"conflicts with your edits to {listed(edited)}"] if edited else []
    causes += [f"needs the place of your ignored or private files at {listed(blocked)}"] if blocked else []
    return f"the work {', and '.join(causes)}"
