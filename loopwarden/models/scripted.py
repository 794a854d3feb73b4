"""Models that call no provider."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from loopwarden.amounts import ZERO, Amount, dollars
from loopwarden.errors import UsageError
from loopwarden.journal import Home, open_store
from loopwarden.journal.codec import decode, plain
from loopwarden.journal.events import Replied
from loopwarden.messages import Message, ToolCall, Usage
from loopwarden.models.base import Fault, ModelError, Rates, Reply, Request
from loopwarden.models.pricing.prices import Price

Call = tuple[str, Mapping[str, Any]]
Line = str | Mapping[str, Any] | Call | list[Call] | Reply | Exception


class ScriptedModel:
    """Gives the next item of any iterable at each step.

    An item is a final answer, a `(tool, arguments)` pair, a list of pairs, a whole Reply, an
    exception to raise, or a function from the Request to one of these. Tokens are estimated at
    four bytes each, and are free unless given a `price` in dollars per million, as `(in, out)`
    or a Price. For a call with `output=`, an item can also be a dict or a pydantic object.
    """

    name = "scripted"

    def __init__(
        self,
        script: Iterable[Line | Callable[[Request], Line]],
        *,
        price: Price | tuple[Amount, Amount] | None = None,
        context_window: int | None = None,
    ) -> None:
        self._script = iter([script] if isinstance(script, str) else script)
        self._price = price if isinstance(price, Price) else Price(*map(dollars, price or (ZERO, ZERO)))
        self._rates = self._price.rates()
        self._ids = itertools.count(1)
        self.context_window = context_window

    @classmethod
    def from_run(cls, source: str | os.PathLike[str], *, home: Home | None = None) -> ScriptedModel:
        """The replies of a recorded run: a file that `loopwarden export` wrote, or a run's id."""
        try:
            if Path(source).suffix == ".json" or Path(source).is_file():
                events = json.loads(Path(source).read_bytes())["events"]
            else:
                events = open_store(home, create=False).export(str(source))["events"]
            replies = [decode(Replied, json.dumps(e["data"])) for e in events if e["kind"] == Replied.kind]
        except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise UsageError(f"cannot read {source} as an exported run: {error!r}") from error
        return cls([Reply(reply.message, reply.finish) for reply in replies])

    def rates(self, input_tokens: int) -> Rates:
        """The price of a token, which is the same at any size of request."""
        return self._rates

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Does nothing, since there is no server."""
        return contextlib.nullcontext()

    async def complete(self, request: Request) -> Reply:
        """Reply with the script's next item."""
        # A summary takes no item, so that compaction does not shift the script.
        line = next(self._script, None) if request.purpose != "summary" else "(no summary: a scripted model)"
        if callable(line):
            line = line(request)
        if line is None:
            raise ModelError("the scripted model has no reply left", Fault.FATAL, billed=False)
        if isinstance(line, Exception):
            raise line
        reply = line if isinstance(line, Reply) else Reply(self._message(line))
        size = len(reply.message.text) + sum(len(str(call.arguments)) for call in reply.message.calls)
        usage = reply.usage or Usage(request.size // 4, min(size // 4 + 1, request.max_output_tokens))
        cost = self._price.cost(usage) if reply.cost is None else reply.cost
        return Reply(reply.message, reply.finish, usage, cost)

    def _message(self, line: str | Mapping[str, Any] | Call | list[Call]) -> Message:
        if not isinstance(line, tuple | list):
            return Message("assistant", line if isinstance(line, str) else json.dumps(plain(line)))
        pairs = [line] if isinstance(line[0], str) else line
        calls = tuple(ToolCall(f"call_{next(self._ids)}", name, dict(args)) for name, args in pairs)
        return Message("assistant", calls=calls)
