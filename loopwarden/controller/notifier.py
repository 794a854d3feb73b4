"""Telling a person that a run needs them, has begun a long wait, or has ended."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from loopwarden.controller.recorder import Recorder
from loopwarden.errors import UsageError, require
from loopwarden.journal import Reason, Result
from loopwarden.journal.spec import RunSpec
from loopwarden.log import log
from loopwarden.masking import MASK, scheme_only, with_variables
from loopwarden.summary import home_flag, next_commands, outcome, totals
from loopwarden.text import brief

LONG_WAIT = 120.0
"""Seconds of waiting with no progress that are worth a message."""
PATIENCE = 30.0
"""Seconds that the command, or all the URLs, may take."""
_QUIET = (Reason.PAUSED, Reason.HANDOVER, Reason.DRY_RUN)  # a person is there already, or none is needed


class Notifier:
    def __init__(
        self, recorder: Recorder, urls: Sequence[str], command: str | None, folder: str | None
    ) -> None:
        """It refuses a URL that cannot work. `folder` is where the command runs, if it still exists."""
        self._recorder, self._command = recorder, command
        self._folder = folder if folder and os.path.isdir(folder) else None
        self._services: Any = None
        self.told: tuple[object, ...] | None = None
        """How the run stood at the last message, so that the same is not sent twice."""
        self.spec = RunSpec()
        """What the run needs, which decides whether a command can resume it."""
        self.variables: dict[str, str] = {}
        """What the command's environment has beyond ours."""
        for url in urls:
            if MASK in url:
                log(logging.WARNING, "notify_skipped", detail=f"{url} was not stored; give --notify again")
            else:
                self._add(url)

    def should_tell(self, result: Result) -> bool:
        """Whether a run that has parked or ended calls for a message. It says so only once."""
        told, self.told = self.told, (result.stop_reason, result.steps)
        return told != self.told and not _goes_on(result) and result.stop_reason not in _QUIET

    def send(self, result: Result) -> None:
        """It blocks, and never raises."""
        data = self._data(result)
        senders = {"the command": self._command and self._run_command, "a URL": self._services and self._post}
        for what, sender in senders.items():
            try:
                problem = sender and sender(data)
            except Exception as error:
                problem = type(error).__name__  # its words may quote a secret
            if problem:
                log(logging.WARNING, "notify_failed", run_id=result.run_id, detail=f"{what}: {problem}")

    def _add(self, url: str) -> None:
        apprise = require("apprise", "notify")
        filled = with_variables(url, "notify")
        self._recorder.hide(filled)
        self._services = self._services or apprise.Apprise()
        if not self._services.add(filled):
            raise UsageError(
                f"Apprise cannot use the notify URL {scheme_only(url)}; see its list of services"
            )

    def _data(self, result: Result) -> dict[str, Any]:
        waiting = _goes_on(result)
        event = "ended" if result.state.terminal else "waiting" if waiting else "needs_person"
        status = f"is waiting ({result.stop_reason})" if waiting else outcome(result)
        goal, commands = brief(self._recorder.fold.goal, 200), self._commands(result, waiting)
        lines = [result.achieved, f"Run {result.run_id} {status}", brief(result.detail, 500)]
        lines.append(goal and f"Goal: {goal}")
        message = "\n".join(filter(None, [*lines, brief(result.handover, 500), totals(result), *commands]))
        return result.to_dict() | {"event": event, "goal": goal, "message": message, "commands": commands}

    def _commands(self, result: Result, waiting: bool) -> list[str]:
        if (store := self._recorder.store) is None:
            return []
        home = str(store.folder) if store.folder else None  # the reader may be in any folder
        run = result.run_id + home_flag(home)
        if waiting:
            return [f"# it goes on by itself; to park it: loopwarden pause {run}"]
        commands = next_commands(result, home, self.spec)
        return [f"loopwarden report {run}", *commands] if result.state.terminal else commands

    def _post(self, data: dict[str, Any]) -> str:
        kind = "success" if not data["degraded"] else "info" if data["event"] == "waiting" else "warning"
        # As plain text, Apprise escapes it for each service. A title is not escaped, so it has no free text.
        send = partial(self._services.notify, body_format="text", notify_type=kind, timeout=PATIENCE)
        return "" if send(data["message"], f"loopwarden: {data['run_id']}") else "it was not delivered"

    def _run_command(self, data: dict[str, Any]) -> str:
        from loopwarden.processes import reaped

        # Files, not pipes, so that a program that reads nothing or leaves a child behind cannot block us.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(json.dumps(data).encode() + b"\n")
            given.seek(0)
            command, env = self._command or "", os.environ | self.variables
            is_posix = os.name == "posix"  # there is no reaper elsewhere
            with subprocess.Popen(
                reaped(["/bin/sh", "-c", command], mode="lenient") if is_posix else command,
                shell=not is_posix,
                cwd=self._folder,
                env=env,
                stdin=given,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            ) as process:
                try:
                    status = process.wait(PATIENCE)
                except subprocess.TimeoutExpired:
                    return f"it was stopped after {PATIENCE:g}s"
                finally:
                    process.terminate()
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - 300))
            return f"it exited with {status}: {printed.read().decode(errors='replace')}" if status else ""


def _goes_on(result: Result) -> bool:
    """Whether the run is in a wait that ends by itself."""
    return result.resume_at is not None and result.stop_reason is not Reason.STORE_FAILED


def command_files(command: str | None, folder: str | None) -> list[Path]:
    """The files that a command names. They run with the user's rights, so a model may not edit them."""
    lexer = shlex.shlex(command or "", posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = [""]
    with contextlib.suppress(ValueError):  # an open quote, which the shell will refuse
        words.extend(lexer)
    named = (word for before, word in pairwise(words) if not before.endswith(">"))
    paths = (Path(folder or ".", os.path.expanduser(word)) for word in named)
    return [path for path in paths if os.path.isfile(path)]
