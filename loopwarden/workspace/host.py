"""What the job needs to know of the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loopwarden.agent import Setup
from loopwarden.controller import Controller
from loopwarden.settings import Settings
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge.checks import Checks


@dataclass(frozen=True, slots=True)
class Host:
    """The run that a job is part of."""

    controller: Controller
    stuck_threshold: int | Literal["unlimited"]
    longest_output: int
    # These are asked for only when the run opens, by when every extension has added its own.
    trusted_files: Callable[[], Iterable[Path]] = tuple
    private_files: Callable[[], Iterable[Path]] = tuple
    dry_run: bool = False
    defers_questions: bool = False
    """A pass with changed tests that the worker stands by completes the run, and someone else asks later."""

    setup: Setup | None = None
    """None under a plain Controller."""
    checks: Callable[[Copy, Settings, int], Checks] = Checks
    part_of: str = ""
    """For one task of a list, the list's run. That one reads the project and hands the work over."""

    @classmethod
    def of(cls, setup: Setup) -> Host:
        named = *setup.settings.tools, *setup.settings.config_files
        return cls(
            setup.controller,
            setup.settings.stuck_threshold,
            setup.longest_result,
            lambda: [*map(Path, named), *setup.trusted_files],
            lambda: setup.private_files,
            setup.dry_run,
            setup=setup,
        )
