"""Loaded by every Python that a check starts, whatever its version.

It has unittest and pytest report each test.

PYTEST_DONT_REWRITE: this module is also the plugin.
"""

from __future__ import annotations

import importlib
import os
import sys
import time

HERE = os.path.dirname(os.path.abspath(__file__))
PLUGIN = "loopwarden_probe"
TYPE_CHECKING = False
if TYPE_CHECKING:
    import unittest
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any


def is_inside_a_test() -> bool:
    """What a test runs is no result of the check's."""
    return "LOOPWARDEN_IN_TEST" in os.environ or "PYTEST_CURRENT_TEST" in os.environ


def cases(suite: Any) -> Iterator[unittest.TestCase]:
    if hasattr(suite, "id"):
        yield suite
    else:
        for each in suite:
            yield from cases(each)


def row(status: str, case: Any) -> list[str]:
    case = getattr(case, "test_case", case)  # a sub-test counts for its test
    name, module = case.id(), sys.modules.get(type(case).__module__)
    if name.startswith("unittest.loader."):  # it stands for a module that could not be imported
        file = name.split(".", 3)[-1].replace(".", "/") + ".py"
        return ["broken" if status == "failed" else status, file, file]
    if not hasattr(case, "_testMethodName"):  # setUpClass or the like, whose tests have their own rows
        return ["broken", name, ""] if status == "failed" else []
    file = getattr(getattr(case, "_dt_test", None), "filename", None) or getattr(module, "__file__", "")
    return [status, name, file or ""]


def new_report() -> str:
    return f"{int(time.time() * 1e6)}-{os.getpid()}.rows"


def report(rows: list[list[str]], name: str) -> None:
    import json

    with open(os.path.join(HERE, "reports", name), "w", encoding="utf-8") as file:
        json.dump([each for each in rows if each], file)


def watch(runner: Any, result: Any) -> None:
    run, add_success, passed = runner.run, result.addSuccess, []

    def succeeded(self: Any, test: Any) -> None:
        passed.append(test)
        add_success(self, test)

    def watched(self: Any, test: Any) -> Any:
        if is_inside_a_test():
            return run(self, test)
        name = new_report()
        # A test that never gets a result, as after an exit, was not run.
        rows = {each[1]: each for each in (row("skipped", case) for case in cases(test)) if each}
        report(list(rows.values()), name)
        os.environ["LOOPWARDEN_IN_TEST"] = "1"
        try:
            done = run(self, test)
        finally:
            os.environ.pop("LOOPWARDEN_IN_TEST", None)
        failed = [case for case, _ in done.failures + done.errors] + done.unexpectedSuccesses
        ended = [row("passed", case) for case in passed] + [row("failed", case) for case in failed]
        rows.update({each[1]: each for each in ended if each[1] in rows or each[0] != "passed"})
        report(list(rows.values()), name)
        return done

    runner.run, result.addSuccess = watched, succeeded


class PytestWatcher:
    """It takes far less time for each test than pytest's own report does."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.statuses: dict[str, str] = {}

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.statuses[report.nodeid] = "broken" if report.failed else "skipped"

    def pytest_runtest_logreport(self, report: Any) -> None:
        outcome, name = report.outcome, report.nodeid
        if outcome == "failed":
            self.statuses[name] = outcome
        elif report.when == "setup":  # a test that begins and never ends was not run
            self.statuses[name] = "skipped"
        elif report.when == "call" and outcome != "rerun" and self.statuses.get(name) != "failed":
            self.statuses[name] = outcome

    def pytest_unconfigure(self) -> None:
        os.environ.pop("LOOPWARDEN_IN_TEST", None)
        parts = ((status, name.partition("::")) for name, status in self.statuses.items())
        report([[status, title, f"{self.root}/{file}"] for status, (file, _, title) in parts], new_report())


def pytest_configure(config: Any) -> None:
    os.environ["PYTEST_PLUGINS"] = os.environ.get("PYTEST_PLUGINS", "").replace(PLUGIN, "").strip(",")
    if not is_inside_a_test():
        os.environ["LOOPWARDEN_IN_TEST"] = "1"
        config.pluginmanager.register(PytestWatcher(str(config.rootdir)))


class Finder:
    """It waits for a runner to be imported, since doing that here would slow every Python down."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name == "unittest.main":
            runner = importlib.import_module("unittest.runner")
            watch(runner.TextTestRunner, importlib.import_module("unittest.result").TestResult)
        elif name == "_pytest.config":
            others = os.environ.get("PYTEST_PLUGINS", "").replace(PLUGIN, "").strip(",")
            os.environ["PYTEST_PLUGINS"] = f"{others},{PLUGIN}".lstrip(",")
            options, junit = os.environ.get("PYTEST_ADDOPTS", ""), os.environ.get("LOOPWARDEN_JUNIT", "")
            os.environ["PYTEST_ADDOPTS"] = options.replace(junit, "").strip()
            sys.modules[PLUGIN] = ours
        return None


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder())
    sys.path[:] = [each for each in sys.path if each != HERE]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the one that we stand in front of
    except ImportError:
        sys.modules[__name__] = ours
