"""One tool call: validate, approve, hold, record the intent, run, record the result."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from loopwarden.amounts import finite
from loopwarden.budget import Quote, Spend
from loopwarden.controller.interrupts import NotStarted, Wait
from loopwarden.controller.money.hold import Hold
from loopwarden.controller.replaying.return_types import is_untyped
from loopwarden.controller.replaying.scope import Scope
from loopwarden.controller.run import Run
from loopwarden.journal import Question, Reason
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.messages import ToolCall
from loopwarden.text import cut
from loopwarden.tools import Tool, ToolContext, ToolError
from loopwarden.tools.running import Outcome, call_tool, failure, success

UNKNOWN = failure("unknown_outcome", "this call was interrupted, so it may or may not have taken effect")
_LONGEST_SHOWN = 20_000


class ToolRun:
    """`perform` does all of it. Whoever runs the tool in another way calls `begin` and then `finish`."""

    def __init__(
        self,
        run: Run,
        call: ToolCall,
        name: str,
        starts: int,
        on_finish: Callable[[ev.ToolFinished], None] | None = None,
        key: str = "",
    ) -> None:
        """`name` tells it from the cycle's other calls, and it has been started `starts` times before."""
        self._run, self._call, self._starts, self._on_finish, self._key = run, call, starts, on_finish, key
        self._identity = f"{run.fold.run_id}-{run.fold.step}-{name}"
        self.conversation = ""
        """For an outside program's call, as in `Asked`."""
        self.scope = self.write = ""
        """For a callback's call, as in `ToolStarted`."""
        self.value: Any = None
        self.error: ToolError | None = None

    def check(self, tool: Tool) -> dict[str, Any]:
        """The handler's keywords, or a ToolError."""
        if self._call.problem:
            raise ToolError(self._call.problem, "invalid_arguments")
        try:
            return tool.check(self._call.arguments)
        except ToolError:
            raise
        except Exception as error:  # a validator of the user's, or a schema that cannot be resolved
            raise ToolError(f"{type(error).__name__}: {error}", "invalid_arguments") from error

    def shown(self, longest: int) -> str:
        """The call, for a person."""
        arguments = self._run.recorder.blank(plain(self._call.arguments))
        return f"{self._call.name}({cut(json.dumps(arguments, ensure_ascii=False), longest)})"

    async def perform(self, tool: Tool, arguments: dict[str, Any]) -> None:
        if tool.approval and not self._ask(Reason.APPROVAL, "Run {}?", 0):
            return self.answer(failure("denied", "a person declined this call, so it did not run"))
        if self._starts and tool.effect == "write":
            text = "{} was interrupted, so it may or may not have taken effect. Run it again?"
            if tool.on_unknown == "tell" or not self._ask(Reason.UNKNOWN_OUTCOME, text, self._starts):
                return self.finish(UNKNOWN, tool)
        owed = tool.price and self._call.id not in self._run.fold.paid_tools
        paid = Hold(self._run, Quote(Spend(tool.price)), tool.name, key=self._key) if owed else None
        async with paid or contextlib.nullcontext():
            try:
                self.begin()
            except BaseException:
                if paid:
                    paid.release()
                raise
            if paid:
                paid.make_fee()
            await self._run.commit()
            return await self._execute(tool, arguments, paid)

    def begin(self) -> None:
        """Count the call and record its intent, which must be committed before the tool runs."""
        if self._starts:
            self._run.check_going()
        else:
            self._run.count_tool_call()
        self._run.recorder.record(ev.ToolStarted(self._call.id, self._key, self.scope, self.write))

    def answer(self, outcome: Outcome, *, cached: bool = False) -> None:
        """Count the call and give it its result, without running it."""
        if not self._starts:
            self._run.count_tool_call()
        self.finish(outcome, cached=cached)

    def finish(
        self,
        outcome: Outcome,
        tool: Tool | None = None,
        *,
        cached: bool = False,
        remembered: dict[str, str] | None = None,
    ) -> None:
        """Record the call's one result. `tool` is given if it ran, or may have."""
        call, (text, error, images), own = self._call, outcome, {}
        effect, polling = (tool.effect, tool.polling) if tool else (None, False)
        if self._key:  # the callback gets the value, so the text is only for people to read
            text = text if error else cut(text, _LONGEST_SHOWN)
            own = plain({"key": self._key, "arguments": call.arguments, "value": self.value}, money=str)
            own["conversation"] = self.conversation
            own["untyped"] = bool(tool and self._run.recorder.store and is_untyped(self.value, tool.handler))
        elif images:
            own["images"] = images
        finished = ev.ToolFinished(
            call.id, call.name, text, error, cached, effect, polling, remembered or {}, **own
        )
        finished = self._run.recorder.record(finished)
        if self._on_finish:
            self._on_finish(finished)

    async def _execute(self, tool: Tool, arguments: dict[str, Any], paid: Hold | None) -> None:
        run = self._run
        context = (
            ToolContext(self._identity, run.recorder.store, run.context) if tool.context_parameter else None
        )
        timeout = finite(tool.timeout or run.options.tool_timeout)
        returned = partial(self._returned, tool, context, paid)
        try:
            with Scope(run.context, self._identity, tool.handler) as scope:
                value = await call_tool(
                    tool, arguments, context, timeout, returned, scope.cancel, scope.seconds_queued
                )
        except ToolError as error:
            self.error = error
            if paid:
                paid.forfeit()
            self.finish(failure(error.kind, str(error)), tool)
        except (Wait, NotStarted):
            if paid:
                paid.settle(paid.amount)
            if tool.price:
                run.recorder.record(ev.ToolPaid(self._call.id))
            raise
        else:
            returned(value)

    def _returned(self, tool: Tool, context: ToolContext | None, paid: Hold | None, value: Any) -> None:
        self.value = value
        if paid:
            paid.settle(paid.amount)
        self.finish(success(value), tool, remembered=context.remembered if context else None)

    def _ask(self, reason: Reason, text: str, number: int) -> bool:
        key = f"{reason} {self._identity} {number}"
        return self._run.ask(Question(key, text.format(self.shown(4000)), reason))
