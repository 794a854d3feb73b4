"""What makes two calls the same call.

A recorded result may come back only for the call that made it. `job.send` is another call for each job,
and so is a closure or a `partial`, so a call is described by its function, its arguments and every value
that is bound to the function. There are four kinds of thing to describe:

- Data is described by its value. The same order, read from a database again, is the same order. What the
  tools themselves do to it does not count, or a tool that marks its order as sent would be another call.
- A plain function that was made outside the callback is described by its name. It is part of the program.
- An object that the program has a name for, such as the callback's own `self`, is described by that name
  and by the attributes that the function reads. Its other attributes are the program's bookkeeping.
- A handle, such as a connection, has no value that can be read. It is described by its name if the program
  has one for it. Otherwise it is the same only as itself, and so only while this process lasts.

When in doubt, two calls are different. That costs a question, where the opposite would skip a write.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from loopwarden.controller.replaying.surroundings import Surroundings, attributes_read, closure, package_of
from loopwarden.guards.calls import canonical
from loopwarden.tools import Tool

_MOST_PARTS = 20_000  # a bound value is read before and after every call, and pickle reads a large one faster
_BY_TEXT = (Decimal, timedelta, PurePath, UUID, Enum, complex, range, ModuleType, type)
_FUNCTIONS = (FunctionType, MethodType, BuiltinMethodType, partial, Tool)

Describe = Callable[[object], object]


class _TooLarge(Exception):
    pass


@dataclass(slots=True)
class _Seen:
    read: Callable[[], object]
    description: object
    """As it was when anything but a call last changed it."""
    latest: object
    users: int = 0


class CycleMemory:
    """The objects that a cycle's calls have met. It keeps them alive, so that no id is used again."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.seen: dict[tuple[str, int, str], _Seen] = {}
        self.handles: dict[int, tuple[object, str]] = {}
        self.named: dict[str, object] = {}


class Description:
    """Describes the parts of one call, as JSON data. Run the call inside `in_use`."""

    def __init__(self, memory: CycleMemory, surroundings: Callable[[], Surroundings], caller: str) -> None:
        self._memory, self._surroundings, self._caller = memory, surroundings, caller
        self._used: list[_Seen] = []
        self._parts_left = 0.0

    def name(self, value: object) -> str | None:
        """The program's name for it, unless that name has meant something else in this cycle."""
        name, _ = self._surroundings().names.get(id(value), (None, None))
        return name if name and self._memory.named.setdefault(name, value) is value else None

    def function_name(self, function: object) -> str | None:
        """The same for a plain function, or a tool that is made of one. Any other has values bound to it."""
        plain = function.handler if isinstance(function, Tool) else function
        return self.name(function) if type(plain) is FunctionType else None

    def of_argument(self, value: object) -> object:
        return self.of(value, most=math.inf)

    def of(self, value: object, inside: tuple[int, ...] = (), most: float = _MOST_PARTS) -> object:
        if value is None or isinstance(value, str | int | float):
            return _scalar(value)
        if isinstance(value, _FUNCTIONS) and id(value) not in inside:
            return self._function(value, partial(self.of, inside=(*inside, id(value))), self._attribute)
        return self._remembered((id(value), ""), partial(self._read, value, most))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever changes meanwhile in the values that were described is the call's own doing."""
        for seen in self._used:
            seen.users += 1
        try:
            yield
        finally:
            for seen in self._used:
                seen.users -= 1
                if not seen.users:
                    seen.latest = seen.read()

    def _attribute(self, owner: object, name: str) -> object:
        return self._remembered(
            (id(owner), name), lambda: self._read(getattr(owner, name, None), _MOST_PARTS)
        )

    def _remembered(self, key: tuple[int, str], read: Callable[[], object]) -> object:
        seen = self._memory.seen.get((self._caller, *key))
        if seen is None or not seen.users:
            now = read()
            if seen is None or now != seen.latest:
                seen = self._memory.seen[self._caller, *key] = _Seen(read, now, now)
        self._used.append(seen)
        return seen.description

    def _read(self, value: object, most: float) -> object:
        self._parts_left = most
        try:
            return self._value(value, (), foreign=False)
        except (_TooLarge, RecursionError):
            with contextlib.suppress(Exception):
                return {"<large>": hashlib.sha256(pickle.dumps(value)).hexdigest()}
            return self._handle(value)

    def _value(self, value: Any, inside: tuple[int, ...], foreign: bool) -> object:
        """It is `foreign` if it is part of a library's object. Equal values look the same after a restart."""
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _TooLarge
        if value is None or isinstance(value, str | int | float):
            return _scalar(value)
        kind, part = type(value), partial(self._value, inside=(*inside, id(value)), foreign=foreign)
        if isinstance(value, _BY_TEXT):
            return {f"<{kind.__name__}>": getattr(value, "__qualname__", None) or repr(value)}
        if isinstance(value, date | time):
            return {"<time>": value.isoformat()}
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
            return self._function(value, part, lambda owner, name: part(getattr(owner, name, None)))
        if package_of(kind) == "loopwarden" and (known := _of_our_own(value)):
            return known
        return self._object(value, (*inside, id(value)), foreign)

    def _object(self, value: object, inside: tuple[int, ...], foreign: bool) -> object:
        """A library's object with a handle in it is a handle as a whole."""
        try:
            library = foreign or not self._surroundings().is_the_programs(type(value))
            return {f"<{type(value).__name__}>": self._value(_contents(value), inside, library)}
        except Exception as error:
            if foreign or isinstance(error, _TooLarge):
                raise
        return self._handle(value)

    def _handle(self, value: object) -> object:
        unnamed = self._memory.handles.setdefault(id(value), (value, secrets.token_hex(8)))[1]
        return {"<handle>": self.name(value) or unnamed}

    def _function(self, function: Any, part: Describe, attribute: Callable[[object, str], object]) -> object:
        def bound(value: object, reader: object, variable: str | None = None) -> object:
            ours = self._surroundings().is_the_programs(type(value)) and self.name(value)
            if not ours or (read := attributes_read(reader, variable, value)) is None:
                return part(value)
            return {ours: {name: attribute(value, name) for name in read}}

        if name := _import_path(function) or self.function_name(function):
            return {"<function>": name}
        if isinstance(function, Tool):
            return [function.name, part(function.handler)]
        if isinstance(function, partial):
            keywords = {name: part(each) for name, each in function.keywords.items()}
            return [part(function.func), *map(part, function.args), keywords]
        if isinstance(function, FunctionType):
            captured = {name: bound(each, function, name) for name, each in closure(function).items()}
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            return [function.__qualname__, part(function.__code__), *map(part, defaults), captured]
        method = getattr(function, "__func__", function.__qualname__)
        return [part(method), bound(function.__self__, method)]


def _scalar(value: object) -> object:
    """10 in a field of floats is 10.0 after a restart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _contents(value: Any) -> object:
    """What pickle would keep of it. It raises an exception for a handle."""
    if hasattr(type(value), "__pydantic_private__"):  # whose pickle also tells which fields were given
        return dict(value) | (value.__pydantic_private__ or {})
    reduced: tuple[Any, ...] = value.__reduce_ex__(4)
    arguments, state, items, pairs = (*reduced, None, None, None)[1:5]
    contents = [arguments, state, list(items or ()), list(pairs or ())]
    if not any(contents[1:]) and arguments in ((), (type(value),)):
        raise TypeError("it has nothing but its identity")
    return contents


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
