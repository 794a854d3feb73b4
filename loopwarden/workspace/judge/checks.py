"""Measuring a version with the check and score commands."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter

from loopwarden.errors import UsageError
from loopwarden.log import log
from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.processes import CANNOT_START, Access, LayerChange, Ran
from loopwarden.settings import Settings
from loopwarden.text import brief
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge import results as tests
from loopwarden.workspace.judge.harness import is_installed_harness
from loopwarden.workspace.judge.results import Remembered, Results
from loopwarden.workspace.judge.runners.reports import BadReport, Reports
from loopwarden.workspace.judge.scores import Ambiguous, read_score
from loopwarden.workspace.judge.units import Reading, converted
from loopwarden.workspace.record import ScoreUnit
from loopwarden.workspace.store.patterns import Patterns
from loopwarden.workspace.wording import listed

# `pytest | tail` must fail when pytest does. But `cmd | grep -q word` asks only what was printed, and with
# `head` or `yes` a part is cut short on purpose.
_LENIENT_PIPE = re.compile(r"\|\s*(head\b|(e?grep|rg)\b(?!\s+-\w*v))|\byes\b[^|;&]*\|")
_PIPEFAIL = '[ -z "$BASH_VERSION" ] || set -o pipefail; '
_DEFINITION = re.compile(r"(?:fn|func|def) (\w+)|(?:test|it)\(\s*.(.+?).\s*,")
"""A function's name, or the title of a test in JavaScript."""


@dataclass(frozen=True, slots=True)
class Elsewhere:
    """Another version than the copy holds."""

    tree: str
    undone: Collection[LayerChange] = ()
    hidden: bool = False


@dataclass(frozen=True, slots=True)
class Checked:
    """One run of a check."""

    ran: Ran
    results: Results
    excused: frozenset[str] = frozenset()
    """Tests that fail, and that are other tasks' to mend."""

    @property
    def failing(self) -> list[str]:
        return [name for name in tests.failing(self.results) if name not in self.excused]

    @property
    def passed(self) -> bool:
        has_excused_failures = not self.excused.isdisjoint(tests.failing(self.results))
        is_explained = self.ran.status is not None and has_excused_failures
        return (self.ran.status == 0 or is_explained) and not self.failing


class Checks:
    pytest_options = ""

    def __init__(self, copy: Copy, options: Settings, longest_output: int) -> None:
        self._copy, self.options, self.longest_output = copy, options, longest_output
        self._remembered, self.may_change = Remembered(copy.own / "results"), Patterns(options.may_change)
        self.passing = True if options.until else None
        """The `passed` of a version that has not failed."""
        self.withheld = ""
        """If the first measurement failed for something that the sandbox withholds, what to do about it."""

    async def measure(self, *, starting: bool = False, checked: bool = False) -> Measurement:
        """Measure the copy as it stands. If this version has just been `checked`, only the score is taken."""
        found = Measurement(self.passing)
        if (until := self.options.until) and not checked:
            found = await self._checked(until, starting)
        if (command := self.options.score) and found.passed is not False:
            judged = self._copy.progress.judged
            has_no_rival = not judged.trial and (judged.standing.best is None or not judged.current)
            read = partial(self._in_its_unit, command, may_change=has_no_rival)
            return self._scored(found, await self._score(command, starting), read, starting)
        if command and starting:  # only to learn, before any spend, whether its output can be read
            self._scored(found, await self._score(command, False), attrgetter("number"), starting)
        return found

    async def results_of(self, tree: str) -> Results:
        """Those of a version that has been measured. If they have been forgotten, it is measured again."""
        if (found := await blocking(self._remembered.get, tree)) is None:
            where = Elsewhere(tree, await self.installed_harness())
            found = (await self.check(self.options.until or "", where)).results
            await blocking(self._remember, tree, found)
        return found

    async def starting_results(self, now: Results) -> Results:
        """The starting tests, less those that the worker has removed or skipped with the user's leave."""
        versions = self._copy.progress.versions
        if (start := await blocking(self._remembered.get, f"start-{versions.start}")) is None:
            start = await self.results_of(versions.start)
            await blocking(self._remember, f"start-{versions.start}", start)
        if not (self.may_change and now and (gone := tests.lost(start, now))):
            return start
        excused = await blocking(self._excused, start, gone)
        return {name: test for name, test in start.items() if name not in excused}

    async def adopt(self, start: str, tree: str) -> None:
        """Let the results of `tree` stand for those of this starting version."""
        await blocking(self._remember, f"start-{start}", await self.results_of(tree))

    async def installed_harness(self) -> list[LayerChange]:
        changes = await self._copy.layer_changes()
        found, allowed = filter(is_installed_harness, changes), self._copy.progress.judged.allowed
        return [each for each in found if not (self.may_change.match(each.path) or each.path in allowed)]

    async def check(
        self, command: str, where: Elsewhere | None = None, *, starting: str = "", results: bool = True
    ) -> Checked:
        """Run a command that may run tests. `starting` is its name, if this is its first run.

        Without `results`, it is not the one that writes the user's results files.
        """
        copy, globs = self._copy, self.options.results if results else ()
        reports = Reports(copy.own / "reports", copy.project.root, globs, sandboxed=copy.commands.sandboxed)
        env = await blocking(reports.prepare, copy.commands.env, self.pytest_options)
        strictly = _PIPEFAIL if "|" in command and not _LENIENT_PIPE.search(command) else ""
        ran = await self.run(reports.collecting(strictly + command), where, env=env, access=reports.access)
        ran = dataclasses.replace(ran, output=reports.without_us(ran.output))
        ran = await self._vetted(command, ran, starting)
        try:
            return Checked(ran, await blocking(reports.read, ran.output, ran.status == 0))
        except BadReport as error:
            if starting:
                raise UsageError(str(error)) from None
            return Checked(_spoilt(ran, f"It does not count, since {error}."), {})

    async def run(
        self,
        command: str,
        where: Elsewhere | None,
        *,
        apart: bool = False,
        env: dict[str, str] | None = None,
        access: Access | None = None,
    ) -> Ran:
        await blocking(self._copy.folder.drop_bytecode)
        if where is None:
            return await self._copy.run(command, check=True, apart=apart, env=env, access=access)
        async with self._copy.scratch(where.tree, undone=where.undone, hidden=where.hidden) as view:
            return await self._copy.run(command, check=True, apart=apart, env=env, access=access, view=view)

    async def score_of(self, command: str, where: Elsewhere, *, starting: str = "") -> Measurement:
        ran = await self._vetted(command, await self.run(command, where, apart=True), starting)
        read = partial(self._in_its_unit, command, may_change=bool(starting))
        return self._scored(Measurement(), ran, read, bool(starting))

    def shown(self, checked: Checked) -> str:
        failed = checked.ran.status == 0 and not checked.passed
        remark = "\nIts exit status is 0, but tests failed." if failed else ""
        return checked.ran.shown(self.longest_output) + remark

    async def _checked(self, until: str, starting: bool) -> Measurement:
        progress = self._copy.progress
        tree, before = progress.versions.tree, progress.judged.heard_of
        earlier = await blocking(self._remembered.get, before) if before else None
        checked = await self.check(until, starting="check" if starting else "")
        await blocking(self._remember, tree, now := checked.results)
        if not (now or progress.judged.standing.tests):
            return Measurement(checked.passed, None, self.shown(checked))
        start = await self.starting_results(now)
        tally = await blocking(self.tally, start, start if earlier is None else earlier, now)
        return Measurement(checked.passed, None, self.shown(checked), tally)

    def tally(self, start: Results, before: Results, now: Results) -> Tally:
        copy, versions = self._copy, self._copy.progress.versions
        unloaded = {test.file for test in start.values() if test.status == "broken"}

        @cache
        def is_in_a_changed_file(file: str) -> bool:
            could_not_run = not start or file in unloaded or "" in unloaded
            changed = (each for each in changes() if each.status == "A" or not could_not_run)
            return any(tests.is_in(file, each.path) for each in changed)

        changes = cache(lambda: copy.snapshots.changes(versions.start, versions.tree))
        is_new = cache(lambda: self._new_test_finder(versions.tree))
        return tests.tally(
            start, before, now, lambda name: is_in_a_changed_file(now[name].file) or is_new()(name)
        )

    def _new_test_finder(self, tree: str) -> Callable[[str], bool]:
        """Whether the worker has written a test of this name."""
        patch = self._copy.snapshots.diff(self._copy.progress.versions.start, tree)
        added, removed = ("\n".join(re.findall(f"(?m)^{mark}.*", patch)) for mark in (r"\+", "-"))
        defined = set(_DEFINITION.findall(added)) - set(_DEFINITION.findall(removed))
        names = {name or title for name, title in defined}
        return lambda name: tests.short_name(name) in names

    def _excused(self, start: Results, gone: list[str]) -> set[str]:
        snapshots, versions = self._copy.snapshots, self._copy.progress.versions
        changes = [
            each
            for each in snapshots.changes(versions.start, versions.tree)
            if self.may_change.match(each.path)
        ]
        old = "\n".join(snapshots.text(each.old_blob) for each in changes if each.status != "A")
        words = set(re.findall(r"\w+", old))
        return {
            name
            for name in (gone if changes else ())
            if self.may_change.match(start[name].file)
            or name.startswith(tests.UNNAMED)
            or tests.short_name(name) in words
        }

    def _remember(self, name: str, results: Results) -> None:
        progress = self._copy.progress
        keep = [
            f"start-{progress.versions.start}",
            progress.judged.heard_of,
            progress.judged.best,
            progress.versions.tree,
        ]
        self._remembered.put(name, results, keep)

    def _scored(
        self, found: Measurement, ran: Ran, read: Callable[[Reading], float], starting: bool
    ) -> Measurement:
        output, first = ran.shown(self.longest_output), self._copy.progress.judged.standing.best is None
        try:
            score = (
                read(read_score(ran.output, self.options.metric, first=first)) if ran.status == 0 else None
            )
        except ValueError as error:
            if starting and isinstance(error, Ambiguous):
                raise UsageError(f"the score command gave no score: {error}") from None
            score, output = None, f"{output}\nThe command gave no score: {error}".strip()
        return dataclasses.replace(found, score=score, output=output)

    def _in_its_unit(self, command: str, reading: Reading, *, may_change: bool) -> float:
        """The unit `may_change` if this score will be compared with no earlier one."""
        source = f"{metric} of {command}" if (metric := self.options.metric) else command
        if (unit := self._copy.progress.judged.units.get(source)) is not None:
            with contextlib.suppress(ValueError) if may_change else contextlib.nullcontext():
                return converted(reading, unit)
        if reading.number:  # zero is often printed bare
            self._copy.note(ScoreUnit(source, reading.unit))
        return reading.number

    async def _score(self, command: str, starting: bool) -> Ran:
        return await self._vetted(
            command, await self.run(command, None, apart=True), "score" if starting else ""
        )

    async def _vetted(self, command: str, ran: Ran, starting: str) -> Ran:
        # The command runs the model's code, which can rewrite a test as well as the model can.
        altered = [change.path for change in await self._copy.snapshot("check") if change.status != "A"]
        if starting and ran.status != 0:
            await self._look_for_a_cause(command, starting, ran)
        if starting and altered:  # it would do so each time, and no attempt could ever count
            raise UsageError(
                f"the {starting} command changes protected files: {listed(altered)}; "
                f"exempt them, as with --protect {shlex.quote(f'!{altered[0]}')}"
            )
        if altered:
            return _spoilt(ran, f"It does not count, since it changed protected files: {listed(altered)}.")
        return ran

    async def _look_for_a_cause(self, command: str, what: str, ran: Ran) -> None:
        """The user's own version fails. That is usual, unless the command lacks something that they have."""
        lacks = await blocking(self._copy.commands.lacks, command, ran)
        if ran.status in CANNOT_START:
            causes = [brief(ran.shown(400), 500), *(lack.text for lack in lacks)]
            raise UsageError(f"the {what} command cannot start: {'; '.join(causes)}")
        if named := [lack.text for lack in lacks if lack.is_named]:
            self.withheld = f"the {what} fails before any work: {'; '.join(named)}"
        for likely in (lack.text for lack in lacks if not lack.is_named):
            log(logging.WARNING, "withheld", note=f"the {what} fails, perhaps since {likely}")


def _spoilt(ran: Ran, why: str) -> Ran:
    return dataclasses.replace(ran, status=ran.status or None, remark=why)
