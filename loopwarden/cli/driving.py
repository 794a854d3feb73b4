"""Driving a run from the command line: signals, progress, and questions on a terminal."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import FrameType

from loopwarden.agent import Runner, Setup
from loopwarden.amounts import show_seconds
from loopwarden.background import Log
from loopwarden.cli.detaching import announcer
from loopwarden.cli.output import note, report, stdout_set_aside
from loopwarden.cli.progress import live_status, log_to_file, log_to_stderr
from loopwarden.concurrency import run_sync
from loopwarden.controller import Context
from loopwarden.controller.driver import pause_grace
from loopwarden.errors import UsageError
from loopwarden.journal import Reason, Result
from loopwarden.launch import Ready, stay_awake


def drive(ready: Ready, *, as_json: bool, verbose: bool, home: str | None, detached: bool = False) -> int:
    """Run until the end, or until a question that nobody is here to answer. Returns the exit status."""
    agent = ready.runner
    log_to_stderr(verbose=verbose)
    agent.extensions += [stay_awake, announcer() if detached else _add_to_log]
    passing = ready.has_own_output and not as_json
    agent.extensions.append(partial(_progress, status_line=sys.stderr.isatty() and not ready.has_own_output))
    output = contextlib.nullcontext if passing else stdout_set_aside
    with _signals_pause(agent), output():
        result = run_sync(ready.go())
    while result.question and _on_terminal() and _settled(agent, result):
        with _signals_pause(agent), output():
            result = agent.resume(result.run_id)
    if detached and result.stop_reason is not Reason.STORE_FAILED:
        return 0  # the journal has the result
    return report(result, as_json=as_json, home=home, content=not passing)


@contextlib.asynccontextmanager
async def _add_to_log(setup: Setup) -> AsyncIterator[None]:
    """A run that was once detached has a log, which must not fall behind."""
    store = setup.controller.context.store
    log = store and Log(store, setup.controller.run_id)
    with log_to_file(log.path) if log and log.path.exists() else contextlib.nullcontext():
        yield


@contextlib.asynccontextmanager
async def _progress(setup: Setup, *, status_line: bool) -> AsyncIterator[None]:
    async def still_waiting(ctx: Context) -> None:
        if (
            ctx.result.stop_reason is Reason.WAITING_OUT
            and (left := (ctx.result.resume_at or 0) - time.time()) > 0
        ):
            note(f"still waiting for the provider; going on in {show_seconds(left)}")

    setup.controller.on_open(still_waiting)
    status_line = status_line and not setup.controller.context.depth
    with live_status(setup.controller) if status_line else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _signals_pause(agent: Runner) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM pauses the run, and a second leaves at once. Both can be resumed."""
    over, signalled = threading.Event(), threading.Event()

    def pause() -> None:
        note(f"pausing; calls get {show_seconds(pause_grace())} to finish; signal again to leave at once")
        agent.pause()
        while not over.wait(0.05):  # the run may not have begun yet
            agent.pause()

    def handle(number: int, frame: FrameType | None) -> None:
        if signalled.is_set():
            if os.isatty(2):
                os.write(2, b"\x1b[?25h\n")  # the status line hid the cursor
            os._exit(128 + number)
        signalled.set()
        threading.Thread(target=pause, daemon=True).start()  # a handler may take no lock

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        over.set()
        for number, handler in before.items():
            signal.signal(number, handler)


def _on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def _settled(agent: Runner, result: Result) -> bool:
    """Ask the question here. False leaves the run parked."""
    assert result.question
    escalation = result.question.reason is Reason.ESCALATION
    note(result.question.text)
    choices = "y, n, a new total budget" if escalation else "y, n"
    while True:
        print(f"{choices}, or Enter for later: ", end="", file=sys.stderr, flush=True)
        try:
            reply = _read_line(lambda: agent.store.run(result.run_id).status != "waiting")
        except KeyboardInterrupt:
            note("")  # the cursor is still on the prompt's line
            reply = ""
        if reply is None:
            note("answered elsewhere")
            return not agent.store.run(result.run_id).live
        try:
            if reply in ("n", "no"):
                agent.deny(result.run_id)
            elif reply in ("y", "yes") or (reply and escalation):
                agent.approve(result.run_id, None if reply in ("y", "yes") else reply)
            elif reply:
                continue
        except UsageError as error:
            note(str(error))
            continue
        return bool(reply)


def _read_line(answered: Callable[[], bool]) -> str | None:
    while os.name == "posix" and not select.select([sys.stdin], [], [], 0.5)[0]:
        if answered():
            return None
    return sys.stdin.readline().strip().lower()
