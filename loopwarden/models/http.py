"""A model behind an HTTP API."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from loopwarden.amounts import count, seconds
from loopwarden.errors import UsageError
from loopwarden.headers import header_lines, read_headers
from loopwarden.messages import Finish, Message
from loopwarden.models.base import Fault, ModelError, Rates, Reply, Request
from loopwarden.models.formats.garbled import Repetition, leaks_call
from loopwarden.models.formats.repair import repair
from loopwarden.models.formats.request_body import FORMATS, BodyWriter
from loopwarden.models.formats.thinking import Thinking
from loopwarden.models.formats.thinking import checked as checked_thinking
from loopwarden.models.formats.wire import Draft
from loopwarden.models.network.address import Address
from loopwarden.models.pricing.prices import Price
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.models.pricing.terms import Terms, checked_extra
from loopwarden.models.profiles import PROFILES, Profile, profile_for, split
from loopwarden.models.refused_images import refuse_images, without_refused_images

if TYPE_CHECKING:
    import httpx

    from loopwarden.models.network.connections import Connections

_ABOUT_THE_SCHEMA = re.compile(
    r"schema|response.format|structured|\.format|output_config|grammar|no endpoints"
)


class HttpModel:
    """The model `provider:name`. One instance serves any number of runs, threads and event loops.

    `price` replaces the listed one. `thinking` is "off", a level or a number of tokens. `timeout` is the
    deadline of one attempt, in seconds. `extra` adds fields to each request, such as `temperature`.
    `headers` adds headers, in whose values `${NAME}` is read from the environment.
    """

    def __init__(
        self,
        spec: str,
        *,
        base_url: str | None = None,
        price: Price | None = None,
        api_key: str | None = None,
        stream: bool = False,
        thinking: Thinking | None = None,
        timeout: float = 600.0,
        context_window: int | None = None,
        extra: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | Sequence[str] = (),
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        provider, self._model = split(spec)
        self.name = f"{provider}:{self._model}"
        base_url = PROFILES[provider].base_url if base_url is None else base_url
        if base_url is None:
            raise UsageError(f"{self.name} needs a base URL, such as --base-url http://localhost:8080/v1")
        self._address = Address.parse(base_url)
        self._profile = profile_for(provider, self._model, self._address)
        self._api_key, self._transport = api_key, transport
        self._base_url, self._price = base_url, price
        self._headers = header_lines(headers)
        self._has_answered = False
        self._timeout = seconds(timeout, "the model's timeout")
        self._window = None if context_window is None else count(context_window, "the context window")
        if not self._timeout or self._window == 0:
            raise UsageError("the model's timeout and context window must be more than zero")
        # Left unsaid, OpenAI's tier is the project's setting, which may cost double.
        tier = {"service_tier": "default"} if self._address.at_openai else {}
        self._extra = tier | checked_extra(extra or {})
        self._writer = BodyWriter(
            self.name, self._model, self._profile, checked_thinking(thinking), stream, self._extra
        )
        if not isinstance(price, Price | None):
            raise UsageError("the price must be a Price, such as Price(3, 15) in dollars per million tokens")
        self._tariff = Tariff(provider, self._model, price, self._address, Terms.of(self._extra))
        self._variant = base_url, thinking, dict(extra or {})
        self.assumed_free = self._tariff.assumed_free
        """It has no price, and counts as free because Ollama runs it."""
        self.unbounded = self._tariff.unbounded
        """Why no price can bound its calls, so that a dollar cap must refuse it. Empty if one can."""

    def __repr__(self) -> str:
        return f"HttpModel({self.name!r})"

    @property
    def context_window(self) -> int | None:
        """The most tokens that a request and its reply can hold, or None if that is not known."""
        return self._window or (listed.context_window if (listed := self._tariff.listing) else None)

    def rates(self, input_tokens: int) -> Rates | None:
        """The most that a token can cost in a request of this size, or None if the model has no price."""
        return self._tariff.rates(input_tokens)

    def stand_in(self, spec: str) -> HttpModel:
        """A fallback for this model. Of the same provider, it shares our address, key and headers, and our
        price if it has no listed one."""
        make = partial(HttpModel, spec, stream=self._writer.stream, timeout=self._timeout)
        if split(spec)[0] != split(self.name)[0]:
            return make()
        make = partial(
            make,
            base_url=self._base_url,
            api_key=self._api_key,
            headers=self._headers,
            transport=self._transport,
        )
        listed = make()
        return make(price=self._price) if listed.assumed_free or listed.rates(0) is None else listed

    def check_key(self) -> None:
        self._key()
        read_headers(self._headers)

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Keep connections open for a run. Raises UsageError if the key or a header's value is missing."""
        self.check_key()
        return self._connections.open()

    async def complete(self, request: Request) -> Reply:
        """Make one attempt, or raise ModelError. Called directly, it is under no cap."""
        while True:
            try:
                return await self._with_or_without_schema(without_refused_images(request, self.name))
            except ModelError as error:
                if not refuse_images(request, self.name, error):  # which is free, so the hold still stands
                    raise

    async def _with_or_without_schema(self, request: Request) -> Reply:
        writer = self._writer
        try:
            return await self._complete(request, writer)
        except ModelError as error:
            refused = error.fault is Fault.FATAL and not error.billed
            if not (
                refused and writer.sends_schema(request) and _ABOUT_THE_SCHEMA.search(str(error).lower())
            ):
                raise
        # Only the server can say whether it takes a schema. A refusal is free, so the hold still stands.
        writer = replace(writer, takes_schemas=False)
        reply = await self._complete(request, writer)
        self._writer = writer
        return reply

    async def _complete(self, request: Request, writer: BodyWriter) -> Reply:
        from loopwarden.models.network.exchange import Exchange
        from loopwarden.models.network.ollama import run_within_window

        profile = writer.profile_for(request)
        format, started = FORMATS[profile.format], datetime.now(UTC)
        url, settings = self._address.url(format.PATH), writer.settings(profile)
        headers = read_headers(self._headers)
        exchange = Exchange(self.name, url, format, profile, self._key(), request.on_text, settings, headers)
        body = writer.encode(request, profile, self._tariff.usual_rates(0))
        try:
            draft = await run_within_window(
                exchange, self._connections, body, self._timeout, request.input_bound
            )
        except ModelError as error:
            if error.fault is Fault.UNREACHABLE and self._has_answered:  # so the address is right
                error.fault = Fault.TRANSIENT
            raise
        self._has_answered = True
        cost = charged(draft, self._tariff, started)
        finish = _finish(draft, request)
        calls = repair(draft.calls, request, cut=finish != "stop") if draft.calls else ()
        message = Message("assistant", draft.text, calls, echo=writer.signed(draft.echo, profile))
        return Reply(message, finish, draft.usage, cost)

    def _key(self) -> str:
        return find_key(self.name, self._profile, self._api_key)

    @cached_property
    def _connections(self) -> Connections:
        from loopwarden.models.network.connections import Connections

        return Connections(self._transport, proxied=not self._address.local)


def find_key(model: str, profile: Profile, given: str | None = None) -> str:
    """The key that was given, or else the one in the provider's variable."""
    names = profile.keys
    found = (given or "", *(os.environ.get(name, "") for name in names))
    key = next(filter(None, map(str.strip, found)), "")
    if not key and profile.needs_key:
        raise UsageError(f"{model} needs an API key: set {' or '.join(names)}")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"the API key for {model} has characters that no key has: check {names[0]}")
    return key


def charged(draft: Draft, tariff: Tariff, started: datetime) -> Decimal | None:
    """What a reply cost, if that is known. A count that cannot be believed is taken out of the draft."""
    if draft.usage and not draft.usage.output and (draft.text or draft.calls or draft.echo):
        draft.usage = None  # something was written, so the count is a placeholder
    if draft.usage is None:
        return draft.cost or None  # with no usage, a cost of zero is a placeholder too
    if draft.cost is not None:
        return draft.cost
    return tariff.cost(draft.usage, started, draft.tier, regional=draft.regional, itemised=draft.itemised)


def _finish(draft: Draft, request: Request) -> Finish:
    if draft.finish in ("stop", "length") and Repetition().feed(draft.text):
        return "repetition"
    if draft.finish != "stop":
        return draft.finish
    if draft.finish_in_doubt and draft.usage and draft.usage.output == request.max_output_tokens:
        return "length"
    if request.tools and not draft.calls and leaks_call(draft.text, {tool.name for tool in request.tools}):
        return "markup"
    return "stop"


def variant_of(model: object) -> object:
    """What else than its name decides a model's replies: its address, its thinking and its extra fields."""
    return model._variant if isinstance(model, HttpModel) else None
