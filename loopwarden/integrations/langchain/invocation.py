"""One invocation of a LangChain agent, as a Controller that is moved by hand. Every method may block."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from langchain.agents.middleware import ModelRequest
from langchain_core.messages import BaseMessage, ToolMessage

from loopwarden.agent.conversation import FOLD, Conversation
from loopwarden.agent.guarding import Guarding
from loopwarden.agent.partial_result import partial_content
from loopwarden.concurrency import invoke_sync
from loopwarden.controller import Controller, Interrupt, Stop, Wait
from loopwarden.controller.calling.model_call import ModelCall
from loopwarden.controller.tool_run import ToolRun
from loopwarden.errors import UsageError
from loopwarden.fsm import NEXT, PHASES, IllegalTransition, State
from loopwarden.guards.runner import GuardRunner
from loopwarden.integrations.langchain import values
from loopwarden.integrations.langchain.request import (
    SentHistory,
    capped,
    check_no_retries,
    own_cap,
    tariff_for,
)
from loopwarden.journal import Reason, Result
from loopwarden.messages import ToolCall
from loopwarden.models import Fault, ModelError, Price
from loopwarden.models.network.faults import is_free
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.settings import DEFAULTS
from loopwarden.text import cut
from loopwarden.tools.running import LONGEST_RESULT, Outcome


class Resting(Exception):
    """The run is in a timed wait. Sleep, in whichever way suits the caller, and try again."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@dataclass(frozen=True, slots=True)
class HeldCall:
    request: ModelRequest
    call: ModelCall
    tariff: Tariff


class Invocation:
    def __init__(
        self, controller: Controller, guards: GuardRunner, price: Price | None, output_cap: int | None
    ) -> None:
        self.controller, self._ctx = controller, controller.context
        self._price, self._output_cap = price, output_cap
        self._conversation = Conversation()
        controller.attach(FOLD, self._conversation)
        controller.on_close(self._offer_what_there_is)
        self._guarding = Guarding(guards, self._conversation)
        self._sent = SentHistory()
        self._lock = threading.RLock()  # one reply's tools run side by side
        self._owed: Stop | None = None
        self._wait = 0.0, 0.0

    @property
    def ended(self) -> bool:
        return self.controller.state.terminal or self.controller.state is State.DRAIN

    def review(self, messages: Sequence[BaseMessage]) -> list[str]:
        """Judge the last step's results, and return any nudges for the model."""
        if not self._conversation.calls or self._conversation.reply_step != self._ctx.cycle:
            return []
        self._catch_up(messages)
        if not self._reach(State.EVALUATING):
            return []
        try:
            self._guarding.judge(self._ctx)
        except Stop as stop:
            self.controller.interrupt(stop)
        nudges = [told for told in self._conversation.owed if told.source == "nudge"]
        for told in nudges if self._reach(State.IMPROVING) else ():
            self._ctx.record(told)
        return [] if self.ended else [told.text for told in nudges]

    def reserve(self, request: ModelRequest) -> HeldCall | None:
        """The request with its worst case held, or None if the run has ended instead."""
        tariff = tariff_for(request, self._price)
        if not self._reach(State.PLANNING):
            return None
        most = min(filter(None, [own_cap(request), self._output_cap]), default=DEFAULTS["max_output_tokens"])
        try:
            call = self._ctx.lowlevel.model_call(tariff, self._sent.bound(request), most)
            if self._ctx.dollar_capped:
                check_no_retries(request.model, tariff)
            call.hold.__enter__()  # it is settled in another call, perhaps on another thread
        except UsageError as error:
            self.controller.interrupt(Stop(Reason.ERROR, str(error)))
            raise
        except Interrupt as interrupt:
            self.controller.interrupt(interrupt)
            return self.reserve(request)  # which rests, or finds the run ended
        return HeldCall(capped(request, call.hold.output_tokens), call, tariff)

    def replied(self, held: HeldCall, message: BaseMessage) -> bool:
        """Settle and record the reply, and say whether the agent may act on it."""
        if self.ended:  # cancelled from outside, and charged at its hold
            return False
        reply = values.reply_of(message, held.tariff)
        self._sent.confirm(reply.usage)
        try:
            held.call.replied(reply)
        except Stop as stop:
            self.controller.interrupt(stop)
        return self._reach(State.EXECUTING)

    def failed(self, held: HeldCall, error: BaseException) -> None:
        """Any retry is LangChain's to make, so the run parks whatever the fault."""
        if self.ended:
            return
        status = getattr(error, "status_code", None)
        # An error in a stream has the status 200, and the client does not say whether output came before it.
        answered = isinstance(status, int) and status >= 300 and is_free(status, getattr(error, "body", None))
        free = answered or _never_connected(error)
        # Not the error's own words, which can quote the key.
        summary = f"{held.tariff.name} failed with {type(error).__name__}"
        if status:
            summary += f" ({status})"
        held.call.failed(ModelError(summary, Fault.TRANSIENT, billed=not free))
        self.park(Reason.OUTAGE, summary)

    def tool_begins(self, call_id: str) -> bool:
        """Record the intent, and say whether the call may run."""
        with self._lock:
            if self._owed or not self._reach(State.EXECUTING):
                return False
            try:
                self._tool_run(ToolCall(call_id, "")).begin()
            except Stop as stop:
                self._owed = stop  # acted on once the calls beside this one have their results
                return False
            invoke_sync(self._ctx.commit)
            return True

    def tool_ended(self, message: ToolMessage) -> None:
        with self._lock:
            call = next(
                (call for call in self._conversation.pending if call.id == message.tool_call_id), None
            )
            if call is None or self.ended:
                return
            seen = values.visible(message)
            self._tool_run(call).finish(Outcome(cut(seen.text, LONGEST_RESULT), seen.error))
            if self.controller.state is State.COOLDOWN:  # a call beside it has raised
                self.park(Reason.PAUSED, self.controller.result.detail)
            else:
                invoke_sync(self._ctx.commit)

    def park(self, reason: Reason, detail: str) -> None:
        """For an exception on its way out: a retry or a checkpoint may yet bring the agent back."""
        with self._lock:
            self.controller.interrupt(Wait(reason, detail))

    def finish(self, messages: Sequence[BaseMessage]) -> Result:
        self._catch_up(messages)
        if self.controller.result.stop_reason is Reason.OUTAGE:
            # LangChain's retry middleware has turned the error into an answer.
            self.controller.interrupt(Stop(Reason.ERROR, self.controller.result.detail))
        if self._conversation.blanks:
            self.controller.interrupt(Stop(Reason.NO_ANSWER, "the last reply was empty, withheld or cut off"))
        if self._reach(State.EVALUATING):
            self._ctx.offer(values.visible(messages[-1]).text, final=True)
            self.controller.complete()
        return self.controller.result

    def _tool_run(self, call: ToolCall) -> ToolRun:
        """LangChain decides which calls run again, so we treat every start as the first."""
        return self._ctx.lowlevel.tool_call(call, number=0, starts=0)

    def _catch_up(self, messages: Sequence[BaseMessage]) -> None:
        """Record the results that came from elsewhere, such as a person's refusal of a call."""
        for message in messages[-len(self._conversation.calls) :] if self._conversation.pending else ():
            if isinstance(message, ToolMessage):
                self.tool_ended(message)
        if self._owed:
            self.controller.interrupt(self._owed)

    def _reach(self, phase: State) -> bool:
        """Move on to `phase` by the table, unless the run ends on the way."""
        controller = self.controller
        while not self.ended and controller.state is not phase:
            if (left := self._wait_left()) > 0:
                raise Resting(min(left, 1))  # in short sleeps, to notice a cancel
            try:
                if NEXT.get(controller.state) is PHASES[0]:
                    controller.start()
                else:
                    controller.advance()
            except IllegalTransition:
                if not self.ended:  # else a cancel came between the check and the move
                    raise
        return not self.ended

    def _wait_left(self) -> float:
        """A wait is timed from when it was first seen, so a change of the clock does not stretch it."""
        until = self.controller.result.resume_at or 0
        if until != self._wait[0]:
            self._wait = until, time.monotonic() + until - time.time()
        return self._wait[1] - time.monotonic() if until else 0

    def _offer_what_there_is(self) -> None:
        if self.controller.state is State.DRAIN:
            self._ctx.offer(partial_content(self._conversation))


def _never_connected(error: BaseException | None) -> bool:
    """By name, since providers' clients differ in which HTTP library they use."""
    if error is None or type(error).__name__ in ("ConnectError", "ConnectTimeout"):
        return error is not None
    return _never_connected(error.__cause__)
