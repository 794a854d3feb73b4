"""Reading a project's rules, once, as a run starts."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import loopwarden
from loopwarden.errors import UsageError
from loopwarden.text import encodable
from loopwarden.workspace.store.layout import Layout, Rules, holds_secrets
from loopwarden.workspace.store.limits import LIMITS, MOST_BYTES, MOST_FILES
from loopwarden.workspace.store.listing import Listing, entries
from loopwarden.workspace.store.patterns import Patterns, is_ignored, read_ignore_file
from loopwarden.workspace.store.repository import Repository


def survey(
    root: Path,
    home: Path,
    trusted: Iterable[Path],
    private: Iterable[Path] = (),
    keep: Iterable[str] = (),
    protect: Iterable[str] = (),
    work: Collection[str] = (),
    hide: Iterable[str] = (),
) -> Layout:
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
    found = _walk(layout)
    # Only now is it known what we would leave out ourselves, as a cache or an environment.
    layout.add_tracked(sorted(filter(layout.ignored, tracked)))
    untracked = (path for path in found.visible if path not in tracked and path not in work)
    links = (path for path in found.private if (root / path).is_symlink() and not layout.hidden(path))
    targets = (Path(os.path.realpath(root / path)) for path in links)
    layout.add_private([*filter(holds_secrets, untracked), *_inside(root, targets)])
    return layout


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


def _walk(layout: Layout) -> Listing:
    """Add to the rules what a walk finds: ignore files, environments, empty folders and private modes."""
    rules, found, size = layout.rules, Listing(folders=[""]), 0
    while found.folders:
        folder, counted = found.folders.pop(), len(found.files)
        with contextlib.suppress(OSError):  # it has just gone, or is not ours to read
            _note_mode(layout, folder)
            prefix = f"{folder}/" if folder else ""
            inside = {prefix + name: shape for name, shape in entries(layout.root / folder)}
            rules.empty += [] if inside else [folder]
            rules.environments += (
                path
                for path, shape in inside.items()
                if shape != "file" and os.path.exists(f"{layout.root}/{path}/pyvenv.cfg")
            )
            if f"{prefix}.gitignore" in inside:
                layout.add_ignore_file(folder)
            for path, shape in inside.items():
                getattr(found, layout.classify(path, shape)).append(path)
            size += sum(_note_mode(layout, path) for path in found.files[counted:])
        if len(found.files) > MOST_FILES or size > MOST_BYTES:
            raise UsageError(
                f"{layout.root} is too large to snapshot: {LIMITS}; "
                "name what is not the work in its .gitignore"
            )
    return found


def _note_mode(layout: Layout, path: str) -> int:
    """Returns its size."""
    try:
        facts = os.lstat(f"{layout.root}/{path}")
    except OSError:
        return 0
    read_only_folder = stat.S_ISDIR(facts.st_mode) and not facts.st_mode & stat.S_IWUSR
    if read_only_folder or not facts.st_mode & stat.S_IROTH:
        layout.rules.modes[encodable(path)] = stat.S_IMODE(facts.st_mode)
    return facts.st_size


def _inside(root: Path, paths: Iterable[Path]) -> list[str]:
    return [path.relative_to(root).as_posix() for path in paths if root in path.parents]
