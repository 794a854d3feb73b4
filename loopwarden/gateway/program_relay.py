"""The relay for an outside program: its conversations, and the waits that it is kept through."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from loopwarden.controller import Context, Stop, Wait
from loopwarden.controller.calling.model_call import ModelCall
from loopwarden.controller.calls import LONGEST_RECORDED
from loopwarden.controller.notifier import LONG_WAIT
from loopwarden.gateway.conversations import Conversations, new_words
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import Refused, digest
from loopwarden.gateway.relay import OUTPUT_CAP, Relay
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState, addition
from loopwarden.gateway.upstreams import Route, Upstreams
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.models import CallFailed, Fault, ModelError, Reply
from loopwarden.settings import Settings
from loopwarden.text import cut

LONGEST_HELD = 240.0
"""Seconds of waits that one request sits out. Coding agents give up on a silent server after 300."""

# Not those that choose an account, or that tell a proxy behind us what to do.
_PASSED_ON = re.compile(
    r"anthropic-(beta|version)|openai-beta|x-(openai|codex|claude-code)-.*"
    r"|user-agent|originator|x-app|(x-)?session[-_]id|thread-id"
)


class BrokenOff(Exception):
    """The program has part of a reply, so only the program can ask again."""


@dataclass
class Shared:
    """What the requests of one serving share."""

    ctx: Context
    settings: Settings
    state: GatewayState
    upstreams: Upstreams
    conversations: Conversations
    told: int
    """How many of the things that people have said the program has been given."""
    untold: list[str]
    """Earlier words that it must be given too."""
    cooldown: asyncio.Future[None] | None = None
    """The one rest that the cooldown threshold calls for."""
    resumable: bool = True
    """Whether the program can be ended, and later go on where it was."""
    notified: bool = False
    """Whether the user has been told of a long wait since the last reply."""

    @property
    def longest_wait(self) -> float:
        """A program that cannot be resumed is kept waiting for as long as `wait_out` asks."""
        return math.inf if self.settings.wait_out and not self.resumable else LONGEST_HELD


class ProgramRelay(Relay):
    _how_to_set_the_cap = "change --max-output-tokens"

    def __init__(self, shared: Shared, request: ProgramRequest, outlet: Outlet) -> None:
        """It puts on record the tool results that the request brings. A loop in them raises a Stop."""
        super().__init__(shared.ctx, request, outlet, shared.upstreams.routes(request), shared.state)
        self._shared, self._timeout = shared, shared.settings.request_timeout
        self._key = digest(self._ctx.run_id, shared.state.requests)
        self.conversation = shared.conversations.find(request, self._key)
        self._conversation_name = self.conversation.name
        self.wanted = True
        """Someone still waits for the reply."""
        self.waiting_for = ""
        """The fault or the limit that the request is sitting out."""
        self._waited = 0.0
        self._last_result = shared.conversations.follow(self._ctx, self.conversation, request)

    def begin(self) -> None:
        """Put the call on record, which must come before the next request is given its key."""
        conversation = self.conversation
        if conversation.unanswered:
            self._key, conversation.unanswered = conversation.unanswered, ""
        else:
            new = new_words(self.request), conversation.new_system(self.request)
            words, system = (cut(text, LONGEST_RECORDED) for text in new)
            self._ctx.record(ev.Asked(self._key, words, system, conversation.name))

    async def pass_on_what_was_said(self) -> None:
        """People's words go where a nudge would: after a tool result that the model has yet to see."""
        if self._last_result:
            await self._ctx.listen()
            shared, guidance = self._shared, self._ctx.guidance
            for words in (*shared.untold, *guidance[shared.told :]):
                self._ctx.record(addition(self._last_result, f"The user says: {words}"))
            shared.told, shared.untold = len(guidance), []

    async def run(self) -> Reply:
        self._shared.conversations.add_words(self.request)
        try:
            return await super().run()
        finally:
            if self.answered:  # it is paid for, even if it stops the run
                self._outlet.pass_on()

    async def _sit_out(self, wait: Wait) -> None:
        self._waited += wait.seconds or 0
        if wait.seconds is None or self._waited > self._shared.longest_wait:
            raise wait
        if self.wanted:
            self.waiting_for = wait.detail
            await self._tell_of(wait)
            await self._ctx.lowlevel.sit_out(wait)
            self.waiting_for = ""
        if self._outlet.begun or not self.wanted:
            self.conversation.unanswered = self._key
            raise BrokenOff(wait.detail) from None

    async def _tell_of(self, wait: Wait) -> None:
        log(logging.INFO, "waiting", run_id=self._ctx.run_id, reason=wait.reason.value, detail=wait.detail)
        shared = self._shared
        # A program that can be resumed is ended for a long wait, and the run then notifies by itself.
        if self._waited >= LONG_WAIT and not (shared.resumable or shared.notified):
            shared.notified = True
            await self._ctx.lowlevel.notify_of(wait)

    async def _heed_thresholds(self) -> None:
        due, shared = self._ctx.lowlevel.due(), self._shared
        if (
            isinstance(due, Wait)
            and due.reason is Reason.BUDGET_COOLDOWN
            and (due.seconds or 0) < shared.longest_wait
        ):
            shared.cooldown = shared.cooldown or asyncio.ensure_future(self._ctx.lowlevel.sit_out(due))
            await asyncio.shield(shared.cooldown)
        elif due and due.reason is not Reason.REFILL:  # the hold finds that out, from a fresh balance
            raise due

    async def _attempt(self, route: Route) -> Reply:
        await self._heed_thresholds()
        return await super()._attempt(route)

    def _output_cap(self, route: Route) -> int:
        settings, own = self._shared.settings, self.request.cap
        if settings.names("max_output_tokens"):
            return settings.max_output_tokens if own is None else min(settings.max_output_tokens, own)
        # A coding agent asks for far more than it needs, and its sub-agents would wait for the holds.
        return min(OUTPUT_CAP, own) if own and self._shared.resumable else super()._output_cap(route)

    def _window(self, route: Route) -> int | None:
        return self._shared.settings.context_window or super()._window(route)

    def _has_worked(self) -> bool:
        return not self._routes.keys().isdisjoint(self._state.models)

    def _passed_on(self) -> Mapping[str, str]:
        return passed_on(self.request.headers)

    def _after(self, call: ModelCall, error: ModelError) -> BaseException:
        follows = call.failed(error)
        if not isinstance(follows, CallFailed) or not (error.curable or error.fault is Fault.UNREACHABLE):
            return follows
        # A program would retry a bad key for minutes. Once any model has worked, this may be a side call.
        return Refused(str(follows)) if self._shared.state.models else Stop(Reason.ERROR, str(follows))


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if _PASSED_ON.fullmatch(name) and value.isascii()}
