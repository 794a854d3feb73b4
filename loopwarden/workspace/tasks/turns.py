"""A task's turn from the inside: what its worker is told, and the job that it works in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loopwarden.agent.briefing import since_said
from loopwarden.controller import Context
from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.settings import Settings
from loopwarden.workspace import record
from loopwarden.workspace.host import Host
from loopwarden.workspace.job import Job, Worker
from loopwarden.workspace.tasks.board import Began, Card, StartsFailing, noted
from loopwarden.workspace.tasks.checks import TaskChecks
from loopwarden.workspace.versions.history import History

_COMMAND_MARKS = ("/", "!")
"""A coding agent takes a prompt that begins with one for a command of its own, or for the shell."""
_FAILING_START = (
    "The list's check already fails, and some of that may be for other tasks to mend. If it gives each "
    "test's result, it is enough to break no test, and to pass this task's own check or else mend a failing "
    "test. If you cannot, do the task and answer BLOCKED. It gets another turn once the check passes."
)


@dataclass(frozen=True, slots=True)
class Assignment:
    """What a list's run gives the child run that takes a turn."""

    turn: Began
    until: str | None
    check: str
    """The list's check, and the task's own."""
    opened: record.Opened
    """What the child starts from, in place of reading the project."""
    excluded: list[str]


def prompt(card: Card, goal: str, file: str, guidance: Iterable[str], *, has_draft: bool) -> str:
    """`file` is the list's path in the project, if it has one."""

    def parts() -> Iterator[str]:
        task = card.task
        label = "Task: " if task.title.startswith(_COMMAND_MARKS) else ""
        yield f"{label}{task.title}\n{task.details}".strip()
        under = f', under "{task.section}"' if task.section else ""
        yield f"That is your task. It is one of a list{under}. Do only this one: each has its own turn."
        if task.check:
            yield f"The task has a check of its own, which must pass: {task.check}"
        if file:
            yield f"Leave the list, {file}, as it is. The task's box is ticked for you."
        if goal:
            yield f"What the whole list is for: {goal}"
        if has_draft:
            yield "The files hold the work of an earlier try at this task. Look at it, and go on from there."
        if card.last and card.last.advice:
            yield card.last.advice
        yield from map(since_said, guidance)

    return "\n\n".join(parts())


def employ(root: Path, options: Settings, worker: Worker, host: Host, given: Assignment) -> Job:
    """The job of one turn. A holdout is for the whole list, so it has none."""

    async def start(ctx: Context) -> None:
        if not job.progress.opened:
            with ctx.lowlevel.together():
                ctx.record(record.noted(replace(given.opened, worker=worker.kind)))
                if given.excluded:
                    ctx.record(record.noted(record.Excluded(given.excluded)))
                if given.turn.draft:  # it is put in the copy once the start has been measured
                    ctx.record(record.noted(record.Changed(given.turn.start, "us", draft=given.turn.draft)))

    def on_failing_start() -> None:
        host.controller.context.record(noted(StartsFailing()))
        host.controller.context.record(ev.Told(_FAILING_START))

    checks = partial(TaskChecks, until=given.until, own=given.check, on_failing_start=on_failing_start)
    host.controller.on_open(start)
    options = options.updated({"branch": None, "holdout": None, "until": given.opened.until})
    job = Job(
        root,
        options,
        worker,
        replace(host, defers_questions=True, checks=checks, part_of=given.opened.part_of),
    )
    return job


def history_of(store: Store, run_id: str) -> History | None:
    """None if the turn never got as far as a copy."""
    return History.of(store, run_id) if next(store.events(run_id, kinds=[ev.Started.kind]), None) else None
