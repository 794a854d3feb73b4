"""A planner made of a few fixed rules, so that the real loop and tools can be tried with no key."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Generator

from loopwarden.amounts import Amount
from loopwarden.messages import Message
from loopwarden.models.base import Request
from loopwarden.models.scripted import Call, Line, ScriptedModel

_LABEL = "(From the demo planner: fixed rules, no LLM.)"
_HELP = (
    "I am the demo planner: a few fixed rules, not an LLM. I understand goals like "
    '"Calculate 17 × 23 and remember the result as launch score", "Recall launch score", '
    '"Remember colour as blue", "What time is it?" and, to get stuck, "Keep recalling treasure".\n'
    "For anything else connect a model: set OPENAI_API_KEY and add --model openai:gpt-6.1-terra, or use "
    "a local one with --model ollama:NAME."
)
_LONGEST_GOAL = 1000


class DemoModel(ScriptedModel):
    name = "demo"

    def __init__(self, *, price: tuple[Amount, Amount] | None = None) -> None:
        super().__init__(itertools.repeat(_next_line), price=price)


def shortfall(answer: str) -> str:
    """How the planner's answer falls short of the goal, if it does. Its run completes all the same."""
    return "not understood" if answer == _HELP else "goal failed" if answer.startswith("Could not ") else ""


def _next_line(request: Request) -> Line:
    """Replay the latest goal's plan over the results so far, so that a resumed run needs no state."""
    messages = request.messages
    goals = (at for at in reversed(range(len(messages))) if _plan_for(messages[at]))
    start = next(goals, 0)
    plan = _plan_for(messages[start])
    if plan is None:
        return _HELP
    results = (message for message in messages[start:] if message.role == "tool")
    try:
        call = next(plan)
        for result in results:
            call = plan.send(result)
    except StopIteration as end:
        return f"{end.value}\n{_LABEL}"
    return call


Plan = Generator[Call, Message, str]


def _plan_for(message: Message) -> Plan | None:
    if message.role != "user" or len(message.text) > _LONGEST_GOAL:
        return None
    goal = " ".join(message.text.split()).rstrip(".?!")
    for pattern, rule in _RULES:
        if match := re.fullmatch(f"(?:please )?{pattern}", goal, re.IGNORECASE):
            return rule(*(part and part.strip("\"'") for part in match.groups()))
    return None


def _calculate(expression: str, saving: str | None, key: str | None) -> Plan:
    key = saving and (key or "result")
    result = yield "calculate", {"expression": re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", " * ", expression)}
    if result.error:
        return f"Could not calculate {expression}: {_error(result)}." + (" Nothing was saved." if key else "")
    saved = f" {(yield from _remember(key, result.text))}" if key else ""
    return f"{expression} = {result.text}.{saved}"


def _remember(key: str, value: str) -> Plan:
    result = yield "remember", {"key": key, "value": value}
    return f"Could not save it: {_error(result)}." if result.error else f"Saved as {key}."


def _recall(key: str) -> Plan:
    result = yield "recall", {"key": key}
    return f"Could not recall it: {_error(result)}." if result.error else f"{key} is {result.text}."


def _keep_recalling(key: str) -> Plan:
    while True:
        yield "recall", {"key": key}


def _time() -> Plan:
    result = yield "clock", {}
    return f"Could not read the clock: {_error(result)}." if result.error else f"It is {result.text}."


def _error(result: Message) -> str:
    try:
        return str(json.loads(result.text)["message"])
    except ValueError:  # it was cut
        return result.text


_SAVE = r"(?:[,.;]? (?:and )?(?:then )?(remember|save|store) (?:the result|the answer|it|that)(?: as (.+))?)?"
_RULES = (
    (rf"(?:calculate|compute|what is|what's) ([-+(.\d].*?){_SAVE}", _calculate),
    (r"(?:remember|save) (?:that )?(.+?) (?:as|is) (.+)", _remember),
    (r"recall (.+)", _recall),
    (r"keep recalling (.+?)(?: until .*)?", _keep_recalling),
    (r"(?:what time is it|what is the (?:time|date)|what's the (?:time|date))(?: now| today)?", _time),
)
