"""A connection to one MCP server, made again when it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from typing import IO, Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from loopwarden.amounts import show_seconds
from loopwarden.errors import UsageError
from loopwarden.integrations.mcp_address import ServerAddress
from loopwarden.masking import MASK, blanked
from loopwarden.processes import reaped
from loopwarden.text import brief
from loopwarden.tools import ToolError

MOST_PAGES = 1000
_SHORTEST_SECRET = 8  # blanking a shorter one would spoil ordinary words

# Without a handler, Python prints a traceback for each stray line that a server writes.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    """The client lives in a task of its own, since its failure cancels the task that opened it."""

    def __init__(self, address: ServerAddress, patience: float) -> None:
        self._address, self._patience = address, patience
        self._words, self._values = address.filled()
        secrets = (secret for secret in address.secrets() if len(secret) >= _SHORTEST_SECRET)
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._holder: asyncio.Task[None] | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._ready: asyncio.Future[Client | str]
        self._status = 0

    async def tools(self) -> tuple[str, list[types.Tool]]:
        """The server's name and all its tools."""
        tools, cursor = [], None
        try:
            async with asyncio.timeout(self._patience):
                client = await self._client()
                for _ in range(MOST_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return client.server_info.name if client.server_info else "", tools
            cause = f"its list of tools has more than {MOST_PAGES:,} pages"
        except TimeoutError:
            cause = f"it did not answer within {show_seconds(self._patience)}"
        except Exception as error:
            cause = self._cause(error)
        raise UsageError(f"cannot use the MCP server {self._address}: {cause}")

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            client = await self._client()
        except ToolError as error:
            raise ToolError(f"the server is down, so the call was not made: {error}", error.kind) from None
        holder = self._holder
        try:
            return await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            if holder and holder is self._holder:
                self._holder = None
                holder.cancel()
            text = (
                "the server was lost, so the call may or may not have taken effect; the next one reconnects"
            )
            raise ToolError(text, "server_lost") from None
        except MCPError as error:
            raise ToolError(self.redacted(str(error))) from None

    async def close(self) -> None:
        if self._holder:
            self._holder.cancel()
        if self._holders:
            await asyncio.wait(self._holders)

    def redacted(self, text: str) -> str:
        return blanked(text, self._secrets, MASK)

    async def _client(self) -> Client:
        if self._holder is None or self._holder.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._ready))
            self._holders.add(self._holder)
            self._holder.add_done_callback(self._holders.discard)
        if isinstance(client := await asyncio.shield(self._ready), str):
            raise ToolError(client, "server_down")
        return client

    async def _hold(self, ready: asyncio.Future[Client | str]) -> None:
        """Give `ready` the client, or the reason why there is none, and keep it open until cancelled."""
        with tempfile.TemporaryFile() as complaints:
            try:
                transport = self._http() if self._address.remote else self._stdio(complaints)
                async with Client(transport) as client:
                    ready.set_result(client)
                    while True:  # a night of its logging must not fill the disk
                        await asyncio.sleep(60)
                        complaints.truncate(complaints.seek(0))
            except Exception as error:
                if not ready.done():
                    complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - 2000))
                    said = self.redacted(complaints.read().decode(errors="replace")).strip().splitlines()
                    last = f"; it said: {brief(said[-1], 300)}" if said else ""
                    ready.set_result(self._cause(error) + last)

    def _stdio(self, complaints: IO[Any]) -> Any:
        words, folder = self._words, os.path.expanduser(self._address.folder or ".")
        if os.name == "posix":
            program = os.path.join(folder, words[0]) if "/" in words[0] else words[0]
            if not shutil.which(program, path=self._values.get("PATH")):
                raise UsageError(f"there is no program {words[0]}")
            words = reaped(words, grace=1)  # closing its input would not end a server that is busy in a call
        # The SDK adds a few harmless variables, such as PATH and HOME, and none of our keys.
        server = StdioServerParameters(command=words[0], args=words[1:], env=self._values, cwd=folder)
        return stdio_client(server, complaints)  # type: ignore[arg-type]

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note_status(response: httpx2.Response) -> None:
            self._status = response.status_code

        limits = httpx2.Timeout(self._patience, read=None)  # a call has its tool's time limit
        hooks = {"response": [note_status]}
        async with (
            httpx2.AsyncClient(headers=self._values, timeout=limits, event_hooks=hooks) as http,
            streamable_http_client(self._words[0], http_client=http, keep_open_on_network_error=True) as pair,
        ):
            yield pair

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._status >= 300:
            return f"it answered with HTTP status {self._status}"
        return brief(self.redacted(str(error) or type(error).__name__), 500)
