"""Any command, with our input and output, and with its model calls sent through the gateway."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from loopwarden import envfiles
from loopwarden.agent import Setup
from loopwarden.controller import Context, Stop, Wait
from loopwarden.errors import UsageError
from loopwarden.fsm import State
from loopwarden.gateway import Gateway, Serving
from loopwarden.gateway.clouds import closed_addresses
from loopwarden.gateway.endpoints import NO_GEMINI
from loopwarden.journal import Entry, Question, Reason, Result
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.masking import VARIABLE
from loopwarden.models.profiles import PROFILES, known_secrets
from loopwarden.outside.keys import provider_keys
from loopwarden.outside.launching import ended, find_program, unproxied
from loopwarden.processes import reaped
from loopwarden.settings import Settings
from loopwarden.tempfolders import remove_abandoned_folders
from loopwarden.text import counted

_OUR_SECRETS = ("LOOPWARDEN_DATABASE_URL", "LOOPWARDEN_TOKEN", "LOOPWARDEN_HEADER")
_REACH = "the cap covers calls to the base URLs that it is given; a program with its own keys can go round it"
_STARTED = "command_started"
_AGAIN = "The command was ended before it had finished. Run it again from its start, and repeat what it did?"


@dataclass
class Starts:
    """How often the command has been started."""

    count: int = 0

    def apply(self, entry: Entry) -> None:
        match entry.event:
            case ev.Noted(name) if name == _STARTED:
                self.count += 1
            case ev.Began():  # how a journal of format 2 or earlier has it
                self.count += 1


@dataclass
class WrappedCommand:
    """The run has one step, in which the command runs. It cannot go on from the middle."""

    setup: Setup
    words: Sequence[str]
    folder: str | None
    port: int = 0
    _served: Serving | None = None

    def bind(self) -> None:
        controller, settings = self.setup.controller, self.setup.settings
        self._gateway = Gateway(controller, settings, resumable=False)
        self._starts = Starts()
        controller.attach("starts", self._starts)
        if self.setup.cancelling:
            return
        if os.name != "posix":
            raise UsageError("wrap needs Linux, macOS or WSL")
        find_program(self.words[0], Path(self.folder or ""))
        if unset := [name for name in settings.env if name not in os.environ]:
            raise UsageError(f"env names {', '.join(unset)}, which is not set in your shell or in .env")
        self._gateway.check(port=self.port)
        remove_abandoned_folders()
        controller.on_enter(State.EXECUTING, self._execute, reentrant=True)  # it asks for itself
        controller.on_enter_evaluate(lambda: True)
        controller.on_close(self._close)

    async def _execute(self, ctx: Context) -> str:
        starts = self._starts.count
        if starts and not ctx.ask(Question(f"{ctx.key} start {starts + 1}", _AGAIN, Reason.UNKNOWN_OUTCOME)):
            raise Stop(Reason.DENIED, "the command had not finished, and was not run again")
        ctx.record(ev.Noted(_STARTED))
        await ctx.commit()
        log(logging.WARNING, "no_sandbox", note=_REACH)
        try:
            # It begins from its start, and we do not write its prompt.
            async with self._gateway.serve(
                ctx, port=self.port, untold=self.setup.briefing.guidance
            ) as served:
                self._served = served
                status = await served.until(self._run(_environment(served, self.setup.settings)))
        except Wait as wait:
            if wait.seconds is None:
                raise
            # The command is gone, so there is nothing to wait for until a person has it run again.
            outage = wait.reason in (Reason.BACKOFF, Reason.WAITING_OUT)
            raise Wait(Reason.OUTAGE if outage else Reason.PAUSED, wait.detail) from None
        if served.loops and (status or served.only_loops):
            raise Stop(Reason.STUCK, served.loops[-1])
        if served.refusal:  # many programs exit with 0 after that
            raise Stop(Reason.ERROR, f"the command's last request was refused: {served.refusal}")
        if status:
            raise Stop(Reason.ERROR, f"the command exited with status {status}")
        ctx.offer("", final=True)
        return served.text

    async def _run(self, env: Mapping[str, str]) -> int:
        """The command gets the files that the shell opened, such as <(...), and a moment to tidy up."""
        words = reaped(self.words, grace=2, mode="attached")
        process = await asyncio.create_subprocess_exec(*words, env=env, cwd=self.folder, close_fds=False)
        task = asyncio.create_task(process.wait())
        try:
            status = await asyncio.shield(task)
            if status == 128 + signal.SIGINT:  # Ctrl-C reached it before our own pause did
                self.setup.controller.pause()
                await asyncio.Event().wait()
            return status
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await ended(task)

    async def _close(self, ctx: Context) -> None:
        if self._served:
            await ctx.listen()
            if remarks := "; ".join(_remarks(self._served, ctx.result, self.setup.settings)):
                ctx.remark(remarks)


def _remarks(served: Serving, result: Result, settings: Settings) -> Iterator[str]:
    """What we did to the command, or could not do for it, that its own output may not show."""
    if not served.requests:
        yield "no model call came through the gateway"
        yield from [NO_GEMINI] if _lacks_geminis_key(settings) else []
    for cause, count in served.cuts.items():
        yield f"{cause} cut {count:,} {'reply' if count == 1 else 'replies'} short"
    if served.loops and result.stop_reason is not Reason.STUCK:
        yield f"stopped {counted(len(served.loops), 'conversation')} that looped"
    if unread := served.unread:
        yield f"no model read {counted(len(unread), 'message')} of yours, for want of a tool result to follow"
    if result.state is State.COOLDOWN:
        yield "the command was ended, and can only be run again from its start"


def _lacks_geminis_key(settings: Settings) -> bool:
    """Whether the user has one that the command does not get. Google's client would only ask for it."""
    keys = [name for name in PROFILES["gemini"].keys if os.environ.get(name)]
    return bool(keys) and set(keys).isdisjoint(settings.env)


def _environment(served: Serving, settings: Settings) -> dict[str, str]:
    """Ours as the user's shell gave it, without the providers' keys and our own secrets."""
    given, secrets = envfiles.environment_without(()), known_secrets()
    keys = provider_keys(os.environ) | {*VARIABLE.findall(" ".join(settings.header))}
    kept = {
        name: value
        for name, value in given.items()
        if name not in (*keys, *_OUR_SECRETS) and not any(secret in value for secret in secrets)
    }
    gateway = served.environment() | closed_addresses(served.address, served.key, settings.env)
    env = kept | gateway | unproxied(kept) | {name: os.environ[name] for name in settings.env}
    if withheld := sorted(keys & given.keys() - env.keys()):
        log(logging.WARNING, "keys_withheld", names=", ".join(withheld), note="--env NAME passes one on")
    if _lacks_geminis_key(settings):
        log(logging.WARNING, "gemini_not_served", note=NO_GEMINI)
    return env
