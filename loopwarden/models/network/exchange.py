"""One request and its response, under a deadline, with every failure turned into a classed error."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from loopwarden.headers import secrets_among
from loopwarden.masking import blanked
from loopwarden.models.base import Fault, ModelError
from loopwarden.models.formats.garbled import Repetition
from loopwarden.models.formats.wire import Draft, ReplyFormat, ReportedError, clean
from loopwarden.models.network import faults
from loopwarden.models.network.connections import Connections, Unreadable, chunks, events
from loopwarden.models.network.resets import reset_of
from loopwarden.models.profiles import Json, Profile
from loopwarden.text import brief, encodable

# A stream spends up to about 300 bytes on a token, and the longest replies have 128,000 tokens.
_LARGEST_REPLY = 64 * 2**20
_LARGEST_ERROR = 2**20
HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "loopwarden"}


class _Looping(Exception):
    """The stream repeats itself. Leaving the response unread drops the connection, which stops the model."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(slots=True)
class Exchange:
    model: str
    url: str
    format: ReplyFormat
    profile: Profile
    key: str = field(repr=False)
    on_text: Callable[[str], None] | None
    settings: Mapping[str, str]
    """What to change if the provider refuses a field, by a pattern of the field's name."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The user's own headers for the request, which may hold secrets."""
    passed_on: Mapping[str, str] = field(default_factory=dict)
    """Those of a program whose request this is."""
    tap: Callable[[httpx.Response, bytes], None] | None = None
    """Given each piece of the response as it comes. The reply is then another's, and may repeat itself."""
    on_output: Callable[[], None] | None = None
    """Called when the response first shows that the model has begun to write or to think."""
    replies: int = 1
    """How many the request asks for."""
    _has_output: bool = False
    _status: int = 0
    _headers: Mapping[str, str] = field(default_factory=dict)

    async def run(self, connections: Connections, body: bytes, timeout: float) -> Draft:
        headers = {**HEADERS, **self.format.headers(self.key), **self.passed_on, **self.headers}
        if betas := [
            each["anthropic-beta"] for each in (self.passed_on, self.headers) if "anthropic-beta" in each
        ]:
            headers["anthropic-beta"] = ",".join(betas)
        # Errors are raised after the handlers, so that none is chained to one that holds the key.
        try:
            async with asyncio.timeout(timeout), connections.send(self.url, headers, body) as response:
                self._status, self._headers = response.status_code, response.headers
                if response.is_success:
                    return await self._read(response)
                said = faults.parse(b"".join([chunk async for chunk in self._body(response, _LARGEST_ERROR)]))
            error = self._answered(said)
        except _Looping as looping:
            return Draft(clean(looping.text), finish="repetition")  # with no usage, so the hold is charged
        except ReportedError as failed:
            error = self._answered(failed.error)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as cause:
            why = f"cannot connect to {self._shown_url}: {str(cause) or 'timed out'}"
            error = self._error(why, Fault.UNREACHABLE, billed=False)
        except httpx.InvalidURL as cause:
            error = self._error(f"the base URL cannot be used: {cause}", Fault.FATAL, billed=False)
        except TimeoutError:
            error = self._broken(f"no complete reply within {timeout:g}s")
        except Unreadable as cause:
            error = self._broken(str(cause))
        except (httpx.HTTPError, OSError) as cause:
            error = self._broken(f"the connection broke: {str(cause) or type(cause).__name__}")
        raise error

    @property
    def _shown_url(self) -> str:
        return self.url.partition("?")[0]  # a client's query may hold its key

    async def _body(self, response: httpx.Response, limit: int) -> AsyncGenerator[bytes]:
        async with aclosing(chunks(response, limit)) as body:
            async for chunk in body:
                if self.tap:
                    self.tap(response, chunk)
                yield chunk

    async def _read(self, response: httpx.Response) -> Draft:
        async with aclosing(self._body(response, _LARGEST_REPLY)) as body:
            if "event-stream" in response.headers.get("content-type", "").lower():
                reply = await self._fold(body)
            else:
                data = b"".join([chunk async for chunk in body])
                with _well_formed():
                    reply = self._checked(faults.parse(data))
        with _well_formed():
            draft = self.format.read(reply, self.profile)
            draft.text, draft.echo = clean(draft.text), clean(draft.echo)
            return draft

    async def _fold(self, body: AsyncIterator[bytes]) -> Json:
        stream, done = self.format.stream(self.replies), False
        shown: list[str] = []
        in_text, in_thought = Repetition(), Repetition()
        async with aclosing(events(body)) as datas:
            async for data in datas:
                if done := data == b"[DONE]":
                    break
                if not data:
                    continue
                with _well_formed():
                    text, thought = stream.feed(self._checked(json.loads(data.decode(errors="replace"))))
                if text and self.on_text:
                    self.on_text(encodable(text))
                if not self.tap:
                    shown.append(text)
                    if in_text.feed(text) or in_thought.feed(thought):
                        raise _Looping("".join(shown))
                if stream.ended:
                    break
        # Reading to the end frees the connection for the next call, but the reply does not depend on it.
        with suppress(TimeoutError, httpx.HTTPError, Unreadable):
            async with asyncio.timeout(0.5):
                async for _ in body:
                    pass
        with _well_formed():
            reply = stream.body(done)
        if reply is None:
            raise Unreadable("the stream ended before the reply did")
        return reply

    def _checked(self, body: Any) -> Json:
        """A whole reply or one event, unless it reports an error."""
        if not isinstance(body, dict):
            raise ReportedError(body if isinstance(body, list) else f"it is not a JSON object: {body}")
        if not self._has_output and self.format.has_output(body):
            self._has_output = True
            if self.on_output:
                self.on_output()
        if body.get("error") or "error" in (body.get("type"), body.get("object")):
            raise ReportedError(body)
        return body

    def _answered(self, said: Any) -> ModelError:
        what = "the reply reports an error" if self._status < 300 else f"HTTP {self._status}"
        if self._status in (404, 405) or 300 <= self._status < 400:
            what += f" from {self._shown_url}"
        fault = faults.classify(self._status, said, self._headers)
        billed = self._has_output or not faults.is_free(self._status, said)
        cure = faults.cure(self._status, said, self.profile.keys[0], self.settings)
        why = f"{what}: {faults.explain(said)}"
        error = self._error(why, fault, billed=billed, cure=cure if fault is Fault.FATAL else None)
        if error.retry_after is None:
            error.retry_after = faults.delay_in(said)
        error.reset = reset_of(self._status, said, self._headers)
        error.throttled = fault is Fault.TRANSIENT and faults.throttled(self._status, said)
        return error

    def _broken(self, why: str) -> ModelError:
        return self._answered(why) if self._status >= 300 else self._error(why, Fault.TRANSIENT, billed=True)

    def _error(self, why: str, fault: Fault, *, billed: bool, cure: str | None = None) -> ModelError:
        # Anything shorter is a placeholder, and would match inside words.
        why = blanked(
            why, [each for each in (self.key, *secrets_among(self.headers)) if len(each) > 3], "[key]"
        )
        advice = f" ({cure})" if cure else ""
        line = f"{self.model}: {brief(why, 400 - len(advice)).rstrip(': ')}{advice}"
        wait = faults.retry_after(self._headers)
        return ModelError(line, fault, billed=billed, retry_after=wait, curable=bool(cure))


@contextmanager
def _well_formed() -> Iterator[None]:
    """The formats read a reply as if it had the documented shape. This catches any that has not."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise Unreadable(
            f"the reply is not in the expected format ({type(error).__name__}: {error})"
        ) from None
