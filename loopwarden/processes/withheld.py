"""Reading from a failed check's output what it lacked, and which flag would give it that."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

_MOST = 3
_PATH = re.compile(r"""(?<![\w/.~-])[\w.~-]*(?:/[\w.@+~-]+)+|(?<![\w/.-])[\w-]*\.[\w.-]*\w""")
_NOT_FOUND = re.compile(
    r"no such file|not found|ENOENT|(does not|doesn't) exist|missing"
    r"|(can't|cannot|could not|failed to) (open|find|read)",
    re.I,
)
_NOT_SET = re.compile(
    r"KeyError|unbound|(not|n't|must be|un) ?(set|defined|present)|missing|required|env", re.I
)
_REFUSED = re.compile(r"connection refused|ECONNREFUSED|(could not|couldn't|can't|failed to) connect", re.I)
_NO_NETWORK = re.compile(
    r"failure in name resolution|could not resolve host|network is unreachable|EAI_AGAIN|UnknownHost"
    r"|network (connectivity is|was) disabled|offline mode|--offline",
    re.I,
)
_NO_GPU = re.compile(r"CUDA|GPU|NVIDIA|ROCm", re.I)
_LISTENING = "0A"


def paths(output: str, project: Path, is_withheld: Callable[[Path], bool]) -> Iterator[str]:
    lines = [line[:1000] for line in output.splitlines() if _NOT_FOUND.search(line)][:50]
    named = (os.path.expanduser(name) for line in lines for name in _PATH.findall(line))
    found = dict.fromkeys(Path(os.path.normpath(project / name.rstrip("."))) for name in named)
    for path in list(filter(is_withheld, found))[:_MOST]:
        yield f"the sandbox hides {path}; to show it, add --read {shlex.quote(str(path))}"


def variables(command: str, output: str, withheld: Collection[str]) -> Iterator[str]:
    complaints = " ".join(line for line in output.splitlines() if _NOT_SET.search(line))
    named = [*re.findall(r"\$\{?(\w+)", command), *re.findall(r"\b[A-Z][A-Z\d_]{2,}\b", complaints)]
    for name in [name for name in dict.fromkeys(named) if name in withheld][:_MOST]:
        yield f"commands do not get the variable {name}; to pass it, add --env {name}"


def network(command: str, output: str, allowed: Collection[int]) -> Iterator[str]:
    if _NO_NETWORK.search(output):
        yield "the sandbox has no network; to open it, add --allow-network"
    if _REFUSED.search(output):
        numbers = {int(each) for each in re.findall(r"\b\d{2,5}\b", f"{command} {output}")}
        for port in sorted(numbers & _listening() - set(allowed))[:_MOST]:
            yield f"the sandbox hides the service on port {port}; to reach it, add --allow-port {port}"
        if not numbers & (_listening() | set(allowed)):
            yield "the sandbox hides this machine's services; to reach one, add --allow-port with its port"


def gpus(output: str, devices: Collection[str]) -> Iterator[str]:
    if devices and (_NO_GPU.search(output) or any(device in output for device in devices)):
        yield f"the sandbox hides {', '.join(devices)}; to use a GPU, add --gpu"


def _listening() -> set[int]:
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            rows = map(str.split, Path(table).read_text().splitlines()[1:])
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
    return ports
