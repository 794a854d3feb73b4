"""Which of the numbers that a command prints is the score."""

import pytest

from loopwarden import UsageError
from loopwarden.workspace import Workspace
from loopwarden.workspace.judge.scores import Ambiguous, read_score
from loopwarden.workspace.judge.units import converted
from tests.workspace.jobs import agent, attempts, contents, events, fill, pause, run, write

THREE = "loss: 1.17\nseconds: 60\nlayers: 6\n"


@pytest.mark.parametrize(
    "output",
    [
        THREE,
        "loss 1.17\nseconds 60",
        "loss=1.17 seconds=60",
        '{"loss":1.17,"seconds":60}',
        '{\n  "loss": 1.17,\n  "seconds": 60\n}',
        "loss: 1.17\nDone in 60s",
        "loss: 1.17\n60 seconds",
        "loss: 1.17\nDone.",
        "| loss | 1.17 |\n| seconds | 60 |",
        "step 1, loss: 9\nstep 2, loss: 1.17",
        "\x1b[1mloss\x1b[0m (mean): 1.17\nval_loss: 2",
    ],
)
def test_output_with_several_numbers_needs_a_metric(output):
    with pytest.raises(Ambiguous, match="--metric loss"):
        read_score(output, first=True)
    assert read_score(output, "loss", first=True).number == 1.17


@pytest.mark.parametrize(
    "output",
    [f"{THREE}0.9", f"{THREE}Score: 0.9", "Loaded 200 examples\nf1: 0.9", "f1: 0.2\nf1: 0.9", "0.9 seconds"],
)
def test_a_last_line_that_is_plainly_the_score_needs_none(output):
    assert read_score(output, first=True).number == 0.9


def test_a_metric_is_found_by_its_last_words_if_no_other_ends_so():
    assert read_score("INFO Final Loss: 1,234.5 ms", "loss") == (1234.5, "ms")
    with pytest.raises(Ambiguous, match="--metric 'train loss' or --metric 'val loss'"):
        read_score("train loss: 1\nval loss: 2", "loss")


@pytest.mark.parametrize("last", ["nan", "-inf", "None", "1,500", "3/5", "1m30s", "1e999"])
def test_a_metric_whose_last_value_is_no_number_gives_no_score(last):
    with pytest.raises(ValueError, match="exactly one number"):
        read_score(f"loss: 1\nloss: {last}", "loss")


@pytest.mark.parametrize("job", [{}, {"metric": "los"}, {"until": "false"}], ids=str)
def test_the_metric_is_asked_for_before_any_spend(folder, job):
    fill(folder, {"out": THREE})
    with pytest.raises(UsageError, match="--metric loss or --metric seconds or --metric layers"):
        run(folder, ["Done."], score="cat out", minimize=True, **job)
    assert not events("replied")


@pytest.mark.slow
def test_the_metric_is_what_is_optimised(folder):
    fill(folder, {"out": THREE})
    worse, better = "loss: 2\nlayers: 1", "loss: 1\nlayers: 9"
    script = [write("out", worse), "Fewer layers.", write("out", better), "More layers."]
    run(folder, script, score="cat out", metric="loss", minimize=True)
    assert [(each["score"], each["kept"]) for each in attempts()] == [(1.17, True), (2, False), (1, True)]
    assert contents(folder) == {"out": better.encode()}


@pytest.mark.slow
def test_a_worker_may_print_more_above_the_score(folder):
    fill(folder, {"out": "loss: 2"})
    run(folder, [write("out", "layers: 6\nloss: 1"), "Done."], score="cat out", minimize=True)
    assert attempts()[-1]["best"] == 1


def test_a_metric_needs_a_score(folder):
    with pytest.raises(UsageError, match="metric needs a score"):
        Workspace(folder, metric="loss")


def prints(folder, first, *later, **job):
    """A run whose score command prints these in turn."""
    fill(folder, {"out": first})
    script = [line for text in later for line in (write("out", text), "Next.")]
    night = agent(folder, script, score="cat out", minimize=True, repeats=1, sandbox="off", **job)
    return night.run("the goal", run_id="job")


def test_a_time_is_compared_in_the_unit_of_the_first_score(folder):
    result = prints(folder, "900 ms", "1.2 s", "0.7s")
    assert [(each["score"], each["kept"]) for each in attempts()] == [(900, True), (1200, False), (700, True)]
    assert result.headline == "1 gain: the score went from 900 to 700"


def test_a_unit_that_cannot_be_converted_gives_no_score_and_the_worker_is_told(folder):
    result = prints(folder, "size: 900 KB", "size: 1.2 MB", metric="size")
    assert (result.headline, contents(folder)) == (
        "No gain: the score stayed at 900",
        {"out": b"size: 900 KB"},
    )
    assert "'MB', and the first score's was 'KB'" in events("evaluation")[0].feedback


@pytest.mark.parametrize(
    ("first", "later", "score"),
    [
        ("1.2 s", "900ms", 0.9),
        ("took 59 seconds.", "took 1.1 minutes.", 66),
        ("1.5 ms", "950 µs", 0.95),
        ("time (ms): 900", "time (s): 1.2", 1200),
        ("900 [ms]", "1.2 [s]", 1200),
        ("900 ns/op", "1.2 us/op", 1200),
        ("1000 KiB/s", "1.5 MiB/s", 1536),
        ("90 rows/min", "2 rows/s", 120),
        ("3 errors", "1 error", 1),
        ("2 queries", "1 query", 1),
        ("2 misses", "1 miss", 1),
        ("1 day", "2 days", 2),
        ("5 ms", "0", 0),
        ("9 (slow)", "5 (fast)", 5),
        ("900", "1.2 s", None),
        ("0.93", "94%", None),
        ("900 ms", "1.2", None),
        ("59s", "1.2m", None),
        ("1.2 it/s", "1.1 s/it", None),
        ("900 ops/s", "1.2 Kops/s", None),
        ("900 mW", "1.2 MW", None),
    ],
)
def test_a_score_is_converted_to_the_first_unit_or_else_refused(first, later, score):
    reading, unit = read_score(later), read_score(first).unit
    if score is None:
        with pytest.raises(ValueError, match="unit"):
            converted(reading, unit)
    else:
        assert converted(reading, unit) == score


@pytest.mark.parametrize(
    ("output", "unit"),
    [("t=1.2s n=5", "s"), ("t=1.2 n=5", ""), ("t: 1.2 ms, n: 5", "ms"), ("| t (ms) | 1.2 | (s)", "ms")],
)
def test_a_metric_has_only_its_own_unit(output, unit):
    assert read_score(output, "t") == (1.2, unit)


@pytest.mark.slow
def test_the_holdout_has_a_unit_of_its_own(folder):
    result = prints(folder, "1.5 s\n9", "800 ms\n5", holdout="head -n 1 out")
    assert result.headline == "1 gain: the holdout went from 1.5 to 0.8, and the score went from 9 to 5"


@pytest.mark.slow
def test_a_target_keeps_its_unit_in_a_run_that_continues(folder):
    prints(folder, "1.2 s", "900 ms", target=0.5)
    script = [write("out", "400 ms"), "Faster."]
    result = agent(folder, script, score="cat out", minimize=True, target=0.5).continue_from("job")
    assert (result.state, result.headline) == ("complete", "1 gain: the score went from 0.9 to 0.4")


@pytest.mark.slow
def test_another_metric_of_the_same_command_has_a_unit_of_its_own(folder):
    prints(folder, "each: 9 ms\ntotal: 3 s", "each: 8 ms\ntotal: 3 s", metric="each")
    script = [write("out", "each: 4 ms\ntotal: 1.5 s"), "Faster."]
    night = agent(folder, script, score="cat out", metric="total", minimize=True, target=2, sandbox="off")
    result = night.continue_from("job")
    assert (result.state, result.headline) == ("complete", "1 gain: the score went from 3 to 1.5")


@pytest.mark.slow
def test_the_users_edit_may_change_the_unit(folder):
    fill(folder, {"out": "900 KB"})
    night = agent(folder, [pause, write("out", "0.5 MB"), "Less."], score="cat out", minimize=True)
    assert night.run("the goal", run_id="job").parked
    fill(folder, {"out": "0.9 MB"})
    night.resume("job")
    assert contents(folder) == {"out": b"0.5 MB"}
