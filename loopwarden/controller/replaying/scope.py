"""One entry into a callback or a tool, and the calls that are made from it."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any, TypeVar

from loopwarden.concurrency import on_event_loop
from loopwarden.controller.interrupts import Interrupt, NotStarted, Stop
from loopwarden.controller.replaying.surroundings import Surroundings
from loopwarden.errors import StoreError
from loopwarden.guards.calls import canonical

T = TypeVar("T")

CURRENT: ContextVar[Scope | None] = ContextVar("scope", default=None)
"""The innermost callback or tool that the running code was called from."""

ITEM: ContextVar[tuple[Scope | None, str]] = ContextVar("item", default=(None, ""))
"""Inside `ctx.map`, the item that the running code works on. Equal calls of two items are two calls."""

OPEN: set[Scope] = set()
"""The callbacks and tools of the user's that are running in this process."""


class Scope:
    """Gives each call a key. A callback that is entered again makes the same keys."""

    cancelled = False
    """Its blocking function should give up, as when a tool passes its time limit."""
    open = True
    failed = False
    """It was left by an exception, so the tasks that it started may make no more calls."""
    _token: Token[Scope | None] | None = None
    _interrupt: BaseException | None = None
    """What one of its calls raised. `gather(return_exceptions=True)` or a thread may have swallowed it."""
    _surroundings: Surroundings | None = None
    unclaimed: dict[str, str] | None = None
    """The writes of its earlier entries that this one has not asked for again, by their keys."""
    earlier_writes = 0
    fans_out = False
    """It has made calls from several tasks or threads."""
    task: asyncio.Task[Any] | None = None
    asked_to_sleep = False
    _queued, _queued_seconds = 0, 0.0

    def __init__(self, context: Any, name: str, function: Callable[..., Any] | None = None) -> None:
        self.context, self.name, self.function = context, name, function
        self._counts: dict[str, Iterator[int]] = {}
        self._in_flight: set[object] = set()

    def __enter__(self) -> Scope:
        self._token = CURRENT.set(self)
        if self.function:
            self.calling(self.function)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        assert self._token
        self.open, self.failed = False, bool(error is not None or self._interrupt)
        CURRENT.reset(self._token)
        if self.function:
            OPEN.discard(self)
        if error and (cause := ungrouped(error)) is not error:
            raise cause from None
        # A value or an error that follows a swallowed interrupt was made without the call's result.
        if self._interrupt and isinstance(error, Exception | None) and not isinstance(error, StoreError):
            raise self._interrupt

    @property
    def entered(self) -> bool:
        """Its callback or tool is running now."""
        return self.open and self._token is not None

    def calling(self, function: Callable[..., Any]) -> None:
        """A function of the user's is about to run in it."""
        self.function, self._surroundings, self.threads_before = function, None, threading.enumerate()
        self.task = asyncio.current_task() if on_event_loop() else None
        OPEN.add(self)

    def surroundings(self) -> Surroundings:
        self._surroundings = self._surroundings or Surroundings(self.function, self.context)
        return self._surroundings

    def seconds_queued(self) -> float:
        """For how long any of its calls has been waiting for a place or for money."""
        return self._queued_seconds + (time.monotonic() if self._queued else 0)

    def cancel(self) -> None:
        self.cancelled = True

    def check(self) -> None:
        """Raise the wait or the stop that one of its calls has met, if any has."""
        if self._interrupt:
            raise self._interrupt

    def check_going(self) -> None:
        """Refuse a call that has waited for its turn, if the callback has failed or must wait meanwhile."""
        self.check()
        if self.failed:
            raise asyncio.CancelledError

    def interrupted_by(self, interrupt: BaseException) -> BaseException:
        """Keep it, to raise again when the scope is left. A stop outranks the others."""
        if self._token and not isinstance(self._interrupt, Stop):
            self._interrupt = interrupt
        return interrupt

    def key(self, *request: object) -> str:
        """Asking for the same thing again, within one entry, is another call and gets another key."""
        scope, item = ITEM.get()
        digest = _digest(self.name + (item if scope is self else ""), canonical(request))
        return _digest(digest, str(next(self._counts.setdefault(digest, itertools.count(1)))))

    async def call(self, make: Callable[[], Awaitable[T]]) -> T:
        """A call that must wait or stop lets the others finish first, since they are paid for."""
        if self.failed:
            raise asyncio.CancelledError
        if self._interrupt:
            await self._let_others_finish()
            raise self._interrupt
        self._in_flight.add(token := object())
        try:
            return await make()
        except (Interrupt, NotStarted, StoreError) as interrupt:
            self._in_flight.discard(token)
            self.interrupted_by(interrupt)
            await self._let_others_finish()
            raise
        finally:
            self._in_flight.discard(token)

    async def finish_calls(self) -> None:
        """Wait for the calls in flight. Thousands may be waiting, so they look less and less often."""
        pause = 0.005
        while self._in_flight:
            await asyncio.sleep(pause := min(2 * pause, 0.2))

    async def _let_others_finish(self) -> None:
        """A caller that only borrows the scope, as a tool's thread does, may be inside one of its calls."""
        if CURRENT.get() is self:
            await self.finish_calls()


def ungrouped(error: BaseException) -> BaseException:
    """The stop or else the wait that a task group has wrapped, as frameworks do. Otherwise `error`."""
    if isinstance(error, BaseExceptionGroup):
        inside = [ungrouped(each) for each in error.exceptions]
        return next((each for kind in (Stop, Interrupt) for each in inside if isinstance(each, kind)), error)
    return error


@contextlib.contextmanager
def queueing() -> Iterator[None]:
    """Time that a call spends behind other calls does not count against the limits of the tools around it."""
    scopes, scope = [], CURRENT.get()
    while scope and scope._token:
        scopes.append(scope)
        scope = None if scope._token.old_value is Token.MISSING else scope._token.old_value
    for scope in scopes:
        scope._queued_seconds -= 0 if scope._queued else time.monotonic()
        scope._queued += 1
    try:
        yield
    finally:
        for scope in scopes:
            scope._queued -= 1
            scope._queued_seconds += 0 if scope._queued else time.monotonic()


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="surrogatepass")).hexdigest()[:20]
