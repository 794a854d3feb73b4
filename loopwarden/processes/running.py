"""Running a process under the reaper, and keeping a bounded part of what it prints."""

from __future__ import annotations

import contextlib
import os
import selectors
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from loopwarden.masking import blanked
from loopwarden.models.profiles import known_secrets
from loopwarden.processes import reaper

_KEPT_BYTES = 500_000  # of each end of a stream: half of the longest result
_CLEANUP_SECONDS = 10


def reaped(
    words: Sequence[str], *, grace: float = 0, mode: Literal["apart", "attached", "lenient"] = "apart"
) -> list[str]:
    """The words that run a command so that nothing outlives it, or us. SIGTERM ends it all.

    The command gets `grace` seconds to tidy up. reaper.py explains the modes.
    """
    return [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid()), str(grace), mode, *words]


def execute(
    words: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    should_stop: Callable[[], bool],
    *,
    apart: bool = False,
    input: str = "",
    on_output: Callable[[bytes], None] | None = None,
    locks: Collection[int] = (),
) -> tuple[int | None, list[str]]:
    """Returns the exit status, or None if it was stopped, and its output, then its errors if `apart`.

    The reaper holds the `locks` until the last process is gone, even if we die first.
    """
    with contextlib.ExitStack() as stack:
        given = None
        if input:  # a pipe would block us until the command had read it all
            given = stack.enter_context(tempfile.TemporaryFile())
            given.write(input.encode(errors="replace"))
            given.seek(0)
        process = subprocess.Popen(
            reaped(words),
            cwd=folder,
            env=env,
            stdin=given or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if apart else subprocess.STDOUT,
            pass_fds=tuple(locks),
            start_new_session=True,  # the reaper must survive whatever kills our process group
        )
        stack.callback(process.terminate)  # in case of an error here
        pipes = {pipe: _Ends() for pipe in (process.stdout, process.stderr) if pipe}
        selector = stack.enter_context(selectors.DefaultSelector())
        for pipe, ends in pipes.items():
            selector.register(stack.enter_context(pipe), selectors.EVENT_READ, ends)
        give_up = None
        while selector.get_map() and not (give_up and time.monotonic() > give_up):
            if not give_up and should_stop():
                process.terminate()
                give_up = time.monotonic() + _CLEANUP_SECONDS
            for key, _ in selector.select(0.05):
                if not key.data.add(data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                if on_output and key.fileobj is process.stdout:
                    on_output(data)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_CLEANUP_SECONDS)
    return None if give_up else process.returncode, [ends.text(known_secrets()) for ends in pipes.values()]


class _Ends:
    """The start and the end of a stream of any length."""

    def __init__(self) -> None:
        self._head, self._tail, self._size = bytearray(), bytearray(), 0

    def add(self, data: bytes) -> bool:
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_KEPT_BYTES]
        self._size += len(data)
        return bool(data)

    def text(self, secrets: Sequence[str]) -> str:
        def decoded(data: bytearray) -> str:
            return blanked(data.decode(errors="replace").replace("\0", "\ufffd"), secrets)

        if not (lost := self._size - len(self._head) - len(self._tail)):
            return decoded(self._head + self._tail)
        # The gap may have split a secret, so as much as one could take goes from both of its sides.
        margin = max(map(len, secrets), default=0)
        head, tail = decoded(self._head), decoded(self._tail)
        return f"{head[: len(head) - margin]}\n[... {lost + 2 * margin:,} bytes cut ...]\n{tail[margin:]}"
