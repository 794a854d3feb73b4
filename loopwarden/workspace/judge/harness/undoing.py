"""Putting the harness back as it was at the start.

Putting back too much does no harm unless the pass depends on it. So the rules name the harness widely, and
spare only what honest work needs: new fixtures and data, dependencies, and the steps of a build.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import NamedTuple

from loopwarden.workspace.judge.harness import makefiles, mixed_files
from loopwarden.workspace.judge.harness.invocation import Invocation
from loopwarden.workspace.judge.harness.kinds import (
    A_RUNNER,
    CODE,
    DATA,
    EXPECTED,
    HELPERS,
    SETTINGS,
    TESTS,
    is_of_the_tests,
)
from loopwarden.workspace.judge.results import is_in
from loopwarden.workspace.store.patterns import Patterns
from loopwarden.workspace.store.snapshots import EMPTY, FILE_MODES, Change, Snapshots


class PutBack(NamedTuple):
    """The changes that undo the worker's to the harness."""

    in_tests: list[Change]
    """Those to tests whose results we get."""
    in_rest: list[Change]

    @property
    def everything(self) -> list[Change]:
        return [*self.in_tests, *self.in_rest]

    @property
    def but_for_new_tests(self) -> list[Change]:
        """These leave new files of tests as they are."""
        return [*self.in_rest, *(each for each in self.in_tests if each.status != "D")]


class Harness:
    def __init__(
        self, snapshots: Snapshots, start: str, tree: str, command: str, test_files: Collection[str] | None
    ) -> None:
        """`test_files` are those that the runner has named. They are None if it gave no results."""
        self._snapshots, self._start, self._command = snapshots, start, command
        self._test_files, self._has_results = test_files or (), test_files is not None
        self.changes = snapshots.changes(start, tree)

    @cached_property
    def invocation(self) -> Invocation:
        return Invocation(self._command, self._files, self._starting_text)

    @cached_property
    def has_tests(self) -> bool:
        """Whether the project had any at the start."""
        return any(map(TESTS.match, self._files)) or any(map(self._is_reported, self._files))

    def put_back(self, spared: Patterns) -> PutBack:
        tests, rest = list[Change](), list[Change]()
        for change in self.changes:
            if spared.match(change.path) or (undoing := self._undoing(change)) is None:
                continue
            path = change.path
            is_read = self._is_reported(path) or path.endswith((".rs", "_test.go"))
            is_new = change.status == "A" and TESTS.match(path)
            (tests if is_new or (is_read and path not in self.invocation.scripts) else rest).append(undoing)
        return PutBack(tests, rest)

    def diff_of_the_work(self) -> str:
        """That of the files which hold no tests."""
        tests = {each.path for each in self.changes if is_of_the_tests(each.path)}
        work = self._snapshots.changed(self._start, [each for each in self.changes if each.path not in tests])
        return self._snapshots.diff(self._start, work)

    def _undoing(self, change: Change) -> Change | None:
        """The change that takes back this one, or its part in the check. None if it is all honest work."""
        path, is_new = change.path, change.status == "A"
        name, invocation = posixpath.basename(path), self.invocation
        whole = Change(
            path, "D" if is_new else "M", change.old_mode, change.old_blob, change.mode, change.blob
        )
        if path in invocation.scripts:
            return whole
        if is_new and self._has_results and not self.has_tests:  # the tests, and their set-up, are the work
            return None
        if makefiles.is_makefile(name) or name in mixed_files.MANIFESTS:
            return self._manifest(change, whole)
        if SETTINGS.match(path) or (is_new and A_RUNNER.match(path.removeprefix("src/"))):
            return whole
        if not CODE.search(path) and not self._is_reported(path):
            return self._data(change, whole)
        if not self._runs_tests:
            return None
        if TESTS.match(path):
            return whole if is_new or not self._is_only_named_like_a_test(path) else None
        if HELPERS.match(path) or self._sets_up_the_runner(path):
            return self._helper(change, whole)
        if not (self._is_reported(path) or path.endswith(".rs")) or is_new:
            return None
        splice = mixed_files.splicer(path, self._starting_text(path))
        if splice and change.status == "M":
            return self._spliced(change, whole, splice)
        return None if splice else whole

    def _data(self, change: Change, whole: Change) -> Change | None:
        path, invocation = change.path, self.invocation
        folder, name = posixpath.split(path)
        is_compared = path in invocation.named and EXPECTED.search(path)  # as by `diff out expected`
        if change.status == "A" or not (self._runs_tests or invocation.scripts or is_compared):
            return None
        if HELPERS.match(path) or TESTS.match(path):
            return whole
        if EXPECTED.search(path):
            return None if self._is_used_by_the_work(name, path) else whole
        if not (self._runs_tests and DATA.search(path)):
            return None
        users = self._users(name, path) or self._users(posixpath.basename(folder), path)
        is_a_doctest = name.endswith(".md") and any(each.endswith(".rs") for each in users)
        is_for_tests = not name.endswith(".md") and bool(users) and all(map(is_of_the_tests, users))
        return whole if is_a_doctest or is_for_tests else None

    def _manifest(self, change: Change, whole: Change) -> Change | None:
        folder, name = posixpath.split(change.path)
        if change.status == "D":
            return whole
        if name in makefiles.NAMES and change.status == "A":  # it matters only if make prefers it to another
            has_another = any(posixpath.join(folder, each) in self._files for each in makefiles.NAMES)
            return whole if has_another else None
        if makefiles.is_makefile(name):
            if change.status == "A":
                return None
            added = [each.path for each in self.changes if each.status == "A"]
            return None if makefiles.checks_the_same(*self._texts(change), added) else whole
        if change.status == "A" and name in ("package.json", "Cargo.toml"):
            return None
        return self._spliced(change, whole, lambda old, new: mixed_files.manifest(name, old, new))

    def _helper(self, change: Change, whole: Change) -> Change | None:
        path, name = change.path, posixpath.basename(change.path)
        if name in ("conftest.py", "__init__.py") or (name.endswith(".py") and change.status == "M"):
            if change.status == "D":
                return whole
            return self._spliced(
                change, whole, partial(mixed_files.python_helpers, is_awaited=self._is_awaited)
            )
        if change.status != "A" or "__mocks__/" in path:
            return whole
        shadows = CODE.search(name) and any(
            posixpath.basename(each) == name or f"/{name.partition('.')[0]}/__init__.py" in f"/{each}"
            for each in self._files
        )
        return whole if shadows else None

    def _spliced(self, change: Change, whole: Change, splice: Callable[[str, str], str]) -> Change | None:
        if change.mode not in FILE_MODES:
            return whole
        old, new = self._texts(change)
        try:
            text = splice(old, new)
        except (ValueError, SyntaxError, AttributeError, RecursionError):  # it cannot be parsed
            return whole
        if text.strip() == new.strip():
            return None
        return whole._replace(status="M", mode=change.mode, blob=self._snapshots.store(text))

    @cached_property
    def _files(self) -> set[str]:
        return self._snapshots.paths(EMPTY, self._start)

    @cached_property
    def _runs_tests(self) -> bool:
        return self._has_results or self.invocation.runs_tests

    def _is_reported(self, path: str) -> bool:
        if path in self.invocation.doctests:
            return True
        return path in self._test_files or (
            posixpath.basename(path) in self._test_names
            and any(is_in(file, path) for file in self._test_files)
        )

    @cached_property
    def _test_names(self) -> set[str]:
        return set(map(posixpath.basename, self._test_files))

    def _is_only_named_like_a_test(self, path: str) -> bool:
        """Such as a `test_rig.py` that the work itself uses."""
        if self._is_reported(path) or HELPERS.match(path) or not path.endswith(".py"):
            return False
        return self._is_used_by_the_work(posixpath.basename(path).removesuffix(".py"), path)

    def _is_awaited(self, name: str) -> bool:
        """Whether a starting test names this, though no part of the project defined it."""
        search = self._snapshots.search
        return any(map(TESTS.match, search(self._start, name))) and not search(self._start, f"def {name}")

    def _users(self, word: str, path: str) -> list[str]:
        """The code, other than `path`, that has this word in it."""
        found = self._snapshots.search(self._start, word) if word else ()
        return [each for each in found if CODE.search(each) and each != path]

    def _is_used_by_the_work(self, word: str, path: str) -> bool:
        users = set(self._users(word, path)) - self.invocation.scripts
        return not all(map(is_of_the_tests, users))

    def _sets_up_the_runner(self, path: str) -> bool:
        """As Jest's `setupFiles` do."""
        if "setup" not in path.lower() or path.endswith(".py"):
            return False
        naming = self._snapshots.search(self._start, posixpath.basename(path).partition(".")[0])
        return any(re.search(r"setupFiles|globalSetup", self._starting_text(each)) for each in naming)

    def _starting_text(self, path: str) -> str:
        return self._snapshots.text(f"{self._start}:{path}") if path in self._files else ""

    def _texts(self, change: Change) -> tuple[str, str]:
        return self._starting_text(change.path), self._snapshots.text(change.blob)
