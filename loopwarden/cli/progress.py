"""What the user sees on standard error while a run is driven."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import structlog

from loopwarden.controller import Controller
from loopwarden.log import logger
from loopwarden.summary import totals, uncounted
from loopwarden.text import brief

# The closing line, or a line logged beside them, says what these would.
_QUIET = {
    "started",
    "resumed",
    "inherited",
    "answered",
    "asked",
    "replied",
    "offered",
    "headline",
    "tool_started",
    "evaluation",
    "learned",
    "told",
    "restarted",
    "sleep_asked",
    "model_failed",
    "model_down",
    "stopping",
    "ended",
}
_NOTED_WAITS = {"budget_cooldown", "backoff", "refill", "waiting_out", "sleeping"}


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end the night's run
            print(record.getMessage(), file=sys.stderr, flush=True)  # looked up late: Rich swaps it


def log_to_stderr(*, verbose: bool, many_runs: bool = False, steps: bool = True) -> None:
    def render(_: Any, level: str, fields: Any) -> str:
        event = fields.pop("event")
        dull = event in _QUIET or (event == "waiting" and fields.get("reason") not in _NOTED_WAITS)
        if dull and not verbose:
            raise structlog.DropEvent
        hidden = () if verbose else ("state",) if many_runs else ("run_id", "state")
        pairs = (f"{key}={brief(str(value), 300)}" for key, value in fields.items() if key not in hidden)
        return " ".join(
            [time.strftime("%H:%M:%S"), event, *(pair for pair in pairs if not pair.endswith("=False"))]
        )

    structlog.configure(processors=[render])
    logger.setLevel(logging.DEBUG if verbose else logging.INFO if steps else logging.WARNING)
    logger.propagate = False
    if not any(isinstance(handler, _Stderr) for handler in logger.handlers):
        logger.addHandler(_Stderr())


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Add to this file what goes to standard error."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):  # a full disk
            handler.close()


@contextlib.contextmanager
def live_status(controller: Controller) -> Iterator[None]:
    """A line at the foot of the terminal with the phase, the step, and the spend against the cap."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", style="cyan")

    def line() -> Spinner:
        result = controller.result
        until = time.strftime(" until %H:%M:%S", time.localtime(result.resume_at)) if result.resume_at else ""
        why = f" ({result.stop_reason}{until})" if result.stop_reason else ""
        phase = (f"{result.state}{why}", "bold")
        step = f" step {controller.context.cycle}  "
        spinner.text = Text.assemble(
            phase, step, (f"[{totals(result).removesuffix(uncounted(result))}]", "dim")
        )
        return spinner

    with Live(console=Console(stderr=True), get_renderable=line, transient=True, redirect_stdout=False):
        yield
