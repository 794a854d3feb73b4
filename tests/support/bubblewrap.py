"""Fixtures for tests that need the sandbox."""

import os
import shutil

import pytest

from loopwarden.processes import obstacle
from loopwarden.processes.sandbox.bubblewrap import Mount, failure
from tests.support import unavailable

_BEFORE_OVERLAYS = """#!/bin/sh
for word; do
    case $word in --) break;; --overlay*) echo "bwrap: Unknown option $word" >&2; exit 1;; esac
done
exec {bwrap} "$@"
"""


@pytest.fixture(params=["overlays", "no overlays"])
def overlays(request, tmp_path_factory, monkeypatch):
    """Runs a test both ways. Without overlays, the bubblewrap on PATH refuses them, as before 0.11."""
    place = tmp_path_factory.mktemp("bubblewrap")
    if why := obstacle(place):
        unavailable(why)
    if request.param == "no overlays":
        (place / "bwrap").write_text(_BEFORE_OVERLAYS.format(bwrap=shutil.which("bwrap")))
        (place / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(place), prepend=os.pathsep)
        return False
    lower, upper, work = (tmp_path_factory.mktemp("overlay") for _ in range(3))
    if why := failure(place, {lower: Mount("overlay", upper, (lower,), work)}):
        pytest.skip(f"this machine has no overlays: {why}")
    return True
