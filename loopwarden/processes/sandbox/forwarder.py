"""The way out of a sandbox that has no network: loopback ports that lead to Unix sockets.

    python forwarder.py FOLDER PORT,PORT... COMMAND...

Each port leads to the socket of that name in FOLDER. The program runs inside the sandbox, and becomes the
command once the ports are open. It imports only the standard library, since loopwarden is hidden there.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial


def main(folder: str, ports: str, *command: str) -> None:
    listeners = {socket.create_server(("127.0.0.1", int(port))): port for port in ports.split(",")}
    with contextlib.suppress(OSError):  # there is no IPv6
        for port in ports.split(","):
            listeners[socket.create_server(("::1", int(port)), family=socket.AF_INET6)] = port
    if os.fork():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
        try:
            os.execv(command[0], command)
        except OSError as error:
            sys.exit(f"{command[0]} cannot start: {error.strerror}; if it is a script, check its #! line")
    os.setsid()  # a command that ends its own process group must not cut the line
    for listener, port in listeners.items():
        threading.Thread(target=serve, args=(listener, partial(_unix, f"{folder}/{port}"))).start()
    threading.Event().wait()


def serve(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    """Join each caller to a new connection, until the listener is shut down."""
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_join, args=(listener.accept()[0], connect), daemon=True).start()


def _unix(path: str) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.connect(path)
    return line


def _join(caller: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with contextlib.suppress(OSError), caller, connect() as called:
        for end in (caller, called):
            if end.family != socket.AF_UNIX:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_copy, args=(called, caller), daemon=True)
        back.start()
        _copy(caller, called)
        back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    main(*sys.argv[1:])
