"""What a run that is resumed or continued takes from its record."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from decimal import Decimal
from typing import Any

from loopwarden.agent.bounds import is_free
from loopwarden.agent.conversation import FOLD, Conversation
from loopwarden.amounts import Amount
from loopwarden.errors import UsageError
from loopwarden.journal import Entry, Fold, RunSpec, Store, remainders
from loopwarden.journal import events as ev
from loopwarden.journal.spec import Need, NeedKind
from loopwarden.journal.state import RunState
from loopwarden.journal.store import RUN_FOLD
from loopwarden.messages import Message
from loopwarden.models import HttpModel, Model
from loopwarden.settings import CHANGEABLE, DEFAULTS, OPTIONS, Group, Settings, known_name

_GROUPS = (Group.MODEL, Group.MONEY, Group.LIMITS, Group.UNATTENDED)
# The other settings name code, which is the agent's to bring.
_CARRIED = {
    *(name for name, option in OPTIONS.items() if option.group in _GROUPS),
    "tool_timeout",
    "max_tool_output",
} - {"model"}
OF_THE_MODEL = {"base_url", "header", "price", "stream", "thinking", "request_timeout"}
"""The settings that a model is built from, beside its name and window."""
_BUDGET = {"budget", "budget_unit"}


def checked_changes(changes: Mapping[str, Any], own: Settings) -> dict[str, Any]:
    """What a resume is asked to change, as Settings reads it. Tools can only be those of the agent."""
    parsed = own.updated(changes)
    values = {name: getattr(parsed, name) for name in (known_name(key, OPTIONS) for key in changes)}
    for name, value in values.items():
        if name not in CHANGEABLE or (name in ("tools", "mcp") and value != getattr(own, name)):
            raise UsageError(f"a resume cannot change {name}")
    return values


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy with these changes, and without what described a model that they replace."""
    return settings.for_model(changes.get("model", settings.model)).updated(changes)


def reconfigured(spec: RunSpec, settings: Settings, changes: Mapping[str, Any], model: Model) -> RunSpec:
    """The spec of a run that goes on with `model`, whose `settings` have had these changes."""
    needs = (Need(NeedKind.MODEL, model.name) if need.kind is NeedKind.MODEL else need for need in spec.needs)
    names = {*changes, *(("context_window", *OF_THE_MODEL) if "model" in changes else ())}
    stored = (
        Settings().updated({**spec.settings, **{name: getattr(settings, name) for name in names}}).to_dict()
    )
    return replace(spec, model=model.name, settings=stored, needs=tuple(needs), paid=not is_free(model))


def from_record(
    store: Store, run_id: str, own: Settings, given: Set[str], model: str | None, *, resuming: bool
) -> Settings:
    """A runner's `own` settings, with those that it was not `given` taken from a stored run.

    With no `model` of its own, it takes the run's.
    """
    spec = store.spec(run_id)
    then, first = _model_of(spec), _model_of(RunSpec.of(store.started(run_id)) or spec)
    old = Settings().updated({**spec.settings, "model": then}).for_model(model or then)
    names = _CARRIED - given - (_BUDGET if given & _BUDGET else set())
    settings = own.updated({name: getattr(old, name) for name in (*names, *([] if model else ["model"]))})
    if resuming and then != first == (model or own.model):  # it began with ours, and was given another since
        return settings.updated(
            {name: spec.settings.get(name) for name in ("model", "context_window", *OF_THE_MODEL)}
        )
    return settings


def _model_of(spec: RunSpec) -> str:
    """The `model` of an outside program's run is the program."""
    own = any(need.kind is NeedKind.MODEL for need in spec.needs)
    return spec.model if own else str(spec.settings.get("model", DEFAULTS["model"]))


def check_still_priced(spec: RunSpec, model: Model) -> None:
    """Ollama is free unless priced, so a price that a change of model has dropped would lift the cap."""
    was_priced = spec.paid and _model_of(spec).startswith("ollama:")
    if was_priced and isinstance(model, HttpModel) and model.assumed_free:
        raise UsageError(
            f"the run's calls had a price, but those of {model.name} would count as free; "
            "give its price, as with --price IN,OUT, which can be 0,0"
        )


def continuable(store: Store, source: str, step: int | None) -> RunState:
    """The state of a run that a new one is to continue: from its end, or from a step."""
    old = RunState()
    store.replay(source, {RUN_FOLD: old})
    if step is None:
        if not old.state.terminal:
            raise UsageError(f"run {source} has not ended; resume it, or continue it with --from-step N")
    elif store.run(source).live:
        raise UsageError(f"run {source} is live; pause it first")
    elif type(step) is not int or not 0 <= step <= old.step:
        raise UsageError(f"run {source} has steps 0 (its start) to {old.step}, and no step {step!r:.40}")
    elif not _replay_to(store, source, step, ()):
        raise UsageError(f"the steps of run {source} have been pruned; use restore --step, and then continue")
    return old


def continuation(
    store: Store, source: str, step: int | None, own: Settings, budget: Amount | None
) -> tuple[str, dict[str, Any]]:
    """The goal of a run that continues another, and the settings that give it what is left of the budget."""
    old = continuable(store, source, step)
    changes: dict[str, Any] = {"shared_budget": own.shared_budget or old.policy.shared_budget}
    if budget is not None:
        changes["budget"] = budget
    elif old.cap is not None:
        left = remainders.remainder(store, source).left or old.cap
        has_another_cap = own.budget not in (None, "unlimited", old.policy.cap)
        if has_another_cap and own.budget_unit == old.policy.unit:
            left = min(left, Decimal(own.budget or 0))
        changes |= {"budget": left, "budget_unit": old.policy.unit}
    return old.goal, changes


def history(
    store: Store, source: str, longest_result: int = DEFAULTS["max_tool_output"], step: int | None = None
) -> ev.Inherited:
    """The conversation of a run, to its end or to that of a step, for a new run to go on from."""
    conversation, run = Conversation(longest_result=longest_result), RunState()
    if step is None:
        store.replay(source, {FOLD: conversation, RUN_FOLD: run})
    else:
        _replay_to(store, source, step, (conversation, run))
    for call, outcome in conversation.unanswered():  # it was ended by something that is no agent
        finished = ev.ToolFinished(call.id, call.name, outcome.text, outcome.error)
        conversation.apply(Entry(source, 0, run.step, run.at, finished))
    for told in list(conversation.owed):  # such as that its last attempt was undone
        if told.source == "feedback":
            conversation.apply(Entry(source, 0, run.step, run.at, told))
    pruned = [Message("user", run.goal), *([Message("assistant", run.content)] if run.content else [])]
    messages = tuple(conversation.messages or pruned)
    return ev.Inherited(source, messages, tuple(conversation.lessons), tuple(conversation.guidance), step)


def _replay_to(store: Store, run_id: str, step: int, folds: Iterable[Fold]) -> bool:
    """Apply the run's events up to the end of a step. Returns whether none of them had been pruned."""
    for seq, entry in enumerate(store.events(run_id), 1):
        if entry.seq != seq:
            return False
        if entry.step > step:
            break
        for fold in folds:
            fold.apply(entry)
    return True
