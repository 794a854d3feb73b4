"""LangChain's messages and models in our terms: sizes, usage and prices."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from loopwarden.amounts import Amount
from loopwarden.errors import UsageError
from loopwarden.guards import Guard
from loopwarden.messages import Finish, Message, ToolCall, Usage
from loopwarden.models import Price, Reply
from loopwarden.models.formats.anthropic import is_regional
from loopwarden.models.formats.wire import dig
from loopwarden.models.network.address import Address
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.models.pricing.terms import Terms
from loopwarden.models.pricing.token_bounds import message_size
from loopwarden.settings import Settings
from loopwarden.text import encodable

Pricing = Price | tuple[Amount, Amount] | str
GuardMaker = Callable[[], Guard]

_PROVIDERS = {"google_genai": "gemini"}
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("length", "max_tokens", "incomplete"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refused"),
}


def tariff_of(
    provider: str, model: str, price: Price | None, url: object = None, terms: Terms | None = None
) -> Tariff:
    """For a provider as LangChain names it, at the address that the model was given, if any."""
    address = None
    with contextlib.suppress(UsageError):
        url = url or (os.environ.get("OLLAMA_HOST") if provider == "ollama" else None)
        address = Address.parse(str(url)) if url else None
    # Code that runs after ours may still ask for a long-lived cache.
    return Tariff(
        _PROVIDERS.get(provider, provider), model, price, address, terms or Terms(), long_writes=True
    )


def price_of(value: Pricing | None) -> Price | None:
    if value is None or isinstance(value, Price):
        return value
    return Price(*Settings().updated({"price": value}).price or ())


def guard_makers(guards: Iterable[GuardMaker]) -> list[GuardMaker]:
    makers = list(guards)
    if not all(map(callable, makers)):
        raise UsageError("each conversation needs its own guards, so pass a class or lambda: LoopGuard(3)")
    return makers


def visible(message: BaseMessage) -> Message:
    text = encodable(str(message.text))
    if isinstance(message, AIMessage):
        calls = (ToolCall(call["id"] or "", call["name"], call["args"]) for call in message.tool_calls)
        return Message("assistant", text, tuple(calls))
    if isinstance(message, ToolMessage):  # a result that is not text must still differ from the next
        text = text or (encodable(str(message.content)) if message.content else "")
        return Message("tool", text, call_id=message.tool_call_id, error=message.status == "error")
    return Message("user", text)


def size(messages: Iterable[BaseMessage]) -> int:
    """No fewer tokens than these messages take. Blocks other than text count by their bytes as JSON."""
    total = 0
    for message in messages:
        blocks = [] if isinstance(message.content, str) else message.content
        rest = [block for block in blocks if isinstance(block, dict) and block.get("type") != "text"]
        extra = [*rest, *filter(None, [message.additional_kwargs, getattr(message, "invalid_tool_calls", 0)])]
        seen = replace(visible(message), text=str(message.text))
        total += message_size(seen) + len(message.name or "") + len(json.dumps(extra, default=str))
    return total


def reply_of(message: BaseMessage, tariff: Tariff) -> Reply:
    seen, usage = visible(message), _usage(message)
    keys = ("finish_reason", "stop_reason", "done_reason", "status")
    why = next((str(said).lower() for key in keys if (said := message.response_metadata.get(key))), "")
    finish = _FINISHES.get("" if seen.calls else why, "stop")  # LangChain runs the calls regardless
    if usage is None:
        return Reply(seen, finish)
    reported, tier = map(message.response_metadata.get, ("usage", "service_tier"))
    itemised = bool(usage.cache_write_long or dig(reported, "cache_creation"))
    cost = tariff.cost(usage, tier=tier, regional=is_regional(reported), itemised=itemised)
    return Reply(seen, finish, usage, cost)


def _usage(message: BaseMessage) -> Usage | None:
    said = getattr(message, "usage_metadata", None)
    if not said or not said["input_tokens"]:
        return None
    given, details = said["input_tokens"], said.get("input_token_details", {})
    cache = {re.sub("^(priority|flex)_", "", name): count for name, count in details.items()}
    long = cache.get("ephemeral_1h_input_tokens") or 0
    written = max(cache.get("cache_creation") or 0, long + (cache.get("ephemeral_5m_input_tokens") or 0))
    output = max(said["output_tokens"], said["total_tokens"] - given)
    thought = said.get("output_token_details", {}).get("reasoning") or 0
    return Usage(given, output, cache.get("cache_read") or 0, written, long, thought)
