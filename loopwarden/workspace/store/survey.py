"""Reading a project's rules, once, as a run starts."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import loopwarden
from loopwarden.errors import UsageError
from loopwarden.text import encodable
from loopwarden.workspace.store.layout import Layout, Rules, holds_secrets
from loopwarden.workspace.store.limits import LIMITS, MOST_BYTES, MOST_FILES
from loopwarden.workspace.store.listing import Listing, entries
from loopwarden.workspace.store.patterns import Patterns, is_ignored, read_ignore_file
from loopwarden.workspace.store.repository import Repository


class Survey(NamedTuple):
    """The rules, and what was seen on the way to them, which spares the first snapshot a second look."""

    layout: Layout
    listing: Listing | None
    """None if the last rules to be found would change it."""
    sizes: dict[str, int]
    """Those of the files that are plainly readable."""


def survey(
    root: Path,
    home: Path,
    trusted: Iterable[Path],
    private: Iterable[Path] = (),
    keep: Iterable[str] = (),
    protect: Iterable[str] = (),
    work: Collection[str] = (),
    hide: Iterable[str] = (),
) -> Survey:
    """Read the folder's rules, with those of the repository around it, if there is one.

    `trusted` are files that run outside the sandbox, and `private` ones hold secrets. Those of `work`
    are an earlier run's, and so are no secrets, whatever their names.
    """
    rules = Rules(
        private_files=_inside(root, [file.resolve() for file in private]), keep=list(keep), hide=list(hide)
    )
    # Where one is named by a link, the link must not be replaced either.
    fixed = sorted({path for file in trusted for path in (file.resolve(), file.parent.resolve() / file.name)})
    fixed.append(Path(loopwarden.__file__).resolve().parent)
    repository, tracked = Repository(root), set[str]()
    if top := repository.top():
        exclude, hooks = repository.place("info/exclude"), repository.place("hooks")
        rules.ignores = _outer_ignores(repository, top, exclude)
        rules.head, rules.unmerged = repository.commit_named("HEAD"), repository.unmerged()
        rules.branch = repository.branch()
        tracked = set(repository.paths("ls-files"))
        fixed.append(hooks.parent if hooks.name == "_" else hooks)  # husky's stubs call the folder above
    rules.fixed = _inside(root, fixed)
    rules.environments = _inside(root, [Path(sys.prefix).resolve()])
    layout = Layout(root, rules, home, protect)
    sizes: dict[str, int] = {}
    found = _walk(layout, sizes)
    before = len(rules.tracked), len(rules.private_files)
    # Only now is it known what we would leave out ourselves, as a cache or an environment.
    unsure = tracked.difference(found.files).union(layout.found_ignored(tracked))
    layout.add_tracked(sorted(filter(layout.ignored, unsure)))
    untracked = sorted(set(found.visible).difference(tracked, work))
    links = (path for path in found.private if (root / path).is_symlink() and not layout.hidden(path))
    targets = (Path(os.path.realpath(root / path)) for path in links)
    layout.add_private([*filter(holds_secrets, untracked), *_inside(root, targets)])
    return Survey(layout, None if (len(rules.tracked), len(rules.private_files)) != before else found, sizes)


def _outer_ignores(repository: Repository, top: Path, exclude: Path) -> list[tuple[str, list[str]]]:
    """The ignore files outside the folder. If they ignore all of it, it is no part of the repository."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore").expanduser()
    personal = repository.ask("config", "--path", "core.excludesFile") or config
    above = [folder for folder in reversed(repository.root.parents) if folder.is_relative_to(top)]
    outer = [read_ignore_file(top, top / personal), read_ignore_file(top, exclude)]
    outer += (read_ignore_file(folder, folder / ".gitignore") for folder in above)
    files = [(base, Patterns(lines)) for base, lines in outer]
    if any(is_ignored(files, f"{folder}/") for folder in [*above, repository.root][1:]):
        return []
    return [(base, lines) for base, lines in outer if lines]


def _walk(layout: Layout, sizes: dict[str, int]) -> Listing:
    """Add to the rules what a walk finds: ignore files, environments, empty folders and private modes."""
    rules, found, size, root = layout.rules, Listing(folders=[""]), 0, str(layout.root)
    while found.folders:
        folder, counted = found.folders.pop(), len(found.files)
        with contextlib.suppress(OSError):  # it has just gone, or is not ours to read
            _note_modes(layout, [folder], {})
            prefix, inside = f"{folder}/" if folder else "", entries(f"{root}/{folder}")
            found.empty += [] if inside else [folder]
            rules.environments += (
                prefix + name
                for name, shape in inside
                if shape != "file" and os.path.exists(f"{root}/{prefix}{name}/pyvenv.cfg")
            )
            if ".gitignore" in dict(inside):
                layout.add_ignore_file(folder)
            for (name, _), kind in zip(inside, layout.classify(folder, inside), strict=True):
                getattr(found, kind).append(prefix + name)
            size += _note_modes(layout, found.files[counted:], sizes)
        if len(found.files) > MOST_FILES or size > MOST_BYTES:
            raise UsageError(
                f"{layout.root} is too large to snapshot: {LIMITS}; "
                "name what is not the work in its .gitignore"
            )
    rules.empty = list(found.empty)
    return found


def _note_modes(layout: Layout, paths: list[str], sizes: dict[str, int]) -> int:
    """Returns their total size."""
    total, root, user = 0, str(layout.root), os.geteuid()
    for path in paths:
        try:
            facts = os.lstat(f"{root}/{path}")
        except OSError:
            continue
        total, mode = total + facts.st_size, facts.st_mode
        if not mode & stat.S_IROTH or (not mode & stat.S_IWUSR and stat.S_ISDIR(mode)):
            layout.rules.modes[encodable(path)] = stat.S_IMODE(mode)
        if mode & stat.S_IRUSR and facts.st_uid == user:
            sizes[path] = facts.st_size
    return total


def _inside(root: Path, paths: Iterable[Path]) -> list[str]:
    return [path.relative_to(root).as_posix() for path in paths if root in path.parents]
