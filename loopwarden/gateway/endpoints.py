"""Which requests are served: model calls, and the look-ups that cost nothing."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from typing import NamedTuple

import httpx

from loopwarden.gateway.dialects import DIALECTS, Dialect
from loopwarden.gateway.outlet import Outlet
from loopwarden.gateway.parts import Refused
from loopwarden.gateway.upstreams import Route
from loopwarden.models.network.connections import Unreadable, chunks
from loopwarden.models.network.exchange import HEADERS
from loopwarden.text import brief

NO_GEMINI = (
    "Gemini's own clients, such as google-genai, speak a format that loopwarden cannot put under a cap; "
    "call Gemini with the openai client, at its OpenAI-compatible address or with --model gemini:NAME"
)
_CALLS = {dialect.format.PATH: dialect for dialect in DIALECTS.values()}
_COUNTS = {"/messages/count_tokens": DIALECTS["messages"], "/responses/input_tokens": DIALECTS["responses"]}
_PATHS = {
    "POST": re.compile(f"(.*)({'|'.join([*_CALLS, *_COUNTS])})"),
    "GET": re.compile(r"(.*?)(/models(?:/\w[\w.:@-]*)*)", re.ASCII),
}
_LARGEST_ANSWER = 16 * 2**20
_LOOK_UP_SECONDS = 60


class Endpoint(NamedTuple):
    base: str
    """What comes before `path`, such as `/v1`."""
    path: str
    dialect: Dialect

    @classmethod
    def of(cls, method: str, path: str, headers: Mapping[str, str]) -> Endpoint | None:
        if not (found := method in _PATHS and _PATHS[method].fullmatch(path)) or is_gemini(path, headers):
            return None
        return cls(
            found[1], found[2], _CALLS.get(found[2]) or _COUNTS.get(found[2]) or likely_dialect(headers)
        )

    @property
    def is_free(self) -> bool:
        return self.path not in _CALLS


def likely_dialect(headers: Mapping[str, str]) -> Dialect:
    """The format of a request whose path does not tell."""
    return DIALECTS["messages" if "anthropic-version" in headers else "chat"]


def is_gemini(path: str, headers: Mapping[str, str]) -> bool:
    return "x-goog-api-key" in headers or bool(
        re.search(r"/models/[^/]+:\w+(Content|Contents|Tokens)$", path)
    )


def not_served(method: str, path: str, headers: Mapping[str, str]) -> Refused:
    if is_gemini(path, headers):
        return Refused(NO_GEMINI, 404)
    status = 426 if "upgrade" in headers else 404  # at which Codex gives up on websockets
    served = f"POST at {', '.join([*_CALLS, *_COUNTS])}, and GET at /models"
    return Refused(f"the gateway does not serve {brief(f'{method} {path}')}; it takes {served}", status)


async def look_up(route: Route, body: bytes | None, passed_on: Mapping[str, str], outlet: Outlet) -> None:
    """Send a request that is not billed, and so needs no hold and no record. With no `body` it is a GET."""
    headers = {**HEADERS, **outlet.dialect.format.headers(route.key), **passed_on, **route.headers}
    outlet.expect(route.secrets, wants_usage=True)
    try:
        async with (
            asyncio.timeout(_LOOK_UP_SECONDS),
            route.connections.send(route.url, headers, body) as reply,
        ):
            outlet.tap(reply, b"".join([chunk async for chunk in chunks(reply, _LARGEST_ANSWER)]))
    except (httpx.HTTPError, httpx.InvalidURL, OSError, Unreadable) as error:
        outlet.refuse(502, f"the provider gave no answer ({type(error).__name__})")
    else:
        outlet.pass_on()
