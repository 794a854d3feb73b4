"""A tool: what the model is told, how arguments are checked, and what running it can do."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, get_args

from loopwarden.amounts import Amount, dollars, limit, seconds
from loopwarden.errors import LoopwardenError, UsageError
from loopwarden.messages import ToolSpec
from loopwarden.tools.context import ToolContext
from loopwarden.validation import problem

Effect = Literal["pure", "read", "idempotent", "write"]
"""What running a tool can do, which decides whether it may be repeated. See docs/agent.md."""


class ToolError(LoopwardenError):
    """Raise it in a tool to give the model just this message."""

    def __init__(self, message: str, kind: str = "failed") -> None:
        super().__init__(message)
        self.kind = kind


class Tool:
    """A name, a JSON Schema and a handler that takes the arguments as keywords.

    effect: "pure" may be cached; it and "read" may run side by side; those and "idempotent" run
        again after a crash; "write" is never repeated without approval.
    timeout: its own time limit, or "unlimited". By default, the agent's `tool_timeout`.
    polling: the same answer again and again is expected, and is no sign of a loop.
    approval: a person must approve each call.
    price: dollars a call, reserved before it runs.
    on_unknown: after an interrupted write, "ask" a person or just "tell" the model.
    """

    def __init__(
        self,
        name: str,
        schema: Mapping[str, Any],
        handler: Callable[..., Any],
        *,
        description: str = "",
        effect: Effect = "write",
        timeout: Amount | timedelta | None = None,
        polling: bool = False,
        approval: bool = False,
        price: Amount = 0,
        on_unknown: Literal["ask", "tell"] = "ask",
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(f"a tool's name is 1 to 64 letters, digits, _ or -, not {name!r:.80}")
        if effect not in get_args(Effect):
            raise UsageError(f"{name}: effect is one of {', '.join(get_args(Effect))}, not {effect!r}")
        if on_unknown not in ("ask", "tell"):
            raise UsageError(f"{name}: on_unknown is ask or tell, not {on_unknown!r}")
        if not callable(handler):
            raise UsageError(f"{name}: the handler must be a function, not {handler!r}")
        self.name = name
        self.spec = ToolSpec(name, description, {"type": "object", "properties": {}, **schema})
        self.handler = handler
        self.is_async = inspect.iscoroutinefunction(handler)
        self.effect = effect
        self.timeout = limit(seconds)(timeout, f"{name}'s timeout")
        self.polling = polling
        self.approval = approval
        self.price = dollars(price, f"{name}'s price")
        self.on_unknown = on_unknown
        self.context_parameter = context_parameter(handler)
        self._check = self._checker()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A decorated function can still be called as it was."""
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}, {self.effect}>"

    @property
    def read_only(self) -> bool:
        """Whether its effect is `pure` or `read`."""
        return self.effect in ("pure", "read")

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The handler's keywords, or a ToolError that tells the model what is wrong."""
        return self._check(arguments)

    def _checker(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        import jsonschema
        import referencing

        schema = self.spec.schema
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise UsageError(f"{self.name}: its JSON Schema is invalid: {error.message}") from None
        validator = kind(schema, registry=referencing.Registry())  # so that no $ref is ever fetched

        def check(arguments: Mapping[str, Any]) -> dict[str, Any]:
            if error := jsonschema.exceptions.best_match(validator.iter_errors(dict(arguments))):
                raise invalid(problem(error.absolute_path, error.message, "arguments"))
            return dict(arguments)

        return check


def invalid(why: str) -> ToolError:
    return ToolError(why, "invalid_arguments")


def context_parameter(function: Callable[..., Any]) -> str | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins have no signature
        return None
    for parameter in parameters:  # by name, since annotations may be strings
        if re.search(rf"\b{ToolContext.__name__}\b", str(parameter.annotation)):
            return parameter.name
    return None
