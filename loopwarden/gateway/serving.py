"""One stretch of serving a program."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from loopwarden.errors import UsageError
from loopwarden.gateway.dispatcher import Dispatcher

T = TypeVar("T")


class Serving:
    """What `Gateway.serve` gives: how a program gets here, and what became of its requests."""

    def __init__(self, dispatcher: Dispatcher, key: str, address: str) -> None:
        self._dispatcher = dispatcher
        self.key = key
        """The throwaway key. It is good for this serving only."""
        self.address = address
        """Such as `http://127.0.0.1:8123`. Empty on a Unix socket."""

    @property
    def requests(self) -> int:
        """How many calls the program has made with its key, whether or not they were sent on."""
        return self._dispatcher.requests

    @property
    def replies(self) -> int:
        """How many requests got a reply."""
        return self._dispatcher.replies

    @property
    def refusal(self) -> str:
        """Why the latest request to end got no reply. Empty if it got one."""
        return self._dispatcher.refusal

    @property
    def text(self) -> str:
        """The model's last words in the program's main conversation."""
        return self._dispatcher.text

    @property
    def cuts(self) -> Mapping[str, int]:
        """How many replies ran into a lower output cap than the program asked for, by what set that cap."""
        return self._dispatcher.cuts

    @property
    def unread(self) -> list[str]:
        """What people have said that no model has been given."""
        return self._dispatcher.unread

    @property
    def loops(self) -> list[str]:
        """The evidence against each conversation that was stopped while the others went on."""
        return [each.stopped for each in self._dispatcher.stopped.values()]

    @property
    def only_loops(self) -> bool:
        """Whether every reply went to one of those conversations."""
        return self.replies <= sum(each.replies for each in self._dispatcher.stopped.values())

    @property
    def idle(self) -> float:
        """Seconds since a request was last in hand. 0 while one is."""
        return self._dispatcher.idle

    def environment(self, address: str | None = None) -> dict[str, str]:
        """The variables that lead a program here, or to `address` if that forwards to our socket."""
        if not (address := address or self.address):
            raise UsageError("the gateway is on a Unix socket, so give the address that forwards to it")
        return {
            "ANTHROPIC_BASE_URL": address,
            "ANTHROPIC_API_BASE": address,
            "ANTHROPIC_API_KEY": self.key,
            "OPENAI_BASE_URL": f"{address}/v1",
            "OPENAI_API_BASE": f"{address}/v1",
            "OPENAI_API_KEY": self.key,
        }

    async def until(self, program: Awaitable[T], grace: float = 2.0) -> T:
        """What `program` gives, unless the run must stop or wait: then it is cancelled, and that is raised.

        It is first given the replies that are on their way, and then `grace` seconds to end by itself.
        """
        task = asyncio.ensure_future(program)
        try:
            either: list[asyncio.Future[Any]] = [task, self._dispatcher.ending]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            await self._dispatcher.settle()
            await asyncio.wait([task], timeout=grace)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self._dispatcher.raise_if_ended()
        await self._dispatcher.raise_if_cut()
        return task.result()
