"""Keeping the machine from going to sleep, where the system has a tool for that."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from loopwarden.processes.paths import program

SYSTEMD = Path("/run/systemd/system")
"""It exists if systemd runs this machine."""


@contextlib.contextmanager
def awake(project: Path) -> Iterator[None]:
    """Each tool holds its lock while `cat` runs, which is until our pipe closes, however we end."""
    with contextlib.ExitStack() as stack:
        for name, *options in () if os.environ.get("LOOPWARDEN_ALLOW_SLEEP") else _tools():
            if (tool := program(name, project)) and (cat := program("cat", project)):
                with contextlib.suppress(OSError):
                    holder = subprocess.Popen(
                        [tool, *options, cat],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env={},
                        start_new_session=True,  # with no terminal, it cannot ask for a password
                    )
                    stack.enter_context(holder)
                    stack.callback(holder.terminate)  # it may still be waiting for its lock
        yield


def _tools() -> Iterator[list[str]]:
    yield ["caffeinate", "-i"]
    # Desktops heed only the lock on sleep, which a login over SSH may not take. So each is asked for apart.
    for what in ("sleep", "idle") if SYSTEMD.is_dir() else ():
        yield ["systemd-inhibit", f"--what={what}", "--who=loopwarden", "--why=A run is working"]
