"""Runs of outside programs, on the page, in the exported file and in `show`."""

import re
import shlex
import sys
import threading
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from loopwarden.amounts import show_dollars
from loopwarden.outside import CodingAgent
from tests.gateway.programs import Served, ToolLoop
from tests.support.processes import cli, cli_json, start, until
from tests.support.provider import Answer, Provider
from tests.web.browsing import listed, opened, parts, press, region, standing, step, visit

PROGRAM = """
import json, os, sys, urllib.request

sys.excepthook = lambda kind, error, trace: print(error, file=sys.stderr)

def ask(prompt):
    body = json.dumps({"model": "test", "messages": [{"role": "user", "content": prompt}]}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

size = ask("Which size?")
open("size", "w").write(size + "\\n")
print("I tried", size)
"""
EMPTY = Answer(status=402)


@pytest.fixture(scope="module")
def relayed(shared):
    """A program whose sub-agent, in the middle of the main conversation, loops until it is nudged."""

    def script(seen):
        done = len(seen.results)
        if "x-claude-code-agent-id" in seen.headers:
            return ("shell", {"command": "pytest"}) if done < 3 else "I give up"
        return Answer(calls=[("shell", {"command": f"cat {done}"})], thinking=9) if done < 2 else "All done"

    def program(serving):
        session = {"x-claude-code-session-id": "one"}
        main = ToolLoop("messages", lambda given: f"ran {given['command']}", session)
        main(serving, 1)
        ToolLoop("messages", lambda given: "1 failed", session | {"x-claude-code-agent-id": "below"})(serving)
        main(serving)

    with Provider(script, price=(3, 15)) as server:
        result = Served(server, program, home=shared.home).run().result
    below = sum((seen.cost for seen in server.requests[1:5]), Decimal(0))
    return result, [show_dollars(cost) for cost in (server.bill - below, below)]


@pytest.mark.slow
def test_a_programs_calls_are_told_apart_by_conversation(page, show, relayed):
    result, (main, below) = relayed
    show(result)
    expect(step(page, 1).locator("> summary")).to_contain_text("7 model calls")
    detail = step(page, 1).locator(".detail")  # its only step is open already
    expect(detail.locator("> dl > dt")).to_have_text(["Conversation 1", "Conversation 2", "Guard", "Verdict"])
    expect(parts(detail, "Conversation 1")).to_contain_text(f"3 calls · charged {main}")
    expect(parts(detail, "Conversation 2")).to_contain_text(f"4 calls · charged {below}")
    lines = ["ran cat 0.*n 1", *["1 failed.*n 2"] * 3, "I give up.*n 2", "ran cat 1.*n 1", "All done.*n 1"]
    expect(detail.locator(".call > summary")).to_have_text([re.compile(line) for line in lines])
    corners = region(page, "Spend").locator("polyline").get_attribute("points").split()
    assert len(corners) > 3  # the spend rises inside the step


TALKER = """
import json, os, sys, urllib.request

for number in range(5):
    messages = [{"role": "system", "content": "Obey.\\n" * 80}, {"role": "user", "content": f"call {number}"}]
    body = json.dumps({"model": "test", "messages": messages}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


@pytest.mark.slow
def test_a_live_programs_step_has_its_system_prompt_and_keeps_its_scroll_and_selection(
    page, shared, tmp_path
):
    (tmp_path / "program.py").write_text(TALKER)
    has_been_read = threading.Event()
    with Provider(lambda seen: has_been_read.wait(60) and f"reply to {seen.messages[-1].text}") as server:
        flags = ["--run-id", "talker", "--home", shared.home, "--budget", "1", *server.flags()]
        with start("wrap", *flags, "--", sys.executable, "program.py", cwd=tmp_path) as process:
            try:
                until(lambda: server.count)
                visit(page, shared, "talker")
                system = opened(page, 1).locator("pre", has_text="Obey.").first
                system.evaluate("node => { node.scrollTop = 200; getSelection().selectAllChildren(node) }")
                has_been_read.set()
                expect(standing(page)).to_have_text("Complete")
                expect(step(page, 1).locator(".detail")).to_contain_text("reply to call 4")
            finally:
                has_been_read.set()
                process.kill()
    assert system.evaluate("node => node.scrollTop") == 200
    assert page.evaluate("String(getSelection())").count("Obey.") == 80


@pytest.mark.slow
def test_show_names_each_conversation_of_a_program(shared, relayed):
    result, (_, below) = relayed
    shown = cli("show", result.run_id, "--home", shared.home).stdout
    assert f"conversation 2 (anthropic:claude-test, 4 calls, charged {below}): Do the work" in shown
    assert 'conversation 1: shell("cat 1") -> ran cat 1' in shown


@pytest.mark.slow
def test_a_wrapped_command_is_run_again_only_once_that_is_approved_on_the_page(page, shared, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with Provider([Answer(status=402), "5"], price=(0, 10_000)) as server:
        money = ["--budget", "0.1", "--max-output-tokens", "10"]
        flags = ["--run-id", "wrapped", "--home", shared.home, *money, *server.flags()]
        assert cli("wrap", *flags, "--", sys.executable, "program.py", cwd=tmp_path).returncode == 4
        assert "loopwarden resume wrapped" in cli("show", "wrapped", "--home", shared.home).stdout
        visit(page, shared, "wrapped")
        press(page, "Resume")
        expect(region(page, "Question")).to_contain_text("Run it again from its start")
        press(page, "Approve")
        expect(standing(page)).to_have_text("Complete")
    expect(parts(opened(page, 1), "Reply")).to_contain_text(f"5charged {show_dollars(server.bill)}")
    expect(parts(step(page, 1), "Executing")).to_have_count(0)  # which would repeat the reply
    assert (tmp_path / "size").read_text() == "5\n"


@pytest.mark.slow
def test_a_coding_agents_attempts_have_their_calls_scores_and_diffs(page, shared, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "size").write_text("9\n")
    job = ["--workspace", tmp_path, "--score", "cat size", "--minimize", "--target", "1", "--sandbox", "off"]
    with Provider(["5", EMPTY, "1"]) as server:
        agent = ["--agent", f"{shlex.quote(sys.executable)} program.py {{prompt}}", *server.flags()]
        run = cli_json("run", "Shrink it", *job, *agent, "--budget", "1", "--home", shared.home, status=4)
        visit(page, shared, run["run_id"])
        press(page, "Resume")
        expect(standing(page)).to_have_text("Complete")
    expect(step(page, 1).locator("> summary")).to_contain_text(re.compile("I tried 5.*5 · kept"))
    detail = opened(page, 1)
    expect(parts(detail, "Request")).to_contain_text("Which size?")
    expect(detail.locator(".added, .removed")).to_have_text(["-9", "+5"])
    expect(parts(detail, "Note")).to_have_count(0)


@pytest.mark.slow
def test_a_run_with_its_own_login_is_not_shown_as_free(page, shared, tmp_path):
    options = {"own_login": True, "workspace": tmp_path, "sandbox": "off", "home": shared.home}
    run = CodingAgent("echo {prompt}", **options).run("On a subscription").run_id
    visit(page, shared)
    expect(listed(page, "On a subscription").locator(".spend")).to_have_text("not counted")
    listed(page, "On a subscription").click()
    expect(region(page, "Totals")).to_contain_text("Not counted")
    expect(parts(opened(page, 1), "Reply")).to_be_visible()
    assert "$" not in page.locator("main").inner_text() + cli("show", run, "--home", shared.home).stdout
