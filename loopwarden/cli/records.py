"""The commands that read the journal."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import loopwarden
from loopwarden.amounts import seconds, show_dollars
from loopwarden.cli.options import HomeDir, Json, RunId, RunOrLatest
from loopwarden.cli.output import note, say, say_json, say_table
from loopwarden.errors import UsageError
from loopwarden.summary import next_commands, totals
from loopwarden.text import brief, counted

if TYPE_CHECKING:
    from loopwarden.journal import Store
    from loopwarden.report.timeline.steps import StoredStep
    from loopwarden.workspace import TaskInfo

_LINES_A_STEP = 40


def runs(
    search: Annotated[
        str, typer.Option(metavar="TEXT", help="Only runs with all these words in their goal or id.")
    ] = "",
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="The most runs to list.")] = 20,
    home: HomeDir = None,
    as_json: Json = False,
) -> None:
    """List runs: those that need a person, then the newest."""
    found = loopwarden.open_store(home, create=False).runs(search=search, limit=limit, waiting_first=True)
    if as_json:
        return say_json([info.to_dict() for info in found])
    if not found:
        return note("no runs")
    rows = (
        (
            info.run_id,
            brief(info.result.headline, 100),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(info.created)),
            info.status,
            info.result.stop_reason or "",
            info.result.steps,
            "not counted" if info.result.own_login else show_dollars(info.result.cost),
            brief(info.goal, 50),
        )
        for info in found
    )
    return say_table([("RUN", "RESULT", "STARTED", "STATUS", "REASON", "STEPS", "COST", "GOAL"), *rows])


def or_latest(store: Store, run_id: str | None) -> str:
    """The run that was named, or else the one that was started last. A dry run does not count."""
    if run_id is not None:
        return run_id
    for info in store.runs():
        if info.result.stop_reason != "dry_run":
            return info.run_id
    raise UsageError("there is no run yet in this journal; if yours is elsewhere, give its --home")


def show(
    run_id: RunOrLatest = None,
    steps: Annotated[int, typer.Option(metavar="N", min=0, help="How many of the last steps to list.")] = 20,
    home: HomeDir = None,
    as_json: Json = False,
) -> None:
    """Show one run: its outcome, its cost and its last steps."""
    from loopwarden.report.timeline import read_steps
    from loopwarden.workspace import list_tasks
    from loopwarden.workspace.versions.history import History, own_folder

    store = loopwarden.open_store(home, create=False)
    info = store.run(run_id := or_latest(store, run_id))
    result = info.result
    tasks = list_tasks(store, run_id)
    if as_json:
        return say_json(info.to_dict() | ({"tasks": [task.to_dict() for task in tasks]} if tasks else {}))
    why = ": ".join(filter(None, (result.stop_reason, result.detail)))
    children = ", ".join(child.run_id for child in store.runs(parent=run_id))
    spec, history = store.spec(run_id), History.of(store, run_id)
    achieved = (history or result).achieved
    own = history and own_folder(store, run_id, history.home)
    unread = "never read" if result.state.terminal else "not read yet"
    facts = [
        ("result", achieved),
        ("run", run_id),
        ("goal", brief(info.goal, 300)),
        ("model", info.model),
        ("status", info.status + (f" ({why})" if why and result.degraded else "")),
        ("answer", info.answer and ("approved" if info.answer.approved else "denied")),
        ("note", info.needs_person and result.resume_at and "its process has ended, so it will not go on"),
        *((unread, brief(said.text, 300)) for said in store.inbox.waiting(run_id)),
        ("totals", totals(result)),
        ("hand-over", history and history.handover(result.handover)),
        ("copy", own and (own / "copy").exists() and own / "copy"),
        ("layers", own and (own / "layers").exists() and own / "layers"),
        ("guards", ", ".join(result.guards_hit)),
        ("parent", info.parent),
        ("sub-agents", not tasks and children),
    ]
    say_table(fact for fact in facts if fact[1])
    last_steps = read_steps(store, run_id, result.steps - steps + 1) if steps else ()
    if tasks:
        say("")
        say_table([("STATE", "RUN", "COST", "COMMIT", "TASK"), *map(_task_row, tasks)])
    elif lines := [line for step in last_steps for line in step_lines(step)]:
        say("\n" + "\n".join(lines))
    if result.content and not tasks:
        say(f"\n{result.content}")
    if not info.live and (commands := next_commands(result, home, spec)):
        say("\n" + "\n".join(commands[-1:] if info.answer else commands))
    return None


def _task_row(task: TaskInfo) -> tuple[str, ...]:
    remark = task.reason or (task.changed_tests and f"changed {', '.join(task.changed_tests)}")
    words = brief(task.title) + (f" ({brief(remark, 200)})" if remark else "")
    return task.state, task.run_id or "", show_dollars(task.cost), (task.commit or "")[:10], words


def step_lines(step: StoredStep) -> list[str]:
    """A line for each thing that happened."""
    from loopwarden.report.timeline import describe

    said = [part.line for part in describe(step) if part.line]
    if (extra := len(said) - _LINES_A_STEP) > 1:
        said[10 : 10 + extra] = [f"... {extra:,} more lines; `loopwarden export --html` has them all"]
    return [f"{step.number:>4}  {brief(line, 200)}" for line in said]


def stats(home: HomeDir = None, as_json: Json = False) -> None:
    """Totals over all runs."""
    from loopwarden.journal import Stats
    from loopwarden.journal.codec import plain

    results = [info.result for info in loopwarden.open_store(home, create=False).runs(limit=None)]
    total = Stats.of(results)
    if as_json:
        return say_json(plain(total))
    cost = f"{show_dollars(total.cost)} ({show_dollars(total.cost_uncertain)} uncertain)"
    if uncounted := sum(result.own_login for result in results):
        cost += f", not counting {counted(uncounted, 'run')} with the program's own login"
    return say_table(
        [
            ("runs", f"{total.runs:,}"),
            ("steps", f"{total.steps:,}"),
            ("tool calls", f"{total.tool_calls:,}"),
            ("tokens", f"{total.tokens_used:,}"),
            ("cost", cost),
            ("outcomes", ", ".join(f"{name} {number}" for name, number in total.stop_reasons.items())),
            ("guards hit", ", ".join(f"{name} {number}" for name, number in total.guards_hit.items())),
        ]
    )


def export(
    run_id: RunId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    reasoning: Annotated[
        bool, typer.Option("--reasoning", help="Include the model's private reasoning.")
    ] = False,
    html: Annotated[
        bool, typer.Option("--html", help="Write one page that replays the run offline.")
    ] = False,
    home: HomeDir = None,
) -> None:
    """Write a whole run as JSON, or as a page."""
    if html and reasoning:
        raise UsageError("a page never shows private reasoning; drop --reasoning or --html")
    store = loopwarden.open_store(home, create=False)
    if html:
        from loopwarden.web.export import export_html

        text = export_html(store, run_id)
    else:
        text = json.dumps(store.export(run_id, private=reasoning), indent=1)
    if output:
        output.write_text(text + "\n", encoding="utf-8")
    else:
        sys.stdout.buffer.write(f"{text}\n".encode())  # a page is UTF-8, whatever the locale


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="TIME", help="Drop only what is older than this.")
    ] = "30d",
    home: HomeDir = None,
) -> None:
    """Drop old detail and logs, discarded versions and ended runs' copies.

    Totals and results stay, and every run can still be resumed.
    """
    from loopwarden.background import prune_logs
    from loopwarden.cli.progress import log_to_stderr
    from loopwarden.workspace import prune_snapshots

    log_to_stderr(verbose=False, steps=False)  # for a warning that some snapshots were left
    store, age = loopwarden.open_store(home, create=False), seconds(older_than, "--older-than")
    freed = prune_snapshots(store, age)  # first, as it makes room on a full disk for the journal's part
    prune_logs(store, age)
    versions = f", and freed {freed / 1e6:,.1f} MB of discarded versions and copies" if freed else ""
    say(f"dropped {counted(store.prune(age), 'event')}{versions}")
