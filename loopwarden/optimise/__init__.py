"""Keeps the best of a worker's candidates, by a score that may be noisy.

acceptance.py decides, with no I/O, for `Optimiser` and for the folder's job alike. Start reading there.
"""

from loopwarden.optimise.optimiser import Example, Optimiser

__all__ = ["Example", "Optimiser"]
