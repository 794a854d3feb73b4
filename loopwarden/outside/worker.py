"""A coding agent as the job's worker. One run of the program is one attempt."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from loopwarden.agent import Setup
from loopwarden.agent.briefing import since_said
from loopwarden.amounts import show_seconds
from loopwarden.controller import Context, Stop, Wait
from loopwarden.errors import LoopwardenError
from loopwarden.fsm import State
from loopwarden.gateway import Gateway, Serving
from loopwarden.journal import Entry, Reason
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.outside.launching import FORWARDED, Launcher, Task, ended, with_socket
from loopwarden.outside.plan_limits import Plan, is_limit
from loopwarden.outside.programs import Program
from loopwarden.outside.transcript import Transcript
from loopwarden.processes import SANDBOX_RULES, Launch, Ran
from loopwarden.tempfolders import temporary_folder
from loopwarden.text import brief, cut
from loopwarden.workspace.blocking import blocking, parking
from loopwarden.workspace.job import Job
from loopwarden.workspace.record import WorkerKind

_UNATTENDED = "You are working by yourself, with nobody to ask."
_INTERRUPTED = "You were interrupted, and your last command may not have finished. Go on with the work."
_NOT_DONE = "That is not done yet. Keep going."
_LONGEST_ANSWER = 20_000
_NOTE = "program_conversation"


class ProgramFailed(LoopwardenError):
    """The program ended with an error, and left nothing to judge. The Controller tries it again."""


@dataclass
class Resumable:
    """The program's own conversation, which it can resume."""

    conversation: str = ""
    """The program's id for its latest one."""
    step: int = 0
    """When it last worked in that."""

    def apply(self, entry: Entry) -> None:
        match entry.event:
            case ev.Noted(name, {"id": str(conversation)}) if name == _NOTE:
                self.conversation, self.step = conversation, entry.step


@dataclass(frozen=True, slots=True)
class Ending:
    """What came of one run of the program."""

    worked: bool
    """A model answered it at least once."""
    answer: str
    error: str
    """Why it failed, if it did."""
    refusal: str = ""
    """Why its last request was refused, if that was."""


class ProgramWorker:
    kind: WorkerKind = "program"
    in_place = False

    def __init__(self, setup: Setup, program: Program) -> None:
        self._setup, self._program, self._name, self._resumable = setup, program, program.name, Resumable()

    def join(self, job: Job) -> None:
        """A missing program or key is refused here, before any spend."""
        controller, settings = job.controller, self._setup.settings
        self._job, self._briefing = job, job.judge_each_step()
        self._gateway = None if settings.own_login else Gateway(controller, settings)
        controller.attach("program", self._resumable)
        if not self._setup.cancelling:
            self._launcher = Launcher.find(self._program, settings, job.root)
            if self._gateway:
                self._gateway.check(*self._launcher.formats)
            # Entering it again repeats nothing: the copy has the work, and the conversation goes on.
            controller.on_enter(State.EXECUTING, self._attempt, reentrant=True)

    async def _attempt(self, ctx: Context) -> str:
        """Returns what the program said that it had done."""
        await ctx.listen()
        last, settings = self._resumable, self._setup.settings
        conversation = last.conversation if self._job.keeps_context or last.step == ctx.cycle else ""
        try:
            outcome = await self._run(ctx, conversation)
            if conversation and outcome.error and not outcome.worked:
                log(logging.WARNING, "conversation_not_resumed", why=outcome.error)
                outcome = await self._run(ctx, "")
        except Wait:  # so that after a crash in a long wait, its changes are known to be its own
            with parking():
                await self._job.copy.snapshot("model")
            raise
        if outcome.refusal and not outcome.worked:
            if ctx.result.tokens_used:  # a run that has got somewhere is kept, for `resume` with a cure
                raise Wait(Reason.PROVIDER_REFUSED, outcome.refusal)
            raise Stop(Reason.ERROR, outcome.refusal)
        if outcome.error and not (outcome.worked and (settings.until or settings.score)):
            raise ProgramFailed(outcome.error)
        if outcome.error:
            log(logging.WARNING, "program_failed", why=outcome.error)
        answer = cut(outcome.answer or outcome.error, _LONGEST_ANSWER)
        ctx.offer(answer, final=True)
        return answer

    def _prompt(self, ctx: Context, *, resuming: bool) -> str:
        settings, notices = self._setup.settings, self._briefing.notices
        if resuming:
            parts = [_INTERRUPTED] if self._resumable.step == ctx.cycle else notices or [_NOT_DONE]
            said: Sequence[str] = ctx.said
        else:
            rules = SANDBOX_RULES if self._job.copy.commands.sandboxed and not settings.shell else ""
            whole = self._job.prompt(self._briefing, project=self._launcher.needs_instructions)
            parts = [whole, settings.system or _UNATTENDED, rules, *self._setup.instructions]
            said = [words for words in self._setup.briefing.guidance if words not in notices]
        return "\n\n".join(filter(None, [*parts, *map(since_said, said)]))

    async def _run(self, ctx: Context, conversation: str) -> Ending:
        prompt = self._prompt(ctx, resuming=bool(conversation))
        task = Task(prompt, conversation, self._job.project_instructions)
        if self._gateway:
            return await self._through_gateway(ctx, self._gateway, task)
        transcript, plan = Transcript(self._launcher.program.fields), Plan(self._setup.model)
        launch = self._launcher.with_own_login(task, self._job.copy.commands.env)
        outcome = self._outcome(await self._watch(ctx, launch, transcript, None), transcript, None)
        if outcome.worked or not outcome.error:
            await plan.answered(ctx, prompt, outcome.answer)
        if outcome.error and (transcript.reset or is_limit(outcome.error)):
            await plan.limited(ctx, outcome.error, transcript.reset)
        return outcome

    async def _through_gateway(self, ctx: Context, gateway: Gateway, task: Task) -> Ending:
        commands, transcript = self._job.copy.commands, Transcript(self._launcher.program.fields)
        home = None if commands.sandboxed else self._job.copy.own / "home"  # the sandbox gives it one
        if home:
            with parking():
                await blocking(partial(home.mkdir, 0o700, exist_ok=True))
        # Not in the run's own folder, whose path may be too long for a socket's.
        with temporary_folder() as folder:
            offline = commands.sandboxed and not self._setup.settings.allow_network
            socket = folder / "socket" if offline else None
            async with gateway.serve(ctx, socket=socket) as served:
                variables = served.environment(FORWARDED if socket else None)
                launch = self._launcher.through_gateway(task, commands.env, variables, home)
                launch = with_socket(launch, socket) if socket else launch
                ran = await served.until(self._watch(ctx, launch, transcript, served))
        return self._outcome(ran, transcript, served)

    async def _watch(
        self, ctx: Context, launch: Launch, transcript: Transcript, served: Serving | None
    ) -> Ran:
        """Run the program to its end, or until it has been idle for too long."""
        settings = self._setup.settings
        limit = settings.command_timeout + self._launcher.program.start_seconds
        limit += 0 if served else settings.request_timeout  # it may be waiting for a reply that we cannot see
        note = partial(self._note_conversation, ctx, transcript, served)
        running = asyncio.create_task(self._job.copy.launch(replace(launch, on_output=transcript.feed)))
        try:
            while not (await asyncio.wait([running], timeout=0.1))[0]:
                if note():
                    await ctx.commit()
                if min(transcript.silence, served.idle if served else transcript.silence) > limit:
                    remark = f"did nothing for {show_seconds(limit)}, and was stopped"
                    ctx.record(ev.GuardHit("idle", "refuse", f"{self._name} {remark}"))
                    return Ran(None, "", remark=remark)
            with parking():
                return running.result()
        finally:
            running.cancel()
            await ended(running)
            note()

    def _note_conversation(self, ctx: Context, transcript: Transcript, served: Serving | None) -> bool:
        """Only one in which a model has answered is worth resuming, and sure to have been saved."""
        worked = served.replies if served else transcript.worked or transcript.answer
        known = (transcript.conversation, ctx.cycle) == (self._resumable.conversation, self._resumable.step)
        if new := bool(worked and transcript.conversation and not known):
            ctx.record(ev.Noted(_NOTE, {"id": transcript.conversation}))
        return new

    def _outcome(self, ran: Ran, transcript: Transcript, served: Serving | None) -> Ending:
        known, error = self._launcher.program.fields, ""
        if ran.status is None:
            error = f"{self._name} {ran.remark}"
        elif ran.status or (transcript.error and not transcript.answer):
            said = transcript.error or "\n".join([ran.output * (not known), ran.errors]).strip()[-500:]
            error = f"{self._name} exited with status {ran.status}: {brief(said, 500) or 'it gave no cause'}"
        answer = transcript.answer if known else ran.output.strip()
        if served is None:
            return Ending(transcript.worked or bool(transcript.answer), answer, error)
        error = error or (served.refusal and f"its last request was refused: {served.refusal}")
        return Ending(bool(served.replies), answer or served.text, error, served.refusal)
