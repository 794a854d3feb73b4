"""Blanking secrets, so that the rest can be stored and shown."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from loopwarden.errors import UsageError

T = TypeVar("T")

MASK = "[hidden]"
VARIABLE = re.compile(r"\$\{(\w+)\}")
"""How a secret is named rather than given."""

SHORTEST_KEY = 12  # a placeholder key such as "none" would blank ordinary words
_SECRET_NAME = r"[\w-]*(?:key|token|secret|passw|auth|credential|cookie)[\w-]*"
_SECRET_VARIABLE = re.compile("(KEY|TOKEN|SECRET|PASSWORD)$")
# In each pattern, the one group is the secret.
_IN_URL = [
    re.compile(r"://([^/?#]+)@"),
    re.compile(r"[?&#](?:[^=&#]*=)?([^&#]+)"),
    re.compile(r"(?<![:/])/([\w=%+~-]{20,})(?=[/?#]|$)"),  # some hosts put the key in the path
]
_NAMED = [re.compile(rf"^{_SECRET_NAME}\s*[=:]\s*(.+)", re.IGNORECASE | re.DOTALL)]
_WHOLE = [re.compile("(.+)", re.DOTALL)]


def keys_in(variables: Iterable[str]) -> list[str]:
    """The secrets that these environment variables hold."""
    values = (os.environ.get(name, "").strip() for name in variables)
    return [value for value in values if len(value) >= SHORTEST_KEY]


def with_variables(text: str, who: str) -> str:
    """`text` with each `${NAME}` read from the environment. An error says `who` needs it."""
    try:
        return VARIABLE.sub(lambda match: os.environ[match[1]], text)
    except KeyError as error:
        raise UsageError(f"{who} needs the variable {error.args[0]}") from None


def blanked(value: T, secrets: Sequence[str], mask: str = "[API key]", inside: tuple[int, ...] = ()) -> T:
    """Text, or JSON data, without these secrets."""
    clean: Any = value
    if type(value) is str:
        for secret in secrets:
            clean = clean.replace(secret, mask)
    elif type(value) in (dict, list, tuple) and id(value) not in inside:
        inner = partial(blanked, secrets=secrets, mask=mask, inside=(*inside, id(value)))
        is_dict = isinstance(clean, dict)
        clean = (
            {name: inner(part) for name, part in clean.items()} if is_dict else type(clean)(map(inner, clean))
        )
    return clean  # type: ignore[no-any-return]


def masked(line: str) -> str:
    """`line` with no credentials, query values, or values of flags and variables such as TOKEN."""
    return _split(line)[0]


def scheme_only(url: str) -> str:
    """A notification's URL, fit to store. Any part can be its secret, so only `${NAME}`s are kept."""
    scheme = re.match(r"(\w{1,20}://)?", url)[0]  # type: ignore[index]
    return url if re.fullmatch(rf"(?:{VARIABLE.pattern}|[/:@])+", url[len(scheme) :]) else scheme + MASK


def secrets_in(line: str) -> list[str]:
    """What `masked` leaves out."""
    return _split(line)[1]


def alike(one: str, other: str) -> bool:
    """Whether two lines are the same but for what is masked, which depends on the environment."""

    def covers(shown: str, word: str) -> bool:
        return bool(re.fullmatch(".+".join(map(re.escape, shown.split(MASK))), word, re.DOTALL))

    if MASK in one + other:
        with contextlib.suppress(ValueError):  # an open quote, or more words in one
            pairs = zip(shlex.split(one), shlex.split(other), strict=True)
            return all(covers(first, second) or covers(second, first) for first, second in pairs)
    return one == other


def joined(parts: list[str]) -> str:
    """`shlex.join`, with quotes only where splitting needs them."""
    return " ".join(part if re.fullmatch(r"""[^\s'"\\]+""", part) else shlex.quote(part) for part in parts)


def _split(line: str) -> tuple[str, list[str]]:
    found: list[str] = []

    def hide(match: re.Match[str]) -> str:
        secret = match[1]
        if secret in ("true", "false") or re.fullmatch(
            rf"(?:\w+[ :]|\$\{{\w+\}}:)?{VARIABLE.pattern}", secret
        ):
            return match[0]
        found.append(secret)
        return match.string[match.start() : match.start(1)] + MASK + match.string[match.end(1) : match.end()]

    try:
        parts = shlex.split(line)
    except ValueError:
        return MASK, [line]
    # The shell may have put a variable's value anywhere in the line. A key's path is no secret.
    values = keys_in(filter(_SECRET_VARIABLE.search, os.environ))
    expanded = [re.compile(f"({re.escape(value)})") for value in values if not os.path.exists(value)]
    for at, previous in enumerate(["", *parts[:-1]][: len(parts)]):
        after_flag = re.fullmatch(f"-{_SECRET_NAME}", previous, re.IGNORECASE) and parts[at][:1] != "-"
        usual = _NAMED + _IN_URL if "://" in parts[at] else _NAMED
        for pattern in _WHOLE if after_flag else usual + expanded:
            parts[at] = pattern.sub(hide, parts[at])
    return joined(parts) if found else line, found
