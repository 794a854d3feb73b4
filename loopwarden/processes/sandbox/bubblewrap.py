"""Bubblewrap: whether it works here, and the words that tell it what to mount."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loopwarden.processes.paths import program

_ISOLATION = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_APPARMOR_SIGNS = re.compile(r"setting up uid map|RTM_NEWADDR")
_APPARMOR_CURE = (
    "On Ubuntu 24.04, AppArmor blocks it until its profile is loaded: sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)


@dataclass(frozen=True, slots=True)
class Mount:
    kind: Literal["bind", "ro-bind", "dev-bind", "symlink", "overlay", "tmpfs", "dev", "proc"]
    source: Path | None = None
    """For an overlay, the upper folder, which takes the writes."""
    lower: tuple[Path, ...] = ()
    """An overlay's other folders, the lowest first."""
    work: Path | None = None

    def words(self, place: Path) -> list[str]:
        lower = [word for folder in self.lower for word in ("--overlay-src", folder)]
        kind = "ro-bind-try" if self.kind == "ro-bind" else self.kind  # the user may remove it at any time
        return [str(word) for word in (*lower, f"--{kind}", self.source, self.work, place) if word]


def command(project: Path, mounts: Mapping[Path, Mount], options: Iterable[str] = ()) -> list[str]:
    """The words to put before a command."""
    words = [program("bwrap", project) or "bwrap", *_ISOLATION]
    for place in sorted(mounts):  # each folder before what is in it
        words += mounts[place].words(place)
    return [*words, *options, "--"]


def failure(project: Path, mounts: Mapping[Path, Mount]) -> str | None:
    """What bubblewrap says if it cannot make these mounts."""
    machine = {
        Path("/"): Mount("ro-bind", Path("/")),
        Path("/dev"): Mount("dev"),
        Path("/proc"): Mount("proc"),
    }
    words = [*command(project, {**machine, **mounts}), "/bin/sh", "-c", ""]
    tried = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, env={}, process_group=0)
    return os.fsdecode(tried.stderr).strip() if tried.returncode else None


def obstacle(project: Path) -> str | None:
    """Why commands cannot be sandboxed here, if they cannot."""
    if not program("bwrap", project):
        return "bubblewrap is not installed. On Linux, install it, as with: sudo apt install bubblewrap"
    if (said := failure(project, {})) is None:
        return None
    return f"bubblewrap fails here ({said})" + (f". {_APPARMOR_CURE}" if _APPARMOR_SIGNS.search(said) else "")


def no_sandbox(why: str) -> str:
    """The refusal of a run whose commands cannot be sandboxed."""
    return f"commands need the sandbox, but {why}. Or give them all your rights, with --sandbox off"
