"""The command that shows a run's progress."""

from __future__ import annotations

import sys
import time
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

import typer

import loopwarden
from loopwarden.cli.options import HomeDir, RunOrLatest
from loopwarden.cli.output import note, report, say
from loopwarden.cli.records import or_latest, step_lines
from loopwarden.summary import home_flag, totals
from loopwarden.text import brief

if TYPE_CHECKING:
    from collections.abc import Iterator

    from loopwarden.journal import RunInfo, Store


def logs(
    run_id: RunOrLatest = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends or parks, and exit as it does.")
    ] = False,
    home: HomeDir = None,
) -> int:
    """Show a run's progress. Ctrl-C leaves the run working."""
    from loopwarden.background import Log

    store = loopwarden.open_store(home, create=False)
    info = store.run(or_latest(store, run_id))
    log, steps, seen = Log(store, info.run_id), _Steps(store), 0
    while True:
        last = not (follow and _goes_on(info))
        if log.path.exists():
            lines = log.new_lines()
        else:
            lines = list(steps.new_lines(info, unfinished=last)) if last or info.seq > seen else []
        for line in lines:
            say(line)
        sys.stdout.flush()
        if last:
            break
        time.sleep(0.25)
        seen, info = info.seq, store.run(info.run_id)
    if info.live:
        note(f"run {info.run_id} is {info.status} [{totals(info.result)}]")
    elif info.status == "interrupted":
        note(f"run {info.run_id} was interrupted [{totals(info.result)}]")
        note(f"  loopwarden resume {info.run_id}{home_flag(home)}")
    else:
        report(info.result, as_json=False, home=home, content=False)
    return info.result.exit_status if follow else 0


def _goes_on(info: RunInfo) -> bool:
    """A run that nobody drives just now may be waiting for a fleet's worker."""
    return info.live or not (info.result.state.terminal or info.needs_person or info.parent)


class _Steps:
    """A run that was never detached has no log, so its progress is read from the journal."""

    def __init__(self, store: Store) -> None:
        self._store, self._next = store, 0
        self._seen, self._has_tasks = 0, False

    def new_lines(self, info: RunInfo, *, unfinished: bool) -> Iterator[str]:
        from loopwarden.journal.events import Noted
        from loopwarden.report.timeline import read_steps
        from loopwarden.report.timeline.parts import task_part

        for entry in self._store.events(info.run_id, after=self._seen, kinds=[Noted.kind]):
            self._seen = entry.seq
            if part := task_part(entry.event):
                self._has_tasks = True
                yield f"{time.strftime('%H:%M:%S', time.localtime(entry.at))} {brief(part.line, 300)}"
        if self._has_tasks:  # a whole list is one step, which ends only with the night
            return
        steps = read_steps(self._store, info.run_id, self._next)
        for step in steps if unfinished else (each for each, _next in pairwise(steps)):
            self._next = step.number + 1
            yield from step_lines(step)
