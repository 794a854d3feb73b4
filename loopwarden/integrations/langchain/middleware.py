"""Middleware for `create_agent`: a hard cap, nudges, and a record in the journal."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse, hook_config
from langchain.agents.middleware.types import OmitFromInput, ToolCallRequest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from loopwarden.amounts import MONEY, Amount
from loopwarden.budget import BudgetEnforcer
from loopwarden.concurrency import offload
from loopwarden.controller import Controller, Stop
from loopwarden.errors import UsageError
from loopwarden.guards.runner import GuardRunner
from loopwarden.integrations.langchain import values
from loopwarden.integrations.langchain.invocation import HeldCall, Invocation, Resting
from loopwarden.integrations.langchain.values import GuardMaker, Pricing
from loopwarden.journal import Home, Reason, RunSpec, open_store
from loopwarden.journal.spec import Need, NeedKind
from loopwarden.journal.values import LIMIT_NAMES
from loopwarden.settings import Settings

T = TypeVar("T")
Update = dict[str, Any]

MOST_OPEN = 10_000
"""Runs kept for invocations that have not returned. Past this, the oldest is cancelled."""


class GuardedState(AgentState[Any]):
    loopwarden: NotRequired[Annotated[dict[str, Any], OmitFromInput]]
    """The run's `run_id`, and at its end its whole result, as `--json` prints it."""


class GuardMiddleware(AgentMiddleware[GuardedState]):
    """Each invocation is a run, with its own `budget` and limits. Put it last, next to the model.

    For one cap over many invocations, give a `BudgetEnforcer` as the budget, or name a `shared_budget`.
    """

    state_schema = GuardedState

    def __init__(
        self,
        budget: Amount | BudgetEnforcer | None = None,
        *,
        shared_budget: str | None = None,
        price: Pricing | None = None,
        max_steps: Amount | None = None,
        max_tokens: Amount | None = None,
        max_output_tokens: Amount | None = None,
        max_tool_calls: Amount | None = None,
        timeout: Amount | timedelta | None = None,
        cooldown: Amount | timedelta = 2,
        stuck_threshold: int | Literal["unlimited"] = 3,
        guards: Iterable[GuardMaker] = (),
        home: Home | None = None,
    ) -> None:
        self._enforcer = budget if isinstance(budget, BudgetEnforcer) else None
        given = dict(zip(LIMIT_NAMES, (max_steps, max_tokens, max_tool_calls, timeout), strict=True))
        self._settings = Settings().updated(
            {
                "budget": None if self._enforcer else budget,
                "shared_budget": shared_budget,
                "max_output_tokens": max_output_tokens,
                "cooldown": cooldown,
                "stuck_threshold": stuck_threshold,
                **given,
            }
        )
        self._output_cap = self._settings.max_output_tokens if max_output_tokens else None
        self._price, self._guards = values.price_of(price), values.guard_makers(guards)
        self._store = open_store(home)
        self._runs: dict[str, Invocation] = {}
        self._lock = threading.Lock()

    def before_agent(self, state: GuardedState, runtime: Any) -> Update:
        if earlier := self._runs.pop(state.get("loopwarden", {}).get("run_id", ""), None):
            earlier.controller.cancel("its thread went on with new input")
        run = self._new_run(state, self._settings.budget)
        self._keep(run.controller.run_id, run)
        return {"loopwarden": {"run_id": run.controller.run_id}}

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: GuardedState, runtime: Any) -> Update:
        return _with_rests(self._review, state)

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse | AIMessage:
        run = self._run(request.state)
        if (call := _with_rests(run.reserve, request)) is None:
            return _notice(run)
        try:
            response = handler(call.request)
        except BaseException as error:
            run.failed(call, error)
            raise
        return _settled(run, call, response)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        run = self._run(request.state)
        if not _with_rests(run.tool_begins, request.tool_call["id"]):
            return _not_run(request)
        try:
            return _recorded(run, handler(request))
        except BaseException as error:
            _park_after(run, request, error)
            raise

    def after_agent(self, state: GuardedState, runtime: Any) -> Update:
        return _with_rests(self._finish, state)

    # LangChain needs each hook twice. These do the blocking parts on a thread.

    async def abefore_agent(self, state: GuardedState, runtime: Any) -> Update:
        return await _on_thread(self.before_agent, state, runtime)

    @hook_config(can_jump_to=["end"])
    async def abefore_model(self, state: GuardedState, runtime: Any) -> Update:
        return await _on_thread(self._review, state)

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse | AIMessage:
        run = await _on_thread(self._run, request.state)
        if (call := await _on_thread(run.reserve, request, late=partial(_unsent, run))) is None:
            return _notice(run)
        try:
            response = await handler(call.request)
        except BaseException as error:
            await _on_thread(run.failed, call, error)
            raise
        return await _on_thread(_settled, run, call, response)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        run = await _on_thread(self._run, request.state)
        if not await _on_thread(run.tool_begins, request.tool_call["id"]):
            return _not_run(request)
        try:
            return await _on_thread(_recorded, run, await handler(request))
        except BaseException as error:
            await _on_thread(_park_after, run, request, error)
            raise

    async def aafter_agent(self, state: GuardedState, runtime: Any) -> Update:
        return await _on_thread(self._finish, state)

    def _review(self, state: GuardedState) -> Update:
        run = self._run(state)
        update: Update = {"messages": [HumanMessage(text) for text in run.review(state["messages"])]}
        if (old := state["loopwarden"]["run_id"]) != run.controller.run_id:
            self._keep(run.controller.run_id, self._runs.pop(old))
            update["loopwarden"] = {"run_id": run.controller.run_id}
        return {"messages": [_notice(run)], "jump_to": "end"} if run.ended else update

    def _finish(self, state: GuardedState) -> Update:
        result = self._run(state).finish(state["messages"])
        self._runs.pop(state["loopwarden"]["run_id"], None)
        return {"loopwarden": result.to_dict()}

    def _run(self, state: Any) -> Invocation:
        """The state's run. One from another process's checkpoint goes on as a new run, with what was left."""
        if "loopwarden" not in state:
            raise UsageError("this invocation began without GuardMiddleware; start it again with new input")
        run_id = state["loopwarden"]["run_id"]
        with self._lock:
            if run_id not in self._runs:
                old = self._store.run(run_id).result
                left = None if old.budget is None else MONEY.subtract(old.budget, old.cost)
                run = self._runs[run_id] = self._new_run(state, left, continues=run_id)
                if left is not None and left <= 0 and not self._enforcer:
                    run.controller.interrupt(Stop(Reason.BUDGET, f"run {run_id} spent the whole budget"))
            return self._runs[run_id]

    def _new_run(self, state: GuardedState, budget: Any, continues: str | None = None) -> Invocation:
        asked = (each for each in reversed(state["messages"]) if isinstance(each, HumanMessage))
        controller = Controller(
            self._enforcer or budget,
            home=self._store,
            goal=next((values.visible(each).text for each in asked), ""),
            on_escalate="continue",  # a graph cannot be parked from here, so it spends up to the cap
            shared_budget=self._settings.shared_budget,
            cooldown=self._settings.cooldown,
            metadata=RunSpec(
                "langchain", {}, (Need(NeedKind.CODE, "its LangChain agent"),), continues
            ).to_metadata(),
            **{name: getattr(self._settings, name) for name in LIMIT_NAMES},
        )
        guards = GuardRunner(self._guards, self._settings.stuck_threshold)
        return Invocation(controller, guards, self._price, self._output_cap)

    def _keep(self, run_id: str, run: Invocation) -> None:
        with self._lock:
            self._runs[run_id] = run
            oldest = self._runs.pop(next(iter(self._runs))) if len(self._runs) > MOST_OPEN else None
        if oldest:
            oldest.controller.cancel("its invocation never came back")


def _with_rests(function: Callable[..., T], *arguments: Any) -> T:
    while True:
        try:
            return function(*arguments)
        except Resting as rest:
            time.sleep(rest.seconds)


async def _on_thread(
    function: Callable[..., T], *arguments: Any, late: Callable[[T], object] | None = None
) -> T:
    while True:
        try:
            return await offload(partial(function, *arguments), grace=None, late=late)
        except Resting as rest:
            await asyncio.sleep(rest.seconds)


def _settled(run: Invocation, call: HeldCall, response: ModelResponse) -> ModelResponse | AIMessage:
    return response if run.replied(call, response.result[0]) else _notice(run)


def _unsent(run: Invocation, held: HeldCall | None) -> None:
    if held:
        held.call.hold.release()
        run.park(Reason.PAUSED, "its task was cancelled")


def _recorded(run: Invocation, answer: T) -> T:
    if isinstance(answer, ToolMessage):
        run.tool_ended(answer)
    return answer


def _park_after(run: Invocation, request: ToolCallRequest, error: BaseException) -> None:
    run.park(Reason.PAUSED, f"{request.tool_call['name']} raised {type(error).__name__}")


def _notice(run: Invocation) -> AIMessage:
    result = run.controller.result
    text = f"Stopped ({result.stop_reason}): {result.detail}\n\n{result.content}"
    return AIMessage(text.strip(), id=f"loopwarden-{result.run_id}")  # by its id, it is added only once


def _not_run(request: ToolCallRequest) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(
        "Not run: the run has stopped.", tool_call_id=call["id"], name=call["name"], status="error"
    )
