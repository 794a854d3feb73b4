"""Temporary folders that do not outlive a killed process for long."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "loopwarden-temp-"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder, which is locked while it is in use. The kernel drops a killed owner's lock."""
    remove_abandoned_folders()
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with _locked(folder) as ours:
            if ours:  # or else another process took it for abandoned, before we had locked it
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return


def remove_abandoned_folders() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder) as abandoned:
            if abandoned and folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Whether we have the lock of a folder that is still there."""
    import fcntl

    with contextlib.ExitStack() as stack:
        try:
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = folder.exists()
        except (BlockingIOError, FileNotFoundError):
            locked = False
        yield locked
