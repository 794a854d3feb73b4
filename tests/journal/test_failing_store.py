import contextlib
import itertools
import sqlite3

import pytest

from loopwarden import Agent, Controller, State, open_store, tool
from loopwarden.errors import StoreError
from loopwarden.journal.sql import sqlite
from loopwarden.testing import ScriptedModel
from tests.support.processes import cli
from tests.support.provider import Provider


def sql(home, statement):
    with contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_a_full_disk_stops_the_run_before_any_unrecorded_effect_and_it_resumes_with_room():
    sent, store = [], open_store()
    send = tool(lambda n: sent.append(n) or f"{n} " + "padding " * 300, name="send")

    def limit(pages):
        store.db.write(lambda tx: tx.execute(f"PRAGMA max_page_count = {pages}"))

    with Provider(
        lambda seen: ("send", {"n": len(seen.results)}) if len(seen.results) < 30 else "done"
    ) as server:
        agent = Agent(server.model(), [send], max_steps=99)
        limit(30)
        failed = agent.run("go")
        assert (failed.stop_reason, failed.exit_status) == ("store_failed", 1)
        assert "disk full" in failed.detail
        intents = [len(list(store.events(failed.run_id, kinds=[kind]))) for kind in ("tool_started", "held")]
        assert intents == [len(sent), server.count]
        limit(10**6)
        while (result := agent.resume(failed.run_id)).parked:
            agent.deny(result.run_id)
    assert (result.state, sent) == (State.COMPLETE, list(range(30)))
    assert result.cost >= server.bill


def test_a_locked_store_stops_the_run_before_the_next_effect(home, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.1)
    ran, store = [], open_store()
    with contextlib.closing(sqlite3.connect(home / "journal.db", check_same_thread=False)) as other:

        def lock_then_call(request):
            other.execute("BEGIN EXCLUSIVE")
            return "send", {}

        agent = Agent(
            ScriptedModel(itertools.repeat(lock_then_call)), [tool(lambda: ran.append(1), name="send")]
        )
        result = agent.run("go")
    assert (result.stop_reason, ran) == ("store_failed", [])
    assert "locked" in result.detail
    assert store.run(result.run_id).result.state is State.PLANNING


@pytest.mark.parametrize("done", [True, False], ids=["completing", "stopping"])
def test_a_run_whose_end_could_not_be_stored_is_parked_and_a_resume_ends_it(home, done):
    store = open_store()

    def controller():
        made = Controller(home=home, max_steps=1)
        made.on_enter_evaluate(lambda: done)
        return made

    at_the_end = "BEFORE INSERT ON events WHEN NEW.kind = 'ended'"
    sql(home, f"CREATE TRIGGER no_room {at_the_end} BEGIN SELECT RAISE(FAIL, 'no room'); END")
    failed = controller().run()
    assert (failed.stop_reason, failed.parked, failed.degraded) == ("store_failed", True, True)
    assert not store.run(failed.run_id).result.state.terminal
    sql(home, "DROP TRIGGER no_room")
    ended = controller().resume(failed.run_id)
    assert ended.stop_reason == ("completed" if done else "max_steps") and ended.state.terminal


def test_a_damaged_file_is_named_and_left_as_it_is(home):
    (home / "journal.db").write_bytes(b"not a database " * 500)
    done = cli("run", "Calculate 1 + 1")
    assert (done.returncode, done.stderr.count("\n"), "damaged" in done.stderr) == (1, 1, True)
    assert (home / "journal.db").read_bytes() == b"not a database " * 500


@pytest.mark.slow
def test_a_store_from_a_newer_version_is_refused(home):
    Agent().run("Calculate 1 + 1")
    sql(home, "INSERT INTO journal_format VALUES (99)")
    done = cli("run", "Calculate 1 + 1")
    assert (done.returncode, "newer loopwarden" in done.stderr) == (1, True)
    assert sql(home, "SELECT COUNT(*) FROM runs") == [(1,)]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("DELETE FROM events WHERE kind = 'tool_finished'", "is missing"),
        ("UPDATE events SET data = '{' WHERE kind = 'replied'", "cannot be read"),
        ("UPDATE events SET kind = 'novel' WHERE kind = 'spent'", "newer"),
    ],
)
def test_a_damaged_record_is_not_resumed(home, damage, cause):
    ran = []
    tools = [tool(lambda: ran.append(1), name="send"), tool(lambda: None, name="pay", approval=True)]
    agent = Agent(ScriptedModel([("send", {}), ("pay", {})]), tools)
    parked = agent.run("go")
    sql(home, damage)
    with pytest.raises(StoreError, match=cause):
        agent.resume(parked.run_id)
    assert (ran, agent.store.run(parked.run_id).live) == ([1], False)
