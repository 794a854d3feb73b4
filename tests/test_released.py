"""The two promises: programs written against the release keep working, and what it stored goes on.

The released code comes from git's history, and runs in processes of its own.
"""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from loopwarden import open_store
from loopwarden.journal.sql.database import FORMAT
from tests.outside.runs import COMMAND, begin
from tests.support import unavailable
from tests.support.processes import cli, cli_json, start, until
from tests.support.provider import KEYS, Answer, Provider
from tests.workspace.jobs import contents, fill, shell, sleeper, tries, write

FIRST_RELEASE, LAST_RELEASE = "9a22ff1", "f968612"
WITHDRAWN = (".has_own_output", ".lowlevel")  # see the changelog
ROOT = Path(__file__).parent.parent


def checkout(commit, folder):
    archive = subprocess.run(["git", "archive", commit, "loopwarden", "docs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        unavailable(f"this checkout's history has no commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which Python imports the first released package."""
    return checkout(FIRST_RELEASE, tmp_path_factory.mktemp("released"))


def shown(reference):
    """The names in these pages of the reference, with those of their members."""
    pages = {page.stem: page.read_text(encoding="utf-8") for page in reference.glob("loopwarden*.md")}
    for module, text in pages.items():
        for name, page in re.findall(r"\[`(\w+)`\]\((?:([\w.]+)\.md)?#", text):
            section = pages[page or module].partition(f"\n## {name}\n")[2].partition("\n## ")[0]
            members = re.findall(r"^- `(?:async )?(\w+)", section, re.MULTILINE)
            yield from (f"{module}.{name}", *(f"{module}.{name}.{member}" for member in members))


def python(*arguments, env=None, status=0):
    done = subprocess.run(
        [sys.executable, "-P", *arguments], env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout.strip()


def breaks(old, new):
    """How a call that fitted the old parameters could fail with the new ones."""
    for place, (name, kind, optional) in enumerate(old):
        same = next((each for each in new if (each[1] == kind if "VAR" in kind else each[0] == name)), None)
        if kind.startswith("POSITIONAL") and (place >= len(new) or new[place][:2] != [name, kind]):
            yield f"{name} has moved"
        elif same is None or (optional and not same[2]):
            yield f"{name} is gone, or has lost its default"
    known = {name for name, *_ in old}
    yield from (
        f"{name} is new and required"
        for name, kind, optional in new
        if name not in known and not optional and "VAR" not in kind
    )


@pytest.mark.slow
def test_every_documented_name_parameter_command_and_flag_is_still_there(tmp_path):
    script = ROOT / "tests/support/api.py"
    old, new = json.loads(python(script, env=checkout(LAST_RELEASE, tmp_path))), json.loads(python(script))
    documented = {name for name in shown(tmp_path / "docs/api") if not name.endswith(WITHDRAWN)}
    old = {name: old[name] for name in old if name in documented or name.startswith("loopwarden ")}
    assert {"loopwarden.Context.acall", "loopwarden.tools.calculate", "loopwarden run --until"} <= old.keys()
    del old["loopwarden.errors.OutsideCapWarning"]  # the changelog has the upgrade step
    for name in ("Context", "controller.Context", "controller.Hold", "journal.Store", "gateway.Serving"):
        old[f"loopwarden.{name}"] = None  # only loopwarden makes these
    old["loopwarden.Settings"] = [[name, "KEYWORD_ONLY", True] for name, *_ in old["loopwarden.Settings"]]
    assert sorted(old.keys() - new.keys()) == []
    assert [f"{name}: {how}" for name in old if old[name] for how in breaks(old[name], new[name] or [])] == []


PROGRAM = """
import os, sys
from loopwarden import Agent, Controller, open_store, tool
from loopwarden.models import HttpModel, Price

url, how, dies = sys.argv[1], sys.argv[2], "dies" in sys.argv

@tool(approval=how == "approval")
def send(n: int):
    print("sent", n, flush=True)
    dies and os._exit(9)

model = HttpModel("compatible:test", base_url=url, price=Price(3, 15))
agent = Agent(model, [Agent(model, [send])] if how == "sub-agent" else [send], budget=1, shared_budget="team")
open_store().budgets.set("team", 5)
result = agent.resume("job") if "resume" in sys.argv else agent.run("Send it.", run_id="job")
print(result.stop_reason)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "first", "asks"),
    [
        ("approval", [], "approval"),
        ("tool", ["dies"], "unknown_outcome"),
        ("sub-agent", ["dies"], "unknown_outcome"),
    ],
)
def test_an_agent_that_the_release_parked_or_lost_goes_on(released, home, how, first, asks):
    script = [("send", {"n": 1}), "Sent."]
    with Provider(
        [("agent", {"task": "Send."}), *script, "Done."] if how == "sub-agent" else script, price=(3, 15)
    ) as server:
        python("-c", PROGRAM, server.url, how, *first, env=released, status=9 if first else 0)
        assert python("-c", PROGRAM, server.url, how, "resume") == asks
        assert cli("approve", "job").returncode == 0
        assert python("-c", PROGRAM, server.url, how, "resume").splitlines() == ["sent 1", "completed"]
    store = open_store(home)
    assert store.run("job").result.cost == store.budgets.get("team").spent == server.bill
    assert store.export("job")["format"] == FORMAT


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_an_optimiser_that_the_release_paused_or_lost_in_a_call_goes_on(released, tmp_path, signal):
    fill(tmp_path, {"n": "1"})
    script = [*tries(5), write("n", 8), Answer("never read", latency=100), "Eight.", *tries(2)]
    with Provider(script) as server:
        job = ["--workspace", tmp_path, "--score", "cat n", "--maximize", "--patience", 1, "--budget", 5]
        process = start("run", "Raise n.", *server.flags(), *job, "--run-id", "job", env=released)
        until(lambda: server.count == 4)
        getattr(process, signal)()
        process.communicate()
        result = cli_json("resume", "job", status=3)
    assert (result["stop_reason"], (tmp_path / "n").read_text()) == ("no_improvement", "8")
    assert result["cost"] - result["cost_uncertain"] <= float(server.bill) <= result["cost"]
    assert "+8" in cli("diff", "job").stdout


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_a_coding_agent_that_the_release_paused_or_lost_in_a_command_goes_on_in_place(
    tmp_path_factory,
    folder,
    bubblewrap,
    monkeypatch,
    signal,
):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    release, (sleep, running) = checkout(LAST_RELEASE, tmp_path_factory.mktemp("last")), sleeper()
    with Provider([shell(f"echo 1 > first; {sleep}"), shell("cat first > second"), "Done."]) as server:
        process = begin(server, folder, COMMAND, "--until", "test -s second", "--budget", 1, env=release)
        until(running)
        getattr(process, signal)()
        process.communicate()
        until(lambda: not running())
        fill(folder, {"mine": "x"})
        assert "in the folder itself" in cli_json("resume", "job")["handover"]
    assert contents(folder) == {"first": b"1\n", "second": b"1\n", "mine": b"x"}


@pytest.mark.slow
def test_the_release_refuses_a_store_that_has_been_upgraded(released):
    assert cli("run", "Calculate 6 * 7", env=released).returncode == 0
    assert len(cli_json("runs")) == 1
    assert "upgrade loopwarden" in cli("runs", env=released).stderr
