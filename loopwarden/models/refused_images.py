"""Going on without the images of tools' results, when a model's server refuses them.

Many models take only text, and only the server can say which. An image may also be damaged. Either way the
conversation has it for good, so every later request would be refused too. Not every server says that an
image is the cause, but a refusal is free, so we try without them and see.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from loopwarden.images import Image
from loopwarden.messages import Message
from loopwarden.models.base import Fault, ModelError, Request

_NOTE = "\n[You were not given this result's images, since your server refused them.]"


def without_refused_images(request: Request, model: str) -> Request:
    if not (refused := request.memo.get((model, Image))):
        return request
    return replace(request, messages=[_without(message, refused) for message in request.messages])


def refuse_images(request: Request, model: str, error: ModelError) -> bool:
    """Note the images that this error may be about, and say whether that leaves less to send.

    The newest go first, since a change to earlier messages loses the cache and the model's reasoning.
    """
    if error.billed or error.fault is not Fault.FATAL:
        return False
    refused: set[Image] = request.memo.setdefault((model, Image), set())
    messages = request.messages
    last_reply = max((at for at, message in enumerate(messages) if message.role == "assistant"), default=0)
    suspects = _of_tools(messages[last_reply:]) - refused or _of_tools(messages) - refused
    if not suspects:  # so it was refused for something else
        refused.clear()
    refused |= suspects
    return bool(suspects)


def _of_tools(messages: Sequence[Message]) -> set[Image]:
    return {image for message in messages if message.role == "tool" for image in message.images}


def _without(message: Message, refused: set[Image]) -> Message:
    if message.role != "tool" or refused.isdisjoint(message.images):
        return message
    return replace(message, text=message.text + _NOTE, images=())
