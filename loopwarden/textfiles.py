"""Reading the text files that people write, as any editor or shell saves them."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import BinaryIO

from loopwarden.errors import UsageError

LARGEST = 4_000_000
"""Bytes in one file."""


def locate(file: str | os.PathLike[str], folder: Path) -> Path:
    """A relative path is from the working folder, or from `folder` if the file is only there."""
    path = Path(file).expanduser()
    return (folder / path if not os.path.exists(path) and os.path.exists(folder / path) else path).resolve()


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    """UTF-8, -16 or -32, told apart as in JSON. Every kind of line end becomes a newline."""
    data = stream.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise UsageError(f"{name} is too large: the limit is {LARGEST:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:  # a guess at the code page would change words silently
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{name} is not text, as it has NUL bytes; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
