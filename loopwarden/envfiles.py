"""`.env` files: loading one for ourselves, and keeping what came from one out of other programs' reach."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from loopwarden.errors import UsageError
from loopwarden.textfiles import read_text

if TYPE_CHECKING:
    from dotenv.parser import Binding

_AT_IMPORT = dict(os.environ)
_loaded: dict[str, str] = {}


def parse(text: str) -> list[Binding]:
    """The lines of a `.env` file, with those that cannot be read."""
    from dotenv.parser import parse_stream

    return list(parse_stream(_stream(text)))


def load(lines: Iterable[Binding]) -> None:
    """Add the variables of a `.env` file to the environment. Nothing set is replaced."""
    for name, value in _values(lines).items():
        if name not in os.environ:
            os.environ[name] = _loaded[name] = value


def read(folder: Path, *, interpolate: bool = True) -> dict[str, str]:
    """The variables of this folder's `.env`, if it has one that can be read."""
    with suppress(UsageError):
        if os.path.isfile(folder / ".env"):  # reading a named pipe could block
            values = _values(parse(read_text(folder / ".env")), interpolate=interpolate)
            return {name: value for name, value in values.items() if "\0" not in value}
    return {}


def _values(lines: Iterable[Binding], *, interpolate: bool = True) -> dict[str, str]:
    from dotenv.main import resolve_variables

    given = [(line.key, line.value) for line in lines if line.key is not None]
    values = resolve_variables(given, override=False) if interpolate else dict(given)
    return {name: value for name, value in values.items() if value is not None}


def environment_without(folders: Iterable[Path]) -> dict[str, str]:
    """Our environment, less what `load` added and what any other code loaded from these folders' `.env`."""
    found = {name for name, value in _loaded.items() if os.environ.get(name) == value}
    for folder in folders:
        values = read(folder, interpolate=False)
        found |= {name for name, value in values.items() if os.environ.get(name) == value or "${" in value}
    inherited = _inherited()
    kept = {name: value for name, value in os.environ.items() if name not in found}
    return kept | {name: inherited[name] for name in found if name in inherited and name in os.environ}


def _inherited() -> dict[str, str]:
    """The environment that this process started with. Only Linux keeps it, so elsewhere it is estimated."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return _AT_IMPORT
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _stream(text: str) -> io.StringIO:
    try:
        os.fsencode(text)
    except UnicodeEncodeError:  # the locale lacks these letters, so they are passed as UTF-8 bytes
        text = os.fsdecode(text.encode())
    return io.StringIO(text)
