"""The values that a run is started with and ends with."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal

from loopwarden.amounts import ZERO
from loopwarden.budget import Thresholds, Unit
from loopwarden.fsm import State
from loopwarden.journal.codec import plain
from loopwarden.text import counted

OnEscalate = Literal["ask", "continue", "stop"]
LIMIT_NAMES = ("max_steps", "max_tokens", "max_tool_calls", "timeout")
"""The bounds beside the budget. A policy, the settings and a Controller all call them this."""


class Reason(StrEnum):
    """Why a run ended, or why it waits. docs/stops.md says what to do about each."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    BUDGET = "budget"
    DENIED = "denied"
    OVERSPEND = "overspend"
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_TOOL_CALLS = "max_tool_calls"
    TIMEOUT = "timeout"
    STUCK = "stuck"
    GUARD = "guard"
    NO_IMPROVEMENT = "no_improvement"
    BLOCKED = "blocked"
    TASKS_LEFT = "tasks_left"
    NO_ANSWER = "no_answer"
    CONTEXT_OVERFLOW = "context_overflow"
    DRY_RUN = "dry_run"
    ERROR = "error"

    # Waits that end by themselves.
    BUDGET_COOLDOWN = "budget_cooldown"
    BACKOFF = "backoff"
    FUNDS_HELD = "funds_held"
    REFILL = "refill"
    WAITING_OUT = "waiting_out"
    RECOVERING = "recovering"
    SLEEPING = "sleeping"

    # Waits that park the run until it is resumed.
    ESCALATION = "escalation"
    APPROVAL = "approval"
    UNKNOWN_OUTCOME = "unknown_outcome"
    PAUSED = "paused"
    OUTAGE = "outage"
    NO_CREDIT = "no_credit"
    PROVIDER_REFUSED = "provider_refused"
    HANDOVER = "handover"
    STORE_FAILED = "store_failed"
    FOLDER_FAILED = "folder_failed"
    WITHHELD = "withheld"
    CALLBACK_FAILED = "callback_failed"


@dataclass(frozen=True, slots=True)
class Policy:
    """The bounds that a Controller enforces. They are stored, so a resumed run keeps them."""

    cap: Decimal | None = None
    unit: Unit = Unit.USD
    thresholds: Thresholds = field(default_factory=Thresholds)
    on_escalate: OnEscalate = "ask"
    shared_budget: str | None = None
    cooldown: float = 2.0
    max_errors: int | None = 3
    max_steps: int | None = None
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    timeout: float | None = None

    @property
    def counts_tool_calls(self) -> bool:
        return bool(self.max_tool_calls) or self.unit is Unit.TOOL_CALLS

    def line(self, cap: Decimal, approved: bool) -> Decimal | None:
        """The escalation line of a budget with this cap, for as long as holds must stay under it."""
        return None if approved or self.on_escalate == "continue" else self.thresholds.line(cap)


@dataclass(frozen=True, slots=True)
class Carried:
    """What a Controller's run takes over from the ended run that it continues."""

    source: str
    improvement: Any = None
    returned_by: int | None = None
    """Which Improving callback's annotation gives `improvement` its type, if any does."""
    outcome: Any = None
    content: str = ""
    feedback: str = ""
    guidance: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Question:
    """Something that only a person can settle, with `approve` or `deny`."""

    key: str
    text: str
    reason: Reason = Reason.APPROVAL
    shared_budget: str | None = None
    """For an escalation, the shared budget that it is about. One answer serves all of its runs."""
    run_id: str | None = None
    """For an escalation, the run whose own budget it is about."""
    cap: Decimal | None = None
    """For an escalation, the cap that it is about. Approval does not open the end of a higher one."""

    def superseded_by(self, shared_cap: Decimal) -> bool:
        """Whether its shared budget has been raised since, which leaves nothing to approve or deny."""
        return bool(self.shared_budget) and self.cap is not None and shared_cap > self.cap


@dataclass(frozen=True, slots=True)
class Result:
    """Where a run stands: at its end, parked, or on its way."""

    run_id: str
    state: State
    stop_reason: Reason | None = None
    detail: str = ""
    """The reason, in words."""
    content: str = ""
    degraded: bool = True
    """The run did not complete, so `content` is partial."""
    steps: int = 0
    tool_calls: int = 0
    tokens_used: int = 0
    cost: Decimal = ZERO
    """All the dollars charged."""
    cost_uncertain: Decimal = ZERO
    """The part of `cost` that no provider confirmed."""
    guards_hit: tuple[str, ...] = ()
    budget: Decimal | None = None
    budget_unit: Unit = Unit.USD
    question: Question | None = None
    resume_at: float | None = None
    """When a timed wait ends, in seconds since the epoch."""
    cost_outside: Decimal = ZERO
    """In a run from version 0.1, the dollars that agents with no parent spent. They are not in `cost`."""
    own_login: bool = False
    """A coding agent used its own login, so its calls, tokens and cost are not counted."""
    handover: str = ""
    """Where a workspace run's work went: into the folder, onto a branch or into a patch."""
    achieved: str = ""
    """The headline, if the run has measured its work."""

    @property
    def headline(self) -> str:
        """One sentence that says what the run achieved. If nothing was measured, it says how far it got."""
        if self.achieved:
            return self.achieved
        verb = {State.COMPLETE: "Completed", State.EXIT: "Stopped", State.COOLDOWN: "Waiting"}.get(self.state)
        verb = "Failed" if self.stop_reason is Reason.ERROR else verb or "Unfinished"
        verb = "Waiting for your answer" if self.question else verb
        return f"{verb} after {counted(self.steps, 'step')}"

    @property
    def parked(self) -> bool:
        """Whether the run waits in Cooldown, and so can go on."""
        return self.state is State.COOLDOWN

    @property
    def exit_status(self) -> int:
        """0 complete, 1 failed, 3 stopped, 4 parked."""
        if self.stop_reason in (Reason.ERROR, Reason.STORE_FAILED):
            return 1
        return {State.COMPLETE: 0, State.EXIT: 3}.get(self.state, 4)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON data, as `--json` prints it."""
        data: dict[str, Any] = plain(self)
        return data | {"headline": self.headline}
