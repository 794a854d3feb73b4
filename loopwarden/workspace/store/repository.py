"""The user's own git repository, around or at the top of the workspace."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.processes import program
from loopwarden.workspace.store.git import WorkspaceError

_OTHER_REPOSITORY = re.compile("GIT_(?!CONFIG|AUTHOR|COMMITTER)")
"""Variables such as GIT_DIR, which a hook that started us may have set."""

_OPERATIONS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


class Repository:
    """Git with the user's configuration, run in the workspace."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def run(
        self,
        *arguments: str,
        feed: Iterable[str] = (),
        end: bytes = b"\0",
        env: Mapping[str, str] | None = None,
    ) -> str:
        """The output. `feed` is the input, with `end` after each item."""
        ours = {name: value for name, value in os.environ.items() if not _OTHER_REPOSITORY.match(name)}
        done = subprocess.run(
            [program("git", self.root) or "git", "-c", "core.fsmonitor=", *arguments],
            cwd=self.root,
            env={**ours, **(env or {})},
            capture_output=True,
            process_group=0,  # or a Ctrl-C would end it, and its failure would pass for an answer
            input=b"".join(os.fsencode(item) + end for item in feed),
        )
        if done.returncode:
            said = " ".join(os.fsdecode(done.stderr).split()) or f"status {done.returncode}"
            raise WorkspaceError(f"git failed in {self.root}: {said}")
        return os.fsdecode(done.stdout)

    def ask(self, *arguments: str) -> str:
        """The output without its last line end, or "" if git fails, as it does outside a repository."""
        with contextlib.suppress(WorkspaceError):
            return self.run(*arguments).removesuffix("\n")
        return ""

    def commit_named(self, name: str) -> str:
        """Its id, or "" if there is no such commit."""
        return self.ask("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")

    def paths(self, command: str, *arguments: str) -> list[str]:
        return self.ask(command, "-z", *arguments).split("\0")[:-1]

    def top(self) -> Path | None:
        """The top of its working tree, or None if the folder is in no repository.

        If git refuses the repository, as it does another user's, we could not tell which files it tracks.
        """
        try:
            top = self.run("rev-parse", "--show-toplevel", env={"LC_ALL": "C"})
        except WorkspaceError as error:
            if re.search(r"not a git repository \(or any|must be run in a work tree", str(error)):
                return None
            raise UsageError(str(error)) from None
        return Path(top.removesuffix("\n"))

    def ignores_the_folder(self) -> bool:
        return bool(self.ask("rev-parse", "--show-prefix") and self.ask("check-ignore", "."))

    def place(self, name: str) -> Path:
        """Where it keeps one of its own files, such as `hooks`."""
        return (self.root / self.ask("rev-parse", "--git-path", name)).resolve()

    def branch(self) -> str:
        """The one that is checked out, or ""."""
        return self.ask("symbolic-ref", "HEAD")

    def uncommitted(self) -> set[str]:
        """The files in the folder that are changed, staged or untracked."""
        words = ["--no-optional-locks", "status", "-z", "--no-renames", "-uall", "--ignore-submodules", "."]
        prefix = self.ask("rev-parse", "--show-prefix")
        return {row[3:].removeprefix(prefix) for row in self.run(*words).split("\0")[:-1]}

    def unmerged(self) -> list[str] | None:
        """The files with conflicts, or None if it is not in the middle of a merge or the like."""
        paths = sorted({row.partition("\t")[2] for row in self.paths("ls-files", "--unmerged")})
        folder = Path(self.ask("rev-parse", "--absolute-git-dir"))
        return paths if paths or any((folder / name).exists() for name in _OPERATIONS) else None
