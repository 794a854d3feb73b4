"""The job with a stand-in for a coding agent."""

import os
import re

import pytest

from loopwarden import Agent, Reason, Settings, UsageError, launch, open_store
from loopwarden.outside import CodingAgent
from tests.outside.runs import COMMAND, RUN, events, install, result, run, said, shell
from tests.support.processes import cli
from tests.support.provider import KEY, Answer, Provider
from tests.workspace.jobs import fill, sleeper

pytestmark = pytest.mark.usefixtures("programs")
HIGHEST = {"score": "cat n", "maximize": True}


def work(server, folder, agent="claude", goal="The goal", **options):
    upstream = {"base_url": server.url, "price": server.price} if server else {}
    return CodingAgent(agent, workspace=folder, cooldown=0.01, **upstream | options).run(goal, run_id=RUN)


def tries(*numbers):
    return [reply for number in numbers for reply in (shell(f"echo {number} > n"), f"I tried {number}.")]


def test_the_checks_output_is_the_next_prompt_of_the_same_conversation(folder, sandbox, home):
    with Provider(["Nothing to do.", shell("touch made"), "Made."]) as server:
        done = work(server, folder, until="ls made", budget=1, sandbox=sandbox, system="Be brief.")
    assert (done.stop_reason, done.content) == (Reason.COMPLETED, "Made.")
    assert (done.steps, done.tool_calls, done.cost) == (2, 1, server.bill)
    first, _, second = server.requests[1].messages
    assert "The goal" in first.text and "Be brief." in first.text
    assert second.text.startswith("The check fails.") and "made" in second.text
    assert not list(home.glob("snapshots/*/scratch/*")), "its home goes when the run ends"


@pytest.mark.slow
def test_a_command_gets_the_whole_prompt_each_time_as_one_argument(folder):
    fill(folder, {"CLAUDE.md": "Use tabs."})
    goal = '- it\'s $(touch planted) `touch planted`; "quoted" {prompt}'
    with Provider(["Nothing to do.", shell("touch made"), "Made."]) as server:
        done = work(server, folder, COMMAND, goal, until="ls made", budget=1)
    assert (done.steps, done.content, sorted(os.listdir(folder))) == (2, "Made.", ["CLAUDE.md", "made"])
    [again] = server.requests[1].messages
    assert (
        again.text.startswith(f" {goal}") and "The check fails." in again.text and "Use tabs." in again.text
    )


@pytest.mark.parametrize("agent", ["claude", COMMAND], ids=["on standard input", "as an argument"])
def test_a_long_prompt_reaches_the_program(agent, folder):
    with Provider(["Done."]) as server:
        assert work(server, folder, agent, f"start {'é' * 70_000} end", budget=1).content == "Done."
    prompt = said(server.requests[0])
    assert (
        prompt.startswith("start") and "é end" in prompt and ("[... cut ...]" in prompt) == (agent == COMMAND)
    )


@pytest.mark.slow
@pytest.mark.parametrize("keep_context", [False, True])
def test_an_optimiser_keeps_the_best_and_starts_each_attempt_afresh_unless_told(keep_context, folder):
    fill(folder, {"n": "1", "rules": "as they were", "AGENTS.md": "Use tabs.", "CLAUDE.md": "Be brief."})
    script = [*tries(5), shell("echo 3 > n; echo changed > rules; echo idea >> notes"), "I tried 3."]
    with Provider(script) as server:
        options = {"patience": 1, "protect": "rules", "keep": "notes", "keep_context": keep_context}
        done = work(server, folder, **HIGHEST, budget=1, **options)
    assert done.stop_reason is Reason.NO_IMPROVEMENT
    left = {name: (folder / name).read_text().strip() for name in ("n", "rules", "notes")}
    assert left == {"n": "5", "rules": "as they were", "notes": "idea"}
    second = server.requests[2]
    assert len(second.messages) == (5 if keep_context else 1)
    assert all(words in said(second) for words in ("The goal", "scored 5"))
    assert "Use tabs." in second.system  # the program itself reads only CLAUDE.md where there is one


def test_the_program_sees_the_checks_home_and_nothing_that_leads_elsewhere(folder, sandbox, monkeypatch):
    elsewhere = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_MODEL": "other"}
    kept = {"TZ": "kept", "XDG_CONFIG_HOME": "/nowhere"}
    for name, value in (elsewhere | kept | {"http_proxy": "http://127.0.0.1:1"}).items():
        monkeypatch.setenv(name, value)
    with Provider([shell("touch ~/installed && env"), "Done."]) as server:
        done = work(server, folder, budget=1, sandbox=sandbox, until="test -e ~/installed", max_steps=1)
    seen = dict(re.findall(r"(?m)^(\w+)=(.*)", server.requests[1].results[0]))
    assert kept.items() <= seen.items() and not seen.keys() & elsewhere.keys() and KEY not in seen.values()
    assert done.stop_reason is Reason.COMPLETED
    assert os.listdir(os.environ["HOME"]) == ([] if sandbox == "on" else ["installed"])


@pytest.mark.parametrize("allow_network", [False, True])
def test_in_the_sandbox_it_reaches_only_the_gateway_unless_allowed(allow_network, folder, bubblewrap):
    def script(seen):
        address = server.url.split("/")[2].replace(":", "/")
        return "Done." if seen.results else shell(f"bash -c ': > /dev/tcp/{address}' && echo reached")

    with Provider(script) as server:
        work(server, folder, budget=1, allow_network=allow_network)
    assert (server.requests[1].results == ["reached"]) == allow_network


def test_the_script_of_a_notify_command_is_protected(folder):
    fill(folder, {"tell.sh": "true"})
    with Provider([shell("echo false > tell.sh"), "Done."]) as server:
        work(server, folder, budget=1, notify_command=f"sh {folder}/tell.sh")
    assert (folder / "tell.sh").read_text() == "true"


def test_work_is_judged_even_if_the_program_then_fails(folder):
    with Provider([shell("touch made; kill -9 $PPID")]) as server:
        done = work(server, folder, until="ls made", budget=1)
    assert done.stop_reason is Reason.COMPLETED


def test_with_no_check_a_program_that_fails_is_tried_again(folder):
    with Provider([shell("kill -9 $PPID"), "Done."]) as server:
        done = work(server, folder, budget=1)
    assert (done.steps, done.content) == (1, "Done.")
    assert "You were interrupted" in said(server.requests[1])


@pytest.mark.slow
def test_a_program_that_cannot_start_fails_the_run_with_its_own_words(folder, programs):
    install(programs, "claude", "#!/bin/sh\necho unknown option >&2; exit 64")
    done = work(None, folder, until="true", budget=1)
    assert done.stop_reason is Reason.ERROR and "claude exited with status 64: unknown option" in done.detail


@pytest.mark.slow
def test_a_script_whose_interpreter_is_missing_says_so(folder, programs, sandbox):
    install(programs, "claude", "#!/no/such/python\n")
    detail = work(None, folder, until="true", budget=1, sandbox=sandbox).detail
    assert "claude" in detail and "No such file" in detail and 'File "' not in detail


@pytest.mark.slow
def test_a_refused_request_fails_the_run_whatever_the_exit_status(folder):
    with Provider([]) as server:
        agent = CodingAgent(f"sh -c '\"$@\"; true' sh {COMMAND}", workspace=folder, until="true", budget=1)
        done = agent.run("The goal")
    assert done.stop_reason is Reason.ERROR and "--price" in done.detail and not server.count


@pytest.mark.slow
def test_a_program_that_does_nothing_is_stopped_but_a_slow_reply_is_waited_for(folder):
    sleep, sleeping = sleeper()
    with Provider([Answer(calls=[shell(f"touch made; {sleep}")], latency=3)]) as server:
        done = work(server, folder, COMMAND, until="ls made", budget=1, command_timeout=2)
    assert (done.stop_reason, done.guards_hit, sleeping()) == (Reason.COMPLETED, ("idle",), 0)


def test_a_run_with_no_bound_gets_default_limits(folder):
    with Provider(["Done."]) as server:
        work(server, folder)
    policy = open_store().started(RUN).policy
    assert (policy.max_steps, policy.max_tokens) == (30, 1_000_000)


@pytest.mark.slow
def test_calls_tool_calls_and_costs_show_in_the_record(folder):
    with Provider([shell("echo hello > made"), "Made."]) as server:
        done = run(server, folder, "claude", "--until", "ls made", "--budget", "1")
    assert (done.returncode, done.stdout) == (0, "Made.\n")
    shown, report = cli("show", RUN).stdout, cli("report", RUN, "--markdown").stdout
    assert "echo hello > made" in shown and "Made." in shown
    assert "| made | 1 | 0 |" in report and f"| anthropic:claude-test | ${result().cost}" in report
    assert "| claude |" not in report and len(events("replied")) == 2


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("other", {}, "one of claude, codex, opencode, pi, aider, with any flags for it, or a command"),
        ("no-such-program {prompt}", {}, "there is no program no-such-program"),
        ("sh -c 'echo {prompt}'", {}, "an argument of its own"),
        ("echo {prompt} | cat", {}, "no shell"),
        ("echo '{prompt}", {}, "cannot be read"),
        (f"echo --api-key {KEY} {{prompt}}", {}, "holds a real key"),
        ("claude", {"workspace": None}, "needs a workspace"),
        ("claude", {"thinking": "high"}, "thinking has no meaning with --agent"),
        ("claude", {"mcp": "python server.py"}, "mcp has no meaning with --agent"),
        ("claude", {"model": "openai:gpt-6.3-astra"}, "does not translate"),
        ("claude", {"model": "anthropic:unlisted", "budget": 1}, "--price"),
        ("claude", {"maximize": True}, "needs a score"),
        ("claude", {"own_login": True, "budget": 5}, "budget cannot be kept"),
        ("claude", {"own_login": True, "max_tokens": 5}, "max_tokens cannot be kept"),
        ("claude", {"own_login": True, "price": "1,2"}, "price has no meaning with --own-login"),
        (None, {"own_login": True}, "add --agent"),
    ],
)
def test_what_cannot_work_is_refused_before_any_record(agent, options, message, folder):
    with pytest.raises(UsageError, match=re.escape(message)):
        launch.build(Settings(**{"agent": agent, "workspace": folder} | options)).run("The goal")
    assert open_store().runs() == []


@pytest.mark.slow
def test_a_missing_key_is_refused_before_any_record(folder, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    done = run(None, folder, "claude", "--budget", "1")
    assert done.returncode == 2 and "ANTHROPIC_API_KEY" in done.stderr and open_store().runs() == []
    assert "--own-login" in done.stderr and "--model ollama:" in done.stderr


def test_what_only_our_own_agent_can_do_is_refused(folder):
    agent = CodingAgent("claude", workspace=folder)
    with pytest.raises(UsageError, match="no dry run"):
        agent.dry_run("The goal")
    with pytest.raises(UsageError, match="a fleet cannot run"):
        agent.enqueue("The goal", queue="any")
    with pytest.raises(UsageError, match="no event 'tool_call'"):
        agent.on("tool_call", print)
    with pytest.raises(UsageError, match="CodingAgent"):
        Agent(agent="claude")
