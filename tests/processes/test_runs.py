"""The view, as a user meets it in a whole run."""

import json
import os
import socket
import subprocess

import pytest

from loopwarden import Reason, UsageError
from tests.support import unavailable
from tests.support.processes import COMMAND, cli
from tests.support.provider import Answer, Provider
from tests.workspace.jobs import agent, attempts, contents, events, fill, git, results, run, shell


@pytest.fixture
def lacking(machine, monkeypatch):
    """Checks that need something of the user's, each with the setting that gives it."""
    fill(machine.home, {"data/rows": "", "code/app/check": "cat ~/data/rows"})
    monkeypatch.setenv("TEST_DATABASE", "local")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        yield {
            "read": ("sh check", f"{machine.home}/data/rows"),
            "env": ('test -n "$TEST_DATABASE"', "TEST_DATABASE"),
            "allow_port": (f": > /dev/tcp/127.0.0.1/{port}", port),
        }


@pytest.mark.parametrize("setting", ["read", "env", "allow_port"])
@pytest.mark.slow
def test_a_first_check_that_lacks_something_names_the_flag_before_any_spend(machine, lacking, setting):
    check, value = lacking[setting]
    parked = run(machine.project, ["done"], until=check)
    assert (parked.stop_reason, parked.parked, events("asked")) == (Reason.WITHHELD, True, [])
    assert f"--{setting.replace('_', '-')} {value}" in parked.detail
    assert not agent(machine.project, ["done"], until=check, **{setting: value}).run("the goal").degraded


def test_a_run_can_go_on_without_what_its_first_check_lacked(machine, lacking):
    job = agent(
        machine.project,
        [shell("echo true > check"), "done"],
        until="sh check",
        shell=True,
        may_change="check",
    )
    assert job.run("the goal", run_id="job").stop_reason is Reason.WITHHELD
    assert job.resume("job").stop_reason is Reason.COMPLETED


def test_a_check_that_cannot_start_for_a_hidden_script_names_the_flag(machine):
    fill(machine.home, {"scripts/check": "true", "code/app/check": "exec ~/scripts/check"})
    with pytest.raises(UsageError, match=f"--read {machine.home}/scripts/check"):
        run(machine.project, ["done"], until="bash check")


@pytest.mark.slow
def test_read_and_allow_port_are_flags_and_config_keys(machine, lacking):
    (reading, path), (connecting, port) = lacking["read"], lacking["allow_port"]
    fill(machine.home, {"job.toml": f'read = ["data"]\nallow-port = [{port}]'})
    for given in (["--read", path, "--allow-port", port], ["--config", machine.home / "job.toml"]):
        with Provider(["done"]) as server:
            job = "--workspace", machine.project, "--until", f"{reading} && {connecting}"
            assert cli("run", "goal", *server.flags(), *job, *given).returncode == 0


@pytest.mark.parametrize("job", [{"shell": True}, {"until": "true"}])
def test_without_bubblewrap_a_run_with_commands_is_refused(machine, monkeypatch, job):
    (programs := machine.top / "programs").mkdir()
    for name in ("git", "bash"):
        (programs / name).symlink_to(subprocess.getoutput(f"command -v {name}"))
    monkeypatch.setenv("PATH", str(programs))
    with pytest.raises(UsageError, match=r"apt install bubblewrap.*--sandbox off"):
        run(machine.project, ["done"], **job)
    assert not run(machine.project, ["done"], sandbox="off", **job).degraded


@pytest.mark.slow
def test_a_resume_from_another_shell_has_the_runs_own_path(machine):
    fill(machine.home, {"tools/score": "#!/bin/sh\ncat n", "code/app/n": "1"})
    (machine.home / "tools/score").chmod(0o755)
    with Provider([Answer(status=503), shell("echo 2 > n"), "Two."]) as server:
        job = "--workspace", machine.project, "--shell", "--score", "score", "--maximize", "--target", 2
        path = {"PATH": f"{machine.home}/tools:{os.environ['PATH']}"}
        begun = cli("run", "goal", *server.flags(), *job, "--run-id", "job", "--model-retries", 0, env=path)
        assert (begun.returncode, cli("resume", "job").returncode) == (4, 0)
    assert [each["score"] for each in attempts()] == [1, 2]


def test_a_package_of_a_monorepo_sees_the_rest_of_it_but_not_its_secrets(machine, overlays):
    top = machine.project
    shared = {
        "node_modules/a": "installed ",
        "node_modules/large": "x" * 2**21,
        "package-lock.json": "locked ",
    }
    fill(top, {".gitignore": "node_modules\nlocal\n", "packages/lib/code": "shared ", **shared})
    fill(top, {"packages/web/code": ""})
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(top, *words)
    secrets = ".env", "packages/lib/prod.env", "local/deep/.env", "other/.git/config", "other/notes"
    fill(top, dict.fromkeys(secrets, "s3cret"))
    before = contents(top)
    installing = "cd ../..; for file in node_modules/a package-lock.json; do printf 'more ' >> $file; done"
    looking = "cat ../../node_modules/a ../../package-lock.json ../lib/code; grep -rs s3cret ../..; true"
    run(
        top / "packages/web",
        [shell(installing), shell(looking), shell("touch ../lib/code"), "done"],
        shell=True,
    )
    assert results()[1] == "installed more locked more shared" and "Read-only" in results()[2]
    assert contents(top) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "filling",
    ["while head -c 1M /dev/zero >> /tmp/large; do sleep 0.02; done; sleep 60", "cat /dev/zero > ~/large"],
    ids=["slowly, in /tmp", "at once, in the home"],
)
def test_a_command_that_fills_the_journals_disk_is_stopped_and_the_run_can_end(machine, home, filling):
    """The journal is on a small disk of its own, in a namespace."""
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        unavailable("unshare cannot make a namespace here")
    small_disk = ["sh", "-c", f'mount -t tmpfs -o size=64m small {home} && exec "$@"', "sh"]
    with Provider([shell(filling), "Done."]) as server:
        job = ["run", "goal", *map(str, server.flags()), "--workspace", machine.project, "--shell", "--json"]
        done = subprocess.run(
            ["unshare", "--map-root-user", "--mount", *small_disk, *COMMAND, *job], stdout=subprocess.PIPE
        )
    assert json.loads(done.stdout)["stop_reason"] == "completed"
    assert "nearly full" in server.requests[1].results[0]
