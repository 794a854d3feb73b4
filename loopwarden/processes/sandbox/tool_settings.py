"""The user's settings for package managers, such as a mirror's address, without the logins beside them."""

from __future__ import annotations

import configparser
import contextlib
import io
import json
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loopwarden.processes.environment import holds_a_login
from loopwarden.processes.paths import real
from loopwarden.processes.toolchains import places
from loopwarden.settings import Settings

_PIP = r"\w+\.(index-url|extra-index-url|no-index|find-links|trusted-host|cert|timeout|break-system-packages)"
_KEPT = {
    ".config/pip/pip.conf": _PIP,
    ".pip/pip.conf": _PIP,
    ".config/uv/uv.toml": r"index|index-url|extra-index-url|no-index|find-links|offline|native-tls|python-.*",
    ".config/pypoetry/config.toml": r"(virtualenvs|installer)\..*",
    ".config/mise/config.toml": r"tools\..*",
    ".npmrc": r"(@[\w.-]+:)?registry|prefix|cafile|offline|prefer-offline|legacy-peer-deps|ignore-scripts",
    ".cargo/config.toml": r"(build|target|source|net|profile|alias)\..*|registries\.[^.]+\.index",
    ".gradle/gradle.properties": r"org\.gradle\.(java\.home|parallel|caching|workers\.max)",
}
"""For each file, the keys that are passed on."""
_OFFLINE = {
    "UV_OFFLINE": "1",
    "CARGO_NET_OFFLINE": "true",
    "PIP_RETRIES": "0",
    "npm_config_prefer_offline": "true",
    "npm_config_fetch_retries": "0",
}


def offline_variables(
    env: Mapping[str, str], home: Path, settings: Settings, texts: Iterable[str], empty: Collection[Path]
) -> dict[str, str]:
    """With no network, package managers must make do with their caches, unless a mirror is in reach.

    `texts` are their settings files, and `empty` the caches that commands get without their contents.
    """
    said = "\n".join([*(env[name] for name in env.keys() - set(settings.env)), *texts])
    if any(f":{port}" in said for port in settings.allow_port):
        return {}
    variables = dict(_OFFLINE)
    if any(real(cache) in empty for cache in places(".cache/uv", env, home)):
        variables["UV_NO_SYNC"] = "1"  # it would build the copy again, and has nothing to do it with
    return {name: value for name, value in variables.items() if name not in env}


def tool_settings(env: Mapping[str, str], home: Path) -> Iterator[tuple[Path, str]]:
    """Each such file that the user has, with the text that commands get."""
    for name, keys in _KEPT.items():
        keep = _toml if name.endswith(".toml") else _ini if name.endswith(".conf") else _lines
        for file in places(name, env, home):
            with contextlib.suppress(OSError, ValueError, TypeError, configparser.Error):
                if file.is_file():
                    yield file, keep(file.read_text("utf-8"), keys)


def _is_kept(keys: str, key: str, value: str) -> bool:
    return bool(re.fullmatch(keys, key.strip().replace("_", "-"))) and not holds_a_login(value)


def _lines(text: str, keys: str) -> str:
    return "".join(f"{line}\n" for line in text.splitlines() if _is_kept(keys, *line.partition("=")[::2]))


def _ini(text: str, keys: str) -> str:
    given, kept = configparser.RawConfigParser(), configparser.RawConfigParser()
    given.read_string(text)
    for name in given.sections():
        kept[name] = {
            key: value for key, value in given[name].items() if _is_kept(keys, f"{name}.{key}", value)
        }
    kept.write(written := io.StringIO())
    return written.getvalue()


def _toml(text: str, keys: str) -> str:
    def lines(value: Any, *path: str) -> Iterator[str]:
        if isinstance(value, dict):
            for key, each in value.items():
                yield from lines(each, *path, key)
        elif _is_kept(keys, ".".join(path), written := _inline(value)):
            yield f"{'.'.join(map(_inline, path))} = {written}\n"

    return "".join(lines(tomllib.loads(text)))


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)} = {_inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return json.dumps(value, ensure_ascii=False)
