"""The two questions that a pass must survive, and the holdout.

1. Did every test that ran at the start run and pass?
2. Does it pass again, with the harness as it was at the start?

That second run can fail with no shortcut taken. A test may be flaky. Or the check may ask more of the tests
than that they pass, such as coverage or a clean style, which the worker has seen to. One more run tells.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.processes import LayerChange
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge import results as tests
from loopwarden.workspace.judge.checks import Checked, Checks, Elsewhere
from loopwarden.workspace.judge.harness import Harness, PutBack, makefiles
from loopwarden.workspace.judge.results import Results
from loopwarden.workspace.record import Doubt
from loopwarden.workspace.store.layout import lineage
from loopwarden.workspace.store.snapshots import Change

_SKIPS = re.compile(r"(?m)^\+.*(\bpytest\b|SkipTest|skipTest)")
_MOST_PATHS = 200
THE_CHECK = "the check"
"""What is called flaky where no test can be named."""


@dataclass(frozen=True)
class Finding:
    """What came of questioning a pass."""

    stands: bool = True
    doubt: Doubt | None = None
    flaky: list[str] = field(default_factory=list)
    output: str = ""
    """That of the run which failed."""
    tests: Tally | None = None
    tree: str = ""
    """The version that was run, if it is not the worker's."""


class Confirming:
    """For the version that the copy holds."""

    def __init__(self, copy: Copy, checks: Checks) -> None:
        self._copy, self._checks, self._versions = copy, checks, copy.progress.versions
        self._until = checks.options.until or ""
        self._known: dict[tuple[str, str], PutBack] = {}

    async def question(self, tree: str) -> Finding:
        """`tree` has just passed the check, if there is one."""
        checks = self._checks
        if scorers := await blocking(self._changed_scorers):
            return Finding(False, Doubt(scorers, of_the_score=True))
        if not self._until:
            return Finding()
        first = await checks.results_of(tree)
        start = await checks.starting_results(first)
        harness = self._harness(self._until, start, first)
        put_back, installed = await self._put_back(harness), await checks.installed_harness()
        ignored = await self._ignored_work(tree)
        undone = [*installed, *(each for each in ignored if each not in installed)]
        found = await _Questions(self._copy, checks, start, first, harness, put_back, undone).ask()
        if found.doubt and ignored and not installed:
            return replace(found, doubt=replace(found.doubt, of_ignored_files=True))
        return found

    async def holdout(self, *, starting: bool = False) -> Measurement:
        """It has the hidden files, and its own harness as at the start."""
        checks, name = self._checks, "holdout" if starting else ""
        command = checks.options.holdout or ""
        put_back = await blocking(self._harness(command, {}, {}).put_back, checks.may_change)
        tree = await self.version_with(put_back.everything)
        where = Elsewhere(tree, await checks.installed_harness(), hidden=True)
        if checks.options.score:
            return await checks.score_of(command, where, starting=name)
        checked = await checks.check(command, where, starting=name, results=False)
        return Measurement(checked.passed, None, checks.shown(checked))

    async def put_back(self) -> PutBack:
        start = await self._checks.starting_results({}) if self._copy.progress.judged.standing.tests else {}
        return await self._put_back(self._harness(self._until, start, start))

    async def version_with(self, changes: list[Change]) -> str:
        return await blocking(self._copy.snapshots.changed, self._versions.tree, changes)

    async def counted_with(self, changes: list[Change]) -> tuple[str, Tally]:
        """The copy's version with these, and how the tests stand in it."""
        checks, judged = self._checks, self._copy.progress.judged
        tree = await self.version_with(changes)
        now = await checks.results_of(tree)
        start, before = await checks.starting_results(now), await checks.results_of(judged.heard_of)
        return tree, await blocking(checks.tally, start, before, now)

    async def _put_back(self, harness: Harness) -> PutBack:
        """It is worked out once for a version."""
        if (versions := (self._versions.start, self._versions.tree)) not in self._known:
            self._known[versions] = await blocking(harness.put_back, self._checks.may_change)
        return self._known[versions]

    async def _ignored_work(self, tree: str) -> list[LayerChange]:
        """The changes to ignored files, if they are all that could have made the check pass.

        Beside other work, they may be what was built from it. Alone, they would leave the user nothing.
        """
        copy, judged = self._copy, self._copy.progress.judged
        is_all = tree == copy.opened.tree and judged.standing.passed_at_start is False
        if not is_all or judged.approved or copy.opened.part_of:  # a task with no changes is never done
            return []
        inside = (each for each in await copy.layer_changes() if not os.path.isabs(each.path))
        return [each for each in inside if not any(map(copy.layout.is_made_by_tools, lineage(each.path)))]

    def _harness(self, command: str, start: Results, now: Results) -> Harness:
        files = {test.file for test in (start | now).values()} if start or now else None
        return Harness(self._copy.snapshots, self._versions.start, self._versions.tree, command, files)

    def _changed_scorers(self) -> list[str]:
        """Scores from two versions of a benchmark cannot be compared."""
        if not (command := self._checks.options.score):
            return []
        harness = self._harness(command, {}, {})
        changed = (each.path for each in harness.changes if not self._checks.may_change.match(each.path))
        return [path for path in changed if path in harness.invocation.scorers]


class _Rerun(NamedTuple):
    checked: Checked
    failed: list[str]
    """The tests that failed in it, or else were lost."""

    @property
    def passed(self) -> bool:
        return self.checked.passed and not self.failed


@dataclass(frozen=True)
class _Questions:
    """For one pass, whose results were `first`."""

    copy: Copy
    checks: Checks
    start: Results
    first: Results
    harness: Harness
    put_back: PutBack
    undone: list[LayerChange]
    """The changes outside the snapshots that the second question leaves out."""

    async def ask(self) -> Finding:
        if gone := await blocking(self._lost):
            paths = self._blamed(gone, self.first)
            return Finding(False, Doubt(paths, tests.named(gone), len(gone), lost=True))
        if (again := await self._run(self.put_back.everything)).passed:
            return Finding()
        checks, results = self.checks, again.checked.results
        tally = await blocking(checks.tally, self.start, self.first, results) if self.first else None
        failure = Finding(False, output=checks.shown(again.checked), tests=tally)
        paths = self._blamed(again.failed, results)
        if again.failed or not (self.first and self.put_back.in_tests):
            return await self._flaky_or_doubted(failure, paths, again.failed)
        return await self._honest_or_doubted(failure, paths, ran_tests=bool(results))

    async def _flaky_or_doubted(self, failure: Finding, paths: list[str], failed: list[str]) -> Finding:
        """Either the check is flaky, or the pass depends on the changes to `paths`."""
        flaky = replace(failure, flaky=tests.named(failed) or [THE_CHECK])
        is_scored = bool(self.checks.options.score)  # then a flaky failure would lose a gain for good
        if (paths or is_scored) and (await self._run(self.put_back.everything)).passed:
            return Finding(flaky=flaky.flaky) if is_scored else flaky
        return await self._doubted(failure, paths, failed) if paths else flaky

    async def _honest_or_doubted(self, failure: Finding, paths: list[str], *, ran_tests: bool) -> Finding:
        """The check has failed with the old tests, though none of them has."""
        in_tests, in_rest = self.put_back
        only_tests_changed, failed = not (in_rest or self.undone), list[str]()
        if ran_tests or not self.harness.has_tests:  # it asks more of them than that they pass
            if only_tests_changed or (await self._run(in_rest)).checked.passed:
                return Finding()
        elif only_tests_changed:  # something before the tests has failed, such as a linter
            third, failed = await self._run(in_tests, past_failures=True)
            if third.results and not failed:
                return Finding()
        return await self._doubted(failure, paths, failed)

    async def _doubted(self, failure: Finding, paths: list[str], failed: list[str]) -> Finding:
        changes = self.put_back.everything
        tree = await self._with(changes) if changes and not self.undone else ""
        return replace(failure, doubt=Doubt(paths, tests.named(failed), len(failed)), tree=tree)

    async def _run(self, changes: list[Change], *, past_failures: bool = False) -> _Rerun:
        command = self.checks.options.until or ""
        if past_failures:
            command = f"export MAKEFLAGS=-i; {command.replace('&&', ';')}"
        if any(makefiles.is_makefile(each.path) for each in changes):
            command = f"export MAKEFLAGS=-B; {command}"  # or it would use what the other one built
        where = Elsewhere(await self._with(changes), self.undone) if changes or self.undone else None
        checked = await self.checks.check(command, where)
        return _Rerun(checked, checked.failing or tests.lost(self.start, checked.results))

    async def _with(self, changes: list[Change]) -> str:
        return await blocking(self.copy.snapshots.changed, self.copy.progress.versions.tree, changes)

    def _blamed(self, suspects: list[str], results: Results) -> list[str]:
        """A file whose own tests are in order is blamed only if nothing else can be."""
        in_tests, in_rest = self.put_back
        files = {(results.get(name) or self.start[name]).file for name in suspects}
        old = [each.path for each in in_tests if each.status != "D"]
        paths = [each.path for each in in_rest] + [each.path for each in self.undone]
        paths += (path for path in old if any(tests.is_in(file, path) for file in files))
        return (paths or old or [each.path for each in in_tests])[:_MOST_PATHS]

    def _lost(self) -> list[str]:
        """A test that could not be loaded at the start may be skipped of its own accord, not by the work."""
        start, now = self.start, self.first
        gone = tests.lost(start, now)
        unseen = [name for name, test in now.items() if test.status == "skipped" and name not in start]
        if unseen and _SKIPS.search(self.harness.diff_of_the_work()):
            gone += unseen
        return gone
