"""The models that stand in for one that is down."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from loopwarden.errors import UsageError
from loopwarden.models import HttpModel, Model
from loopwarden.models.pricing.prices import IF_NEW
from loopwarden.models.profiles import PROFILES, split
from loopwarden.text import brief

Fallback = str | Model | Iterable[str | Model]


class Fallbacks:
    """A fallback that is given by name uses the address of a known model of the same provider."""

    def __init__(self, given: Fallback = (), models: Iterable[Model] = ()) -> None:
        """A fallback with no key or price is refused here. `models` are those that the run will call."""
        self._given, self._models = listed(given), tuple(models)
        self._make = lru_cache(maxsize=64)(_make)
        for each in self._given:
            if self._models or not _needs_address(each):  # otherwise the first call may bring the address
                self._model(each, self._models)

    def __bool__(self) -> bool:
        return bool(self._given)

    def behind(self, model: Model) -> dict[str, Model]:
        """`model` and then its fallbacks, by name."""
        models = {model.name: model}
        for given in self._given:
            fallback = self._model(given, (model, *self._models))
            models.setdefault(fallback.name, fallback)
        return models

    def _model(self, given: str | Model, known: Iterable[Model]) -> Model:
        if not isinstance(given, str):
            return _checked(given)
        served = [model for model in known if isinstance(model, HttpModel)]
        same = [model for model in served if split(model.name)[0] == split(given)[0]]
        if _needs_address(given) and not same:
            raise UsageError(
                f"the fallback {given} has no address, since only a model of the same provider shares "
                "--base-url; in Python, give an HttpModel"
            )
        return self._make(given, next(iter(same or served), None))


def _needs_address(given: str | Model) -> bool:
    return isinstance(given, str) and PROFILES[split(given)[0]].base_url is None


def _make(name: str, like: HttpModel | None) -> Model:
    return _checked(like.stand_in(name) if like else HttpModel(name))


def listed(given: Fallback) -> tuple[str | Model, ...]:
    each = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for model in each:
        if not isinstance(model, str) and not hasattr(model, "complete"):
            raise UsageError(
                f"a fallback is written 'provider:name', or is a Model, not {brief(repr(model))}"
            )
    return each


def _checked(model: Model) -> Model:
    if model.rates(0) is None:
        why = getattr(model, "unbounded", "") or f"no price is known for the fallback {model.name} ({IF_NEW})"
        raise UsageError(
            f"{why}; a fallback needs a listed price, unless it has the first model's provider "
            "and so can share its --price"
        )
    if isinstance(model, HttpModel):
        model.check_key()
    return model
