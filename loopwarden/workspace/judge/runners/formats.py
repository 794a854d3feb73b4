"""Reading the formats that test runners report in: JUnit XML, Jest's JSON, our rows, and printed totals."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from xml.parsers import expat

from loopwarden.workspace.judge.results import UNNAMED, Results, Status, Test
from loopwarden.workspace.wording import uncoloured

_Row = tuple[Status, str, str]
"""A status, a test's name and its file. A row with no name is about the whole file."""


def read_report(file: Path, project: Path) -> Results:
    """Raises `ValueError` if it is not in the format that its suffix stands for."""
    try:
        return _results(_READERS.get(file.suffix, _junit)(file.read_bytes()), project)
    except (LookupError, TypeError, AttributeError, RecursionError, expat.ExpatError) as error:
        raise ValueError(str(error)) from None


def read_totals(output: str, project: Path) -> Results:
    return _results(_totals(uncoloured(output)), project)


def _results(rows: Iterable[_Row], project: Path) -> Results:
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


def _junit(data: bytes) -> list[_Row]:
    rows: list[_Row] = []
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


def _jest(data: bytes) -> Iterator[_Row]:
    for file in json.loads(data)["testResults"]:
        tests = file["assertionResults"]
        for test in tests:
            status: Status = test["status"] if test["status"] in ("passed", "failed") else "skipped"
            yield status, " > ".join(filter(None, [*test["ancestorTitles"], test["title"]])), file["name"]
        if file["status"] == "failed" and all(test["status"] != "failed" for test in tests):
            yield "broken", "", file["name"]


def _rows(data: bytes) -> Iterator[_Row]:
    for status, name, file in json.loads(data):
        yield status if status in ("passed", "skipped", "broken") else "failed", str(name), str(file)


_READERS: dict[str, Callable[[bytes], Iterable[_Row]]] = {".json": _jest, ".rows": _rows}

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


def _totals(output: str) -> Iterator[_Row]:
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
