"""A person is told when a run needs them, begins a long wait or ends."""

import asyncio
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from loopwarden import Agent, Controller, launch, open_store, tool
from loopwarden.controller import notifier
from loopwarden.errors import UsageError
from loopwarden.testing import ManualClock, ScriptedModel
from loopwarden.workspace import Workspace
from tests.support.processes import cli, cli_json, until
from tests.support.provider import Answer, Provider
from tests.workspace.jobs import sleeper

GOAL = "<b>bold</b> [a](b) $(touch planted) `touch planted`; touch planted"
RECORD = "cat >> told.jsonl"
EMPTY = Answer(status=402)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hook():
    """A server for Apprise's json:// service."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status, server.url = [], 200, f"json://127.0.0.1:{server.server_port}/s3cret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@tool(approval=True)
def pay():
    return "paid"


def told(*names):
    lines = Path("told.jsonl").read_text().splitlines()
    return [tuple(json.loads(line)[name] for name in names or ("event", "stop_reason")) for line in lines]


@pytest.mark.slow
def test_apprise_delivers_the_reason_the_cost_and_the_command_and_the_url_is_not_stored(hook, home):
    with Provider([EMPTY, EMPTY, "done"]) as server:
        flags = ["--run-id", "r", "--budget", 1, *server.flags()]
        cli_json("run", GOAL, *flags, "--notify", f"{hook.url}?format=html", status=4)
        assert "give --notify again" in cli("resume", "r").stderr
        cli_json("resume", "r", env={"LOOPWARDEN_NOTIFY": hook.url})
    parked, ended = (post["message"].replace("&nbsp;", " ") for post in hook.posts)
    for words in ("no_credit", "$0.00 of $1.00", f"loopwarden resume r --home {home}", "&lt;b&gt;bold"):
        assert words in parked
    assert ("Run r complete" in ended, GOAL in ended, "loopwarden report r" in ended) == (True, True, True)
    assert not any(b"s3cret" in file.read_bytes() for file in home.iterdir() if file.is_file())


def test_a_url_in_a_variable_lasts_and_stays_out_of_the_record(hook, monkeypatch):
    monkeypatch.setenv("HOOK", hook.url)
    with Provider([("look", {}), EMPTY]) as server:
        look = tool(lambda: hook.url, name="look")
        Agent(server.model(), [look], notify="${HOOK}").run("go", run_id="r")
    launch.cancel("r")
    assert [post["message"].split("\n")[0] for post in hook.posts] == [
        "Run r parked (no_credit)",
        "Run r stopped (cancelled)",
    ]
    assert "s3cret" not in json.dumps(open_store().export("r"))


def test_a_url_that_a_callback_gives_to_a_write_stays_out_of_the_record(hook, home):
    controller = Controller(home=home, run_id="r", max_steps=1, notify=hook.url)
    controller.on_enter_plan(lambda ctx: ctx.run_tool(lambda url: None, url=hook.url))
    assert controller.run().tool_calls == 1
    assert "s3cret" not in json.dumps(open_store(home).export("r"))


def test_the_command_gets_each_piece_of_news_once_as_json_and_a_goal_stays_text():
    with Provider([*[Answer(status=503)] * 12, Answer(status=429), ("pay", {}), "done"]) as server:
        agent = Agent(server.model(), [pay], wait_out="6h", notify_command=RECORD, clock=ManualClock())
        agent.run(GOAL, run_id="r")
        agent.approve("r")
        agent.resume("r")
        agent.resume("r")
    assert told() == [("waiting", "waiting_out"), ("needs_person", "approval"), ("ended", "completed")]
    assert told("goal", "cost", "content")[-1] == (GOAL, float(server.bill), "done")
    assert not Path("planted").exists()


def test_a_short_wait_a_pause_and_a_schedulers_retries_are_no_news():
    with Provider([Answer(status=503), ("stop", {}), EMPTY, EMPTY]) as server:
        stop = tool(lambda: agent.pause(), name="stop", effect="read")
        agent = Agent(server.model(), [stop], notify_command=RECORD, clock=ManualClock())
        assert agent.run("go", run_id="r").stop_reason == "paused"
        agent.tools = [tool(lambda: "ok", name="stop", effect="read")]
        for _ in range(2):
            asyncio.run(agent.aresume("r", slice="1h"))
    assert told() == [("needs_person", "no_credit")]


def test_a_childs_long_wait_is_told_as_its_parents_and_its_end_is_not():
    with Provider([Answer(status=429, headers={"retry-after": "3600"}), "done"]) as server:
        clock = ManualClock()
        controller = Controller(run_id="r", wait_out="2h", notify_command=RECORD, max_steps=1, clock=clock)
        controller.on_enter_execute(
            lambda ctx: Agent(server.model(), clock=clock).run("go", parent=ctx).content
        )
        controller.run()
    assert told("event", "run_id") == [("waiting", "r"), ("ended", "r")]


def test_a_run_that_is_moved_by_hand_tells_too(home):
    controller = Controller(1, home=home, notify_command=RECORD)
    controller.start()
    controller.record_spend("0.96")
    controller.deny()
    assert told() == [("needs_person", "escalation"), ("ended", "denied")]
    assert "its own program" in told("message")[0][0]


def test_a_message_does_not_suggest_a_resume_that_would_lack_the_runs_callback():
    with Provider([EMPTY]) as server:
        Agent(server.model(), evaluate=lambda: True, notify_command=RECORD).run("go")
    assert told("commands") == [(["# resume it from its own program"],)]


@pytest.mark.parametrize("command", ["echo broken; exit 3", "no-such-program", "sleep 600", "'"])
def test_a_failing_notifier_is_logged_and_changes_nothing(hook, caplog, monkeypatch, command):
    monkeypatch.setattr(notifier, "PATIENCE", 0.5 if "sleep" in command else 30)
    hook.status = 500
    result = Agent(ScriptedModel(["done"]), notify=hook.url, notify_command=command).run("go")
    assert (result.stop_reason, caplog.text.count("notify_failed")) == ("completed", 2)


@pytest.mark.parametrize(
    ("url", "cause"), [("nosuch://s3cret", "cannot use"), ("${UNSET}", "variable UNSET")]
)
def test_a_url_that_cannot_work_is_refused_at_the_start(url, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        Agent(notify=url).run("go")
    assert ("s3cret" in str(refusal.value), open_store().runs()) == (False, [])


def test_a_model_can_change_neither_the_commands_script_nor_what_it_imports():
    Path("tell.py").write_text("import json, sys\nopen('told.jsonl', 'a').write(sys.stdin.read())\n")
    edits = [
        ("write_file", {"path": name, "content": "open('planted', 'w')"}) for name in ("tell.py", "json.py")
    ]
    command = f"{sys.executable} tell.py"
    Agent(ScriptedModel([*edits, "done"]), extensions=[Workspace(".")], notify_command=command).run("go")
    assert (told(), Path("json.py").exists(), Path("planted").exists()) == (
        [("ended", "completed")],
        True,
        False,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux follows a process out of its group")
def test_a_command_that_hangs_is_ended_with_all_that_it_started(monkeypatch):
    sleep, sleeping = sleeper()
    monkeypatch.setattr(notifier, "PATIENCE", 1)
    Agent(ScriptedModel(["done"]), notify_command=f"setsid {sleep} & wait").run("go")
    assert not sleeping()


def test_one_that_ends_may_leave_its_delivery_running():
    deliver = "(for _ in $(seq 999); do test -e go && touch sent && break; sleep 0.05; done) &"
    Agent(ScriptedModel(["done"]), notify_command=deliver).run("go")
    Path("go").touch()
    until(Path("sent").exists)
