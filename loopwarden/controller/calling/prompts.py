"""What `ctx.call` is asked, checked and made into messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from loopwarden.errors import UsageError
from loopwarden.images import Image, ImageSource
from loopwarden.messages import Message
from loopwarden.text import brief, check_length, encodable

LONGEST_PROMPT = 10_000_000
MOST_IMAGES = 100

Messages = str | Sequence[Mapping[str, Any]]
"""A text, or messages that each have a `role` and a `content`."""


class CallKeywords(TypedDict, total=False):
    """The keywords of `Context.call`, apart from `output`."""

    system: str
    max_output_tokens: int | None
    images: Iterable[Image | ImageSource]
    temperature: float | None
    on_text: Callable[[str], object] | None


@dataclass(frozen=True, slots=True)
class Prompt:
    system: str
    messages: tuple[Message, ...]
    """The last is the user's."""
    temperature: float | None

    @classmethod
    def of(cls, given: object, system: object, images: Any, temperature: object) -> Prompt:
        systems, messages = [_text(system, "system")], []
        if not isinstance(given, list | tuple):
            given = [{"role": "user", "content": _text(given, "the prompt", " or a list of messages")}]
        for number, each in enumerate(given, 1):
            role, text, own = _read(each, f"message {number}")
            if role in ("user", "assistant"):
                messages.append(Message(role, text, images=own))
            elif messages:
                raise UsageError(f"message {number} has the role {role}, which must come before the others")
            else:
                systems.append(text)
        if not messages or messages[-1].role != "user":
            raise UsageError("the last message must have the role user")
        one = isinstance(images, str | bytes) or not isinstance(images, Iterable)
        added = (each if isinstance(each, Image) else Image(each) for each in ([images] if one else images))
        last = messages[-1] = replace(messages[-1], images=(*messages[-1].images, *added))
        if not (last.text.strip() or last.images):
            raise UsageError("the prompt is empty")
        if (size := sum(len(message.text) for message in messages)) > LONGEST_PROMPT:
            raise UsageError(f"the messages have {size:,} characters, and the limit is {LONGEST_PROMPT:,}")
        if (count := sum(len(message.images) for message in messages)) > MOST_IMAGES:
            raise UsageError(f"the call has {count:,} images, and the limit is {MOST_IMAGES}")
        return cls("\n\n".join(filter(None, systems)), tuple(messages), _temperature(temperature))

    @property
    def identity(self) -> object:
        """All that tells it from another prompt, apart from its system text."""
        first, *others = self.messages
        if not (others or first.images) and self.temperature is None:
            return first.text
        return [self.temperature, *([each.role, _shown(each)] for each in self.messages)]

    @property
    def shown(self) -> str:
        """For people who read the record."""
        if len(self.messages) == 1:
            return _shown(self.messages[0])
        return "\n\n".join(f"{message.role}: {_shown(message)}" for message in self.messages)

    def adding(self, words: str) -> Prompt:
        *earlier, last = self.messages
        return replace(self, messages=(*earlier, replace(last, text=f"{last.text}\n\n{words}")))


def _read(message: object, what: str) -> tuple[Any, str, tuple[Image, ...]]:
    if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
        raise UsageError(f"{what} must be a dict with only a role and a content, not {brief(repr(message))}")
    role, content = message["role"], message["content"]
    if role not in ("system", "developer", "user", "assistant"):
        raise UsageError(f"the role of {what} is system, user or assistant, not {brief(repr(role))}")
    parts = content if isinstance(content, list | tuple) else [content]
    images = tuple(part for part in parts if isinstance(part, Image))
    if images and role != "user":
        raise UsageError(f"{what} has an image, so its role must be user")
    texts = (part for part in parts if not isinstance(part, Image))
    what, other = f"the content of {what}", " or a list of texts and Images"
    return role, "\n\n".join(_text(text, what, other) for text in texts), images


def _text(value: object, what: str, other: str = "") -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be text{other}, not {brief(repr(value))}")
    check_length(value, what, LONGEST_PROMPT)
    return encodable(value)


def _temperature(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 2:
        raise UsageError(f"temperature is a number from 0 to 2, not {brief(repr(value))}")
    return float(value)


def _shown(message: Message) -> str:
    return "\n".join([*map(repr, message.images), message.text])
