"""The harness: the tests, and whatever else defines the check. Start reading at undoing.py."""

from loopwarden.workspace.judge.harness.kinds import holds_work, is_installed_harness
from loopwarden.workspace.judge.harness.undoing import Harness, PutBack

__all__ = ["Harness", "PutBack", "holds_work", "is_installed_harness"]
