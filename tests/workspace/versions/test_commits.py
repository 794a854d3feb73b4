"""A run's kept attempts, as commits on a new branch."""

import subprocess

import pytest

from loopwarden import Agent, UsageError, open_store, tool
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, commit
from tests.support.processes import cli
from tests.workspace.jobs import (
    HIGHEST,
    agent,
    contents,
    describes,
    edit,
    fill,
    git,
    repository,
    run,
    shell,
    tries,
    write,
)


def commits(folder, branch="loopwarden/job"):
    """What each commit did, oldest first, with the files that it changes."""
    log = git(folder, "log", "--reverse", "--name-status", "--no-renames", "--format=%x00%B%x01", branch)
    parts = (each.split("\1") for each in log.split("\0")[1:])
    return [" ".join([describes(message), *files.split()]) for message, files in parts]


def without_objects(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".git/objects/")}


@pytest.mark.slow
def test_each_kept_attempt_is_a_commit_and_nothing_else_changes(folder):
    repository(folder, {"n": "1", ".env": "A=1", "notes": "old", "unwanted": "x"})
    fill(folder, {"staged": "mine", ".git/hooks/reference-transaction": "#!/bin/sh\nexit 1"})
    git(folder, "add", "staged")
    (folder / "unwanted").unlink()
    (folder / ".git/hooks/reference-transaction").chmod(0o755)
    run(folder, [write("notes", "new"), *tries(5, 3, 8)], keep="notes", **HIGHEST)
    before = without_objects(folder)
    assert cli("commit", "job").stdout == "loopwarden/job\n"
    assert commits(folder)[1:] == [
        "Uncommitted changes from before the run A staged D unwanted",
        "I tried 5. M n",
        "I tried 8. M n",
    ]
    last = git(folder, "log", "-1", "--format=%an %(trailers:key=Score)", "loopwarden/job")
    assert (last.split(), git(folder, "show", "loopwarden/job:n")) == (["Ada", "Score:", "8"], "8")
    assert {name for name, _ in without_objects(folder).items() ^ before.items()} == {
        ".git/refs/heads/loopwarden/job",
        ".git/logs/refs/heads/loopwarden/job",
    }


@pytest.mark.slow
def test_a_subfolders_commits_begin_where_the_run_did_and_follow_the_repositorys_line_ends(folder):
    repository(folder, {".gitattributes": "* text", "app/n": "1", "app/dos": "a\r\n", "beside": "x"})
    run(folder / "app", [[write("n", 2), write("new", "b\r\n")], "Two."], **HIGHEST)
    git(folder, "commit", "-am", "Later")
    assert commit(open_store(), "job", "night") == "night"
    assert commits(folder, "night")[1:] == ["Two. M app/n A app/new"]
    assert git(folder, "show", "night:app/new") == "b\n"


@pytest.mark.slow
def test_the_users_edits_and_unjudged_work_get_commits_of_their_own(folder):
    repository(folder)
    script = [write("a", 1), "Not yet.", write("b", 1), ("pay", {}), write("done", 1), "Done."]
    pay = tool(lambda: "paid", name="pay", approval=True)
    worker = Agent(ScriptedModel(script), [pay], extensions=[Workspace(folder, until="test -f done")])
    worker.run("the goal", run_id="job")
    fill(folder, {"mine": "x"})
    git(folder, "add", "mine")
    worker.approve("job")
    worker.resume("job")
    commit(open_store(), "job")
    assert commits(folder) == [
        "Not yet. A a",
        "Work that no check has judged A b",
        "Edits made while the run was parked A mine",
        "Done. A done",
    ]
    assert git(folder, "log", "--format=%(trailers:key=Check,valueonly)", "loopwarden/job").split() == [
        "passed",
        "failed",
    ]


@pytest.mark.slow
def test_ignored_files_and_nested_repositories_stay_out_and_a_warning_names_them(folder):
    repository(folder, {"n": "1", ".gitignore": "loopwarden.toml"})
    (folder / "inner").mkdir()
    repository(folder / "inner", {"a": "1"})
    fill(folder, {"loopwarden.toml": "", "secret": "x"})
    run(folder, [shell("echo 2 | tee n inner/a"), "Two."], shell=True, sandbox="off", **HIGHEST)
    fill(folder, {".git/info/exclude": "secret"})
    assert "not_committed files=inner/a " in cli("commit", "job").stderr
    assert commits(folder)[1:] == ["Two. M n"]


@pytest.mark.slow
def test_a_commit_that_cannot_be_made_says_why_and_leaves_no_branch(folder):
    fill(folder, {"n": "5"})
    run(folder, tries(2), **HIGHEST)
    with pytest.raises(UsageError, match="not in a git repository"):
        commit(open_store(), "job")
    repository(folder, {"n": "5"})
    bad_names = dict.fromkeys(["a b", "--force", "@{-1}", "HEAD", "", "a\0"], "branch's name")
    for branch, why in ({None: "kept no change", "main": "already exists"} | bad_names).items():
        with pytest.raises(UsageError, match=why):
            commit(open_store(), "job", branch)
    assert git(folder, "branch") == "* main\n"


@pytest.mark.slow
def test_a_repository_that_ignores_all_but_a_few_files_takes_commits_but_not_from_what_it_ignores(folder):
    repository(folder, {".gitignore": "*\n!n", "n": "1"})
    run(folder, tries(2), **HIGHEST)
    assert commits(folder, commit(open_store(), "job"))[1:] == ["I tried 2. M n"]
    (folder / "build").mkdir()
    inside = agent(folder / "build", [write("a", 1), "Done."]).run("the goal")
    with pytest.raises(UsageError, match="ignores it"):
        commit(open_store(), inside.run_id)


@pytest.mark.slow
def test_untracked_files_that_the_run_did_not_change_are_left_out_and_named(folder, caplog):
    repository(folder, {"a": "old", "b": "old"})
    fill(folder, {"b": "uncommitted", "id_rsa": "a key", "scratch.txt": "x", "begun.py": "x"})
    run(folder, [[write("a", "new"), write("begun.py", "y")], "Done."])
    commit(open_store(), "job")
    assert commits(folder)[1:] == [
        "Uncommitted changes from before the run M b A begun.py",
        "Work that no check has judged M a M begun.py",
    ]
    assert "files='scratch.txt' why='git does not track them" in caplog.text


@pytest.mark.slow
def test_in_the_middle_of_a_merge_only_the_runs_work_is_committed_and_no_conflict_marker(folder, caplog):
    repository(folder, dict.fromkeys(["mended", "touched", "left"], "old\n"))
    for branch in ("other", "ours"):
        git(folder, "checkout", "-b", branch, "main")
        fill(folder, dict.fromkeys(["mended", "touched", "left", f"from-{branch}"], f"{branch}\n"))
        git(folder, "add", ".")
        git(folder, "commit", "-m", branch)
    with pytest.raises(subprocess.CalledProcessError):
        git(folder, "merge", "other")
    run(folder, [[write("mended", "both\n"), edit("touched", "ours", "edited")], "Done."])
    git(folder, "reset", "--hard")
    commit(open_store(), "job")
    assert commits(folder)[2:] == ["Work that no check has judged M mended"]
    assert (
        "files='from-other, left'" in caplog.text and "files='touched' why='they have conflict" in caplog.text
    )
