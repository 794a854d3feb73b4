import json
import socket

import pytest

from loopwarden import Agent
from tests.support.processes import cli, cli_json
from tests.support.provider import Provider

FIELDS = {
    "run_id",
    "state",
    "stop_reason",
    "content",
    "degraded",
    "steps",
    "tool_calls",
    "tokens_used",
    "cost",
}


@pytest.mark.slow
def test_calculate_remember_recall_and_fail_in_separate_processes():
    first = cli_json("run", "Calculate 17 × 23 and remember the result as launch score")
    assert first.keys() >= FIELDS | {"cost_uncertain", "guards_hit"}
    assert ("391" in first["content"], first["steps"], first["tool_calls"]) == (True, 3, 2)
    assert "391" in cli("run", "Recall launch score").stdout
    assert "division by zero" in cli("run", "Calculate 1 / 0 and remember the result as oops").stdout
    assert [memory.key for memory in Agent().store.memory.recent()] == ["launch score"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "x", "--budgt", "1"], "--budget"),
        (["run", "x", "--budget", "0"], "unlimited"),
        (["run", "x", "--budget", "1,500"], "ambiguous"),
        (["run", "x", "--timeout", "soon"], "duration"),
        (["run", "x", "--price", "3"], "3,15"),
        (["run", "x", "--model", "openai:gpt-5-mini"], "OPENAI_API_KEY"),
        (["run", "x", "--model", "nobody:x"], "provider"),
        (["run", "x", "--tools", "missing.py"], "missing.py"),
        (["run", "x", "--until", "true"], "--workspace"),
        (["show", "nothing"], "no run"),
        (["approve", "nothing"], "no run"),
        (["budget", "set", "team", "lots"], "dollars"),
        (["frobnicate"], "frobnicate"),
    ],
)
@pytest.mark.slow
def test_bad_usage_gets_one_line_and_status_2(args, cause):
    done = cli(*args)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.slow
def test_a_dead_server_gets_one_line_and_status_1():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        done = cli("run", "x", "--model", "compatible:x", "--base-url", url)
    assert (done.returncode, done.stderr.count("\n"), url in done.stderr) == (1, 1, True)


@pytest.mark.slow
def test_the_record_can_be_listed_shown_totalled_exported_and_pruned():
    agent = Agent(price="3,15")
    done, stuck = (
        agent.run("Calculate 6 * 7", run_id="done"),
        agent.run("Keep recalling 100%", run_id="stuck"),
    )
    assert [line.split()[0] for line in cli("runs").stdout.splitlines()] == ["RUN", "stuck", "done"]
    assert [run["run_id"] for run in cli_json("runs", "--search", "%")] == ["stuck"]
    assert 'calculate({"expression": "6 * 7"}) -> 42' in cli("show", "done").stdout
    assert json.loads(cli("export", "stuck").stdout)["events"][-1]["kind"] == "ended"
    before = cli_json("stats")
    assert (before["steps"], before["cost"]) == (7, float(done.cost + stuck.cost))
    assert "dropped 0" not in cli("prune", "--older-than", "0s").stdout
    assert cli_json("stats") == before
    assert cli_json("show", "done")["content"] == done.content


def test_reading_an_empty_home_makes_no_file(home):
    assert (cli_json("runs"), list(home.iterdir())) == ([], [])


@pytest.mark.slow
def test_text_from_models_and_tools_cannot_drive_the_terminal():
    nasty = "\x1b]0;title\x07\x1b[2J\x9b[bold]\u202e"
    with Provider([(nasty, {"key": nasty}), ("recall", {"key": nasty}), nasty]) as server:
        outputs = [cli("run", nasty, "--run-id", "r", "-v", *server.flags()), cli("show", "r"), cli("runs")]
    for done in outputs:
        assert "[bold]" in done.stdout
        assert not set("\x1b\x07\x9b\u202e") & set(done.stdout + done.stderr)


@pytest.mark.slow
def test_a_tool_that_prints_does_not_spoil_the_json(tmp_path):
    (tmp_path / "t.py").write_text(
        "from loopwarden import tool\nprint('hi')\n@tool\ndef shout(): print('HEY')\n"
    )
    with Provider([("shout", {}), "done"]) as server:
        assert cli_json("run", "go", "--tools", tmp_path / "t.py", *server.flags())["tool_calls"] == 1


def test_a_dry_run_shows_the_plan_and_its_cost_and_changes_nothing():
    done = cli("dry-run", "Remember colour as blue", "--price", "3,15")
    assert done.stdout == 'would call remember({"key": "colour", "value": "blue"})\n'
    assert "cost $0.00" in done.stderr
    assert Agent().store.memory.recent() == []


@pytest.mark.slow
def test_test_loop_shows_the_stop_and_the_saving():
    shown = cli_json("test-loop", "--iterations", 100)
    assert (shown["stop_reason"], shown["steps"], shown["saved"]["steps"]) == ("stuck", 5, 95)


@pytest.mark.slow
def test_an_escalation_parks_with_the_commands_to_type_and_continue_takes_up_an_ended_run():
    cli("budget", "set", "team", "$20", "--per", "1d")
    flags = ["--price", "3,15", "--budget", "0.023", "--shared-budget", "team", "--run-id", "r"]
    parked = cli("run", "Keep recalling treasure", *flags)
    assert (parked.returncode, "loopwarden approve r" in parked.stderr) == (4, True)
    assert cli("approve", "r", "--budget", "1").returncode == 0
    assert cli("deny", "r").returncode == 2
    stuck = cli_json("resume", "r", status=3)
    again = cli_json("continue", "r", "--say", "Calculate 2 + 2")
    assert (stuck["stop_reason"], again["content"][:9]) == ("stuck", "2 + 2 = 4")
    assert again["budget"] == pytest.approx(1 - stuck["cost"])
    (team,) = cli_json("budget")
    assert (team["spent"], team["per"]) == (pytest.approx(stuck["cost"] + again["cost"]), 86400)


@pytest.mark.slow
def test_continue_takes_a_new_unit_and_shared_budget_and_wants_the_old_runs_checks():
    agent = Agent(budget=1)
    agent.run("Calculate 1 + 1", run_id="r")
    agent.store.budgets.set("new", 5)
    flags = ["--budget", "50k", "--budget-unit", "tokens", "--shared-budget", "new", "--price", "3,15"]
    again = cli_json("continue", "r", *flags)
    assert (again["budget"], again["budget_unit"]) == (50_000, "tokens")
    assert float(agent.store.budgets.get("new").spent) == again["cost"] > 0
    Agent(evaluate=lambda: True).run("Calculate 1 + 1", run_id="checked")
    assert "needs an evaluate callback" in cli("continue", "checked").stderr


@pytest.mark.slow
@pytest.mark.parametrize("verbose", [False, True])
def test_an_attempt_is_one_line_of_progress_unless_verbose(tmp_path, verbose):
    (tmp_path / "job").mkdir()
    job = ["--workspace", tmp_path / "job", "--score", "echo 1", "--minimize", "--patience", "2"]
    with Provider(["first try", "second try"]) as server:
        log = cli("run", "go", *job, *server.flags(), *["--verbose"] * verbose).stderr
    events = {line.split()[1] for line in log.splitlines() if "step=1" in line}
    assert events > {"attempt", "evaluation", "learned"} if verbose else events == {"attempt"}
