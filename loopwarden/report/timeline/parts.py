"""A step in words. The page draws each part, and `show` prints its `line`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any, TypeGuard

from loopwarden.amounts import ZERO, exactly, show_dollars
from loopwarden.fsm import State
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.optimise.wording import rounded, show_best_then, show_measured
from loopwarden.report.timeline.rows import gain, summary
from loopwarden.report.timeline.steps import ChildUse, HoldUse, Item, ModelUse, StoredStep, ToolUse
from loopwarden.summary import cause
from loopwarden.text import brief, counted
from loopwarden.workspace.judge.outcomes import check, tests
from loopwarden.workspace.record import Attempt
from loopwarden.workspace.tasks import board

_OWN_LOGIN = "own login"
"""The key of a call that stands for a whole run of a program, whose tokens and cost we cannot see."""
_UNFOLDED = 3
"""A step with more calls of callbacks or outside programs than this gives each one line, which opens."""


@dataclass
class Part:
    label: str
    text: str = ""
    name: str = ""
    """Of a tool, a guard or a reason. It is set as code, before `text`."""
    tag: str = ""
    blocks: Sequence[tuple[str, str]] = ()
    """Long texts, each after its heading, which may be empty."""
    bad: bool = False
    facts: Sequence[str] = ()
    steps: Sequence[int] = ()
    runs: Sequence[str] = ()
    """These and `steps` are links."""
    inside: list[Part] = field(default_factory=list)
    """What it opens to."""
    line: str = ""

    def to_dict(self) -> dict[str, Any]:
        """For the page, without what is empty."""
        shown = vars(self) | {"inside": [part.to_dict() for part in self.inside], "line": ""}
        return {name: value for name, value in shown.items() if value}


def describe(step: StoredStep) -> list[Part]:
    items = [item for last, item in pairwise([None, *step.items]) if item and not _repeats(item, last)]
    few_calls = sum(map(_is_keyed, items)) <= _UNFOLDED
    parts = [part for item in items for part in _parts(item)] if few_calls else _listed(items)
    if any(isinstance(item, Attempt) and item.score is not None for item in items):
        for part in parts:  # they retell the attempt, for the model
            part.line = "" if part.label in ("Lesson", "Verdict", "Fresh start") else part.line
    return _led_by_verdicts(parts, items) if step.scores_a_candidate else parts


def _led_by_verdicts(parts: list[Part], items: list[Item]) -> list[Part]:
    """An Optimiser's step in a few lines: its calls are only counted, and a verdict names its candidate."""
    candidate = next((each.idea for each in items if isinstance(each, Attempt) and each.idea), "")
    for part in parts:
        if part.label == "Attempt" and candidate:
            part.line += f": {candidate}"
        elif (
            part.label in ("Request", "Reply", "Result")
            or part.inside
            or (candidate and part.label == "Executing")
        ):
            part.line = ""
    models = [each for each in items if isinstance(each, ModelUse)]
    tools = [each for each in items if isinstance(each, ToolUse)]
    failed = sum(summary(each)[2] for each in items if isinstance(each, ModelUse | ToolUse))
    facts = _given(
        models and counted(len(models), "model call"),
        tools and counted(len(tools), "tool call"),
        failed and f"{failed:,} failed",
        models and f"charged {show_dollars(_cost(models))}",
    )
    return [Part("Calls", facts=facts, line=", ".join(facts)), *parts] if facts else parts


def _listed(items: list[Item]) -> list[Part]:
    conversations, parts, number = _conversations(items), [], 0
    for item in items:
        if not _is_keyed(item):
            parts += _parts(item)
            continue
        name, uses = (
            conversations.get(item.conversation, ("", [])) if isinstance(item, ModelUse) else ("", [])
        )
        if uses and item is uses[0]:
            parts.append(_conversation(name, uses))
        parts.append(_folded(item, number := number + 1, name if len(conversations) > 1 else ""))
    return parts


def _repeats(item: Item, last: Item | None) -> bool:
    """Whether it is an outcome that is only the reply before it, as a coding agent's is."""
    reply = last.reply if isinstance(last, ModelUse) else None
    return reply is not None and item == ev.Finished(State.EXECUTING, reply.message.text)


def _is_keyed(item: Item) -> TypeGuard[ModelUse | ToolUse]:
    if isinstance(item, ToolUse):
        return bool(item.finished and item.finished.key)
    return isinstance(item, ModelUse) and bool(item.key)


def _conversations(items: list[Item]) -> dict[str, tuple[str, list[ModelUse]]]:
    """The name and the calls of each conversation of an outside program. One call alone is none."""
    calls: dict[str, list[ModelUse]] = defaultdict(list)
    for item in items:
        if isinstance(item, ModelUse) and item.conversation:
            calls[item.conversation].append(item)
    longer = (key for key in calls if len(calls[key]) > 1)
    return {key: (f"conversation {number}", calls[key]) for number, key in enumerate(longer, 1)}


@exactly
def _cost(uses: list[ModelUse]) -> Decimal:
    return sum((use.spent.amount.cost for use in uses if use.spent), ZERO)


def _conversation(name: str, uses: list[ModelUse]) -> Part:
    models = dict.fromkeys(use.held.model for use in uses if use.held)
    facts = [*models, counted(len(uses), "call"), f"charged {show_dollars(_cost(uses))}"]
    began = brief(dict(uses[0].sent).get("prompt", ""), 200)
    line = ": ".join(_given(f"{name} ({', '.join(facts)})", began))
    return Part(name.capitalize(), began, facts=facts, line=line)


def _folded(use: ModelUse | ToolUse, number: int, conversation: str) -> Part:
    name, text, failed = summary(use)
    facts = _given(
        conversation, isinstance(use, ModelUse) and use.spent and show_dollars(use.spent.amount.cost)
    )
    outcome, tag = (f"failed: {text}", "error") if failed else (text, "")
    line = ": ".join(_given(conversation, " -> ".join(_given(name, outcome))))
    return Part(f"{number:,}", text, name, tag, facts=facts, inside=_parts(use), line=line)


def _parts(item: Item) -> list[Part]:
    if isinstance(item, ModelUse) and item.key == _OWN_LOGIN:
        return [replace(part, facts=()) for part in (*_request(item), *_reply(item))]
    if isinstance(item, ModelUse):
        return [*_request(item), *_reply(item), *(part for use in item.tools for part in _tool(use, item))]
    if isinstance(item, ToolUse):
        return _tool(item, None)
    part = _use(item) or _event(item)
    return [part] if part else []


def _request(use: ModelUse) -> list[Part]:
    if not use.held:
        return []
    amount = use.held.amount
    facts = _given(
        use.held.model,
        use.held.label == "summary" and "for a summary",
        f"held {show_dollars(amount.cost)} for up to {counted(amount.tokens, 'token')}",
        use.reply and f"output capped at {use.reply.output_cap:,}",
        not use.reply and _charged(use.spent),
    )
    prompt = dict(use.sent).get("prompt")
    return [Part("Request", blocks=use.sent, facts=facts, line=f"asked: {prompt}" if prompt else "")]


def _reply(use: ModelUse) -> list[Part]:
    if not use.reply:
        return [_error(use.error, tries=use.tries)] if use.error else []
    text, usage, finish = use.reply.message.text, use.reply.usage, use.reply.finish
    reasoning = usage and usage.reasoning
    flaw = {"stop": "", "length": "cut off", "refused": "withheld"}.get(finish, finish)
    facts = _given(
        _charged(use.spent),
        usage and f"{counted(usage.input, 'token')} in, {usage.output:,} out",
        usage and usage.cache_read and f"{usage.cache_read:,} read from cache",
        reasoning and f"{reasoning:,} of reasoning, not shown",
        flaw,
    )
    said = " ".join(_given(reasoning and f"(thought for {reasoning:,} tokens)", flaw and f"({flaw})", text))
    return [Part("Reply", blocks=_block(text), facts=facts, line=said and f"model: {said}")]


def _tool(use: ToolUse, asked_by: ModelUse | None) -> list[Part]:
    done, given = use.finished, [(name, _text(value)) for name, value in use.arguments.items()]
    call = Part("Call", use.problem, use.name, "cached" if done and done.cached else "", given)
    shown = f"{use.name}({brief(json.dumps(use.arguments, ensure_ascii=False))})"
    if not done:
        call.line = shown
        # An outside program brings the result with its next request, which may be in a later step.
        return [call] if asked_by and asked_by.key else [call, Part("Result", facts=["none yet"])]
    line = f"{shown} -> {'failed: ' if done.error else 'cached: ' if done.cached else ''}{done.result}"
    return [
        call,
        Part("Error" if done.error else "Result", blocks=[("", done.result)], bad=done.error, line=line),
    ]


def _use(item: Item) -> Part | None:
    match item:
        case ChildUse():
            facts = [counted(item.calls, "model call"), f"charged {show_dollars(item.cost)}"]
            line = f"sub-agent {', '.join(item.runs)}: {', '.join(facts)}"
            return Part("Sub-agent", runs=item.runs, facts=facts, line=line)
        case HoldUse(held=ev.Held() as held):
            return Part(
                "Hold",
                facts=_given(held.label, f"held {show_dollars(held.amount.cost)}", _charged(item.spent)),
            )
        case ev.Spent():
            return Part("Cost", facts=_given(item.label, _charged(item)))
        case ev.SpentOutside():
            facts = [item.model, f"spent {show_dollars(item.cost)}"]
            return Part("Outside the cap", facts=[f"run {item.run_id}", *facts])
        case Attempt():
            label, facts = "Baseline" if item.baseline else "Attempt", _attempt(item)
            line = f"{label.lower()}: {', '.join(facts)}"
            return Part(label, blocks=_block(item.output), facts=facts, line=line)
    return None


def _attempt(attempt: Attempt) -> list[str]:
    score = show_measured(attempt) if attempt.baseline else rounded(attempt.score, attempt.spread)
    return _given(
        attempt.passed is not None and f"check {check(attempt)}",
        tests(attempt) and f"{tests(attempt)} tests pass",
        attempt.score is not None and f"score {score}",
        gain(attempt),
        attempt.best_then is not None and f"against {show_best_then(attempt)}",
        attempt.measurements > 1 and f"measured {attempt.measurements:,} times",
        attempt.best is not None and f"best {rounded(attempt.best, attempt.spread)}",
        # With no score, all work stays, and there is nothing to say.
        not attempt.baseline and (attempt.score is not None and "kept" if attempt.kept else "not kept"),
    )


def _event(event: Item) -> Part | None:
    match event:
        case ev.Finished(value=value) if value is not None:
            return Part(event.phase.capitalize(), blocks=_block(value), line=f"{event.phase}: {value}")
        case ev.Failed():
            return _error(event.error, event.traceback)
        case ev.Evaluation(done=done, feedback=feedback):
            line = f"not done: {feedback}" if feedback and not done else ""
            return Part("Verdict", "Done" if done else "Not done", blocks=_block(feedback), line=line)
        case ev.GuardHit():
            line = f"guard {event.guard}, {event.verdict}: {event.evidence}"
            steps = event.steps if len(event.steps) > 1 else ()  # one alone is this one
            return Part("Guard", event.evidence, event.guard, event.verdict, steps=steps, line=line)
        case ev.Crossed():
            text = f"{_percent(event.spent, event.cap)}% of {event.shared_budget or 'the cap'} is spent"
            line = f"budget {event.action}: {event.spent:f} of {event.cap:f}"
            return Part("Budget", text, tag=event.action, line=line)
        case ev.Capped():
            text = "the cap was lifted" if event.cap is None else f"the cap was set to {event.cap:,f}"
            return Part("Budget", text, line=text)
        case ev.Waiting():
            line = f"waiting ({event.reason}): {event.detail}"
            return Part("Wait", cause(event.reason, event.detail), event.reason.replace("_", " "), line=line)
        case ev.ModelUp():
            return Part("Model", text := f"{event.model} answers again", line=text)
        case ev.Stopping():
            return Part("Stop", event.detail, event.reason.replace("_", " "))
        case ev.Answered():
            raised = "" if event.budget is None else f", with a new cap of {event.budget:,f}"
            text = ("approved" if event.approved else "denied") + raised
            return Part("Answer", text.capitalize(), line=text)
        case ev.Said():
            return Part("Said", blocks=_block(event.text), line=f"said: {event.text}")
        case ev.Reconfigured():
            model = "model" in event.changed and event.metadata.get("model")
            text = f"changed {', '.join(event.changed)}" + (f"; the model is {model}" if model else "")
            return Part("Settings", text, line=text)
        case ev.Learned():
            return Part("Lesson", blocks=_block(event.lesson), line=f"lesson: {event.lesson}")
        case ev.Compacted():
            kept = f"the last {counted(event.kept, 'message')}"
            line = f"compacted, keeping {kept}"
            return Part("Summary", blocks=_block(event.summary), facts=[f"kept {kept}"], line=line)
        case ev.Restarted():
            return Part("Fresh start", text := "the conversation starts afresh", line=text)
        case ev.Noted():
            return task_part(event) or Part("Note", name=event.name, blocks=_block(event.data))
    return None


def task_part(event: ev.Event) -> Part | None:
    """None unless it begins or ends a turn of a list's task."""
    if not isinstance(note := board.read(event), board.Began | board.Ended):
        return None
    title = brief(note.key.partition("\n")[0])
    state, why = (note.status, note.why) if isinstance(note, board.Ended) else ("began", "")
    line = f"task {state}: {title}" + (f" ({why})" if why else "")
    return Part("Task", title, tag=state, facts=_given(why), runs=[note.run_id], line=line)


def _error(error: str, traceback: str = "", tries: int = 1) -> Part:
    facts = _given(tries > 1 and f"the last of {tries:,} failed tries")
    line = f"{', '.join(['error', *facts])}: {error}"
    return Part("Error", blocks=_block(traceback or error), bad=True, facts=facts, line=line)


@exactly
def _percent(spent: Decimal, cap: Decimal) -> int:
    return int(100 * spent / cap) if cap else 100


def _charged(spent: ev.Spent | None) -> str:
    if not spent:
        return ""
    return f"charged {show_dollars(spent.amount.cost)}" + (", uncertain" if spent.uncertain else "")


def _block(value: object) -> list[tuple[str, str]]:
    return [] if value == "" else [("", _text(value))]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(plain(value), indent=2, ensure_ascii=False)


def _given(*facts: object) -> list[str]:
    return [str(fact) for fact in facts if fact]
