"""A noisy score: what is kept, what it costs, what is said of it, and what a crash loses."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.noise import MACHINES, SEEMINGLY_EXACT, simulate
from loopwarden import Controller, Reason, UsageError, open_store
from loopwarden.optimise.noise import Noise, Rule
from loopwarden.optimise.wording import show_estimate
from loopwarden.workspace import Workspace, report, restore
from tests.workspace.jobs import agent, attempts, contents, events, fill, run, told, tries, write

JITTER = [0, 2, -1, 1, -2, 0, 1, -1]
AT_START = len(JITTER)


@pytest.fixture(autouse=True)
def start_at_100(folder):
    fill(folder, {"n": "100"})


class Bench:
    """A score of n plus an error that is known for each measurement. It lists the versions that it saw."""

    def __init__(self, tmp_path):
        self.log, self.errors = tmp_path / "measured", tmp_path / "errors"
        self.log.touch()
        self.plan()

    def plan(self, *first):
        self.errors.write_text("".join(f"{error}\n" for error in [*JITTER, *first, *JITTER * 20]))

    def job(self, file="n", then=":"):
        error = f'$(sed -n "$(wc -l < {self.log})p" {self.errors})'
        score = f"n=$(cat {file}); echo $n >> {self.log}; {then}; echo $(( n + {error} ))"
        return {"score": score, "maximize": True, "sandbox": "off"}

    def killing(self, measurement):
        """The job with a score that writes a file, and kills its driver during this measurement."""
        kill = f"[ $(wc -l < {self.log}) = {measurement} ] && kill -9 $DRIVER && sleep 60"
        return self.job(then=f"echo $n > result; {kill}")

    def measured(self):
        return [int(line) for line in self.log.read_text().split()]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def verdicts():
    return [(each["kept"], each["within_noise"]) for each in attempts()[1:]]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.slow
def test_the_rule_keeps_real_gains_and_hardly_any_luck_at_a_small_cost(machine):
    found = simulate(Rule(maximize=True), MACHINES[machine], "test", runs=40)
    # Few runs, so the bounds are wider than those that the benchmark meets.
    assert found["false"] <= 0.01 and found["found"] >= 0.87 and found["cost"] <= 2.6


@pytest.mark.slow
@pytest.mark.parametrize("score", SEEMINGLY_EXACT)
def test_a_score_that_looks_exact_at_first_keeps_hardly_any_luck(score):
    found = simulate(Rule(maximize=True), SEEMINGLY_EXACT[score], "test", runs=200)
    assert found["false"] <= 0.01 and found["found"] >= 0.9


def decide(rule, best, attempt, noise=None):
    """The rule's verdict, given the scores that each version gives in turn."""
    scores = {"best": iter(best), "attempt": iter(attempt)}
    measuring, score = rule.compare(next(scores["attempt"]), next(scores["best"]), noise or Noise()), None
    try:
        while True:
            score = next(scores[measuring.send(score)])
    except StopIteration as end:
        return end.value


def test_one_tick_of_a_coarse_timer_is_no_gain():
    found = decide(Rule(maximize=False), [5, 5, 4, *[5] * 20], [4, 4, 4, *[5] * 20])
    assert (found.kept, found.within_noise) == (False, True)


@pytest.mark.parametrize(
    ("best", "attempt"),
    [([5] * 30, [4, *[5] * 20]), ([5] * 5 + [4] * 30, [4] * 20)],
    ids=["a lucky tick", "a machine that got faster"],
)
def test_a_score_that_only_looked_exact_gives_no_gain(best, attempt):
    found = decide(Rule(maximize=False), best, attempt)
    assert not found.kept and not found.noise.exact


def test_a_pass_rate_that_leaves_zero_is_noisy_from_then_on():
    rule, rates = Rule(maximize=True), [0.5, 0.4, 0.6, 0.5, 0.4, 0.5, 0.6] * 5
    gain = decide(rule, [0] * 30, rates)
    assert gain.kept and not decide(rule, rates, [0.7, *rates], gain.noise).kept


def test_a_score_that_is_exact_but_for_a_rare_failure_can_gain_a_little():
    assert decide(Rule(maximize=True), [90, 90, 0, *[90] * 20], [91] * 20).kept


def test_a_slow_spell_in_the_best_versions_turns_is_no_gain():
    best = [100 + error for error in JITTER] + [80, 80] + [100] * 20
    assert not decide(Rule(maximize=True), best, [104, 101, 100, 101, *[100] * 20]).kept


def test_a_gain_is_found_after_the_machine_has_got_slower_for_good():
    before = Noise([1.0, 2.0, 1.0], [100.0] * 9, age=2)
    found = decide(Rule(maximize=True), [100, *[50] * 9], [70] * 9, before)
    assert (found.kept, found.gain) == (True, 20)


@pytest.mark.parametrize(
    ("value", "spread", "shown"),
    [
        (-1271.4, 364, "-1270 ± 360"),
        (1234.56, 2.04, "1234.6 ± 2"),
        (-0.001, 0.3, "0 ± 0.3"),
        (5.0, None, "5"),
    ],
)
def test_an_estimate_shows_no_more_digits_than_its_spread_allows(value, spread, shown):
    assert show_estimate(value, spread) == shown


def test_the_noise_is_measured_again_when_the_gains_have_added_up_to_much():
    rule = Rule(maximize=False)
    first = decide(rule, [1000 + 10 * error for error in JITTER * 2], [800] * 9)
    second = decide(rule, [800] * 9, [600] * 9, first.noise)
    third = decide(rule, [600 + error for error in JITTER * 2], [590] * 9, second.noise)
    assert first.kept and second.kept and third.kept
    assert third.spread < first.spread / 5


def test_a_gain_is_found_after_the_noise_has_shrunk():
    rule, quiet = Rule(maximize=True), [1000 + error for error in JITTER * 2]
    found = decide(rule, [1000 + 50 * error for error in JITTER], [1000])
    for score in quiet[:8]:
        found = decide(rule, quiet, [score] * 20, found.noise)
    found = decide(rule, quiet, [1020] * 20, found.noise)
    assert found.kept and found.spread < 5


@pytest.mark.slow
def test_the_model_is_given_no_figure_for_noise_that_has_yet_to_be_measured_again(folder, bench):
    run(folder, [*tries(200), lambda request: str(request.messages)], **bench.job())
    said = events("replied")[-1].message.text
    assert "The best score so far is 200" in said and "standard deviation" not in said


@pytest.mark.slow
def test_after_a_drift_a_gain_is_shown_with_the_score_that_it_was_measured_against(folder, bench):
    bench.plan(*[50] * 5)
    run(folder, tries(120), **bench.job())
    text = report(open_store(), "job")
    assert "| 170 | 150 | +20 ± " in text and "add up" not in text


def test_a_kept_score_has_no_more_digits_than_its_measurements_need():
    found = decide(Rule(maximize=True), [error / 1000 for error in JITTER * 2], [0.1, 0.1, 0.2])
    assert (found.kept, found.score) == (True, 0.15)


@pytest.mark.slow
def test_an_exact_score_is_measured_again_only_for_a_gain(folder, bench):
    bench.errors.write_text("0\n" * 20)
    run(folder, tries(101, 99), **bench.job())
    assert bench.measured() == [100] * 5 + [101, 101, 100, 99]
    assert [(each["gain"], each["spread"]) for each in attempts()[1:]] == [(1, None), (-2, None)]
    assert "±" not in told() + report(open_store(), "job")


@pytest.mark.slow
def test_luck_is_undone_and_a_real_gain_is_kept_without_its_lucky_first_score(folder, bench):
    bench.plan(9, -1, 0, 0, -1, 30, 0, 0, 0, 0)
    script = [write("note", "a comment"), "A comment.", *tries(120)]
    run(folder, script, **bench.job())
    assert verdicts() == [(False, True), (True, False)]
    assert bench.measured()[-5:] == [120, 120, 100, 100, 120]
    assert contents(folder) == {"n": b"120"}
    last = attempts()[-1]
    assert (last["best"], last["gain"], last["measurements"]) == (120, 20, 5)
    gain = f"+20 ± {last['spread']:.2g}"
    assert "The score is noisy" in told() and ", within noise) and was undone" in told()
    assert f"scored 120 (gain {gain}), the best so far" in told()
    text = report(open_store(), "job")
    assert f"| 120 | 100 | {gain} | kept |" in text and ", within noise | not kept | A comment. |" in text
    assert "1 gain: the score went from 100 to 120" in text


@pytest.mark.slow
def test_a_bound_worker_is_held_to_the_same_rule(folder, home, bench):
    bench.plan(9, 0, 0, 0)
    controller = Controller(home=home, run_id="job", max_steps=3)
    job, prompts = Workspace(folder, **bench.job()).bind(controller), []

    @controller.on_enter_execute
    def work(ctx):
        prompts.append(job.prompt())
        fill(folder, {"note": "a comment"} if ctx.cycle == 1 else {"n": "120"})

    controller.run()
    assert verdicts()[:2] == [(False, True), (True, False)]
    assert "within noise" in prompts[1] and "The best score so far is 100" in prompts[1]


@pytest.mark.slow
def test_repeats_fixes_the_number_of_pairs_and_one_believes_the_first_score(folder, bench):
    run(folder, tries(120), repeats=4, **bench.job())
    assert bench.measured()[AT_START:] == [120, *[120, 100, 100, 120] * 2]
    bench.log.write_text("")
    agent(folder, [write("note", ""), "Luck."], repeats=1, **bench.job()).run("the goal")
    assert (bench.measured(), "note" in contents(folder)) == ([120, 120], True)


@pytest.mark.parametrize("least", [0.1, "50%"])
@pytest.mark.slow
def test_a_gain_below_the_least_is_undone(folder, least):
    fill(folder, {"n": "0.2"})
    run(folder, tries(0.29, 0.3), score="cat n", maximize=True, min_gain=least)
    assert verdicts() == [(False, False), (True, False)]
    assert "too small a gain to keep" in told() and "| too small a gain |" in report(open_store(), "job")


@pytest.mark.slow
def test_the_least_gain_holds_for_a_noisy_score(folder, bench):
    run(folder, tries(112, 125), min_gain="20%", **bench.job())
    assert verdicts() == [(False, False), (True, False)]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"repeats": 0}, "repeats must be from 1 to 100"),
        ({"min_gain": "-1%"}, "min_gain cannot be negative"),
        ({"min_gain": "a lot"}, "min_gain must be a number"),
        ({"min_gain": 1}, "min_gain needs a score"),
    ],
)
def test_a_bad_setting_is_refused(folder, job, words):
    with pytest.raises(UsageError, match=words):
        Workspace(folder, **job)


@pytest.mark.slow
def test_each_version_is_scored_as_its_own_check_built_it(folder, bench):
    fill(folder, {".gitignore": "built"})
    run(folder, tries(120), until="cp n built", **bench.job("built"))
    assert (bench.measured()[AT_START:], verdicts()) == ([120, 120, 100, 100, 120], [(True, False)])


@pytest.mark.slow
def test_an_attempt_that_fails_when_it_is_measured_again_is_undone(folder, bench):
    run(folder, tries(120), **bench.job(then=f"[ $(wc -l < {bench.log}) = {AT_START + 5} ] && exit 1"))
    assert (attempts()[-1]["score"], contents(folder)) == (None, {"n": b"100"})
    assert "not when it was measured again" in told()


@pytest.mark.slow
def test_the_last_draft_is_confirmed_like_any_attempt(folder, bench):
    assert run(folder, [write("n", 120)], **bench.job()).stop_reason is Reason.MAX_STEPS
    assert (attempts()[-1]["measurements"], contents(folder)) == (5, {"n": b"120"})


PROGRAM = """
import os, sys
from tests.workspace.jobs import agent, tries
os.environ["DRIVER"] = str(os.getpid())
script, score = tries(120)[: int(sys.argv[3])], sys.argv[2]
job = {"score": score, "maximize": True, "sandbox": "off", "env": "DRIVER"}
agent(sys.argv[1], script, **job).run("the goal", run_id="job")
"""


def killed(folder, bench, measurement, steps=2):
    """Run until a kill -9 during this measurement. Returns an agent that can take the run up."""
    job = bench.killing(measurement)
    command = [sys.executable, "-c", PROGRAM, folder, job["score"], str(steps)]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    assert subprocess.run(command, env=env).returncode == -9
    return agent(folder, [], {"max_steps": steps}, **job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measurement", "steps"),
    [(4, 2), (AT_START + 2, 2), (AT_START + 3, 2), (AT_START + 5, 2), (AT_START + 4, 1)],
    ids=["the start", "the attempt's turn", "the best's turn", "the last turn", "while closing"],
)
def test_a_kill_in_a_confirmation_repeats_only_the_measurement_that_it_cut_short(
    folder, bench, measurement, steps
):
    job = killed(folder, bench, measurement, steps)
    job.model = agent(folder, tries(120)).model
    assert job.resume("job").stop_reason is Reason.MAX_STEPS
    whole = [*[100] * AT_START, 120, 120, 100, 100, 120]
    assert bench.measured() == whole[:measurement] + whole[measurement - 1 :]
    assert (contents(folder), verdicts()) == ({"n": b"120", "result": b"120\n"}, [(True, False)])
    assert len([event for event in events("noted") if event.name in ("trial", "sample")]) == len(whole)


@pytest.mark.slow
@pytest.mark.parametrize("measurement", [AT_START + 2, AT_START + 3])
def test_a_run_that_is_cancelled_after_such_a_kill_leaves_the_best(folder, bench, measurement):
    assert killed(folder, bench, measurement).cancel("job").stop_reason is Reason.CANCELLED
    assert contents(folder) == {"n": b"100", "result": b"100\n"}


@pytest.mark.slow
def test_an_edit_in_place_after_such_a_kill_is_named_and_can_be_got_back(folder, bench):
    job = killed(folder, bench, AT_START + 3)
    fill(folder, {"mine": "an edit"})
    job.resume("job")
    snapshot = re.search(r"\| (\w+) \| mine \|", report(job.store, "job"))[1]
    restore(job.store, "job", snapshot=snapshot, paths=["mine"])
    assert contents(folder) == {"n": b"120", "result": b"120\n", "mine": b"an edit"}


BOUND = """
import os, pathlib, sys
from loopwarden import Controller
from loopwarden.workspace import Workspace
os.environ["DRIVER"] = str(os.getpid())
folder, home, score, method = sys.argv[1:]
controller = Controller(home=home, run_id="job")
Workspace(folder, score=score, maximize=True, target=110, sandbox="off", env="DRIVER").bind(controller)
controller.on_enter_execute(lambda ctx: pathlib.Path(folder, "n").write_text("120"))
print(getattr(controller, method)().stop_reason)
"""


@pytest.mark.slow
def test_a_bound_job_takes_up_its_confirmation_after_a_kill(folder, home, bench):
    command = [sys.executable, "-c", BOUND, folder, home, bench.killing(AT_START + 4)["score"]]
    assert subprocess.run([*command, "run"]).returncode == -9
    assert subprocess.run([*command, "resume"], capture_output=True, text=True).stdout == "completed\n"
    assert bench.measured()[AT_START:] == [120, 120, 100, 100, 100, 120]
    assert contents(folder) == {"n": b"120", "result": b"120\n"}
