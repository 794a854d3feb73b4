"""The optimiser's rule for scores that come example by example, beside gepa's default acceptance rule.

`python -m benchmarks.examples [SEEDS] [RUNS]`. SEEDS names a family of seeds. The rule's constants were
chosen on the family "tune", and the docs give the default one, "report".
"""

import random
import sys
from collections import Counter

from gepa.proposer.base import CandidateProposal
from gepa.strategies.acceptance import StrictImprovementAcceptance

from loopwarden.optimise.noise import Rule
from loopwarden.optimise.paired import PairedRule

EXAMPLES = 200
CANDIDATES = 30
GEPA_BATCH = 3  # gepa.optimize's default `reflection_minibatch_size`


# A version is the set of examples that it really solves. A judge scores one answer.
def wrong_one_time_in(times):
    return lambda chance, solved: float(solved != (chance.random() < 1 / times))


JUDGES = {
    "Wrong 1 time in 10": wrong_one_time_in(10),
    "Wrong 1 time in 5": wrong_one_time_in(5),
    "A grade with a deviation of 0.4": lambda chance, solved: chance.gauss(solved, 0.4),
}


def changed(best, points, chance, size):
    """A candidate that is this many points better. It also trades a twentieth of the examples for others."""
    gain, traded = round(points * size / 100), size // 20
    lost = chance.sample(sorted(best), traded + max(0, -gain))
    won = chance.sample(sorted(set(range(size)) - best), traded + max(0, gain))
    return best.difference(lost).union(won)


def drive(asking, answer):
    try:
        asked = next(asking)
        while True:
            asked = asking.send(answer(asked))
    except StopIteration as end:
        return end.value


def night(judge, seed, tallies, points=15, size=EXAMPLES):
    """One run. One candidate in ten is better, and the rest are as good as the best: the hardest case.

    gepa's rule keeps no state, so it judges each of the same candidates against the same best version.
    """
    ideas, chance = random.Random(f"{seed} ideas"), random.Random(f"{seed} judge")
    rule, versions = (
        PairedRule(Rule(maximize=True)),
        {"best": set(ideas.sample(range(size), size * 35 // 100))},
    )

    def score(version, examples=range(size), who="loopwarden"):
        tallies[who]["calls"] += len(examples)
        return [judge(chance, example in versions[version]) for example in examples]

    def gepa_keeps(who, batch_size):
        batch = chance.sample(range(size), min(size, batch_size))
        before, after = score("best", batch, who), score("attempt", batch, who)
        proposal = CandidateProposal({}, [], subsample_scores_before=before, subsample_scores_after=after)
        if kept := StrictImprovementAcceptance().should_accept(proposal, None):
            score("attempt", who=who)  # gepa then scores it on all the examples
        return kept

    pairing = drive(rule.calibrate(score("best")), score)
    for who in ("gepa", "gepa, whole"):
        score("best", who=who)
    better = ideas.sample(range(CANDIDATES), CANDIDATES // 10)
    for number in range(CANDIDATES):
        kind = "better" if number in better else "no better"
        versions["attempt"] = changed(versions["best"], points if number in better else 0, ideas, size)
        first = drive(rule.race(pairing, number), lambda batch: score("attempt", batch))
        found = drive(rule.compare(first, pairing), score)
        verdicts = {"gepa": gepa_keeps("gepa", GEPA_BATCH), "gepa, whole": gepa_keeps("gepa, whole", size)}
        for who, kept in {"loopwarden": found.kept, **verdicts}.items():
            tallies[who].update({"candidates": 1, kind: 1, f"{kind} kept": kept})
        pairing = found.noise
        if found.kept:
            versions["best"] = versions["attempt"]


RULES = {"loopwarden": "loopwarden", "gepa": "gepa's default", "gepa, whole": "gepa, on all the examples"}


def simulate(judge, seeds, runs, points=15, size=EXAMPLES):
    tallies = {who: Counter() for who in RULES}
    for run in range(runs):
        night(judge, f"{seeds} {run}", tallies, points, size)
    return {
        who: {
            "false": tally["no better kept"] / tally["no better"],
            "found": tally["better kept"] / tally["better"],
            "calls": tally["calls"] / tally["candidates"],
        }
        for who, tally in tallies.items()
    }


def main(seeds="report", runs=300):
    print("| Judge | Rule | No better, kept | Better, kept | Judge calls a candidate | In full passes |")
    print("|---|---|---|---|---|---|")
    for name, judge in JUDGES.items():
        for who, found in simulate(judge, seeds, int(runs)).items():
            shares = f"{found['false']:.2%} | {found['found']:.1%}"
            calls = f"{found['calls']:.0f} | {found['calls'] / EXAMPLES:.2f}"
            print(f"| {name} | {RULES[who]} | {shares} | {calls} |", flush=True)
    print("\n| Examples | Gain, in points | No better, kept | Better, kept | In full passes |")
    print("|---|---|---|---|---|")
    for size, points in [(200, 5), (200, 10), (60, 15), (20, 15)]:
        found = simulate(JUDGES["Wrong 1 time in 10"], seeds, int(runs), points, size)["loopwarden"]
        cells = f"{found['false']:.2%} | {found['found']:.1%} | {found['calls'] / size:.2f}"
        print(f"| {size} | {points} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
