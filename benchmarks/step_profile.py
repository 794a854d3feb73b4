"""Where the CPU of a durable step goes: samples of the stack, during the work of `benchmarks.steps`."""

import re
import signal
import tempfile
from collections import Counter

from benchmarks import steps
from benchmarks.common import machine

PARTS = {  # a sample counts for the innermost frame whose file matches
    "SQLite: two commits with fsync, and a look for messages": r"journal/(sql/|writer|inbox|store)",
    "Encoding events": r"journal/codec",
    "Applying events to the run's state": r"journal/state|agent/conversation|controller/recorder",
    "Checking the tool's arguments, its thread and its time limit": r"tools/|concurrency|controller/tool_run",
    "Holds, budgets and prices": r"budget/|controller/(money/|calling/model_call)|agent/compaction",
    "The stuck detector": r"guards/",
    "The state machine": r"fsm/",
    "The scripted model": r"models/scripted",
    "The driver, the phases and the event loop": r"controller/|agent/",
}


def main():
    samples = Counter()

    def sample(_, frame):
        while frame:
            file = frame.f_code.co_filename
            for part, files in PARTS.items():
                if re.search(f"loopwarden/({files})", file):
                    samples[part] += 1
                    return
            frame = frame.f_back

    print(machine())
    signal.signal(signal.SIGPROF, sample)
    for count in (5, *[1000] * 20):
        with tempfile.TemporaryDirectory() as folder:
            steps.loopwarden(folder, count)
        signal.setitimer(signal.ITIMER_PROF, 0.004, 0.004)
    signal.setitimer(signal.ITIMER_PROF, 0)
    for part, number in samples.most_common():
        print(f"{100 * number / samples.total():3.0f}%  {part}")


if __name__ == "__main__":
    main()
