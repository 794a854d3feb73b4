"""How a caller says what commands are to see of a project."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class View:
    """What every command of a run sees. A path in a list is absolute, or is from the project."""

    project: Path
    copy: Path
    """What is shown at the project's path. For work in place, that is the project."""
    state: Path
    """A folder for what is the run's own, such as its home and its /tmp."""
    layers: Collection[str] = ()
    """Folders of the project that the copy lacks. What commands write there goes to the copy."""
    hidden: Collection[str | Path] = ()
    read_only: Collection[str | Path] = ()
    readable: Mapping[Path, Path] = field(default_factory=dict)
    """Each place in the sandbox, with the file or folder to show there."""
    writable: Mapping[Path, Path] = field(default_factory=dict)
    top: Path | None = None
    """The top of the repository around the project, if that is to be shown too."""


@dataclass(frozen=True, slots=True)
class Access:
    """How one command's view differs from the run's."""

    network: bool = False
    ports: Mapping[int, Path] = field(default_factory=dict)
    """Ports on the sandbox's own loopback, each with the Unix socket that it leads to."""
    programs: Collection[str] = ()
    """These are readable, with the installations around them."""
    own: Collection[Path] = ()
    """Folders that start empty and last for the run. Only commands that name them see what is in them."""
    hidden: Collection[str | Path] = ()
    read_only: Collection[str | Path] = ()
    readable: Mapping[Path, Path] = field(default_factory=dict)
    writable: Mapping[Path, Path] = field(default_factory=dict)
