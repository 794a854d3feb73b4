"""What `--jobs` gains when tasks wait on the model, and whether a long list slows down.

Each task writes one file and answers, in a git repository, with a check and the sandbox.
"""

import asyncio
import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import machine
from loopwarden import Agent
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace

WAIT = 2.0
"""Seconds for each of a task's two calls."""


class Model(ScriptedModel):
    def __init__(self, wait: float) -> None:
        super().__init__(itertools.repeat(self.reply))
        self.wait, self.cpu_at_starts = wait, []

    def reply(self, request):
        title = request.messages[0].text.partition("\n")[0]
        if request.messages[-1].role == "tool":
            return "Done."
        self.cpu_at_starts.append(sum(os.times()[:4]))  # with git's and the check's
        return "write_file", {"path": f"{title}.txt", "content": title}

    async def complete(self, request):
        await asyncio.sleep(self.wait)
        return await super().complete(request)


def work_through(tasks: int, jobs: int, model: Model) -> float:
    """Returns the seconds that it took."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "project")).mkdir()
        (folder / "TODO.md").write_text("".join(f"- [ ] task-{number}\n" for number in range(tasks)))
        commit = "git init -q && git add . && git -c user.name=a -c user.email=a@localhost commit -qm Start"
        subprocess.run(commit, shell=True, cwd=folder, check=True)
        job = Workspace(folder, until="test -s TODO.md", tasks=folder / "TODO.md", jobs=jobs, branch="night")
        started = time.monotonic()
        result = Agent(model, tools=[], extensions=[job], home=Path(scratch, "home")).run()
        assert result.headline == f"{tasks} of {tasks} tasks done", result
        return time.monotonic() - started


def main() -> None:
    print(machine())
    one, four = (work_through(16, jobs, Model(WAIT)) for jobs in (1, 4))
    print(
        f"16 tasks that each wait {2 * WAIT:.0f} s: {one:.1f} s with 1 job, "
        f"{four:.1f} s with 4, {one / four:.2f} times as fast"
    )
    seconds = work_through(201, 1, model := Model(0))  # the last one only marks the end of the 200th
    cpu = model.cpu_at_starts
    first, last = (cpu[10] - cpu[0]) / 10, (cpu[200] - cpu[190]) / 10
    print(
        f"200 tasks in {seconds:.0f} s. CPU for each: {first:.3f} s in the first ten, "
        f"{last:.3f} s in the last ten, {last / first:.2f} times as much"
    )


if __name__ == "__main__":
    main()
