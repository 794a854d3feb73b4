"""Both sides of `--detach`: the command that waits until the run is under way, and the run's own process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator

from loopwarden import envfiles
from loopwarden.agent import Extension, Setup
from loopwarden.background import Log, spawn
from loopwarden.cli.output import note, report, say, say_json
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import IN_MEMORY, RunInfo, Store, open_store
from loopwarden.journal.names import new_run_id
from loopwarden.summary import home_flag

_UNDER_WAY = "detached pid="
_FIRST_REPLY_SECONDS = 10
"""How long a provider gets to refuse the key or the model while somebody is still there to see it."""
_QUIET_SECONDS = 5


def detach(run_id: str | None, *, home: str | None, as_json: bool) -> int:
    """Run this same command in a process of its own. Returns the exit status."""
    if home == IN_MEMORY:
        raise UsageError("a detached run needs a journal on disk; give another --home")
    store, (command, *words) = open_store(home), sys.argv[1:]
    if run_id is None:
        run_id = new_run_id(None)
        words = ["--run-id", run_id, *words]
    log, before = Log(store, run_id), _stored(store, run_id)
    # It loads `.env` for itself, and so knows which variables to keep from the model's commands.
    process = spawn([command, *words], log, envfiles.environment_without(()), stdin=None)
    try:
        if _is_under_way(process, log):
            _await_reply(process, store, run_id, before.result.tokens_used if before else 0)
    except KeyboardInterrupt:
        process.terminate()  # which pauses the run
        while process.poll() is None:
            _relay(log)
            time.sleep(0.05)
    if process.poll() is None:
        say_json(store.run(run_id).to_dict()) if as_json else say(run_id)
        sys.stdout.flush()
        note(f"run {run_id} goes on without this terminal")
        note(f"  loopwarden logs {run_id}{home_flag(home)} --follow")
        return 0
    _relay(log)
    if not (info := _stored(store, run_id)):
        log.path.unlink()
    if process.returncode or not info:
        return process.returncode if process.returncode > 0 else 128 - process.returncode
    if not as_json:
        say(run_id)
    return report(info.result, as_json=as_json, home=home, content=False)


def _is_under_way(process: subprocess.Popen[bytes], log: Log) -> bool:
    remark_at: float | None = time.monotonic() + _QUIET_SECONDS
    while process.poll() is None:
        if _relay(log):
            return True
        if remark_at and time.monotonic() > remark_at:
            note("waiting for the run's first check; it goes on if you close the terminal")
            remark_at = None
        time.sleep(0.05)
    return False


def _await_reply(process: subprocess.Popen[bytes], store: Store, run_id: str, tokens: int) -> None:
    deadline = time.monotonic() + _FIRST_REPLY_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if store.run(run_id).result.tokens_used > tokens:
            return
        time.sleep(0.05)


def _relay(log: Log) -> bool:
    """Print the log's new lines. Returns whether one says that the run is under way."""
    lines = log.new_lines()
    others = [line for line in lines if not line.partition(" ")[2].startswith(_UNDER_WAY)]
    for line in others:
        note(line)
    return len(others) < len(lines)


def _stored(store: Store, run_id: str) -> RunInfo | None:
    with contextlib.suppress(UnknownRun):
        return store.run(run_id)
    return None


def announcer() -> Extension:
    """In the run's own process: let go of the terminal, and say when the first check has run."""
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    told = False

    async def tell() -> None:
        nonlocal told
        if not told:
            told = True
            note(f"{time.strftime('%H:%M:%S')} {_UNDER_WAY}{os.getpid()}")

    @contextlib.asynccontextmanager
    async def announce(setup: Setup) -> AsyncIterator[None]:
        @contextlib.asynccontextmanager
        async def after_all_others() -> AsyncIterator[None]:
            setup.controller.on_open(tell)
            yield

        if setup.controller.context.depth or not setup.settings.tasks:  # a list's checks run in its tasks
            setup.controller.around(after_all_others)
        yield

    return announce
