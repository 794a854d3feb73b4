"""A callback that is entered again: how its calls find their results, and what follows if they do not.

A call that is not on the record is new. But a write that is new may also be an earlier write in another
form: its text may hold the time, or come from a prompt that does. Nothing in the two calls can show which.
So while any earlier write of the callback has not been asked for again, a new write needs a person's word.
"""

from __future__ import annotations

import asyncio

from loopwarden.controller.replaying.identity import Description
from loopwarden.controller.replaying.scope import Scope
from loopwarden.controller.run import Run
from loopwarden.journal import Question, Reason
from loopwarden.tools import ToolError

_CATCH_UP = 0.3
"""Seconds that other tasks and threads get to ask for the next earlier write, before a person is asked."""
_CATCH_UP_IN_A_FAN_OUT = 5.0
_NAMED = 5


def describe(run: Run, scope: Scope) -> Description:
    """For a call that is made from this scope."""
    return Description(run.cycle_memory, scope.surroundings, scope.name)


def claim(run: Run, scope: Scope, *request: object) -> str:
    """The key of a call that may be a write. If an earlier entry made that write, it is now accounted for."""
    with run.lock:
        if scope.unclaimed is None:
            earlier = run.fold.writes.items()
            scope.unclaimed = {key: call for key, (name, call) in earlier if name in (scope.name, "")}
            scope.earlier_writes = len(scope.unclaimed)
        key = scope.key(*request)
        while key in run.fold.failed_children:  # its next try is another run, which repeats its writes
            key = scope.key(key)
        scope.unclaimed.pop(key, None)
    return key


async def check_new_write(run: Run, scope: Scope, key: str, call: str) -> None:
    """Let a write go ahead, park the run to ask about it, or raise the ToolError of a denial."""
    unclaimed, asked = scope.unclaimed, f"{Reason.UNKNOWN_OUTCOME} {scope.name} after {scope.earlier_writes}"
    if not unclaimed or key in run.fold.writes or run.fold.answers.get(asked):
        return
    clock, left, since = asyncio.get_running_loop().time, 0, 0.0
    while unclaimed:
        if len(unclaimed) != left:
            left, since = len(unclaimed), clock()
        if clock() - since >= (_CATCH_UP_IN_A_FAN_OUT if scope.fans_out else _CATCH_UP):
            break
        scope.check_going()
        await asyncio.sleep(0.01)
    if done := list(unclaimed.values()):
        run.ask(Question(asked, _question(call, done), Reason.UNKNOWN_OUTCOME))
        raise ToolError("a person declined this call, which may repeat an earlier one", "denied")


def _question(call: str, done: list[str]) -> str:
    named = ", ".join(done[:_NAMED]) + (f" and {len(done) - _NAMED:,} more" if len(done) > _NAMED else "")
    return (
        f"A callback has started again, and asks for {call}, which cannot be matched to its record. "
        f"Earlier it ran {named}, and it has not asked for that again, so this may be a repeat. "
        "Run this write, and those after it, as new ones? To avoid this question, pass what tells calls "
        "apart as arguments, and get whatever changes, such as the time or a list of work, with ctx.run_tool."
    )
