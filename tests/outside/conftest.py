import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.outside import isolation
from tests.outside.runs import STAND_IN, install
from tests.support import unavailable
from tests.support.provider import KEYS


@pytest.fixture(autouse=True)
def keys(home, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A folder at the front of PATH, in which the stand-in is `claude`. The user's home is empty."""
    install(tmp_path / "programs", "claude", f"#!{sys.executable} -S\n{Path(STAND_IN[-1]).read_text()}")
    monkeypatch.setenv("PATH", str(tmp_path / "programs"), prepend=os.pathsep)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return tmp_path / "programs"


@pytest.fixture
def real(bubblewrap):
    """For a test that runs a real coding agent. The hook below runs it apart from this machine's settings."""
    if isolation.is_inside():
        isolation.start_loopback()
    elif not all(each.is_dir() for each in isolation.PROGRAMS):
        unavailable("the coding agents are not installed; run .ci/install-agents")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "real" not in pyfuncitem.fixturenames or isolation.is_inside():
        return None
    scratch = pyfuncitem.funcargs["tmp_path"]
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "",
        "-p",
        "no:cacheprovider",
        pyfuncitem.nodeid,
    ]
    done = subprocess.run(
        isolation.command([*test, f"--basetemp={scratch / 'inside'}"]),
        cwd=Path(pyfuncitem.config.rootpath),
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True
