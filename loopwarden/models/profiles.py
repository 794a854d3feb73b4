"""What differs between providers, as data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from loopwarden.amounts import exactly
from loopwarden.errors import UsageError
from loopwarden.masking import keys_in
from loopwarden.models.capabilities import Capabilities, capabilities
from loopwarden.models.formats.thinking import LEVELS, Dial
from loopwarden.models.network.address import Address
from loopwarden.models.pricing.prices import Price, listing, vendor_at
from loopwarden.text import brief

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Profile:
    base_url: str | None
    keys: tuple[str, ...]
    """The environment variables that may hold the key. The first one set is used."""
    dial: Dial
    format: Literal["chat", "responses", "messages"] = "chat"
    cap: str = "max_tokens"
    """The name of the output cap. Some providers silently ignore the other names."""
    vendor: str | None = None
    """The provider's id in genai-prices."""
    messages_url: str = ""
    """Where it takes the Messages format, if that is not under `base_url`."""
    needs_key: bool = True
    free: bool = False
    drops_input: bool = False
    """Whether it silently drops what does not fit its window, as Ollama does."""
    echo: tuple[str, ...] = ()
    """The fields of a Chat reply whose reasoning must be sent back."""
    no_echo: Json = field(default_factory=dict)
    """What a Chat message with calls must carry in their place, when another model wrote it."""
    no_signature: Json = field(default_factory=dict)
    """What the first call of such a message must carry in place of a signature."""
    cache_factors: Mapping[str, str] = field(default_factory=dict)
    """Cache rates as multiples of the input rate, for a price that does not give them."""
    routes: bool = False
    """Whether it passes requests to upstreams of differing price, and so must be given a ceiling."""
    switches_off: bool = False
    """Whether it takes `dial.off` for every model. Otherwise that depends on the model."""
    structured_output: bool = True
    """False if it is known to take no JSON Schema for the reply."""
    marks_cache: bool = False
    """Whether a Chat request must mark what to cache."""
    regional_factor: Decimal = Decimal(1)
    """What inference in one region multiplies the price by."""
    surcharge: Decimal = Decimal(1)
    """What the address multiplies the listed price by."""
    model: Capabilities = field(default_factory=Capabilities)

    @exactly
    def with_cache_rates(self, price: Price) -> Price:
        missing = {
            name: factor for name, factor in self.cache_factors.items() if getattr(price, name) is None
        }
        return replace(price, **{name: price.input * Decimal(factor) for name, factor in missing.items()})


def _effort(level: str) -> Json:
    return {"reasoning_effort": level}


def _reasoning(level: str) -> Json:
    return {"reasoning": {"effort": level}}


_ON, _OFF = {"thinking": {"type": "enabled"}}, {"thinking": {"type": "disabled"}}
_BUDGETED = Dial(
    _OFF, tokens=lambda n: {"thinking": {"type": "enabled", "budget_tokens": n}}, fewest_tokens=1024
)
_ADAPTIVE = Dial(_OFF, lambda level: {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}})
_OPENAI_CHAT = Profile(
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    Dial(_effort("none"), _effort),
    cap="max_completion_tokens",
    vendor="openai",
    cache_factors={"cache_write": "1.25", "cache_write_long": "2.5"},
)
_OPENAI = replace(
    _OPENAI_CHAT, dial=Dial(_reasoning("none"), _reasoning), format="responses", cap="max_output_tokens"
)

PROFILES = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI_CHAT,
    "openai-responses": _OPENAI,
    "anthropic": Profile(
        "https://api.anthropic.com/v1",
        ("ANTHROPIC_API_KEY",),
        _BUDGETED,
        format="messages",
        vendor="anthropic",
        cache_factors={"cache_write": "1.25", "cache_write_long": "2"},
    ),
    "deepseek": Profile(
        "https://api.deepseek.com/v1",
        ("DEEPSEEK_API_KEY",),
        Dial(_OFF, lambda level: _ON | _effort(level)),
        vendor="deepseek",
        messages_url="https://api.deepseek.com/anthropic",
        structured_output=False,
        switches_off=True,
        echo=("reasoning_content",),
        no_echo={"reasoning_content": ""},
    ),
    "openrouter": Profile(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        Dial(_reasoning("none"), _reasoning, lambda tokens: {"reasoning": {"max_tokens": tokens}}),
        vendor="openrouter",
        echo=("reasoning_details",),
        cache_factors={"cache_write": "1.25"},
        routes=True,
    ),
    "mimo": Profile(
        "https://api.xiaomimimo.com/v1",
        ("MIMO_API_KEY",),
        Dial(_OFF, lambda _: _ON),
        messages_url="https://api.xiaomimimo.com/anthropic",
        structured_output=False,
        switches_off=True,
        cap="max_completion_tokens",
        echo=("reasoning_content",),
        no_echo={"reasoning_content": ""},
    ),
    "gemini": Profile(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        Dial(_effort("none"), _effort),
        vendor="google",
        no_signature={"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}},
    ),
    "ollama": Profile(
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        Dial(_effort("none"), _effort),
        needs_key=False,
        free=True,
        switches_off=True,
        echo=("reasoning",),
    ),
    "compatible": Profile(
        None,
        ("LOOPWARDEN_API_KEY",),
        Dial(_effort("none") | {"chat_template_kwargs": {"enable_thinking": False}}, _effort),
        needs_key=False,
        switches_off=True,
        echo=("reasoning_content", "reasoning"),
    ),
}
KEY_VARIABLES = tuple(dict.fromkeys(name for profile in PROFILES.values() for name in profile.keys))
"""Every environment variable that may hold a key."""


def known_secrets() -> list[str]:
    """The values that are never stored. Blank them before cutting text: half a key would not be found."""
    return keys_in((*KEY_VARIABLES, "LOOPWARDEN_DATABASE_URL"))


def split(spec: str) -> tuple[str, str]:
    """The provider and the model's name in `provider:name`."""
    provider, _, name = (part.strip() for part in str(spec).partition(":"))
    if provider.lower() not in PROFILES or not name or not name.isprintable():
        raise UsageError(
            f"a model is written PROVIDER:NAME, such as openai:gpt-6.1-terra, not '{brief(str(spec))}'; "
            f"the providers are {', '.join(PROFILES)}"
        )
    return provider.lower(), name


def profile_for(provider: str, name: str, address: Address | None = None) -> Profile:
    """The provider's profile, with the exceptions that hold for this model, and at another address."""
    profile, model = PROFILES[provider], capabilities(name)
    if address and not address.at_openai and provider == "openai":
        profile = _OPENAI_CHAT  # gateways that stand in for OpenAI all speak Chat, and only some Responses
    elsewhere = address and not address.local and address.url("") != profile.base_url
    if address and elsewhere and (vendor := vendor_at(address.url(""))):
        profile = _hosted(profile, vendor, name, model)
    if address and _at_a_regional_price(address, name):
        profile = replace(profile, surcharge=Decimal("1.1"))
    if profile.vendor == "anthropic" and re.match(r"([a-z-]+\.)?anthropic\.", name):
        profile = replace(profile, vendor="aws")  # only Bedrock has such names
    if provider == "ollama" and name.endswith((":cloud", "-cloud")):  # relayed to its paid service
        profile = replace(profile, free=False)
    elif profile.free or (address and address.origin.endswith(":11434")):  # whichever provider is named
        profile = replace(profile, drops_input=True)
    if model.claude and profile.vendor:
        profile = _for_claude(profile, model)
    dial = profile.dial
    if not profile.switches_off and dial.level:
        dial = replace(dial, efforts=tuple(LEVELS) if model.efforts is None else model.efforts)
    if model.between_tools and profile.format == "messages":
        dial = replace(dial, off={"thinking": {"type": "between_tools"}}, efforts=("none", *dial.efforts))
    return replace(profile, dial=dial, model=model)


def profile_for_tools(profile: Profile, effort: str | None) -> Profile:
    """For a request with tools and this effort: Responses, where OpenAI would refuse it in Chat."""
    allowed = {
        "always": True,
        "if_not_asked_to_think": effort in (None, "none"),
        "if_told_not_to_think": effort == "none",
    }[profile.model.chat_tools]
    if allowed or profile.format != "chat" or profile.vendor not in ("openai", "azure"):
        return profile
    dial = replace(_OPENAI.dial, efforts=profile.dial.efforts)
    return replace(profile, format=_OPENAI.format, cap=_OPENAI.cap, dial=dial)


def _at_a_regional_price(address: Address, name: str) -> bool:
    """OpenAI and xAI charge a tenth more at a regional address, except for models before GPT-5.4."""
    regional = address.host.endswith((".api.openai.com", ".api.x.ai"))
    return regional and not re.match(r"(ft:)?(gpt-([34]|5(\.[1-3])?(?![.\d]))|chatgpt-4|o\d)", name.lower())


def _hosted(profile: Profile, vendor: str, name: str, model: Capabilities) -> Profile:
    """The host decides the price and the fields, whichever provider's name led to it."""
    if vendor == profile.vendor:
        return profile
    own = next((each for each in PROFILES.values() if each.vendor == vendor and each.format == "chat"), None)
    priced_by = vendor if listing(vendor, name) else profile.vendor or vendor
    if profile.format != "chat":
        return replace(profile, vendor=priced_by, routes=bool(own and own.routes))
    if own is None:
        cap = _OPENAI_CHAT.cap if model.completion_cap else profile.cap
        own = replace(profile, dial=_OPENAI_CHAT.dial, cap=cap, switches_off=False)
    return replace(own, vendor=priced_by, keys=profile.keys, needs_key=profile.needs_key, free=False)


def _for_claude(profile: Profile, model: Capabilities) -> Profile:
    profile = replace(profile, cache_factors={**profile.cache_factors, "cache_read": "0.1"})
    if model.regional and profile.vendor == "anthropic":
        profile = replace(profile, regional_factor=Decimal("1.1"))
    if profile.format == "messages":
        return replace(profile, dial=_BUDGETED if model.claude == "budget" else _ADAPTIVE)
    if profile.routes and profile.format == "chat":
        dial = replace(profile.dial, fewest_tokens=_BUDGETED.fewest_tokens)
        return replace(profile, dial=dial, marks_cache=True)
    return profile
