"""The gateway of one run."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterable

from loopwarden.agent.bounds import in_dollars
from loopwarden.controller import Context, Controller
from loopwarden.controller.calling.model_call import check_priced
from loopwarden.errors import require
from loopwarden.gateway.conversations import Conversations
from loopwarden.gateway.dispatcher import Dispatcher
from loopwarden.gateway.program_relay import Shared
from loopwarden.gateway.serving import Serving
from loopwarden.gateway.state import GatewayState
from loopwarden.gateway.upstreams import Upstreams
from loopwarden.masking import keys_in
from loopwarden.models import KEY_VARIABLES
from loopwarden.models.formats.request_body import FORMATS
from loopwarden.settings import Settings

MAX_CONCURRENCY = 256
"""Unless the settings name another. A program has its own limit, and may give up on a request that queues."""


class Gateway:
    """Puts another program's model calls under a run. Make it before the run starts or resumes.

    `settings` give the `model`, `base_url`, `header`, `price`, `fallback`, `max_output_tokens`,
    `request_timeout` and `stuck_threshold`. The budget, the limits and the retries are the Controller's.
    A program that is not `resumable` keeps its own output cap, is kept waiting for as long as `wait_out`
    says, and loses only the conversation that loops. docs/wrap.md has the details.
    """

    def __init__(
        self, controller: Controller, settings: Settings | None = None, *, resumable: bool = True
    ) -> None:
        self._settings, self._resumable = settings or Settings(), resumable
        self._state, self._upstreams = GatewayState(), Upstreams(self._settings)
        self._conversations = Conversations(
            self._state, self._settings.stuck_threshold, independent=not resumable
        )
        controller.attach("gateway", self._state)
        controller.context.lowlevel.allow_in_flight(self._settings.max_concurrency or MAX_CONCURRENCY)

    def check(self, *formats: str, port: int = 0) -> None:
        """Raise a UsageError unless a program that speaks one of these formats, or any, can be served."""
        server = require("loopwarden.gateway.server", "web")
        if port:
            with server.listener(port, None):
                pass
        for route in self._upstreams.check(formats or FORMATS):
            if in_dollars(self._settings) and route.fields["model"]:
                check_priced(route.tariff)

    @contextlib.asynccontextmanager
    async def serve(
        self,
        ctx: Context,
        *,
        port: int = 0,
        socket: str | os.PathLike[str] | None = None,
        untold: Iterable[str] = (),
    ) -> AsyncIterator[Serving]:
        """Serve on loopback, at this `port` or any free one, or else on a Unix socket at this path.

        Leaving the block settles every call.
        What people say from now on follows the program's next tool result, and so do the `untold` words.
        """
        listening = require("loopwarden.gateway.server", "web").listening
        parts = self._settings, self._state, self._upstreams, self._conversations
        dispatcher = Dispatcher(
            Shared(ctx, *parts, len(ctx.guidance), list(untold), resumable=self._resumable)
        )
        key = f"sk-loopwarden-{secrets.token_hex(16)}"
        # A program that the user has given a real key sends that one in place of ours.
        keys = [key, *keys_in(name for name in self._settings.env if name in KEY_VARIABLES)]
        async with self._upstreams.pools.open(), listening(dispatcher, keys, port, socket) as address:
            cancelled = False
            try:
                yield Serving(dispatcher, key, address)
            except asyncio.CancelledError:  # the run waits for its calls no longer
                cancelled = True
                raise
            finally:
                await dispatcher.close(at_once=cancelled)
        dispatcher.raise_if_ended()
