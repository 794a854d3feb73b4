"""The limit on model calls in flight."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from concurrent.futures import Future

from loopwarden.controller.replaying.scope import queueing

MAX_CONCURRENCY = 16
"""Unless the settings name another."""
_SPARE = 8  # so that one refusal of a lone call does not leave the next fan-out a single place
_REPLIES_TO_GROW = 50  # so that about one call in fifty is refused, when the provider is the bottleneck


class Throttle:
    """Places for calls, given out in order. A rate limit takes one away, and steady replies bring it back.

    The calls may come from several threads, each with an event loop of its own.
    """

    def __init__(self, most: int = MAX_CONCURRENCY) -> None:
        self.most = self._places = most
        self._taken = self._replies = 0
        self._queue: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def enter(self, *, first: bool = False) -> None:
        """Wait for a place. A call that is being retried goes `first`."""
        with self._lock:
            if self._taken < self._places:
                self._taken += 1
                return
            turn: Future[None] = Future()
            if first:
                self._queue.appendleft(turn)
            else:
                self._queue.append(turn)
        try:
            with queueing():
                await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            if not turn.cancel():  # its place came at the same moment
                self.leave()
            raise

    def leave(self) -> None:
        with self._lock:
            self._taken -= 1
            self._admit()

    def refused(self) -> None:
        """The provider has too many of our calls. Most places that nobody was using go too."""
        with self._lock:
            self._places = max(1, min(self._places, max(self._taken, _SPARE)) - 1)
            self._replies = 0

    def replied(self) -> None:
        if self._places < self.most:
            with self._lock:
                self._replies += 1
                if self._replies >= _REPLIES_TO_GROW:
                    self._places, self._replies = min(self._places + 1, self.most), 0
                    self._admit()

    def _admit(self) -> None:
        while self._queue and self._taken < self._places:
            if (turn := self._queue.popleft()).set_running_or_notify_cancel():
                self._taken += 1
                turn.set_result(None)
