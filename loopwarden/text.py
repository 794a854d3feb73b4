"""Making text from users, models and tools safe to store, send and show."""

from __future__ import annotations

import re

from loopwarden.errors import UsageError

_SURROGATES = re.compile("[\ud800-\udfff]")
# Control codes other than tab and newline, and the overrides that reorder what a reader sees.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encodable(text: str) -> str:
    """`text` with lone surrogates, which UTF-8 cannot carry, replaced."""
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def storable(text: str) -> str:
    """`text` as a SQL column can hold it: encodable, and with no NUL, which PostgreSQL refuses."""
    return encodable(text).replace("\0", "\ufffd")


def printable(text: str) -> str:
    """`text` with terminal control codes spelt out, so that printing it only shows it."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def cut(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end, with the cut marked between."""
    if len(text) <= limit:
        return text
    head, tail = limit - limit // 3, limit // 3
    return f"{text[:head]}\n[... {len(text) - limit:,} characters cut ...]\n{text[len(text) - tail :]}"


def brief(text: str, limit: int = 80) -> str:
    """One printable line of at most `limit` characters."""
    line = printable(" ".join(text[: limit * 8].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def check_length(text: str, what: str, limit: int) -> None:
    if len(text) > limit:
        raise UsageError(f"{what} has {len(text):,} characters, and the limit is {limit:,}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
