"""Running git on a store of our own, so that it can be stopped and never outlives us."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from loopwarden.errors import LoopwardenError
from loopwarden.processes import program

ShouldStop = Callable[[], bool]

BIG_FILE = 16 * 2**20
"""Git streams a larger file into a pack, and does not hold it in memory."""

_SETTINGS = (
    "core.fsync=loose-object",
    "core.fsyncMethod=batch",
    "core.quotePath=false",
    "core.protectNTFS=false",
    "checkout.workers=0",
    "pack.compression=1",
    f"core.bigFileThreshold={BIG_FILE}",
)
_LEFTOVERS = ("*.lock", "objects/tmp_*", "objects/*/tmp_*", "fast_import_crash_*", "merging-*", "index-*.tmp")


class WorkspaceError(LoopwardenError):
    """A snapshot could not be taken, read or put back."""


class Git:
    """Git with none of the user's configuration, so that no hook or filter runs."""

    def __init__(self, root: Path, store: Path) -> None:
        self._root, self._store = root, store

    def __call__(
        self,
        *arguments: str,
        feed: Iterable[str] = (),
        end: bytes = b"\0",
        stream: Iterable[bytes] = (),
        index: Path | None = None,
        work_tree: Path | None = None,
        borrowing: Path | None = None,
        limit: int | None = None,
        should_stop: ShouldStop | None = None,
    ) -> bytes:
        """The output, of at most `limit` bytes.

        The input is `feed`, with `end` after each item. Or it is `stream`, for a command that reads it all
        before it prints much. It may read the objects in the folder that it is `borrowing`.
        """
        if not self._store.is_dir():
            raise WorkspaceError(f"the snapshots of {self._root} are not on this machine, in {self._store}")
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._store),
            "GIT_INDEX_FILE": str(index or self._store / "no-index"),
            "GIT_CONFIG_NOSYSTEM": "1",
            # Or glibc gives zlib's memory back after each file, and many files take ten times as long.
            "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
            "GIT_DEFAULT_HASH": "sha1",
            "GIT_DEFAULT_REF_FORMAT": "files",
            **({"GIT_WORK_TREE": str(work_tree)} if work_tree else {}),
            **({"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(borrowing)} if borrowing else {}),
        }
        settings = (word for each in _SETTINGS for word in ("-c", each))
        with (
            _process_group(should_stop) as group,
            subprocess.Popen(
                [program("git", self._root) or "git", *settings, *arguments],
                cwd=work_tree or self._store,
                env=env,
                bufsize=2**16,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=group,
            ) as git,
        ):
            if limit and git.stdout and len(head := git.stdout.read(limit)) == limit:
                git.kill()
                return head
            with contextlib.suppress(BrokenPipeError):
                assert git.stdin
                git.stdin.writelines(stream)
            output, error = git.communicate(b"".join(os.fsencode(line) + end for line in feed))
        if git.returncode:
            check_not_stopped(should_stop)
            said = os.fsdecode(error).strip().partition("\n")[0] or f"status {git.returncode}"
            raise WorkspaceError(f"git {arguments[0]} failed on {self._root}: {said}")
        return head if limit else output

    def remove_leftovers(self) -> None:
        """Remove the locks and half-written objects of a git that was killed. No run may be live."""
        for path in [path for pattern in _LEFTOVERS for path in self._store.glob(pattern)]:
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _process_group(should_stop: ShouldStop | None) -> Iterator[int]:
    """A group for one git, which is killed when the context ends, if `should_stop` says so, or if we die.

    Every other program runs under the reaper, which takes many times longer to start than git takes to run.
    The group's leader is a shell that kills it when a pipe from us closes. Being a group of its own, it does
    not get Ctrl-C, which pauses the run and must not cut a revert short.
    """
    leader, done = ["/bin/sh", "-c", "read _; kill -9 0"], threading.Event()
    with subprocess.Popen(leader, stdin=subprocess.PIPE, env={}, process_group=0) as guard:

        def kill_when_asked(should_stop: ShouldStop) -> None:
            while not done.wait(0.05):
                if should_stop():
                    os.killpg(guard.pid, signal.SIGKILL)
                    return

        if watcher := should_stop and threading.Thread(
            target=kill_when_asked, args=[should_stop], daemon=True
        ):
            watcher.start()
        try:
            yield guard.pid
        finally:
            done.set()
            if watcher:
                watcher.join()
            with contextlib.suppress(OSError):  # it has been killed already
                os.killpg(guard.pid, signal.SIGKILL)


def check_not_stopped(should_stop: ShouldStop | None) -> None:
    if should_stop and should_stop():
        raise WorkspaceError("the run had to stop before its snapshot was finished")


def hide_from_git(folder: Path) -> None:
    """Keep a folder of ours out of any repository that is around it."""
    (folder / ".gitignore").write_text("*\n")


def names(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
