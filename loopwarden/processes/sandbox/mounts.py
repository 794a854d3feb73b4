"""The mounts of one command: what is shown, what is covered, and a safe way to each."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection
from pathlib import Path

from loopwarden.processes.paths import real, remove, steps
from loopwarden.processes.sandbox.bubblewrap import Mount

_ROOT = Path("/")


class Mounts(dict[Path, Mount]):
    """Each place in the sandbox, with what is mounted there."""

    def around(self, place: Path) -> Path:
        """The nearest mount above this place."""
        return next((folder for folder in place.parents if folder in self), _ROOT)

    def source(self, place: Path) -> Path | None:
        """The path on this machine that a place stands for. In an overlay, that is the upper one."""
        top = place if place in self else self.around(place)
        mount = self.get(top)
        return mount.source / place.relative_to(top) if mount and mount.source else None

    def shows_the_users(self, place: Path) -> bool:
        """Whether the user's own file of this name is at that place."""
        mount = self.get(place) or self.get(self.around(place))
        return mount is not None and (mount.kind == "overlay" or self.source(place) == place)

    def freeze(self, place: Path) -> None:
        if found := self._find(place):
            place, source = found
            mount = self.get(place)
            self[place] = Mount("ro-bind", mount.lower[0] if mount and mount.lower else source)
            self._pin(place)

    def hide(self, place: Path, blank: Path) -> None:
        """What is mounted under the place stays."""
        if found := self._find(place):
            place, source = found
            self[place] = Mount("tmpfs") if source.is_dir() else Mount("ro-bind", blank)
            self._pin(place)

    def clear_the_ways(self, own: Collection[Path]) -> None:
        """Bubblewrap follows links to a mount's place, and an earlier command may have left one there.

        In the run's `own` folders, whatever is in the way is removed. Elsewhere the mount is left out.
        """
        for place in sorted(self):
            mount, outer = self[place], self.get(top := self.around(place))
            if not (outer and outer.source and outer.kind in ("bind", "overlay")):
                continue
            way = steps(outer.source, outer.source / place.relative_to(top))
            is_folder = mount.source is None or os.path.isdir(mount.source)
            wanted = [stat.S_IFDIR] * (len(way) - 1) + [stat.S_IFDIR if is_folder else stat.S_IFREG]
            is_own = any(map(outer.source.is_relative_to, own))
            if mount.kind == "symlink":
                wanted[-1] = 0
            if not all(_is_clear(step, kind, is_own) for step, kind in zip(way, wanted, strict=True)):
                del self[place]
            elif mount.kind == "bind" and mount.source == way[-1] and is_own:
                del self[place]  # it is there already

    def _find(self, place: Path) -> tuple[Path, Path] | None:
        """The place and the source of a file that is shown. A link is followed within its own mount."""
        top = place if place in self else self.around(place)
        source, base = self.source(place), self.source(top)
        if source and base and os.path.exists(source := real(source)) and source.is_relative_to(base):
            return top / source.relative_to(base), source
        return None

    def _pin(self, place: Path) -> None:
        """A mount point cannot be renamed, so making one of each folder above keeps the name as it is."""
        if (outer := self.get(top := self.around(place))) and outer.kind == "bind":
            for folder in steps(top, place)[:-1]:
                self[folder] = Mount("bind", self.source(folder))


def _is_clear(path: Path, kind: int, is_own: bool) -> bool:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return True
    except OSError:
        return False
    if not is_own:
        return stat.S_IFMT(mode) == kind
    with contextlib.suppress(OSError):
        if stat.S_IFMT(mode) != kind:
            remove(path)
        elif kind == stat.S_IFDIR:
            path.chmod(mode | stat.S_IRWXU)
        return True
    return False
