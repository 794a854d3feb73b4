"""Driving the machine through callbacks, under a budget."""

from loopwarden.controller.context import Context
from loopwarden.controller.controller import Controller
from loopwarden.controller.driver import Slice
from loopwarden.controller.interrupts import Interrupt, Stop, Wait
from loopwarden.controller.money.hold import Hold

__all__ = [
    "Context",
    "Controller",
    "Hold",
    "Interrupt",
    "Slice",
    "Stop",
    "Wait",
]
