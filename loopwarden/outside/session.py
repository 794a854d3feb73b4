"""One session of a run whose work an outside program does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loopwarden.agent import bounds
from loopwarden.agent.resume import check_still_priced
from loopwarden.agent.session import Parts, Session, Start
from loopwarden.controller import Context
from loopwarden.journal import RunSpec
from loopwarden.models import Model
from loopwarden.settings import CHANGEABLE

DEFAULT_LIMITS = {"max_steps": 30, "max_tokens": 1_000_000}
"""Ten times an Agent's tokens, since a coding agent's first request alone has over 10,000."""


class OutsideSession(Session):
    """Its extensions bind the phases. `model` is the one that the settings name, if they name one."""

    def __init__(
        self, parts: Parts, start: Start, model: Model | None, describe: Callable[[RunSpec], RunSpec]
    ) -> None:
        self._model, self._describe = model, describe
        super().__init__(parts, start)
        if start.mode == "cancel":
            return
        self.controller.apply_settings(parts.settings, folder=self._spec.folder)
        if model and bounds.in_dollars(parts.settings):
            check_still_priced(parts.store.spec(start.continues) if start.continues else self._spec, model)
        if start.changes:
            fixed = {name: value for name, value in self._spec.settings.items() if name not in CHANGEABLE}
            now = {name: value for name, value in parts.settings.to_dict().items() if name in CHANGEABLE}
            self._spec = replace(self._spec, settings=fixed | now, paid=self._paid)

    @property
    def _paid(self) -> bool:
        return not (self._parts.settings.own_login or (self._model and bounds.is_free(self._model)))

    def _like_this(self, parts: Parts, start: Start) -> Session:
        return OutsideSession(parts, start, self._model, self._describe)

    def _new(self) -> tuple[RunSpec, bool]:
        spec, in_dollars = super()._new()
        return self._describe(replace(spec, paid=self._paid)), in_dollars

    def _limits(self) -> dict[str, Any]:
        return bounds.limits(self._parts.settings, paid=self._paid, defaults=DEFAULT_LIMITS)

    def _offer_partial(self, ctx: Context) -> None:
        """The result stays the program's latest answer."""
