"""Driving the machine through callbacks, under a budget."""

from loopwarden.controller.context import Context
from loopwarden.controller.controller import Controller
from loopwarden.controller.driver import Slice
from loopwarden.controller.hold import Hold
from loopwarden.controller.interrupts import Interrupt, Stop, Wait

__all__ = [
    "Context",
    "Controller",
    "Hold",
    "Interrupt",
    "Slice",
    "Stop",
    "Wait",
]
