"""`Optimiser`: the acceptance rule under a plain Controller, for any candidate that can be stored."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

from loopwarden.amounts import Amount
from loopwarden.controller import Context, Controller, Stop
from loopwarden.errors import UsageError
from loopwarden.fsm import State
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.optimise.acceptance import Acceptance, Verdict
from loopwarden.optimise.candidates import Codec, shown
from loopwarden.optimise.measurement import Measurement
from loopwarden.optimise.noise import Version
from loopwarden.optimise.paired import PairedRule
from loopwarden.optimise.record import Attempt, Sample, Trial, follow
from loopwarden.optimise.scoring import Pass, Scorer
from loopwarden.optimise.search import FOLD, Candidate, Holdout, Note, Opened, Search, digest, noted, outcome
from loopwarden.optimise.wording import exhaustion, show_score
from loopwarden.settings import Settings
from loopwarden.text import brief, cut

C = TypeVar("C")


@dataclass(frozen=True)
class Example:
    """How the best candidate did on one example."""

    index: int
    example: Any
    """None if the scoring function returns a list, and so has the examples itself."""
    score: float
    feedback: str


class Optimiser(Generic[C]):
    """Keeps the best of the candidates that a Controller's Executing callback returns.

    docs/optimiser.md describes the arguments.
    """

    def __init__(
        self,
        start: C,
        *,
        score: Callable[[Context, C], object] | Callable[[Context, C, Any], object],
        examples: Iterable[Any] | None = None,
        holdout: Callable[[Context, C], object] | Iterable[Any] | None = None,
        maximize: bool = False,
        minimize: bool = False,
        target: Amount | None = None,
        patience: int | None = None,
        repeats: int | None = None,
        min_gain: Amount | None = None,
    ) -> None:
        terms = {"target": target, "patience": patience, "repeats": repeats, "min_gain": min_gain}
        options = Settings().updated({"maximize": maximize, "minimize": minimize, **terms})
        if options.maximize == options.minimize:
            raise UsageError("score needs one direction: give either maximize=True or minimize=True")
        self._acceptance = Acceptance.of(options)
        assert self._acceptance.rule
        self._rule = self._acceptance.rule
        self._scorer = Scorer(score, None if examples is None else _listed(examples, "examples"), "score")
        self._holdout = Scorer(holdout, None, "holdout") if callable(holdout) else None
        if holdout is not None and not callable(holdout):
            if examples is None:
                raise UsageError(
                    "a holdout of examples needs examples=[...] too; or else give it as a function"
                )
            self._holdout = Scorer(score, _listed(holdout, "holdout"), "score")
        self._codec = Codec(start)
        self._start, self._search = self._codec.dump(start), Search()
        self._context: Context | None = None

    def bind(self, controller: Controller) -> Self:
        """Judge each result of the Controller's Executing callback. Call it before you add callbacks."""
        if self._context:
            raise UsageError("an Optimiser has one run; make another for this Controller")
        controller.attach(FOLD, self._search)
        self._context = controller.context
        controller.on_enter(State.PLANNING, self._catch_up, reentrant=True)
        controller.on_enter(State.EVALUATING, self._evaluate, reentrant=True)
        controller.on_enter(State.IMPROVING, self._stop_if_exhausted, reentrant=True)
        return self

    @property
    def best(self) -> C:
        """The best candidate so far. It is a copy, so you may change it."""
        return self._codec.load(self._search.best or self._start)

    @property
    def score(self) -> float | None:
        """The best candidate's score, once it has one."""
        return self._search.standing.best

    @property
    def holdout(self) -> tuple[float | None, float | None]:
        """The holdout's score for the start and for the best candidate. Keep it from the worker."""
        return self._search.standing.holdout or (None, None)

    def worst(self, count: int = 5) -> list[Example]:
        """The examples on which the best candidate does worst. Those that tie change with each attempt."""
        standing, examples, said = self._search.standing, self._scorer.examples, self._search.feedback
        means = standing.pairing.means if standing.pairing and self._is_measured else []
        order = random.Random(standing.attempts).sample(range(len(means)), len(means))
        order.sort(key=means.__getitem__, reverse=not self._rule.maximize)
        return [
            Example(
                at, examples[at] if examples else None, means[at], said[at] if len(said) == len(means) else ""
            )
            for at in order[:count]
        ]

    def prompt(self) -> str:
        """All that a model needs for the next candidate: the best, its worst examples, and what was tried."""
        search, ctx = self._search, self._context
        way = "Higher" if self._rule.maximize else "Lower"
        scored = "" if self.score is None else f" It scores {show_score(self.score)}. {way} is better."
        worst = list(map(_described, self.worst()))
        sections = {
            "The goal:": [ctx.goal, *ctx.guidance] if ctx else [],
            f"This is the best candidate so far.{scored}": [shown(search.best or self._start)],
            "These examples have its worst scores:" if worst else "Its feedback:": worst
            or search.feedback[:1],
            "The latest attempts:": search.lessons,
        }
        return "\n\n".join(
            "\n".join([title, *filter(None, lines)]) for title, lines in sections.items() if any(lines)
        )

    @property
    def _is_measured(self) -> bool:
        opened = self._search.opened
        return self._search.measured and opened is not None and opened.examples == self._scorer.digest

    async def _catch_up(self, ctx: Context) -> None:
        """Measure what is missing of the best version: at the start, after a gain, or with new examples."""
        search, maximize = self._search, self._rule.maximize
        if search.opened and search.opened.maximize != maximize:
            raise UsageError(
                f"this run began with {'minimize' if maximize else 'maximize'}=True, and keeps that"
            )
        if not search.opened or search.opened.examples != self._scorer.digest:
            start = search.best or await self._inherited(ctx) or self._start
            await self._note(ctx, Opened(start, maximize, self._scorer.digest))
            ctx.offer(shown(search.best))
        if not search.measured:
            trial = search.trial or await self._begin(ctx, "best")
            verdict = await follow(
                self._acceptance.baseline(trial), search.samples, partial(self._sample, ctx)
            )
            await self._note(ctx, _attempt(verdict, trial.tree, trial.tree))
        if self._holdout:  # now, and not as the run ends, when there may be no money left for it
            for version in (search.start, search.best):
                await self._hold_out(ctx, self._holdout, version)

    async def _hold_out(self, ctx: Context, holdout: Scorer, version: str) -> None:
        tree, examples = digest(version), holdout.digest
        if not any((each.tree, each.examples) == (tree, examples) for each in self._search.holdouts):
            found = await holdout.measure(
                ctx, f"holdout {tree} {examples}", partial(self._codec.load, version)
            )
            await self._note(ctx, Holdout(found.score, tree, examples))

    async def _evaluate(self, ctx: Context) -> bool | str:
        search = self._search
        await self._catch_up(ctx)
        if search.attempt is None:  # else it was judged before a crash or a wait
            await self._note(ctx, await self._judge(ctx))
            await self._catch_up(ctx)
        assert search.attempt
        if self._acceptance.is_done(search.attempt, search.standing):
            return True
        return f"{outcome(search.attempt, search.standing.attempts)} {search.attempt.output}".strip()

    async def _stop_if_exhausted(self) -> None:
        if why := exhaustion(self._acceptance, self._search.standing):
            raise Stop(Reason.NO_IMPROVEMENT, why)

    async def _judge(self, ctx: Context) -> Attempt:
        search = self._search
        if ctx.outcome is not None and not search.candidate:
            try:
                candidate = Candidate(self._codec.dump(ctx.outcome))
            except UsageError as error:
                if not search.standing.attempts:  # so the callback is more likely at fault than a model
                    raise
                # A failure would meet the same outcome at every try, and at every resume.
                verdict = Verdict(None, None, str(error), kept=False, best=self.score)
                attempt = _attempt(verdict, digest(str(error)), digest(search.best))
                return replace(attempt, idea=brief(repr(ctx.outcome), 220))
            await self._note(ctx, candidate)
        tree, against = digest(search.candidate), digest(search.best)
        if tree in ("", against):
            return Attempt(
                None, self.score, kept=False, best=self.score, measurements=0, tree=tree, against=against
            )
        trial = search.trial or await self._begin(ctx, "attempt")
        judging = self._acceptance.judge(trial, search.standing)
        verdict = await follow(judging, search.samples, partial(self._sample, ctx))
        return replace(_attempt(verdict, tree, against), idea=brief(shown(search.candidate), 220))

    async def _begin(self, ctx: Context, version: Version) -> Trial:
        search = self._search
        found, baseline = await self._measure(ctx, version), version == "best"
        tree = digest(search.best if baseline else search.candidate)
        await self._note(ctx, Trial(**vars(found), tree=tree, baseline=baseline))
        assert search.trial
        return search.trial

    async def _sample(self, ctx: Context, version: Version) -> Measurement:
        found = await self._measure(ctx, version)
        if version == "best" or found.score is not None:  # else the verdict follows, with the output
            await self._note(ctx, Sample(version, found.score, found.parts))
        return found

    async def _measure(self, ctx: Context, version: Version) -> Pass:
        search, race = self._search, None
        if version == "attempt" and not search.trial and search.standing.pairing:
            race = PairedRule(self._rule).race(search.standing.pairing, search.standing.attempts)
        load = partial(self._codec.load, search.best if version == "best" else search.candidate)
        name = f"score {search.trial_number} {len(search.samples) + 1 if search.trial else 0}"
        found = await self._scorer.measure(ctx, name, load, race)
        if found.score is not None and (before := self._shape()) not in (None, now := len(found.parts or ())):
            was, new = (f"a list of {size:,}" if size else "one number" for size in (before, now))
            raise UsageError(
                f"score returned {was} before, and now {new}; it must score the same examples each time"
            )
        return found

    def _shape(self) -> int | None:
        """How many parts the scores so far have had, if there were any scores."""
        search = self._search
        if search.trial:
            return len(search.trial.parts or ())
        if search.measured and self.score is not None:
            return len(search.standing.pairing.means) if search.standing.pairing else 0
        return None

    async def _inherited(self, ctx: Context) -> str:
        """The best of the runs that this one continues. The latest may have ended before it took that up."""
        search = self._search
        while ctx.store and search.continues and not search.best:
            search = await ctx.store.call(partial(Search.of, ctx.store, search.continues))
        return search.best

    async def _note(self, ctx: Context, note: Note) -> None:
        ctx.record(noted(note))
        if isinstance(note, Attempt | Holdout):  # in the same commit, so that the result never lags
            self._announce(ctx)
        await ctx.commit()

    def _announce(self, ctx: Context) -> None:
        result, search = ctx.result, self._search
        if result.content != (best := shown(search.best)):
            ctx.offer(best)
        if result.achieved != search.headline:
            ctx.record(ev.Headline(search.headline))


def _described(each: Example) -> str:
    given = f"Example {each.index}" if each.example is None else each.example
    text = cut(shown(json.dumps(plain(given), ensure_ascii=False)), 1000)
    return f"- {text} (score {show_score(each.score)}) {each.feedback}".rstrip()


def _attempt(verdict: Verdict, tree: str, against: str) -> Attempt:
    return Attempt(**vars(verdict), tree=tree, against=against)


def _listed(examples: Iterable[Any], name: str) -> list[Any]:
    if (
        isinstance(examples, str | bytes)
        or not isinstance(examples, Iterable)
        or not (listed := list(examples))
    ):
        raise UsageError(f"{name} takes a list of examples, not {brief(repr(examples))}")
    return sorted(listed, key=repr) if isinstance(examples, Set) else listed  # a resume needs the same order
