"""Telling listeners what happened: in order, outside every lock, and without trusting them."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from loopwarden.concurrency import Callback, cancels_this_task
from loopwarden.controller.interrupts import Interrupt
from loopwarden.errors import StoreError
from loopwarden.log import log_listener_failure

PATIENCE = 30.0
"""Seconds that a driven run waits for one listener."""


class Listeners:
    """The listeners to one kind of notification."""

    def __init__(self, arguments: int) -> None:
        self._arguments = arguments
        self.callbacks: list[Callback] = []

    def add(self, listener: Callable[..., Any]) -> None:
        self.callbacks.append(Callback(listener, self._arguments))

    async def tell(self, *message: Any) -> None:
        """Tell them now. During a run, `Context.tell` keeps the order with its other notifications."""
        for callback in self.callbacks:
            await _tell(callback, *message)

    def __bool__(self) -> bool:
        return bool(self.callbacks)


class Outbox:
    """Notifications not yet sent. A driven run sends them from a task, a manual one after each move."""

    def __init__(self, commit: Callable[[], Awaitable[None]]) -> None:
        self._commit = commit
        self.loop: asyncio.AbstractEventLoop | None = None
        self._queue: deque[tuple[Callback, tuple[Any, ...]]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._telling = threading.Lock()

    def post(self, listeners: Listeners, *message: Any) -> None:
        if listeners.callbacks:
            self._queue.extend((callback, message) for callback in listeners.callbacks)
            if loop := self.loop:
                loop.call_soon_threadsafe(self._start)

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._task)

    async def flush(self) -> None:
        """Wait until the listeners have caught up."""
        self._start()
        if self._task and not self._task.done():
            await asyncio.wait([self._task])

    def flush_now(self) -> None:
        # A listener that makes a move finds the lock taken, and leaves its notifications to the outer call.
        while self._queue and self.loop is None and self._telling.acquire(blocking=False):
            try:
                while self._queue:
                    callback, message = self._queue.popleft()
                    callback.notify(*message)
            finally:
                self._telling.release()

    def _start(self) -> None:
        if self._queue and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._empty())

    async def _empty(self) -> None:
        while self._queue:
            with contextlib.suppress(StoreError):  # the driver's next commit reports it
                await self._commit()  # a crash must not take back what a listener has heard
            callback, message = self._queue.popleft()
            await _tell(callback, *message)


async def _tell(listener: Callback, *message: Any) -> None:
    """Call a listener. One that fails or hangs is logged, and left behind."""
    try:
        async with asyncio.timeout(PATIENCE):
            await listener(*message)
    except (Exception, SystemExit, Interrupt, asyncio.CancelledError) as error:
        if cancels_this_task(error):
            raise
        log_listener_failure(listener.function, error)
