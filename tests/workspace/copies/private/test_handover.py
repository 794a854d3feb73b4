"""A run's result is merged with the user's edits, and neither is ever lost."""

import errno
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from loopwarden import UsageError, open_store
from loopwarden.workspace import prune_snapshots, report, restore
from loopwarden.workspace.store import replacing, writing
from tests.support.processes import cli, until
from tests.support.provider import Provider
from tests.workspace.jobs import (
    HIGHEST,
    UNMEASURED,
    agent,
    attempts,
    contents,
    describes,
    edit,
    fill,
    git,
    meanwhile,
    pause,
    repository,
    run,
    shell,
    told,
    tries,
    work,
    write,
)

TEXT = "top\n.\n.\n.\nbottom\n"


def subjects(folder, branch):
    return list(map(describes, git(folder, "log", "--reverse", "--format=%x00%B", branch).split("\0")[1:]))


def test_what_the_user_saves_while_the_score_runs_outlasts_the_undoing_of_the_attempt(
    folder, home, bubblewrap
):
    fill(folder, {"n": "5", "notes": "old"})
    wait = "touch scoring; until test -e go; do sleep 0.02; done"
    job = agent(folder, tries(1), score=f"grep -q 1 n && {{ {wait}; }}; cat n", maximize=True)

    def save():
        until(lambda: any(home.glob("copies/*/copy/scoring")))
        fill(folder, {"notes": "mine"})
        fill(next(home.glob("copies/*/copy")), {"go": ""})

    threading.Thread(target=save).start()
    job.run("the goal", run_id="job")
    prune_snapshots(job.store, 0)
    assert (contents(folder), attempts()[-1]["score"]) == ({"n": b"5", "notes": b"mine"}, 1)


def test_edits_to_other_lines_and_files_are_merged_and_the_result_says_that_was_not_checked(
    folder, bubblewrap
):
    fill(folder, {"text": TEXT, "theirs": "x", "ours": "x"})

    def save(request):
        fill(folder, {"text": TEXT.replace("bottom", "mine"), "new": "mine"})
        (folder / "theirs").unlink()
        return "Done."

    script = [shell("sed -i s/top/runs/ text; rm ours; mkdir empty; umask 77; touch key"), save]
    result = run(folder, script, shell=True, until="true")
    assert contents(folder) == {"text": b"runs\n.\n.\n.\nmine\n", "new": b"mine", "key": b""}
    assert (folder / "empty").is_dir() and (folder / "key").stat().st_mode & 0o777 == 0o600
    assert result.handover == "The work was merged with your edits. The merged folder was not itself checked."
    undo = re.search(r"--snapshot (\w+) +# to undo the hand-over", report(open_store(), "job"))[1]
    restore(open_store(), "job", snapshot=undo)
    assert contents(folder) == {"text": b"top\n.\n.\n.\nmine\n", "new": b"mine", "ours": b"x"}


@pytest.mark.parametrize(
    ("runs", "users"),
    [("a", {"a": "mine"}), ("new", {"new": "mine"}), ("d/x", {"d": "a file"}), ("d", {"d/x": "in a folder"})],
)
def test_after_a_conflict_the_folder_stays_as_it_is_and_the_work_is_on_a_branch(folder, runs, users):
    repository(folder, {"a": "old", "b": "old"})
    result = run(folder, [[write(runs, "runs"), write("b", "runs")], meanwhile(folder, users, "Done.")])
    assert work(folder) == {"a": b"old", "b": b"old"} | {name: text.encode() for name, text in users.items()}
    assert (
        f"edits to {runs}, so the folder was left as it is. The work is on the branch loopwarden/job."
        in result.handover
    )
    assert [git(folder, "show", f"loopwarden/job:{name}") for name in (runs, "b")] == ["runs"] * 2


@pytest.mark.slow
def test_with_no_repository_the_work_is_in_a_patch_which_the_command_names(folder):
    fill(folder, {"a": "old\n"})

    def script():
        yield write("a", "runs\n")
        fill(folder, {"a": "mine\n"})
        yield "Done."

    with Provider(script()) as server:
        said = cli("run", "Do it", *server.flags(), "--workspace", folder).stderr
    assert (folder / "a").read_text() == "mine\n"
    cli("prune", "--older-than", "0s")
    fill(folder, {"a": "old\n"})
    git(folder, "apply", re.search(r"in the patch (\S+\.patch)", said)[1])
    assert (folder / "a").read_text() == "runs\n"


def test_notes_come_with_the_work_and_keep_the_lines_of_both(folder):
    fill(folder, {"NOTES": "old\n"})
    script = [write("NOTES", "old\nruns\n"), meanwhile(folder, {"NOTES": "old\nmine\n"}, "Done.")]
    run(folder, script, keep="NOTES")
    assert sorted((folder / "NOTES").read_text().split()) == ["mine", "old", "runs"]


def test_a_parked_run_has_handed_over_and_a_resume_takes_up_the_edits_since(folder):
    fill(folder, {"text": TEXT, "NOTES": "old\n"})
    script = [
        edit("text", "top", "runs"),
        pause,
        edit("text", "mine", "mine, then runs"),
        edit("NOTES", "mine", "read"),
        ".",
    ]
    job = agent(folder, script, keep="NOTES")
    assert job.run("the goal", run_id="job").handover == "The work is in the folder."
    fill(folder, {"text": (folder / "text").read_text().replace("bottom", "mine"), "NOTES": "mine\n"})
    assert job.resume("job").handover == "The work is in the folder."
    assert contents(folder) == {"text": b"runs\n.\n.\n.\nmine, then runs\n", "NOTES": b"read\n"}
    assert "the user changed: text" in told()


def test_on_a_resume_the_users_side_of_a_conflict_wins_and_the_runs_side_is_named(folder, caplog):
    fill(folder, {"a": "old"})
    script = [
        [write("a", "runs"), write("b", "runs")],
        lambda _: fill(folder, {"a": "mine"}) or pause(_),
        write("c", ""),
        ".",
    ]
    job = agent(folder, script)
    assert "conflicts" in job.run("the goal", run_id="job").handover
    job.resume("job")
    assert contents(folder) == {"a": b"mine", "b": b"runs", "c": b""} and "replaced yours: a" in told()
    restore(job.store, "job", snapshot=re.search(r"--snapshot (\w+)", caplog.text)[1], paths=["a"])
    assert (folder / "a").read_text() == "runs"


@pytest.mark.parametrize("ending", ["cancel", "resume"])
@pytest.mark.slow
def test_a_best_score_from_before_the_users_edits_is_not_passed_off_as_the_folders(
    folder, sandbox, ending, caplog
):
    fill(folder, {"n": "1"})
    job = agent(folder, [*tries(9), pause, "Nothing."], {"max_steps": 3}, sandbox=sandbox, **HIGHEST)
    job.run("the goal", run_id="job")
    fill(folder, {"n": "3"})
    result = getattr(job, ending)("job")
    said = report(job.store, "job")
    assert (folder / "n").read_text() == "3"
    if ending == "resume":
        assert "**Best score: 3.**" in said
        restore(job.store, "job", snapshot=re.search(r"best_lost.*--snapshot (\w+)", caplog.text)[1])
        assert (folder / "n").read_text() == "9"
    else:
        assert UNMEASURED in said or "not itself checked" in result.handover


@pytest.mark.parametrize("name", ["changed", "added", "removed"])
@pytest.mark.slow
def test_a_file_that_is_saved_at_the_very_moment_that_we_write_it_is_not_lost(folder, monkeypatch, name):
    repository(folder, {"changed": "old", "removed": "old", "other": "old"})
    looks, is_blob = [], writing._is_blob

    def save_after_our_look(blob, place):
        found = is_blob(blob, place)
        if place == str(folder / name):
            looks.append(place)
            if len(looks) == {"changed": 2, "added": 2, "removed": 1}[name]:
                fill(folder, {name: "mine"})
        return found

    monkeypatch.setattr(writing, "_is_blob", save_after_our_look)
    result = run(folder, [shell("echo runs | tee changed added other; rm removed"), "Done."], shell=True)
    assert work(folder) == dict.fromkeys(["changed", "added", "other"], b"runs\n") | {name: b"mine"}
    assert f"edits to {name}, and the folder got only the rest. The work is on the branch" in result.handover


def test_a_system_that_cannot_swap_two_files_gets_the_work_too(folder, monkeypatch):
    monkeypatch.setattr(replacing, "_renameat2", lambda: None)
    fill(folder, {"a": "old"})
    run(folder, [[write("a", "new"), write("b", "new")], "Done."])
    assert contents(folder) == {"a": b"new", "b": b"new"}


KILLED = """
import os, sys
from loopwarden.workspace.store import writing
from tests.workspace.jobs import run, write
replace_if = writing.replace_if
writing.replace_if = lambda *given: os._exit(9) if given[1].endswith("work/b") else replace_if(*given)
run(sys.argv[1], [[write(name, "runs") for name in "abc"], "Done."])
"""


@pytest.mark.slow
@pytest.mark.parametrize("finish", ["resume", "cancel", "restore"])
def test_a_hand_over_that_a_kill_cuts_short_is_finished_and_later_edits_are_kept(folder, finish):
    fill(folder, dict.fromkeys("abcd", "old"))
    assert (
        subprocess.run([sys.executable, "-c", KILLED, folder], cwd=Path(__file__).parents[4]).returncode == 9
    )
    assert [(folder / name).read_text() for name in "abc"] == ["runs", "old", "old"]
    fill(folder, {"d": "mine"})
    job = agent(folder, ["Unused."])
    if finish == "restore":
        restore(job.store, "job")
    else:
        until(lambda: not job.store.run("job").live)
        assert "merged with your edits" in getattr(job, finish)("job").handover
    assert contents(folder) == dict.fromkeys("abc", b"runs") | {"d": b"mine"}


@pytest.mark.slow
def test_a_run_that_ends_and_cannot_write_the_folder_says_so_and_restore_finishes(folder, monkeypatch):
    fill(folder, {"a": "old"})
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_sync", Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
        result = run(folder, [[write("a", "runs"), write("NOTES", "runs")], "Done."], keep="NOTES")
    assert "No space left" in result.handover and "could not finish its hand-over" in report(
        open_store(), "job"
    )
    fill(folder, {"b": "mine"})
    prune_snapshots(open_store(), 0)
    cli(*shlex.split(result.handover.partition("to finish: loopwarden ")[2]))
    assert contents(folder) == {"a": b"runs", "NOTES": b"runs", "b": b"mine"}
    assert "could not" not in report(open_store(), "job")


@pytest.mark.slow
def test_branch_delivers_only_commits_and_adds_to_them_after_a_resume(folder, bubblewrap):
    repository(folder, {"n": "1"})
    job = agent(folder, [*tries(5, 2), pause, *tries(8)], {"max_steps": 6}, branch="night", **HIGHEST)
    assert (
        job.run("the goal", run_id="job").handover
        == "The work is on the branch night. The folder was left alone."
    )
    parked = git(folder, "rev-parse", "night")
    job.resume("job")
    assert subjects(folder, "night") == ["First", "I tried 5.", "I tried 8."]
    assert (git(folder, "rev-parse", "night^"), work(folder), git(folder, "status", "-s")) == (
        parked,
        {"n": b"1"},
        "",
    )


@pytest.mark.slow
def test_a_branch_that_the_user_has_taken_over_stays_theirs(folder):
    repository(folder, {"n": "1"})
    job = agent(folder, [write("a", 1), pause, write("b", 1), "Done."], branch="night")
    job.run("the goal", run_id="job")
    git(folder, "checkout", "night")
    assert "on the branch night-2." in job.resume("job").handover
    assert git(folder, "status", "-s") == "" and git(folder, "show", "night-2:b") == "1"


@pytest.mark.slow
def test_a_run_that_continues_one_on_a_branch_starts_from_its_work(folder):
    repository(folder, {"n": "1"})
    run(folder, [write("a", 1), "Done."], branch="night")
    agent(folder, [edit("a", "1", "2"), "Done."], branch="night").continue_from("job")
    assert (git(folder, "show", "night-2:a"), work(folder)) == ("2", {"n": b"1"})


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ({"branch": "main"}, "already exists"),
        ({"branch": "a b"}, "branch's name"),
        ({"branch": "night", "sandbox": "off"}, "leaves the folder alone"),
    ],
)
def test_a_branch_that_cannot_be_made_is_refused_before_any_spend(folder, job, why):
    asked = []
    with pytest.raises(UsageError, match="not in a git repository" if "sandbox" not in job else why):
        run(folder, [asked.append], **job)
    repository(folder, {"n": "1"})
    with pytest.raises(UsageError, match=why):
        run(folder, [asked.append], **job)
    assert not asked


@pytest.mark.slow
def test_notes_that_were_never_handed_over_outlast_a_prune(folder):
    repository(folder, {"n": "1"})
    script = [write("NOTES", "mine"), pause, edit("NOTES", "mine", "read"), "Done."]
    job = agent(folder, script, branch="night", keep="NOTES")
    job.run("the goal", run_id="job")
    prune_snapshots(job.store, 0)
    copy = re.search(r"not handed over: NOTES. They stay in (\S+)\.$", job.resume("job").handover)[1]
    assert (Path(copy, "NOTES").read_text(), work(folder)) == ("read", {"n": b"1"})


@pytest.mark.slow
def test_the_reports_changed_files_are_the_runs_and_not_the_edits_that_it_took_up(folder):
    fill(folder, {"both": "1\n2\n3\n4\n5\n"})
    job = agent(folder, [write("both", "one\n2\n3\n4\n5\n"), pause, write("ours", "new\n"), "Done."])
    job.run("the goal", run_id="job")
    fill(folder, {"both": "one\n2\n3\n4\nfive\n", "theirs": "new\n"})
    job.resume("job")
    rows = re.findall(r"\| (both|ours|theirs) \| (\d) \| (\d) \|", report(job.store, "job"))
    assert rows == [("both", "1", "1"), ("ours", "1", "0")]
