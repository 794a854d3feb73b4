"""A new kind of worker is one short class."""

from loopwarden import Controller, State
from loopwarden.workspace import Workspace
from loopwarden.workspace.host import Host
from tests.workspace.jobs import HIGHEST, attempts, contents, fill


class Counter:
    kind, in_place = "program", False

    def __init__(self):
        self.prompts, self.seen = [], []

    def join(self, job):
        briefing = job.judge_each_step()

        @job.controller.on_enter_execute
        async def attempt(ctx):
            self.prompts.append(job.prompt(briefing, project=True))
            await job.shell("echo $(( $(cat n) + 1 )) > n")
            self.seen.append((job.root / "n").read_text())
            return "I added one."


def test_it_gets_a_briefing_a_copy_a_judge_and_a_hand_over(folder, home, bubblewrap):
    fill(folder, {"n": "1", "AGENTS.md": "Count carefully."})
    controller, worker = Controller(home=home, run_id="job", goal="Count."), Counter()
    Workspace(folder, target=3, **HIGHEST).employ(worker, Host(controller, 3, 1000))
    result = controller.run()
    assert (result.state, [each["score"] for each in attempts()]) == (State.COMPLETE, [1, 2, 3])
    assert (worker.seen, contents(folder)["n"]) == (["1", "1"], b"3\n")
    assert all(words in worker.prompts[1] for words in ("Count.", "Count carefully.", "I added one."))
