"""Every setting of an agent's run, once: the library, the flags, the config file and the page share it."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from loopwarden.amounts import Unlimited, count, dollars, exact, limit, seconds
from loopwarden.errors import UsageError
from loopwarden.headers import header_lines, storable_header
from loopwarden.masking import masked, scheme_only

Parser = Callable[[Any, str], Any]


class Group(StrEnum):
    """What a setting is about, which decides the runs that it applies to. Its value is only a heading."""

    MODEL = "Model"
    MONEY = "Money"
    LIMITS = "Limits and guards"
    TOOLS = "Tools"
    WORKSPACE = "Workspace"
    UNATTENDED = "Unattended runs"
    CODING_AGENTS = "Coding agents"


class Option(NamedTuple):
    """How one setting is read and explained. A flag's name is the setting's, with dashes."""

    parse: Parser
    metavar: str
    """Empty for a switch."""
    help: str
    group: Group


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise UsageError(f"{what} must be some text, not {value!r:.60}")
    return str(value)


def _texts(value: Any, what: str) -> tuple[str, ...]:
    return tuple(_text(item, what) for item in _listed(value))


def _variables(value: Any, what: str) -> tuple[str, ...]:
    """The message quotes nothing, since a mistake such as NAME=value may hold a secret."""
    names = _listed(value)
    if not all(isinstance(name, str) and re.fullmatch(r"(?!\d)\w+", name, re.ASCII) for name in names):
        raise UsageError(f"{what} takes a variable's name alone; set its value in your shell or in .env")
    return tuple(names)


def _paths(value: Any, what: str) -> tuple[str, ...]:
    """They are made absolute, since a run can be resumed from any folder."""
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in _texts(value, what))


def _ports(value: Any, what: str) -> tuple[int, ...]:
    ports = [str(port).strip() for port in _listed(value)]
    for port in ports:
        if not (re.fullmatch(r"[0-9]{4,5}", port) and 1024 <= int(port) <= 65535):
            raise UsageError(f"{what} takes a port from 1024 to 65535, not {port!r:.60}")
    return tuple(map(int, ports))


def _choice(*choices: str) -> Parser:
    def parse(value: Any, what: str) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise UsageError(f"{what} is one of {', '.join(choices)}, not {value!r:.60}")
        return choice

    return parse


def _switch(value: Any, what: str) -> bool:
    words = ("true", "yes", "on", "1", "false", "no", "off", "0")
    return words.index(_choice(*words)(value, what)) < 4


def _at_least(least: float, parse: Parser) -> Parser:
    def checked(value: Any, what: str) -> Any:
        if (number := parse(value, what)) < least:
            raise UsageError(f"{what} must be at least {least}, not {value}")
        return number

    return checked


def _numbers(size: int, example: str) -> Parser:
    def parse(value: Any, what: str) -> tuple[Decimal, ...]:
        parts = value.replace("%", "").split(",") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or len(parts) != size:
            raise UsageError(f"{what} takes {size} numbers, such as {example}, not {value!r:.60}")
        return tuple(dollars(part, what) for part in parts)

    return parse


def _model(value: Any, what: str) -> str:
    provider, colon, name = _text(value, what).strip().partition(":")
    return provider.lower() + colon + name


def _models(value: Any, what: str) -> tuple[str, ...]:
    return tuple(_model(each, what) for each in _texts(value, what))


def _urls(value: Any, what: str) -> tuple[str, ...]:
    """The message quotes nothing, since a URL may hold a secret."""
    urls = _listed(value)
    if not all(isinstance(url, str) and url.isprintable() and url.strip() for url in urls):
        raise UsageError(f"{what} takes an Apprise URL, such as ntfy://TOPIC")
    return tuple(url.strip() for url in urls)


class _Unnamed(int):
    """A default that can be told from the same number given by the user."""


def _thinking(value: Any, what: str) -> str | int:
    if str(value).strip()[:1].isdigit():
        return count(value, what) or "off"
    return str(_choice("off", "low", "medium", "high")("off" if value is False else value, what))


def _number(value: Any, what: str) -> Decimal:
    return exact(value, what, signed=True)


def _gain(value: Any, what: str) -> str:
    """A number, or a percentage, kept as text so that it is stored as it was meant."""
    text = str(value).strip()
    return f"{exact(text.removesuffix('%'), what):f}" + ("%" if text.endswith("%") else "")


def _count_up_to(most: int) -> Parser:
    def parse(value: Any, what: str) -> int:
        if not 1 <= (number := count(value, what)) <= most:
            raise UsageError(f"{what} must be from 1 to {most}, not {value}")
        return number

    return parse


def _group(group: Group) -> Callable[[Any, Parser, str, str], Any]:
    return lambda default, *option: field(default=default, metadata={"option": Option(*option, group)})  # type: ignore[call-arg]


_of_model, _of_money, _of_limits = _group(Group.MODEL), _group(Group.MONEY), _group(Group.LIMITS)
_of_tools, _of_workspace = _group(Group.TOOLS), _group(Group.WORKSPACE)
_of_unattended, _of_outside = _group(Group.UNATTENDED), _group(Group.CODING_AGENTS)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of an agent's run, which docs/settings.md explains.

    Each value may be given as people type it, such as "$5", "50k" or "1h30m".
    """

    # fmt: off
    model: str = _of_model(
        "demo", _model, "PROVIDER:NAME", "The model. demo is a rule-based planner that needs no key.")
    base_url: str | None = _of_model(None, _text, "URL", "The provider's address, if not its usual one.")
    price: tuple[Decimal, Decimal] | None = _of_model(
        None, _numbers(2, "3,15"), "IN,OUT", "Dollars per million tokens, in place of the listed price.")
    system: str | None = _of_model(None, _text, "TEXT", "The system prompt, in place of the built-in one.")
    max_output_tokens: int = _of_model(
        _Unnamed(8192), _at_least(1, count), "N", "The most tokens in one reply, thinking included.")
    thinking: str | int | None = _of_model(
        None, _thinking, "LEVEL", "off, low, medium, high or a number of tokens.")
    stream: bool = _of_model(False, _switch, "", "Stream replies.")
    context_window: int | None = _of_model(
        None, _at_least(512, count), "N", "The model's window in tokens, if not its listed one.")
    request_timeout: float = _of_model(
        600.0, _at_least(0.001, seconds), "TIME", "The deadline of one model call.")
    model_retries: int = _of_model(
        _Unnamed(5), count, "N", "Retries of a failing model call before the run parks.")
    max_concurrency: int | None = _of_model(
        None, _at_least(1, count), "N",
        "The most model calls in flight at once. The default is 16, or 256 for an outside program.")
    header: tuple[str, ...] = _of_model(
        (), header_lines, "'NAME: VALUE'",
        "Add this header to each model call. ${NAME} in its value is read from the environment.")

    budget: Decimal | Unlimited | None = _of_money(
        None, limit(dollars), "USD", "The most that the run may spend, or unlimited.")
    budget_unit: str = _of_money(
        "usd", _choice("usd", "tokens", "calls"), "UNIT", "What the budget counts: usd, tokens or calls.")
    shared_budget: str | None = _of_money(None, _text, "NAME", "Also draw on this shared budget.")
    thresholds: tuple[Decimal, ...] = _of_money(
        (80, 90, 95, 100), _numbers(4, "80,90,95,100"), "W,C,E,S",
        "The percentages at which to warn, cool down, escalate and stop.")
    on_escalate: Literal["ask", "continue", "stop"] = _of_money(
        "ask", _choice("ask", "continue", "stop"), "ACTION",
        "What to do when a call could pass 95% of the budget: ask, continue or stop.")
    cooldown: float = _of_money(
        2.0, seconds, "TIME",
        "How long to rest at 90% of the budget, and before the first retry after a failure.")

    max_steps: int | Unlimited | None = _of_limits(None, limit(count), "N", "Stop after this many steps.")
    max_tokens: int | Unlimited | None = _of_limits(
        None, limit(count), "N", "Stop before all calls together use more tokens than this.")
    max_tool_calls: int | Unlimited | None = _of_limits(
        None, limit(count), "N", "Stop after this many tool calls.")
    timeout: float | Unlimited | None = _of_limits(
        None, limit(seconds), "TIME", "Stop after this long. Time spent parked does not count.")
    stuck_threshold: int | Unlimited = _of_limits(
        3, limit(_at_least(2, count)), "N",
        "Nudge the model when it repeats itself this often, and stop the run two repeats later.")
    max_retries: int = _of_limits(
        3, count, "N", "How often one failing call may be repeated with nothing changed.")
    duplicate_window: int = _of_limits(
        10, count, "N",
        "Reuse a pure tool's answer if the same call comes within this many calls. 0 turns that off.")

    tools: tuple[str, ...] = _of_tools((), _texts, "FILE.py", "Load this file's @tool functions.")
    tool_timeout: float | Unlimited = _of_tools(
        30.0, limit(seconds), "TIME", "The time limit of a tool that sets none.")
    max_tool_output: int = _of_tools(
        20_000, _at_least(100, count), "N", "The most characters of one result that the model sees.")
    mcp: tuple[str, ...] = _of_tools(
        (), _texts, "CMD|URL|FILE", "Use the tools of this MCP server, or of all the servers in a JSON file.")
    trust_mcp: bool = _of_tools(False, _switch, "", "Believe MCP servers' read-only and idempotent hints.")
    otel: bool = _of_tools(False, _switch, "", "Export OpenTelemetry spans, as the OTEL_* variables say.")

    workspace: str | None = _of_workspace(None, _text, "DIR", "The folder to work on.")
    shell: bool = _of_workspace(False, _switch, "", "Give the model a shell in the workspace.")
    until: str | None = _of_workspace(None, _text, "CMD", "The work is done when this command passes.")
    score: str | None = _of_workspace(
        None, _text, "CMD", "A command that prints a score. The version with the best score is kept.")
    metric: str | None = _of_workspace(
        None, _text, "NAME", "Which of the numbers that the score command prints is the score.")
    maximize: bool = _of_workspace(False, _switch, "", "A higher score is better.")
    minimize: bool = _of_workspace(False, _switch, "", "A lower score is better.")
    target: Decimal | None = _of_workspace(None, _number, "SCORE", "Done when the score reaches this.")
    patience: int | None = _of_workspace(
        None, _at_least(1, count), "N",
        "Stop after this many attempts in a row that are no better. Until the tests pass, the default is 8.")
    protect: tuple[str, ...] = _of_workspace((), _texts, "GLOB", "Files that the model may not change.")
    hide: tuple[str, ...] = _of_workspace((), _texts, "GLOB", "Files that only the holdout command sees.")
    may_change: tuple[str, ...] = _of_workspace(
        (), _texts, "GLOB", "Tests, or files that define the check, that the model may change unasked.")
    results: tuple[str, ...] = _of_workspace(
        (), _texts, "GLOB", "The JUnit XML files that the check writes, with each test's result.")
    holdout: str | None = _of_workspace(
        None, _text, "CMD", "A second check, or a second score, whose output the model never sees.")
    sandbox: Literal["auto", "on", "off"] = _of_workspace(
        "auto", _choice("auto", "on", "off"), "MODE", "Run commands in bubblewrap: auto, on or off.")
    allow_network: bool = _of_workspace(False, _switch, "", "Let sandboxed commands use the network.")
    command_timeout: float = _of_workspace(
        600.0, _at_least(0.001, seconds), "TIME", "The time limit of a shell, check or score command.")
    env: tuple[str, ...] = _of_workspace(
        (), _variables, "NAME", "Give commands this variable, even if it is a secret or comes from .env.")
    gpu: bool = _of_workspace(False, _switch, "", "Let sandboxed commands use this machine's GPUs.")
    repeats: int | None = _of_workspace(
        None, _count_up_to(100), "N",
        "Confirm a gain with this many pairs of measurements. With 1, a single score is trusted.")
    min_gain: str | None = _of_workspace(
        None, _gain, "X", "The least gain worth keeping, in the score's units or as a percentage.")
    keep_context: bool = _of_workspace(
        False, _switch, "", "Keep an optimiser's conversation from one attempt to the next.")
    keep: tuple[str, ...] = _of_workspace(
        (), _texts, "GLOB", "Files, such as notes and logs, that stay when an attempt is undone.")
    branch: str | None = _of_workspace(
        None, _text, "NAME", "Leave the folder alone, and deliver the work as commits on this new branch.")
    tasks: str | None = _of_workspace(
        None, _text, "FILE", "Work through the open boxes of this Markdown list, each as a run of its own.")
    jobs: int = _of_workspace(1, _count_up_to(64), "N", "Work on this many of the list's tasks at once.")
    allow_port: tuple[int, ...] = _of_workspace(
        (), _ports, "N", "Let sandboxed commands reach the service on this port of localhost.")
    read: tuple[str, ...] = _of_workspace(
        (), _paths, "PATH", "Let sandboxed commands read this file or folder.")

    wait_out: float | None = _of_unattended(
        None, seconds, "TIME",
        "Keep trying this long through an outage or a rate limit. "
        "In a workspace the default is 6h, unless model-retries is set.")
    fallback: tuple[str, ...] = _of_unattended(
        (), _models, "PROVIDER:NAME", "Use this model while the first is down, limited or out of credit.")
    notify: tuple[str, ...] = _of_unattended(
        (), _urls, "URL",
        "Send a message to this Apprise URL when the run needs a person, waits long or ends.")
    notify_command: str | None = _of_unattended(
        None, _text, "CMD",
        "Run this when the run needs a person, waits long or ends. It gets the result as JSON.")

    agent: str | None = _of_outside(
        None, _text, "PROGRAM",
        "The coding agent that does the work: claude, codex, opencode, pi or aider, with any flags for it, "
        "or a command with {prompt}.")
    own_login: bool = _of_outside(
        False, _switch, "",
        "Let the coding agent use its own login, such as a subscription, with no money cap.")
    # fmt: on

    config_files: tuple[str, ...] = field(default=(), compare=False)
    """Where these were read from. Such a file can name commands, so a workspace protects it."""

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is None or value is DEFAULTS[name]:
                value = DEFAULTS[name]
            elif name == "budget" and str(self.budget_unit or "usd").strip().lower() != "usd":
                value = limit(count)(value, name)
            else:
                value = option.parse(value, name)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "config_files", _paths(self.config_files, "config_files"))

    def updated(self, values: Mapping[str, Any]) -> Settings:
        """A copy with these values. An unknown name is an error: a misspelt budget must not mean none."""
        return Settings(**vars(self) | {known_name(key, DEFAULTS): value for key, value in values.items()})

    def for_model(self, model: str) -> Settings:
        """A copy for another model, without the old one's price, window, thinking, address or headers."""
        model = _model(model, "model")
        stale = [] if model == self.model else ["price", "context_window", "thinking"]
        stale += [] if model.partition(":")[0] == self.model.partition(":")[0] else ["base_url", "header"]
        return self.updated({"model": model} | dict.fromkeys(stale))

    def to_dict(self) -> dict[str, Any]:
        """The values that are not the defaults, as JSON data that `updated` reads back."""
        values = vars(self) | {"mcp": tuple(map(masked, self.mcp))}
        values["notify"] = tuple(map(scheme_only, self.notify))
        values["header"] = tuple(map(storable_header, self.header))
        named = {name for name in values if isinstance(DEFAULTS[name], _Unnamed) and self.names(name)}
        return {
            name: _stored(value) for name, value in values.items() if value != DEFAULTS[name] or name in named
        }

    def names(self, name: str) -> bool:
        """Whether the user gave this setting, for one whose default depends on the kind of run."""
        return not isinstance(getattr(self, name), _Unnamed)


OPTIONS: Mapping[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Settings) if each.metadata
}
DEFAULTS: Mapping[str, Any] = {each.name: each.default for each in fields(Settings)}
CHANGEABLE = (
    *(
        name
        for name in OPTIONS
        if OPTIONS[name].group in (Group.MODEL, Group.UNATTENDED) and name != "system"
    ),
    "tools",
    "mcp",
)
"""The settings that a resume can change. A run's bounds are not among them."""
WRAP_SETTINGS = tuple(
    name
    for name, option in OPTIONS.items()
    if name in ("max_tokens", "max_tool_calls", "timeout", "stuck_threshold", "otel", "env")
    or (
        option.group in (Group.MODEL, Group.MONEY, Group.UNATTENDED)
        and name not in ("system", "thinking", "stream")
    )
)
"""The settings that have a meaning for a wrapped command."""


def known_name(key: str, names: Iterable[str]) -> str:
    """Which of `names` is meant by `key`, in any case and with dashes or underscores."""
    name, names = key.strip().lstrip("-").lower().replace("-", "_"), list(names)
    if name not in names:
        close = difflib.get_close_matches(name, names, 1)
        raise UsageError(f"unknown setting {key!r}" + (f"; did you mean {close[0]}?" if close else ""))
    return name


def _stored(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_stored(item) for item in value]
    return f"{value:f}" if isinstance(value, Decimal) else value
