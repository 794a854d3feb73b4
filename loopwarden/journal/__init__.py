"""Typed events, and the stores that keep them with the ledger and memory. All SQL is here."""

from loopwarden.journal import events
from loopwarden.journal.events import Entry, Event
from loopwarden.journal.ledger import SharedBudget
from loopwarden.journal.listing import RunInfo
from loopwarden.journal.location import IN_MEMORY, Home, home_folder, open_store
from loopwarden.journal.memory import Memory
from loopwarden.journal.spec import RunSpec
from loopwarden.journal.state import Fold
from loopwarden.journal.stats import Stats
from loopwarden.journal.store import Store
from loopwarden.journal.values import Policy, Question, Reason, Result

__all__ = [
    "IN_MEMORY",
    "Entry",
    "Event",
    "Fold",
    "Home",
    "Memory",
    "Policy",
    "Question",
    "Reason",
    "Result",
    "RunInfo",
    "RunSpec",
    "SharedBudget",
    "Stats",
    "Store",
    "events",
    "home_folder",
    "open_store",
]
