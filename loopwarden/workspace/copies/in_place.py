"""Working in the user's own folder, for a worker that reaches it by its path, or with no sandbox.

Nobody can tell whose a change is there. So the rule is simple: what a revert would remove is stored first,
and named.
"""

from __future__ import annotations

import logging
import os
import stat
from collections.abc import Awaitable
from dataclasses import replace

from loopwarden.log import log
from loopwarden.processes import Commands, Launch, Ran, View, remove_tree
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.copies.ignored import private_in_ignored_folders
from loopwarden.workspace.copies.outer import outer_repository
from loopwarden.workspace.progress import Stage
from loopwarden.workspace.record import Changed, Delivered, Undone
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.layout import CONFIG
from loopwarden.workspace.store.outputs import output_files
from loopwarden.workspace.wording import listed

_MOST_NAMED = 100


class InPlace(Copy):
    async def open(self) -> None:
        await blocking(self._prepare)
        await self._finish_move()
        ours = self.opened.part_of or self._ctx.run_id
        if self.progress.stage is Stage.WORKING and self.snapshots.last_run in (None, ours):
            await self.snapshot("unknown")
        else:
            await self._cancellable(self._adopt_edits)
        self.snapshots.last_run = ours

    async def take_up_edits(self) -> None:
        """They are in the folder, so opening it took them up."""

    async def hand_over(self) -> None:
        text = "The run worked in the folder itself."
        if self.progress.has_undone:
            text += " The report names the changes that it undid, in case any were yours."
        self.note(Delivered(text, self.progress.result, self.opened.kept))

    def clear(self) -> None:
        remove_tree(self.own)

    async def run(
        self, command: str, *, check: bool = False, apart: bool = False, timeout: float | None = None
    ) -> Ran:
        before = await blocking(self._private_paths)
        return await self._tidied(before, super().run(command, check=check, apart=apart, timeout=timeout))

    async def launch(self, launch: Launch) -> Ran:
        return await self._tidied(await blocking(self._private_paths), super().launch(launch))

    async def move(self, done: Changed) -> None:
        progress, versions = self.progress, self.progress.versions
        # The best version is stored for good, so only a change since then could be lost.
        changed = (
            set()
            if progress.stage is Stage.MOVING
            else await blocking(self.snapshots.paths, versions.base, versions.tree)
        )
        if paths := changed and sorted(
            changed & await blocking(self.snapshots.paths, versions.tree, done.tree)
        ):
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

    def _prepare(self) -> None:
        self.exclude(outputs := output_files(self.project.root, self.folder.scan()))
        if not self._terms.cancelling:
            self._make_own_folder()
            view = self._view(outputs) if self._terms.sandboxed else None
            self.commands = Commands(self.project.root, self._terms.options, view, self.opened.path)

    def _view(self, outputs: list[str]) -> View:
        root, rules, listing = self.project.root, self.layout.rules, self.folder.scan()
        repositories = [path for path in listing.private if os.path.basename(path) == ".git"]
        private = {*listing.private, *private_in_ignored_folders(self.layout, listing), *outputs}
        settings = (f"{path}/config" for path in repositories)  # a remote's address may hold a token
        top, private_outside = outer_repository(root)
        return View(
            root,
            root,
            self.own / "layers",
            hidden=[
                self.layout.home,
                *private.difference(repositories, rules.environments),
                *settings,
                *private_outside,
            ],
            read_only=[CONFIG, *repositories, *rules.environments, *rules.fixed],
            top=top,
        )

    def _adopt_edits(self, should_stop: ShouldStop) -> None:
        tree = self.progress.versions.tree
        if (now := self._read_edits(self.folder, tree, should_stop)) != tree:
            self.note(self._with_edits(tree, now))

    async def _tidied(self, before: dict[str, str], running: Awaitable[Ran]) -> Ran:
        """What a command plants, such as a `.git` with hooks, could run with the user's rights."""
        try:
            ran = await running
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
