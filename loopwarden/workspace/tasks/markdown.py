"""Reading a task list as people write it, and ticking one of its boxes.

The Markdown parser says which lines are code, comments and headings. Boxes and what belongs to them go by
indentation alone, since a person's `-[ ]` or two spaces under `1.` would not be a list to the parser.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from loopwarden.errors import UsageError
from loopwarden.log import log
from loopwarden.textfiles import read_stream
from loopwarden.workspace.wording import uncoloured

MOST_BYTES = 500_000
MOST_TASKS = 1_000

_MARGIN = re.compile(r"[\s>\u200b\ufeff]*")
_BULLET = r"(?:[-*+•◦▪‣·–—]|\(?(?:\d{1,9}|[a-z])[.)])"  # noqa: RUF001
_OUTLINE = r"\d{1,9}(?:\.\d{1,9})+\.?|\(?(?:[A-Z]|[ivx]{2,5}|[IVX]{2,5})[.)]"
_ITEM = re.compile(
    rf"(?:(?:{_BULLET}|{_OUTLINE})\s*\[(?P<mark>\s*\S?\s*)\]|\[(?P<bare>[\sxX])\](?!:))(?!\()\s*(?P<title>.*)"
)
_STRUCK_OUT = re.compile(r"~~(?:(?!~~).)+~~\W*")
_CHECK = re.compile(rf"(?:{_BULLET}\s+)?(\*\*|__|)check\s*(?:\1:|:\1)\s*(?P<command>.*)", re.I)
_IN_BACKTICKS = re.compile(r"(``|`)((?:(?!\1).)+)\1(\.|\s[^`]*)?")


@dataclass(frozen=True)
class Task:
    key: str
    """Its title, and on further lines what tells it from others that have that title."""
    title: str
    details: str = ""
    """What is indented under it."""
    check: str = ""
    section: str = ""
    """The headings and plain bullets that it stands under."""

    @property
    def request(self) -> tuple[str, str, str]:
        """What it asks for, wherever it stands."""
        return self.title, self.details, self.check


class Box(NamedTuple):
    task: Task
    line: int
    """Counted from 0."""
    is_open: bool


def load(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the task list {file}: {error.strerror}") from None


def boxes(data: bytes, name: str, *, warn: bool = False) -> list[Box]:
    """In the order of the file, without those that belong to another. `name` is for the messages."""
    if len(data) > MOST_BYTES:
        raise UsageError(f"{name} is too large for a task list: the limit is {MOST_BYTES:,} bytes")
    found = list((page := _Page(data, name)).boxes())
    if warn and page.strays:
        lines = ", ".join(str(line + 1) for line in page.strays[:20])
        log(logging.WARNING, "not_tasks", file=name, lines=lines, why="a task's line begins with `- [ ]`")
    if (count := sum(box.is_open for box in found)) > MOST_TASKS:
        raise UsageError(f"{name} has {count:,} open tasks, and the limit is {MOST_TASKS:,}")
    titles, seen = Counter(box.task.title for box in found), Counter[str]()
    for at, (task, _, _) in enumerate(found):
        if titles[task.title] > 1:
            seen[place := f"{task.title}\n{task.section}"] += 1
            found[at] = found[at]._replace(
                task=replace(task, key=f"{place}\n{seen[place]} of {titles[task.title]}")
            )
    return found


def marked(data: bytes, lines: list[int], mark: str) -> bytes:
    """The file with this mark in the boxes of these lines. Its encoding and line ends stay."""
    encoding: str = json.detect_encoding(data)
    if data.startswith(
        (codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
    ):  # or it is written in this machine's order
        encoding += "-be"
    parts = re.split(r"(\r\n|\r|\n)", data.decode(encoding))
    for line in lines:
        parts[2 * line] = re.sub(r"(?<!\x1b)\[.*?\]", f"[{mark}]", parts[2 * line], count=1)
    return "".join(parts).encode(encoding)


def all_of(commands: list[str]) -> str:
    """One command that passes if they all do. A comment or a here-document needs its line to end."""
    return " && ".join(f"( {each}\n)" if re.search("[#\n]", each) else f"( {each} )" for each in commands)


class _Line(NamedTuple):
    indent: int
    text: str
    margin: str = ""


class _Page:
    def __init__(self, data: bytes, name: str) -> None:
        from markdown_it import MarkdownIt

        text = uncoloured(read_stream(io.BytesIO(data), name))  # it may be pasted from a terminal
        self.strays: list[int] = []
        self._name, self._lines = name, list(map(_split, text.split("\n")))
        self._quoted: set[int] = set()
        """The lines of code blocks and comments."""
        self._fences: dict[int, str] = {}
        self._headings: dict[int, tuple[int, str]] = {}
        # A list is often indented as a whole, so indentation makes no code block.
        tokens = MarkdownIt().disable(["code", "inline"]).parse(text)
        unclosed = []
        for number, token in enumerate(tokens):
            first, end = token.map or (0, 0)
            if token.type == "fence":
                self._quoted.update(range(first, end))
                self._fences[first] = token.content.strip()
                is_closed = end > first + 1 and self._lines[end - 1].text.startswith(token.markup)
                unclosed += [] if is_closed else [first]
            elif token.type == "html_block" and token.content.lstrip().startswith("<!--"):
                self._quoted.update(range(first, end))
                unclosed += [] if "-->" in token.content else [first]
            elif token.type == "heading_open":
                self._headings[first] = int(token.tag[1]), tokens[number + 1].content
        hidden = (self._lines[at].text for at in self._quoted if unclosed and at > unclosed[0])
        if any(_ITEM.fullmatch(text) or _CHECK.fullmatch(text) for text in hidden):
            raise UsageError(
                f"{name}, line {unclosed[0] + 1}: this code block or comment has no end, and hides tasks or "
                "checks; close it, and indent all its lines as far as its first"
            )

    def boxes(self) -> Iterator[Box]:
        headings: list[tuple[int, str]] = []
        bullets: list[_Line] = []
        at = 0
        while at < len(self._lines):
            line, end = self._lines[at], at + 1
            bullets = [each for each in bullets if each.indent < line.indent or not line.text]
            if item := self._item(at):
                end, is_open = self._end(at), not (item["mark"] or item["bare"] or "").strip()
                is_open = is_open and not _STRUCK_OUT.fullmatch(item["title"])
                title, details, check = self._parts(item["title"], at, end, is_open)
                section = " > ".join([*(text for _, text in headings), *(each.text for each in bullets)])
                if title:
                    yield Box(Task(title, title, details, check, section), at, is_open)
            elif heading := self._headings.get(at):
                headings = [*(each for each in headings if each[0] < heading[0]), heading]
            elif at not in self._quoted and (bullet := re.match(rf"{_BULLET}\s+(.+)", line.text)):
                bullets.append(_Line(line.indent, bullet[1]))
            if not item and at not in self._quoted and "[ ]" in re.sub("`.*?`", "", line.text):
                self.strays.append(at)
            at = end

    def _item(self, at: int) -> re.Match[str] | None:
        return None if at in self._quoted else _ITEM.fullmatch(self._lines[at].text)

    def _end(self, item: int) -> int:
        """The first line that does not belong to this item."""
        at = item + 1
        while at < len(self._lines):
            indent, text, _ = self._lines[at]
            inside_a_block = at in self._quoted and at - 1 in self._quoted and at not in self._fences
            under = indent - self._lines[item].indent > (1 if self._item(at) else 0)  # " 9." is beside "10."
            if text and not (under or inside_a_block or self._runs_on(at)):
                break
            at += 1
        return at

    def _runs_on(self, at: int) -> bool:
        """Whether it goes on from the line above, as a wrapped sentence does."""
        starts_a_block = re.match(rf"{_BULLET}\s|[#<|]|[-*_=]{{3}}", self._lines[at].text) or self._item(at)
        return bool(self._lines[at - 1].text) and not (
            starts_a_block or at in self._quoted or at in self._headings
        )

    def _parts(self, title: str, item: int, end: int, is_open: bool) -> tuple[str, str, str]:
        """The title, the details and the check."""
        details, checks, quotes = [], [], self._lines[item].margin.count(">")
        for at in range(item + 1, end):
            _, text, margin = self._lines[at]
            if at not in self._quoted and (check := _CHECK.fullmatch(text)):
                with contextlib.suppress(*(() if is_open else [UsageError])):
                    checks.append(self._command(check["command"], at, end))
            else:  # any further `>` is the task's own, as in `>>> parse("")`
                details.append(margin.replace(">", " ", quotes) + text)
        said = textwrap.dedent("\n".join(details)).strip()
        if not title:
            title, _, said = said.partition("\n")
        check_all = checks[0] if len(checks) == 1 else all_of(checks)
        return " ".join(title.split()), said, check_all

    def _command(self, text: str, at: int, end: int) -> str:
        if quoted := _IN_BACKTICKS.fullmatch(text):
            return quoted[2].strip()
        if text.startswith("`"):  # the shell would run the output of what is in the backticks
            raise UsageError(
                f"{self._name}, line {at + 1}: give each `check:` one command, in one pair of backticks"
            )
        following = next((each for each in range(at + 1, end) if self._lines[each].text), 0)
        if command := text or self._fences.get(following):
            return command
        raise UsageError(f"{self._name}, line {at + 1}: `check:` has no command; put one after it")


def _split(line: str) -> _Line:
    margin = _MARGIN.match(line)
    assert margin
    return _Line(len(margin[0].expandtabs(4)), line[margin.end() :].rstrip(), margin[0])
