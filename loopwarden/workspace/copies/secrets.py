"""Finding private and hidden paths in ignored folders, which a scan does not enter."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from loopwarden.errors import UsageError
from loopwarden.processes.paths import is_folder
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.listing import SETTLE_SECONDS, entries
from loopwarden.workspace.store.patterns import Patterns


class _Reading(NamedTuple):
    signature: tuple[int, ...]
    private: list[str]
    folders: list[str]


class Secrets:
    """It is asked before every command, so it reads again only the folders whose times have changed."""

    def __init__(self, layout: Layout, top: Path) -> None:
        self._layout, self._top = layout, top
        self._readings: dict[str, _Reading] = {}

    def under(self, tops: Iterable[str]) -> Iterator[str]:
        """Installed packages are passed over, since their test keys are no secrets."""
        folders = list(tops)
        while folders:
            if os.path.basename(folder := folders.pop()) == ".git":
                yield f"{folder}/config"  # a remote's address may hold a token
            elif not self._layout.is_made_by_tools(folder):
                with contextlib.suppress(OSError):
                    reading = self._read(folder)
                    folders += reading.folders
                    yield from reading.private

    def _read(self, folder: str) -> _Reading:
        facts = os.lstat(f"{self._top}/{folder}")
        signature = (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns)
        if (last := self._readings.get(folder)) and last.signature == signature:
            return last
        reading = _Reading(signature if time.time() - facts.st_ctime > SETTLE_SECONDS else (), [], [])
        for name, shape in entries(self._top / folder):
            path = f"{folder}/{name}"
            if name != ".git" and self._layout.is_private_name(path, folder=shape == "folder"):
                reading.private.append(path)
            elif shape == "folder":
                reading.folders.append(path)
        self._readings[folder] = reading
        return reading


def hidden_paths(folder: Folder) -> list[str]:
    """The files and whole folders there that are only for the holdout."""
    layout, listing = folder.layout, folder.scan()
    private = [*listing.private, *Secrets(layout, folder.path).under(listing.skipped)]
    return [path for path in private if layout.hidden(path, folder=is_folder(folder.path / path))]


def check_hidden(folder: Folder, opened: Iterable[str]) -> None:
    """A misspelt pattern would hide nothing, and nobody would notice."""
    if not (globs := folder.layout.rules.hide):
        return
    paths = hidden_paths(folder)
    names = [f"{path}/" if is_folder(folder.path / path) else path for path in paths]
    for glob in (each for each in globs if not each.startswith("!")):
        within_another = glob.lstrip("/").startswith(tuple(name for name in names if name.endswith("/")))
        if not (within_another or any(map(Patterns([glob]).match, names))):
            raise UsageError(f"hide {glob!r:.80} matches no file, apart from installed packages and secrets")
    for each in opened:
        if any(Path(each).resolve().is_relative_to(folder.path / path) for path in paths):
            raise UsageError(f"read would show {each}, which is hidden; leave out one of the two")
