"""Starting, resuming, continuing and cancelling runs from their settings: as the command and the page do."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopwarden.agent import Agent, Extension, Runner, Setup
from loopwarden.agent.resume import changed
from loopwarden.agent.session import Parts, cancel_with
from loopwarden.errors import UsageError
from loopwarden.headers import storable_header
from loopwarden.integrations.mcp_address import anchored
from loopwarden.journal import Home, Result, RunSpec, Store, open_store
from loopwarden.journal.spec import Need, NeedKind
from loopwarden.masking import MASK
from loopwarden.processes.awake import awake
from loopwarden.settings import DEFAULTS, OPTIONS, Group, Settings
from loopwarden.textfiles import locate
from loopwarden.tools import BUILT_IN, load_tools

if TYPE_CHECKING:
    from loopwarden.outside import Wrapper


__all__ = ["build", "cancel", "rebuild"]


@dataclass(frozen=True, slots=True)
class Ready:
    """A run that can go. A front may first add extensions to its runner, and may pause that at any time."""

    runner: Runner
    go: Callable[[], Coroutine[Any, Any, Result]]
    has_own_output: bool = False
    """Whether it writes to our standard output, as a wrapped command does."""


@contextlib.asynccontextmanager
async def stay_awake(setup: Setup) -> AsyncIterator[None]:
    """The extension with which a front keeps the machine awake while it drives a run."""
    project, is_child = Path(setup.settings.workspace or setup.folder), setup.controller.context.depth
    with contextlib.nullcontext() if is_child else awake(project):
        yield


def starting(settings: Settings, goal: str, *, home: Home | None, run_id: str | None) -> Ready:
    runner = build(settings, home=home)
    return Ready(runner, partial(runner.arun, goal, run_id=run_id))


def wrapping(
    command: Sequence[str],
    settings: Settings,
    *,
    home: Home | None,
    run_id: str | None,
    port: int | None = None,
) -> Ready:
    runner = _wrapper(command, settings, home, port)
    return Ready(runner, partial(runner.arun, runner.goal, run_id=run_id), has_own_output=True)


def resuming(
    store: Store, run_id: str, own: Settings, changes: Mapping[str, Any], say: str | None = None
) -> Ready:
    """`own` are this process's settings, which have the secrets that the record lacks."""
    runner = rebuild(run_id, home=store, **_secrets(store.spec(run_id), own, changes) | dict(changes))
    return Ready(
        runner, partial(runner.aresume, run_id, say=say, **changes), bool(store.spec(run_id).command)
    )


def continuing(
    store: Store,
    source: str,
    own: Settings,
    changes: Mapping[str, Any],
    *,
    say: str | None = None,
    run_id: str | None = None,
    from_step: int | None = None,
) -> Ready:
    spec = store.spec(source)
    config_files = sorted({*spec.settings.get("config_files", ()), *own.config_files})
    runner = _successor(store, source, _secrets(spec, own, changes) | dict(changes), config_files)
    budget = runner.settings.budget if "budget" in changes else None
    go = partial(runner.acontinue_from, source, say=say, budget=budget, run_id=run_id, from_step=from_step)
    return Ready(runner, go, bool(spec.command))


def build(settings: Settings, *, home: Home | None = None) -> Runner:
    """The agent that these settings describe, with its tool files, workspace and MCP servers.

    It is an `Agent`, or a `CodingAgent` if they name a coding agent.
    """
    if settings.agent:
        from loopwarden.outside import CodingAgent

        return CodingAgent(extensions=_tracing(settings), home=home, settings=settings)
    if settings.own_login:
        raise UsageError("own_login is for a coding agent; add --agent NAME")
    for name, option in OPTIONS.items():
        if (
            option.group is Group.WORKSPACE
            and not settings.workspace
            and getattr(settings, name) != DEFAULTS[name]
        ):
            raise UsageError(f"{name} needs a workspace; add --workspace DIR")
    settings = absolute(settings)
    own = [tool for file in settings.tools for tool in load_tools(file)]
    built_in = [tool for tool in BUILT_IN if tool.name not in {each.name for each in own}]
    return Agent(tools=built_in + own, extensions=_extensions(settings), home=home, settings=settings)


def _wrapper(
    command: Sequence[str], settings: Settings, home: Home | None, port: int | None = None
) -> Wrapper:
    """The agent that runs this command with its model calls under these settings."""
    from loopwarden.outside import Wrapper

    return Wrapper(command, port=port, extensions=_tracing(settings), home=home, settings=settings)


def absolute(settings: Settings) -> Settings:
    """A copy whose paths mean the same from any folder."""
    return settings.updated(
        {
            "tools": [str(Path(file).expanduser().resolve()) for file in settings.tools],
            "mcp": [anchored(server, Path.cwd()) for server in settings.mcp],
            "workspace": settings.workspace and str(Path(settings.workspace).expanduser().resolve()),
            "tasks": settings.tasks
            and str(locate(settings.tasks, Path(settings.workspace or "").expanduser())),
        }
    )


def other_folder(spec: RunSpec) -> Path | None:
    """The folder that a run's tool files must work in, if this process is not in it.

    MCP servers and a workspace have their folders in their settings, so they need no such care.
    """
    folder = spec.folder and spec.settings.get("tools") and Path(spec.folder)
    return folder if folder and folder.is_dir() and not folder.samefile(".") else None


def _secrets(spec: RunSpec, own: Settings, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that give a run what was secret and so not stored, from our `own` settings.

    Headers are for one provider, so they are not given to a run that goes on with another's model.
    """
    stored = Settings().updated(spec.settings)
    stored = stored.for_model(asked.get("model") or stored.model)
    changes = {"notify": own.notify} if own.notify and any(MASK in url for url in stored.notify) else {}
    if own.header != stored.header == tuple(map(storable_header, own.header)):
        changes["header"] = own.header
    return changes


def rebuild(run_id: str, *, home: Home | None = None, **changes: Any) -> Runner:
    """The agent of a stored run. Keys come from the environment, as they are never stored."""
    store = open_store(home, create=False)
    spec = store.spec(run_id)
    settings = changed(Settings().updated(spec.settings), changes)
    return _wrapper(spec.command, settings, store) if spec.command else build(settings, home=store)


def _successor(store: Store, source: str, changes: Mapping[str, Any], config_files: list[str]) -> Runner:
    """The agent that continues an ended run. It may lack only what the changes replace."""
    if "budget_unit" in changes and "budget" not in changes:
        raise UsageError("what is left of the old budget is in its own unit; give --budget too")
    agent = rebuild(source, home=store, config_files=config_files, **changes)
    spec = agent.store.spec(source)

    def replaced(need: Need) -> bool:
        if need.kind is NeedKind.CODING_AGENT or (
            "agent" in changes and need.kind in (NeedKind.MODEL, NeedKind.TOOL)
        ):
            return "agent" in changes or "own_login" in changes
        if need.kind is NeedKind.WORKSPACE:  # one that was given in code has checks that the settings lack
            return "workspace" in spec.settings and any(
                OPTIONS[name].group is Group.WORKSPACE for name in changes
            )
        return {NeedKind.MODEL: "model", NeedKind.TOOL: "tools", NeedKind.MCP: "mcp"}.get(
            need.kind
        ) in changes

    if missing := ", ".join(str(need) for need in agent.missing(spec) if not replaced(need)):
        raise UsageError(f"run {source} needs {missing}; continue it from code, with all that it needs")
    return agent


def cancel(run_id: str, *, home: Home | None = None, force: bool = False) -> Result:
    """End a run from any process, with no need of its model, key or tools.

    With `force`, a submitted run ends without waiting for a worker, and its folder stays as it is.
    """
    store = open_store(home, create=False)
    info = store.request(run_id, "cancel")
    if info.live or info.result.state.terminal:
        return info.result
    spec = store.spec(run_id)
    if spec.queue and any(need.kind.is_extension for need in spec.needs):
        # Its workspace is on a worker, which should leave the best version there.
        return cancel_with(Parts(store), run_id) if force else info.result
    settings = Settings().updated({**spec.settings, "mcp": (), "otel": False})
    if settings.agent:
        return build(settings, home=store).cancel(run_id)
    if not settings.workspace:  # it may have been given in code, and its work must still be handed over
        from loopwarden.workspace.record import opening

        if opened := opening(store, run_id):
            job = {"workspace": opened.folder, "until": opened.until, "score": opened.score}
            way = {"maximize" if opened.maximize else "minimize": bool(opened.score)}
            settings = settings.updated({**job, **way})
    return cancel_with(Parts(store, settings, _extensions(settings)), run_id)


def _tracing(settings: Settings) -> list[Extension]:
    if not settings.otel:
        return []
    from loopwarden.integrations.otel import Tracing

    return [Tracing.from_environment()]


def _extensions(settings: Settings) -> list[Extension]:
    extensions = _tracing(settings)  # first, so that its span covers the others' start
    if settings.workspace:
        from loopwarden.workspace import Workspace

        extensions.append(Workspace.from_settings(settings))
    if settings.mcp:  # last, as its tools give way when a name is taken
        from loopwarden.integrations.mcp import MCP

        extensions += (MCP(server, trust=settings.trust_mcp) for server in settings.mcp)
    return extensions
