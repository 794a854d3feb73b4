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

import os
import shlex
import shutil
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from loopwarden.processes import Access, remove_tree
from loopwarden.workspace.judge.results import Results, failing
from loopwarden.workspace.judge.runners.formats import read_report, read_totals

LARGEST = 100 * 2**20
_PROBES = Path(__file__).with_name("probes")
_IN_THE_SANDBOX = Path("/tmp/loopwarden")  # always the same, as a build may start afresh if PATH changes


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
        return found or read_totals(output, self._project)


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
            results |= read_report(file, project) | failed
        except ValueError as error:
            raise BadReport(f"the results file {name} cannot be read: {error}") from None
    return results
