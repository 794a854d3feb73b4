"""A text file, read as UTF-8 so that it can be changed and the rest of its bytes left alone."""

from __future__ import annotations

import re
import stat
from dataclasses import dataclass
from pathlib import Path

from loopwarden.text import encodable
from loopwarden.tools import ToolError

LARGEST_FILE = 10 * 1024**2


@dataclass(frozen=True, slots=True)
class Document:
    text: str = ""
    """Each byte that is not UTF-8 is a lone surrogate here, and is written back as it was."""
    mark: str = ""
    """The byte-order mark, if the file has one."""

    @classmethod
    def read(cls, file: Path, name: str) -> Document:
        facts = file.stat()
        if not stat.S_ISREG(facts.st_mode):
            raise ToolError(f"{name} is {'a folder' if file.is_dir() else 'no ordinary file'}", "not_a_file")
        if facts.st_size > LARGEST_FILE:
            raise ToolError(f"{name} has {facts.st_size:,} bytes; the limit is {LARGEST_FILE:,}", "too_large")
        text = file.read_bytes().decode(errors="surrogateescape")
        if "\0" in text:
            raise ToolError(f"{name} is binary or UTF-16, with {facts.st_size:,} bytes", "binary")
        return cls(text.removeprefix("\ufeff"), "\ufeff" if text.startswith("\ufeff") else "")

    @property
    def caveat(self) -> str:
        """What the model must know if some of the file cannot be shown."""
        if encodable(self.text) == self.text:
            return ""
        return (
            "[This file has bytes that are not valid UTF-8, each shown as \ufffd. "
            "edit_file keeps those around an edit, and writes new text as UTF-8.]"
        )

    @property
    def lines(self) -> list[str]:
        return re.split(r"\r\n|\n|\r", re.sub(r"(\r\n|\n|\r)\Z", "", self.text)) if self.text else []

    def replaced(self, start: int, end: int, new: str) -> bytes:
        """The file with `new` for `text[start:end]`."""
        if "\ufffd" in new and Document(self.text[start:end]).caveat:
            raise ToolError("that would lose the bytes shown as \ufffd; edit around them", "encoding")
        text = self.mark + self.text[:start] + self._with_line_ends(encodable(new)) + self.text[end:]
        return text.encode(errors="surrogateescape")

    def _with_line_ends(self, text: str) -> str:
        """`text` with the line end that this file mostly uses."""
        crlf = self.text.count("\r\n")
        counts = {"\n": self.text.count("\n") - crlf, "\r\n": crlf, "\r": self.text.count("\r") - crlf}
        end = max(counts, key=counts.__getitem__)
        return re.sub(r"\r?\n", end, text) if counts[end] else text
