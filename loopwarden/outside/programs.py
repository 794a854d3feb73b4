"""What differs between coding agents, as data.

In words and variables, `$model`, `$provider` and `$conversation` are filled in, as are the names of the
gateway's variables. A variable whose value is an object is passed as JSON.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwarden.errors import UsageError
from loopwarden.outside.transcript import Field, Fields

PROMPT = "{prompt}"


@dataclass(frozen=True, slots=True)
class Options:
    words: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Login:
    """What a program needs in order to use its own login."""

    model: tuple[str, ...] = ()
    """The words that choose a model."""
    places: tuple[str, ...] = ()
    """Where it keeps its files. In the sandbox each is the run's own, and has only what is named below."""
    files: tuple[str, ...] = ()
    """The login itself, from each of those places. It must be able to write a renewed one."""
    config: tuple[str, ...] = ()
    """The user's settings, from each of those places. They are read-only."""
    variables: tuple[str, ...] = ()
    """Secrets that are part of the login, and variables that move its places."""


@dataclass(frozen=True, slots=True)
class Program:
    """One that has no `{prompt}` among its words reads the prompt from standard input."""

    options: Options
    """Its command, for every run."""
    resume: tuple[str, ...] = ()
    instruct: tuple[str, ...] = ()
    """The words that put the project's `$instructions` in its system text, where no compaction drops them."""
    reads: tuple[str, ...] = ()
    """The files of project instructions that it reads by itself."""
    gateway: Mapping[str, Options] = field(default_factory=dict)
    """For each wire format that it speaks, what sends its calls to the gateway."""
    default_model: str = ""
    """We name one that has a listed price, as the program's own default may be newer than the list."""
    fields: Fields | None = None
    login: Login = field(default_factory=Login)
    own_variables: str = "(?!)"
    """A pattern for the user's variables that could lead it away from the gateway or from its own home."""
    start_seconds: float = 0
    """How long it may need to start, on a busy machine."""

    @property
    def name(self) -> str:
        return self.options.words[0].rpartition("/")[2]


def _words(line: str) -> tuple[str, ...]:
    return tuple(shlex.split(line))


_CLAUDE = Program(
    Options(
        # With the project's settings, a file in the folder could give it another base URL.
        _words(
            "claude --print --output-format stream-json --verbose --setting-sources user"
            " --permission-mode acceptEdits --allowedTools Bash"
        ),
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "BASH_MAX_TIMEOUT_MS": "$command_milliseconds"},
    ),
    resume=("--resume", "$conversation"),
    instruct=("--append-system-prompt", "$instructions"),
    gateway={
        "messages": Options(
            _words("--disallowedTools WebSearch,WebFetch --model $model"),
            {"API_TIMEOUT_MS": "3600000", "API_FORCE_IDLE_TIMEOUT": "0"},  # the gateway keeps the deadlines
        )
    },
    default_model="anthropic:claude-opus-5-5",
    fields=Fields(
        conversation=Field("session_id", {"type": "system", "subtype": "init"}),
        answer=Field("result", {"type": "result", "is_error": False}),
        error=Field("result", {"type": "result", "is_error": True}),
        work=Field("message.usage.output_tokens", {"type": "assistant"}),
        reset=Field("rate_limit_info.resetsAt", {"rate_limit_info.status": "rejected"}),
    ),
    login=Login(
        model=("--model", "$model"),
        places=("~/.claude", "$CLAUDE_CONFIG_DIR"),
        files=(".credentials.json",),
        config=(
            "../.claude.json",
            ".claude.json",
            "settings.json",
            "hooks",
            "plugins",
            "skills",
            "agents",
            "commands",
            "CLAUDE.md",
        ),
        variables=("CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR"),
    ),
    own_variables=r"CLAUDE_CODE_USE_|CLAUDE_CONFIG_DIR|CLAUDECODE",
    start_seconds=30,
)

_CODEX = Program(
    # Its own sandbox cannot start inside ours.
    Options(_words("codex exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox")),
    resume=("resume", "$conversation", "-"),
    reads=("AGENTS.md",),
    gateway={
        # With its built-in provider, it would try a websocket and compact on the server.
        "responses": Options(
            _words(
                "--model $model -c model_provider=loopwarden -c web_search=disabled"
                " -c analytics.enabled=false -c features.plugins=false"
                " -c model_providers.loopwarden.name=loopwarden"
                " -c model_providers.loopwarden.base_url=$OPENAI_BASE_URL"
                " -c model_providers.loopwarden.env_key=OPENAI_API_KEY"
                " -c model_providers.loopwarden.wire_api=responses"
                " -c model_providers.loopwarden.stream_idle_timeout_ms=3600000"
            )
        )
    },
    default_model="openai:gpt-6.3-astra",
    fields=Fields(
        conversation=Field("thread_id", {"type": "thread.started"}),
        answer=Field("item.text", {"type": "item.completed", "item.type": "agent_message"}),
        error=Field("error.message", {"type": "turn.failed"}),
        work=Field("item.command", {"type": "item.started"}),
    ),
    login=Login(
        model=("--model", "$model"),
        places=("~/.codex", "$CODEX_HOME"),
        files=("auth.json",),
        config=("config.toml", "hooks.json", "rules", "AGENTS.md"),
        variables=("CODEX_HOME",),
    ),
    own_variables=r"CODEX_",
    start_seconds=30,
)


def _opencode(provider: str, url: str, key: str, **more: str) -> Options:
    described = more | {"options": {"baseURL": url, "apiKey": key}, "models": {"$model": {}}}
    config = {"provider": {provider: described}, "enabled_providers": [provider], "share": "disabled"}
    variables = {"OPENCODE_CONFIG_CONTENT": config, "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return Options(("--model", f"{provider}/$model"), variables)


_OPENCODE = Program(
    # Without a title, it asks a second model for one.
    Options(
        _words("opencode run --format json --auto --title loopwarden"), {"OPENCODE_DISABLE_AUTOUPDATE": "1"}
    ),
    resume=("--session", "$conversation"),
    reads=("AGENTS.md", "CLAUDE.md"),
    gateway={
        "messages": _opencode("anthropic", "$ANTHROPIC_BASE_URL/v1", "$ANTHROPIC_API_KEY"),
        "responses": _opencode("openai", "$OPENAI_BASE_URL", "$OPENAI_API_KEY"),
        "chat": _opencode(
            "loopwarden", "$OPENAI_BASE_URL", "$OPENAI_API_KEY", npm="@ai-sdk/openai-compatible"
        ),
    },
    default_model="anthropic:claude-sonnet-5-5",
    fields=Fields(
        conversation=Field("sessionID", {}),
        answer=Field("part.text", {"type": "text"}),
        error=Field("error.data.message", {"type": "error"}),
        work=Field("part", {"type": "step_finish"}),
    ),
    login=Login(
        model=("--model", "$provider/$model"),
        places=(
            *("~/.local/share/opencode", "~/.config/opencode"),
            *("$XDG_DATA_HOME/opencode", "$XDG_CONFIG_HOME/opencode"),
        ),
        files=("auth.json",),
        config=("opencode.json", "opencode.jsonc", "plugin", "plugins", "tool", "tools", "AGENTS.md"),
    ),
    own_variables=r"OPENCODE_",
    start_seconds=60,
)

PROGRAMS = {each.name: each for each in (_CLAUDE, _CODEX, _OPENCODE)}


def program_for(agent: str) -> Program:
    """The program that the `agent` setting names, or else the command that it is."""
    if known := PROGRAMS.get(agent.strip().lower()):
        return known
    try:
        words = _words(agent)
    except ValueError as error:
        raise UsageError(f"the agent's command cannot be read: {error}") from None
    slots = [word for word in words[1:] if PROMPT in word]
    if not slots:
        raise UsageError(f"agent is one of {', '.join(PROGRAMS)}, or a command with {PROMPT} in it")
    # Inside a longer word, such as a script for `sh -c`, the check's output could become code.
    if any(not re.fullmatch(rf"(-[\w-]+=)?{re.escape(PROMPT)}", word) for word in slots) or any(
        re.fullmatch(r"[|&;]+|\d?[<>]+(&\d)?", word) for word in words
    ):
        raise UsageError(
            f"the agent's command is run with no shell, and {PROMPT} must be an argument of its own; "
            f"for a shell, write: sh -c 'COMMAND \"$1\"' sh {PROMPT}"
        )
    namesake = PROGRAMS.get(words[0].rpartition("/")[2])
    return Program(Options(words), login=namesake.login if namesake else Login())
