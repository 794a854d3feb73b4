"""A revert can be killed, or meet a full disk or a locked folder, and still be finished."""

import contextlib
import json
import os
import subprocess

import pytest

from loopwarden import open_store
from loopwarden.workspace import report
from tests.support.processes import COMMAND, cli, cli_json, finish, start, until
from tests.support.provider import Provider
from tests.workspace.jobs import attempts, contents, fill, shell
from tests.workspace.machine import NO_PRIVILEGE, fill_disk, kill_tree, require, small_disk

MEGABYTE = 2**20


def optimiser(server, folder, *more):
    job = ["--shell", "--sandbox", "off", "--score", "cat n", "--maximize", "--patience", 1]
    return ["run", "Do it", *server.flags(), *job, "--workspace", folder, "--run-id", "job", *more]


def under(prefix, *words):
    done = subprocess.run([*prefix, *COMMAND, *map(str, words)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def outcome(prefix, *words):
    return json.loads(under(prefix, *words, "--json").stdout)


def sizes(folder):
    found = []
    for file in folder.glob("data/*"):
        with contextlib.suppress(FileNotFoundError):
            found += [] if file.name.startswith(".") else [file.stat().st_size]
    return found


def kill_in_revert(process, folder):
    """Once the attempt has emptied every file, wait for one to have anything in it again."""
    until(lambda: not any(sizes(folder)))
    while not any(sizes(folder)):
        assert process.poll() is None
    kill_tree(process.pid)
    finish(process)


@pytest.fixture
def large(folder):
    fill(folder, {"n": "5"} | {f"data/{name}": bytes([name]) * 12 * MEGABYTE for name in range(4)})
    return contents(folder)


@pytest.mark.slow
def test_a_kill_in_a_long_revert_leaves_no_file_half_written_and_a_resume_finishes_it(folder, large):
    with Provider([shell("truncate -s 0 data/*; echo 1 > n"), "Worse."]) as server:
        kill_in_revert(start(*optimiser(server, folder)), folder)
        assert sorted(set(sizes(folder))) == [0, 12 * MEGABYTE] and len(sizes(folder)) == 4
        fill(folder, {"data/3": "mine"})
        cli("resume", "job", "--json")
    assert contents(folder) == large | {"data/3": b"mine"}
    assert attempts()[-1]["best"] == 5


@pytest.mark.slow
def test_a_restore_that_is_killed_can_be_made_again_and_then_undone_whole(folder, large):
    with Provider(["Done."]) as server:
        cli_json("run", "Do it", *server.flags(), "--workspace", folder, "--run-id", "job")
    fill(folder, {f"data/{name}": "" for name in range(4)})
    mine = contents(folder)
    kill_in_revert(start("restore", "job"), folder)
    undo = cli("restore", "job").stderr.split("loopwarden ")[1].split()
    assert contents(folder) == large
    cli(*undo)
    assert contents(folder) == mine


@pytest.fixture
def full_in_the_revert(folder):
    """An attempt takes the room of a 3 MB file with an ignored one, so that the file cannot be put back."""
    with small_disk(folder, "4m") as (enter, disk):
        fill(disk, {"n": "5", ".gitignore": "ballast", "data": os.urandom(3 * MEGABYTE)})
        with Provider([shell("echo 1 | tee n data; head -c 3M /dev/zero > ballast"), "Worse."]) as server:
            yield enter, disk, contents(disk), optimiser(server, folder)


@pytest.mark.slow
def test_a_full_disk_in_a_revert_parks_the_run_and_a_resume_leaves_the_best(full_in_the_revert):
    enter, disk, best, run = full_in_the_revert
    parked = outcome(enter, *run)
    assert (parked["stop_reason"], "No space left" in parked["detail"]) == ("folder_failed", True)
    assert (disk / "data").read_bytes() == b"1\n"
    (disk / "ballast").unlink()
    outcome(enter, "resume", "job")
    assert contents(disk) == best


@pytest.mark.slow
def test_a_run_that_ends_on_a_full_disk_says_so_and_restore_finishes_its_revert(full_in_the_revert):
    enter, disk, best, run = full_in_the_revert
    ended = outcome(enter, *run, "--max-steps", 1)
    assert ended["stop_reason"] == "max_steps"
    assert "No space left" in ended["detail"] and "to finish: loopwarden restore job" in ended["detail"]
    assert "could not undo its last changes" in report(open_store(), "job")
    refused = under(enter, "restore", "job")
    assert (refused.returncode, "No space left" in refused.stderr) == (1, True)
    (disk / "ballast").unlink()
    fill(disk, {"notes": "mine"})
    assert under(enter, "restore", "job").returncode == 0
    assert contents(disk) == best | {"notes": b"mine"}
    assert "could not undo" not in report(open_store(), "job")


@pytest.mark.slow
def test_a_full_disk_in_a_snapshot_parks_the_run_and_its_work_is_still_the_models(folder, home, bubblewrap):
    fill(folder, {"n": "5"})
    (home / "snapshots").mkdir()
    attempt = shell("echo 1 > n; head -c 3M /dev/urandom > data")
    with small_disk(home / "snapshots", "8m") as (enter, disk), Provider([attempt, "Worse."]) as server:
        fill_disk(disk, leaving=MEGABYTE)
        parked = outcome(enter, *optimiser(server, folder, "--sandbox", "on"))
        assert (parked["stop_reason"], "No space left" in parked["detail"]) == ("folder_failed", True)
        (disk / "ballast").unlink()
        fill(folder, {"notes": "mine"})
        assert outcome(enter, "resume", "job")["question"] is None
    assert contents(folder) == {"n": b"5", "notes": b"mine"}


@pytest.mark.slow
@pytest.mark.parametrize("lock", ["chmod 555 lib made .", "chmod 000 lib/a lib made"])
def test_folders_that_an_attempt_locks_do_not_stop_its_revert_or_a_restore(folder, lock):
    require(NO_PRIVILEGE)
    fill(folder, {"n": "5", "lib/a": "good", "vendor/b": "good"})
    (folder / "vendor").chmod(0o555)
    (folder / "shut").mkdir(mode=0)
    best = contents(folder)
    attempt = shell(f"mkdir made; echo 1 | tee n lib/a lib/new made/new vendor/b; {lock}")
    with Provider([attempt, "Worse."]) as server:
        assert outcome(NO_PRIVILEGE, *optimiser(server, folder))["stop_reason"] == "no_improvement"
    assert contents(folder) == best
    assert [(folder / name).stat().st_mode & 0o200 for name in ("lib", "vendor")] == [0o200, 0]
    assert not (folder / "shut").stat().st_mode & 0o777
    fill(folder, {"lib/new": "later"})
    (folder / "lib").chmod(0)
    assert under(NO_PRIVILEGE, "restore", "job").returncode == 0
    assert contents(folder) == best


@pytest.mark.slow
def test_a_revert_of_many_small_files_needs_room_for_only_one_more(folder):
    with small_disk(folder, "1m") as (enter, disk), Provider(["Done."]) as server:
        fill(disk, {".gitignore": "ballast"} | {f"file{n}": "old" for n in range(100)})
        before = contents(disk)
        outcome(enter, "run", "Do it", *server.flags(), "--workspace", folder, "--run-id", "job")
        fill(disk, {f"file{n}": "new" for n in range(100)})
        fill_disk(disk, leaving=8192)
        assert under(enter, "restore", "job").returncode == 0
        (disk / "ballast").unlink()
        assert contents(disk) == before
