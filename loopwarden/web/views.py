"""A run's record in the form that may reach a browser."""

from __future__ import annotations

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from loopwarden import workspace
from loopwarden.journal import Entry, Store
from loopwarden.journal.events import Reconfigured, Started
from loopwarden.journal.sql.database import FORMAT
from loopwarden.report.timeline import describe, read_steps
from loopwarden.text import encodable
from loopwarden.workspace.versions.history import History

_UNREADABLE = "The changes cannot be read here"
_MARKDOWN = MarkdownIt("zero").enable(
    ["heading", "list", "table", "fence", "blockquote", "backticks", "emphasis", "escape", "entity"]
)


def event(entry: Entry) -> dict[str, Any]:
    """Without private reasoning, and without the settings, whose URLs and commands can hold secrets."""
    shown = entry.to_dict()
    if isinstance(entry.event, Started | Reconfigured):
        for name in ("settings", "needs"):
            shown["data"]["metadata"].pop(name, None)
    return shown


def record(store: Store, run_id: str) -> dict[str, Any]:
    """The whole run, in the shape of `Store.export`."""
    run, children = store.run(run_id).to_dict(), reversed(store.runs(parent=run_id, limit=None))
    return {
        "format": FORMAT,
        "run": run,
        "events": [event(entry) for entry in store.events(run_id)],
        "children": [record(store, child.run_id) for child in children],
    }


def step(store: Store, run_id: str, number: int, offset: int, limit: int) -> dict[str, Any]:
    parts = [part for found in read_steps(store, run_id, number, number) for part in describe(found)]
    return {"parts": [part.to_dict() for part in parts[offset : offset + limit]], "total": len(parts)}


def report(store: Store, run_id: str, home: str | None = None) -> dict[str, Any]:
    """The report as Markdown, and as nested `[tag, *children]` lists, so that the page parses no HTML."""
    markdown = workspace.report(store, run_id, home=home)
    return {"markdown": markdown, "tree": _tree(SyntaxTreeNode(_MARKDOWN.parse(markdown)))}


def diff(store: Store, run_id: str, step: int | None = None) -> str:
    """Or why there is none: snapshots stay on the machine that drove the run."""
    try:
        return workspace.diff(store, run_id, step)
    except (workspace.WorkspaceError, OSError) as error:
        return f"{_UNREADABLE}: {error}"


def diffs_so_far(store: Store, run_id: str, most: int, room: int) -> list[tuple[int, str | None]]:
    """For each step that changed the folder, the last first: its diff from the start.

    It is None after the `most` steps, or once `room` characters are used.
    """
    if (history := History.of(store, run_id)) is None:
        return []
    found: list[tuple[int, str | None]] = []
    for step, tree in sorted(history.after.items(), reverse=True):
        try:
            wanted = len(found) < most and room > 0
            text = encodable(history.snapshots.diff(history.opened.tree, tree)) if wanted else None
        except (workspace.WorkspaceError, OSError) as error:
            text = f"{_UNREADABLE}: {error}"
        found.append((step, text))
        room -= len(text or "")
    return found


def _tree(node: SyntaxTreeNode) -> list[Any] | str:
    if node.is_root:
        return ["div", *map(_tree, node.children)]
    if node.type in ("text", "softbreak"):
        return node.content if node.type == "text" else "\n"
    tag = "pre" if node.type == "fence" else "span" if node.hidden or not node.tag else node.tag
    return [tag, *(map(_tree, node.children) if node.children else [node.content])]
