"""The files that our own output goes to are no part of the work."""

import shlex
import subprocess

import pytest

from loopwarden import open_store
from loopwarden.workspace import diff, restore
from tests.support.processes import COMMAND
from tests.support.provider import Answer, Provider
from tests.workspace.jobs import fill, shell, tries


def in_shell(line, folder, *words):
    command = shlex.join([*COMMAND, *map(str, words)])
    subprocess.run(["sh", "-c", line.format(command)], cwd=folder, capture_output=True)


def optimiser(server, *more):
    job = ["--workspace", ".", "--score", "cat n", "--maximize", "--patience", 2, "--run-id", "job"]
    return ["run", "Do it", *server.flags(), *job, *more]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["nohup {} >> night.log 2>&1", "{} 2>&1 | cat | tee night.log"])
def test_a_log_in_the_folder_is_whole_and_in_no_version(folder, line):
    fill(folder, {"n": "5"})
    with Provider(tries(7, 1, 2)) as server:
        in_shell(line, folder, *optimiser(server))
    log = (folder / "night.log").read_text()
    assert all(words in log for words in ("score=7", "score=1", "score=2", "stopped (no_improvement)"))
    assert "night.log" not in diff(open_store(), "job")
    restore(open_store(), "job", 0)
    assert (folder / "night.log").read_text() == log


@pytest.mark.slow
def test_each_sessions_output_is_left_alone_by_the_later_ones(folder):
    fill(folder, {"n": "5", "second.json": "an older result"})
    with Provider([*tries(1), Answer(status=402), *tries(2)]) as server:
        in_shell("{} > first.json 2> first.log", folder, *optimiser(server, "--json"))
        in_shell("{} > second.json", folder, "resume", "job", "--json")
    assert "no_credit" in (folder / "first.json").read_text()
    assert "no_improvement" in (folder / "second.json").read_text()
    assert "first." not in diff(open_store(), "job")


@pytest.mark.slow
def test_a_sandboxed_command_cannot_remove_the_log(folder, bubblewrap):
    fill(folder, {"n": "5"})
    with Provider([shell("rm night.log; : > night.log"), *tries(1, 2)]) as server:
        in_shell("{} 2> night.log", folder, *optimiser(server, "--shell"))
    assert "stopped (no_improvement)" in (folder / "night.log").read_text()
