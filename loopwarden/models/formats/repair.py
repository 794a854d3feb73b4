"""Tool calls as models write them, made fit to run and to send back. Nothing is guessed."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from loopwarden.messages import ToolCall, safe_name
from loopwarden.models.base import Request
from loopwarden.models.formats.wire import clean
from loopwarden.text import brief

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
# A JSON string, matched so that it is left alone, or one of the slips that Python's syntax suggests.
_SLIP = re.compile(
    r""" "(?:[^"\\]|\\.)*+"? | '[^'\\]*+' | \b(?:True|False|None)\b | ,(?=\s*+[}\]]) """, re.X | re.S
)
_FIXES = {"True": "true", "False": "false", "None": "null", ",": ""}
_DECODER = json.JSONDecoder(strict=False)  # takes raw line breaks in strings


def repair(calls: Iterable[tuple[Any, Any, Any]], request: Request, *, cut: bool) -> tuple[ToolCall, ...]:
    """Each call with a unique id, a valid name, and either arguments or a problem."""
    taken = {call.id for message in request.messages for call in message.calls}
    offered = {tool.name for tool in request.tools}
    repaired = []
    for id, name, written in calls:
        if not isinstance(id, str) or id in taken or not _PORTABLE_ID.fullmatch(id):
            id = f"call_{secrets.token_hex(8)}"
        taken.add(id)
        arguments, problem = {}, ""
        try:
            arguments = _arguments(written)
        except (ValueError, RecursionError) as error:
            shown = f": {brief(written, 200)}" if isinstance(written, str) else ""
            problem = f"the arguments are not one JSON object ({error}){shown}"
        if cut:
            problem = "the reply was cut short, so this call may be incomplete"
        repaired.append(ToolCall(id, _name(name, offered), arguments, problem))
    return tuple(repaired)


def _name(written: Any, offered: Collection[str]) -> str:
    name = written if isinstance(written, str) else ""
    if name in offered:
        return name
    bare = name.partition("<|")[0].strip().removeprefix("functions.").lower()
    matches = [tool for tool in offered if tool.lower() == bare]
    if len(matches) == 1:
        return matches[0]
    # Providers refuse a history with any other characters in a name. The result must still be unknown.
    safe = safe_name(name[:56]) or "unnamed"
    return f"{safe}_unknown" if safe in offered else safe


def _arguments(value: Any) -> dict[str, Any]:
    for _ in range(2):  # some models encode the object twice
        if isinstance(value, str):
            value = _parse(value)
    if not isinstance(value, dict | None):
        raise ValueError("they are valid JSON, but not an object")
    arguments: dict[str, Any] = clean(value or {})
    return arguments


def _parse(text: str) -> Any:
    text = text.strip()
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1].strip()
    if text.startswith("{}{"):  # a stream's placeholder, and then the real arguments
        text = text[2:]
    try:
        return _DECODER.decode(text or "{}")
    except ValueError:
        return _DECODER.decode(_SLIP.sub(_fix, text))


def _fix(slip: re.Match[str]) -> str:
    text = slip[0]
    return json.dumps(text[1:-1]) if text[0] == "'" else _FIXES.get(text, text)
