"""The worker of a list's own run. It gives the tasks their turns, and settles what comes of each.

All of that is one Executing, so that no child outlives the callback that started it.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from loopwarden.agent import Setup
from loopwarden.agent.session import Parts, cancel_with, list_goal
from loopwarden.controller import Context, Stop, Wait
from loopwarden.controller.interrupts import Interrupt, NotStarted
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.fsm import State
from loopwarden.journal import Question, Reason, Result
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.processes import vet
from loopwarden.settings import Settings
from loopwarden.text import brief
from loopwarden.workspace.blocking import blocking, parking
from loopwarden.workspace.host import Host
from loopwarden.workspace.job import Job
from loopwarden.workspace.record import WorkerKind
from loopwarden.workspace.tasks import markdown, turns
from loopwarden.workspace.tasks.board import Began, Board, Card, Ended, Heard, Status, noted
from loopwarden.workspace.tasks.boxes import Boxes
from loopwarden.workspace.tasks.checks import check_of
from loopwarden.workspace.tasks.merging import WorkSoFar
from loopwarden.workspace.tasks.outcomes import inherited, outcome, written_by_worker
from loopwarden.workspace.tasks.shares import shares, what_is_left

_LISTENING_SECONDS = 0.25
_OF_ONE_TASK = (Reason.APPROVAL, Reason.UNKNOWN_OUTCOME)
"""A turn that parks for one of these holds up no other. The run parks once they are over."""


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

    # A session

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
            cause = "every box is ticked" if boxes else "a task is a line such as `- [ ] Add a --json flag`"
            raise UsageError(f"{self._file} has no open task: {cause}")
        if self._job.root.is_dir():
            vet(self._job.root, options)
            for task, line, _ in {box.task.check: box for box in boxes if box.task.check}.values():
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
            self._boxes = await blocking(Boxes, self._file, copy)
            self._work = WorkSoFar(ctx, copy, board, self._boxes, self._options)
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
            await self._end_outdated_turns(ctx)
            for card in board.having(Status.WORKING):
                if result := await self._ending(card):
                    await self._settle(ctx, card, result)
        self._publish(ctx)

    async def _end_outdated_turns(self, ctx: Context) -> None:
        """Those of tasks that the user has reworded, ticked or removed."""
        wanted = {card.runs[-1] for card in self._board.having(Status.WORKING)}
        for run_id in set(await blocking(self._store.unfinished_children, ctx.run_id)) - wanted:
            await blocking(cancel_with, Parts(self._store), run_id)
        if not wanted:
            await self._job.copy.revert()

    async def _execute(self, ctx: Context) -> None:
        board = self._board
        with parking():
            while True:
                await self._work_through(ctx)
                if not (board.checked and board.checked.tree == self._work.tree) and board.having(
                    Status.DONE
                ):
                    await self._work.check()
                self._release_held_back()
                if not board.having(Status.WAITING):
                    await self._ask(ctx)
                if not board.having(Status.WAITING):
                    break
        ctx.offer(self._summary(), final=True)

    def _release_held_back(self) -> None:
        checked = self._board.checked
        for card in (
            self._board.having(Status.BLOCKED, Status.FAILED) if checked and not checked.problem else ()
        ):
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
        if aside := board.having(Status.BLOCKED, Status.FAILED, Status.UNCHANGED):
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
            self._publish(ctx)
            ctx.offer(self._summary())
        if self._is_open:
            await self._work.take_back()
            if not self._job.copy.opened.in_place:
                await self._job.copy.revert()
                if not self._job.copy.opened.branch:
                    await self._work.take_up_list()

    def _publish(self, ctx: Context) -> None:
        if (headline := self._board.headline) != ctx.result.headline:
            ctx.record(ev.Headline(headline))

    def _summary(self) -> str:
        def line(card: Card) -> str:
            why = card.last.why if card.last and card.status is not Status.WORKING else ""
            status = Status.WAITING if card.status is Status.WORKING else card.status
            return f"{status:<9}  {brief(card.task.title)}" + (f" ({brief(why, 300)})" if why else "")

        return "\n".join(map(line, self._board.cards.values()))

    def _refused(self, error: UsageError) -> Interrupt:
        """A run that has made progress is worth keeping for when the cause is mended."""
        self._refusal = error
        begun = self._setup.resuming or any(
            card.last and card.last.work for card in self._board.cards.values()
        )
        return Wait(Reason.PAUSED, str(error)) if begun else Stop(Reason.ERROR, str(error))

    # The turns

    async def _work_through(self, ctx: Context) -> None:
        """Until no task waits. A turn that must stop or park the run lets the others finish first."""
        running: dict[asyncio.Task[Result], Card] = {}
        interrupts: list[Interrupt] = []
        unfinished = self._board.having(Status.WORKING)
        try:
            while True:
                await self._pass_on(ctx)
                while len(running) < self._options.jobs and self._may_go_on(ctx, interrupts):
                    if not (card := unfinished.pop(0) if unfinished else await self._begin_next(ctx)):
                        break
                    running[asyncio.create_task(self._take_turn(ctx, card))] = card
                if not running:
                    break
                over, _ = await asyncio.wait(
                    running, timeout=_LISTENING_SECONDS, return_when="FIRST_COMPLETED"
                )
                for turn in [each for each in running if each in over]:
                    if interrupt := await self._conclude(ctx, running.pop(turn), turn):
                        interrupts.append(interrupt)
        finally:
            for turn in running:
                turn.cancel()  # which parks its run
            await asyncio.gather(*running, return_exceptions=True)
        if ctx.interrupted:
            raise NotStarted
        if interrupts:
            raise min(interrupts, key=lambda each: not isinstance(each, Stop))

    def _may_go_on(self, ctx: Context, interrupts: list[Interrupt]) -> bool:
        harmless = () if self._job.copy.opened.in_place else _OF_ONE_TASK  # in place, it keeps the folder
        return not ctx.interrupted and all(each.reason in harmless for each in interrupts)

    async def _begin_next(self, ctx: Context) -> Card | None:
        board = self._board
        if (card := min(board.having(Status.WAITING), key=lambda each: each.round, default=None)) is None:
            return None
        last = card.last
        draft = await blocking(self._work.with_work, last.start, last.work) if last and last.work else ""
        goal = "" if ctx.goal == list_goal(self._file) else ctx.goal
        turn = Began(
            card.task.key,
            hashlib.sha256(f"{ctx.run_id} {board.turns}".encode()).hexdigest()[:12],
            self._work.tree,
            draft,
            turns.prompt(card, goal, self._boxes.path, self._setup.briefing.guidance, has_draft=bool(draft)),
            shares(ctx, board, card, self._options.jobs),
            len(ctx.guidance),
        )
        ctx.record(noted(turn))
        log(logging.INFO, "task_began", task=card.task.title, run=turn.run_id, **turn.share)
        return card

    async def _take_turn(self, ctx: Context, card: Card) -> Result:
        turn, copy, delegate = card.turn, self._job.copy, self._setup.delegate
        assert turn and delegate
        self._work.lend()
        await ctx.commit()
        fixed = [*copy.opened.rules.fixed, *filter(None, [self._boxes.path]), *card.protect]
        opened = replace(
            copy.opened,
            tree=turn.start,
            rules=replace(copy.opened.rules, fixed=fixed),
            until=check_of(self._options.until, card.task.check),
            holdout=None,
            found=copy.opened.found or copy.opened.tree,
            kept=await self._work.notes(),
            branch=None,
            part_of=ctx.run_id,
        )
        given = turns.Assignment(turn, self._options.until, card.task.check, opened, copy.progress.excluded)
        return await self._ending(card) or await delegate(ctx, turn.run_id, turn.prompt, turn.share, given)

    async def _ending(self, card: Card) -> Result | None:
        """The result of the task's turn, if that has ended."""
        with contextlib.suppress(UnknownRun):
            if (result := (await blocking(self._store.run, card.runs[-1])).result).state.terminal:
                return result
        return None

    async def _conclude(self, ctx: Context, card: Card, turn: asyncio.Task[Result]) -> Interrupt | None:
        """Returns what the whole run must stop or wait for, if anything."""
        try:
            result = turn.result()
        except Interrupt as interrupt:
            if keeps_failing := interrupt.reason is Reason.CALLBACK_FAILED:  # as when a program crashes
                await blocking(cancel_with, Parts(self._store), card.runs[-1])
            if ended := await self._ending(card):
                await self._settle(ctx, card, replace(ended, detail=interrupt.detail))
            return None if keeps_failing else interrupt
        except UsageError as error:  # such as a program that has gone, which is no fault of the task's
            if await self._ending(card):
                self._work.end(Ended(card.task.key, card.runs[-1], Status.WAITING))
            return self._refused(error)
        await self._settle(ctx, card, result)
        assert card.last and card.turn
        if card.last.refused:
            return ctx.lowlevel.halt(Reason.PROVIDER_REFUSED, result.detail)
        bound = card.last.ran_out
        if (
            bound and bound not in card.turn.share and not result.tokens_used
        ):  # all that is left is too little
            return Stop(Reason(bound), result.detail)
        return None

    async def _settle(self, ctx: Context, card: Card, result: Result) -> None:
        work, history = self._work, await blocking(turns.history_of, self._store, result.run_id)
        ended = await blocking(outcome, self._store, card, result, history, what_is_left(ctx))
        await work.take_back()
        if history:
            await work.take_notes(history)
        if ended.status is Status.DONE and card.turn and history:
            await work.add(card, ended, await blocking(written_by_worker, card.turn, history))
        else:
            await self._job.copy.revert()
            work.end(ended)
        self._publish(ctx)
        await ctx.commit()

    async def _pass_on(self, ctx: Context) -> None:
        """What people say is for the turns under way, and for all later ones."""
        await ctx.listen()
        for card in self._board.having(Status.WORKING) if ctx.guidance else ():
            with contextlib.suppress(UsageError, UnknownRun):  # it has just ended, or is about to start
                for words in ctx.guidance[card.heard :]:
                    await self._store.call(partial(self._store.say, card.runs[-1], words))
                    ctx.record(noted(Heard(card.task.key, card.heard + 1)))
