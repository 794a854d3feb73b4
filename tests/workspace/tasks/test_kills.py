"""Lists that are killed at seeded random moments, judged by the server's requests and bill, and by git."""

import multiprocessing
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from decimal import Decimal

import pytest

from loopwarden import launch, open_store
from loopwarden.settings import Settings
from loopwarden.workspace import list_tasks
from tests.outside.runs import COMMAND
from tests.support.provider import KEYS, Provider
from tests.workspace.jobs import git, repository
from tests.workspace.tasks.backlog import Backlog, append
from tests.workspace.tasks.lists import RUN, subjects, todo

CHECK = f"{shlex.quote(sys.executable)} -S -B -m unittest"
RIVALS, PLAIN = ("Add left", "Add right"), [f"Write part {number}" for number in range(4)]
COMMANDS = {
    **{title: append("sides.txt", title) for title in RIVALS},
    "Deploy": "touch half",
    "Raise the limit": "sed -i s/10/200/ limit.py test_limit.py",
    **{title: f"touch part-{title[-1]}" for title in PLAIN},
}
ANSWERS = {"Deploy": "BLOCKED: there is no server.", "Raise the limit": "The test has the old limit."}
FILES = {
    "TODO.md": todo(*COMMANDS),
    "sides.txt": "",
    "limit.py": "LIMIT = 10\n",
    "test_limit.py": "import unittest\nimport limit\n\n\nclass Test(unittest.TestCase):\n"
    "    def test_limit(self):\n        self.assertEqual(limit.LIMIT, 10)\n",
}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "loopwarden.outside", "loopwarden.gateway.server"])


def _drive(home, settings, ready):
    os.environ.update(KEYS)
    runner = launch.build(Settings().updated(settings), home=home)
    stored = runner.store.runs()
    ready.touch()
    runner.resume(RUN) if stored else runner.run(run_id=RUN)


def play(top, seed, most_kills, seen):
    """One list, to its end. A third have too little money. The worker, the sandbox and the hand-over vary."""
    rng, folder, store = random.Random(seed), top / "project", open_store(top / "home")
    folder.mkdir()
    repository(folder, FILES)
    poor, branch = seed % 3 == 2, "night" if seed % 4 in (0, 2) else None
    backlog, done, kills = Backlog(COMMANDS, ANSWERS, latency=0.05, output_tokens=100), {}, 0
    with Provider(backlog, price=(0, 100)) as server:
        settings = {
            "workspace": folder,
            "tasks": folder / "TODO.md",
            "until": CHECK,
            "jobs": 3,
            "branch": branch,
        }
        settings |= {
            "model": "anthropic:claude-test",
            "base_url": server.url,
            "price": "0,100",
            "cooldown": 0,
        }
        settings |= {"budget": "0.2" if poor else 5, "max_output_tokens": 120, "on_escalate": "continue"}
        settings |= {"shell": True} if seed % 2 else {"agent": COMMAND}
        settings |= {"sandbox": "off", "jobs": 1} if seed % 4 == 3 else {}
        while not (store.runs() and store.run(RUN).result.state.terminal):
            (ready := top / "ready").unlink(missing_ok=True)
            process = _FORKS.Process(target=_drive, args=(top / "home", settings, ready))
            process.start()
            while not ready.exists() and process.is_alive():
                time.sleep(0.005)
            # The longer a list has been going, the longer it gets, so that a slow machine finishes it too.
            process.join(rng.uniform(0, 1.5 + kills / 8) if kills < most_kills else None)
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            kills += process.exitcode != 0
            now = (
                {task.title: task for task in list_tasks(store, RUN) if task.state == "done"}
                if store.runs()
                else {}
            )
            assert now.keys() >= done.keys(), "a finished task was lost"
            done = {title: (task.runs, backlog.requests[title]) for title, task in now.items()} | done
            if store.runs() and store.run(RUN).status == "waiting":
                store.answer(RUN, approved=True)
            assert process.exitcode or store.run(RUN).result.stop_reason in (
                "approval",
                "tasks_left",
                "budget",
            )

    result, tasks = store.run(RUN).result, {task.title: task for task in list_tasks(store, RUN)}
    assert done == {title: (tasks[title].runs, backlog.requests[title]) for title in done}, "one was redone"
    for title, task in tasks.items():
        finished = [each for each in task.runs if store.runs(parent=RUN, search=each, status="complete")]
        assert title in RIVALS or finished == ([task.run_id] if title in done else []), (
            title,
            "redone or lost",
        )
    assert result.cost - result.cost_uncertain <= server.bill <= result.cost <= Decimal(settings["budget"])
    assert poor or result.headline == "7 of 8 tasks done, 1 blocked"
    if done:
        judge_the_work(folder, branch, done)
    seen.update(kills=kills, runs=1, done=len(done), out_of_money=result.stop_reason == "budget")


def judge_the_work(folder, branch, done):
    if branch:
        assert sorted(subjects(folder)) == sorted(done) and git(folder, "branch").split() == [
            "*",
            "main",
            "night",
        ]
    for commit in git(folder, "rev-list", "--reverse", f"main..{branch}").split() if branch else ["main"]:
        git(folder, "checkout", commit)
        subprocess.run(CHECK, shell=True, cwd=folder, check=True, capture_output=True)
    ticked = [line[6:] for line in (folder / "TODO.md").read_text().splitlines() if "[x]" in line]
    assert sorted(ticked) == sorted(done) and not (folder / "half").exists()
    assert {f"Write part {file.name[-1]}" for file in folder.glob("part-*")} == done.keys() & PLAIN
    assert set((folder / "sides.txt").read_text().splitlines()) == done.keys() & RIVALS
    assert ("200" in (folder / "limit.py").read_text()) == ("Raise the limit" in done)


def kill(tmp_path, times, most_for_one):
    seen = Counter()
    while seen["kills"] < times:
        (top := tmp_path / str(seen["runs"])).mkdir()
        play(top, seen["runs"], min(most_for_one, times - seen["kills"]), seen)
    print(dict(seen))
    return seen


@pytest.mark.slow
def test_a_list_outlasts_a_few_kills(tmp_path, bubblewrap):
    assert kill(tmp_path, 4, 4)["done"]


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_no_finished_task_is_redone_or_lost_in_100_kills_and_the_cap_holds(tmp_path, bubblewrap):
    assert kill(tmp_path, 100, 20)["out_of_money"]
