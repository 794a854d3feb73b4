"""The calls that callbacks and tools make. One that has finished comes back from the record."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import inspect
import json
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from loopwarden.amounts import count
from loopwarden.concurrency import on_event_loop, run_sync
from loopwarden.controller.calling.model_call import WHOLE_REPLY, ModelCall
from loopwarden.controller.calling.outages import LONGEST_BACKOFF
from loopwarden.controller.calling.prompts import Prompt
from loopwarden.controller.calling.retrying import with_retries
from loopwarden.controller.calling.streaming import TextStream
from loopwarden.controller.interrupts import Wait
from loopwarden.controller.replaying import replay
from loopwarden.controller.replaying.return_types import restored
from loopwarden.controller.run import Run
from loopwarden.controller.tool_run import ToolRun
from loopwarden.errors import UsageError
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.messages import FINISHES, Message, ToolCall, safe_name
from loopwarden.models import HttpModel, Model, OutputError, Request
from loopwarden.models.base import output_cap
from loopwarden.models.http import variant_of
from loopwarden.models.pricing.token_bounds import image_excess, message_size, patches, request_size
from loopwarden.settings import DEFAULTS
from loopwarden.text import brief, cut
from loopwarden.tools import Tool, ToolError, tool

T = TypeVar("T")

REPAIRS = 2
"""How often a model is asked again, after a reply that is not whole or not of the type wanted."""
LONGEST_RECORDED = 20_000


async def call_model(
    run: Run,
    model: str | Model,
    prompt: Prompt,
    output: Any,
    max_output_tokens: int | None,
    on_text: Callable[[str], object] | None,
) -> Any:
    model = _model(run, model)
    if max_output_tokens is None:
        most = output_cap(DEFAULTS["max_output_tokens"], model.context_window)
    elif not (most := count(max_output_tokens, "max_output_tokens")):
        raise UsageError("max_output_tokens must be at least 1")
    read, schema = str, None
    if output not in (None, str):
        from loopwarden.controller.calling.outputs import output_for  # pydantic is slow to import

        wanted = output_for(output)
        read, schema = wanted.read, wanted.schema  # type: ignore[assignment]
        prompt = replace(prompt, system=f"{prompt.system}\n\n{wanted.instructions}".strip())
    key = run.scope.key(model.name, prompt.system, prompt.identity, most, variant_of(model))
    in_format_2 = run.scope.key(model.name, prompt.system, prompt.identity, most)
    if f"{in_format_2}.0" in run.fold.replies:
        key = in_format_2
    asked, whole = prompt, WHOLE_REPLY
    for attempt in range(REPAIRS + 1):
        async with contextlib.nullcontext() if on_text is None else TextStream(on_text) as stream:
            request = _request(asked, most, schema, stream)
            shown = asked.shown if len(asked.messages) == len(prompt.messages) else asked.messages[-1].text
            reply = await _reply(run, model, request, shown, whole, f"{key}.{attempt}")
            text = reply.message.text
            if stream:
                stream.end(text)
        cut_as_asked = (
            reply.finish == "length" and reply.output_cap == most and max_output_tokens and not schema
        )
        if not text.strip() or not (reply.finish == "stop" or cut_as_asked):
            problem = f"it {FINISHES[reply.finish]}"
            asked = prompt.adding(f"Your last reply to this {FINISHES[reply.finish]}.")
            whole = most if reply.finish == "length" else whole
            continue
        try:
            return read(text)
        except ValueError as error:
            problem = str(error)
            again = Message("user", f"That is not valid: {problem}\nReply again, with only the JSON.")
            asked = replace(prompt, messages=(*prompt.messages, Message("assistant", text), again))
    run.unusable += (f"{key}.{attempt}" for attempt in range(REPAIRS + 1))
    raise OutputError(f"{model.name} gave no usable reply in {REPAIRS + 1} tries; the last: {problem}", text)


def _request(prompt: Prompt, most: int, schema: dict[str, Any] | None, stream: TextStream | None) -> Request:
    size = request_size(prompt.system, (), schema) + sum(map(message_size, prompt.messages))
    request = Request(
        prompt.system,
        list(prompt.messages),
        (),
        most,
        size,
        "call",
        None,
        schema,
        temperature=prompt.temperature,
    )
    return replace(request, on_text=stream.add, stream=True) if stream else request


async def _reply(run: Run, model: Model, request: Request, shown: str, whole: int, key: str) -> ev.Replied:
    if key in run.fold.replies:
        return run.fold.replies[key]
    models, scope, recorded = run.options.fallbacks.behind(model), run.scope, False
    images = [patches(image) for message in request.messages for image in message.images]

    async def attempt(chosen: Model) -> None:
        nonlocal recorded
        most = request.max_output_tokens
        if chosen is not model:
            most = output_cap(most, chosen.context_window)
        call = ModelCall(
            run, chosen, request.size + image_excess(chosen.name, images), most, whole, "call", key
        )
        call.choices = list(models)
        scope.check_going()
        run.check_going()
        if not recorded:
            record_asked(run, key, shown, request.system)
            recorded = True
        await call.send(chosen, request)

    async with contextlib.AsyncExitStack() as stack:
        for each in models.values():
            await stack.enter_async_context(each.connect())
        await with_retries(run, models, attempt, partial(sit_out_if_short, run))
    reply = run.fold.replies[key]
    await run.recorder.commit_while_held()
    return reply


def record_asked(run: Run, key: str, prompt: str, system: str) -> None:
    texts = (cut(run.recorder.blank(text), LONGEST_RECORDED) for text in (prompt, system))
    run.recorder.record(ev.Asked(key, *texts))


async def sit_out_if_short(run: Run, wait: Wait) -> None:
    """Cooldown would start the callback again, so a short back-off is sat out in the call."""
    if wait.reason is not Reason.BACKOFF or (wait.seconds or 0) > LONGEST_BACKOFF:
        raise wait
    await run.context.lowlevel.sit_out(wait)


async def call_tool(run: Run, function: Tool | Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """What the tool returned. Any failure is raised as a ToolError."""
    declared = function if isinstance(function, Tool) else _declared(function)
    scope, fold = run.scope, run.fold
    description = replay.describe(run, scope)
    given = {name: description.of_argument(value) for name, value in arguments.items()}
    bound = {} if description.function_name(function) == declared.name else description.of(function)
    key = replay.claim(run, scope, declared.name, given, bound)
    call = ToolRun(run, ToolCall(key, declared.name, arguments), key, fold.tool_starts.get(key, 0), key=key)
    if key not in fold.tool_results:
        checked, call.scope = call.check(declared), scope.name
        if must_not_repeat(declared):
            call.write = call.shown(200)
            await replay.check_new_write(run, scope, key, call.write)
        with description.in_use():
            await call.perform(declared, checked)
        with contextlib.suppress(Exception):  # a copy, since the callback may change what it is given
            run.returned[key] = copy.deepcopy(call.value)
        await run.recorder.commit_while_held()
        if not fold.tool_results[key].error:
            return call.value
    if (finished := fold.tool_results[key]).error:
        failed = json.loads(finished.result)
        raise ToolError(failed["message"], failed["error"]) from (call.error and call.error.__cause__)
    if key in run.returned:
        return copy.deepcopy(run.returned[key])
    return restored(copy.deepcopy(finished.value), declared.handler, strict=not finished.untyped)


def must_not_repeat(tool: Tool) -> bool:
    """A tool that takes a ToolContext may be idempotent only by its key, and another call has another key."""
    by_its_key = tool.effect == "idempotent" and tool.context_parameter is not None
    return (tool.effect == "write" or by_its_key) and not tool.polling


def block_on(run: Run, make: Callable[[], Coroutine[Any, Any, T]], instead: str) -> T:
    """Make a call from a plain function. It runs on the driver's loop, where a pause can cancel it."""
    loop, scope = run.recorder.outbox.loop, run.scope
    if loop is None:
        return run_sync(make())
    if on_event_loop() and asyncio.get_running_loop() is loop:
        raise UsageError(f"this would block the run; in a coroutine, use `await {instead}`")
    future = asyncio.run_coroutine_threadsafe(make(), loop)
    while not concurrent.futures.wait([future], 0.05).done and not loop.is_closed():
        if run.cut or scope.cancelled:
            future.cancel()
    if future.cancelled() or not future.done():
        raise asyncio.CancelledError
    return future.result()


def _model(run: Run, model: str | Model) -> Model:
    if isinstance(model, str):
        return run.options.models.get(model) or _named(model)
    if not hasattr(model, "complete"):
        raise UsageError(f"the model is written 'provider:name', or is a Model, not {brief(repr(model))}")
    return model


_named = lru_cache(maxsize=64)(HttpModel)


def _declared(function: Callable[..., Any]) -> Tool:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if inspect.isbuiltin(builtin := function):  # such as time.time, which has no signature to read
        function = lambda **arguments: builtin(**arguments)  # noqa: E731
    return tool(function, name=safe_name(name, fill="")[:64] or "tool")
