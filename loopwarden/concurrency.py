"""Calling plain functions and coroutines alike, without ever blocking the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import math
import os
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

from loopwarden.errors import UsageError
from loopwarden.log import log_listener_failure

T = TypeVar("T")

GRACE = 0.5
"""Seconds that a cancelled blocking function gets to finish. A thread cannot be stopped by force."""


class Pool:
    """Threads made on demand. They are daemons, unlike the standard pool's, so that a function
    that hangs cannot keep the process from leaving."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._pid = 0

    def submit(self, work: Callable[[], None]) -> None:
        if self._pid != os.getpid():  # first use, or a fork left the threads behind
            self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            self._lock = threading.Lock()
            self._threads = self._unfinished = 0
            self._pid = os.getpid()
        with self._lock:
            self._unfinished += 1
            self._queue.put(work)
            if self._threads >= min(self._unfinished, self._limit):
                return
            self._threads += 1
        threading.Thread(target=self._serve, name="loopwarden-worker", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._queue.get(timeout=10)()
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


_USER_CODE = Pool()
_OWN_LOOP: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("own_loop")


class _Job(Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        self._function, self._context = function, contextvars.copy_context()
        self._running = threading.Lock()
        self._running.acquire()
        self._waiter: asyncio.Future[None] | None = None
        self.done = self._abandoned = False
        self.value: T
        self.error: BaseException | None = None

    def work(self) -> None:
        try:
            self.value = self._context.run(self._function)
        except BaseException as error:
            self.error = error
        self.done = True
        if self._abandoned:
            self.abandon()
        self._running.release()
        if waiter := self._waiter:
            with contextlib.suppress(RuntimeError):  # the loop has closed: nobody waits any more
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def abandon(self) -> None:
        """Nobody waits for it any more. A coroutine that it hands back is closed, or Python would warn."""
        self._abandoned = True  # set before `done` is looked at, so that one side or the other sees it
        if self.done and self.error is None and inspect.iscoroutine(self.value):
            self.value.close()

    def done_at_once(self) -> bool:
        """Most calls are quick, and a loop that serves no other run is cheaper to block than to wake."""
        return has_loop_to_itself() and self._running.acquire(timeout=0.002)

    def finished(self) -> asyncio.Future[None]:
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        if self.done:  # looked at after the waiter is set, so that one side or the other sees it
            waiter.set_result(None)
        return waiter


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class StillRunning(asyncio.CancelledError):
    """The cancel of a blocking function that did not finish within its grace."""

    def __init__(self, finished: Callable[[], bool]) -> None:
        super().__init__()
        self.finished = finished


async def offload(
    function: Callable[[], T],
    *,
    pool: Pool = _USER_CODE,
    grace: float | None = GRACE,
    on_cancel: Callable[[], object] | None = None,
    late: Callable[[T], object] | None = None,
    quick: bool = True,
) -> T:
    """Run a blocking function on a thread.

    A cancel calls `on_cancel`, waits `grace` seconds (None: for ever) and then goes on to the
    caller. If the function returns in that time, `late` gets its value, so that it is not lost.
    A function that needs the event loop to finish is not `quick`.
    """
    job = _Job(function)
    pool.submit(job.work)
    try:
        if not (quick and job.done_at_once()):
            await job.finished()
    except asyncio.CancelledError:
        job.abandon()
        if on_cancel:
            on_cancel()
        await asyncio.wait([job.finished()], timeout=grace)
        if not job.done:
            raise StillRunning(lambda: job.done) from None
        if late and job.error is None and not _is_yet_to_run(job.value):
            late(job.value)
        raise
    if job.error is not None:
        raise job.error
    return job.value


def _is_yet_to_run(value: object) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator)


async def _on_thread(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`offload` a plain function with these options. It may hand back something to await."""
    value = await offload(partial(function, *args), **options)
    return await value if inspect.isawaitable(value) else value


def invoke(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    """Call either kind of function from a coroutine, beside others."""
    return (
        function(*args) if inspect.iscoroutinefunction(function) else _on_thread(function, *args, quick=False)
    )


def invoke_sync(function: Callable[..., Any], *args: Any) -> Any:
    """Call either kind of function from synchronous code."""
    value = function(*args)
    return run_sync(_awaited(value)) if inspect.isawaitable(value) else value


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where a loop is already running, as in a notebook."""
    started: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def alone() -> T:
        _OWN_LOOP.set(asyncio.get_running_loop())
        started.put(asyncio.current_task())
        return await coroutine

    if not on_event_loop():
        return asyncio.run(alone())
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(contextvars.copy_context().run, asyncio.run, alone())
        try:
            return outcome.result()
        except KeyboardInterrupt:  # it came to this thread, and the work is on the other
            if not outcome.done():
                task = started.get()
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise


def cancels_this_task(error: BaseException) -> bool:
    """Whether it is a cancel of the running task, and not one that a user's function has merely raised."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())


def has_loop_to_itself() -> bool:
    """Whether `run_sync` made the running loop, so that blocking it holds up no other run."""
    return _OWN_LOOP.get(None) is asyncio.get_running_loop()


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Callback:
    """A user's function, given only as many of the arguments on offer as it requires."""

    def __init__(self, function: Callable[..., Any], offered: int) -> None:
        if not callable(function):
            raise UsageError(f"a callback must be a function, not {function!r}")
        self.function = function
        self.arity = _arity(function, offered)
        self._is_async = inspect.iscoroutinefunction(function)

    def __call__(self, *args: Any, **options: Any) -> Awaitable[Any]:
        args = args[: self.arity]
        return self.function(*args) if self._is_async else _on_thread(self.function, *args, **options)

    def call_sync(self, *args: Any) -> Any:
        return invoke_sync(self.function, *args[: self.arity])

    def notify(self, *message: Any) -> None:
        """Call it as a listener, whose failure is logged and goes no further."""
        try:
            self.call_sync(*message)
        except Exception as error:
            log_listener_failure(self.function, error)


def _arity(function: Callable[..., Any], offered: int) -> int:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-ins have none
        return offered
    if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        return offered
    for arity in range(offered + 1):  # the fewest, so that `lambda n=n: ...` keeps its default
        with contextlib.suppress(TypeError):
            signature.bind(*[None] * arity)
            return arity
    name = getattr(function, "__name__", "the callback")
    raise UsageError(f"{name}{signature} needs more arguments than the {offered} that it would be given")


async def _awaited(value: Awaitable[T]) -> T:
    return await value
