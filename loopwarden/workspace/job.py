"""The job itself: what happens as a run opens, answers, ends a step and closes, whoever the worker is.

progress.py has its states, and the theory of operation.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from pathlib import Path
from typing import Protocol

from loopwarden.controller import Context, Stop, Wait
from loopwarden.errors import RunBusy, UnknownRun, UsageError
from loopwarden.fsm import State
from loopwarden.journal import Reason, RunInfo, home_folder
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.optimise.acceptance import PATIENCE, Acceptance
from loopwarden.optimise.wording import exhaustion
from loopwarden.processes import Ran, program
from loopwarden.settings import Settings
from loopwarden.text import brief
from loopwarden.workspace import vetting
from loopwarden.workspace.blocking import FOLDER_ERRORS, blocking, cancellable, parking
from loopwarden.workspace.briefing import AttemptBriefing, job_rules
from loopwarden.workspace.copies.copy import Copy, Terms
from loopwarden.workspace.copies.opening import Start, copy_for
from loopwarden.workspace.host import Host
from loopwarden.workspace.instructions import project_instructions
from loopwarden.workspace.judge import continuing, doubts, outcomes
from loopwarden.workspace.judge.attempts import Judge
from loopwarden.workspace.judge.checks import Checks
from loopwarden.workspace.judge.headline import announce
from loopwarden.workspace.progress import FOLD, Progress
from loopwarden.workspace.record import Blocked, Opened, Unfinished, WorkerKind, noted, opening
from loopwarden.workspace.store.locking import claimed
from loopwarden.workspace.versions.history import History, own_folder
from loopwarden.workspace.wording import restore_command

_AT_ONCE = (Reason.CANCELLED, Reason.TIMEOUT, Reason.ERROR)
"""Stops that leave no time to measure the last draft."""
_BLOCKED = re.compile(r"^\W{0,4}BLOCKED\W{0,2}:[*_]*(?!\W*(?i:none|no|n/a)\W*$)(.*)", re.M | re.S)


class Worker(Protocol):
    """It gets a briefing, changes a copy, and gives an answer. callback.py is the shortest one."""

    @property
    def kind(self) -> WorkerKind:
        """An agent changes files only in the run's tool calls. Any other may do so throughout Executing."""

    @property
    def in_place(self) -> bool:
        """Whether it reaches the folder by its path, from outside the sandbox, and so can have no copy."""

    def join(self, job: Job) -> None:
        """Take a place in the run's phases.

        Most workers make one attempt in each Executing, and call `job.judge_each_step()` here. One that
        takes several steps over an attempt calls `job.evaluate` and `job.improve` itself.
        """


class Job:
    """All that must outlive a session is in `progress`."""

    def __init__(self, root: Path, options: Settings, worker: Worker, host: Host) -> None:
        if (store := host.controller.context.store) is None:
            raise UsageError(
                "a workspace keeps its versions with the journal, so the Controller needs a home"
            )
        self.root, self.options, self.controller, self.store = root, options, host.controller, store
        self.progress, self._host, self._kind, self._home = Progress(), host, worker.kind, home_folder(store)
        self._worker, self.project_instructions = worker, ""
        self._acceptance = Acceptance.of(options)
        self._forget_session()
        worker.join(self)  # first, as it may record which run this one continues
        self.controller.attach(FOLD, self.progress)
        self.controller.around(self._session)
        self.controller.on_open(self._open)
        self.controller.on_close(self._close)

    # For workers

    @property
    def copy(self) -> Copy:
        """There is one from when the run opens."""
        assert self._copy
        return self._copy

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def keeps_context(self) -> bool:
        """Only an optimiser's attempts stand alone. Work towards a check builds on what went before."""
        judged, options = self.progress.judged, self.options
        if judged.open_doubt:
            return True
        return (options.keep_context or not options.score) and not self._starts_afresh

    @property
    def _starts_afresh(self) -> bool:
        judged = self.progress.judged
        return self._acceptance.needs_a_fresh_start(judged.standing) and not judged.open_doubt

    def judge_each_step(self) -> AttemptBriefing:
        """Make each Executing one attempt, whose result says what was tried."""

        async def evaluate(ctx: Context) -> bool | str:
            return await self.evaluate(ctx, "" if ctx.outcome is None else str(ctx.outcome))

        async def improve(ctx: Context) -> None:
            await self.improve(ctx, worked=False)  # Evaluating has taken the snapshot

        self.controller.attach("briefing", briefing := AttemptBriefing())
        self.controller.on_enter(State.EVALUATING, evaluate)
        self.controller.on_enter(State.IMPROVING, improve)
        return briefing

    def prompt(self, briefing: AttemptBriefing, *, project: bool) -> str:
        """All that a worker with no memory needs for its next attempt."""
        parts = [self.controller.context.goal, *self.rules(project=project)]
        return briefing.prompt(parts, outcomes.standing(self.progress.judged.standing))

    def rules(self, *, project: bool = True) -> list[str]:
        return list(filter(None, [*job_rules(self.options), self.project_instructions if project else ""]))

    def read_instructions(self) -> None:
        """A run that has begun keeps those that it began with, so the model cannot rewrite its own rules."""
        if first := self.first_opening():
            self.project_instructions = first.instructions
        elif self.root.is_dir() and program("git", self.root):  # or else the run is about to be refused
            self.project_instructions = project_instructions(self.root)

    def first_opening(self) -> Opened | None:
        """What the run began with, or for a task what its list did. None if it has not begun."""
        with contextlib.suppress(UnknownRun):
            return opening(self.store, self._host.part_of or self.controller.run_id)
        return None

    async def stored_run(self) -> RunInfo | None:
        with contextlib.suppress(UnknownRun):
            return await self.store.call(partial(self.store.run, self.controller.run_id))
        return None

    async def shell(self, command: str, timeout: float | None = None) -> Ran:
        with parking():
            return await self.copy.run(command, timeout=timeout)

    async def evaluate(self, ctx: Context, answer: str) -> bool | str:
        """The worker says that it is done. The commands decide, and a version that is no better is undone."""
        judged, blocked = self.progress.judged, _BLOCKED.search(answer)
        with parking():
            if judged.step != ctx.cycle:  # else it was judged before a crash or a pause
                await self.copy.snapshot("model")
                if self.options.until or self.options.score:
                    await self._judge(ctx).attempt(answer)
            if judged.open_doubt and (judged.is_denied or (judged.stands_by and not blocked)):
                await self._judge(ctx).settle(answer, unasked=self._host.defers_questions)
            if self._starts_afresh or (judged.standing.best is not None and not judged.open_doubt):
                await self.copy.revert()
        attempt = judged.attempt
        is_done = attempt is None or self._acceptance.is_done(attempt, judged.standing)
        if blocked and not (is_done and judged.standing.passed_at_start is False):
            return self._give_up(ctx, brief(blocked[1], 500) or "it gave no reason")
        if is_done or not attempt:
            return True
        if attempt.doubt:
            words = f"{doubts.advice(attempt.doubt, denied=judged.is_denied)}\n{attempt.output}"
        else:
            words = outcomes.feedback(attempt, judged.standing, optimising=self.progress.optimising)
        return f"{words}\n{outcomes.FRESH_START if self._starts_afresh else ''}".strip()

    def _give_up(self, ctx: Context, reason: str) -> str:
        judged = self.progress.judged
        if not judged.blocked_at:
            self.copy.note(Blocked(reason))
        if judged.blocked_at != ctx.cycle:
            raise Stop(Reason.BLOCKED, reason)
        return outcomes.RECONSIDER

    async def improve(self, ctx: Context, *, worked: bool) -> None:
        """Store the step's work, pass on the notices, and stop a run that is going round in circles."""
        judged = self.progress.judged
        if worked:
            with parking():
                await self.copy.snapshot("model")
        for notice in list(self.progress.notices):
            ctx.record(ev.Told(notice))
        may_explain = judged.open_doubt and judged.standing.fruitless == (self.options.patience or PATIENCE)
        if not may_explain and (why := exhaustion(self._acceptance, judged.standing)):
            raise Stop(Reason.NO_IMPROVEMENT, why)
        if isinstance(threshold := self._host.stuck_threshold, int):
            self.progress.circles.guard(ctx, threshold, judged.attempt)

    # A session, from a start or a resume to the end or the next park

    def _forget_session(self) -> None:
        self._claim: contextlib.ExitStack | None = None
        """With none, the job leaves the project alone."""
        self._copy: Copy | None = None
        self._refusal: UsageError | None = None
        self._is_open = self._cancelling = self._in_place = self._sandboxed = False

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[None]:
        self._forget_session()
        info = await self.stored_run()
        self._cancelling = info is not None and info.request == "cancel"
        with contextlib.ExitStack() as stack:
            try:
                await blocking(self._vet, info is not None)
                if not (self._host.dry_run or self._host.part_of):
                    stack.enter_context(claimed(self.root, alone=self._in_place))
                self._claim = None if self._host.dry_run else stack
            except (UsageError, RunBusy) as error:
                if not self._cancelling:
                    raise (error if info else UsageError(str(error))) from None
                self._refusal = UsageError(str(error))
            yield
        if self._refusal and not self._cancelling:
            raise self._refusal
        if self._refusal:
            log(logging.WARNING, "folder_left_as_it_is", why=str(self._refusal))

    def _vet(self, stored: bool) -> None:
        first = self._host.part_of or (stored and self.controller.run_id)
        opened = opening(self.store, first) if first else None
        self._in_place = opened.in_place if opened else self._worker.in_place or self.options.sandbox == "off"
        vetting.check_folder(self.root, self._home)
        if not self._cancelling:
            self._sandboxed = vetting.check_commands(self.root, self.options, self._kind, opened)
            if not opened:
                vetting.check_repository(self.root, self.options, in_place=self._in_place)
            if self._kind != "agent":  # an agent's are in its system text, which is already made
                self.read_instructions()

    async def _open(self, ctx: Context) -> None:
        """Make the copy and measure the start, or go on from where the record left it."""
        if not self._claim:
            return
        progress = self.progress
        await blocking(self._catch_up)
        if self._cancelling or ctx.result.state is State.DRAIN:
            return
        try:
            with parking():
                await self._open_copy(ctx)
                if ctx.evaluation and ctx.evaluation.done:  # the work has been judged, and stays as it is
                    return
                await self.copy.take_up_edits()  # before any command, which could change them
                if progress.continues and not (progress.judged.current or ctx.cycle):
                    await self._take_over(progress.continues)
                if not progress.judged.current and (
                    progress.delivers_the_best or (self.options.until and not ctx.cycle)
                ):
                    await self._judge(ctx).baseline()
                await self.copy.unstash()
        except UsageError as error:
            self._refusal = error
            # A run that has made progress is worth keeping for a better time or place.
            raise (Wait(Reason.PAUSED, str(error)) if ctx.cycle else Stop(Reason.ERROR, str(error))) from None

    async def _take_over(self, origin: ev.Inherited) -> None:
        if earlier := await blocking(History.of, self.store, origin.source):
            await continuing.take_over(self.copy, self._checks(), earlier, origin.from_step)

    def _catch_up(self) -> None:
        """A long run's folds are stored now and then. If ours was not among them, it is made afresh."""
        if not self.progress.opened and opening(self.store, self.controller.run_id):
            vars(self.progress).update(vars(Progress()))
            for entry in self.store.events(self.controller.run_id):
                self.progress.apply(entry)

    async def _open_copy(self, ctx: Context) -> None:
        host = self._host
        if self._copy is None:
            await ctx.commit()  # a fork must be on record before it changes the folder
            own = await blocking(own_folder, self.store, ctx.run_id, self._home)
            terms = Terms(self.options, own, self._sandboxed, self._cancelling)
            files = host.trusted_files(), host.private_files()
            start = Start(
                self.root, self._home, self._kind, self._in_place, self.project_instructions, *files
            )
            find = partial(copy_for, ctx, self.progress, start, terms)
            self._copy = await cancellable(ctx, find, unhurried=self._cancelling)
            if self._in_place:  # a copy can be made again, and a commit now would wait for all its files
                await ctx.commit()
        if not self._is_open:
            await self._copy.open()
            await ctx.commit()
            self._is_open = True

    async def _close(self, ctx: Context) -> None:
        """However the run ends or parks, hand over its best version."""
        if not self._claim:
            return
        with self._claim:  # it goes before the lease does, so that a resume finds the project free
            await blocking(self._catch_up)  # a stop may have come before `_open` did
            if self.progress.opened and not self._refusal:
                await self._hand_over(ctx)
            if self._copy and ctx.result.state is not State.COOLDOWN and not self.progress.unfinished:
                await blocking(self._copy.clear)

    async def _hand_over(self, ctx: Context) -> None:
        try:
            await self._open_copy(ctx)
            await self.copy.snapshot("check" if self.progress.judged.trial else "model")
            is_ranked = self.progress.delivers_the_best or self.progress.judged.standing.tests
            if is_ranked and not self._host.part_of:  # a task's last work stays, to be seen or gone on from
                await self._leave_the_best(ctx)
            elif self.progress.has_list and ctx.result.state is not State.COOLDOWN:
                await self.copy.revert()
            announce(ctx, self.progress)
            await self.copy.hand_over()
        except UsageError as error:
            self._refusal = error
        except FOLDER_ERRORS as error:  # it is too late to park, so the result says how to finish
            cure = f"to finish: {restore_command(self.store, ctx.run_id)}"
            text = f"The result could not be brought to the folder ({error}); {cure}"
            ctx.record(noted(Unfinished(self.progress.result, str(error), text)))
            log(logging.WARNING, "folder_left_as_it_is", why=str(error))
            why = "" if ctx.result.stop_reason is Reason.FOLDER_FAILED else f" ({error})"
            ctx.remark(f"the folder may not hold the result{why}; {cure}")
        await ctx.commit()

    async def _leave_the_best(self, ctx: Context) -> None:
        versions, judged = self.progress.versions, self.progress.judged
        ending = ctx.result.state is State.DRAIN

        def untried(tree: str) -> bool:
            return tree not in ("", versions.base, judged.attempt and judged.attempt.tree)

        is_new = untried(versions.tree) and not versions.draft and (judged.edited or self.progress.optimising)
        unjudged = not judged.trial.baseline if judged.trial else is_new
        if ending and unjudged and ctx.result.stop_reason not in _AT_ONCE and not self._cancelling:
            judging = self._judge(ctx).attempt("the last changes before the run stopped")
            with contextlib.suppress(*FOLDER_ERRORS):  # the revert may free the very space that was lacking
                await _unless_interrupted(ctx, judging)
            await self.copy.snapshot("check")
        if self.progress.delivers_the_best:
            await self.copy.stash()
        if ending and untried(versions.draft):
            log(logging.WARNING, "unfinished_work_undone", to_get_it=self.copy.way_to(versions.draft))

    def _checks(self) -> Checks:
        return self._host.checks(self.copy, self.options, self._host.longest_output)

    def _judge(self, ctx: Context) -> Judge:
        return Judge(ctx, self.copy, self._checks(), self._acceptance)


async def _unless_interrupted(ctx: Context, work: Coroutine[None, None, None]) -> None:
    """Stop this work on a pause or a cancel. While a run closes, its driver does not do that."""
    task = asyncio.create_task(work)
    while not (task.done() or ctx.interrupted):
        await asyncio.wait([task], timeout=0.1)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
