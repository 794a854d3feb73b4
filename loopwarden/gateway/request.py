"""A program's request: read without trust, and written out again with our cap and our words."""

from __future__ import annotations

import json
from bisect import bisect
from collections.abc import Mapping
from itertools import islice, takewhile
from typing import Any, NoReturn

from loopwarden.gateway.dialects import Dialect
from loopwarden.gateway.parts import FRAMING, Block, Refused, digest
from loopwarden.messages import ToolSpec
from loopwarden.models.formats.wire import dig, encoded
from loopwarden.models.pricing.terms import Terms
from loopwarden.models.pricing.token_bounds import request_size
from loopwarden.models.profiles import Json
from loopwarden.text import brief, encodable

MOST_PARTS = 100_000
MOST_REPLIES = 128  # which is also OpenAI's limit

_COMMON = ("model", "stream", "stream_options", "tools")
# These change from one request to the next, and the model does not read them.
_UNREAD = ("metadata", "client_metadata", "stream", "stream_options")
# Nor do these bear on the reply, and libraries fill them with ids that are new in each process.
_LABELS = (
    "metadata",
    "client_metadata",
    "user",
    "safety_identifier",
    "prompt_cache_key",
    "session_id",
    "trace",
)
_SCHEMAS = ("response_format", "text.format", "output_format", "output_config.format")
_BLANK_TOOL = ToolSpec("", "", {})
_SMALL_FIELD = 200  # those under this size share one checksum, since each reply's record lists them


class ProgramRequest:
    def __init__(self, dialect: Dialect, data: bytes, headers: Mapping[str, str]) -> None:
        self.dialect, self.headers = dialect, headers
        try:
            self._body: Json = json.loads(data, parse_constant=_not_json)
            self._read(self._body)
        except Refused:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            why = brief(f"{type(error).__name__}: {error}", 160)
            raise Refused(f"the request is not in the {dialect.name.title()} format ({why})") from None

    def _read(self, body: Json) -> None:
        dialect = self.dialect
        self.model: str = body.get("model") or ""
        if not self.model.isprintable() or len(self.model) > 200:
            raise Refused("the model's name must be one short line")
        caps = {name: body[name] for name in dialect.caps if body.get(name) is not None}
        counts = [
            each for each in (dig(body, "thinking", "budget_tokens"), body.get("n")) if each is not None
        ]
        # For Anthropic, a cap of 0 only fills the cache. Other servers may take it for no cap at all.
        counts += (cap for cap in caps.values() if (dialect.name, type(cap), cap) != ("messages", int, 0))
        if not all(type(count) is int and count > 0 for count in counts):
            raise Refused("the output cap, the thinking budget and n must be whole numbers above zero")
        self.cap: int | None = min(caps.values(), default=None) if dialect.caps else 0
        """Of each reply."""
        self.cap_name = next(iter(caps), "")
        self.replies: int = body.get("n") or 1
        if self.replies > MOST_REPLIES:
            raise Refused(f"n is {self.replies:,}, and the limit is {MOST_REPLIES}")
        self.streams = bool(body.get("stream"))
        self._system = Block.of("system", 0, {}, body.get("system") or body.get("instructions")).text
        dialect.fitted(body, 1)  # so that a field that cannot be changed is refused before any hold
        self.parts: list[Block] = list(islice(dialect.parts(body), MOST_PARTS + 1))
        if len(self.parts) > MOST_PARTS:
            raise Refused(f"the request has more than {MOST_PARTS:,} messages and blocks", 413)
        self.has_tools = dialect.has_tools(body)
        self.wants_usage = dialect.name != "chat" or bool(dig(body, "stream_options", "include_usage"))

        self.terms = Terms.of(body, (*_COMMON, dialect.history, *dialect.caps, *dialect.fields.split()))
        edits = dig(body, "context_management", "edits") or ()
        self.trimmed = body.get("truncation") == "auto" or any(edit.get("keep") != "all" for edit in edits)
        """The provider may leave out some of the history, so its count does not bound the next request."""

        self.frame = self._frame(body)
        """The most tokens of each thing that is sent beside the history, by its checksum."""

    @property
    def identity(self) -> Json:
        """All that decides its reply."""
        return {name: value for name, value in self._body.items() if name not in _LABELS}

    @property
    def system(self) -> str:
        return _joined([self._system, *(part.text for part in self.parts if part.role == "system")])

    @property
    def latest(self) -> str:
        """The user's words and the tools' results since the model last spoke."""
        new = takewhile(lambda part: part.role != "assistant", reversed(self.parts))
        return _joined([part.text for part in new if part.role != "system"][::-1])

    def _frame(self, body: Json) -> dict[str, int]:
        unread = (self.dialect.history, *self.dialect.caps, *_UNREAD)
        fields = [json.dumps([name, value]) for name, value in body.items() if name not in unread]
        tools = body.get("tools") or ()
        has_schema = any(dig(body, *path.split(".")) for path in _SCHEMAS)
        # What the provider adds: the tools' own text is among the fields.
        hidden = request_size("", [_BLANK_TOOL] * self.has_tools, {} if has_schema else None)
        hidden += FRAMING * (len(tools) + len(body.get("functions") or ())) + self.dialect.tools_allowance(
            tools
        )
        small = sorted(field for field in fields if len(field) < _SMALL_FIELD)
        sizes = {digest(field): len(field) for field in fields if len(field) >= _SMALL_FIELD}
        self.settings = digest(small)
        """The checksum of its small fields, such as how to think."""
        return sizes | {self.settings: sum(map(len, small)), digest(hidden): hidden}

    def add_words(self, words: Mapping[int, str]) -> None:
        """Add these as the user's. Each follows the tool results that end at its place in the history."""
        for place in sorted(words, reverse=True):
            self.dialect.add_words(self._body[self.dialect.history], place, words[place])
            at = bisect(self.parts, place, key=lambda part: part.place)
            self.parts.insert(at, Block.of("system", place, {"type": "text", "text": words[place]}))

    def written(self, cap_name: str, cap: int, fields: Json) -> bytes:
        """What was read, and never the program's own bytes, which another parser might read otherwise."""
        body = {name: value for name, value in self._body.items() if name not in self.dialect.caps}
        changes = self.dialect.fitted(self._body, cap) | fields | ({cap_name: cap} if cap_name else {})
        for name, value in changes.items():
            if value is None:
                body.pop(name, None)
            elif isinstance(value, dict) and isinstance(body.get(name), dict) and name in fields:
                body[name] = body[name] | value  # such as OpenRouter's choices of where data may go
            else:
                body[name] = value
        return encoded(body)

    def for_model(self, model: str) -> bytes:
        """The same with no cap, for the provider to count its tokens."""
        return encoded(self._body | {"model": model})


def _joined(texts: list[str]) -> str:
    return encodable("\n\n".join(filter(None, texts)))


def _not_json(name: Any) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
