"""Telling a stuck run from a working one.

Each call is classed against those before it, as a `_Kind`. Progress clears everything, and waits and notes
count for nothing. Three things earn a nudge:

- Repeats. One call has had one outcome `threshold` times, with no progress since the second.
- Restarts. One call has started a job `threshold` times, and each job has failed in the same way.
- Strikes. Wasted steps of any kind have used up the run's patience. Results earn it more, since a run that
  has been working usually recovers from a burst of errors.

A resumed run rebuilds the detector from its last REPLAYED calls. That is exact for thresholds up to 32.
Above that, a stop may come later.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from itertools import accumulate, islice
from typing import Any

from loopwarden.amounts import count
from loopwarden.errors import UsageError
from loopwarden.guards.base import ANSWER, REPLAYED, Evidence, Guard, Verdict
from loopwarden.guards.calls import canonical, show_call
from loopwarden.guards.fingerprint import Gist
from loopwarden.guards.restarts import PastCall, failed_restarts
from loopwarden.guards.wording import has_failed, is_note, is_waiting
from loopwarden.text import brief

GRACE = 2  # wasted steps between the nudge and the stop
_RECENT = 8  # a failure is a retry if it resembles one among so many steps before it
_MAX_THRESHOLD = 1000
_NO_EVIDENCE = Evidence()


class _Kind(Enum):
    NEWS = auto()  # a result not seen before
    WORK = auto()  # a new call, acknowledged as others were
    WAIT = auto()  # a poll with nothing new
    NOTE = auto()  # the model's own thoughts or plans
    REPEAT = auto()  # a call and result seen before
    ECHO = auto()  # a known result, asked for in other words
    FAILURE = auto()
    RETRY = auto()  # a failure much like a recent one


_PROGRESS = (_Kind.NEWS, _Kind.WORK)


class StuckDetector:
    """Nudges, then stops, a run that has ceased to make progress. One detector watches one run.

    The `threshold`th identical call and result with nothing new between earns a nudge, and the stop
    comes two repeats later. Failures and reworded calls take the same path, a little more slowly.
    Tools named in `polling`, and calls that are plainly waiting, may give the same result for ever.
    """

    name = "stuck"

    # The numbers that were chosen on recorded runs. benchmarks/stuck.py varies them, to check the choice.
    _results_per_strike = 3  # how fast a run earns patience
    _echo_strikes = 2
    _echo_reach = 4  # how many earlier calls with the same result a call may be a rewording of

    def __init__(self, threshold: int = 3, polling: Iterable[str] = ()) -> None:
        self.threshold = count(threshold, "the stuck threshold")
        if not 2 <= self.threshold <= _MAX_THRESHOLD:
            raise UsageError(f"the stuck threshold must be from 2 to {_MAX_THRESHOLD}, not {threshold}")
        self.polling = frozenset([polling] if isinstance(polling, str) else polling)
        self.evidence = _NO_EVIDENCE
        # Newest first. Each step is classed by as many steps before it. A resume replays REPLAYED
        # steps, so it can rebuild only half of them exactly.
        self._steps: deque[tuple[Gist, _Kind]] = deque(maxlen=max(REPLAYED // 2, 4 * self.threshold))
        # The same steps' successful results, so that the usual step, which is news, is quickly seen to be.
        self._results: deque[int | None] = deque(maxlen=self._steps.maxlen)
        self._warned: deque[object] = deque(maxlen=GRACE + 1)  # the replies objected to since any progress

    @property
    def progressed(self) -> bool:
        """Whether the latest call was progress, which overrules a verdict on those before it."""
        return bool(self._steps) and self._steps[0][1] in _PROGRESS

    def observe(
        self, tool: str, args: object, result: object, error: bool = False, *, step: int | None = None
    ) -> Verdict:
        """Judge the run after one more call. `evidence` then explains any verdict but OK.

        Give the calls of one reply the same `step`: the model made them before it saw any of their results.
        """
        gist = Gist.of(tool, args, result, bool(error) and tool != ANSWER)
        kind = self._classify(gist)
        restarts = self._restarts(gist, kind)
        if len(restarts) > 1:  # only the job's id is new
            kind = _Kind.RETRY if gist.error else _Kind.REPEAT
        self._steps.appendleft((gist, kind))
        self._results.appendleft(None if gist.error else gist.result)
        self.evidence = _NO_EVIDENCE
        if kind in _PROGRESS:
            self._warned.clear()
        if kind in _PROGRESS or kind in (_Kind.WAIT, _Kind.NOTE):
            return Verdict.OK

        stall = next((ago for ago, (_, old) in enumerate(self._steps) if old in _PROGRESS), len(self._steps))
        repeats, strikes = self._repeats(gist, stall), self._strikes(stall)
        past_threshold = max(len(repeats), len(restarts)) - self.threshold
        past = max(past_threshold, self._past_patience(strikes))
        if past < 0:
            return Verdict.OK
        if len(restarts) >= self.threshold:
            self.evidence = Evidence(_restarted(tool, args, result, len(restarts)), restarts)
        elif past_threshold >= 0:
            self.evidence = Evidence(_repeated(tool, args, result, gist.error, len(repeats)), repeats)
        else:
            failed = sum(self._steps[ago][0].error for ago in strikes)
            self.evidence = Evidence(
                _stalled(tool, args, result, failed, len(strikes)), (*reversed(strikes),)
            )
        if step is not None:
            if step not in self._warned:
                self._warned.append(step)
            # A run gets the chance to heed a nudge: once if it repeats itself exactly, and otherwise twice.
            chances = len(self._warned) - 1
            if len(restarts) < self.threshold and not (chances and past_threshold >= GRACE):
                past = min(past, chances)
        return Verdict.STOP if past >= GRACE else Verdict.NUDGE

    def reset(self) -> None:
        """Forget everything, as when a person gives the run new guidance."""
        self._steps.clear()
        self._results.clear()
        self._warned.clear()
        self.evidence = _NO_EVIDENCE

    def _classify(self, gist: Gist) -> _Kind:
        if gist.error:
            recent = (old for old, _ in islice(self._steps, _RECENT) if old.error)
            return _Kind.RETRY if any(map(gist.resembles, recent)) else _Kind.FAILURE
        if is_note(gist):
            is_repeat = any(old.identity == gist.identity for old, _ in self._steps)
            return _Kind.REPEAT if is_repeat and gist.tool not in self.polling else _Kind.NOTE
        if gist.result not in self._results:
            return _Kind.NEWS
        known = [old for old, _ in self._steps if old.result == gist.result and not old.error]
        if gist.tool in self.polling:
            return _Kind.WAIT
        waiting = gist.tool != ANSWER and is_waiting(gist)
        if gist.call in [old.call for old in known]:
            return _Kind.WAIT if waiting else _Kind.REPEAT
        after_failure = self._steps[0][0].error
        echoes = (gist.echoes(old, after_failure=after_failure) for old in known[: self._echo_reach])
        if gist.tool != ANSWER and any(echoes):
            return _Kind.WAIT if waiting else _Kind.ECHO
        return _Kind.WORK

    def _restarts(self, gist: Gist, kind: _Kind) -> tuple[int, ...]:
        if gist.tool == ANSWER or not has_failed(gist):
            return ()
        steps = [(gist, kind), *self._steps]
        return failed_restarts([PastCall(old, its_kind in _PROGRESS) for old, its_kind in steps])

    def _repeats(self, gist: Gist, stall: int) -> tuple[int, ...]:
        """Where `gist` occurs in the last `stall` steps, and where it last occurred before them."""
        found = [ago for ago, (old, _) in enumerate(self._steps) if old.identity == gist.identity]
        return tuple(found[: sum(ago < stall for ago in found) + 1])

    def _strikes(self, stall: int) -> dict[int, int]:
        """The wasted steps among the last `stall`, oldest first, with the strikes for each."""
        cost = {_Kind.FAILURE: 1, _Kind.RETRY: 2, _Kind.REPEAT: 2, _Kind.ECHO: self._echo_strikes}
        seen, results, strikes, working = set(), set(), {}, self._earned() > 0
        for ago, (gist, kind) in reversed(list(enumerate(islice(self._steps, stall + 1)))):
            # After progress, anything is worth one more look: it might have changed.
            if kind is _Kind.RETRY and working and gist.result not in results:
                strikes[ago] = cost[_Kind.FAILURE]  # a new error may teach something
            elif kind in cost and (kind is not _Kind.REPEAT or gist.identity in seen):
                strikes[ago] = cost[kind]
            seen.add(gist.identity)
            results.add(gist.result)
        return strikes

    def _past_patience(self, strikes: dict[int, int]) -> int:
        """How many steps were wasted after patience ran out: -1 if it has not, or if the latest was not."""
        if 0 not in strikes:
            return -1
        # One failure and its retries use up a new run's patience at the `threshold`th try.
        # A run that has been getting results earns up to as much again.
        base = 2 * self.threshold - 1
        patience = base + min(base, self._earned())
        return sum(total >= patience for total in accumulate(strikes.values())) - 1

    def _earned(self) -> int:
        return sum(kind is _Kind.NEWS for _, kind in self._steps) // self._results_per_strike


def consult(
    guard: Guard, tool: str, args: Mapping[str, Any], result: str, error: bool, step: int | None
) -> Verdict:
    """Any guard's verdict on a call. The protocol has no `step`, so only the detector is given it."""
    if isinstance(guard, StuckDetector):
        return guard.observe(tool, args, result, error=error, step=step)
    return guard.observe(tool, args, result, error=error)


def _repeated(tool: str, args: object, result: object, error: bool, times: int) -> str:
    if tool == ANSWER:
        feedback = f" The feedback was: {_quoted(result)}" if result else ""
        return f"The same answer was rejected {times} times, with nothing new in between.{feedback}"
    outcome = "failed each time, lately with" if error else "gave the same result each time"
    return f"{show_call(tool, args)} was called {times} times and {outcome}: {_quoted(result)}"


def _restarted(tool: str, args: object, result: object, times: int) -> str:
    return (
        f"The same job was started {times} times with nothing changed, and failed the same way each time. "
        f"The latest {show_call(tool, args)} gave: {_quoted(result)}"
    )


def _stalled(tool: str, args: object, result: object, failed: int, wasted: int) -> str:
    if failed == wasted:
        what = "failed"
    else:
        what = f"{'failed or ' if failed else ''}only returned what was already known"
    return (
        f"{wasted} calls {what}, with no progress in between. "
        f"The latest was {show_call(tool, args)}, which gave: {_quoted(result)}"
    )


def _quoted(result: object) -> str:
    return brief(result if isinstance(result, str) else canonical(result), 160) or "(nothing)"
