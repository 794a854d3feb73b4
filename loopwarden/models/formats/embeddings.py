"""Replies in OpenAI's Embeddings format. Only relayed requests use it, so nothing here writes one."""

from __future__ import annotations

from loopwarden.models.formats import chat
from loopwarden.models.formats.wire import Draft, cost_of, dig, usage_of
from loopwarden.models.profiles import Json, Profile

PATH = "/embeddings"
headers, stream = chat.headers, chat.stream


def read(body: Json, profile: Profile) -> Draft:
    usage = body.get("usage")
    tokens = dig(usage, "prompt_tokens") or dig(usage, "total_tokens")
    return Draft(usage=usage_of(tokens, 0), cost=cost_of(usage))


def has_output(data: Json) -> bool:
    return bool(data.get("data"))
