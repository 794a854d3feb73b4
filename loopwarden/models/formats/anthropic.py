"""Anthropic's Messages format, with prompt caching."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from loopwarden.images import Image
from loopwarden.messages import Message, ToolCall, Usage
from loopwarden.models.base import Request
from loopwarden.models.formats.wire import (
    CACHE_MARK,
    Draft,
    Piece,
    clean,
    cost_of,
    count_long_writes,
    dig,
    replay,
    usage_of,
)
from loopwarden.models.profiles import Json, Profile

PATH = "/messages"
HISTORY = "messages"
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def headers(key: str) -> dict[str, str]:
    return ({"x-api-key": key} if key else {}) | {"anthropic-version": "2023-06-01"}


def write(request: Request, profile: Profile) -> Json:
    turns: list[Json] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message)
    body: Json = {"messages": turns}
    # A write to the cache costs extra, and only a plan's request is sent again.
    cache = CACHE_MARK if request.purpose == "plan" else {}
    # The provider looks only 20 blocks back from a mark, so the last request's end is marked again.
    for turn in [turn for turn in turns if turn["role"] == "user"][-2:]:
        turn["content"][-1] |= cache
    if request.system.strip():
        body["system"] = [_said(request.system) | cache]
    if request.tools:
        body["tools"] = [
            {"name": t.name, "description": t.description, "input_schema": t.schema} for t in request.tools
        ]
    if request.output_schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": request.output_schema}}
    return body


def _blocks(message: Message) -> list[Json]:
    images = list(map(_image, message.images))
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.call_id, "is_error": message.error}
        said = _said(message.text)
        return [result | {"content": [said, *images] if images else said["text"]}]
    return [*images, *replay(message, _said, _call)] or [_said("")]


def _image(image: Image) -> Json:
    return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}


def _said(text: str) -> Json:
    return {"type": "text", "text": text if text.strip() else "(empty)"}  # blank text is refused


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def read(body: Json, profile: Profile) -> Draft:
    usage = body.get("usage")
    draft = Draft(usage=_usage(usage), cost=cost_of(usage))
    draft.regional = is_regional(usage)
    count_long_writes(draft, dig(usage, "cache_creation", "ephemeral_1h_input_tokens"))
    layout: list[Json] = []
    for block in body["content"]:
        if block["type"] == "text":
            text = clean(block["text"])
            draft.text += text
            layout.append({"text": len(text)})
        elif block["type"] == "tool_use":
            layout.append({"call": len(draft.calls)})
            draft.calls.append(
                (block.get("id"), block.get("name"), block.get("partial_json") or block.get("input"))
            )
        elif block["type"] in ("thinking", "redacted_thinking"):
            layout.append({"block": block})
            draft.echo = layout
    if body.get("stop_reason") in ("max_tokens", "model_context_window_exceeded", "pause_turn"):
        draft.finish = "length"
    elif body.get("stop_reason") in ("refusal", "schema_enforcement_failed"):
        draft.finish = "refused"
    return draft


def has_output(data: Json) -> bool:
    return bool(data.get("content") or data.get("content_block") or dig(data, "usage", "output_tokens"))


def is_regional(usage: Any) -> bool:
    """Whether the call was served from one region, which costs more."""
    return dig(usage, "inference_geo") not in (None, "", "global", "not_available")


def _usage(reported: Any) -> Usage | None:
    return usage_of(
        dig(reported, "input_tokens"),
        dig(reported, "output_tokens"),
        apart=True,
        cache_read=dig(reported, "cache_read_input_tokens"),
        cache_write=dig(reported, "cache_creation_input_tokens"),
        reasoning=dig(reported, "output_tokens_details", "thinking_tokens"),
    )


class _Stream:
    def __init__(self) -> None:
        self.ended = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def feed(self, event: Json) -> Piece:
        match event.get("type"):
            case "message_start":
                # Its output count is a placeholder, which must not pass for the final one.
                self._usage = (dig(event, "message", "usage") or {}) | {"output_tokens": None}
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta" if name := _DELTAS.get(event["delta"]["type"]):
                self._pieces[event["index"], name].append(event["delta"][name])
                piece = str(event["delta"][name])
                return Piece(piece if name == "text" else "", piece if name == "thinking" else "")
            case "message_delta":
                self._message |= event["delta"]
                # Counts are cumulative, so a zero never replaces an earlier count.
                self._usage |= {
                    k: v for k, v in (event.get("usage") or {}).items() if v or self._usage.get(k) is None
                }
            case "message_stop":
                self.ended = True
        return Piece()

    def body(self, done: bool) -> Json | None:
        if not self._message.get("stop_reason"):
            return None
        for (index, name), pieces in self._pieces.items():
            self._blocks[index][name] = self._blocks[index].get(name, "") + "".join(pieces)
        return self._message | {"content": list(self._blocks.values()), "usage": self._usage}


def stream(replies: int = 1) -> _Stream:
    return _Stream()
