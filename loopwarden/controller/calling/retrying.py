"""The loop around a model call: take a place, choose a model, try, wait, and try again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from loopwarden.controller.calling.outages import first_available
from loopwarden.controller.calling.throttle import Throttle
from loopwarden.controller.interrupts import Wait
from loopwarden.controller.run import Run

M = TypeVar("M")
T = TypeVar("T")


async def with_retries(
    run: Run,
    models: Mapping[str, M],
    attempt: Callable[[M], Awaitable[T]],
    on_wait: Callable[[Wait], Awaitable[None]] | None = None,
) -> T:
    """What `attempt` gives for the first of `models` that is up.

    A failed attempt raises a Wait. `on_wait` either lets that time pass or raises it again, and then the
    run waits in Cooldown. A call keeps its place while it waits, or else every call in the queue would
    try a provider that has just refused one.
    """
    again = False
    while True:
        entered: list[Throttle] = []
        try:
            for throttle in run.throttles:
                await throttle.enter(first=again)
                entered.append(throttle)
            return await attempt(models[first_available(run, list(models))])
        except Wait as wait:
            if on_wait is None:
                raise
            await on_wait(wait)
            again = True
        finally:
            for throttle in entered:
                throttle.leave()
