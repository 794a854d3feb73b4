"""Judging the copy: as the user left it, and after each attempt.

`Acceptance` decides, and this takes the measurements that it asks for. Each is on record before the next
begins, and while the best version is in the copy the attempt is the draft. So a crash loses neither.
"""

from __future__ import annotations

import logging
import shutil
from dataclasses import replace
from functools import partial

from loopwarden.controller import Context, Wait
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.optimise.acceptance import Acceptance, Judging, Verdict
from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.optimise.noise import Version
from loopwarden.optimise.record import follow
from loopwarden.optimise.wording import noisiness, show_gain, show_score
from loopwarden.text import brief
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.judge import doubts, outcomes
from loopwarden.workspace.judge.checks import Checks
from loopwarden.workspace.judge.confirming import THE_CHECK, Confirming
from loopwarden.workspace.judge.headline import announce
from loopwarden.workspace.record import Attempt, Sample, Trial
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.wording import listed

_LEAST_FREE_BYTES = 2**16
_MOST_ALTERED = 50


class Judge:
    def __init__(self, ctx: Context, copy: Copy, checks: Checks, acceptance: Acceptance) -> None:
        self._ctx, self._copy, self._checks, self._acceptance = ctx, copy, checks, acceptance
        self._progress = copy.progress
        self._checked: Version | None = None
        self._confirming = Confirming(copy, checks)
        self._flaky: list[str] = []

    async def baseline(self) -> None:
        """Make the version without the worker's unfinished work the one to beat."""
        progress = self._progress
        await self._copy.stash()
        if not ((trial := progress.judged.trial) and trial.baseline):
            trial = await self._begin("best")
        verdict = await self._follow(self._acceptance.baseline(trial), trial)
        if self._acceptance.is_a_loss(verdict, progress.judged.standing):
            self._warn_of_loss(verdict)
        base = Attempt(**vars(verdict), tree=trial.tree, against=trial.tree, altered=progress.judged.altered)
        base = replace(base, flaky=self._flaky)
        if base.passed and base.tests and base.tests.lost:  # the worker's earlier changes are in it
            base = replace(base, passed=False)
        if self._checks.options.holdout and (base.kept or base.passed or not self._ctx.cycle):
            await self._copy.stash()
            second = await self._confirming.holdout(starting=not self._ctx.cycle)
            base = replace(base, holdout=second.score)
            if base.passed and second.passed is False:
                base = replace(base, passed=False, failed_holdout=second.output)
        self._record(base)
        if base.spread and base.noise:
            log(logging.INFO, "noisy_score", note=noisiness(base.noise))
        if progress.optimising and base.score is None and base.passed is not False:
            log(logging.WARNING, "no_score_yet", output=base.output[-250:])
        if not self._ctx.cycle:
            self._ctx.record(ev.Told(outcomes.at_the_start(base, optimising=progress.optimising)))
        if withheld := self._checks.withheld:
            raise Wait(Reason.WITHHELD, f"{withheld}. Start a new run with that, or resume without it")

    async def attempt(self, idea: str) -> None:
        """Measure the worker's changes, or go on doing so, and record the verdict."""
        ctx, progress = self._ctx, self._progress
        attempt = replace(await self._verdict(), idea=brief(idea, 220), flaky=self._flaky)
        if attempt.kept:
            await self._copy.unstash()
            if attempt.passed is not False:
                attempt = await self._questioned(attempt)
        hides_tests = attempt.tests and attempt.tests.lost and progress.judged.standing.best is None
        if (hides_tests or (attempt.kept and attempt.tests)) and not attempt.kept_as:
            attempt = await self._recounted(attempt)
        if attempt.passed is False:
            attempt = replace(attempt, new_work=await blocking(self._is_new_work, attempt))
        paths = await blocking(self._copy.snapshots.paths, attempt.against, attempt.tree)
        if attempt.doubt:
            ctx.record(ev.GuardHit("tests", "refuse", doubts.what_is_wrong(attempt.doubt), (ctx.cycle,)))
        self._record(attempt)
        gain = show_gain(attempt) if attempt.spread else None
        facts: dict[str, object] = {
            "check": outcomes.check(attempt),
            "tests": outcomes.tests(attempt),
            "score": attempt.score,
            "gain": gain,
            "best": attempt.best,
        }
        log(
            logging.INFO, "attempt", step=ctx.cycle, **{k: v for k, v in facts.items() if v not in (None, "")}
        )
        if progress.optimising or progress.judged.standing.tests:
            tried = f"It changed {brief(listed(paths), 120)}:" if paths else "You said:"
            outcome = outcomes.outcome(attempt, progress.judged.standing, optimising=progress.optimising)
            ctx.record(ev.Learned(f"{outcome} {tried} {attempt.idea}"))

    async def settle(self, answer: str, *, unasked: bool) -> None:
        """Have the user rule on a doubt that the worker stands by."""
        judged = self._progress.judged
        await doubts.settle(self._ctx, self._copy, self._checks, answer, unasked=unasked)
        if not judged.current:  # the ruling has changed the best version
            await self.baseline()
            await self._copy.unstash()
        if judged.step != self._ctx.cycle:
            await self.attempt(answer)

    def _record(self, attempt: Attempt) -> None:
        self._copy.note(attempt)
        announce(self._ctx, self._progress)

    async def _recounted(self, attempt: Attempt) -> Attempt:
        """A version that does not pass is ranked by the starting tests, whatever it has done to them."""
        put_back, found = await self._confirming.put_back(), attempt.tests
        altered = [change.path for change in put_back.but_for_new_tests][:_MOST_ALTERED]
        is_a_new_best = attempt.kept and not attempt.tied
        changes = put_back.everything if is_a_new_best else put_back.but_for_new_tests
        fails_the_check = attempt.passed is False and attempt.failed_holdout is None
        if not (changes and found and fails_the_check):
            return replace(attempt, altered=altered)
        tree, recount = await self._confirming.counted_with(changes)
        if _fare_the_same(recount, found):
            return replace(attempt, altered=altered)
        paths = altered or [change.path for change in changes][:_MOST_ALTERED]
        return await self._kept_as(replace(attempt, tests=recount, put_back=paths), tree)

    def _ranked(self, attempt: Attempt) -> Attempt:
        """For one that has turned out to have no score."""
        ranked = self._acceptance.unscored(attempt, self._progress.judged.standing)
        return replace(attempt, kept=ranked.kept, tied=ranked.tied)

    async def _questioned(self, attempt: Attempt) -> Attempt:
        """A pass, or a gain, counts only if it survives the two questions and the holdout."""
        options, standing = self._checks.options, self._progress.judged.standing
        found = await self._confirming.question(attempt.tree)
        attempt = replace(attempt, flaky=[*attempt.flaky, *found.flaky])
        if not found.stands:
            failed = Attempt(
                False if options.until else None,
                output=found.output,
                tests=found.tests or attempt.tests,
                kept=False,
                best=standing.best,
                tree=attempt.tree,
                against=attempt.against,
                idea=attempt.idea,
                doubt=found.doubt,
                flaky=attempt.flaky,
            )
            if found.doubt and found.tree and found.tests:  # the rest of its work may still be the best
                return await self._kept_as(replace(failed, put_back=found.doubt.paths), found.tree)
            return failed if found.doubt else self._ranked(failed)
        if not options.holdout:
            return attempt
        second = await self._confirming.holdout()
        if second.passed is False:
            return self._ranked(replace(attempt, passed=False, output="", failed_holdout=second.output))
        return replace(attempt, holdout=second.score)

    async def _kept_as(self, attempt: Attempt, tree: str) -> Attempt:
        """Rank it by `tree`, its version with the harness put back, which its `tests` are of.

        The worker's new files of tests are kept too, if the starting tests fare the same beside them.
        """
        attempt = self._ranked(replace(attempt, kept_as=tree))
        changes = (await self._confirming.put_back()).but_for_new_tests
        if not (attempt.kept and changes) or await self._confirming.version_with(changes) == tree:
            return attempt  # it is not kept, has no new tests, or only they are to blame
        with_new_tests, found = await self._confirming.counted_with(changes)
        if attempt.tests and _fare_the_same(found, attempt.tests):
            return replace(attempt, kept_as=with_new_tests, tests=found)
        return attempt

    async def _verdict(self) -> Attempt:
        versions, judged = self._progress.versions, self._progress.judged
        base, best = versions.base, judged.standing.best
        if not judged.trial and versions.tree == base and best is not None:
            same = (self._checks.passing, best, "No file was changed.")
            return Attempt(*same, kept=False, best=best, measurements=0, tree=base, against=base)
        trial = judged.trial or await self._begin("attempt")
        verdict = await self._follow(self._acceptance.judge(trial, judged.standing), trial)
        return Attempt(**vars(verdict), tree=trial.tree, against=base)

    async def _begin(self, version: Version) -> Trial:
        tree, self._checked, baseline = self._progress.versions.tree, version, version == "best"
        found = await self._checks.measure(starting=baseline and not self._ctx.cycle)
        if not baseline and self._may_be_flaky(found):
            found = await self._measure_again(found)
        if baseline and found.score is None and self._progress.judged.standing.best is not None:
            found = await self._checks.measure()  # one flaky check must not lose the best
        return Trial(**vars(found), tree=tree, baseline=baseline)

    async def _follow(self, judging: Judging, trial: Trial) -> Verdict:
        return await follow(judging, self._progress.judged.samples, partial(self._sample, trial=trial))

    async def _sample(self, version: Version, trial: Trial) -> Measurement:
        if not self._progress.judged.trial:  # recorded only now, as most verdicts take one measurement
            self._copy.note(trial)
        if version != self._checked:
            await (self._copy.stash() if version == "best" else self._copy.unstash())
        # After a change of version the check runs too: it may be what builds the program that is scored.
        found = await self._checks.measure(checked=version == self._checked)
        if found.passed is False:  # it has passed before
            found = await self._measure_again(found)
        self._checked = None if found.passed is False else version
        if version == "best" or found.score is not None:  # else the verdict follows, with the output
            self._copy.note(Sample(version, found.score))
            await self._ctx.commit()
        return found

    def _may_be_flaky(self, found: Measurement) -> bool:
        """Whether only tests that are known to be flaky would cost an optimiser its attempt."""
        judged, failing = self._progress.judged, found.tests.failing if found.tests else []
        is_known = bool(judged.flaky) and set(failing) <= set(judged.flaky)
        return found.passed is False and judged.standing.best is not None and is_known

    async def _measure_again(self, failed: Measurement) -> Measurement:
        if (found := await self._checks.measure()).passed:
            self._flaky += (failed.tests and failed.tests.failing) or [THE_CHECK]
        return found

    def _is_new_work(self, attempt: Attempt) -> bool:
        """Whether it is a step forward that the check says too little to show."""
        judged, said = self._progress.judged, _printed(attempt.output)
        if not (judged.edited and judged.attempt) or len(said) > 1:
            return False

        def size(tree: str) -> int:
            sizes = self._copy.snapshots.sizes(self._copy.opened.tree, tree)
            return sum(int(lines) if lines.isdigit() else 1 for *both, _ in sizes for lines in both)

        return not said or size(attempt.tree) > size(judged.attempt.tree)

    def _warn_of_loss(self, baseline: Verdict) -> None:
        if shutil.disk_usage(place := self._copy.folder.path).free < _LEAST_FREE_BYTES:  # that may be why
            raise WorkspaceError(f"there is no space left on the disk of {place}")
        log(
            logging.WARNING,
            "best_lost_to_your_edits",
            was=self._progress.judged.standing.best,
            now=show_score(baseline.score),
            to_get_it=self._copy.way_to(self._progress.versions.best),
            output=baseline.output[-250:],
        )


def _fare_the_same(one: Tally, other: Tally) -> bool:
    return (one.passing, one.lost) == (other.passing, other.lost)


def _printed(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.strip() and not line.startswith("[exit status ")]
