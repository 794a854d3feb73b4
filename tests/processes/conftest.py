import asyncio
import os
from pathlib import Path

import pytest

from loopwarden.processes import Commands, View, obstacle
from loopwarden.processes.toolchains import MOVED_BY
from loopwarden.settings import Settings
from tests.support import unavailable
from tests.support.bubblewrap import overlays  # noqa: F401


class Machine:
    """A user's home with a project in it, and a run's copy of that."""

    def __init__(self, top):
        self.top, self.home = top, top / "user"
        self.project, self.copy, self.state = self.home / "code/app", top / "run/copy", top / "run/state"
        for folder in (self.project, self.copy):
            folder.mkdir(parents=True)

    def session(self, settings=None, path=None, **view):
        view = View(self.project, view.pop("copy", self.copy), self.state, **view)
        self.commands = Commands(self.project, Settings().updated(settings or {}), view, path)
        return self.sh

    def run(self, command, **options):
        return asyncio.run(self.commands.run(command, **options))

    def sh(self, command, **options):
        return self.run(command, **options).shown(10_000)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    if why := obstacle(tmp_path):
        unavailable(why)
    places = [each for each in os.get_exec_path() if not Path(each).is_relative_to(Path.home())]
    monkeypatch.setenv("PATH", os.pathsep.join(places))
    for name in (*MOVED_BY, "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return Machine(tmp_path)
