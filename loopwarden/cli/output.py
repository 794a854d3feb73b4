"""Printing. Results go to standard output and all else to standard error, with control codes spelt out."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from loopwarden.summary import next_commands, outcome, totals
from loopwarden.text import printable

if TYPE_CHECKING:
    from loopwarden.journal import Result


def say(text: str) -> None:
    print(printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def stdout_set_aside() -> Iterator[None]:
    """Around the user's code: what it or its child processes print must not spoil the result."""
    sys.stdout.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(ours, 1)
        os.close(ours)


def say_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def say_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def report(result: Result, *, as_json: bool, home: str | None, content: bool = True) -> int:
    """Print how a run came out, and return the exit status."""
    if as_json:
        say_json(result.to_dict())
    elif result.content and content:
        say(result.content)
    sys.stdout.flush()
    if result.handover:
        note(result.handover)
    why, _, more = result.detail.partition("\n\n") if result.question else (result.detail, "", "")
    if more:  # a long question, such as one with a diff
        note(f"{more}\n")
    detail = f": {why}" if why else ""
    lead = f"{result.achieved}; " if result.achieved else ""
    note(f"{lead}run {result.run_id} {outcome(result)}{detail} [{totals(result)}]")
    for command in next_commands(result, home):
        note(f"  {command}")
    return result.exit_status
