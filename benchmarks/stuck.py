"""Replay loop detectors over recorded agent runs: how many working runs does each stop, and stuck ones catch?

FOLDER holds *.jsonl or *.jsonl.gz files with one run a line. stuck.md, beside this file, gives the format.
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from loopwarden.guards import FuzzyLoopGuard, LoopGuard, StuckDetector, Verdict, call_key
from loopwarden.text import brief

LONG = 20
MAX_STOPPED, MAX_LONG_STOPPED = 0.5, 1.0  # percent: what a setting may cost on the runs that choose it
SETTINGS = {"_results_per_strike": (1, 2, 3, 4, 8), "_echo_strikes": (1, 2), "_echo_reach": (1, 4)}


@dataclass(frozen=True)
class Step:
    tool: str
    args: Any
    result: str
    error: bool
    user_turn: bool


@dataclass(frozen=True)
class Run:
    source: str
    outcome: str
    steps: list[Step]


class Replay(NamedTuple):
    run: Run
    stopped_at: int | None


class Share(NamedTuple):
    part: int
    whole: int

    @property
    def percent(self) -> float:
        return 100 * self.part / self.whole if self.whole else 0.0

    def __str__(self) -> str:
        return f"{self.percent:.1f}% ({self.part}/{self.whole})" if self.whole else "-"


class Score(NamedTuple):
    stopped: Share
    long_stopped: Share
    caught: Share
    saved: Share


Detector = Callable[[list[Step]], Iterable[bool]]
"""Says, for each step in turn, whether the run stops there."""


def load(folder: Path) -> list[Run]:
    runs = []
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]):
        try:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
                runs += [parse(json.loads(line)) for line in lines if line.strip()]
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            sys.exit(f"{path} is not a file of runs: {error!r}")
    return runs or sys.exit(f"{folder} holds no runs in *.jsonl or *.jsonl.gz files")


def parse(run: dict[str, Any]) -> Run:
    if run["outcome"] not in ("success", "failure", "limit"):
        raise ValueError(f"unknown outcome {run['outcome']!r}")
    steps = [
        Step(step["tool"], step["args"], step["result"], step["error"], step.get("user_turn", False))
        for step in run["steps"]
    ]
    return Run(run["source"], run["outcome"], steps)


def observing(make: Callable[[], Any]) -> Detector:
    def detect(steps: list[Step]) -> Iterator[bool]:
        guard = make()
        for step in steps:
            if step.user_turn:
                guard.reset()
            yield guard.observe(step.tool, step.args, step.result, error=step.error) is Verdict.STOP

    return detect


def checking(make: Callable[[], Any]) -> Detector:
    def detect(steps: list[Step]) -> Iterator[bool]:
        guard = make()
        for step in steps:
            try:
                guard.check(step.tool, step.args)
            except RuntimeError:
                yield True
            else:
                yield False

    return detect


def since_user(rule: Callable[[list[tuple[str, str, bool]]], bool]) -> Detector:
    """A rule on the call, result and error flag of each step since the user last spoke."""

    def detect(steps: list[Step]) -> Iterator[bool]:
        seen: list[tuple[str, str, bool]] = []
        for step in steps:
            if step.user_turn:
                seen.clear()
            seen.append((call_key(step.tool, step.args), step.result, step.error))
            yield rule(seen)

    return detect


def cycles(items: list[Any], period: int, times: int) -> bool:
    return items[-period * times :] == items[-period:] * times


def openhands_style(seen: list[tuple[str, str, bool]]) -> bool:
    failures = [(call, error) for call, _, error in seen[-3:]]
    return cycles(seen, 1, 4) or cycles(seen, 2, 3) or (failures[-1][1] and cycles(failures, 1, 3))


def gemini_style(seen: list[tuple[str, str, bool]]) -> bool:
    return cycles([call for call, _, _ in seen[-5:]], 1, 5)


def detectors() -> dict[str, Detector]:
    found = {
        "StuckDetector()": observing(StuckDetector),
        "LoopGuard()": checking(LoopGuard),
        "FuzzyLoopGuard()": checking(FuzzyLoopGuard),
        "a cap of 30 steps": lambda steps: (n == 30 < len(steps) for n in range(1, len(steps) + 1)),
        "OpenHands-style rules": since_user(openhands_style),
        "Gemini CLI-style rule": since_user(gemini_style),
    }
    try:
        import agentguard
    except ImportError:
        print("agentguard47 is not installed, so its rows are left out", file=sys.stderr)
    else:
        found["agentguard47 LoopGuard()"] = checking(agentguard.LoopGuard)
        found["agentguard47 FuzzyLoopGuard()"] = checking(agentguard.FuzzyLoopGuard)
    return found


def replay(detect: Detector, runs: list[Run]) -> list[Replay]:
    return [
        Replay(run, next(itertools.compress(itertools.count(1), detect(run.steps)), None)) for run in runs
    ]


def score(replays: list[Replay]) -> Score:
    def stopped(outcome: str, at_least: int = 0) -> Share:
        stops = [at for run, at in replays if run.outcome == outcome and len(run.steps) >= at_least]
        return Share(sum(at is not None for at in stops), len(stops))

    lost = [(len(run.steps), at) for run, at in replays if run.outcome != "success"]
    saved = Share(sum(length - at for length, at in lost if at), sum(length for length, _ in lost))
    return Score(stopped("success"), stopped("success", LONG), stopped("limit"), saved)


def merit(result: Score) -> tuple[float, float]:
    """Spare working runs first. Among the settings that do, catch the most."""
    excess = max(0, result.stopped.percent - MAX_STOPPED) + max(
        0, result.long_stopped.percent - MAX_LONG_STOPPED
    )
    return -excess, result.caught.percent + result.saved.percent


def leave_one_out(runs: list[Run], sources: list[str]) -> None:
    """Score each source with the settings that do best on all the others."""
    tried = {}
    for values in itertools.product(*SETTINGS.values()):
        variant = type("Variant", (StuckDetector,), dict(zip(SETTINGS, values, strict=True)))
        tried[values] = replay(observing(variant), runs)
    print(f"\nEach source with the ({', '.join(name.strip('_') for name in SETTINGS)}) chosen without it")
    pooled = []
    for source in sources:
        merits = {key: merit(score([r for r in tried[key] if r.run.source != source])) for key in tried}
        chosen = max(merits, key=merits.__getitem__)
        held_out = [r for r in tried[chosen] if r.run.source == source]
        pooled += held_out
        row(f"  {source} {chosen}", score(held_out))
    row("held out, pooled", score(pooled))


def row(label: str, cells: Iterable[object]) -> None:
    indent = "  " if label.startswith(" ") else ""
    print(f"{indent + brief(label, 32):34}" + "".join(f"{cell!s:>22}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--by-source", action="store_true", help="add a row for each source")
    parser.add_argument("--leave-one-out", action="store_true", help="choose settings without each source")
    options = parser.parse_args()
    runs = load(options.folder)
    sources = sorted({run.source for run in runs})
    print(f"{len(runs):,} runs from {len(sources)} sources")
    row("", ["successes stopped", f"those of {LONG}+ steps", "limit runs caught", "steps saved"])
    for name, detect in detectors().items():
        replays = replay(detect, runs)
        row(name, score(replays))
        for source in sources if options.by_source else ():
            row(f"  {source}", score([r for r in replays if r.run.source == source]))
    if options.leave_one_out:
        leave_one_out(runs, sources)


if __name__ == "__main__":
    main()
