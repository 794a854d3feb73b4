"""The routes. A plain function runs on a thread, which is where the store may be read."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from functools import partial
from itertools import islice
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from loopwarden import __version__
from loopwarden.concurrency import offload
from loopwarden.errors import LoopwardenError, RunBusy, UnknownRun, UsageError
from loopwarden.fsm import State
from loopwarden.journal.codec import plain
from loopwarden.journal.listing import NEEDS_PERSON
from loopwarden.web import standing, views
from loopwarden.web.export import STATIC
from loopwarden.web.inputs import Approval, Continuation, Denial, NewRun, Submission, Words, number, read
from loopwarden.web.service import Conflict, RunService

_POLL_SECONDS = 0.2
_QUIET_POLLS = 75  # then a comment goes out, so that a proxy keeps the stream open
_MEMORIES = 20
_STATUS = {UnknownRun: 404, UsageError: 400, RunBusy: 409, Conflict: 409, LoopwardenError: 503}


def application(service: RunService) -> Starlette:
    api = Api(service)
    one_run = [
        Route("/events", api.events),
        Route("/stream", api.stream),
        Route("/steps/{step:int}", api.step),
        Route("/diff", api.diff),
        Route("/report", api.report),
        Route("/export", api.export),
        Route("/approve", api.approve, methods=["POST"]),
        Route("/deny", api.deny, methods=["POST"]),
        Route("/say", api.say, methods=["POST"]),
        Route("/pause", api.pause, methods=["POST"]),
        Route("/resume", api.resume, methods=["POST"]),
        Route("/retry", api.retry, methods=["POST"]),
        Route("/continue", api.continue_from, methods=["POST"]),
        Route("/cancel", api.cancel, methods=["POST"]),
    ]
    routes = [
        Route("/", lambda request: FileResponse(STATIC / "index.html")),
        Mount("/static", StaticFiles(directory=STATIC)),
        Route("/api/status", api.status),
        Route("/api/memory", api.memory),
        Route("/api/budgets", api.budgets),
        Route("/api/run", api.run_to_end, methods=["POST"]),
        Route("/api/runs", api.runs),
        Route("/api/runs", api.start, methods=["POST"]),
        Route("/api/runs/{run}", api.run),
        Mount("/api/runs/{run}", routes=one_run),
    ]
    return Starlette(routes=routes, exception_handlers={LoopwardenError: _error, HTTPException: _error})


class Api:
    def __init__(self, service: RunService) -> None:
        self._service, self._store = service, service.store

    def status(self, request: Request) -> Response:
        service = self._service
        return _json(
            {
                "version": __version__,
                "live": service.live,
                "model": service.worker,
                "highest_budget": plain(service.highest),
                "budget_unit": service.settings.budget_unit,
                "shared_budget": service.settings.shared_budget,
                "workspace": service.settings.workspace,
                "own_login": service.settings.own_login,
                "needs_person": len(self._store.runs(status=NEEDS_PERSON, limit=None)),
            }
        )

    def memory(self, request: Request) -> Response:
        runs = [info.to_dict() for info in self._store.runs(limit=8)]
        found = self._store.memory.recent(_MEMORIES + 1, number(request, "offset", 0))
        return _json({"memories": plain(found[:_MEMORIES]), "more": len(found) > _MEMORIES, "runs": runs})

    def budgets(self, request: Request) -> Response:
        return _json({"budgets": plain(self._store.budgets.all())})

    def runs(self, request: Request) -> Response:
        limit, offset = number(request, "limit", 50, most=500), number(request, "offset", 0)
        search, status, parent, group = (
            request.query_params.get(name, "") for name in ("search", "status", "parent", "group")
        )
        matching = standing.find(self._store, parent, search[:1000], status, group)
        found = list(islice(matching, offset, offset + limit + 1))
        runs = [standing.run(self._store, info) for info in found[:limit]]
        return _json({"runs": runs, "more": len(found) > limit})

    def run(self, request: Request) -> Response:
        return _json(self._standing(_id(request)))

    def step(self, request: Request) -> Response:
        limit, offset = number(request, "limit", 50, most=500), number(request, "offset", 0)
        step = min(request.path_params["step"], 2**62)
        return _json(views.step(self._store, self._known(request), step, offset, limit))

    def events(self, request: Request) -> Response:
        limit, after = number(request, "limit", 1000, most=10_000), number(request, "after", 0)
        found = list(islice(self._store.events(self._known(request), after=after), limit + 1))
        return _json({"events": [views.event(entry) for entry in found[:limit]], "more": len(found) > limit})

    def diff(self, request: Request) -> Response:
        step = number(request, "step", 0) if "step" in request.query_params else None
        return _json({"diff": views.diff(self._store, self._known(request), step)})

    def report(self, request: Request) -> Response:
        return _json(views.report(self._store, self._known(request), self._service.home))

    def export(self, request: Request) -> Response:
        return _json(views.record(self._store, _id(request)))

    def stream(self, request: Request) -> Response:
        follower = standing.Follower(self._store, _id(request))
        return StreamingResponse(self._follow(follower, follower.head()), media_type="text/event-stream")

    async def run_to_end(self, request: Request) -> Response:
        new = await read(request, NewRun)
        result = await self._service.run(new.message, new.mode, new.budget)
        run_id = result.run_id
        record = await offload(partial(views.record, self._store, run_id))
        return _json(
            {
                "reply": result.content,
                "trace": record["events"],
                "iterations": result.steps,
                "tool_calls": result.tool_calls,
                "mode": new.mode,
                "model": record["run"]["model"],
                "turn_id": run_id,
                "run": record["run"],
            }
        )

    async def start(self, request: Request) -> Response:
        new = await read(request, Submission)
        run_id = await self._service.submit(new.message, new.mode, new.budget, new.run_id)
        return await self._now(run_id, 202)

    async def approve(self, request: Request) -> Response:
        yes = await read(request, Approval, optional=True)
        note = await self._service.answer(_id(request), approved=True, budget=yes.budget, key=yes.question)
        return await self._now(_id(request), note=note)

    async def deny(self, request: Request) -> Response:
        no = await read(request, Denial, optional=True)
        note = await self._service.answer(_id(request), approved=False, budget=None, key=no.question)
        return await self._now(_id(request), note=note)

    async def say(self, request: Request) -> Response:
        await self._service.say(_id(request), (await read(request, Words)).text)
        return await self._now(_id(request))

    async def pause(self, request: Request) -> Response:
        await self._service.pause(_id(request))
        return await self._now(_id(request))

    async def resume(self, request: Request) -> Response:
        await self._service.resume(_id(request))
        return await self._now(_id(request))

    async def retry(self, request: Request) -> Response:
        await self._service.retry(_id(request))
        return await self._now(_id(request))

    async def continue_from(self, request: Request) -> Response:
        new = await read(request, Continuation, optional=True)
        run_id = await self._service.continue_from(_id(request), new.say, new.budget, new.run_id)
        return await self._now(run_id, 202)

    async def cancel(self, request: Request) -> Response:
        await self._service.cancel(_id(request))
        return await self._now(_id(request))

    async def _now(self, run_id: str, status: int = 200, **more: str) -> Response:
        return _json(await offload(partial(self._standing, run_id)) | more, status)

    def _standing(self, run_id: str) -> dict[str, Any]:
        return standing.run(self._store, self._store.run(run_id))

    async def _follow(self, follower: standing.Follower, head: dict[str, Any]) -> AsyncIterator[str]:
        """It polls the store, which is the only thing that every driver of a run shares."""
        yield f"event: head\ndata: {_dumps(head)}\n\n"
        quiet = 0
        while not self._service.closing:
            quiet += 1
            if update := await offload(follower.update):
                yield f"event: news\ndata: {_dumps(update)}\n\n"
                if State(update["run"]["state"]).terminal and not update["run"]["live"]:
                    yield "event: end\ndata: {}\n\n"
                    return
            elif quiet % _QUIET_POLLS == 0:
                yield ":\n\n"
            await asyncio.sleep(_POLL_SECONDS)

    def _known(self, request: Request) -> str:
        return self._store.run(_id(request)).run_id


def _id(request: Request) -> str:
    return str(request.path_params["run"])


def _dumps(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def _json(data: Any, status: int = 200) -> Response:
    return Response(_dumps(data), status, media_type="application/json")


def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code)
    return _json(
        {"error": str(error)}, next(code for kind, code in _STATUS.items() if isinstance(error, kind))
    )
