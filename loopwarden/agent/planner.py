"""The agent's model calls: the next step, and a summary."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from loopwarden.agent.conversation import Conversation
from loopwarden.agent.notifications import Notifications, Step
from loopwarden.controller import Context
from loopwarden.controller.calling.model_call import LEAST_REPLY, WHOLE_REPLY, ModelCall
from loopwarden.journal import Reason
from loopwarden.messages import Message, ToolSpec
from loopwarden.models import CallFailed, Fault, Model, Reply, Request
from loopwarden.models.base import Rates, output_cap
from loopwarden.models.pricing.token_bounds import message_size, request_size
from loopwarden.settings import Settings


class Overflow(Exception):
    """The request does not fit the model's window."""


class Planner:
    def __init__(
        self,
        ctx: Context,
        model: Model,
        system: str,
        tools: Sequence[ToolSpec],
        conversation: Conversation,
        settings: Settings,
        notifications: Notifications,
    ) -> None:
        self._ctx, self._settings = ctx, settings
        self._models, self._first = ctx.lowlevel.with_fallbacks(model), model
        self._system = system
        self._tools = tools
        self._conversation = conversation
        self._notifications = notifications
        # A frame names its model, so neither reasoning nor a count of tokens is carried over to a fallback.
        self._frames = {name: zlib.crc32(ascii((name, system, tools)).encode()) for name in self._models}
        self._memo: dict[Any, Any] = {}
        self.frame_size = request_size(system, tools)

    @property
    def window(self) -> int | None:
        """Of the model that the next call goes to."""
        return self._window(self._choose())

    @property
    def output_cap(self) -> int:
        return self._output_cap(self._choose())

    def input_estimate(self) -> int:
        return self._conversation.input_estimate(self.frame_size)

    def input_bound(self, model: Model | None = None) -> int:
        name = (model or self._choose()).name
        return self._conversation.input_bound(self._frames[name], self.frame_size, name)

    def rates(self, input_bound: int) -> Rates | None:
        return self._choose().rates(input_bound)

    async def plan(self, ctx: Context) -> None:
        """Ask for the next step. The reply is recorded, and so joins the conversation."""
        await ctx.lowlevel.with_retries(self._models, partial(self._plan, ctx))

    async def summarise(self, ctx: Context, instructions: str, text: str, most: int) -> Reply:
        return await ctx.lowlevel.with_retries(
            self._models, partial(self._summarise, ctx, instructions, text, most)
        )

    async def _plan(self, ctx: Context, model: Model) -> None:
        conversation, listeners = self._conversation, self._notifications
        most, frame = self._output_cap(model), self._frames[model.name]
        # After a reply that was cut, only the full cap counts as room for a whole one.
        whole = most if conversation.reply and conversation.reply.finish == "length" else WHOLE_REPLY
        on_text = partial(ctx.tell, listeners["text"]) if listeners["text"] else None
        messages, size = conversation.framed(frame), self.frame_size + conversation.size
        request = Request(self._system, messages, self._tools, most, size, "plan", on_text, memo=self._memo)
        call = ctx.lowlevel.model_call(model, self.input_bound(model), most, whole=whole)
        try:
            await self._send(ctx, model, call, request)
        finally:
            if call.reply and listeners["step"]:
                text, cost = call.reply.message.text, ctx.result.cost
                ctx.tell(listeners["step"], Step(ctx.run_id, ctx.cycle, text, conversation.calls, cost))

    async def _summarise(self, ctx: Context, instructions: str, text: str, most: int, model: Model) -> Reply:
        message, most = Message("user", text), min(most, self._output_cap(model))
        size = request_size(instructions, ()) + message_size(message)
        call = ctx.lowlevel.model_call(model, size, most, whole=LEAST_REPLY, purpose="summary")
        return await self._send(ctx, model, call, Request(instructions, [message], (), most, size, "summary"))

    def _choose(self) -> Model:
        if len(self._models) == 1:
            return self._first
        return self._models[self._ctx.lowlevel.first_available(list(self._models))]

    def _window(self, model: Model) -> int | None:
        return (model is self._first and self._settings.context_window) or model.context_window

    def _output_cap(self, model: Model) -> int:
        return output_cap(self._settings.max_output_tokens, self._window(model))

    async def _send(self, ctx: Context, model: Model, call: ModelCall, request: Request) -> Reply:
        call.choices = list(self._models)
        try:
            return await call.send(model, request, self._frames[model.name])
        except CallFailed as error:
            if error.fault is Fault.OVERFLOW:
                raise Overflow(str(error)) from error
            raise ctx.lowlevel.halt(Reason.PROVIDER_REFUSED, str(error)) from error
        finally:
            if call.error:
                ctx.tell(self._notifications["error"], call.error)
