"""Finding a file as the shell would see it, from outside the sandbox.

The shell sees the copy at the project's path. In a layer, it sees the project's own file wherever the copy
has none, unless the overlay has marked that file or a folder above it as removed.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from loopwarden.processes.paths import MOST_LINKS, is_folder
from loopwarden.processes.sandbox.layers import is_opaque
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.store.layout import lineage


def resolve(copy: Copy, path: str) -> str | None:
    """The path from the project's top that this one leads to, or None if it leads outside or in a circle."""
    here, ahead, links = Path("/"), list((copy.layout.root / path).parts), 0
    while ahead:
        here = Path(os.path.normpath(here / ahead.pop(0)))
        name = copy.layout.relative(here)
        place = here if name is None else next(iter(_places(copy, name)), None)
        if place and os.path.islink(place):
            if (links := links + 1) > MOST_LINKS:
                return None
            here, ahead = here.parent, [*Path(os.readlink(place)).parts, *ahead]
    return copy.layout.relative(here)


def locate(copy: Copy, name: str) -> Path:
    """Where a resolved path is on the disk."""
    if not (places := _places(copy, name)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return places[0]


def walk(copy: Copy, folder: str) -> Iterator[str]:
    """All the files under a folder that are not private, following no link."""
    folders = [folder]
    while folders:
        parent, names = folders.pop(), set[str]()
        for place in _places(copy, parent):
            with contextlib.suppress(OSError):
                names.update(os.listdir(place))
        for path in (f"{parent}/{name}" for name in sorted(names)):
            for place in _places(copy, path)[:1]:
                if copy.layout.is_private_name(path, folder=is_folder(place)):
                    continue
                if is_folder(place):
                    folders.append(path)
                else:
                    yield path


def _places(copy: Copy, name: str) -> list[Path]:
    """The copy's file, then the project's, as far as each exists and counts. Only folders count together."""
    own, users, through = copy.folder.path, copy.layout.root, False
    for path in lineage(name):
        if copy.shows_through(path):
            if (users / path).is_file():
                return [users / path] if path == name else []
            through = True
        if (own / path).is_char_device():
            return []
        if os.path.lexists(own / path):
            through = (
                through and is_folder(own / path) and not is_opaque(own / path) and is_folder(users / path)
            )
        elif path != name:
            through = through and is_folder(users / path)
    return [
        place for place in ([own / name, users / name] if through else [own / name]) if os.path.lexists(place)
    ]
