"""A request's history in one shape for all formats, with the most tokens that each part can take."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from loopwarden.errors import UsageError
from loopwarden.images import checksum
from loopwarden.messages import ToolCall
from loopwarden.models.formats.wire import clean, dig
from loopwarden.models.profiles import Json
from loopwarden.text import brief

Role = Literal["system", "user", "assistant", "tool"]

FRAMING = 32  # tokens that a chat template adds around a part
_CITING = 1024  # and that Anthropic adds to tell the model how to cite a document
_TEXT = ("text", "input_text", "output_text", "refusal", "tool_reference", "search_result", "browser_state")
_IMAGE = ("image", "input_image", "image_url", "computer_screenshot")
_encode = json.JSONEncoder(sort_keys=True).encode  # with spaces and escapes, as a template may write it


class Refused(UsageError):
    """The gateway will not send this request, and answers it with `status`. The run goes on."""

    def __init__(self, cause: str, status: int = 400, code: str = "") -> None:
        """`code` is the provider's own name for such a refusal, if its clients act on that."""
        super().__init__(cause)
        self.status, self.code = status, code


def unbounded(what: str, cure: str = "") -> Refused:
    return Refused(f"the cost of {what} cannot be bounded" + (f"; {cure}" if cure else ""))


@dataclass(slots=True)
class Block:
    """A message, or one block of it."""

    role: Role
    place: int
    """The index of its message in the request."""
    checksum: bytes
    size: int
    """The most tokens that it takes, apart from its images and its encrypted reasoning."""
    text: str = ""
    images: int = 0
    reasoning_id: str = ""
    """For reasoning that only the provider can read, a digest of it."""
    call: ToolCall | None = None
    answers: str = ""
    """For a tool's result, the id of its call."""
    error: bool = False

    @classmethod
    def of(cls, role: Role, place: int, value: Json, content: Any = None, **known: Any) -> Block:
        """`value` is the whole of it, and `content` is its text or its list of blocks."""
        texts: list[str] = []
        images: list[Json] = []
        _sort(content, texts, images)
        # Programs move their cache marks from one request to the next, and those take no tokens.
        whole = _encode({name: item for name, item in value.items() if name != "cache_control"})
        size = len(whole) - sum(len(_encode(image)) for image in images) + FRAMING
        size += _CITING if '"citations": {"enabled": true' in whole else 0
        summed = hashlib.sha256(f"{role}{whole}".encode()).digest()
        return cls(role, place, summed, size, "\n".join(texts), len(images), **known)


def _sort(content: Any, texts: list[str], images: list[Json]) -> None:
    if isinstance(content, str):
        return texts.append(content)
    for block in content or ():
        kind = block["type"]
        if kind in _IMAGE:
            images.append({name: item for name, item in block.items() if name != "cache_control"})
            texts.append(f"[image {checksum(_encode(images[-1]))}]")  # a new screenshot is a new result
        elif kind in _TEXT:
            texts.append(block.get("text") or "")
        elif kind == "document" and dig(block, "source", "type") in ("text", "content"):
            _sort(block["source"].get("data") or block["source"].get("content"), texts, images)
        else:
            raise unbounded(f"content of the type {brief(str(kind), 40)}", "send text or images")
    return None


def call_of(id: Any, name: Any, arguments: Any) -> ToolCall:
    """Arguments that are no JSON object, such as a custom tool's code, become the one argument `input`."""
    try:
        read = clean(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, RecursionError):
        read = None
    if not isinstance(read, dict):
        read = {"input": clean(str(arguments))} if arguments else {}
    return ToolCall(clean(str(id or "")), clean(str(name or "")), read)


def reasoning_id_of(block: Json) -> str:
    """The digest of a block of reasoning, by whichever field the provider finds its full text from."""
    names = ("encrypted_content", "signature", "data", "id")
    return next((digest(block[name]) for name in names if block.get(name)), "")


def digest(*values: object) -> str:
    """The same in every process."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


# What coding agents add to a tool's result, and change each time: it would hide that a result is a repeat.
_NOISE = re.compile(
    r"""<system-reminder>(?:(?!<system-reminder>).)*?</system-reminder>
    | "(?:chunk_id|wall_time_seconds)":\ ?(?:"\w*"|[\d.e+-]+),?
    | ^(?:Chunk\ ID|Wall\ time)\b[^\n]*\n""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def without_noise(text: str) -> str:
    return clean(_NOISE.sub("", text).strip())  # type: ignore[no-any-return]
