"""A run's state, as a fold over its events."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from decimal import Decimal
from functools import reduce
from operator import add
from typing import Any, ClassVar, Protocol

from loopwarden.amounts import MONEY, ZERO
from loopwarden.budget import Spend
from loopwarden.fsm import PHASES, State
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.journal.values import Carried, Policy, Reason, Result

OWN = ""
"""In `RunState.crossed`, the run's own budget. A shared one goes by its name."""
REMARK = "remark"
"""The name of the note that gives a completed run its `detail`."""

LIMITS = {Reason.BUDGET, Reason.MAX_STEPS, Reason.MAX_TOKENS, Reason.MAX_TOOL_CALLS, Reason.TIMEOUT}
CARRIED = {State.EXECUTING: "outcome", State.IMPROVING: "improvement"}
"""The phases whose latest result outlives its cycle, and the fields of `RunState` that keep it."""

_NOTHING = Spend()


class Fold(Protocol):
    """State that events build up. It must be a dataclass, which is how snapshots store it."""

    def apply(self, entry: ev.Entry) -> None:
        """Update the state with the run's next event."""


@dataclass
class RunState:
    holds_any: ClassVar[bool] = True

    run_id: str = ""
    goal: str = ""
    policy: Policy = field(default_factory=Policy)
    state: State = State.IDLE
    step: int = 0
    planned: int = 0
    """The last step whose Planning finished."""
    at: float = 0.0
    elapsed: float = 0.0
    """Seconds for which the run has been driven or in a timed wait."""
    content: str = ""
    feedback: str = ""
    outcome: Any = None
    improvement: Any = None
    guards_hit: list[str] = field(default_factory=list)
    waiting: ev.Waiting | None = None
    stopping: ev.Stopping | None = None

    # The current cycle.
    results: dict[State, list[Any]] = field(default_factory=dict)
    passed: list[State] = field(default_factory=list)
    evaluation: ev.Evaluation | None = None
    answers: dict[str, bool] = field(default_factory=dict)
    final: bool = False
    attempts: int = 0
    in_callback: bool = False
    failures: int = 0

    # Money.
    cap: Decimal | None = None
    spent: Spend = field(default_factory=Spend)
    uncertain: Decimal = ZERO
    holds: dict[int, Spend] = field(default_factory=dict)
    last_hold: int = 0
    crossed: dict[str, str] = field(default_factory=dict)
    must_cool: bool = False
    approved: bool = False
    outside: Decimal = ZERO

    # The calls of the current cycle, by their keys.
    replies: dict[str, ev.Replied] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)
    """Failed attempts in a row."""
    faults_since: dict[str, float] = field(default_factory=dict)
    tool_starts: dict[str, int] = field(default_factory=dict)
    tool_results: dict[str, ev.ToolFinished] = field(default_factory=dict)

    guidance: list[str] = field(default_factory=list)
    """All that people have said to the run."""
    said_before: int = 0
    """How much of that was there when this cycle began."""

    down: dict[str, ev.ModelDown] = field(default_factory=dict)
    """The models that are failing, in a run that waits that out or falls back."""
    waited: float = 0.0
    """Seconds of timed waits since the run last got anywhere."""

    waiting_since: float = 0.0
    returned_by: dict[State, int] = field(default_factory=dict)
    """Which of its phase's callbacks returned `outcome`, and which `improvement`."""
    untyped: set[str] = field(default_factory=set)
    """The callbacks, each as its phase and number, whose latest result did not fit their annotation."""
    own_login: bool = False
    remark: str = ""
    handover: str = ""
    achieved: str = ""

    worked: bool = False
    """Something has succeeded, so a failure is unlikely to be a mistake in how the run was set up."""
    failing_since: float = 0.0
    earlier_guidance: tuple[str, ...] = ()
    """What people said to the runs that this one continues."""

    writes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The scope and the name of each write that the unfinished callback has started, by its key."""
    children: set[str] = field(default_factory=set)
    """The keys of the runs that this cycle has started."""
    failed_children: set[str] = field(default_factory=set)
    paid_tools: set[str] = field(default_factory=set)
    sleep_until: float = 0.0
    """The next cycle begins no sooner."""

    def apply(self, entry: ev.Entry) -> None:
        event, since, self.at = entry.event, self.at, entry.at
        # Time parked does not count, nor time without a driver, beyond the end of a timed wait.
        if self.waiting and (self.waiting.until is None or type(event) is ev.Resumed):
            self.elapsed += max(0, min(entry.at, self.waiting.until or 0) - since)
        elif entry.at > since and entry.seq > 1 and type(event) is not ev.Resumed:
            self.elapsed += entry.at - since
        match event:
            case ev.Moved():
                self._move(event)
            case ev.Held():
                self.holds[event.hold] = event.amount
                self.last_hold = event.hold
            case ev.Spent():
                self.holds.pop(event.hold or 0, None)
                self.spent += event.amount
                if event.uncertain:
                    self.uncertain = MONEY.add(self.uncertain, event.amount.cost)
                elif event.amount.cost:
                    self.worked = True
            case ev.Replied():
                self.waited, self.worked = 0.0, True
                if event.conversation:  # an outside program keeps its own replies and results
                    self.faults.pop(event.key, None)
                elif event.key:
                    self.replies[event.key] = event
            case ev.ToolStarted():
                self.paid_tools.discard(event.call_id)
                if event.key:
                    self._start_tool(event)
            case ev.ToolFinished():
                if event.key and not event.conversation:
                    self._finish_tool(event)
            case ev.ToolPaid():
                self.paid_tools.add(event.call_id)
            case ev.ChildStarted():
                self.children.add(event.key)
                if event.write:
                    self.writes[event.key] = event.scope, event.write
            case ev.ModelDown():
                self.down[event.model], self.faults = event, {}  # the next model gets its own retries
            case ev.ModelUp():
                self.down.pop(event.model, None)
            case ev.Reconfigured():  # whatever was wrong may have been mended
                self.down, self.faults = {}, {}
                if self.waiting and self.waiting.reason is Reason.WAITING_OUT:
                    self.waiting = ev.Waiting(self.waiting.reason, self.waiting.detail, entry.at)
            case ev.ModelFailed():
                if not self.faults.get(event.key) or event.key not in self.faults_since:
                    self.faults_since[event.key] = entry.at
                self.faults[event.key] = self.faults.get(event.key, 0) + (event.fault != "overflow")
            case ev.Began():
                self.in_callback = True
                self.attempts += 1
            case ev.Yielded():
                self.in_callback = False
            case ev.Finished():
                self._finish(event)
            case ev.Failed():
                self._fail(event, entry.at)
            case ev.Evaluation():
                self.evaluation, self.feedback = event, event.feedback
            case ev.Offered():
                self.content, self.final = event.content, event.final
            case ev.Headline():
                self.achieved = event.text
            case ev.Capped():
                self._recap(event.cap)
            case ev.Tightened():
                self.policy = event.policy
            case ev.Crossed():
                self._cross(event)
            case ev.Waiting():
                self._wait(event, entry.at)
            case ev.SleepAsked():
                self.sleep_until = max(self.sleep_until, event.until)
            case ev.Answered():
                self._answer(event)
            case ev.Said():
                self.guidance.append(event.text)
            case ev.GuardHit():
                self._hit(event.guard)
            case ev.Stopping():
                self.stopping, self.waiting = event, None
                if event.reason in LIMITS:
                    self._hit(event.reason.value)
            case ev.SpentOutside():
                self.outside = MONEY.add(self.outside, event.cost)
            case ev.Noted(name, {"words": str(words)}) if name == REMARK:
                self.remark = words
            case ev.Noted("workspace_handover" | "workspace_unfinished", {"text": str(text)}):
                self.handover = text
            case ev.Resumed():
                self.handover = ""
            case ev.Ended():
                self.content = event.content
            case ev.Started():
                self.run_id, self.goal, self.policy = entry.run_id, event.goal, event.policy
                self.cap = event.policy.cap
                if event.carried:
                    self._carry(event.carried)
                settings = event.metadata.get("settings")  # a plain Controller's metadata is its user's
                self.own_login = isinstance(settings, dict) and settings.get("own_login") is True

    def result(self, *, content: bool = True) -> Result:
        why = self.stopping or self.waiting
        complete = self.state is State.COMPLETE
        return Result(
            run_id=self.run_id,
            state=self.state,
            stop_reason=Reason.COMPLETED if complete else why.reason if why else None,
            detail=why.detail if why else self.remark,
            content=(self.content or _text(self.outcome)) if content else "",
            degraded=not complete,
            steps=self.planned,
            tool_calls=self.spent.tool_calls,
            tokens_used=self.spent.tokens,
            cost=self.spent.cost,
            cost_uncertain=self.uncertain,
            guards_hit=tuple(self.guards_hit),
            budget=self.cap,
            budget_unit=self.policy.unit,
            question=self.waiting.question if self.waiting else None,
            resume_at=self.waiting.until if self.waiting else None,
            cost_outside=self.outside,
            own_login=self.own_login,
            handover=self.handover,
            achieved=self.achieved,
        )

    def carried(self) -> Carried:
        """What a run that continues this one starts with."""
        number = self.returned_by.get(State.IMPROVING)
        return Carried(
            self.run_id,
            self.improvement,
            None if f"{State.IMPROVING} {number}" in self.untyped else number,
            self.outcome,
            "" if self.content == _text(self.outcome) else self.content,  # a later outcome must replace it
            self.feedback,
            (*self.earlier_guidance, *self.guidance),
        )

    @property
    def held(self) -> Spend:
        return reduce(add, self.holds.values()) if self.holds else _NOTHING

    def _move(self, event: ev.Moved) -> None:
        source, self.state = self.state, event.to
        if event.to is not State.COOLDOWN:
            self.waiting = None
        if event.new_step:
            self.step += 1
            self.said_before = len(self.guidance)
            self.results, self.passed, self.answers = {}, [], {}
            self.evaluation, self.final, self.in_callback = None, False, False
            self.attempts = self.failures = 0
            self.faults_since, self.waited, self.sleep_until = {}, 0.0, 0.0
            self.replies, self.faults, self.tool_starts, self.tool_results = {}, {}, {}, {}
            self.writes, self.children, self.failed_children, self.paid_tools = {}, set(), set(), set()
        elif event.to in PHASES and source in PHASES and source not in self.passed:
            self.passed.append(source)
            self.planned, self.failures, self.in_callback = self.step, 0, False
            self.writes.clear()

    def _wait(self, event: ev.Waiting, at: float) -> None:
        self.waiting, self.waiting_since = event, at
        self.must_cool &= event.reason is not Reason.BUDGET_COOLDOWN
        self._forget_polls()
        if event.until is not None:
            self.waited += 0 if event.reason is Reason.SLEEPING else max(0.0, event.until - at)
            return
        self.faults, self.waited = {}, 0.0
        if event.reason is not Reason.HANDOVER:  # a person will resume it, and wants every model tried
            self.down = {}
        if event.reason in (Reason.CALLBACK_FAILED, Reason.PROVIDER_REFUSED):
            # The callback may have failed on a denial, so a person must be able to think again.
            self.failures, self.answers = 0, {key: True for key, approved in self.answers.items() if approved}
            self.tool_results = {key: done for key, done in self.tool_results.items() if not done.error}

    def _fail(self, event: ev.Failed, at: float) -> None:
        self.failing_since = self.failing_since if self.failures else at
        self.in_callback, self.failures = False, self.failures + 1
        self._forget_polls()
        # A call that failed may work next time. For a write, a person is asked first.
        self.tool_results = {
            key: done for key, done in self.tool_results.items() if not (done.error and done.effect)
        }
        for key in event.unusable:
            self.replies.pop(key, None)
        self.failed_children |= self.children.intersection(event.unusable)

    def _forget_polls(self) -> None:
        """A callback that polls wants a new answer when it is entered again."""
        for key in [key for key, done in self.tool_results.items() if done.polling]:
            del self.tool_results[key]
            self.tool_starts.pop(key, None)

    def _carry(self, carried: Carried) -> None:
        self.improvement, self.outcome, self.content = carried.improvement, carried.outcome, carried.content
        self.feedback, self.earlier_guidance = carried.feedback, carried.guidance
        if carried.returned_by is not None:
            self.returned_by[State.IMPROVING] = carried.returned_by

    def _finish(self, event: ev.Finished) -> None:
        results = self.results.setdefault(event.phase, [])
        number = len(results)
        results.append(event.value)
        self.planned, self.failures, self.in_callback, self.worked = self.step, 0, False, True
        self.writes.clear()
        if event.value is not None:
            (self.untyped.add if event.untyped else self.untyped.discard)(f"{event.phase} {number}")
            if event.phase in CARRIED:
                setattr(self, CARRIED[event.phase], event.value)
                self.returned_by[event.phase] = number

    def _start_tool(self, event: ev.ToolStarted) -> None:
        self.tool_starts[event.key] = self.tool_starts.get(event.key, 0) + 1
        if event.write or not event.scope:  # format 2 does not say, until the tool has finished
            self.writes[event.key] = event.scope, event.write or "a tool"

    def _finish_tool(self, event: ev.ToolFinished) -> None:
        self.tool_results[event.key] = event
        self.worked |= not event.error
        if event.effect in ("pure", "read") or event.polling:
            self.writes.pop(event.key, None)

    def _cross(self, event: ev.Crossed) -> None:
        budget = event.shared_budget or OWN
        if event.action in ("escalate", "stop"):
            self.must_cool = False
        elif event.action == "cooldown" and self.crossed.get(budget) not in ("escalate", "stop"):
            self.must_cool = True
        self.crossed[budget] = event.action

    def _answer(self, event: ev.Answered) -> None:
        question = self.waiting.question if self.waiting else None
        if self.waiting:
            self.waiting = ev.Waiting(self.waiting.reason, self.waiting.detail)
        if question and question.reason is Reason.ESCALATION and event.approved:
            self.must_cool = False
            self.approved |= question.run_id == self.run_id and question.cap in (None, self.cap)
        self.answers[event.key] = event.approved
        if event.budget is not None:
            self._recap(event.budget)

    def _recap(self, cap: Decimal | None) -> None:
        self.cap = cap
        self.approved &= self.spent.of(self.policy.unit) >= self.policy.thresholds.line(cap or ZERO)

    def _hit(self, guard: str) -> None:
        if guard not in self.guards_hit:
            self.guards_hit.append(guard)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str | Decimal):
        return "" if value is None else str(value)
    return json.dumps(plain(value), ensure_ascii=False)
