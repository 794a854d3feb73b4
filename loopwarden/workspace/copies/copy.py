"""Where a worker works: a private copy of the project, or else the project itself.

Each change of ours is on record first, so a crash loses nothing. progress.py has the theory.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from loopwarden.controller import Context
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.processes import Access, Commands, Launch, LayerChange, Ran, Scratch
from loopwarden.settings import Settings
from loopwarden.workspace.blocking import blocking, cancellable
from loopwarden.workspace.copies.lending import end_loan
from loopwarden.workspace.copies.outer import outer_top
from loopwarden.workspace.copies.secrets import Secrets
from loopwarden.workspace.progress import Progress, Stage
from loopwarden.workspace.record import Author, Busy, Changed, Excluded, Note, noted
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.git import ShouldStop, WorkspaceError
from loopwarden.workspace.store.index import Taken
from loopwarden.workspace.store.layout import within
from loopwarden.workspace.store.limits import LIMITS
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.project import Project
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.store.writing import write
from loopwarden.workspace.wording import listed, restore_command

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Terms:
    """How this session uses its copy."""

    options: Settings
    own: Path
    """A folder for all that is the run's own on this machine."""
    sandboxed: bool
    """Whether it runs commands, and in the sandbox."""
    cancelling: bool
    """The run is taken up only to be ended, so nothing slow should start."""


class Copy(ABC):
    commands: Commands
    """There are none until it is open."""

    def __init__(
        self, ctx: Context, progress: Progress, project: Project, folder: Folder, terms: Terms
    ) -> None:
        assert progress.opened
        self._ctx, self._terms = ctx, terms
        self.progress, self.opened, self.project, self.folder = progress, progress.opened, project, folder
        self.layout, self.snapshots, self.own = project.layout, project.snapshots, terms.own
        self._secrets = Secrets(self.layout, project.root)

    @abstractmethod
    async def open(self) -> None:
        """Make the copy, or finish what the last session left, so that it is the version `tree`."""

    @abstractmethod
    async def take_up_edits(self) -> None:
        """Bring in what the user has changed since the last session."""

    @abstractmethod
    async def hand_over(self) -> None:
        """Bring the result to the user. The copy must have been stored."""

    @abstractmethod
    def clear(self) -> None:
        """Free what an ended run has no use for."""

    @abstractmethod
    def scratch(
        self, tree: str, *, undone: Iterable[LayerChange] = (), hidden: bool = False
    ) -> AbstractAsyncContextManager[Scratch | None]:
        """Show the snapshot `tree`, without the `undone` changes, and with or without the `hidden` files.

        It yields the `view` for `run`. The copy must have been stored, and is as before afterwards, even
        after a kill.
        """

    async def layer_changes(self) -> list[LayerChange]:
        """How the files outside the snapshots differ from the user's: ignored ones, and those of the home."""
        return []

    @abstractmethod
    def _private_now(self) -> Iterable[str | Path]:
        """The user's private files that a command would see. They can add one at any time."""

    def shows_through(self, path: str) -> bool:
        """Whether commands see the project's own file or folder there, wherever the copy has none."""
        return False

    def note(self, note: Note) -> None:
        self._ctx.record(noted(note))

    def way_to(self, tree: str | None = None) -> str:
        return restore_command(self._ctx.store, self._ctx.run_id, tree)

    async def run(
        self,
        command: str,
        *,
        check: bool = False,
        apart: bool = False,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        access: Access | None = None,
        view: Scratch | None = None,
    ) -> Ran:
        """In a scratch `view`, only what it writes to `access.writable` lasts."""
        if view is None:
            await self._begin_work()
        running = partial(self.commands.run, command, check=check, apart=apart, timeout=timeout, env=env)
        return await self._watched(partial(running, access=await self._access(access), scratch=view))

    async def launch(self, launch: Launch) -> Ran:
        await self._begin_work()
        launch = replace(launch, access=await self._access(launch.access))
        return await self._watched(partial(self.commands.launch, launch))

    async def snapshot(self, by: Author) -> list[Change]:
        """Store the copy, and undo what it may not hold. Returns the protected files that had changed."""
        await self._finish_move()
        tampered = await self._cancellable(partial(self._snapshot, by))
        await self._finish_move()
        if tampered:
            versions, paths = self.progress.versions, {change.path for change in tampered}
            clean = await blocking(self.snapshots.mix, versions.tree, versions.base, paths)
            notice = f"These are protected, so your changes to them were undone: {listed(paths)}."
            evidence = f"Changes to protected files were undone: {listed(paths)}."
            self._ctx.record(ev.GuardHit("protect", "refuse", evidence, (self._ctx.cycle,)))
            await self.move(Changed(clean, "us", notice=None if by == "check" else notice))
        return tampered

    async def move(self, done: Changed) -> None:
        """Turn the copy into the version that `done` names, and record that. It must have been stored."""
        versions = self.progress.versions
        if done.tree != versions.tree:
            self.note(Busy(done.tree, done.draft if done.by == "us" else None))
            await self._ctx.commit()
            await blocking(self._write, done)
            await self._ctx.commit()
        elif versions.target or done.by != "us" or done.draft not in (None, versions.draft):
            self.note(done)

    async def revert(self) -> None:
        """Go back to the best version, and drop any work since then."""
        await self.move(Changed(self.progress.versions.base, "us", draft=""))

    async def stash(self) -> None:
        """Go back to the best version, and keep any work since then as the draft."""
        versions = self.progress.versions
        draft = versions.draft or (versions.tree if versions.tree != versions.base else None)
        await self.move(Changed(versions.base, "us", draft=draft))

    async def unstash(self) -> None:
        if draft := self.progress.versions.draft:
            await self.move(Changed(draft, "us", draft=""))

    def exclude(self, paths: Collection[str]) -> None:
        """From now on these are no part of the work."""
        if new := sorted(set(paths).difference(self.progress.excluded)):
            self.note(Excluded(new))
        self.layout.exclude(self.progress.excluded)

    async def _access(self, given: Access | None = None) -> Access:
        """That of a command which is about to start."""
        given = given or Access()
        private = await blocking(self._private_now) if self._terms.sandboxed else ()
        return replace(given, hidden=[*given.hidden, *private])

    async def _watched(self, run: Callable[[], Awaitable[Ran]]) -> Ran:
        return await run()

    @cached_property
    def _top(self) -> Path | None:
        return outer_top(self.project.root)

    async def _begin_work(self) -> None:
        if self.progress.stage is Stage.SETTLED:
            self.note(Busy())
        await self._ctx.commit()

    async def _finish_move(self) -> None:
        if self.progress.stage is Stage.MOVING:
            await self.move(Changed(self.progress.versions.target, "us"))

    async def _cancellable(self, function: Callable[[ShouldStop], T]) -> T:
        return await cancellable(self._ctx, function, unhurried=self._terms.cancelling)

    def _take(self, since: str, should_stop: ShouldStop) -> Taken:
        return self.folder.take(since, should_stop)

    def _snapshot(self, by: Author, should_stop: ShouldStop) -> list[Change]:
        end_loan(self.folder, self.own, self.way_to)
        versions = self.progress.versions
        now, too_large = self._take(before := versions.tree, should_stop)
        undoing = self._set_aside(too_large, before, now) if too_large else None
        if undoing or now != before or self.progress.stage is Stage.WORKING:
            self.note(Changed(now, by))
        if undoing:
            self.note(undoing)
        changes, denied = self.snapshots.changes(versions.base, now), self.progress.judged.protected
        return [each for each in changes if self.layout.protected(each.path) or each.path in denied]

    def _set_aside(self, too_large: list[str], before: str, now: str) -> Busy:
        """Move away what the run made too large. Returns the intent to put back what was there before."""
        left_out = set(too_large)
        old = {path for path in self.snapshots.paths(before, now) if within(path, left_out)}
        notice = (
            f"These made the workspace too large to snapshot, so your changes to them were undone: "
            f"{listed(too_large)}. For a snapshot, {LIMITS}. Keep large files in an ignored folder."
        )
        intent = Busy(self.snapshots.mix(now, before, old), notice=notice)
        for path in too_large:
            self.folder.set_aside(path, large=True)
        return intent

    def _write(self, done: Changed) -> None:
        self.folder.drop_bytecode()
        write(self.folder, self.progress.versions.tree, done.tree)
        self.note(done)

    def _read_edits(self, folder: Folder, since: str, should_stop: ShouldStop) -> str:
        """Store the user's folder. A new file that is too large stays there, and a grown one is an error."""
        now, too_large = folder.take(since, should_stop)
        if left_out := set(too_large):
            if grown := [path for path in self.snapshots.paths(since, now) if within(path, left_out)]:
                raise WorkspaceError(
                    f"{listed(grown)} has grown too large to snapshot: {LIMITS}; shrink or move it"
                )
            log(logging.WARNING, "left_out_of_snapshots", files=listed(too_large), why=LIMITS)
            self.exclude(too_large)
        return now

    def _with_edits(self, since: str, now: str) -> Changed:
        """The note that adds the user's changes to each version. Where the two conflict, theirs win."""
        versions = self.progress.versions
        roles = (versions.tree, versions.base, versions.draft, versions.start)
        merged = {each: merge(self.snapshots, since, each, now) for each in set(roles) if each}
        tree, base, draft, start = (each and merged[each].tree for each in roles)
        lines = []
        if edits := [path for path in self.snapshots.paths(since, now) if not self.layout.is_excluded(path)]:
            log(logging.INFO, "your_edits_kept", files=listed(edits))
            lines.append(f"While you were paused, the user changed: {listed(edits)}.")
        if lost := merged[work := versions.draft or versions.tree].conflicts:
            log(
                logging.WARNING,
                "your_edits_replace_the_runs",
                files=listed(lost),
                to_get_it=self.way_to(work),
            )
            lines.append(f"Their versions of these have replaced yours: {listed(lost)}.")
        return Changed(tree, "user", base, draft, " ".join(lines) or None, remeasure=bool(edits), start=start)
