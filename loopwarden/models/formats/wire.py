"""What the three wire formats share. Each is a module with the parts that `Format` lists."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from loopwarden.amounts import exact, exactly
from loopwarden.errors import UsageError
from loopwarden.messages import Finish, Message, ToolCall, Usage
from loopwarden.models.base import Request
from loopwarden.models.profiles import Json, Profile
from loopwarden.text import encodable

_MOST_TOKENS = 10**9
_DEEPEST = 64
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
"""It names no lifetime, so Claude caches for five minutes, at the lower of its two rates."""


@dataclass(slots=True)
class Draft:
    """A reply as the provider sent it, before it is repaired and priced."""

    text: str = ""
    calls: list[tuple[Any, Any, Any]] = field(default_factory=list)
    """The id, name and arguments of each call."""
    echo: Any = None
    finish: Finish = "stop"
    finish_in_doubt: bool = False
    """Whether a reply that ran into the output cap could be reported like this one."""
    cut_by: str = ""
    """The limit that it ran into, if that was lower than the output cap that it was given."""
    usage: Usage | None = None
    cost: Decimal | None = None
    """What the provider says that it charged."""
    tier: str | None = None
    regional: bool = False
    """Whether it was served from one region."""
    itemised: bool = False
    """Whether its usage tells long-lived cache writes from the others."""


class Piece(NamedTuple):
    """What one event adds to a reply."""

    text: str = ""
    thought: str = ""


class ReportedError(Exception):
    """The body of a response with a good status reports an error."""

    def __init__(self, error: Any) -> None:
        self.error = error


class Stream(Protocol):
    """Folds events into the body that an unstreamed request would have got."""

    ended: bool
    """Whether the last event has come."""

    def feed(self, event: Json) -> Piece: ...

    def body(self, done: bool) -> Json | None:
        """None when the stream was cut short. `done` says that it ended with `[DONE]`."""


class ReplyFormat(Protocol):
    """Enough of a format to send a request that is already written."""

    PATH: str

    def headers(self, key: str) -> dict[str, str]: ...

    def read(self, body: Json, profile: Profile) -> Draft: ...

    def has_output(self, data: Json) -> bool:
        """Whether a reply or an event shows that the model has begun to write or to think."""

    def stream(self, replies: int = 1) -> Stream:
        """For a request that asks for this many replies."""


class Format(ReplyFormat, Protocol):
    HISTORY: str
    """The field of a request that lists its messages."""

    def write(self, request: Request, profile: Profile) -> Json:
        """The body of a request. Each `echo` in it is one that `read` gave for this model."""


def usage_of(
    input: Any, output: Any, total: Any = None, *, apart: bool = False, **parts: Any
) -> Usage | None:
    """The reported counts, or None if any cannot be believed. With `apart`, `input` leaves out the cache."""
    parts = {name: value for name, value in parts.items() if value is not None}
    counts = (input, output, 0 if total is None else total, *parts.values())
    if not all(type(count) is int and 0 <= count <= _MOST_TOKENS for count in counts):
        return None
    cached = parts.get("cache_read", 0) + parts.get("cache_write", 0)
    input += cached if apart or cached > input else 0  # a part cannot be more than the whole
    if not input:
        return None
    # Some providers leave thinking out of the output, and show it only in the total or the details.
    hidden = max(0, (total or 0) - input - output)
    reasoning = parts.pop("reasoning", 0) or hidden
    output += reasoning if reasoning > output + hidden else hidden
    return Usage(input, output, reasoning=reasoning, **parts)


def count_long_writes(draft: Draft, long: Any) -> None:
    """Note how many of the draft's cache writes were long-lived, if `long` is a count."""
    if draft.usage and type(long) is int and long >= 0:
        draft.usage = replace(draft.usage, cache_write_long=min(long, draft.usage.cache_write))
        draft.itemised = True


@exactly
def cost_of(usage: Any) -> Decimal | None:
    """What the provider says that it charged, as OpenRouter does in every format."""
    parts = [dig(usage, "cost")]
    if dig(usage, "is_byok"):  # on the user's own upstream key, `cost` is only OpenRouter's fee
        parts.append(dig(usage, "cost_details", "upstream_inference_cost"))
    try:
        return None if None in parts else sum(map(exact, parts), Decimal(0))
    except UsageError:
        return None


def dig(value: Any, *keys: str) -> Any:
    """The value down a path of keys, or None where the path ends early."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def clean(value: Any, depth: int = 0) -> Any:
    """A copy of JSON data that any store and provider takes. Raises ValueError if there is none."""
    if isinstance(value, str):
        # Unlike a plain replacement, this rejoins a pair of surrogates that a stream split.
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        return {clean(key): clean(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [clean(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    return value


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def encoded(value: Any) -> bytes:
    return encodable(dumps(value)).encode()


def replay(message: Message, text: Callable[[str], Json], call: Callable[[ToolCall], Json]) -> Iterator[Json]:
    """An assistant message as blocks, with its reasoning back in its first place among text and calls.

    The echo lists the reply's blocks: reasoning whole, and the rest as `{"text": length}` or `{"call": n}`.
    """
    layout: Sequence[Json] = () if message.stale else message.echo or ()
    lengths = [part["text"] for part in layout if "text" in part]
    if (sum(lengths), sum("call" in part for part in layout)) != (len(message.text), len(message.calls)):
        layout = [{"text": len(message.text)}, *({"call": n} for n in range(len(message.calls)))]
    rest = message.text
    for part in layout:
        if "call" in part:
            yield call(message.calls[part["call"]])
        elif "text" in part:
            piece, rest = rest[: part["text"]], rest[part["text"] :]
            if piece.strip():
                yield text(piece) | part.get("with", {})
        else:
            yield part["block"]
