"""Giving a call's text to its listener, as it comes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from loopwarden.controller.listeners import Listeners


class TextStream:
    """A slow listener does not hold up the reply, and has heard all of it when the `async with` ends."""

    def __init__(self, listener: Callable[[str], object]) -> None:
        self._listeners = Listeners(1)
        self._listeners.add(listener)
        self._pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self._begun = False

    def add(self, piece: str) -> None:
        self._begun = True
        self._pieces.put_nowait(piece)

    def end(self, text: str) -> None:
        """A reply from the record, or from a model that cannot stream, is one piece."""
        if text and not self._begun:
            self.add(text)

    async def __aenter__(self) -> TextStream:
        self._telling = asyncio.create_task(self._tell())
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        self._pieces.put_nowait(None)
        if isinstance(error, asyncio.CancelledError):
            self._telling.cancel()
        else:
            await self._telling

    async def _tell(self) -> None:
        while (piece := await self._pieces.get()) is not None:
            await self._listeners.tell(piece)
