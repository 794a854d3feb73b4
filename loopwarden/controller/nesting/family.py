"""The rules between a child run and its parents: whose caps bind it, and whose stop or wait it is."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from loopwarden.concurrency import offload
from loopwarden.controller.interrupts import Interrupt, Stop, Wait
from loopwarden.controller.run import Run
from loopwarden.errors import UsageError
from loopwarden.journal import Policy, Reason


def adopt(child: Run, parent: Run) -> None:
    """From now on, `child` is under the caps of `parent`."""
    child.parent, child.accounts.parents = parent, parent.accounts.family
    parent.open()
    if child.recorder.seq:
        check_shared_budget(child, child.fold.policy)
        return
    policy = child.started.policy
    if policy.shared_budget == parent.accounts.root.fold.policy.shared_budget:
        policy = replace(policy, shared_budget=None)  # the root draws on it for all
    check_shared_budget(child, policy)
    store = child.recorder.store = child.recorder.store or parent.recorder.store
    # In a store that does not have its parent, a run is listed as one of its own.
    parent_id = parent.fold.run_id if store is parent.recorder.store else None
    child.started = replace(child.started, policy=policy, parent=parent_id)


def check_shared_budget(run: Run, policy: Policy) -> None:
    if run.parent and policy.shared_budget:
        raise UsageError(
            "a child run draws on its parent's shared budget, and cannot have another; "
            "to run it outside its parent's caps, give parent=None"
        )


def parent_is_calling(run: Run) -> bool:
    """Whether we are inside a callback or a tool of the run's parent, which an interrupt can leave."""
    return run.parent is not None and run.parent.scope.entered


def is_about_a_parents_cap(run: Run, interrupt: Interrupt) -> bool:
    """Whether it is a stop at a parent's cap, or a question about one."""
    if isinstance(interrupt, Stop):
        return interrupt.run_id not in (None, run.fold.run_id)
    question = interrupt.question if isinstance(interrupt, Wait) else None
    return bool(question and question.reason is Reason.ESCALATION and question.run_id != run.fold.run_id)


def stopped_by_parent(run: Run) -> Stop | None:
    return run.stop if run.stop and is_about_a_parents_cap(run, run.stop) else None


async def notify_of_wait(run: Run, wait: Wait) -> None:
    """Tell the user of a long wait. A child does it for the top run, which stays in its callback."""
    root = run
    while root.parent:
        root = root.parent
    if root.notifier and (root is run or not run.scheduled):  # else the parent parks, and notifies
        await run.recorder.commit()
        waiting, now = run.fold.waiting, run.recorder.clock.now()
        until = waiting.until if waiting else now + (wait.seconds or 0)
        result = replace(root.fold.result(), stop_reason=wait.reason, detail=wait.detail, resume_at=until)
        await offload(partial(root.notifier.send, result), grace=0)
