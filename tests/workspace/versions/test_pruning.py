"""`prune` frees discarded versions, and no other."""

import os

import pytest

from loopwarden import UsageError, open_store
from loopwarden.workspace import WorkspaceError, diff, restore
from tests.support.processes import cli
from tests.workspace.jobs import HIGHEST, agent, attempts, contents, fill, pause, run, tries, write


def prune(age="0s"):
    done = cli("prune", "--older-than", age)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def megabytes(home):
    return sum(file.stat().st_size for file in home.glob("snapshots/*/objects/*/*")) // 10**6


@pytest.mark.slow
def test_each_copy_of_a_file_that_the_score_rewrites_goes_unless_its_version_was_kept(folder, home):
    fill(folder, {"n": "5"})
    score = "head -c 2000000 /dev/urandom > model; cat n"
    run(folder, tries(1, 7, 2, 3), score=score, maximize=True, repeats=1)
    store, best = open_store(), contents(folder)
    prune("1h")
    assert megabytes(home) == 10
    assert "freed 6.0 MB" in prune()
    assert megabytes(home) == 4
    for step, number in {0: "5", 4: "7"}.items():
        restore(store, "job", step)
        assert (folder / "n").read_text() == number
    with pytest.raises(UsageError, match="pruned"):
        restore(store, "job", 2)
    with pytest.raises(WorkspaceError, match="pruned"):
        diff(store, "job", 2)
    restore(store, "job")
    assert contents(folder) == best


@pytest.mark.slow
def test_a_discarded_file_that_is_large_enough_to_be_packed_goes_too(folder, home):
    fill(folder, {"n": "5", "kept": bytes(17 * 10**6)})
    run(folder, tries(1), score="grep -q 1 n && head -c 17000000 /dev/urandom > big; cat n", maximize=True)
    assert megabytes(home) == 17
    prune()
    assert megabytes(home) == 0
    (folder / "kept").unlink()
    restore(open_store(), "job")
    assert (folder / "kept").stat().st_size == 17 * 10**6


@pytest.mark.slow
def test_a_parked_run_keeps_its_draft_and_a_live_one_goes_on(folder):
    fill(folder, {"n": "1"})
    script = [*tries(5, 2), write("n", 8), pause, lambda request: prune() and "Eight.", *tries(3)]
    job = agent(folder, script, {"max_steps": 8}, **HIGHEST)
    job.run("the goal", run_id="job")
    prune()
    job.resume("job")
    assert ([each["score"] for each in attempts()], contents(folder)) == ([1, 5, 2, 8, 3], {"n": b"8"})


@pytest.mark.slow
def test_the_way_to_undo_a_restore_outlasts_it(folder):
    run(folder, [write("n", 1), "Done."])
    mine = {"notes": os.urandom(100)}
    fill(folder, mine)
    undo = restore(open_store(), "job", 0)
    prune()
    restore(open_store(), "job", snapshot=undo)
    assert contents(folder) == mine | {"n": b"1"}


@pytest.mark.slow
def test_snapshots_that_another_journals_run_has_used_are_left_alone(folder):
    fill(folder, {"n": "1"})
    other = agent(folder, [write("n", 8), pause, "Eight."], {"home": ":memory:", "max_steps": 2}, **HIGHEST)
    other.run("the goal", run_id="other")
    run(folder, tries(0), **HIGHEST)
    assert "run other has used them" in prune()
    other.resume("other")
    assert contents(folder) == {"n": b"8"}
