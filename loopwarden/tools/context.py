"""What a tool can ask for about the call that it is serving."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from loopwarden.journal import Store


@dataclass(eq=False)
class ToolContext:
    """Annotate a parameter with this class to be given one. The model never sees that parameter."""

    key: str
    """An idempotency key: unique to this call, and the same if a crash makes it run again."""
    store: Store | None = None
    run: Any = None
    """The Controller's Context for the run."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when a blocking tool should give up. A coroutine is simply cancelled."""
    remembered: dict[str, str] = field(default_factory=dict)

    def call(self, model: Any, prompt: Any, **options: Any) -> Any:
        """Ask a model under the run's caps, as `Context.call` does."""
        return self.run.call(model, prompt, **options)

    async def acall(self, model: Any, prompt: Any, **options: Any) -> Any:
        """`call`, for a coroutine."""
        return await self.run.acall(model, prompt, **options)

    def run_tool(self, tool: Any, /, **arguments: Any) -> Any:
        """Run another tool under the run's caps, as `Context.run_tool` does."""
        return self.run.run_tool(tool, **arguments)

    async def arun_tool(self, tool: Any, /, **arguments: Any) -> Any:
        """`run_tool`, for a coroutine."""
        return await self.run.arun_tool(tool, **arguments)

    def map(self, function: Any, items: Any) -> Any:
        """Call a function on many items side by side, as `Context.map` does."""
        return self.run.map(function, items)

    async def amap(self, function: Any, items: Any) -> Any:
        """`map`, for a coroutine."""
        return await self.run.amap(function, items)

    def remember(self, key: str, value: str) -> None:
        """Save a fact for later runs. It is committed with this call's result, and only if that succeeds."""
        self.remembered[str(key)] = str(value)

    def recall(self, key: str) -> str | None:
        """The fact that was saved under this key, or None."""
        return self.remembered.get(key) or (self.store.memory.get(key) if self.store else None)
