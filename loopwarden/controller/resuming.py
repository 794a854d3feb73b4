"""Going on from a stored run. Whatever can refuse that is looked at first, so a refusal changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from loopwarden.amounts import MONEY, Amount
from loopwarden.budget import BudgetEnforcer
from loopwarden.controller.interrupts import REQUESTS, Interrupt
from loopwarden.controller.nesting import family
from loopwarden.controller.replaying.return_types import restored
from loopwarden.controller.run import Run
from loopwarden.errors import StoreError, UsageError
from loopwarden.fsm import State
from loopwarden.journal import Policy, RunSpec, Store, remainders
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.journal.state import RunState
from loopwarden.journal.store import RUN_FOLD
from loopwarden.journal.values import LIMIT_NAMES


def acquire(run: Run) -> Interrupt | None:
    """Start the run, or take it up from its record. Returns the stop or the pause that awaits it."""
    recorder, new = run.recorder, not run.resuming and not run.recorder.seq
    if new:
        run.open()
        run.needs_types = bool(run.started.carried)
        recorder.flush()
    else:
        _claim(run)
    try:
        if run.state.terminal:
            with contextlib.suppress(UsageError):
                _restore_types(run, run.fold)
            run.accounts.load()
        elif new and not (run.needs_types or run.started.money_from):
            run.accounts.refresh_shared()
        else:
            return _take_up(run, new)
    except BaseException:
        with contextlib.suppress(StoreError):
            recorder.flush(release=True)
        raise
    return None


def prepare_continuation(run: Run, source: str, budget: Amount | None) -> None:
    """Have a run that has not started take over from a Controller's run that has ended."""
    store, old, started = run.recorder.store, RunState(), run.started
    assert store
    if RunSpec.of(store.started(source)):
        raise UsageError(f"run {source} is an agent's; continue it with that agent, not a Controller")
    store.replay(source, {RUN_FOLD: old})
    if not old.state.terminal:
        raise UsageError(f"run {source} has not ended; resume it, or cancel it first")
    carried, policy, money_from = old.carried(), started.policy, None
    old.results = {}
    _restore_types(run, old)
    if budget is not None:
        policy = dataclasses.replace(policy, cap=BudgetEnforcer(budget, unit=policy.unit).cap)
    elif policy.cap is None and old.cap is not None:
        left, money_from = remainders.remainder(store, source).left, source
        policy = dataclasses.replace(policy, cap=left, unit=old.policy.unit)
    if not (policy.shared_budget or run.parent):
        policy = dataclasses.replace(policy, shared_budget=old.policy.shared_budget)
    run.started = dataclasses.replace(
        started, goal=started.goal or old.goal, policy=policy, carried=carried, money_from=money_from
    )


def _claim(run: Run) -> None:
    recorder, store, seen = run.recorder, run.recorder.store, run.recorder.seq
    if store and not seen and not RunSpec.of(run.started) and RunSpec.of(store.started(recorder.run_id)):
        # Bare callbacks would run an agent's run to its end, and do none of its work.
        raise UsageError(f"run {recorder.run_id} is an agent's; resume it with that agent, not a Controller")
    recorder.acquire(unpause=bool(run.parent) or not run.scheduled)  # only a person ends a pause
    run.needs_types |= recorder.seq != seen


def _take_up(run: Run, new: bool) -> Interrupt | None:
    recorder, store, fold = run.recorder, run.recorder.store, run.fold
    info = store and store.run(fold.run_id)
    policy, remainder = fold.policy, None
    if not (info and info.request == "cancel"):  # nothing may keep a run from being cancelled
        policy = _tightened(run)
        if store and remainders.holder(store, fold.run_id) != fold.run_id:
            raised = info and info.answer and info.answer.budget
            remainder = remainders.remainder(store, fold.run_id, needed=not raised)
        if run.needs_types:
            _restore_types(run, fold)
            run.needs_types = False

    run.accounts.load()
    if not new:
        recorder.record(ev.Resumed())
    run.accounts.abandon()
    lowered = policy.cap if policy.cap != fold.policy.cap and _is_below(policy.cap, fold.cap) else None
    if policy != fold.policy:
        recorder.record(ev.Tightened(policy))
    if store and remainder:
        _take_remainder(run, store, remainder)
    run.accounts.refresh_shared()  # before the answer, since a raised budget overrides a denial
    stop = run.answer(info.answer) if info and info.answer else None
    if _is_below(lowered, fold.cap):
        recorder.record(ev.Capped(lowered))
    run.accounts.load()
    return stop or (REQUESTS[info.request]() if info and info.request else None)


def _is_below(limit: Any, other: Any) -> bool:
    """None is no limit."""
    return limit is not None and (other is None or limit < other)


def _restore_types(run: Run, fold: RunState) -> None:
    """Results that were read from the store get back the types that the run's callbacks name."""

    def typed(phase: State, number: int | None, value: Any) -> Any:
        if number is None or number >= len(run.handlers[phase]):
            return value
        function = run.handlers[phase][number].callback.function
        return restored(plain(value, money=str), function, strict=f"{phase} {number}" not in fold.untyped)

    results = {
        phase: [typed(phase, number, value) for number, value in enumerate(values)]
        for phase, values in fold.results.items()
    }
    fold.improvement = typed(State.IMPROVING, fold.returned_by.get(State.IMPROVING), fold.improvement)
    fold.results = results


def _tightened(run: Run) -> Policy:
    """The run's policy, with any bound of its new Controller's that is lower.

    Its `cap` is what the program last gave. So the same program does not undo a person's raise.
    """
    given, stored = run.started.policy, run.fold.policy
    changes: dict[str, Any] = {
        name: limit for name in LIMIT_NAMES if _is_below(limit := getattr(given, name), getattr(stored, name))
    }
    if given.cap and not (run.accounts.link and run.accounts.link.given):  # an enforcer is a cap beside it
        if given.unit is not stored.unit:
            raise UsageError(
                f"run {run.fold.run_id} counts its budget in {stored.unit}, not in {given.unit}; "
                "resume it with that unit, or with no budget"
            )
        changes["cap"] = given.cap
    if given.shared_budget and stored.shared_budget not in (None, given.shared_budget):
        raise UsageError(
            f"run {run.fold.run_id} draws on the shared budget {stored.shared_budget}, and no other"
        )
    policy = dataclasses.replace(stored, **changes, shared_budget=stored.shared_budget or given.shared_budget)
    family.check_shared_budget(run, policy)
    return policy


def _take_remainder(run: Run, store: Store, remainder: remainders.Remainder) -> None:
    """Go on with no more than the run that has the money has left, and then take that money from it."""
    fold = run.fold
    if remainder.left is not None:
        cap = MONEY.add(fold.spent.of(fold.policy.unit), remainder.left)
        if _is_below(cap, fold.cap):
            run.recorder.record(ev.Capped(cap))
    run.recorder.flush()
    remainders.take(store, remainder, fold.run_id)
