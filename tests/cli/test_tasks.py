"""A task list from the command line, with a shell script as the coding agent."""

import pytest

from loopwarden import open_store
from tests.outside.runs import install
from tests.support.processes import cli, cli_json, finish, start, until
from tests.support.provider import KEYS
from tests.workspace.jobs import fill, repository
from tests.workspace.tasks.lists import subjects, todo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]

AGENT = """#!/bin/sh
case "$1" in
Crash*) touch half; echo boom >&2; exit 1;;
Wait*) sleep 500;;
*) touch "$(echo "$1" | head -n 1)";;
esac
"""


@pytest.fixture
def job(folder, tmp_path, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    install(tmp_path / "bin", "agent", AGENT)
    return ["--agent", f"{tmp_path}/bin/agent {{prompt}}", "--run-id", "night", "--cooldown", "0"]


def test_a_list_in_the_config_file_needs_no_goal_and_is_shown_task_by_task(folder, job):
    config = 'workspace = "."\ntasks = "TODO.md"\njobs = 2\nbranch = "night"\n'
    repository(folder, {"TODO.md": todo("a", "Crash \x1b[2J"), "loopwarden.toml": config})
    done = cli("run", *job, "--config", folder / "loopwarden.toml")
    assert done.returncode == 3 and "1 of 2 tasks done, 1 failed" in done.stderr and subjects(folder) == ["a"]
    first, second = cli_json("show", "night")["tasks"]
    assert (first["state"], second["state"], second["commit"]) == ("done", "failed", None)
    for text in (cli(*words).stdout for words in (["show"], ["report"], ["logs"])):
        assert "boom" in text and "\x1b[2J" not in text
    assert first["commit"][:10] in cli("show").stdout and "half" in cli("diff", second["run_id"]).stdout


def test_logs_follows_each_task_of_a_list_that_was_not_detached(folder, job):
    fill(folder, {"TODO.md": todo("a", "Wait")})
    running = start("run", *job, "--tasks", "TODO.md", "--workspace", folder)
    until(lambda: open_store().runs())
    following = start("logs", "--follow")
    lines = [following.stdout.readline().strip().partition(" ")[2] for _ in range(3)]
    running.terminate()
    assert lines == ["task began: a", "task done: a", "task began: Wait"]
    assert finish(following).returncode == finish(running).returncode


def test_a_missing_program_is_refused_before_anything_is_recorded(folder):
    fill(folder, {"TODO.md": todo("a")})
    done = cli(
        "run", "--tasks", "TODO.md", "--workspace", folder, "--agent", "no-such-agent {prompt}", "--detach"
    )
    assert done.returncode == 2 and "there is no program no-such-agent" in done.stderr
    assert cli_json("runs") == []
