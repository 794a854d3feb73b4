"""The settings that get a run through the night alone: waiting, falling back and notifying."""

from __future__ import annotations

from dataclasses import replace

from loopwarden.controller.calling.fallbacks import Fallback, Fallbacks
from loopwarden.controller.calling.throttle import Throttle
from loopwarden.controller.notifier import Notifier
from loopwarden.controller.run import Run
from loopwarden.journal.spec import OWN_PROGRAM, RunSpec
from loopwarden.settings import Settings

WORKSPACE_WAIT_OUT = 6 * 3600.0


def configure(
    run: Run, settings: Settings, fallback: Fallback, in_workspace: bool, folder: str | None
) -> None:
    """A child run takes from its parent what it does not name."""
    fallbacks = Fallbacks(fallback or settings.fallback, run.options.models.values())
    wait_out = settings.wait_out
    in_workspace = in_workspace or bool(settings.workspace)
    if run.parent:
        fallbacks = fallbacks or run.parent.options.fallbacks
        wait_out = run.parent.options.wait_out or None if wait_out is None else wait_out
    on_failures = run.parent.options.wait_out_failures if run.parent else 0.0
    on_failures = on_failures if settings.wait_out is None else settings.wait_out
    if wait_out is None and in_workspace and not settings.names("model_retries"):
        wait_out = WORKSPACE_WAIT_OUT
    run.options = replace(
        run.options,
        model_retries=settings.model_retries,
        wait_out=wait_out or 0.0,
        wait_out_failures=on_failures,
        fallbacks=fallbacks,
    )
    if settings.max_concurrency:
        run.throttle = Throttle(settings.max_concurrency)
    run.notifier = None
    if settings.notify or settings.notify_command:
        run.notifier = Notifier(run.recorder, settings.notify, settings.notify_command, folder)
        run.notifier.spec = RunSpec.of(run.started) or OWN_PROGRAM
        if in_workspace:  # or Python would import a json.py that the model had written
            run.notifier.variables["PYTHONSAFEPATH"] = "1"
