"""The built-in agent as the worker. An attempt takes as many steps as it needs, and ends with an answer."""

from __future__ import annotations

from collections.abc import Iterator

from loopwarden.agent import Setup, Turn
from loopwarden.tools import Tool, ToolError, tool
from loopwarden.workspace.job import Job
from loopwarden.workspace.judge.outcomes import standing
from loopwarden.workspace.record import WorkerKind
from loopwarden.workspace.tools.files import Files

_LONGEST_COMMAND = 100_000


class AgentWorker:
    kind: WorkerKind = "agent"

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    @property
    def in_place(self) -> bool:
        """A callback beside ours may judge the work by looking at the folder."""
        return len(self._setup.evaluators) > 1 or len(self._setup.improvers) > 1

    def join(self, job: Job) -> None:
        self._job = job
        self._setup.add_tools(self._tools())
        self._setup.on_evaluate(self._evaluate)
        self._setup.on_improve(self._improve)

    async def shell(self, command: str, timeout_seconds: float | None = None) -> str:
        """Run a shell command in the workspace. Nothing that it starts outlives it. `timeout_seconds`
        gives this command a shorter time limit."""
        if timeout_seconds is not None and not timeout_seconds > 0:
            raise ToolError("timeout_seconds must be more than 0", "invalid_arguments")
        if "\0" in command or len(command.encode(errors="replace")) > _LONGEST_COMMAND:
            raise ToolError(
                f"a command has no NUL and at most {_LONGEST_COMMAND:,} bytes", "invalid_arguments"
            )
        ran = await self._job.shell(command, timeout_seconds)
        return ran.shown(self._setup.longest_result) or "ok, with no output"

    def _tools(self) -> Iterator[Tool]:
        page = max(self._setup.longest_result - 100, 50)  # with room to say where the next one starts
        files = Files(lambda: self._job.copy, page)
        yield tool(files.list_files, effect="read")
        yield tool(files.read_file, effect="read")
        yield tool(files.search_files, effect="read")
        yield tool(files.write_file, effect="idempotent")
        yield tool(files.edit_file, on_unknown="tell")
        if self._job.options.shell:
            yield tool(self.shell, timeout="unlimited", on_unknown="tell")

    async def _evaluate(self, answer: str, turn: Turn) -> bool | str:
        return await self._job.evaluate(turn.context, answer)

    async def _improve(self, turn: Turn) -> None:
        writers = {name for name, each in self._setup.tools.items() if not each.read_only}
        await self._job.improve(turn.context, worked=any(each.name in writers for each in turn.results))
        if turn.answer is not None and not self._job.keeps_context:
            turn.restart(standing(self._job.progress.judged.standing))
