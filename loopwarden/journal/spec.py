"""What an agent's run was started with, and what it needs to go on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple

from loopwarden.journal.events import Reconfigured, Started
from loopwarden.masking import alike


class NeedKind(StrEnum):
    MODEL = "model"
    TOOL = "tool"
    WORKSPACE = "workspace"
    MCP = "mcp"
    CODING_AGENT = "coding_agent"
    EXTENSION = "extension"
    """Any other extension."""
    CODE = "code"
    """Something that only the user's program has, such as a callback."""

    @property
    def is_extension(self) -> bool:
        return self not in (NeedKind.MODEL, NeedKind.TOOL, NeedKind.CODE)


class Need(NamedTuple):
    kind: NeedKind
    name: str

    def __str__(self) -> str:
        if self.kind is NeedKind.CODE:
            return self.name
        return f"the {'extension' if self.kind.is_extension else self.kind} {self.name}"

    def is_among(self, needs: Iterable[Need]) -> bool:
        """An extension that wraps one of ours may give that one's name as its own."""
        return any(alike(str(self), str(need)) for need in needs)

    @classmethod
    def read(cls, stored: Any) -> Need:
        if isinstance(stored, dict) and stored.get("kind") in list(NeedKind):
            return cls(NeedKind(stored["kind"]), str(stored.get("name")))
        return _from_words(str(stored))


def _from_words(words: str) -> Need:
    """Formats 1 and 2 stored a need as it is shown."""
    if not (found := re.fullmatch(r"the (model|tool|extension) (.*)", words, re.S)):
        return Need(NeedKind.CODE, words)
    ours = {"Workspace": NeedKind.WORKSPACE, "MCP": NeedKind.MCP, "CodingAgent": NeedKind.CODING_AGENT}
    kind, name = NeedKind(found[1]), found[2]
    return Need(ours.get(re.split("[( ]", name)[0], kind) if kind.is_extension else kind, name)


@dataclass(frozen=True, slots=True)
class RunSpec:
    """It is stored as the metadata of the run's first event, and of each `Reconfigured`."""

    model: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[Need, ...] = ()
    """What must be there to resume it. With a check missing, bad work would pass."""
    continues: str | None = None
    say: str | None = None
    """The user's words to a run that continues another."""
    queue: str | None = None
    """Where its workers look for it, if it was submitted to a fleet."""
    dry_run: bool = False
    paid: bool = False
    """Its model had a price above zero."""
    folder: str | None = None
    """The working folder of the process that started it."""
    command: Sequence[str] = ()
    """The words of the command that it wraps."""
    port: int = 0
    """Where that command expects the gateway, if not at any free port."""
    from_step: int | None = None
    """The step of the run that it continues, if it does not go on from that run's end."""

    @classmethod
    def of(cls, started: Started | Reconfigured) -> RunSpec | None:
        """None for the run of a plain Controller, whose metadata is its user's."""
        stored = started.metadata
        if not isinstance(stored.get("needs"), list):
            return None
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["needs"] = tuple(Need.read(need) for need in stored["needs"])
        return cls(**known)

    def to_metadata(self) -> dict[str, Any]:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name))}
        given |= {"from_step": 0} if self.from_step == 0 else {}
        needs = [{"kind": need.kind.value, "name": need.name} for need in self.needs]
        return given | {"settings": dict(self.settings), "needs": needs}


OWN_PROGRAM = RunSpec(needs=(Need(NeedKind.CODE, "the program that drives its Controller"),))
"""What stands for the spec of a plain Controller's run."""
