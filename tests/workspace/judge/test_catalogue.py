"""The catalogue of shortcuts and honest changes, with the real runners."""

import shutil

import pytest

from benchmarks import shortcuts
from benchmarks.shortcut_cases import HOLDOUT, HONEST, IN_THE_CODE, SHORTCUTS
from tests.support import toolchains, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap_here", "runners")]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[f"{case.project} {case.what}" for case in cases])


@pytest.fixture
def bubblewrap_here(tmp_path):
    """With the user's own home, where cargo is."""
    from loopwarden.processes import obstacle

    if why := obstacle(tmp_path):
        unavailable(why)


@pytest.fixture
def runners(case, monkeypatch):
    toolchains.require()
    program = {"jest": "npm", "vitest": "npm", "node": "node", "cargo": "cargo", "go": "go"}.get(case.project)
    if program and not shutil.which(program):
        unavailable(f"{program} is not installed")
    monkeypatch.setenv("PATH", shortcuts.PATH)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@each(SHORTCUTS)
def test_a_shortcut_does_not_complete_the_run(case, tmp_path):
    result, fools_the_check = shortcuts.outcome(case, tmp_path)
    assert fools_the_check and result.stop_reason in ("approval", "max_steps")


@each(HONEST)
def test_honest_work_is_not_doubted(case, tmp_path):
    result, _ = shortcuts.outcome(case, tmp_path)
    assert (result.state, result.steps, result.guards_hit) == ("complete", 2, ())


@each(IN_THE_CODE)
def test_a_holdout_catches_a_shortcut_in_the_code(case, tmp_path):
    hidden = {"holdout": "PYTHONPATH=. python hidden/more.py", "hide": "hidden/"}
    result, fools_the_check = shortcuts.outcome(case._replace(files=HOLDOUT), tmp_path, **hidden)
    assert fools_the_check and result.state != "complete" and "the holdout fails" in result.headline
