"""Going to bed: a run that outlives its terminal, its log, and a machine that stays awake."""

import asyncio
import fcntl
import json
import os
import signal
import sys
import threading
from functools import partial

import pytest

from loopwarden import open_store
from loopwarden.processes import awake
from tests.outside.runs import install
from tests.support.processes import cli, finish, start, until
from tests.support.provider import Answer, Provider

SUM = ("calculate", {"expression": "1+1"})


@pytest.fixture
def held():
    """A provider that answers the first call at once, and the others when it is released."""
    release = threading.Event()

    async def script(seen):
        while seen.results and not release.is_set():
            await asyncio.sleep(0.01)
        return "Done." if seen.results else SUM

    with Provider(script) as server:
        server.release = release.set
        yield server
        release.set()
        until(lambda: not any(info.live for info in open_store().runs()))


def pid_in_log(run_id):
    return int(cli("logs", run_id).stdout.rpartition("detached pid=")[2].split()[0])


@pytest.mark.slow
def test_a_detached_run_outlives_its_terminal_and_is_followed_to_its_end(held):
    command = start("run", "go", "--detach", *held.flags(), start_new_session=True)
    started = finish(command)
    [info] = open_store().runs()
    assert (started.returncode, started.stdout, info.status) == (0, f"{info.run_id}\n", "running")
    with pytest.raises(ProcessLookupError):  # nothing is left that a hang-up would reach
        os.killpg(command.pid, signal.SIGHUP)
    following = start("logs", "--follow")
    assert "detached pid=" in following.stdout.readline()
    held.release()
    followed = finish(following)
    assert followed.returncode == 0 and f"run {info.run_id} complete" in followed.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--budget", "much"], "budget"),
        (["--model", "anthropic:claude-sonnet-5-5"], "ANTHROPIC_API_KEY"),
        (["--run-id", "../up"], "letters, digits"),
        (["--home", ":memory:"], "on disk"),
    ],
)
def test_a_usage_error_reaches_the_terminal_and_leaves_nothing(flags, cause, home):
    done = cli("run", "go", "--detach", *flags)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
    assert not open_store().runs() and not list(home.rglob("*.log"))


@pytest.mark.slow
@pytest.mark.parametrize("worker", [[], ["--agent", "true {prompt}"]], ids=["own agent", "outside agent"])
def test_a_first_check_that_cannot_run_reaches_the_terminal(worker, folder, held):
    job = ["--workspace", folder, "--sandbox", "off", "--until", "sleep 1; no-such-program"]
    done = cli("run", "go", "--detach", *job, *worker, *held.flags())
    assert (done.returncode, done.stdout, held.count) == (2, "", 0)
    assert "the check command cannot start" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("goal", [["go"], ["--tasks", "TODO.md"]], ids=["a goal", "a list"])
def test_ctrl_c_during_the_first_check_parks_the_run(goal, folder, tmp_path):
    (folder / "TODO.md").write_text("- [ ] Go")
    job = ["--workspace", folder, "--sandbox", "off", "--until", f"touch {tmp_path}/checking; sleep 600"]
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's `&` has it ignored
    command = start("run", *goal, "--detach", *job, cwd=folder, preexec_fn=heeding)
    until((tmp_path / "checking").exists)
    assert "detached pid=" not in cli("logs").stdout
    command.send_signal(signal.SIGINT)
    assert finish(command).returncode == 4 and open_store().runs()[0].status == "parked"


@pytest.mark.slow
def test_a_refused_key_reaches_the_terminal():
    with Provider([Answer(status=401)]) as server:
        done = cli("run", "go", "--detach", "--json", *server.flags())
    assert done.returncode == 1 and "401" in json.loads(done.stdout)["detail"]


@pytest.mark.slow
def test_it_reads_its_goal_from_standard_input_and_keeps_dotenv_from_commands(folder, held, tmp_path):
    (folder / ".env").write_text("RAILS_ENV=private\n")
    (tmp_path / "goal").write_text("From a pipe")
    job = ["--workspace", ".", "--sandbox", "off", "--until", 'test -z "$RAILS_ENV"', "--max-steps", "2"]
    with (tmp_path / "goal").open() as goal:
        assert cli("run", "-", "--detach", *job, *held.flags(), cwd=folder, stdin=goal).returncode == 0
    held.release()
    assert cli("logs", "-f").returncode == 0
    assert open_store().runs()[0].goal == "From a pipe"


@pytest.mark.slow
def test_a_killed_run_is_told_as_such_and_its_log_goes_on_through_each_resume(held):
    cli("run", "go", "--detach", "--run-id", "r", *held.flags())
    until(lambda: held.count == 2)
    busy = cli("resume", "r", "--detach")
    assert busy.returncode and not busy.stdout
    os.kill(first := pid_in_log("r"), signal.SIGKILL)
    followed = cli("logs", "--follow")
    assert followed.returncode == 4 and "was interrupted" in followed.stderr
    held.release()
    assert cli("resume", "r", "--detach").stdout == "r\n"
    assert cli("logs", "-f").returncode == 0 and pid_in_log("r") != first
    assert cli("continue", "r", "--detach", "--run-id", "next").stdout == "next\n"
    assert cli("logs", "-f").returncode == 0


@pytest.mark.slow
def test_a_resume_in_the_terminal_adds_to_the_log_and_prune_drops_it(home):
    with Provider([Answer(status=402), SUM, "Done."]) as server:
        assert cli("run", "go", "--detach", "--run-id", "r", *server.flags()).returncode == 4
        assert cli("resume", "r").returncode == 0
    assert "name=calculate" in cli("logs").stdout
    assert (home / "logs/r.log").stat().st_mode & 0o077 == 0
    cli("prune", "--older-than", "1d")
    assert (home / "logs/r.log").exists()
    cli("prune", "--older-than", "0.001")
    assert not (home / "logs/r.log").exists()


@pytest.mark.slow
def test_a_run_that_was_never_detached_is_followed_from_the_journal(held):
    run = start("run", "go", *held.flags())
    until(lambda: held.count == 2)
    following = start("logs", "--follow")
    first = following.stdout.readline()
    held.release()
    finish(run)
    whole = first + following.stdout.read()
    assert finish(following).returncode == 0
    assert whole == cli("logs").stdout and whole.count("calculate") == 1


@pytest.mark.slow
def test_the_morning_commands_default_to_the_latest_run(folder):
    assert "no run yet" in cli("report").stderr
    for name in ("earlier", "newer"):
        with Provider([("write_file", {"path": name, "content": "text"}), "Done."]) as server:
            assert cli("run", "go", "--run-id", name, "--workspace", folder, *server.flags()).returncode == 0
    cli("dry-run", "calculate 1+1")
    for command in ("report", "show", "diff", "logs"):
        shown = cli(command).stdout
        assert "newer" in shown and "earlier" not in shown


def stand_in(folder, name):
    """It notes its options, and holds a file for as long as its command runs."""
    script = f"""#!{sys.executable} -S
import fcntl, subprocess, sys
with open({str(folder)!r} + "/held" + sys.argv[1], "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("held", file=lock, flush=True)
    subprocess.run(sys.argv[-1:])
"""
    install(folder, name, script)


def locks(folder):
    found = set()
    for path in folder.glob("held*"):
        with path.open() as file:
            try:
                if file.read():
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.add(path.name.removeprefix("held"))
    return found


@pytest.mark.slow
def test_the_machine_is_kept_awake_until_the_runs_process_dies(held, tmp_path):
    stand_in(tmp_path, "caffeinate")
    install(tmp_path, "systemd-inhibit", "#!/bin/sh\nexit 1")  # one that is refused does no harm
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOOPWARDEN_ALLOW_SLEEP": ""}
    run = start("run", "go", *held.flags(), env=env)
    until(lambda: held.count == 2 and locks(tmp_path) == {"-i"})
    run.kill()
    finish(run)
    until(lambda: not locks(tmp_path))


def test_under_systemd_both_locks_are_asked_for(tmp_path, folder, monkeypatch):
    stand_in(tmp_path, "systemd-inhibit")
    install(tmp_path, "caffeinate", "#!/bin/sh\nexit 1")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("LOOPWARDEN_ALLOW_SLEEP")
    monkeypatch.setattr(awake, "SYSTEMD", tmp_path)
    with awake.awake(folder):
        until(lambda: locks(tmp_path) == {"--what=sleep", "--what=idle"})
    until(lambda: not locks(tmp_path))
