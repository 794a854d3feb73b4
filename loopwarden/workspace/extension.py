"""`Workspace`: checks its settings, claims the folder, and gives the job to an agent or a Controller."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Literal

from loopwarden.agent import Setup, Turn
from loopwarden.amounts import Amount
from loopwarden.controller import Controller
from loopwarden.errors import RunBusy, UsageError
from loopwarden.log import log
from loopwarden.settings import OPTIONS, Settings
from loopwarden.tools import Tool, ToolError, tool
from loopwarden.workspace.binding import BoundJob
from loopwarden.workspace.commands import vet
from loopwarden.workspace.files import Files
from loopwarden.workspace.folder import blocking
from loopwarden.workspace.instructions import job_rules, project_instructions
from loopwarden.workspace.job import Claim, Job
from loopwarden.workspace.layout import is_pattern, program
from loopwarden.workspace.locking import claimed
from loopwarden.workspace.outcomes import standing
from loopwarden.workspace.progress import FOLD, Progress
from loopwarden.workspace.sandbox import environment, obstacle, require_variables
from loopwarden.workspace.session import Host

_LONGEST_COMMAND = 100_000
_FIELDS = [name for name, option in OPTIONS.items() if option.group == "Workspace" and name != "workspace"]


class Workspace:
    """An extension: `Agent(model, extensions=[Workspace(".", until="pytest -q")])`.

    docs/workspace.md describes the arguments, which are the settings of the same names.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        shell: bool = False,
        until: str | None = None,
        score: str | None = None,
        maximize: bool = False,
        minimize: bool = False,
        target: Amount | None = None,
        patience: int | None = None,
        protect: str | Iterable[str] = (),
        sandbox: Literal["auto", "on", "off"] = "auto",
        allow_network: bool = False,
        command_timeout: Amount | timedelta = 600,
        env: str | Iterable[str] = (),
        gpu: bool = False,
        repeats: int | None = None,
        min_gain: Amount | None = None,
        keep_context: bool = False,
        keep: str | Iterable[str] = (),
        read: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        allow_port: int | Iterable[int] = (),
    ) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._options = options = Settings().updated(
            {
                "workspace": folder,
                "shell": shell,
                "until": until,
                "score": score,
                "maximize": maximize,
                "minimize": minimize,
                "target": target,
                "patience": patience,
                "protect": self._globs(protect, "protect"),
                "sandbox": sandbox,
                "allow_network": allow_network,
                "command_timeout": command_timeout,
                "env": env if isinstance(env, str | Mapping) else list(env),
                "gpu": gpu,
                "repeats": repeats,
                "min_gain": min_gain,
                "keep_context": keep_context,
                "keep": self._globs(keep, "keep"),
                "read": read if isinstance(read, str | os.PathLike) else list(read),
                "allow_port": allow_port if isinstance(allow_port, int | str) else list(allow_port),
            }
        )
        if options.score and options.maximize == options.minimize:
            raise UsageError("score needs one direction: give either --maximize or --minimize")
        for name in (
            () if options.score else ("maximize", "minimize", "target", "patience", "repeats", "min_gain")
        ):
            if getattr(options, name) is not None and getattr(options, name) is not False:
                raise UsageError(f"{name} needs a score; add --score CMD")

    @classmethod
    def from_settings(cls, settings: Settings) -> Workspace:
        """The workspace that these settings describe."""
        return cls(settings.workspace or "", **{name: getattr(settings, name) for name in _FIELDS})

    @property
    def need(self) -> str:
        """A run is resumed only with the folder and the checks that it started with."""
        given = self._options.to_dict()
        names = ("until", "score", "maximize", "minimize", "target", "protect", "keep")
        words = [repr(str(self.folder)), *(f"{name}={given[name]!r}" for name in names if name in given)]
        return f"Workspace({', '.join(words)})"

    @property
    def _keeps_context(self) -> bool:
        """Only an optimiser's attempts stand alone. Work towards a check builds on what went before."""
        return self._options.keep_context or not self._options.score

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
        return BoundJob(
            controller,
            partial(self._session, controller),
            list(job_rules(self._options)),
            limits,
            [Path(file) for file in trusted_files],
            self._keeps_context,
            continues,
            from_step,
        )

    @contextlib.asynccontextmanager
    async def __call__(self, setup: Setup) -> AsyncIterator[None]:
        """Run the job with an agent as the worker."""

        def read_only() -> list[str]:
            return [name for name, each in setup.tools.items() if each.read_only]

        async def evaluate(answer: str, turn: Turn) -> bool | str:
            return await job.evaluate(turn.context, answer)

        async def improve(turn: Turn) -> None:
            writers = setup.tools.keys() - read_only()
            await job.improve(turn.context, worked=any(each.name in writers for each in turn.results))
            if turn.answer is not None and not self._keeps_context:
                turn.restart(standing(progress))

        host = Host(
            setup.folder,
            setup.settings.stuck_threshold,
            setup.resuming,
            setup.cancelling,
            dry_run=setup.dry_run,
            trusted_files=lambda: [*map(Path, setup.settings.tools), *setup.trusted_files],
            private_files=lambda: setup.private_files,
            read_only_tools=read_only,
            longest_output=setup.longest_result,
        )
        setup.controller.attach(FOLD, progress := Progress())
        async with self._session(setup.controller, progress, host) as job:
            setup.add_tools(self._tools(job, setup))
            setup.instructions.extend(filter(None, [*job_rules(self._options), job.project_instructions]))
            setup.on_evaluate(evaluate)
            setup.on_improve(improve)
            setup.controller.on_open(job.open)
            setup.controller.on_close(job.close)
            yield

    @contextlib.asynccontextmanager
    async def _session(self, controller: Controller, progress: Progress, host: Host) -> AsyncIterator[Job]:
        with contextlib.ExitStack() as stack:
            claim = None
            try:
                sandboxed = await blocking(self._vet, host)
                if not host.cancelling:
                    began = (controller.context.store, controller.run_id) if host.resuming else ()
                    host = replace(
                        host, instructions=await blocking(project_instructions, self.folder, *began)
                    )
                if not host.dry_run:
                    stack.enter_context(claimed(self.folder))
                    claim = Claim(sandboxed, stack.close)
            except (UsageError, RunBusy) as error:
                if not host.cancelling:
                    raise (error if host.resuming else UsageError(str(error))) from None
                log(logging.WARNING, "folder_left_as_it_is", why=str(error))
            job = Job(self.folder, self._options, host, progress, claim)
            try:
                yield job
            finally:
                await job.session.abandon()  # if the journal failed, the job was never closed
            if job.unusable and not host.cancelling:
                raise job.unusable
            if job.unusable:
                log(logging.WARNING, "folder_left_as_it_is", why=str(job.unusable))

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

    def _vet(self, host: Host) -> bool:
        """Refuse what cannot work, changing nothing. Returns whether commands will be sandboxed."""
        options = self._options
        if not self.folder.is_dir():
            raise UsageError(f"the workspace {self.folder} is not a folder")
        if self.folder == host.home:
            raise UsageError("the workspace cannot be the journal's own folder; give another --home")
        if os.name != "posix" or not program("git", self.folder):
            raise UsageError("a workspace needs git, on Linux, macOS or WSL")
        for place in {Path(each).resolve() for each in sys.path if os.path.isdir(each or ".")}:
            if place.is_relative_to(self.folder) and not place.is_relative_to(Path(sys.prefix).resolve()):
                note = (
                    f"this process imports from {place}, so a module written there could run with your rights"
                )
                log(logging.WARNING, "imports_from_workspace", note=note)
        if host.cancelling or not (options.shell or options.until or options.score or host.worker != "agent"):
            return False
        require_variables(self.folder, options.env)
        env = environment(self.folder, options.env)
        for what, command in {"check": options.until, "score": options.score}.items():
            if command:  # on resuming, the model may have removed a script, which is its own failure
                vet(command, what, self.folder, env, own_scripts=not host.resuming)
        why = "the sandbox is off" if options.sandbox == "off" else obstacle(self.folder)
        if why and options.sandbox == "on":
            raise UsageError(f"the sandbox is required, but {why}")
        if why:
            note = f"commands and the model's code run with your rights, since {why}"
            log(logging.WARNING, "no_sandbox", note=note)
            if host.home.is_relative_to(self.folder):
                note = "a command such as `git clean -x` would delete the snapshots; give a --home outside it"
                log(logging.WARNING, "home_in_workspace", note=note)
        return not why

    def _tools(self, job: Job, setup: Setup) -> Iterator[Tool]:
        page = max(setup.longest_result - 100, 50)  # with room to say where the next one starts
        files = Files(lambda: job.session.layout, page)
        yield tool(files.list_files, effect="read")
        yield tool(files.read_file, effect="read")
        yield tool(files.search_files, effect="read")
        yield tool(files.write_file, effect="idempotent")
        yield tool(files.edit_file, on_unknown="tell")

        async def shell(command: str, timeout_seconds: float | None = None) -> str:
            """Run a shell command in the workspace. Nothing that it starts outlives it. `timeout_seconds`
            gives this command a shorter time limit."""
            if timeout_seconds is not None and not timeout_seconds > 0:
                raise ToolError("timeout_seconds must be more than 0", "invalid_arguments")
            if "\0" in command or len(command.encode(errors="replace")) > _LONGEST_COMMAND:
                raise ToolError(
                    f"a command has no NUL and at most {_LONGEST_COMMAND:,} bytes", "invalid_arguments"
                )
            ran = await job.shell(command, timeout_seconds)
            return ran.shown(setup.longest_result) or "ok, with no output"

        if self._options.shell:
            yield tool(shell, timeout="unlimited", on_unknown="tell")
