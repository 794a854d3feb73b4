"""Paths on a disk where a command may have left links, locked folders or programs of its own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

MOST_LINKS = 40  # as in Linux


def real(path: str | Path) -> Path:
    """Unlike `Path.resolve`, it does not fail on a loop of links."""
    return Path(os.path.realpath(path))


def is_folder(path: str | os.PathLike[str]) -> bool:
    """A link to one is not."""
    return os.path.isdir(path) and not os.path.islink(path)


def name_for(path: Path) -> str:
    """A short file name that stands for this path."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def program(name: str, project: Path) -> str | None:
    """Where a program is, passing over any part of PATH in which the model could plant one."""
    safe = [
        each for each in os.get_exec_path() if os.path.isabs(each) and not real(each).is_relative_to(project)
    ]
    return shutil.which(name, path=os.pathsep.join(safe))


def shell(project: Path) -> str:
    return program("bash", project) or "/bin/sh"


def links_on_the_way(path: Path) -> dict[Path, str]:
    """Each link that is followed to reach this absolute path, with the link's text."""
    links: dict[Path, str] = {}
    here, ahead = Path("/"), list(path.parts)
    for _ in range(MOST_LINKS):
        while ahead and not os.path.islink(here := Path(os.path.normpath(here / ahead.pop(0)))):
            pass
        if not os.path.islink(here):
            break
        links[here] = os.readlink(here)
        here, ahead = here.parent, [*Path(links[here]).parts, *ahead]
    return links


def steps(top: Path, path: Path) -> list[Path]:
    """The paths from just under `top` down to `path` itself."""
    parts = path.relative_to(top).parts
    return [top.joinpath(*parts[: count + 1]) for count in range(len(parts))]


def entries_under(folder: Path, skipped: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """All that can be read under a folder, each folder before what is in it. No link is followed."""
    folders = [str(folder)]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.path not in skipped:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def opened_entries_under(folder: Path) -> Iterator[os.DirEntry[str]]:
    """The same for a folder of our own. Caches, such as Go's, lock their folders, so each is opened first."""
    with contextlib.suppress(OSError):
        folder.chmod(stat.S_IRWXU)
    for entry in entries_under(folder):
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False) and not os.access(entry, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(entry, entry.stat().st_mode | stat.S_IRWXU)
        yield entry


def remove(path: Path) -> None:
    """Remove whatever is there."""
    remove_tree(path)
    path.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    """Remove a folder in which commands have worked, as far as that can be done."""
    if not is_folder(folder):
        return
    for _ in opened_entries_under(folder):
        pass
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
