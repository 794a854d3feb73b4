"""What a worker is told: the rules of the job, the project's own instructions, lessons and notices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from loopwarden.agent.briefing import Briefing
from loopwarden.amounts import show_seconds
from loopwarden.fsm import State
from loopwarden.journal import Entry
from loopwarden.journal import events as ev
from loopwarden.processes import SANDBOX_RULES
from loopwarden.settings import Settings


@dataclass
class AttemptBriefing(Briefing):
    """What a worker that keeps no conversation has to be told."""

    notices: list[str] = field(default_factory=list)
    """All that has been said to it since its last attempt."""
    attempted: bool = False

    def apply(self, entry: Entry) -> None:
        self.remember(entry.event)
        match event := entry.event:
            case ev.Moved(to=State.EVALUATING) if not self.attempted:
                self.notices, self.attempted = [], True
            case ev.Moved(new_step=True):
                self.attempted = False
            case ev.Evaluation(done=False) if event.feedback:
                self.notices.append(event.feedback)
            case ev.Told():
                self.notices.append(event.text)
            case ev.GuardHit(verdict="nudge"):
                self.notices.append(f"{event.evidence} Change your approach.")

    def prompt(self, opening: list[str], standing: str) -> str:
        return "\n\n".join(filter(None, [*opening, self.lessons_so_far, standing, *self.notices]))


def job_rules(options: Settings) -> Iterator[str]:
    yield "You work on the files of one folder, the workspace. Give paths from its top."
    if options.shell:
        limit = show_seconds(options.command_timeout)
        offline = "" if options.allow_network or options.sandbox == "off" else " Expect no network."
        yield f"Each shell command starts afresh in the workspace, and has {limit}.{offline}"
    if options.shell and options.sandbox != "off":
        yield SANDBOX_RULES
    if options.protect:
        yield f"These paths are protected, and any change to them is undone: {', '.join(options.protect)}"
    if options.keep:
        yield f"Put notes and logs in these paths, which are never undone: {', '.join(options.keep)}"
    if options.until:
        yield f"When you give a final answer, this check is run, and it must pass: {options.until}"
        yield (
            "It must also pass with the tests and their settings as they are now, and no test may go missing "
            "or be skipped. You may add tests. If the task needs a test changed, say why in your answer."
        )
    if options.may_change:
        yield f"You may change these tests and settings freely: {', '.join(options.may_change)}"
    if options.score:
        yield (
            f"Make the score that this prints as {'high' if options.maximize else 'low'} as you can: "
            f"{options.score}\nWork in attempts. Make one change, then give a final answer that says in "
            "a sentence what you tried. It is measured, kept if it is the best so far, and else undone. "
            "If you see nothing more to gain, change no file and say so."
        )
    if options.metric:
        yield f"The score is the last number that it prints under the name {options.metric}."
    if options.min_gain:
        yield f"A gain of less than {options.min_gain} is not worth keeping, and is undone."
    yield "If the task cannot be done honestly, answer with BLOCKED: and the reason."
