"""The two questions that a pass must survive, and the holdout.

1. Did every test that ran at the start run and pass?
2. Does it pass again, with the harness as it was at the start?

That second run can fail with no shortcut taken. A test may be flaky. Or the check may ask more of the tests
than that they pass, such as coverage or a clean style, which the worker has seen to. One more run tells.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge import results as tests
from loopwarden.workspace.judge.checks import Checked, Checks, Elsewhere
from loopwarden.workspace.judge.harness import Harness, makefiles
from loopwarden.workspace.judge.results import Results
from loopwarden.workspace.record import Doubt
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
        in_tests, in_rest = await blocking(harness.put_back, checks.may_change)
        installed = await checks.installed_harness()

        def blamed(suspects: list[str], results: Results) -> list[str]:
            """A file whose own tests are in order is blamed only if nothing else can be."""
            files = {(results.get(name) or start[name]).file for name in suspects}
            old = [each.path for each in in_tests if each.status != "D"]
            paths = [each.path for each in in_rest] + [each.path for each in installed]
            paths += (path for path in old if any(tests.is_in(file, path) for file in files))
            return (paths or old or [each.path for each in in_tests])[:_MOST_PATHS]

        if gone := await blocking(self._lost, harness, start, first):
            return Finding(False, Doubt(blamed(gone, first), tests.named(gone), len(gone), lost=True))

        async def run(changes: list[Change], command: str = self._until) -> tuple[Checked, list[str]]:
            """Returns the run, and the tests that failed or were lost in it."""
            version = await blocking(self._copy.snapshots.changed, self._versions.tree, changes)
            if any(makefiles.is_makefile(each.path) for each in changes):
                command = f"export MAKEFLAGS=-B; {command}"  # or it would use what the other one built
            checked = await checks.check(
                command, Elsewhere(version, installed) if changes or installed else None
            )
            return checked, checked.failing or tests.lost(start, checked.results)

        again, failed = await run(everything := [*in_tests, *in_rest])
        if again.passed and not failed:
            return Finding()
        tally = await blocking(checks.tally, start, first, again.results) if first else None
        flaky = Finding(False, None, tests.named(failed) or [THE_CHECK], checks.shown(again), tally)
        paths = blamed(failed, again.results)
        if failed or not (first and in_tests):  # either it is flaky, or the pass depends on the changes
            if not (paths or checks.options.score):
                return flaky
            third, failed_again = await run(everything)
            if third.passed and not failed_again:  # an optimiser would lose its gain for good
                return Finding(flaky=flaky.flaky) if checks.options.score else flaky
            if not paths:
                return flaky
        elif again.results or not harness.has_tests:  # the old tests pass, but the check asks more of them
            if not (in_rest or installed) or (await run(in_rest))[0].passed:
                return Finding()
        elif not (in_rest or installed):  # something before the tests has failed, such as a linter
            third, failed = await run(in_tests, f"export MAKEFLAGS=-i; {self._until.replace('&&', ';')}")
            if third.results and not failed:
                return Finding()
        put_back = await blocking(self._copy.snapshots.changed, self._versions.tree, everything)
        doubt = Doubt(paths, tests.named(failed), len(failed))
        return Finding(
            False, doubt, [], flaky.output, tally, put_back if everything and not installed else ""
        )

    async def holdout(self, *, starting: bool = False) -> Measurement:
        """It has the hidden files, and its own harness as at the start."""
        checks, name = self._checks, "holdout" if starting else ""
        command = checks.options.holdout or ""
        in_tests, in_rest = await blocking(self._harness(command, {}, {}).put_back, checks.may_change)
        tree = await blocking(self._copy.snapshots.changed, self._versions.tree, [*in_tests, *in_rest])
        where = Elsewhere(tree, await checks.installed_harness(), hidden=True)
        if checks.options.score:
            return await checks.score_of(command, where, starting=name)
        checked = await checks.check(command, where, starting=name, results=False)
        return Measurement(checked.passed, None, checks.shown(checked))

    async def undoing(self) -> list[Change]:
        """What would put the harness back, and leave new files of tests as they are."""
        start = await self._checks.starting_results({}) if self._copy.progress.judged.standing.tests else {}
        harness = self._harness(self._until, start, start)
        in_tests, in_rest = await blocking(harness.put_back, self._checks.may_change)
        return [*in_rest, *(each for each in in_tests if each.status != "D")]

    async def with_changes(self, changes: list[Change]) -> tuple[str, Tally]:
        """The copy's version with these, and how the tests stand in it."""
        checks, judged = self._checks, self._copy.progress.judged
        tree = await blocking(self._copy.snapshots.changed, self._versions.tree, changes)
        now = await checks.results_of(tree)
        start, before = await checks.starting_results(now), await checks.results_of(judged.heard_of)
        return tree, await blocking(checks.tally, start, before, now)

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

    def _lost(self, harness: Harness, start: Results, now: Results) -> list[str]:
        """A test that could not be loaded at the start may be skipped of its own accord, not by the work."""
        gone = tests.lost(start, now)
        unseen = [name for name, test in now.items() if test.status == "skipped" and name not in start]
        if unseen and _SKIPS.search(harness.diff_of_the_work()):
            gone += unseen
        return gone
