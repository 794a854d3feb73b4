"""What a stopped run can still offer, put together from its record at no cost."""

from __future__ import annotations

import json

from loopwarden.agent.conversation import Conversation
from loopwarden.guards import ANSWER
from loopwarden.guards.runner import Observation
from loopwarden.text import brief, cut

_RESULTS = 5
_MESSAGES = 200


def partial_content(conversation: Conversation) -> str:
    said = [conversation.reply.message.text] if conversation.reply else []
    said += (
        message.text
        for message in reversed(conversation.messages[-_MESSAGES:])
        if message.role == "assistant"
    )
    parts = [next((text for text in said if text.strip()), "")]
    calls = [seen for seen in conversation.observations if seen.tool != ANSWER]
    useful = [seen for seen in calls if not seen.error] or calls[-1:]
    lines = dict.fromkeys(map(_line, reversed(useful)))
    if lines:
        parts.append("\n".join(["Latest results:", *reversed(list(lines)[:_RESULTS])]))
    if conversation.lessons:
        parts.append("\n".join(["Lessons:", *(f"- {lesson}" for lesson in conversation.lessons[-_RESULTS:])]))
    return "\n\n".join(filter(None, parts))


def _line(seen: Observation) -> str:
    arguments = brief(json.dumps(seen.arguments, ensure_ascii=False), 120)
    return f"- {seen.tool}({arguments}): {cut(seen.result, 600)}"
