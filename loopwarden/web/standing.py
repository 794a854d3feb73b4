"""Where a run stands, with what a person needs in order to act on it, and following that as it changes."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from loopwarden.errors import UsageError
from loopwarden.fsm import TABLE
from loopwarden.journal import Question, Reason, RunInfo, RunSpec, Store, listing
from loopwarden.journal.codec import plain
from loopwarden.models import demo
from loopwarden.report.timeline import Timeline
from loopwarden.summary import cause, only_in_code
from loopwarden.workspace import list_tasks
from loopwarden.workspace.versions.history import History

CHILDREN_A_PAGE = 50
GROUPS = (listing.NEEDS_PERSON, "running", "parked", "interrupted", "complete", "stopped", "failed")
"""What the page filters by."""


class _Job(NamedTuple):
    """What a run's notes say about its project."""

    project: str | None = None
    branch: str = ""
    changed: bool = False
    achieved: str = ""
    unfinished: bool = False
    has_tasks: bool = False


def run(store: Store, info: RunInfo) -> dict[str, Any]:
    """What `show --json` prints, with the fields that docs/json-api.md adds."""
    result, job = info.result, _job(store, info)
    achieved = job.achieved or result.achieved
    history = History.of(store, info.run_id) if job.unfinished else None  # a restore may have finished it
    return info.to_dict() | {
        "achieved": achieved,
        "headline": achieved or result.headline,
        "handover": history.handover(result.handover) if history else result.handover,
        "project": job.project,
        "branch": job.branch,
        "changed": job.changed,
        "cause": cause(result.stop_reason, result.detail),
        "shortfall": _shortfall(info),
        "shared": result.question and _shared(store, info.run_id, result.question),
        "can_retry": can_retry(info),
        "can_continue": result.state.terminal and can_continue(info, store.spec(info.run_id)),
    }


def find(store: Store, parent: str, search: str, status: str, group: str) -> Iterator[RunInfo]:
    """The runs of the list, in its order."""
    if group and group not in GROUPS:
        raise UsageError(f"the group must be one of {', '.join(GROUPS)}, not {group!r:.40}")
    found = listing.find(store.db, parent, search, status, waiting_first=True)
    if group == listing.NEEDS_PERSON:
        return takewhile(lambda info: info.needs_person, found)
    return (info for info in found if group in ("", _group(info)))


def can_retry(info: RunInfo) -> bool:
    return info.live and info.result.stop_reason in (Reason.WAITING_OUT, Reason.BACKOFF)


def can_continue(info: RunInfo, spec: RunSpec) -> bool:
    """Whether an ended run's settings are all that another needs to go on from it."""
    return not (info.parent or spec.queue or only_in_code(spec))


def _group(info: RunInfo) -> str:
    return "failed" if _shortfall(info) else "parked" if info.status == "waiting" else info.status


def _shortfall(info: RunInfo) -> str:
    return demo.shortfall(info.result.content) if info.model == "demo" and not info.result.degraded else ""


def _job(store: Store, info: RunInfo) -> _Job:
    """The list is polled, and a night's notes are many. So they are read once for each place that a run
    comes to rest, and once for all the time that it works, when only its project matters."""
    working = info.live and info.result.steps > 0 and not info.result.state.terminal
    job = _read_job(store, info.run_id, info.created, None if working else info.seq)
    return _Job(job.project, has_tasks=job.has_tasks) if working else job


@lru_cache(maxsize=4096)
def _read_job(store: Store, run_id: str, created: float, seq: int | None) -> _Job:
    if (history := History.of(store, run_id)) is None:
        return _Job()
    opened, progress = history.opened, history.progress
    return _Job(
        opened.folder,
        progress.delivered.branch if progress.delivered else "",
        history.end != opened.tree,
        history.achieved,
        progress.unfinished is not None,
        opened.worker == "list",
    )


def is_superseded(store: Store, info: RunInfo) -> bool:
    question = info.result.question
    return bool(question and (_shared(store, info.run_id, question) or {}).get("raised"))


def _shared(store: Store, run_id: str, question: Question) -> dict[str, Any] | None:
    """The budget as it is now. Other runs may have spent from it since the question was asked."""
    if not question.shared_budget:
        return None
    budget, policy = store.budgets.get(question.shared_budget), store.started(run_id).policy
    left: Decimal = budget.account(policy).left
    figures = {"cap": budget.cap, "left": left, "line": policy.thresholds.escalate}
    return {"name": budget.name, "raised": question.superseded_by(budget.cap), **plain(figures)}


class Follower:
    """Follows one run. Its methods read the store, so call them on a thread."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store, self._run_id = store, run_id
        self._timeline = Timeline(store, run_id)
        self._last: object = None

    def head(self) -> dict[str, Any]:
        """What never changes."""
        started, spec = self._store.started(self._run_id), self._store.spec(self._run_id)
        return {
            "goal": started.goal,
            "policy": plain(started.policy),
            "table": plain(TABLE),
            "queue": spec.queue,
            "continues": spec.continues or (started.carried and started.carried.source),
            "wraps": bool(spec.command),
            "only_in_code": only_in_code(spec),
        }

    def update(self) -> dict[str, Any] | None:
        """The run now, with the rows that are new or changed since the last call. None if it is as it was."""
        store, timeline = self._store, self._timeline
        now = run(store, info := store.run(self._run_id))
        inbox = [said.text for said in store.inbox.waiting(self._run_id)]
        if (now, inbox) == self._last:
            return None
        self._last, rows = (now, inbox), timeline.update(now["seq"])
        tasks = list_tasks(store, self._run_id) if _job(store, info).has_tasks else []
        return {
            "run": now,
            "tasks": [task.to_dict() for task in tasks],
            "inbox": inbox,
            "children": [run(store, each) for each in store.runs(parent=self._run_id, limit=CHILDREN_A_PAGE)],
            "child_count": store.count_children(self._run_id),
            "steps": [dict(vars(row)) for row in rows],
            "moves": {f"{source} {target}": count for (source, target), count in timeline.moves.items()},
            "pruned": timeline.pruned,
        }
