"""What is in a folder, read again only where it may have changed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

SETTLE_SECONDS = 2.0
"""The coarsest tick of file times. Within one tick, a folder can change again and keep its times."""

Shape = Literal["folder", "link", "file", "other"]
Entry = tuple[str, Shape]
Kind = Literal["files", "kept", "ignored", "private", "bytecode", "partial", "skipped", "folders"]
"""The list of a `Listing` that a path belongs in."""


@dataclass
class Listing:
    files: list[str] = field(default_factory=list)
    """The files that are the work."""
    kept: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The other files, with pipes and devices."""
    private: list[str] = field(default_factory=list)
    bytecode: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)
    """What we were writing when we were killed."""
    skipped: list[str] = field(default_factory=list)
    """The ignored folders that were not entered."""
    empty: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    """The folders that are still to be read."""

    @property
    def visible(self) -> list[str]:
        """The files that the model is shown."""
        return [*self.files, *self.kept]

    def add(self, other: Listing) -> None:
        for kind, paths in vars(other).items():
            if paths:
                getattr(self, kind).extend(paths)


class _Reading(NamedTuple):
    signature: tuple[int, ...]
    since: float
    """When the folder was first seen with this signature."""
    settled: bool
    """Whether it was read late enough that any change since then has changed the signature."""
    kinds: Mapping[Entry, Kind]
    listing: Listing


class Lister:
    """Lists one folder at a time. As in git's untracked cache, a folder's times tell whether its names have
    changed. A reading is trusted only once the tick of those times has passed."""

    def __init__(self, root: str, classify: Callable[[str, list[Entry]], list[Kind]]) -> None:
        self._root, self._classify = root, classify
        self._readings: dict[str, _Reading] = {}
        self._latest: dict[int, int] = {}
        """For each device, the latest change that has been seen. Its clock has got at least that far."""

    def read(self, folder: str, facts: os.stat_result, *, trust_times: bool) -> Listing:
        """The folder's own entries, sorted into their kinds. The caller must not change the result."""
        last = self._readings.get(folder)
        signature, now = (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns), time.monotonic()
        since = now
        if last and last.signature == signature:
            if last.settled and trust_times:
                return last.listing
            since = last.since
        latest = self._latest.get(facts.st_dev, 0)
        if latest < facts.st_ctime_ns <= time.time_ns():
            self._latest[facts.st_dev] = facts.st_ctime_ns
        settled = facts.st_ctime_ns < latest or now - since > SETTLE_SECONDS
        known, prefix = last.kinds if last else {}, f"{folder}/" if folder else ""
        found = entries(f"{self._root}/{folder}")
        if last and found == list(known):
            kinds, listing = known, last.listing
        else:
            new = [each for each in found if each not in known] if known else found
            kinds = dict(zip(new, self._classify(folder, new), strict=True))
            kinds = {each: known.get(each) or kinds[each] for each in found} if known else kinds
            listing = Listing(empty=[] if found else [folder])
            for (name, _), kind in kinds.items():
                getattr(listing, kind).append(prefix + name)
        self._readings[folder] = _Reading(signature, since, settled, kinds, listing)
        return listing


def entries(place: str | os.PathLike[str]) -> list[Entry]:
    with os.scandir(place) as found:
        return [
            (each.name, "file" if each.is_file(follow_symlinks=False) else _shape(each)) for each in found
        ]


def _shape(entry: os.DirEntry[str]) -> Shape:
    return "link" if entry.is_symlink() else "folder" if entry.is_dir() else "other"
