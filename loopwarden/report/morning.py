"""The morning report, in Markdown, for any run."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from loopwarden.amounts import ZERO, exactly, show_dollars, show_seconds
from loopwarden.journal import RunInfo, Store
from loopwarden.journal import events as ev
from loopwarden.journal.spec import RunSpec
from loopwarden.report import attempts, tasks
from loopwarden.report.markdown import block, inline, more, table
from loopwarden.summary import home_flag, next_commands, uncounted
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.tasks.board import Board
from loopwarden.workspace.versions.history import History

_ROWS = 20
_FILES = 50


@exactly
def morning_report(store: Store, run_id: str, home: str | None) -> str:
    info, history = store.run(run_id), History.of(store, run_id)
    board = Board.of(store, run_id)
    sections = {
        "Open question": _question(info),
        "Answer" if info.status == "complete" else "Result so far": ()
        if board.cards
        else _answer(info, history),
        "Tasks": tasks.overview(store, run_id, board, home_flag(home)) if board.cards else (),
        "The folder needs you": _folder(info, history, home) if history else (),
        "Tests": attempts.tests(history, _run(info, home)) if history else (),
        "Attempts": attempts.overview(history, _run(info, home))
        if history
        else attempts.of_an_optimiser(store, run_id),
        "Files changed": _files(history) if history else (),
        "Undone in your folder": _undone(info, history, home) if history else (),
        "Cost": () if info.result.own_login else _cost(store, info),
        "Guards": _guards_of_tasks(store, board) if board.cards else _guards(store, info),
        "Next": [block("\n".join(_commands(info, store.spec(run_id), history, home)))],
    }
    achieved = (history or info.result).achieved
    status = f"{inline(run_id)}: {info.status}"
    heading = f"# {inline(achieved, 300)} (run {status})" if achieved else f"# Run {status}"
    parts = [heading, _summary(info, history, board)]
    for title, section in sections.items():
        if blocks := list(section):
            parts += [f"## {title}", *blocks]
    return "\n\n".join(parts) + "\n"


def _summary(info: RunInfo, history: History | None, board: Board) -> str:
    result = info.result
    detail = result.detail.partition("\n\n")[0] if result.question else result.detail  # it has a section
    why = ": ".join(filter(None, (result.stop_reason, detail)))
    cost = show_dollars(result.cost)
    if result.budget is not None:
        cost += f", under a budget of {result.budget_unit.show(result.budget)}"
    if result.cost_uncertain:
        cost += f" ({show_dollars(result.cost_uncertain)} is uncertain)"
    work = f"steps {result.steps:,}, tool calls {result.tool_calls:,}, tokens {result.tokens_used:,}"
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(info.created))
    facts = {
        "Goal": info.goal,
        "Outcome": "its process ended without a word" if info.status == "interrupted" else why,
        "Folder": history and history.opened.folder,
        "Hand-over": history and history.handover(result.handover),
        "List": board.file,
        "Check": board.until or (history and history.opened.until),
        "Score": history and history.opened.score,
        "Holdout": history and history.opened.holdout,
        "Protected, but matching no file": history and ", ".join(history.opened.unmatched),
        "Time": f"{show_seconds(max(0, info.updated - info.created))}, from {started}",
        "Work": f"steps {result.steps:,}" if result.own_login else work,
        "Cost": "not counted, as the program used its own login"
        if result.own_login
        else cost + uncounted(result),
        "Outside the cap": result.cost_outside
        and f"{show_dollars(result.cost_outside)} more, spent by agents that were run with no parent",
    }
    return "\n".join(
        f"- **{name}:** {inline(fact, 1500 if name == 'Hand-over' else 500)}"
        for name, fact in facts.items()
        if fact
    )


def _question(info: RunInfo) -> Iterator[str]:
    if info.result.question and not info.answer:
        yield block(info.result.question.text)


def _answer(info: RunInfo, history: History | None) -> Iterator[str]:
    """The result of a job that was stopped is its folder, which the later sections describe."""
    if info.result.content.strip() and not (history and info.result.degraded):
        yield block(info.result.content)


def _folder(info: RunInfo, history: History, home: str | None) -> Iterator[str]:
    """What to do if the run could not bring its result there."""
    if (delivered := history.progress.delivered) and delivered.whole:
        yield "Some of the run's `--keep` files are not in the folder. This gets one, even after a prune:"
        yield block(f"loopwarden restore {_run(info, home)} --snapshot {delivered.whole[:12]} --path FILE")
    if history.is_unfinished and not info.live:
        unfinished = history.progress.unfinished
        why = f": {inline(unfinished.why, 500)}" if unfinished else ""
        what = "undo its last changes" if history.opened.in_place else "finish its hand-over"
        yield f"The run could not {what}{why}. This finishes that, and can itself be undone:"
        yield block(f"loopwarden restore {_run(info, home)}")


def _undone(info: RunInfo, history: History, home: str | None) -> Iterator[str]:
    """A run that works in place cannot tell the user's changes from the worker's."""
    if not (reverts := history.named_reverts()):
        return
    yield "If you changed one of these files while the run was live, this gets your version back:"
    yield block(f"loopwarden restore {_run(info, home)} --snapshot SNAPSHOT --path FILE")
    latest = {path: (step, note.tree[:12]) for step, note in reverts for path in note.paths}
    strays = {
        path: (step, note.tree[:12]) for step, note in reverts if note.maybe_the_users for path in note.paths
    }
    rows = sorted({(*where, path) for each in (latest, strays) for path, where in each.items()})
    yield table(["Step", "Snapshot", "File"], rows[:_FILES])
    yield from more(len(rows) - _FILES)


def _run(info: RunInfo, home: str | None) -> str:
    return info.run_id + home_flag(home)


def _files(history: History) -> Iterator[str]:
    try:
        sizes = history.snapshots.sizes(history.start_with_edits(), history.end)
    except (WorkspaceError, OSError) as error:
        yield f"Unknown: {inline(error, 500)}"
        return
    rows = [(path, added, removed) for added, removed, path in sizes[:_FILES]]
    yield table(["File", "Lines added", "Lines removed"], rows) if rows else "None."
    yield from more(len(sizes) - _FILES)


def _cost(store: Store, info: RunInfo) -> Iterator[str]:
    steps, total = max(1, info.result.steps), info.result.cost
    width = math.ceil(steps / _ROWS)
    spans: dict[int, tuple[Decimal, int]] = {}
    for entry in store.events(info.run_id, kinds=[ev.Spent.kind]):
        if isinstance(spent := entry.event, ev.Spent):
            first = (min(max(entry.step, 1), steps) - 1) // width * width + 1
            cost, tokens = spans.get(first, (ZERO, 0))
            spans[first] = cost + spent.amount.cost, tokens + spent.amount.tokens
    rows: list[tuple[object, ...]] = [
        (
            first if width == 1 else f"{first}-{min(first + width - 1, steps)}",
            show_dollars(cost),
            f"{tokens:,}",
        )
        for first, (cost, tokens) in spans.items()
    ]
    if (rest := total - sum(cost for cost, _ in spans.values())) > 0:
        rows.append(("pruned or in flight", show_dollars(rest), ""))
    if rows:
        yield table(["Step", "Cost", "Tokens"], rows)
    models: dict[str, Decimal] = {}
    _add_models(store, info, models)
    if rows := [(name or "(none named)", show_dollars(cost)) for name, cost in models.items()]:
        yield table(["Model", "Cost"], rows)


def _add_models(store: Store, info: RunInfo, models: dict[str, Decimal]) -> None:
    """A run's cost includes its sub-agents' and its callbacks' calls, which may use other models."""
    children, called = store.runs(parent=info.run_id, limit=None), {}
    rest = info.result.cost - sum(child.result.cost for child in children)
    for _, _, _, _, event in store.events(info.run_id, kinds=[ev.Held.kind, ev.Spent.kind]):
        if isinstance(event, ev.Held) and event.model and not event.child:
            called[event.hold] = event.model
        elif isinstance(event, ev.Spent) and (model := called.pop(event.hold or 0, None)):
            models[model] = models.get(model, ZERO) + event.amount.cost
            rest -= event.amount.cost
    if rest:
        models[info.model] = models.get(info.model, ZERO) + rest
    for child in children:
        _add_models(store, child, models)


def _guards(store: Store, info: RunInfo) -> Iterator[str]:
    counts: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str], str] = {}
    for entry in store.events(info.run_id, kinds=[ev.GuardHit.kind]):
        if isinstance(hit := entry.event, ev.GuardHit):
            counts[hit.guard, hit.verdict] += 1
            latest[hit.guard, hit.verdict] = f"last at step {entry.step}: {inline(hit.evidence, 300)}"
    lines = [
        f"- **{inline(name)}**: {what} × {n}, {latest[name, what]}" for (name, what), n in counts.items()
    ]
    lines += (f"- **{inline(name)}**" for name in info.result.guards_hit if name not in dict(list(counts)))
    yield "\n".join(lines[:_FILES]) or "None was triggered."


def _guards_of_tasks(store: Store, board: Board) -> Iterator[str]:
    lines = [
        f"- **{inline(card.task.title)}**: {inline(', '.join(hit))}"
        for card in board.cards.values()
        if card.last and (hit := store.run(card.last.run_id).result.guards_hit)
    ]
    yield "\n".join(lines[:_FILES]) or "None was triggered."


def _commands(info: RunInfo, spec: RunSpec, history: History | None, home: str | None) -> Iterator[str]:
    run = _run(info, home)
    result, changed = info.result, history is not None and history.end != history.opened.tree
    if not result.state.terminal:
        *answering, resuming = next_commands(result, home, spec)
        yield from answering if info.status == "waiting" else ()
        yield f"loopwarden pause {run}" if info.live else resuming
    if changed:
        yield f"loopwarden diff {run}"
    if history and result.state.terminal and _has_gains_to_commit(history):
        yield f"loopwarden commit {run}    # to put the kept attempts on a new branch"
    undone = history and history.work and not changed and result.state.terminal
    if history and undone and history.snapshots.has(history.work[max(history.work)][1]):
        yield f"loopwarden restore {run} --step {max(history.work)}    # to get back the work that was undone"
    if result.state.terminal and not info.parent:
        yield from next_commands(result, home, spec)
    undoing = history and (changed or history.opened.found) and _undoing(history, run)
    yield undoing or f"loopwarden show {run}"


def _has_gains_to_commit(history: History) -> bool:
    on_branch = history.progress.delivered and history.progress.delivered.branch
    has_tasks = history.progress.has_list and history.progress.result != history.opened.tree
    return bool(
        (history.progress.judged.standing.gains or has_tasks) and history.opened.rules.head and not on_branch
    )


def _undoing(history: History, run: str) -> str:
    """Going back to the start would also undo the edits that the user has made since."""
    progress = history.progress
    if not (history.opened.in_place or progress.delivering):
        return ""
    if history.snapshots.last_run not in (None, history.run_id):  # it would undo that run's work too
        return ""
    edited = progress.delivered and progress.delivered.folder not in ("", progress.result)
    if progress.delivering and (
        edited
        or history.opened.found
        or history.opened.rules.keep
        or any(each.by == "user" for each in history.versions)
    ):
        before = progress.delivering.before[:12]
        return f"loopwarden restore {run} --snapshot {before}    # to undo the hand-over"
    return f"loopwarden restore {run} --step 0    # to undo it all"
