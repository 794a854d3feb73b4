"""The requests in hand, each with a task of its own, and what ends them all."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Mapping

from loopwarden.budget import Quote
from loopwarden.controller import Interrupt, Stop, Wait
from loopwarden.controller.interrupts import NotStarted
from loopwarden.errors import StoreError, UsageError
from loopwarden.gateway.conversations import Looped, ProgramConversation
from loopwarden.gateway.endpoints import Endpoint, look_up
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.program_relay import BrokenOff, ProgramRelay, Shared, passed_on
from loopwarden.gateway.relay import require_whole_reply
from loopwarden.gateway.request import ProgramRequest
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.models import CallFailed

_MOST_AFTER_STOP = 20  # requests in a row from stopped conversations, after which the program itself is stuck


class Dispatcher:
    def __init__(self, shared: Shared) -> None:
        self._ctx, self._shared = shared.ctx, shared
        self.replies, self.refusal, self.text = 0, "", ""
        self.requests = 0
        self.cuts: Counter[str] = Counter()
        self.stopped: dict[str, ProgramConversation] = {}
        self._requests_after_stop = 0
        self._main = ""
        self._tools_offered = False
        self._cut: Quote | None = None
        self._relays: dict[Outlet, tuple[ProgramRelay, asyncio.Task[None]]] = {}
        self.ending: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """The stop, the wait or the error that a request has met."""
        self._closed = False
        self._last_busy = time.monotonic()

    @property
    def idle(self) -> float:
        return 0.0 if self._relays else time.monotonic() - self._last_busy

    @property
    def unread(self) -> list[str]:
        return [*self._shared.untold, *self._ctx.guidance[self._shared.told :]]

    def raise_if_ended(self) -> None:
        if self.ending.done():
            raise self.ending.result()

    async def close(self, *, at_once: bool) -> None:
        """Take no more requests. `at_once` drops the calls in flight, which charges each at its hold."""
        self._closed = True
        try:
            if not at_once:
                await self.settle()
        finally:
            tasks = [task for _, task in self._relays.values()]
            left: list[asyncio.Future[None]] = [*tasks, *filter(None, [self._shared.cooldown])]
            for each in left:
                each.cancel()
            await asyncio.gather(*left, return_exceptions=True)

    def take(self, body: bytes, headers: Mapping[str, str], outlet: Outlet) -> None:
        """Begin on a request. Its call has a task of its own, which outlives a program that hangs up."""
        if self._closed:
            self._turn_away(outlet)
            return
        try:
            relay = ProgramRelay(self._shared, ProgramRequest(outlet.dialect, body, headers), outlet)
        except (Exception, Interrupt, NotStarted) as error:
            self._failed(outlet, error)
            return
        if self.ending.done():  # only now, since the tools that it reports on have run
            self._turn_away(outlet)
            return
        relay.begin()
        if relay.request.has_tools:
            self._main, self._tools_offered = self._main or relay.conversation.name, True
        task = asyncio.create_task(self._relay(relay, outlet))
        self._relays[outlet] = relay, task
        task.add_done_callback(lambda _: self._done(outlet))

    async def look_up(
        self, endpoint: Endpoint, query: str, body: bytes | None, headers: Mapping[str, str], outlet: Outlet
    ) -> None:
        """Answer a request that costs nothing. Programs probe with these, so a refusal is not recorded."""
        if self._closed or self.ending.done():
            return self._turn_away(outlet)
        try:
            request = None if body is None else ProgramRequest(endpoint.dialect, body, headers)
            route = self._shared.upstreams.free_route(endpoint.dialect, endpoint.path, query, request)
            body = request.for_model(route.fields["model"]) if request else None
            return await look_up(route, body, passed_on(headers), outlet)
        except UsageError as error:
            return outlet.refuse_for(error)

    def withdraw(self, outlet: Outlet) -> None:
        """Give a request up. If the provider has it, its call goes on to be settled, with no retry."""
        if outlet in self._relays:
            relay, task = self._relays[outlet]
            if relay.waiting_for and not (self._shared.resumable or self.ending.done()):
                self.refusal = f"the program would wait no longer: {relay.waiting_for}"
            relay.wanted = False
            if not (relay.sending or outlet.ended or task is asyncio.current_task()):
                task.cancel()

    def refused(self, cause: str) -> None:
        """Put a refusal on record."""
        if cause != self.refusal:  # programs try several times
            self._ctx.record(ev.GuardHit("gateway", "refuse", cause))
        self.refusal = cause

    async def settle(self) -> None:
        """Send nothing that is still waiting, and wait for the calls that the provider has."""
        if tasks := [task for _, task in self._relays.values()]:
            for outlet in self._relays:
                self.withdraw(outlet)
            await asyncio.wait(tasks)

    async def raise_if_cut(self) -> None:
        """A program whose last reply the budget has cut short has not done its work."""
        if self._cut:
            await require_whole_reply(self._ctx, self._cut)

    async def _relay(self, relay: ProgramRelay, outlet: Outlet) -> None:
        try:
            if self._in_main(relay):
                await relay.pass_on_what_was_said()
            reply = await relay.run()
            self.replies, self.refusal, self._cut = self.replies + 1, "", relay.cut
            relay.conversation.replies += 1
            self._requests_after_stop, self._shared.notified = 0, False
            self.cuts.update(filter(None, [relay.cut_by]))
            if reply.message.text and self._in_main(relay):
                self.text = reply.message.text
        except (Exception, Interrupt, NotStarted) as error:
            # The fault of a call that the program has given up says nothing of how the program ended.
            if relay.wanted or not isinstance(error, CallFailed | BrokenOff):
                self._failed(outlet, error)
        try:
            await self._ctx.commit()
        except StoreError as error:
            self._end(error)

    def _in_main(self, relay: ProgramRelay) -> bool:
        """A coding agent's is the first to offer tools. Its side calls offer none. A script may have many."""
        if not relay.request.has_tools:
            return not self._tools_offered
        return relay.conversation.name == self._main or not relay.conversation.named

    def _failed(self, outlet: Outlet, error: BaseException) -> None:
        if isinstance(error, CallFailed):  # programs act on the provider's own words, as at a full context
            self.refusal = str(error)
            outlet.pass_on(if_empty=self.refusal)
        elif isinstance(error, BrokenOff):
            self.refusal = str(error)
            outlet.refuse(502, self.refusal)
        elif isinstance(error, Looped):
            conversation = error.conversation
            self._requests_after_stop += conversation.name in self.stopped
            self.stopped[conversation.name] = conversation
            outlet.refuse(error.status, str(error))
            if self._requests_after_stop >= _MOST_AFTER_STOP and not self._relays:
                self._end(Stop(Reason.STUCK, conversation.stopped))
        elif isinstance(error, UsageError):
            self.refused(str(error))
            outlet.refuse_for(error)
        else:
            self._end(error)
            self._turn_away(outlet)

    def _done(self, outlet: Outlet) -> None:
        del self._relays[outlet]
        self._last_busy = time.monotonic()
        self._turn_away(outlet)  # if it was cancelled

    def _turn_away(self, outlet: Outlet) -> None:
        cause = "the run takes no more requests"
        if self.ending.done():
            why = self.ending.result()
            cause = f"the run {'is waiting' if isinstance(why, Wait) else 'has stopped'}: {why}"
        outlet.refuse(outlet.dialect.out_of_budget, cause)

    def _end(self, error: BaseException) -> None:
        if self.ending.done() and isinstance(self.ending.result(), Wait) and not isinstance(error, Wait):
            self.ending = asyncio.get_running_loop().create_future()  # a stop outranks a wait
        if not self.ending.done():
            self.ending.set_result(error)
            self.refusal = str(error)
            for outlet in self._relays:
                self.withdraw(outlet)
