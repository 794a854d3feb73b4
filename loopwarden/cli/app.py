"""The list of commands, and the one place where an error becomes a line and an exit status."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from loopwarden import __version__
from loopwarden.cli import (
    budgets,
    fleet,
    init,
    inputs,
    logs,
    records,
    running,
    serve,
    steering,
    stuck,
    workspace,
)
from loopwarden.cli.output import note
from loopwarden.errors import LoopwardenError, UsageError

app = typer.Typer(
    help="Agent loops that you can leave running overnight.",
    epilog="Exit status: 0 complete, 1 failed, 2 bad usage, 3 stopped, 4 parked and resumable.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"loopwarden {__version__}" if version else context.get_help())
        raise typer.Exit


app.command("run")(running.run)
app.command("wrap", context_settings={"allow_interspersed_args": False})(running.wrap)
app.command("dry-run")(running.dry_run)
app.command("resume")(running.resume)
app.command("continue")(running.continue_)
app.command("approve")(steering.approve)
app.command("deny")(steering.deny)
app.command("say")(steering.say)
app.command("pause")(steering.pause)
app.command("cancel")(steering.cancel)
app.command("runs")(records.runs)
app.command("show")(records.show)
app.command("logs")(logs.logs)
app.command("report")(workspace.report)
app.command("diff")(workspace.diff)
app.command("restore")(workspace.restore)
app.command("commit")(workspace.commit)
app.command("stats")(records.stats)
app.command("export")(records.export)
app.command("prune")(records.prune)
app.command("serve")(serve.serve)
app.add_typer(budgets.app, name="budget")
app.command("worker")(fleet.worker)
app.command("submit")(fleet.submit)
app.command("test-loop")(stuck.test_loop)
app.command("init")(init.init)
inputs.configure(app)  # after the last command


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(_status())


def _status() -> int:
    try:
        status = app(prog_name="loopwarden", standalone_mode=False)
        sys.stdout.flush()
    except LoopwardenError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if not hasattr(error, "format_message"):  # the parser's errors have no public base class
            raise
        return _fail(error.format_message(), 2)
    return status or 0


def _fail(message: str, status: int) -> int:
    note(f"loopwarden: {message}")
    return status
