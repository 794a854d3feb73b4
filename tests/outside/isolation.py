"""Where a real coding agent may run: our own copy, an empty environment and home, and only loopback."""

import fcntl
import os
import socket
import struct
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PROGRAMS = [_CACHE / "loopwarden-test" / each for each in ("agents/node_modules/.bin", "pi/bin", "aider/bin")]
_HOME = "/media"  # covered by an empty one. In /tmp, the sandbox would hide it whatever its rules for a home
_MARK = "LOOPWARDEN_TEST_ISOLATED"


def command(words):
    """The words that run a command there. Whatever it leaves running ends with it."""
    *of_node, aider = map(str, PROGRAMS)  # pi's folder has Node.js, and aider's has a Python that is its own
    variables = {"HOME": _HOME, "PATH": ":".join([*of_node, "/usr/bin", "/bin", aider]), _MARK: 1}
    variables["LOOPWARDEN_TEST_REQUIRE_ALL"] = 1  # a skip would look like a pass from outside
    isolated = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc env -i"
    # The shell stays, to wait for orphans, which would otherwise be listed as processes.
    init = ["sh", "-c", 'mount -t tmpfs home "$HOME" && "$@"; exit', "sh"]
    return [*isolated.split(), *(f"{name}={value}" for name, value in variables.items()), *init, *words]


def start_loopback():
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def is_inside():
    return _MARK in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]
