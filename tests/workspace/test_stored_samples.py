"""Workspace runs that earlier releases stored, with their snapshots. Never make these samples again.

Each has a home and three projects under /srv. In each project, an optimiser took `n` from 1 to 5 and then
wrote 8. One run went on to its end, one parked there, and one died there.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from loopwarden import open_store
from loopwarden.workspace import diff, prune_snapshots, report
from tests.support.processes import COMMAND
from tests.workspace.jobs import contents, fill

RESUME = """
import sys
from loopwarden import Agent
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace
model = ScriptedModel(["Eight.", ("write_file", {"path": "n", "content": "2"}), "Two."])
job = Workspace(f"/srv/{sys.argv[1]}", score="cat n", maximize=True, patience=1)
print(Agent(model, tools=[], extensions=[job], home="/srv/home").resume(sys.argv[1]).detail)
"""


@pytest.fixture(params=["format-1", "format-2"])
def srv(request, folder):
    with tarfile.open(Path(__file__).with_name("samples") / f"{request.param}.tar.gz") as sample:
        sample.extractall(folder, filter="data")
    return folder


def at_its_own_path(srv, *words):
    done = subprocess.run(
        ["bwrap", "--dev-bind", "/", "/", "--bind", srv, "/srv", *words], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_its_snapshots_open(srv):
    store = open_store(srv / "home")
    assert "\n-5\n" in diff(store, "ended", 3) and "\n+3\n" in diff(store, "ended", 5)
    prune_snapshots(store, 0)
    assert "\n-1\n" in diff(store, "ended") and "\n+8\n" in diff(store, "ended")
    assert "2 gains: the score went from 1 to 8" in report(store, "ended")


@pytest.mark.slow
def test_its_versions_can_be_restored(srv, bubblewrap):
    at_its_own_path(srv, *COMMAND, "restore", "ended", "--step", "2", "--home", "/srv/home")
    assert contents(srv / "ended") == {"n": b"5", "notes": b"old"}


@pytest.mark.slow
@pytest.mark.parametrize("run_id", ["parked", "lost"])
def test_a_run_that_it_parked_or_lost_goes_on_in_place_with_its_draft_and_the_users_edits(
    srv, bubblewrap, run_id
):
    fill(srv / run_id, {"notes": "mine"})
    assert "2 gains in 3 attempts" in at_its_own_path(srv, sys.executable, "-c", RESUME, run_id)
    assert contents(srv / run_id) == {"n": b"8", "notes": b"mine"}
