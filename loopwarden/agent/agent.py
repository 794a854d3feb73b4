"""A model, tools and checks, ready to be run on any number of goals."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from loopwarden.agent.extensions import Evaluator, Extension, Improver
from loopwarden.agent.keywords import AgentSettings
from loopwarden.agent.resume import OF_THE_MODEL, changed, from_record
from loopwarden.agent.runner import Runner
from loopwarden.agent.session import Parts, Session, Start
from loopwarden.clock import Clock
from loopwarden.controller.calling.fallbacks import listed
from loopwarden.errors import UsageError
from loopwarden.guards import Guard
from loopwarden.journal import Home
from loopwarden.journal.spec import Need, NeedKind
from loopwarden.models import HttpModel, Model, Price
from loopwarden.models.demo import DemoModel
from loopwarden.settings import OPTIONS, Group, Settings
from loopwarden.tools import BUILT_IN, Tool, tool


class Agent(Runner):
    """A model with its tools and checks. One agent can work on any number of goals.

    docs/agent.md describes the arguments. Further keywords are the fields of `Settings`.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        tools: Iterable[Tool | Runner | Callable[..., Any]] | None = None,
        *,
        evaluate: Evaluator | None = None,
        improve: Improver | None = None,
        guards: Iterable[Guard | Callable[[], Guard]] = (),
        extensions: Iterable[Extension] = (),
        home: Home | None = None,
        name: str = "agent",
        clock: Clock | None = None,
        settings: Settings | None = None,
        **options: Unpack[AgentSettings],
    ) -> None:
        named = {"model": model} if isinstance(model, str) else {}
        # Settings hold only names, so a list with a model in it is kept beside them.
        fallback = listed(options.get("fallback") or ())
        self._fallback = fallback if any(not isinstance(each, str) for each in fallback) else ()
        names = {"fallback": () if self._fallback else fallback} if fallback else {}
        super().__init__(name, settings, {**options, **names, **named}, extensions, home, clock)
        self.guards = list(guards)
        # To ignore `until` would pass unchecked work.
        for key in filter(OPTIONS.__contains__, self.settings.to_dict()):
            if OPTIONS[key].group is Group.CODING_AGENTS:
                raise UsageError(f"{key} is for an outside program: use loopwarden.outside.CodingAgent")
            extended = OPTIONS[key].group is Group.WORKSPACE or key in ("mcp", "otel")
            if (extended and (key in options or not self.extensions)) or (key == "tools" and tools is None):
                raise UsageError(
                    f"{key} needs an extension: pass one in extensions=[...], "
                    "or make the agent with loopwarden.launch.build"
                )
        self.model = model_for(self.settings) if model is None or isinstance(model, str) else model
        self._named = self.model is not model
        if self.settings.price and self.model is model:
            raise UsageError(
                "price goes with a model's name; for a model object, set the price on that object"
            )
        self._given |= OF_THE_MODEL if self.model is model else set()
        self.tools = list(BUILT_IN) if tools is None else [_tool(each) for each in tools]
        self.evaluate, self.improve = evaluate, improve

    def _tools(self) -> list[Tool]:
        return self.tools

    def _callbacks(self) -> list[object]:
        return [self.evaluate, self.improve]

    def _needs(self) -> tuple[Need, ...]:
        code = {
            "an evaluate callback": self.evaluate,
            "an improve callback": self.improve,
            "its guards": self.guards,
        }
        return (
            Need(NeedKind.MODEL, self.model.name),
            *(Need(NeedKind.TOOL, each.name) for each in self.tools),
            *(
                Need(getattr(each, "_need_kind", NeedKind.EXTENSION), str(each.need))
                for each in self.extensions
                if hasattr(each, "need")
            ),
            *(Need(NeedKind.CODE, name) for name, has in code.items() if has),
        )

    def _session(self, start: Start, changes: dict[str, Any]) -> Session:
        """A run that is resumed or continued gets the settings on its record, where the agent has none."""
        store, settings, model = self._store_for(start), self.settings, self.model
        parts = Parts(store, settings, self.extensions, self.notifications, self.clock)
        if start.mode == "cancel":
            return Session(parts, start)
        if earlier := start.earlier:
            settings = from_record(
                store, earlier, settings, self._given, model.name, resuming=start.mode == "resume"
            )
            settings = changed(settings, start.changes)
            same_model = settings.model in (self.settings.model, model.name)
            if not same_model or any(getattr(settings, n) != getattr(self.settings, n) for n in OF_THE_MODEL):
                if same_model and not self._named:
                    raise UsageError("the model is an object, so change its settings on that object")
                model = model_for(settings)
        code: dict[str, Any] = {
            name: getattr(self, name) for name in ("tools", "evaluate", "improve", "guards")
        }
        code["fallback"] = () if "fallback" in start.changes else self._fallback
        settings = settings.updated(changes) if changes else settings
        return Session(
            dataclasses.replace(parts, settings=settings, model=model, needs=self._needs(), **code), start
        )


def model_for(settings: Settings) -> Model:
    """The model that the settings name."""
    if settings.model == "demo":
        return DemoModel(price=settings.price)
    thinking: Any = settings.thinking
    return HttpModel(
        settings.model,
        base_url=settings.base_url,
        headers=settings.header,
        price=settings.price and Price(*settings.price),
        stream=settings.stream,
        thinking=thinking,
        timeout=settings.request_timeout,
        context_window=settings.context_window,
    )


def _tool(value: Tool | Runner | Callable[..., Any]) -> Tool:
    return value if isinstance(value, Tool) else value.as_tool() if isinstance(value, Runner) else tool(value)
