"""Notes and logs that the model may write, and that no revert touches."""

import pytest

from loopwarden import Controller, UsageError, open_store
from loopwarden.workspace import Workspace, diff, restore
from tests.workspace.jobs import HIGHEST, contents, fill, git, results, run, shell, write


@pytest.mark.slow
def test_notes_outlast_a_revert_and_a_restore_whether_they_are_tracked_ignored_or_new(folder):
    fill(folder, {"n": "5", "NOTES.md": "old", ".gitignore": "logs/"})
    git(folder, "init")
    git(folder, "add", ".")
    notes = {"NOTES.md": "1 is worse", "logs/a.log": "ignored", "new/b.log": "new"}
    script = [[write("n", 1), *(write(*each) for each in notes.items())], "Worse.", ("list_files", {})]
    run(folder, script, keep=["NOTES.md", "*.log"], **HIGHEST)
    assert (folder / "n").read_text() == "5"
    assert results()[-1].split() == sorted([".gitignore", "n", *notes])
    assert "worse" not in diff(open_store(), "job", 1)
    restore(open_store(), "job", 0)
    assert {name: (folder / name).read_text() for name in notes} == notes


def test_keep_opens_no_protected_or_private_file(folder):
    fill(folder, {"n": "5", "test.log": "as written", ".env.log": "A=1"})
    before = contents(folder)
    script = [write("test.log", "x"), write(".env.log", "x"), shell("echo x > test.log"), "Done."]
    run(folder, script, keep="*.log", protect="test.log", shell=True, sandbox="off")
    assert (results()[:2], contents(folder)) == (["refused", "refused"], before)


def test_a_kept_log_stays_when_what_is_beside_it_is_too_large_to_snapshot(folder):
    script = [shell("mkdir out; echo hi > out/a.log; truncate -s 3G out/data out/b.log"), "Done."]
    run(folder, script, keep="*.log", shell=True, sandbox="off")
    assert sorted(file.name for file in (folder / "out").iterdir()) == ["a.log", "b.log"]


@pytest.mark.slow
def test_a_bound_worker_is_told_of_its_notes_and_they_outlast_its_attempts(folder, home):
    fill(folder, {"n": "5"})
    controller = Controller(home=home, goal="Raise n.")
    job = Workspace(folder, keep="./notes", patience=2, **HIGHEST).bind(controller)

    @controller.on_enter_execute
    async def work(ctx):
        await job.shell(f"echo {ctx.cycle} | tee n >> notes")

    controller.run()
    assert contents(folder) == {"n": b"5", "notes": b"1\n2\n"}
    assert "never undone: /notes" in job.prompt()


@pytest.mark.parametrize(("glob", "why"), [("../notes", "keep takes a"), ("a.md,b.md", "looks like a list")])
def test_a_pattern_that_cannot_be_meant_is_refused(folder, glob, why):
    with pytest.raises(UsageError, match=why):
        run(folder, ["Done."], keep=glob)
