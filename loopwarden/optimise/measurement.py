"""What a judge found of one version."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tally:
    """How the tests stand. Each list has only its first names, so that a large suite makes a small record."""

    passing: int
    total: int
    """Both count the tests that were there at the start, and were not skipped."""
    failed: int = 0
    skipped: int = 0
    lost: int = 0
    """The starting tests that are now missing or skipped."""
    failing: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)
    broke: list[str] = field(default_factory=list)
    """Both are since the version that the worker last heard of."""
    net_mended: list[str] = field(default_factory=list)
    net_broke: list[str] = field(default_factory=list)
    """The same since the start, but for those that are lost."""
    net_mended_count: int = 0
    net_broke_count: int = 0


@dataclass(frozen=True)
class Measurement:
    passed: bool | None = None
    """None if there is no check."""
    score: float | None = None
    output: str = ""
    tests: Tally | None = None
    """None if the check gives no result for each test."""
    parts: list[float | None] | None = field(default=None, kw_only=True)
    """If the score is a mean, that of each example. None for one that was not scored."""

    @property
    def progress(self) -> tuple[bool, int]:
        """What ranks the versions that have no score."""
        return self.passed is not False, self.tests.passing if self.tests else 0
