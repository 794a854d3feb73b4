"""Turning a folder from one snapshot into another.

A file is replaced in one step, and only if it is still as the first snapshot has it. So a write that was
cut short is finished by making it again, and a file that someone has saved meanwhile is not lost.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from functools import partial

from loopwarden.text import encodable
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.layout import PARTIAL, lineage
from loopwarden.workspace.store.replacing import remove_if, replace_if
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.store.threads import side_by_side

_BATCH = 64
_SMALL_BYTES = 2**16


def write(folder: Folder, now: str, wanted: str) -> list[str]:
    """Write the files of the work that differ. Returns those that were neither as `now` nor as `wanted`."""
    changes = folder.snapshots.changes(now, wanted)
    return apply(folder, [change for change in changes if not folder.layout.left_alone(change.path)])


def apply(folder: Folder, changes: list[Change]) -> list[str]:
    """The same for any files."""
    if not changes:
        return []
    folder.drop_partial_files()
    with _writable(folder, (change.path for change in changes)):
        for change in changes:  # first, as it frees space for the rest
            if change.status == "D" and not _is_behind_a_link(folder, change.path):
                _remove(folder, change)
        shutil.rmtree(staged := folder.staging, ignore_errors=True)
        staged.mkdir()
        try:
            written = [change for change in changes if change.status != "D"]
            folder.snapshots.export(written, staged)
            done = _install_all(folder, [change for change in written if _make_room(folder, change)])
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    return [
        each.path for each in changes if each.path not in done and not _holds(folder, each.path, each.blob)
    ]


def _holds(folder: Folder, path: str, blob: str) -> bool:
    """Whether the file has this content. Git's id for no file is all zeros."""
    return not blob.strip("0") if _is_behind_a_link(folder, path) else _is_blob(blob, f"{folder.path}/{path}")


def _is_blob(blob: str, place: str) -> bool:
    try:
        facts = os.lstat(place)
        digest = hashlib.sha1(b"blob %d\0" % facts.st_size, usedforsecurity=False)
        if stat.S_ISLNK(facts.st_mode):
            digest.update(os.fsencode(os.readlink(place)))
        elif stat.S_ISREG(facts.st_mode):
            with open(place, "rb") as file:
                hashlib.file_digest(file, lambda: digest)
        else:
            raise FileNotFoundError
        return digest.hexdigest() == blob
    except (FileNotFoundError, NotADirectoryError):
        return not blob.strip("0")


def _is_behind_a_link(folder: Folder, path: str) -> bool:
    return any(os.path.islink(f"{folder.path}/{name}") for name in lineage(path)[:-1])


@contextlib.contextmanager
def _writable(folder: Folder, paths: Iterable[str]) -> Iterator[None]:
    """Open the read-only folders above these paths. Those that were so at the start are closed again."""
    names = sorted({"", *(name for path in paths for name in lineage(path)[:-1])})
    closed = [
        name
        for name in names
        if not _is_behind_a_link(folder, name)
        and (folder.allow(name, stat.S_IRWXU) or not os.path.lexists(folder.path / name))
    ]
    try:
        yield
    finally:
        for name in closed:
            place, mode = folder.path / name, folder.layout.rules.modes.get(encodable(name), stat.S_IWUSR)
            if not mode & stat.S_IWUSR and place.is_dir() and not _is_behind_a_link(folder, f"{name}/"):
                with contextlib.suppress(PermissionError):  # it is someone else's
                    place.chmod(mode)


def _remove(folder: Folder, change: Change) -> None:
    place = f"{folder.path}/{change.path}"
    remove_if(place, f"{os.path.dirname(place)}/{PARTIAL}", partial(_is_blob, change.old_blob))
    with contextlib.suppress(OSError):
        for name in reversed(lineage(change.path)[:-1]):
            if name not in folder.layout.rules.empty:
                (folder.path / name).rmdir()


def _make_room(folder: Folder, change: Change) -> bool:
    """Make the folders for a new file, and say whether it can be written.

    What is in its way and in no snapshot, such as a folder of ignored files, is set aside.
    """
    if change.status != "A":
        return _holds(folder, change.path, change.old_blob)
    layout = folder.layout
    for name in lineage(change.path):
        place = folder.path / name
        is_file = place.is_symlink() or place.is_file()
        if is_file and (layout.is_work(name) or layout.kept(name)):
            return False
        if place.is_char_device() and not is_file:  # an overlay's mark for a file that has been removed
            place.unlink()
        elif is_file or (place.exists() and (name == change.path or not place.is_dir())):
            folder.set_aside(name, large=place.lstat().st_size > 2**26)
        if name != change.path and not place.exists():
            place.mkdir(mode=layout.rules.modes.get(encodable(name), 0o777) | stat.S_IRWXU)
    return True


def _install_all(folder: Folder, changes: list[Change]) -> set[str]:
    """Most of the time goes in waiting for the disk, so small files go in batches, and wait together."""
    small = [each for each in changes if os.lstat(f"{folder.staging}/{each.path}").st_size <= _SMALL_BYTES]
    singly, done = set(changes), set[str]()
    with contextlib.suppress(OSError):  # there may still be room for one file at a time
        for start in range(0, len(small), _BATCH):
            done.update(_install(folder, batch := small[start : start + _BATCH]))
            singly.difference_update(batch)
    for change in sorted(singly):
        try:
            done.update(_install(folder, [change]))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder.path / change.path)) from error
        (folder.staging / change.path).unlink()  # the store may share the folder's disk
    return done


def _install(folder: Folder, changes: list[Change]) -> Iterator[str]:
    """Each file is copied beside its place, since the store may be on another disk, and then renamed.

    It is flushed first, or a power cut could leave an empty file, which would look like the user's edit.
    """
    places = [f"{folder.path}/{change.path}" for change in changes]
    drafts = [f"{os.path.dirname(place)}/{PARTIAL}-{number}" for number, place in enumerate(places)]
    try:
        with contextlib.ExitStack() as stack:
            handles = []
            for change, draft in zip(changes, drafts, strict=True):
                if stat.S_ISLNK(stored := os.lstat(source := f"{folder.staging}/{change.path}").st_mode):
                    os.symlink(os.readlink(source), draft)
                    continue
                copy = stack.enter_context(open(draft, "xb"))
                os.chmod(copy.fileno(), _mode(folder, change.path, stat.S_IMODE(stored)))
                with open(source, "rb") as original:
                    shutil.copyfileobj(original, copy)
                copy.flush()
                handles.append(copy.fileno())
            _sync(handles)
        for change, draft, place in zip(changes, drafts, places, strict=True):
            if replace_if(draft, place, partial(_is_blob, change.old_blob)):
                yield change.path
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                os.unlink(draft)


def _sync(handles: list[int]) -> None:
    side_by_side(os.fsync, handles)


def _mode(folder: Folder, path: str, stored: int) -> int:
    """Git knows only whether a file is executable. The rest stays, but no more open than at the start."""
    private = folder.layout.rules.modes.get(encodable(path))
    mode = private or stored
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISREG(present := os.lstat(f"{folder.path}/{path}").st_mode):
            mode = stat.S_IMODE(present) & ((private or 0o7777) | stat.S_IRWXU)
    runs = (mode & 0o444) >> 2 if stored & stat.S_IXUSR else 0
    return mode if bool(runs) == bool(mode & stat.S_IXUSR) else mode & ~0o111 | runs
