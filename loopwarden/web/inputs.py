"""What a request may say. Anything else is refused before any work."""

from __future__ import annotations

import json
import re
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from loopwarden.errors import UsageError
from loopwarden.text import brief
from loopwarden.web.service import Mode

LONGEST_MESSAGE = 100_000
LARGEST_BODY = 2_000_000  # JSON can take 12 bytes to spell one character


class Body(BaseModel):
    # A misspelt budget must not mean none.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class NewRun(Body):
    message: str
    mode: Mode = "demo"
    budget: str | float | None = None

    @field_validator("message")
    @classmethod
    def _fits(cls, message: str) -> str:
        if not message.strip() or len(message) > LONGEST_MESSAGE:
            raise ValueError(f"the goal must be some text, of at most {LONGEST_MESSAGE:,} characters")
        return message


class Submission(NewRun):
    run_id: str | None = None
    """Chosen by the caller, so that a start whose reply was lost can be sent again."""


class Continuation(Body):
    say: str | None = None
    budget: str | float | None = None
    run_id: str | None = None


class Words(Body):
    text: str


class Denial(Body):
    question: str | None = None
    """The key of the question that was read, so that the answer cannot land on a later one."""


class Approval(Denial):
    budget: str | float | None = None


B = TypeVar("B", bound=Body)


async def read(request: Request, kind: type[B], *, optional: bool = False) -> B:
    body = await _bounded(request)
    if optional and not body:
        return kind()
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with Content-Type: application/json")
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise UsageError("the body must be a JSON object")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        name = brief(str(next(iter(first["loc"]), "the body")))
        ours = first.get("ctx", {}).get("error")
        raise UsageError(str(ours or f"{name}: {first['msg']}")) from None


def number(request: Request, name: str, default: int, *, most: int = 2**31 - 1) -> int:
    text = request.query_params.get(name, str(default))
    if not re.fullmatch("[0-9]{1,10}", text) or int(text) > most:
        raise UsageError(f"{name} must be a whole number from 0 to {most:,}, not {text!r:.40}")
    return int(text)


async def _bounded(request: Request) -> bytearray:
    too_large = HTTPException(413, f"a body has at most {LARGEST_BODY:,} bytes")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_BODY:
                raise too_large
    except ClientDisconnect:
        raise UsageError("the body was cut off") from None
    return body
