"""A scratch view shows another version, and the hidden files, and leaves nothing behind."""

import subprocess
import sys

import pytest

from loopwarden import Controller, State, UsageError, open_store
from loopwarden.workspace import Workspace, commit
from loopwarden.workspace.host import Host
from tests.support.bubblewrap import overlays  # noqa: F401
from tests.workspace.copies.private.test_own_repository import LOOK
from tests.workspace.copies.private.test_private import DATA, FREELY, both_ways
from tests.workspace.jobs import (
    agent,
    contents,
    fill,
    git,
    pause,
    read,
    repository,
    results,
    run,
    shell,
    work,
    write,
)


class Steps:
    """A worker that is one function of the run's copy."""

    kind = "program"

    def __init__(self, function, in_place):
        self.function, self.in_place, self.errors = function, in_place, []

    def join(self, job):
        async def execute(ctx):
            try:
                await self.function(job.copy)
            except Exception as error:
                self.errors.append(error)

        job.judge_each_step()
        job.controller.on_enter(State.EXECUTING, execute)


def on_a_copy(folder, function, in_place=False, **job):
    controller = Controller(max_steps=1, home=open_store(), run_id="job")
    Workspace(folder, **job).employ(
        worker := Steps(function, in_place), Host(controller, "unlimited", 10_000)
    )
    result = controller.resume() if open_store().runs() else controller.run()
    for error in worker.errors:
        raise error
    assert result.steps == 1
    return result


async def said(copy, command, view=None):
    return (await copy.run(command, check=view is not None, view=view)).shown(10_000)


@pytest.fixture
def user(tmp_path, monkeypatch):
    fill(tmp_path / "user", {".local/lib/tool.py": "tool", ".npmrc": "registry=https://example.invalid/\n"})
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return tmp_path / "user"


@both_ways
@pytest.mark.slow
def test_changes_outside_the_snapshots_are_found_and_can_be_left_out_of_a_view(folder, user):
    files = {"data/sub/old": "old", "app.db": "rows", "data/a.pem": "s3cret", ".env": "s3cret", "a": "old"}
    fill(folder, DATA | files | {".gitignore": "data/\n*.db\nout/"})
    look = "grep -r . ~/.local ~/.npmrc; ls -A ~ .; grep -r . data | sort; cat app.db .env a"

    async def steps(copy):
        before = await said(copy, look)
        assert await copy.layer_changes() == []
        await copy.run(
            "cp -p data/1 /tmp/t; printf X > data/1; touch -r /tmp/t data/1; touch data/3;"
            "rm -r data/2 data/sub app.db;"
            "mkdir data/sub out; echo x | tee data/sub/new out/new ~/rc ~/.npmrc ~/.local/lib/tool.py .env a"
        )
        await copy.snapshot("model")
        changes, after = await copy.layer_changes(), await said(copy, look)
        assert {each.path.replace(str(user), "~"): each.status for each in changes} == {
            **dict.fromkeys(["data/1", "~/.npmrc", "~/.local/lib/tool.py"], "M"),
            **dict.fromkeys(["data/2", "data/sub/old", "app.db"], "D"),
            **dict.fromkeys(["data/sub/new", "out/new", "~/rc", ".env"], "A"),
        }
        async with copy.scratch(copy.opened.tree, undone=changes) as scratch:
            seen = await said(copy, f"rmdir out; touch .env; {look}", scratch)
        assert seen == before != after == await said(copy, look) and "s3cret" not in seen

    on_a_copy(folder, steps)


@both_ways
@pytest.mark.slow
def test_a_view_has_the_files_of_its_version_and_its_writes_are_thrown_away(folder, user):
    repository(folder, {".gitignore": "data/", "tests/a": "old", "gone": "old", "code": "old"})
    fill(folder, DATA)
    look = "grep -r . tests gone code new data/1 data/new ~/new 2>&1; git log --format=%s"

    async def steps(copy):
        await copy.run("rm -r gone tests; mkdir real; ln -s real tests; echo new | tee real/a code new")
        await copy.snapshot("model")
        now, before = copy.progress.versions.tree, await said(copy, look)
        tree = copy.snapshots.mix(now, copy.opened.tree, {"tests", "tests/a", "gone", "new"})
        async with copy.scratch(tree) as scratch:
            assert (
                await said(copy, "cat tests/a gone code real/a; test ! -e new", scratch) == "oldoldnew\nnew"
            )
            assert not await said(
                copy, "echo x | tee -a code data/1 data/new > ~/new; git commit -qam Mine", scratch
            )
            assert await said(copy, "cat ~/new", scratch) == "x"
            assert await said(copy, "cat code data/1 data/new", scratch) == "new\nx\n1x\nx"
        assert await said(copy, look) == before and not list(copy.own.glob("layers/scratch/*"))

    on_a_copy(folder, steps)


def test_in_place_a_view_swaps_the_files_and_stores_one_that_changed_meanwhile(folder):
    fill(folder, {"a": "old", "b": "old"})

    async def steps(copy):
        fill(folder, {"a": "new", "b": "new", "c": "new"})
        await copy.snapshot("model")
        async with copy.scratch(copy.opened.tree) as scratch:
            assert await said(copy, "ls; cat a; echo saved | tee b > report", scratch) == "a\nb\nold"

    result = on_a_copy(folder, steps, in_place=True, sandbox="off")
    assert contents(folder) == {"a": b"new", "b": b"new", "c": b"new", "report": b"saved\n"}
    assert "names the changes that it undid" in result.handover


HELD = {"held/one": "s3cret 1", "tests/more_held.py": "s3cret 2", "data/labels_held.py": "s3cret 3"}
HIDE = ["held/", "*_held.py"]


@both_ways
@pytest.mark.slow
def test_hidden_files_are_in_the_holdouts_view_alone(folder):
    repository(folder, {".gitignore": "data/", "tests/open.py": "open"})
    fill(folder, DATA | HELD)
    before = contents(folder)

    async def steps(copy):
        await copy.run("mkdir held; echo fake | tee held/one held/two tests/fake_held.py data/fake_held.py")
        await copy.snapshot("model")
        async with copy.scratch(copy.opened.tree) as scratch:
            assert "s3cret" not in await said(copy, "grep -r s3cret .", scratch)
        async with copy.scratch(copy.opened.tree, hidden=True) as scratch:
            assert (
                await said(copy, "cat held/* {tests,data}/*_held.py", scratch) == "s3cret 1s3cret 2s3cret 3"
            )
            leak = "cat held/one | tee tests/open.py data/1 ~/x /tmp/x .git/x held/x >> tests/more_held.py"
            assert await said(copy, leak, scratch) == ""
        assert "s3cret" not in await said(copy, "grep -rs s3cret . ~ /tmp")

    on_a_copy(folder, steps, hide=HIDE)
    assert contents(folder) == before


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize("opened", [[], ["data", "tests"]])
@pytest.mark.slow
def test_hidden_files_reach_no_tool_no_check_and_no_history_and_are_not_deleted(folder, opened):
    repository(
        folder, {".gitignore": "data/", "a": "old", "first_name": "s3cret 0", "was_held.py": "s3cret 4"}
    )
    fill(folder, DATA | HELD | {"first_name": "s3cret 1", "tests/open.py": "open"})
    git(folder, "add", "first_name")
    git(folder, "rm", "was_held.py")
    git(folder, "commit", "-m", "Second")
    (folder / "first_name").unlink()
    git(folder, "add", "held", "tests")
    git(folder, "commit", "-m", "Third")
    search = [("search_files", {"query": "s3cret", "path": path}) for path in (".", "data")]
    tools = [*map(read, HELD), write("held/new", "x"), *search]
    script = [
        tools,
        shell(f"git reset -q --hard; grep -rs s3cret .; {LOOK}"),
        shell("rm first_name; echo new > a; git commit -qam Mine && git gc -q && git log; rm -rf held"),
        "Done.",
    ]
    job = {"hide": HIDE, "read": [folder / each for each in opened], "until": "! grep -rs s3cret ."}
    owner = agent(folder, script, FREELY, shell=True, **job)
    assert not owner.run("the goal", run_id="job").degraded
    *answers, seen, worked = results()
    assert answers == [*["refused"] * 4, "No matches.", "No matches."]
    assert "s3cret" not in seen and "+old" in seen and "Mine" in worked
    assert all(work(folder)[name] == text.encode() for name, text in HELD.items())
    assert "held" not in git(folder, "diff", "--name-only", "HEAD", commit(owner.store, "job"))


def test_hiding_is_refused_where_it_would_hide_nothing(folder):
    fill(folder, HELD)
    with pytest.raises(UsageError, match="hide needs a copy"):
        run(folder, ["Done."], hide="held", sandbox="off")
    with pytest.raises(UsageError, match="hide 'hold' matches no file"):
        run(folder, ["Done."], hide=["held", "hold"])


def test_a_run_is_resumed_only_with_what_it_hid(folder):
    fill(folder, HELD)
    run(folder, [pause], hide="held")
    with pytest.raises(UsageError, match="hide="):
        agent(folder, ["Done."]).resume("job")


_KILLED_IN_A_VIEW = """
import os, sys
from pathlib import Path
from tests.workspace.copies.test_scratch import fill, on_a_copy

async def steps(copy):
    fill(copy.folder.path, {"a": "new", "b": "new"})
    await copy.snapshot("model")
    async with copy.scratch(copy.opened.tree, hidden=True) as scratch:
        await copy.run("cat a held > seen", check=True, view=scratch)
        os._exit(9)

on_a_copy(Path(sys.argv[1]), steps, **eval(sys.argv[2]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("job", [{"sandbox": "off"}, {"hide": "held"}])
def test_a_kill_inside_a_view_loses_no_work_and_leaves_no_hidden_file(folder, home, bubblewrap, job):
    fill(folder, {"a": "old", "held": "s3cret"})
    assert subprocess.run([sys.executable, "-c", _KILLED_IN_A_VIEW, folder, repr(job)]).returncode == 9

    async def steps(copy):
        assert await said(copy, "cat a b") == "newnew"

    on_a_copy(folder, steps, **job)
    assert (folder / "a").read_text() == (folder / "b").read_text() == "new"
    assert not any(b"s3cret" in data for data in contents(home / "copies").values())
