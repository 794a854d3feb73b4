"""The settings that an Agent takes as keywords, for type checkers. A test compares them with Settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Literal, TypedDict

from loopwarden.amounts import Amount
from loopwarden.controller.calling.fallbacks import Fallback
from loopwarden.journal.values import OnEscalate

Count = int | str | None
Duration = Amount | timedelta | None


class AgentSettings(TypedDict, total=False):
    base_url: str | None
    price: Sequence[Amount] | None
    system: str | None
    max_output_tokens: Count
    thinking: str | int | None
    stream: bool
    context_window: Count
    request_timeout: Duration
    model_retries: Count
    max_concurrency: Count
    header: str | Sequence[str] | Mapping[str, str]

    budget: Amount | None
    budget_unit: str
    shared_budget: str | None
    thresholds: Sequence[Amount]
    on_escalate: OnEscalate
    cooldown: Duration

    max_steps: Count
    max_tokens: Count
    max_tool_calls: Count
    timeout: Duration
    stuck_threshold: int | Literal["unlimited"]
    max_retries: Count
    duplicate_window: Count

    tool_timeout: Duration
    max_tool_output: Count
    trust_mcp: bool

    wait_out: Duration
    fallback: Fallback
    notify: str | Sequence[str]
    notify_command: str | None
