"""The response to one request, on its way to the program."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

import httpx

from loopwarden.errors import UsageError
from loopwarden.gateway.dialects import Dialect
from loopwarden.gateway.parts import Refused
from loopwarden.masking import SHORTEST_KEY
from loopwarden.models.formats.wire import dumps
from loopwarden.text import encodable

_FINAL = {"x-should-retry": "false"}  # whatever is worth another try has had it
_LONGEST_PRELUDE = 5.0  # seconds for which the events before any output are kept back
_PASSED_ON = re.compile(r"content-type|(x-)?request-id|openai-model|x-codex-turn-state|x-reasoning-included")
_WHOLE_EVENTS = re.compile(rb".*(?:\n\r?\n|\r\r)", re.DOTALL)
_LAST_EVENT = re.compile(rb'\[DONE\]\r?\n|"type": ?"(?:message_stop|response\.(?:completed|incomplete))"')
_USAGE_ALONE = re.compile(rb'^data:(?=.*"choices": ?\[\])(?=.*"usage": ?\{).*\n\r?\n', re.MULTILINE)


class Head(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | None
    """None for a stream."""


class Outlet:
    """A stream goes out as its events come, from the model's first output on.

    All else is kept back, since it may turn out to be an error, after which we try again.
    """

    def __init__(self, dialect: Dialect) -> None:
        self.head: asyncio.Future[Head] = asyncio.get_running_loop().create_future()
        self.dialect = dialect
        self._unsent: list[bytes] = []
        self._more_to_send = asyncio.Event()
        self._hung_up = self.ended = False
        self.expect((), wants_usage=True)

    @property
    def begun(self) -> bool:
        return self.head.done()

    def expect(self, secrets: Iterable[str], *, wants_usage: bool) -> None:
        """An attempt begins. The program must not see `secrets`, nor usage that only we asked for."""
        self._secrets = [secret.encode() for secret in secrets if len(secret) >= SHORTEST_KEY]
        self._wants_usage, self._held_back, self._streams = wants_usage, bytearray(), False
        self._response: httpx.Response | None = None

    def tap(self, response: httpx.Response, chunk: bytes) -> None:
        """Take the next piece of the provider's response."""
        if self._response is None:
            self._response, self._since = response, time.monotonic()
            self._streams = (
                response.is_success and "event-stream" in response.headers.get("content-type", "").lower()
            )
        seen = max(0, len(self._held_back) - 2)
        self._held_back += chunk
        if self.begun:
            self.flow(seen)
        elif time.monotonic() - self._since > _LONGEST_PRELUDE:  # the program needs to see a sign of life
            self.flow()

    def flow(self, seen: int = 0) -> None:
        """Send what there is of a stream. Its first `seen` bytes are known to hold no whole event."""
        # Only whole events go out, so that one of ours can follow if the stream breaks off.
        if self._response and self._streams and (whole := _WHOLE_EVENTS.match(self._held_back, seen)):
            if not self.begun:
                self.head.set_result(Head(self._response.status_code, headers_of(self._response), None))
            # The last event waits for the settlement, so that the next request finds this reply on record.
            if _LAST_EVENT.search(self._held_back):
                self._streams = False
            else:
                self._send(self._take(whole.end()))

    def pass_on(self, if_empty: str = "") -> None:
        """The provider's response is the program's, whether it is a reply or an error."""
        rest = self._take(len(self._held_back))
        if self.begun:
            self._send(rest)
        elif response := self._response:
            self.head.set_result(Head(response.status_code, headers_of(response) | _FINAL, rest))
        else:
            self.refuse(400, if_empty)
        self._end()

    def refuse(self, status: int, cause: str, code: str = "") -> None:
        """Answer with an error of our own, unless the response is complete."""
        if self.begun:
            self._send(self.dialect.error_event(_ours(cause)).encode())
        else:
            self.head.set_result(refusal(self.dialect, status, cause, code))
        self._end()

    def refuse_for(self, error: UsageError) -> None:
        status, code = (error.status, error.code) if isinstance(error, Refused) else (400, "")
        self.refuse(status, str(error), code)

    def hang_up(self) -> None:
        """Nobody reads any more, so nothing more is kept for them."""
        self._hung_up = True

    async def events(self) -> AsyncIterator[bytes]:
        while self._unsent or not self.ended:
            await self._more_to_send.wait()
            self._more_to_send.clear()
            data, self._unsent = b"".join(self._unsent), []  # those that came together leave together
            yield data

    def _take(self, size: int) -> bytes:
        data = bytes(self._held_back[:size])
        del self._held_back[:size]
        return self._blanked(data)

    def _blanked(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"[key]")
        return data

    def _send(self, data: bytes) -> None:
        if not self._wants_usage and b'"usage"' in data:
            data = _USAGE_ALONE.sub(b"", data)
        if data and not (self._hung_up or self.ended):
            self._unsent.append(data)
            self._more_to_send.set()

    def _end(self) -> None:
        self.ended = True
        self._more_to_send.set()


def refusal(dialect: Dialect, status: int, cause: str, code: str = "") -> Head:
    body = dumps(dialect.error(status, _ours(cause), code)).encode()
    return Head(status, {"content-type": "application/json"} | _FINAL, body)


def _ours(cause: str) -> str:
    return encodable(f"loopwarden: {cause}")


def headers_of(response: httpx.Response) -> dict[str, str]:
    headers = response.headers.items()
    return {name: value for name, value in headers if _PASSED_ON.fullmatch(name) and value.isascii()}
