"""The commands for a fleet of workers."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from loopwarden.cli.inputs import GoalFile, GoalText, read_goal
from loopwarden.cli.options import HomeDir, Json, NewId, Verbose
from loopwarden.cli.output import note, report, say, say_json
from loopwarden.errors import UsageError

if TYPE_CHECKING:
    from loopwarden.agent import Agent
    from loopwarden.journal import Result, Store


def worker(
    file: Annotated[str, typer.Argument(metavar="FILE.py", help="A file that defines agents.")],
    max_runs: Annotated[
        str | None, typer.Option(metavar="N", help="Runs of each agent to drive at once. [default: 50]")
    ] = None,
    slice: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Drive a run this long before it queues again. [default: 60s]"),
    ] = None,
    recheck: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Check a waiting run at least this often. [default: 60s]"),
    ] = None,
    retry: Annotated[
        str | None, typer.Option(metavar="TIME", help="The first wait after an outage. [default: 30s]")
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The time to finish a cycle after SIGTERM. [default: 25s]"),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Drive the submitted runs of a file's agents.

    Temporal is at $TEMPORAL_ADDRESS, or localhost:7233. Ctrl-C or SIGTERM hands the runs to other workers.
    """
    import asyncio

    from loopwarden.cli.progress import log_to_stderr
    from loopwarden.integrations.temporal import Fleet

    given = {"max_runs": max_runs, "slice": slice, "recheck": recheck, "retry": retry, "grace": grace}
    agents = _agents(file)
    log_to_stderr(verbose=verbose, many_runs=True)

    async def serve() -> None:
        fleet = await Fleet.connect()
        work = asyncio.create_task(fleet.work(agents, **{name: text for name, text in given.items() if text}))

        def leave(number: int) -> None:
            if work.cancelling():
                os._exit(128 + number)
            work.cancel()
            with contextlib.suppress(OSError):  # the terminal may have closed
                note("handing runs over; signal again to leave at once")

        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(leave, number))
        with contextlib.suppress(asyncio.CancelledError):
            await work

    asyncio.run(serve())


def submit(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="The name of a worker's agent.")],
    goal: GoalText = None,
    goal_file: GoalFile = None,
    run_id: NewId = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it ends or needs a person.")] = False,
    home: HomeDir = None,
    as_json: Json = False,
) -> int:
    """Queue a run for the workers, and print its id."""
    import asyncio

    from loopwarden.cli.progress import log_to_stderr
    from loopwarden.integrations.temporal import Fleet

    text = read_goal(goal, goal_file)

    async def send() -> int:
        fleet = await Fleet.connect(home=home)
        run = await fleet.submit(agent, text, run_id=run_id)
        if wait:
            note(f"run {run} is with the workers, and goes on if you leave")
            return report(await fleet.result(run), as_json=as_json, home=home)
        say_json({"run_id": run}) if as_json else say(run)
        return 0

    log_to_stderr(verbose=False)
    return asyncio.run(send())


def resume_on_workers(store: Store, run_id: str, flags: Mapping[str, object]) -> Result:
    """What `resume` does with a submitted run, whose tools and keys are on the workers."""
    import asyncio

    from loopwarden.cli.progress import log_to_stderr
    from loopwarden.integrations.temporal import Fleet

    if flags:
        raise UsageError(f"run {run_id} is driven by workers, so set {', '.join(flags)} in their agents file")

    async def send(seen: int) -> Result:
        fleet = await Fleet.connect(home=store)
        await fleet.resume(run_id)
        note(f"run {run_id} is with the workers, and goes on if you leave")
        return await fleet.result(run_id, after=seen)

    log_to_stderr(verbose=False)
    return asyncio.run(send(store.run(run_id).seq))


def _agents(file: str) -> dict[str, Agent]:
    """Each goes by its `name` if it was given one, and otherwise by its variable's."""
    from loopwarden.agent import Agent
    from loopwarden.tools.loading import load_module

    agents: dict[str, Agent] = {}
    for variable, value in vars(load_module(file)).items():
        if isinstance(value, Agent) and not variable.startswith("_"):
            name = variable if value.name == "agent" else value.name
            if agents.setdefault(name, value) is not value:
                raise UsageError(f"{file} has two agents named {name}")
    if not agents:
        raise UsageError(f"{file} defines no agents; assign one to a name, as in: researcher = Agent(...)")
    return agents
