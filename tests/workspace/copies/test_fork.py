"""A run that continues another, from its end or from a step."""

import errno
import re
from unittest.mock import Mock

import pytest

from loopwarden import Agent, Controller, UsageError, open_store, tool
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, report, restore
from tests.support.processes import cli
from tests.support.provider import Provider
from tests.workspace.jobs import HIGHEST, agent, contents, fill, run, tries, write


def work_through(folder, home, run_id, *changes, origin=None, **job):
    """A bound optimiser makes each change in turn. Returns the prompts that its worker was given."""
    controller, prompts = Controller(home=home, run_id=run_id, max_steps=len(changes)), []
    bound = Workspace(folder, **HIGHEST | job).bind(controller, **origin or {})

    @controller.on_enter_execute
    def work(ctx):
        prompts.append(bound.prompt())
        fill(folder, changes[ctx.cycle - 1])
        return f"I wrote {changes[ctx.cycle - 1]}."

    controller.run()
    return prompts


@pytest.fixture
def climbed(folder, home):
    fill(folder, {"n": "1", "lib": "old"})
    work_through(folder, home, "job", {"n": "2"}, {"n": "3", "lib": "new", "made": "x"}, {"n": "4"})


def step(number):
    return {"continues": "job", "from_step": number}


@pytest.mark.slow
def test_a_bound_worker_forks_with_the_folder_and_the_lessons_of_the_step(folder, home, climbed):
    (prompt,) = work_through(folder, home, "fork", {}, origin=step(1))
    assert contents(folder) == {"n": b"2", "lib": b"old"}
    assert "I wrote {'n': '2'}" in prompt and "the score is 2" in prompt
    assert "'3'" not in prompt and "not as you left it" not in prompt


@pytest.mark.slow
def test_a_bound_worker_is_told_of_a_restore_that_its_lessons_know_nothing_of(folder, home, climbed):
    restore(open_store(home), "job", 1)
    (prompt,) = work_through(folder, home, "next", {}, origin={"continues": "job"})
    assert "I wrote {'n': '4'}" in prompt and "look at them again: lib, made, n." in prompt


@pytest.mark.slow
def test_a_fork_keeps_every_file_that_the_user_has_changed_added_or_removed(folder, home):
    fill(folder, {"n": "1", "lib": "old", "spare": "old", "notes": "old"})
    work_through(folder, home, "job", {"n": "2"}, {"n": "3", "lib": "new", "made/a": "x", "notes": "new"})
    fill(folder, {"lib": "mine", "made/b": "mine"})
    (folder / "spare").unlink()
    (prompt,) = work_through(folder, home, "fork", {}, origin=step(1), keep="notes")
    assert contents(folder) == {"n": b"2", "lib": b"mine", "made/b": b"mine", "notes": b"new"}
    assert "look at them again: lib, made/b, spare." in prompt


@pytest.mark.slow
def test_a_second_fork_undoes_the_first_and_a_restore_but_not_an_edit_between_them(folder, home, climbed):
    fill(folder, {"mine": "as I wrote it"})
    work_through(folder, home, "one", {"n": "9", "other": "x", "mine": "rewritten"}, origin=step(1))
    restore(open_store(home), "job", 0, paths=["n"])
    work_through(folder, home, "two", {}, origin=step(2))
    assert contents(folder) == {"n": b"3", "lib": b"new", "made": b"x", "mine": b"as I wrote it"}


@pytest.mark.parametrize(
    ("origin", "why"),
    [(step(9), "no step 9"), (step(-1), "no step -1"), ({"from_step": 1}, "needs the run to continue")],
)
@pytest.mark.slow
def test_a_fork_that_cannot_be_made_changes_nothing(folder, home, climbed, origin, why):
    before = contents(folder)
    with pytest.raises(UsageError, match=why):
        work_through(folder, home, "fork", {}, origin=origin)
    assert (contents(folder), len(open_store(home).runs())) == (before, 1)


@pytest.mark.slow
def test_a_fork_is_refused_in_another_folder_and_once_the_steps_are_pruned(folder, home, climbed, tmp_path):
    fill(tmp_path / "other", {"n": "7"})
    with pytest.raises(UsageError, match="run job worked on"):
        work_through(tmp_path / "other", home, "elsewhere", {}, origin=step(1))
    open_store(home).prune(0)
    with pytest.raises(UsageError, match="have been pruned"):
        work_through(folder, home, "fork", {}, origin=step(1))


def echo(request):
    return repr([(each.text, [call.arguments for call in each.calls]) for each in request.messages])


@pytest.mark.slow
def test_the_model_is_told_of_a_restore_and_only_then(folder):
    run(folder, [write("a", 1), write("b", 2), "Done."])
    assert "not as you left it" not in agent(folder, [echo]).continue_from("job").content
    restore(open_store(), "job", 1)
    assert "look at them again: b." in agent(folder, [echo]).continue_from("job").content


@pytest.mark.slow
def test_the_model_learns_that_the_last_attempt_of_the_old_run_was_undone(folder):
    fill(folder, {"n": "5"})
    run(folder, tries(2), patience=1, keep_context=True, **HIGHEST)
    assert "scored 2 and was undone" in agent(folder, [echo]).continue_from("job").content


def test_a_parked_run_forks_with_the_edits_that_the_user_made_during_it(folder):
    pay = tool(lambda: "paid", name="pay", approval=True)
    script = [write("a", "first"), ("pay", {}), [write("a", "second"), write("mine", "spoilt")], ("pay", {})]
    first = Agent(ScriptedModel(script), [pay], extensions=[Workspace(folder)])
    first.run("the goal", run_id="job")
    fill(folder, {"mine": "as I wrote it"})
    first.approve("job")
    assert first.resume("job").parked
    history = agent(folder, [echo]).continue_from("job", from_step=1).content
    assert contents(folder) == {"a": b"first", "mine": b"as I wrote it"}
    assert "first" in history and "second" not in history and "look at them again: mine." in history
    assert first.resume("job").parked and contents(folder) == {"a": b"first", "mine": b"as I wrote it"}


@pytest.mark.slow
def test_the_command_forks_from_the_start_and_says_how_to_undo_that(folder):
    with Provider([write("a", 1), "Done.", "Done again."]) as server:
        cli("run", "Do it", *server.flags(), "--workspace", folder, "--run-id", "job")
        cli("continue", "job", "--from-step", 0, "--run-id", "fork")
    assert (contents(folder), open_store().spec("fork").from_step) == ({}, 0)
    cli(*re.search(r"loopwarden (restore .*?) +# to undo", report(open_store(), "fork"))[1].split())
    assert contents(folder) == {"a": b"1"}


@pytest.mark.slow
def test_a_fork_in_place_that_cannot_write_the_folder_parks_and_a_resume_finishes_it(folder, monkeypatch):
    fill(folder, {"a": "old"})
    run(folder, [[write("a", "new"), write("b", "new")], "Done."])
    worker = agent(folder, ["Done."], sandbox="off")
    with monkeypatch.context() as patch:
        patch.setattr(
            "loopwarden.workspace.store.writing._sync", Mock(side_effect=OSError(errno.ENOSPC, "Full"))
        )
        assert worker.continue_from("job", from_step=0, run_id="fork").stop_reason == "folder_failed"
    assert contents(folder) == {"a": b"new"}
    fill(folder, {"mine": "x"})
    assert worker.resume("fork").stop_reason == "completed"
    assert contents(folder) == {"a": b"old", "mine": b"x"}
