"""The fleet from Python, with real Temporal and PostgreSQL servers and the workers in this process."""

import asyncio
import contextlib
import functools
import time

import pytest

from loopwarden import Agent, Controller, launch, open_store, tool
from loopwarden.errors import UsageError
from loopwarden.integrations.temporal import Fleet, FleetError, workflows
from loopwarden.workspace import Workspace
from tests.support.postgres import PASSWORD, free_port, shared_cluster
from tests.support.processes import cli, cli_json
from tests.support.provider import KEY, Answer, Provider
from tests.support.temporal import new_fleet, shared_temporal
from tests.workspace.jobs import contents, fill, shell

NEVER = "1h"


@pytest.fixture(autouse=True)
def store(home, monkeypatch):
    new_fleet(monkeypatch, shared_temporal(), shared_cluster().new_database())
    return open_store()


@pytest.fixture
def server():
    """Asks for the tool that the goal names, as often as it says, and then answers."""

    def script(seen):
        name, times = seen.messages[0].text.split()[:2]
        return (name, {"n": len(seen.results)}) if len(seen.results) < int(times) else "done"

    with Provider(script) as provider:
        yield provider


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 120)))


@contextlib.asynccontextmanager
async def serving(agent, **options):
    """A worker that has `agent` under the name "a"."""
    fleet = await Fleet.connect()
    work = asyncio.create_task(fleet.work({"a": agent}, **options))
    try:
        yield fleet
    finally:
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def submit(fleet, goal, run_id="run"):
    return fleet.submit("a", goal, run_id=run_id, patience=60)


def workflow(fleet, run_id="run"):
    return fleet.client.get_workflow_handle(f"{fleet.name}/a/{run_id}")


def reasons(store, run_id="run"):
    return [entry.event.reason for entry in store.events(run_id, kinds=["waiting"])]


@tool(effect="read")
def count(n: int) -> str:
    return f"counted to {n} of many: " + "x" * n


@tool(approval=True)
def ship(n: int) -> str:
    return "shipped"


class Gate:
    """A write tool, `slow`, that does not return until the gate is opened."""

    def __init__(self):
        self.calls, self.opened = [], asyncio.Event()

        async def slow(n: int) -> str:
            self.calls.append(n)
            await self.opened.wait()
            return f"did {n}"

        self.tool = tool(slow)


@pytest.mark.slow
@on_a_loop
async def test_a_long_run_goes_on_in_slices_with_a_small_history_that_holds_no_secret(
    server, store, monkeypatch
):
    monkeypatch.setattr(workflows, "LONGEST_HISTORY", 20)
    async with serving(Agent(server.model(), [count]), slice=0) as fleet:
        result = await fleet.result(await submit(fleet, "count 9 zebras"))
        await workflow(fleet).result()
        history = await workflow(fleet).fetch_history()

    assert (result.stop_reason, result.steps, server.count, result.cost) == ("completed", 10, 10, server.bill)
    assert reasons(store) == ["handover"] * 10
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert len(history.events) < 30
    stored = b"".join(event.SerializeToString() for event in history.events).decode(errors="ignore")
    assert [word for word in ('"run"', KEY, PASSWORD, "zebras", "counted") if word in stored] == ['"run"']


@on_a_loop
@pytest.mark.slow
async def test_an_id_that_is_submitted_twice_runs_once(server):
    async with serving(Agent(server.model(), [count])) as fleet:
        assert await asyncio.gather(*(submit(fleet, "count 1") for _ in range(3))) == ["run"] * 3
        await workflow(fleet).result()
        await submit(fleet, "count 1")
        await workflow(fleet).result()
        with pytest.raises(UsageError, match="another goal or agent"):
            await submit(fleet, "count 2")
    assert server.count == 2


@on_a_loop
@pytest.mark.slow
async def test_a_bad_submission_names_its_cause_and_leaves_no_run(server, store):
    async with serving(Agent(server.model(), shared_budget="missing")) as fleet:
        for goal, cause in [
            ("count 1", "no shared budget 'missing'"),
            (" ", "empty"),
            ("🦉" * 200_000, "limit"),
        ]:
            with pytest.raises(UsageError, match=cause):
                await submit(fleet, goal)
        for name, cause in [("b", "no worker .* named b"), ("a/b", "an agent's name")]:
            with pytest.raises(UsageError, match=cause):
                await fleet.submit(name, "count 1", patience=0)
    assert store.runs() == []
    with pytest.raises(FleetError, match="cannot reach Temporal"):
        await Fleet.connect(f"127.0.0.1:{free_port()}")


@on_a_loop
async def test_a_run_that_waits_for_a_place_is_listed_and_can_be_cancelled(server, store):
    gate = Gate()
    agent = Agent(server.model(), [gate.tool])
    async with serving(agent, max_runs=1) as fleet:
        await submit(fleet, "slow 1", "first")
        await until(lambda: gate.calls)
        await submit(fleet, "slow 1", "second")
        assert store.run("second").result.detail == "waiting for a worker"

        assert (await asyncio.to_thread(agent.cancel, "second")).stop_reason == "cancelled"
        gate.opened.set()
        await workflow(fleet, "second").result()
    assert (gate.calls, store.run("second").result.cost) == ([0], 0)


@pytest.mark.parametrize("signalled", [False, True])
@on_a_loop
async def test_a_question_holds_no_place_and_its_answer_is_found(server, store, signalled, monkeypatch):
    if signalled:  # so that only the signal can end the wait
        monkeypatch.setattr("loopwarden.integrations.temporal.scheduling.Schedule.when_idle", lambda *_: 3600)
    async with serving(Agent(server.model(), [ship, count]), max_runs=1) as fleet:
        assert (await fleet.result(await submit(fleet, "ship 1"))).stop_reason == "approval"
        assert (await fleet.result(await submit(fleet, "count 1", "other"))).stop_reason == "completed"
        store.answer("run", approved=True)
        if signalled:
            await fleet.resume("run")
        assert (await fleet.result("run")).stop_reason == "completed"


@on_a_loop
@pytest.mark.slow
async def test_a_wait_for_a_refill_holds_no_place_and_ends_when_the_budget_is_raised(server, store):
    store.budgets.set("team", 1, per="1d")
    Controller(home=store, shared_budget="team").record_spend(1)
    agent = Agent(server.model(), [count], shared_budget="team", cooldown=0)
    async with serving(agent, max_runs=1, recheck=0.1) as fleet:
        for run_id in ("run", "other"):
            await submit(fleet, "count 1", run_id)
        await until(
            lambda: [info.result.stop_reason for info in store.runs(search="count")] == ["refill"] * 2
        )
        await asyncio.sleep(0.5)
        store.budgets.set("team", 2, per="1d")
        assert (await fleet.result("run")).stop_reason == "completed"
    assert reasons(store).count("refill") == 1  # looking at a run adds nothing to its record


@pytest.mark.slow
@on_a_loop
async def test_a_cooldown_is_sat_out_on_a_timer_and_not_cut_short(store):
    with Provider([Answer(status=429, headers={"retry-after": "2.3"}), "done"]) as server:
        async with serving(Agent(server.model(), cooldown=0)) as fleet:
            assert (await fleet.result(await submit(fleet, "Go"))).stop_reason == "completed"
            history = await workflow(fleet).fetch_history()

    [_, wait], [_, again] = (list(store.events("run", kinds=[kind])) for kind in ("waiting", "held"))
    assert again.at >= wait.event.until
    assert any(event.HasField("timer_started_event_attributes") for event in history.events)


@on_a_loop
async def test_an_outage_and_an_empty_account_are_retried(store):
    with Provider([Answer(status=503), Answer(status=402), "done"]) as server:
        async with serving(Agent(server.model(), model_retries=0), retry=0.1) as fleet:
            assert (await fleet.result(await submit(fleet, "Go"))).stop_reason == "completed"
    assert reasons(store) == ["handover", "outage", "no_credit"]


@on_a_loop
async def test_a_reply_that_cannot_be_stored_is_not_paid_for_again_and_again(server, store):
    def alter(change):
        store.db.write(lambda tx: tx.execute(f"ALTER TABLE events {change}"))

    alter("ADD CONSTRAINT broken CHECK (kind <> 'replied')")
    async with serving(Agent(server.model(), [count]), retry=NEVER) as fleet:
        await submit(fleet, "count 0")
        await until(lambda: server.count)
        await asyncio.sleep(0.5)
        assert server.count == 1
        alter("DROP CONSTRAINT broken")
        await fleet.resume("run")
        assert (await fleet.result("run")).stop_reason == "completed"


@on_a_loop
async def test_a_pause_holds_until_the_run_is_resumed(server, store):
    gate = Gate()
    agent = Agent(server.model(), [tool(gate.tool.handler, effect="idempotent")])
    async with serving(agent, recheck=0.05) as fleet:
        await submit(fleet, "slow 1")
        await until(lambda: gate.calls)
        store.request("run", "pause")
        assert (await fleet.result("run")).stop_reason == "paused"
        gate.opened.set()
        paused = store.run("run").seq
        await asyncio.sleep(0.5)
        assert store.run("run").seq == paused

        await workflow(fleet).terminate()  # the journal is enough to bring it back
        await fleet.resume("run")
        assert (await fleet.result("run")).stop_reason == "completed"


@pytest.mark.parametrize("through", ["journal", "temporal"])
@on_a_loop
async def test_a_cancel_ends_the_run_and_its_workflow(server, store, through):
    gate = Gate()
    async with serving(Agent(server.model(), [gate.tool], tool_timeout=NEVER), recheck=0.1) as fleet:
        await submit(fleet, "slow 1")
        await until(lambda: gate.calls)
        store.request("run", "cancel") if through == "journal" else await workflow(fleet).cancel()
        await workflow(fleet).result()
    assert store.run("run").result.stop_reason == "cancelled"


@pytest.mark.slow
@on_a_loop
async def test_a_step_that_outlasts_the_heartbeat_timeout_is_not_started_again(server, store, monkeypatch):
    monkeypatch.setattr(store.leases, "seconds", 1.0)
    gate = Gate()
    async with serving(Agent(server.model(), [gate.tool])) as fleet:
        await submit(fleet, "slow 1")
        await until(lambda: gate.calls)
        [pending] = (await workflow(fleet).describe()).raw_description.pending_activities
        beat = pending.last_heartbeat_time
        while pending.last_heartbeat_time == beat:
            [pending] = (await workflow(fleet).describe()).raw_description.pending_activities
            await asyncio.sleep(0.05)

        time.sleep(2.2)  # as a careless async tool would: no heartbeat gets out, and Temporal gives up
        await asyncio.sleep(0.5)
        gate.opened.set()
        assert (await fleet.result("run")).stop_reason == "completed"
    assert (gate.calls, reasons(store)) == ([0], ["handover"])


@on_a_loop
async def test_a_cycle_that_outlasts_a_leaving_workers_grace_goes_on_elsewhere(server, store):
    gate = Gate()
    agent = Agent(server.model(), [tool(gate.tool.handler, effect="idempotent")])
    async with serving(agent, grace=0.1) as fleet:
        await submit(fleet, "slow 1")
        await until(lambda: gate.calls)
    gate.opened.set()
    async with serving(agent, retry=NEVER) as fleet:
        assert (await fleet.result("run")).stop_reason == "completed"
    assert gate.calls == [0, 0]


@on_a_loop
@pytest.mark.slow
async def test_a_run_that_a_worker_cannot_take_up_says_why_and_goes_on_after_a_deploy(server, store):
    async with serving(Agent(server.model(), [ship])) as fleet:
        await fleet.result(await submit(fleet, "ship 1"))
    store.answer("run", approved=True)
    async with serving(Agent(server.model(), [count]), retry=0.1) as fleet:
        await fleet.resume("run")
        await until(lambda: "needs the tool ship" in store.run("run").result.detail)
    async with serving(Agent(server.model(), [ship]), retry=0.1) as fleet:
        assert (await fleet.result("run")).stop_reason == "completed"


@pytest.mark.slow
@on_a_loop
async def test_a_workspace_run_stays_with_its_folder_and_has_it_to_itself(
    server, store, tmp_path, monkeypatch
):
    visits, folder = [], tmp_path / "work"
    folder.mkdir()

    def agent(machine):
        @tool
        def edit(n: int) -> str:
            visits.append(machine)
            return f"edit {n} is done: " + "x" * n

        monkeypatch.setenv("LOOPWARDEN_HOME", str(tmp_path / machine))
        return Agent(server.model(), [ship, edit], extensions=[Workspace(folder)])

    async with serving(agent("here"), slice=0, recheck=0.1) as fleet:
        await fleet.result(await submit(fleet, "ship 1"))
        await submit(fleet, "edit 3", "next")
        await submit(fleet, "edit 1", "unwanted")
        await asyncio.to_thread(launch.cancel, "unwanted")
        assert (await fleet.result("unwanted")).stop_reason == "cancelled"
        assert visits == []
    store.answer("run", approved=True)
    async with serving(agent("there"), slice=0, recheck=0.1) as fleet:
        await fleet.result(await submit(fleet, "edit 2", "elsewhere"))
        assert store.run("run").answer
        async with serving(agent("here"), slice=0, recheck=0.1):
            assert (await fleet.result("next")).stop_reason == "completed"
    assert visits == ["there"] * 2 + ["here"] * 3


@pytest.mark.slow
@on_a_loop
async def test_a_workspace_run_whose_workers_have_gone_is_ended_by_force(server, store, tmp_path):
    (tmp_path / "work").mkdir()
    async with serving(Agent(server.model(), [ship], extensions=[Workspace(tmp_path / "work")])) as fleet:
        await fleet.result(await submit(fleet, "ship 1"))
    assert "add --force" in cli("cancel", "run").stderr
    assert cli_json("cancel", "run", "--force")["stop_reason"] == "cancelled"


@pytest.mark.slow
@on_a_loop
async def test_a_workspace_run_keeps_its_copy_from_slice_to_slice_and_hands_its_work_over(
    store, folder, bubblewrap
):
    fill(folder, {".gitignore": "built"})
    with Provider([shell("echo 1 > built"), shell("cp built made"), "Done."]) as server:
        job = Workspace(folder, shell=True, until="cmp built made")
        async with serving(Agent(server.model(), [], extensions=[job]), slice=0, recheck=0.1) as fleet:
            result = await fleet.result(await submit(fleet, "Build it."))
    assert (result.stop_reason, reasons(store).count("handover")) == ("completed", 3)
    assert contents(folder) == {".gitignore": b"built", "made": b"1\n"}
