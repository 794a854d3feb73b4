"""Every snapshot has limits, and can be stopped."""

import os
import shutil
import threading

import pytest

from loopwarden import Reason
from tests.support.processes import finish, start, until
from tests.workspace.jobs import (
    HIGHEST,
    agent,
    attempts,
    contents,
    fill,
    pause,
    run,
    shell,
    sleeper,
    told,
    tries,
    write,
)


def make_huge(file):
    with file.open("ab") as sparse:
        sparse.truncate(200 * 2**30)


@pytest.mark.slow
@pytest.mark.parametrize("before", [{}, {"cache.db": b"small"}], ids=["new", "grown"])
def test_a_huge_file_is_set_aside_and_the_model_is_told(folder, home, before):
    fill(folder, {"n": "1"} | before)
    run(folder, [shell("truncate -s 200G cache.db; echo 2 > n"), "Two."], shell=True, **HIGHEST)
    assert "too large to snapshot" in told() and "cache.db" in told() and "2 GiB" in told()
    assert contents(folder) == {"n": b"2\n"} | before
    assert [file.stat().st_size for file in home.glob("snapshots/*/set-aside-*/cache.db")] == [200 * 2**30]


def test_too_many_files_cost_only_the_folder_that_holds_them(folder, monkeypatch):
    monkeypatch.setattr("loopwarden.workspace.store.limits.MOST_FILES", 20)
    run(folder, [shell("mkdir many few; touch many/{1..30} few/a b"), "Done."], shell=True)
    assert sorted(contents(folder)) == ["b", "few/a"]
    assert "undone: many." in told()


@pytest.mark.slow
def test_a_huge_file_of_the_users_stays_where_it_is(folder):
    fill(folder, {"n": "5"})
    job = agent(folder, [pause, *tries(1)], {"max_steps": 2}, **HIGHEST)
    job.run("the goal", run_id="job")
    make_huge(folder / "dataset")
    assert job.resume("job").stop_reason is Reason.MAX_STEPS
    assert ((folder / "n").read_text(), (folder / "dataset").stat().st_size) == ("5", 200 * 2**30)


@pytest.mark.slow
def test_a_file_of_the_work_that_the_user_makes_huge_parks_the_run(folder):
    fill(folder, {"n": "5", "log": "short"})
    job = agent(folder, [pause, *tries(1)], {"max_steps": 2}, **HIGHEST)
    job.run("the goal", run_id="job")
    make_huge(folder / "log")
    parked = job.resume("job")
    assert (parked.stop_reason, "log has grown too large" in parked.detail) == (Reason.FOLDER_FAILED, True)
    fill(folder, {"log": "short again"})
    job.resume("job")
    assert (contents(folder), attempts()[-1]["best"]) == ({"n": b"5", "log": b"short again"}, 5)


@pytest.fixture
def slow_git(folder, tmp_path, monkeypatch):
    """Once the folder has a file called slow, hashing never ends. Returns how many are at it."""
    sleep, running = sleeper()
    hang = f'case "$*" in *--add*) test -e slow && {sleep};; esac'
    fill(tmp_path, {"bin/git": f'#!/bin/sh\n{hang}\nexec {shutil.which("git")} "$@"\n'})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr("loopwarden.workspace.blocking.CLOSING_SECONDS", 0.3)
    return running


@pytest.mark.slow
@pytest.mark.parametrize("reason", [Reason.CANCELLED, Reason.TIMEOUT])
def test_a_cancel_or_a_timeout_ends_a_slow_snapshot(folder, slow_git, reason):
    fill(folder, {"n": "5"})
    limit = {"timeout": 3} if reason is Reason.TIMEOUT else {}
    job = agent(folder, [write("slow", ""), "Done."], limit, **HIGHEST)
    if reason is Reason.CANCELLED:
        threading.Thread(target=lambda: until(slow_git) and job.cancel("job")).start()
    result = job.run("the goal", run_id="job")
    assert (result.stop_reason, "to finish: loopwarden restore job" in result.detail) == (reason, True)
    until(lambda: not slow_git(), seconds=10)


@pytest.mark.slow
def test_git_does_not_outlive_a_kill(folder, slow_git):
    fill(folder, {"slow": ""})
    process = start("run", "Calculate 1 + 1", "--workspace", folder)
    until(slow_git)
    process.kill()
    finish(process)
    until(lambda: not slow_git(), seconds=10)
