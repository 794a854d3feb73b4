"""The optimiser's rule on simulated scores, beside the rule that believes one measurement.

`python -m benchmarks.noise [SEEDS] [RUNS]`. SEEDS names a family of seeds. The rule's constants were chosen
on the family "tune", and the docs give the default one, "report".
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass

from loopwarden.optimise.noise import Noise, Rule

ATTEMPTS = 100
GAIN = 3


# Each machine gives the error of one measurement after another. Its plain noise has a deviation of 1, and a
# higher score is better.
def normal(chance):
    while True:
        yield chance.gauss(0, 1)


def outliers(chance, share=0.05, signs=(-1, 1)):
    for error in normal(chance):
        yield error + (chance.random() < share) * chance.choice(signs) * chance.uniform(3, 12)


def drift(chance):
    level, slope = 0, chance.choice([-0.05, 0.05])
    for error in normal(chance):
        level += chance.gauss(slope, 0.1)
        yield level + error


def slow_spells(chance):
    slowness = 0
    for error in normal(chance):
        if chance.random() < (0.3 if slowness else 0.03):
            slowness = 0 if slowness else chance.uniform(3, 8)
        yield error - slowness


def jumps(chance):
    level = 0
    for error in normal(chance):
        level += (chance.random() < 0.01) * chance.choice([-1, 1]) * chance.uniform(5, 10)
        yield level + error


def busy_start(chance):
    for taken, error in enumerate(normal(chance)):
        yield error * (10 if taken < 8 else 1)


@dataclass(frozen=True)
class Score:
    """A version's worth plus the machine's error. Worth is counted in standard deviations."""

    machine: object = normal
    gain: float = GAIN
    top = math.inf

    def start(self, chance):
        return 1000

    def mean(self, worth):
        return worth

    def measurer(self, chance):
        errors = self.machine(chance)
        return lambda worth: worth + next(errors)


class PassRate(Score):
    """The share of 100 tasks that pass. It starts at zero, where it has no noise."""

    top = 10 * math.pi

    def start(self, chance):
        return 0

    def mean(self, worth):
        return math.sin(max(worth, 0) / 20) ** 2  # so that one unit of worth is one deviation at any rate

    def measurer(self, chance):
        return lambda worth: sum(chance.random() < rate for rate in [self.mean(worth)] * 100) / 100


@dataclass(frozen=True)
class CoarseTimer(Score):
    """It ticks once in four deviations, so most scores of one version are equal. A gain is two ticks."""

    gain: float = 8

    def start(self, chance):
        return chance.uniform(1000, 1004)

    def measurer(self, chance):
        return lambda worth: 4 * round(chance.gauss(worth, 1) / 4)


MACHINES = {
    "Normal": Score(),
    "Outliers, 5%, either way": Score(outliers),
    "Outliers, 5%, all worse": Score(lambda chance: outliers(chance, signs=[-1])),
    "Drift": Score(drift),
}
SEEMINGLY_EXACT = {"A pass rate that starts at 0": PassRate(), "A coarse timer": CoarseTimer()}
HARDER = {
    "Lasting jumps": Score(jumps),
    "Outliers, 10%, all worse": Score(lambda chance: outliers(chance, 0.1, [-1])),
    "Slow spells": Score(slow_spells),
    "A busy start": Score(busy_start),
}


def night(rule, score, seed, tally):
    """One run, in which 10% of the attempts are gains, 25% are losses and the rest change nothing."""
    ideas, chance = random.Random(f"{seed} ideas"), random.Random(f"{seed} errors")
    truth, take = {"best": score.start(chance)}, score.measurer(chance)

    def measure(version):
        tally["measurements"] += 1
        return take(truth[version])

    def drive(measuring):
        try:
            version = next(measuring)
            while True:
                version = measuring.send(measure(version))
        except StopIteration as end:
            return end.value

    noise = drive(rule.calibrate(measure("best"), Noise()))
    best = noise.level
    for _ in range(ATTEMPTS):
        room = truth["best"] + score.gain <= score.top
        kind = ideas.choices(["gain", "loss", "none"], [10 if room else 0, 25, 65])[0]
        truth["attempt"] = (
            truth["best"] + {"gain": score.gain, "loss": -ideas.uniform(1, 10), "none": 0}[kind]
        )
        found = drive(rule.compare(measure("attempt"), best, noise))
        noise = found.noise
        tally.update({"attempts": 1, kind: 1, f"{kind} kept": found.kept})
        if found.kept:
            change = score.mean(truth["attempt"]) - score.mean(truth["best"])
            truth["best"], best = truth["attempt"], found.score
            tally.update(kept=1, covered=abs(found.gain - change) <= (found.spread or 0))


def simulate(rule, score, seeds, runs):
    tally = Counter()
    for run in range(runs):
        night(rule, score, f"{seeds} {run}", tally)
    return {
        "false": tally["none kept"] / tally["none"],
        "found": tally["gain kept"] / tally["gain"],
        "cost": tally["measurements"] / tally["attempts"],
        "covered": tally["covered"] / tally["kept"],
    }


def main(seeds="report", runs=300):
    print("| Noise | Rule | No-gain attempts kept | Gains kept | Measurements an attempt | Spread holds |")
    print("|---|---|---|---|---|---|")
    for name, score in (MACHINES | SEEMINGLY_EXACT | HARDER).items():
        for title, repeats in {"default": None, "one measurement": 1}.items():
            found = simulate(Rule(maximize=True, repeats=repeats), score, seeds, int(runs))
            covered = "" if repeats else f"{found['covered']:.0%}"
            cells = [name, title, f"{found['false']:.2%}", f"{found['found']:.1%}", f"{found['cost']:.2f}"]
            print(f"| {' | '.join(cells)} | {covered} |", flush=True)
    print("\n| Gain, under normal noise | Rule | Gains kept | No-gain attempts kept | Measurements |")
    print("|---|---|---|---|---|")
    for gain, repeats in [(1, None), (2, None), (5, None), (2, 10), (1, 30)]:
        found = simulate(Rule(maximize=True, repeats=repeats), Score(gain=gain), seeds, int(runs) // 5)
        cells = [str(gain), f"`--repeats {repeats}`" if repeats else "default", f"{found['found']:.1%}"]
        print(f"| {' | '.join(cells)} | {found['false']:.2%} | {found['cost']:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
