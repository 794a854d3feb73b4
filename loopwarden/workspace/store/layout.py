"""Which paths of a project are the work, and which are ignored, protected or private.

The rules are read once, when a run starts. A model that edits `.gitignore` can therefore neither hide
its work from a revert nor bring the user's ignored files within reach of one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from loopwarden.workspace.store.listing import Entry, Kind, Shape
from loopwarden.workspace.store.patterns import Patterns, is_ignored, read_ignore_file

CONFIG = "loopwarden.toml"
PARTIAL = ".loopwarden-partial"
"""How the name of a file begins while we write it."""

_ALWAYS_PRIVATE = re.compile(
    r"\.git|\.loopwarden|\.envrc|\.env(?!.*\.(example|sample|template|dist)$)(\..*)?", re.I | re.S
)
_SECRET_FILE = re.compile(
    r"(?!.*(example|sample|template))(.*\.(env|pem|key|p12|pfx|jks|keystore|kdbx|tfvars|tfstate(\.backup)?)"
    r"|\.(netrc|npmrc|pypirc|pgpass|my\.cnf|git-credentials|htpasswd|dev\.vars)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?)(\.(json|ya?ml|toml|txt|ini|cfg|conf|properties))?"
    r"|service[_-]?account.*\.json)",
    re.I | re.S,
)
_SECRET_FOLDER = re.compile(r"secrets|\.(secrets?|credentials|ssh|aws|gnupg|kube)", re.I)
_CACHES = re.compile(r"\.\w+_cache|\.hypothesis|__pycache__")
_ENVIRONMENTS = (".tox", ".nox", ".venv", "node_modules")
_BATCH = 100


@dataclass
class Rules:
    """What the project said about itself at the start. Paths are relative to it."""

    ignores: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each ignore file's absolute base folder and lines, the weakest first."""
    tracked: list[str] = field(default_factory=list)
    """Files that the user's repository tracks although a rule, its own or ours, ignores them."""
    environments: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    """Always protected, as they run with the user's rights: git hooks, tool files and our own code."""
    modes: dict[str, int] = field(default_factory=dict)
    """Modes that git would forget: of what not everyone may read, and of read-only folders."""
    private_files: list[str] = field(default_factory=list)
    """Files that are private, though no rule on names and ignored paths says so."""
    keep: list[str] = field(default_factory=list)
    """The patterns of the notes and logs that no revert touches."""
    hide: list[str] = field(default_factory=list)
    """The patterns of the files that only the holdout sees. They count as private."""
    head: str = ""
    """The commit that the user's repository was at."""
    branch: str | None = None
    """The one that was checked out there, or "" if none was."""
    unmerged: list[str] | None = None
    """The files with conflicts, if that repository was in the middle of a merge or the like."""


class Layout:
    """Private paths are out of the model's reach, protected ones are put back, and ignored ones stay."""

    def __init__(self, root: Path, rules: Rules, home: Path, protect: Iterable[str] = ()) -> None:
        self.root, self.rules, self.home = root, rules, home
        self._protect, self._keep = Patterns(protect), Patterns(rules.keep)
        self._hide = Patterns(rules.hide)
        self._private = {*rules.private_files, self.relative(home)}
        self._fixed = tuple(f"{path}/" for path in rules.fixed)
        self._ignores = [(base, Patterns(lines)) for base, lines in rules.ignores]
        self._tracked = {part for path in rules.tracked for part in lineage(path)}
        self._verdicts: dict[tuple[str, bool], bool] = {}
        self.excluded: frozenset[str] = frozenset()
        """Files and folders that are no part of the work, whatever the rules say."""
        self.adopted: frozenset[str] = frozenset()

    def add_ignore_file(self, folder: str) -> None:
        """Make a folder's `.gitignore` one of the rules. Do so before that folder is first scanned."""
        base, lines = read_ignore_file(self.root / folder, self.root / folder / ".gitignore")
        self.rules.ignores.append((base, lines))
        self._ignores.append((base, Patterns(lines)))

    def exclude(self, paths: Iterable[str]) -> None:
        if new := set(paths) - self.excluded:
            self.excluded |= new

    def add_tracked(self, paths: list[str]) -> None:
        self.rules.tracked += paths
        self._tracked.update(name for path in paths for name in lineage(path))

    def adopt(self, paths: list[str]) -> None:
        """Make these files part of the work, though a rule ignores them."""
        self.add_tracked(paths)
        self.adopted |= frozenset(paths)

    def add_private(self, paths: list[str]) -> None:
        self.rules.private_files += paths
        self._private.update(paths)

    def is_excluded(self, path: str) -> bool:
        return within(path, self.excluded)

    def relative(self, path: Path) -> str | None:
        """`path` from the root, "" for the root itself, or None if it is outside."""
        return "/".join(path.relative_to(self.root).parts) if path.is_relative_to(self.root) else None

    def private(self, path: str, *, folder: bool = False) -> bool:
        return any(self.is_private_name(name, folder=folder or name != path) for name in lineage(path))

    def hidden(self, path: str, *, folder: bool = False) -> bool:
        """Whether it is kept from the worker for the holdout. What is always private is no such path."""
        if not self._hide.match(f"{path}/" if folder else path):
            return False
        return path != self.relative(self.home) and not _ALWAYS_PRIVATE.fullmatch(path.rpartition("/")[2])

    def protected(self, path: str) -> bool:
        named = path.rpartition("/")[2].lower() == CONFIG or self._protect.match(path)
        return (named or f"{path}/".startswith(self._fixed)) and not self.is_excluded(path)

    def kept(self, path: str) -> bool:
        """Whether it is a note or a log, which the model may write and which is no part of a version."""
        return self._keep.match(path) and not (self.protected(path) or self.is_excluded(path))

    def left_alone(self, path: str) -> bool:
        """Whether no revert may touch it, even if an older snapshot holds it."""
        return self.is_excluded(path) or self.kept(path)

    def ignored(self, path: str, *, folder: bool = False) -> bool:
        """Whether a rule ignores `path` or a folder above it."""
        if (verdict := self._verdicts.get((path, folder))) is None:
            parent = path.rpartition("/")[0]
            verdict = (
                (folder and self.is_made_by_tools(path))
                or (bool(parent) and self.ignored(parent, folder=True))
                or is_ignored(self._ignores, f"{self.root}/{path}/" if folder else f"{self.root}/{path}")
            )
            self._verdicts[path, folder] = verdict
        return verdict

    def found_ignored(self, files: Collection[str]) -> list[str]:
        """Those that have been found ignored so far. A scan asks that of any protected file that may be."""
        return [path for (path, _), verdict in self._verdicts.items() if verdict and path in files]

    def outermost_ignored(self, path: str, *, folder: bool = False) -> str:
        """The highest folder around `path` that is ignored and holds no tracked file, or else `path`."""
        folders = lineage(path) if folder else lineage(path)[:-1]
        found = (name for name in folders if name not in self._tracked and self.ignored(name, folder=True))
        return next(found, path)

    def is_work(self, path: str) -> bool:
        """Whether a version holds this file."""
        wanted = not self.ignored(path) or path in self._tracked or self.protected(path)
        return wanted and not self.left_alone(path)

    def is_made_by_tools(self, folder: str) -> bool:
        """Whether it is a cache, or holds installed packages."""
        return is_named_by_tools(folder) or folder in self.rules.environments

    def classify(self, folder: str, entries: list[Entry]) -> list[Kind]:
        """The kind of each entry of a folder. Most are plain files of the work, which are told in batches."""
        prefix, kinds = f"{folder}/" if folder else "", list[Kind]()
        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            plain = [name for name, shape in batch if shape == "file" and not name.startswith((".", "__pyc"))]
            work = set(plain if plain and self._no_rule_names(prefix, plain) else ())
            kinds += (
                "files" if name in work else self._classify(prefix + name, shape) for name, shape in batch
            )
        return kinds

    def _no_rule_names(self, prefix: str, names: list[str]) -> bool:
        if prefix and (self.ignored(prefix[:-1], folder=True) or self.is_excluded(prefix[:-1])):
            return False
        paths, place = [prefix + name for name in names], f"{self.root}/{prefix}"
        if not (self._private.isdisjoint(paths) and self.excluded.isdisjoint(paths)):
            return False
        ignores = ((place[len(base) :], each) for base, each in self._ignores if place.startswith(base))
        return not any(
            patterns and patterns.may_match_any([way + name for name in names])
            for way, patterns in ((prefix, self._keep), (prefix, self._hide), *ignores)
        )

    def _classify(self, path: str, shape: Shape) -> Kind:
        parent, _, name = path.rpartition("/")
        if name == ".git" and parent and self.ignored(parent, folder=True):
            return "skipped" if shape == "folder" else "ignored"  # a build may clone repositories there
        if self.is_private_name(path, folder=shape == "folder") or (name, shape) == (".gitmodules", "link"):
            return "private"  # git refuses to store that link
        if name == "__pycache__" or name.startswith(PARTIAL):
            return "bytecode" if name == "__pycache__" else "partial"
        if shape == "folder":
            return "folders" if self._worth_entering(path) else "skipped"
        if shape != "other" and self.is_work(path):
            return "files"
        return "kept" if shape != "other" and self.kept(path) else "ignored"

    def is_private_name(self, path: str, *, folder: bool) -> bool:
        """The same as `private`, if the folder around it is known not to be."""
        parent, _, name = path.rpartition("/")
        if path in self._private or _ALWAYS_PRIVATE.fullmatch(name):
            return True
        if self.rules.hide and self.hidden(path, folder=folder):
            return True
        if not (
            (_SECRET_FOLDER if folder else _SECRET_FILE).fullmatch(name) and self.ignored(path, folder=folder)
        ):
            return False
        return path not in self._tracked and not any(map(self.is_made_by_tools, lineage(parent)))

    def _worth_entering(self, path: str) -> bool:
        if path in self.excluded:
            return False
        if path in self._tracked or not self.ignored(path, folder=True):
            return True
        # A protected or kept file may be in an ignored folder.
        return bool(self._protect or self._keep) and not self.is_made_by_tools(path)


def holds_secrets(path: str) -> bool:
    """Whether a file that git does not track is where people keep keys, to go by its name or its folder's."""
    *folders, name = path.split("/")
    return bool(_SECRET_FILE.fullmatch(name)) or any(map(_SECRET_FOLDER.fullmatch, folders))


def is_never_shown(path: str) -> bool:
    """The same, or whether it has a name that is private even in a project that tracks it."""
    return holds_secrets(path) or bool(_ALWAYS_PRIVATE.fullmatch(path.rpartition("/")[2]))


def is_named_by_tools(folder: str) -> bool:
    return is_cache(folder) or folder.rpartition("/")[2] in _ENVIRONMENTS


def is_cache(folder: str) -> bool:
    return bool(_CACHES.fullmatch(folder.rpartition("/")[2]))


def lineage(path: str) -> list[str]:
    """`a`, `a/b` and `a/b/c`, for the last of them."""
    return [path[: slash.start()] for slash in re.finditer("/", path)] + [path]


def within(path: str, places: Collection[str]) -> bool:
    """Whether `path` is one of these places, or is under one."""
    return bool(places) and any(name in places for name in lineage(path))
