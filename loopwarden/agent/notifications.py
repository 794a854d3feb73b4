"""What an agent tells its listeners."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, get_args

from loopwarden.controller import Context, Controller
from loopwarden.controller.listeners import Listeners
from loopwarden.fsm import State
from loopwarden.journal import Entry, Result
from loopwarden.journal import events as ev
from loopwarden.journal.state import LIMITS
from loopwarden.messages import ToolCall

Topic = Literal["step", "text", "tool_call", "guard_triggered", "error", "waiting", "complete", "event"]
Notifications = dict[Topic, Listeners]


def no_listeners() -> Notifications:
    return {topic: Listeners(1) for topic in get_args(Topic)}


def forward(controller: Controller, notifications: Notifications) -> None:
    """Pass on to an agent's listeners what its Controller tells."""

    async def guard_hit(entry: Entry) -> None:
        event = entry.event
        if isinstance(event, ev.Stopping) and event.reason in LIMITS:
            event = ev.GuardHit(event.reason.value, "stop", event.detail, (entry.step,))
        if isinstance(event, ev.GuardHit):
            controller.context.tell(notifications["guard_triggered"], event)

    async def error(state: State, error: BaseException) -> None:
        controller.context.tell(notifications["error"], error)

    for callback in notifications["event"].callbacks:
        controller.on_event(callback.function)
    if notifications["guard_triggered"]:
        controller.on_event(guard_hit)
    if notifications["error"]:
        controller.on_error(error)


@dataclass(frozen=True, slots=True)
class Step:
    """The model's reply in one cycle."""

    run_id: str
    step: int
    text: str
    calls: tuple[ToolCall, ...]
    cost: Decimal
    """What the run has cost so far."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A finished tool call. `result` is text, which describes the failure if `error` is set."""

    run_id: str
    step: int
    name: str
    arguments: dict[str, Any]
    result: str
    error: bool = False
    cached: bool = False

    @classmethod
    def of(cls, ctx: Context, call: ToolCall, done: ev.ToolFinished) -> ToolResult:
        return cls(ctx.run_id, ctx.cycle, call.name, call.arguments, done.result, done.error, done.cached)


@dataclass(frozen=True, slots=True)
class DryRun:
    """What the model would do first. No tool ran, but the planning call was real."""

    calls: tuple[ToolCall, ...]
    text: str
    result: Result

    @property
    def cost(self) -> Decimal:
        """What the planning call cost, in dollars."""
        return self.result.cost
