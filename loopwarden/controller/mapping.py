"""A function over many items, side by side."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from loopwarden.concurrency import StillRunning, invoke
from loopwarden.controller.interrupts import Interrupt, Stop
from loopwarden.controller.replaying.identity import Description
from loopwarden.controller.replaying.scope import ITEM, ungrouped
from loopwarden.controller.run import Run
from loopwarden.guards.calls import canonical


async def side_by_side(run: Run, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """After a failure no more items are begun. Those under way finish first, since they are paid for."""
    scope, waiting, results = run.scope, iter(enumerate(items)), [None] * len(items)
    errors: list[BaseException] = []

    async def one(item: Any) -> Any:
        outer, around = ITEM.get()
        description = Description(run.cycle_memory, scope.surroundings, f"{scope.name} map")
        token = ITEM.set((scope, (around if outer is scope else "") + canonical(description.of(item))))
        try:
            with description.in_use():
                return await invoke(function, item)
        finally:
            ITEM.reset(token)

    async def work() -> None:
        try:
            while not errors and (numbered := next(waiting, None)):
                run.check_going()
                results[numbered[0]] = await one(numbered[1])
        except BaseException as error:
            errors.append(ungrouped(error))

    workers = min(len(items), *(throttle.most for throttle in run.throttles))
    scope.fans_out = True
    try:
        await asyncio.gather(*(work() for _ in range(workers)), return_exceptions=True)
    except asyncio.CancelledError as cancel:
        errors.append(cancel)
    if errors:
        raise min(errors, key=_rank)
    return results


def _rank(error: BaseException) -> int:
    gravest_first = (StillRunning, Stop, asyncio.CancelledError, Interrupt, BaseException)
    return next(rank for rank, kind in enumerate(gravest_first) if isinstance(error, kind))
