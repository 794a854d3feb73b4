"""A private copy of the project, which the sandbox shows at the project's own path."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from loopwarden.controller import Context
from loopwarden.log import log
from loopwarden.processes import Commands, LayerChange, Scratch, View, remove_tree
from loopwarden.processes.paths import is_folder
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy, Terms
from loopwarden.workspace.copies.head_start import make_own_folder
from loopwarden.workspace.copies.objections import elsewhere
from loopwarden.workspace.copies.outer import private_around
from loopwarden.workspace.copies.packages import pass_on_packages
from loopwarden.workspace.copies.private.handover import HandOver
from loopwarden.workspace.copies.private.ignored import Ignored
from loopwarden.workspace.copies.private.own_repository import own_repositories
from loopwarden.workspace.copies.private.unignored import unignored
from loopwarden.workspace.copies.secrets import hidden_paths
from loopwarden.workspace.progress import Progress, Stage
from loopwarden.workspace.record import Changed, Delivered
from loopwarden.workspace.store.folder import Contents, Folder
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.index import Stored, Taken
from loopwarden.workspace.store.layout import CONFIG, holds_secrets, within
from loopwarden.workspace.store.listing import Listing
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.outputs import output_files
from loopwarden.workspace.store.project import Project, kept_files
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.threads import both, side_by_side
from loopwarden.workspace.store.writing import apply
from loopwarden.workspace.versions.history import own_folder

_RESTARTED = "The machine restarted, and your last changes to the files were lost. Look at them again."


class PrivateCopy(Copy):
    def __init__(self, ctx: Context, progress: Progress, project: Project, terms: Terms) -> None:
        folder = Folder(project.layout, project.snapshots, terms.own / "copy", terms.own)
        super().__init__(ctx, progress, project, folder, terms)
        self._ignored = Ignored(folder, terms.own / "ignored.json")
        self._found: Listing | None = None
        """What the project holds, if the run has only just begun."""
        self._scratches = terms.own / "layers/scratch"
        self._made = terms.own / "made"
        """It exists once the copy is whole, and holds the id of the machine's boot."""

    def make(
        self, found: Listing, stored: Stored | None, guess: Callable[[], str], should_stop: ShouldStop
    ) -> None:
        """Finish the head start of a new run, whose project has just been `found` and `stored`."""
        both(lambda: self._fill(should_stop, guess(), stored), lambda: self._make_repository(found))
        self._found = found

    async def open(self) -> None:
        is_new = await self._cancellable(self._prepare)
        if self.progress.stage is Stage.DELIVERING and (intent := self.progress.delivering):
            await self._deliver(Contents(intent.tree, intent.kept))
        await self._finish_move()
        if not is_new:
            stored = self.progress.versions.tree
            await self.snapshot("check" if self.progress.judged.trial else "model")
            # The copy is not flushed to the disk, so a power cut may have emptied any of its files.
            if self._made.read_text() != _boot() and self.progress.versions.tree != stored:
                log(
                    logging.WARNING,
                    "machine_restarted",
                    last_changes=self.way_to(self.progress.versions.tree),
                )
                await self.move(Changed(stored, "us", notice=_RESTARTED))
        await blocking(self._made.write_text, _boot())

    async def take_up_edits(self) -> None:
        if (
            self._found is None
            and not self.opened.part_of
            and (edits := await self._cancellable(self._merge_edits))
        ):
            await self.move(edits)

    async def hand_over(self) -> None:
        kept = await blocking(kept_files, self.folder, self.progress.versions.shared)
        if self.opened.part_of:
            self.note(
                Delivered(f"Run {self.opened.part_of} merges the work if it is done.", self.opened.tree, kept)
            )
        else:
            await self._deliver(Contents(self.progress.result, kept))

    def clear(self) -> None:
        """What no snapshot holds stays, such as ignored files that the run made."""
        self._made.unlink(missing_ok=True)
        folders: dict[str, list[str]] = {}
        for path in self.folder.scan(unlock=True).files:
            folders.setdefault(os.path.dirname(path), []).append(path)

        def empty(folder: str) -> None:
            with contextlib.suppress(OSError):
                for path in folders[folder]:
                    os.unlink(f"{self.folder.path}/{path}")
                os.removedirs(self.folder.path / folder)  # the run's own folder is never empty

        side_by_side(empty, list(folders))
        if hasattr(self, "commands"):
            self.commands.drop_tmp()

    @contextlib.asynccontextmanager
    async def scratch(
        self, tree: str, *, undone: Iterable[LayerChange] = (), hidden: bool = False
    ) -> AsyncIterator[Scratch]:
        self._scratches.mkdir(exist_ok=True)
        folder, root = Path(tempfile.mkdtemp(dir=self._scratches)), self.project.root
        try:
            replaced = {root / each.path: each.original for each in undone}
            replaced |= await blocking(self._differing, tree, hidden, folder / "files")
            yield Scratch(root, folder, replaced)
        finally:
            await blocking(remove_tree, folder)

    async def layer_changes(self) -> list[LayerChange]:
        def find() -> list[LayerChange]:
            private = {*map(str, self._private_now())}
            return [
                each
                for each in self.commands.changes(*self._ignored.outside_layers())
                if os.path.isabs(each.path)
                or not (is_stored(each.path) or (each.original and within(each.path, private)))
            ]

        def is_stored(path: str) -> bool:
            return (self.layout.is_work(path) or self.layout.kept(path)) and not self.layout.private(path)

        return await blocking(find)

    def shows_through(self, path: str) -> bool:
        if path in self._ignored.layers:
            return not self._terms.sandboxed or self.commands.shows_through(path)
        return path in self._ignored.read_only

    def _differing(self, tree: str, hidden: bool, staged: Path) -> dict[Path, Path | None]:
        """What a scratch view shows in place of the copy's own. Its times are new, so that builds notice."""
        root, changes = self.project.root, self.snapshots.changes(self.progress.versions.tree, tree)
        self.folder.drop_bytecode()
        staged.mkdir()
        self.snapshots.export(changes, staged)
        found = {each.path: None if each.status == "D" else staged / each.path for each in changes}
        if hidden and self.layout.rules.hide:
            found |= dict.fromkeys(hidden_paths(self.folder))
            for number, path in enumerate(hidden_paths(self.project.folder())):
                found[path] = source = root / path
                if not is_folder(source):
                    found[path] = fresh = staged.with_name(f"hidden-{number}")
                    shutil.copy(source, fresh, follow_symlinks=False)
        return {root / path: source for path, source in found.items()}

    def _take(self, since: str, should_stop: ShouldStop) -> Taken:
        taken = self.folder.take(since, should_stop)
        if not (new := unignored(self.folder, self.opened.first, taken.tree)):
            return taken
        self.layout.adopt(new)
        return self.folder.take(since, should_stop)

    def _private_now(self) -> Iterable[str | Path]:
        return [*self._secrets.under(self._ignored.layers), *private_around(self._top, self.project.root)]

    async def _deliver(self, result: Contents) -> None:
        ignored = await blocking(self._ignored.changed)
        if hasattr(self, "commands"):
            ignored += (
                os.path.relpath(each, self.project.root) for each in await blocking(self.commands.altered)
            )
        await HandOver(self._ctx, self, result, ignored).make()

    def _prepare(self, should_stop: ShouldStop) -> bool:
        """Returns whether the copy had to be made."""
        root, terms = self.project.root, self._terms
        is_new = not (self._made.exists() and self.folder.path.is_dir())
        if (found := self._found) is None:
            self.exclude(output_files(root, found := self.project.folder().scan()))
            if is_new:
                remove_tree(self.own)
                make_own_folder(self.own)
            both(lambda: self._fill(should_stop) if is_new else None, partial(self._make_repository, found))
        if self.layout.excluded and not is_new:  # the copy may have an older file of that name
            self.folder.remove(filter(self.layout.is_excluded, self.folder.scan().ignored))
        if not terms.cancelling:
            with self._ignored.brought_from(found):
                view = self._view() if terms.sandboxed else None
                self.commands = Commands(root, terms.options, view, self.opened.path)
        remove_tree(self._scratches)
        if is_new:
            self.folder.vouch()
        return is_new

    def _make_repository(self, found: Listing) -> None:
        if self._terms.sandboxed and not self._terms.cancelling:
            earlier = self.snapshots.changes(self.opened.first, self.opened.tree)
            self._git_mounts = own_repositories(self.project, self.own, found.private, earlier)

    def _fill(self, should_stop: ShouldStop, guess: str = "", stored: Stored | None = None) -> None:
        rules, versions = self.layout.rules, self.progress.versions
        if self.opened.part_of and (store := self._ctx.store):  # first, as the project may track some of them
            pass_on_packages(own_folder(store, self.opened.part_of, self.layout.home), self.own)
        self.folder.fill(Contents(versions.tree, versions.shared.kept), should_stop, guess, stored)
        for path in [*rules.empty, *rules.modes]:
            with contextlib.suppress(OSError):
                if os.path.realpath(place := self.folder.path / path) == str(place):
                    if path in rules.modes and place.is_file():
                        place.chmod(rules.modes[path])
                    elif path in rules.empty:
                        place.mkdir(parents=True)
        self.folder.scan()  # the first takes longest, and the disk is still being flushed

    def _view(self) -> View:
        root, own, ignored = self.project.root, self.own, self._ignored
        readable, writable = self._git_mounts
        opened = [Path(each).resolve() for each in self._terms.options.read]
        hidden = hidden_paths(self.project.folder()) if opened else ()
        in_opened = [path for path in hidden if any(map((root / path).is_relative_to, opened))]
        return View(
            root,
            self.folder.path,
            own / "layers",
            layers=ignored.layers,
            hidden=[self.layout.home, *in_opened, *self._private_now()],
            read_only=[CONFIG],
            readable=readable | {root / path: root / path for path in ignored.read_only},
            writable=writable,
            top=self._top,
        )

    def _without_secrets(self, since: str, now: str) -> str:
        added = (each.path for each in self.snapshots.changes(since, now) if each.status == "A")
        if secrets := set(filter(holds_secrets, added)):
            secrets.difference_update(Repository(self.project.root).paths("ls-files"))
        return self.snapshots.mix(now, since, secrets)

    def _merge_edits(self, should_stop: ShouldStop) -> Changed | None:
        snapshots, versions = self.snapshots, self.progress.versions
        if where := elsewhere(self.layout):
            log(logging.WARNING, "your_edits_not_taken_up", why=f"your repository is {where}")
            return None
        with self.project.turn(should_stop) as project:
            work, kept = self._read_edits(project, versions.shared.work, should_stop), project.take_kept()
        work, kept = map(self._without_secrets, versions.shared, (work, kept))
        notes = merge(snapshots, versions.shared.kept, own := self.folder.take_kept(), kept, union=True)
        apply(
            self.folder,
            [each for each in snapshots.changes(own, notes.tree) if each.path not in notes.conflicts],
        )
        kept = snapshots.mix(kept, versions.shared.kept, notes.conflicts)
        if work != versions.shared.work:
            return replace(self._with_edits(versions.shared.work, work), shared=work, kept=kept)
        return Changed(versions.tree, "user", kept=kept) if kept != versions.shared.kept else None


def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
