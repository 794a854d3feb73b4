"""What a resumed run's gateway must know. All else is rebuilt from the history that each request carries."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from loopwarden.gateway.bounds import Counted
from loopwarden.journal import events as ev

T = TypeVar("T")

_ADDITION = "gateway.addition"
_REASONING_IDS = "seals"  # as every reply on record has them
_MOST_REMEMBERED = 8192
_MOST_COUNTS = 256


def addition(after: str, text: str) -> ev.Noted:
    """Words for the model, to follow the tool result named `after` in this request and every later one."""
    return ev.Noted(_ADDITION, {"after": after, "text": text})


def echo(
    model: str, mark: str, reasoning_ids: list[str], thread: str, counted: Counted | None
) -> dict[str, Any]:
    """A reply's private data. The program keeps the reasoning, and we keep what `apply` needs."""
    count = {"thread": thread, "counted": asdict(counted)} if counted else {}
    return {"model": model, "mark": mark, _REASONING_IDS: reasoning_ids} | count


@dataclass
class GatewayState:
    requests: int = 0
    models: list[str] = field(default_factory=list)
    """Those that have answered."""
    added: dict[str, str] = field(default_factory=dict)
    """Nudges and people's words, by the tool result that each follows."""
    reasoning_tokens: dict[str, int] = field(default_factory=dict)
    """The most tokens behind each piece of encrypted reasoning, by its id."""
    counts: dict[str, Counted] = field(default_factory=dict)
    """The latest of each thread: the requests of one conversation that share a model and an opening."""
    marks: dict[str, str] = field(default_factory=dict)
    """The conversation of each recent reply."""
    results: dict[str, bool] = field(default_factory=dict)
    """The keys of the recent tool results."""

    def apply(self, entry: ev.Entry) -> None:
        match event := entry.event:
            case ev.Asked() if event.conversation:
                self.requests += 1
            case ev.Replied() if event.conversation:
                self.note(event)
            case ev.ToolFinished() if event.conversation:
                remember(self.results, event.key, True)
            case ev.Noted(name, {"after": str(after), "text": str(text)}) if name == _ADDITION:
                self.added[after] = f"{self.added[after]}\n\n{text}" if after in self.added else text

    def note(self, event: ev.Replied) -> None:
        echo = event.message.echo
        if echo["model"] not in self.models:
            self.models.append(echo["model"])
        remember(self.marks, echo["mark"], event.conversation)
        reasoning = event.usage.reasoning or event.usage.output if event.usage else event.output_cap
        for reasoning_id in echo[_REASONING_IDS]:
            remember(self.reasoning_tokens, reasoning_id, reasoning)
        if "counted" in echo:
            remember(self.counts, echo["thread"], Counted(**echo["counted"]), _MOST_COUNTS)


def remember(memory: dict[str, T], key: str, value: T, most: int = _MOST_REMEMBERED) -> T:
    """Keep `value` as the newest entry, and forget the oldest if there are too many."""
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > most:
        del memory[next(iter(memory))]
    return value
