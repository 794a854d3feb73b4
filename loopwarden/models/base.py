"""What the agent needs from a model: a worst-case price, one attempt at a reply, and classed faults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal, Protocol

from loopwarden.errors import LoopwardenError
from loopwarden.messages import Finish, Message, ToolSpec, Usage


@dataclass(frozen=True, slots=True)
class Request:
    """What is sent to a model in one call."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    max_output_tokens: int
    size: int = 0
    """The bytes of the whole request, for models that estimate their own usage."""
    purpose: Literal["plan", "summary", "call"] = "plan"
    on_text: Callable[[str], None] | None = None
    """Given each piece of a streamed reply's visible text."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema for the reply. A model may ignore it, so the caller must validate the reply."""
    memo: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """The same for all requests of one conversation. A model may keep work here for the next."""
    temperature: float | None = None
    stream: bool = False
    """Whether to stream this reply, even if the model was made not to."""
    input_bound: int | None = None
    """The most tokens that the input can be, where that is known."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's answer to one request."""

    message: Message
    finish: Finish = "stop"
    usage: Usage | None = None
    """None when the provider reported none."""
    cost: Decimal | None = None
    """Dollars. None when it is not known, and then the call is charged at its hold."""


@dataclass(frozen=True, slots=True)
class Rates:
    """The most that one token can cost, in dollars."""

    input: Decimal
    output: Decimal


class Fault(StrEnum):
    """The kind of a model call's failure. docs/stops.md says what a run does about it."""

    UNREACHABLE = "unreachable"
    """No connection was made."""
    TRANSIENT = "transient"
    """Worth another attempt: a rate limit, an overload, a cut stream, a missed deadline."""
    NO_CREDIT = "no_credit"
    """The account is empty or at the provider's own spend limit."""
    OVERFLOW = "overflow"
    """The conversation does not fit the model's window."""
    FATAL = "fatal"
    """The same request would fail again: a bad key, an unknown model, a refused parameter."""


@dataclass(frozen=True, slots=True)
class Reset:
    """When a provider's limit ends: `after` so many seconds, or `at` so many since the epoch."""

    after: float = 0.0
    at: float = 0.0

    def left(self, now: float) -> float:
        return max(self.after, self.at - now)


class ModelError(LoopwardenError):
    """One attempt failed. `billed` is false only when the provider refused it, or failed before any output.

    A fatal fault is `curable` when a person can put it right, as with a revoked key or a retired model.
    A transient one is `throttled` when it is a rate limit or an overload, which fewer calls at once may ease.
    """

    def __init__(
        self,
        message: str,
        fault: Fault,
        *,
        billed: bool,
        retry_after: float | None = None,
        curable: bool = False,
        reset: Reset | None = None,
        throttled: bool = False,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.billed = billed
        self.retry_after = retry_after
        self.curable = curable
        self.reset = reset
        self.throttled = throttled


class CallFailed(ModelError):
    """A call has failed in a way that no retry would cure. Uncaught in a callback, it ends the run."""


class OutputError(CallFailed):
    """The model was asked again, and still gave no whole reply of the type wanted. `text` is its last."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message, Fault.FATAL, billed=True)
        self.text = text


class Priced(Protocol):
    """What a hold needs to know of a model."""

    @property
    def name(self) -> str:
        """`provider:name`."""

    def rates(self, input_tokens: int) -> Rates | None:
        """The dearest rates for a request of up to `input_tokens`, or None for an unpriced model."""


class Model(Priced, Protocol):
    """What a run needs from a model. Implement it to use one that `HttpModel` cannot reach."""

    @property
    def context_window(self) -> int | None:
        """The most tokens that a request and its reply can hold, where that is known."""

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Held open around a run. Raises UsageError when the model cannot be called, as with no key."""

    async def complete(self, request: Request) -> Reply:
        """Make one attempt, or raise ModelError. Retries are the caller's, since each needs a hold."""


def output_cap(most: int, window: int | None) -> int:
    """`most`, or less if that would take over a quarter of the model's window."""
    return min(most, window // 4) if window else most
