"""Optimisers lose nothing to kills, full disks and edits at random moments. faults.py plays each run."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.workspace.machine import OWN_MOUNTS, require


def play(tmp_path, *seeds):
    """Play each range of seeds in a process of its own, and count what happened."""
    require(OWN_MOUNTS)
    players, seen = [], Counter()
    for first, last in seeds:
        (disk := tmp_path / f"disk{first}").mkdir()
        command = [*OWN_MOUNTS, sys.executable, "-m", "tests.workspace.faults", disk, str(first), str(last)]
        players.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE))
    outputs = [player.communicate()[0] for player in players]
    assert not any(player.returncode for player in players)
    for output in outputs:
        seen.update(json.loads(output))
    print(dict(seen))
    return seen


@pytest.mark.slow
def test_the_best_version_and_the_users_edits_outlast_a_few_runs_under_faults(tmp_path, bubblewrap):
    seen = play(tmp_path, (0, 5))
    assert seen["runs"] == 5 and seen["tree killed"] and seen["edits"]


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_best_version_and_the_users_edits_outlast_200_runs_under_faults(tmp_path, bubblewrap):
    seen = play(tmp_path, (0, 100), (100, 200))
    assert seen["runs"] == 200
    assert all(
        seen[each]
        for each in (
            "tree killed",
            "process killed",
            "disk filled",
            "cut short in the hand-over",
            "cancelled",
        )
    )
