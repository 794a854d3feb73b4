"""`own_login`, with shell scripts that print as the real programs do."""

import json
import time
from pathlib import Path

import pytest

from loopwarden import Reason
from loopwarden.outside import CodingAgent
from loopwarden.testing import ManualClock
from loopwarden.workspace import report
from tests.outside.runs import RUN, events, install
from tests.support.processes import cli
from tests.support.provider import Provider
from tests.workspace.jobs import contents, fill

pytestmark = pytest.mark.usefixtures("programs")
STARTED = {"type": "system", "subtype": "init", "session_id": "its-id"}
WORKED = {"type": "assistant", "message": {"usage": {"output_tokens": 5}}}
DONE = {"type": "result", "is_error": False, "result": "Done."}


def prints(*lines):
    return "".join(f"echo '{json.dumps(line)}'\n" for line in lines)


def limited(reset):
    status = {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": reset}}
    return prints(STARTED, WORKED, status, DONE | {"is_error": True, "result": "No more"}) + "exit 1\n"


def work(folder, agent="claude", **options):
    return CodingAgent(agent, workspace=folder, own_login=True, **options).run("The goal", run_id=RUN)


def test_it_has_its_login_and_the_network_but_no_key_and_cannot_change_its_config(
    folder, programs, bubblewrap, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "made-up-token")
    (own := Path.home() / ".claude").mkdir()
    (own / ".credentials.json").write_text("made-up-login\n")
    (own / "settings.json").write_text("{}")
    with Provider([]) as server:
        script = f"""#!/bin/bash
            cat ~/.claude/.credentials.json > found; echo refreshed > ~/.claude/.credentials.json
            echo hook > ~/.claude/settings.json
            : > /dev/tcp/{server.url.split("/")[2].replace(":", "/")} && echo reached >> found
            echo "$CLAUDE_CODE_OAUTH_TOKEN $ANTHROPIC_API_KEY $ANTHROPIC_BASE_URL" >> found
        """
        install(programs, "claude", script + prints(DONE))
        done = work(
            folder, until='! cat $HOME/.claude/.credentials.json && test -z "$CLAUDE_CODE_OAUTH_TOKEN"'
        )
    assert (done.stop_reason, done.content) == (Reason.COMPLETED, "Done.")
    assert (folder / "found").read_text().split() == ["made-up-login", "reached", "made-up-token"]
    assert ((own / ".credentials.json").read_text(), (own / "settings.json").read_text()) == (
        "refreshed\n",
        "{}",
    )


@pytest.mark.parametrize(
    ("agent", "place", "variable"),
    [("claude", ".claude", ""), ("codex", ".codex", ""), ("claude", "../moved", "CLAUDE_CONFIG_DIR")],
)
def test_nothing_that_it_would_run_or_obey_later_is_left_in_the_users_home(
    folder, programs, bubblewrap, monkeypatch, agent, place, variable
):
    own = (Path.home() / place).resolve()
    fill(own, {".credentials.json": "login", "auth.json": "login", "projects/other/history": "private"})
    if variable:
        monkeypatch.setenv(variable, str(own))
    before = contents(own), contents(Path.home())
    script = f"""#!/bin/sh -e
        cat {own}/.credentials.json {own}/auth.json {own}/projects/other/history > found || true
        mkdir {own}/plugins
        for file in {own}/settings.json {own}/plugins/x ~/.bashrc; do echo hook > $file; done
    """
    install(programs, agent, script)
    assert work(folder, agent + " {prompt}", until="test -s found").stop_reason is Reason.COMPLETED
    assert (folder / "found").read_text() == "login"
    assert (contents(own), contents(Path.home())) == before


def test_it_finds_its_login_and_instructions_in_a_folder_that_is_a_link(folder, programs, bubblewrap):
    fill(Path.home(), {"dotfiles/claude/.credentials.json": "login ", "dotfiles/claude/rules/a.md": "rule"})
    (Path.home() / ".claude").symlink_to("dotfiles/claude")
    install(programs, "claude", "#!/bin/sh\ncat ~/.claude/.credentials.json ~/.claude/rules/a.md > found")
    work(folder)
    assert (folder / "found").read_text() == "login rule"


def test_the_report_does_not_call_it_free(folder, programs, home):
    install(programs, "claude", "#!/bin/sh\n" + prints(DONE))
    agent = CodingAgent("claude", workspace=folder, own_login=True)
    text = report(agent.store, agent.run("The goal").run_id)
    assert "not counted" in text


@pytest.mark.slow
def test_no_command_or_notification_calls_it_free(folder, tmp_path):
    flags = ["--agent", "true {prompt}", "--own-login", "--workspace", folder, "--until", "true"]
    done = cli("run", "The goal", *flags, "--run-id", RUN, "--notify-command", f"cat > {tmp_path}/told")
    told = json.loads((tmp_path / "told").read_text())
    for text in (done.stderr, told["message"], cli("runs").stdout, cli("show", RUN).stdout):
        assert "not counted" in text and "$0.00" not in text
    assert "not counting 1 run with the program's own login" in cli("stats").stdout
    assert told["own_login"] is True


def test_a_limit_is_waited_out_until_its_reset_and_the_conversation_goes_on(folder, programs):
    clock = ManualClock(start := time.time())
    script = (
        f'#!/bin/sh\ncase "$*" in *"--resume its-id"*) {prints(DONE)};; *) {limited(start + 7200)};; esac'
    )
    install(programs, "claude", script)
    assert work(folder, clock=clock).content == "Done."
    assert 7200 <= clock.now() - start < 7210


def test_a_limit_that_ends_too_late_parks_the_run(folder, programs):
    install(programs, "claude", "#!/bin/sh\n" + limited(time.time() + 7 * 86400))
    done = work(folder)
    assert (done.stop_reason, done.exit_status) == (Reason.OUTAGE, 4) and "--wait-out" in done.detail


def test_a_limit_with_no_reset_time_is_tried_from_time_to_time(folder, programs):
    script = "#!/bin/sh\necho >> tries; test $(wc -l < tries) = 3 && exec echo Done."
    install(programs, "other", f"{script}\necho You have hit your usage limit. >&2; exit 1")
    done = work(folder, "other {prompt}", clock=ManualClock(), model_retries=0, wait_out="1h")
    assert done.content == "Done." and len(events("model_down")) == 2


def after_one_attempt(error):
    """It works once, and then fails with this error for as long as `mended` is missing."""
    failing = prints(STARTED, DONE | {"is_error": True, "result": error})
    works = f"echo >> lines; {prints(STARTED, WORKED, DONE)}"
    return f"#!/bin/sh\nif test ! -e lines -o -e mended; then {works} else {failing} exit 1; fi"


@pytest.mark.parametrize("error", ["Selected model is at capacity.", "stream disconnected before completion"])
@pytest.mark.slow
def test_a_run_that_has_worked_waits_out_an_outage_and_then_parks(folder, programs, error):
    install(programs, "claude", after_one_attempt(error))
    clock, check = ManualClock(start := time.time()), "test $(wc -l < lines) = 2"
    agent = CodingAgent("claude", workspace=folder, own_login=True, until=check, clock=clock, wait_out="2m")
    done = agent.run("The goal", run_id=RUN)
    assert (done.stop_reason, done.exit_status) == (Reason.OUTAGE, 4) and error in done.detail
    assert clock.now() - start > 60
    (folder / "mended").touch()
    assert agent.resume(RUN).stop_reason is Reason.COMPLETED


@pytest.mark.slow
def test_a_login_that_lapses_parks_the_run_without_a_wait(folder, programs):
    install(programs, "claude", after_one_attempt("Not logged in"))
    done = work(folder, until="false", cooldown=0.01)
    assert done.parked and "Not logged in" in done.detail and not events("model_failed")


def test_a_program_that_is_not_logged_in_fails_the_run_with_its_own_words(folder, programs):
    error = DONE | {"is_error": True, "result": "Not logged in"}
    install(programs, "claude", f"#!/bin/sh\n{prints(STARTED, error)}exit 1")
    done = work(folder, until="true", cooldown=0.01)
    assert done.stop_reason is Reason.ERROR and "Not logged in" in done.detail


def as_pi(text):
    return {"type": "message_update", "assistantMessageEvent": {"type": "text_end", "content": text}}


PI_LIMITED = {"type": "message_end", "message": {"errorMessage": "429 You have hit your usage limit."}}


def test_a_limit_after_some_words_is_waited_out_though_the_program_exits_with_0(folder, programs):
    first, second = prints(as_pi("Let me look."), PI_LIMITED), prints(as_pi("Done."))
    install(programs, "pi", f"#!/bin/sh\nif test -e began; then {second} else touch began; {first} fi")
    assert work(folder, "pi", clock=ManualClock()).content == "Done."


def test_an_error_that_the_program_got_past_is_no_failure(folder, programs):
    install(programs, "pi", "#!/bin/sh\n" + prints(PI_LIMITED, as_pi("Done.")))
    assert work(folder, "pi", clock=ManualClock()).content == "Done." and not events("model_failed")
