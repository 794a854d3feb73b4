"""The measurements and verdicts in the journal, as `Noted` events. These classes are a stored format.

The folder's job and `Optimiser` both write them. A version is named by its `tree`: a snapshot of the folder,
or a digest of the candidate.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Judging, Verdict
from loopwarden.optimise.measurement import Measurement, Tally
from loopwarden.optimise.noise import Noise, Version
from loopwarden.optimise.paired import Pairing

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

N = TypeVar("N", bound="DataclassInstance")

_NESTED = {"noise": Noise, "pairing": Pairing, "tests": Tally}


@dataclass(frozen=True, kw_only=True)
class Trial(Measurement):
    """The first measurement of a version whose verdict needs more. Samples follow, and then an Attempt."""

    tree: str
    baseline: bool = False
    feedback: list[str] | None = None
    """What the scoring function said of each example."""


@dataclass(frozen=True)
class Sample:
    """One more measurement for the open trial. The best version's is None if it gave no score."""

    version: Version
    score: float | None
    parts: list[float | None] | None = None


@dataclass(frozen=True, kw_only=True)
class Attempt(Verdict):
    """The verdict on one version."""

    tree: str
    against: str
    """The best version before it."""
    idea: str = ""
    """What the worker said that it had tried."""


@dataclass(frozen=True)
class Notes(Generic[N]):
    """Dataclasses that are stored as `Noted` events, each under its name."""

    kinds: Mapping[str, type[N]]
    nested: Mapping[str, type] = field(default_factory=dict)
    """The classes of the fields that are dataclasses too."""
    fields: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Turns what is stored into a class's arguments, as when a field has been renamed."""

    def noted(self, note: N) -> ev.Noted:
        return ev.Noted(next(name for name, kind in self.kinds.items() if kind is type(note)), asdict(note))

    def read(self, event: ev.Event) -> N | None:
        """The note that this event holds, if it is one of these. Anyone may record under their names."""
        if not isinstance(event, ev.Noted) or event.name not in self.kinds:
            return None
        try:
            data, nested = self.fields(event.data), {**_NESTED, **self.nested}
            made = {
                name: kind(**self.fields(data[name]))
                for name, kind in nested.items()
                if data.get(name) is not None
            }
            return self.kinds[event.name](**data | made)
        except (TypeError, AttributeError):
            return None


async def follow(
    judging: Judging, samples: Sequence[Sample], measure: Callable[[Version], Awaitable[Measurement]]
) -> Verdict:
    """Give the rule the measurements that it asks for: the `samples` on record first, and then new ones."""
    recorded = {
        version: deque(
            Measurement(score=each.score, parts=each.parts) for each in samples if each.version == version
        )
        for version in ("best", "attempt")
    }
    try:
        version = next(judging)
        while True:
            version = judging.send(
                recorded[version].popleft() if recorded[version] else await measure(version)
            )
    except StopIteration as end:
        verdict: Verdict = end.value
        return verdict
