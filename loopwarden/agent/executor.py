"""A reply's tool calls: which run side by side, and which are answered without running."""

from __future__ import annotations

import asyncio
import itertools
from functools import partial

from loopwarden.agent.conversation import Conversation
from loopwarden.agent.notifications import Notifications, ToolResult
from loopwarden.concurrency import StillRunning
from loopwarden.controller import Context, Wait
from loopwarden.controller.tool_run import ToolRun
from loopwarden.journal import events as ev
from loopwarden.messages import ToolCall
from loopwarden.settings import Settings
from loopwarden.tools import Tool, ToolError
from loopwarden.tools.running import Outcome, failure

_SIDE_BY_SIDE = 16


class Executor:
    def __init__(
        self,
        tools: dict[str, Tool],
        conversation: Conversation,
        settings: Settings,
        notifications: Notifications,
    ) -> None:
        self._tools = tools
        self._conversation = conversation
        self._settings = settings
        self._listeners = notifications["tool_call"]

    async def run_pending(self, ctx: Context) -> None:
        """Run the calls that have no result yet, in order. Read-only neighbours run side by side."""
        for read_only, neighbours in itertools.groupby(self._conversation.pending, self._read_only):
            calls = list(neighbours)
            if read_only and len(calls) > 1:
                await self._together(ctx, calls)
            else:
                for call in calls:
                    await self._one(ctx, call)

    def abandon_pending(self, ctx: Context) -> None:
        """Give each call of an ending run its one result, so that the conversation can be continued."""
        for call, outcome in self._conversation.unanswered():
            self._prepare(ctx, call).finish(outcome)

    def _read_only(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].read_only

    async def _together(self, ctx: Context, calls: list[ToolCall]) -> None:
        turns, stuck = asyncio.Semaphore(_SIDE_BY_SIDE), []

        async def one(call: ToolCall) -> None:
            try:
                async with turns:
                    await self._one(ctx, call)
                    await ctx.commit()  # a slow neighbour must not keep this result unsaved
            except StillRunning as running:
                stuck.append(running)
                raise

        try:  # one call that must wait or stop lets the others finish first
            ends = await asyncio.gather(*map(one, calls), return_exceptions=True)
        except asyncio.CancelledError as cancel:
            raise (stuck[0] if stuck else cancel) from None
        if raised := [end for end in ends if end is not None]:
            raise min(raised, key=lambda end: isinstance(end, Wait))

    async def _one(self, ctx: Context, call: ToolCall) -> None:
        tool_run = self._prepare(ctx, call)
        try:
            tool = self._tool(call.name)
            arguments = tool_run.check(tool)
            if tool.effect == "pure" and (answer := self._conversation.cached(call)) is not None:
                return tool_run.answer(Outcome(answer), cached=True)
            self._refuse_repeat(ctx, call)
        except ToolError as error:
            return tool_run.answer(failure(error.kind, str(error)))
        return await tool_run.perform(tool, arguments)

    def _prepare(self, ctx: Context, call: ToolCall) -> ToolRun:
        number, starts = self._conversation.calls.index(call) + 1, self._conversation.started.get(call.id, 0)
        return ctx.lowlevel.tool_call(
            call, number, starts, partial(self._tell, ctx, call) if self._listeners else None
        )

    def _tool(self, name: str) -> Tool:
        if name not in self._tools:
            known = ", ".join(self._tools) or "none"
            raise ToolError(f"there is no tool {name[:80]!r}; the tools are: {known}", "unknown_tool")
        return self._tools[name]

    def _refuse_repeat(self, ctx: Context, call: ToolCall) -> None:
        if (failures := self._conversation.failures(call)) > self._settings.max_retries:
            why = f"this {call.name} call has failed {failures} times with nothing changed, so it was not run"
            ctx.record(ev.GuardHit("max_retries", "refuse", why, (ctx.cycle,)))
            raise ToolError(why, "refused")

    def _tell(self, ctx: Context, call: ToolCall, done: ev.ToolFinished) -> None:
        ctx.tell(self._listeners, ToolResult.of(ctx, call, done))
