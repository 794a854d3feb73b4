"""A commented config file to start from."""

from __future__ import annotations

import itertools
import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from loopwarden.cli.output import note
from loopwarden.errors import UsageError
from loopwarden.settings import DEFAULTS, OPTIONS

_HEAD = """\
# Settings for loopwarden. Remove the "# " before a key to use it.
# Flags beat LOOPWARDEN_* variables, which beat this file. Paths are relative to this file.
# API keys go in the environment or in .env, never here.

## The journal's folder, for every command.
# home = ".loopwarden"
"""
# What to show for a setting that has no default, by its name or else by its flag's placeholder.
_EXAMPLES = {
    "budget": "$5",
    "max_tokens": "500k",
    "context_window": "128k",
    "patience": 10,
    "min_gain": "1%",
    "repeats": 5,
    "shared_budget": "nightly",
    "system": "You are a careful engineer.",
    "until": "pytest -q",
    "score": "python score.py",
    "metric": "val_loss",
    "wait_out": "6h",
    "fallback": ["openai:gpt-6.1-terra"],
    "notify": ["${NOTIFY_URL}"],
    "notify_command": "cat >> notifications.jsonl",
    "agent": "claude",
    "allow_port": [5432],
    "read": ["~/datasets"],
    "N": 200,
    "URL": "http://localhost:8080/v1",
    "IN,OUT": "3,15",
    "LEVEL": "low",
    "TIME": "1h30m",
    "FILE.py": ["tools.py"],
    "CMD|URL": ["python server.py"],
    "DIR": ".",
    "SCORE": 0.95,
    "GLOB": ["tests/**"],
}


def init(path: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("loopwarden.toml")) -> None:
    """Write a config file that explains every setting."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_template())
    except FileExistsError:
        raise UsageError(f"{path} exists already, and was left as it is") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    note(f"wrote {path}")


def _template() -> str:
    parts = [_HEAD]
    for group, names in itertools.groupby(OPTIONS, lambda name: OPTIONS[name].group):
        parts += [f"\n#### {group}\n", *map(_entry, names)]
    return "\n".join(parts)


def _entry(name: str) -> str:
    option, value = OPTIONS[name], DEFAULTS[name]
    text = option.help
    if value in (None, ()):
        value = _EXAMPLES.get(name, _EXAMPLES.get(option.metavar, option.metavar))
        text += " For example:"
    elif option.metavar == "TIME" and isinstance(value, float):
        value = f"{value:g}s"
    comment = textwrap.fill(text, 100, initial_indent="## ", subsequent_indent="## ")
    return f"{comment}\n# {name.replace('_', '-')} = {json.dumps(value)}\n"
