"""Working in the user's own folder, for a worker that reaches it by its path, or with no sandbox.

Nobody can tell whose a change is there. So the rule is simple: what a revert would remove is stored first,
and named.
"""

from __future__ import annotations

import contextlib
import logging
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from loopwarden.log import log
from loopwarden.processes import Commands, LayerChange, Ran, View, remove_tree
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.copies.head_start import make_own_folder
from loopwarden.workspace.copies.outer import private_around
from loopwarden.workspace.copies.shield import Shield
from loopwarden.workspace.copies.spares import Damage, Spares
from loopwarden.workspace.progress import Stage
from loopwarden.workspace.record import Changed, Delivered, Undone
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.layout import CONFIG
from loopwarden.workspace.store.outputs import output_files
from loopwarden.workspace.store.writing import write
from loopwarden.workspace.wording import listed

_MOST_NAMED = 100


class InPlace(Copy):
    async def open(self) -> None:
        await self._cancellable(self._prepare)
        await self._swap_back()
        await self._finish_move()
        ours = self.opened.part_of or self._ctx.run_id
        if self.progress.stage is Stage.WORKING and self.snapshots.last_run in (None, ours):
            await self.snapshot("unknown")
        else:
            await self._cancellable(self._adopt_edits)
        self.snapshots.last_run = ours

    async def take_up_edits(self) -> None:
        """Opening the folder took up those that a snapshot holds. The others get spares."""
        if not self.opened.part_of:  # a task has those of its list
            await self._cancellable(partial(self._spares.make, self._outputs))

    async def hand_over(self) -> None:
        text = "The run worked in the folder itself."
        if self.progress.has_undone:
            text += " The report names the changes that it undid, in case any were yours."
        damage = await blocking(self._end_session)
        if damage.saved:
            text += f" Ignored files were changed or removed: {listed(damage.saved)}."
            text += f" Until you prune, the earlier ones are in {', '.join(map(str, damage.places))}."
        if damage.lost:
            text += f" These had no copy, and their earlier contents are lost: {listed(damage.lost)}."
        self.note(Delivered(text, self.progress.result, self.opened.kept))

    def clear(self) -> None:
        self._end_session()  # a run that was refused has had no hand-over
        remove_tree(self.own / "layers" if self._spares.place.exists() else self.own)

    @contextlib.asynccontextmanager
    async def scratch(
        self, tree: str, *, undone: Iterable[LayerChange] = (), hidden: bool = False
    ) -> AsyncIterator[None]:
        """The files that differ are swapped. What a command writes elsewhere stays, as a check's does."""
        await self._begin_work()
        try:
            await blocking(self._swap, tree)
            yield
        finally:
            await self._swap_back()

    async def move(self, done: Changed) -> None:
        progress, versions = self.progress, self.progress.versions
        # The best version is stored for good, so only a change since then could be lost.
        undone = set[str]()
        if progress.stage is not Stage.MOVING:
            undone = await blocking(self.snapshots.paths, versions.base, versions.tree)
        if undone:
            undone &= await blocking(self.snapshots.paths, versions.tree, done.tree)
        if paths := sorted(undone):
            if progress.strayed:
                note = "some changed while a check ran or the run was down, and so may be yours"
                log(
                    logging.WARNING,
                    "undone",
                    files=listed(paths),
                    note=note,
                    to_get_them=self.way_to(versions.tree),
                )
            self.note(Undone(versions.tree, paths[:_MOST_NAMED], progress.strayed))
        await super().move(done)

    def _prepare(self, should_stop: ShouldStop) -> None:
        self._outputs = output_files(self.project.root, self.folder.scan())
        self.exclude(self._outputs)
        if not self._terms.cancelling:
            make_own_folder(self.own)
            Shield(self.snapshots, self.own).put_up()
            view = self._view() if self._terms.sandboxed else None
            self.commands = Commands(self.project.root, self._terms.options, view, self.opened.path)

    def _end_session(self) -> Damage:
        if not self.opened.part_of:  # else its list goes on
            Shield(self.snapshots, self.own).take_down()
        return self._spares.settle()

    def _view(self) -> View:
        root, rules = self.project.root, self.layout.rules
        repositories = [path for path in self.folder.scan().private if os.path.basename(path) == ".git"]
        return View(
            root,
            root,
            self.own / "layers",
            hidden=[self.layout.home, *self._outputs, *self._private_now()],
            read_only=[CONFIG, *repositories, *rules.environments, *rules.fixed],
            top=self._top,
        )

    def _private_now(self) -> Iterable[str | Path]:
        listing = self.folder.scan()
        private = {*listing.private, *self._secrets.under(listing.skipped)}
        # A remote's address may hold a token.
        paths = {f"{path}/config" if os.path.basename(path) == ".git" else path for path in private}
        return [
            *paths.difference(self.layout.rules.environments),
            *private_around(self._top, self.project.root),
        ]

    def _adopt_edits(self, should_stop: ShouldStop) -> None:
        tree = self.progress.versions.tree
        if (now := self._read_edits(self.folder, tree, should_stop)) != tree:
            self.note(self._with_edits(tree, now))

    def _swap(self, tree: str) -> None:
        self.snapshots.write_list(self._swap_list, [before := self.progress.versions.tree, tree])
        self.folder.drop_bytecode()
        write(self.folder, before, tree)

    async def _swap_back(self) -> None:
        """A swapped file that has changed meanwhile is stored and named, and then put back too."""
        if not (trees := self.snapshots.read_list(self._swap_list)):
            return
        (before, swapped), snapshots = trees, self.snapshots

        def compare() -> tuple[str, str, list[str]]:
            now, paths = self.folder.take(before).tree, snapshots.paths(before, swapped)
            strays = paths & snapshots.paths(now, before) & snapshots.paths(now, swapped)
            return now, snapshots.mix(now, before, paths), sorted(strays)

        now, wanted, strays = await blocking(compare)
        if strays:
            self.note(Undone(now, strays[:_MOST_NAMED], maybe_the_users=True))
            await self._ctx.commit()
        await blocking(write, self.folder, now, wanted)
        (snapshots.path / self._swap_list).unlink()

    @cached_property
    def _spares(self) -> Spares:
        return Spares(self.folder, self.own / "spares")

    @property
    def _swap_list(self) -> str:
        return f"swapped-{self.own.name}"

    async def _watched(self, run: Callable[[], Awaitable[Ran]]) -> Ran:
        """What a command plants, such as a `.git` with hooks, could run with the user's rights."""
        before = await blocking(self._private_paths)
        try:
            ran = await run()
        finally:
            planted = await blocking(self._set_aside_new, before)
        remark = f"{ran.remark} These may not be made here, and were removed: {listed(planted)}."
        return replace(ran, remark=remark.strip()) if planted else ran

    def _private_paths(self) -> dict[str, str]:
        """Each, with where it leads."""
        return {
            path: os.path.realpath(self.folder.path / path) for path in self.folder.scan(unlock=True).private
        }

    def _set_aside_new(self, before: dict[str, str]) -> list[str]:
        new = [path for path, target in self._private_paths().items() if before.get(path) != target]
        for path in new:
            self.folder.allow(os.path.dirname(path), stat.S_IRWXU)
            self.folder.set_aside(path)
        return new
