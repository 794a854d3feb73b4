"""Storing a list of files as a snapshot, and reading again only those that have changed.

Only git's plumbing runs, on the files that we name. So git converts no bytes, and does not take a nested
repository for a submodule.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loopwarden.workspace.store.git import BIG_FILE, ShouldStop, check_not_stopped, names
from loopwarden.workspace.store.layout import within
from loopwarden.workspace.store.limits import excess, within_limits
from loopwarden.workspace.store.snapshots import Snapshots
from loopwarden.workspace.store.threads import both

PACKED_FROM = 2_000
"""With so many files, a first snapshot is one pack. A stored file for each takes many times as long."""

Unlock = Callable[[str, int], None]
Paths = tuple[Collection[str], Collection[str]]
"""The files to store, and others that count as old, so that their folder is never left out as a new one."""


class Taken(NamedTuple):
    tree: str
    """The snapshot's id."""
    too_large: list[str]
    """The files and folders that were left out, to keep within the limits."""


class Stored(NamedTuple):
    """A snapshot, with the size of each of its files."""

    tree: str
    sizes: dict[str, int]


class Index:
    def __init__(self, snapshots: Snapshots, folder: Path, file: Path) -> None:
        self._snapshots, self._folder, self._file = snapshots, folder, file
        self._git = partial(snapshots.git, index=file, work_tree=folder)
        self._is_indexed = False
        """Whether git's index holds what was `stored`."""
        self.stored: Stored | None = None

    def take(
        self,
        listed: Callable[[], Paths],
        since: str | None,
        unlock: Unlock,
        should_stop: ShouldStop | None,
        measured: Mapping[str, int],
    ) -> Taken:
        git = partial(self._git, should_stop=should_stop)
        known = self.stored if self._is_indexed else None
        self.stored, self._is_indexed = None, False  # after a failure, nothing is known of the index
        if not known:
            self._unlock_index()
        # Git finds the files that have changed, and we look only at those and at new ones.
        found, differing = both(
            listed, lambda: names(git("diff-files", "--name-only", "-z")) if known else []
        )
        paths, staying = found
        files, sizes = set(paths), known.sizes if known else {}
        gone = (sizes.keys() if known else set(names(git("ls-files", "-z")))) - files
        changed = files.difference(sizes) | files.intersection(differing)
        for path in gone | changed:
            sizes.pop(path, None)
        sizes |= {path: measured[path] for path in changed.intersection(measured)}
        sizes |= self._sizes(changed.difference(measured), unlock, should_stop)
        too_large = []
        if not within_limits(sizes):
            too_large = excess(sizes, self._snapshots.file_sizes(since) | dict.fromkeys(staying, 0))
            left_out = set(too_large)
            sizes = {path: size for path, size in sizes.items() if not within(path, left_out)}
        if since is None and len(sizes) >= PACKED_FROM and not self._file.exists():
            self.stored = Stored(self._pack(sizes, git), sizes)
            return Taken(self.stored.tree, too_large)
        if len(sizes) < len(files):
            gone |= files.difference(sizes)
        _update(git, gone, {path: sizes[path] for path in changed - gone})
        tree = known.tree if known and not (gone or changed) else git("write-tree").decode().strip()
        self._remember(Stored(tree, sizes))
        return Taken(tree, too_large)

    def guess(self, tree: str, objects: Path, should_stop: ShouldStop) -> int:
        """Write a tree of another repository into the empty folder, for `check_out` to correct.

        Returns the number of files.
        """
        workers = max((os.cpu_count() or 1) - 1, 1)  # the project is being read meanwhile
        words = ("-c", f"checkout.workers={workers}", "read-tree", "--reset", "-u", tree)
        self._git(*words, borrowing=objects, should_stop=should_stop)
        return self._count()

    def check_out(
        self, tree: str, should_stop: ShouldStop, guess: str = "", stored: Stored | None = None
    ) -> None:
        """It replaces whatever is in its way. The files of a `guess` are taken to be untouched.

        If it is the snapshot that another folder has just `stored`, its sizes need not be looked up.
        """
        if not guess:  # one may have failed
            self._unlock_index()
            self._file.unlink(missing_ok=True)

        def write() -> None:
            if guess != tree:
                self._git("read-tree", "-m" if guess else "--reset", "-u", tree, should_stop=should_stop)

        def measure() -> dict[str, int]:
            return dict(stored.sizes) if stored and stored.tree == tree else self._snapshots.file_sizes(tree)

        self._remember(Stored(tree, both(write, measure)[1]))

    def vouch(self) -> None:
        """No file has changed since the checkout. Or git would read each that is as new as its index."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._file)

    def _remember(self, stored: Stored) -> None:
        if self._count() == len(stored.sizes):  # they differ if a file was deleted meanwhile
            self.stored, self._is_indexed = stored, True

    def _unlock_index(self) -> None:
        """A git that was killed has left its lock."""
        Path(f"{self._file}.lock").unlink(missing_ok=True)

    def _sizes(self, paths: Iterable[str], unlock: Unlock, should_stop: ShouldStop | None) -> dict[str, int]:
        """The size of each of these files that git can read. One that it cannot would fail the snapshot."""
        sizes, user = {}, os.geteuid()
        for count, path in enumerate(paths):
            if not count % 1000:
                check_not_stopped(should_stop)
            try:
                facts = os.lstat(place := f"{self._folder}/{path}")
            except OSError:  # it has just gone
                continue
            if not (readable := facts.st_uid == user and facts.st_mode & stat.S_IRUSR):
                unlock(path, stat.S_IRUSR)
            if readable or stat.S_ISLNK(facts.st_mode) or os.access(place, os.R_OK):
                sizes[path] = facts.st_size
        return sizes

    def _count(self) -> int:
        """The number of files, from the index's header."""
        with contextlib.suppress(FileNotFoundError), self._file.open("rb") as index:
            return int.from_bytes(index.read(12)[8:])
        return 0

    def _pack(self, sizes: dict[str, int], git: Callable[..., bytes]) -> str:
        """`git fast-import` makes only commits, so we make one and drop its name."""
        ref = f"refs/import/{secrets.token_hex(8)}".encode()

        def commands() -> Iterator[bytes]:
            yield b"commit %b\ncommitter <> 0 +0000\ndata 0\n" % ref
            for path in sorted(sizes):
                try:
                    yield self._entry(path, git)
                except (FileNotFoundError, NotADirectoryError, IsADirectoryError):  # it has just gone
                    continue
            yield b'ls ""\n\nreset %b\nfrom %b\n\ndone\n' % (ref, b"0" * 40)

        return git("fast-import", "--quiet", "--done", "--depth=0", stream=commands()).split()[2].decode()

    def _entry(self, path: str, git: Callable[..., bytes]) -> bytes:
        place = f"{self._folder}/{path}"
        name = os.fsencode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
        try:
            handle = os.open(place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            mode, data = b"120000", os.fsencode(os.readlink(place))
        else:
            try:
                facts = os.fstat(handle)
                mode = b"100755" if facts.st_mode & stat.S_IXUSR else b"100644"
                if facts.st_size > BIG_FILE:
                    return b'M %b %b "%b"\n' % (mode, git("hash-object", "-w", "--", path).strip(), name)
                data = os.read(handle, facts.st_size)
            finally:
                os.close(handle)
        return b'M %b inline "%b"\ndata %d\n%b\n' % (mode, name, len(data), data)


def _update(git: Callable[..., bytes], gone: Collection[str], changed: dict[str, int]) -> None:
    """`changed` gives each file's size."""
    if gone:
        git("update-index", "--force-remove", "-z", "--stdin", feed=gone)
    for big in (False, True):  # apart, since git 2.39 loses a pack that it begins among loose objects
        if batch := sorted(path for path, size in changed.items() if (size > BIG_FILE) is big):
            git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", feed=batch)
