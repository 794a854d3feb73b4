"""The fleet from the command line, with real servers and worker processes that are made to fail."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest

from loopwarden import open_store
from loopwarden.integrations.temporal import Fleet
from tests.support.postgres import PASSWORD, Cluster, shared_cluster
from tests.support.processes import cli, cli_json, until
from tests.support.provider import Answer, Provider
from tests.support.temporal import new_fleet, shared_temporal, worker

AGENTS = """
import os, time
from loopwarden import Agent, ToolContext, tool

@tool(timeout="unlimited")
def write(n: int, call: ToolContext) -> str:
    with open("writes", "a") as file:
        file.write(f"{{call.run.run_id}}:{{n}} {{os.getpid()}}\\n")
    while os.path.exists(f"stall-{{os.getpid()}}"):
        time.sleep(0.02)
    return f"wrote part {{n}} " + "abcdefgh"[n % 8] * (n + 1)

writer = Agent(
    "compatible:test", [write], base_url="{url}", price="1,2", max_output_tokens=300, cooldown=0.1,
    shared_budget="team", on_escalate="continue",
)
"""


def writes(home):
    """Each write that has had its effect, and the process that made it."""
    lines = (home / "writes").read_text().splitlines() if (home / "writes").exists() else []
    return [(call, int(pid)) for call, pid in map(str.split, lines)]


def writing(steps, latency=0):
    def script(seen):
        done = len(seen.results)
        calls = [("write", {"n": done})] if done < steps else []
        return Answer("" if calls else "done", calls, latency=latency, output_tokens=200)

    return Provider(script, record=False)


def ready(*workers):
    for each in workers:
        until(lambda each=each: "serving" in each.log.read_text() or each.poll() is not None)
        assert each.poll() is None, each.log.read_text()


@pytest.fixture
def store(home, monkeypatch):
    new_fleet(monkeypatch, shared_temporal(), shared_cluster().new_database())
    store = open_store()
    store.budgets.set("team", 20)
    return store


@pytest.mark.slow
def test_the_example_serves_submissions_from_the_command_line(store):
    with worker(Path(__file__).parents[2] / "examples" / "fleet_agents.py") as process:
        ready(process)
        result = cli_json("submit", "checked", "What is 17 * 23?", "--wait")
    assert "391" in result["content"]
    assert float(store.budgets.get("team").spent) == result["cost"] > 0
    assert PASSWORD not in process.log.read_text()


@pytest.mark.parametrize(
    ("source", "cause"),
    [("x = 1", "defines no agents"), ("a = Agent('openai:gpt-5-mini')", "OPENAI_API_KEY")],
)
@pytest.mark.slow
def test_a_worker_that_could_drive_nothing_does_not_start(store, home, source, cause):
    (home / "agents.py").write_text(f"from loopwarden import Agent\n{source}")
    done = cli("worker", "agents.py")
    assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.mark.slow
def test_sigterm_finishes_the_write_in_hand_and_the_run_goes_on_elsewhere(store, home):
    with writing(3) as server, ExitStack() as stack:
        (home / "agents.py").write_text(AGENTS.format(url=server.url))
        first = stack.enter_context(worker("agents.py"))
        (stall := home / f"stall-{first.pid}").touch()
        ready(first)
        run_id = cli("submit", "writer", "Write").stdout.strip()
        until(lambda: writes(home))
        first.terminate()
        second = stack.enter_context(worker("agents.py"))
        until(lambda: "handing runs over" in first.log.read_text())
        stall.unlink()
        assert first.wait() == 0
        assert cli_json("resume", run_id)["stop_reason"] == "completed"
    assert [pid for _, pid in writes(home)] == [first.pid, second.pid, second.pid]


@pytest.mark.soak
def test_a_hundred_runs_share_a_budget_through_a_kill_a_freeze_and_a_database_crash(home, monkeypatch):
    cap, names = Decimal("0.9"), [f"run-{n}" for n in range(100)]  # enough for most of the work, but not all

    async def submit_all():
        fleet = await Fleet.connect()
        await asyncio.gather(*(fleet.submit("writer", "Write", run_id=name) for name in names))

    def next_write(process):
        before = len(writes(home))
        return until(lambda: [call for call, pid in writes(home)[before:] if pid == process.pid])[0]

    def fail_in_a_write(process, how):
        (stall := home / f"stall-{process.pid}").touch()
        call = next_write(process)
        process.send_signal(how)
        stall.unlink()
        return call, call.split(":")[0]

    def statuses():
        time.sleep(0.2)
        return {info.status for info in store.runs(limit=None)}

    def repeated():
        calls = [call for call, _ in writes(home)]
        return list((Counter(calls) - Counter(set(calls))).elements())

    with Cluster() as cluster, writing(8, latency=1) as server, ExitStack() as stack:
        new_fleet(monkeypatch, shared_temporal(), cluster.new_database())
        store = open_store()
        store.budgets.set("team", cap)
        (home / "agents.py").write_text(AGENTS.format(url=server.url))
        options = ["--max-runs", 25, "--slice", 3, "--recheck", 5]
        killed, frozen, healthy = (stack.enter_context(worker("agents.py", *options)) for _ in range(3))
        ready(killed, frozen, healthy)
        asyncio.run(submit_all())

        cut_call, cut_run = fail_in_a_write(killed, signal.SIGKILL)
        _, stranded_run = fail_in_a_write(frozen, signal.SIGSTOP)
        until(lambda: store.run(stranded_run).result.question)  # the healthy worker has taken it over
        frozen.send_signal(signal.SIGCONT)
        next_write(frozen)
        cluster.stop()
        cluster.start()
        next_write(healthy)
        until(lambda: statuses() <= {"complete", "stopped", "waiting"}, seconds=200)

        ends = Counter(store.run(name).result.stop_reason for name in names)
        assert set(ends) == {"completed", "budget", "unknown_outcome"}
        assert cap * Decimal("0.8") < server.bill <= store.budgets.get("team").spent <= cap
        assert repeated() == []

        # With more money and a person's answers the rest end too, and only the approved write is repeated.
        store.budgets.set("team", cap * 2)
        for info in store.runs(limit=None):
            if info.result.question:
                store.answer(info.run_id, approved=info.run_id == cut_run)
        until(lambda: statuses() <= {"complete", "stopped"})

        budget = store.budgets.get("team")
        assert repeated() == [cut_call]
        assert budget.held == 0
        assert budget.spent - budget.uncertain <= server.bill <= budget.spent
        assert server.bill <= sum(store.run(name).result.cost for name in names)
        assert (frozen.poll(), healthy.poll()) == (None, None)
