"""A program that runs one command and outlives its caller, to see that no process is left behind.

    python reaper.py CALLER GRACE MODE COMMAND...

It ends all that the command started when the command ends, when it gets SIGTERM, or when the process
CALLER dies. The command first has GRACE seconds to tidy up. In the MODE `attached`, the command keeps the
caller's terminal and open files. In the MODE `lenient`, a command that ends by itself may leave processes
behind, as a mailer does. The reaper imports only the standard library, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05


def main(caller: str, grace: str, mode: str, *command: str) -> int:
    attached = mode == "attached"
    signals = _adopt_orphans(attached)
    try:
        # Not posix_spawn, which cannot start a session in some builds of Python, such as conda's.
        child = subprocess.Popen(command, start_new_session=not attached, close_fds=not attached)
    except OSError as error:
        sys.exit(f"{command[0]} cannot start: {error.strerror}; if it is a script, check its #! line")
    os.closerange(0, 2)  # so that the caller sees when the command closes its own
    # Ctrl-C reaches an attached command by itself, and it may choose to go on.
    harmless = {signal.SIGCHLD, signal.SIGINT} if attached else {signal.SIGCHLD}
    while (status := child.poll()) is None and os.getppid() == int(caller):
        if select.select([signals], [], [], _POLL_SECONDS)[0] and set(os.read(signals, 4096)) - harmless:
            break
    if status is None or mode != "lenient":
        _end(child, float(grace), attached)
    if status is None:
        return 128 + signal.SIGKILL
    return status if status >= 0 else 128 - status


def _adopt_orphans(attached: bool) -> int:
    """Returns a file descriptor from which to read the signals that arrive."""
    if sys.platform == "linux":  # orphans become our children, even those that have left the session
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # Under nohup, a terminal that closes must end neither us nor the command.
    nohup = attached and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, *(() if nohup else [signal.SIGHUP])):
        signal.signal(number, lambda *_: None)
    return signals


def _end(child: subprocess.Popen[bytes], grace: float, attached: bool) -> None:
    def send(number: int) -> None:
        with contextlib.suppress(OSError):
            child.send_signal(number) if attached else os.killpg(child.pid, number)

    if grace:
        send(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(grace)
    send(signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # no child is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for orphan in _children():
                    with contextlib.suppress(OSError):
                        os.kill(orphan, signal.SIGKILL)
                os.wait()


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
