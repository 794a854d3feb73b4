"""Running the model's commands and the user's checks: bounded in time and output, leaving nothing behind."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loopwarden.amounts import show_seconds
from loopwarden.concurrency import offload
from loopwarden.errors import UsageError
from loopwarden.processes import withheld
from loopwarden.processes.environment import available, environment, require_variables
from loopwarden.processes.paths import remove_tree, shell
from loopwarden.processes.running import execute
from loopwarden.processes.sandbox.changes import LayerChange
from loopwarden.processes.sandbox.sandbox import Sandbox, gpu_devices
from loopwarden.processes.sandbox.scratch import Scratch
from loopwarden.processes.sandbox.space import MOST_IN_TMP, Space, spare_room
from loopwarden.processes.view import Access, View
from loopwarden.settings import Settings
from loopwarden.text import cut

CANNOT_START = (126, 127)
"""The shell's statuses for a program that it cannot run, and for one that it cannot find."""
SANDBOX_RULES = (
    "Commands may write in the workspace, in the home folder and in /tmp. Checks see the packages that you "
    f"install, but not /tmp, which may hold {MOST_IN_TMP >> 30} GiB. Files such as .env are hidden."
)


@dataclass(frozen=True, slots=True)
class Ran:
    status: int | None
    """None if it has none that counts, as when it ran out of time. The remark then says why."""
    output: str
    errors: str = ""
    """Standard error, where it was kept apart."""
    remark: str = ""

    def shown(self, limit: int) -> str:
        status = f"[exit status {self.status}]" if self.status else ""
        output = cut("\n".join(filter(None, [self.errors.rstrip(), self.output.rstrip()])), limit)
        return "\n".join(filter(None, [status, output, self.remark]))


@dataclass(frozen=True, slots=True)
class Launch:
    """One process, with what it gets beyond what every command does."""

    words: Sequence[str]
    env: Mapping[str, str]
    access: Access = field(default_factory=Access)
    input: str = ""
    on_output: Callable[[bytes], None] | None = None
    """Given each piece of its standard output as it comes, on a thread, and at the end an empty one."""
    scratch: Scratch | None = None
    """The view that takes its writes, if they are to be thrown away."""


class Commands:
    """The commands of one run. In the sandbox they take turns."""

    def __init__(self, project: Path, settings: Settings, view: View | None, path: str | None = None) -> None:
        """With no view there is no sandbox. `path` is the PATH that the run began with.

        It blocks while it sets the layers up, and until the last command of a crashed session is gone.
        """
        self._project, self._settings, self._view = project, settings, view
        self.env = environment(project, settings.env, path)
        self.sandboxed = view is not None
        with self._turn():
            self._sandbox = Sandbox(view, settings, self.env) if view else None

    async def run(
        self,
        command: str,
        *,
        check: bool = False,
        apart: bool = False,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        access: Access | None = None,
        scratch: Scratch | None = None,
    ) -> Ran:
        """`timeout` can only shorten the run's limit. A cancel returns when the processes are gone.

        A `check` gets an empty /tmp, so that it measures nothing that the worker left there.
        """
        limit, stop = self._settings.command_timeout, threading.Event()
        words = [shell(self._project), "-c", command]
        launch = Launch(words, {**self.env, **(env or {})}, access or Access(), scratch=scratch)
        run = partial(self._run, launch, stop, min(timeout or limit, limit), apart=apart, check=check)
        return await offload(run, on_cancel=stop.set, grace=None)

    async def launch(self, launch: Launch) -> Ran:
        """Run a worker's own program, with no time limit. A cancel returns when the processes are gone."""
        run = partial(self._run, launch, stop := threading.Event(), math.inf, apart=True, check=False)
        return await offload(run, on_cancel=stop.set, grace=None)

    def shows_through(self, layer: str) -> bool:
        """Whether commands see the project's own folder there, and not a copy of it."""
        return self._sandbox is not None and self._sandbox.shows_through(layer)

    def changes(self, copied: Collection[str] = (), others: Collection[str] = ()) -> list[LayerChange]:
        """See `Sandbox.changes`."""
        with self._turn():
            return sorted(self._sandbox.changes(copied, others)) if self._sandbox else []

    def altered(self) -> list[Path]:
        """See `Sandbox.altered`."""
        with self._turn():
            return self._sandbox.altered() if self._sandbox else []

    def lacks(self, command: str, ran: Ran) -> list[withheld.Lack]:
        """What this failed command seems to have lacked, each with the flag that would give it."""
        settings, output = self._settings, f"{ran.output}\n{ran.errors}"
        unset = available(self._project).keys() - self.env.keys() - {"PWD", "OLDPWD", "SHLVL", "_"}
        found = list(withheld.variables(command, output, unset))
        if self._sandbox:
            with self._turn():
                found += withheld.paths(output, self._project, self._sandbox.withholds)
            found += () if settings.allow_network else withheld.network(command, output, settings.allow_port)
            found += () if settings.gpu else withheld.gpus(output, gpu_devices())
        return found

    def drop_tmp(self) -> None:
        if self._sandbox:
            remove_tree(self._sandbox.tmp(check=False))

    def _run(self, launch: Launch, stop: threading.Event, timeout: float, *, apart: bool, check: bool) -> Ran:
        with self._turn() as locks, contextlib.ExitStack() as stack:
            words, space = launch.words, None
            if sandbox := self._sandbox:
                if check:
                    remove_tree(sandbox.tmp(check=True))  # a crash may have left it
                    stack.callback(remove_tree, sandbox.tmp(check=True))
                stack.enter_context(spare_room((tmp := sandbox.tmp(check=check)).parent))
                space = Space(tmp)
                words = [*stack.enter_context(sandbox.entered(launch.access, tmp, launch.scratch)), *words]
            deadline = time.monotonic() + timeout
            status, (output, *errors) = execute(
                words,
                Path("/") if sandbox else self._project,
                launch.env,
                lambda: stop.is_set() or time.monotonic() > deadline or bool(space and space.is_exceeded()),
                apart=apart,
                input=launch.input,
                on_output=launch.on_output,
                locks=locks,
            )
            remark = space.recover() if space else ""
            emptied = sandbox.drop_emptied() if sandbox else []
        if emptied and status and not remark:  # as `rm -rf dist && make` does, at the overlay's own folder
            if check:
                return self._run(launch, stop, timeout, apart=apart, check=True)
            remark = f"If it could not remove {emptied[0]}, run it again. That folder can now be removed."
        if status is None and not (remark or stop.is_set()):
            remark = f"It was stopped at its time limit of {show_seconds(timeout)}."
        return Ran(status, output, "".join(errors), remark)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[list[int]]:
        """Yields the files that hold the lock."""
        if self._view is None:
            yield []
            return
        import fcntl

        self._view.state.mkdir(0o700, parents=True, exist_ok=True)
        with (self._view.state / "lock").open("ab") as lock:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield [lock.fileno()]


def vet(project: Path, settings: Settings, path: str | None = None, *, resuming: bool = False) -> None:
    """Refuse settings with which commands cannot work, without running any of them."""
    require_variables(project, settings.env)
    for each in settings.read:
        if not os.path.exists(each):
            raise UsageError(f"read names {each}, which does not exist")
    env = environment(project, settings.env, path)
    ask = partial(subprocess.run, cwd=project, env=env, capture_output=True, stdin=subprocess.DEVNULL)
    for what, command in {
        "check": settings.until,
        "score": settings.score,
        "holdout": settings.holdout,
    }.items():
        if not command:
            continue
        if (parsed := ask([shell(project), "-n", "-c", command])).returncode:
            raise UsageError(f"the {what} command cannot start: {os.fsdecode(parsed.stderr).strip()}")
        first = re.match(r"\s*([\w./+-]+)(?:\s|$)", command)
        if not first or (resuming and "/" in first[1]):  # if the model removed a script, that is its failure
            continue
        if ask([shell(project), "-c", f"command -v -- {shlex.quote(first[1])}"]).returncode:
            raise UsageError(f"the {what} command cannot start: there is no program {first[1]}")
