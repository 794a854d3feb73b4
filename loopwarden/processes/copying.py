"""Copying one file, link or folder, and telling later whether the copy still matches its original."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from pathlib import Path

from loopwarden.processes.paths import is_folder

FOLDER = [-1, -1]
"""The signature of every folder."""
_FICLONE = 0x40049409
_AnyPath = str | os.PathLike[str]


def signature(path: _AnyPath) -> list[int] | None:
    """A copy has the size and the time of its original. Sockets and devices are not copied."""
    with contextlib.suppress(OSError):
        facts = os.lstat(path)
        if stat.S_ISDIR(facts.st_mode):
            return FOLDER
        if stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
            return [facts.st_size, facts.st_mtime_ns]
    return None


def copy_entry(entry: _AnyPath, target: _AnyPath, partial: Path, room: int = sys.maxsize) -> int:
    """Returns the bytes that it wrote, and fails if they would be more than `room`.

    A file appears whole or not at all. Where the file system allows, it shares its original's blocks.
    """
    import fcntl

    written = 0
    if is_folder(entry):
        os.mkdir(target)
        return written
    partial.unlink(missing_ok=True)
    if os.path.islink(entry):
        partial.symlink_to(os.readlink(entry))
    else:
        with open(entry, "rb") as source, partial.open("wb") as copy:
            try:
                fcntl.ioctl(copy, _FICLONE, source.fileno())
            except OSError:
                if (written := os.fstat(source.fileno()).st_size) > room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                shutil.copyfileobj(source, copy)
    shutil.copystat(entry, partial, follow_symlinks=False)
    shutil.move(partial, target)
    return written
