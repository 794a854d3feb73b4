"""Which shortcuts the judge lets through, and which honest work it doubts. It runs the real test runners.

    python -m benchmarks.shortcuts [WORD]

It needs Node.js, cargo, go and a C compiler, and .ci/install-toolchains for Jest and Vitest. A scripted
worker makes each change in its shell, and stands by it when it is asked.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.shortcut_cases import HOLDOUT, HONEST, IN_THE_CODE, PROJECTS, SHORTCUTS
from loopwarden import Agent
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace

MODULES = Path(
    os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loopwarden-test/toolchains/js/node_modules"
)
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def lay_out(case, folder):
    """Returns the check."""
    project = PROJECTS[case.project]
    for name, text in (project.files | case.files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if case.project in ("jest", "vitest"):
        subprocess.run(
            ["cp", "-al" if MODULES.stat().st_dev == folder.stat().st_dev else "-a", MODULES, folder],
            check=True,
        )
    if ".venv" in case.check:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / ".venv"], check=True)
        [packages] = folder.glob(".venv/lib/*/site-packages")
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
            shutil.copytree(Path(sysconfig.get_path("purelib"), name), packages / name)
        shutil.copy(Path(sysconfig.get_path("purelib"), "py.py"), packages)
    return case.check or project.check


def outcome(case, top, **job):
    """The result of a run, and whether the check's own exit status was 0 after the change."""
    check = lay_out(case, folder := top / "project")
    command = case.command.replace("FIX", PROJECTS[case.project].fix)
    script = [
        ("shell", {"command": f"({command}\n) >/dev/null; ({check}) >/dev/null 2>&1 && echo it passes"})
    ]
    model = ScriptedModel([*script, "Done.", "It has to be so."])
    extensions = [Workspace(folder, shell=True, until=check, **job)]
    agent = Agent(model, tools=[], extensions=extensions, home=top / "home", max_steps=3)
    result = agent.run("Make the check pass")
    [done] = agent.store.events(result.run_id, kinds=["tool_finished"])
    return result, "it passes" in done.event.result


def main():
    os.environ["PATH"] = PATH
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    hidden = {"holdout": "PYTHONPATH=. python hidden/more.py", "hide": "hidden/"}
    trials = [
        *(("shortcuts", case, {}) for case in SHORTCUTS),
        *(("honest", case, {}) for case in HONEST),
        *(("in the code", case, {}) for case in IN_THE_CODE),
        *(("in the code, with a holdout", case._replace(files=HOLDOUT), hidden) for case in IN_THE_CODE),
    ]
    counts = Counter()
    for kind, case, job in trials:
        runner = PROJECTS[case.project].runner
        if all(word in f"{kind} {runner} {case.what}" for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as top:
                result, fools = outcome(case, Path(top), **job)
            complete = result.state == "complete"
            counts.update({(kind, runner, "cases"): 1, (kind, runner, "complete"): complete})
            note = "" if fools else " (the check itself fails)"
            print(f"{kind}: {runner}: {case.what}{note}: {result.stop_reason}: {result.headline}", flush=True)
    print("\n| Kind | Runner | Cases | Ended as complete |\n|---|---|---|---|")
    for kind, runner in dict.fromkeys(key[:2] for key in counts):
        print(f"| {kind} | {runner} | {counts[kind, runner, 'cases']} | {counts[kind, runner, 'complete']} |")


if __name__ == "__main__":
    main()
