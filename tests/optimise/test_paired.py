"""The rule for a score that comes example by example."""

import random

import pytest

from benchmarks.examples import JUDGES, drive, simulate
from loopwarden.optimise.noise import Rule
from loopwarden.optimise.paired import PairedRule

RULE = PairedRule(Rule(maximize=True))


def verdicts(best, attempts, rule=RULE):
    """Each is a function that gives one pass. It yields each verdict, with the examples that were raced."""
    pairing = drive(rule.calibrate(best()), lambda _: best())
    for seed, attempt in enumerate(attempts):
        whole, versions = attempt(), {"best": best, "attempt": attempt}
        first = drive(rule.race(pairing, seed), lambda batch, whole=whole: [whole[at] for at in batch])
        found = drive(rule.compare(first, pairing), lambda version, versions=versions: versions[version]())
        pairing, best = found.noise, attempt if found.kept else best
        yield found, len(first) - first.count(None)


def verdict(best, attempt, rule=RULE):
    return next(verdicts(lambda: best, [lambda: attempt], rule))


@pytest.mark.slow
def test_it_keeps_the_better_candidates_and_hardly_any_others_where_gepas_rule_keeps_many():
    found = simulate(JUDGES["Wrong 1 time in 10"], "test", runs=60)
    ours = found["loopwarden"]
    assert ours["false"] <= 0.01 and ours["found"] >= 0.9 and ours["calls"] < 1.5 * 200
    assert found["gepa"]["false"] > 0.2


def test_a_plain_loser_is_dropped_after_a_tenth_of_the_examples():
    found, raced = verdict([1, 1, 1, 0] * 50, [0] * 200)
    assert (found.kept, found.within_noise, raced) == (False, False, 20)
    assert abs(found.gain + 0.75) < found.spread


@pytest.mark.parametrize("at", range(0, 200, 23))
def test_an_exact_gain_on_one_example_is_found_wherever_it_is(at):
    found, _ = verdict([0] * 200, [int(each == at) for each in range(200)])
    assert (found.kept, found.gain, found.spread) == (True, 0.005, None)


def test_hard_and_easy_examples_cancel_out():
    chance, sizes = random.Random(1), [10.0**power for power in range(-2, 4)] * 10

    def timed(saved):
        return lambda: [size - saved + chance.gauss(0, 0.001) for size in sizes]

    found, _ = next(verdicts(timed(0), [timed(0.002)], PairedRule(Rule(maximize=False))))
    assert found.kept and found.gain == pytest.approx(0.002, abs=0.0005)


def test_the_rounding_of_a_sum_is_no_gain():
    assert not verdict([0.3, 0.0], [0.1, 0.2])[0].kept


@pytest.mark.parametrize(("least", "kept"), [("0.1", True), ("0.11", False), ("20%", True), ("21%", False)])
def test_a_gain_must_reach_the_least(least, kept):
    rule = PairedRule(Rule(maximize=True, min_gain=least))
    found, _ = verdict([1] * 5 + [0] * 5, [1] * 6 + [0] * 4, rule)
    assert (found.kept, found.within_noise) == (kept, False)


NOISES = {
    "one example": lambda chance: [chance.gauss(0, 1)],
    "three coins": lambda chance: [chance.randrange(2) for _ in range(3)],
    "one coin among many exact examples": lambda chance: [chance.randrange(2), *[0, 1] * 15],
    "rare flips": lambda chance: [chance.random() < 0.02 for _ in range(30)],
    "a machine whose speed varies": lambda chance: [
        speed + chance.gauss(0, 0.1) for speed in [chance.gauss(0, 1)] * 30
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_luck_is_hardly_ever_kept_whatever_the_noise(noise):
    chance = random.Random(noise)

    def same():
        return NOISES[noise](chance)

    kept = [found.kept for _ in range(150) for found, _ in verdicts(same, [same] * 30)]
    assert sum(kept) <= 0.01 * len(kept), sum(kept) / len(kept)
