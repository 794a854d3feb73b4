"""The worker of a list's own run: it has the tasks worked through, checks the whole and asks its questions.

All of that is one Executing, so that no child outlives the callback that started it.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from loopwarden.agent import Setup
from loopwarden.controller import Context, Stop, Wait
from loopwarden.controller.interrupts import Interrupt
from loopwarden.errors import UsageError
from loopwarden.fsm import State
from loopwarden.journal import Question, Reason
from loopwarden.journal import events as ev
from loopwarden.processes import vet
from loopwarden.settings import Settings
from loopwarden.text import brief
from loopwarden.workspace.blocking import blocking, parking
from loopwarden.workspace.host import Host
from loopwarden.workspace.job import Job
from loopwarden.workspace.record import WorkerKind
from loopwarden.workspace.tasks import markdown
from loopwarden.workspace.tasks.board import SET_ASIDE, Board, Card, Status, noted
from loopwarden.workspace.tasks.boxes import Boxes
from loopwarden.workspace.tasks.checks import check_of
from loopwarden.workspace.tasks.merging import WorkSoFar
from loopwarden.workspace.tasks.outcomes import inherited
from loopwarden.workspace.tasks.pool import Pool


def employ(root: Path, options: Settings, host: Host, setup: Setup) -> Job:
    """The list's own job judges nothing, since each turn's job does."""
    scheduler = Scheduler(options, setup)
    job = Job(root, options.updated({"until": None}), scheduler, host)
    job.controller.on_open(scheduler.open)  # after the job has opened its copy
    return job


class Scheduler:
    kind: WorkerKind = "list"

    def __init__(self, options: Settings, setup: Setup) -> None:
        if setup.dry_run:
            raise UsageError("a task list has no dry run; try one task as the GOAL")
        self._options, self._setup, self._board = options, setup, Board()
        self._file = Path(str(options.tasks))
        self._is_open = False
        self._refusal: UsageError | None = None

    @property
    def in_place(self) -> bool:
        """As its turns' workers are: a callback may judge the work by looking at the folder."""
        return bool(self._setup.evaluators or self._setup.improvers)

    def join(self, job: Job) -> None:
        self._job, self._store, controller = job, job.store, job.controller
        controller.attach("tasks", self._board)
        controller.around(self._session)
        controller.on_enter(State.EXECUTING, self._execute, reentrant=True)
        controller.on_enter(State.EVALUATING, self._evaluate)
        controller.on_close(self._close)

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[None]:
        if not self._setup.cancelling:
            await blocking(self._vet)
        yield
        if self._refusal:
            raise self._refusal

    def _vet(self) -> None:
        options = self._options
        if options.jobs > 1 and (self.in_place or options.sandbox == "off"):
            raise UsageError(
                "tasks that run side by side need a copy each, but with no sandbox or with a callback "
                "the work is in the folder itself; leave out --jobs"
            )
        if self._setup.resuming:
            return
        boxes = markdown.boxes(markdown.load(self._file), str(self._file), warn=True)
        if not any(box.is_open for box in boxes):
            shape = "a task is a line such as `- [ ] Add a --json flag`, outside any code block or comment"
            cause = "every box is ticked" if boxes else shape
            raise UsageError(f"{self._file} has no open task: {cause}")
        if self._job.root.is_dir():
            vet(self._job.root, options)
            one_of_each = {box.task.check: box for box in boxes if box.is_open and box.task.check}
            for task, line, _ in one_of_each.values():
                try:
                    vet(self._job.root, options.updated({"until": check_of(None, task.check)}))
                except UsageError as error:
                    raise UsageError(f"{self._file}, line {line + 1}: {error}") from None

    async def open(self, ctx: Context) -> None:
        """Read the list, and settle the turns that ended while nobody looked, whatever money is left."""
        if not self._job.is_open or ctx.evaluation:
            return
        board, copy, origin = self._board, self._job.copy, self._job.progress.continues
        with parking():
            boxes = await blocking(Boxes, self._file, copy, board)
            self._work = WorkSoFar(ctx, copy, board, boxes, self._options)
            if not (copy.opened.in_place and board.having(Status.WORKING)):
                await copy.revert()
            if (is_new := not board.file) and origin and origin.from_step != 0:
                notes = await blocking(lambda: list(inherited(self._store, origin.source)))
                with ctx.lowlevel.together():
                    for note in notes:
                        ctx.record(noted(note))
            try:
                await self._work.read_list()
                self._is_open = True
                if is_new:
                    await self._work.try_check()
            except UsageError as error:
                raise self._refused(error) from None
            self._pool = Pool(ctx, self._job, self._work, board, self._options, self._setup)
            await self._pool.catch_up()
        ctx.record(ev.Headline(board.headline))

    async def _execute(self, ctx: Context) -> None:
        board = self._board
        with parking():
            while True:
                try:
                    await self._pool.work_through()
                except UsageError as error:
                    raise self._refused(error) from None
                is_checked = board.checked and board.checked.tree == self._work.tree
                if board.having(Status.DONE) and not is_checked:
                    await self._work.check_the_whole()
                if board.checked and not board.checked.problem:
                    self._release_held_back()
                if not board.having(Status.WAITING):
                    await self._ask(ctx)
                if not board.having(Status.WAITING):
                    break
        ctx.offer(self._summary(), final=True)

    def _release_held_back(self) -> None:
        for card in self._board.having(Status.BLOCKED, Status.FAILED):
            if (last := card.last) and last.held_back and last.start != self._work.tree:
                why = "the check passes now, and did not at its start"
                self._work.end(replace(last, status=Status.WAITING, why=why, held_back=False))

    async def _ask(self, ctx: Context) -> None:
        for card in self._board.having(Status.DONE):
            if card.last and card.question:
                text = f'The task "{brief(card.task.title, 200)}" is done. {card.question}'
                if ctx.ask(Question(f"task {card.last.run_id}", text)):
                    ctx.record(noted(replace(card.last, question="", before="", after="")))
                else:
                    await self._work.take_out(card)

    async def _evaluate(self, ctx: Context) -> bool:
        board = self._board
        if aside := board.having(*SET_ASIDE):
            why = aside[0].last.why if aside[0].last else ""
            more = f", and {len(aside) - 1:,} more" if len(aside) > 1 else ""
            raise Stop(
                Reason.TASKS_LEFT, f'set aside: "{brief(aside[0].task.title)}" ({brief(why, 200)}){more}'
            )
        if board.checked and board.checked.problem:
            raise Stop(Reason.TASKS_LEFT, f"no task is left, but {board.checked.problem}")
        return True

    async def _close(self, ctx: Context) -> None:
        if self._board.file:
            ctx.record(ev.Headline(self._board.headline))
            ctx.offer(self._summary())
        if self._is_open:
            await self._work.store_turn_in_place()
            if not self._job.copy.opened.in_place:
                await self._job.copy.revert()
                if not self._job.copy.opened.branch:
                    await self._work.take_up_list()

    def _summary(self) -> str:
        def line(card: Card) -> str:
            why = card.last.why if card.last and card.status is not Status.WORKING else ""
            status = Status.WAITING if card.status is Status.WORKING else card.status
            return f"{status:<9}  {brief(card.task.title)}" + (f" ({brief(why, 300)})" if why else "")

        return "\n".join(map(line, self._board.cards.values()))

    def _refused(self, error: UsageError) -> Interrupt:
        """A run that has made progress is worth keeping for when the cause is mended."""
        self._refusal = error
        begun = self._setup.resuming or self._board.turns
        return Wait(Reason.PAUSED, str(error)) if begun else Stop(Reason.ERROR, str(error))
