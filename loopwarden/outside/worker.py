"""A coding agent as the job's worker. One run of the program is one attempt."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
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
from loopwarden.outside.launching import FORWARDED, Launcher, ProgramInput, ended, with_socket
from loopwarden.outside.programs import Program
from loopwarden.outside.project_setup import ProjectSetup
from loopwarden.outside.subscription import Subscription, is_temporary
from loopwarden.outside.transcript import Transcript
from loopwarden.outside.user_setup import UserSetup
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
_LONGEST_CAUSE = 200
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
        self._job, self._briefing = job, job.judge_each_step()
        self.vet(job)
        job.controller.attach("program", self._resumable)
        if not self._setup.cancelling:
            # Entering it again repeats nothing: the copy has the work, and the conversation goes on.
            job.controller.on_enter(State.EXECUTING, self._attempt, reentrant=True)

    def vet(self, job: Job) -> None:
        """A missing program or key is refused here, before any spend."""
        settings = self._setup.settings
        self._gateway = None if settings.own_login else Gateway(job.controller, settings)
        if not self._setup.cancelling:
            first = job.first_opening()
            self._launcher = Launcher.find(self._program, settings, job.root, first.path if first else None)
            if self._gateway:
                self._gateway.check(*self._launcher.formats)

    async def _attempt(self, ctx: Context) -> str:
        """Returns what the program said that it had done."""
        await ctx.listen()
        last, settings = self._resumable, self._setup.settings
        conversation = last.conversation if self._job.keeps_context or last.step == ctx.cycle else ""
        try:
            ending = await self._run(ctx, conversation)
            if conversation and ending.error and not ending.worked:
                log(logging.WARNING, "conversation_not_resumed", why=ending.error)
                ending = await self._run(ctx, "")
        except Wait:  # so that after a crash in a long wait, its changes are known to be its own
            with parking():
                await self._job.copy.snapshot("model")
            raise
        if ending.refusal and not ending.worked:
            if ctx.result.tokens_used:  # a run that has got somewhere is kept, for `resume` with a cure
                raise Wait(Reason.PROVIDER_REFUSED, ending.refusal)
            raise Stop(Reason.ERROR, ending.refusal)
        if ending.error and not (ending.worked and (settings.until or settings.score)):
            raise ProgramFailed(ending.error)
        if ending.error:
            log(logging.WARNING, "program_failed", why=ending.error)
        answer = cut(ending.answer or ending.error, _LONGEST_ANSWER)
        ctx.offer(answer, final=True)
        return answer

    def _prompt(self, ctx: Context, *, resuming: bool, project: bool) -> str:
        settings, notices = self._setup.settings, self._briefing.notices
        if resuming:
            parts = [_INTERRUPTED] if self._resumable.step == ctx.cycle else notices or [_NOT_DONE]
            said: Sequence[str] = ctx.said
        else:
            rules = SANDBOX_RULES if self._job.copy.commands.sandboxed and not settings.shell else ""
            whole = self._job.prompt(self._briefing, project=project)
            parts = [whole, settings.system or _UNATTENDED, rules, *self._setup.instructions]
            said = [words for words in self._setup.briefing.guidance if words not in notices]
        return "\n\n".join(filter(None, [*parts, *map(since_said, said)]))

    async def _run(self, ctx: Context, conversation: str) -> Ending:
        job, program, first = self._job, self._program, await blocking(self._job.first_opening)
        assert first
        project = ProjectSetup(job.copy, first.found or first.tree)
        user = UserSetup(program.user_files, job.root, job.copy.own, job.copy.commands.sandboxed)
        with parking():
            remark = await project.restore(program.litter)
            missing = await blocking(self._launcher.misses_instructions)
        prompt = self._prompt(
            ctx, resuming=bool(conversation), project=missing and not program.add_instructions
        )
        prompt = "\n\n".join(filter(None, [prompt, remark]))
        given = ProgramInput(prompt, conversation, job.project_instructions if missing else "")

        async def prepared(make: Callable[..., Launch], *more: Mapping[str, str]) -> Launch:
            with parking():
                launch = await blocking(make, given, job.copy.commands.env, *more, user)
                return replace(launch, access=await blocking(project.guarded, launch.access))

        transcript = Transcript(program.fields)
        if not self._gateway:
            return await self._with_login(
                ctx, await prepared(self._launcher.with_own_login), transcript, prompt
            )
        # Not in the run's own folder, whose path may be too long for a socket's.
        with temporary_folder() as folder:
            offline = user.sandboxed and not self._setup.settings.allow_network
            socket = folder / "socket" if offline else None
            async with self._gateway.serve(ctx, socket=socket) as served:
                variables = served.environment(FORWARDED if socket else None)
                launch = await prepared(self._launcher.through_gateway, variables)
                launch = with_socket(launch, socket) if socket else launch
                ran = await served.until(self._watch(ctx, launch, transcript, served))
        return self._ending(ran, transcript, served)

    async def _with_login(self, ctx: Context, launch: Launch, transcript: Transcript, prompt: str) -> Ending:
        subscription = Subscription(self._setup.model)
        ending = self._ending(await self._watch(ctx, launch, transcript, None), transcript, None)
        if ending.worked or not ending.error:
            await subscription.answered(ctx, prompt, ending.answer)
        # The program has started well and has worked before, so it is its provider that has failed.
        is_outage = bool(transcript.error and transcript.conversation and self._resumable.conversation)
        if ending.error and (transcript.reset or is_temporary(ending.error, is_outage=is_outage)):
            await subscription.limited(ctx, ending.error, transcript.reset)
        return ending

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

    def _ending(self, ran: Ran, transcript: Transcript, served: Serving | None) -> Ending:
        program, error = self._program, ""
        printed = "" if program.fields else ran.output.strip()
        unanswered = served and program.is_known and not (served.replies or served.refusal)
        if ran.status is None:
            error = f"{self._name} {ran.remark}"
        elif ran.status or unanswered or transcript.error:  # pi exits with 0 after an error
            said = brief(transcript.error, 500) or _last_words(ran.errors) or _last_words(printed)
            error = f"{self._name} exited with status {ran.status}: {said or 'it gave no cause'}"
        answer = transcript.answer or ("" if served and program.is_known else printed)
        if served is None:
            return Ending(transcript.worked or bool(transcript.answer), answer, error)
        error = error or (served.refusal and f"its last request was refused: {served.refusal}")
        return Ending(bool(served.replies), answer or served.text, error, served.refusal)


def _last_words(output: str) -> str:
    """The last whole lines that fit in a line of the log. A stack trace's frames are passed over."""
    lines = [line for line in output.splitlines() if line.strip()]
    kept: list[str] = []
    for line in reversed([line for line in lines if not line[0].isspace()] or lines):
        if kept and len(" ".join([line, *kept])) > _LONGEST_CAUSE:
            break
        kept.insert(0, line)
    return brief(" ".join(kept), 500)
