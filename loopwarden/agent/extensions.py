"""How your own code takes part in an agent's run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loopwarden.agent.briefing import Briefing
from loopwarden.agent.notifications import ToolResult
from loopwarden.concurrency import Callback
from loopwarden.controller import Context, Controller
from loopwarden.errors import UsageError
from loopwarden.guards import Verdict
from loopwarden.journal import Result
from loopwarden.journal import events as ev
from loopwarden.settings import Settings
from loopwarden.text import encodable
from loopwarden.tools import Tool


@dataclass(frozen=True, slots=True)
class Turn:
    """One cycle, as `evaluate` and `improve` callbacks see it."""

    context: Context
    answer: str | None
    """The model's final answer, if it gave one in this cycle."""
    results: tuple[ToolResult, ...]

    @property
    def step(self) -> int:
        """The number of this cycle, counted from 1."""
        return self.context.cycle

    @property
    def feedback(self) -> str | None:
        """Why this cycle's answer was rejected, if it was."""
        verdict = self.context.evaluation
        return None if verdict is None or verdict.done else verdict.feedback

    def tell(self, text: str) -> None:
        """Add words for the model to the conversation."""
        self.context.record(ev.Told(encodable(text)))

    def learn(self, lesson: str) -> None:
        """Keep a lesson, which is put before the model again after every compaction."""
        self.context.record(ev.Learned(encodable(lesson)))

    def restart(self, text: str = "") -> None:
        """Begin the conversation afresh, from the goal, the user's guidance, the lessons and `text`.

        No model is called. What the model has been told since its last reply stays, and this cycle's
        feedback and nudges follow. The guards keep what they have seen.
        """
        self.context.record(ev.Restarted(encodable(text)))

    def flag(
        self, guard: str, verdict: Verdict, evidence: str, steps: Iterable[int] = (), *, stuck: bool = True
    ) -> None:
        """Act on a guard's verdict: nudge the model with the evidence, or stop the run."""
        self.context.flag(guard, verdict, evidence, steps, stuck=stuck)


Delegate = Callable[[Context, str, str, Mapping[str, Any], object], Awaitable[Result]]
"""Starts or resumes a child like the run itself. It takes its id, goal, own bounds and assignment."""
_Verdict = bool | str | None | Awaitable[bool | str | None]
_Advice = str | None | Awaitable[str | None]
Evaluator = Callable[[str, Turn], _Verdict] | Callable[[str], _Verdict] | Callable[[], _Verdict]
Improver = Callable[[Turn], _Advice] | Callable[[], _Advice]


@dataclass(eq=False)
class Setup:
    """What an extension may add to a run, before its first phase."""

    controller: Controller
    """For `on_open`, `on_close`, `on_event` and `attach`. The run is ours only from `on_open` on."""
    settings: Settings
    model: str
    folder: Path
    """The home folder, for files that belong to this machine."""
    resuming: bool
    dry_run: bool
    cancelling: bool = False
    """The run is taken up only to be ended, so nothing slow should start and nothing should refuse."""
    longest_result: int = 20_000
    """The most characters of a tool's result that the model sees."""
    tools: dict[str, Tool] = field(default_factory=dict)
    instructions: list[str] = field(default_factory=list)
    """Paragraphs for the system text. They must be the same each time the run is resumed."""
    trusted_files: list[Path] = field(default_factory=list)
    """Code that runs with the user's rights, such as a tool server's. A workspace protects it."""
    evaluators: list[Callback] = field(default_factory=list)
    improvers: list[Callback] = field(default_factory=list)
    private_files: list[Path] = field(default_factory=list)
    """Files with secrets. A workspace keeps them from the model and out of its snapshots."""
    briefing: Briefing = field(default_factory=Briefing)
    """The run's `lessons`, and the user's `guidance`, as they grow."""
    delegate: Delegate | None = None
    """If the run has a task list, how it starts a child. The model then works only in those children."""
    assignment: object = None
    """In such a child, what its parent gave it."""

    def add_tools(self, tools: Iterable[Tool]) -> None:
        """Give the model these tools too. A name that another tool has is an error."""
        for tool in tools:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"two tools are named {tool.name}")

    def on_evaluate(self, callback: Evaluator) -> None:
        """`callback(answer, turn)` judges a final answer. The run is done when every evaluator says True."""
        self.evaluators.append(Callback(callback, 2))

    def on_improve(self, callback: Improver) -> None:
        """`callback(turn)` ends each unfinished cycle. Text that it returns is told to the model."""
        self.improvers.append(Callback(callback, 1))


Extension = Callable[[Setup], AbstractAsyncContextManager[object]]
"""Entered around each stretch of a run, new or resumed. An error on entry comes before any spend."""
