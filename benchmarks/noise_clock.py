"""The optimiser on a real wall-clock score: `python -m benchmarks.noise_clock [RUNS]`.

In each run a scripted model adds a comment 20 times, and among those attempts halves the work once.
"""

import logging
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.common import machine
from loopwarden import Agent
from loopwarden.optimise.wording import show_gain
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace
from loopwarden.workspace.versions.history import History

COMMENTS, SPEED_UP_AT = 20, 10
WORK = """\
# notes
def work():
    for _ in range(2):
        total = sum(n * n % 7 for n in range(2_000_000))
    return total
"""
BENCH = """\
import time
from work import work

start = time.perf_counter()
work()
print(f"{time.perf_counter() - start:.4f}")
"""


def script():
    changes = [("# notes", f"# notes\n# Remark {n}.") for n in range(COMMENTS)]
    changes.insert(SPEED_UP_AT, ("range(2):", "range(1):"))
    for number, (old, new) in enumerate(changes):
        yield "edit_file", {"path": "work.py", "old": old, "new": new}
        yield f"Idea {number}."


def trial(repeats):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        Path(folder, "work.py").write_text(WORK)
        Path(folder, "bench.py").write_text(BENCH)
        job = Workspace(
            folder, score=f"{shlex.quote(sys.executable)} bench.py", minimize=True, repeats=repeats
        )
        replies = list(script())
        agent = Agent(ScriptedModel(replies), extensions=[job], home=home, max_steps=len(replies))
        run_id = agent.run("Make it faster.").run_id
        start, *attempts = (attempt for _, attempt in History.of(agent.store, run_id).attempts)
    taken = sum(attempt.measurements for attempt in (start, *attempts))
    speed_up = attempts.pop(SPEED_UP_AT)
    noise = f", deviation {start.noise.deviation():.2g} s" if start.spread else ""
    return (
        f"{sum(attempt.kept for attempt in attempts)} of {len(attempts)} comments kept; speed-up "
        f"{'kept' if speed_up.kept else 'LOST'} ({show_gain(speed_up)}); {taken} measurements; "
        f"start {start.score:.3f} s{noise}"
    )


def main(runs=5):
    logging.disable(logging.INFO)
    print(machine())
    for _ in range(int(runs)):
        for title, repeats in {"default": None, "--repeats 1": 1}.items():
            print(f"{title:12} {trial(repeats)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
