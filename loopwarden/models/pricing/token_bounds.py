"""Upper bounds on input tokens, with no tokenizer: no token is shorter than a byte."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from json.encoder import encode_basestring
from typing import Any

from loopwarden.images import Image
from loopwarden.messages import Message, ToolSpec, Usage
from loopwarden.models.capabilities import capabilities
from loopwarden.models.formats.schemas import flattened, strict

# Tokens that chat templates and providers add around what is sent.
_REQUEST = 128
_TOOL_PREAMBLE = 1024  # the hidden instructions that come with any tool
_SCHEMA_PREAMBLE = 1024  # and with a schema for the reply
_TOOL = 32
_MESSAGE = 32
_CALL = 48
_BUILT_IN_TOOL, _BUILT_IN_TOOLSET = 4096, 16_384
# An image's bytes say nothing of its tokens. Claude scales every image down to fewer than this.
IMAGE = 5_000
# Other models go by its pixels, and may scale a small image up. The finest patches are 16 pixels wide.
_SMALLEST_IMAGE, _LARGEST_IMAGE, _PATCH = 8_000, 50_000, 16


def request_size(system: str, tools: Sequence[ToolSpec], output_schema: dict[str, Any] | None = None) -> int:
    """The most tokens in a request before its first message."""
    size = _REQUEST + _bytes(system) + (_TOOL_PREAMBLE if tools else 0)
    for tool in tools:
        forms = tool.schema, flattened(tool.schema)
        size += _TOOL + max(len(json.dumps([tool.name, tool.description, form])) for form in forms)
    if output_schema is not None:
        size += _SCHEMA_PREAMBLE + max(
            len(json.dumps(each)) for each in (output_schema, strict(output_schema))
        )
    return size


def built_in_tool_size(kind: str) -> int:
    """The hidden description of a tool of this type, which the client runs and the provider defines."""
    if kind in ("function", "custom"):
        return 0
    return _BUILT_IN_TOOLSET if "_toolset_" in kind else _BUILT_IN_TOOL


def patches(image: Image) -> int:
    """With one more at the end of each row."""
    return (image.width // _PATCH + 2) * (image.height // _PATCH + 1)


def image_tokens(model: str, patches: int = _LARGEST_IMAGE) -> int:
    """The most tokens that an image of this size, or of any, takes with the model `provider:name`."""
    least, most = _image_range(model)
    return min(max(least, patches), most)


def image_excess(model: str, images: Iterable[int]) -> int:
    """What images of so many patches may take beyond the size of their messages."""
    return sum(image_tokens(model, each) - IMAGE for each in images)


@lru_cache(maxsize=256)
def _image_range(model: str) -> tuple[int, int]:
    if capabilities(model.partition(":")[2]).claude:
        return IMAGE, IMAGE
    # It counts 33 times the tokens of gpt-4o, so that an image costs the same with both.
    return _LARGEST_IMAGE if "gpt-4o-mini" in model else _SMALLEST_IMAGE, _LARGEST_IMAGE


def message_size(message: Message) -> int:
    """The most tokens that `message` adds to a request, apart from any `image_excess`."""
    return _visible(message) + (0 if message.echo is None else len(json.dumps(message.echo)))


def carried(reply: Message, usage: Usage) -> int:
    """The most tokens that a reply with this usage adds to the next request."""
    # A provider that does not itemise its reasoning may have spent the whole output on it.
    reasoning = usage.reasoning or (0 if reply.echo is None else usage.output)
    framing = _MESSAGE + _CALL * len(reply.calls)
    return max(usage.output + framing, _visible(reply) + reasoning)


def _visible(message: Message) -> int:
    size = _MESSAGE + _bytes(message.text) + len(message.call_id) + IMAGE * len(message.images)
    for call in message.calls:
        # Templates write arguments out again, at worst with spaces and ASCII escapes as here.
        # They may also repeat the name over the call's result.
        size += _CALL + len(call.id) + 2 * _bytes(call.name) + len(json.dumps(call.arguments))
    return size


def _bytes(text: str) -> int:
    """The size as a JSON string, since some templates show text to the model in that form."""
    quoted = encode_basestring(text)
    return len(quoted) if quoted.isascii() else len(quoted.encode("utf-8", "surrogatepass"))
