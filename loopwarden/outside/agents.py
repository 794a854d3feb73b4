"""Outside programs as agents, so that their runs are started, resumed and steered as any agent's are."""

from __future__ import annotations

import contextlib
import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loopwarden.agent import Agent, Extension, Setup
from loopwarden.agent.agent import model_for
from loopwarden.agent.notifications import no_listeners
from loopwarden.agent.resume import OF_THE_MODEL, carried_over, changed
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
from loopwarden.outside.usage import check_for_agent, check_for_wrap
from loopwarden.outside.worker import ProgramWorker
from loopwarden.outside.wrapping import WrappedCommand
from loopwarden.settings import DEFAULTS, OPTIONS, Settings, known_name
from loopwarden.workspace import Workspace
from loopwarden.workspace.host import Host


class OutsideAgent(Agent, ABC):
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
        super().__init__(tools=(), extensions=extensions, home=home, name=name, clock=clock)
        for topic in ("step", "text", "tool_call"):  # a listener to these would never hear anything
            del self.notifications[topic]
        self.settings = (settings or Settings()).updated(options)
        self._given = set(OPTIONS) if settings else {known_name(key, OPTIONS) for key in options}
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
        if earlier := start.continues or (start.run_id if start.mode != "run" else None):
            spec = store.spec(earlier)
            first = store.started(earlier).metadata.get("settings", {})
            settings, folder = changed(self._carried_over(spec, first, start), start.changes), spec.folder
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

    def _carried_over(self, spec: RunSpec, first: Mapping[str, Any], start: Start) -> Settings:
        """Our settings, with those that we were not given taken from a run that began with `first`."""
        own, now = self.settings, spec.settings.get("model", DEFAULTS["model"])
        switched = start.mode == "resume" and now != own.model == first.get("model", DEFAULTS["model"])
        if switched or "model" not in self._given:
            names = OF_THE_MODEL if switched else ()
            own = own.updated({"model": now} | {name: spec.settings.get(name) for name in names})
        return carried_over(own, self._given, own.model, replace(spec, model=now))


class CodingAgent(OutsideAgent):
    """The workspace job, with a program as its worker: "claude", "codex", "opencode" or a command with
    `{prompt}`. Further keywords are the fields of `Settings`, and `workspace` is required.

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
        self.settings = self.settings.updated({"workspace": self._workspace.folder})

    def _check(self, settings: Settings) -> None:
        check_for_agent(settings)

    def _needs(self) -> tuple[Need, ...]:
        own = Need(
            NeedKind.CODING_AGENT, f"CodingAgent({self.name!r}{', own_login=True' * self.settings.own_login})"
        )
        return own, Need(NeedKind.WORKSPACE, self._workspace.need)

    def _describe(self, spec: RunSpec) -> RunSpec:
        return replace(spec, model=self.name + " (own login)" * self.settings.own_login)

    def _bind(self, setup: Setup, folder: str | None) -> None:
        self._workspace.employ(ProgramWorker(setup, self._program), Host.of(setup))


class Wrapper(OutsideAgent):
    """A command whose model calls go through the gateway. `wrap` makes one and runs it, and
    `Wrapper(command).resume(run_id)` goes on with a run that has parked."""

    has_own_output = True

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        extensions: Iterable[Extension] = (),
        home: Home | None = None,
        clock: Clock | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        words = [] if isinstance(command, str) else [os.fspath(word) for word in command]
        if not words or not words[0] or any("\0" in word for word in words):
            raise UsageError('a command is a list of words, such as ["python", "my_script.py"]')
        self._words = words
        line = blanked(shlex.join(words), known_secrets())
        has_secret = not all(map(str.isdigit, secrets_in(line)))  # `--max-tokens 500` has none
        self.goal = masked(line) if has_secret else line
        """The command as one line, with no secret in it."""
        super().__init__(os.path.basename(words[0]), settings, options, extensions, home, clock)
        if (
            self.settings.on_escalate == "ask"
        ):  # the question would end the command, and no answer could undo that
            self.settings = self.settings.updated({"on_escalate": "continue"})
            self._given.add("on_escalate")

    def _check(self, settings: Settings) -> None:
        check_for_wrap(settings)

    def _needs(self) -> tuple[Need, ...]:
        return (Need(NeedKind.CODE, f"the command {self.goal}"),)

    def _describe(self, spec: RunSpec) -> RunSpec:
        """A command with a secret in it is not stored, and so only its own Wrapper can resume it."""
        return replace(
            spec, model="wrap", command=self._words if self.goal == shlex.join(self._words) else ()
        )

    def _bind(self, setup: Setup, folder: str | None) -> None:
        WrappedCommand(setup, self._words, folder).bind()


def wrap(
    command: Sequence[str | os.PathLike[str]],
    *,
    home: Home | None = None,
    run_id: str | None = None,
    **options: Any,
) -> Result:
    """Run a command with its model calls under a cap. Further keywords are the fields of `Settings`."""
    wrapper = Wrapper(command, home=home, **options)
    return wrapper.run(wrapper.goal, run_id=run_id)
