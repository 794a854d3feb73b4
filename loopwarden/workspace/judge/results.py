"""Each test's result, and how a version's compare with those of the start."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from loopwarden.optimise.measurement import Tally
from loopwarden.text import brief, encodable

Status = Literal["passed", "failed", "skipped", "broken"]
"""What is `broken` is no test, but a file or a build that could not be loaded, or that ended early."""
UNNAMED = "#"
"""How the name of a test begins if only the totals are known."""
_MOST_NAMED = 50
_RAN = ("passed", "failed")


class Test(NamedTuple):
    status: Status
    file: str
    """Or its package, or "" if the runner does not say."""


Results = dict[str, Test]


def failing(results: Results) -> list[str]:
    return [name for name, test in results.items() if test.status in ("failed", "broken")]


def named(tests: Iterable[str]) -> list[str]:
    """As many of them as the record keeps."""
    some = [name for name in tests if not name.startswith(UNNAMED)][:_MOST_NAMED]
    return [brief(encodable(name), 200) for name in some]


def short_name(name: str) -> str:
    """A test's own name, as its source has it."""
    return re.split("::| > ", re.sub(r"(\[.*\]|(?<=\w)/[^:]*)$", "", name))[-1].rpartition(".")[2]


def is_in(file: str, path: str) -> bool:
    """Whether a runner's name for a file may mean this path. It may have been run in a subfolder."""
    return bool(file) and f"/{path}".endswith(f"/{file}")


def stand_ins(start: Results, now: Results) -> dict[str, str]:
    """For each starting test that is gone, a new one in its place: it has moved, or its name varies."""
    if not (gone := [name for name, test in start.items() if test.status in _RAN and name not in now]):
        return {}
    new = [name for name, test in now.items() if test.status in _RAN and name not in start]
    pairs: dict[str, str] = {}
    keys: tuple[Callable[[str, Results], object], ...] = (
        lambda name, results: (results[name].file, short_name(name)),
        lambda name, _: short_name(name),
        lambda name, results: results[name].file,
    )
    for key in keys:
        free: dict[object, list[str]] = {}
        for name in set(new).difference(pairs.values()):
            free.setdefault(key(name, now), []).append(name)
        pairs |= {
            name: others.pop()
            for name in gone
            if name not in pairs and (others := free.get(key(name, start)))
        }
    return pairs


def lost(start: Results, now: Results) -> list[str]:
    """The starting tests that are missing or skipped. A file that did not load must now have a test."""
    replaced, files = stand_ins(start, now), {test.file for test in now.values()}

    def is_lost(name: str, was: Test) -> bool:
        if was.status == "broken":
            return not any(is_in(was.file, each) for each in files) if was.file else not now
        return name not in replaced and (name not in now or now[name].status == "skipped")

    return [name for name, was in start.items() if was.status != "skipped" and is_lost(name, was)]


def tally(start: Results, before: Results, now: Results, is_added: Callable[[str], bool]) -> Tally:
    """How the starting tests stand. They include those that could not run then, but none that `is_added`."""
    replacing = set((replaced := stand_ins(start, now)).values())
    counted = {
        name: test
        for name, test in now.items()
        if (start[name].status != "skipped" if name in start else name in replacing or not is_added(name))
    }
    counts = Counter(test.status for test in counted.values())
    failed, passed = failing(now), {name for name, test in before.items() if test.status == "passed"}
    mended = [name for name, test in now.items() if test.status == "passed" and name not in passed]
    mended = [name for name in mended if name in before or name in start or not is_added(name)]
    broke = [name for name in (*failed, *lost(before, now)) if name in passed]
    at_first = {name for name, test in start.items() if test.status == "passed"}
    at_first |= {new for old, new in replaced.items() if old in at_first}
    net_mended = [name for name, test in counted.items() if test.status == "passed" and name not in at_first]
    net_broke = [name for name in failed if name in at_first]
    return Tally(
        counts["passed"],
        max(counts["passed"] + counts["failed"], sum(test.status in _RAN for test in start.values())),
        failed=len(failed),
        skipped=sum(test.status == "skipped" for test in now.values()),
        lost=len(lost(start, now)),
        failing=named(failed),
        mended=named(name for name in mended if name not in replacing),
        broke=named(broke),
        net_mended=named(net_mended),
        net_broke=named(net_broke),
        net_mended_count=len(net_mended),
        net_broke_count=len(net_broke),
    )


class Remembered:
    """The results of a few versions. They are too large for the journal, and can be measured again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, tree: str) -> Results | None:
        try:
            groups = json.loads((self._folder / tree).read_bytes())
        except (OSError, ValueError):
            return None
        results: Results = {}
        for test, names in groups:
            results |= dict.fromkeys(names, Test(*test))
        return results

    def put(self, tree: str, results: Results, keep: Collection[str]) -> None:
        self._folder.mkdir(exist_ok=True)
        for file in self._folder.iterdir():
            if file.name not in keep:
                file.unlink()
        groups: dict[Test, list[str]] = {}
        for name, test in results.items():
            groups.setdefault(test, []).append(name)
        (self._folder / tree).write_text(json.dumps([*groups.items()]))
