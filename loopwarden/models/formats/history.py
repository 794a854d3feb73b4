"""The older messages of a conversation, encoded once, so that a step's work does not grow with the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwarden.messages import Message

_RECENT_REPLIES = 3  # cache marks go on the last two user turns, so those must be encoded afresh


class EncodedHistory:
    """Messages are split just before a reply, since no wire format joins a reply to what precedes it."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._encoded = bytearray()

    def split(
        self, messages: Sequence[Message], encode: Callable[[Sequence[Message]], bytes]
    ) -> tuple[bytearray, Sequence[Message]]:
        """The older messages as JSON array items, each followed by a comma, and the recent ones."""
        recent, known = _start_of_recent(messages), len(self._messages)
        if known > recent or messages[:known] != self._messages or not _starts_reply(messages, known):
            self._messages, self._encoded, known = [], bytearray(), 0  # it has been rewritten
        if new := messages[known:recent]:
            self._encoded += encode(new)
            self._messages += new
        return self._encoded, messages[recent:]


def _start_of_recent(messages: Sequence[Message]) -> int:
    starts = (at for at in reversed(range(len(messages))) if _starts_reply(messages, at))
    return next((at for number, at in enumerate(starts, 1) if number == _RECENT_REPLIES), 0)


def _starts_reply(messages: Sequence[Message], at: int) -> bool:
    return at > 0 and messages[at - 1].role != messages[at].role == "assistant"
