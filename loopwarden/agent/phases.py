"""The four phases of an agent.

The Controller calls them in turn, and does all the waiting, stopping and resuming. Each can be
entered again after a wait or a crash, so each asks the conversation what is still to do.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from loopwarden.agent.compaction import compact_after_overflow, compact_if_costly, compact_if_full
from loopwarden.agent.conversation import Conversation
from loopwarden.agent.executor import Executor
from loopwarden.agent.extensions import Setup, Turn
from loopwarden.agent.guarding import Guarding
from loopwarden.agent.notifications import ToolResult
from loopwarden.agent.planner import Overflow, Planner
from loopwarden.concurrency import Callback
from loopwarden.controller import Context, Stop
from loopwarden.fsm import State
from loopwarden.journal import Reason
from loopwarden.journal.events import Evaluation
from loopwarden.text import encodable

_MOST_BLANKS = 3
"""Empty or truncated replies in a row that stop the run."""
_UNREAD = "The user has said more. Take that into account, and answer again."


@dataclass(frozen=True, slots=True)
class Phases:
    setup: Setup
    conversation: Conversation
    planner: Planner
    executor: Executor
    guarding: Guarding

    def bind(self) -> None:
        controller = self.setup.controller
        controller.on_enter(State.PLANNING, self.plan, reentrant=True)
        controller.on_enter(State.EXECUTING, self.execute, reentrant=True)
        controller.on_enter(State.EVALUATING, self.evaluate, reentrant=True)
        for improver in self.setup.improvers:
            controller.on_enter(State.IMPROVING, partial(self._ask_improver, improver))
        controller.on_enter(State.IMPROVING, self.improve, reentrant=True)

    async def plan(self, ctx: Context) -> None:
        """One reply from the model, paid for out of a hold."""
        while self.conversation.reply_step != ctx.cycle:
            await compact_if_costly(ctx, self.conversation, self.planner)
            try:
                await self.planner.plan(ctx)
            except Overflow as error:
                await compact_after_overflow(ctx, self.conversation, self.planner, error)
        if self.setup.dry_run:
            raise Stop(Reason.DRY_RUN, "a dry run ends after its first plan")
        if self.conversation.answer is not None:
            ctx.offer(self.conversation.answer, final=True)

    async def execute(self, ctx: Context) -> None:
        """The reply's tool calls, each with its intent on record before it runs."""
        await self.executor.run_pending(ctx)

    async def evaluate(self, ctx: Context) -> None:
        """Whether the run is done, which the evaluators decide and not the model, or stuck."""
        if self.conversation.answer is not None and ctx.evaluation is None:
            ctx.record(await self._verdict(ctx, self.conversation.answer))
        if self.conversation.blanks >= _MOST_BLANKS:
            raise Stop(Reason.NO_ANSWER, f"{_MOST_BLANKS} replies in a row were empty, garbled or cut off")
        self.guarding.judge(ctx)

    async def improve(self, ctx: Context) -> None:
        """What the next cycle needs: feedback, a nudge, and room."""
        for told in list(self.conversation.owed):
            ctx.record(told)
        await compact_if_full(ctx, self.conversation, self.planner)

    async def _verdict(self, ctx: Context, answer: str) -> Evaluation:
        for evaluator in self.setup.evaluators:
            await ctx.commit()  # it may be slow, and the reply is paid for
            ctx.lowlevel.calling(evaluator.function)
            verdict = await evaluator(answer, self._turn(ctx))
            ctx.lowlevel.check_calls()
            if isinstance(verdict, str):
                return Evaluation(False, encodable(verdict))
            if verdict not in (True, False, None):  # (False, "why") is truthy, and must not pass
                raise TypeError(f"an evaluator returns True, False or feedback in words, not {verdict!r:.80}")
            if not verdict:
                return Evaluation(False)
        await ctx.listen()  # words that came during the last step must not be lost with the run's end
        return Evaluation(False, _UNREAD) if self.conversation.unread else Evaluation(True)

    async def _ask_improver(self, improver: Callback, ctx: Context) -> None:
        turn = self._turn(ctx)
        ctx.lowlevel.calling(improver.function)
        advice = await improver(turn)
        ctx.lowlevel.check_calls()
        if isinstance(advice, str) and advice:
            turn.tell(advice)

    def _turn(self, ctx: Context) -> Turn:
        results = tuple(
            ToolResult.of(ctx, call, done)
            for call in self.conversation.calls
            if (done := self.conversation.finished.get(call.id))
        )
        return Turn(ctx, self.conversation.answer, results)
