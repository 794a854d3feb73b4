"""Tools made from typed functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, get_type_hints, overload

from loopwarden.amounts import Amount
from loopwarden.errors import UsageError
from loopwarden.tools.declare import Effect, Tool, context_parameter, invalid
from loopwarden.validation import problems

R = TypeVar("R", covariant=True)


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    effect: Effect
    timeout: Amount | timedelta | None
    polling: bool
    approval: bool
    price: Amount
    on_unknown: Literal["ask", "tell"]


@overload
def tool(function: Callable[..., R], /, **options: Unpack[ToolOptions]) -> FunctionTool[R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., R]], FunctionTool[R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of a function or coroutine function. `Tool` explains the options."""
    return partial(tool, **options) if function is None else FunctionTool(function, **options)


class FunctionTool(Tool, Generic[R]):
    """For a type checker, it keeps its function's return type."""

    def __init__(self, function: Callable[..., R], **options: Any) -> None:
        if not callable(function):
            raise UsageError(f"a tool must be a function, not {function!r:.60}")
        inner = function.func if isinstance(function, partial) else function
        name = options.pop("name", getattr(function, "__name__", getattr(inner, "__name__", "")))
        inner = function if inner is function or "__doc__" in vars(function) else inner
        try:
            self._model = _arguments_model(function)
            schema = self._model.model_json_schema()
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"{name}: its parameters cannot be described to a model: {cause}") from error
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        self.__doc__ = inner.__doc__
        super().__init__(name, schema, function, **{"description": inspect.getdoc(inner) or "", **options})

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        result: R = self.handler(*args, **kwargs)
        return result

    def _checker(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        from pydantic import ValidationError

        names = {key: field.alias for key, field in self._model.model_fields.items()}

        def check(arguments: Mapping[str, Any]) -> dict[str, Any]:
            if fixed := _bound(self.handler).intersection(arguments):
                raise invalid("; ".join(f"{name}: there is no such argument" for name in sorted(fixed)))
            try:
                checked = self._model.model_validate(arguments)
            except ValidationError as error:
                raise invalid(problems(error, "arguments")) from None
            return {names[key]: value for key, value in vars(checked).items()} | (checked.model_extra or {})

        return check


def _bound(function: Callable[..., Any]) -> set[str]:
    """A partial's keywords may be secrets or limits, so the model can neither see nor set them."""
    return set(function.keywords) if isinstance(function, partial) else set()


def _arguments_model(function: Callable[..., Any]) -> Any:
    from typing import Annotated

    from pydantic import Field, create_model

    hints = get_type_hints(getattr(function, "func", function), include_extras=True)
    fields: dict[str, Any] = {}
    hidden, open_ended = {context_parameter(function), *_bound(function)}, False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            open_ended = True
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise TypeError(f"{name} cannot be passed by keyword")
        elif name == "self":
            raise TypeError("it is a method; pass a bound one instead, as in tool(thing.method)")
        elif name not in hidden:
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under an alias, since a name such as `schema` or `_id` cannot be a field's.
            fields[f"field{len(fields)}"] = (Annotated[hints.get(name, Any), Field(alias=name)], default)
    config: Any = {"extra": "allow" if open_ended else "forbid", "coerce_numbers_to_str": True}
    return create_model("arguments", __config__=config, **fields)
