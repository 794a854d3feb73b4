"""The turns under way: starting them, as many at once as `--jobs` allows, and settling what comes of each."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
from dataclasses import replace
from functools import partial

from loopwarden.agent import Setup
from loopwarden.agent.session import Parts, cancel_with, list_goal
from loopwarden.controller import Context, Stop, Wait
from loopwarden.controller.interrupts import Interrupt, NotStarted
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import Reason, Result
from loopwarden.log import log
from loopwarden.settings import Settings
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.job import Job
from loopwarden.workspace.tasks import turns
from loopwarden.workspace.tasks.board import Began, Board, Card, Ended, Heard, Status, noted
from loopwarden.workspace.tasks.checks import check_of
from loopwarden.workspace.tasks.merging import WorkSoFar
from loopwarden.workspace.tasks.outcomes import outcome, written_by_worker
from loopwarden.workspace.tasks.shares import shares, what_is_left

_LISTENING_SECONDS = 0.25
_OF_ONE_TASK = (Reason.APPROVAL, Reason.UNKNOWN_OUTCOME)
"""A turn that parks for one of these holds up no other. The run parks once they are over."""


class Pool:
    def __init__(
        self, ctx: Context, job: Job, work: WorkSoFar, board: Board, options: Settings, setup: Setup
    ) -> None:
        self._ctx, self._copy, self._store, self._work = ctx, job.copy, job.store, work
        self._board, self._options, self._setup = board, options, setup
        self._refused: list[str] = []
        """The tasks whose first request has been refused in this session. The others go before them."""
        self._last_was_refused = False

    async def catch_up(self) -> None:
        """Cancel the turns of tasks that the user has since changed, and settle those that have ended."""
        wanted = {card.runs[-1] for card in self._board.having(Status.WORKING)}
        for run_id in set(await blocking(self._store.unfinished_children, self._ctx.run_id)) - wanted:
            await blocking(cancel_with, Parts(self._store), run_id)
        if not wanted:
            await self._copy.revert()
        for card in self._board.having(Status.WORKING):
            if result := await self._ending(card):
                await self._settle(card, result)

    async def work_through(self) -> None:
        """Until no task waits. A turn that must stop or park the run lets the others finish first."""
        running: dict[asyncio.Task[Result], Card] = {}
        interrupts: list[Interrupt | UsageError] = []
        unfinished = self._board.having(Status.WORKING)
        try:
            while True:
                await self._pass_on_guidance()
                while len(running) < self._options.jobs and self._may_go_on(interrupts):
                    if not (card := unfinished.pop(0) if unfinished else await self._begin_next()):
                        break
                    running[asyncio.create_task(self._take_turn(card))] = card
                if not running:
                    break
                over, _ = await asyncio.wait(
                    running, timeout=_LISTENING_SECONDS, return_when="FIRST_COMPLETED"
                )
                for turn in [each for each in running if each in over]:
                    if interrupt := await self._conclude(running.pop(turn), turn):
                        interrupts.append(interrupt)
        finally:
            for turn in running:
                turn.cancel()  # which parks its run
            await asyncio.gather(*running, return_exceptions=True)
        if self._ctx.interrupted:
            raise NotStarted
        if interrupts:
            raise min(interrupts, key=lambda each: not isinstance(each, Stop))

    def _may_go_on(self, interrupts: list[Interrupt | UsageError]) -> bool:
        harmless = () if self._copy.opened.in_place else _OF_ONE_TASK  # in place, it keeps the folder
        return not self._ctx.interrupted and all(
            isinstance(each, Wait) and each.reason in harmless for each in interrupts
        )

    async def _begin_next(self) -> Card | None:
        board = self._board
        if not (waiting := board.having(Status.WAITING)):
            return None
        card = min(waiting, key=lambda each: (each.task.key in self._refused, each.shares_used))
        last = card.last
        draft = await blocking(self._work.with_work, last.start, last.work) if last and last.work else ""
        goal = "" if self._ctx.goal == list_goal(board.file) else self._ctx.goal
        turn = Began(
            card.task.key,
            hashlib.sha256(f"{self._ctx.run_id} {board.turns}".encode()).hexdigest()[:12],
            self._work.tree,
            draft,
            turns.prompt(
                card, goal, self._work.list_path, self._setup.briefing.guidance, has_draft=bool(draft)
            ),
            shares(self._ctx, board, card, self._options.jobs),
            len(self._ctx.guidance),
        )
        self._ctx.record(noted(turn))
        log(logging.INFO, "task_began", task=card.task.title, run=turn.run_id, **turn.share)
        return card

    async def _take_turn(self, card: Card) -> Result:
        turn, copy, delegate = card.turn, self._copy, self._setup.delegate
        assert turn and delegate
        self._work.expect_turn_in_place()
        await self._ctx.commit()
        fixed = [*copy.opened.rules.fixed, *filter(None, [self._work.list_path]), *card.protect]
        opened = replace(
            copy.opened,
            tree=turn.start,
            rules=replace(copy.opened.rules, fixed=fixed),
            until=check_of(self._options.until, card.task.check),
            holdout=None,
            found=copy.opened.found or copy.opened.tree,
            kept=await self._work.kept_files(),
            branch=None,
            part_of=self._ctx.run_id,
        )
        given = turns.Assignment(turn, self._options.until, card.task.check, opened, copy.progress.excluded)
        return await self._ending(card) or await delegate(
            self._ctx, turn.run_id, turn.prompt, turn.share, given
        )

    async def _ending(self, card: Card) -> Result | None:
        """The result of the task's turn, if that has ended."""
        with contextlib.suppress(UnknownRun):
            if (result := (await blocking(self._store.run, card.runs[-1])).result).state.terminal:
                return result
        return None

    async def _conclude(self, card: Card, turn: asyncio.Task[Result]) -> Interrupt | UsageError | None:
        """Returns what the whole run must stop or wait for, if anything."""
        try:
            result = turn.result()
        except Interrupt as interrupt:
            if keeps_failing := interrupt.reason is Reason.CALLBACK_FAILED:  # as when a program crashes
                await blocking(cancel_with, Parts(self._store), card.runs[-1])
            if ended := await self._ending(card):
                await self._settle(card, replace(ended, detail=interrupt.detail))
            return None if keeps_failing else interrupt
        except UsageError as error:  # such as a program that has gone, which is no fault of the task's
            if await self._ending(card):
                self._work.end(Ended(card.task.key, card.runs[-1], Status.WAITING))
            return error
        await self._settle(card, result)
        assert card.last and card.turn
        is_the_second, self._last_was_refused = self._last_was_refused, card.last.refused
        self._refused += [card.task.key] if card.last.refused else []
        if card.last.refused and is_the_second:  # one may be refused for what it says, as by a filter
            return self._ctx.lowlevel.halt(Reason.PROVIDER_REFUSED, result.detail)
        bound = card.last.ran_out
        had_all_that_is_left = bound and bound not in card.turn.share
        return Stop(Reason(bound), result.detail) if had_all_that_is_left and not result.tokens_used else None

    async def _settle(self, card: Card, result: Result) -> None:
        work, history = self._work, await blocking(turns.history_of, self._store, result.run_id)
        ended = await blocking(outcome, self._store, card, result, history, what_is_left(self._ctx))
        await work.store_turn_in_place()
        if history:
            await work.take_kept_files(history)
        if ended.status is Status.DONE and card.turn and history:
            await work.add(card, ended, await blocking(written_by_worker, card.turn, history))
        else:
            await self._copy.revert()
            work.end(ended)
        await self._ctx.commit()

    async def _pass_on_guidance(self) -> None:
        """What people say is for the turns under way, and for all later ones."""
        await self._ctx.listen()
        for card in self._board.having(Status.WORKING) if self._ctx.guidance else ():
            with contextlib.suppress(UsageError, UnknownRun):  # it has just ended, or is about to start
                for words in self._ctx.guidance[card.heard :]:
                    await self._store.call(partial(self._store.say, card.runs[-1], words))
                    self._ctx.record(noted(Heard(card.task.key, card.heard + 1)))
