"""Ending a program that we trust to stay in its process group, at less cost than the reaper's."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def process_group(should_stop: Callable[[], bool] | None = None) -> Iterator[int]:
    """A process group, which is killed if `should_stop` says so, if the context fails, or if we die.

    Its leader is a shell that waits on a pipe from us, and kills the group if that pipe closes. Being a
    group of its own, it does not get Ctrl-C, which pauses the run and must not cut a revert short.
    """
    leader = ["/bin/sh", "-c", "read _; kill -9 0"]
    with subprocess.Popen(leader, stdin=subprocess.PIPE, env={}, process_group=0) as guard:
        done = threading.Event()

        def kill_when_asked() -> None:
            while not done.wait(0.05):
                if should_stop and should_stop():
                    os.killpg(guard.pid, signal.SIGKILL)
                    return

        watcher = threading.Thread(target=kill_when_asked, daemon=True)
        watcher.start()
        try:
            yield guard.pid
        except BaseException:
            os.killpg(guard.pid, signal.SIGKILL)
            raise
        finally:
            done.set()
            watcher.join()
            guard.kill()  # it alone: a program that has finished may leave work behind, as a mailer does
