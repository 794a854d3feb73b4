"""Classing a provider's error, by its body as well as its status."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from loopwarden.amounts import seconds
from loopwarden.models.base import Fault
from loopwarden.models.formats.wire import dig

_NO_CREDIT = re.compile(
    "insufficient[_ ](quota|balance|credit|funds)|enforced_spend_limit_reached|credit balance|billing_error"
    "|billing_hard_limit|specified (workspace )?api usage limit|key limit exceeded|credits are depleted"
    # Gateways with budgets of their own. A budget of tokens is another matter.
    "|(?<!thinking.)(?<!token.)(?<!reasoning.)budget[_ ](limit )?(has been |is )?(exceeded|exhausted|reached)"
    "|exceeded[_ ]?budget|(over|crossed) budget|spend(ing)?[_ ](limit|cap)|usage limit exceeded|out of credit"
)
_OVERFLOW = re.compile(
    "prompt is too long|context[_ ]length[_ ]exceeded|exceeds? (the )?context (window|limit)"
    "|available context size|exceed_context_size|maximum (context|model|prompt) length|request_too_large"
    "|input token count|input is too long|model's context length|reduce the length of the messages"
    "|prompt too long|max context length|longer than the context length|length of all messages is too long"
)
_NO_MODEL = re.compile(
    "model_not_found|model_decommissioned|deploymentnotfound|(unknown|invalid|no such|not a valid) model"
    r"|\bmodel\b.{0,80}(not found|not exist|decommissioned|retired|been deprecated|no longer)"
    "|'message': 'model: |no endpoints found for"
)
_BAD_KEY = re.compile(
    "invalid.api.key|api.key.(not valid|invalid|expired)|incorrect api key|authentication_error"
    "|organization has been disabled"
)
_TRY_AGAIN = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?(?:ms|[smh][a-z]*) ?)+)")
_OVERLOADED = re.compile("overloaded|slow[_ ]down|at capacity")
# The status that an error inside a 200 would have had, where it gives no number. The first match counts.
_IMPLIED = {
    429: re.compile("rate[_ ]limit|too[_ ]many[_ ]requests"),
    529: _OVERLOADED,
    400: re.compile("invalid_request|invalid_prompt|invalid_api_key|authentication|permission|not_found"),
}


def classify(status: int, error: Any, headers: Mapping[str, str]) -> Fault:
    """The class of a failed response. `error` is its body, parsed where it is JSON."""
    if bad_generation(error):
        return Fault.TRANSIENT
    text, status = _text(error), _meant(status, error)
    if status == 402:  # OpenRouter's comes with a delay when the money is only held by calls in flight
        return Fault.NO_CREDIT if retry_after(headers) is None else Fault.TRANSIENT
    if _NO_CREDIT.search(text):
        return Fault.NO_CREDIT
    if status == 413 or (status != 429 and _OVERFLOW.search(text)):  # a rate limit can count tokens too
        return Fault.OVERFLOW
    if "image input is not supported" in text:  # llama.cpp gives that a 500
        return Fault.FATAL
    passing = status in (408, 409, 425, 429) or (status >= 500 and status != 501)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passing)
    return Fault.TRANSIENT if retry else Fault.FATAL


def throttled(status: int, error: Any) -> bool:
    """Whether a passing error is a rate limit or an overload. OpenAI and Google give an overload a 503."""
    status = _meant(status, error)
    return status in (429, 529) or (status == 503 and bool(_OVERLOADED.search(_text(error))))


def bad_generation(error: Any) -> bool:
    """Whether the model did its work, and the provider could not read the tool call that it wrote."""
    return dig(_inner(error), "code") in ("tool_use_failed", "output_parse_failed")


def cure(status: int, error: Any, key_variable: str, settings: Mapping[str, str]) -> str | None:
    """What a person can do about a fatal error. `settings` gives that for a pattern of each field we sent."""
    text, status = _text(error), _meant(status, error)
    if status == 401 or _BAD_KEY.search(text):
        return f"check {key_variable}"
    words = explain(error)[:8000].lower()
    if named := next((advice for pattern, advice in settings.items() if re.search(pattern, words)), None):
        return named
    if "anthropic-workspace-id" in words:
        return "name the workspace with --header 'anthropic-workspace-id: ID'"
    if _NO_MODEL.search(text):
        return "the model is retired, misspelt or closed to this key: name another with --model"
    if status == 403:
        return f"check what the key in {key_variable} is allowed to use"
    return "check --model and --base-url" if status in (404, 405, 410) else None


def is_free(status: int, error: Any) -> bool:
    """Whether a failure that came before any output was not billed. `error` is its parsed body.

    An error in JSON is the provider's own. A page of text or a timeout comes from a proxy in front of it,
    and the model may have gone on behind that.
    """
    if bad_generation(error):
        return False
    if 300 <= status < 500 or status in (503, 529):
        return True
    return isinstance(error, dict | list) and _meant(status, error) not in (504, 524)


def delay_in(error: Any) -> float | None:
    """The seconds to wait that an error's own words ask for, as in "Please try again in 14s"."""
    if match := _TRY_AGAIN.search(explain(error)[:8000].lower()):
        with suppress(ValueError):
            return seconds(match[1])
    return None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait that the provider asks for, given as milliseconds, seconds or a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            delay = float(headers.get(name, "")) / per_second
            if math.isfinite(delay) and delay >= 0:
                return delay
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def parse(body: bytes) -> Any:
    """An error's body as JSON, or failing that as text."""
    text = body.decode(errors="replace").strip()
    try:
        return json.loads(text.removeprefix("data:"))  # MiMo's can come as an event
    except (ValueError, RecursionError):
        return re.sub(r"<[^<>]{1,200}>", " ", text) if text.startswith("<") else text


def explain(error: Any) -> str:
    """The provider's own words."""
    inner = _inner(error)
    # MiMo explains in `param`, and OpenRouter passes on its upstream's words in `metadata.raw`.
    parts = [
        dig(inner, "message") or dig(inner, "detail"),
        dig(inner, "param"),
        dig(inner, "metadata", "raw"),
    ]
    return ": ".join(str(part) for part in parts if part) or str(inner)


def _text(error: Any) -> str:
    return str(error)[:8000].lower()


def _meant(status: int, error: Any) -> int:
    if not 200 <= status < 300:
        return status
    code = str(dig(_inner(error), "code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    return next((implied for implied, words in _IMPLIED.items() if words.search(_text(error))), 500)


def _inner(error: Any) -> Any:
    if isinstance(error, list) and error:  # Gemini wraps its error in a list
        error = error[0]
    return dig(error, "error") or error
