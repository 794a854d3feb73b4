"""Which of the numbers that a command prints is the score."""

import pytest

from loopwarden import UsageError
from loopwarden.workspace import Workspace
from loopwarden.workspace.judge.scores import Ambiguous, read_score
from tests.workspace.jobs import attempts, contents, events, fill, run, write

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
    assert read_score(output, "loss", first=True) == 1.17


@pytest.mark.parametrize(
    "output",
    [f"{THREE}0.9", f"{THREE}Score: 0.9", "Loaded 200 examples\nf1: 0.9", "f1: 0.2\nf1: 0.9", "0.9 seconds"],
)
def test_a_last_line_that_is_plainly_the_score_needs_none(output):
    assert read_score(output, first=True) == 0.9


def test_a_metric_is_found_by_its_last_words_if_no_other_ends_so():
    assert read_score("INFO Final Loss: 1,234.5 ms", "loss") == 1234.5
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
