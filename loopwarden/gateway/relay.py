"""One request's way through the model call, with the waits and retries that its sender does not see."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from loopwarden.budget import Quote
from loopwarden.controller.calling.model_call import WHOLE_REPLY, ModelCall
from loopwarden.controller.context import Context
from loopwarden.controller.interrupts import Stop, Wait
from loopwarden.gateway.bounds import Counted, input_bound
from loopwarden.gateway.conversations import opening, reply_mark
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import call_of, digest
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState, echo
from loopwarden.gateway.upstreams import Route
from loopwarden.journal import Reason
from loopwarden.messages import Message
from loopwarden.models import ModelError, Reply
from loopwarden.models.base import output_cap
from loopwarden.models.formats.wire import Draft
from loopwarden.models.http import charged
from loopwarden.models.network.exchange import Exchange
from loopwarden.models.network.ollama import run_within_window

OUTPUT_CAP = 16_384
"""Unless the request or the settings name one. A program may give up at a reply that is cut."""


class Relay(ABC):
    """There is one subclass for a program behind the server, and one for a client in this process."""

    _key: str
    _conversation_name = ""
    _timeout: float
    _how_to_set_the_cap: str

    def __init__(
        self,
        ctx: Context,
        request: ProgramRequest,
        outlet: Outlet,
        routes: Mapping[str, Route],
        state: GatewayState,
    ) -> None:
        self._ctx, self.request, self._outlet, self._routes, self._state = ctx, request, outlet, routes, state
        self.sending = False
        """The provider has the request, so the call must be settled whatever its sender does."""
        self.answered = False
        """The outlet has a whole reply, which is paid for."""
        self.cut: Quote | None = None
        """The call's quote, if its reply ran into a cap that the budget had lowered."""
        self.cut_by = ""
        """What set the cap that its reply ran into, if that was not the request's own."""

    async def run(self) -> Reply:
        """Raises CallFailed for a fault that is the sender's to deal with, and else what the run must do."""
        return await self._ctx.lowlevel.with_retries(self._routes, self._attempt, self._sit_out)

    @abstractmethod
    async def _sit_out(self, wait: Wait) -> None:
        """Let the time before the next attempt pass, or raise."""

    @abstractmethod
    def _passed_on(self) -> Mapping[str, str]:
        """The request's headers that go to the provider."""

    def _output_cap(self, route: Route) -> int:
        """Of each reply that the request asks for."""
        if self.request.cap is not None:
            return self.request.cap
        return output_cap(OUTPUT_CAP, self._window(route))

    def _window(self, route: Route) -> int | None:
        return route.tariff.listing.context_window if route.tariff.listing else None

    def _has_worked(self) -> bool | None:
        """As in ModelCall."""
        return None

    def _after(self, call: ModelCall, error: ModelError) -> BaseException:
        return call.failed(error)

    async def _attempt(self, route: Route) -> Reply:
        request, state, cap = self.request, self._state, self._output_cap(route)
        # Programs make side calls in a conversation's name, and those must not displace its count.
        thread = digest(self._conversation_name, route.tariff.name, opening(request))
        bound = input_bound(request, route, state.reasoning_tokens, state.counts.get(thread))
        most, whole = cap * request.replies, WHOLE_REPLY * request.replies
        call = self._ctx.lowlevel.relayed_call(
            route.tariff, bound, most, whole=whole, key=self._key, conversation=self._conversation_name
        )
        call.choices, call.has_worked = list(self._routes), self._has_worked()
        async with call.hold as hold:
            started, self.sending = datetime.now(UTC), True
            try:
                draft = await self._send(route, hold.output_tokens // request.replies, bound)
            except ModelError as error:
                raise self._after(call, error) from None
            finally:
                self.sending = False
            if draft.cut_by:
                self.cut_by = draft.cut_by
            elif draft.finish == "length" and hold.output_tokens < most:
                self.cut, self.cut_by = call.quote, "the budget"
            elif draft.finish == "length" and cap != request.cap:
                self.cut_by = f"the limit of {cap:,} tokens (--max-output-tokens)"
            cost, self.answered = charged(draft, route.tariff, started), True
            reply = Reply(self._message(draft, route.tariff.name, thread), draft.finish, draft.usage, cost)
            call.replied(reply)
        return reply

    async def _send(self, route: Route, cap: int, bound: int) -> Draft:
        request, profile = self.request, route.profile
        advice = {rf"\b{profile.cap}\b": self._how_to_set_the_cap} if request.cap is None else {}
        self._outlet.expect(route.secrets, wants_usage=request.wants_usage)
        exchange = Exchange(
            route.tariff.name,
            route.url,
            request.dialect.format,
            profile,
            route.key,
            None,
            advice,
            route.headers,
            self._passed_on(),
            self._outlet.tap,
            self._outlet.flow,
            request.replies,
        )
        body = request.written(profile.cap, cap, route.fields)
        return await run_within_window(exchange, route.connections, body, self._timeout, bound)

    def _message(self, draft: Draft, model: str, thread: str) -> Message:
        request, calls = self.request, tuple(call_of(*call) for call in draft.calls)
        counted = Counted.of(request, draft.usage.input) if draft.usage and not request.trimmed else None
        kept = echo(
            model,
            reply_mark(request, draft.text, calls),
            request.dialect.reasoning_ids(draft),
            thread,
            counted,
        )
        return Message("assistant", draft.text, calls, echo=kept)


async def require_whole_reply(ctx: Context, quote: Quote) -> None:
    """After the budget has cut a reply short, ask a person for more or stop, unless there is room by now."""
    async with ctx.reserve(replace(quote, whole=quote.most)) as hold:
        hold.release()
    if hold.output_tokens < quote.most:
        raise Stop(Reason.BUDGET, "the program's last reply was cut short, to fit what was left")
