"""The commands that steer a run from any process."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import loopwarden
from loopwarden.cli.options import HomeDir, Json, RunId
from loopwarden.cli.output import note, say_json
from loopwarden.summary import next_commands

if TYPE_CHECKING:
    from loopwarden.journal import Result, RunInfo, Store

_PATIENCE = 5.0


def approve(
    run_id: RunId,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="Also raise the cap to this total.")
    ] = None,
    home: HomeDir = None,
    as_json: Json = False,
) -> None:
    """Say yes to a run's question."""
    store = loopwarden.open_store(home, create=False)
    _tell(store, store.answer(run_id, approved=True, budget=budget), "approved", as_json, home)


def deny(run_id: RunId, home: HomeDir = None, as_json: Json = False) -> None:
    """Say no to a run's question."""
    store = loopwarden.open_store(home, create=False)
    _tell(store, store.answer(run_id, approved=False), "denied", as_json, home)


def pause(run_id: RunId, home: HomeDir = None, as_json: Json = False) -> None:
    """Park a run, so that it can be resumed."""
    store = loopwarden.open_store(home, create=False)
    store.request(run_id, "pause")
    _tell(store, _when_served(store, run_id), "pause asked for", as_json, home)


def say(
    run_id: RunId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to tell it.", show_default=False)],
    home: HomeDir = None,
    as_json: Json = False,
) -> None:
    """Tell a live or parked run something, for its next step."""
    store = loopwarden.open_store(home, create=False)
    info = store.say(run_id, text)
    if as_json:
        say_json(info.to_dict())
    note(f"said; run {info.run_id} is {info.status}, and gets it at its next step")
    if not (info.live or info.parent):
        _suggest(store, replace(info.result, question=None) if info.answer else info.result, home)


def cancel(
    run_id: RunId,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for a submitted run's worker.")] = False,
    home: HomeDir = None,
    as_json: Json = False,
) -> None:
    """End a run for good."""
    from loopwarden import launch
    from loopwarden.cli.progress import log_to_stderr

    log_to_stderr(verbose=False, steps=False)  # for a warning, such as that its folder was left as it is
    store = loopwarden.open_store(home, create=False)
    launch.cancel(run_id, home=store, force=force)
    _tell(store, _when_served(store, run_id), "cancel asked for", as_json, home)


def _when_served(store: Store, run_id: str) -> RunInfo:
    deadline = time.monotonic() + _PATIENCE
    while (info := store.run(run_id)).live and time.monotonic() < deadline:
        time.sleep(0.05)
    return info


def _tell(store: Store, info: RunInfo, what: str, as_json: bool, home: str | None) -> None:
    if as_json:
        say_json(info.to_dict())
    if info.result.handover and not info.live and not info.answer:
        note(info.result.handover)
    note(f"{what}; run {info.run_id} is {info.status}")
    if info.live:
        return
    if info.request == "cancel" and not info.result.state.terminal:
        note("  a worker with its folder will end it; if none is left, add --force")
        return
    _suggest(store, replace(info.result, question=None), home)


def _suggest(store: Store, result: Result, home: str | None) -> None:
    for command in next_commands(result, home, store.spec(result.run_id)):
        note(f"  {command}")
