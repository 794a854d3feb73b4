"""What a coding agent gets from outside the project: the user's instructions and skills, and a folder.

That folder takes the place of the user's own, such as `~/.claude`, which has their login in it.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

from loopwarden.outside.programs import UserFiles
from loopwarden.processes import Access
from loopwarden.processes.paths import real, remove
from loopwarden.processes.toolchains import SYSTEM
from loopwarden.workspace.instructions import folders, imports
from loopwarden.workspace.store.layout import is_named_by_tools, is_never_shown


def _expanded(places: Iterable[str]) -> list[Path]:
    """One that names a variable which is not set is left out."""
    values = {name: value for name, value in os.environ.items() if value}
    paths = (
        Path(os.path.normpath(os.path.expanduser(Template(each).safe_substitute(values)))) for each in places
    )
    home = Path.home()  # the sandbox has it at its real path, and has none of the links within it
    return [
        real(home) / path.relative_to(home) if path.is_relative_to(home) else path
        for path in paths
        if path.is_absolute()
    ]


@dataclass(frozen=True, slots=True)
class UserSetup:
    files: UserFiles
    root: Path
    own: Path
    """A folder of the run's own."""
    sandboxed: bool

    @property
    def folder(self) -> Path:
        """The program's own, by the path that the program knows it by."""
        return self._users if self.sandboxed else self.own / "program"

    def in_own_folder(self, access: Access, written: Mapping[str, Any]) -> Access:
        """Give the program its folder, with the `written` JSON files and no earlier attempt's settings."""
        if not self.files.places:
            return access
        (folder := self.own / "program").mkdir(exist_ok=True)
        folder.chmod(0o700)
        shown, users = self._shown(), self._users
        inside = {path.relative_to(users).parts[0] for path in shown if users in path.parents}
        linked = set() if self.sandboxed else inside  # links stand in for the sandbox's mounts
        for name in {*self.files.instructions, *self.files.settings, *written, *linked}:
            remove(folder / name)
        for name, data in written.items():
            (folder / name).write_text(json.dumps(data))
        for name in linked:
            (folder / name).symlink_to(users / name)
        return replace(access, readable=shown, writable={users: folder})

    def with_login(self, access: Access) -> Access:
        """The user's settings are read-only, and the login can be renewed. We do not look into them."""
        places = _expanded((*self.files.places, *self.files.login_places))

        def found(names: Iterable[str]) -> dict[Path, Path]:
            paths = (Path(os.path.normpath(place / name)) for place in places for name in names)
            return {path: path for path in paths if path.exists()}

        readable = self._shown() | found((*self.files.settings, *self.files.outer_settings))
        return replace(access, network=True, own=places, readable=readable, writable=found(self.files.login))

    @property
    def _users(self) -> Path:
        return _expanded(self.files.places)[0]

    def _shown(self) -> dict[Path, Path]:
        """Each place in the sandbox, with the user's file or folder to show there."""
        if not self.files.places:
            return {}
        gatherer = _Gatherer(folders(self.root)[0], self.own)
        paths = [*(self._users / name for name in self.files.instructions), *_expanded(self.files.shared)]
        for path in (
            *paths,
            *(folder / name for folder in gatherer.top.parents for name in self.files.above),
        ):
            gatherer.show(path, path, importing=True)
        return gatherer.mounts


class _Gatherer:
    """Collects the mounts. People keep these files with their dotfiles, so it follows links and imports."""

    def __init__(self, top: Path, own: Path) -> None:
        self.top, self.mounts = top, dict[Path, Path]()
        self._blank, self._empty = own / "blank", own / "empty"
        self._blank.touch()
        self._empty.mkdir(exist_ok=True)

    def show(self, place: Path, source: Path, *, importing: bool = False) -> None:
        source, wide = real(source), (self.top, real(Path.home()))
        is_shown = any(map(place.is_relative_to, (self.top, *self.mounts)))
        too_wide = any(folder.is_relative_to(path) for folder in wide for path in (place, source))
        if is_shown or too_wide or is_never_shown(str(source)) or not os.access(source, os.R_OK):
            return
        self.mounts[place] = source
        if source.is_dir():
            self._look_through(place, source)
        elif importing and source.is_file():
            for name in imports(source.read_text("utf-8", "replace")):
                path = Path(os.path.normpath(place.parent / name))
                self.show(path, path if path.exists() else source.parent / name, importing=True)

    def _look_through(self, place: Path, source: Path) -> None:
        with contextlib.suppress(OSError):
            for entry in sorted(source.iterdir()):
                if entry.is_symlink():
                    target = Path(os.path.normpath(place / os.readlink(entry)))
                    if not any(map(target.is_relative_to, SYSTEM.split())):
                        self.show(target, entry)
                elif is_never_shown(entry.name):  # a skill may keep a key beside its script
                    self.mounts[place / entry.name] = self._empty if entry.is_dir() else self._blank
                elif entry.is_dir() and not is_named_by_tools(entry.name):
                    self._look_through(place / entry.name, entry)
