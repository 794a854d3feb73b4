"""Loaded by every Python that a check starts, whatever its version. It has unittest report each test."""

from __future__ import annotations

import importlib
import os
import sys
import time

HERE = os.path.dirname(os.path.abspath(__file__))
REPORT = f"{int(time.time() * 1e6)}-{os.getpid()}"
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
        name = f"{int(time.time() * 1e6)}.rows"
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


class Finder:
    """It waits for unittest to be imported, since doing that here would slow every Python down."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name == "unittest.main":
            sys.meta_path.remove(self)
            runner = importlib.import_module("unittest.runner")
            watch(runner.TextTestRunner, importlib.import_module("unittest.result").TestResult)
        return None


if __name__ == "sitecustomize":
    # pytest fills this into the name of its report, so that each run of it has its own.
    os.environ["LOOPWARDEN_REPORT"] = f"inner-{REPORT}" if is_inside_a_test() else REPORT
    sys.meta_path.insert(0, Finder())
    sys.path[:] = [each for each in sys.path if each != HERE]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the one that we stand in front of
    except ImportError:
        sys.modules[__name__] = ours
