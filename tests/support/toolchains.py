"""Real package managers, and a third party's project, as .ci/install-toolchains installs them."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import unavailable
from tests.workspace.jobs import fill, git

# Beside the coding agents, which are all that the tests of those have on PATH.
_AGENTS = [each for each in os.get_exec_path() if each.endswith("loopwarden-test/agents/node_modules/.bin")]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = (Path(_AGENTS[0]).parents[2] if _AGENTS else _CACHE / "loopwarden-test") / "toolchains"
PROGRAMS, WHEELS = FOLDER / "venv/bin", FOLDER / "wheels"


def require():
    if not (FOLDER / "installed").exists():
        unavailable("the toolchains are not installed; run .ci/install-toolchains")


def as_the_user(folder, command):
    done = subprocess.run(["bash", "-c", command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def use_local_wheels(monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(WHEELS))
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def cachetools(folder):
    """Make `folder` a checkout of cachetools, with an editable install in `.venv`."""
    with tarfile.open(next((FOLDER / "source").iterdir())) as tar:
        inner = [each.replace(name=each.name.partition("/")[2]) for each in tar if "/" in each.name]
        tar.extractall(folder, inner, filter="data")
    fill(folder, {".gitignore": ".venv/\n*.egg-info/\n__pycache__/\n"})
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(folder, *words)
    as_the_user(folder, f"{sys.executable} -m venv .venv && .venv/bin/pip install pytest --editable .")
