"""The overnight job: work on a folder until a check passes, and keep the best. Start reading at job.py."""

from loopwarden.journal import Store
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.tasks.overview import TaskInfo, list_tasks
from loopwarden.workspace.versions.commits import commit
from loopwarden.workspace.versions.history import diff
from loopwarden.workspace.versions.pruning import prune_snapshots
from loopwarden.workspace.versions.restoring import restore
from loopwarden.workspace.workspace import Workspace

__all__ = [
    "TaskInfo",
    "Workspace",
    "WorkspaceError",
    "commit",
    "diff",
    "list_tasks",
    "prune_snapshots",
    "report",
    "restore",
]


def report(store: Store, run_id: str, *, home: str | None = None) -> str:
    """What happened, what it cost and what to type next. `home` is added to those commands as `--home`."""
    from loopwarden.report.morning import morning_report  # which imports this package

    return morning_report(store, run_id, home)
