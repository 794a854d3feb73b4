"""One request's way through the model call, with the waits and retries that the program does not see."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from loopwarden.budget import Quote
from loopwarden.controller import Context, Stop, Wait
from loopwarden.controller.model_call import WHOLE_REPLY, ModelCall
from loopwarden.controller.notifier import LONG_WAIT
from loopwarden.gateway.bounds import Counted, input_bound
from loopwarden.gateway.conversations import Conversations, mark, new_words, opening
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import Refused, call_of, digest
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState, addition, echo
from loopwarden.gateway.upstreams import Route, Upstreams
from loopwarden.headers import secrets_among
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.messages import Message
from loopwarden.models import CallFailed, Fault, ModelError, Reply
from loopwarden.models.base import output_cap
from loopwarden.models.exchange import Exchange
from loopwarden.models.formats.wire import Draft
from loopwarden.models.http import charged
from loopwarden.models.request_body import FORMATS
from loopwarden.settings import Settings
from loopwarden.text import cut

LONGEST_HELD = 240.0
"""Seconds of waits that one request sits out. Coding agents give up on a silent server after 300."""
OUTPUT_CAP = 16_384
"""Unless the settings name one. A coding agent writes whole files, and may give up at a reply that is cut."""

_LONGEST_RECORDED = 20_000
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


class Relay:
    def __init__(self, shared: Shared, request: ProgramRequest, outlet: Outlet) -> None:
        """It puts on record the tool results that the request brings. A loop in them raises a Stop."""
        self._ctx, self._shared, self.request, self._outlet = shared.ctx, shared, request, outlet
        self._routes = shared.upstreams.routes(request)
        self._key = digest(self._ctx.run_id, shared.state.requests)
        self.conversation = shared.conversations.find(request, self._key)
        self.wanted = True
        """Someone still waits for the reply."""
        self.sending = False
        """The provider has the request, so the call must be settled whatever the program does."""
        self.cut: Quote | None = None
        """The call's quote, if its reply ran into a cap that the budget had lowered."""
        self.cut_by = ""
        """What set the cap that its reply ran into, if that was not the program's own."""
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
            words = cut(new_words(self.request), _LONGEST_RECORDED)
            self._ctx.record(ev.Asked(self._key, words, conversation=conversation.name))

    async def pass_on_what_was_said(self) -> None:
        """People's words go where a nudge would: after a tool result that the model has yet to see."""
        if self._last_result:
            await self._ctx.listen()
            shared, guidance = self._shared, self._ctx.guidance
            for words in (*shared.untold, *guidance[shared.told :]):
                self._ctx.record(addition(self._last_result, f"The user says: {words}"))
            shared.told, shared.untold = len(guidance), []

    async def run(self) -> Reply:
        """Raises CallFailed for a fault that is the program's to deal with, and else what the run must do."""
        self._shared.conversations.add_words(self.request)
        return await self._ctx.lowlevel.with_retries(self._routes, self._attempt, self._sit_out)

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
        request, state, most = self.request, self._shared.state, self._output_cap(route)
        # Programs make side calls in a conversation's name, and those must not displace its count.
        thread = digest(self.conversation.name, route.tariff.name, opening(request))
        bound = input_bound(request, route, state.sealed, state.counts.get(thread))
        call = self._ctx.lowlevel.relayed_call(
            route.tariff, bound, most, whole=WHOLE_REPLY, key=self._key, conversation=self.conversation.name
        )
        call.choices, call.has_worked = list(self._routes), not self._routes.keys().isdisjoint(state.models)
        async with call.hold as hold:
            started, self.sending = datetime.now(UTC), True
            try:
                draft = await self._send(route, hold.output_tokens)
            except ModelError as error:
                raise self._after(call, error) from None
            finally:
                self.sending = False
            cost = charged(draft, route.tariff, started)
            reply = Reply(self._message(draft, route.tariff.name, thread), draft.finish, draft.usage, cost)
            if draft.finish == "length" and hold.output_tokens < most:
                self.cut, self.cut_by = call.quote, "the budget"
            elif draft.finish == "length" and most != request.cap:
                self.cut_by = f"the limit of {most:,} tokens (--max-output-tokens)"
            try:
                call.replied(reply)
            finally:  # it is paid for, even if it stops the run
                self._outlet.pass_on()
        return reply

    def _output_cap(self, route: Route) -> int:
        settings, own = self._shared.settings, self.request.cap
        if settings.names("max_output_tokens"):
            return min(settings.max_output_tokens, own or settings.max_output_tokens)
        listed = route.tariff.listing.context_window if route.tariff.listing else None
        if own:  # a coding agent asks for far more than it needs, and its sub-agents would wait for the holds
            return min(OUTPUT_CAP, own) if self._shared.resumable else own
        return output_cap(OUTPUT_CAP, settings.context_window or listed)

    async def _send(self, route: Route, cap: int) -> Draft:
        request, profile = self.request, route.profile
        passed_on = {
            name: value
            for name, value in request.headers.items()
            if _PASSED_ON.fullmatch(name) and value.isascii()
        }
        advice = {} if request.cap else {rf"\b{profile.cap}\b": "change --max-output-tokens"}
        format = FORMATS[request.dialect.name]
        self._outlet.expect([route.key, *secrets_among(route.headers)], wants_usage=request.wants_usage)
        exchange = Exchange(
            route.tariff.name,
            route.url,
            format,
            profile,
            route.key,
            None,
            advice,
            route.headers,
            passed_on,
            self._outlet.tap,
            self._outlet.flow,
        )
        body = request.written(profile.cap, cap, route.fields)
        return await exchange.run(route.connections, body, self._shared.settings.request_timeout)

    def _after(self, call: ModelCall, error: ModelError) -> BaseException:
        follows = call.failed(error)
        if not isinstance(follows, CallFailed) or not (error.curable or error.fault is Fault.UNREACHABLE):
            return follows
        # A program would retry a bad key for minutes. Once any model has worked, this may be a side call.
        return Refused(str(follows)) if self._shared.state.models else Stop(Reason.ERROR, str(follows))

    def _message(self, draft: Draft, model: str, thread: str) -> Message:
        request, calls = self.request, tuple(call_of(*call) for call in draft.calls)
        counted = Counted.of(request, draft.usage.input) if draft.usage and not request.trimmed else None
        kept = echo(model, mark(request, draft.text, calls), request.dialect.seals(draft), thread, counted)
        return Message("assistant", draft.text, calls, echo=kept)
