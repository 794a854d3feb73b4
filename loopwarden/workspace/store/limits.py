"""How much a snapshot may hold, and what is left out of one that would hold more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from loopwarden.workspace.store.layout import lineage

MOST_FILES = 200_000
MOST_BYTES = 2 * 1024**3
LIMITS = f"the limits are {MOST_FILES:,} files and {MOST_BYTES >> 30} GiB"


def within_limits(sizes: Mapping[str, int]) -> bool:
    return len(sizes) <= MOST_FILES and sum(sizes.values()) <= MOST_BYTES


def excess(sizes: Mapping[str, int], before: Mapping[str, int]) -> list[str]:
    """The paths without which the rest fits, chosen from what has grown most since `before`.

    Both give each file's size. A new folder counts as one path.
    """
    known = {name for path in before for name in lineage(path)}
    groups: dict[str, list[str]] = defaultdict(list)
    for path, size in sizes.items():
        if size > before.get(path, -1):
            groups[next((name for name in lineage(path) if name not in known), path)].append(path)
    new_files = {name: sum(path not in before for path in paths) for name, paths in groups.items()}
    growth = {name: sum(sizes[p] - before.get(p, 0) for p in paths) for name, paths in groups.items()}
    files, total = len(sizes), sum(sizes.values())
    left_out: list[str] = []
    for grown in (growth, new_files):
        for name in sorted(groups, key=grown.__getitem__, reverse=True):
            if total <= MOST_BYTES if grown is growth else files <= MOST_FILES:
                break
            # A file that was there before will be put back as it was, so only its growth is saved.
            files, total = files - new_files[name], total - growth[name]
            left_out.append(name)
            del groups[name]
    return left_out
