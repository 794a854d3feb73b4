"""The tools of an MCP server: `Agent(extensions=[MCP("python server.py")])`."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import logging
import os
from collections.abc import AsyncIterator, Container
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from loopwarden.agent import Setup
from loopwarden.amounts import Amount, seconds
from loopwarden.errors import UsageError, require
from loopwarden.images import Image
from loopwarden.integrations.mcp_address import ServerAddress
from loopwarden.journal.spec import NeedKind
from loopwarden.log import log
from loopwarden.messages import safe_name
from loopwarden.tools import Effect, Tool, ToolError

if TYPE_CHECKING:
    from mcp import types

    from loopwarden.integrations.mcp_connection import Connection

__all__ = ["MCP"]


class MCP:
    """`server` is a command or a URL, after any `NAME=value` variables or headers, or else a JSON file of
    `mcpServers`.

    trust: believe the server's read-only and idempotent hints. Otherwise every tool is a write.
    connect_timeout: how long the server may take to start and list its tools.
    """

    _need_kind = NeedKind.MCP

    def __init__(self, server: str, *, trust: bool = False, connect_timeout: Amount | timedelta = 60) -> None:
        require("mcp", "mcp")
        self._address = ServerAddress.parse(server)
        self._trust = trust
        self._patience = seconds(connect_timeout, "connect_timeout")
        self.need = f"MCP({self._address})"

    @contextlib.asynccontextmanager
    async def __call__(self, setup: Setup) -> AsyncIterator[None]:
        addresses = [self._address]
        if file := self._address.servers_file:
            from loopwarden.integrations.mcp_file import may_hold_secrets, read_servers

            addresses = read_servers(file, os.path.expanduser(self._address.folder or "."))
            setup.trusted_files.append(file)
            if may_hold_secrets(file):
                setup.private_files.append(file)
        async with contextlib.AsyncExitStack() as stack:
            for address in addresses:
                await stack.enter_async_context(self._connected(address, setup))
            yield

    @contextlib.asynccontextmanager
    async def _connected(self, address: ServerAddress, setup: Setup) -> AsyncIterator[None]:
        from loopwarden.integrations.mcp_connection import Connection

        setup.trusted_files += address.files()
        connection = Connection(address, self._patience)
        try:
            server, listed = await connection.tools()
            for remote in listed:
                name = _free_name(remote.name, server, setup.tools)
                try:
                    setup.add_tools([self._tool(connection, remote, name)])
                except UsageError as error:  # one bad schema should not cost the server's other tools
                    log(logging.WARNING, "mcp_tool_skipped", error=str(error))
            yield
        finally:
            await connection.close()

    def _tool(self, connection: Connection, remote: types.Tool, name: str) -> Tool:
        async def call(**arguments: Any) -> str | list[str | Image]:
            result = await connection.call(remote.name, arguments)
            parts = _parts(result)
            text = connection.redacted("\n".join(part for part in parts if isinstance(part, str)))
            if result.is_error:
                raise ToolError(text or "the server reported an error")
            images = [part for part in parts if isinstance(part, Image)]
            return [*filter(None, [text]), *images] if images else text

        effect: Effect = "write"
        if self._trust and (hints := remote.annotations):
            effect = "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"
        return Tool(name, remote.input_schema, call, description=remote.description or "", effect=effect)


def _free_name(name: str, server: str, taken: Container[str]) -> str:
    """A name that providers accept. One that is taken gets the server's before it, and then a number."""
    name, longer = (safe_name(each) for each in (name, f"{server[:20] or 'mcp'}_{name}"))
    numbered = (f"{longer[:58]}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name[:64], longer[:64]], numbered) if each not in taken)


def _parts(result: types.CallToolResult) -> list[str | Image]:
    if not result.content and result.structured_content is not None:
        return [json.dumps(result.structured_content, ensure_ascii=False)]
    return [_part(block.type, getattr(block, "resource", block)) for block in result.content]


def _part(kind: str, item: object) -> str | Image:
    if data := getattr(item, "data", None) or getattr(item, "blob", None):
        with contextlib.suppress(ValueError):  # it is audio, or an image of a type that no model takes
            return Image(base64.b64decode(data))
    about = getattr(item, "uri", None) or getattr(item, "mime_type", "")
    return getattr(item, "text", f"[{kind} not shown: {about}]")
