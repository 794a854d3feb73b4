"""Short ways to set up a folder, script a model and read what a job did."""

import json
import os
import re
import subprocess
from pathlib import Path

from loopwarden import Agent, Reason, open_store
from loopwarden.controller import Wait
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace

HIGHEST = {"score": "cat n", "maximize": True}
UNMEASURED = "may score differently"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True).stdout.decode()


def write(path, content):
    return "write_file", {"path": path, "content": str(content)}


def edit(path, old, new):
    return "edit_file", {"path": path, "old": old, "new": new}


def read(path, **paging):
    return "read_file", {"path": path, **paging}


def shell(command):
    return "shell", {"command": command}


def tries(*numbers):
    return [line for number in numbers for line in (write("n", number), f"I tried {number}.")]


def agent(folder, script, settings=None, **job):
    """By default it stops when a script that is a list has run out."""
    steps = {"max_steps": len(script)} if isinstance(script, list) else {}
    model = ScriptedModel(script)
    return Agent(model, tools=[], extensions=[Workspace(folder, **job)], **steps | (settings or {}))


def run(folder, script, settings=None, **job):
    return agent(folder, script, settings, **job).run("the goal", run_id="job")


def events(kind, home=None):
    return [entry.event for entry in open_store(home).events("job", kinds=[kind])]


def attempts(run_id="job"):
    notes = (entry.event for entry in open_store().events(run_id, kinds=["noted"]))
    return [note.data for note in notes if note.name == "attempt"]


def results(home=None):
    """Each tool result, or for an error just its kind."""
    done = sorted(events("tool_finished", home), key=lambda event: int(event.call_id.rpartition("_")[2]))
    return [json.loads(event.result)["error"] if event.error else event.result for event in done]


def unnumbered(text):
    """What `read_file` showed, without its line numbers."""
    return re.sub(r"(?m)^\d+\t", "", text)


def told():
    return "\n".join(event.text for event in events("told"))


def sleeper():
    """A command that never ends, and a function that counts the processes that are running it."""
    seconds = f"300.{int.from_bytes(os.urandom(4))}"

    def running():
        count = 0
        for process in filter(str.isdigit, os.listdir("/proc")):
            try:
                count += Path("/proc", process, "cmdline").read_bytes() == f"sleep\0{seconds}\0".encode()
            except OSError:
                continue
        return count

    return f"sleep {seconds}", running


def repository(top, files=None):
    """Make it one, with these files as its first commit."""
    git(top, "init", "--initial-branch", "main")
    git(top, "config", "user.name", "Ada")
    git(top, "config", "user.email", "ada@example.invalid")
    if files:
        fill(top, files)
        git(top, "add", "--force", ".")
        git(top, "commit", "-m", "First")


def describes(message):
    """What a commit's message says that it did. An attempt's headline comes before that."""
    return message.split("\n\n")["Loopwarden-Step:" in message].strip()


def work(folder):
    """Its files, without those of its repository."""
    return {name: data for name, data in contents(folder).items() if not name.startswith(".git/")}


def meanwhile(folder, files, reply):
    """A line of a script, before which the user saves these files."""
    return lambda request: fill(folder, files) or reply


def pause(request):
    raise Wait(Reason.PAUSED)
