"""The options that commands share. Those for settings are made from the Settings class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from loopwarden.settings import DEFAULTS, OPTIONS

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.", show_default=False)]
RunOrLatest = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="The run's id, if not the latest run.", show_default=False),
]
NewId = Annotated[
    str | None, typer.Option("--run-id", metavar="ID", help="The new run's id, if not a random one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log every event to standard error.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Once it is under way, print its id and let it outlive the terminal.")
]
Detached = Annotated[bool, typer.Option("--detached", hidden=True)]
"""This is the process that `--detach` has started."""
HomeDir = Annotated[
    str | None,
    typer.Option(
        "--home", metavar="DIR", help="The journal's folder, if not $LOOPWARDEN_HOME or .loopwarden."
    ),
]
Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The config file, if not loopwarden.toml."),
]


def setting_flags(*names: str, **helps: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command a flag for each named setting, or for all. Those typed arrive in its `flags`.

    `helps` describe the settings that have another meaning or default in this command.
    """
    chosen = names or tuple(OPTIONS)

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_flags(**given: Any) -> Any:
            flags = {name: value for name in chosen if (value := given.pop(name)) not in (None, [])}
            return command(flags=flags, **given)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [each for each in own if each.name != "flags"]
        parameters += [_flag(name, helps.get(name)) for name in chosen]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def shown_default(name: str) -> str:
    """A setting's default as it would be typed, or nothing if it is off or has none."""
    default = DEFAULTS[name] or ""
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default).removesuffix(".0")


def _flag(name: str, own_help: str | None) -> inspect.Parameter:
    option, default, flag = OPTIONS[name], DEFAULTS[name], name.replace("_", "-")
    kind: Any = (list[str] if default == () else str) if option.metavar else bool
    shown = shown_default(name)
    info = typer.Option(
        f"--{flag}" if option.metavar else f"--{flag}/--no-{flag}",
        metavar=option.metavar or None,
        help=own_help or option.help + (f" [default: {shown}]" if shown else ""),
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )
