"""Running one call, so that whatever the tool does becomes a result."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from loopwarden.amounts import show_seconds
from loopwarden.concurrency import StillRunning, cancels_this_task, offload
from loopwarden.errors import StoreError
from loopwarden.images import Image
from loopwarden.journal.codec import plain
from loopwarden.text import cut, encodable
from loopwarden.tools.context import ToolContext
from loopwarden.tools.declare import Tool, ToolError
from loopwarden.tools.images import without_images

LONGEST_RESULT = 1_000_000
"""Characters of one result that the journal keeps."""


class Outcome(NamedTuple):
    text: str
    error: bool = False
    images: tuple[Image, ...] = ()


def failure(kind: str, message: str) -> Outcome:
    """The structured error that a model sees."""
    message = encodable(cut(message, LONGEST_RESULT))
    return Outcome(json.dumps({"error": kind, "message": message}, ensure_ascii=False), error=True)


async def call_tool(
    tool: Tool,
    arguments: dict[str, Any],
    context: ToolContext | None,
    timeout: float | None,
    late: Callable[[Any], None],
    on_cancel: Callable[[], None] = lambda: None,
    seconds_excused: Callable[[], float] = lambda: 0.0,
) -> Any:
    """The tool's value. Whatever else it does is raised as a ToolError.

    A cancel goes on to the caller, but if the tool still finishes, `late` gets its value first.
    """

    def give_up() -> None:
        on_cancel()
        if context:
            context.cancelled.set()

    if tool.context_parameter:
        arguments = {**arguments, tool.context_parameter: context}
    finished: list[Any] = []
    loop, limit, timer = asyncio.get_running_loop(), asyncio.timeout(None), None

    def expire(deadline: float) -> None:
        nonlocal timer
        if (left := deadline + seconds_excused() - loop.time()) > 0:
            timer = loop.call_later(max(left, 0.05), expire, deadline)
        else:
            limit.reschedule(loop.time())

    try:
        async with limit:
            timer = loop.call_later(timeout, expire, loop.time() + timeout) if timeout else None
            handler = partial(tool.handler, **arguments)
            if tool.is_async:
                value = _drained(await handler())
            else:
                value = await offload(lambda: _drained(handler()), on_cancel=give_up, late=finished.append)
            return value if isinstance(value, str) else await _awaited(value)
    except (StoreError, ToolError):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if cancels_this_task(error):
            if finished:
                late(finished[0])
            raise
        if limit.expired():
            running = ", and could not be stopped" if isinstance(error, StillRunning) else ""
            effect = "" if tool.read_only else "; it may have had some or all of its effect"
            detail = f"it passed its limit of {show_seconds(timeout or 0)}{running}{effect}"
            raise ToolError(detail, "timeout") from error
        raise ToolError(f"{type(error).__name__}: {error}", "exception") from error
    finally:
        if timer:
            timer.cancel()


def _drained(value: Any) -> Any:
    """A generator or a cursor works as it is read, so it is read on the tool's thread and time."""
    return list(islice(value, LONGEST_RESULT)) if isinstance(value, Iterator) else value


async def _awaited(value: Any) -> Any:
    if inspect.isawaitable(value):
        return await value
    if not isinstance(value, AsyncIterator):
        return value
    items = []
    async for item in value:
        items.append(item)
        if len(items) == LONGEST_RESULT:
            break
    return items


def success(value: Any) -> Outcome:
    text = value if isinstance(value, str) else _as_text(value)
    images: list[Image] = []
    if text is not value and '"media_type": "image/' in text:  # which spares other values a second reading
        text = _as_text(without_images(value, images))
    return Outcome(encodable(cut(text, LONGEST_RESULT)), images=tuple(images))


def _as_text(value: Any) -> str:
    """It never raises. The tool has run, so an odd value must not look like a failure."""
    from pydantic_core import to_jsonable_python

    with contextlib.suppress(Exception):
        text = _dumped(to_jsonable_python(value, fallback=str, inf_nan_mode="strings"))
        if "\0" not in text and "\\u0000" not in text:  # binary data can happen to be valid UTF-8
            return text
    return _dumped(plain(value, money=str))


def _dumped(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
