"""Loading a user's Python file, and the tools that it defines."""

from __future__ import annotations

import os
import sys
import types
import zlib
from collections.abc import Iterable
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.tools.declare import Tool

_FOLDERS: set[Path] = set()
"""Those from which files have been loaded."""


def load_module(path: str | os.PathLike[str]) -> types.ModuleType:
    """Run a user's Python file as a module that can import its neighbours."""
    file = Path(path).expanduser().resolve()
    module = types.ModuleType(f"_loopwarden_{zlib.crc32(bytes(file)):x}")
    module.__file__ = str(file)
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        code = compile(source, file, "exec", dont_inherit=True)
        _check_neighbours(file, code.co_names)
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    return module


def _check_neighbours(file: Path, names: Iterable[str]) -> None:
    """Python has one module of each name, so a second folder's would quietly be the first one's."""
    others = _FOLDERS - {file.parent}
    _FOLDERS.add(file.parent)
    for name in names:
        loaded, own = getattr(sys.modules.get(name), "__file__", None), file.with_name(f"{name}.py")
        if loaded and Path(loaded).parent in others and own != file and own.is_file():
            raise ImportError(
                f"its neighbour {own.name} has the same name as {loaded}, and Python can import only one; "
                "rename one"
            )


def load_tools(path: str | os.PathLike[str]) -> list[Tool]:
    """The tools that a Python file defines."""
    tools = dict.fromkeys(value for value in vars(load_module(path)).values() if isinstance(value, Tool))
    if not tools:
        raise UsageError(f"{path} defines no tools; mark its functions with @tool")
    return list(tools)
