"""Where a run stands, with what a person needs in order to act on it, and following that as it changes."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from loopwarden.fsm import TABLE
from loopwarden.journal import Question, RunInfo, Store
from loopwarden.journal.codec import plain
from loopwarden.models import demo
from loopwarden.report.summary import only_in_code
from loopwarden.report.timeline import Timeline

CHILDREN_A_PAGE = 50


def run(store: Store, info: RunInfo) -> dict[str, Any]:
    """What `show --json` prints, with the two fields that docs/json-api.md adds."""
    result = info.result
    shortfall = demo.shortfall(result.content) if info.model == "demo" and not result.degraded else ""
    shared = result.question and _shared(store, info.run_id, result.question)
    return info.to_dict() | {"shortfall": shortfall, "shared": shared}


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
            "only_in_code": only_in_code(spec),
        }

    def update(self) -> dict[str, Any] | None:
        """The run now, with the rows that are new or changed since the last call. None if it is as it was."""
        store, timeline = self._store, self._timeline
        now = run(store, store.run(self._run_id))
        inbox = [said.text for said in store.inbox.waiting(self._run_id)]
        if (now, inbox) == self._last:
            return None
        self._last, rows = (now, inbox), timeline.update(now["seq"])
        return {
            "run": now,
            "inbox": inbox,
            "children": [run(store, each) for each in store.runs(parent=self._run_id, limit=CHILDREN_A_PAGE)],
            "child_count": store.count_children(self._run_id),
            "steps": [dict(vars(row)) for row in rows],
            "moves": {f"{source} {target}": count for (source, target), count in timeline.moves.items()},
            "pruned": timeline.pruned,
        }
