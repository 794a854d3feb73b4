"""HTTP connections, and reading a response within a size limit."""

from __future__ import annotations

import asyncio
import re
import ssl
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache

import httpx

from loopwarden.errors import UsageError

_TIMEOUT = httpx.Timeout(None, connect=30)  # the caller's deadline covers the rest
# Many servers drop an idle connection after 5 s, and a request lost to that would be charged as uncertain.
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4)
_EVENT = re.compile(rb"(?:^.+\n)++", re.MULTILINE)
_DATA = re.compile(rb"^(?:\xef\xbb\xbf)?data:(.*)", re.MULTILINE)  # the first line may have a BOM


class Unreadable(Exception):
    """A response is too large, or its compression cannot be undone."""


@dataclass(slots=True)
class _Pool:
    users: int = 0
    idle: list[httpx.AsyncClient] = field(default_factory=list)


class Connections:
    """Kept-alive connections to one server, for each event loop that has them open.

    httpcore scans its whole pool for every waiting request, so each client here has one connection.
    """

    def __init__(self, transport: httpx.AsyncBaseTransport | None, *, proxied: bool) -> None:
        self._transport = transport
        self._proxied = proxied and transport is None
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[_Pool]:
        loop = asyncio.get_running_loop()
        pool = self._pools.setdefault(loop, _Pool())
        pool.users += 1
        try:
            if pool.users == 1:
                pool.idle.append(self._client())  # bad settings show here, before any money is held
            yield pool
        finally:
            pool.users -= 1
            if not pool.users:
                del self._pools[loop]
                if self._transport is None:  # a given transport is its owner's to close
                    for client in pool.idle:
                        await client.aclose()

    @asynccontextmanager
    async def send(
        self, url: str, headers: dict[str, str], body: bytes | None
    ) -> AsyncIterator[httpx.Response]:
        """A POST, or with no body a GET."""
        method = "GET" if body is None else "POST"
        async with self.open() as pool:
            client = pool.idle.pop() if pool.idle else self._client()
            try:
                async with client.stream(method, url, headers=headers, content=body) as response:
                    yield response
            except BaseException:
                # After a cancellation its one connection may never be free again.
                if self._transport is None:
                    await client.aclose()
                raise
            pool.idle.append(client)

    def _client(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                verify=_tls(),
                transport=self._transport,
                trust_env=self._proxied,
                timeout=_TIMEOUT,
                limits=_LIMITS,
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise UsageError(
                f"the proxy or certificate settings cannot be used ({type(error).__name__}): "
                "check HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE"
            ) from None


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # reads every certificate, so it is made once


async def chunks(response: httpx.Response, limit: int) -> AsyncGenerator[bytes]:
    """The body, up to `limit` bytes. httpx would inflate a compressed one with no bound."""
    if response.is_stream_consumed:  # as from httpx.MockTransport
        yield response.content
        return
    encoding = response.headers.get("content-encoding", "identity").lower()
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in ("gzip", "deflate") else None
    size = 0
    async for raw in response.aiter_raw():
        try:
            chunk = inflater.decompress(raw, limit - size + 1) if inflater else raw
        except zlib.error:
            raise Unreadable("the reply's compression is damaged") from None
        size += max(len(raw), len(chunk))
        if size > limit:
            raise Unreadable(f"the reply is larger than the limit of {limit:,} bytes")
        yield chunk


async def events(body: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """The data of each server-sent event."""
    pending, after_cr = bytearray(), False
    async for chunk in body:
        seen = max(0, len(pending) - 1)
        new = chunk.removeprefix(b"\n") if after_cr else chunk
        pending += new.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        after_cr = chunk.endswith(b"\r") if chunk else after_cr
        end = pending.rfind(b"\n\n", seen) + 1
        for event in _EVENT.findall(pending[:end]):
            yield _data(event)
        del pending[:end]
    if pending.endswith(b"\n"):  # some servers leave out the last blank line
        for event in _EVENT.findall(pending):
            yield _data(event)


def _data(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event)).strip()
