"""A job that is killed and resumed, judged by the server's bill and its tools' own side effects."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from loopwarden import Agent, ToolContext, tool
from loopwarden.journal import Store
from loopwarden.journal.sql.sqlite import Sqlite
from loopwarden.models import HttpModel, Price
from tests.support.provider import Answer

PRICE, CAP, RUN = (3, 15), Decimal(1), "job"
PLAN = [
    [("send", {"n": 1})],
    [("look", {"n": 1}), ("look", {"n": 2}), ("send", {"n": 2}), ("put", {"n": 1})],
    [("agent", {"task": "the sub-task"})],
]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [__name__, "httpx", "httpcore", "anyio", "pydantic.main", "pydantic.type_adapter"]
)


def script(seen, latency=0):
    plan = [[("send", {"n": 3})]] if seen.messages[0].text == "the sub-task" else PLAN
    step = sum(turn.role == "assistant" for turn in seen.messages)
    return Answer(calls=plan[step], latency=latency) if step < len(plan) else Answer("done", latency=latency)


class Fragile(Sqlite):
    """A real store that is killed at one side of a chosen write. Write n has the sides 2n and 2n + 1."""

    def __init__(self, path, die_at):
        super().__init__(path)
        self.sides = iter(range(die_at)) if die_at is not None else None

    def write(self, work):
        self._side()
        value = super().write(work)
        self._side()
        return value

    def _side(self):
        if self.sides and next(self.sides, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)


def _drive(folder, url, resuming, die_at, pause):
    def effect(name, **options):
        def handler(n: int, call: ToolContext) -> str:
            with open(folder / "effects", "a") as file:
                file.write(f"{name} {n} {call.key}\n")
            time.sleep(pause)
            return f"{name} {n} went well"

        return tool(handler, name=name, **options)

    model = HttpModel("compatible:test", base_url=url, price=Price(*PRICE))
    child = Agent(model, [effect("send")], max_output_tokens=300)
    tools = [effect("send"), effect("look", effect="read"), effect("put", effect="idempotent"), child]
    store = Store(Fragile(folder / "journal.db", die_at), folder)
    agent = Agent(model, tools, home=store, budget=CAP, shared_budget="team", max_output_tokens=300)
    (folder / "ready").touch()
    agent.resume(RUN) if resuming else agent.run("the job", run_id=RUN)


@dataclass
class Job:
    folder: Path
    server: object
    kills: int = 0
    approvals: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.folder.mkdir(exist_ok=True)
        self.store = Store(Sqlite(self.folder / "journal.db"))
        self.store.budgets.set("team", CAP)
        self._bill, self._requests = self.server.bill, self.server.count

    def attempt(self, *, die_at=None, kill_after=None, pause=0):
        """Start or resume the job in a new process, and say whether that was killed."""
        before, ready = self._events(), self.folder / "ready"
        ready.unlink(missing_ok=True)
        process = _FORKS.Process(
            target=_drive, args=(self.folder, self.server.url, bool(before), die_at, pause)
        )
        process.start()
        if kill_after is not None:
            while not ready.exists() and process.is_alive():
                time.sleep(0.001)
            process.join(kill_after)
            before = self._events()
            process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        assert self._events()[: len(before)] == before, "a committed event was lost"
        killed = process.exitcode != 0
        self.kills += killed
        if self._events() and (info := self.store.run(RUN)).status == "waiting":
            self.approvals[info.result.question.text.partition(" was ")[0]] += 1
            self.store.answer(RUN, approved=True)
        return killed

    @property
    def ended(self):
        return bool(self._events()) and self.store.run(RUN).result.state.terminal

    def finish_and_judge(self):
        while not self.ended:
            self.attempt()
        result, bill = self.store.run(RUN).result, self.server.bill - self._bill
        assert (result.state, result.content, result.steps) == ("complete", "done", 4)
        assert 7 <= result.tool_calls <= 7 + self.kills  # a parent counts a child's call first
        assert result.cost - result.cost_uncertain <= bill <= result.cost <= CAP
        shared = self.store.budgets.get("team")
        assert (shared.held, shared.spent) == (0, result.cost)
        assert self.server.count - self._requests <= 6 + self.kills, "a recorded reply was asked for again"
        lines = [tuple(line.split()) for line in (self.folder / "effects").read_text().splitlines()]
        assert len(set(lines)) == 6, "a call is missing, or its idempotency key changed"
        assert len(lines) <= 6 + 2 * self.kills, "a recorded result was run again"
        for (name, n, _), times in Counter(lines).items():
            allowed = 1 + self.approvals[f'send({{"n": {n}}})']
            assert name != "send" or times <= allowed, "a write was repeated without approval"

    def _events(self):
        return list(self.store.events(RUN))


def kill_at_random(folder, server, rng, kills, longest=0.25):
    """Run jobs until `kills` SIGKILLs have landed, up to three a job, and return the jobs."""
    jobs = []
    while sum(job.kills for job in jobs) < kills:
        jobs.append(job := Job(folder / str(len(jobs)), server))
        while not job.ended and job.kills < 3 and sum(each.kills for each in jobs) < kills:
            job.attempt(kill_after=rng.uniform(0, longest), pause=0.02)
        job.finish_and_judge()
    return jobs
