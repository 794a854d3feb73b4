"""A run's result in words, and what to type next."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from loopwarden.amounts import show_dollars
from loopwarden.text import counted

if TYPE_CHECKING:
    from loopwarden.journal import Result
    from loopwarden.journal.spec import Need, RunSpec

_OUT_OF_MONEY = ("budget", "denied", "overspend")


def outcome(result: Result) -> str:
    reason = result.stop_reason
    return {0: "complete", 1: "failed", 3: f"stopped ({reason})", 4: f"parked ({reason})"}[result.exit_status]


def cause(reason: str | None, detail: str) -> str:
    """A stop's or a wait's detail, for the page. That tells the time of the next try in the reader's zone."""
    return detail.partition(": ")[2] if reason == "waiting_out" else detail


def home_flag(home: str | None) -> str:
    """A database's address is left out, since it may hold a password."""
    return f" --home {shlex.quote(home)}" if home and "://" not in home else ""


def uncounted(result: Result) -> str:
    """Words to follow the cost of a run with no call on record, whose code may have spent unseen."""
    return "" if result.cost or result.tokens_used else "; only calls made through the run are counted"


def totals(result: Result) -> str:
    if result.own_login:
        return f"{counted(result.steps, 'step')}, cost not counted with its own login"
    cost = show_dollars(result.cost)
    if result.budget is not None:
        cap = result.budget_unit.show(result.budget)
        cost += f" of {cap}" if result.budget_unit == "usd" else f", under a budget of {cap}"
    if result.cost_uncertain:
        cost += f" ({show_dollars(result.cost_uncertain)} uncertain)"
    if result.cost_outside:
        cost += f", and {show_dollars(result.cost_outside)} more outside the cap"
    parts = (
        counted(result.steps, "step"),
        counted(result.tool_calls, "tool call"),
        counted(result.tokens_used, "token"),
    )
    return ", ".join((*parts, cost)) + uncounted(result)


def only_in_code(spec: RunSpec) -> list[str]:
    """What the run needs and its settings cannot supply, so that no command can resume or continue it.

    Finding out for sure would run the user's files. A fleet's workers have their runs' code.
    """
    from loopwarden.journal.spec import NeedKind
    from loopwarden.tools import BUILT_IN

    def supplied(need: Need) -> bool:
        if need.kind is NeedKind.MODEL:
            return need.name == "demo" or "model" in spec.settings
        if need.kind is NeedKind.TOOL:
            return "tools" in spec.settings or any(need.name == each.name for each in BUILT_IN)
        if need.kind is NeedKind.CODE:
            return bool(spec.command)  # a wrapped command that is stored needs no other code
        given_by = {NeedKind.WORKSPACE: "workspace", NeedKind.MCP: "mcp", NeedKind.CODING_AGENT: "agent"}
        return given_by.get(need.kind) in spec.settings

    return [] if spec.queue else [str(need) for need in spec.needs if not supplied(need)]


def next_commands(result: Result, home: str | None, spec: RunSpec | None = None) -> list[str]:
    """What to type to move a run on. A run that a command has just driven needs no `spec`."""
    run, needs_code = result.run_id + home_flag(home), spec and only_in_code(spec)
    if result.state.terminal:
        if needs_code or result.stop_reason in ("completed", "error", "dry_run"):
            return []
        spent = result.stop_reason in _OUT_OF_MONEY
        return [f"loopwarden continue {run} " + ("--budget USD" if spent else '--say "A hint"')]
    resume = "# resume it from its own program" if needs_code else f"loopwarden resume {run}"
    if result.question is None:
        return [resume]
    raising = "    # add --budget USD to raise the cap" if result.question.reason == "escalation" else ""
    return [f"loopwarden approve {run}{raising}", f"# or: loopwarden deny {run}", resume]
