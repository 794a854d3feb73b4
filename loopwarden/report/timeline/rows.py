"""A run cut down to a row for each step, which is all that the page needs until a step is opened."""

from __future__ import annotations

import json
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from loopwarden.budget import Spend
from loopwarden.fsm import State
from loopwarden.journal import Entry, Store
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.journal.state import RunState
from loopwarden.journal.store import RUN_FOLD
from loopwarden.optimise.wording import rounded, show_gain
from loopwarden.report.timeline.steps import Assembler, ChildUse, Item, ModelUse, StoredStep, ToolUse
from loopwarden.summary import cause
from loopwarden.text import brief, counted
from loopwarden.workspace.record import Attempt

_LINE = 120
_FAILURES = {"check failed", "no score"}
_TRAIL_SPACING = 1.02  # closer points would be one on the chart
_SHOWN_OF_AN_ATTEMPT = ("passed", "score", "kept", "baseline", "best", "spread")


@dataclass
class Row:
    step: int
    seq: int
    """Of its first event."""
    last_seq: int = 0
    title: str = ""
    outcome: str = ""
    marks: list[str] = field(default_factory=list)
    guards: list[dict[str, Any]] = field(default_factory=list)
    attempt: dict[str, Any] | None = None
    baseline: dict[str, Any] | None = None
    """The version to beat, if it was measured in the same step as the attempt."""
    score: float | None = None
    """What a plain Controller's evaluator returned, if that is a number."""
    headline: str = ""
    """What the run had achieved, if the step changed that."""
    has_diff: bool = False
    cost: float = 0.0
    verdict: str = ""
    """Of a plain Controller's step. An agent's answer that is not done has a mark."""
    states: list[State] = field(default_factory=list)
    """Those that the run moved to."""
    pruned: bool = False
    """Its events have been pruned, so where the run stood is not known."""
    trail: list[dict[str, float]] = field(default_factory=list)
    """Where the run stood at some of an outside program's calls, since such a step can last all night."""

    # Where the run stood when the step ended. `spent` and `cap` are in the unit of its budget.
    at: float = 0.0
    elapsed: float = 0.0
    spent: float = 0.0
    uncertain: float = 0.0
    cap: float | None = None
    total_cost: float = 0.0
    total_uncertain: float = 0.0
    tokens: int = 0
    tool_calls: int = 0

    def mark(self, name: str) -> None:
        if name not in self.marks:
            self.marks.append(name)


class Timeline:
    """Follows one run. Its methods read the store, so call them on a thread."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self._policy = store.started(run_id).policy
        self._assembler = Assembler(store, run_id)
        self._row: Row | None = None
        self._state: State | None = State.IDLE
        self._seq, self._at, self._elapsed = 0, 0.0, 0.0
        self._spent, self._uncertain, self._cap = Spend(), Spend(), self._policy.cap
        self._whole_from = 0
        self.moves: Counter[tuple[State, State]] = Counter()

    @property
    def pruned(self) -> bool:
        return self._whole_from > 0

    def update(self, last_seq: int) -> list[Row]:
        """The rows that are new or changed since the last call. The run has at least `last_seq` events."""
        changed: list[Row] = []
        step, whole_from = self._assembler.step, self._whole_from
        for entry in self._store.events(self._run_id, after=self._seq):
            if changed and step.number != entry.step:
                self._finish(changed[-1], step)
            if entry.seq != self._seq + 1:
                if self._whole_from == whole_from:  # only notes lie between one gap and the next
                    self._catch_up(entry.seq)
                self._whole_from, self._state = entry.seq, None
            current = self._assembler.apply(entry)
            if not isinstance(entry.event, ev.Started | ev.Ended):
                if not self._row or self._row.step != entry.step:
                    self._row = Row(entry.step, entry.seq)
                if not changed or changed[-1] is not self._row:
                    changed.append(self._row)
                step = current
                self._apply(self._row, entry)
            self._seq, self._at = entry.seq, entry.at
        if changed:
            self._finish(changed[-1], step)
        if self._seq < last_seq:
            self._whole_from = last_seq + 1
        for row in changed:
            row.pruned = row.last_seq < self._whole_from
        return changed

    def _catch_up(self, seq: int) -> None:
        """The events before `seq` are pruned. What they came to is the run's total, less the later ones."""
        fold = RunState()
        last = self._store.replay(self._run_id, {RUN_FOLD: fold})
        self._spent, self._uncertain, self._cap = fold.spent, Spend(fold.uncertain), fold.cap
        kinds = [ev.Spent.kind, ev.Capped.kind, ev.Answered.kind]
        for entry in self._store.events(self._run_id, after=seq - 1, kinds=kinds):
            if entry.seq > last:
                break
            if isinstance(event := entry.event, ev.Spent):
                self._spent += (undone := _negated(event.amount))
                self._uncertain += Spend(undone.cost) if event.uncertain else Spend()
            elif not isinstance(event, ev.Answered) or event.budget:
                self._cap = None  # the one before the change is not on record

    def _apply(self, row: Row, entry: Entry) -> None:
        event = entry.event
        if not isinstance(event, ev.Resumed):  # so time spent parked is left out
            self._elapsed += max(0.0, entry.at - self._at)
        row.last_seq, row.at, row.elapsed = entry.seq, entry.at, round(self._elapsed, 4)
        if isinstance(event, ev.Moved):
            if self._state:
                self.moves[self._state, event.to] += 1
            self._state = event.to
            row.states.append(event.to)
        elif isinstance(event, ev.Spent):
            row.cost += float(event.amount.cost)  # only ever shown
            self._spent += event.amount
            if event.uncertain:
                self._uncertain += event.amount
                if event.amount.cost:
                    row.mark("uncertain")
        elif isinstance(event, ev.Replied) and event.conversation:
            if not row.trail or row.elapsed > row.trail[-1]["elapsed"] * _TRAIL_SPACING:
                spent, uncertain = self._in_its_unit()
                row.trail.append({"elapsed": row.elapsed, "spent": spent, "uncertain": uncertain})
        elif isinstance(event, ev.Headline):
            row.headline = event.text
        elif isinstance(event, ev.Capped):
            self._cap = event.cap
        elif isinstance(event, ev.Answered):
            self._cap = event.budget or self._cap

    def _finish(self, row: Row, step: StoredStep) -> None:
        spent, uncertain = self._spent, self._uncertain
        row.spent, row.uncertain = self._in_its_unit()
        row.total_cost, row.total_uncertain = float(spent.cost), float(uncertain.cost)
        row.tokens, row.tool_calls, row.cap = spent.tokens, spent.tool_calls, plain(self._cap)
        _describe(row, step)

    def _in_its_unit(self) -> tuple[float, float]:
        return float(self._spent.of(self._policy.unit)), float(self._uncertain.of(self._policy.unit))


def _negated(amount: Spend) -> Spend:
    return Spend(amount.cost.copy_negate(), -amount.tokens, -amount.calls, -amount.tool_calls)


def summary(use: ModelUse | ToolUse) -> tuple[str, str, bool]:
    """What was called, what came of it, and whether any of it failed."""
    tools = use.tools if isinstance(use, ModelUse) else [use]
    if isinstance(use, ModelUse) and not tools:
        if not use.reply:
            return "", brief(use.error, _LINE), bool(use.error)
        return "reply" if use.key else "answer", brief(use.reply.message.text, _LINE), False
    results = [each.finished for each in tools if each.finished]
    last = "" if not results else _cause(results[-1].result) if results[-1].error else results[-1].result
    return brief("  ".join(map(_call, tools)), _LINE), brief(last, _LINE), any(each.error for each in results)


def gain(attempt: Attempt) -> str:
    """An attempt's gain on the best version, in words. It is "" if there was nothing to compare."""
    size = show_gain(attempt)
    remark = ", too small to keep" if attempt.too_small else ""
    return size and f"gain {size}{remark}"


def _describe(row: Row, step: StoredStep) -> None:
    row.title, row.outcome, row.guards = "" if step.number else "start", "", []
    row.has_diff, row.attempt, row.baseline = step.has_diff, None, None
    # The calls of a callback or an outside program stand for the step only if it has none of its own.
    uses = [item for item in step.items if isinstance(item, ModelUse)]
    if uses and all(use.key for use in uses) and step.number:
        row.title, row.outcome, _ = summary(next((use for use in reversed(uses) if use.reply), uses[-1]))
        if len(uses) > 1:
            row.title, row.outcome = counted(len(uses), "model call"), row.outcome or row.title
    returned = (item for item in step.items if isinstance(item, ev.Finished) and item.value is not None)
    if result := next((item for item in returned if item.phase is not State.PLANNING), None):
        row.outcome = _value(result.value)
    for item in step.items:
        _add(row, item)


def _add(row: Row, item: Item) -> None:
    match item:
        case ModelUse() if not item.key and (item.reply or item.error):
            title, row.outcome, failed = summary(item)
            row.title = title or row.title
            if failed:
                row.mark("error")
            if item.reply and item.reply.finish == "length":
                row.mark("cut off")
            if any(use.finished and use.finished.cached for use in item.tools):
                row.mark("cached")
        case ToolUse() if not row.title:
            row.title, row.outcome, _ = summary(item)
        case ChildUse():
            row.mark("sub-agent")
        case ev.Finished(phase=State.PLANNING, value=value) if value is not None:
            row.title = _value(value)
        case ev.Finished(phase=State.EXECUTING, value=value) if value is not None:
            row.outcome = _value(value)
        case ev.Finished(phase=State.EVALUATING, value=int(value) | float(value)):
            row.score = float(value) if abs(value) <= sys.float_info.max else None
        case ev.Failed():
            row.outcome = brief(item.error, _LINE)
            row.mark("error")
        case ev.Evaluation():
            row.outcome = row.outcome or brief(item.feedback, _LINE)
            if row.attempt and (row.attempt["score"] is not None or _FAILURES.intersection(row.marks)):
                pass  # the attempt says it better, and a scored run is seldom done
            elif row.title != "answer":
                row.verdict = "done" if item.done else "not done"
            elif not item.done:
                row.mark("not done")
        case ev.GuardHit():
            row.guards.append(plain(item))
            row.mark(item.verdict)
        case ev.Crossed() if item.action != "continue":
            row.mark(item.action)
        case ev.Waiting() | ev.Stopping():
            row.outcome = (row.title and row.outcome) or brief(cause(item.reason, item.detail), _LINE)
        case ev.Answered():
            row.mark("approved" if item.approved else "denied")
        case ev.Said():
            row.mark("said")
        case ev.Compacted():
            row.mark("compacted")
        case Attempt():
            row.baseline = None if item.baseline else row.attempt
            row.attempt = _attempt(item)
            if item.passed is False:
                row.mark("check failed")
            elif row.attempt["cause"]:
                row.mark("no score")


def _attempt(attempt: Attempt) -> dict[str, Any]:
    """Only a version that may be the best one has the names of its tests."""
    tests = plain(attempt.tests)
    if tests and not (attempt.kept or attempt.baseline):
        tests = {key: tests[key] for key in ("passing", "total")}
    return {key: plain(getattr(attempt, key)) for key in _SHOWN_OF_AN_ATTEMPT} | {
        "rounded": None if attempt.score is None else float(rounded(attempt.score, attempt.spread)),
        "gain": gain(attempt),
        "tests": tests,
        "cause": _why_no_score(attempt),
    }


def _why_no_score(attempt: Attempt) -> str:
    """The end of what the score printed, if one was due and none came."""
    due = attempt.passed is None or (attempt.passed and attempt.best is not None)
    if attempt.score is not None or attempt.doubt or not due:
        return ""
    return brief(attempt.output.strip().rpartition("\n")[2], 2 * _LINE) or "It printed nothing."


def _value(value: object) -> str:
    return brief(value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False), _LINE)


def _cause(error: str) -> str:
    try:
        return str(json.loads(error)["message"])
    except (ValueError, TypeError, KeyError):  # it was cut, or is not in our form
        return error


def _call(use: ToolUse) -> str:
    values = (json.dumps(value, ensure_ascii=False) for value in use.arguments.values())
    return f"{use.name}({', '.join(brief(value, 60) for value in values)})"
