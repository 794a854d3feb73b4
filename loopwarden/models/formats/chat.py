"""OpenAI's Chat Completions format, which most other providers speak too."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from loopwarden.images import Image
from loopwarden.messages import Message, Usage
from loopwarden.models.base import Request
from loopwarden.models.formats.wire import (
    CACHE_MARK,
    Draft,
    Piece,
    ReportedError,
    cost_of,
    dig,
    dumps,
    usage_of,
)
from loopwarden.models.profiles import Json, Profile

PATH = "/chat/completions"
HISTORY = "messages"
_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")
_CALLS = ("tool_calls", "function_call")
# A server with no reasoning parser leaves the model's thinking at the start of its text.
_THINK, _THOUGHT = "<think>", re.compile(r"\A\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)


def headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def write(request: Request, profile: Profile) -> Json:
    messages: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    for role, group in groupby(request.messages, lambda message: message.role):
        turn = list(group)
        if role == "assistant":
            messages += (_assistant(message, profile) for message in turn)
        elif role == "tool":
            messages += (
                {"role": "tool", "tool_call_id": each.call_id, "content": each.text} for each in turn
            )
            if images := [image for each in turn for image in each.images]:  # only the user may send any
                _add_user(messages, "These are the images of the tool results above, in order.", images)
        else:
            for each in turn:
                _add_user(messages, each.text, each.images)
    if profile.marks_cache and request.purpose == "plan":
        _mark_cache(messages)
    body: Json = {"messages": messages}
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.schema},
            }
            for t in request.tools
        ]
    if request.output_schema:
        wanted = {"name": "reply", "strict": True, "schema": request.output_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return body


def _add_user(messages: list[Json], text: str, images: Sequence[Image]) -> None:
    """It joins a user message just before it, since many chat templates insist on turns."""
    before = messages.pop()["content"] if messages and messages[-1]["role"] == "user" else None
    content: str | list[Json]
    if images or isinstance(before, list):
        shown = [{"type": "image_url", "image_url": {"url": image.url}} for image in images]
        content = [*(before if isinstance(before, list) else _parts(before)), *shown, *_parts(text)]
    else:
        content = text if before is None else f"{before}\n\n{text}"
    messages.append({"role": "user", "content": content})


def _parts(text: str | None) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []


def _mark_cache(messages: list[Json]) -> None:
    """Mark the system text, the end of the last request and the end of this one, as in Anthropic's format."""
    roles = [*(message["role"] for message in messages), "assistant"]
    ends = [message for n, message in enumerate(messages) if roles[n] != roles[n + 1] == "assistant"]
    for message in [*(message for message in messages if message["role"] == "system"), *ends[-2:]]:
        if isinstance(message["content"], str):
            text = message["content"] if message["content"].strip() else "(empty)"  # blank text is refused
            message["content"] = [{"type": "text", "text": text} | CACHE_MARK]
        else:
            message["content"][-1] |= CACHE_MARK


def _assistant(message: Message, profile: Profile) -> Json:
    echo = message.echo or {}
    sent: Json = {"role": "assistant", "content": message.text}  # never null, which MiMo refuses
    if message.calls:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": dumps(c.arguments)}}
            for c in message.calls
        ]
        calls[0] |= profile.no_signature
        for call, signature in zip(calls, echo.get("signatures", ()), strict=False):
            call |= {"extra_content": signature} if signature else {}
        sent |= {"tool_calls": calls} | profile.no_echo
    sent |= echo.get("fields", {})
    if message.stale:
        sent.pop("reasoning_details", None)  # it may hold Anthropic's blocks, which are bound to the past
    return sent


def read(body: Json, profile: Profile) -> Draft:
    choice = body["choices"][0]
    reason = choice.get("finish_reason")
    if choice.get("error") or reason in ("error", "abort", "aborted", "insufficient_system_resource"):
        raise ReportedError(choice.get("error") or f"the reply ended with {reason}")
    message = choice["message"]
    calls = _calls(message)
    draft = Draft(
        text=_text(message.get("content")) or _text(message.get("refusal")),
        calls=[
            (call.get("id"), dig(call, "function", "name"), dig(call, "function", "arguments"))
            for call in calls
        ],
        usage=_usage(_reported(body)),
        cost=cost_of(body.get("usage")),
        tier=body.get("service_tier"),
        finish_in_doubt=reason is None,
    )
    fields = {name: message[name] for name in profile.echo if message.get(name)}
    if (said := _THOUGHT.sub("", draft.text)) != draft.text:
        fields["content"], draft.text = draft.text, said
    signatures = [call.get("extra_content") for call in calls]
    if fields or any(signatures):
        draft.echo = {"fields": fields, "signatures": signatures}
    if any(each.get("finish_reason") in ("length", "model_length", "max_tokens") for each in body["choices"]):
        draft.finish = "length"
    elif str(reason).startswith("repetition"):
        draft.finish = "repetition"
    elif str(reason).startswith("content_filter") or message.get("refusal"):
        draft.finish = "refused"
    return draft


def _calls(message: Json) -> list[Json]:
    """Of a message or a delta. A call in the older form has no id, so its name stands for one."""
    older = message.get("function_call")
    return message.get("tool_calls") or ([{"id": older.get("name"), "function": older}] if older else [])


def has_output(data: Json) -> bool:
    said = (dig(choice, part) for choice in data.get("choices") or () for part in ("delta", "message"))
    written = any(dig(each, name) for each in said for name in (*_TEXTS, "reasoning_details", *_CALLS))
    return written or bool(dig(data, "usage", "completion_tokens"))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return "".join([content or ""])  # refuses all but text


def _reported(body: Json) -> Any:
    """The counts of a reply or an event. Groq's streams have them in a field of its own."""
    return dig(body, "x_groq", "usage") if dig(body, "usage", "prompt_tokens") is None else body["usage"]


def _usage(usage: Any) -> Usage | None:
    return usage_of(
        dig(usage, "prompt_tokens"),
        dig(usage, "completion_tokens"),
        dig(usage, "total_tokens"),
        cache_read=dig(usage, "prompt_tokens_details", "cached_tokens")
        or dig(usage, "prompt_cache_hit_tokens")  # DeepSeek
        or dig(usage, "num_cached_tokens")  # Mistral
        or dig(usage, "cached_tokens"),
        cache_write=dig(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning=dig(usage, "completion_tokens_details", "reasoning_tokens"),
    )


class _Stream:
    ended = False  # usage can follow the finish reason, so only `[DONE]` or the body's end is the last

    def __init__(self, *, several: bool) -> None:
        self._several = several
        self._top: Json = {}
        self._reasons: dict[int, str | None] = {0: None}
        """Of each reply that was asked for. Only the first is read, and the usage covers them all."""
        self._texts: dict[str, list[str]] = {name: [] for name in _TEXTS}
        self._details: list[Json] = []
        self._calls: list[Json] = []
        self._open: dict[Any, Json] = {}
        self._withheld: str | None = ""

    def feed(self, event: Json) -> Piece:
        delta: Json = {}
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise ReportedError(choice["error"])
            index = choice["index"] if self._several else 0  # some servers number a lone reply's pieces
            written = choice.get("delta") or {}
            self._reasons[index] = choice.get("finish_reason") or self._reasons.get(index)
            delta = delta if index else written
            if any(written.get(name) for name in (*_TEXTS, *_CALLS)):
                # A count from before this piece is not the final one.
                self._top.pop("usage", None)
                self._top.pop("x_groq", None)
        self._top |= {name: event[name] for name in ("usage", "x_groq", "service_tier") if event.get(name)}
        for name, pieces in self._texts.items():
            if delta.get(name):
                pieces.append(_text(delta[name]))
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for piece in _calls(delta):
            self._add_call(piece)
        text = _text(delta.get("content"))
        shown = self._to_show(text)
        thought = _text(delta.get("reasoning_content") or delta.get("reasoning"))
        return Piece(shown, thought or ("" if shown else text))

    def _to_show(self, piece: str) -> str:
        """Nothing, for as long as the text is or may yet be thinking."""
        if self._withheld is None:
            return piece
        text = self._withheld + piece
        if (said := _THOUGHT.sub("", text)) and not _THINK.startswith(text.lstrip()):
            self._withheld = None
            return said
        # Of long thinking, only enough is kept to see where it ends.
        self._withheld = text if said or not text else _THINK + text.rstrip()[-len("</think>") :]
        return ""

    def _add_detail(self, detail: Json) -> None:
        last = self._details[-1] if self._details else {}
        name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if name and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            joined = (last.get(name) or "") + (detail.get(name) or "")
            last |= {key: value for key, value in detail.items() if value} | {name: joined}
        else:
            self._details.append(detail)

    def _add_call(self, piece: Json) -> None:
        name, arguments = dig(piece, "function", "name"), dig(piece, "function", "arguments")
        call = self._open.get(piece.get("index"))
        if call is None or (name and call["name"] and _starts_another(piece, call)):
            call = self._open[piece.get("index")] = {
                "id": None,
                "name": None,
                "extra_content": None,
                "pieces": [],
            }
            self._calls.append(call)
        call["name"] = call["name"] or name
        call |= {key: piece[key] for key in ("id", "extra_content") if piece.get(key)}
        if arguments:
            call["pieces"].append(arguments if isinstance(arguments, str) else dumps(arguments))

    def body(self, done: bool) -> Json | None:
        if None in self._reasons.values() and not (done and _reported(self._top)):
            return None
        calls = [
            c | {"function": {"name": c["name"], "arguments": "".join(c["pieces"])}} for c in self._calls
        ]
        message = {name: "".join(pieces) for name, pieces in self._texts.items()}
        rest = {"tool_calls": calls, "reasoning_details": self._details}
        first, *others = ({"finish_reason": reason} for reason in self._reasons.values())
        return self._top | {"choices": [first | {"message": message | rest}, *others]}


def _starts_another(piece: Json, call: Json) -> bool:
    """Some servers give every call the same index, or none, and some repeat the name in every piece."""
    if dig(piece, "function", "name") != call["name"] or (piece.get("id") or call["id"]) != call["id"]:
        return True
    if not str(dig(piece, "function", "arguments")).startswith("{"):
        return False
    try:
        return bool(json.loads("".join(call["pieces"])))
    except ValueError:
        return False


def stream(replies: int = 1) -> _Stream:
    return _Stream(several=replies > 1)
