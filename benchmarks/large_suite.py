"""What knowing each test adds to an attempt, with a suite of 50,000 tests.

    python -m benchmarks.large_suite

pytest takes minutes over such a suite, and that varies by more than we add. So the two parts are timed apart:
the plugin's hooks inside pytest, and our own work on a report of that size.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from loopwarden import Controller
from loopwarden.workspace import Workspace
from loopwarden.workspace.judge.runners.probes import sitecustomize

TESTS, ATTEMPTS = 50_000, 4
NAMES = [f"tests/test_part_{number // 100}.py::test_something_or_other[{number}]" for number in range(TESTS)]


def inside_pytest(folder):
    """Seconds of CPU that the plugin adds, with the real hook machinery and made-up reports."""

    def reporting(*plugins):
        manager = pytest.PytestPluginManager()
        for plugin in plugins:
            manager.register(plugin)
        phases = ("setup", "call", "teardown")
        reports = [
            SimpleNamespace(nodeid=name, when=when, outcome="passed") for name in NAMES for when in phases
        ]
        began = time.process_time()
        for report in reports:
            manager.hook.pytest_runtest_logreport(report=report)
        manager.hook.pytest_unconfigure(config=None)
        return time.process_time() - began

    (folder / "reports").mkdir()
    sitecustomize.HERE = str(folder)
    return reporting(sitecustomize.PytestWatcher(str(folder))) - reporting()


def in_the_job(folder, tests):
    """Seconds of our CPU, and bytes of journal, for an attempt that mends a tenth of the tests."""
    (project := folder / f"project-{tests}").mkdir()
    for attempt in range(ATTEMPTS + 1):
        statuses = ("passed" if number % 10 < attempt + 4 else "failed" for number in range(tests))
        rows = [[status, *name.split("::")[::-1]] for status, name in zip(statuses, NAMES, strict=False)]
        (folder / f"{attempt}.rows").write_text(json.dumps(rows))
    (project / "n").write_text("0")
    check = f'cp {folder}/$(cat n).rows "${{PYTHONPATH%%:*}}/reports"; false'
    controller, marks = Controller(home=folder / f"home-{tests}", max_steps=ATTEMPTS), []
    Workspace(project, until=check, sandbox="off").bind(controller)

    @controller.on_enter_execute
    def work(ctx):
        marks.append(time.process_time())
        (project / "n").write_text(str(ctx.cycle))

    result = controller.run()
    assert result.headline.startswith(f"{tests * 8 // 10:,} of {tests:,}"), result.headline
    entries = [each for each in controller.context.store.events(result.run_id) if each.step == 2]
    return (marks[-1] - marks[0]) / (ATTEMPTS - 1), len(json.dumps([each.to_dict() for each in entries]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        plugin = inside_pytest(Path(top))
        (small, _), (large, journal) = in_the_job(Path(top), 10), in_the_job(Path(top), TESTS)
    print(f"Python {sys.version.split()[0]}, {TESTS:,} tests")
    print(
        f"inside pytest: {plugin:.2f} s; in the job: {large - small:.2f} s; journal: {journal / 1000:.0f} KB"
    )
