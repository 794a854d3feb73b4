"""A coding agent's run is steered and resumed as any run is. The program here is the stand-in."""

import asyncio
import json
import signal

import pytest

from loopwarden import Controller, Reason, Settings, UsageError, launch, open_store
from loopwarden.outside import CodingAgent
from tests.outside.runs import COMMAND, RUN, begin, events, result, run, said, shell
from tests.support.processes import cli, finish, until
from tests.support.provider import Answer, Provider
from tests.workspace.jobs import fill, sleeper

pytestmark = pytest.mark.usefixtures("programs")
MADE = ("--until", "ls made", "--budget", "1")


def dear(command):
    """At $100 a million tokens, this leaves no room for another call under 95% of a $0.50 budget."""
    return Answer(calls=[shell(command)], output_tokens=3900)


def parked(server, folder, **options):
    upstream = {"base_url": server.url, "price": server.price, "cooldown": 0.01}
    agent = CodingAgent("claude", workspace=folder, until="ls made", budget=0.5, **upstream | options)
    assert agent.run("The goal", run_id=RUN).stop_reason is Reason.ESCALATION
    return agent


@pytest.mark.slow
def test_after_a_pause_the_conversation_goes_on_with_what_was_said_and_with_env(folder, monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", "first")
    sleep, sleeping = sleeper()
    with Provider(
        [shell("echo $DATA_TOKEN"), shell(sleep), shell("echo $DATA_TOKEN > made"), "Made."]
    ) as server:
        check = 'test "$(cat made)" = "$DATA_TOKEN"'
        process = begin(server, folder, "claude", "--until", check, "--budget", "1", "--env", "DATA_TOKEN")
        until(sleeping)
        cli("pause", RUN)
        assert (finish(process).returncode, sleeping()) == (4, 0)
        monkeypatch.delenv("DATA_TOKEN")
        assert "DATA_TOKEN" in cli("resume", RUN).stderr
        assert cli("resume", RUN, "--say", "Be quick.", env={"DATA_TOKEN": "second"}).returncode == 0
    assert server.requests[-1].results[0] == "first" and (folder / "made").read_text() == "second\n"
    assert "You were interrupted" in said(server.requests[-1]) and "Be quick." in said(server.requests[-1])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["live", "after kill -9"])
def test_a_cancel_leaves_the_best_version_and_no_process(how, folder, home, monkeypatch):
    fill(folder, {"n": "5"})
    sleep, sleeping = sleeper()
    with Provider([shell(f"echo 1 > n; {sleep}")]) as server:
        process = begin(server, folder, "claude", "--score", "cat n", "--maximize", "--budget", "1")
        until(sleeping)
        if how != "live":
            process.send_signal(signal.SIGKILL)
            finish(process)
            until(lambda: not sleeping())
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        assert cli("cancel", RUN).returncode == 0
        finish(process) if how == "live" else None
    assert (result().stop_reason, (folder / "n").read_text(), sleeping()) == (Reason.CANCELLED, "5", 0)
    assert not list(home.glob("snapshots/*/scratch/*"))


@pytest.mark.slow
def test_an_escalation_notifies_and_after_approve_the_work_goes_on(folder, tmp_path):
    with Provider([dear("touch made"), "Made."], price=(0, 100)) as server:
        parked(server, folder, notify_command=f"cat >> {tmp_path}/told").approve(RUN, budget=1)
        assert json.loads((tmp_path / "told").read_text())["stop_reason"] == "escalation"
        # It is given no address and no price, so they come from the record.
        done = CodingAgent("claude", workspace=folder, until="ls made").resume(RUN)
    assert (done.stop_reason, done.steps, done.cost) == (Reason.COMPLETED, 1, server.bill)
    assert len(server.requests[-1].results) == 1


@pytest.mark.slow
@pytest.mark.parametrize("settled_by", ["approve", "a raised budget"])
def test_the_program_is_not_started_while_its_question_is_open(settled_by, folder):
    cli("budget", "set", "team", "0.5")
    with Provider([dear("touch made"), "Made."], price=(0, 100)) as server:
        agent = CodingAgent(
            "claude",
            workspace=folder,
            until="ls made",
            shared_budget="team",
            cooldown=0.01,
            base_url=server.url,
            price=server.price,
        )
        question, asked = agent.run("The goal", run_id=RUN).question, len(events("asked"))
        assert (agent.resume(RUN).question, len(events("asked"))) == (question, asked) and question
        cli("approve", RUN) if settled_by == "approve" else cli("budget", "set", "team", "2")
        assert agent.resume(RUN).stop_reason is Reason.COMPLETED


@pytest.mark.slow
def test_a_resume_can_change_the_model_for_good_but_not_the_job(folder):
    with Provider([dear("touch made"), "Made."], price=(0, 100)) as server:
        agent = parked(server, folder)
        agent.approve(RUN, budget=1)
        with pytest.raises(UsageError, match="needs the extension Workspace"):
            CodingAgent("claude", workspace=folder, until="true").resume(RUN)
        with pytest.raises(UsageError, match="thinking has no meaning"):
            agent.resume(RUN, thinking="high")
        with pytest.raises(UsageError, match="no price is known"):
            agent.resume(RUN, model="compatible:other", base_url=server.url)
        agent.resume(RUN, model="compatible:other", base_url=server.url, price="0,100")
    assert server.requests[-1].body["model"] == "other"
    stored = open_store().spec(RUN).settings
    assert (stored["model"], stored["until"], stored["agent"]) == ("compatible:other", "ls made", "claude")


@pytest.mark.slow
def test_a_conversation_that_cannot_be_resumed_is_begun_again(folder, home):
    with Provider([dear("touch made"), "Made."], price=(0, 100)) as server:
        agent = parked(server, folder)
        [conversation] = home.glob("copies/*/program/*-*-*-*-*")
        conversation.unlink()
        agent.approve(RUN, budget=1)
        assert agent.resume(RUN).stop_reason is Reason.COMPLETED
    [prompt] = server.requests[-1].messages
    assert "The goal" in prompt.text


@pytest.mark.slow
def test_a_long_outage_ends_the_program_and_is_waited_out(folder):
    limited = Answer(status=429, headers={"retry-after": "3600"})
    with Provider([shell("touch made"), limited, "Made."]) as server:
        process = begin(server, folder, "claude", *MADE, "--wait-out", "2h")
        until(lambda: server.count and result().stop_reason is Reason.WAITING_OUT)
        process.terminate()
        assert finish(process).returncode == 4
        assert cli("resume", RUN, "--wait-out", "3h").returncode == 0  # a change tries at once
    assert len(server.requests[-1].results) == 1


@pytest.mark.slow
def test_continue_passes_on_the_lessons_and_the_users_words(folder):
    fill(folder, {"n": "1"})
    script = [reply for number in (5, 6, 7) for reply in (shell(f"echo {number} > n"), f"I tried {number}.")]
    with Provider(script) as server:
        run(server, folder, "claude", "--score", "cat n", "--maximize", "--max-steps", "1", "--budget", "1")
        done = cli("continue", RUN, "--say", "Go higher.", "--target", "7", "--max-steps", "5")
    assert done.returncode == 0, done.stderr
    for seen in server.requests[2::2]:
        assert "I tried 5." in said(seen) and said(seen).count("Go higher.") == 1


@pytest.mark.slow
def test_continue_from_a_step_goes_back_to_its_folder_and_can_change_the_program(folder):
    fill(folder, {"n": "1"})
    script = [reply for number in (5, 6) for reply in (shell(f"echo {number} > n"), f"I tried {number}.")]
    with Provider([*script, shell("cat n"), "Done."]) as server:
        job = {"workspace": folder, "score": "cat n", "maximize": True, "max_steps": 2}
        CodingAgent("claude", base_url=server.url, price=server.price, **job).run("The goal", run_id=RUN)
        asyncio.run(
            launch.continuing(
                open_store(), RUN, Settings(), {"agent": COMMAND, "max_steps": 1}, from_step=1
            ).go()
        )
    last = server.requests[-1]
    assert last.results == ["5"] and "I tried 5." in said(last) and "I tried 6." not in said(last)


def test_as_a_child_it_is_under_its_parents_cap(folder, bubblewrap):
    with Provider(lambda seen: dear(f"echo {seen.number}"), price=(0, 100)) as server:
        child = CodingAgent("claude", workspace=folder, base_url=server.url, price=server.price)
        parent = Controller(0.6, home=open_store(), on_escalate="continue", cooldown=0.01)
        parent.on_enter_execute(lambda ctx: child.run("The goal", parent=ctx).content)
        done = parent.run()
    assert done.stop_reason is Reason.BUDGET and 0.5 <= done.cost == server.bill <= 0.6


@pytest.mark.slow
def test_what_is_said_to_a_live_run_reaches_the_program_within_its_attempt(folder, home):
    wait = "touch waiting; until test -e go; do sleep 0.05; done"
    with Provider([shell(wait), "Done."]) as server:
        process = begin(server, folder, "claude", "--budget", "1")
        until(lambda: any(home.glob("copies/*/copy/waiting")))
        open_store().say(RUN, "Use tabs.")
        (next(home.glob("copies/*/copy")) / "go").touch()
        assert finish(process).returncode == 0
    assert "Use tabs." in said(server.requests[1]) and len(events("said")) == 1
