"""What the job asks of a worker, and what it needs to know of the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from loopwarden.agent import Setup
from loopwarden.controller import Controller
from loopwarden.workspace.record import WorkerKind

if TYPE_CHECKING:
    from loopwarden.workspace.job import Job


class Worker(Protocol):
    """It gets a briefing, changes a copy, and gives an answer. callback.py is the shortest one."""

    @property
    def kind(self) -> WorkerKind:
        """An agent changes files only in the run's tool calls. Any other may do so throughout Executing."""

    @property
    def in_place(self) -> bool:
        """Whether it reaches the folder by its path, from outside the sandbox, and so can have no copy."""

    def join(self, job: Job) -> None:
        """Take a place in the run's phases.

        Most workers make one attempt in each Executing, and call `job.judge_each_step()` here. One that
        takes several steps over an attempt calls `job.evaluate` and `job.improve` itself.
        """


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

    @classmethod
    def of(cls, setup: Setup) -> Host:
        return cls(
            setup.controller,
            setup.settings.stuck_threshold,
            setup.longest_result,
            lambda: [*map(Path, setup.settings.tools), *setup.trusted_files],
            lambda: setup.private_files,
            setup.dry_run,
        )
