"""All that Temporal knows of a run. Histories are replayed against this file, so change it with care.

Each run has one workflow, `FLEET/AGENT/RUN`. It schedules an activity, which reads the journal, drives the
run for a slice if it is due, and says how long to sleep.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass, replace
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

ENQUEUE, TAKE_TURN, WAKE = "loopwarden.enqueue", "loopwarden.take_turn", "wake"
SUBMIT_TIMEOUT = timedelta(minutes=2)
LONGEST_HISTORY = 200


@dataclass(frozen=True)
class Order:
    run_id: str
    goal: str


@dataclass(frozen=True)
class Ticket:
    """What one activity tells the workflow, and through it the next activity."""

    run_id: str
    lease: float
    """A worker that is silent for this long is taken for dead."""
    wait: float = 0.0
    setbacks: int = 0
    """How many slices in a row have ended in an outage or the like."""
    budget: str = ""
    """The terms of the run's shared budget when its last slice began."""
    woken: bool = False
    cancelled: bool = False


@workflow.defn(name="loopwarden.submit")
class Submit:
    """Has a worker put a run in the journal, since only workers know the agent's bounds."""

    @workflow.run
    async def run(self, order: Order) -> str:
        # A local activity does not queue behind the slices that keep the workers busy.
        refusal: str = await workflow.execute_local_activity(
            ENQUEUE, order, schedule_to_close_timeout=SUBMIT_TIMEOUT
        )
        return refusal


@workflow.defn(name="loopwarden.run")
class Drive:
    """Gives a run turns on the workers until it has ended, and sleeps in between."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, turn: Ticket) -> None:
        while workflow.info().get_current_history_length() < LONGEST_HISTORY:
            try:
                following = await self._take(self._told(turn))
                if following is None:
                    return
                turn = following
                if turn.wait:
                    with contextlib.suppress(TimeoutError):
                        await workflow.wait_condition(lambda: self._woken, timeout=turn.wait)
            except (asyncio.CancelledError, ActivityError) as error:
                if not is_cancelled_exception(error):
                    raise
                turn = replace(turn, cancelled=True)  # the next turn passes it on to the journal
        workflow.continue_as_new(self._told(turn))

    def _told(self, turn: Ticket) -> Ticket:
        turn, self._woken = replace(turn, woken=turn.woken or self._woken), False
        return turn

    async def _take(self, turn: Ticket) -> Ticket | None:
        following: Ticket | None = await workflow.execute_activity(
            TAKE_TURN,
            turn,
            result_type=Ticket | None,  # type: ignore[arg-type]
            heartbeat_timeout=timedelta(seconds=turn.lease),
            start_to_close_timeout=timedelta(days=365),  # a cycle may take as long as its own limits allow
            retry_policy=RetryPolicy(timedelta(seconds=0.25), maximum_interval=timedelta(seconds=turn.lease)),
        )
        return following


async def start(client: Client, queue: str, turn: Ticket, *, wake: bool = False) -> None:
    """Make sure that the run has its one workflow."""
    await client.start_workflow(
        Drive.run,
        turn,
        id=f"{queue}/{turn.run_id}",
        task_queue=queue,
        task_timeout=timedelta(seconds=min(turn.lease, 10)),  # how long a dead worker's task is waited for
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        start_signal=WAKE if wake else None,
    )
