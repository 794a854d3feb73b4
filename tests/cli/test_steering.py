import os
import pty
import signal

import pytest

from loopwarden import open_store
from tests.support.processes import cli, cli_json, finish, start, until
from tests.support.provider import Answer, Provider

TOOLS = """
import asyncio, time
from pathlib import Path
from loopwarden import tool

def beat(word):
    with open(Path(__file__).with_name("beats"), "a") as file:
        file.write(word + "\\n")

@tool(timeout="unlimited")
async def heartbeat():
    try:
        while True:
            beat("beat")
            await asyncio.sleep(0.01)
    finally:
        beat("stopped")

@tool(timeout="unlimited")
def blocking():
    beat("beat")
    time.sleep(600)

@tool(timeout="unlimited")
async def stubborn():
    while True:
        beat("beat")
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            beat("ignored")

@tool
def send():
    beat("sent")

@tool(approval=True)
def pay():
    beat("paid")
"""


@pytest.fixture
def job(tmp_path):
    """Starts `loopwarden run` on a script, and ends whatever is left of it."""
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "beats").touch()
    started = []

    def begin(server, *flags, **options):
        arguments = ["run", "go", "--run-id", "r", "--tools", tmp_path / "tools.py", *server.flags(), *flags]
        started.append(start(*arguments, **options))
        return started[-1]

    begin.beats = lambda: (tmp_path / "beats").read_text().split()
    yield begin
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_tool_and_pauses_the_run(job, number):
    with Provider([("heartbeat", {}), "done"]) as server:
        process = job(server)
        until(job.beats)
        process.send_signal(number)
        done = finish(process)
        assert (done.returncode, job.beats()[-1], "loopwarden resume r" in done.stderr) == (
            4,
            "stopped",
            True,
        )
        assert cli_json("resume", "r", status=4)["stop_reason"] == "unknown_outcome"
        cli("deny", "r")
        assert cli_json("resume", "r")["content"] == "done"


@pytest.mark.slow
def test_it_says_when_a_tool_could_not_be_stopped(job):
    with Provider([("blocking", {})]) as server:
        process = job(server)
        until(job.beats)
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert (done.returncode, "could not be stopped" in done.stderr) == (4, True)


@pytest.mark.slow
def test_a_second_signal_leaves_at_once_and_the_run_can_be_resumed(job):
    with Provider([("stubborn", {})]) as server:
        process = job(server)
        until(job.beats)
        process.send_signal(signal.SIGINT)
        until(lambda: "ignored" in job.beats())
        process.send_signal(signal.SIGINT)
        assert finish(process).returncode == 130
        assert cli_json("resume", "r", status=4)["stop_reason"] == "unknown_outcome"


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "status"), [("pause", 4), ("cancel", 3)])
@pytest.mark.parametrize(
    "answer", [Answer("late", latency=600), Answer(status=503)], ids=["call", "cooldown"]
)
@pytest.mark.usefixtures("no_grace")
def test_pause_and_cancel_reach_into_a_long_call_or_cooldown(job, verb, status, answer):
    with Provider([answer]) as server:
        process = job(server, "--cooldown", "1h")
        until(lambda: server.count)
        assert cli(verb, "r").returncode == 0
        assert finish(process).returncode == status


@pytest.mark.slow
def test_a_live_driver_is_not_replaced_and_a_dead_one_is_at_once_with_its_call_still_charged(job):
    with Provider([Answer("lost", latency=600), "done"]) as server:
        process = job(server, "--budget", "1", env={"LOOPWARDEN_LEASE": "1h"})
        until(lambda: server.count)
        refused = cli("resume", "r")
        assert (refused.returncode, f"process {process.pid}" in refused.stderr) == (1, True)
        process.kill()
        until(lambda: open_store().run("r").status == "interrupted")
        result = cli_json("resume", "r")
    assert result["cost"] >= server.bill
    assert result["cost"] - result["cost_uncertain"] == pytest.approx(float(server.requests[1].cost))


@pytest.mark.slow
def test_a_frozen_driver_that_wakes_cannot_write_or_act(job):
    def script(seen):
        if seen.number == 0:
            process.send_signal(signal.SIGSTOP)
        return "done" if seen.results else ("send", {})

    with Provider(script) as server:
        process = job(server, env={"LOOPWARDEN_LEASE": "2s"})
        until(lambda: server.count and not open_store().run("r").live)
        assert cli("resume", "r").returncode == 0
        record = open_store().export("r")
        process.send_signal(signal.SIGCONT)
        woken = finish(process)
    assert (woken.returncode, "taken over" in woken.stderr) == (1, True)
    assert (job.beats(), open_store().export("r")) == (["sent"], record)


@pytest.mark.slow
def test_a_parked_run_is_cancelled_with_no_need_of_its_tools(job, tmp_path):
    with Provider([("pay", {})]) as server:
        assert finish(job(server)).returncode == 4
    (tmp_path / "tools.py").unlink()
    assert cli_json("cancel", "r")["stop_reason"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "status", "beats"), [(b"what\nY\n", 0, ["paid"]), (b"n\n", 0, []), (b"\n", 4, [])]
)
def test_on_a_terminal_it_shows_progress_and_asks_there(job, typed, status, beats):
    ours, theirs = pty.openpty()
    with Provider([Answer(calls=[("pay", {})], latency=0.6), "done"]) as server:
        process = job(
            server, "--budget", "2", stdin=theirs, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "120"}
        )
        screen = b""
        while b"for later" not in screen:
            screen += os.read(ours, 65536)
        os.write(ours, typed)
        assert (finish(process).returncode, job.beats()) == (status, beats)
    os.close(ours)
    os.close(theirs)
    assert all(part in screen for part in (b"planning", b"step 1", b"of $2.00", b"Run pay({})?"))
