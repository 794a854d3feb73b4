"""A run's steps, put together from its record, for the page, the HTML export and `show`.

steps.py finds what belongs together, parts.py puts it in words, and rows.py cuts a step down to a line.
"""

from loopwarden.report.timeline.parts import Part, describe
from loopwarden.report.timeline.rows import Timeline
from loopwarden.report.timeline.steps import StoredStep, read_steps

__all__ = ["Part", "StoredStep", "Timeline", "describe", "read_steps"]
