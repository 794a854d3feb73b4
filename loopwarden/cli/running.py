"""The commands that drive a run."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopwarden.amounts import show_dollars
from loopwarden.cli.inputs import GoalFile, GoalText, read_goal
from loopwarden.cli.options import (
    Config,
    Detach,
    Detached,
    HomeDir,
    Json,
    NewId,
    RunId,
    Verbose,
    setting_flags,
)
from loopwarden.cli.output import note, report, say, say_json, stdout_set_aside
from loopwarden.errors import UsageError
from loopwarden.settings import CHANGEABLE, WRAP_SETTINGS, Settings

if TYPE_CHECKING:
    from loopwarden.journal import RunSpec

Words = Annotated[str | None, typer.Option("--say", metavar="TEXT", help="New guidance for the model.")]


@setting_flags()
def run(
    goal: GoalText = None,
    *,
    goal_file: GoalFile = None,
    flags: dict[str, Any],
    config: Config = None,
    run_id: NewId = None,
    home: HomeDir = None,
    as_json: Json = False,
    verbose: Verbose = False,
    detach: Detach = False,
    detached: Detached = False,
) -> int:
    """Work on a goal until it is done, stopped or parked."""
    from loopwarden import launch
    from loopwarden.cli.driving import drive
    from loopwarden.config import load

    if detach and not detached:
        return _detach(run_id, home, as_json)
    settings = load(flags, config)
    text = "" if settings.tasks and goal is None and goal_file is None else read_goal(goal, goal_file)
    with stdout_set_aside():
        ready = launch.starting(settings, text, home=home, run_id=run_id)
    return drive(ready, as_json=as_json, verbose=verbose, home=home, detached=detached)


@setting_flags(
    *WRAP_SETTINGS,
    model="Send every request to this model, whichever it names.",
    max_output_tokens="The most tokens in one reply. If unset, a request's own cap is kept. [default: 16384]",
    on_escalate="What to do when a call could pass 95% of the budget: continue or stop. [default: continue]",
    env="Give the command this variable, even if it is a provider's key or comes from .env.",
)
def wrap(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    *,
    flags: dict[str, Any],
    port: Annotated[
        int | None, typer.Option(metavar="N", help="The gateway's port on 127.0.0.1. [default: any free one]")
    ] = None,
    config: Config = None,
    run_id: NewId = None,
    home: HomeDir = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> int:
    """Run any program with its model calls under the cap.

    It gets a local gateway in ANTHROPIC_BASE_URL and OPENAI_BASE_URL, with throwaway keys. It is not
    sandboxed, so a program with its own network and keys can go round the cap.
    """
    from loopwarden import launch
    from loopwarden.cli.driving import drive
    from loopwarden.config import load

    loaded = load(flags, config)  # the file may also describe a job, which is not for this command
    settings = Settings().updated({name: getattr(loaded, name) for name in WRAP_SETTINGS})
    ready = launch.wrapping(command, settings, home=home, run_id=run_id, port=port)
    return drive(ready, as_json=as_json, verbose=verbose, home=home)


@setting_flags()
def dry_run(
    goal: GoalText = None,
    *,
    goal_file: GoalFile = None,
    flags: dict[str, Any],
    config: Config = None,
    home: HomeDir = None,
    as_json: Json = False,
) -> int:
    """Show the calls that the model would make first, and run none."""
    from loopwarden import launch
    from loopwarden.config import load

    with stdout_set_aside():
        plan = launch.build(load(flags, config), home=home).dry_run(read_goal(goal, goal_file))
    if plan.result.stop_reason != "dry_run":
        return report(plan.result, as_json=as_json, home=home)
    if as_json:
        calls = [{"name": call.name, "arguments": call.arguments} for call in plan.calls]
        say_json(plan.result.to_dict() | {"content": plan.text, "calls": calls})
    else:
        lines = [
            f"would call {call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in plan.calls
        ]
        say("\n".join(filter(None, [plan.text, *lines])))
    tokens, cost = plan.result.tokens_used, show_dollars(plan.cost)
    note(f"No tool ran. The planning call took {tokens:,} tokens and cost {cost}.")
    return 0


@setting_flags(*CHANGEABLE)
def resume(
    run_id: RunId,
    *,
    flags: dict[str, Any],
    words: Words = None,
    config: Config = None,
    home: HomeDir = None,
    as_json: Json = False,
    verbose: Verbose = False,
    detach: Detach = False,
    detached: Detached = False,
) -> int:
    """Go on with a parked or interrupted run, under its stored settings.

    A setting that is given here changes for the rest of the run.
    """
    from loopwarden import launch, open_store
    from loopwarden.cli.driving import drive

    store = open_store(home, create=False)
    if (result := store.run(run_id).result).state.terminal:
        if words is not None:
            store.say(run_id, words)  # this raises an error that says what to do instead
        return report(result, as_json=as_json, home=home)
    if store.spec(run_id).queue:
        from loopwarden.cli.fleet import resume_on_workers

        if detach:
            raise UsageError(f"run {run_id} is driven by workers, so it needs no --detach")
        if words is not None and not flags:
            store.say(run_id, words)
        return report(resume_on_workers(store, run_id, flags), as_json=as_json, home=home)
    if detach and not detached:
        return _detach(run_id, home, as_json)
    config = config and config.expanduser().absolute()  # before the working folder changes
    flags = _enter_folder(store.spec(run_id), flags)
    with stdout_set_aside():
        ready = launch.resuming(store, run_id, _own_settings(config), flags, words)
    return drive(ready, as_json=as_json, verbose=verbose, home=home, detached=detached)


@setting_flags()
def continue_(
    source: RunId,
    *,
    flags: dict[str, Any],
    from_step: Annotated[
        int | None,
        typer.Option(metavar="N", help="Go back to this step's history and folder. 0 is the start."),
    ] = None,
    words: Words = None,
    config: Config = None,
    run_id: NewId = None,
    home: HomeDir = None,
    as_json: Json = False,
    verbose: Verbose = False,
    detach: Detach = False,
    detached: Detached = False,
) -> int:
    """Start a new run from an ended one's history and settings, or from a step of a parked one too.

    Without --budget, it gets what was left of the old run's.
    """
    from loopwarden import launch, open_store
    from loopwarden.cli.driving import drive

    store = open_store(home, create=False)
    spec = store.spec(source)
    if detach and not detached:
        return _detach(run_id, home, as_json)
    config = config and config.expanduser().absolute()  # before the working folder changes
    flags = _enter_folder(spec, flags)
    with stdout_set_aside():
        ready = launch.continuing(
            store, source, _own_settings(config), flags, say=words, run_id=run_id, from_step=from_step
        )
    return drive(ready, as_json=as_json, verbose=verbose, home=home, detached=detached)


def _detach(run_id: str | None, home: str | None, as_json: bool) -> int:
    from loopwarden.cli.detaching import detach

    return detach(run_id, home=home, as_json=as_json)


def _own_settings(path: Path | None) -> Settings:
    """Secret URLs and headers are not stored, so they come from the environment or the config file again."""
    from loopwarden import config

    with contextlib.suppress(UsageError):  # a mistake in another key must not keep a run from going on
        return config.load({}, path)
    return Settings(config_files=(str(file),) if (file := config.find(path)) else ())


def _enter_folder(spec: RunSpec, flags: dict[str, Any]) -> dict[str, Any]:
    """Move to the folder that the run's tools work in. Returns the flags, with paths as they were meant."""
    from loopwarden import config, launch

    paths: dict[str, Any] = {
        name: flags[name] for name in ("tools", "mcp", "workspace", "tasks") if name in flags
    }
    typed = launch.absolute(Settings().updated(paths))
    if folder := launch.other_folder(spec):
        os.chdir(folder)
        config.load_dotenv(folder / config.FILE)
    return flags | {name: getattr(typed, name) for name in paths}
