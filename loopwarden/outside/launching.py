"""The command line, the environment and the view of the machine for one run of a coding agent."""

from __future__ import annotations

import asyncio
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

from loopwarden.errors import UsageError
from loopwarden.models.address import Address
from loopwarden.models.profiles import profile_for, split
from loopwarden.outside.programs import PROMPT, Options, Program
from loopwarden.processes import Access, Launch
from loopwarden.settings import DEFAULTS, Settings
from loopwarden.text import storable

_PORT = 47821  # in the sandbox's own network, where only the model's servers could want it too
FORWARDED = f"http://127.0.0.1:{_PORT}"
_LONGEST_ARGUMENT = 120_000  # bytes; Linux takes 128 KiB
_LEADS_ELSEWHERE = "ANTHROPIC_|OPENAI_"
_MOVES_THE_HOME = r"XDG_\w+_HOME"


@dataclass(frozen=True, slots=True)
class Task:
    """What one run of a program is asked to do."""

    prompt: str
    conversation: str = ""
    """The id of its own conversation to resume, if any."""
    instructions: str = ""


@dataclass(frozen=True, slots=True)
class Launcher:
    """A program as it is installed here, with the run's settings."""

    program: Program
    settings: Settings
    root: Path
    path: str

    @classmethod
    def find(cls, program: Program, settings: Settings, root: Path) -> Launcher:
        return cls(program, settings, root, find_program(os.path.expanduser(program.options.words[0]), root))

    @property
    def model(self) -> tuple[str, str]:
        """Its provider and name, which are empty where the program chooses."""
        if self.settings.model != DEFAULTS["model"]:
            return split(self.settings.model)
        default = "" if self.settings.own_login else self.program.default_model
        return split(default) if default else ("", "")

    @property
    def formats(self) -> list[str]:
        """The one that it will speak: the model's own if it can. Empty for a program that we do not know."""
        if len(spoken := list(self.program.gateway)) < 2:
            return spoken
        address = Address.parse(self.settings.base_url) if self.settings.base_url else None
        return [profile_for(*self.model, address).format]

    @property
    def needs_instructions(self) -> bool:
        """Whether the project's instructions must go in the prompt, as it has no other way to get them."""
        return not (self.program.instruct or any((self.root / name).is_file() for name in self.program.reads))

    def through_gateway(
        self,
        task: Task,
        base: Mapping[str, str],
        gateway: Mapping[str, str],
        home: Path | None,
    ) -> Launch:
        """With the `gateway`'s variables in place of any that lead elsewhere. A sandbox needs no `home`."""
        elsewhere = [_LEADS_ELSEWHERE, self.program.own_variables, *([_MOVES_THE_HOME] if home else [])]
        kept = {name: value for name, value in base.items() if not re.match("|".join(elsewhere), name)}
        options = next((self.program.gateway[each] for each in self.formats), Options())
        env = kept | dict(gateway) | unproxied(base) | ({"HOME": str(home)} if home else {})
        return self._launch(task, options, env, gateway)

    def with_own_login(self, task: Task, base: Mapping[str, str]) -> Launch:
        """With the network, its login and its settings. We do not look into them."""
        login = self.program.login
        env = dict(base) | {name: os.environ[name] for name in login.variables if name in os.environ}
        launch = self._launch(task, Options(login.model if self.model[1] else ()), env, {})
        defined = {name: value for name, value in env.items() if value}
        named = (Path(os.path.expanduser(Template(each).safe_substitute(defined))) for each in login.places)
        places = [place.resolve() for place in named if place.is_absolute()]

        def shown(names: tuple[str, ...]) -> dict[Path, Path]:
            paths = (Path(os.path.normpath(place / name)) for place in places for name in names)
            return {path: path for path in paths if path.exists()}

        access = replace(launch.access, network=True, own=places)
        return replace(
            launch, access=replace(access, readable=shown(login.config), writable=shown(login.files))
        )

    def _launch(self, task: Task, more: Options, env: dict[str, str], gateway: Mapping[str, str]) -> Launch:
        own, (provider, model) = self.program.options, self.model
        if not self.program.fields:  # the user's own words, in which only the prompt is filled in
            words = [word.replace(PROMPT, _argument(task.prompt)) for word in own.words[1:]]
            return Launch([self.path, *words], env, Access(programs=self._needed(own.words[1:])))
        values = {
            **gateway,
            "provider": provider,
            "model": model,
            "conversation": task.conversation,
            "instructions": _argument(task.instructions),
            "command_milliseconds": str(round(self.settings.command_timeout * 1000)),
        }
        words = [*own.words[1:], *more.words]
        words += self.program.instruct if task.instructions else ()
        words += self.program.resume if task.conversation else ()
        for name, value in _filled({**own.variables, **more.variables}, values).items():
            env[name] = value if isinstance(value, str) else json.dumps(value)
        access = Access(programs=self._needed(()))
        return Launch([self.path, *_filled(words, values)], env, access, input=task.prompt)

    def _needed(self, arguments: tuple[str, ...]) -> list[str]:
        """The paths that it is started from."""
        scripts = [word for word in arguments if "/" in word and os.path.isfile(self.root / word)]
        return [self.path, *(os.path.normpath(self.root / each) for each in scripts)]


def find_program(name: str, folder: Path) -> str:
    """The path that a shell in `folder` would run."""
    if path := shutil.which(folder / name if "/" in name else name):
        return os.path.abspath(path)
    if os.path.isfile(folder / name):
        raise UsageError(f"{name} is not executable, or not on PATH; name its interpreter, such as python")
    raise UsageError(f"there is no program {name}; install it, or put it on PATH")


def with_socket(launch: Launch, socket: Path) -> Launch:
    """The launch with a way from the sandbox to the gateway."""
    return replace(launch, access=replace(launch.access, ports={_PORT: socket}))


async def ended(program: asyncio.Task[Any]) -> None:
    """Wait until the processes of a program that is being ended are gone. A cancel waits for that too."""
    cancel = None
    while not program.done():
        try:
            await asyncio.wait([program])
        except asyncio.CancelledError as error:
            cancel = error
    if cancel:
        raise cancel


def unproxied(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep calls to the gateway away from the user's proxy."""
    hosts = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    return dict.fromkeys(("NO_PROXY", "no_proxy"), "*" if hosts.startswith("*,") else hosts)


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_filled(name, values): _filled(each, values) for name, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, values) for each in value]
    return Template(value).substitute(values)


def _argument(prompt: str) -> str:
    """The prompt as one argument, which fits and cannot be taken for an option."""
    data, half = storable(prompt).encode(), _LONGEST_ARGUMENT // 2
    if len(data) > _LONGEST_ARGUMENT:
        data = b"%b\n[... cut ...]\n%b" % (data[:half], data[-half:])
    return " " * data.startswith(b"-") + data.decode(errors="ignore")
