"""What the program has around a callback, and which of that a function looks at."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

_NO_EFFECT = ("EXTENDED_ARG", "NOP", "COPY")
_MAKERS = ("__init__", "__post_init__")
_SEE_ALL = frozenset({"super", "locals", "vars", "eval"})


class Surroundings:
    """The lasting names of what a callback can reach: its module's variables, its closure and its `self`.

    A name that the program's functions assign to, such as `self.job`, does not last, and is left out.
    """

    def __init__(self, function: Callable[..., Any] | None, context: object) -> None:
        inner, found = innermost(function)
        self._package = package_of(inner)
        assigned: set[str] = set()
        named: dict[int, tuple[str, object]] = {id(context): ("<context>", context)}
        # The nearest name wins. The variables of helper functions and the attributes of objects come last.
        variables = deque([("<callback>", inner), *found.items(), *list(_globals(inner).items())])
        while variables:
            name, value = variables.popleft()
            if id(value) in named:
                continue
            named[id(value)] = name, value
            if type(value) is FunctionType and self.is_the_programs(value):
                assigned |= _assigned(value.__code__)
                variables += ((f"{name}:{part}", each) for part, each in closure(value).items())
            elif self.is_the_programs(type(value)):
                assigned.update(*(_assigned(method.__code__) for method in _methods(type(value))))
                if "." not in name:
                    attributes = list(getattr(value, "__dict__", {}).items())
                    variables += ((f"{name}.{part}", each) for part, each in attributes)
        self.names = {key: each for key, each in named.items() if _last_part(each[0]) not in assigned}

    def is_the_programs(self, thing: object) -> bool:
        """Whether this class or function is the user's, and not a library's."""
        return package_of(thing) == self._package or not _is_installed(package_of(thing))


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
    return function, found | (closure(function) if isinstance(function, FunctionType) else {})


def closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    return values


def attributes_read(function: object, variable: str | None, value: object) -> list[str] | None:
    """Which attributes of `value` the function reads through this variable, or else its first parameter.

    The methods that it calls are followed. None means that it may read any, as when it passes the value on.
    """
    read: set[str] = set()
    followed: set[str] = set()
    to_follow = [(function, variable)]
    while to_follow:
        function, variable = to_follow.pop()
        if type(function) is not FunctionType or not (variable or function.__code__.co_argcount):
            return None
        if (used := _used(function.__code__, variable or function.__code__.co_varnames[0])) is None:
            return None
        for name in used - followed:
            followed.add(name)
            found = inspect.getattr_static(type(value), name, None)
            if isinstance(found, property) or (
                callable(found) and name not in getattr(value, "__dict__", ())
            ):
                to_follow.append((found.fget if isinstance(found, property) else found, None))
            elif hasattr(found, "__get__") and not isinstance(found, MemberDescriptorType):
                return None
            else:
                read.add(name)
    return sorted(read)


def inner_code(code: CodeType) -> Iterator[CodeType]:
    """That of the functions which are defined inside it."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from inner_code(constant)


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


@lru_cache(maxsize=1024)
def _used(code: CodeType, variable: str) -> frozenset[str] | None:
    used = set()
    for each in (code, *(inner for inner in inner_code(code) if variable in inner.co_freevars)):
        if not _SEE_ALL.isdisjoint(each.co_names):
            return None
        steps = (step for step in dis.get_instructions(each) if step.opname not in _NO_EFFECT)
        for step, following in itertools.pairwise(steps):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # 3.13 joins two loads
            if ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and variable in names:
                if variable in names[:-1] or following.opname not in (
                    "LOAD_ATTR",
                    "LOAD_METHOD",
                    "STORE_ATTR",
                ):
                    return None
                used |= set() if following.opname == "STORE_ATTR" else {following.argval}
    return frozenset(used)


@lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    """The attributes, as `.name`, and the variables outside itself that it assigns to after making them."""
    names = set()
    for each in (each for each in (code, *inner_code(code)) if each.co_name not in _MAKERS):
        for step in dis.get_instructions(each):
            if step.opname == "STORE_ATTR":
                names.add(f".{step.argval}")
            elif step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_DEREF" and step.argval in each.co_freevars
            ):
                names.add(step.argval)
    return frozenset(names)


def _methods(kind: type) -> Iterator[FunctionType]:
    for base in kind.__mro__:
        for member in list(vars(base).values()):
            if type(member) is FunctionType:
                yield inspect.unwrap(member) if type(inspect.unwrap(member)) is FunctionType else member


def _globals(function: object) -> dict[str, Any]:
    return function.__globals__ if isinstance(function, FunctionType) else {}


def _last_part(name: str) -> str:
    name = name.rpartition(":")[2]
    return name[name.rindex(".") :] if "." in name else name


@cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    known = package == "loopwarden" or package in sys.stdlib_module_names
    return known or "-packages" in file or file.startswith(sysconfig.get_path("purelib"))
