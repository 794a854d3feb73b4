"""All that an agent knows about its run, as a fold over the run's events."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import takewhile
from typing import Any

from loopwarden.agent.briefing import Briefing, since_said
from loopwarden.amounts import MONEY, ZERO
from loopwarden.controller.tool_run import UNKNOWN
from loopwarden.guards import ANSWER, REPLAYED, call_key
from loopwarden.guards.runner import Observation
from loopwarden.journal import Entry
from loopwarden.journal import events as ev
from loopwarden.messages import FINISHES, Message, ToolCall
from loopwarden.models.pricing.input_bound import InputBound
from loopwarden.models.pricing.token_bounds import carried, message_size
from loopwarden.text import cut
from loopwarden.tools.running import Outcome, failure

FOLD = "conversation"
SUMMARY_PART = "summary_part"
_LONGEST_OBSERVED = 50_000
_LONGEST_FROM_USER = 100_000
_FAILING_CALLS = 100


@dataclass
class Conversation(InputBound, Briefing):
    longest_result: int = 20_000
    cache_window: int = 10

    goal: str = ""
    messages: list[Message] = field(default_factory=list)
    inherited: bool = False
    owed: list[ev.Told] = field(default_factory=list)
    """What Improving has yet to tell the model."""

    unread: bool = False
    """The user has said something since the latest reply."""
    held_back: list[str] = field(default_factory=list)
    """What the user said while calls were pending, since nothing may come between those and their results."""

    # The latest reply, and its calls.
    reply: ev.Replied | None = None
    reply_step: int = 0
    calls: tuple[ToolCall, ...] = ()
    started: dict[str, int] = field(default_factory=dict)
    finished: dict[str, ev.ToolFinished] = field(default_factory=dict)

    # Trouble in a row.
    blanks: int = 0
    compactions: int = 0

    # For the guards.
    observations: list[Observation] = field(default_factory=list)
    observed: int = 0
    calls_made: int = 0
    cache: dict[str, tuple[int, str]] = field(default_factory=dict)
    failing: dict[str, tuple[int, str]] = field(default_factory=dict)

    # The calls since the messages were last rewritten, for compacting by cost.
    replies: int = 0
    cost: Decimal = ZERO
    output_tokens: int = 0
    last_charge: Decimal = ZERO
    """A call is settled just before its reply is recorded."""

    # The finished parts of a summary that is under way, and how much of the transcript they cover.
    notes: list[str] = field(default_factory=list)
    noted_to: int = 0

    @property
    def answer(self) -> str | None:
        """The latest reply's text, if it is a whole one with no calls."""
        return None if self.reply is None or self.calls or self.blanks else self.reply.message.text

    @property
    def pending(self) -> list[ToolCall]:
        return [call for call in self.calls if call.id not in self.finished]

    def unanswered(self) -> list[tuple[ToolCall, Outcome]]:
        """The pending calls, each with the result that it gets if the run ends now."""
        unrun = failure("not_run", "the run ended before this call")
        return [(call, UNKNOWN if call.id in self.started else unrun) for call in self.pending]

    def cached(self, call: ToolCall) -> str | None:
        made, result = self.cache.get(call_key(call.name, call.arguments), (0, None))
        return result if self.calls_made - made < self.cache_window else None

    def failures(self, call: ToolCall) -> int:
        return self.failing.get(call_key(call.name, call.arguments), (0, ""))[0] if self.failing else 0

    def opening(self, summary: str, heading: str = "Summary of the work so far:\n") -> Message:
        """The message that stands for all that compaction or a restart drops."""
        parts = [self.goal, *map(since_said, self.guidance), self.lessons_so_far, heading + summary]
        return Message("user", "\n\n".join(filter(None, parts)))

    def framed(self, frame: int) -> list[Message]:
        """The messages to send under this system text and tools.

        The provider rejects reasoning that was written with other tools or another system text.
        """
        if self.reply is None or self.reply.frame == frame:
            return self.messages
        return list(map(_stale, self.messages))

    def apply(self, entry: Entry) -> None:
        if type(event := entry.event) in (ev.Moved, ev.Held):  # half of all events
            return
        match event:
            case ev.Spent():
                self.last_charge = event.amount.cost
            case ev.Replied(key=""):  # one with a key is a callback's own call
                self._replied(event, entry.step)
            case ev.ToolStarted(key=""):
                self.started[event.call_id] = self.started.get(event.call_id, 0) + 1
            case ev.ToolFinished(key=""):
                self._finished(event, entry.step)
            case ev.Evaluation(done=False) if self.answer is not None:
                self.owed.append(
                    ev.Told(f"That is not done yet. {event.feedback or 'Keep going.'}", "feedback")
                )
                self._observe(Observation(entry.step, ANSWER, {"answer": self.answer}, event.feedback, False))
            case ev.GuardHit(verdict="nudge"):
                self.owed = [told for told in self.owed if told.source != "nudge"]
                self.owed.append(ev.Told(f"{event.evidence} Change your approach, or finish.", "nudge"))
            case ev.Told():
                self._told(event)
            case ev.Said():
                self.unread = True
                self.held_back.append(event.text)
                self._pass_on()
            case ev.Learned():
                self.remember(event)
            case ev.Noted(name, {"end": int(end), "text": str(text)}) if name == SUMMARY_PART:
                self.notes, self.noted_to = [*self.notes, text], end
            case ev.Compacted():
                self.compactions += 1
                self._rewrite(self.opening(event.summary), self.messages[len(self.messages) - event.kept :])
            case ev.Restarted():
                unread = takewhile(lambda message: message.role == "user", self.messages[:0:-1])
                self._rewrite(self.opening(event.text, heading=""), list(unread)[::-1])
            case ev.Inherited():
                self.inherited = True
                self.remember(event)
                self._rewrite(event.messages[0], list(event.messages[1:]))
            case ev.Started():
                self.goal = event.goal
                self._append(Message("user", event.goal))

    def _append(self, message: Message) -> None:
        self.messages.append(message)
        self.grow(message_size(message), message.images)

    def _rewrite(self, first: Message, rest: list[Message]) -> None:
        self.messages, self.replies, self.cost, self.output_tokens = [], 0, ZERO, 0
        self.notes, self.noted_to = [], 0
        self.restart()
        for message in (first, *rest):
            self._append(_stale(message))

    def _replied(self, event: ev.Replied, step: int) -> None:
        message, usage = event.message, event.usage
        whole = event.finish == "stop" and bool(message.calls or message.text.strip())
        self.messages = self.framed(event.frame)
        self.reply, self.reply_step, self.calls = event, step, message.calls if whole else ()
        self.started, self.finished = {}, {}
        self.compactions, self.unread = 0, False
        self.replies += 1
        self.cost = MONEY.add(self.cost, self.last_charge)
        self.output_tokens += usage.output if usage else event.output_cap
        self.blanks = 0 if whole else self.blanks + 1
        if whole:
            self._append(message)
        else:
            self.owed.append(
                ev.Told(f"Your last reply {FINISHES[event.finish]}, so it was dropped. Be brief.")
            )
        if usage and usage.input:
            self.counted(usage.input + (carried(message, usage) if whole else 0), event.frame)

    def _finished(self, event: ev.ToolFinished, step: int) -> None:
        call = next((call for call in self.calls if call.id == event.call_id), None)
        if call is None:
            return
        self.finished[call.id] = event
        self._note(call, event)
        if len(self.finished) < len(self.calls):
            return
        for call in self.calls:  # in the order asked, whatever the order in which they finished
            done = self.finished[call.id]
            text = cut(done.result, self.longest_result)
            self._append(Message("tool", text, (), call.id, done.error, images=done.images))
            if not done.polling:
                # When we refuse to repeat a failing call, the guards are shown its earlier failure.
                _, failed = (
                    self.failing.get(call_key(call.name, call.arguments), (0, "")) if done.error else (0, "")
                )
                result = failed or cut(done.result, _LONGEST_OBSERVED)
                self._observe(Observation(step, call.name, call.arguments, result, done.error))
        self._pass_on()

    def _pass_on(self) -> None:
        while self.held_back and not self.pending:
            self._told(ev.Told(self.held_back.pop(0), "user"))

    def _note(self, call: ToolCall, event: ev.ToolFinished) -> None:
        self.calls_made += 1
        key = (
            call_key(call.name, call.arguments)
            if event.error or event.effect == "pure" or self.failing
            else ""
        )
        failures, last = self.failing.pop(key, (0, ""))
        if event.effect in ("idempotent", "write"):
            self.cache, self.failing = {}, {}
        if event.error and not event.polling:
            ran = event.effect is not None
            self.failing[key] = (
                failures + 1,
                cut(event.result, _LONGEST_OBSERVED) if ran or not last else last,
            )
            _trim(self.failing, _FAILING_CALLS)
        elif event.effect == "pure" and not (event.error or event.images):
            self.cache.pop(key, None)
            self.cache[key] = (self.calls_made, event.result)
            _trim(self.cache, self.cache_window)

    def _told(self, event: ev.Told) -> None:
        longest = (
            max(self.longest_result, _LONGEST_FROM_USER) if event.source == "user" else self.longest_result
        )
        self._append(Message("user", cut(event.text, longest)))
        self.remember(event)
        if event in self.owed:
            self.owed.remove(event)
        if event.source != "nudge":  # news for the model: a call that failed may now work
            self.failing = {}

    def _observe(self, observation: Observation) -> None:
        self.observed += 1
        self.observations.append(observation)
        del self.observations[: -max(REPLAYED, len(self.calls))]


def _stale(message: Message) -> Message:
    return replace(message, stale=True) if message.echo else message


def _trim(oldest_first: dict[str, Any], size: int) -> None:
    while len(oldest_first) > size:
        del oldest_first[next(iter(oldest_first))]
