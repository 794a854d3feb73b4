"""From a client's request, on any thread or event loop, to the callback that it belongs to.

Each request is relayed by a task on the driver's loop, which hands the response over piece by piece.
So a stream is read to its end and settled, however much of it the client reads.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial

from loopwarden.budget import Unit
from loopwarden.concurrency import on_event_loop
from loopwarden.controller.replaying.scope import CURRENT, Scope
from loopwarden.controller.run import Run
from loopwarden.errors import UsageError
from loopwarden.gateway.client.relay import ClientRelay, RecordingOutlet
from loopwarden.gateway.client.routes import ClientRoutes, passed_on
from loopwarden.gateway.endpoints import Endpoint, likely_dialect, look_up, not_served
from loopwarden.gateway.outlet import Head, Outlet
from loopwarden.gateway.parts import Refused
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState
from loopwarden.models import CallFailed, Price
from loopwarden.settings import DEFAULTS

Piece = Head | bytes | None
"""A response is its head, then the events of a stream, and then None."""


@dataclass(frozen=True, slots=True)
class ClientRequest:
    method: str
    url: str
    path: str
    headers: Mapping[str, str]
    body: bytes
    read_timeout: float | None
    price: Price | None


class ClientCalls:
    """What the clients of one Controller share."""

    def __init__(self, run: Run) -> None:
        self._run, self._routes, self._state = run, ClientRoutes(), GatewayState()
        self.connected = self._routes.pools.open

    def start(self, request: ClientRequest, put: Callable[[Piece], None], *, blocking: bool) -> Call:
        """Begin on a request, or raise Refused. `put` is called on another thread."""
        scope = self._scope()
        run: Run = scope.context._run
        loop = run.recorder.outbox.loop or _spare_loop(os.getpid())
        if blocking and on_event_loop() and asyncio.get_running_loop() is loop:
            raise Refused("this would block the run; in a coroutine, use controller.async_http_client()")
        future = asyncio.run_coroutine_threadsafe(self._respond(scope, request, put), loop)
        run.relays.add(future)
        future.add_done_callback(run.relays.discard)
        future.add_done_callback(lambda _: put(None))
        return Call(future, scope, loop)

    def _scope(self) -> Scope:
        """A call from a child run is that run's, so that it is under the child's caps too."""
        run = self._run
        if (current := CURRENT.get()) and run.accounts in current.context._run.accounts.parents:
            run = current.context._run
        if not ((scope := run.scope).entered or scope.failed):
            raise Refused(
                f"this client belongs to run {self._run.recorder.run_id}, and can be used only inside that "
                "run's callbacks, where its calls are under the cap"
            )
        return scope

    async def _respond(self, scope: Scope, request: ClientRequest, put: Callable[[Piece], None]) -> None:
        endpoint = Endpoint.of(request.method, request.path, request.headers)
        outlet = RecordingOutlet(endpoint.dialect if endpoint else likely_dialect(request.headers))
        forwarding = asyncio.create_task(_forward(outlet, put))
        try:
            try:
                if endpoint is None:
                    raise not_served(request.method, request.path, request.headers)
                await scope.call(partial(self._answer, scope, request, endpoint, outlet))
            except CallFailed as failed:  # the client raises its own error, in the provider's words
                outlet.pass_on(if_empty=str(failed))
            except UsageError as error:
                outlet.refuse_for(error)
            await forwarding
        finally:
            forwarding.cancel()

    async def _answer(
        self, scope: Scope, given: ClientRequest, endpoint: Endpoint, outlet: RecordingOutlet
    ) -> None:
        if endpoint.is_free:
            route = self._routes.of(given.url, given.headers, endpoint)
            body = given.body if given.method == "POST" else None
            return await look_up(route, body, passed_on(given.headers), outlet)
        request = ProgramRequest(endpoint.dialect, given.body, given.headers)
        route = self._routes.of(given.url, given.headers, endpoint, request, given.price)
        tariff = route.tariff
        if not tariff.unbounded and tariff.rates(0) is None and scope.context._run.accounts.capped(Unit.USD):
            raise Refused(
                f"no price is known for {request.model} at this address, so a dollar cap cannot be kept; "
                "give dollars per million tokens as http_client(price=(IN, OUT)), or (0, 0) if it is free"
            )
        # A client's timeout is for each piece of a stream, and ours is for the whole of it.
        usual: float = DEFAULTS["request_timeout"]
        timeout = max(given.read_timeout or usual, usual if request.streams else 0)
        await ClientRelay(scope, request, outlet, route, self._state, timeout).answer()
        return outlet.pass_on()


@dataclass(frozen=True, slots=True)
class Call:
    """A request that has been started."""

    future: Future[None]
    scope: Scope
    loop: asyncio.AbstractEventLoop

    @property
    def is_unwanted(self) -> bool:
        """Whether a thread that waits for it should give up, as when its tool passes its time limit."""
        return self.scope.cancelled or self.scope.context._run.cut or self.loop.is_closed()

    def raise_if_failed(self) -> None:
        """Raise the wait or the stop that it met. Neither is an Exception, so an SDK lets it through."""
        if self.future.cancelled():
            raise asyncio.CancelledError
        self.future.result()


async def _forward(outlet: Outlet, put: Callable[[Piece], None]) -> None:
    put(head := await outlet.head)
    if head.body is None:
        async for events in outlet.events():
            put(events)


@cache
def _spare_loop(pid: int) -> asyncio.AbstractEventLoop:
    """For a run that is moved by hand, and so has no driver. A fork leaves its thread behind."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="loopwarden-client", daemon=True).start()
    return loop
