"""Measuring the copy as it stands, with the check and score commands."""

from __future__ import annotations

import dataclasses
import logging
import shlex

from loopwarden.errors import UsageError
from loopwarden.log import log
from loopwarden.optimise.measurement import Measurement
from loopwarden.processes import CANNOT_START, Ran
from loopwarden.settings import Settings
from loopwarden.text import brief
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge.scores import Ambiguous, read_score
from loopwarden.workspace.wording import listed


class Checks:
    def __init__(self, copy: Copy, options: Settings, longest_output: int) -> None:
        self._copy, self._options, self._longest_output = copy, options, longest_output
        self.passing = True if options.until else None
        """The `passed` of a version that has not failed."""
        self.withheld = ""
        """If the first measurement failed for something that the sandbox withholds, what to do about it."""

    async def measure(self, *, starting: bool = False, checked: bool = False) -> Measurement:
        """If this version has just been `checked`, only the score is taken."""
        found = Measurement(self.passing)
        if (until := self._options.until) and not checked:
            ran = await self._run(until, "check", starting)
            found = Measurement(ran.status == 0, None, ran.shown(self._longest_output))
        if (command := self._options.score) and found.passed is not False:
            return self._scored(found, await self._run(command, "score", starting), starting)
        if command and starting:  # only to learn, before any spend, whether its output can be read
            self._scored(found, await self._run(command, "score", False), starting)
        return found

    def _scored(self, found: Measurement, ran: Ran, starting: bool) -> Measurement:
        output, first = ran.shown(self._longest_output), self._copy.progress.judged.standing.best is None
        try:
            score = read_score(ran.output, self._options.metric, first=first) if ran.status == 0 else None
        except ValueError as error:
            if starting and isinstance(error, Ambiguous):
                raise UsageError(f"the score command gave no score: {error}") from None
            score, output = None, f"{output}\nThe command gave no score: {error}".strip()
        return dataclasses.replace(found, score=score, output=output)

    async def _run(self, command: str, what: str, starting: bool) -> Ran:
        await blocking(self._copy.folder.drop_bytecode)
        ran = await self._copy.run(command, check=True, apart=what == "score")
        # The command runs the model's code, which can rewrite a test as well as the model can.
        altered = [change.path for change in await self._copy.snapshot("check") if change.status != "A"]
        if starting and ran.status != 0:
            await self._look_for_a_cause(command, what, ran)
        if starting and altered:  # it would do so each time, and no attempt could ever count
            raise UsageError(
                f"the {what} command changes protected files: {listed(altered)}; "
                f"exempt them, as with --protect {shlex.quote(f'!{altered[0]}')}"
            )
        if altered:
            remark = f"It does not count, since it changed protected files: {listed(altered)}."
            return dataclasses.replace(ran, status=ran.status or None, remark=remark)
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
