"""The headers that a user adds to each request. Any value may be a secret."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from loopwarden.errors import UsageError
from loopwarden.masking import MASK, VARIABLE

_LINE = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*(\S.*?)\s*", re.ASCII)
_OURS = ("host", "connection", "content-length", "content-type", "content-encoding", "transfer-encoding")
# These name an account or a feature, and open nothing without a key.
_NO_SECRET = re.compile(
    r"anthropic-(workspace-id|beta|version)|openai-(organization|project|beta)|http-referer|x-title|user-agent",
    re.IGNORECASE,
)
_ONLY_VARIABLES = re.compile(rf"((Bearer|Basic) )?({VARIABLE.pattern}:?)+")


def header_lines(given: Any, what: str = "a header") -> tuple[str, ...]:
    """A mapping, one `Name: value` or a list of them, as such lines. No message quotes a value."""
    if isinstance(given, Mapping):
        given = [f"{name}: {value}" if isinstance(value, str) else None for name, value in given.items()]
    lines = []
    for line in given if isinstance(given, list | tuple) else [given]:
        if not (isinstance(line, str) and _sendable(line) and (match := _LINE.fullmatch(line.strip()))):
            raise UsageError(f"{what} is written 'Name: value', on one line and in ASCII")
        if match[1].lower() in (*_OURS, "accept-encoding"):
            raise UsageError(f"{what} cannot set {match[1]}, which loopwarden sets itself")
        lines.append(f"{match[1]}: {match[2]}")
    return tuple(lines)


def storable_header(line: str) -> str:
    """The line without its value, unless that is known to be no secret or only names variables."""
    name, value = line.split(": ", 1)
    return line if _NO_SECRET.fullmatch(name) or _ONLY_VARIABLES.fullmatch(value) else f"{name}: {MASK}"


def read_headers(lines: Iterable[str]) -> dict[str, str]:
    """The headers as they are sent, with each `${NAME}` read from the environment."""
    headers = {}
    for name, value in (line.split(": ", 1) for line in lines):
        if value == MASK:
            raise UsageError(
                f"the value of the header {name} was not stored, as it may be a secret; give it again with "
                f"--header, or as '{name}: ${{VARIABLE}}', which can be stored"
            )
        for variable in VARIABLE.findall(value):
            if not (found := os.environ.get(variable, "").strip()) or not _sendable(found):
                raise UsageError(f"the header {name} needs {variable} to be set, to one line of ASCII")
        headers[name.lower()] = VARIABLE.sub(lambda match: os.environ[match[1]].strip(), value)
    return headers


def secrets_among(headers: Mapping[str, str]) -> list[str]:
    """The values that must not be shown, each without a scheme such as `Bearer`."""
    values = (value for name, value in headers.items() if not _NO_SECRET.fullmatch(name))
    return [value.removeprefix("Bearer ").removeprefix("Basic ") for value in values]


def _sendable(text: str) -> bool:
    return text.isascii() and text.isprintable()
