"""The body of a request: the conversation in its wire format, and the fields that settings add."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from loopwarden.amounts import exactly
from loopwarden.messages import Message
from loopwarden.models.base import Rates, Request
from loopwarden.models.formats import anthropic, chat, responses
from loopwarden.models.formats.history import EncodedHistory
from loopwarden.models.formats.schemas import flattened, strict
from loopwarden.models.formats.thinking import Thinking
from loopwarden.models.formats.wire import Format, dig, encoded
from loopwarden.models.pricing.prices import MILLION
from loopwarden.models.profiles import Json, Profile, profile_for_tools
from loopwarden.text import brief

FORMATS: dict[str, Format] = {"chat": chat, "responses": responses, "messages": anthropic}


@dataclass(frozen=True, slots=True)
class BodyWriter:
    spec: str
    """`provider:name`."""
    model: str
    profile: Profile
    thinking: Thinking | None
    stream: bool
    extra: Json
    takes_schemas: bool = True
    """False once the server has shown that it takes none."""

    def profile_for(self, request: Request) -> Profile:
        if not request.tools:
            return self.profile
        fields = self.profile.dial.fields(self.thinking, request.max_output_tokens) | self.extra
        return profile_for_tools(self.profile, fields.get("reasoning_effort"))

    def encode(self, request: Request, profile: Profile, rates: Rates | None) -> bytes:
        """The body as it is sent. Only the latest messages are encoded afresh."""
        name = FORMATS[profile.format].HISTORY
        history = request.memo.setdefault(self._author(profile), EncodedHistory())
        older, recent = history.split(request.messages, partial(self._encode_older, profile))
        body = self._write(replace(request, messages=recent), profile, rates)
        items = body.pop(name)
        system = [item for item in items[:1] if item.get("role") == "system"]
        listed = b"".join([_listed(system), older, _listed(items[len(system) :])]).removesuffix(b",")
        return b'%b,"%b":[%b]}' % (encoded(body)[:-1], name.encode(), listed)

    def _encode_older(self, profile: Profile, messages: Sequence[Message]) -> bytes:
        format = FORMATS[profile.format]
        unmarked = Request("", [self._own(message, profile) for message in messages], (), 0, purpose="call")
        return _listed(format.write(unmarked, profile)[format.HISTORY])

    def _write(self, request: Request, profile: Profile, rates: Rates | None) -> Json:
        request = replace(
            request,
            messages=[self._own(message, profile) for message in request.messages],
            tools=[replace(tool, schema=flattened(tool.schema)) for tool in request.tools],
            output_schema=self._output_schema(request, profile),
        )
        body = FORMATS[profile.format].write(request, profile)
        body |= {"model": self.model, profile.cap: request.max_output_tokens}
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if self.stream or request.stream:
            body["stream"] = True
            if profile.format == "chat":
                body["stream_options"] = {"include_usage": True}
        if profile.routes:
            body["provider"] = upstream_limits(profile, rates)
        extra = dict(self.extra)
        if not request.tools:  # as in a summary; providers refuse these without tools
            extra.pop("tool_choice", None)
            extra.pop("parallel_tool_calls", None)
        return _merged(_merged(profile.dial.fields(self.thinking, request.max_output_tokens), extra), body)

    def sends_schema(self, request: Request) -> bool:
        return self._output_schema(request, self.profile_for(request)) is not None

    def signed(self, echo: Any, profile: Profile) -> Json | None:
        """A reply's reasoning, with the name of the only model that will be sent it."""
        return None if echo is None else {"author": self._author(profile), "data": echo}

    def settings(self, profile: Profile) -> dict[str, str]:
        """What to change when a provider refuses a field that we sent, by a pattern of its complaint."""
        advice = {
            rf"\b{re.escape(name.lower())}\b": f"change {brief(name, 40)} in extra" for name in self.extra
        }
        if self.thinking is not None:
            pattern = r"thinking(?!.{0,2}block)|reasoning(?!_content|\.encrypted)|effort|chat_template_kwargs"
            advice[pattern] = "change --thinking, or leave it out"
        if self.stream:
            advice[r"\bstream"] = "leave out --stream"
        if profile.routes:
            advice["no endpoints found (that|matching)"] = "raise --price, or change --thinking or --model"
        if profile.format != "messages":
            advice["use .max_completion_tokens"] = "name the model as openai-chat:NAME"
            advice["/v1/responses"] = "name the model as openai-responses:NAME"
            advice[r"encrypted.content.{0,20}not supported"] = "name the model as openai-chat:NAME"
        advice[rf"\b{profile.cap}\b"] = "change --max-output-tokens"
        advice[r"not support (tool|function)"] = "name a model that can call tools with --model"
        return advice

    def _author(self, profile: Profile) -> str:
        return f"{profile.format}/{self.spec}"

    def _own(self, message: Message, profile: Profile) -> Message:
        """A run can go on under another model, and one model's reasoning means nothing to the next."""
        if message.echo is None:
            return message
        ours = dig(message.echo, "author") == self._author(profile)
        return replace(message, echo=message.echo["data"] if ours else None)

    def _output_schema(self, request: Request, profile: Profile) -> Json | None:
        supported = self.takes_schemas and profile.structured_output and profile.model.structured_output
        taken = dig(self.extra, "text", "format") or dig(self.extra, "output_config", "format")
        return strict(request.output_schema) if request.output_schema and supported and not taken else None


@exactly
def upstream_limits(profile: Profile, rates: Rates | None) -> Json:
    """OpenRouter may use only upstreams that obey the cap, at no more than the rates that were held."""
    if rates is None:
        return {"require_parameters": True}
    # The ceiling is on the plain input rate, and a write to the cache comes on top of that.
    write = Decimal(profile.cache_factors.get("cache_write", 1) if profile.marks_cache else 1)
    ceiling = {"prompt": rates.input / write, "completion": rates.output}
    return {"require_parameters": True, "max_price": {k: float(v * MILLION) for k, v in ceiling.items()}}


def _listed(items: list[Json]) -> bytes:
    """JSON array items, each followed by a comma."""
    return encoded(items)[1:-1] + b"," if items else b""


def _merged(under: Json, over: Json) -> Json:
    both = {
        key for key in under.keys() & over if isinstance(under[key], dict) and isinstance(over[key], dict)
    }
    return under | over | {key: _merged(under[key], over[key]) for key in both}
