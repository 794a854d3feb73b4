"""The command that serves the page."""

from __future__ import annotations

import os
import re
import secrets
import signal
import sys
from typing import Annotated, Any

import typer

from loopwarden.cli.options import Config, HomeDir, Verbose, setting_flags
from loopwarden.cli.output import note, say
from loopwarden.errors import UsageError, require

_HOST, _PORT = "127.0.0.1", 8787


@setting_flags()
def serve(
    *,
    flags: dict[str, Any],
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help=f"The address to listen on. [default: {_HOST}]")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help=f"The port, or 0 for a free one. [default: {_PORT}]"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also accept this Host header, such as a proxy's."),
    ] = None,
    config: Config = None,
    home: HomeDir = None,
    verbose: Verbose = False,
) -> None:
    """Serve a page and a JSON API to watch, verify and steer runs.

    The settings are those of the live runs that it starts, and --budget is the highest that it grants.
    """
    require("starlette", "web")
    require("uvicorn", "web")
    from loopwarden import launch
    from loopwarden.cli.progress import log_to_stderr
    from loopwarden.config import load
    from loopwarden.web.server import Server, listen
    from loopwarden.web.service import RunService

    settings = load(flags, config)
    host, port = host or _HOST, _PORT if port is None else port
    if port > 65535:
        raise UsageError(f"a port is at most 65535, not {port}")
    # Taken out of the environment, where an agent's command could find it and approve its own run.
    chosen = os.environ.pop("LOOPWARDEN_TOKEN", "").strip()
    if not re.fullmatch("[!-~]*", chosen):
        raise UsageError("LOOPWARDEN_TOKEN goes in a header, so it must be ASCII with no spaces")
    token = chosen or secrets.token_urlsafe(24)
    store = launch.build(settings, home=home).store  # bad settings are refused now, not at the first run
    server = Server(RunService(settings, store, home), token=token, hosts=[host, *(allow_host or ())])
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again once it has stopped
        signal.signal(number, server.handle_exit)
    log_to_stderr(verbose=verbose, many_runs=True, steps=False)  # the page shows them
    with listen(host, port) as listener:
        name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        # A browser never sends the fragment, so the token stays out of any proxy's log.
        say(f"http://{name}:{listener.getsockname()[1]}/" + ("" if chosen else f"#token={token}"))
        sys.stdout.flush()
        entering = " and enter LOOPWARDEN_TOKEN" if chosen else ""
        note(f"Open this link{entering}. Ctrl-C pauses its runs and stops.")
        server.run([listener])
