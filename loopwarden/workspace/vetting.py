"""Refusing a job that cannot work, before anything is recorded or spent."""

from __future__ import annotations

import logging
import os
import sys
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.log import log
from loopwarden.processes import no_sandbox, obstacle, program, vet
from loopwarden.settings import Settings
from loopwarden.workspace.record import Opened, WorkerKind
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.versions.commits import check_branch


def check_folder(root: Path, home: Path) -> None:
    if not root.is_dir():
        raise UsageError(f"the workspace {root} is not a folder")
    if root == home:
        raise UsageError("the workspace cannot be the journal's own folder; give another --home")
    if os.name != "posix" or not program("git", root):
        raise UsageError("a workspace needs git, on Linux, macOS or WSL")
    for place in {Path(each).resolve() for each in sys.path if os.path.isdir(each or ".")}:
        if place.is_relative_to(root) and not place.is_relative_to(Path(sys.prefix).resolve()):
            note = f"this process imports from {place}, so a module written there could run with your rights"
            log(logging.WARNING, "imports_from_workspace", note=note)


def check_repository(root: Path, options: Settings, *, in_place: bool) -> None:
    repository = Repository(root)
    repository.top()
    if options.branch and in_place:
        raise UsageError(
            "branch leaves the folder alone, but with no sandbox or a callback the work is in it"
        )
    if options.hide and in_place:
        raise UsageError(
            "hide needs a copy of the folder, but with no sandbox or with a callback the run works in the "
            "folder itself, where nothing can be hidden"
        )
    if options.branch:
        check_branch(repository, options.branch)


def check_commands(root: Path, options: Settings, worker: WorkerKind, opened: Opened | None) -> bool:
    """Returns whether the job has commands that run in the sandbox."""
    if not (options.shell or options.until or options.score or worker != "agent"):
        return False
    vet(root, options, opened.path if opened else None, resuming=opened is not None)
    why = "the sandbox is off" if options.sandbox == "off" else obstacle(root)
    if not why:
        return True
    if opened and not opened.in_place and options.sandbox == "off":
        raise UsageError(
            "the run works in a copy, which only the sandbox can show; resume it with the sandbox"
        )
    # A callback has the user's rights anyway.
    if options.sandbox == "on" or (options.sandbox == "auto" and worker != "callback"):
        raise UsageError(no_sandbox(why))
    log(
        logging.WARNING, "no_sandbox", note=f"commands and the model's code run with your rights, since {why}"
    )
    return False
