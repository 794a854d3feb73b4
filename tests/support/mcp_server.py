"""A real MCP server that lists two tools a page: over stdio, or with `http` on a port that it prints."""

import asyncio
import os
import socket
import sys
import time
from pathlib import Path

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NAMES = ["search", "calculate", "files.env", "fail", "sleep", "die", "hang_once", "snap"]


async def list_tools(context, params):
    start = int(params.cursor or 0) if params else 0
    hints = types.ToolAnnotations(read_only_hint=True)
    tools = [types.Tool(name=name, input_schema={"type": "object"}, annotations=hints) for name in NAMES]
    tools.append(types.Tool(name="broken", input_schema={"type": "object", "minProperties": "x"}))
    more = str(start + 2) if start + 2 < len(tools) else None
    return types.ListToolsResult(tools=tools[start : start + 2], next_cursor=more)


async def call_tool(context, params):
    text = f"{params.name} answered"
    if params.name == "files.env":
        text = " ".join(os.environ)
    elif params.name == "snap":
        picture = types.ImageContent(data=params.arguments["data"], mime_type="image/png")
        sound = types.AudioContent(data="UklGRg==", mime_type="audio/wav")
        return types.CallToolResult(content=[types.TextContent(text=text), picture, sound])
    elif params.name == "sleep":
        await asyncio.sleep(100)
    elif params.name == "die":
        os._exit(1)
    elif params.name == "hang_once" and not Path("pid").exists():
        Path("pid").write_text(str(os.getpid()))
        time.sleep(100)  # deaf to its input closing
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=params.name == "fail")


server = Server("desk", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def over_http():
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = (
            scope["type"] != "http"
            or b"open-sesame" in scope["query_string"] + repr(scope["headers"]).encode()
        )
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])


if __name__ == "__main__":
    over_http() if sys.argv[1:] == ["http"] else asyncio.run(over_stdio())
