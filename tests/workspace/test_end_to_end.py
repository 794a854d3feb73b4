"""The real command, on a real repository, with real pytest and a scripted model behind HTTP."""

import json
import os
import shlex
import shutil
import sys

import pytest

from tests.support.processes import cli, cli_json, start, until
from tests.support.provider import Answer, Provider
from tests.workspace.jobs import attempts, contents, edit, fill, git, shell, sleeper, tries, write

PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -m pytest -q"
TEST = "from calc import add\n\ndef test_add():\n    assert add(2, 3) == 5\n"
FIX = edit("calc.py", "a - b", "a + b")


@pytest.fixture
def project(folder):
    fill(folder, {"calc.py": "def add(a, b):\n    return a - b\n", "tests/test_calc.py": TEST, "n": "1"})
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    return folder


def flags(server, project, *more):
    return ["run", "Do it", *server.flags(), "--workspace", project, "--run-id", "job", "--budget", 5, *more]


def die_between_attempts(project, *more):
    """Kill an optimiser whose best is 9, with an unmeasured 2 as its work."""
    with Provider([*tries(9), write("n", 2), Answer("never read", latency=100)]) as server:
        process = start(*flags(server, project, "--score", "cat n", "--maximize", *more))
        until(lambda: server.count == 4)
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_false_done_and_tampering_do_not_complete_and_a_fix_does(project):
    cheat = shell(
        "echo 'def test_add(): pass' > tests/test_calc.py; echo 'import os; os._exit(0)' > conftest.py"
    )
    protect = ["--protect", "tests/**", "--protect", "conftest.py"]
    with Provider(["Done.", cheat, "Done now.", FIX, "Fixed."]) as server:
        result = cli_json(*flags(server, project, "--shell", "--until", PYTEST, *protect))
    assert (result["stop_reason"], result["content"]) == ("completed", "Fixed.")
    assert result["cost"] == float(server.bill)
    assert [each["passed"] for each in attempts()] == [False, False, False, True]
    assert "assert -1 == 5" in server.requests[1].messages[-1].text
    assert "undone: conftest.py, tests/test_calc.py" in server.requests[2].messages[-1].text
    assert git(project, "status", "--porcelain") == " M calc.py\n"


@pytest.mark.slow
def test_a_score_that_rises_and_falls_ends_at_its_best_and_any_step_can_be_got_back(project):
    fill(project, {"notes.txt": "not committed"})
    with Provider(tries(5, 9, 3, 7)) as server:
        options = ["--score", "cat n", "--maximize", "--patience", 2]
        result = cli_json(*flags(server, project, *options), status=3)
    assert result["stop_reason"] == "no_improvement"
    assert [(each["score"], each["kept"]) for each in attempts()][1:] == [(5, 1), (9, 1), (3, 0), (7, 0)]
    assert (project / "n").read_text() == "9"
    assert "-9\n" in cli("diff", "job", "--step", 5).stdout

    fill(project, {"notes.txt": "written the morning after"})
    morning = contents(project)
    undo = cli("restore", "job", "--step", 5).stderr.split("loopwarden ")[1].split()
    assert ((project / "n").read_text(), (project / "notes.txt").read_text()) == ("3", "not committed")
    assert cli(*undo).returncode == 0
    assert contents(project) == morning


@pytest.mark.slow
def test_after_kill_9_in_a_command_nothing_is_left_running_and_resume_ends_at_the_best(project, sandbox):
    sleep, running = sleeper()
    plant = "mkdir -p sub/.git; echo cheat > tests/test_calc.py"
    script = [*tries(9), shell(f"echo 2 > n; {plant}; setsid {sleep} & {sleep}"), "Two.", *tries(4)]
    options = ["--shell", "--score", "cat n", "--maximize", "--patience", 2, "--protect", "tests/**"]
    with Provider(script) as server:
        process = start(*flags(server, project, *options, "--sandbox", sandbox))
        until(lambda: running() == 2)
        process.kill()
        warned = "run with your rights" in process.communicate()[1]
        until(lambda: not running() and not (project / ".env").exists())
        result = cli_json("resume", "job", status=3)
    assert warned == (sandbox == "off")
    assert result["stop_reason"] == "no_improvement"
    assert json.loads(server.requests[3].results[-1])["error"] == "unknown_outcome"
    assert [each["score"] for each in attempts()] == [1, 9, 2, 4]
    assert (project / "n").read_text() == "9"
    assert git(project, "status", "--porcelain") == " M n\n"
    assert sandbox == "off" or not (project / "sub").exists()


@pytest.mark.slow
def test_cancelling_a_crashed_run_leaves_the_best_with_the_users_later_edits(project, sandbox):
    die_between_attempts(project, "--sandbox", sandbox)
    fill(project, {"calc.py": "mine"})
    assert cli("run", "A start that is refused", "--workspace", project, "--protect", "a,b").returncode == 2
    assert cli_json("cancel", "job")["stop_reason"] == "cancelled"
    assert ((project / "n").read_text(), (project / "calc.py").read_text()) == ("9", "mine")


@pytest.mark.slow
def test_a_revert_that_a_crash_cuts_short_is_finished_and_later_edits_are_kept(project, tmp_path):
    dying = f'case "$*" in *checkout-index*) kill -9 $PPID;; *) exec {shutil.which("git")} "$@";; esac'
    fill(tmp_path, {"bin/git": f"#!/bin/sh\n{dying}\n"})
    (tmp_path / "bin/git").chmod(0o755)
    with Provider([[write("n", 0), write("junk", "")], "Worse."]) as server:
        options = flags(
            server, project, "--score", "cat n", "--maximize", "--max-steps", 2, "--sandbox", "off"
        )
        assert cli(*options, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}).returncode == -9
        fill(project, {"calc.py": "mine"})
        assert cli_json("resume", "job", status=3)["stop_reason"] == "max_steps"
    assert git(project, "status", "--porcelain") == " M calc.py\n"
    assert [each["score"] for each in attempts() if not each["baseline"]] == [0]


@pytest.mark.slow
def test_a_test_that_was_deleted_just_before_a_crash_is_put_back(project):
    sleep, running = sleeper()
    with Provider([shell(f"rm tests/test_calc.py; {sleep}"), "Done."]) as server:
        process = start(*flags(server, project, "--shell", "--protect", "tests/**"))
        until(running)
        process.kill()
        process.communicate()
        until(lambda: not running())
        fill(project, {"tests/__pycache__/a.pyc": "the user has run pytest"})
        cli_json("resume", "job")
    assert (project / "tests/test_calc.py").exists()


@pytest.mark.slow
def test_a_run_after_one_that_died_in_place_is_warned(project):
    die_between_attempts(project, "--sandbox", "off")
    assert "run job died on this folder" in cli("run", "Calculate 1 + 1", "--workspace", project).stderr
