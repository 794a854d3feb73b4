"""The two checks of a task: its own, and the list's, which may fail until other tasks are done too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from loopwarden.settings import Settings
from loopwarden.text import cut
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge import results as tests
from loopwarden.workspace.judge.checks import Checked, Checks, Elsewhere
from loopwarden.workspace.judge.results import Results
from loopwarden.workspace.tasks.markdown import all_of


def check_of(until: str | None, own: str) -> str | None:
    """Both as one command, which is how the worker and the judge know them."""
    return all_of([until, own] if until else [own]) if own else until


class TaskChecks(Checks):
    """To the judge they are one check. Each is run, so that all their tests are known.

    Tests of the list's check that failed at the start may go on failing, if the task has something to show:
    a check of its own that passes, or one of those tests mended.
    """

    # Or one task's missing module would keep pytest from running any other task's tests.
    pytest_options = "--continue-on-collection-errors"

    def __init__(
        self,
        copy: Copy,
        options: Settings,
        longest_output: int,
        *,
        until: str | None,
        own: str,
        on_failing_start: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(copy, options, longest_output)
        self._until, self._own, self._on_failing_start = until, own, on_failing_start
        self._of_others: frozenset[str] | None = None
        """The worker's own version settles them, so they include none that it mends by changing a test."""

    async def check(
        self, command: str, where: Elsewhere | None = None, *, starting: str = "", results: bool = True
    ) -> Checked:
        if command != self.options.until:
            return await super().check(command, where, starting=starting, results=results)
        # Neither is refused at the start. The list's has been tried, and its own may be yet to write.
        own = await super().check(self._own, where, results=not self._until) if self._own else None
        if not self._until:
            assert own
            return own
        common = await super().check(self._until, where)
        if starting and not common.passed:
            self._on_failing_start()
        elif not common.passed and (own is None or own.passed):
            if where is None and self._of_others is None:
                self._of_others = await self._excuses(common.results)
            common = replace(common, excused=self._of_others or frozenset())
        return self._joined(common, own) if own else common

    async def _excuses(self, now: Results) -> frozenset[str]:
        if not (failing := _named_failures(now)):
            return frozenset()
        copy = self._copy  # once changed tests are allowed, the judge's own start has the work in it
        start = (
            self.results_of(copy.opened.tree) if copy.progress.judged.approved else self.starting_results({})
        )
        before = set(tests.failing(await start))
        return failing if failing <= before and (self._own or failing < before) else frozenset()

    def _joined(self, common: Checked, own: Checked) -> Checked:
        """The output is that of whichever fails."""
        parts = [(self._until, common), (self._own, own)]
        shown = [each for each in parts if not each[1].passed] or parts
        output = "\n".join(
            f"$ {name}\n{cut(self.shown(each), self.longest_output // 2)}" for name, each in shown
        )
        status = common.ran.status if own.passed else own.ran.status or 1
        ran = replace(common.ran, status=status, output=output, errors="", remark="")
        return Checked(ran, common.results | own.results, common.excused if own.passed else frozenset())


class MergeChecks(TaskChecks):
    """For a task that has been judged, and is now merged with the work so far.

    A test may fail only if it fails in both of those, so the merge breaks nothing that either has mended.
    """

    parents: tuple[str, ...] = ()

    async def _excuses(self, now: Results) -> frozenset[str]:
        failing = _named_failures(now)
        for tree in self.parents if failing else ():
            before = await Checks.check(self, self._until or "", Elsewhere(tree))
            if not failing.issubset(tests.failing(before.results)):
                return frozenset()
        return failing


def _named_failures(results: Results) -> frozenset[str]:
    """Mere totals cannot tell a test that still fails from one that has just been broken."""
    return frozenset(name for name in tests.failing(results) if not name.startswith(tests.UNNAMED))
