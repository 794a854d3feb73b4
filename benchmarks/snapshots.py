"""How long a run takes to start in a large project, what an attempt costs there, and a large revert.

An attempt writes one file, is scored by `cat`, and is undone. Its CPU time includes all child processes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.common import machine
from loopwarden import Agent
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, restore

ATTEMPTS = 12


def fill(folder, files, each, text):
    for number in range(files):
        place = folder / f"package{number // each // 50}" / f"module{number // each}"
        if not number % each:
            place.mkdir(parents=True, exist_ok=True)
        (place / f"file{number}.py").write_text(f"{text} = {number}\n" * 20)


def git(folder, *words):
    settings = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid", "-c", "gc.auto=0"]
    subprocess.run(["git", *settings, *map(str, words)], cwd=folder, check=True, capture_output=True)


def large_project(folder):
    """A packed repository of 50,000 files, with 1 GB of ignored data in 1,000 more."""
    fill(folder, 50_000, 20, "value")
    (folder / ".gitignore").write_text("data/\n*.log\n*.py[cod]\nbuild/\ndist/\n.coverage\n*.egg-info/\n")
    (folder / "data").mkdir()
    for number in range(1000):
        (folder / "data" / str(number)).write_bytes(os.urandom(10**6))
    for words in ("init", "add .", "commit -m Start", "gc"):
        git(folder, *words.split())


def clocks():
    """Wall time, and CPU time with that of all child processes."""
    return time.perf_counter(), sum(os.times()[:4])


def timed(function, *arguments):
    os.sync()
    time.sleep(6)  # ext4 is slow to make files for five seconds after many were deleted
    start = clocks()
    return [end - begin for begin, end in zip(start, function(*arguments) or clocks(), strict=True)]


def first_model_call(folder, home):
    """The time at which it is made. By then the copy exists, and the check has run once in the sandbox."""
    marks = []
    model = ScriptedModel([lambda request: marks.append(clocks()) or "Done."])
    job = Workspace(folder, until="test -f data/999")
    assert not Agent(model, extensions=[job], home=home).run("Do nothing.").degraded
    return marks[0]


def start_seconds(scratch):
    """The medians of five rounds. A first run has no snapshot store yet, and a later one has."""
    large_project(folder := scratch / "work")
    rounds = [
        {
            "git worktree add": timed(git, folder, "worktree", "add", "--detach", scratch / f"tree{number}"),
            "a first run": timed(first_model_call, folder, scratch / f"home{number}"),
            "a later run": timed(first_model_call, folder, scratch / f"home{number}"),
        }
        for number in range(5)
    ]
    return {
        f"{name}, {clock}": statistics.median(each[name][at] for each in rounds)
        for at, clock in enumerate(("wall", "CPU"))
        for name in rounds[0]
    }


def attempt_cpu_seconds(scratch, files, each):
    """The median from the start of one attempt to the start of the next."""
    fill(scratch / "work", files, each, "value")
    (scratch / "work/n").write_text("100")
    marks = []

    def write(request):
        marks.append(sum(os.times()[:4]))
        return "write_file", {"path": "n", "content": str(len(marks))}

    script = [line for _ in range(ATTEMPTS + 1) for line in (write, "I changed n.")]
    job = Workspace(scratch / "work", score="cat n", maximize=True)
    Agent(ScriptedModel(script), extensions=[job], home=scratch / "home", max_steps=len(script)).run(
        "Raise n."
    )
    assert len(marks) == ATTEMPTS + 1 and (scratch / "work/n").read_text() == "100"
    return statistics.median(after - before for before, after in pairwise(marks))


def revert_seconds(scratch, files):
    """The median wall time of `restore` between two stored versions that differ in every file."""
    fill(scratch / "work", files, 20, "old")
    agent = Agent(ScriptedModel(["Done."]), extensions=[Workspace(scratch / "work")], home=scratch / "home")
    run_id = agent.run("Do nothing.").run_id
    fill(scratch / "work", files, 20, "new")
    other, times = restore(agent.store, run_id), []
    for _ in range(5):
        start = time.perf_counter()
        other = restore(agent.store, run_id, snapshot=other)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


CASES = {
    "start": ("Time to start, 50,000 files and 1 GB ignored", start_seconds),
    "attempt": ("CPU an attempt, 50,000 files, 20 to a folder", attempt_cpu_seconds, 50_000, 20),
    "flat": ("CPU an attempt, 50,000 files in one folder", attempt_cpu_seconds, 50_000, 50_000),
    "small": ("CPU an attempt, 500 files", attempt_cpu_seconds, 500, 20),
    "revert": ("Wall time to restore 3,000 files", revert_seconds, 3_000),
}

if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or CASES:
        title, measure, *arguments = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(Path(scratch), *arguments)
        for part, seconds in found.items() if isinstance(found, dict) else [("", found)]:
            print(f"{title:52}{part:24}{seconds:.2f} s", flush=True)
