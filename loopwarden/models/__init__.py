"""Models: what the agent needs from one, the HTTP providers, and their prices."""

from loopwarden.models.base import CallFailed, Fault, Model, ModelError, OutputError, Rates, Reply, Request
from loopwarden.models.http import HttpModel
from loopwarden.models.pricing.prices import Price
from loopwarden.models.pricing.tracker import CostTracker
from loopwarden.models.profiles import KEY_VARIABLES

__all__ = [
    "KEY_VARIABLES",
    "CallFailed",
    "CostTracker",
    "Fault",
    "HttpModel",
    "Model",
    "ModelError",
    "OutputError",
    "Price",
    "Rates",
    "Reply",
    "Request",
]
