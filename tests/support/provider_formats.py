"""The test server's side of the three wire formats. See `tests.support.provider`."""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


class Invalid(Exception):
    """The request gets a 400."""


@dataclass
class Turn:
    role: str
    """One of user, assistant and tool."""
    text: str = ""
    calls: list = field(default_factory=list)
    """The `(id, name, arguments)` of each call."""
    call_id: str = ""
    reasoning: str = ""


@dataclass
class Output:
    number: int
    text: str
    calls: list
    thinking: int
    truncated: bool
    input: int
    output: int
    usage: Any
    read: int = 0
    written: int = 0

    @property
    def reasoning(self):
        return " hmm" * self.thinking

    def report(self, counted):
        return {"usage": counted if self.usage is True else self.usage} if self.usage is not False else {}


def _pieces(text):
    size = max(3, len(text) // 4)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        raise Invalid("the arguments of an earlier call are not JSON") from None


def _bindings(body):
    """What thinking is bound to at each message, and after the last: all before it but other thinking."""
    digest = zlib.crc32(ascii((_text(body.get("system")), body.get("tools"))).encode())
    for message in body["messages"]:
        yield digest
        for block in _blocks(message):
            if "thinking" not in block["type"]:
                digest = zlib.crc32(
                    json.dumps(block | {"cache_control": None}, sort_keys=True).encode(), digest
                )
    yield digest


def _blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Chat:
    path = "/chat/completions"
    overflow = (
        "This model's maximum context length is {window} tokens. However, you requested {tokens} tokens."
    )

    def error(self, status, message):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def parse(self, body):
        if "max_tokens" in body and "max_completion_tokens" in body:
            raise Invalid("max_tokens and max_completion_tokens cannot both be set")
        system, turns = "", []
        for message in body["messages"]:
            if message["role"] == "system":
                system += _text(message["content"])
                continue
            calls = [
                (call["id"], call["function"]["name"], _arguments(call["function"]["arguments"]))
                for call in message.get("tool_calls", ())
            ]
            if older := message.get("function_call"):
                turns.append(Turn("assistant", f"{older['name']}({older['arguments']})"))
                continue
            rest = message.get("tool_call_id", ""), message.get("reasoning_content", "")
            turns.append(Turn(message["role"], _text(message.get("content")), calls, *rest))
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        return system, turns, tools, body.get("max_tokens") or body.get("max_completion_tokens")

    def reply(self, out, request):
        message = {"role": "assistant", "content": out.text or None}
        if out.thinking:
            message["reasoning_content"] = out.reasoning
        if out.calls:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in out.calls
            ]
        reason = "length" if out.truncated else "tool_calls" if out.calls else "stop"
        usage = {
            "prompt_tokens": out.input,
            "completion_tokens": out.output,
            "total_tokens": out.input + out.output,
            "completion_tokens_details": {"reasoning_tokens": out.thinking},
        }
        if out.read or out.written:
            usage["prompt_tokens_details"] = {"cached_tokens": out.read, "cache_write_tokens": out.written}
        head = {
            "id": f"chatcmpl-{out.number}",
            "object": "chat.completion",
            "created": 1,
            "model": request["model"],
        }
        if out.calls and "functions" in request:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        choices = [
            {"index": n, "message": message, "finish_reason": reason} for n in range(request.get("n") or 1)
        ]
        return head | {"choices": choices} | out.report(usage)

    def events(self, out, request):
        whole = self.reply(out, request)
        head = {name: whole[name] for name in ("id", "created", "model")} | {
            "object": "chat.completion.chunk"
        }
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": piece} for piece in _pieces(out.reasoning)]
        deltas += [{"content": piece} for piece in _pieces(out.text)]
        for index, (id, name, arguments) in enumerate(out.calls):
            opening = {
                "index": index,
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            rest = [{"index": index, "function": {"arguments": piece}} for piece in _pieces(arguments)]
            deltas += [{"tool_calls": [call]} for call in (opening, *rest)]
        if "functions" in request:
            deltas = [
                {"function_call": d["tool_calls"][0]["function"]} if "tool_calls" in d else d for d in deltas
            ]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]})
        events = [
            head | {"choices": [choice | {"index": n}]}
            for choice in choices
            for n in range(len(whole["choices"]))
        ]
        if "usage" in whole and request.get("stream_options", {}).get("include_usage"):
            events.append(head | {"choices": [], "usage": whole["usage"]})
        return [*events, "[DONE]"]


class Responses:
    path = "/responses"
    overflow = "Your input exceeds the context window of this model."
    error = Chat.error

    def parse(self, body):
        system, turns, tools = body.get("instructions", ""), [], list(body.get("tools", ()))
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        for item in items:
            kind = item.get("type", "message")
            if kind == "additional_tools":
                tools += item["tools"]
                continue
            if kind == "configuration_update":
                continue
            if item.get("role") in ("system", "developer"):
                system += _text(item["content"])
                continue
            if kind in ("function_call_output", "custom_tool_call_output"):
                turns.append(Turn("tool", _text(item["output"]), call_id=item["call_id"]))
                continue
            if item.get("role") == "user":
                turns.append(Turn("user", _text(item["content"])))
                continue
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant"))
            if kind == "function_call":
                turns[-1].calls.append((item["call_id"], item["name"], _arguments(item["arguments"])))
            elif kind == "custom_tool_call":
                turns[-1].calls.append((item["call_id"], item["name"], item["input"]))
            elif kind == "reasoning":
                turns[-1].reasoning += item["encrypted_content"]
            else:
                turns[-1].text += _text(item["content"])
        names = [each["name"] for tool in tools for each in tool.get("tools", [tool])]  # a namespace has many
        return system, turns, names, body.get("max_output_tokens")

    def reply(self, out, request):
        status, items = "incomplete" if out.truncated else "completed", []
        if out.thinking:
            secret = "reasoning.encrypted_content" in request.get("include", ())
            item = {"type": "reasoning", "id": f"rs_{out.number}", "summary": []}
            items.append(item | {"encrypted_content": out.reasoning if secret else None})
        if out.text:
            content = [{"type": "output_text", "text": out.text, "annotations": []}]
            item = {"type": "message", "id": f"msg_{out.number}", "role": "assistant", "status": status}
            items.append(item | {"content": content})
        for id, name, arguments in out.calls:
            item = {"type": "function_call", "id": f"fc_{id}", "status": status}
            namespace, _, name = name.rpartition(".")
            item |= {"namespace": namespace} if namespace else {}
            items.append(item | {"call_id": id, "name": name, "arguments": arguments})
        usage = {
            "input_tokens": out.input,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": out.output,
            "output_tokens_details": {"reasoning_tokens": out.thinking},
            "total_tokens": out.input + out.output,
        }
        return {
            "id": f"resp_{out.number}",
            "object": "response",
            "created_at": 1,
            "model": request["model"],
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if out.truncated else None,
            "output": items,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        } | out.report(usage)

    def events(self, out, request):
        whole = self.reply(out, request)
        events = [("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}})]
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            blank = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
            events.append(("output_item.added", {"output_index": index, "item": item | blank}))
            if item["type"] == "message":
                at["content_index"] = 0
                events.append(("content_part.added", at | {"part": item["content"][0] | {"text": ""}}))
                events += [
                    ("output_text.delta", at | {"delta": p, "logprobs": []}) for p in _pieces(out.text)
                ]
            for piece in _pieces(item.get("arguments", "")):
                events.append(("function_call_arguments.delta", at | {"delta": piece}))
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((whole["status"], {"response": whole}))
        return [
            {"type": f"response.{kind}", "sequence_number": n} | rest for n, (kind, rest) in enumerate(events)
        ]


class Messages:
    path = "/messages"
    overflow = "prompt is too long: {tokens} tokens > {window} maximum"

    def error(self, status, message):
        kind = {429: "rate_limit_error", 529: "overloaded_error", 500: "api_error"}.get(status)
        return {"type": "error", "error": {"type": kind or "invalid_request_error", "message": message}}

    def parse(self, body):
        if "max_tokens" not in body:
            raise Invalid("max_tokens: Field required")
        budget = body.get("thinking", {}).get("budget_tokens")
        if budget is not None and not 1024 <= budget < body["max_tokens"]:
            raise Invalid("thinking.budget_tokens must be at least 1024 and less than max_tokens")
        turns = []
        for message, binding in zip(body["messages"], _bindings(body), strict=False):
            if message["role"] == "system":
                continue
            if message["role"] == "assistant":
                turns.append(Turn("assistant"))
            for block in _blocks(message):
                if block["type"] == "text" and not block["text"].strip():
                    raise Invalid("text content blocks must contain non-whitespace text")
                if block["type"] == "tool_result":
                    turns.append(Turn("tool", _text(block.get("content")), call_id=block["tool_use_id"]))
                elif message["role"] == "user":
                    turns.append(Turn("user", _text([block])))
                elif block["type"] == "tool_use":
                    turns[-1].calls.append((block["id"], block["name"], block["input"]))
                elif block["type"] == "thinking":
                    signature, _, bound_to = block["signature"].partition("@")
                    if signature != f"signed-{len(block['thinking'])}":
                        raise Invalid("Invalid `signature` in `thinking` block")
                    if bound_to not in ("", str(binding)):  # a scripted body is bound to nothing
                        raise Invalid(
                            "Invalid `thinking` block. The block is bound to a different conversation"
                        )
                    turns[-1].reasoning += block["thinking"]
                else:
                    turns[-1].text += block.get("text", "")
        tools = [tool["name"] for tool in body.get("tools", ())]
        return _text(body.get("system")), turns, tools, body["max_tokens"]

    def reply(self, out, request):
        blocks = []
        if out.thinking:
            signature = f"signed-{len(out.reasoning)}"
            if request["model"].startswith("claude"):
                signature += f"@{[*_bindings(request)][-1]}"
            blocks.append({"type": "thinking", "thinking": out.reasoning, "signature": signature})
        if out.text:
            blocks.append({"type": "text", "text": out.text})
        for id, name, arguments in out.calls:
            with suppress(ValueError):  # arguments that are broken on purpose go as a string
                arguments = {} if out.truncated else json.loads(arguments)
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments})
        usage = {
            "input_tokens": out.input - out.read - out.written,
            "cache_read_input_tokens": out.read,
            "cache_creation_input_tokens": out.written,
            "output_tokens": out.output,
            "output_tokens_details": {"thinking_tokens": out.thinking},
        }
        return {
            "id": f"msg_{out.number}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": blocks,
            "stop_reason": "max_tokens" if out.truncated else "tool_use" if out.calls else "end_turn",
            "stop_sequence": None,
        } | out.report(usage)

    def events(self, out, request):
        whole, written = self.reply(out, request), iter(arguments for _, _, arguments in out.calls)
        start = whole | {"content": [], "stop_reason": None}
        if out.usage is True:
            start["usage"] = whole["usage"] | {"output_tokens": 1, "output_tokens_details": None}
        events = [{"type": "message_start", "message": start}, {"type": "ping"}]
        for index, block in enumerate(whole["content"]):
            if block["type"] == "tool_use":
                blank = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in _pieces(next(written))]
            else:
                blank = {name: "" for name in block if name != "type"}
                kind = block["type"]
                deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _pieces(block[kind])]
                if kind == "thinking":
                    deltas.append({"type": "signature_delta", "signature": block["signature"]})
            events.append({"type": "content_block_start", "index": index, "content_block": block | blank})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        last = {
            "type": "message_delta",
            "delta": {"stop_reason": whole["stop_reason"], "stop_sequence": None},
        }
        counted = {"output_tokens": out.output, "output_tokens_details": {"thinking_tokens": out.thinking}}
        return [*events, last | out.report(counted), {"type": "message_stop"}]


FORMATS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}
