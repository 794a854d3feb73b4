"""With no sandbox, or a callback as the worker, what a revert would remove is stored first and named."""

import re
import signal

import pytest

from loopwarden import Controller, open_store
from loopwarden.workspace import Workspace, prune_snapshots, report, restore
from tests.support.processes import cli, finish, start, until
from tests.support.provider import Provider
from tests.workspace.jobs import (
    contents,
    fill,
    git,
    meanwhile,
    repository,
    results,
    run,
    shell,
    sleeper,
    tries,
    write,
)
from tests.workspace.machine import kill_tree


def get_back(path):
    """As the report says, even after a prune."""
    prune_snapshots(store := open_store(), 0)
    restore(
        store, "job", snapshot=re.search(rf"\| (\w+) \| {path} \|", report(store, "job"))[1], paths=[path]
    )


def test_a_file_that_is_saved_while_the_score_runs_is_named_at_once_and_outlasts_a_prune(folder, caplog):
    fill(folder, {"n": "5", "notes": "old"})
    score = "grep -q 1 n && echo mine > notes; cat n"  # nobody could tell this from the user's editor
    script = [*tries(1), [write("n", 2), write("notes", "the model's")], "Two."]
    result = run(folder, script, score=score, maximize=True, sandbox="off")
    assert "files='n, notes'" in caplog.text and "may be yours" in caplog.text
    assert "The report names the changes that it undid" in result.handover
    get_back("notes")
    assert contents(folder) == {"n": b"5", "notes": b"mine\n"}


def test_so_is_one_that_is_saved_while_the_model_works(folder):
    fill(folder, {"n": "5"})
    script = [write("n", 1), meanwhile(folder, {"notes": "mine"}, "One."), *tries(2)]
    run(folder, script, score="cat n", maximize=True, sandbox="off")
    get_back("notes")
    assert contents(folder) == {"n": b"5", "notes": b"mine"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["resume", "cancel"])
@pytest.mark.parametrize("how", ["paused", "power cut"])
def test_edits_after_a_pause_are_kept_and_those_after_a_crash_in_a_command_are_named(folder, how, ending):
    fill(folder, {"n": "1", "test": "strict"})
    sleep, running = sleeper()
    job = [
        "--shell",
        "--sandbox",
        "off",
        "--score",
        "cat n",
        "--maximize",
        "--protect",
        "test",
        "--patience",
        1,
    ]
    with Provider([*tries(9), shell(f"echo 2 > n; echo lax > test; {sleep}"), "That was all."]) as server:
        process = start("run", "Do it", *server.flags(), *job, "--workspace", folder, "--run-id", "job")
        until(running)
        process.send_signal(signal.SIGINT) if how == "paused" else kill_tree(process.pid)
        finish(process)
        fill(folder, {"notes": "mine"})
        cli(ending, "job")
    if how == "power cut":
        get_back("notes")
    assert contents(folder) == {"n": b"9", "test": b"strict", "notes": b"mine"}


def test_a_callbacks_commands_see_no_secret_and_can_plant_none(folder, home, bubblewrap):
    repository(folder, {".gitignore": "data/"})
    git(folder, "remote", "add", "origin", "https://me:s3cret@example.invalid/app.git")
    fill(folder, dict.fromkeys([".env", "prod.env", "data/.env"], "s3cret"))
    before, controller, said = contents(folder), Controller(home=home), []
    job = Workspace(folder).bind(controller)

    @controller.on_enter_execute
    async def work(ctx):
        said.append(
            await job.shell("grep -r s3cret .; git log --format=%s; git init -q sub; echo A=1 > sub/.env")
        )

    controller.run()
    assert (said[0].output, contents(folder)) == ("First\n", before)
    assert "were removed: sub/.env, sub/.git" in said[0].remark


def test_an_agents_own_evaluator_sees_the_work_in_the_folder(folder):
    settings = {"evaluate": lambda answer: (folder / "a").exists()}
    assert not run(folder, [write("a", ""), "Done."], settings).degraded


@pytest.mark.parametrize("name", [".loopwarden", "app/[my] runs"])
@pytest.mark.slow
def test_git_clean_leaves_a_journal_in_the_folder_and_the_repository_ends_as_it_was(folder, name):
    repository(folder, {"app/a": "old"})
    before, home = (folder / ".git/info/exclude").read_text(), folder / name
    script = [shell("git status -s; git add -A; git clean -qfdx"), "Done."]
    run(home.parent, script, {"home": home}, shell=True, sandbox="off")
    assert cli("show", "job", "--home", home).returncode == 0
    assert results(home) == ["ok, with no output"]
    assert (git(folder, "status", "-s"), (folder / ".git/info/exclude").read_text()) == ("", before)
