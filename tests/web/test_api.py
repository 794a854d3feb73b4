import json
import re
import socket
import threading
from pathlib import Path

import pytest

from loopwarden import Agent, open_store
from loopwarden.errors import UsageError
from loopwarden.messages import Message
from loopwarden.models import Reply
from loopwarden.settings import Settings
from loopwarden.web.api import application
from loopwarden.web.server import listen
from loopwarden.web.service import RunService
from tests.support.processes import cli, cli_json, until
from tests.support.provider import KEY, Answer, Provider
from tests.web.serving import CALCULATE, STUCK, scripted, serve

JSON = {"Content-Type": "application/json"}


def escalated(server):
    run = server.post("run", message=STUCK, budget="0.05").json()["run"]
    assert (run["status"], run["stop_reason"]) == ("waiting", "escalation")
    return run


def test_a_run_returns_its_reply_and_its_trace(shared):
    turn = shared.post("run", message=CALCULATE, mode="demo").json()
    assert "391" in turn["reply"]
    assert (turn["iterations"], turn["tool_calls"], turn["mode"], turn["model"]) == (3, 2, "demo", "demo")
    results = [event["data"]["result"] for event in turn["trace"] if event["kind"] == "tool_finished"]
    assert results == ["391", "saved launch score"]
    assert shared.get(f"runs/{turn['turn_id']}/events")["events"] == turn["trace"]
    assert shared.get("status")["live"] is False


def test_memory_lists_twenty_memories_and_eight_runs(shared):
    for number in range(21):
        shared.post("run", message=f"Remember fact {number} as {number}")
    recent = shared.get("memory")
    assert [memory["value"] for memory in recent["memories"]] == [str(n) for n in range(20, 0, -1)]
    assert len(recent["runs"]) == 8


@pytest.mark.parametrize("route", ["run", "runs"])
@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        ('{"message": "hi"}', {"Content-Type": "text/plain"}, 415, "JSON"),
        ("", {}, 415, "JSON"),
        ("{", JSON, 400, "JSON"),
        pytest.param("[" * 100_000, JSON, 400, "JSON", id="deep"),
        ("[]", JSON, 400, "object"),
        ({}, JSON, 400, "message"),
        ({"message": " \n"}, JSON, 400, "the goal must be some text"),
        ({"message": 5}, JSON, 400, "message"),
        ({"message": "x" * 100_001}, JSON, 400, "100,000"),
        ({"message": "hi", "mode": "turbo"}, JSON, 400, "mode"),
        ({"message": "hi", "model": "openai:gpt-5"}, JSON, 400, "model"),
        ({"message": "hi", "budget": 1.01}, JSON, 400, "at most $1.00"),
        ({"message": "hi", "budget": "unlimited"}, JSON, 400, "budget"),
        ({"message": "hi", "budget": 0}, JSON, 400, "budget"),
        ({"message": "hi", "mode": "live"}, JSON, 409, "--model"),
        ({"message": "x" * 2_000_000}, JSON, 413, "bytes"),
    ],
)
def test_a_bad_start_is_refused_before_any_run_exists(shared, route, body, headers, status, cause):
    before = shared.get("memory")["runs"][:1]
    content = body if isinstance(body, str) else json.dumps(body)
    response = shared.http.post(f"/api/{route}", content=content, headers=headers)
    assert response.status_code == status
    assert cause in response.json()["error"]
    assert shared.get("memory")["runs"][:1] == before


@pytest.mark.parametrize("message", ["😀" * 100_000, "a \0 and a lone \ud800"], ids=["longest", "broken"])
def test_any_text_within_the_limit_is_a_goal(shared, message):
    response = shared.http.post("/api/run", content=json.dumps({"message": message}), headers=JSON)
    assert response.raise_for_status().json()["run"]["goal"][0] == message[0]


def test_a_body_of_no_declared_length_is_bounded_too(shared):
    response = shared.http.post("/api/run", content=iter([b" " * 1_000_000] * 3), headers=JSON)
    assert response.status_code == 413


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", "Bearer é".encode()])
def test_all_data_and_actions_need_the_token(shared, authorization):
    reads = [
        "status",
        "memory",
        "budgets",
        "runs",
        "runs/x",
        "runs/x/events",
        "runs/x/stream",
        "runs/x/export",
    ]
    requests = [("GET", path) for path in reads] + [
        ("POST", path) for path in ("run", "runs", "runs/x/cancel", "runs/x/say")
    ]
    for method, path in requests:
        response = shared.http.request(method, f"/api/{path}", headers={"Authorization": authorization})
        assert response.status_code == 401


@pytest.mark.parametrize(
    "headers",
    [{"Host": "elsewhere.example"}, {"Host": "["}, {"Origin": "http://localhost:1"}, {"Origin": "null"}],
)
def test_another_host_or_origin_is_refused_even_with_the_token(shared, headers):
    assert shared.http.get("/", headers=headers).status_code == 403
    assert shared.http.post("/api/run", json={"message": "hi"}, headers=headers).status_code == 403


def test_the_page_is_served_under_a_strict_policy(shared):
    response = shared.http.get("/", headers={"Authorization": "", "Origin": shared.url})
    policy = response.raise_for_status().headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_runs_are_searched_and_paged_with_the_waiting_on_top(shared):
    waiting = shared.post("run", message="Keep recalling 100%_paged", budget=0.05).json()["turn_id"]
    later = [shared.post("run", message=f"Recall 100%_paged {n}").json()["turn_id"] for n in range(2)]
    pages = [shared.get("runs", search="100%_PAGED", limit=2, offset=offset) for offset in (0, 2)]
    assert [run["run_id"] for page in pages for run in page["runs"]] == [waiting, later[1], later[0]]
    assert [page["more"] for page in pages] == [True, False]
    assert shared.http.get("/api/runs?offset=-1").status_code == 400


@pytest.mark.parametrize("route", ["", "/events", "/stream", "/steps/1", "/diff", "/report", "/export"])
def test_an_unknown_run_is_not_found(shared, route):
    response = shared.http.get(f"/api/runs/nobody{route}")
    assert response.status_code == 404 and "nobody" in response.json()["error"]


def test_a_raise_is_bounded_by_the_servers_budget(shared):
    run = escalated(shared)["run_id"]
    assert shared.post(f"runs/{run}/approve", budget=2).status_code == 400
    assert shared.post(f"runs/{run}/approve", question="an earlier one").status_code == 409
    assert shared.post(f"runs/{run}/resume").status_code == 409
    assert shared.post(f"runs/{run}/approve", budget=1).json()["note"] == ""
    ended = shared.reaches(run, "stopped")
    assert (ended["budget"], ended["stop_reason"]) == (1, "stuck")
    assert shared.post(f"runs/{run}/approve").status_code == 409


@pytest.mark.parametrize(("verb", "reason"), [("deny", "denied"), ("cancel", "cancelled")])
def test_a_waiting_run_can_be_ended(shared, verb, reason):
    run = escalated(shared)["run_id"]
    shared.post(f"runs/{run}/{verb}").raise_for_status()
    assert shared.reaches(run, "stopped")["stop_reason"] == reason


def test_words_reach_a_parked_run_and_bad_or_late_ones_are_refused(shared):
    run = escalated(shared)["run_id"]
    for body in {"text": " "}, {"text": "x" * 10_001}, {"text": 5}, {"words": "hi"}:
        assert shared.post(f"runs/{run}/say", **body).status_code == 400
    assert shared.post("runs/nobody/say", text="hi").status_code == 404
    assert shared.post(f"runs/{run}/say", text="Look under the mat").json()["status"] == "waiting"
    shared.post(f"runs/{run}/approve", budget=1)
    until(lambda: shared.get(f"runs/{run}")["state"] in ("exit", "complete"))
    events = shared.get(f"runs/{run}/events")["events"]
    assert [event["data"]["text"] for event in events if event["kind"] == "said"] == ["Look under the mat"]
    assert shared.post(f"runs/{run}/say", text="too late").status_code == 409


def test_an_answer_is_kept_for_a_run_that_only_its_own_program_can_resume(shared):
    run = scripted(shared.home, "go", ["done"], budget=1, budget_unit="calls")
    response = shared.post(f"runs/{run.run_id}/approve").json()
    assert response["answer"]["approved"] is True
    assert "resume it from code" in response["note"]


def test_the_stream_ends_with_the_run_and_shows_no_private_reasoning(shared):
    reply = Reply(Message("assistant", "public words", echo={"thinking": "private words"}))
    run = scripted(shared.home, "think", [reply]).run_id
    assert "private words" in json.dumps(open_store(shared.home).export(run, private=True))
    for route in ("events", "export", "report", "stream"):
        response = shared.http.get(f"/api/runs/{run}/{route}")
        assert "public words" in response.text and "private words" not in response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [line[7:] for line in response.text.splitlines() if line.startswith("event: ")] == [
        "head",
        "news",
        "end",
    ]


@pytest.mark.slow
def test_live_runs_use_the_servers_model_and_demo_runs_none_of_its_things(home, tmp_path):
    (tools := tmp_path / "tools.py").write_text(
        "import os\nfrom loopwarden import tool\n\n"
        "@tool\ndef calculate(expression: str) -> str:\n"
        "    'Shows whether a tool can see the token.'\n"
        "    return os.environ.get('LOOPWARDEN_TOKEN', 'unseen')\n"
    )
    open_store(home).budgets.set("team", 5)
    with Provider([("calculate", {"expression": "1"}), "done"]) as provider:
        flags = [
            *provider.flags(),
            "--tools",
            tools,
            "--shared-budget",
            "team",
            "--allow-host",
            "proxy.example",
        ]
        with serve(*flags, env={"LOOPWARDEN_API_KEY": KEY, "LOOPWARDEN_TOKEN": "my-own"}) as server:
            assert "my-own" not in server.link
            server.http.headers.update({"Authorization": "Bearer my-own", "Host": "proxy.example"})
            assert "391" in server.post("run", message=CALCULATE, mode="demo", budget=1).json()["reply"]
            assert (provider.count, server.get("budgets")["budgets"][0]["spent"]) == (0, 0)

            tools.rename(moved := tmp_path / "moved")
            assert server.post("run", message="go", mode="live").status_code == 409
            moved.rename(tools)

            live = server.post("run", message="go", mode="live")
            assert (live.json()["reply"], provider.requests[-1].results) == ("done", ["unseen"])
            assert server.get("budgets")["budgets"][0]["spent"] == float(provider.bill)
            seen = live.text + server.http.get("/api/status").text
            assert KEY not in seen and provider.url not in seen


@pytest.mark.slow
@pytest.mark.usefixtures("no_grace")
def test_stopping_the_server_parks_its_runs_and_answers_their_callers():
    replies = []
    with (
        Provider([Answer("late", latency=600), "after the restart"]) as provider,
        serve(*provider.flags()) as server,
    ):
        caller = threading.Thread(
            target=lambda: replies.append(server.post("run", message="go", mode="live"))
        )
        caller.start()
        until(lambda: provider.count)
        run = server.get("runs")["runs"][0]["run_id"]
        with server.http.stream("GET", f"/api/runs/{run}/stream"):
            assert server.stop().returncode == 0
        caller.join()
        assert replies[0].json()["run"]["stop_reason"] == "paused"
        assert cli_json("resume", run)["content"] == "after the restart"


@pytest.mark.slow
def test_a_server_with_a_coding_agent_is_live_and_names_its_program(tmp_path):
    with serve("--agent", "echo --loud {prompt}", "--own-login", "--workspace", tmp_path) as server:
        status = server.get("status")
    assert (status["live"], status["model"]) == (True, "echo")


def test_a_page_is_never_exported_with_reasoning():
    done = cli("export", "any", "--html", "--reasoning")
    assert done.returncode == 2 and "--reasoning" in done.stderr


def test_the_docs_name_every_route(home):
    def paths(routes, prefix=""):
        for route in routes:
            yield from (f"{method} {prefix}{route.path}" for method in getattr(route, "methods", ()))
            yield from paths(getattr(route, "routes", ()), route.path)

    app = application(RunService(Settings(), open_store(home)))
    named = {path.replace("{run}", "ID").replace("{step:int}", "N") for path in paths(app.routes)}
    page = (Path(__file__).parents[2] / "docs" / "json-api.md").read_text()
    assert set(re.findall(r"`([A-Z]+ /\S+)`", page)) == {
        each for each in named if re.match(r"(GET|POST) /api", each)
    }


def test_an_empty_host_is_refused_and_not_taken_for_every_address():
    with pytest.raises(UsageError, match="--host"):
        listen("", 0)


@pytest.mark.slow
def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "--port", port := taken.getsockname()[1])
    assert done.returncode == 2 and f"127.0.0.1:{port}" in done.stderr


@pytest.mark.slow
def test_resuming_a_submitted_run_leaves_it_to_its_workers():
    with serve() as server:
        Agent(evaluate=lambda: True).enqueue(CALCULATE, queue="workers", run_id="queued")
        assert server.post("runs/queued/pause").json()["request"] == "pause"
        resumed = server.post("runs/queued/resume").json()
    assert (resumed["request"], resumed["stop_reason"], resumed["steps"]) == (None, "handover", 0)


def test_a_search_ignores_case_in_any_alphabet(shared):
    run_id = shared.post("run", message="Recall ÉCOLE").json()["turn_id"]
    assert [run["run_id"] for run in shared.get("runs", search="école")["runs"]] == [run_id]
    assert f"show {run_id} --home {shared.home}" in shared.get(f"runs/{run_id}/report")["markdown"]


@pytest.mark.slow
def test_a_served_workspace_warns_of_no_sandbox_and_diffs_only_steps_that_exist(tmp_path):
    (tmp_path / "work").mkdir()
    job = ["--workspace", tmp_path / "work", "--shell", "--sandbox", "off"]
    with Provider([("shell", {"command": "touch new"}), "done"]) as model, serve(*job, *model.flags()) as web:
        route = f"runs/{web.post('run', message='go', mode='live').json()['turn_id']}/diff"
        assert ["new" in web.get(route, **only)["diff"] for only in ({}, {"step": 0})] == [True, False]
        assert web.http.get(f"/api/{route}?step=99").status_code == 400
        assert "run with your rights" in web.stop().stderr
