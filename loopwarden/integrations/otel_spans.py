"""A run's events as spans. A call's span is written when it ends, with the times of its events."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from loopwarden.agent import Setup
from loopwarden.budget import Spend
from loopwarden.journal import Entry
from loopwarden.journal import events as ev
from loopwarden.messages import Message, ToolCall, Usage
from loopwarden.text import cut, encodable

_LONGEST_CONTENT = 20_000
_PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai", "gemini": "gcp.gemini"}
Attributes = dict[str, Any]


@dataclass
class _ModelCall:
    began: float
    model: str
    hold: int
    amount: Spend
    uncertain: bool = True


_FINISHES = {"length": "length", "refused": "content_filter"}


class Spans:
    """For one session. A resumed run gets a new span, with the same conversation id."""

    def __init__(self, tracer: trace.Tracer, setup: Setup, content: bool) -> None:
        self._tracer, self._controller, self._content = tracer, setup.controller, content
        self._common: Attributes = {"gen_ai.conversation.id": self._controller.run_id}
        attributes: Attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "loopwarden.resumed": setup.resuming,
        }
        self.run = tracer.start_span(
            "invoke_agent", attributes=self._common | _named(setup.model) | attributes
        )
        self._calls: dict[str, _ModelCall] = {}
        """The model calls in flight, by key."""
        self._asked: dict[str, ToolCall] = {}
        self._began: dict[str, float] = {}
        self._unsent: defaultdict[str, list[Message]] = defaultdict(list)
        self._skew: float | None = None

    async def add(self, entry: Entry) -> None:
        if self._skew is None:  # a test's clock need not show the real time
            lag = time.time() - entry.at
            self._skew = lag if abs(lag) > 60 else 0
        at = entry.at + self._skew
        match event := entry.event:
            case ev.Started():
                self._unsent[""].append(Message("user", event.goal))
            case ev.Asked():
                self._unsent[event.key] = [Message("user", event.prompt)]
            case ev.Told():
                self._unsent[""].append(Message("user", event.text))
            case ev.Moved():
                self._mark("transition", at, state=event.to.value, step=entry.step)
            case ev.Held() if event.model and not event.child:
                self._calls[event.key] = _ModelCall(at, event.model, event.hold, event.amount)
            case ev.Spent():
                for call in self._calls.values():
                    if call.hold == event.hold:
                        call.amount, call.uncertain = event.amount, event.uncertain
            case ev.Replied():
                self._replied(event, at)
            case ev.Compacted():
                self._chat(at, _usage(event.usage) | {"loopwarden.purpose": "summary"})
            case ev.ModelFailed():
                self._chat(at, {"error.type": event.fault}, event.key)
            case ev.ToolStarted():
                self._began[event.call_id] = at
            case ev.ToolFinished():
                self._tool(event, at)
            case ev.GuardHit():
                evidence = {"evidence": event.evidence} if self._content else {}
                self._mark("guard", at, guard=event.guard, verdict=event.verdict, **evidence)
            case ev.Crossed():
                self._mark(
                    "threshold", at, action=event.action, spent=float(event.spent), cap=float(event.cap)
                )
            case ev.Waiting():
                self._mark("waiting", at, reason=event.reason.value)

    def end(self, failure: str | None) -> None:
        result = self._controller.result
        for key in [key for key, call in self._calls.items() if call.uncertain]:
            self._chat(time.time(), {"error.type": "interrupted"}, key)
        self.run.set_attributes(
            {
                "loopwarden.state": result.state.value,
                "loopwarden.stop_reason": str(result.stop_reason or ""),
                "loopwarden.steps": result.steps,
                "loopwarden.tool_calls": result.tool_calls,
                "loopwarden.tokens": result.tokens_used,
                "loopwarden.cost": float(result.cost),
                "loopwarden.cost_uncertain": float(result.cost_uncertain),
                "loopwarden.guards_hit": result.guards_hit,
            }
        )
        if failure or result.exit_status in (1, 3):
            self.run.set_attribute("error.type", failure or str(result.stop_reason))
            self.run.set_status(StatusCode.ERROR)
        self.run.end()

    def _replied(self, event: ev.Replied, at: float) -> None:
        unsent = self._unsent.pop(event.key, [])
        if not event.key:
            self._asked = {call.id: call for call in event.message.calls}
        usual = "tool_call" if event.message.calls else "stop"
        finish = usual if event.finish == "stop" else _FINISHES.get(event.finish, "error")
        attributes = _usage(event.usage) | {
            "gen_ai.request.max_tokens": event.output_cap,
            "gen_ai.response.finish_reasons": [finish],
        }
        if self._content:  # only the new input, or the trace would grow with the square of the run
            attributes["gen_ai.input.messages"] = _json([_message(each) for each in unsent])
            attributes["gen_ai.output.messages"] = _json(
                [_message(event.message) | {"finish_reason": finish}]
            )
        self._chat(at, attributes, event.key)

    def _chat(self, at: float, attributes: Attributes, key: str = "") -> None:
        if call := self._calls.pop(key, None):
            cost = float(call.amount.cost)
            uncertain = cost if call.uncertain else 0.0
            attributes |= {"loopwarden.cost": cost, "loopwarden.cost_uncertain": uncertain}
            attributes |= self._common | _named(call.model)
            self._child(
                "chat", attributes["gen_ai.request.model"], SpanKind.CLIENT, call.began, at, attributes
            )

    def _tool(self, event: ev.ToolFinished, at: float) -> None:
        attributes: Attributes = {
            "gen_ai.tool.name": encodable(event.name),
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": event.call_id,
            "loopwarden.cached": event.cached,
        }
        if event.error:
            attributes["error.type"] = "tool_error"
        if self._content:
            if not event.key:
                self._unsent[""].append(Message("tool", event.result, call_id=event.call_id))
            attributes["gen_ai.tool.call.result"] = cut(event.result, _LONGEST_CONTENT)
            if asked := self._asked.get(event.call_id):
                attributes["gen_ai.tool.call.arguments"] = _json(asked.arguments)
        began = self._began.pop(event.call_id, at)
        self._child("execute_tool", encodable(event.name), SpanKind.INTERNAL, began, at, attributes)

    def _child(
        self, operation: str, subject: str, kind: SpanKind, began: float, ended: float, attributes: Attributes
    ) -> None:
        attributes["gen_ai.operation.name"] = operation
        parent = trace.set_span_in_context(self.run)
        span = self._tracer.start_span(
            f"{operation} {subject}", parent, kind, attributes, None, _nanos(began)
        )
        if "error.type" in attributes:
            span.set_status(StatusCode.ERROR)
        span.end(_nanos(ended))

    def _mark(self, name: str, at: float, **fields: Any) -> None:
        attributes = {f"loopwarden.{key}": value for key, value in fields.items()}
        self.run.add_event(f"loopwarden.{name}", attributes, _nanos(at))


def _named(model: str) -> Attributes:
    provider, _, name = model.partition(":")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name or provider,
    }


def _usage(usage: Usage | None) -> Attributes:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,  # its name in older conventions
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
    }


def _message(message: Message) -> Attributes:
    text = cut(message.text, _LONGEST_CONTENT)
    parts: list[Attributes] = [{"type": "text", "content": text}] if text else []
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": text}]
    for call in message.calls:
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return encodable(json.dumps(value, ensure_ascii=False))


def _nanos(seconds: float) -> int:
    return int(seconds * 1e9)
