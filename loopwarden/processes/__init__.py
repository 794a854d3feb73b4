"""Running a command, in the sandbox or out of it, and ending all that it started."""

from loopwarden.processes.commands import CANNOT_START, SANDBOX_RULES, Commands, Launch, Ran, vet
from loopwarden.processes.paths import program, remove_tree
from loopwarden.processes.running import reaped
from loopwarden.processes.sandbox.bubblewrap import no_sandbox, obstacle
from loopwarden.processes.sandbox.changes import LayerChange
from loopwarden.processes.sandbox.scratch import Scratch
from loopwarden.processes.view import Access, View

__all__ = [
    "CANNOT_START",
    "SANDBOX_RULES",
    "Access",
    "Commands",
    "Launch",
    "LayerChange",
    "Ran",
    "Scratch",
    "View",
    "no_sandbox",
    "obstacle",
    "program",
    "reaped",
    "remove_tree",
    "vet",
]
