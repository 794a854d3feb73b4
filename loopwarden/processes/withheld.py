"""Reading from a failed check's output what it lacked, and which flag would give it that."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_MOST = 3
_PATH = re.compile(r"""(?<![\w/.~-])[\w.~-]*(?:/[\w.@+~-]+)+|(?<![\w/.-])[\w-]*\.[\w.-]*\w""")
_NOT_FOUND = re.compile(
    r"no such file|not found|ENOENT|(does not|doesn't) exist|missing"
    r"|(can't|cannot|could not|failed to) (open|find|read)",
    re.I,
)
_NOT_SET = re.compile(
    r"KeyError|unbound variable|(not|n't|must be|please) (set|defined|present|found)|unset|undefined|missing"
    r"|required",
    re.I,
)
_REFUSED = re.compile(r"connection refused|ECONNREFUSED|(could not|couldn't|can't|failed to) connect", re.I)
_NO_NETWORK = re.compile(
    r"failure in name resolution|could not resolve host|network is unreachable|EAI_AGAIN|UnknownHost"
    r"|network (connectivity is|was) disabled|offline mode|--offline",
    re.I,
)
_NO_GPU = re.compile(r"CUDA|GPU|NVIDIA|ROCm", re.I)
_HARMLESS = re.compile(r"warn|skip|ignor|optional|falling back|using (the )?default", re.I)
_LISTENING = "0A"


class Lack(NamedTuple):
    text: str
    """What is withheld, and the flag that gives it."""
    is_named: bool
    """The command failed on this very thing, and the user has it. Otherwise it is only a likely cause."""


def paths(output: str, project: Path, is_withheld: Callable[[Path], bool]) -> Iterator[Lack]:
    lines = _complaints(output, _NOT_FOUND)
    named = (os.path.expanduser(name) for line in lines for name in _PATH.findall(line))
    found = dict.fromkeys(Path(os.path.normpath(project / name.rstrip("."))) for name in named)
    for path in list(filter(is_withheld, found))[:_MOST]:
        yield Lack(
            f"the sandbox hides {path}; to show it, add --read {shlex.quote(str(path))}", is_named=True
        )


def variables(command: str, output: str, withheld: Collection[str]) -> Iterator[Lack]:
    complaints = " ".join(_complaints(output, _NOT_SET))
    used = re.findall(r"\$\{?(\w+)\b(?!:?[-=])", command)  # but not one with a default
    named = [*used, *re.findall(r"\b[A-Z][A-Z\d_]{2,}\b", complaints)]
    for name in [name for name in dict.fromkeys(named) if name in withheld][:_MOST]:
        yield Lack(f"commands do not get the variable {name}; to pass it, add --env {name}", is_named=True)


def network(command: str, output: str, allowed: Collection[int]) -> Iterator[Lack]:
    if _NO_NETWORK.search(output):
        yield Lack("the sandbox has no network; to open it, add --allow-network", is_named=False)
    if refusals := _complaints(output, _REFUSED):
        numbers = {int(each) for each in re.findall(r"\b\d{4,5}\b", " ".join([command, *refusals]))}
        for port in sorted(numbers & _listening() - set(allowed))[:_MOST]:
            yield Lack(
                f"the sandbox hides the service on port {port}; to reach it, add --allow-port {port}",
                is_named=True,
            )
        if not numbers & (_listening() | set(allowed)):
            yield Lack(
                "the sandbox hides this machine's services; to reach one, add --allow-port with its port",
                is_named=False,
            )


def gpus(output: str, devices: Collection[str]) -> Iterator[Lack]:
    if devices and (_NO_GPU.search(output) or any(device in output for device in devices)):
        yield Lack(f"the sandbox hides {', '.join(devices)}; to use a GPU, add --gpu", is_named=False)


def _complaints(output: str, sign: re.Pattern[str]) -> list[str]:
    lines = (line[:1000] for line in output.splitlines())
    return [line for line in lines if sign.search(line) and not _HARMLESS.search(line)][:50]


def _listening() -> set[int]:
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            rows = map(str.split, Path(table).read_text().splitlines()[1:])
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
    return ports
