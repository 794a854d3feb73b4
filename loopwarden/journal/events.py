"""Everything that can happen in a run. These classes are the stored format.

A stored event leaves out the fields that have their default, so a default may never change, and a
new field needs one. An event's stored kind is its class's name in snake case.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

from loopwarden.budget import Spend
from loopwarden.fsm import State
from loopwarden.images import Image
from loopwarden.journal.codec import plain
from loopwarden.journal.values import Carried, Policy, Question, Reason
from loopwarden.messages import Finish, Message, Usage

KINDS: dict[str, type[Event]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Event:
    """Each subclass is a frozen dataclass. They share `==` and `repr`, which are slow to generate."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError("you cannot define new kinds of event; record your own as Noted(name, data)")
        cls.kind = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        cls.__doc__ = cls.__doc__ or cls.kind
        KINDS[cls.kind] = dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )


class Entry(NamedTuple):
    """An event in its place in a run."""

    run_id: str
    seq: int
    step: int
    at: float
    event: Event

    def to_dict(self, *, private: bool = False) -> dict[str, Any]:
        """JSON data. A model's private reasoning and its images are left out unless asked for."""
        data = plain(self.event)
        for message in [] if private else [data.get("message"), *data.get("messages", ())]:
            if isinstance(message, dict):
                del message["echo"], message["images"]
        if not private:
            data.pop("images", None)
        return {"seq": self.seq, "step": self.step, "at": self.at, "kind": self.event.kind, "data": data}


# The life of a run


class Started(Event):
    """The first event of every run."""

    goal: str
    policy: Policy
    parent: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """The user's own data, or an agent's `RunSpec`."""
    carried: Carried | None = None
    money_from: str | None = None
    """The run whose unspent budget this one is given."""


class Resumed(Event):
    """A driver took the run up again."""


class Reconfigured(Event):
    """A resume changed these settings. `metadata` is the run's `RunSpec` from here on."""

    changed: tuple[str, ...]
    metadata: dict[str, Any]


class Tightened(Event):
    """A resume brought lower limits, or another budget. A lower cap follows as `Capped`."""

    policy: Policy


class Said(Event):
    """A person's words were taken from the run's inbox."""

    text: str
    number: int


class Moved(Event):
    """The run has moved to another state."""

    to: State
    new_step: bool = False


class Waiting(Event):
    """Why the run is entering, or staying in, Cooldown."""

    reason: Reason
    detail: str = ""
    until: float | None = None
    question: Question | None = None


class SleepAsked(Event):
    """A callback has asked that the next cycle begin no sooner than this."""

    until: float


class Answered(Event):
    """The run has taken up a person's answer to the question with this key."""

    key: str
    approved: bool
    budget: Decimal | None = None
    """The run's new cap, where the approval raised it."""


class Stopping(Event):
    """Why the run is entering Drain."""

    reason: Reason
    detail: str = ""


class Ended(Event):
    """The run has ended, with this content."""

    content: str = ""


# Callbacks


class Began(Event):
    """A callback is about to run. With nothing after this, its outcome is unknown."""


class Yielded(Event):
    """The callback asked to wait, and will be entered again."""


class Finished(Event):
    """A callback returned this value."""

    holds_any: ClassVar[bool] = True

    phase: State
    value: Any = None
    untyped: bool = False
    """It did not fit the callback's return annotation, so it is not expected to after a restart."""


class Failed(Event):
    """A callback raised an exception."""

    phase: State
    error: str
    traceback: str = ""
    unusable: tuple[str, ...] = ()
    """The keys of its unusable replies and failed children. They are tried again."""


class Offered(Event):
    """The run's content so far. A final one is evaluated before the budget is acted on."""

    content: str
    final: bool = False


class Headline(Event):
    """What the run has achieved so far, in one sentence. It comes from measurements, never from a model."""

    text: str


class Evaluation(Event):
    """An evaluator's verdict."""

    done: bool
    feedback: str = ""


class GuardHit(Event):
    """A guard has acted. `steps` are the steps that its evidence is about."""

    guard: str
    verdict: Literal["nudge", "refuse", "stop"]
    evidence: str = ""
    steps: tuple[int, ...] = ()


class Noted(Event):
    """Anything else worth keeping, as JSON data under a name of your own."""

    name: str
    data: dict[str, Any] = field(default_factory=dict)


# Money


class Held(Event):
    """The worst case of a call, reserved before it is made. This is also the call's intent."""

    hold: int
    amount: Spend
    label: str = ""
    model: str = ""
    key: str = ""
    """As in `Asked`."""
    child: str = ""
    """The run below this one that makes the call, if it is not our own."""


class Spent(Event):
    """A charge, which settles a hold if it names one. No provider confirmed an `uncertain` charge."""

    amount: Spend
    hold: int | None = None
    uncertain: bool = False
    label: str = ""
    """For spend without a hold. Otherwise the hold has the label."""


class SpentOutside(Event):
    """In format 2, an agent that a callback ran with no `parent` has spent this, under none of our caps."""

    run_id: str
    model: str
    cost: Decimal


class Capped(Event):
    """The run's own cap has changed. None is unlimited."""

    cap: Decimal | None


class Crossed(Event):
    """The highest threshold reached has changed: upward by spend, or downward by a raise or refill."""

    action: Literal["continue", "warn", "cooldown", "escalate", "stop"]
    spent: Decimal
    cap: Decimal
    shared_budget: str | None = None


# An agent's conversation


class Inherited(Event):
    """The history of the run that this one continues."""

    source: str
    messages: tuple[Message, ...] = ()
    lessons: tuple[str, ...] = ()
    guidance: tuple[str, ...] = ()
    from_step: int | None = None
    """The last step of that run which is inherited, if not all are."""


class Told(Event):
    """Words for the model, added to the conversation."""

    text: str
    source: Literal["user", "feedback", "nudge", "note"] = "note"


class Learned(Event):
    """A lesson, which outlives compaction."""

    lesson: str


class Compacted(Event):
    """All but the last `kept` messages gave way to the goal, the lessons and this summary."""

    summary: str
    kept: int
    usage: Usage | None = None


class Restarted(Event):
    """The conversation began afresh, from the goal, the user's guidance, the lessons and this text."""

    text: str = ""


# Calls. One with a `key` was made by a callback or a tool, and is no part of an agent's conversation.
# One that also has a `conversation` is an outside program's, and came through the gateway.


class Asked(Event):
    """A callback's or an outside program's request to a model."""

    key: str
    """Names the call. A callback that is entered again gives the same call the same key."""
    prompt: str
    """Of an outside program's request, only the words that are new: empty if it only brings tool results."""
    system: str = ""
    conversation: str = ""
    """Which of an outside program's conversations it belongs to. Each sub-agent has its own."""


class Replied(Event):
    """A model has answered a call."""

    message: Message
    usage: Usage | None = None
    finish: Finish = "stop"
    output_cap: int = 0
    frame: int = 0
    """A checksum of the model, system text and tools. `usage` bounds a later request only if it matches."""
    key: str = ""
    conversation: str = ""


class ModelFailed(Event):
    """One attempt at a model call failed."""

    fault: str
    error: str
    key: str = ""


class ModelDown(Event):
    """The model has been failing from `since`, and is left alone `until` then."""

    model: str
    fault: str
    reason: Reason
    """Why the run would park, if it had no other model and could not wait."""
    error: str
    since: float
    until: float


class ModelUp(Event):
    """A model that was down has answered."""

    model: str


class ToolStarted(Event):
    """A tool is about to run. With no `ToolFinished` after this, its outcome is unknown."""

    call_id: str
    key: str = ""
    scope: str = ""
    """For a call with a key, the callback or the tool that made it."""
    write: str = ""
    """For such a call that must not be repeated unasked, how to name it in a question."""


class ToolPaid(Event):
    """A priced tool was left to wait or to ask. Its price is charged, and covers its next start."""

    call_id: str


class ChildStarted(Event):
    """A callback or a tool is about to start another run. The fields are as in `ToolStarted`."""

    key: str
    scope: str
    write: str = ""


class ToolFinished(Event):
    """A tool call has its result."""

    call_id: str
    name: str
    result: str
    error: bool = False
    cached: bool = False
    effect: Literal["pure", "read", "idempotent", "write"] | None = None
    """The tool's declared effect, or None if the call was answered without running it."""
    polling: bool = False
    remembered: dict[str, str] = field(default_factory=dict)
    """Memory writes, which the store commits with this event."""
    key: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For a call with a key. Otherwise they are in the reply that asked for the call."""
    value: Any = None
    """For a call with a key, what the tool returned, as JSON data."""
    conversation: str = ""
    untyped: bool = False
    """As in `Finished`."""
    images: tuple[Image, ...] = ()
    """Those that the model is shown. `result` has a few words in place of each."""


ENGINE_EVENTS = frozenset(
    {Started, Resumed, Moved, Waiting, Answered, Stopping, Ended, Began, Yielded, Finished}
    | {Held, Spent, Capped, Crossed, Said, ModelDown, ModelUp, Tightened, ToolPaid, ChildStarted, SleepAsked}
)
"""These move the run or its money, so only the Controller records them."""
