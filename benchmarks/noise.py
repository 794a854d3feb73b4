"""The optimiser's rule on simulated scores, beside the rule that believes one measurement.

`python -m benchmarks.noise [SEEDS] [RUNS]`. SEEDS names a family of seeds. The rule's constants were chosen
on the family "tune", and the docs give the default one, "report".
"""

import random
import sys
from collections import Counter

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


MACHINES = {
    "Normal": normal,
    "Outliers, 5%, either way": outliers,
    "Outliers, 5%, all worse": lambda chance: outliers(chance, signs=[-1]),
    "Drift": drift,
}
HARDER = {
    "Outliers, 10%, all worse": lambda chance: outliers(chance, 0.1, [-1]),
    "Slow spells": slow_spells,
    "Lasting jumps": jumps,
    "A busy start": busy_start,
}


def night(rule, machine, seed, tally, gain=GAIN):
    """One run, in which 10% of the attempts are gains, 25% are losses and the rest change nothing."""
    ideas, errors = random.Random(f"{seed} ideas"), machine(random.Random(f"{seed} errors"))
    truth = {"best": 1000}

    def measure(version):
        tally["measurements"] += 1
        return truth[version] + next(errors)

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
        kind = ideas.choices(["gain", "loss", "none"], [10, 25, 65])[0]
        change = {"gain": gain, "loss": -ideas.uniform(1, 10), "none": 0}[kind]
        truth["attempt"] = truth["best"] + change
        found = drive(rule.compare(measure("attempt"), best, noise))
        noise = found.noise
        tally.update({"attempts": 1, kind: 1, f"{kind} kept": found.kept})
        if found.kept:
            truth["best"], best = truth["attempt"], found.score
            tally.update(kept=1, covered=abs(found.gain - change) <= (found.spread or 0))


def simulate(rule, machine, seeds, runs, gain=GAIN):
    tally = Counter()
    for run in range(runs):
        night(rule, machine, f"{seeds} {run}", tally, gain)
    return {
        "false": tally["none kept"] / tally["none"],
        "found": tally["gain kept"] / tally["gain"],
        "cost": tally["measurements"] / tally["attempts"],
        "covered": tally["covered"] / tally["kept"],
    }


def main(seeds="report", runs=300):
    print("| Noise | Rule | No-gain attempts kept | Gains kept | Measurements an attempt | Spread holds |")
    print("|---|---|---|---|---|---|")
    for name, machine in (MACHINES | HARDER).items():
        for title, repeats in {"default": None, "one measurement": 1}.items():
            found = simulate(Rule(maximize=True, repeats=repeats), machine, seeds, int(runs))
            covered = "" if repeats else f"{found['covered']:.0%}"
            cells = [name, title, f"{found['false']:.2%}", f"{found['found']:.1%}", f"{found['cost']:.2f}"]
            print(f"| {' | '.join(cells)} | {covered} |", flush=True)
    print("\n| Gain, under normal noise | Rule | Gains kept | No-gain attempts kept | Measurements |")
    print("|---|---|---|---|---|")
    for gain, repeats in [(1, None), (2, None), (5, None), (2, 10), (1, 30)]:
        found = simulate(Rule(maximize=True, repeats=repeats), normal, seeds, int(runs) // 5, gain)
        cells = [str(gain), f"`--repeats {repeats}`" if repeats else "default", f"{found['found']:.1%}"]
        print(f"| {' | '.join(cells)} | {found['false']:.2%} | {found['cost']:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
