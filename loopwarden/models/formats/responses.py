"""OpenAI's Responses format, used statelessly: the provider is asked to store nothing."""

from __future__ import annotations

from loopwarden.messages import Message, ToolCall
from loopwarden.models.base import Request
from loopwarden.models.formats import chat
from loopwarden.models.formats.wire import (
    Draft,
    Piece,
    ReportedError,
    clean,
    cost_of,
    count_long_writes,
    dig,
    dumps,
    replay,
    usage_of,
)
from loopwarden.models.profiles import Json, Profile

PATH = "/responses"
HISTORY = "input"
headers = chat.headers


def write(request: Request, profile: Profile) -> Json:
    items: list[Json] = []
    for message in request.messages:
        if message.role == "assistant":
            items += replay(message, _said, _call)
        elif message.role == "tool":
            result = {"type": "function_call_output", "call_id": message.call_id}
            items.append(result | {"output": _content(message)})
        else:
            items.append({"role": "user", "content": _content(message)})
    body: Json = {"input": items, "store": False}
    if profile.model.efforts != ():  # models that cannot reason refuse this
        body["include"] = ["reasoning.encrypted_content"]
    if request.system:
        body["instructions"] = request.system
    if request.tools:
        # Strict mode, the default here, would make every optional argument required.
        body["tools"] = [
            {
                "type": "function",
                "name": t.name,
                "description": t.description,
                "parameters": t.schema,
                "strict": False,
            }
            for t in request.tools
        ]
    if schema := request.output_schema:
        body["text"] = {"format": {"type": "json_schema", "name": "reply", "strict": True, "schema": schema}}
    return body


def _content(message: Message) -> str | list[Json]:
    if not message.images:
        return message.text
    images = [{"type": "input_image", "image_url": image.url, "detail": "auto"} for image in message.images]
    return [*images, {"type": "input_text", "text": message.text}] if message.text else images


def _said(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": call.id,
        "name": call.name,
        "arguments": dumps(call.arguments),
    }


def read(body: Json, profile: Profile) -> Draft:
    if body.get("status") not in (None, "completed", "incomplete"):
        raise ReportedError(body.get("error") or f"the reply's status is {body['status']}")
    usage = body.get("usage")
    draft = Draft(cost=cost_of(usage), tier=body.get("service_tier"))
    draft.finish_in_doubt = True  # llama.cpp calls a truncated reply completed
    draft.usage = usage_of(
        dig(usage, "input_tokens"),
        dig(usage, "output_tokens"),
        dig(usage, "total_tokens"),
        cache_read=dig(usage, "input_tokens_details", "cached_tokens"),
        cache_write=dig(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning=dig(usage, "output_tokens_details", "reasoning_tokens"),
    )
    count_long_writes(
        draft, dig(usage, "input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens")
    )
    layout: list[Json] = []
    for item in body["output"]:
        if item["type"] == "message":
            text = clean("".join(part.get("text") or part.get("refusal") or "" for part in item["content"]))
            draft.text += text
            layout.append(
                {"text": len(text)} | ({"with": {"phase": item["phase"]}} if item.get("phase") else {})
            )
            if any(part.get("refusal") for part in item["content"]):
                draft.finish = "refused"
        elif item["type"] == "function_call":
            layout.append({"call": len(draft.calls)})
            draft.calls.append((item.get("call_id"), item.get("name"), item.get("arguments")))
        elif item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content")):
            kept = ("type", "id", "summary", "content", "encrypted_content")
            layout.append({"block": {name: item[name] for name in kept if item.get(name) is not None}})
    if any("block" in part or "with" in part for part in layout):
        draft.echo = layout
    if body.get("status") == "incomplete":
        draft.finish = (
            "refused" if dig(body, "incomplete_details", "reason") == "content_filter" else "length"
        )
    return draft


def has_output(data: Json) -> bool:
    response = data.get("response") or data
    written = dig(response, "output") or dig(response, "usage", "output_tokens")
    return bool(written or data.get("item") or data.get("delta"))


class _Stream:
    def __init__(self) -> None:
        self.ended = False
        self._response: Json | None = None
        self._items: list[Json] = []

    def feed(self, event: Json) -> Piece:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.ended = True
            self._response = event["response"] | {"output": event["response"].get("output") or self._items}
        elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
            return Piece(thought=str(event["delta"]))
        return Piece(str(event["delta"]) if kind == "response.output_text.delta" else "")

    def body(self, done: bool) -> Json | None:
        return self._response


def stream(replies: int = 1) -> _Stream:
    return _Stream()
