"""Finding a new run's parent: the run whose callback or tool the caller is in."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from types import EllipsisType, FunctionType

from loopwarden.budget import Unit
from loopwarden.controller.context import Context
from loopwarden.controller.money.hold import holds_around
from loopwarden.controller.replaying.scope import CURRENT, OPEN, Scope
from loopwarden.controller.replaying.surroundings import inner_code, innermost
from loopwarden.errors import UsageError
from loopwarden.tools import ToolContext

Parent = Context | ToolContext | EllipsisType | None
"""By default, the run whose callback or tool the caller is in. None is no parent."""


def parent_of(parent: Parent, starting: object) -> Context | None:
    """The context of the run that `starting`, an Agent or a Controller, is to run under."""
    given = parent.run if isinstance(parent, ToolContext) else parent
    if isinstance(given, Context | None):
        return given
    if given is not ...:
        raise UsageError(f"parent takes a callback's context or a ToolContext, not {parent!r:.60}")
    if (scope := CURRENT.get() or _scope_of_this_thread(starting)) is None:
        return None
    context: Context = scope.context
    covered = any(hold.covers_calls_in(context._run) for hold in holds_around())
    return None if covered or context._run.state.terminal else context


def _scope_of_this_thread(starting: object) -> Scope | None:
    """Python does not tell a thread who started it, so we go by the code that the thread is running."""
    thread = threading.current_thread()
    if not OPEN or thread is threading.main_thread():
        return None
    running = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
    certain, likely = [], []
    for scope in list(OPEN):
        function, bound = innermost(scope.function)
        accounts = scope.context._run.accounts
        if not isinstance(function, FunctionType) or accounts.has_users_hold:
            continue
        if not running.isdisjoint(inner_code(function.__code__)):
            certain.append(scope)
        elif thread not in scope.threads_before and accounts.capped(Unit.USD, Unit.TOKENS, Unit.CALLS):
            names = {
                name for code in (function.__code__, *inner_code(function.__code__)) for name in code.co_names
            }
            near = [*bound.values(), *(function.__globals__.get(name) for name in names)]
            near += [
                inspect.getattr_static(each, name, None)
                for each in near
                if each is not None
                for name in names
            ]
            if any(each is starting or getattr(each, "__code__", None) in running for each in near):
                likely.append(scope)
    if len(certain) != 1 and (certain or likely):
        raise UsageError(
            f"a callback of run {(certain or likely)[0].context.run_id} may have started this thread, and so "
            "this run; give parent=ctx or use ctx.map to put it under that cap, or else give parent=None"
        )
    return certain[0] if certain else None
