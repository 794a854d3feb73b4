"""The server's side of the wire formats: reading a request, changing it, and wording an error."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from loopwarden.gateway.parts import Block, Refused, Role, call_of, digest, reasoning_id_of, unbounded
from loopwarden.models.formats import anthropic, chat, embeddings, responses
from loopwarden.models.formats.wire import Draft, ReplyFormat, dig, dumps
from loopwarden.models.pricing.terms import is_hosted
from loopwarden.models.pricing.token_bounds import built_in_tool_size
from loopwarden.models.profiles import Json
from loopwarden.text import brief

FormatName = Literal["messages", "responses", "chat", "embeddings"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_STATE = "send the whole conversation in each request"
_FEWEST_THINKING = 1024


class Dialect(ABC):
    """Its methods read a request as if it had the documented shape, and raise what Python does if not."""

    name: ClassVar[FormatName]
    format: ReplyFormat
    history: ClassVar[str] = "messages"
    """The field that holds the conversation."""
    caps: ClassVar[tuple[str, ...]]
    """The names of the output cap."""
    fields: ClassVar[str]
    """Further fields whose size bounds their cost, beyond those that `models.terms` knows."""
    out_of_budget: ClassVar[int] = 400
    """The status of a refusal that this format's programs do not retry."""

    @abstractmethod
    def parts(self, body: Json) -> Iterator[Block]:
        """The history. It refuses whatever in the request has a cost that cannot be bounded."""

    def tools_allowance(self, tools: Any) -> int:
        """The tokens that these tools take beyond their own text. It refuses one that the provider runs."""
        allowance = 0
        for tool in tools or ():
            kind = tool.get("type") or "custom"
            if is_hosted(tool):
                raise unbounded(f"the hosted tool {brief(kind, 40)}", "turn it off in the program")
            if kind == "namespace":
                allowance += self.tools_allowance(tool["tools"])
            else:
                allowance += built_in_tool_size(kind)
        return allowance

    def has_tools(self, body: Json) -> bool:
        return bool(body.get("tools"))

    def reasoning_ids(self, draft: Draft) -> list[str]:
        """The ids of a reply's reasoning, as `parts` will find them when it comes back."""
        return [reasoning_id_of(each["block"]) for each in draft.echo or () if "block" in each]

    def fitted(self, body: Json, cap: int) -> Json:
        """The fields to change, in a request whose output is capped at `cap` tokens."""
        return {}

    def add_words(self, history: list[Json], place: int, text: str) -> None:
        """Add the user's `text` after the tool results that end at `place`."""
        history.insert(place + 1, {"role": "user", "content": text})

    def error(self, status: int, message: str, code: str = "") -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code or None}}

    def error_event(self, message: str) -> str:
        """The end of a stream that has broken off."""
        return f"data: {dumps(self.error(502, message))}\n\n"


class Messages(Dialect):
    name = "messages"
    format = anthropic
    caps = ("max_tokens",)
    fields = "system output_format output_config diagnostics"
    out_of_budget = 402
    _ERRORS: ClassVar = {
        401: "authentication_error",
        402: "billing_error",
        404: "not_found_error",
        413: "request_too_large",
        502: "api_error",
    }

    def parts(self, body: Json) -> Iterator[Block]:
        if body.get("thread"):  # at this code, the official client's tool runner goes on without a thread
            cause = unbounded("state that the provider keeps (thread)", _STATE)
            raise Refused(str(cause), code="thread_unsupported_request")
        for place, message in enumerate(body["messages"]):
            role, content = _ROLES[message["role"]], message["content"]
            blocks: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for block in blocks:
                match block["type"]:
                    case "tool_use":
                        call = call_of(block["id"], block["name"], block["input"])
                        yield Block.of("assistant", place, block, call=call)
                    case "tool_result":
                        yield self._result(body, place, block)
                    case "thinking" | "redacted_thinking":
                        yield Block.of("assistant", place, block, reasoning_id=reasoning_id_of(block))
                    case "tool_addition" | "tool_removal":
                        part = Block.of("system", place, block)
                        part.size += self._tool_size(body, block["tool"])
                        yield part
                    case _:
                        yield Block.of(role, place, block, [block])

    def _result(self, body: Json, place: int, block: Json) -> Block:
        content, error = block.get("content"), bool(block.get("is_error"))
        part = Block.of("tool", place, block, content, answers=str(block["tool_use_id"]), error=error)
        for inner in content if isinstance(content, list) else ():
            if inner["type"] == "tool_reference":
                part.size += self._tool_size(body, inner)
        return part

    def _tool_size(self, body: Json, reference: Json) -> int:
        """The provider writes a tool out where the history first calls for it."""
        name = reference.get("tool_name") or reference.get("name")
        tools = [tool for tool in body.get("tools") or () if tool.get("name") == name]
        tools += [reference["definition"]] if "definition" in reference else []
        return len(json.dumps(tools)) + self.tools_allowance(tools)

    def fitted(self, body: Json, cap: int) -> Json:
        budget = dig(body, "thinking", "budget_tokens")
        if budget is None or cap == body.get("max_tokens"):
            return {}
        if cap <= _FEWEST_THINKING:  # edits that clear thinking are refused when there is none
            return {"thinking": {"type": "disabled"}, "context_management": None}
        budget = max(_FEWEST_THINKING, min(budget, cap * 3 // 4))
        return {"thinking": body["thinking"] | {"budget_tokens": budget}}

    def add_words(self, history: list[Json], place: int, text: str) -> None:
        blocks = history[place]["content"]
        end = 1 + max(at for at, block in enumerate(blocks) if block["type"] == "tool_result")
        blocks.insert(end, {"type": "text", "text": text})

    def error(self, status: int, message: str, code: str = "") -> Json:
        kind = self._ERRORS.get(status, "invalid_request_error")
        details = {"details": {"error_code": code}} if code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def error_event(self, message: str) -> str:
        return f"event: error\n{super().error_event(message)}"


class Responses(Dialect):
    name = "responses"
    format = responses
    history = "input"
    caps = ("max_output_tokens",)
    fields = "instructions text client_metadata max_tool_calls"
    _CALL = (
        r"(function|custom_tool|local_shell|shell|apply_patch|tool_search|computer)(_call|(_call)?_output)"
    )

    def parts(self, body: Json) -> Iterator[Block]:
        for field in ("previous_response_id", "conversation", "prompt", "background"):
            if body.get(field):
                raise unbounded(f"state that the provider keeps ({field})", _STATE)
        if not isinstance(body.get("instructions") or "", str):
            raise Refused("instructions must be text")
        items = body["input"]
        for place, item in enumerate([{"role": "user", "content": items}] if type(items) is str else items):
            yield self._part(place, item)

    def has_tools(self, body: Json) -> bool:
        items = body["input"] if isinstance(body["input"], list) else []
        return any(each.get("tools") for each in (body, *items))

    def _part(self, place: int, item: Json) -> Block:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message":
            return Block.of(_ROLES[item["role"]], place, item, item["content"])
        if kind == "agent_message":  # from another of Codex's agents, and encrypted like reasoning
            encrypted = [block for block in item["content"] or () if block["type"] == "encrypted_content"]
            plain = [block for block in item["content"] or () if block["type"] != "encrypted_content"]
            return Block.of("user", place, item, plain, reasoning_id=digest(encrypted) if encrypted else "")
        if kind == "reasoning":
            return Block.of("assistant", place, item, reasoning_id=reasoning_id_of(item))
        if kind == "item_reference":
            raise unbounded("state that the provider keeps (item_reference)", _STATE)
        if kind == "configuration_update" and _only_effort_and_text(item):
            return Block.of("system", place, item)
        if kind == "additional_tools":
            part = Block.of("system", place, item)
        elif not re.fullmatch(self._CALL, kind):
            raise unbounded(f"an input item of the type {brief(kind, 40)}")
        elif kind.endswith("_call"):
            arguments = next(
                filter(None, map(item.get, ("arguments", "input", "action", "actions", "operation"))), ""
            )
            call = call_of(item.get("call_id"), item.get("name") or kind.removesuffix("_call"), arguments)
            return Block.of("assistant", place, item, call=call)
        else:
            output = dumps(item["output"]) if kind == "shell_call_output" else item.get("output")
            output = [output] if isinstance(output, dict) else output  # a screenshot
            part = Block.of("tool", place, item, output, answers=str(item.get("call_id") or ""))
        part.size += self.tools_allowance(item.get("tools"))
        return part

    def error_event(self, message: str) -> str:
        response = {"status": "failed", "output": [], "error": {"code": "server_error", "message": message}}
        # Codex reads the response's error, and the official client raises only at the event's own.
        event = {"type": "response.failed", "response": response} | self.error(502, message)
        return f"event: response.failed\ndata: {dumps(event)}\n\n"


class Chat(Dialect):
    name = "chat"
    format = chat
    caps = ("max_completion_tokens", "max_tokens")
    fields = "response_format n functions function_call"

    def parts(self, body: Json) -> Iterator[Block]:
        if others := set(body.get("modalities") or ()) - {"text"}:
            raise unbounded(f"output of the type {brief(', '.join(sorted(others)), 40)}")
        for place, message in enumerate(body["messages"]):
            if message.get("audio"):
                raise unbounded("audio")
            if message["role"] in ("tool", "function"):
                answers = str(message.get("tool_call_id" if message["role"] == "tool" else "name") or "")
                yield Block.of("tool", place, message, message.get("content"), answers=answers)
                continue
            role = _ROLES[message["role"]]
            said = {name: value for name, value in message.items() if name != "tool_calls"}
            yield Block.of(role, place, said, message.get("content"))
            for reasoning_id in _chat_reasoning_ids(message):
                yield Block.of(role, place, {}, reasoning_id=reasoning_id)
            for each in message.get("tool_calls") or ():
                named = each.get("function") or each["custom"]
                call = call_of(each.get("id"), named["name"], named.get("arguments", named.get("input")))
                yield Block.of(role, place, each, call=call)
            if named := message.get("function_call"):  # the older form, whose result names the function
                yield Block.of(
                    role, place, {}, call=call_of(named["name"], named["name"], named["arguments"])
                )

    def has_tools(self, body: Json) -> bool:
        return bool(body.get("tools") or body.get("functions"))

    def reasoning_ids(self, draft: Draft) -> list[str]:
        echo = draft.echo or {"fields": {}, "signatures": []}
        return _chat_reasoning_ids(
            echo["fields"] | {"tool_calls": [{"extra_content": s} for s in echo["signatures"]]}
        )

    def fitted(self, body: Json, cap: int) -> Json:
        options = (body.get("stream_options") or {}) | {"include_usage": True}
        return {"stream_options": options} if body.get("stream") else {}


class Embeddings(Dialect):
    name = "embeddings"
    format = embeddings
    history = "input"
    caps = ()
    fields = "dimensions encoding_format"

    def parts(self, body: Json) -> Iterator[Block]:
        """Each input is a text, or a list of tokens, whose JSON is longer than their count."""
        given = body["input"]
        one = isinstance(given, str) or all(type(token) is int for token in given)
        for place, each in enumerate([given] if one else given):
            if not (isinstance(each, str) or (isinstance(each, list) and all(type(n) is int for n in each))):
                raise unbounded("an input that is neither text nor tokens")
            yield Block.of("user", place, {"input": each}, each if isinstance(each, str) else None)


def _only_effort_and_text(update: Json) -> bool:
    return not update.get("tools") and set(update.get("reasoning") or ()) <= {"effort"}


def _chat_reasoning_ids(message: Json) -> list[str]:
    """OpenRouter's are in the message's details, and Gemini's are on its calls."""
    details = [each for each in message.get("reasoning_details") or () if isinstance(each, dict)]
    signatures = [
        dig(call, "extra_content", "google", "thought_signature") for call in message.get("tool_calls") or ()
    ]
    return [*filter(None, map(reasoning_id_of, details)), *(digest(each) for each in signatures if each)]


DIALECTS: dict[str, Dialect] = {each.name: each for each in (Messages(), Responses(), Chat(), Embeddings())}
