"""Finding the files that our own output goes to, as with `> night.log`, `nohup` or `| tee night.log`."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from loopwarden.workspace.store.listing import Listing

Identity = tuple[int, int]


def output_files(root: Path, listing: Listing) -> list[str]:
    """Those in the folder that the model could otherwise change."""
    written = list(_written_by_us())
    pipes = {_identity(facts) for facts in written if stat.S_ISFIFO(facts.st_mode)}
    written += _written_downstream(pipes)
    files = {_identity(facts) for facts in written if stat.S_ISREG(facts.st_mode)}
    endings = tuple(_names_of(files))
    return [path for path in listing.visible if path.endswith(endings) and _is_among(root, path, files)]


def _names_of(files: set[Identity]) -> Iterator[str]:
    """How their paths end. Only Linux tells, and elsewhere any path could be one."""
    if files and not os.path.isdir("/proc/self/fd"):
        yield ""
    for process in (Path("/proc/self"), *_our_group()) if files else ():
        yield from (link.name for link, facts, _ in _handles(process) if _identity(facts) in files)


def _is_among(root: Path, path: str, files: set[Identity]) -> bool:
    with contextlib.suppress(OSError):
        return _identity(os.lstat(f"{root}/{path}")) in files
    return False


def _written_by_us() -> Iterator[os.stat_result]:
    """Standard output and error, and all that is open only for writing: their copies, and log handlers."""
    import fcntl

    for handle in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if handle in (1, 2) or fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                yield os.fstat(handle)


def _written_downstream(pipes: set[Identity]) -> Iterator[os.stat_result]:
    """What the rest of our pipeline writes to. Only Linux tells."""
    handles = [list(_handles(process)) for process in (_our_group() if pipes else ())]
    while readers := [
        each for each in handles if any(reads and _identity(facts) in pipes for _, facts, reads in each)
    ]:
        handles = [each for each in handles if each not in readers]
        written = [facts for each in readers for _, facts, reads in each if not reads]
        pipes = {_identity(facts) for facts in written if stat.S_ISFIFO(facts.st_mode)}
        yield from written


def _our_group() -> list[Path]:
    return [each for each in Path("/proc").glob("[0-9]*") if _is_in_our_group(int(each.name))]


def _is_in_our_group(process: int) -> bool:
    with contextlib.suppress(OSError):
        return process != os.getpid() and os.getpgid(process) == os.getpgrp()
    return False


def _handles(process: Path) -> Iterator[tuple[Path, os.stat_result, bool]]:
    """Each open file's path and facts, and whether it is open for reading."""
    with contextlib.suppress(OSError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                yield link.readlink(), link.stat(), bool(link.lstat().st_mode & stat.S_IRUSR)


def _identity(facts: os.stat_result) -> Identity:
    return facts.st_dev, facts.st_ino
