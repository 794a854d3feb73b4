"""The commands for the morning after: what happened, what changed, and going back."""

from __future__ import annotations

import itertools
import re
import shlex
import sys
import textwrap
from typing import Annotated

import typer

import loopwarden
from loopwarden.cli.options import HomeDir, RunId, RunOrLatest
from loopwarden.cli.output import note, say
from loopwarden.cli.records import or_latest
from loopwarden.summary import home_flag


def report(
    run_id: RunOrLatest = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print it as Markdown.")] = False,
    home: HomeDir = None,
) -> None:
    """The morning report: outcome, attempts, files, cost, and what to type next."""
    from loopwarden import workspace

    store = loopwarden.open_store(home, create=False)
    text = workspace.report(store, or_latest(store, run_id), home=home)
    print(text if markdown else _for_terminal(text), end="")


def diff(
    run_id: RunOrLatest = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Only this step's changes.")] = None,
    home: HomeDir = None,
) -> None:
    """Show what a run changed in its workspace."""
    from loopwarden.workspace.versions.history import required

    store, shown = loopwarden.open_store(home, create=False), sys.stdout.isatty()
    patch = required(store, or_latest(store, run_id)).patch(step, whole=not shown)
    if not patch:
        note("no changes")
    elif shown:
        say(patch.removesuffix("\n"))
    else:  # byte for byte, so that it can be applied
        sys.stdout.buffer.write(patch.encode(errors="surrogateescape"))


def restore(
    run_id: RunId,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="As the model left it in this step. 0 is the start.")
    ] = None,
    snapshot: Annotated[
        str | None, typer.Option(metavar="ID", help="As in a snapshot whose id was printed.")
    ] = None,
    home: HomeDir = None,
    path: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Only this file or folder, from the workspace's top."),
    ] = None,
) -> None:
    """Put a run's workspace as it was at the run's end, or at a step. This can be undone."""
    from loopwarden import workspace

    before = workspace.restore(
        loopwarden.open_store(home, create=False), run_id, step, snapshot=snapshot, paths=path or ()
    )
    note(f"restored; to undo this: loopwarden restore {run_id}{home_flag(home)} --snapshot {before}")


def commit(
    run_id: RunId,
    branch: Annotated[
        str | None, typer.Option(metavar="NAME", help="The new branch, if not loopwarden/RUN.")
    ] = None,
    home: HomeDir = None,
) -> None:
    """Write a run's kept attempts as commits on a new branch. Your folder and index stay as they are."""
    from loopwarden import workspace
    from loopwarden.cli.progress import log_to_stderr

    log_to_stderr(verbose=False)
    branch = workspace.commit(loopwarden.open_store(home, create=False), run_id, branch)
    say(branch)
    note(f"to read its commits: git log -p {shlex.quote(f'HEAD..{branch}')}")


def _for_terminal(markdown: str) -> str:
    from rich.console import Console
    from rich.markdown import Markdown
    from rich.text import Text

    console = Console()
    with console.capture() as captured:
        # Fenced text is printed as it is: a command that has been wrapped cannot be pasted.
        parts = re.split(r"^(`{3,})text\n(.*?)\n\1$", markdown, flags=re.M | re.S)
        for prose, _, fenced in itertools.zip_longest(*[iter(parts)] * 3):
            console.print(Markdown(prose))
            if fenced:
                console.print(Text(f"\n{textwrap.indent(fenced, '  ')}\n"), soft_wrap=True)
    lines = "\n".join(line.rstrip() for line in captured.get().split("\n"))
    return re.sub(r"\n{3,}", "\n\n", lines).rstrip() + "\n"
