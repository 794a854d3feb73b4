"""Giving a session its copy. A run's first session reads the project, and records what it starts from."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from loopwarden.controller import Context
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.workspace.copies.copy import Copy, Terms
from loopwarden.workspace.copies.fork import Origin
from loopwarden.workspace.copies.head_start import head_start
from loopwarden.workspace.copies.in_place import InPlace
from loopwarden.workspace.copies.private.copy import PrivateCopy
from loopwarden.workspace.copies.secrets import check_hidden
from loopwarden.workspace.progress import Progress
from loopwarden.workspace.record import Excluded, Opened, WorkerKind, noted
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.index import Stored
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.listing import Listing
from loopwarden.workspace.store.locking import turn
from loopwarden.workspace.store.outputs import output_files
from loopwarden.workspace.store.patterns import Patterns
from loopwarden.workspace.store.project import Project
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Snapshots
from loopwarden.workspace.store.survey import survey
from loopwarden.workspace.versions.commits import check_free
from loopwarden.workspace.versions.history import History
from loopwarden.workspace.wording import listed


@dataclass(frozen=True, slots=True)
class Start:
    """What a new run's record needs, beside its settings."""

    root: Path
    home: Path
    worker: WorkerKind
    in_place: bool
    instructions: str
    trusted_files: Iterable[Path]
    private_files: Iterable[Path]


def copy_for(ctx: Context, progress: Progress, start: Start, terms: Terms, should_stop: ShouldStop) -> Copy:
    """It is not open yet."""
    if opened := progress.opened:
        project = Project(Layout(start.root, opened.rules, start.home, opened.protect))
        _check_resumable(ctx, progress, project, terms)
        project.layout.exclude(progress.excluded)
        project.adopt_from(opened.first, progress.versions.in_use)
        if not start.in_place:
            return PrivateCopy(ctx, progress, project, terms)
        return InPlace(ctx, progress, project, project.folder(), terms)
    snapshots = Snapshots(start.root, start.home)
    with turn(snapshots.path, should_stop):
        snapshots.prepare()
    if start.in_place:
        project, _, _ = _begin(ctx, progress, start, terms, snapshots, should_stop)
        return InPlace(ctx, progress, project, project.folder(), terms)
    with head_start(snapshots, terms.own, should_stop) as guess:
        project, found, stored = _begin(ctx, progress, start, terms, snapshots, should_stop)
        copy = PrivateCopy(ctx, progress, project, terms)
        copy.make(found, stored, guess, should_stop)
    return copy


def _check_resumable(ctx: Context, progress: Progress, project: Project, terms: Terms) -> None:
    opened, options = progress.opened, terms.options
    assert opened
    then = opened.folder, opened.until, opened.score, opened.maximize, opened.protect, opened.rules.keep
    now = (
        str(project.root),
        options.until,
        options.score,
        options.maximize,
        [*options.protect],
        [*options.keep],
    )
    if not project.snapshots.has(progress.versions.tree):
        raise UsageError(f"the run's snapshots are not in {project.layout.home}; resume it where they are")
    held_out = (opened.holdout, opened.rules.hide) == (options.holdout, [*options.hide])
    if (then != now or not held_out) and not terms.cancelling:
        raise UsageError(f"run {ctx.run_id} began with another folder, check or score; resume it with those")


def _begin(
    ctx: Context,
    progress: Progress,
    start: Start,
    terms: Terms,
    snapshots: Snapshots,
    should_stop: ShouldStop,
) -> tuple[Project, Listing, Stored | None]:
    """Returns the project, with what was found in it and what was stored."""
    root, options = start.root, terms.options
    origin = Origin(ctx, snapshots, progress.continues) if progress.continues else None
    _warn_of_dead_run(ctx, snapshots.last_run)
    if options.branch and not origin:  # a run that continues one with that branch gets a number after it
        check_free(Repository(root), options.branch)
    with turn(snapshots.path, should_stop):
        if origin and start.in_place:
            origin.rewind(options.keep, should_stop)  # first, as it may bring back an older .gitignore
        layout, listing, sizes = survey(
            root,
            start.home,
            start.trusted_files,
            start.private_files,
            options.keep,
            options.protect,
            origin.files() if origin else (),
            options.hide,
        )
        rules, folder = layout.rules, (project := Project(layout)).folder()
        listing = listing or folder.scan(unlock=True)
        if outputs := output_files(root, listing):
            layout.exclude(outputs)
            listing = folder.scan()
        check_hidden(folder, options.read)
        unmatched = _check_globs(listing, options.protect, options.keep)
        found, too_large = folder.take(None, should_stop, listing, sizes)
        kept = folder.take_kept()
        snapshots.add_to_list("runs", ctx.run_id)
    tree = origin.starting_from(found, layout) if origin and not start.in_place else found
    if origin and (notice := origin.notice(layout, tree)):
        ctx.record(ev.Told(notice))
    if rules.private_files:
        log(logging.INFO, "private_files", files=listed(rules.private_files))
    opened = Opened(
        folder=str(root),
        home=str(start.home),
        tree=tree,
        rules=rules,
        protect=list(options.protect),
        until=options.until,
        score=options.score,
        maximize=options.maximize,
        holdout=options.holdout,
        unmatched=unmatched,
        worker=start.worker,
        instructions=start.instructions,
        in_place=start.in_place,
        found=found if found != tree else "",
        kept=kept,
        branch=options.branch,
        path=os.environ.get("PATH"),
    )
    ctx.record(noted(opened))
    if excluded := [*outputs, *too_large]:
        ctx.record(noted(Excluded(excluded)))
        layout.exclude(excluded)
    return project, listing, folder.stored


def _warn_of_dead_run(ctx: Context, last: str | None) -> None:
    with contextlib.suppress(UnknownRun):
        if ctx.store and last and ctx.store.run(last).status == "interrupted":
            history = History.of(ctx.store, last)
            if history and (history.opened.in_place or history.is_unfinished):
                note = f"run {last} died on this folder, so this run takes up whatever it left unfinished"
                log(logging.WARNING, "unfinished_work", note=note)


def _check_globs(listing: Listing, protect: Collection[str], keep: Collection[str]) -> list[str]:
    """A pattern that matches no file may be misspelt. Returns those of `protect`."""
    unmatched = []
    for glob in (*protect, *keep):
        if any(map(Patterns([glob.removeprefix("!")]).match, listing.visible)):
            continue
        if re.search(r"(?<!\\)[, ]", glob.strip()):
            raise UsageError(
                f"the pattern {glob!r:.80} matches no file, and looks like a list; give each pattern "
                "apart, or put a backslash before a comma or space that is part of a name"
            )
        if glob in protect:
            log(logging.WARNING, "protect_matches_nothing_yet", glob=glob)
            unmatched.append(glob)
    return unmatched
