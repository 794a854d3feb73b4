"""What the store keeps when its process exits or forks."""

import sqlite3
import subprocess
import sys

import pytest

from loopwarden import open_store
from tests.support.postgres import shared_cluster
from tests.support.processes import cli

START = """
import os, sys, threading, time
from loopwarden import Agent, open_store
from loopwarden.testing import ScriptedModel
store = open_store(sys.argv[1])
"""


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, home):
    return str(home) if request.param == "sqlite" else shared_cluster().new_database()


def python(script, place):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", START + script, place], **pipes)


def test_commits_wait_for_the_disk_even_where_sqlite_is_built_not_to(monkeypatch):
    def connect(*args, real=sqlite3.connect, **options):
        connection = real(*args, **options)
        connection.execute("PRAGMA synchronous=OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    assert open_store().db.write(lambda tx: tx.execute("PRAGMA synchronous").fetchone()) == (2,)  # FULL


@pytest.mark.parametrize("watched", [False, True], ids=["alone", "open elsewhere"])
@pytest.mark.parametrize("front", ["command", "library"])
def test_the_file_alone_is_whole_after_a_clean_exit(home, tmp_path, front, watched):
    watcher = watched and open_store()
    if front == "command":
        assert cli("run", "Calculate 6 * 7").returncode == 0
    else:
        python("Agent(home=store).run('Calculate 6 * 7')", home).communicate()
    subprocess.run(["cp", home / "journal.db", tmp_path], check=True)  # closing it here would drop our locks
    assert [run.status for run in open_store(tmp_path).runs()] == ["complete"]
    assert watcher or not (home / "journal.db-wal").exists()


@pytest.mark.parametrize("through", ["agent", "Agent(home=store)", "Agent(home=sys.argv[1])"])
@pytest.mark.slow
def test_a_child_loses_no_commit_when_its_parent_exits(home, through):
    script = f"""
agent = Agent(home=store)
agent.run("Calculate 1 + 1")
ready, tell = os.pipe()
if os.fork():
    os.read(ready, 1)
    sys.exit()
{through}.run("Calculate 2 + 2")
os.write(tell, b".")
input()
for _ in range(5):
    {through}.run("Calculate 3 + 3")
os._exit(0)
"""
    with python(script, home) as parent:
        assert parent.wait() == 0
        assert cli("budget", "set", "other", "1").returncode == 0  # it must not think itself the last user
        parent.communicate("\n")
    assert [run.status for run in open_store().runs()] == ["complete"] * 7


@pytest.mark.slow
def test_a_childs_run_is_live_and_can_be_cancelled_after_its_parent_has_gone(place):
    script = """
def wait():
    print(flush=True)
    time.sleep(20)
agent = Agent(ScriptedModel([("wait", {}), "done"]), tools=[wait], home=store)
Agent(home=store).run("Calculate 1 + 1")
if not os.fork():
    print(agent.run("goal", run_id="child").stop_reason)
"""
    with python(script, place) as parent:
        parent.stdout.readline()
        assert parent.wait() == 0
        assert open_store(place).request("child", "cancel").live
        assert parent.stdout.read() == "cancelled\n"


@pytest.mark.slow
def test_forking_while_other_threads_use_the_store_hangs_neither_side(place):
    script = """
import signal
def busy():
    while True:
        open_store(sys.argv[1]).budgets.set("busy", 1)
for _ in range(8):
    threading.Thread(target=busy, daemon=True).start()
for number in range(5):
    if not (child := os.fork()):
        signal.alarm(20)
        open_store(sys.argv[1]).budgets.set(f"child{number}", 1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    with python(script, place) as parent:
        assert parent.wait() == 0
    assert len(open_store(place).budgets.all()) == 6
