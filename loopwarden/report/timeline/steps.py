"""Which events belong together: a request with its reply and charge, a call with its result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from loopwarden.agent.conversation import SUMMARY_PART
from loopwarden.amounts import MONEY, ZERO
from loopwarden.errors import UnknownRun
from loopwarden.journal import Entry, Store
from loopwarden.journal import events as ev
from loopwarden.optimise import search
from loopwarden.text import counted
from loopwarden.workspace import record

Sent = list[tuple[str, str]]
"""Messages, each as its speaker and its text."""


@dataclass(slots=True)
class ToolUse:
    name: str
    arguments: dict[str, Any]
    problem: str = ""
    finished: ev.ToolFinished | None = None


@dataclass(slots=True)
class HoldUse:
    held: ev.Held | None = None
    spent: ev.Spent | None = None


@dataclass(slots=True)
class ModelUse(HoldUse):
    """One attempt at a model call, with the tool calls that its reply asked for."""

    key: str = ""
    conversation: str = ""
    sent: Sent = field(default_factory=list)
    reply: ev.Replied | None = None
    error: str = ""
    tries: int = 1
    """How often the model failed in a row. `error` is then the last, and `spent` the sum."""
    tools: list[ToolUse] = field(default_factory=list)


@dataclass(slots=True)
class ChildUse:
    """What a run below this one, with any below it, spent in the step."""

    runs: list[str]
    """More than one only in format 1, whose holds do not say whose they are."""
    calls: int = 0
    cost: Decimal = ZERO


Item = ModelUse | ToolUse | HoldUse | ChildUse | record.Attempt | ev.Event


@dataclass(slots=True)
class StoredStep:
    number: int
    seq: int
    """Of its first event."""
    last_seq: int = 0
    items: list[Item] = field(default_factory=list)
    has_diff: bool = False
    scores_a_candidate: bool = False
    """An Optimiser does, often with a call for each example."""


class Assembler:
    """Takes a run's events in order. It keeps only the step that it is in."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self._unanswered: Sent = []
        self._below: dict[str, str] = {}
        self._begin(StoredStep(-1, 0), 0)

    def _begin(self, step: StoredStep, at: float) -> None:
        self.step, self._since = step, at
        self._asked: dict[str, ev.Asked] = {}
        self._holds: dict[int, HoldUse | ChildUse] = {}
        self._calls: dict[str, ModelUse] = {}
        self._tools: dict[tuple[str, str], ToolUse] = {}
        self._running: set[str] = set()
        self._children: dict[str, ChildUse] = {}

    def apply(self, entry: Entry) -> StoredStep:
        """Returns the step that the event is in."""
        if entry.step != self.step.number:
            self._begin(StoredStep(entry.step, entry.seq), entry.at)
        self.step.last_seq, event = entry.seq, entry.event
        if type(event) not in _SILENT:
            self._add(event, entry.at)
            self._unanswered += _messages(event)
        return self.step

    def _add(self, event: ev.Event, at: float) -> None:
        items = self.step.items
        match event:
            case ev.Held():
                self._holds[event.hold] = self._hold(event, at)
            case ev.Spent():
                self._charge(event)
            case ev.Replied():
                self._reply(event)
            case ev.ToolStarted():
                self._running.add(event.call_id)
            case ev.ToolFinished():
                self._result(event)
            case ev.Asked():
                self._asked[event.key] = event
            case ev.ModelFailed():
                self._failure(event)
            case ev.Noted():
                self._note(event)
            case ev.Waiting() | ev.Stopping() if items and _is_remark(event, items[-1]):
                items[-1] = event
            case _:
                items.append(event)

    def _hold(self, held: ev.Held, at: float) -> HoldUse | ChildUse:
        # Format 1 names no model and no child. There, a call made while a tool runs is a sub-agent's.
        unnamed = not held.model and held.label in ("plan", "summary") and held.amount.calls
        if held.child or (unnamed and self._running):
            return self._child(held, at)
        use = HoldUse(held)
        if held.model or unnamed:
            use = self._calls[held.key] = ModelUse(held, key=held.key)
            if asked := self._asked.pop(held.key, None):  # a retry does not repeat it
                use.conversation = asked.conversation
                use.sent = [each for each in (("system", asked.system), ("prompt", asked.prompt)) if each[1]]
            elif not held.key and held.label != "summary":
                use.sent, self._unanswered = self._unanswered, []
        self.step.items.append(use)
        return use

    def _child(self, held: ev.Held, at: float) -> ChildUse:
        run_id = held.child and self._direct_child(held.child)
        if run_id not in self._children:
            self._children[run_id] = ChildUse([run_id])
            self.step.items.append(self._children[run_id])
        use = self._children[run_id]
        if not run_id:  # those made in this step, or else the last one before it, which has been resumed
            made = [run for run in self._store.runs(parent=self._run_id, limit=None) if run.created <= at]
            new = [run for run in made if run.created >= self._since] or made[:1]
            use.runs = [run.run_id for run in reversed(new)]
        use.calls += held.amount.calls
        return use

    def _direct_child(self, run_id: str) -> str:
        """Our child that this run is, or is below."""
        if run_id not in self._below:
            try:
                parent = self._store.run(run_id).parent
            except UnknownRun:  # it keeps no record, or keeps it elsewhere
                parent = None
            self._below[run_id] = self._direct_child(parent) if parent and parent != self._run_id else run_id
        return self._below[run_id]

    def _charge(self, spent: ev.Spent) -> None:
        use = self._holds.pop(spent.hold or 0, None)
        if isinstance(use, ChildUse):
            use.cost = MONEY.add(use.cost, spent.amount.cost)
        elif use:
            use.spent = spent
            if isinstance(use, ModelUse):  # of calls made side by side, the next reply is this one's
                self._calls[use.key] = use
        elif spent.amount.cost:
            self.step.items.append(spent)

    def _call(self, key: str) -> ModelUse:
        """The call that has just ended. Its hold may be in an earlier step, or have been pruned."""
        if key not in self._calls:
            self._calls[key] = ModelUse(key=key)
            self.step.items.append(self._calls[key])
        return self._calls.pop(key)

    def _failure(self, failed: ev.ModelFailed) -> None:
        """A night's retries become one item, without the waits between them."""
        use, items = self._call(failed.key), self.step.items
        use.error = failed.error
        at = next((at for at in range(len(items) - 2, -1, -1) if not _is_between_tries(items[at])), -1)
        first = items[at]
        if items[-1] is use and isinstance(first, ModelUse) and _is_retry(use, first):
            first.error, first.tries, first.spent = use.error, first.tries + 1, _sum(first.spent, use.spent)
            del items[at + 1 :]

    def _reply(self, reply: ev.Replied) -> None:
        use = self._call(reply.key)
        use.reply, use.conversation = reply, reply.conversation
        if not reply.key:
            self._unanswered = []
        for call in reply.message.calls:
            use.tools.append(ToolUse(call.name, call.arguments, call.problem or ""))
            self._tools[reply.conversation, call.id] = use.tools[-1]

    def _result(self, finished: ev.ToolFinished) -> None:
        self._running.discard(finished.call_id)
        if use := self._tools.pop((finished.conversation, finished.call_id), None):
            use.finished = finished
        else:
            self.step.items.append(ToolUse(finished.name, finished.arguments, finished=finished))

    def _note(self, event: ev.Noted) -> None:
        """Our own bookkeeping is left out: the diffs, the summary and the report put it better."""
        note, step = record.read(event) or search.read(event), self.step
        step.scores_a_candidate |= isinstance(note, search.Opened | search.Candidate)
        if (note is None and not event.name.startswith(_OUR_NOTES)) or isinstance(note, record.Attempt):
            step.items.append(note or event)
        if isinstance(note, record.Attempt) or (
            isinstance(note, record.Changed) and note.by in ("model", "unknown")
        ):
            step.has_diff = step.number > 0


def read_steps(store: Store, run_id: str, first: int = 0, last: int | None = None) -> Iterator[StoredStep]:
    # A step's request is made up in the step before it.
    assembler, step = Assembler(store, run_id), None
    for entry in store.events(run_id, from_step=first - 1):
        if last is not None and entry.step > last:
            break
        if step and step.number != entry.step:
            yield step
        current = assembler.apply(entry)
        step = current if current.number >= first else None
    if step:
        yield step


_OUR_NOTES = (SUMMARY_PART, "gateway.", "program_conversation", "task_heard", "task_starts_", "tasks_")
_SILENT = {ev.Moved, ev.Began, ev.Yielded, ev.Offered, ev.Headline, ev.Resumed, ev.Ended}
_SILENT |= {ev.Tightened, ev.ToolPaid, ev.ChildStarted, ev.SleepAsked}


def _is_remark(event: ev.Waiting | ev.Stopping, last: Item) -> bool:
    """Whether it only adds words to the event before it."""
    return (
        isinstance(last, type(event)) and last.reason is event.reason and event.detail.startswith(last.detail)
    )


def _is_between_tries(item: Item) -> bool:
    return isinstance(item, ev.ModelDown) or (isinstance(item, ev.Waiting) and item.until is not None)


def _is_retry(use: ModelUse, first: ModelUse) -> bool:
    same_model = first.held and use.held and first.held.model == use.held.model
    return bool(first is not use and first.error and first.key == use.key and same_model)


def _sum(one: ev.Spent | None, other: ev.Spent | None) -> ev.Spent | None:
    if not (one and other):
        return one or other
    return ev.Spent(one.amount + other.amount, uncertain=one.uncertain or other.uncertain)


def _messages(event: ev.Event) -> Sent:
    """What the event adds to an agent's conversation."""
    match event:
        case ev.ToolFinished() if not event.key:
            return [(f"result of {event.name}", event.result)]
        case ev.Told():
            return [(event.source, event.text)]
        case ev.Said():
            return [("user", event.text)]
        case ev.Started():
            return [("goal", event.goal)]
        case ev.Inherited():
            return [("history", f"{counted(len(event.messages), 'message')} from run {event.source}")]
        case ev.Compacted():
            return [("summary", event.summary)]
        case ev.Restarted():
            return [("fresh start", event.text)]
    return []
