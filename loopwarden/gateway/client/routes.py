"""A client's request goes where the client sends it, with its key. The address tells who sets the price."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from urllib.parse import urlsplit

from loopwarden.gateway.endpoints import Endpoint
from loopwarden.gateway.parts import Refused
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.upstreams import MAKERS, ConnectionPools, Route, check_bounded, make_route
from loopwarden.headers import secrets_among
from loopwarden.masking import SHORTEST_KEY
from loopwarden.models import Price
from loopwarden.models.network.address import Address
from loopwarden.models.pricing.terms import Terms
from loopwarden.models.profiles import PROFILES

_PROVIDERS = {
    urlsplit(profile.base_url).netloc: name
    for name, profile in reversed(PROFILES.items())
    if profile.base_url
}
_OF_THE_CONNECTION = re.compile(r"host|connection|accept-encoding|content-(length|type)|transfer-encoding")
_SECRET = re.compile(r"auth|key|token|secret|cookie")


class ClientRoutes:
    def __init__(self) -> None:
        self.pools = ConnectionPools()
        self._route = lru_cache(maxsize=256)(self._make_route)

    def of(
        self,
        url: str,
        headers: Mapping[str, str],
        endpoint: Endpoint,
        request: ProgramRequest | None = None,
        price: Price | None = None,
    ) -> Route:
        """`request` is the call, unless the endpoint is free."""
        parts = urlsplit(url)
        base = f"{parts.scheme}://{parts.netloc}{endpoint.base}"
        if request and not request.model:
            raise Refused("the request names no model")
        model, terms, cap = (request.model, request.terms, request.cap_name) if request else ("", Terms(), "")
        route = self._route(base, endpoint.dialect.name, model, terms, cap, price)
        check_bounded(route)
        secret = {name: value for name, value in headers.items() if _SECRET.search(name)}
        return replace(route, url=url, headers=secret)

    def _make_route(
        self, base: str, format: str, model: str, terms: Terms, cap: str, price: Price | None
    ) -> Route:
        address = Address.parse(base)
        known = _PROVIDERS.get(urlsplit(base).netloc.replace("127.0.0.1", "localhost"))
        # Any other server may be a proxy for the maker's models, so it does not count as free.
        route = make_route(known or MAKERS[format], model, format, address, terms, price, self.pools)
        if format == "chat" and not (known or address.at_openai or route.profile.model.completion_cap):
            # Its user knows which name this server heeds. Most servers heed the older one.
            return replace(route, profile=replace(route.profile, cap=cap or "max_tokens"))
        return route


def keys_of(route: Route) -> list[str]:
    """The client's API keys. Its other secret headers may be new in each request."""
    keys = {
        name: value for name, value in route.headers.items() if name.endswith(("authorization", "api-key"))
    }
    return [key for key in secrets_among(keys) if len(key) >= SHORTEST_KEY]


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that are neither the route's secrets nor about one connection."""
    return {
        name: value
        for name, value in headers.items()
        if not (_SECRET.search(name) or _OF_THE_CONNECTION.fullmatch(name))
    }
