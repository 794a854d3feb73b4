"""What can happen only with a server: lost connections, restarts, frozen clients and passwords."""

import contextlib
import json
import os
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest

from loopwarden import Agent, Controller, open_store, tool
from loopwarden.errors import StoreError, UsageError
from loopwarden.journal import Store
from loopwarden.journal.sql.postgres import Postgres
from loopwarden.testing import ScriptedModel
from tests.support.postgres import PASSWORD, free_port, shared_cluster
from tests.support.processes import cli, cli_json, finish, race, start, until
from tests.support.provider import Provider


@pytest.fixture
def url():
    return shared_cluster().new_database()


@contextlib.contextmanager
def lossy(url, loses):
    """A URL through a relay that, whenever `loses()`, lets a COMMIT land and hangs up before its reply."""
    port = urlsplit(url).port

    def relay(client):
        doomed = threading.Event()

        def forward():
            with contextlib.suppress(OSError):
                while data := client.recv(1 << 16):
                    if data.endswith(b"COMMIT\0"):
                        doomed.set()
                    server.sendall(data)
                server.shutdown(socket.SHUT_WR)

        with client, socket.create_connection(("127.0.0.1", port)) as server, contextlib.suppress(OSError):
            threading.Thread(target=forward, daemon=True).start()
            while (data := server.recv(1 << 16)) and not (doomed.is_set() and loses()):
                doomed.clear()
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield url.replace(f":{port}/", f":{listener.getsockname()[1]}/")


def test_a_run_is_exact_when_every_commit_loses_its_first_reply(url):
    replies, writes = [], []
    open_store(url).budgets.set("team", 5)

    @tool
    def write(n: int) -> str:
        writes.append(n)
        return f"wrote {n}"

    def every_other():
        replies.append(None)
        return len(replies) % 2

    with (
        Provider([("write", {"n": 1}), ("write", {"n": 2}), "done"]) as server,
        lossy(url, every_other) as via,
    ):
        result = Agent(server.model(), [write], shared_budget="team", home=via).run("Write twice")

    budget = open_store(url).budgets.get("team")
    assert len(replies) > 10
    assert (result.stop_reason, writes, server.count) == ("completed", [1, 2], 3)
    assert (result.cost, budget.spent, budget.held) == (server.bill, server.bill, 0)


@pytest.mark.parametrize("driver_is_quick", [False, True])
def test_an_approval_that_is_sent_again_succeeds_and_never_answers_the_next_question(url, driver_is_quick):
    loop = Controller(home=url, run_id="run")
    loop.on_enter_plan(lambda ctx: ctx.ask("The first?") and ctx.ask("The second?"))
    loop.run()
    lost = []

    def once():
        lost.append(driver_is_quick and not lost and loop.run())
        return len(lost) == 1

    with lossy(url, once) as via:
        info = open_store(via).answer("run", approved=True)

    expected = ("The second?", False) if driver_is_quick else ("The first?", True)
    assert (info.result.question.text, bool(info.answer)) == expected
    assert len(lost) == 2


@pytest.mark.slow
def test_no_call_goes_out_while_the_server_is_down_and_a_run_outlasts_its_restart(url):
    cluster, stopped = shared_cluster(), threading.Event()
    patient, hasty = open_store(url), Store(Postgres(url, outage_seconds=0.3))
    patient.budgets.set("team", 5)
    both_in_a_tool = threading.Barrier(2, lambda: (cluster.stop(), stopped.set()))

    @tool(effect="read")
    def crash() -> str:
        return str(stopped.is_set() or both_in_a_tool.wait())

    with (
        Provider(lambda seen: "done" if seen.results else ("crash", {})) as server,
        ThreadPoolExecutor() as pool,
    ):
        agents = [
            Agent(server.model(), [crash], shared_budget="team", home=each) for each in (patient, hasty)
        ]
        waits, gives_up = (pool.submit(agent.run, "Go on") for agent in agents)
        try:
            parked, sent = gives_up.result(), server.count
        finally:
            cluster.start()
        assert (parked.stop_reason, sent) == ("store_failed", 2)
        assert PASSWORD not in parked.detail
        assert waits.result().stop_reason == "completed"
        assert server.count == 3


@pytest.mark.slow
def test_a_client_that_freezes_with_the_budget_locked_does_not_stop_the_others(url):
    frozen, other = Store(Postgres(url)), Store(Postgres(url))
    other.budgets.set("team", 5)
    locked, woken, attempts = threading.Event(), threading.Event(), []

    def work(tx):
        attempts.append(tx.execute("SELECT cap FROM budgets FOR UPDATE").fetchone()[0])
        locked.set()
        woken.wait()

    with ThreadPoolExecutor() as pool:
        sleeper = pool.submit(frozen.db.write, work)
        locked.wait()
        try:
            other.budgets.set("team", 7)
        finally:
            woken.set()
        sleeper.result()
    assert attempts == ["5", "7"]


def test_many_threads_share_a_few_connections(url):
    db = Postgres(url)
    sessions = race(lambda: db.read("SELECT pg_backend_pid(), pg_sleep(0.02)")[0][0], threads=30)
    assert 1 < len(set(sessions)) <= 6
    assert all(isinstance(each, int) for each in sessions)


def test_commits_are_durable_and_exact_whatever_the_databases_defaults(url):
    name = urlsplit(url).path[1:]
    shared_cluster().sql(f"ALTER DATABASE {name} SET synchronous_commit = off")
    shared_cluster().sql(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    sql = "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation')"
    assert Postgres(url).write(lambda tx: tx.execute(sql).fetchone()) == ("on", "read committed")


def test_a_database_that_cannot_hold_all_text_is_refused():
    with pytest.raises(UsageError, match="LATIN1"):
        open_store(shared_cluster().new_database("ENCODING LATIN1 TEMPLATE template0"))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("loopwarden:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("loopwarden@127.0.0.1:{port}/postgres?password=hunter2", "password authentication failed"),
        ("loopwarden:hunter2@127.0.0.1:{dead}/postgres", "refused"),
        ("loopwarden:a@hunter2@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("127.0.0.1:{dead}/hunter2@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("loopwarden:%hunter2@127.0.0.1:{port}/postgres", "percent-encoded"),
    ],
)
def test_a_bad_url_fails_at_once_with_its_cause_and_without_its_password(form, cause):
    url = "postgresql://" + form.format(port=shared_cluster().port, dead=free_port())
    with pytest.raises((StoreError, UsageError), match=cause) as caught:
        open_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_tool_that_prints_the_environment_does_not_put_the_password_in_the_journal(url, monkeypatch):
    monkeypatch.setenv("LOOPWARDEN_DATABASE_URL", url)

    def env() -> str:
        return f"DATABASE={os.environ['LOOPWARDEN_DATABASE_URL']}"

    agent = Agent(ScriptedModel([("env", {}), "done"]), [env])
    record = json.dumps(agent.store.export(agent.run("Look around").run_id, private=True))
    assert "DATABASE=" in record
    assert PASSWORD not in record


@pytest.mark.slow
def test_the_commands_and_the_page_work_unchanged(url, home, monkeypatch):
    monkeypatch.setenv("LOOPWARDEN_DATABASE_URL", url)
    (home / "tools.py").write_text(
        "from loopwarden import tool\n@tool(approval=True)\ndef ship() -> str:\n    return 'shipped'\n"
    )
    page = start("serve", "--port", 0, env={"LOOPWARDEN_TOKEN": "token"})
    try:
        with Provider(lambda seen: seen.results[0] if seen.results else ("ship", {})) as server:
            assert cli("budget", "set", "team", 5).returncode == 0
            flags = [*server.flags(), "--tools", "tools.py", "--shared-budget", "team", "--run-id", "night"]
            assert cli_json("run", "Ship it", *flags, status=4)["stop_reason"] == "approval"

            address, headers = page.stdout.readline().strip(), {"Authorization": "Bearer token"}
            with httpx.Client(base_url=f"{address}api", headers=headers, trust_env=False, timeout=60) as api:
                assert [run["status"] for run in api.get("runs?search=ship").json()["runs"]] == ["waiting"]
                api.post("runs/night/approve").raise_for_status()
                until(lambda: api.get("runs/night").json()["status"] == "complete")
                assert api.get("runs/night/events").json()["events"][-1]["kind"] == "ended"
                assert api.get("budgets").json()["budgets"][0]["spent"] == float(server.bill)
    finally:
        page.terminate()
        finish(page)

    assert "shipped" in cli("show", "night").stdout
    assert not (home / "journal.db").exists()
