"""A callback handler that stops any LangChain or LangGraph run, by raising."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphBubbleUp

from loopwarden.amounts import MONEY, ZERO, Amount, finite
from loopwarden.controller.calling.model_call import check_priced
from loopwarden.guards import (
    REPLAYED,
    BudgetExceeded,
    BudgetGuard,
    LoopDetected,
    StepLimiter,
    TimeoutExceeded,
    TimeoutGuard,
    Verdict,
)
from loopwarden.guards.runner import GuardRunner, Observation
from loopwarden.integrations.langchain import values
from loopwarden.integrations.langchain.values import GuardMaker, Pricing
from loopwarden.messages import Usage
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.settings import Settings


class _Call(NamedTuple):
    tool: str
    arguments: Any
    step: int


class _Judge:
    """The guards of one conversation. A stop stands, since LangChain can turn one raise into a result."""

    def __init__(self, makers: Iterable[GuardMaker], settings: Settings) -> None:
        self.guards = GuardRunner(makers, settings.stuck_threshold)
        self._stop: LoopDetected | None = None
        self.asked: dict[Any, int] = {}
        """The ids of the latest reply's calls, each with a number for that reply."""

    def observe(self, call: _Call, result: Any, error: bool = False) -> None:
        if isinstance(result, ToolMessage):
            result, error = values.visible(result).text, result.status == "error"
        self.guards.observe(Observation(call.step, call.tool, call.arguments, str(result), error))

    def stop(self, beside: int | None = None) -> LoopDetected | None:
        """The reply `beside` has more calls to come, whose progress may yet overrule the detector."""
        for each in self.guards.objections():
            if each.verdict is Verdict.STOP and not (each.stuck and each.seen.step == beside):
                self._stop = self._stop or LoopDetected(
                    each.evidence, tool_name=each.seen.tool, tool_args=each.seen.arguments
                )
        return self._stop


class GuardHandler(BaseCallbackHandler):
    """Pass it in `config={"callbacks": [...]}`, or to a model as `callbacks=[...]`.

    The limits cover all that it sees until `reset()`. A handler cannot change a request, so it counts
    after the fact, and the calls in flight when the budget runs out pass it.
    """

    raise_error = True  # or LangChain only logs what is raised here

    def __init__(
        self,
        budget: Amount | None = None,
        *,
        price: Pricing | None = None,
        max_steps: Amount | None = None,
        max_tokens: Amount | None = None,
        timeout: Amount | timedelta | None = None,
        stuck_threshold: int | Literal["unlimited"] = 3,
        guards: Iterable[GuardMaker] = (),
    ) -> None:
        bounds = {"budget": budget, "max_steps": max_steps, "max_tokens": max_tokens, "timeout": timeout}
        self._settings = Settings().updated(bounds | {"stuck_threshold": stuck_threshold})
        self._price, self._makers = values.price_of(price), values.guard_makers(guards)
        self._lock = threading.Lock()
        self._roots: dict[UUID, UUID] = {}
        self._refused: dict[UUID, Exception | None] = {}  # for each running model node of a `create_agent`
        self._judges: dict[UUID, _Judge] = {}
        self._tools: dict[UUID, tuple[_Call, _Judge]] = {}
        self._models: dict[UUID, tuple[Tariff, int]] = {}
        self.reset()

    @property
    def cost(self) -> Decimal:
        """The dollars that have been counted."""
        return self._cost

    @property
    def tokens_used(self) -> int:
        """The input and output tokens that have been counted."""
        return self._tokens

    def reset(self) -> None:
        """Start the limits and the guards afresh."""
        budget, tokens, steps, timeout = (
            finite(getattr(self._settings, name)) for name in ("budget", "max_tokens", "max_steps", "timeout")
        )
        self._cost, self._tokens, self._timing = ZERO, 0, False
        self._spend = BudgetGuard(tokens, None, budget) if budget or tokens else None
        self._steps = StepLimiter(steps) if steps else None
        self._timer = TimeoutGuard(timeout) if timeout else None

    # Chains, only to know which invocation a tool belongs to.

    def on_chain_start(self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **about: Any) -> None:
        if _agent_node(about) == "model":
            self._refused[run_id] = None
        root = self._roots[run_id] = self._roots.get(parent_run_id or run_id, run_id)
        if root == run_id:
            self._judges[root] = _Judge(self._makers, self._settings)

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        stop = self._refused.get(run_id)
        self.on_chain_error(run_id=run_id)
        if stop:  # retry middleware has made an answer of it
            raise stop

    def on_chain_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._refused.pop(run_id, None)
        self._roots.pop(run_id, None)
        self._judges.pop(run_id, None)

    # Models.

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **about: Any) -> None:
        with self._gate(about):
            # The history shows the tools' results even to a handler that is set on the model alone.
            for conversation in messages:
                if stop := self._judge_history(conversation):
                    raise stop
            self._admit(sum(map(values.size, messages)), **about)

    def on_llm_start(self, serialized: Any, prompts: list[str], **about: Any) -> None:
        with self._gate(about):
            self._admit(values.size(map(HumanMessage, prompts)), **about)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **about: Any) -> None:
        if run_id not in self._models:
            return
        tariff, bound = self._models.pop(run_id)
        choices = [getattr(each, "message", None) or AIMessage(each.text) for each in response.generations[0]]
        if choices and (judge := self._judge(about)):
            judge.asked = {call["id"]: run_id.int for call in getattr(choices[0], "tool_calls", ())}
        usage = values.reply_of(choices[0], tariff).usage if choices else None
        usage = usage or Usage(bound, values.size(choices))  # silence must not mean free
        cost = tariff.cost(usage) or ZERO
        with self._lock:
            self._cost, self._tokens = MONEY.add(self._cost, cost), self._tokens + usage.total
        if self._spend:
            with contextlib.suppress(BudgetExceeded):  # this reply is paid for; the next is refused
                self._spend.consume(usage.total, 1, cost)

    def on_llm_error(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._models.pop(run_id, None)

    # Tools.

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **about: Any
    ) -> None:
        judge = self._judge(about)
        # An invocation that is resumed after an approval has not seen the reply that it acts on.
        unseen = about["metadata"].get("langgraph_step") if _agent_node(about) == "tools" else run_id.int
        step = judge.asked.get(about.get("tool_call_id"), unseen) if judge else unseen
        with self._gate(about, step):
            if judge:
                call = _Call(serialized.get("name", ""), about.get("inputs") or {"input": input_str}, step)
                self._tools[run_id] = call, judge

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self._tool_ended(run_id, output, error=False)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, GraphBubbleUp):  # a wait for a person is no failure
            self._tools.pop(run_id, None)
        self._tool_ended(run_id, f"{type(error).__name__}: {error}", error=True)

    def _tool_ended(self, run_id: UUID, result: Any, *, error: bool) -> None:
        if started := self._tools.pop(run_id, None):
            with self._lock:
                started[1].observe(started[0], result, error)

    def _admit(self, bound: int, *, run_id: UUID, **about: Any) -> None:
        metadata = about.get("metadata") or {}
        names = metadata.get("ls_provider") or "", metadata.get("ls_model_name") or ""
        tariff = values.tariff_of(*names, self._price)
        if self._spend:
            if self._spend.max_cost_usd:
                check_priced(tariff)
            self._spend.check()
        if self._steps:
            self._steps.check()
        self._models[run_id] = tariff, bound + len(ascii((about.get("invocation_params") or {}).get("tools")))

    def _judge(self, about: dict[str, Any]) -> _Judge | None:
        parent: Any = about.get("parent_run_id")
        return self._judges.get(self._roots.get(parent, parent))

    @contextlib.contextmanager
    def _gate(self, about: dict[str, Any], step: int | None = None) -> Iterator[None]:
        """Around the start of a call: refuse it if the invocation must stop, and remember a refusal."""
        judge = self._judge(about)
        try:
            if self._timer:
                if not self._timing:
                    self._timer.start()
                    self._timing = True
                self._timer.check()
            with self._lock:
                looping = judge.stop(step) if judge else None
            if looping:
                raise looping
            yield
        except (LoopDetected, BudgetExceeded, TimeoutExceeded) as stop:
            # In any other node, whoever catches the stop has written the code and means to.
            if about.get("parent_run_id") in self._refused:
                self._refused[about["parent_run_id"]] = stop
            raise

    def _judge_history(self, messages: Sequence[BaseMessage]) -> LoopDetected | None:
        """The verdict on the latest results, given all since a person last spoke."""
        judge, calls = _Judge(self._makers, self._settings), {}
        recent = messages[-2 * REPLAYED :]
        spoke = max((at for at, each in enumerate(recent) if isinstance(each, HumanMessage)), default=0)
        for step, message in enumerate(recent[spoke:]):
            if isinstance(message, AIMessage):
                judge.guards.clear()
                calls = {call["id"]: _Call(call["name"], call["args"], step) for call in message.tool_calls}
            elif isinstance(message, ToolMessage) and message.tool_call_id in calls:
                judge.observe(calls[message.tool_call_id], message)
        return judge.stop()


def _agent_node(about: dict[str, Any]) -> str | None:
    """Which node of a `create_agent` this is in, if any."""
    where = about.get("metadata") or {}
    return where.get("langgraph_node") if where.get("ls_integration") == "langchain_create_agent" else None
