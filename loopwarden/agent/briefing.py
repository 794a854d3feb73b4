"""What any worker is told again whenever its conversation starts afresh."""

from __future__ import annotations

from dataclasses import dataclass, field

from loopwarden.journal import events as ev
from loopwarden.journal.inbox import LONGEST_SAID
from loopwarden.text import cut

_LESSONS = 50
_LONGEST_LESSON = 500
_ALL_GUIDANCE = 3 * LONGEST_SAID


@dataclass
class Briefing:
    """The part of a fold that outlives compaction, a restart and a `continue`."""

    lessons: list[str] = field(default_factory=list)
    guidance: list[str] = field(default_factory=list)
    """What the user has said since the goal."""

    def remember(self, event: ev.Event) -> None:
        match event:
            case ev.Inherited():
                self.lessons, self.guidance = list(event.lessons), list(event.guidance)
            case ev.Learned():
                self.lessons = [*self.lessons[1 - _LESSONS :], cut(event.lesson, _LONGEST_LESSON)]
            case ev.Told(source="user"):
                self.guidance.append(cut(event.text, LONGEST_SAID))
                while sum(map(len, self.guidance)) > _ALL_GUIDANCE:
                    del self.guidance[0]

    @property
    def lessons_so_far(self) -> str:
        return "".join(["Lessons so far:", *(f"\n- {each}" for each in self.lessons)]) if self.lessons else ""


def since_said(words: str) -> str:
    return f"The user has since said: {words}"
