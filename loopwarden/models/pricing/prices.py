"""What tokens cost: a price that the user gives, or the provider's as genai-prices lists it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from loopwarden.amounts import ZERO, Amount, dollars, exactly
from loopwarden.messages import Usage
from loopwarden.models.base import Rates

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

MILLION = 1_000_000
IF_NEW = "if the model is newer than the price list, run: pip install --upgrade genai-prices"
_LISTED_AS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_LONG_WRITE = re.compile(r"cache_write_\d+h_mtok")
# No request of ours can run these up: they are for hosted tools and for other media than text.
_NEVER_CHARGED = ("searches", "audio", "image", "video", "document")
_UNLISTED_HOSTS = {
    r"https://[\w-]+\.api\.openai\.com/": "openai",
    r"https://[\w-]+\.api\.x\.ai/": "x-ai",
    r"https://api\.together\.ai/": "together",
    r"https://bedrock-mantle\.[\w-]+\.api\.aws/": "aws",
}


@dataclass(frozen=True, slots=True, init=False)
class Price:
    """Dollars per million tokens. A cache rate that is left out is the input rate."""

    input: Decimal
    output: Decimal
    cache_read: Decimal | None
    cache_write: Decimal | None
    cache_write_long: Decimal | None

    def __init__(
        self,
        input: Amount,
        output: Amount,
        cache_read: Amount | None = None,
        cache_write: Amount | None = None,
        cache_write_long: Amount | None = None,
    ) -> None:
        given = (input, output, cache_read, cache_write, cache_write_long)
        for field, value in zip(fields(self), given, strict=True):
            absent = value is None and field.name.startswith("cache")
            rate = None if absent else dollars("" if value is None else value, f"the {field.name} price")
            object.__setattr__(self, field.name, rate)

    @exactly
    def rates(self, *, long_writes: bool = True) -> Rates:
        """The most that one token can cost. `long_writes` says that a long-lived cache may be asked for."""
        read, write, long = self._cache_rates()
        dearest = max(self.input, read, write, long if long_writes else write)
        return Rates(dearest / MILLION, self.output / MILLION)

    @exactly
    def cost(self, usage: Usage) -> Decimal:
        """The dollars for one call. Each input token is charged once, at the rate of its kind."""
        read, write, long = self._cache_rates()
        return (
            (usage.input - usage.cache_read - usage.cache_write) * self.input
            + usage.cache_read * read
            + (usage.cache_write - usage.cache_write_long) * write
            + usage.cache_write_long * long
            + usage.output * self.output
        ) / MILLION

    def _cache_rates(self) -> tuple[Decimal, Decimal, Decimal]:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        return read, write, write if self.cache_write_long is None else self.cache_write_long


FREE = Price(0, 0)


class ListedPrice:
    """A model's entry in the price list, which can vary with date, hour, size and service tier."""

    def __init__(self, info: ModelInfo, options: Mapping[str, str], long_write: str | None) -> None:
        """`long_write` is the multiple of the input rate for a long-lived cache write, if none is listed."""
        self.context_window = info.context_window
        self._info, self._long_write = info, long_write
        self._options = dict(options)
        self._steps: dict[bool, tuple[date, list[tuple[int, Rates]]]] = {}

    def rates(self, input_tokens: int, *, long_writes: bool = True) -> Rates:
        """The dearest rates at any hour of today or tomorrow, for up to `input_tokens`."""
        today = datetime.now(UTC).date()
        day, steps = self._steps.get(long_writes, (None, []))
        if day != today:
            steps = self._dearest(today, long_writes)
            self._steps[long_writes] = today, steps
        return next(rates for start, rates in reversed(steps) if input_tokens >= start)

    def has_tier(self, name: str, value: str) -> bool:
        """Whether it has a price for such an option as `service_tier` `priority`."""
        return any(variant.when == {name: value} for variant in self._info.price_variants or ())

    def cost(self, usage: Usage, when: datetime, tier: str | None = None) -> Decimal:
        """The dollars for a call made at `when`, on the service tier that the provider reported."""
        options = self._options | ({"service_tier": tier} if tier else {})
        return self._price(self._info.get_prices(when, options), usage.input).cost(usage)

    @exactly
    def _dearest(self, today: date, long_writes: bool) -> list[tuple[int, Rates]]:
        """For each request size at which a rate changes, the dearest rates up to the next."""
        options = [{}, self._options]  # a provider may fall back from a cheap tier to the standard one
        if self._options.get("service_tier") == "auto":
            options += [variant.when for variant in self._info.price_variants or ()]
        hours = {time(tzinfo=UTC)}
        for entry in self._info.prices if isinstance(self._info.prices, list) else ():
            hours |= {
                hour for edge in ("start_time", "end_time") if (hour := getattr(entry.constraint, edge, None))
            }
        tables = [
            self._info.get_prices(datetime.combine(day, hour), option)
            for day in (today, today + timedelta(days=1))
            for hour in hours
            for option in options
        ]
        tiers = [
            tier for table in tables for rate in vars(table).values() for tier in getattr(rate, "tiers", ())
        ]
        steps, top = [], Rates(ZERO, ZERO)
        for size in sorted({0, *(tier.start + 1 for tier in tiers)}):
            rates = [top, *(self._price(table, size).rates(long_writes=long_writes) for table in tables)]
            top = Rates(max(rate.input for rate in rates), max(rate.output for rate in rates))
            steps.append((size, top))
        return steps

    @exactly
    def _price(self, table: ModelPrice, input_tokens: int) -> Price:
        def rate(name: str) -> Decimal | None:
            listed = getattr(table, name)
            if listed is None or isinstance(listed, Decimal):
                return listed
            # Passing a tier's start moves every token of the call to that tier.
            prices: list[Decimal] = [listed.base, *(t.price for t in listed.tiers if input_tokens > t.start)]
            return prices[-1]

        input, output, read, write = map(rate, _LISTED_AS)
        long = max(filter(None, map(rate, filter(_LONG_WRITE.fullmatch, vars(table)))), default=None)
        if long is None and input and write and self._long_write:
            long = input * Decimal(self._long_write)
        return Price(input or ZERO, output or ZERO, read, write, long)


@lru_cache(maxsize=1024)
@exactly
def listing(
    vendor: str, model: str, options: tuple[tuple[str, str], ...] = (), long_write: str | None = None
) -> ListedPrice | None:
    """The vendor's own entry for `model`, unless it has none or has fees that tokens do not bound."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, info = get_snapshot().find_provider_model(model, None, vendor, None)
    except LookupError:
        return None
    for name, rate in vars(info.get_prices(datetime.now(UTC))).items():
        known = name in _LISTED_AS or _LONG_WRITE.fullmatch(name)
        if rate and not known and not any(word in name for word in _NEVER_CHARGED):
            return None
    return ListedPrice(info, dict(options), long_write)


def vendor_at(url: str) -> str | None:
    """The provider in the price list that serves this address."""
    from genai_prices.data_snapshot import get_snapshot

    listed = ((provider.api_pattern, provider.id) for provider in get_snapshot().providers)
    return next((id for pattern, id in (*listed, *_UNLISTED_HOSTS.items()) if re.match(pattern, url)), None)
