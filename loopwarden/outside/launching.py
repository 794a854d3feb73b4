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
from loopwarden.models.network.address import Address
from loopwarden.models.profiles import profile_for, split
from loopwarden.outside.programs import PROMPT, Options, Program
from loopwarden.outside.user_setup import UserSetup
from loopwarden.processes import Access, Launch
from loopwarden.settings import DEFAULTS, Settings
from loopwarden.text import storable
from loopwarden.workspace.instructions import NAMES, folders, with_imports

_PORT = 47821  # in the sandbox's own network, where only the model's servers could want it too
FORWARDED = f"http://127.0.0.1:{_PORT}"
_LONGEST_ARGUMENT = 120_000  # bytes; Linux takes 128 KiB
_USUAL_OUTPUT = 32_000
_LEADS_ELSEWHERE = "ANTHROPIC_|OPENAI_"


@dataclass(frozen=True, slots=True)
class ProgramInput:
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
    def find(cls, program: Program, settings: Settings, root: Path, path: str | None) -> Launcher:
        """`path` is the PATH that the run began with, if it has begun."""
        if not settings.own_login and any(re.match("--model(=|$)|-m$", word) for word in program.flags):
            raise UsageError("the model must be known for its price, so name it with --model outside --agent")
        search = path and os.pathsep.join([path, *os.get_exec_path()])  # it may have been installed anew
        found = find_program(os.path.expanduser(program.options.words[0]), root, search)
        return cls(program, settings, root, found)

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
        own = profile_for(*self.model, address).format
        return [own if own in spoken else "chat"]

    def misses_instructions(self) -> bool:
        """Whether the built-in agent would get a file of instructions that this program does not read."""
        way = folders(self.root)
        for folder in way:
            ours, its = (_first_file(folder, names) for names in (NAMES, self.program.reads))
            if ours and ours != its:
                imported = with_imports(its, way[0], set()) if its else ()
                if ours.resolve() not in (file.resolve() for file, _ in imported):
                    return True
        return False

    def through_gateway(
        self, given: ProgramInput, base: Mapping[str, str], gateway: Mapping[str, str], user: UserSetup
    ) -> Launch:
        """With the `gateway`'s variables in place of any that lead elsewhere, and with no login."""
        elsewhere = f"{_LEADS_ELSEWHERE}|{self.program.own_variables}"
        kept = {name: value for name, value in base.items() if not re.match(elsewhere, name)}
        options = next((self.program.gateway[each] for each in self.formats), Options())
        options = replace(options, variables={**self.program.user_files.relocation, **options.variables})
        values = {
            **self._values(given),
            **gateway,
            "home": str(user.folder) if user.files.places else None,
        }
        launch = self._launch(given, options, kept | dict(gateway) | unproxied(base), values)
        return replace(launch, access=user.in_own_folder(launch.access, _filled(options.files, values, {})))

    def with_own_login(self, given: ProgramInput, base: Mapping[str, str], user: UserSetup) -> Launch:
        """With the network, its login and its settings."""
        names = self.program.user_files.login_variables
        env = dict(base) | {name: os.environ[name] for name in names if name in os.environ}
        options = Options(self.program.own_model if self.model[1] else ())
        launch = self._launch(given, options, env, self._values(given))
        return replace(launch, access=user.with_login(launch.access))

    def _values(self, given: ProgramInput) -> dict[str, str | int | None]:
        settings, (provider, model) = self.settings, self.model
        window, top = settings.context_window, str(folders(self.root)[0])
        output = settings.max_output_tokens if settings.names("max_output_tokens") else _USUAL_OUTPUT
        return {
            "provider": provider,
            "model": model,
            "window": window,
            "output": window and min(output, window // 4),
            "top": top,
            "quoted_top": json.dumps(top, ensure_ascii=False),
            "conversation": given.conversation,
            "instructions": _argument(given.instructions),
            "command_milliseconds": round(settings.command_timeout * 1000),
        }

    def _launch(
        self, given: ProgramInput, more: Options, env: dict[str, str], values: Mapping[str, Any]
    ) -> Launch:
        program, own = self.program, self.program.options
        for name, value in _filled({**own.variables, **more.variables}, values, {}).items():
            env[name] = value if isinstance(value, str) else json.dumps(value)
        if not program.is_known:  # the user's own words, in which only the prompt is filled in
            words = [word.replace(PROMPT, _argument(given.prompt)) for word in own.words[1:]]
            return Launch([self.path, *words], env, Access(programs=self._needed(own.words[1:])))
        last = [*more.words, *(program.add_instructions if given.instructions else ())]
        last += () if os.path.lexists(folders(self.root)[0] / ".git") else program.without_git
        last += program.resume if given.conversation else ()
        words = [*own.words[1:], *program.flags, *_filled(last, values)]  # of two flags, the later wins
        return Launch([self.path, *words], env, Access(programs=self._needed(())), input=given.prompt)

    def _needed(self, arguments: tuple[str, ...]) -> list[str]:
        """The paths that it is started from."""
        scripts = [word for word in arguments if "/" in word and os.path.isfile(self.root / word)]
        return [self.path, *(os.path.normpath(self.root / each) for each in scripts)]


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)


def find_program(name: str, folder: Path, search: str | None = None) -> str:
    """The path that a shell in `folder` would run."""
    if path := shutil.which(folder / name if "/" in name else name, path=search):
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


def _filled(value: Any, values: Mapping[str, Any], if_empty: Any = None) -> Any:
    """What has a name with no value is left out, and so is an object in which nothing is left."""
    if isinstance(value, dict):
        entries = ((_filled(name, values), _filled(each, values)) for name, each in value.items())
        return {name: each for name, each in entries if each is not None} or if_empty
    if isinstance(value, list):
        return [filled for each in value if (filled := _filled(each, values)) is not None]
    if not isinstance(value, str):
        return value
    names = (template := Template(value)).get_identifiers()
    if any(values[name] is None for name in names):
        return None
    return values[names[0]] if names and value == f"${names[0]}" else template.substitute(values)


def _argument(prompt: str) -> str:
    """The prompt as one argument in UTF-8, which fits and cannot be taken for an option."""
    data, half = storable(prompt).encode(), _LONGEST_ARGUMENT // 2
    if len(data) > _LONGEST_ARGUMENT:
        data = b"%b\n[... cut ...]\n%b" % (data[:half], data[-half:])
    word = os.fsdecode(data.decode(errors="ignore").encode())
    return f" {word}" if word.startswith("-") else word
