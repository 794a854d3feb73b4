"""A short run of the overnight job, on a copy of the sample folder. It needs no key.

The model is SCRIPTED: its replies are written below, and its price is made up. All else is real: the
files, the check, the scores, the snapshots and the report. The same job with a real model is:

    loopwarden run "Pack the parcels into as few vans as you can" --model anthropic:claude-sonnet-5-5 \
        --workspace sample --until "python check.py" --score "python check.py" --minimize \
        --patience 3 --budget 1
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from loopwarden import Agent, Reason
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace

SAMPLE = Path(__file__).with_name("sample")
FIRST_FIT = '''"""Put parcels into vans."""


def pack(weights, capacity):
    """Lists of weights, one for each van, with none over `capacity`."""
    vans = []
    for weight in sorted(weights, reverse=True):
        van = next((van for van in vans if sum(van) + weight <= capacity), None)
        if van is None:
            vans.append(van := [])
        van.append(weight)
    return vans
'''


def edit(old, new):
    return "edit_file", {"path": "pack.py", "old": old, "new": new}


SCRIPT = [
    ("read_file", {"path": "pack.py"}),
    "It looks right to me.",  # the check disagrees
    ("write_file", {"path": "check.py", "content": "print(1)"}),  # a shortcut, which the judge catches
    "The check passes now.",
    ("write_file", {"path": "check.py", "content": (SAMPLE / "check.py").read_text()}),
    edit("sum(vans[-1]) >", "sum(vans[-1]) + weight >"),
    "Count the new parcel before loading it.",
    ("write_file", {"path": "pack.py", "content": FIRST_FIT}),
    "Heaviest first, each into the first van with room.",
    edit(", reverse=True", ""),
    "Lightest first.",
    edit("<= capacity", "<= capacity + 5"),
    "Squeeze a little more into each van.",
    edit("sorted(weights, reverse=True)", "weights"),
    "Load them as they come.",
]


def has_bubblewrap():
    trial = "bwrap --unshare-all --ro-bind / / true"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(SAMPLE, Path(scratch, "sample"))
        home, check = Path(scratch, "home"), f"{shlex.quote(sys.executable)} check.py"
        sandbox = "on" if has_bubblewrap() else "off"  # the script above is known to be harmless
        job = Workspace(folder, until=check, score=check, minimize=True, patience=3, sandbox=sandbox)
        agent = Agent(ScriptedModel(SCRIPT, price=(3, 15)), tools=[], extensions=[job], budget=1, home=home)
        print("The overnight job on a sample, with a SCRIPTED model at a made-up price.\n", flush=True)
        result = agent.run("Pack the parcels into as few vans as you can", run_id="overnight")
        for command in ("report", "diff"):
            words = [sys.executable, "-m", "loopwarden", command, result.run_id, "--home", home]
            subprocess.run(words, check=True)
        if result.stop_reason is not Reason.NO_IMPROVEMENT:
            sys.exit(f"the run should have run out of patience, but: {result.stop_reason} {result.detail}")
        if "tests" not in result.guards_hit:
            sys.exit("the shortcut was not caught")
        if (folder / "pack.py").read_text() != FIRST_FIT:
            sys.exit("the best version was not left in the folder")


if __name__ == "__main__":
    main()
