"""Exact amounts, counts and durations, read from numbers or from text as people type it."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timedelta
from decimal import ROUND_HALF_EVEN, Context, Decimal, InvalidOperation, getcontext, setcontext
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from loopwarden.errors import UsageError

Amount = Decimal | int | float | str
Unlimited = Literal["unlimited"]
ZERO = Decimal(0)
MONEY = Context(prec=28, rounding=ROUND_HALF_EVEN)
"""Our arithmetic has its own context, since any code in the process can change the ambient one."""

P = ParamSpec("P")
T = TypeVar("T")

# Far above any real use, and small enough that sums stay within Decimal's 28 digits.
_LARGEST = Decimal(10**15)
_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)"
_SECONDS = {"ms": Decimal("0.001")} | {
    name: Decimal(size)
    for size, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def exactly(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function that does arithmetic on Decimals in the `MONEY` context. It must call no user's code."""

    @wraps(function)
    def in_context(*args: P.args, **kwargs: P.kwargs) -> T:
        ambient = getcontext()
        setcontext(MONEY)
        try:
            return function(*args, **kwargs)
        finally:
            setcontext(ambient)

    return in_context


def exact(value: Amount, what: str = "an amount", *, signed: bool = False) -> Decimal:
    """`value` as a finite Decimal. A float counts as the decimal that it prints as."""
    if isinstance(value, Decimal):
        number = value
    else:
        try:
            number = Decimal(str(value))
        except (InvalidOperation, ValueError):
            raise UsageError(f"{what} must be a number, not {_shown(value)}") from None
    if not number.is_finite():
        raise UsageError(f"{what} must be finite, not {value}")
    if number < 0 and not signed:
        raise UsageError(f"{what} cannot be negative, but is {value}")
    if number.copy_abs() > _LARGEST:
        raise UsageError(f"{what} is too large: the limit is {_LARGEST:,}")
    return number


def dollars(value: Amount, what: str = "an amount", *, signed: bool = False) -> Decimal:
    """Read `5`, `$5`, `5.00 USD` or `1,500.00`. A comma that could be a decimal mark is refused."""
    if not isinstance(value, str):
        return exact(value, what, signed=signed)
    text = re.sub(r"^(?:us\$|usd|\$)\s*|\s*(?:usd|dollars?|\$)$", "", value.strip().lower())
    if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,}", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise UsageError(
            f"{what} {_shown(value)} is ambiguous, since a comma can mark thousands or decimals: "
            f"write {text.replace(',', '')} or {text.replace(',', '.')}"
        )
    elif re.fullmatch(r"\d{1,15},\d{1,15}", text):
        raise UsageError(f"{what} {_shown(value)} needs a decimal point: write {text.replace(',', '.')}")
    if not re.fullmatch(rf"[-+]?{_NUMBER}(?:e[-+]?\d{{1,3}})?", text):
        raise UsageError(f"{what} must be a number of US dollars, such as 5 or $0.50, not {_shown(value)}")
    return exact(text, what, signed=signed)


@exactly
def count(value: Amount, what: str = "a count") -> int:
    """Read a whole number: `50000`, `50_000`, `50,000`, `50k` or `1.5m`."""
    scale = 1
    if isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
            text = re.sub("[, ]", "", text)
        if re.fullmatch(r"\d{1,3}\.\d{3}", text):
            raise UsageError(f"{what} {_shown(value)} is ambiguous: write the whole number with no point")
        match = re.fullmatch(rf"([-+]?{_NUMBER}(?:e\+?\d\d?)?)\s*([km]?)", text)
        if not match:
            raise UsageError(f"{what} must be a whole number, such as 200 or 50k, not {_shown(value)}")
        value, scale = match[1], {"": 1, "k": 1000, "m": 1_000_000}[match[2]]
    number = exact(value, what) * scale
    if number != number.to_integral_value():
        raise UsageError(f"{what} must be a whole number, not {number}")
    return int(number)


@exactly
def seconds(value: Amount | timedelta, what: str = "a duration") -> float:
    """Read a duration: a number of seconds, a timedelta, `90s`, `2 hours` or `1h30m`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, str) or re.fullmatch(rf"\s*[-+]?{_NUMBER}\s*", value):
        return float(exact(value, what))
    text = value.strip().lower()
    part = rf"({_NUMBER})\s*([a-z]+)\s*"
    parts = re.findall(part, text) if len(text) < 100 and re.fullmatch(f"(?:{part})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise UsageError(f"{what} must be a duration, such as 90s, 10m or 1h30m, not {_shown(value)}")
    return float(sum(exact(number, what) * _SECONDS[unit] for number, unit in parts))


def is_unlimited(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "unlimited"


def limit(parse: Callable[[Any, str], T]) -> Callable[[Any, str], T | Unlimited | None]:
    """The reader of a limit. A zero that was computed by mistake must not lift it, so that takes a word."""

    def read(value: Any, what: str) -> T | Unlimited | None:
        if value is None or is_unlimited(value):
            return None if value is None else "unlimited"
        if re.match(r"\W*-", str(value).strip()) or not (number := parse(value, what)):
            raise UsageError(f"{what} must be more than zero, not {value}; for no limit, say unlimited")
        return number

    return read


def finite(value: T | Unlimited | None) -> T | None:
    """A limit that has been read, or None if there is none."""
    return None if is_unlimited(value) else value  # type: ignore[return-value]


@exactly
def show_dollars(amount: Decimal) -> str:
    """`$1.50`, with up to six decimals where cents would hide the amount."""
    whole, _, fraction = f"{amount:,.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def show_seconds(duration: float) -> str:
    """`0.5s`, `90s` as `1m30s`, `86400s` as `1d`."""
    if duration < 60:
        return f"{round(duration, 2):g}s"
    rest, text = round(duration), ""
    for unit in "dhms":
        whole, rest = divmod(rest, int(_SECONDS[unit]))
        text += f"{whole}{unit}" if whole else ""
    return text


def _shown(value: object) -> str:
    return repr(value)[:60]
