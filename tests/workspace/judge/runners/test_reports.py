"""Each test's result reaches the judge however the runner is started, and the runner works as it did."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.shortcut_cases import PROJECTS
from benchmarks.shortcuts import PATH
from loopwarden.processes.environment import environment
from loopwarden.workspace.judge.runners.reports import Reports
from tests.support import toolchains, unavailable
from tests.workspace.jobs import fill

pytestmark = pytest.mark.slow

MANY_KINDS = """
import subprocess, sys, unittest
import pytest

@pytest.fixture
def broken():
    raise OSError

def test_passes(): pass
def test_fails(): assert 0
def test_has_a_broken_fixture(broken): pass
@pytest.mark.xfail
def test_is_expected_to_fail(): assert 0
def test_runs_pytest_itself(tmp_path):
    (tmp_path / "test_inner.py").write_text("def test_inner(): assert 0")
    assert subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path).returncode == 1
class Parts(unittest.TestCase):
    def test_has_a_failing_part(self):
        for part in range(3):
            with self.subTest(part):
                assert part != 1
"""


def checked(folder, command, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    reports, env = Reports(folder.parent / "with space", folder, (), sandboxed=False), environment(folder)
    env |= reports.prepare(env)
    done = subprocess.run(["bash", "-c", f"exec 2>&1; {command}"], cwd=folder, env=env, stdout=-1, text=True)
    results = reports.read(done.stdout, done.returncode == 0)
    return {name: test.status for name, test in results.items()}, reports.without_us(done.stdout)


@pytest.mark.parametrize(
    "command",
    [
        "pytest -q",
        "PYTHONPATH=src python -m pytest",
        f"PYTHONPATH=src {sys.executable} -m pytest",
        "pytest -p xdist -n 2 --junitxml=mine.xml && false; test -s mine.xml",
        "pytest -k passes; pytest -k 'not passes' > /dev/null",
    ],
)
def test_pytest_names_each_test_and_none_that_a_test_runs(tmp_path, monkeypatch, command):
    fill(folder := tmp_path / "project", {"test_it.py": MANY_KINDS})
    statuses, output = checked(folder, command, monkeypatch)
    assert {name.removeprefix("test_it.py::"): status for name, status in statuses.items()} == {
        "test_passes": "passed",
        "test_fails": "failed",
        "test_has_a_broken_fixture": "failed",
        "test_is_expected_to_fail": "skipped",
        "test_runs_pytest_itself": "passed",
        "Parts::test_has_a_failing_part": "failed",
    }
    assert "with space" not in output and "warning" not in output


@pytest.mark.parametrize(
    ("project", "command"),
    [
        ("pytest", f"env -i {sys.executable} -m pytest -p no:cacheprovider"),
        ("unittest", f"PYTHONPATH= {sys.executable} -m unittest"),
        ("node", "node --test --test-reporter=dot"),
        ("node", "$(node -p process.execPath) --test"),
        ("jest", "NODE_OPTIONS=--no-warnings node_modules/.bin/jest"),
        ("go", "go test -v -json $(go list ./...)"),
        ("cargo", "cargo test -- --nocapture"),
    ],
)
def test_the_counts_are_right_however_the_runner_is_started(tmp_path, monkeypatch, project, command):
    toolchains.require()
    if project in ("go", "cargo") and not shutil.which(project):
        unavailable(f"{project} is not installed")
    fill(folder := tmp_path / "project", PROJECTS[project].files)
    (folder / "node_modules").symlink_to(toolchains.FOLDER / "js/node_modules")
    assert sorted(checked(folder, command, monkeypatch)[0].values()) == ["failed", "passed"]


def test_the_projects_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    fill(folder := tmp_path / "project", {"site/sitecustomize.py": "print('mine')"})
    monkeypatch.setenv("PYTHONPATH", "site")
    assert checked(folder, "python -c 'import sys; print(len(sys.argv))'", monkeypatch) == ({}, "mine\n1\n")
