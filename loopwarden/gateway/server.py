"""The gateway's HTTP server, on loopback or a Unix socket."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from loopwarden.errors import UsageError
from loopwarden.gateway.dialects import DIALECTS
from loopwarden.gateway.dispatcher import Dispatcher
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import Refused
from loopwarden.models.request_body import FORMATS
from loopwarden.text import brief

LARGEST_BODY = 32 * 2**20  # which is also Anthropic's limit

_PATHS = {f"/v1{FORMATS[name].PATH}": dialect for name, dialect in DIALECTS.items()}


class Application:
    def __init__(self, dispatcher: Dispatcher, keys: Sequence[str]) -> None:
        self._dispatcher, self._keys = dispatcher, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            outlet = await self._take(Request(scope, receive))
        except ClientDisconnect:
            return
        hung_up = asyncio.ensure_future(receive())
        try:
            either: list[asyncio.Future[Any]] = [outlet.head, hung_up]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if outlet.head.done():
                status, headers, body = outlet.head.result()
                if body is None:
                    await StreamingResponse(outlet.events(), status, headers).stream_response(send)
                else:
                    await Response(body, status, headers)(scope, receive, send)
        finally:
            hung_up.cancel()
            outlet.hang_up()
            self._dispatcher.withdraw(outlet)

    async def _take(self, request: Request) -> Outlet:
        path = "/v1" + request.scope["path"].removeprefix("/v1")  # clients may leave it out
        likely = DIALECTS["messages" if "anthropic-version" in request.headers else "chat"]
        outlet = Outlet(_PATHS.get(path, likely))
        if not self._has_key(request):
            outlet.refuse(401, "this is not the key that the program was given")
            return outlet
        self._dispatcher.requests += request.method == "POST"
        try:
            if request.method != "POST" or path not in _PATHS:
                what = brief(f"{request.method} {request.scope['path']}")
                status = 426 if "upgrade" in request.headers else 404  # at which Codex gives up on websockets
                raise Refused(
                    f"the gateway does not serve {what}; it takes POST at {', '.join(_PATHS)}", status
                )
            self._dispatcher.take(await _body(request), dict(request.headers), outlet)
        except Refused as refused:
            if request.method == "POST" and not path.endswith("/count_tokens"):  # the rest are only probes
                self._dispatcher.refused(str(refused))
            outlet.refuse(refused.status, str(refused))
        return outlet

    def _has_key(self, request: Request) -> bool:
        given = (
            request.headers.get("x-api-key", ""),
            request.headers.get("authorization", "")[len("Bearer ") :],
        )
        return any(hmac.compare_digest(key.encode(), ours.encode()) for key in given for ours in self._keys)


async def _body(request: Request) -> bytes:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refused("the gateway does not take compressed requests", 415)
    too_large = Refused(f"the request is larger than the limit of {LARGEST_BODY:,} bytes", 413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise too_large
    return bytes(body)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the run's


@contextlib.asynccontextmanager
async def listening(
    dispatcher: Dispatcher, keys: Sequence[str], path: str | os.PathLike[str] | None
) -> AsyncIterator[str]:
    """Gives the address on loopback, which is empty when `path` names a Unix socket."""
    config = uvicorn.Config(
        Application(dispatcher, keys),
        interface="asgi3",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=3600,  # closing a connection just as the program uses it would fail a request
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    with _listener(path) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or task.done()):
                await asyncio.sleep(0)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}" if path is None else ""
        finally:
            server.should_exit = True
            await task


@contextlib.contextmanager
def _listener(path: str | os.PathLike[str] | None) -> Iterator[socket.socket]:
    try:
        if path is None:
            listener = socket.create_server(("127.0.0.1", 0))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            _remove_socket(path)  # a crash may have left it
            listener = socket.create_server(os.fspath(path), family=socket.AF_UNIX)
    except OSError as error:
        raise UsageError(f"the gateway cannot listen on {path or 'loopback'}: {error}") from None
    try:
        with listener:
            yield listener
    finally:
        if path is not None:
            _remove_socket(path)


def _remove_socket(path: str | os.PathLike[str]) -> None:
    if Path(path).is_socket():
        os.unlink(path)
