"""How much of what is left of each of the run's bounds one turn may use."""

from __future__ import annotations

import math
from decimal import Decimal
from statistics import median

from loopwarden.budget import Unit
from loopwarden.controller import Context
from loopwarden.workspace.tasks.board import UNFINISHED, Board, Card, Status

MOST_SHARES = 10
"""With more, a long list would give each task too little to finish anything."""


def what_is_left(ctx: Context) -> dict[str, Decimal]:
    """For each bound that the run has, by the name of its setting."""
    own = ctx.result.budget_unit
    limits = {"max_tokens": Unit.TOKENS, "max_tool_calls": Unit.TOOL_CALLS}
    left = {name: ctx.lowlevel.headroom(unit) for name, unit in limits.items() if unit is not own}
    left |= {"budget": ctx.lowlevel.headroom(own), "timeout": ctx.lowlevel.time_left()}
    return {name: amount for name, amount in left.items() if amount is not None}


def shares(ctx: Context, board: Board, card: Card, jobs: int) -> dict[str, str]:
    """The turn's own bounds, as settings. Where it may have all that is left, it gets none of its own.

    A share is an equal part. It is at least twice the share that the task has just used up, and twice what
    a finished task usually costs, so that money which is short still finishes some tasks.
    """
    unfinished, found = len(board.having(*UNFINISHED)), {}
    costs = [Decimal(each.last.cost) for each in board.having(Status.DONE) if each.last]
    for name, left in what_is_left(ctx).items():
        in_dollars = name == "budget" and ctx.result.budget_unit is Unit.USD
        # Time runs for all the turns under way at once.
        rivals = math.ceil(unfinished / jobs) if name == "timeout" else unfinished
        amounts = [left / min(rivals, max(MOST_SHARES, jobs))]
        if card.turn and card.last and card.last.ran_out == name:
            amounts.append(2 * Decimal(card.turn.share.get(name, left)))
        if in_dollars and costs:
            amounts.append(2 * median(costs))
        places = 4 if in_dollars else 0
        share = Decimal(math.ceil(max(amounts).scaleb(places))).scaleb(-places)
        if 0 < share < left:
            found[name] = f"{share:f}"
    return found
