"""Where an Optimiser's search stands, as a fold over the run's events. The notes here are a stored format.

Each version is on record as a `Candidate` before it is measured, and each measurement before the next begins.
So after a crash the verdict is worked out again from the record, and goes on from the first that is missing.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

from loopwarden.journal import Entry, Store
from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Standing
from loopwarden.optimise.record import Attempt, Notes, Sample, Trial
from loopwarden.optimise.wording import of_the_score, show_gain, show_score

FOLD = "optimiser"
_LESSONS = 10


@dataclass(frozen=True)
class Opened:
    """The version to beat, which has yet to be measured. A later one means that the examples have changed."""

    start: str
    """In JSON, as is every candidate."""
    maximize: bool
    examples: str = ""
    """Their digest."""


@dataclass(frozen=True)
class Candidate:
    value: str


@dataclass(frozen=True)
class Holdout:
    """The second score of the start or of the best version."""

    score: float | None
    tree: str
    examples: str = ""
    """The digest of the holdout's. Scores on other examples cannot be compared with this one."""


Note = Opened | Candidate | Trial | Sample | Attempt | Holdout
_NOTES = Notes[Note](
    {
        "optimiser": Opened,
        "optimiser_candidate": Candidate,
        "optimiser_holdout": Holdout,
        "trial": Trial,
        "sample": Sample,
        "attempt": Attempt,
    }
)
noted, read = _NOTES.noted, _NOTES.read


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:20] if text else ""


@dataclass
class Search:
    opened: Opened | None = None
    continues: str = ""
    """The run whose best version is the start."""
    standing: Standing = field(default_factory=Standing)
    start: str = ""
    best: str = ""
    feedback: list[str] = field(default_factory=list)
    """What the scoring function said of the best version."""
    measured: bool = False
    """Whether the version that `opened` names has had its verdict."""
    start_scored: bool = False
    holdouts: list[Holdout] = field(default_factory=list)
    """Of the start and the best version, on the same examples."""
    trial_number: int = 0
    """It is part of the name of each measurement, so that no two ever have the same."""

    candidate: str = ""
    trial: Trial | None = None
    samples: list[Sample] = field(default_factory=list)
    attempt: Attempt | None = None
    """This step's, once it has been judged."""
    lessons: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, store: Store, run_id: str) -> Search:
        """That of a stored run, from its start and its notes, which outlive a prune."""
        search = cls()
        for entry in store.events(run_id, kinds=[ev.Started.kind, ev.Noted.kind]):
            search.apply(entry)
        return search

    @property
    def headline(self) -> str:
        if self.standing.best is None:
            return "No candidate gave a score"
        return of_the_score(self.standing) + ("" if self.start_scored else "; the start gave no score")

    def apply(self, entry: Entry) -> None:
        match read(entry.event) or entry.event:
            case ev.Started(carried=carried) if carried:
                self.continues = carried.source
            case ev.Moved(new_step=True):
                self.attempt, self.candidate = None, ""
                if self.measured:
                    self._close_trial()
            case Opened() as note:
                self.opened, self.best, self.measured = note, note.start, False
                self.start = self.start or note.start
                self._close_trial()
            case Candidate(value):
                self.candidate = value
            case Trial() as note:
                self.trial, self.samples = note, []
            case Sample() as note:
                self.samples = [*self.samples, note]
            case Attempt() as note if self.opened:
                self._judged(note)
            case Holdout() as note:
                self.holdouts = [*(each for each in self.holdouts if each.examples == note.examples), note]
                self._match_holdouts()

    def _match_holdouts(self) -> None:
        trees = digest(self.start), digest(self.best)
        self.holdouts = [each for each in self.holdouts if each.tree in trees]
        if scores := {each.tree: each.score for each in self.holdouts}:
            self.standing.holdout = scores.get(trees[0]), scores.get(trees[1])

    def _judged(self, attempt: Attempt) -> None:
        self.standing.add(attempt, idle=not attempt.tree)
        self.start_scored |= attempt.baseline and attempt.kept
        if attempt.kept or attempt.baseline:
            self.best = self.best if attempt.baseline else self.candidate
            self.feedback = (self.trial and self.trial.feedback) or [attempt.output]
            self.measured = True
            self._match_holdouts()
        if not attempt.baseline:
            self.attempt = attempt
            tried = f" It was: {attempt.idea}" if attempt.measurements and not attempt.kept else ""
            self.lessons = [*self.lessons, outcome(attempt, self.standing.attempts) + tried][-_LESSONS:]
        self._close_trial()

    def _close_trial(self) -> None:
        self.trial, self.samples, self.trial_number = None, [], self.trial_number + 1


def outcome(attempt: Attempt, number: int) -> str:
    if not attempt.measurements:
        return f"Attempt {number} gave no new candidate."
    measured = "gave no score" if attempt.score is None else f"scored {show_score(attempt.score)}"
    gain = f" (gain {show_gain(attempt)})" if attempt.spread else ""
    verdict = "kept" if attempt.kept else "too small a gain to keep" if attempt.too_small else "not kept"
    return f"Attempt {number} {measured}{gain}, and was {verdict}."
