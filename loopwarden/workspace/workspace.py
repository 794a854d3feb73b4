"""`Workspace`: checks its settings, and gives the job to a worker."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Literal

from loopwarden.agent import Setup
from loopwarden.amounts import Amount
from loopwarden.controller import Controller
from loopwarden.errors import UsageError
from loopwarden.journal.spec import NeedKind
from loopwarden.settings import OPTIONS, Group, Settings
from loopwarden.textfiles import locate
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.callback import BoundJob
from loopwarden.workspace.host import Host
from loopwarden.workspace.job import Job, Worker
from loopwarden.workspace.store.patterns import is_pattern
from loopwarden.workspace.tasks import scheduler, turns
from loopwarden.workspace.tools.agent import AgentWorker

_FIELDS = [
    name for name, option in OPTIONS.items() if option.group is Group.WORKSPACE and name != "workspace"
]


class Workspace:
    """An extension: `Agent(model, extensions=[Workspace(".", until="pytest -q")])`.

    docs/workspace.md describes the arguments, which are the settings of the same names.
    """

    _need_kind = NeedKind.WORKSPACE

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        shell: bool = False,
        until: str | None = None,
        score: str | None = None,
        metric: str | None = None,
        maximize: bool = False,
        minimize: bool = False,
        target: Amount | None = None,
        patience: int | None = None,
        protect: str | Iterable[str] = (),
        hide: str | Iterable[str] = (),
        may_change: str | Iterable[str] = (),
        results: str | Iterable[str] = (),
        holdout: str | None = None,
        sandbox: Literal["auto", "on", "off"] = "auto",
        allow_network: bool = False,
        command_timeout: Amount | timedelta = 600,
        env: str | Iterable[str] = (),
        gpu: bool = False,
        repeats: int | None = None,
        min_gain: Amount | None = None,
        keep_context: bool = False,
        keep: str | Iterable[str] = (),
        branch: str | None = None,
        read: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        allow_port: int | Iterable[int] = (),
        tasks: str | os.PathLike[str] | None = None,
        jobs: int = 1,
    ) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._options = options = Settings().updated(
            {
                "workspace": folder,
                "shell": shell,
                "until": until,
                "score": score,
                "metric": metric,
                "maximize": maximize,
                "minimize": minimize,
                "target": target,
                "patience": patience,
                "protect": self._globs(protect, "protect"),
                "hide": self._globs(hide, "hide"),
                "may_change": self._globs(may_change, "may_change"),
                "results": results if isinstance(results, str) else list(results),
                "holdout": holdout,
                "sandbox": sandbox,
                "allow_network": allow_network,
                "command_timeout": command_timeout,
                "env": env if isinstance(env, str | Mapping) else list(env),
                "gpu": gpu,
                "repeats": repeats,
                "min_gain": min_gain,
                "keep_context": keep_context,
                "branch": branch,
                "tasks": tasks and locate(Settings().updated({"tasks": tasks}).tasks or "", self.folder),
                "jobs": jobs,
                "keep": self._globs(keep, "keep"),
                "read": read if isinstance(read, str | os.PathLike) else list(read),
                "allow_port": allow_port if isinstance(allow_port, int | str) else list(allow_port),
            }
        )
        self.tasks = options.tasks
        """The task list's absolute path, if there is one."""
        if options.tasks and options.score:
            raise UsageError("a task is done or it is not, so tasks cannot have a score; use --until CMD")
        if options.jobs > 1 and not options.tasks:
            raise UsageError("jobs needs a task list; add --tasks FILE")
        if options.score and options.maximize == options.minimize:
            raise UsageError("score needs one direction: give either --maximize or --minimize")
        for name in (
            () if options.score else ("metric", "maximize", "minimize", "target", "repeats", "min_gain")
        ):
            if getattr(options, name) is not None and getattr(options, name) is not False:
                raise UsageError(f"{name} needs a score; add --score CMD")
        for name in () if options.until or options.score or options.tasks else ("patience", "holdout"):
            if getattr(options, name):
                raise UsageError(f"{name} needs a check or a score; add --until CMD or --score CMD")
        if options.results and not (options.until or options.tasks):
            raise UsageError("results needs the check that writes them; add --until CMD")

    @classmethod
    def from_settings(cls, settings: Settings) -> Workspace:
        """The workspace that these settings describe."""
        return cls(settings.workspace or "", **{name: getattr(settings, name) for name in _FIELDS})

    @property
    def need(self) -> str:
        """A run is resumed only with the folder and the checks that it started with."""
        given = self._options.to_dict()
        names = ["until", "score", "metric", "maximize", "minimize", "target", "protect", "keep", "tasks"]
        names += ["hide", "may_change", "results", "holdout"]
        words = [repr(str(self.folder)), *(f"{name}={given[name]!r}" for name in names if name in given)]
        return f"Workspace({', '.join(words)})"

    def bind(
        self,
        controller: Controller,
        *,
        stuck_threshold: int | Literal["unlimited"] = 3,
        continues: str | None = None,
        from_step: int | None = None,
        max_tool_output: int | None = None,
        trusted_files: Iterable[str | os.PathLike[str]] = (),
    ) -> BoundJob:
        """Run the job under a plain Controller, whose Executing callback is the worker.

        With `continues`, the job starts with that run's lessons. With `from_step` too, it has only those up
        to that step, and the folder goes back to that step. `max_tool_output` is the most characters of a
        check's output that the worker is given. `trusted_files` run with your rights, and are protected.
        """
        if from_step is not None and continues is None:
            raise UsageError("from_step needs the run to continue; give continues=RUN")
        limits = Settings().updated({"stuck_threshold": stuck_threshold, "max_tool_output": max_tool_output})
        trusted = [Path(file) for file in trusted_files]
        host = Host(controller, limits.stuck_threshold, limits.max_tool_output, lambda: trusted)
        self.employ(worker := BoundJob(continues, from_step), host)
        return worker

    @contextlib.asynccontextmanager
    async def __call__(self, setup: Setup) -> AsyncIterator[None]:
        """Run the job with an agent as the worker."""
        job = self.employ(AgentWorker(setup), Host.of(setup))
        await blocking(job.read_instructions)
        setup.instructions.extend(job.rules())
        yield

    def employ(self, worker: Worker, host: Host) -> Job:
        """Give the job to any kind of worker."""
        setup = host.setup
        if not self.tasks:
            return Job(self.folder, self._options, worker, host)
        if setup and isinstance(setup.assignment, turns.Assignment):
            return turns.employ(self.folder, self._options, worker, host, setup.assignment)
        if setup and setup.delegate:
            return scheduler.employ(self.folder, self._options, host, setup)
        raise UsageError("a task list starts a run for each task, so give the Workspace to an Agent")

    def _globs(self, given: str | Iterable[str], setting: str) -> list[str]:
        return [self._glob(str(glob), setting) for glob in ([given] if isinstance(given, str) else given)]

    def _glob(self, glob: str, setting: str) -> str:
        """`./tests` and the absolute path of it both mean the one at the top."""
        for top in ("./", f"{self.folder}/"):
            if glob.startswith(top):
                glob = "/" + (glob.removeprefix(top) or "**")
        if not is_pattern(glob) or ".." in glob.split("/") or glob.startswith("#"):
            raise UsageError(f"{setting} takes a .gitignore pattern within the workspace, not {glob!r:.80}")
        return glob
