"""Patterns in the syntax of `.gitignore`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

_MANY = 5


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        """Like git, it passes over a line that is no pattern."""
        self._lines = list(filter(is_pattern, lines))
        self._plain = GitIgnoreSpec.from_lines(self._lines, backend="simple")

    def __bool__(self) -> bool:
        return bool(self._lines)

    def verdict(self, path: str) -> bool | None:
        """True if the deciding pattern matches, False if that one is an exception, and None with none."""
        if not self._lines:
            return None
        # RE2 tries all patterns at once. But it reads bytes as UTF-8, which a file's name need not be.
        return (self._fast if path.isascii() else self._plain).check_file(path).include

    def match(self, path: str) -> bool:
        return bool(self.verdict(path))

    @cached_property
    def _fast(self) -> GitIgnoreSpec:
        if len(self._lines) < _MANY or not all(
            re.fullmatch(r"[\w ./*?!@#$~+-]+", each) for each in self._lines
        ):
            return self._plain
        return GitIgnoreSpec.from_lines(self._lines, backend="re2")


def is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line], backend="simple")
    except (ValueError, re.error):
        return False
    return True


def read_ignore_file(base: Path, file: Path) -> tuple[str, list[str]]:
    try:
        lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
    except OSError:
        lines = []
    return os.path.join(base, ""), [line for line in lines if line.strip() and not line.startswith("#")]


def is_ignored(files: list[tuple[str, Patterns]], path: str) -> bool:
    """`files` gives each ignore file's absolute folder and patterns, the weakest first."""
    for base, patterns in reversed(files):
        if path.startswith(base) and (verdict := patterns.verdict(path[len(base) :])) is not None:
            return verdict
    return False
