"""The clients that a Controller gives out. They are httpx2's, as the anthropic package takes no other."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Iterator, Sequence

import httpx2

from loopwarden.amounts import Amount
from loopwarden.controller.run import Run
from loopwarden.errors import UsageError
from loopwarden.gateway.client.calls import Call, ClientCalls, ClientRequest, Piece
from loopwarden.gateway.endpoints import likely_dialect
from loopwarden.gateway.outlet import Head, refusal
from loopwarden.gateway.parts import Refused
from loopwarden.models import Price

_TIMEOUT = httpx2.Timeout(600, connect=5)  # the SDKs' own default


class Clients:
    def __init__(self, run: Run) -> None:
        self.calls = ClientCalls(run)

    def blocking(self, price: Price | Sequence[Amount] | None) -> httpx2.Client:
        return httpx2.Client(transport=_Transport(self.calls, _price(price)), timeout=_TIMEOUT)

    def asynchronous(self, price: Price | Sequence[Amount] | None) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=_AsyncTransport(self.calls, _price(price)), timeout=_TIMEOUT)


class _Transport(httpx2.BaseTransport):
    def __init__(self, calls: ClientCalls, price: Price | None) -> None:
        self._calls, self._price = calls, price

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        pieces: queue.SimpleQueue[Piece] = queue.SimpleQueue()
        try:
            call = self._calls.start(_read(request, self._price), pieces.put, blocking=True)
        except Refused as refused:
            return _refusal(request, refused)
        stream = _Stream(call, pieces)
        return _response(stream.next(), stream)


class _Stream(httpx2.SyncByteStream):
    def __init__(self, call: Call, pieces: queue.SimpleQueue[Piece]) -> None:
        self._call, self._pieces = call, pieces

    def __iter__(self) -> Iterator[bytes]:
        while isinstance(piece := self.next(), bytes):
            yield piece

    def next(self) -> Piece:
        try:
            piece = self._wait()
        except BaseException:
            self._call.future.cancel()
            raise
        if piece is None:
            self._call.raise_if_failed()
        return piece

    def _wait(self) -> Piece:
        while True:
            try:
                return self._pieces.get(timeout=0.05)
            except queue.Empty:
                if self._call.is_unwanted:
                    raise asyncio.CancelledError from None


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, calls: ClientCalls, price: Price | None) -> None:
        self._calls, self._price = calls, price

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        pieces: asyncio.Queue[Piece] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(piece: Piece) -> None:
            with contextlib.suppress(RuntimeError):  # the client's loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        try:
            call = self._calls.start(_read(request, self._price), put, blocking=False)
        except Refused as refused:
            return _refusal(request, refused)
        stream = _AsyncStream(call, pieces)
        return _response(await stream.next(), stream)


class _AsyncStream(httpx2.AsyncByteStream):
    def __init__(self, call: Call, pieces: asyncio.Queue[Piece]) -> None:
        self._call, self._pieces = call, pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(piece := await self.next(), bytes):
            yield piece

    async def next(self) -> Piece:
        try:
            piece = await self._pieces.get()
        except asyncio.CancelledError:
            self._call.future.cancel()
            raise
        if piece is None:
            self._call.raise_if_failed()
        return piece


def _read(request: httpx2.Request, price: Price | None) -> ClientRequest:
    url = request.url.copy_with(userinfo=b"")  # the client has made that into a header
    timeout = request.extensions.get("timeout", {}).get("read")
    headers = dict(request.headers)
    return ClientRequest(request.method, str(url), url.path, headers, request.content, timeout, price)


def _response(head: Piece, events: _Stream | _AsyncStream | None) -> httpx2.Response:
    assert isinstance(head, Head)
    if head.body is None:
        return httpx2.Response(head.status, headers=head.headers, stream=events)
    return httpx2.Response(head.status, headers=head.headers, stream=httpx2.ByteStream(head.body))


def _refusal(request: httpx2.Request, refused: Refused) -> httpx2.Response:
    """An exception would be taken for a lost connection, and the request would be tried again."""
    return _response(refusal(likely_dialect(request.headers), refused.status, str(refused)), None)


def _price(given: Price | Sequence[Amount] | None) -> Price | None:
    if isinstance(given, Price | None):
        return given
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise UsageError(
            f"price is dollars per million tokens in and out, such as (3, 15), not {given!r:.60}"
        )
    return Price(*given)
