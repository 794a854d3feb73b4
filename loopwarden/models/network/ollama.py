"""Keeping a call within Ollama's window.

Ollama drops the oldest messages of a request that does not fit, and does so again while a reply outgrows the
window. Nothing in the reply says so, and only its own API can turn that off. But it does report how many
tokens it read. So a request in doubt is first sent twice, for one token: with a message added at its start,
and as it is. If the added message was not counted, the start of the request is being dropped.
"""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import httpx

from loopwarden.models.base import Fault, ModelError
from loopwarden.models.formats.wire import Draft, encoded
from loopwarden.models.network.connections import Connections, Unreadable, chunks
from loopwarden.models.network.exchange import HEADERS, Exchange
from loopwarden.models.profiles import Json

_LARGEST_LISTING = 2**20
_CURE = "for a larger one, start Ollama with OLLAMA_CONTEXT_LENGTH"


async def run_within_window(
    exchange: Exchange, connections: Connections, body: bytes, timeout: float, input_bound: int | None
) -> Draft:
    """As `exchange.run`, with an overflow where Ollama would drop a part of the conversation."""
    if not (exchange.profile.drops_input and exchange.profile.cap):  # embeddings have no cap
        return await exchange.run(connections, body, timeout)
    name = exchange.profile.cap.replace("completion_", "")  # it ignores Chat's newer name
    request = json.loads(body)
    request[name] = request.pop(exchange.profile.cap)
    window = await _window(exchange, connections, request["model"], timeout)
    if not window or (input_bound and input_bound + request[name] <= window):
        return await exchange.run(connections, encoded(request), timeout)

    async def tokens_read(fields: Json) -> int:
        unseen = replace(exchange, on_text=None, tap=None, on_output=None)
        probe = request | fields | {name: 1, "stream": False, "stream_options": None}
        usage = (await unseen.run(connections, encoded(probe), timeout)).usage
        return usage.input if usage else window

    # The request itself goes second, so that Ollama has it in its cache for the real call.
    padded = window + 1 if input_bound and input_bound <= window else await tokens_read(_padded(request))
    read = await tokens_read({})
    limit = f"Ollama's window of {window:,} tokens ({_CURE})"
    if read >= min(padded, window):
        raise ModelError(f"{exchange.model}: prompt is too long for {limit}", Fault.OVERFLOW, billed=False)
    cap = min(request[name], window - read)
    draft = await exchange.run(connections, encoded(request | {name: cap}), timeout)
    if draft.finish == "length" and cap < request[name]:
        if not exchange.tap:  # a relayed reply is its program's, which sees that it was cut
            why = f"{exchange.model}: the reply ran out of room in {limit}"
            raise ModelError(why, Fault.OVERFLOW, billed=True)
        draft.cut_by = limit
    return draft


async def _window(exchange: Exchange, connections: Connections, model: str, timeout: float) -> int | None:
    """The window that Ollama loads the model with. If this fails, the call will say why."""
    root = exchange.url.rpartition("/v1/")[0]
    headers = {**HEADERS, **exchange.format.headers(exchange.key), **exchange.headers}

    async def ask(path: str, body: bytes | None) -> bytes:
        async with connections.send(root + path, headers, body) as response:
            return b"".join([chunk async for chunk in chunks(response, _LARGEST_LISTING)])

    unanswered = httpx.HTTPError, httpx.InvalidURL, OSError, Unreadable
    with suppress(*unanswered, ValueError, LookupError, TypeError, AttributeError):
        async with asyncio.timeout(timeout):
            # Each time, since another client may have loaded it with a window of its own.
            await ask("/api/generate", encoded({"model": model}))
            loaded = json.loads(await ask("/api/ps", None))["models"]
        names = model.lower(), f"{model.lower()}:latest"
        return next((int(each["context_length"]) for each in loaded if each["name"].lower() in names), None)
    return None


def _padded(request: Json) -> Json:
    """Its history, with one more message in the place from which Ollama drops them."""
    name = "messages" if "messages" in request else "input"
    history = [{"role": "user", "content": request[name]}] if type(request[name]) is str else request[name]
    system = list(takewhile(lambda message: message.get("role") == "system", history))
    return {name: [*system, {"role": "user", "content": "Hello."}, *history[len(system) :]]}
