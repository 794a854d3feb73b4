"""The report's section on a list of tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from loopwarden.amounts import show_dollars
from loopwarden.journal import Store
from loopwarden.report.markdown import block, inline, table
from loopwarden.workspace.tasks.board import Board
from loopwarden.workspace.tasks.overview import TaskInfo, list_tasks
from loopwarden.workspace.wording import listed


def overview(store: Store, run_id: str, board: Board, home: str) -> Iterator[str]:
    """`home` is the flag to add to each command."""
    tasks = list_tasks(store, run_id)
    columns: dict[str, Sequence[object]] = {
        "Task": [task.title for task in tasks],
        "State": [
            f"{task.state}, with changed tests" if task.changed_tests else task.state for task in tasks
        ],
        "Turns": [len(task.runs) for task in tasks],
        "Cost": [show_dollars(task.cost) if task.cost else "" for task in tasks],
        "Commit": [(task.commit or "")[:10] for task in tasks],
        "Run": [task.run_id or "" for task in tasks],
    }
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    yield table(list(filled), zip(*filled.values(), strict=True))
    for task in tasks:
        if remark := _remark(task):
            yield f"**{inline(task.title)}** ({task.state}): {inline(remark, 1200)}"
            yield block(
                f"loopwarden diff {task.run_id}{home}    # its work\nloopwarden report {task.run_id}{home}"
            )
    if board.checked and board.checked.problem:
        yield f"With all the finished tasks, {board.checked.problem}. It said:"
        yield block(board.checked.output or "(nothing)")
    if not board.until and any(not card.task.check for card in board.cards.values()):
        yield "The list has no check, so a task with none of its own was taken at the worker's word."


def _remark(task: TaskInfo) -> str:
    if task.changed_tests:
        answer = "That waits for your answer" if task.needs_approval else "You approved that"
        return f"it changed {listed(task.changed_tests)}. {answer}."
    return task.reason
