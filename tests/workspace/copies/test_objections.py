"""A result that would do harm in the user's folder goes on a branch, though it merges cleanly."""

import re
import subprocess

import pytest

from loopwarden import launch, open_store
from loopwarden.workspace import prune_snapshots, report, restore
from tests.workspace.jobs import (
    agent,
    fill,
    git,
    meanwhile,
    pause,
    repository,
    results,
    run,
    shell,
    work,
    write,
)

pytestmark = pytest.mark.usefixtures("bubblewrap")
LEFT = ", so the folder was left as it is. The work is on the branch loopwarden/job."


@pytest.mark.parametrize(
    ("command", "lost"),
    [
        ("git stash -u", "NOTES, b, draft, staged"),
        ("git clean -fd", "draft, staged"),
        ("git checkout b", "b"),
    ],
)
@pytest.mark.slow
def test_the_users_uncommitted_work_is_never_wiped(folder, command, lost):
    repository(folder, {"a": "1", "b": "old", "NOTES": "old"})
    fill(folder, {"b": "my day", "draft": "mine", "staged": "mine too", "NOTES": "my notes"})
    git(folder, "add", "staged")
    before = work(folder)
    result = run(folder, [shell(f"{command}; echo 2 > a"), "Done."], shell=True, keep="NOTES")
    assert work(folder) == before and f"uncommitted changes to {lost}{LEFT}" in result.handover


@pytest.mark.slow
def test_a_run_may_remove_what_is_committed_move_what_is_not_and_undo_its_own_work(folder):
    repository(folder, {"a": "1", "b": "old"})
    fill(folder, {"draft": "mine"})
    script = [shell("echo 2 | tee a new"), pause, shell("git checkout a; rm b new; mv draft final"), "Done."]
    job = agent(folder, script, shell=True)
    job.run("the goal", run_id="job")
    job.resume("job")
    assert work(folder) == {"a": b"1", "final": b"mine"}


@pytest.mark.slow
def test_git_clean_removes_no_keep_file(folder):
    repository(folder, {".gitignore": "logs/"})
    fill(folder, {"logs/old.log": "mine"})
    result = run(
        folder, [shell("git clean -fdx; mkdir logs; echo > logs/new.log"), "."], shell=True, keep="*.log"
    )
    assert sorted(work(folder)) == [".gitignore", "logs/new.log", "logs/old.log"]
    assert result.handover == "The folder has the run's --keep files. It has no other change to hand over."


@pytest.mark.parametrize("command", ["rm -r data; ln -s config data", "git mv config new; ln -s new config"])
@pytest.mark.slow
def test_ignored_and_private_files_that_are_in_the_way_stay_where_they_are(folder, command):
    repository(folder, {".gitignore": "data/\n.env", "config/a": "1"})
    fill(folder, {"data/real": "precious", "config/.env": "A=1"})
    before = work(folder)
    assert "left as it is" in run(folder, [shell(command), "Done."], shell=True).handover
    assert work(folder) == before


def test_a_file_and_a_folder_of_the_work_can_take_each_others_place(folder):
    fill(folder, {"a/x": "1", "b": "2", "a/__pycache__/x.pyc": ""})
    run(folder, [shell("rm -r a b; echo > a; mkdir b; echo > b/y"), "Done."], shell=True)
    assert sorted(work(folder)) == ["a", "b/y"]


@pytest.mark.parametrize(
    ("command", "why"), [("switch", "on another branch"), ("rebase", "a merge or a rebase")]
)
def test_the_work_does_not_land_on_another_branch_or_in_a_rebase(folder, command, why):
    repository(folder, {"a": "1", "b": "1"})
    for branch, words in {"other": ["-c", "other"], "main": ["main"]}.items():
        git(folder, "switch", *words)
        fill(folder, {"b": branch})
        git(folder, "commit", "-am", branch)

    def user(request):
        subprocess.run(["git", command, "other"], cwd=folder, capture_output=True)
        return "Done."

    assert why + LEFT in run(folder, [write("a", 2), user]).handover
    assert (folder / "a").read_text() == "1"


def test_a_resume_takes_up_nothing_from_another_branch(folder):
    repository(folder, {"a": "1"})
    job = agent(folder, [write("a", 2), pause, "Done."], branch="night")
    job.run("the goal", run_id="job")
    git(folder, "switch", "-c", "other")
    fill(folder, {"unrelated": "x"})
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Other")
    job.resume("job")
    assert git(folder, "ls-tree", "--name-only", "night") == "a\n"


def test_of_the_files_added_while_parked_only_untracked_secrets_are_kept_from_the_copy(folder):
    repository(folder, {"a": "1"})
    job = agent(folder, [pause, shell("grep -rl new --exclude-dir=.git"), "Done."], shell=True, keep="logs/")
    job.run("the goal", run_id="job")
    fill(folder, dict.fromkeys(["logs/prod.env", "id_rsa", "app/secrets/vault.py"], "new"))
    git(folder, "add", "app")
    job.resume("job")
    assert results() == ["app/secrets/vault.py"] and (folder / "logs/prod.env").exists()


@pytest.mark.slow
def test_a_run_that_continues_sees_all_the_earlier_work_and_names_what_your_edits_replace(folder, caplog):
    script = [[write("app/secrets/vault.py", "x"), write("a", "runs")], meanwhile(folder, {"a": "mine"}, ".")]
    run(folder, script)
    agent(folder, ["Done."]).continue_from("job")
    assert not agent(folder, ["Done."], until="cat app/secrets/vault.py").continue_from("job").degraded
    assert "your_edits_replace_the_runs' files='a'" in caplog.text


def test_the_command_cancels_a_run_that_was_started_in_code_and_hands_its_work_over(folder):
    job = agent(
        folder, [write("a", "runs"), lambda _: fill(folder, {"a": "mine"}) or pause(_)], until="false"
    )
    job.run("the goal", run_id="job")
    (folder / "a").unlink()
    assert launch.cancel("job").handover and work(folder) == {"a": b"runs"}


def test_a_keep_file_that_cannot_be_merged_is_not_mangled_and_outlasts_a_prune(folder):
    fill(folder, {"best.json": "[1]\n"})
    run(folder, [write("best.json", "[2]\n"), meanwhile(folder, {"best.json": "[3]\n"}, ".")], keep="*.json")
    assert work(folder) == {"best.json": b"[3]\n"}
    prune_snapshots(store := open_store(), 0)
    snapshot = re.search(r"--snapshot (\w+) --path FILE", report(store, "job"))[1]
    restore(store, "job", snapshot=snapshot, paths=["best.json"])
    assert work(folder) == {"best.json": b"[2]\n"}


def test_the_report_offers_no_undo_that_would_take_a_later_runs_work_with_it(folder):
    run(folder, [write("a", 1), "Done."])
    assert "to undo" in report(open_store(), "job")
    agent(folder, [write("b", 1), "Done."]).run("the goal")
    assert "to undo" not in report(open_store(), "job")


def test_a_restore_that_finishes_a_hand_over_brings_the_keep_files(folder):
    away = folder.with_name("away")
    run(folder, [[write("a", 1), write("NOTES", 1)], lambda _: str(folder.rename(away))], keep="NOTES")
    away.rename(folder)
    restore(open_store(), "job")
    assert work(folder) == {"a": b"1", "NOTES": b"1"}
    assert "A restore has finished it." in report(open_store(), "job")
