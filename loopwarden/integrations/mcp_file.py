"""The servers of a JSON file such as `.mcp.json`, in the `mcpServers` form that MCP clients share."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from loopwarden.errors import UsageError
from loopwarden.integrations.mcp_address import ServerAddress
from loopwarden.masking import VARIABLE, joined, secrets_in
from loopwarden.text import brief
from loopwarden.textfiles import read_text
from loopwarden.validation import problems

_REFERENCE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class _Server(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str = ""
    headers: dict[str, str] = {}


class _File(BaseModel):
    servers: dict[str, dict[str, object]] = Field(validation_alias=AliasChoices("mcpServers", "servers"))


def read_servers(file: Path, folder: str) -> list[ServerAddress]:
    """Commands start in `folder`. An error says where the fault is, and quotes no value."""
    name, servers = "", []
    try:
        for name, entry in _File.model_validate_json(read_text(file)).servers.items():
            if entry.get("disabled") is not True:
                servers.append(_address(_Server.model_validate(entry), f"{brief(name)} in {file}", folder))
    except ValidationError as error:
        why = brief(problems(error, "the file", [name] if name else []), 400)
        raise UsageError(f"cannot read the MCP servers in {file}: {why}") from None
    if not servers:
        raise UsageError(f"{file} names no MCP server that is enabled")
    return servers


def may_hold_secrets(file: Path) -> bool:
    """Whether any server, enabled or not, has a variable, a header or a credential written out."""
    for entry in _File.model_validate_json(read_text(file)).servers.values():
        groups = (entry.get(key) for key in ("env", "headers"))
        values = [str(value) for group in groups if isinstance(group, dict) for value in group.values()]
        args = entry.get("args")
        words = [str(word) for word in (entry.get("url", ""), *(args if isinstance(args, list) else ()))]
        if secrets_in(joined(words)) or not all(map(_only_names_one, values)):
            return True
    return False


def _only_names_one(value: str) -> bool:
    return bool(re.fullmatch(rf"(\w+ )?{VARIABLE.pattern}", value.replace("${env:", "${")))


def _address(server: _Server, label: str, folder: str) -> ServerAddress:
    if bool(server.command) == bool(server.url):
        raise UsageError(f"the MCP server {label} needs either a command or a url")
    values = (f"{name}={value}" for name, value in (server.headers if server.url else server.env).items())
    words = [server.url] if server.url else [server.command, *server.args]
    folder = os.path.join(folder, os.path.expanduser(server.cwd))
    return ServerAddress(folder, tuple(map(_plain, values)), tuple(map(_plain, words)), label)


def _plain(text: str) -> str:
    """`text` with `${env:NAME}` and `${NAME:-default}` as `${NAME}`, or as the default if that applies."""
    return _REFERENCE.sub(
        lambda match: f"${{{match[1]}}}" if match[2] is None or os.environ.get(match[1]) else match[2], text
    )
