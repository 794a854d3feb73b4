"""Serving agents by name, and handing runs to whoever serves them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from loopwarden.agent import Agent
from loopwarden.amounts import Amount, count, seconds
from loopwarden.concurrency import offload
from loopwarden.errors import LoopwardenError, UsageError
from loopwarden.integrations.temporal import workflows
from loopwarden.integrations.temporal.activities import Activities
from loopwarden.integrations.temporal.scheduling import Schedule
from loopwarden.integrations.temporal.workflows import Order, Ticket
from loopwarden.journal import Home, Reason, Result, Store, open_store
from loopwarden.journal.names import check_name, new_run_id
from loopwarden.log import log
from loopwarden.text import brief, encodable

Duration = Amount | timedelta

_LONGEST_GOAL_BYTES = 1_500_000  # Temporal refuses a payload of over 2 MB
_POLL_SECONDS = 0.2


class FleetError(LoopwardenError):
    """Temporal is out of reach, or no worker answered."""


class Fleet:
    """The workers and runs under one `name` in a Temporal namespace. See docs/fleet.md."""

    def __init__(self, client: Client, *, name: str | None = None, home: Home | None = None) -> None:
        """`home` is the journal that `resume` and `result` use. A worker uses its agents' own."""
        self.client = client
        self.name = check_name(name or os.environ.get("LOOPWARDEN_FLEET") or "loopwarden", "a fleet's name")
        self._home = home
        self._store: Store | None = None

    @classmethod
    async def connect(
        cls, address: str | None = None, *, name: str | None = None, home: Home | None = None
    ) -> Fleet:
        """Connect to Temporal. Its own settings apply, such as TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE."""
        try:
            config = ClientConfig.load_client_connect_config()
            address = config["target_host"] = address or config.get("target_host", "localhost:7233")
            client = await Client.connect(**config)
        except (RuntimeError, ValueError) as error:
            cause = brief(str(error), 300)
            raise FleetError(f"cannot reach Temporal at {address or 'its address'}: {cause}") from error
        return cls(client, name=name, home=home)

    async def work(
        self,
        agents: Mapping[str, Agent],
        *,
        max_runs: int | str = 50,
        slice: Duration = 60,
        recheck: Duration = 60,
        retry: Duration = 30,
        grace: Duration = 25,
    ) -> None:
        """Drive these agents' runs until this task is cancelled, and then hand them over.

        max_runs: how many runs of each agent are driven here at once.
        slice: how long a run keeps its place before it queues again.
        recheck: the longest that a waiting run goes without a look at the journal.
        retry: the first wait after an outage or an empty account. It doubles, up to 15 minutes.
        grace: how long a cycle gets to finish once the worker is told to leave.
        """
        times = {"slice": slice, "recheck": recheck, "retry": retry, "grace": grace}
        schedule = Schedule(**{name: seconds(value, name) for name, value in times.items()})
        places = count(max_runs, "max_runs")
        if not (agents and places and schedule.recheck and schedule.retry):
            raise UsageError("a worker needs an agent, and a max_runs, recheck and retry of more than zero")
        async with contextlib.AsyncExitStack() as stack:
            all_activities = []
            for name, agent in agents.items():
                await stack.enter_async_context(agent.model.connect())  # a missing key is an error now
                all_activities.append(await offload(partial(Activities, agent, self._queue(name), schedule)))
                log(
                    logging.INFO,
                    "serving",
                    agent=name,
                    journal=agent.store.db.name,
                    queue=all_activities[-1].queue,
                )
            workers = [
                self._worker(activities, queue, places, schedule)
                for activities in all_activities
                for queue in {activities.front_queue, activities.queue}
            ]
            running = [asyncio.create_task(worker.run()) for worker in workers]
            try:
                failed, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in running:  # which stops its polling, and waits for its activities
                    task.cancel()
                await asyncio.gather(*(activities.leave() for activities in all_activities))
                await asyncio.gather(*running, return_exceptions=True)
            error = failed.pop().exception()
            raise FleetError(f"Temporal turned this worker away: {brief(str(error), 300)}") from error

    async def submit(
        self, agent: str, goal: str, *, run_id: str | None = None, patience: Duration = 5
    ) -> str:
        """Queue a run and return its id, once it is in the journal. To submit an id again changes nothing.

        It waits for `patience` if no worker has the agent yet.
        """
        queue = self._queue(agent)
        run_id = new_run_id(run_id)
        if not isinstance(goal, str) or not goal.strip():
            raise UsageError("the goal is empty")
        if (size := len(json.dumps(goal))) > _LONGEST_GOAL_BYTES:
            raise UsageError(f"the goal is {size:,} bytes as JSON, and the limit is {_LONGEST_GOAL_BYTES:,}")
        deadline = time.monotonic() + seconds(patience, "patience")
        with _explained(run_id):
            while not await self._is_served(queue):
                if time.monotonic() >= deadline:
                    raise UsageError(
                        f"no worker of the fleet {self.name} has an agent named {agent}; "
                        "check the name, or start one with: loopwarden worker FILE.py"
                    )
                await asyncio.sleep(_POLL_SECONDS)
            refusal = await self.client.execute_workflow(
                workflows.Submit.run,
                Order(run_id, encodable(goal)),
                id=f"{queue}/{run_id}/submit-{secrets.token_hex(4)}",
                task_queue=queue,
                execution_timeout=workflows.SUBMIT_TIMEOUT,
            )
        if refusal:
            raise UsageError(refusal)
        return run_id

    async def resume(self, run_id: str) -> None:
        """Withdraw a pause, and have a worker take the run up now, not at its next look."""
        store = await offload(self._open)
        queue = (await offload(partial(store.spec, run_id))).queue
        if not queue:
            raise UsageError(f"run {run_id} was not submitted to a fleet")
        await offload(partial(store.request, run_id, None))
        with _explained(run_id):
            await workflows.start(self.client, queue, Ticket(run_id, store.leases.seconds), wake=True)
            if not await self._is_served(queue):
                log(logging.WARNING, "no_worker", note="the run waits for one with its agent and folder")

    async def result(self, run_id: str, *, after: int = 0) -> Result:
        """Wait until the run ends, is paused, or asks a question later than its event number `after`."""
        store, told = await offload(self._open), ""
        while True:
            info = await offload(partial(store.run, run_id))
            result, asks = info.result, info.status == "waiting" and info.seq > after
            if not info.live and (result.state.terminal or asks or info.request == "pause"):
                return result
            if result.stop_reason in (Reason.OUTAGE, Reason.NO_CREDIT) and result.detail != told:
                log(logging.WARNING, "will_retry", run_id=run_id, detail=(told := result.detail))
            await asyncio.sleep(_POLL_SECONDS)

    def _open(self) -> Store:
        self._store = self._store or open_store(self._home, create=False)
        return self._store

    def _queue(self, agent: str) -> str:
        check_name(agent, "an agent's name")
        return f"{self.name}/{agent}"

    async def _is_served(self, queue: str) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # polled even when every place is taken
        )
        return bool((await self.client.workflow_service.describe_task_queue(request, retry=True)).pollers)

    def _worker(self, activities: Activities, queue: str, places: int, schedule: Schedule) -> Worker:
        beat = timedelta(seconds=activities.lease / 5)
        return Worker(
            self.client,
            task_queue=queue,
            workflows=[workflows.Submit, workflows.Drive],
            activities=[activities.enqueue, activities.take_turn],
            workflow_runner=SandboxedWorkflowRunner(
                restrictions=SandboxRestrictions.default.with_passthrough_modules("loopwarden")
            ),
            max_concurrent_activities=places,
            max_heartbeat_throttle_interval=beat,
            sticky_queue_schedule_to_start_timeout=beat,  # how long a dead worker's cache is waited for
            graceful_shutdown_timeout=timedelta(seconds=schedule.grace + activities.lease),
        )


@contextlib.contextmanager
def _explained(run_id: str) -> Iterator[None]:
    """Raise Temporal's errors as ours."""
    try:
        yield
    except (WorkflowFailureError, RPCError) as error:
        cause = brief(str(error.__cause__ or error), 300)
        raise FleetError(
            f"run {run_id} was not confirmed ({cause}); it is safe to try again with that id"
        ) from error
