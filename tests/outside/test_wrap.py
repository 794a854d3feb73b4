import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from loopwarden import Reason, UsageError, open_store
from loopwarden.gateway.relay import OUTPUT_CAP
from loopwarden.outside import Wrapper, wrap
from tests.outside.runs import RUN, STAND_IN, install, result, said, shell
from tests.support.processes import COMMAND, cli, finish, start, until
from tests.support.provider import KEY, Answer, Provider
from tests.workspace.jobs import sleeper

ASK = [*STAND_IN, "Hello"]


def words(server, *flags):
    return ["wrap", "--run-id", RUN, "--cooldown", "0.01", *server.flags("messages"), *flags, "--"]


def endless(seen):
    return Answer(calls=[shell(f"echo {seen.number}")], output_tokens=3000)


def test_input_output_and_arguments_pass_through_and_the_calls_are_on_record(tmp_path):
    (tmp_path / "loopwarden.toml").write_text('workspace = "."\nuntil = "false"\nbudget = 2')
    script = 'cat; echo "$0" >&2; "$@"'
    with Provider(["Hi."]) as server:
        process = start(
            *words(server), "sh", "-c", script, "--budget", *ASK, stdin=subprocess.PIPE, cwd=tmp_path
        )
        out, err = process.communicate("typed\n")
    assert (process.returncode, out) == (0, "typed\nHi.\n")
    assert "--budget\n" in err and "can go round it" in err
    assert (result().cost, result().budget, result().content) == (server.bill, 2, "Hi.")


@pytest.mark.slow
def test_the_command_gets_the_files_that_the_shell_opened_for_it():
    reading, writing = os.pipe()  # as for <(echo hello)
    os.write(writing, b"hello"), os.close(writing)
    done = cli("wrap", "--", "cat", f"/dev/fd/{reading}", pass_fds=[reading])
    os.close(reading)
    assert (done.returncode, done.stdout) == (0, "hello")


@pytest.mark.slow
def test_under_nohup_the_command_outlives_the_terminal():
    command = ["nohup", *COMMAND, "wrap", "--", "sh", "-c", "kill -HUP 0; sleep 0.2; echo alive"]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert (done.returncode, done.stdout) == (0, "alive\n")


@pytest.mark.slow
def test_a_command_that_cannot_start_says_why(tmp_path):
    install(tmp_path, "script", "#!/no/such/python\n")
    done = cli("wrap", "--", tmp_path / "script")
    assert done.returncode == 1 and "script cannot start" in done.stderr and "#!" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", ["resume", "continue"])
def test_a_command_that_runs_again_is_told_again_what_the_user_has_said(goes_on):
    def script(seen):
        if seen.number == 0:
            cli("say", RUN, "Use blue")
        if seen.number == 2:
            return Answer(status=402 if goes_on == "resume" else 400)
        return "Done." if seen.number == 5 else shell(f"echo {seen.number}")

    with Provider(script) as server:
        cli(*words(server), *ASK)
        if goes_on == "resume":
            cli("resume", RUN), cli("approve", RUN)
        assert cli(goes_on, RUN, "--say", "Use tabs").returncode == 0
    assert [said(server.requests[-1]).count(each) for each in ("Use blue", "Use tabs")] == [1, 1]


def test_the_help_gives_the_defaults_that_a_wrapped_command_has():
    shown = " ".join(cli("wrap", "--help").stdout.split())
    assert f"[default: {OUTPUT_CAP}]" in shown and "8192" not in shown and "demo" not in shown


@pytest.mark.slow
def test_with_json_standard_output_has_only_the_result():
    with Provider(["Hi."]) as server:
        done = cli(*words(server, "--json"), *ASK)
    assert json.loads(done.stdout)["stop_reason"] == "completed" and "Hi." in done.stderr


def test_the_cap_holds_and_decides_the_outcome_whatever_the_exit_status():
    with Provider(endless, price=(0, 100)) as server:
        options = {"base_url": server.url, "price": server.price, "on_escalate": "continue", "cooldown": 0.01}
        done = wrap(["sh", "-c", '"$@"; true', "sh", *ASK], budget=1, **options)
    assert done.stop_reason is Reason.BUDGET and 0.9 <= done.cost == server.bill <= 1


def test_the_command_gets_no_real_key_under_any_name(tmp_path, monkeypatch):
    for name, value in {
        "COPY": f"Bearer {KEY}",
        "GEMINI_API_KEY": "short",
        "GITHUB_TOKEN": "its own",
    }.items():
        monkeypatch.setenv(name, value)
    assert wrap(["sh", "-c", f"env > {tmp_path}/env"]).stop_reason is Reason.COMPLETED
    seen = (tmp_path / "env").read_text()
    assert KEY not in seen and "GEMINI" not in seen and "GITHUB_TOKEN=its own" in seen


def test_a_command_that_fails_fails_the_run_and_is_not_run_again(tmp_path):
    done = wrap(["sh", "-c", f"echo ran >> {tmp_path}/log; exit 3"])
    assert done.exit_status == 1 and done.detail.startswith("the command exited with status 3")
    assert (tmp_path / "log").read_text() == "ran\n"


@pytest.mark.slow
def test_only_after_approve_resume_runs_it_again_in_its_own_folder(tmp_path):
    with Provider(["One.", Answer(status=402), "Two.", "Three."]) as server:
        script = 'pwd >> log; "$@" && "$@"'
        command = ["sh", "-c", script, "sh", *ASK, "--max-tokens", "5"]
        done = cli(*words(server, "--budget", "0.4"), *command, cwd=tmp_path)
        assert done.returncode == 4 and "run again from its start" in done.stderr
        unanswered = cli("resume", RUN)
        assert unanswered.returncode == 4 and (tmp_path / "log").read_text().split() == [str(tmp_path)]
        cli("approve", RUN)
        done = cli("resume", RUN)
    assert (done.returncode, done.stdout) == (0, "Two.\nThree.\n")
    assert (tmp_path / "log").read_text().split() == [str(tmp_path)] * 2


def test_a_long_wait_parks_rather_than_run_the_command_again_unasked():
    with Provider([Answer(status=429, headers={"retry-after": "600"})]) as server:
        done = wrap(ASK, base_url=server.url, price=server.price)
    assert (done.exit_status, done.stop_reason, done.resume_at) == (4, Reason.OUTAGE, None)


@pytest.mark.slow
def test_kill_9_leaves_no_process_and_resume_asks_before_it_repeats():
    sleep, sleeping = sleeper()
    process = start("wrap", "--run-id", RUN, "--", "sh", "-c", f"setsid {sleep} & {sleep}")
    until(lambda: sleeping() == 2)
    process.send_signal(signal.SIGKILL)
    finish(process)
    until(lambda: not sleeping())
    assert cli("resume", RUN).returncode == 4 and result().stop_reason is Reason.UNKNOWN_OUTCOME
    assert cli("cancel", RUN).returncode == 0 and result().stop_reason is Reason.CANCELLED


@pytest.mark.slow
def test_the_command_has_the_terminal_and_ctrl_c_pauses():
    ours, theirs = pty.openpty()
    sleep, sleeping = sleeper()
    take_terminal = (
        "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    command = ["-m", "loopwarden", "wrap", "--run-id", RUN, "sh", "-c", f"read x < /dev/tty && exec {sleep}"]
    process = subprocess.Popen([sys.executable, "-c", take_terminal, *command], stdin=theirs)
    os.write(ours, b"typed\n")
    until(sleeping)
    os.write(ours, b"\x03")
    assert (process.wait(60), result().stop_reason, sleeping()) == (4, Reason.PAUSED, 0)
    os.close(ours), os.close(theirs)


@pytest.mark.slow
def test_a_secret_in_the_command_is_not_stored_so_only_its_wrapper_resumes_it():
    wrapper = Wrapper(["sh", "-c", "kill -INT $$", KEY, "--token", "hunter2"])
    assert wrapper.run(wrapper.goal, run_id=RUN).stop_reason is Reason.PAUSED
    stored = json.dumps([entry.to_dict() for entry in open_store().events(RUN)])
    assert KEY not in stored and "hunter2" not in stored
    done = cli("resume", RUN)
    assert done.returncode == 2 and "needs the command" in done.stderr
    assert wrapper.resume(RUN).stop_reason is Reason.UNKNOWN_OUTCOME


@pytest.mark.parametrize("variables", [("A_TOKEN", "PLAIN"), ("PLAIN", "A_TOKEN")])
def test_a_command_is_resumed_whether_or_not_its_secret_is_recognised_again(variables, monkeypatch):
    secret = "s3cret0123456789"
    command = ["sh", "-c", "kill -INT $$", "a;b", f"-p{secret}"]
    with monkeypatch.context() as first_shell:
        first_shell.setenv(variables[0], secret)
        assert wrap(command, run_id=RUN).stop_reason is Reason.PAUSED
    monkeypatch.setenv(variables[1], secret)
    for another in ([*command, "more"], [*command[:-1], f"-q{secret}"]):
        with pytest.raises(UsageError, match="needs the command"):
            Wrapper(another).resume(RUN)
    assert Wrapper(command).resume(RUN).stop_reason is Reason.UNKNOWN_OUTCOME


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("python script.py", {}, "a list of words"),
        ([], {}, "a list of words"),
        (["no-such-program"], {}, "there is no program no-such-program"),
        ([__file__], {}, "test_wrap.py is not executable"),
        (["true"], {"until": "true"}, "until has no meaning"),
        (["true"], {"model": "openai:unlisted", "budget": 1}, "--price"),
    ],
)
def test_what_cannot_work_is_refused_before_any_record(command, options, message):
    with pytest.raises(UsageError, match=message):
        wrap(command, **options)
    assert open_store().runs() == []


@pytest.mark.slow
def test_a_fixed_port_is_kept_for_a_resume_and_one_that_is_taken_is_refused(tmp_path):
    script = f'echo "$OPENAI_BASE_URL" >> {tmp_path}/addresses; "$@"'
    with Provider([Answer(status=402), "Hi."]) as server:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            command = [*words(server, "--port", port), "sh", "-c", script, "sh", *ASK]
            refused = cli(*command)
        assert refused.returncode == 2 and f"cannot listen on 127.0.0.1:{port}" in refused.stderr
        statuses = [
            cli(*each).returncode
            for each in (command, *([word, RUN] for word in ("resume", "approve", "resume")))
        ]
    assert (statuses[0], statuses[-1], result().content) == (4, 0, "Hi.")
    assert (tmp_path / "addresses").read_text().split() == [f"http://127.0.0.1:{port}/v1"] * 2
    with pytest.raises(UsageError, match="from 1 to 65535"):
        wrap(["true"], port=70_000)


def test_a_user_of_geminis_own_client_is_told_why_no_call_came_through(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "made-up-0123456789")
    assert "Gemini's own clients" in wrap(["false"], model="ollama:qwen3").detail
    assert "Gemini" not in wrap(["false"], model="ollama:qwen3", env=["GEMINI_API_KEY"]).detail
