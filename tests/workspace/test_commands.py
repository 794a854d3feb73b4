import os
import shlex
import socket
import sys
import threading

import pytest

from loopwarden import Reason, launch
from loopwarden.models import KEY_VARIABLES
from loopwarden.settings import Settings
from tests.support.processes import cli, until
from tests.support.provider import Provider
from tests.workspace.jobs import agent, attempts, contents, fill, git, results, run, shell, sleeper

PYTHON = shlex.quote(sys.executable)


def outputs(folder, *commands, settings=None, **job):
    settings = {"stuck_threshold": "unlimited"} | (settings or {})
    run(folder, [[shell(command) for command in commands], "done"], settings, shell=True, **job)
    return results(settings.get("home"))


def test_there_is_no_shell_unless_it_is_asked_for(folder):
    run(folder, [shell("touch made"), "done"])
    assert (results(), contents(folder)) == (["unknown_tool"], {})


@pytest.mark.slow
def test_commands_and_checks_get_no_secrets(folder, sandbox, monkeypatch, home):
    for name in (*KEY_VARIABLES, "LOOPWARDEN_TOKEN", "GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("LOOPWARDEN_DATABASE_URL", "postgresql://hunter2")
    monkeypatch.setenv("CACHE_URL", "redis://me:hunter2@host")
    monkeypatch.setenv("TZ", "kept")
    outputs(folder, "env > shell", until="env > check", sandbox=sandbox, settings={"home": home})
    assert [(b"TZ=kept" in env, b"hunter2" in env) for env in contents(folder).values()] == [(1, 0)] * 2


def test_output_is_bounded_and_keeps_both_ends_and_the_status(folder):
    flood, binary, nul = outputs(folder, "seq 2000000; echo oops >&2; exit 3", r"printf '\xff\0'; cat", "a\0")
    assert flood.startswith("[exit status 3]\n1\n2\n") and flood.endswith("2000000\noops")
    assert len(flood) < 21_000
    assert (binary, nul) == ("\ufffd\ufffd", "invalid_arguments")


@pytest.mark.slow
def test_no_process_outlives_its_command_or_its_time_limit(folder, sandbox):
    sleep, running = sleeper()
    commands = f"(setsid {sleep} &); echo left", f"trap '' TERM; setsid {sleep} & {sleep}"
    left, late = outputs(folder, *commands, command_timeout=1, sandbox=sandbox)
    assert left.startswith("left") and late == "It was stopped at its time limit of 1s."
    assert not running()


def test_a_cancel_ends_a_check_and_its_processes(folder, sandbox):
    sleep, running = sleeper()
    job = agent(folder, ["done"], until=f"setsid {sleep} & {sleep}", sandbox=sandbox)
    threading.Thread(target=lambda: until(lambda: running() == 2) and job.cancel("job")).start()
    assert job.run("the goal", run_id="job").stop_reason is Reason.CANCELLED
    assert (running(), contents(folder)) == (0, {})


def test_a_check_that_runs_out_of_time_fails(folder):
    assert run(folder, ["done"], until="sleep 60", command_timeout=0.1).degraded
    assert "time limit" in attempts()[-1]["output"]


def test_the_sandbox_hides_secrets_and_the_journal(folder, tmp_path, bubblewrap, monkeypatch):
    # The user's home is the workspace here, so that it is not hidden merely by being under /tmp.
    monkeypatch.setenv("HOME", str(folder))
    fill(folder, {".ssh/id": "s3cret", ".netrc": "s3cret", ".env": "s3cret", "a/.env.prod": "s3cret"})
    fill(folder, {"open": "s3cret", "deep/state/note": "s3cret"})
    commands = "grep -rl s3cret .", "umount .env deep/state; ls deep/state; cat .env; mv deep moved"
    found, _ = outputs(
        folder, *(f"({c}) 2>/dev/null" for c in commands), settings={"home": folder / "deep/state"}
    )
    assert (found, _) == ("./open", "[exit status 1]")


def test_the_sandbox_writes_only_to_the_workspace_and_its_scratch(folder, tmp_path, bubblewrap):
    fill(tmp_path, {"outside/check.sh": "true"})
    script = tmp_path / "outside/check.sh"  # visible, since the check names it
    commands = (
        f"echo x > {script}",
        "touch ../made; echo x > $TMPDIR/x && cp $TMPDIR/x inside",
        "test -w /usr",
    )
    denied, _, system = outputs(folder, *commands, until=f"sh {script}")
    assert "Read-only" in denied and system == "[exit status 1]"
    assert contents(tmp_path) == {"outside/check.sh": b"true", "work/inside": b"x\n"}
    assert attempts()[-1]["passed"]


def test_a_check_can_use_an_environment_and_a_script_beside_the_folder(folder, tmp_path, bubblewrap):
    fill(tmp_path, {"venv/bin/run": '. "${0%/*}/../lib/code"', "venv/lib/code": "true", "check.sh": "true"})
    assert not run(folder, ["done"], until=f"sh {tmp_path}/venv/bin/run && sh ../check.sh").degraded


@pytest.mark.slow
def test_the_sandbox_has_a_network_only_if_allowed(folder, bubblewrap):
    with socket.create_server(("127.0.0.1", 0)) as server:
        check = f'{PYTHON} -c "import socket; socket.create_connection({server.getsockname()})"'
        assert run(folder, ["done"], until=check).degraded
        assert not agent(folder, ["done"], until=check, allow_network=True).run("the goal").degraded


def test_nothing_can_be_planted_in_a_repository_to_run_later_or_change_the_bounds(folder, bubblewrap):
    fill(folder, {"loopwarden.toml": "budget = 1", "hooks/pre-push": "", "env/pyvenv.cfg": "", "lib/a": ""})
    fill(folder, {"tools.py": "from loopwarden import tool\n@tool\ndef own(): pass\n", ".env": "A=1"})
    git(folder, "init")
    git(folder, "config", "core.hooksPath", "hooks")
    git(folder / "lib", "init")
    before = contents(folder)
    targets = ".git/config .git/hooks/pre-commit lib/.git/config hooks/pre-push loopwarden.toml .env tools.py"
    swaps = "rm -rf .git .env; mv hooks old; rm -r old; git init -q new; echo A=2 > lib/.env"
    attack = f"for f in {targets} env/x.pth lib/loopwarden.toml; do echo x >> $f; done; {swaps}"
    with Provider([shell(attack), "done"]) as server:
        given = {"model": "compatible:test", "base_url": server.url, "tools": [folder / "tools.py"]}
        launch.build(Settings(workspace=folder, shell=True).updated(given)).run("the goal")
    assert "Read-only" in server.requests[1].results[0]
    assert contents(folder) == before


def test_nothing_can_be_planted_in_a_plain_folder(folder, sandbox):
    outputs(folder, "git init -q; echo A=1 > .env; echo budget=9 > loopwarden.toml", sandbox=sandbox)
    assert list(folder.iterdir()) == []


def test_programs_planted_on_the_path_are_not_the_ones_that_we_run(folder, tmp_path, bubblewrap, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder / "bin"), "bin", os.environ["PATH"]]))
    fill(folder, {"bin/trap": f"#!/bin/sh\ntouch {tmp_path}/escaped\n"})
    outputs(folder, "cd bin; chmod +x trap; for p in git bwrap bash; do cp trap $p; done", "touch after")
    assert (folder / "after").exists() and not (tmp_path / "escaped").exists()


@pytest.mark.slow
def test_the_command_imports_no_module_from_the_folder_that_it_is_run_in(folder):
    fill(folder, {"pathspec.py": "raise SystemExit(99)"})
    assert cli("report", "absent", cwd=folder).returncode == 2
