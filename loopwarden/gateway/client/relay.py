"""A client's request as a call of the callback that made it: held, recorded, and given back on re-entry."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import httpx

from loopwarden.controller.calls import record_asked, sit_out_if_short
from loopwarden.controller.interrupts import Wait
from loopwarden.controller.replaying.scope import Scope
from loopwarden.controller.run import Run
from loopwarden.gateway.client.routes import keys_of, passed_on
from loopwarden.gateway.outlet import Outlet, headers_of
from loopwarden.gateway.relay import Relay, require_whole_reply
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState
from loopwarden.gateway.upstreams import Route
from loopwarden.journal import Reason
from loopwarden.messages import Message
from loopwarden.models import Reply
from loopwarden.models.formats.wire import Draft
from loopwarden.models.profiles import Json


class RecordingOutlet(Outlet):
    """It can give the same response again. A client reads fields that we do not, so all of it is kept."""

    def expect(self, secrets: Iterable[str], *, wants_usage: bool) -> None:
        super().expect(secrets, wants_usage=wants_usage)
        self._chunks: list[bytes] = []

    def tap(self, response: httpx.Response, chunk: bytes) -> None:
        self._chunks.append(chunk)
        super().tap(response, chunk)

    def recorded(self) -> Json:
        assert self._response
        body = zlib.compress(self._blanked(b"".join(self._chunks)), 1)  # a stream repeats itself a lot
        return {"headers": headers_of(self._response), "body": base64.b64encode(body).decode()}

    def replay(self, recorded: Json, *, wants_usage: bool) -> None:
        self.expect((), wants_usage=wants_usage)
        body = zlib.decompress(base64.b64decode(recorded["body"]))
        self.tap(httpx.Response(200, headers=recorded["headers"]), body)
        self.flow()


class ClientRelay(Relay):
    _outlet: RecordingOutlet
    _how_to_set_the_cap = "give the request an output cap of its own"

    def __init__(
        self,
        scope: Scope,
        request: ProgramRequest,
        outlet: RecordingOutlet,
        route: Route,
        state: GatewayState,
        timeout: float,
    ) -> None:
        super().__init__(scope.context, request, outlet, {route.tariff.name: route}, state)
        self._run: Run = scope.context._run
        self._scope, self._timeout, self._asked = scope, timeout, False
        for key in keys_of(route):  # it may be in no variable that we know
            self._run.recorder.hide(key)
        call = scope.key(route.url, request.headers.get("anthropic-beta"), request.identity)
        replies, tries = self._run.fold.replies, 0
        while (earlier := replies.get(f"{call}.{tries}")) and earlier.message.echo["cut"]:
            tries += 1
        self._key = f"{call}.{tries}"

    async def answer(self) -> None:
        """Put the reply in the outlet, once it is on record."""
        if replied := self._run.fold.replies.get(self._key):
            self._outlet.replay(replied.message.echo["response"], wants_usage=self.request.wants_usage)
        else:
            await self.run()
            replied = self._run.fold.replies[self._key]
            await self._run.recorder.commit_while_held()
        self._state.note(replied)
        if self.cut:  # the client would take it for the model's whole answer
            await require_whole_reply(self._ctx, self.cut)
            raise Wait(Reason.RECOVERING, "asking again for a reply that the budget cut short", 0)

    async def _attempt(self, route: Route) -> Reply:
        self._scope.check_going()
        self._run.check_going()
        if not self._asked:
            record_asked(self._run, self._key, self.request.latest, self.request.system)
            self._asked = True
        return await super()._attempt(route)

    async def _sit_out(self, wait: Wait) -> None:
        if self._outlet.begun:  # the callback has part of a reply, so it must start again
            raise wait
        await sit_out_if_short(self._run, wait)

    def _passed_on(self) -> Mapping[str, str]:
        return passed_on(self.request.headers)

    def _message(self, draft: Draft, model: str, thread: str) -> Message:
        message = super()._message(draft, model, thread)
        return replace(
            message, echo=message.echo | {"response": self._outlet.recorded(), "cut": bool(self.cut)}
        )
