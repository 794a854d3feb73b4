"""The job under a plain Controller, with a callback as its worker."""

import subprocess
import sys

import pytest

from loopwarden import Controller, State, UsageError, open_store
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, diff, report
from tests.workspace.jobs import HIGHEST, attempts, contents, fill


@pytest.fixture(autouse=True)
def start_at_one(folder):
    fill(folder, {"n": "1", "test": "as written"})


def bound(folder, home, **job):
    controller = Controller(5, home=home, run_id="job", goal="Raise n.", max_steps=20)
    return controller, Workspace(folder, **job).bind(controller)


@pytest.mark.slow
def test_a_callback_that_asks_a_model_is_measured_and_the_best_is_kept(folder, home):
    controller, job = bound(folder, home, patience=2, protect="test", **HIGHEST)
    model, prompts = ScriptedModel(["5", "9", "3", "7"], price=(3, 15)), []

    @controller.on_enter_execute
    def work(ctx):
        prompts.append(job.prompt())
        fill(folder, {"n": (number := ctx.call(model, job.prompt())), "test": "cheat"})
        return f"I tried {number}."

    result = controller.run()
    assert (result.stop_reason, result.cost > 0) == ("no_improvement", True)
    assert [(each["score"], each["kept"]) for each in attempts()] == [(1, 1), (5, 1), (9, 1), (3, 0), (7, 0)]
    assert contents(folder) == {"n": b"9", "test": b"as written"}
    assert prompts[0].startswith("Raise n.") and "the score is 1" in prompts[0]
    assert "I tried 5." in prompts[3] and "changes to them were undone: test" in prompts[3]
    assert "the score is 1" not in prompts[3]
    assert "+9" in diff(open_store(home), "job") and "Best score: 9" in report(open_store(home), "job")


def test_the_check_decides_and_its_output_reaches_the_worker(folder, home, sandbox):
    controller, job = bound(folder, home, until="cat n; grep -q 3 n", sandbox=sandbox)
    feedback = []

    @controller.on_enter_execute
    async def work(ctx):
        feedback.append(ctx.feedback)
        await job.shell("echo $(( $(cat n) + 1 )) > n")

    assert (controller.run().state, feedback[1].split()[-1]) == (State.COMPLETE, "2")


@pytest.mark.slow
def test_a_worker_that_goes_round_in_circles_is_stopped(folder, home):
    controller, _ = bound(folder, home, until="false")
    assert controller.run().stop_reason == "stuck"


@pytest.mark.slow
def test_a_paused_job_leaves_its_best_and_keeps_the_users_edits(folder, home):
    controller, _ = bound(folder, home, target=8, **HIGHEST)

    @controller.on_enter_execute
    def work(ctx):
        fill(folder, {"n": str(4 * ctx.cycle)})
        if ctx.cycle == 2:
            ctx.ask("Go on?")

    assert (controller.run().parked, (folder / "n").read_text()) == (True, "4")
    fill(folder, {"notes": "mine"})
    controller.approve()
    assert controller.run().state is State.COMPLETE
    assert contents(folder) == {"n": b"8", "test": b"as written", "notes": b"mine"}


KILLED = """
import os, pathlib, sys
from loopwarden import Controller
from loopwarden.workspace import Workspace
controller = Controller(home=sys.argv[1], run_id="job")
Workspace(sys.argv[2], score="cat n", maximize=True).bind(controller)

@controller.on_enter_execute
def work(ctx):
    pathlib.Path(sys.argv[2], "n").write_text("9" if ctx.cycle == 1 else "2")
    ctx.cycle == 2 and os._exit(9)

controller.run()
"""


@pytest.mark.slow
def test_after_a_crash_the_workers_half_done_change_is_not_taken_for_the_users(folder, home):
    assert subprocess.run([sys.executable, "-c", KILLED, home, folder]).returncode == 9
    with pytest.raises(UsageError, match="began with another folder, check or score"):
        bound(folder, home, score="cat n", minimize=True)[0].resume()
    controller, _ = bound(folder, home, **HIGHEST)
    open_store(home).request("job", "cancel")
    assert (controller.resume().stop_reason, (folder / "n").read_text()) == ("cancelled", "9")


def test_a_job_that_cannot_work_is_refused_before_anything_is_recorded(folder, home):
    with pytest.raises(UsageError, match="needs a home"):
        Workspace(folder).bind(Controller())
    with pytest.raises(UsageError, match="no-such-program"):
        bound(folder, home, until="no-such-program")[0].run()
    assert open_store(home).runs() == []
