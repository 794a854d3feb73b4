"""Getting each test's result out of a check.

The check's command stays as it is, since the runner may be behind `make` or `npm test`. Its environment has
each runner write a report into a folder of ours:

    pytest, unittest  probes/sitecustomize.py      rows
    pytest            PYTEST_ADDOPTS               its JUnit XML, if the check has replaced PYTHONPATH
    Jest, Vitest      probes/node.cjs              their JSON
    node, cargo, go   probes/shim.py, on the PATH  rows

Where that does not reach the runner, as under tox, the totals that it prints are read.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote
from xml.parsers import expat

from loopwarden.processes import Access, remove_tree
from loopwarden.workspace.judge.results import UNNAMED, Results, Status, Test, failing

LARGEST = 100 * 2**20
_PROBES = Path(__file__).with_name("probes")
_IN_THE_SANDBOX = Path("/tmp/loopwarden")  # always the same, as a build may start afresh if PATH changes
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

Row = tuple[Status, str, str]
"""A status, a test's name and its file. A row with no name is about the whole file."""


class BadReport(ValueError):
    pass


class Reports:
    """The folder for one run of a check."""

    def __init__(self, folder: Path, project: Path, globs: Sequence[str], *, sandboxed: bool) -> None:
        """With `globs`, the check writes JUnit XML there by itself."""
        self._folder, self._project, self._globs = folder, project, globs
        self.place = _IN_THE_SANDBOX if sandboxed else folder
        """Where the check sees it."""
        self.access = Access(writable={self.place: folder})

    def prepare(self, env: Mapping[str, str], pytest_options: str = "") -> dict[str, str]:
        """Returns the variables to add to those of the check."""
        folder, place = self._folder, self.place
        remove_tree(folder)
        for each in (folder, folder / "bin", folder / "reports"):
            each.mkdir()
        for name in ("sitecustomize.py", "node.cjs", "shim.py", "collect.py"):
            shutil.copyfile(_PROBES / name, folder / name)
        (folder / "python").symlink_to(os.path.realpath(sys.executable))
        if self._globs:
            return {}
        for name in ("node", "cargo", "go", "python", "python3", "pytest"):
            if shutil.which(name, path=env.get("PATH")):
                shutil.copyfile(_PROBES / "shim.sh", folder / "bin" / name).chmod(0o755)
        junit = shlex.join([f"--junitxml={place}/reports/pytest.xml", "-o", "junit_family=xunit1"])

        def joined(name: str, separator: str, ours: object) -> str:
            return separator.join(filter(None, [str(ours), env.get(name)]))

        return {
            "PATH": joined("PATH", ":", place / "bin"),
            "PYTHONPATH": joined("PYTHONPATH", ":", place),
            "PYTEST_ADDOPTS": joined("PYTEST_ADDOPTS", " ", f"{junit} {pytest_options}"),
            "LOOPWARDEN_JUNIT": junit,
            "NODE_OPTIONS": joined("NODE_OPTIONS", " ", f'--require "{place}/node.cjs"'),
        }

    def collecting(self, command: str) -> str:
        if not self._globs:
            return command
        words = [f"{self.place}/python", "-I", "-S", f"{self.place}/collect.py", str(LARGEST), *self._globs]
        return f"({command}\n); status=$?; {shlex.join(words)}; exit $status"

    def without_us(self, output: str) -> str:
        """Runners say where they have written their reports."""
        if f"{self.place.name}/reports/" not in output:
            return output
        return "".join(line for line in output.splitlines(True) if f"{self.place.name}/reports/" not in line)

    def read(self, output: str, passed: bool) -> Results:
        folder = self._folder / "reports"
        names = sorted(os.listdir(folder)) if folder.is_dir() and not folder.is_symlink() else []
        if self._globs and passed and not names:
            raise BadReport(f"the check wrote no results file that matches {', '.join(self._globs)}")
        if self._globs:
            return read_files({unquote(name): folder / name for name in names}, self._project)
        # A runner that is killed may leave its report empty.
        files = [name for name in names if (folder / name).lstat().st_size]
        found = read_files({name: folder / name for name in files}, self._project)
        return found or _results(_totals(_COLOUR.sub("", output)), self._project)


def read_files(files: Mapping[str, Path], project: Path) -> Results:
    """A test that has failed in one report has failed, whatever a later one says."""
    results: Results = {}
    room = LARGEST
    for name, file in files.items():
        try:
            if not stat.S_ISREG((facts := file.lstat()).st_mode):
                raise ValueError("it is not a plain file")
            if (room := room - facts.st_size) < 0:
                raise ValueError(f"the results are larger than {LARGEST >> 20} MiB")
            failed = {name: results[name] for name in failing(results)}
            results |= _results(_READERS.get(file.suffix, _junit)(file.read_bytes()), project) | failed
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            expat.ExpatError,
        ) as error:
            raise BadReport(f"the results file {name} cannot be read: {error}") from None
    return results


def _results(rows: Iterable[Row], project: Path) -> Results:
    results: Results = {}
    top, seen, test = f"{project}/", dict[str, int](), cache(Test)
    for status, title, path in rows:
        file = path.removeprefix(top)
        name = f"{file}::{title}" if file and title and title != file else title or file or "the tests"
        if name in results:
            seen[name] = seen.get(name, 1) + 1
            name = f"{name} ({seen[name]})"
        results[name] = test(status, file)
    return results


def _junit(data: bytes) -> list[Row]:
    rows: list[Row] = []
    opened: list[str] = []

    def start(tag: str, facts: dict[str, str]) -> None:
        if not opened and tag not in ("testsuites", "testsuite"):
            raise ValueError(f"it is not JUnit XML, as it begins with <{tag[:40]}>")
        if tag == "testcase":
            file, suite, name = (facts.get(each, "") for each in ("file", "classname", "name"))
            module = file.removesuffix(".py").replace("/", ".")
            if suite and file.endswith(".py") and not f"{suite}.".startswith(f"{module}."):  # it is inherited
                module = re.split(r"\.[A-Z]", suite)[0]
                file = module.replace(".", "/") + ".py"
            suite = suite.removeprefix(module).lstrip(".") if file else suite
            name = "" if name == module else f"{suite}::{name}" if suite else name
            rows.append(("passed" if facts.get("name") else "broken", name, file))  # pytest's, if interrupted
        elif opened[-1:] == ["testcase"] and tag in ("failure", "error", "skipped"):
            status, name, file = rows[-1]
            if status == "passed" or tag != "skipped":
                rows[-1] = ("skipped" if tag == "skipped" else "failed" if name else "broken", name, file)
        opened.append(tag)

    def refuse(*_: object) -> None:
        raise ValueError("it declares entities, which JUnit XML has no use for")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: opened.pop()
    parser.EntityDeclHandler = refuse
    parser.Parse(data, True)
    return rows


def _jest(data: bytes) -> Iterator[Row]:
    for file in json.loads(data)["testResults"]:
        tests = file["assertionResults"]
        for test in tests:
            status: Status = test["status"] if test["status"] in ("passed", "failed") else "skipped"
            yield status, " > ".join(filter(None, [*test["ancestorTitles"], test["title"]])), file["name"]
        if file["status"] == "failed" and all(test["status"] != "failed" for test in tests):
            yield "broken", "", file["name"]


def _rows(data: bytes) -> Iterator[Row]:
    for status, name, file in json.loads(data):
        yield status if status in ("passed", "skipped", "broken") else "failed", str(name), str(file)


_READERS: dict[str, Callable[[bytes], Iterable[Row]]] = {".json": _jest, ".rows": _rows}

_COUNT = re.compile(r"(?P<n>\d+) (?P<what>[a-z]+)|(?P<key>[a-zR][a-z ]*)[= ](?P<value>\d+)\b(?!\.)")
_TOTALS = re.compile(
    r"^=* ?((?:\d+ \w+, )*\d+ \w+) in [\d.]+s"  # pytest
    r"|^(Ran \d+) tests? in [\d.]+s\n\n(?:OK|FAILED)(.*)"  # unittest
    r"|^Tests: +(.*) \d+ total"  # Jest
    r"|^ +Tests +(\d.*) \(\d+\)"  # Vitest
    r"|^[#\u2139] (pass \d+\n. fail \d+\n. cancelled \d+\n. skipped \d+)"  # node
    r"|^test result: \w+\. (.* ignored)",  # cargo
    re.M,
)
_WORDS: dict[Status, tuple[str, ...]] = {
    "passed": ("passed", "pass", "xpassed"),
    "failed": ("failed", "fail", "failures", "error", "errors", "cancelled"),
    "skipped": ("skipped", "ignored", "xfailed", "todo", "expected failures"),
}


def _totals(output: str) -> Iterator[Row]:
    """Tests with numbers for names."""
    if "ImportError while loading conftest" in output:  # pytest then reports nothing at all
        yield "broken", "", ""
    counts = dict.fromkeys(_WORDS, 0)
    for summary in _TOTALS.finditer(output):
        found = _COUNT.finditer(", ".join(filter(None, summary.groups())))
        said = {each["what"] or each["key"]: int(each["n"] or each["value"]) for each in found}
        these = {status: sum(said.get(word, 0) for word in words) for status, words in _WORDS.items()}
        these["passed"] += max(0, said.get("Ran", 0) - sum(these.values()))
        counts = {status: counts[status] + these[status] for status in counts}
    if sum(counts.values()) <= 10**6:
        statuses = (status for status, count in counts.items() for _ in range(count))
        yield from ((status, f"{UNNAMED}{number}", "") for number, status in enumerate(statuses, 1))
