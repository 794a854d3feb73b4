"""Saving room and money: older messages give way to the goal, the lessons and a summary.

Between compactions, messages are only added at the end. Prompt caches and signed reasoning need that.
"""

from __future__ import annotations

import math
from decimal import Decimal
from typing import NamedTuple

from loopwarden.agent.conversation import Conversation
from loopwarden.agent.planner import Overflow, Planner
from loopwarden.agent.summary import SUMMARY_TOKENS, summarise, transcript
from loopwarden.amounts import MONEY
from loopwarden.budget import Unit
from loopwarden.controller import Context, Stop
from loopwarden.controller.calling.model_call import WHOLE_REPLY
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.messages import Message
from loopwarden.models import Rates
from loopwarden.models.pricing.token_bounds import IMAGE, message_size
from loopwarden.text import cut

_ATTEMPTS = 3
_FULL = 0.8
# A summary loses detail, so a saving alone does not justify one in a short conversation.
_LONG_TOKENS, _LONG_CALLS = 50_000, 20
_LEAST_TOKENS = 8000
_MOST_IMAGES = 20  # each is sent again with every request, and past this Anthropic takes only small ones


async def compact_if_full(ctx: Context, conversation: Conversation, planner: Planner) -> None:
    if planner.window and planner.input_estimate() > _FULL * (planner.window - planner.output_cap):
        # Ask for a real gain, or a window full of goal and tools would be summarised at every step.
        await _compact(ctx, conversation, planner, planner.window // 4, _unread(conversation, planner))
    elif len(conversation.images) > _MOST_IMAGES:
        await _compact(ctx, conversation, planner, IMAGE, _unread(conversation, planner))


async def compact_if_costly(ctx: Context, conversation: Conversation, planner: Planner) -> None:
    """Compact when that is cheaper than going on, or while the money left can still pay for it."""
    if (bound := planner.input_bound()) < _LEAST_TOKENS or conversation.compactions:
        return
    tokens = planner.input_estimate()
    long = tokens >= _LONG_TOKENS and conversation.replies >= _LONG_CALLS
    dollars_left = ctx.lowlevel.headroom(Unit.USD)
    if (dollars_left is None and not long) or not (costs := _Costs.of(planner, bound, dollars_left)):
        return
    reply = costs.output(WHOLE_REPLY)
    running_out = costs.left < 2 * (bound + reply)
    # A summary costs about as much as one more request. Compact once twice that has gone on input.
    wasteful = long and costs.input_so_far(conversation) >= 2 * (tokens + costs.output(SUMMARY_TOKENS))
    if not (running_out or wasteful):
        return
    unread = _unread(conversation, planner)
    # A rewritten conversation is held by its bytes until the provider has counted it.
    _, kept_size = _tail(conversation, _tail_room(conversation, costs.left, unread))
    next_hold = planner.frame_size + message_size(conversation.opening("")) + kept_size + reply
    if (spare := costs.left - next_hold - costs.output(SUMMARY_TOKENS)) >= next_hold:
        half = (planner.frame_size + conversation.size) // 2
        share = min(1, 0.75 * spare / bound)  # what the money can surely pay to summarise
        await _compact(ctx, conversation, planner, half // 2, unread, share)


async def compact_after_overflow(
    ctx: Context, conversation: Conversation, planner: Planner, error: Overflow
) -> None:
    # Results that the model has not read go only when dropping the rest has not been enough.
    for keep in (0,) if conversation.compactions else (_unread(conversation, planner), 0):
        if conversation.compactions < _ATTEMPTS and await _compact(ctx, conversation, planner, 200, keep):
            return
    detail = f"the conversation does not fit the model's window, and compaction cannot make it: {error}"
    raise Stop(Reason.CONTEXT_OVERFLOW, detail)


class _Costs(NamedTuple):
    """Sums of money, each as the number of uncached input tokens that it would buy."""

    left: float
    rates: Rates
    output_cap: int

    @staticmethod
    def of(planner: Planner, bound: int, dollars_left: Decimal | None) -> _Costs | None:
        """None if input is free, or has no price."""
        if not (rates := planner.rates(bound)) or not rates.input:
            return None
        left = math.inf if dollars_left is None else _tokens_for(dollars_left, rates)
        return _Costs(left, rates, planner.output_cap)

    def output(self, tokens: int) -> int:
        """Of a reply of this length, or of the longest that is allowed."""
        return _tokens_for(MONEY.multiply(self.rates.output, min(tokens, self.output_cap)), self.rates)

    def input_so_far(self, conversation: Conversation) -> int:
        on_output = MONEY.multiply(self.rates.output, conversation.output_tokens)
        return _tokens_for(MONEY.subtract(conversation.cost, on_output), self.rates)


def _tokens_for(dollars: Decimal, rates: Rates) -> int:
    return int(MONEY.divide_int(dollars, rates.input))


async def _compact(
    ctx: Context, conversation: Conversation, planner: Planner, least_gain: int, keep: int, share: float = 1
) -> bool:
    """Shrink the conversation by at least `least_gain` bytes, or spend nothing and return False.

    At least its last `keep` bytes stay. The summariser is shown up to `share` of the rest.
    """
    costs = _Costs.of(planner, planner.input_bound(), ctx.lowlevel.headroom(Unit.USD))
    left = costs.left if costs else math.inf
    kept, kept_size = _tail(conversation, _tail_room(conversation, left, keep))
    room = conversation.size - kept_size - message_size(conversation.opening(""))
    if room < 2 * least_gain:
        return False
    record = transcript(conversation.messages[: len(conversation.messages) - kept])
    longest = _longest_part(ctx, conversation, planner, left)
    summary, usage = await summarise(ctx, conversation, planner, record, longest, share)
    while message_size(Message("user", summary)) > room // 2 and len(summary) > 100:
        summary = cut(summary, len(summary) // 3)
    ctx.record(ev.Compacted(summary, kept, usage))
    return True


def _longest_part(ctx: Context, conversation: Conversation, planner: Planner, left: float) -> float:
    """The most bytes for one call to summarise: it must fit the window, and its hold half of each cap."""
    limits = [left / 2, 2.0**40]
    if (tokens_left := ctx.lowlevel.headroom(Unit.TOKENS)) is not None:
        limits.append(int(tokens_left) / 2)
    if planner.window:
        bytes_a_token = (planner.frame_size + conversation.size) / planner.input_estimate()
        limits.append(_FULL * (planner.window - planner.output_cap) * bytes_a_token)
    return max(min(limits), 1000)


def _unread(conversation: Conversation, planner: Planner) -> int:
    """The size of the last reply and all after it, or 0 if that alone would fill the window."""
    size = 0
    for message in reversed(conversation.messages):
        size += message_size(message)
        if message.role == "assistant":
            break
    return 0 if planner.window and size // 3 > planner.window - planner.output_cap else size


def _tail_room(conversation: Conversation, left: float, keep: int) -> int:
    """The last quarter stays, unless its hold would take over an eighth of the money left."""
    return max(int(min(conversation.size / 4, left / 8)), keep)


def _tail(conversation: Conversation, room: int) -> tuple[int, int]:
    """How many of the last messages fit in `room` without parting a call from its result, and their size."""
    best, size = (0, 0), 0
    for number, message in enumerate(reversed(conversation.messages[1:]), 1):
        size += message_size(message)
        if size > room:
            break
        if message.role != "tool":
            best = number, size
    return best
