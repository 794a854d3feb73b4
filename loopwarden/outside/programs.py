"""What differs between coding agents, as data.

In words, variables and files, names such as `$model` are filled in, as are those of the gateway's variables.
A word or an entry is left out if it has a name with no value, such as `$window`. An object becomes JSON.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from loopwarden.errors import UsageError
from loopwarden.outside.transcript import Field, Fields

PROMPT = "{prompt}"


@dataclass(frozen=True, slots=True)
class Options:
    words: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, Any] = field(default_factory=dict)
    """What to write in the program's own folder."""


@dataclass(frozen=True, slots=True)
class UserFiles:
    """Where a program keeps the user's files."""

    places: tuple[str, ...] = ()
    """Its folder is the first of these whose variable is set."""
    instructions: tuple[str, ...] = ()
    """The user's instructions and skills in that folder."""
    shared: tuple[str, ...] = ()
    """Those that it reads from other programs' folders."""
    above: tuple[str, ...] = ()
    """Those that it reads from each folder above a repository."""
    settings: tuple[str, ...] = ()
    """These can hold keys or name another server, so they are shown only with the login."""
    relocation: Mapping[str, str] = field(default_factory=dict)
    """The variables that give it the folder `$home`, and no login."""
    login: tuple[str, ...] = ()
    """The files of the login. It must be able to write a renewed one."""
    login_places: tuple[str, ...] = ()
    """Other folders that may hold them."""
    outer_settings: tuple[str, ...] = ()
    """Settings that are outside its folder, by their paths from there."""
    login_variables: tuple[str, ...] = ()
    """Secrets that are part of the login, and variables that move its folder."""


@dataclass(frozen=True, slots=True)
class Program:
    """One that has no `{prompt}` among its words reads the prompt from standard input."""

    options: Options
    """Its command, for every run."""
    flags: tuple[str, ...] = ()
    """What the user adds to that."""
    resume: tuple[str, ...] = ()
    without_git: tuple[str, ...] = ()
    """The words for a project that is in no repository."""
    add_instructions: tuple[str, ...] = ()
    """The words that put the project's `$instructions` in its system text, where no compaction drops them."""
    reads: tuple[str, ...] = ()
    """The files of project instructions that it reads by itself. Of those in one folder, the first counts."""
    litter: tuple[str, ...] = ()
    """What it writes in a project for its own use."""
    gateway: Mapping[str, Options] = field(default_factory=dict)
    """For each wire format that it speaks, what sends its calls to the gateway."""
    default_model: str = ""
    """We name one that has a listed price, as the program's own default may be newer than the list."""
    own_model: tuple[str, ...] = ()
    """The words that choose a model when it uses its own login."""
    fields: Fields | None = None
    user_files: UserFiles = field(default_factory=UserFiles)
    own_variables: str = "(?!)"
    """A pattern for the user's variables that could lead it away from the gateway or from its own folder."""
    start_seconds: float = 0
    """How long it may need to start, on a busy machine."""

    @property
    def name(self) -> str:
        return self.options.words[0].rpartition("/")[2]

    @property
    def is_known(self) -> bool:
        """If not, it is a command of the user's."""
        return bool(self.gateway)


def _words(line: str) -> tuple[str, ...]:
    return tuple(shlex.split(line))


# What a user agrees to once, at its first start in a project.
_TRUSTED = {"hasTrustDialogAccepted": True, "hasClaudeMdExternalIncludesApproved": True}
_CLAUDE = Program(
    Options(
        _words(
            "claude --print --output-format stream-json --verbose"
            " --permission-mode acceptEdits --allowedTools Bash,Skill"
        ),
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "BASH_MAX_TIMEOUT_MS": "$command_milliseconds"},
    ),
    resume=("--resume", "$conversation"),
    add_instructions=("--append-system-prompt", "$instructions"),
    reads=("CLAUDE.md", "AGENTS.md"),
    gateway={
        "messages": Options(
            _words("--disallowedTools WebSearch,WebFetch --model $model"),
            {
                "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # no settings file can name another server
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "$window",
                "API_TIMEOUT_MS": "3600000",  # the gateway keeps the deadlines
                "API_FORCE_IDLE_TIMEOUT": "0",
            },
            {".claude.json": {"projects": {"$top": _TRUSTED}}},
        )
    },
    default_model="anthropic:claude-opus-5-5",
    own_model=("--model", "$model"),
    fields=Fields(
        conversation=Field("session_id", {"type": "system", "subtype": "init"}),
        answer=Field("result", {"type": "result", "is_error": False}),
        error=Field("result", {"type": "result", "is_error": True}),
        work=Field("message.usage.output_tokens", {"type": "assistant"}),
        reset=Field("rate_limit_info.resetsAt", {"rate_limit_info.status": "rejected"}),
    ),
    user_files=UserFiles(
        places=("$CLAUDE_CONFIG_DIR", "~/.claude"),
        instructions=_words("CLAUDE.md rules skills agents commands output-styles"),
        above=_words("CLAUDE.md CLAUDE.local.md AGENTS.md .claude/CLAUDE.md .claude/rules"),
        settings=_words(".claude.json settings.json hooks plugins"),
        relocation={"CLAUDE_CONFIG_DIR": "$home"},
        login=(".credentials.json",),
        outer_settings=("../.claude.json",),
        login_variables=("CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR"),
    ),
    own_variables=r"CLAUDE_CODE_USE_|CLAUDECODE",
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
                " --config=model_context_window=$window"
                """ -c 'projects={$quoted_top={trust_level="trusted"}}'"""  # or it ignores their settings
            )
        )
    },
    default_model="openai:gpt-6.3-astra",
    own_model=("--model", "$model"),
    fields=Fields(
        conversation=Field("thread_id", {"type": "thread.started"}),
        answer=Field("item.text", {"type": "item.completed", "item.type": "agent_message"}),
        error=Field("error.message", {"type": "turn.failed"}),
        work=Field("item.command", {"type": "item.started"}),
    ),
    user_files=UserFiles(
        places=("$CODEX_HOME", "~/.codex"),
        instructions=_words("AGENTS.md AGENTS.override.md rules skills agents"),
        shared=("~/.agents/skills",),
        settings=("config.toml", "hooks.json"),
        relocation={"CODEX_HOME": "$home"},
        login=("auth.json",),
        login_variables=("CODEX_HOME",),
    ),
    own_variables=r"CODEX_",
    start_seconds=30,
)


def _opencode(provider: str, url: str, key: str, **more: str) -> Options:
    model = {"id": "$model", "limit": {"context": "$window", "output": "$output"}}
    described = more | {"options": {"baseURL": url, "apiKey": key}, "models": {"$model": model}}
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
    litter=tuple(f".opencode/{name}" for name in (".gitignore", "package.json", "package-lock.json")),
    gateway={
        "messages": _opencode("anthropic", "$ANTHROPIC_BASE_URL/v1", "$ANTHROPIC_API_KEY"),
        "responses": _opencode("openai", "$OPENAI_BASE_URL", "$OPENAI_API_KEY"),
        "chat": _opencode(
            "loopwarden", "$OPENAI_BASE_URL", "$OPENAI_API_KEY", npm="@ai-sdk/openai-compatible"
        ),
    },
    default_model="anthropic:claude-sonnet-5-5",
    own_model=("--model", "$provider/$model"),
    fields=Fields(
        conversation=Field("sessionID", {}),
        answer=Field("part.text", {"type": "text"}),
        error=Field("error.data.message", {"type": "error"}),
        work=Field("part", {"type": "step_finish"}),
    ),
    user_files=UserFiles(
        places=("$XDG_CONFIG_HOME/opencode", "~/.config/opencode"),
        instructions=_words("AGENTS.md skill skills agent agents command commands"),
        shared=("~/.claude/CLAUDE.md", "~/.claude/skills", "~/.agents/skills"),
        settings=_words("opencode.json opencode.jsonc plugin plugins tool tools"),
        relocation={"OPENCODE_AUTH_CONTENT": "{}", "OPENCODE_DB": "$home/opencode.db"},
        login=("auth.json",),
        login_places=("~/.local/share/opencode", "$XDG_DATA_HOME/opencode"),
    ),
    own_variables=r"OPENCODE_",
    start_seconds=60,
)


def _pi(provider: str, url: str, key: str, **more: Any) -> Options:
    window = {"$model": {"contextWindow": "$window", "maxTokens": "$output"}}
    described = more | {"baseUrl": url, "apiKey": key, "modelOverrides": window}
    files = {"models.json": {"providers": {provider: described}}, "settings.json": {"httpIdleTimeoutMs": 0}}
    return Options(("--provider", provider, "--model", "$model"), {"PI_OFFLINE": "1"}, files)


_PI = Program(
    Options(_words("pi --mode json --approve")),
    resume=("--session", "$conversation"),
    reads=("AGENTS.md", "CLAUDE.md"),
    gateway={  # it takes the gateway's address from no variable
        "messages": _pi("anthropic", "$ANTHROPIC_BASE_URL", "$ANTHROPIC_API_KEY"),
        "responses": _pi("openai", "$OPENAI_BASE_URL", "$OPENAI_API_KEY"),
        "chat": _pi(
            "loopwarden",
            "$OPENAI_BASE_URL",
            "$OPENAI_API_KEY",
            api="openai-completions",
            models=[{"id": "$model"}],
            compat={"supportsStore": False, "supportsDeveloperRole": False},
        ),
    },
    default_model="anthropic:claude-sonnet-5-5",
    own_model=("--model", "$provider/$model"),
    fields=Fields(
        conversation=Field("id", {"type": "session"}),
        answer=Field("assistantMessageEvent.content", {"assistantMessageEvent.type": "text_end"}),
        error=Field("message.errorMessage", {"type": "message_end"}),
        work=Field("assistantMessageEvent", {"type": "message_update"}),
    ),
    user_files=UserFiles(
        places=("$PI_CODING_AGENT_DIR", "~/.pi/agent"),
        instructions=_words(
            "AGENTS.md AGENTS.override.md CLAUDE.md SYSTEM.md APPEND_SYSTEM.md skills prompts"
        ),
        shared=("~/.agents/skills",),
        above=("AGENTS.md", "AGENTS.override.md", "CLAUDE.md"),
        settings=_words("settings.json models.json mcp.json extensions"),
        relocation={"PI_CODING_AGENT_DIR": "$home"},
        login=("auth.json",),
        login_variables=("PI_CODING_AGENT_DIR",),
    ),
    own_variables=r"PI_",
    start_seconds=30,
)


def _aider(provider: str, url: str) -> Options:
    """It loads `.env` over its environment, so the address is given in flags, which come after that."""
    models = " ".join(f"--{role}model {provider}/$model" for role in ("", "weak-", "editor-"))
    bases = " ".join(f"--set-env {provider.upper()}_{name}={url}" for name in ("API_BASE", "BASE_URL"))
    keys = {f"AIDER_{name}": f"${name}" for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")}
    # With a model that is newer than itself, it would send a temperature and rewrite whole files.
    default = {"name": "anthropic/claude-sonnet-5-5", "edit_format": "diff", "use_repo_map": True}
    default |= {"use_temperature": False, "extra_params": {"max_tokens": 32_000}}
    return Options(
        _words(
            f"{models} {bases} --openai-api-base $OPENAI_BASE_URL --timeout 3600"
            " --model-settings-file $home/models.json"
        ),
        keys | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        {"models.json": [default]},
    )


_AIDER = Program(
    Options(
        _words(
            "aider --message-file /dev/stdin --yes-always --no-pretty --no-fancy-input --no-auto-commits"
            " --no-dirty-commits --no-gitignore --no-detect-urls --no-check-update --no-analytics"
            " --no-show-release-notes --no-show-model-warnings"
            " --chat-history-file /dev/null --input-history-file /dev/null"
        ),
        {"BROWSER": "true"},  # it offers to open its help pages, and is told yes
    ),
    without_git=("--no-git",),  # or it makes a repository, and a .gitignore
    litter=(".aider.tags.cache.v3", ".aider.tags.cache.v4"),
    gateway={
        "messages": _aider("anthropic", "$ANTHROPIC_BASE_URL"),
        "chat": _aider("openai", "$OPENAI_BASE_URL"),
    },
    default_model="anthropic:claude-sonnet-5-5",
    own_model=("--model", "$provider/$model"),
    user_files=UserFiles(
        places=("~/.aider",),
        login=("oauth-keys.env",),
        outer_settings=(
            "../.aider.conf.yml",
            "../.aider.model.settings.yml",
            "../.aider.model.metadata.json",
        ),
    ),
    own_variables=r"AIDER_",
    start_seconds=60,
)

PROGRAMS = {each.name: each for each in (_CLAUDE, _CODEX, _OPENCODE, _PI, _AIDER)}


def program_for(agent: str) -> Program:
    """The program that the `agent` setting names, with any flags for it, or else the command that it is."""
    try:
        command, *rest = words = _words(agent) or ("",)
    except ValueError as error:
        raise UsageError(f"the agent's command cannot be read: {error}") from None
    namesake = PROGRAMS.get(command.rpartition("/")[2].lower())
    slots = [word for word in rest if PROMPT in word]
    if not (slots or namesake):
        raise UsageError(
            f"agent is one of {', '.join(PROGRAMS)}, with any flags for it, or a command with {PROMPT} in it"
        )
    # Inside a longer word, such as a script for `sh -c`, the check's output could become code.
    if any(not re.fullmatch(rf"(-[\w-]+=)?{re.escape(PROMPT)}", word) for word in slots) or any(
        re.fullmatch(r"[|&;]+|\d?[<>]+(&\d)?", word) for word in words
    ):
        raise UsageError(
            f"the agent's command is run with no shell, and {PROMPT} must be an argument of its own; "
            f"for a shell, write: sh -c 'COMMAND \"$1\"' sh {PROMPT}"
        )
    if slots or not namesake:
        return Program(Options(words), user_files=namesake.user_files if namesake else UserFiles())
    name, *own = namesake.options.words
    options = replace(namesake.options, words=(command if "/" in command else name, *own))
    flags = rest[1:] if rest[:1] == own[:1] and not own[0].startswith("-") else rest  # as in `codex exec`
    return replace(namesake, options=options, flags=tuple(flags))
