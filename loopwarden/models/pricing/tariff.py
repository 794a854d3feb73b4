"""What one model's calls cost: at most, before a call is sent, and in fact, after it."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property

from loopwarden.amounts import exactly
from loopwarden.messages import Usage
from loopwarden.models.base import Rates
from loopwarden.models.network.address import Address
from loopwarden.models.pricing.prices import FREE, ListedPrice, Price, listing
from loopwarden.models.pricing.terms import Terms
from loopwarden.models.profiles import PROFILES, profile_for
from loopwarden.text import brief

_PLAIN_TIERS = ("auto", "default", "standard", "standard_only", "on_demand", "flex")
_NO_TERMS = Terms()


class Tariff:
    """The price given, or else nothing for a model that Ollama runs, or else the listed price.

    `terms` are what a request asks for. With `long_writes`, a hold covers a long-lived cache even if they
    ask for none. A provider that we do not know is looked up by its name.
    """

    def __init__(
        self,
        provider: str,
        model: str,
        price: Price | None = None,
        address: Address | None = None,
        terms: Terms = _NO_TERMS,
        *,
        long_writes: bool = False,
    ) -> None:
        self.name, self._model = f"{provider}:{model}", model
        self._terms, self._long_writes = terms, long_writes or bool(terms.long_write)
        profile = profile_for(provider if provider in PROFILES else "compatible", model, address)
        if terms.long_write:
            factors = {**profile.cache_factors, "cache_write_long": str(terms.long_write)}
            profile = replace(profile, cache_factors=factors)
        self._profile = profile
        self._vendor = profile.vendor or (None if provider in PROFILES else provider)
        # A private address says nothing of the price, since a proxy for a paid service has one too.
        self.assumed_free = (
            not price and profile.free and not (address and address.host.endswith("ollama.com"))
        )
        """It has no price, and counts as free because Ollama runs it."""
        self._price = profile.with_cache_rates(price) if price else FREE if self.assumed_free else None
        free = bool(self._price and self._price.rates() == FREE.rates())
        # Local servers have fields of their own, and with no price there is no dollar cap for one to pass.
        own_server = provider == "compatible" and not price and address and address.local
        self.unbounded_terms = "" if free or own_server else self._why_terms_are_unbounded()
        """Why no price can bound a request with these terms. Empty if one can."""
        has_fees = profile.model.extra_fees and self._vendor and not free
        fees = f"{self.name} has fees beyond its tokens, such as for searches" if has_fees else ""
        self.unbounded = fees or self.unbounded_terms
        """Why no price can bound its calls, so that a dollar cap must refuse it. Empty if one can."""

    @cached_property
    def listing(self) -> ListedPrice | None:
        if not (self._vendor and self._model):
            return None
        long_write = self._profile.cache_factors.get("cache_write_long")
        return listing(self._vendor, self._model, self._terms.tiers, long_write)

    @exactly
    def rates(self, input_tokens: int) -> Rates | None:
        """The dearest that can apply to a request of up to `input_tokens`, or None if nothing bounds them."""
        if (rates := None if self.unbounded else self.usual_rates(input_tokens)) is None:
            return None
        # The account's own settings can choose a region, and only the reply shows that they did.
        factor = self._factor(regional=("inference_geo", "global") not in self._terms.tiers)
        return Rates(rates.input * factor, rates.output * factor)

    def usual_rates(self, input_tokens: int) -> Rates | None:
        if self._price:
            return self._price.rates(long_writes=self._long_writes)
        return self.listing.rates(input_tokens, long_writes=self._long_writes) if self.listing else None

    @exactly
    def cost(
        self,
        usage: Usage,
        started: datetime | None = None,
        tier: str | None = None,
        *,
        regional: bool = False,
        itemised: bool = True,
    ) -> Decimal | None:
        """The dollars for a call that ends now, or None if they are not known.

        Unless the usage has `itemised` its cache writes, all count as long-lived if any was asked to be.
        """
        if self._terms.long_write and not itemised:
            usage = replace(usage, cache_write_long=usage.cache_write)
        factor = self._factor(regional=regional)
        if self._price:
            return self._price.cost(usage) * factor
        if self.listing is None or self._profile.model.extra_fees:
            return None
        # A call can span a change of rate, and providers do not all say which end counts.
        now = datetime.now(UTC)
        return max(self.listing.cost(usage, when, tier) for when in {started or now, now}) * factor

    def _factor(self, *, regional: bool) -> Decimal:
        """A price that the user gives is that of the address which they gave with it."""
        surcharge = Decimal(1) if self._price else self._profile.surcharge
        return surcharge * self._profile.regional_factor if regional else surcharge

    def _why_terms_are_unbounded(self) -> str:
        if unknown := ", ".join(self._terms.unknown):
            return f"the request sets {brief(unknown, 160)}, whose price at {self.name} is not known"
        for name, value in self._terms.tiers:
            if name == "inference_geo" or value in _PLAIN_TIERS:
                continue
            # A price that the user gives does not say which tier it is for.
            if self._price or (self.listing and not self.listing.has_tier(name, value)):
                return f"no price is known for {name} {brief(value, 40)} with {self.name}"
        return ""
