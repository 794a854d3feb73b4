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
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from loopwarden.errors import UsageError
from loopwarden.gateway.clouds import why_closed
from loopwarden.gateway.dispatcher import Dispatcher
from loopwarden.gateway.endpoints import NO_GEMINI, Endpoint, is_gemini, likely_dialect, not_served
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import Refused

LARGEST_BODY = 32 * 2**20  # which is also Anthropic's limit


class Application:
    def __init__(self, dispatcher: Dispatcher, keys: Sequence[str]) -> None:
        self._dispatcher, self._keys = dispatcher, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if cause := why_closed(scope["path"], self._keys[0]):
            self._dispatcher.requests += 1
            self._dispatcher.refused(cause)
            error = {"message": f"loopwarden: {cause}"}  # AWS's clients read it at the top
            return await JSONResponse(error | {"error": error}, 403)(scope, receive, send)
        try:
            outlet = await self._take(Request(scope, receive))
        except ClientDisconnect:
            return None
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
        method, path, headers = request.method, request.scope["path"], dict(request.headers)
        endpoint = Endpoint.of(method, path, headers)
        outlet = Outlet(endpoint.dialect if endpoint else likely_dialect(headers))
        if not self._has_key(request):
            why = NO_GEMINI if is_gemini(path, headers) else "this is not the key that the program was given"
            outlet.refuse(401, why)
            return outlet
        is_call = method == "POST" and not (endpoint and endpoint.is_free)  # the rest are only probes
        self._dispatcher.requests += is_call
        try:
            if endpoint is None or endpoint.base not in ("", "/v1"):
                raise not_served(method, path, headers)
            if is_call:
                self._dispatcher.take(await _body(request), headers, outlet)
            else:
                body = await _body(request) if method == "POST" else None
                await self._dispatcher.look_up(endpoint, request.url.query, body, headers, outlet)
        except Refused as refused:
            if is_call:
                self._dispatcher.refused(str(refused))
            outlet.refuse_for(refused)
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
    dispatcher: Dispatcher, keys: Sequence[str], port: int, path: str | os.PathLike[str] | None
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
    with listener(port, path) as bound:
        task = asyncio.create_task(server.serve([bound]))
        try:
            while not (server.started or task.done()):
                await asyncio.sleep(0)
            yield f"http://127.0.0.1:{bound.getsockname()[1]}" if path is None else ""
        finally:
            server.should_exit = True
            await task


@contextlib.contextmanager
def listener(port: int, path: str | os.PathLike[str] | None) -> Iterator[socket.socket]:
    try:
        if path is None:
            bound = socket.create_server(("127.0.0.1", port))
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            _remove_socket(path)  # a crash may have left it
            bound = socket.create_server(os.fspath(path), family=socket.AF_UNIX)
    except (OSError, OverflowError) as error:
        raise UsageError(f"the gateway cannot listen on {path or f'127.0.0.1:{port}'}: {error}") from None
    try:
        with bound:
            yield bound
    finally:
        if path is not None:
            _remove_socket(path)


def _remove_socket(path: str | os.PathLike[str]) -> None:
    if Path(path).is_socket():
        os.unlink(path)
