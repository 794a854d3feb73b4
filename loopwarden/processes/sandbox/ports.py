"""Letting a sandboxed command reach a few services on this machine, through the forwarder."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from loopwarden.processes.paths import real
from loopwarden.processes.sandbox import forwarder
from loopwarden.processes.sandbox.bubblewrap import Mount

_INSIDE = Path("/run/loopwarden/ports")


@contextlib.contextmanager
def relay(port: int, folder: Path) -> Iterator[Path]:
    """A Unix socket in `folder` that leads to this port on localhost."""
    (path := folder / f"port-{port}").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        handle = os.open(folder, os.O_RDONLY)
        try:
            listener.bind(f"/proc/self/fd/{handle}/{path.name}")  # the whole path may be too long
        finally:
            os.close(handle)
        listener.listen()
        connect = partial(socket.create_connection, ("localhost", port))
        serving = threading.Thread(target=forwarder.serve, args=(listener, connect), daemon=True)
        serving.start()
        try:
            yield path
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            serving.join()
            path.unlink()


def forwarding(sockets: Mapping[int, Path]) -> tuple[dict[Path, Mount], list[str]]:
    """The mounts, and the words before a command, with which each port leads to its socket."""
    if not sockets:
        return {}, []
    script = _INSIDE / "forwarder.py"
    shown = {_INSIDE / str(port): path for port, path in sockets.items()} | {script: Path(forwarder.__file__)}
    words = [str(real(sys.executable)), "-I", "-S", str(script), str(_INSIDE), ",".join(map(str, sockets))]
    return {place: Mount("ro-bind", source) for place, source in shown.items()}, words
