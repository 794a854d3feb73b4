"""Patterns in the syntax of `.gitignore`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        """Like git, it passes over a line that is no pattern."""
        self._lines = list(filter(is_pattern, lines))
        # The other backends fail on a file name that is not UTF-8.
        self._spec = GitIgnoreSpec.from_lines(self._lines, backend="simple")

    def __bool__(self) -> bool:
        return bool(self._lines)

    def verdict(self, path: str) -> bool | None:
        """True if the deciding pattern matches, False if that one is an exception, and None with none."""
        if not self._lines or (path.isascii() and path.isprintable() and not self._may_match(path.encode())):
            return None
        return self._spec.check_file(path).include

    def match(self, path: str) -> bool:
        return bool(self.verdict(path))

    def may_match_any(self, paths: list[str]) -> bool:
        """If not, no pattern matches any of them. That is much quicker to find out for many at once."""
        lines = "\n".join(paths)
        return bool(self._lines) and (not lines.isascii() or bool(self._may_match(lines.encode())))

    @cached_property
    def _may_match(self) -> Callable[[bytes], object]:
        """Most paths match no pattern, which RE2 finds out in one pass."""
        import re2

        options = re2.Options()
        options.never_capture, options.log_errors = True, False
        each = (f"(?:{pattern.regex.pattern})" for pattern in self._spec.patterns if pattern.regex)
        with contextlib.suppress(re2.error):
            search: Callable[[bytes], object] = re2.compile(f"(?m){'|'.join(each)}".encode(), options).search
            return search
        return bool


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
