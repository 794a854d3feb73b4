"""An agent as another agent's tool."""

from __future__ import annotations

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from loopwarden.agent.session import Start
from loopwarden.controller.nesting.children import drive_child, slice_under
from loopwarden.fsm import State
from loopwarden.journal import Result
from loopwarden.tools import Tool, ToolContext, ToolError, tool

Drive = Callable[[Start], Awaitable[Result]]


def as_child(drive: Drive, start: Start, run_id: str, stored: bool) -> Awaitable[Result]:
    mode = "resume" if stored else start.mode
    return drive(replace(start, mode=mode, run_id=run_id, slice=slice_under(start.parent)))


def delegating_tool(drive: Drive, name: str, description: str, *, read_only: bool) -> Tool:
    async def delegate(task: str, call: ToolContext) -> str:
        run_id = hashlib.sha256(call.key.encode()).hexdigest()[:16]
        start = Start("run", None, task, parent=call.run, as_tool=True)
        result = await drive_child(call.run, call.run.store, run_id, partial(as_child, drive, start))
        if result.state is not State.COMPLETE:
            raise ToolError(f"{result.detail}\n{result.content}".strip(), f"stopped_{result.stop_reason}")
        return result.content

    return tool(
        delegate,
        name=name,
        description=description or "Hand a self-contained task to another agent, and get its answer.",
        effect="read" if read_only else "idempotent",  # after a crash its run is resumed, not repeated
        timeout="unlimited",
    )
