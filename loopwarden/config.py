"""Where the CLI's settings come from: flags beat the environment, which beats the file."""

from __future__ import annotations

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loopwarden import envfiles
from loopwarden.amounts import count
from loopwarden.errors import UsageError
from loopwarden.integrations.mcp_address import anchored
from loopwarden.settings import DEFAULTS, OPTIONS, Parser, Settings, known_name
from loopwarden.textfiles import read_text

FILE = "loopwarden.toml"
PREFIX = "LOOPWARDEN_"
_SWITCH, _TEXT, _TEXTS = OPTIONS["stream"].parse, OPTIONS["system"].parse, OPTIONS["protect"].parse
# Flags that belong to a command, and not to the run that it starts.
_OF_COMMANDS: dict[str, Parser] = {
    "json": _SWITCH,
    "verbose": _SWITCH,
    "run_id": _TEXT,
    "goal_file": _TEXT,
    "host": _TEXT,
    "port": count,
    "allow_host": _TEXTS,
}
_KEYS = (*OPTIONS, *_OF_COMMANDS, "home")
_MONEY = {"budget", "cost", "usd", "spend"}
_ASSIGNMENT = re.compile(r"\s*([\w-]+)\s*=\s*(\S.*)")
_CURLY = re.compile("[\u2018\u201c](.*)[\u2019\u201d]")


def load(flags: Mapping[str, Any], path: Path | None = None) -> Settings:
    """The settings from all three sources. An error names the file or the variable."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    file = find(path)
    for layer in (_from_file(file), _from_environment(), _from_flags(flags)):
        for name, value, origin in layer:
            values[name], origins[name] = value, origin
    for name in sorted(values, key=lambda name: name != "budget_unit"):  # it says how to read the budget
        with _blaming(origins[name]):
            Settings().updated({"budget_unit": values.get("budget_unit"), name: values[name]})
    return Settings(config_files=(str(file),) if file else ()).updated(values)


def find(path: Path | None = None) -> Path | None:
    """The config file: the one given, else `$LOOPWARDEN_CONFIG`, else `loopwarden.toml` if it is here."""
    if named := path or os.environ.get(f"{PREFIX}CONFIG"):
        return Path(named).expanduser()
    # A sandboxed command that is running here has an empty folder of this name, so that it can plant no file.
    return Path(FILE) if os.path.lexists(FILE) and not os.path.isdir(FILE) else None


def home(path: Path | None = None) -> str | None:
    """The file's `home`, unless the environment has one.

    The other keys are not checked, so that a mistake in one cannot keep anyone from cancelling a run.
    """
    if os.environ.get(f"{PREFIX}HOME") or os.environ.get(f"{PREFIX}DATABASE_URL") or not (file := find(path)):
        return None
    value = next((value for key, value in _parse(file).items() if key.lower() == "home"), None)
    if value is None:
        return None
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"{file}: home must be a folder or a PostgreSQL URL")
    return value if "://" in value or value == ":memory:" else _beside(file, value)


def command_flags(wanted: Collection[str], path: Path | None = None) -> dict[str, Any]:
    """What the file says of these flags of a command. As with `home`, other keys are not checked."""
    found: dict[str, Any] = {}
    if wanted and (file := find(path)):
        for key, value in _parse(file).items():
            if (name := key.lower().replace("-", "_")) in wanted and name in _OF_COMMANDS:
                with _blaming(str(file)):
                    value = _OF_COMMANDS[name](value, name)
                found[name] = Path(_beside(file, value)) if name == "goal_file" else value
    return found


def load_dotenv(path: Path | None = None) -> None:
    """Add the `.env` of this folder to the environment, then the config file's. Nothing set is replaced."""
    _load_dotenv(Path(".env"))
    if (file := find(path)) and file.parent.resolve() != Path.cwd():
        _load_dotenv(file.parent / ".env")


def _load_dotenv(file: Path) -> None:
    if not file.is_file() and not file.is_fifo():  # a virtual environment can have this name
        return
    lines = envfiles.parse(read_text(file))
    for line in lines:
        # Other programs' lines are theirs to judge, but a lost line of ours could be the budget.
        unread = line.value is None and (line.key or line.error) and PREFIX in line.original.string.upper()
        if unread or re.search(rf"\W{PREFIX}", line.key or "", re.IGNORECASE):  # as in $env:NAME
            blank = line.original.string.removesuffix(line.original.string.lstrip())
            number = line.original.line + blank.count("\n")
            raise UsageError(f"{file}, line {number}: write NAME=value, and close any quotes")
    try:
        envfiles.load(lines)
    except (ValueError, OSError) as error:
        raise UsageError(f"{file}: {error}") from None


# Each layer yields a setting's name, its value as it was typed, and where it is from.
_Layer = Iterator[tuple[str, Any, str]]


def _from_flags(flags: Mapping[str, Any]) -> _Layer:
    return ((known_name(key, OPTIONS), value, "") for key, value in flags.items())


def _from_environment() -> _Layer:
    for variable, text in sorted(os.environ.items(), reverse=True):  # the usual capitals come last, and win
        if not variable.upper().startswith(PREFIX) or not text.strip():
            continue
        name, value = variable[len(PREFIX) :].lower().replace("-", "_"), text
        if name not in OPTIONS:
            # Only a near miss is an error, as containers set variables such as LOOPWARDEN_PORT themselves.
            close = difflib.get_close_matches(name, OPTIONS, 1, 0.8)
            close += ["budget"] if _MONEY.intersection(name.split("_")) else []
            if close and name != "database_url":
                raise UsageError(f"unknown variable {variable}; did you mean {PREFIX}{close[0].upper()}?")
            continue
        if OPTIONS[name].metavar == "TEXT":  # words for a model, where a path or a command stays as its bytes
            value = text.encode(errors="surrogateescape").decode(errors="replace")
        if isinstance(DEFAULTS[name], tuple) and text.lstrip().startswith("["):
            with suppress(tomllib.TOMLDecodeError):  # then it is one value, such as the glob [ab].py
                value = tomllib.loads(f"list = {text}")["list"]
        yield name, value, variable


def _from_file(file: Path | None) -> _Layer:
    if file is None:
        return
    seen = set()
    for key, value in _parse(file).items():
        with _blaming(str(file)):
            if isinstance(value, dict):
                raise UsageError(f"there are no sections; remove [{key}] and keep its keys at the top")
            if (name := known_name(key, _KEYS)) in seen:
                raise UsageError(f"{name} is set twice")
            seen.add(name)
            if name in ("workspace", "tasks"):
                value = _beside(file, OPTIONS[name].parse(value, name))
            elif name in ("tools", "read"):
                value = [_beside(file, each) for each in _TEXTS(value, name)]
            elif name == "mcp":
                value = [anchored(each, file.parent) for each in OPTIONS[name].parse(value, name)]
        if name in OPTIONS:
            yield name, value, str(file)


def _parse(file: Path) -> dict[str, Any]:
    """TOML, in which a value on one line may go without its quotes: `budget = $5`."""
    lines = read_text(file).split("\n")
    for _ in range(2 * len(_KEYS)):
        try:
            # A float stays as it was typed, so that money is exact and 50.000 is seen to be ambiguous.
            return tomllib.loads("\n".join(lines) + "\n", parse_float=str)
        except RecursionError:
            raise UsageError(f"{file}: its lists are nested too deeply") from None
        except ValueError as error:
            # Only the line that the parser refuses is touched, so no text inside a string can be.
            where = re.search(r"at line (\d+)", str(error))
            at = int(where[1]) - 1 if where else 0
            if not where or (mended := _mended(lines[at])) == lines[at]:
                cause = str(error).replace("Cannot overwrite a value", "a key is set twice")
                raise UsageError(f'{file}: {cause}; each line reads key = "value"') from None
            lines[at] = mended
    raise UsageError(f"{file} has more keys than there are settings")


def _mended(line: str) -> str:
    """The line with plain spaces around its key, and quotes around a value that has none."""
    if not (match := _ASSIGNMENT.fullmatch(line)):
        return line
    key, rest = match.groups()
    if rest[0] in "\"'[{#":
        return f"{key} = {rest}"
    value, *comment = re.split(r"\s#", rest, maxsplit=1)
    # The # may be part of the value: inside a quote, or as in "fix issue #12".
    if comment and (value.count('"') % 2 or value.count("'") % 2 or comment[0][:1].isdigit()):
        return line
    value = value.strip()
    if curly := _CURLY.fullmatch(value):
        value = curly[1]
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def _beside(file: Path, path: str) -> str:
    return str((file.parent / os.path.expanduser(path)).resolve())


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{origin}: {error}" if origin else str(error)) from None
