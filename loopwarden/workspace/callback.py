"""A plain Controller's Executing callback as the worker."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from loopwarden.agent.resume import continuable, history
from loopwarden.controller import Context
from loopwarden.processes import Ran
from loopwarden.workspace.job import Job
from loopwarden.workspace.record import WorkerKind


class BoundJob:
    """What `Workspace.bind` returns. Each Executing is one attempt, and its result says what was tried."""

    kind: WorkerKind = "callback"
    in_place = True

    def __init__(self, continues: str | None, from_step: int | None) -> None:
        self._continues, self._from_step = continues, from_step

    def join(self, job: Job) -> None:
        self._job, self._briefing = job, job.judge_each_step()
        job.controller.around(self._check_source)
        job.controller.on_open(self._inherit)

    @property
    def keeps_context(self) -> bool:
        """Whether a worker that has a conversation should go on with it at the next attempt."""
        return self._job.keeps_context

    def prompt(self, *, project: bool = True) -> str:
        """All that a worker with no memory needs for the next attempt: goal, rules, lessons and notices.

        With `project=False` it leaves out AGENTS.md or CLAUDE.md, for a worker that reads that by itself.
        """
        return self._job.prompt(self._briefing, project=project)

    async def shell(self, command: str) -> Ran:
        """Run a command in the folder as the checks are run: in the sandbox, and within the time limit."""
        return await self._job.shell(command)

    @contextlib.asynccontextmanager
    async def _check_source(self) -> AsyncIterator[None]:
        if self._continues and await self._job.stored_run() is None:
            store = self._job.store
            await store.call(partial(continuable, store, self._continues, self._from_step))
        yield

    async def _inherit(self, ctx: Context) -> None:
        store, progress = self._job.store, self._job.progress
        if self._continues and not (progress.opened or progress.continues):
            past = await store.call(partial(history, store, self._continues, step=self._from_step))
            ctx.record(replace(past, messages=past.messages[:1]))  # the worker keeps no conversation
