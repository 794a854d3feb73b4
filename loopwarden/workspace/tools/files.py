"""The model's file tools. Every path is resolved, links and all, and then judged."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from loopwarden.masking import blanked
from loopwarden.models.profiles import known_secrets
from loopwarden.text import encodable
from loopwarden.tools import ToolError
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.store.layout import PARTIAL
from loopwarden.workspace.store.limits import MOST_FILES
from loopwarden.workspace.tools import paths
from loopwarden.workspace.tools.documents import LARGEST_FILE, Document
from loopwarden.workspace.tools.edits import nearest, refuse_placeholder
from loopwarden.workspace.tools.search import Query, excerpt

_LISTED = 500
_MATCHES = 100
_MOST_CONTEXT = 50
_SEARCH_SECONDS = 20
_NEAREST_LINES = 40
_REGEX = re.compile(r"\\[\w.(]|\.[*+]|\w\|\w|^\^|\$$")


class Files:
    """The docstrings of the public methods are what the model reads."""

    def __init__(self, copy: Callable[[], Copy], page: int) -> None:
        """Tools are declared before their run is opened, and there is a copy only from then."""
        self._copy, self._page = copy, page

    def list_files(self, path: str = ".") -> str:
        """List the files under a folder of the workspace. Ignored ones show only if `path` is ignored."""
        names = self._under(path)
        if len(names) > _LISTED:  # one level only, so that a big folder cannot crowd out the rest
            depth = len(Path(self._resolve(path)).parts) + 1
            tops = (_cut_to(name, depth) for name in names)
            names = list(dict.fromkeys(tops))
        more = [f"[and {len(names) - _LISTED:,} more]"] if len(names) > _LISTED else []
        return "\n".join(names[:_LISTED] + more) or "There are no files."

    def read_file(self, path: str, offset: int = 1, limit: int = 2000) -> str:
        """Read a text file: at most `limit` lines, from line number `offset`. Each line is shown after its
        number and a tab, which are not in the file."""
        with _explained(path):
            document = Document.read(self._readable(path), path)
        if not (lines := _shown(document)):
            return "[the file is empty]"
        first = max(offset, 1)
        if first > len(lines) or limit < 1:
            raise ToolError(f"{path} has lines 1 to {len(lines)}; ask for some of those", "invalid_arguments")
        page: list[str] = []
        caveat = document.caveat
        room = max(self._page - len(caveat), self._page // 2)
        for number, line in enumerate(lines[first - 1 : first - 1 + limit], first):
            room -= len(str(number)) + 1
            if page and len(line) >= room:
                break
            page.append(_numbered(number, line, room))
            room -= len(line) + 1
        if (last := first + len(page) - 1) < len(lines):
            page.append(f"[lines {first} to {last} of {len(lines)}; go on with offset={last + 1}]")
        return "\n".join([caveat, *page] if caveat else page)

    def search_files(self, query: str, path: str = ".", regex: bool = False, context: int = 0) -> str:
        """Find the lines that contain `query`: plain text, or with `regex` a regular expression. A lower-case
        query matches any case. `context` lines are shown before and after each. Ignored folders, such as
        node_modules, are searched only if `path` is in one."""
        if not 0 <= context <= _MOST_CONTEXT:
            raise ToolError(f"context is 0 to {_MOST_CONTEXT} lines", "invalid_arguments")
        wanted, room, deadline = Query(query, regex=regex), _MATCHES, time.monotonic() + _SEARCH_SECONDS
        found: list[str] = []
        for name in self._under(path):
            if time.monotonic() > deadline:
                found.append(f"[the search ran out of time at {name}; narrow the path]")
                break
            try:
                document = Document.read(self._readable(name), name)
            except (ToolError, OSError):
                continue
            lines = _shown(document)
            matches = list(islice(wanted.matches(lines), room + 1))
            found += excerpt(name, lines, dict(matches[:room]), context)
            if (room := room - len(matches)) < 0:
                found.append("[there are more; narrow the query or the path]")
                break
        hint = (
            " The query was taken as plain text; see `regex`." if not regex and _REGEX.search(query) else ""
        )
        return "\n".join(found).removeprefix("--\n") or f"No matches.{hint}"

    def write_file(self, path: str, content: str) -> str:
        """Create a text file, with any folders that it needs, or replace all that is in one."""
        with _explained(path):
            file = self._writable(path)
            old = Document.read(file, path) if file.exists() else Document()
            refuse_placeholder(old.text, content)
            _replace(file, old.replaced(0, len(old.text), content))
        return f"Wrote {path}."

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the one place in a text file that reads exactly `old` with `new`."""
        if not old:
            raise ToolError("old is empty; to make a file, use write_file", "invalid_arguments")
        with _explained(path):
            file = self._writable(path)
            document = Document.read(file, path)
            text = document.text
            pattern = re.compile(r"(?:\r\n|(?<!\r)\n|\r(?!\n))".join(map(re.escape, re.split(r"\r?\n", old))))
            if not (match := pattern.search(text)):
                raise ToolError(
                    f"{path} does not contain that text{_nearest_match(document, old)}", "no_match"
                )
            if again := pattern.search(text, match.start() + 1):
                first, second = (len(Document(text[: each.start() + 1]).lines) for each in (match, again))
                where = f"as at lines {first} and {second}"
                raise ToolError(f"{path} has that text more than once, {where}; include more", "ambiguous")
            refuse_placeholder(old, new)
            _replace(file, document.replaced(match.start(), match.end(), new))
        return f"Edited {path}."

    def _resolve(self, path: str) -> str:
        """The path from the workspace's top that this one leads to."""
        copy = self._copy()
        if "\0" in path:
            raise ToolError("a path cannot contain NUL", "invalid_arguments")
        if (name := paths.resolve(copy, path)) is None:
            raise ToolError(f"{path} is outside the workspace", "refused")
        if name and (copy.layout.private(name) or name == paths.resolve(copy, ".env")):
            raise ToolError(f"{path} is private: .git, secrets and the journal are off limits", "refused")
        return name

    def _readable(self, path: str) -> Path:
        return paths.locate(self._copy(), self._resolve(path))

    def _writable(self, path: str) -> Path:
        layout, name = self._copy().layout, self._resolve(path)
        as_given = layout.relative(Path(os.path.normpath(layout.root / path)))
        if any(each and layout.protected(each) for each in (name, as_given)):
            raise ToolError(f"{path} is protected, and may not be changed", "refused")
        if name and not (layout.is_work(name) or layout.kept(name)):
            raise ToolError(
                f"{path} is an ignored path, so a change to it would be no part of the work", "refused"
            )
        return self._copy().folder.path / name

    def _under(self, path: str) -> list[str]:
        copy = self._copy()
        with _explained(path):
            name = self._resolve(path)
            if not paths.locate(copy, name).is_dir():
                return [name]
        if name and (copy.layout.ignored(name, folder=True) or copy.layout.is_excluded(name)):
            return sorted(islice(paths.walk(copy, name), MOST_FILES))
        return sorted(each for each in copy.folder.scan().visible if not name or each.startswith(f"{name}/"))


def _cut_to(name: str, depth: int) -> str:
    """The file itself, or else the folder at this depth that it is in."""
    parts = name.split("/")
    return name if len(parts) <= depth else "/".join(parts[:depth]) + "/"


def _shown(document: Document) -> list[str]:
    """Its lines, without keys. They are blanked before any line is cut, which could split one."""
    return replace(document, text=encodable(blanked(document.text, known_secrets()))).lines


def _numbered(number: int, line: str, room: int) -> str:
    remark = f"[line cut, of {len(line):,} characters]" if len(line) > room else ""
    return f"{number}\t{line[:room]}{remark}"


def _nearest_match(document: Document, old: str) -> str:
    lines = _shown(document)
    if not (lines and (found := nearest(lines, Document(old).lines))):
        return "; read it and copy exactly"
    shown = "\n".join(_numbered(at + 1, lines[at], 300) for at in found[:_NEAREST_LINES])
    return f". Copy exactly, without the line numbers. The nearest match is:\n{shown}"


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = "not_found" if isinstance(error, FileNotFoundError) else "failed"
        raise ToolError(f"{path[:300]}: {error.strerror}", kind) from None


def _replace(file: Path, data: bytes) -> None:
    """Write it whole or not at all, keeping its mode and, where we may, its owner."""
    if len(data) > LARGEST_FILE:
        raise ToolError(f"that is {len(data):,} bytes; the limit is {LARGEST_FILE:,}", "too_large")
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{PARTIAL}-{secrets.token_hex(6)}")
    try:
        with draft.open("xb") as stream:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                facts = file.stat()
                draft.chmod(stat.S_IMODE(facts.st_mode))
                os.chown(draft, facts.st_uid, facts.st_gid)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
