"""Following a program's conversations through its requests: their tool calls, their loops, their nudges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from loopwarden.budget import Spend
from loopwarden.controller.context import Context
from loopwarden.controller.interrupts import Stop
from loopwarden.gateway.parts import Block, Refused, digest, without_noise
from loopwarden.gateway.request import ProgramRequest
from loopwarden.gateway.state import GatewayState, addition, remember
from loopwarden.guards.base import REPLAYED, Verdict
from loopwarden.guards.calls import call_key
from loopwarden.guards.runner import GuardRunner, Observation
from loopwarden.journal import events as ev
from loopwarden.messages import ToolCall
from loopwarden.tools.running import Outcome

_NAMING_HEADERS = ("x-claude-code-session-id", "x-claude-code-agent-id", "thread-id", "x-session-id")
_MOST_FOLLOWED = 256
_MOST_SYSTEMS = 4
_UNIQUE_ID = 16


class Looped(Refused):
    """This conversation has been stopped, and the program's others go on."""

    def __init__(self, conversation: ProgramConversation) -> None:
        super().__init__(f"this conversation was stopped: {conversation.stopped}")
        self.conversation = conversation


@dataclass
class ProgramConversation:
    name: str
    named: bool
    """The program's headers tell it from the others."""
    opening: str
    guards: GuardRunner | None = None
    turns: int = 0
    """How many replies' results the guards have seen."""
    unanswered: str = ""
    """The key of a call that broke off. The program's next try is the same call, with the same retries."""
    replies: int = 0
    stopped: str = ""
    """The evidence of the loop for which it was stopped."""
    systems: set[str] = field(default_factory=set)
    """Digests of the system prompts that are on record."""

    def new_system(self, request: ProgramRequest) -> str:
        """Its system prompt, if that is new. One that changes with each request is given only a few times."""
        system = request.system
        if len(self.systems) >= _MOST_SYSTEMS or (seen := digest(system)) in self.systems:
            return ""
        self.systems.add(seen)
        return system


class _Result(NamedTuple):
    turn: int
    call: ToolCall
    use: int
    """Some providers use an id again, so its uses are counted."""
    part: Block

    @property
    def name(self) -> str:
        """The same in every request that has this call in its history."""
        return digest(_identity(self.call), self.use)


class Conversations:
    def __init__(
        self, state: GatewayState, stuck_threshold: int | Literal["unlimited"], *, independent: bool
    ) -> None:
        """A loop stops the whole run, unless the conversations are `independent`."""
        self._state, self._stuck_threshold, self._independent = state, stuck_threshold, independent
        self._followed: dict[str, ProgramConversation] = {}

    def find(self, request: ProgramRequest, key: str) -> ProgramConversation:
        """By the program's own headers, or else by the last reply in its history."""
        named = [request.headers.get(header) for header in _NAMING_HEADERS]
        if any(named):
            name = digest(named)[:8]
        elif reply := _last_reply(request.parts):
            text, calls = "".join(part.text for part in reply), [part.call for part in reply if part.call]
            name = self._state.marks.get(reply_mark(request, text, calls)) or opening(request)[:8]
        else:  # a new one, unless it asks again after a first reply that broke off
            broken = (each for each in self._followed.values() if each.unanswered and not each.named)
            name = next((each.name for each in broken if each.opening == opening(request)), digest(key)[:8])
        conversation = self._followed.get(name) or ProgramConversation(name, any(named), opening(request))
        return remember(self._followed, name, conversation, _MOST_FOLLOWED)

    def follow(self, ctx: Context, conversation: ProgramConversation, request: ProgramRequest) -> str:
        """Record the request's new tool results and judge them. Names the last, if words may follow it."""
        if conversation.stopped and conversation.opening == opening(request):
            raise Looped(conversation)
        if request.has_tools:  # its first request may have been a side call, or it may have been compacted
            conversation.opening = opening(request)
        results = list(_results(request.parts))
        latest = [each for each in results if each.turn == results[-1].turn]
        # A sub-agent may begin with a copy of its parent's history, whose results are the parent's.
        owner = (
            self._state.marks.get(reply_mark(request, "", [each.call for each in latest])) if latest else None
        )
        own = latest if owner in (None, conversation.name) else []
        keyed = {digest(conversation.name, each.name): each for each in own}
        new = {key: each for key, each in keyed.items() if key not in self._state.results}
        stops = [_record(ctx, conversation, key, each) for key, each in new.items()]
        if stop := next(filter(None, stops), None):
            raise stop
        # Nothing may be added before a reply that is in the history, since its thinking may be signed.
        if not new or _last_reply(request.parts)[-1].place > results[-1].part.place:
            return ""
        self._judge(ctx, conversation, _since_last_task(request.parts, results), list(new.values()))
        return results[-1].name

    def add_words(self, request: ProgramRequest) -> None:
        """Give it all that was ever added to its history, since caches and signed thinking depend on that."""
        if added := self._state.added:
            results = list(_results(request.parts))
            ends = {each.turn: each.part.place for each in results}
            request.add_words({ends[each.turn]: added[each.name] for each in results if each.name in added})

    def _judge(
        self, ctx: Context, conversation: ProgramConversation, results: list[_Result], new: list[_Result]
    ) -> None:
        earlier = [each for each in results if each.turn != new[0].turn]
        if conversation.guards is None or not earlier:  # after a resume, or at a new task
            conversation.guards, conversation.turns = GuardRunner((), self._stuck_threshold), 0
            for each in earlier[-REPLAYED:]:
                conversation.guards.observe(_observation(each, each.turn - new[0].turn))
        guards = conversation.guards
        guards.clear()
        conversation.turns += 1
        for each in new:
            guards.observe(_observation(each, conversation.turns))
        for objection in guards.objections():
            if objection.verdict is Verdict.STOP and self._independent:
                conversation.stopped = objection.evidence
                ctx.record(ev.GuardHit(objection.guard, "stop", objection.evidence, (ctx.cycle,)))
                raise Looped(conversation)
            ctx.flag(objection.guard, objection.verdict, objection.evidence, [ctx.cycle])
            ctx.record(addition(new[-1].name, f"{objection.evidence} Change your approach, or finish."))


def new_words(request: ProgramRequest) -> str:
    """What the user has said since the model last spoke."""
    start = max((at for at, part in enumerate(request.parts) if part.role == "assistant"), default=0)
    words = (without_noise(part.text) for part in request.parts[start:] if part.role == "user")
    return "\n\n".join(filter(None, words))


def opening(request: ProgramRequest) -> str:
    return digest(next((part.text for part in request.parts if part.role == "user"), ""))


def reply_mark(request: ProgramRequest, text: str, calls: Sequence[ToolCall]) -> str:
    """What a reply is known by, when it comes back in a later request."""
    return digest(sorted(map(_identity, calls))) if calls else digest(opening(request), text.strip())


def _identity(call: ToolCall) -> str:
    """An id as short as `call_0` comes from a counter, and may be in any conversation."""
    return call.id if len(call.id) >= _UNIQUE_ID else call.id + call_key(call.name, call.arguments)


def _last_reply(parts: list[Block]) -> list[Block]:
    reply: list[Block] = []
    for part in reversed(parts):
        if part.role == "assistant":
            reply.insert(0, part)
        elif reply:
            break
    return reply


def _results(parts: list[Block]) -> Iterator[_Result]:
    """Each tool result, with its call."""
    calls: dict[str, list[ToolCall]] = {}
    uses: Counter[str] = Counter()
    turn, last = 0, ""
    for part in parts:
        if part.role == "assistant" and last != "assistant":
            turn, calls = turn + 1, {}
        if part.call:
            calls.setdefault(part.call.id, []).append(part.call)
        elif part.role == "tool" and calls.get(part.answers):
            call = calls[part.answers].pop(0)
            uses[call.id] += 1
            yield _Result(turn, call, uses[call.id], part)
        last = last if part.role == "system" else part.role


def _since_last_task(parts: list[Block], results: list[_Result]) -> list[_Result]:
    """The user's words after the model's answer set a new task, for which an old call may be right again."""
    start, answered = 0, False
    for part in parts:
        if part.role == "user" and answered:
            start = part.place
        if part.role in ("assistant", "tool"):
            answered = part.role == "assistant" and not part.call
    return [each for each in results if each.part.place >= start]


def _record(ctx: Context, conversation: ProgramConversation, key: str, result: _Result) -> Stop | None:
    """The program has run the tool already, so it is counted and recorded even if that passes a limit."""
    run = ctx.lowlevel.relayed_tool_call(result.call, key=key, conversation=conversation.name)
    outcome = Outcome(without_noise(result.part.text), result.part.error)
    try:
        run.answer(outcome)
    except Stop as stop:
        ctx.spend(Spend(tool_calls=1))
        run.finish(outcome)
        return stop
    return None


def _observation(result: _Result, step: int) -> Observation:
    call, part = result.call, result.part
    return Observation(step, call.name, call.arguments, without_noise(part.text), part.error)
