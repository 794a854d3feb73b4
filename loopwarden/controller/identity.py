"""What makes two calls the same call.

A recorded result may come back only for the call that made it. `job.send` is another call for each job,
and so is a closure or a `partial`, so a call is described by its function, its arguments and every value
that is bound to the function. There are three kinds of thing to describe:

- Data is described by its value. The same order, read from a database again, is the same order. What the
  tools themselves do to it does not count, or a tool that marks its order as sent would be another call.
- A function that was made outside the callback is described by its name, as it is part of the program.
- A handle, such as a connection, has no value that can be read. It is described by its name if the program
  has one for it. Otherwise it is the same only as itself, and so only while this process lasts.

When in doubt, two calls are different. That costs a question, where the opposite would skip a write.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from loopwarden.guards.calls import canonical
from loopwarden.tools import Tool

_MOST_PARTS = 20_000  # of one bound value, which is read before and after every call
_BY_TEXT = (Decimal, date, time, timedelta, PurePath, Enum, complex, range, ModuleType, type)
_FUNCTIONS = (FunctionType, MethodType, BuiltinMethodType, partial, Tool)


class _TooLarge(Exception):
    pass


@dataclass(slots=True)
class _Seen:
    value: object
    description: object
    """As it was when anything but a tool last changed it."""
    latest: object
    users: int = 0


class CycleMemory:
    """The objects that a cycle's calls have met. It keeps them alive, so that no id is used again."""

    def __init__(self) -> None:
        self.seen: dict[int, _Seen] = {}
        self.handles: dict[int, tuple[object, str]] = {}
        self.named: dict[str, object] = {}

    def clear(self) -> None:
        self.seen, self.handles, self.named = {}, {}, {}


class Surroundings:
    """What a callback or a tool has around it: its module's variables, its closure and its `self`."""

    def __init__(self, function: Callable[..., Any] | None, context: object) -> None:
        inner, found = innermost(function)
        self.package = _package(inner)
        self.names: dict[int, tuple[str, object]] = {id(context): ("<context>", context)}
        # The nearest name wins. The variables of helper functions and the attributes of objects come last.
        variables = deque([*found.items(), *list(getattr(inner, "__globals__", {}).items())])
        while variables:
            name, value = variables.popleft()
            if id(value) in self.names:
                continue
            self.names[id(value)] = name, value
            if type(value) is FunctionType and _package(value) == self.package:
                variables += ((f"{name}:{part}", each) for part, each in _closure(value).items())
            elif _package(type(value)) == self.package and "." not in name:
                variables += (
                    (f"{name}.{part}", each) for part, each in list(getattr(value, "__dict__", {}).items())
                )


class Description:
    """Describes the parts of one call. Run the call inside `in_use`."""

    def __init__(self, memory: CycleMemory, surroundings: Surroundings) -> None:
        self._memory, self._around = memory, surroundings
        self._used: list[tuple[_Seen, float]] = []
        self._parts_left = 0.0

    def name(self, value: object) -> str | None:
        """The program's name for it, unless that name has meant something else in this cycle."""
        name, _ = self._around.names.get(id(value), (None, None))
        return name if name and self._memory.named.setdefault(name, value) is value else None

    def of_argument(self, value: object) -> object:
        return self.of(value, most=float("inf"))

    def of(self, value: object, inside: tuple[int, ...] = (), most: float = _MOST_PARTS) -> object:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, _FUNCTIONS) and id(value) not in inside:
            return self._function(value, partial(self.of, inside=(*inside, id(value))))
        seen = self._memory.seen.get(id(value))
        if seen is None or not seen.users:
            now = self._read(value, most)
            if seen is None or now != seen.latest:
                seen = self._memory.seen[id(value)] = _Seen(value, now, now)
        self._used.append((seen, most))
        return seen.description

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever changes meanwhile in the values that were described is the call's own doing."""
        for seen, _ in self._used:
            seen.users += 1
        try:
            yield
        finally:
            for seen, most in self._used:
                seen.users -= 1
                if not seen.users:
                    seen.latest = self._read(seen.value, most)

    def _read(self, value: object, most: float) -> object:
        self._parts_left = most
        try:
            return self._value(value, (), foreign=False)
        except (_TooLarge, RecursionError):
            return {"<unread>": secrets.token_hex(8)}

    def _value(self, value: Any, inside: tuple[int, ...], foreign: bool) -> object:
        """As JSON data. It is `foreign` if it is part of a library's object."""
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _TooLarge
        if value is None or isinstance(value, str | int | float):
            return value
        kind, part = type(value), partial(self._value, inside=(*inside, id(value)), foreign=foreign)
        if isinstance(value, _BY_TEXT):
            return {f"<{kind.__name__}>": getattr(value, "__qualname__", None) or repr(value)}
        if isinstance(value, bytes | bytearray):
            return {"<bytes>": hashlib.sha256(value).hexdigest()}
        if id(value) in inside:
            return {"<cycle>": inside.index(id(value))}
        if kind in (list, tuple):
            return [part(each) for each in tuple(value)]
        if kind is dict and all(type(key) is str for key in tuple(value)):
            return {key: part(each) for key, each in tuple(value.items())}
        if kind in (dict, set, frozenset):
            members = tuple(value.items() if kind is dict else value)
            return {"<set>": sorted(canonical(part(each)) for each in members)}
        if kind is CodeType:
            return part([value.co_code, value.co_names, value.co_consts])
        if isinstance(value, _FUNCTIONS):
            return self._function(value, part)
        if _package(kind) == "loopwarden" and (known := _of_our_own(value)):
            return known
        return self._object(value, (*inside, id(value)), foreign)

    def _object(self, value: Any, inside: tuple[int, ...], foreign: bool) -> object:
        """By what pickle would keep of it. A library's object with a handle in it is a handle as a whole."""
        kind = type(value)
        try:
            reduced: tuple[Any, ...] = value.__reduce_ex__(4)
            arguments, state, items, pairs = (*reduced, None, None, None)[1:5]
            contents = [arguments, state, list(items or ()), list(pairs or ())]
            if not any(contents[1:]) and arguments in ((), (kind,)):
                raise TypeError("it has nothing but its identity")
            library = foreign or _package(kind) != self._around.package
            return {f"<{kind.__name__}>": self._value(contents, inside, library)}
        except Exception as error:
            if foreign or isinstance(error, _TooLarge):
                raise
        unnamed = self._memory.handles.setdefault(id(value), (value, secrets.token_hex(8)))[1]
        return {"<handle>": self.name(value) or unnamed}

    def _function(self, function: Any, part: Callable[[object], object]) -> object:
        if name := _import_path(function) or self.name(function):
            return {"<function>": name}
        if isinstance(function, Tool):
            return [function.name, part(function.handler)]
        if isinstance(function, partial):
            keywords = {name: part(each) for name, each in function.keywords.items()}
            return [part(function.func), *map(part, function.args), keywords]
        if isinstance(function, FunctionType):
            bound = _closure(function) | (function.__kwdefaults__ or {})
            code = [function.__qualname__, part(function.__code__), *map(part, function.__defaults__ or ())]
            return [*code, {name: part(each) for name, each in bound.items()}]
        return [part(getattr(function, "__func__", function.__qualname__)), part(function.__self__)]


def innermost(function: Any) -> tuple[Any, dict[str, Any]]:
    """The plain function behind a callable, and by name all that is bound to it."""
    found: dict[str, Any] = {}
    while callable(function) and not isinstance(function, FunctionType | BuiltinMethodType | type):
        if isinstance(function, partial):
            found |= {f"<{place}>": each for place, each in enumerate(function.args)} | function.keywords
            function = function.func
        elif isinstance(function, MethodType):
            function, found["self"] = function.__func__, function.__self__
        else:
            function, found["self"] = inspect.getattr_static(function, "__call__"), function
            break
    if isinstance(function, FunctionType) and (wrapped := getattr(function, "__wrapped__", None)):
        function, more = innermost(wrapped)
        return function, found | more
    return function, found | (_closure(function) if isinstance(function, FunctionType) else {})


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    return values


def _import_path(function: object) -> str | None:
    source = function.handler if isinstance(function, Tool) else function
    module, path = getattr(source, "__module__", None) or "", getattr(source, "__qualname__", "")
    found = functools.reduce(
        lambda at, name: getattr(at, name, None), path.split("."), sys.modules.get(module)
    )
    return f"{module}.{path}" if found is function else None


def _of_our_own(value: Any) -> Mapping[str, str] | None:
    """A model is known by its name. A run's own objects stand for the run, which the key names already."""
    if hasattr(value, "rates") and hasattr(value, "name"):
        return {"<model>": value.name}
    kind = type(value).__name__
    return {f"<{kind}>": ""} if kind in ("Context", "Controller", "ToolContext", "Turn") else None


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]
