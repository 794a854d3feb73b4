"""Outside programs whose runs are started, resumed and steered as an agent's are."""

from __future__ import annotations

import contextlib
import os
import shlex
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loopwarden.agent import Extension, Runner, Setup
from loopwarden.agent.agent import model_for
from loopwarden.agent.notifications import no_listeners
from loopwarden.agent.resume import changed, from_record
from loopwarden.agent.session import Parts, Session, Start
from loopwarden.clock import Clock
from loopwarden.concurrency import offload
from loopwarden.errors import UsageError
from loopwarden.journal import Home, Result, RunSpec
from loopwarden.journal.spec import Need, NeedKind
from loopwarden.masking import blanked, masked, secrets_in
from loopwarden.models.profiles import known_secrets
from loopwarden.outside.programs import program_for
from loopwarden.outside.session import OutsideSession
from loopwarden.outside.vetting import check_for_agent, check_for_wrap
from loopwarden.outside.worker import ProgramWorker
from loopwarden.outside.wrapping import WrappedCommand
from loopwarden.settings import DEFAULTS, Settings
from loopwarden.workspace import Workspace
from loopwarden.workspace.host import Host


class OutsideRunner(Runner):
    """What a coding agent and a wrapped command have in common."""

    def __init__(
        self,
        name: str,
        settings: Settings | None,
        options: Mapping[str, Any],
        extensions: Iterable[Extension],
        home: Home | None,
        clock: Clock | None,
    ) -> None:
        super().__init__(name, settings, options, extensions, home, clock)
        for topic in ("step", "text", "tool_call"):  # a listener to these would never hear anything
            del self.notifications[topic]
        if self.settings.otel and not self.extensions:
            raise UsageError("otel needs an extension: pass one, or use loopwarden.launch.build")
        self._check(self.settings)

    @abstractmethod
    def _check(self, settings: Settings) -> None:
        """Refuse the settings that it cannot keep."""

    @abstractmethod
    def _describe(self, spec: RunSpec) -> RunSpec: ...

    @abstractmethod
    def _bind(self, setup: Setup, folder: str | None) -> None:
        """Give the run its phases. `folder` is where it was started."""

    def _session(self, start: Start, changes: dict[str, Any]) -> Session:
        if start.mode == "dry_run":
            raise UsageError(f"{self.name} runs its own tools, so it has no dry run")
        if start.queue:
            raise UsageError(f"{self.name} is an outside program, which a fleet cannot run")
        store, settings, folder = self._store_for(start), self.settings, None
        if earlier := start.earlier:
            model = settings.model if "model" in self._given else None
            settings = from_record(
                store, earlier, settings, self._given, model, resuming=start.mode == "resume"
            )
            settings, folder = changed(settings, start.changes), store.spec(earlier).folder
        settings = settings.updated(changes)
        if start.mode != "cancel":
            self._check(settings)
        if settings.own_login and start.parent and start.parent.dollar_capped:
            raise UsageError("with own_login we see no calls, so the parent's dollar cap cannot be kept")

        def describe(spec: RunSpec) -> RunSpec:
            return self._describe(replace(spec, folder=folder or spec.folder))

        @contextlib.asynccontextmanager
        async def work(setup: Setup) -> AsyncIterator[None]:
            if setup.tools or setup.evaluators or setup.improvers:
                raise UsageError(f"an extension cannot give {self.name} tools or callbacks")
            await offload(partial(self._bind, setup, folder))
            # The program would repeat its work, only to meet the same question.
            setup.controller.on_open(lambda ctx: ctx.lowlevel.check_answered())
            yield

        listeners = no_listeners() | self.notifications
        parts = Parts(store, settings, [*self.extensions, work], listeners, self.clock, needs=self._needs())
        named = settings.model != DEFAULTS["model"] and not settings.own_login and start.mode != "cancel"
        return OutsideSession(parts, start, model_for(settings) if named else None, describe)


class CodingAgent(OutsideRunner):
    """The workspace job, with a program as its worker: "claude", "codex", "opencode", "pi", "aider" or a
    command with `{prompt}`. Further keywords are the fields of `Settings`, and `workspace` is required.

    It is run, resumed and steered as an `Agent` is.
    """

    def __init__(
        self,
        agent: str | None = None,
        *,
        extensions: Iterable[Extension] = (),
        home: Home | None = None,
        clock: Clock | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        options |= {"agent": agent} if agent else {}
        self._program = program_for((settings or Settings()).updated(options).agent or "")
        super().__init__(self._program.name, settings, options, extensions, home, clock)
        self._workspace = Workspace.from_settings(self.settings)
        self.settings = self.settings.updated(
            {"workspace": self._workspace.folder, "tasks": self._workspace.tasks}
        )

    def _check(self, settings: Settings) -> None:
        check_for_agent(settings)

    def _needs(self) -> tuple[Need, ...]:
        login = ", own_login=True" if self.settings.own_login else ""
        own = Need(NeedKind.CODING_AGENT, f"CodingAgent({self.name!r}{login})")
        return own, Need(NeedKind.WORKSPACE, self._workspace.need)

    def _describe(self, spec: RunSpec) -> RunSpec:
        return replace(spec, model=f"{self.name} (own login)" if self.settings.own_login else self.name)

    def _bind(self, setup: Setup, folder: str | None) -> None:
        job = self._workspace.employ(worker := ProgramWorker(setup, self._program), Host.of(setup))
        if setup.delegate:  # it joins only the jobs of the list's tasks
            worker.vet(job)


class Wrapper(OutsideRunner):
    """A command whose model calls go through the gateway. `wrap` makes one and runs it, and
    `Wrapper(command).resume(run_id)` goes on with a run that has parked."""

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        port: int | None = None,
        extensions: Iterable[Extension] = (),
        home: Home | None = None,
        clock: Clock | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        words = [] if isinstance(command, str) else [os.fspath(word) for word in command]
        if not words or not words[0] or any("\0" in word for word in words):
            raise UsageError('a command is a list of words, such as ["python", "my_script.py"]')
        if port is not None and not (type(port) is int and 1 <= port <= 65535):
            raise UsageError(f"a port is a number from 1 to 65535, not {port!r:.60}")
        self._words, self._port = words, port or 0
        line = blanked(shlex.join(words), known_secrets())
        has_secret = not all(map(str.isdigit, secrets_in(line)))  # `--max-tokens 500` has none
        self.goal = masked(line) if has_secret else line
        """The command as one line, with no secret in it."""
        super().__init__(os.path.basename(words[0]), settings, options, extensions, home, clock)
        if self.settings.on_escalate == "ask":  # the question would end the command for good
            self.settings = self.settings.updated({"on_escalate": "continue"})
            self._given.add("on_escalate")

    def _session(self, start: Start, changes: dict[str, Any]) -> Session:
        if start.earlier and not self._port:
            self._port = self._store_for(start).spec(start.earlier).port
        return super()._session(start, changes)

    def _check(self, settings: Settings) -> None:
        check_for_wrap(settings)

    def _needs(self) -> tuple[Need, ...]:
        return (Need(NeedKind.CODE, f"the command {self.goal}"),)

    def _describe(self, spec: RunSpec) -> RunSpec:
        """A command with a secret in it is not stored, and so only its own Wrapper can resume it."""
        command = self._words if self.goal == shlex.join(self._words) else ()
        return replace(spec, model="wrap", command=command, port=self._port)

    def _bind(self, setup: Setup, folder: str | None) -> None:
        WrappedCommand(setup, self._words, folder, self._port).bind()


def wrap(
    command: Sequence[str | os.PathLike[str]],
    *,
    home: Home | None = None,
    run_id: str | None = None,
    port: int | None = None,
    **options: Any,
) -> Result:
    """Run a command with its model calls under a cap. Further keywords are the fields of `Settings`.

    `port` fixes the gateway's port on 127.0.0.1, for a program that reads its address from a file.
    """
    wrapper = Wrapper(command, port=port, home=home, **options)
    return wrapper.run(wrapper.goal, run_id=run_id)
