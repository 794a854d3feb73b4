"""A project's instructions for agents: `AGENTS.md` or `CLAUDE.md`, and the files that they import."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from loopwarden.log import log
from loopwarden.text import encodable
from loopwarden.tools import ToolError
from loopwarden.workspace.copies.outer import outer_top
from loopwarden.workspace.store.layout import is_never_shown
from loopwarden.workspace.tools.documents import Document

NAMES = ("AGENTS.md", "CLAUDE.md")
"""Of those in one folder, the first counts."""
_LONGEST = 40_000
_CODE = re.compile(r"^ *(```|~~~).*?^ *\1|`[^`\n]*`", re.M | re.S)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |\S)+?\.md)(?!\w|[./-]\w)", re.I)


def imports(text: str) -> list[str]:
    """The Markdown files that it names as `@path`, outside code. A path is from the text's own folder."""
    found = _IMPORT.findall(_CODE.sub("", text))
    return [os.path.expanduser(path.replace("\\ ", " ")) for path in found if "\0" not in path]


def folders(root: Path) -> list[Path]:
    """Those whose instructions apply to a project, from the top of its repository down."""
    top = outer_top(root) or root
    return [folder for folder in (*reversed(root.parents), root) if folder.is_relative_to(top)]


def project_instructions(root: Path) -> str:
    way, seen = folders(root), set[Path]()
    parts: list[str] = []
    room = _LONGEST
    for folder in reversed(way):  # the nearest have the first claim on the room
        found = next(filter(None, (list(with_imports(folder / name, way[0], seen)) for name in NAMES)), [])
        own = []
        for file, text in found:
            name = os.path.relpath(file, root)
            if len(text) > room:
                log(logging.WARNING, "instructions_cut", file=name, characters=len(text), limit=_LONGEST)
                text = f"{text[:room]}\n[It goes on. Read the rest in {name}.]"
            own.append(f"The project's instructions, from {name}:\n{text}")
            room = max(room - len(own[-1]), 0)
        parts = own + parts
    return "\n\n".join(parts)


def with_imports(file: Path, top: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Each file with its text. `seen` gains their real paths, and those that it has are passed over."""
    ahead = [file]
    while ahead:
        file = ahead.pop()
        if os.path.isfile(file) and (real := file.resolve()) not in seen:
            seen.add(real)
            if text := _text(file, real, top):
                yield file, text
                ahead += (Path(os.path.normpath(real.parent / path)) for path in reversed(imports(text)))


def _text(file: Path, real: Path, top: Path) -> str:
    try:
        is_fit = real.is_relative_to(top) and real.suffix.lower() == ".md"
        if not is_fit or is_never_shown(str(real.relative_to(top))):
            raise OSError("it is private, or does not lead to a Markdown file in the repository")
        return encodable(Document.read(real, file.name).text.strip())
    except (ToolError, OSError) as error:
        log(logging.WARNING, "instructions_not_read", file=str(file), why=str(error))
        return ""
