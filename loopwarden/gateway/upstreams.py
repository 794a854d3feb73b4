"""Where a request goes, with which key, and at what price."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import parse_qsl, urlencode

from loopwarden.errors import UsageError
from loopwarden.gateway.dialects import DIALECTS, Dialect
from loopwarden.gateway.parts import Refused
from loopwarden.gateway.request import ProgramRequest
from loopwarden.headers import read_headers, secrets_among
from loopwarden.models import Price
from loopwarden.models.formats.request_body import upstream_limits
from loopwarden.models.http import find_key
from loopwarden.models.network.address import Address
from loopwarden.models.network.connections import Connections
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.models.pricing.terms import Terms
from loopwarden.models.profiles import PROFILES, Json, Profile, profile_for, split
from loopwarden.settings import DEFAULTS, Settings

MAKERS = {"messages": "anthropic", "responses": "openai", "chat": "openai", "embeddings": "openai"}
_WITHOUT_A_KEY = (
    ". To run with no key, name a local model, as in --model ollama:qwen3. "
    "If the program of --agent has its own login, or calls no model, add --own-login"
)


@dataclass(frozen=True, slots=True)
class Route:
    """One model, asked in one format."""

    url: str
    profile: Profile
    tariff: Tariff
    fields: Json
    """What we set in each request."""
    connections: Connections
    key: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def secrets(self) -> list[str]:
        return [self.key, *secrets_among(self.headers)]


class ConnectionPools:
    """One for local servers, for which no proxy is used, and one for the rest."""

    def __init__(self) -> None:
        self._local, self._remote = Connections(None, proxied=False), Connections(None, proxied=True)

    def to(self, address: Address) -> Connections:
        return self._local if address.local else self._remote

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Keeps connections alive from one call to the next."""
        async with self._local.open(), self._remote.open():
            yield


class Upstreams:
    """A model that the settings name gets every request. With none, a request goes to its format's maker."""

    def __init__(self, settings: Settings) -> None:
        self._named = None if settings.model == DEFAULTS["model"] else split(settings.model)
        self._address = Address.parse(settings.base_url) if settings.base_url else None
        self._price = Price(*settings.price) if settings.price else None
        self._headers = settings.header
        self._fallbacks = [split(name) for name in settings.fallback]
        self.pools = ConnectionPools()
        self._route = lru_cache(maxsize=256)(self._make_route)

    def check(self, formats: Iterable[str]) -> list[Route]:
        """The routes that are known before any request, or a UsageError if no format has one."""
        routes, errors = [], []
        for format in formats:
            try:
                provider, model = self._named or (MAKERS[format], "")
                routes.append(self._route(provider, model, format, Terms(), True))
            except UsageError as error:
                errors.append(str(error))
        if not routes:
            raise UsageError("; or ".join(dict.fromkeys(errors)) + ("" if self._named else _WITHOUT_A_KEY))
        return routes

    def routes(self, request: ProgramRequest) -> dict[str, Route]:
        """Its model and then the fallbacks that take its format, by name."""
        format = request.dialect.name
        provider, model = self._named or (MAKERS[format], request.model)
        embeds = format == "embeddings"  # one model's vectors mean nothing beside another's
        if not (model := request.model if embeds else model):
            raise Refused("the request names no model")
        terms = format, request.terms
        routes = [self._route(provider, model, *terms, True)]
        for spare, name in () if embeds else self._fallbacks:
            if spare == provider or _speaks(spare, format):
                routes.append(self._route(spare, name, *terms, False))
        for route in routes:
            check_bounded(route)
        return {route.tariff.name: route for route in routes}

    def free_route(self, dialect: Dialect, path: str, query: str, request: ProgramRequest | None) -> Route:
        """For a look-up at this path, at the server that gets the calls in this format."""
        provider, model = self._named or (MAKERS[dialect.name], request.model if request else "")
        route = self._route(provider, model, dialect.name, Terms(), True)
        base, _, own = route.url.partition("?")
        query = urlencode(dict(parse_qsl(query) + parse_qsl(own)))
        return replace(route, url=f"{base.removesuffix(dialect.format.PATH)}{path}?{query}".removesuffix("?"))

    def _make_route(self, provider: str, model: str, format: str, terms: Terms, first: bool) -> Route:
        """`first` is false for a fallback. The settings' address, headers and price are for one provider."""
        ours = provider == (self._named[0] if self._named else MAKERS[format])
        given = self._address if ours else None
        if not given and PROFILES[provider].base_url is None:
            raise UsageError(
                f"{provider}:{model} needs a base URL, such as --base-url http://localhost:8080/v1"
            )
        if not given and PROFILES[provider].vendor in MAKERS.values() and not _speaks(provider, format):
            raise Refused(
                f"the program speaks the {format.title()} format, which {provider}:{model} does not take, "
                "and the gateway does not translate; name another --model"
            )
        messages_url = PROFILES[provider].messages_url if format == "messages" else ""
        address = given or Address.parse(messages_url or PROFILES[provider].base_url or "")
        if first and not (given or self._named):
            _check_usual_address(provider, address)
        profile = _profile(provider, model, address, format)
        if given and not self._named:  # the server may be the user's own
            profile = replace(profile, needs_key=False)
        key = find_key(f"{provider}:{model}" if model else provider, profile)

        # One price must not stand for every model of a provider, since a request can name a dearer one.
        listed = Tariff(provider, model, None, address)
        meant = first and (self._named or given) and format != "embeddings"
        price = self._price if ours and (meant or listed.assumed_free or listed.rates(0) is None) else None
        route = make_route(provider, model, format, address, terms, price, self.pools)
        return replace(route, key=key, headers=read_headers(self._headers if ours else ()))


def make_route(
    provider: str,
    model: str,
    format: str,
    address: Address,
    terms: Terms,
    price: Price | None,
    pools: ConnectionPools,
) -> Route:
    """It has no key yet."""
    profile = _profile(provider, model, address, format)
    tariff = Tariff(provider, model, price, address, terms)
    fields: Json = {"model": model}
    if address.at_openai and format != "embeddings":
        # Left unsaid, the tier is the project's setting, which may cost double.
        fields["service_tier"] = dict(terms.tiers).get("service_tier", "default")
    if profile.routes:
        fields["provider"] = upstream_limits(profile, tariff.usual_rates(0))
    return Route(address.url(DIALECTS[format].format.PATH), profile, tariff, fields, pools.to(address))


def check_bounded(route: Route) -> None:
    """A cap in tokens is at stake too, so this does not wait for a dollar cap to refuse the request."""
    if why := route.tariff.unbounded_terms:
        raise Refused(f"{why}, so its cost cannot be bounded")


def _check_usual_address(maker: str, address: Address) -> None:
    """A program that is set up for another server has that server's key, which the maker must not get."""
    for name in (f"{maker.upper()}_BASE_URL", f"{maker.upper()}_API_BASE"):
        if not (os.environ.get(name) or address.origin).startswith(address.origin):
            raise UsageError(
                f"{name} names another server than {address.host}, where the gateway would send the "
                "requests and the key; give that server as --base-url, or unset the variable"
            )


def _speaks(provider: str, format: str) -> bool:
    profile = PROFILES[provider]
    return profile.format == format or profile.vendor == MAKERS[format]


def _profile(provider: str, model: str, address: Address, format: str) -> Profile:
    if format == "chat" and PROFILES[provider].vendor == "openai":
        provider = "openai-chat"
    profile = profile_for(provider, model, address)
    return profile if format == "chat" else replace(profile, cap="".join(DIALECTS[format].caps))
