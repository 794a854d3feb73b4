"""What a judge found of one version."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    passed: bool | None = None
    """None if there is no check."""
    score: float | None = None
    output: str = ""
