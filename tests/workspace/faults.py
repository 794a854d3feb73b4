"""Optimiser runs under seeded faults: `python -m tests.workspace.faults DISK FIRST LAST`.

It mounts a small disk at DISK, so it needs a mount namespace of its own. Each command of a run is a
forked process, and this one never opens a journal. It prints how often each thing happened.

Three runs in four work in a copy, while the user goes on editing. The fourth works in place.
"""

import contextlib
import ctypes
import itertools
import json
import os
import random
import re
import select
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from loopwarden import Agent, open_store
from loopwarden.errors import StoreError, UnknownRun
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, report, restore
from loopwarden.workspace.versions.history import History
from tests.workspace.jobs import attempts, contents, fill, shell, write
from tests.workspace.machine import fill_disk, kill_tree

PARTS = ("a", "b", "lib/c")
USERS = ("notes", "docs/plan", "tests/extra")
# A version is one number, repeated through three files. Half of one has no score.
SCORE = "cmp -s a b && cmp -s a lib/c && test $(wc -l < a) = 3000 && head -1 a"
STEPS = 6
_PR_SET_CHILD_SUBREAPER = 36


def version(number):
    return f"{number}\n".encode() * 3000


def forked(function, fault=None, meanwhile=lambda: None):
    """What it returns in a process of its own, or None if that is killed.

    With a `fault`, the function is given a cue to call, and the fault then strikes its process.
    `meanwhile` is called again and again while it runs.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            value = function(lambda: os.write(writing, b" ")) if fault else function()
            os.write(writing, json.dumps({"value": value}).encode())
        except BaseException:
            os.write(writing, json.dumps({"error": traceback.format_exc()}).encode())
        os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:

        def wait():
            while not select.select([pipe], [], [], 0.03)[0]:
                meanwhile()

        wait()
        if (first := pipe.read(1)) == b" ":
            fault(child)
            wait()
        answer = json.loads((first + pipe.read()).strip() or "{}")
    try:
        while True:  # its orphans too, so none may outlive it for long
            os.wait()
    except ChildProcessError:
        assert "error" not in answer, answer["error"]
    return answer.get("value")


class Trial:
    def __init__(self, seed, disk, seen):
        self.seed, self.random, self.disk, self.seen = seed, random.Random(seed), disk, seen
        self.folder = disk / "work"
        self.home = disk / "home" if seed % 2 else disk.with_name(f"{disk.name}-home")
        self.users = {"notes": b"at the start", "tests/real": b"strict"}
        self.in_place, self.lines, self.editor = seed % 4 == 3, 0, random.Random(seed)
        os.environ["LOOPWARDEN_HOME"] = str(self.home)
        fill(self.folder, self.users | {"both": "0\n.\n.\n.\n"} | dict.fromkeys(PARTS, version(100)))

    def reply(self, request):
        """It depends on the step alone, so that a resumed run goes on with the same plan."""
        step = 2 * request.messages[0].text.count("\n- Attempt ")  # the lessons
        step += sum(message.role == "assistant" for message in request.messages)
        chance = random.Random(f"{self.seed} {step}")
        number = chance.randrange(100, 130)
        if step % 2:
            return f"Attempt {step}."
        if chance.random() < 0.3:
            return [write(part, version(number).decode()) for part in PARTS]
        writes = [f"yes {number} | head -3000 > {part}; sleep 0.01" for part in PARTS]
        writes += [] if self.in_place else [f"sed -i 1s/.*/{number}/ both"]
        return shell("; ".join(["echo lax > tests/real"] * (chance.random() < 0.3) + writes))

    def agent(self):
        # With repeats, faults also strike while the folder goes back and forth between two versions.
        score = {"score": SCORE, "maximize": True, "repeats": (None, 1, 2)[self.seed % 3]}
        job = Workspace(
            self.folder, shell=True, protect="tests/**", sandbox="off" if self.in_place else "on", **score
        )
        model = ScriptedModel(iter(lambda: self.reply, None))
        limits = {"max_steps": STEPS, "max_tokens": "unlimited", "stuck_threshold": "unlimited"}
        return Agent(model, tools=[], extensions=[job], **limits)

    def drive(self, cue=None, at=0):
        """The cue comes at an event and not at a time, so a slow machine meets the same faults."""
        agent, numbers = self.agent(), itertools.count()
        if cue:
            agent.on(
                "event", lambda entry: at in (next(numbers), getattr(entry.event, "name", None)) and cue()
            )
        try:
            try:
                open_store().run("job")
            except UnknownRun:
                return agent.run("the goal", run_id="job").to_dict()
            return agent.resume("job").to_dict()
        except StoreError as error:
            return {
                "state": "unopened",
                "stop_reason": "store_failed",
                "detail": str(error),
            }

    def session(self, faulty):
        faults = {
            "tree killed": kill_tree,
            "process killed": lambda process: os.kill(process, 9),
            "disk filled": lambda _: fill_disk(self.disk, self.random.choice([0, 8_000, 30_000, 90_000])),
        }
        name = self.random.choice(["tree killed", *faults])
        at, delay = self.random.randrange(50), self.random.uniform(0, 0.08)
        if not self.in_place and self.random.random() < 0.4:
            at, delay = "workspace_delivering", delay / 4

        def strike(process):
            time.sleep(delay)
            self.seen[name] += 1
            faults[name](process)

        drive = (lambda cue: self.drive(cue, at)) if faulty else self.drive
        result = forked(drive, strike if faulty else None, self.edit_live)
        (self.disk / "ballast").unlink(missing_ok=True)
        self.seen["cut short in the hand-over"] += forked(self.stage) == "delivering"
        return result

    def stage(self):
        with contextlib.suppress(UnknownRun):
            return (history := History.of(open_store(), "job")) and history.progress.stage
        return None

    def save(self, name, data):
        """As an editor does, so that a full disk leaves the old file."""
        try:
            (self.disk / "saving").write_bytes(data)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.disk / "saving").replace(self.folder / name)
        except OSError:
            return False
        return True

    def edit(self):
        for name in self.editor.sample(USERS, self.editor.randrange(3)):
            self.seen["edits"] += 1
            if name in self.users and self.editor.random() < 0.3:
                del self.users[name]
                (self.folder / name).unlink()
            elif self.save(name, data := f"mine {self.editor.random()}".encode()):
                self.users[name] = data

    def edit_live(self):
        """The user also adds lines to a file whose first line the run changes."""
        if not self.in_place:
            self.edit()
            self.lines += self.save("both", (self.folder / "both").read_bytes() + b"mine\n")

    def check_edits(self):
        found = contents(self.folder)
        assert [found.get(name) for name in USERS] == [self.users.get(name) for name in USERS]
        assert found["both"].count(b"mine") == self.lines

    def play(self):
        faults, cancelling = self.random.randrange(1, 5), self.random.random() < 0.25
        for session in range(20):
            if cancelling and session == faults and forked(self.is_open):
                self.seen["cancelled"] += 1
                result = forked(lambda: self.agent().cancel("job").to_dict())
            else:
                result = self.session(faulty=session < faults)
            self.check_edits()
            if result and result["state"] == "exit":
                return self.check_end(result)
            if result:
                self.seen[result["stop_reason"]] += 1
                assert result["stop_reason"] in ("folder_failed", "store_failed"), result
                assert result["detail"] and (session < faults), result
            if session < faults and not self.in_place:
                self.edit()
        raise AssertionError("the run never ended")

    def is_open(self):
        return any(not info.result.state.terminal for info in open_store().runs())

    def check_end(self, result):
        assert result["stop_reason"] in ("max_steps", "no_improvement", "cancelled"), result
        said = forked(lambda: report(open_store(), "job"))
        if "This finishes that" in said:
            self.seen["finished by restore"] += 1
            forked(lambda: restore(open_store(), "job"))
            self.check_edits()
        best = max([100, *(each["score"] or 0 for each in forked(attempts))])
        found, wanted = contents(self.folder), self.users | dict.fromkeys(PARTS, version(int(best)))
        del found["both"]
        if patch := re.search(r"left as it is. The work is in the patch (\S+\.patch)", result["handover"]):
            self.seen["conflicts"] += 1  # the user saved a version from before an earlier hand-over
            subprocess.run(["git", "apply", "--exclude=both", patch[1]], cwd=self.folder, check=True)
            found = {name: data for name, data in contents(self.folder).items() if name != "both"}
        wrong = {
            name: found.get(name, b"")[:20] for name in found | wanted if found.get(name) != wanted.get(name)
        }
        assert not wrong, f"the best is {best}, and these are wrong: {wrong}"


def main(disk, first, last):
    disk, seen = Path(disk), Counter()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", disk], check=True)
    warm = {"home": ":memory:", "extensions": [Workspace(disk)]}
    os.environ["LOOPWARDEN_HOME"] = str(disk / "home")
    Agent(ScriptedModel([write("a", ""), "Done."]), **warm).run(
        "Import everything once, and not in each fork."
    )
    for seed in range(int(first), int(last)):
        for old in (*disk.iterdir(), disk.with_name(f"{disk.name}-home")):
            shutil.rmtree(old, ignore_errors=True)
            old.unlink(missing_ok=True)
        try:
            Trial(seed, disk, seen).play()
        except AssertionError as error:
            raise AssertionError(f"with the seed {seed}") from error
        seen["runs"] += 1
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
