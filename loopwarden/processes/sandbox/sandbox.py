"""What a run's commands see of the machine.

The sandbox starts empty. It gets the system, read-only; a home and a /tmp of the run's own; the toolchains
and caches that commands need; what the user has opened; and the run's copy, at the project's path.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from loopwarden.processes import toolchains
from loopwarden.processes.paths import links_on_the_way, name_for, real, shell, steps
from loopwarden.processes.sandbox import bubblewrap
from loopwarden.processes.sandbox.bubblewrap import Mount
from loopwarden.processes.sandbox.changes import LayerChange, Place, changes
from loopwarden.processes.sandbox.layers import (
    MOST_OF_A_CACHE,
    MOST_OF_A_PROJECT,
    NOTHING,
    Layer,
    Layers,
    Way,
)
from loopwarden.processes.sandbox.mounts import Mounts
from loopwarden.processes.sandbox.outer import as_given, installed_folders, outer_mounts
from loopwarden.processes.sandbox.ports import forwarding, relay
from loopwarden.processes.sandbox.scratch import Scratch
from loopwarden.processes.sandbox.tool_settings import offline_variables, tool_settings
from loopwarden.processes.toolchains import Kind
from loopwarden.processes.view import Access, View
from loopwarden.settings import Settings

GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri", "/dev/dxg")
"""NVIDIA's, AMD's, the kernel's own for any maker, and WSL's."""
_TMP = Path("/tmp")
_KERNELS = (Path("/dev"), Path("/proc"))
_EMPTY = {"/dev": Mount("dev"), "/proc": Mount("proc"), "/run": Mount("tmpfs"), "/var/tmp": Mount("tmpfs")}
# In a part of a repository, the copy and the `.git` above it are mounts of their own.
_VARIABLES = {"TMPDIR": str(_TMP), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
_NAMED_PATH = re.compile(r"""(?<![\w./])(?:\.\.|~)?/[^\s'";&|<>():]+""")
_WITHOUT_OVERLAY = {
    Kind.TOOLCHAIN: (NOTHING, Way.READ_ONLY),
    Kind.PACKAGES: (MOST_OF_A_CACHE, Way.READ_ONLY),
    Kind.CACHE: (MOST_OF_A_CACHE, Way.EMPTY),
    Kind.ENVIRONMENT: (MOST_OF_A_PROJECT, Way.READ_ONLY),
}


class Sandbox:
    """Two mounts of one layer must never exist at once, so use it only while holding the run's lock."""

    def __init__(self, view: View, settings: Settings, env: Mapping[str, str]) -> None:
        self._view, self._settings = view, settings
        self._project, self._copy, self._state = view.project, real(view.copy), real(view.state)
        self._home, self._own_home = real(Path.home()), self._state / "home"
        self._own_home.mkdir(exist_ok=True)
        (self._state / "blank").touch()
        self._opened = list(map(Path, settings.read))
        self._hidden = self._private(view.hidden) | {self._state}
        needed = {path: kind for path, kind in self._needed(env).items() if self._is_apart(real(path))}
        self._shown = [*needed, *self._system(), Path.home(), _TMP, Path("/etc/resolv.conf")]
        layers = [
            Layer(self._project / name, self._copy / name, MOST_OF_A_PROJECT)
            for name in view.layers
            if real(self._project / name) == self._project / name
        ]
        layered = {real(path): kind for path, kind in needed.items() if kind is not Kind.READ_ONLY}
        for folder in sorted(filter(os.path.isdir, layered)):
            if not any(layer.folder in folder.parents for layer in layers):
                layers.append(Layer(folder, self._own(folder), *_WITHOUT_OVERLAY[layered[folder]]))
        self._layers = Layers(self._project, self._state / "layers", layers, self._hidden)
        self._lasting = self._lasting_mounts(self._tool_homes(env))
        self._given: dict[Path, Path] = {}
        """The tools' settings that we have put in the home, each with a spare copy."""
        self._offline = self._set_tools_up(env)
        if not (self._state / "copied").exists():
            (self._state / "copied").touch()

    def shows_through(self, layer: str) -> bool:
        ways = {each.folder: way for each, way in self._layers.ways.items()}
        return ways.get(self._project / layer) in (Way.OVERLAY, Way.READ_ONLY)

    def withholds(self, path: Path) -> bool:
        """Whether the user has this file or folder, and commands do not see it."""
        if not os.path.exists(path := real(path)) or any(map(path.is_relative_to, _KERNELS)):
            return False
        if any(map(path.is_relative_to, self._hidden)):
            return not path.is_relative_to(self._state)
        mounts = self._mounts(Access(), self.tmp(check=True))
        if mounts.shows_the_users(path) or any(place.is_relative_to(path) for place in mounts):
            return False
        return not ((source := mounts.source(path)) and os.path.lexists(source))

    def drop_emptied(self) -> list[Path]:
        return self._layers.drop_emptied()

    def altered(self) -> list[Path]:
        """What the run has changed that leaves no file in its copy: emptied layers, and paths around it."""
        project, top = self._project, self._view.top or self._project
        emptied = [folder for folder in self._layers.emptied() if folder.is_relative_to(project)]
        around = [
            place for place in self._tops((), ()) if top in place.parents and project not in place.parents
        ]
        return [*emptied, *(place for place in around if any(self.changes((), (), only=place)))]

    def changes(
        self, copied: Collection[str], others: Collection[str], only: Path | None = None
    ) -> Iterator[LayerChange]:
        """What differs in the layers, in the home and in these paths of the copy.

        The `copied` files were the project's. The `others` began empty, or were not there.
        """
        mounts, tops = self._mounts(Access(), self.tmp(check=True)), self._tops(copied, others)

        def is_apart(place: Place) -> bool:
            mount = mounts.get(place.seen_at)
            is_covered = mount is not None and (mount.kind == "tmpfs" or mount.source != place.own)
            return is_covered or place.seen_at in tops or place.seen_at in self._hidden

        since = (self._state / "copied").stat().st_mtime_ns
        for top in [tops[only]] if only else tops.values():
            own = top.own if top.own and real(top.own.parent) == top.own.parent else None
            yield from changes(top._replace(own=own), self._project, is_apart, since)

    def _tops(self, copied: Collection[str], others: Collection[str]) -> dict[Path, Place]:
        project = self._project
        tops = {project / name: Place(project / name, self._copy / name, None) for name in others}
        tops |= {project / name: Place(project / name, self._copy / name, project / name) for name in copied}
        for place, mount in self._lasting.items():
            if mount.kind == "bind" and mount.source and place not in (project, real(_TMP)):
                tops[place] = Place(
                    place, mount.source, as_given(mount.source) if mount.source.is_file() else None
                )
        tops |= {place: Place(place, self._own(place), spare) for place, spare in self._given.items()}
        for layer, way in self._layers.ways.items():
            original = None if way is Way.EMPTY else layer.folder
            tops[layer.folder] = Place(layer.folder, layer.upper, original, way is not Way.COPY)
        return tops

    def tmp(self, *, check: bool) -> Path:
        folder = self._state / ("tmp-of-check" if check else "tmp")
        folder.mkdir(exist_ok=True)
        folder.chmod(stat.S_IRWXU)
        return folder

    @contextlib.contextmanager
    def entered(self, access: Access, tmp: Path, scratch: Scratch | None = None) -> Iterator[list[str]]:
        """The words to put before a command, which are good while the context lasts."""
        network = self._settings.allow_network or access.network
        with contextlib.ExitStack() as stack:
            allowed = () if network else self._settings.allow_port
            sockets = {port: stack.enter_context(relay(port, self._state)) for port in {*allowed}}
            doors, forwarder = forwarding({**sockets, **access.ports})
            mounts = self._mounts(access, tmp)
            self._own_home.chmod(stat.S_IRWXU)
            if scratch:
                mounts.clear_the_ways([self._state])
                scratch.divert(mounts, {real(_TMP), *access.writable} - {self._project})
            mounts |= doors
            mounts.clear_the_ways([self._state])
            options = [
                "--remount-ro",
                "/",
                "--chdir",
                str(self._project),
                *(["--share-net"] if network else []),
            ]
            for name, value in (_VARIABLES if network else _VARIABLES | self._offline).items():
                options += ["--setenv", name, value]
            yield [*bubblewrap.command(self._project, mounts, options), *forwarder]

    def _lasting_mounts(self, tool_homes: Collection[Path]) -> Mounts:
        """Those that are the same for every command."""
        mounts = Mounts({Path(place): mount for place, mount in _EMPTY.items()})
        mounts[real(_TMP)] = Mount("bind", self.tmp(check=False))
        for folder in (self._home, *tool_homes):
            if folder not in mounts and folder != Path("/"):
                mounts[folder] = Mount("bind", self._own(folder))
        mounts[self._project] = Mount("bind", self._copy)
        if outermost := self._view.top:
            mounts |= outer_mounts(outermost, self._project, self._state / "locks", self._hidden)
        # Tools look for their settings in the folders above a project, so nothing may last there.
        around = mounts.around(outermost := outermost or self._project)
        if around in mounts and (first := steps(around, outermost)[0]) != outermost:
            mounts[first] = Mount("tmpfs")
        self._show(mounts, self._shown)
        self._show_opened(mounts)
        for path in toolchains.private_in_etc():
            if path not in self._opened:
                mounts.hide(path, self._state / "blank")
        return mounts

    def _mounts(self, access: Access, tmp: Path) -> Mounts:
        view, hidden = self._view, self._hidden | self._private(access.hidden)
        mounts = Mounts(self._lasting)
        if real(_TMP) != self._project:
            mounts[real(_TMP)] = Mount("bind", tmp)
        for place, mount in self._layers.mounts(hidden).items():
            if mount.kind != "bind" or mounts.source(place) != mount.source:
                mounts[place] = mount
        programs = [
            each for path in access.programs for each in toolchains.installation(Path(path), self._home)
        ]
        self._show(mounts, [each for each in programs if self._is_apart(real(each))])
        for place in access.own:
            (folder := self._state / "own" / name_for(place)).mkdir(parents=True, exist_ok=True)
            folder.chmod(stat.S_IRWXU)
            mounts[place] = Mount("bind", folder)
        mounts |= {
            place: Mount("bind", source) for place, source in {**view.writable, **access.writable}.items()
        }
        for name in (*view.read_only, *access.read_only):
            mounts.freeze(self._project / name)
        for path in sorted(hidden):
            mounts.hide(path, self._state / "blank")
        mounts |= {
            place: Mount("ro-bind", source) for place, source in {**view.readable, **access.readable}.items()
        }
        if self._settings.gpu:
            mounts |= {Path(device): Mount("dev-bind", Path(device)) for device in gpu_devices()}
        return mounts

    def _show(self, mounts: Mounts, paths: Collection[Path]) -> None:
        """Show each path read-only, with the links that lead to it, unless something shows it already."""
        layered = [layer.folder for layer in self._layers.ways]

        def is_missing(place: Path) -> bool:
            covered = any(map(place.is_relative_to, (self._project, *layered)))
            return not (covered or place in mounts or mounts.shows_the_users(place))

        for place in sorted({*map(real, paths)}):
            if is_missing(place) and os.path.exists(place) and place != Path("/"):
                mounts[place] = Mount("ro-bind", place)
        for path in filter(os.path.exists, paths):
            for link, text in links_on_the_way(path).items():
                if is_missing(link):
                    mounts[link] = Mount("symlink", Path(text))

    def _show_opened(self, mounts: Mounts) -> None:
        """What the user opens is shown even in the project, or in place of the run's own home."""
        for place in [real(path) for path in self._opened if path.exists()]:
            if place not in (self._project, real(_TMP)) and not mounts.shows_the_users(place):
                mounts[place] = Mount("ro-bind", place)
                for inner in [inner for inner in mounts if place in inner.parents]:
                    if mounts[inner].kind in ("tmpfs", "symlink") and inner.parts[1] not in ("run", "var"):
                        del mounts[inner]
        self._show(mounts, self._opened)

    def _needed(self, env: Mapping[str, str]) -> dict[Path, Kind]:
        named = _NAMED_PATH.findall(f"{self._settings.until} {self._settings.score}")
        programs = [os.path.normpath(self._project / os.path.expanduser(each)) for each in named]
        needed = toolchains.needed(env, Path.home(), [*programs, shell(self._project)])
        outer = installed_folders(self._view.top, self._project) if self._view.top else []
        for folder in (*outer, *(self._project / name for name in self._view.layers)):
            needed |= dict.fromkeys(toolchains.interpreter_of(folder, self._home), Kind.READ_ONLY)
        return needed | dict.fromkeys(outer, Kind.ENVIRONMENT)

    def _system(self) -> Iterator[Path]:
        """A project in /opt may have others beside it."""
        for folder in map(Path, toolchains.SYSTEM.split()):
            if not (folder.name == "opt" and folder in self._project.parents):
                yield folder

    def _is_apart(self, path: Path) -> bool:
        """Whether it can be shown without showing the whole home, the project's neighbours or the machine."""
        above = any(each.is_relative_to(path) for each in (self._home, self._project, real(_TMP)))
        return not (above or any(map(path.is_relative_to, (self._project, *_KERNELS))))

    def _private(self, names: Collection[str | Path]) -> set[Path]:
        return {self._project / name for name in names} - {*map(real, self._opened)}

    def _own(self, path: Path) -> Path:
        """Where the run keeps its own version of a path outside the project."""
        if path.is_relative_to(self._home):
            return self._own_home / path.relative_to(self._home)
        return self._state / "elsewhere" / path.relative_to("/")

    def _tool_homes(self, env: Mapping[str, str]) -> list[Path]:
        """The folders outside the home in which tools keep their files. Each is the run's own too."""
        moved = {real(env[name]) for name in toolchains.MOVED_BY if os.path.isabs(env.get(name, ""))}
        moved = {each for each in moved - {*map(real, self._shown)} if self._is_apart(each)}
        folders = [each for each in moved if not {self._home, *moved}.intersection(each.parents)]
        for folder in folders:
            self._own(folder).mkdir(parents=True, exist_ok=True)
        return folders

    def _set_tools_up(self, env: Mapping[str, str]) -> dict[str, str]:
        """Give package managers their settings. Returns the variables that they need with no network."""
        files = dict(tool_settings(env, self._home))
        for file, text in files.items():
            own = self._own(place := real(file.parent) / file.name)
            spare = self._state / f"given-{name_for(place)}"
            if real(own) == own and not os.path.exists(own):
                with contextlib.suppress(FileExistsError, NotADirectoryError, PermissionError):
                    own.parent.mkdir(parents=True, exist_ok=True)
                    for each in (spare, own):
                        each.write_text(text, "utf-8")
            if spare.exists():
                self._given[place] = spare
        empty = {layer.folder for layer, way in self._layers.ways.items() if way is Way.EMPTY}
        return offline_variables(env, self._home, self._settings, files.values(), empty)


def gpu_devices() -> list[str]:
    return sorted(device for pattern in GPU_DEVICES for device in glob.glob(pattern))
