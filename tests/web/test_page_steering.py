"""Answering a run, and telling it something, from the page."""

import itertools
import re
import secrets

import pytest
from playwright.sync_api import expect

from loopwarden import Agent, open_store, tool
from loopwarden.testing import ScriptedModel
from tests.support.postgres import shared_cluster
from tests.support.processes import cli, cli_json, finish, start, until
from tests.support.provider import Answer, Provider
from tests.support.temporal import new_fleet, shared_temporal, worker
from tests.web.browsing import listed, opened, parts, press, region, standing, step, visit
from tests.web.serving import MARKUP, STUCK, echoes, live, scripted, serve

LIMIT = Answer(status=429, headers={"retry-after": 5 * 3600})
TOOLS = """
from pathlib import Path
from loopwarden import tool

@tool(approval=True)
def write():
    Path("written").touch()
"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Tell the run").fill(text)
    press(page, "Say")


@pytest.fixture
def waiting_pair(shared):
    """Two runs that wait on one shared budget of $1, each with a ten-cent call left to make."""
    name, store = f"team-{secrets.token_hex(2)}", open_store(shared.home)
    store.budgets.set(name, 1)
    sums = (("calculate", {"expression": f"{number} + 1"}) for number in itertools.count())
    script = (Answer(calls=[next(sums)], output_tokens=cents * 10) for cents in [10] * 8 + [6])
    with Provider(itertools.chain(script, ["done", "done"]), price=(0, 1000)) as provider:
        settings = {"base_url": provider.url, "price": "0,1000", "max_output_tokens": 100, "cooldown": 0}
        agent = Agent("compatible:test", home=store, shared_budget=name, **settings)
        runs = [agent.run(f"Draw on {name}") for _ in range(2)]
        assert [run.stop_reason for run in runs] == ["escalation"] * 2
        yield name, *(run.run_id for run in runs)


@pytest.mark.slow
def test_a_denial_is_shown_on_the_other_run_and_a_raise_supersedes_it(page, shared, waiting_pair):
    name, first, second = waiting_pair
    visit(page, shared, first)
    press(page, "Deny")
    expect(region(page, "Outcome")).to_contain_text("Denied")
    visit(page, shared, second)
    expect(region(page, "Next")).to_contain_text(re.compile("Denied.*unless the budget is raised first"))
    expect(button(page, "End as denied")).to_be_visible()
    open_store(shared.home).budgets.set(name, 2)
    expect(region(page, "Next")).to_contain_text("has been raised to $2.00")
    press(page, "Resume")
    expect(standing(page)).to_have_text("Complete")


@pytest.mark.slow
def test_a_question_has_todays_balance_and_an_approval_resumes_all_that_waited(page, shared, waiting_pair):
    name, first, second = waiting_pair
    visit(page, shared, first)
    expect(region(page, "Question")).to_contain_text("$0.14 left of $1.00")
    scripted(shared.home, "small", ["ok"], shared_budget=name, price=(0, 10_000), max_output_tokens=1)
    expect(region(page, "Question")).to_contain_text("$0.13 left of $1.00")
    # The server grants at most $1, so a field for a higher cap could accept nothing.
    expect(page.get_by_label("New cap")).to_have_count(0)
    expect(region(page, "Question")).to_contain_text(f"loopwarden approve {first} --budget")
    press(page, "Approve")
    expect(standing(page)).to_have_text("Complete")
    shared.reaches(second, "complete")


@pytest.mark.slow
def test_an_approved_run_works_in_its_own_folder_and_parks_for_want_of_its_key(page, shared, tmp_path):
    def script(seen):
        if "secret" not in seen.headers.get("authorization", ""):
            return Answer(status=401)
        return "done" if seen.results else ("write", {})

    (tmp_path / "tools.py").write_text(TOOLS)
    key, where = {"LOOPWARDEN_API_KEY": "secret"}, ["--home", shared.home]
    with Provider(script) as provider:
        flags = ["--tools", "tools.py", *where, *provider.flags()]
        run = cli_json("run", "go", *flags, cwd=tmp_path, env=key, status=4)["run_id"]
        visit(page, shared, run)
        press(page, "Approve")
        expect(region(page, "Outcome")).to_contain_text(re.compile("Provider refused.*401"))
        expect(standing(page)).to_have_text("Needs you")
        assert ((tmp_path / "written").exists(), (shared.home / "written").exists()) == (True, False)
        assert cli_json("resume", run, *where, env=key)["content"] == "done"
    expect(standing(page)).to_have_text("Complete")


@pytest.mark.slow
def test_a_run_with_tools_in_code_shows_its_answer_and_what_to_do_next(page, shared):
    @tool(approval=True)
    def deploy() -> str:
        return "deployed"

    agent = Agent(ScriptedModel([("deploy", {}), "it is out"]), [deploy], home=shared.home)
    run = agent.run("Ship it").run_id
    visit(page, shared, run)
    press(page, "Approve")
    expect(region(page, "Next")).to_be_visible()
    page.reload()
    expect(region(page, "Next")).to_contain_text(re.compile(f'Approved.*deploy.*resume\\("{run}"\\)'))
    expect(button(page, "Resume")).to_have_count(0)
    page.get_by_role("link", name="Runs").click()
    expect(listed(page, "Ship it")).to_contain_text("Approved, and not yet resumed")
    assert agent.resume(run).content == "it is out"


@pytest.mark.slow
def test_one_call_left_and_a_decimal_comma_are_worded_rightly(page, shared):
    run = scripted(shared.home, "count", echoes(1, 20), budget=20, budget_unit="calls", cooldown=0)
    visit(page, shared, run.run_id)
    expect(region(page, "Question")).to_contain_text("1 call left")
    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Goal", exact=True).fill(STUCK)
    page.get_by_label("Budget", exact=True).fill("0,10")
    press(page, "Start run")
    expect(page.get_by_role("alert")).to_have_text(re.compile("write 0.10$"))


@pytest.mark.slow
def test_words_from_the_box_wait_in_sight_and_reach_the_model_once(page, shared):
    heard = []

    def listen(request):
        heard.extend(message.text for message in request.messages if message.role == "user")
        return "done"

    with live(shared.home, "spoken-to") as reply:
        visit(page, shared, "spoken-to")
        expect(step(page, 1)).to_contain_text("In progress")
        say(page, MARKUP)
        expect(page.get_by_text(f"Not read yet: {MARKUP}")).to_be_visible()
        expect(page.get_by_label("Tell the run")).to_be_empty()
        reply(*echoes(1, 2), listen)
        expect(standing(page)).to_have_text("Complete")
    assert heard == ["Go on", MARKUP]
    expect(page.get_by_text("Not read yet")).to_have_count(0)
    expect(page.get_by_label("Tell the run")).to_be_hidden()
    said = page.locator(".step", has=page.locator(".tag", has_text="said"))
    expect(parts(opened(page, said.get_attribute("data-step")), "Said")).to_have_text(MARKUP)


@pytest.mark.slow
def test_a_long_wait_counts_down_in_one_zone_and_its_own_process_tries_now_when_asked(page, shared):
    with Provider([LIMIT, LIMIT, "done"]) as provider:
        flags = ["--run-id", "waits", "--home", shared.home, "--wait-out", "8h", *provider.flags()]
        with start("run", "Wait for it", *flags, env={"TZ": "JST-9"}) as process:
            try:
                page.clock.install()
                visit(page, shared)
                expect(listed(page, "Wait for it")).to_contain_text(re.compile("Goes on.*Cooling down"))
                due = shared.get("runs/waits")["resume_at"]
                at = page.evaluate(
                    "at => new Date(at * 1000).toLocaleTimeString([], {timeStyle: 'short'})", due
                )
                listed(page, "Wait for it").click()
                expect(region(page, "Outcome")).to_contain_text(re.compile(f"goes on by itself.*{at}.*429"))
                expect(parts(opened(page, 1), "Wait")).to_contain_text("429")
                expect(page.locator("main")).not_to_contain_text("JST")
                expect(page).to_have_title(re.compile("Wait for it · loopwarden"))
                page.clock.fast_forward("02:30:00")
                expect(region(page, "Outcome")).to_contain_text("(in 2h ")
                press(page, "Try now")
                until(lambda: (shared.get("runs/waits")["resume_at"] or 0) not in (0, due))
                assert provider.count == 2  # one try, and it waits again
                press(page, "Try now")
                expect(region(page, "Outcome")).to_have_text("Resultdone")
                assert finish(process).returncode == 0
            finally:
                process.kill()
    assert shared.post("runs/waits/retry").status_code == 409


@pytest.mark.slow
def test_a_raised_cap_shows_before_the_run_has_taken_it_up(page, shared):
    money = {"price": (0, 10_000), "max_output_tokens": 1, "budget": "0.05", "cooldown": 0}
    visit(page, shared, scripted(shared.home, "Raise me", echoes(1, 9), **money).run_id)
    page.get_by_label("New cap").fill("0.75")
    press(page, "Approve")
    expect(region(page, "Next")).to_contain_text("This server cannot resume it")
    expect(region(page, "Totals")).to_contain_text("of $0.75")
    page.get_by_role("link", name="Runs").click()
    expect(listed(page, "Raise me")).to_contain_text("of $0.75")


@pytest.mark.slow
@pytest.mark.parametrize("tools", [[], ["--tools", "tools.py"]], ids=["here", "in its own folder"])
def test_an_ended_run_is_continued_with_a_hint_under_the_servers_cap(page, shared, tmp_path, tools):
    (tmp_path / "tools.py").write_text(TOOLS)
    with Provider([("clock", {}), "it is late"]) as provider:
        flags = ["--max-steps", "1", "--home", shared.home, *tools, *provider.flags()]
        old = cli_json("run", "Tell the time", *flags, cwd=tmp_path, status=3)["run_id"]
        visit(page, shared, old)
        page.get_by_label("Continue with").fill("--just say it")
        page.get_by_label("Budget in $").fill("2")
        press(page, "Continue")
        expect(page.get_by_role("alert")).to_contain_text("at most $1.00")
        page.get_by_label("Budget in $").clear()
        press(page, "Continue")
        expect(region(page, "Outcome")).to_contain_text("it is late")
        expect(region(page, "Totals")).to_contain_text("of $1.00")  # the old run had no cap
        expect(page.get_by_role("link", name=old)).to_be_visible()
        again = shared.post(f"runs/{old}/continue", run_id=page.url.rpartition("/")[2])
        assert (again.status_code, provider.count) == (202, 2)
    assert "--just say it" in provider.requests[-1].messages[-1].text


@pytest.mark.slow
def test_a_wait_whose_process_was_killed_no_longer_promises_to_go_on(page, shared):
    with Provider([LIMIT]) as provider:
        flags = ["--run-id", "killed", "--home", shared.home, "--wait-out", "8h", *provider.flags()]
        with start("run", "Be killed", *flags) as process:
            try:
                visit(page, shared)
                expect(listed(page, "Be killed")).to_contain_text("Goes on")
                listed(page, "Be killed").click()
            finally:
                process.kill()
    expect(region(page, "Outcome")).to_contain_text("will not go on until it is resumed")
    expect(region(page, "Outcome")).not_to_contain_text("by itself")
    expect(button(page, "Resume")).to_be_visible()
    assert "so it will not go on" in cli("show", "killed", "--home", shared.home).stdout


@pytest.mark.slow
def test_a_workers_run_on_postgresql_is_watched_told_something_and_approved(page, home, monkeypatch):
    new_fleet(monkeypatch, shared_temporal(), shared_cluster().new_database())
    with Provider([("write", {}), "written, as you asked"]) as provider:
        agent = f"writer = Agent('compatible:test', [write], base_url='{provider.url}', price='1,2')"
        (home / "agents.py").write_text(f"from loopwarden import Agent{TOOLS}\n{agent}")
        with worker("agents.py", "--recheck", "0.5") as process, serve() as server:
            until(lambda: "serving" in process.log.read_text())
            visit(page, server)
            assert cli("submit", "writer", "Write the file").returncode == 0
            expect(page).to_have_title("(1) loopwarden")
            listed(page, "Write the file").click()
            say(page, "Keep it short")
            expect(page.get_by_text("Not read yet: Keep it short")).to_be_visible()
            press(page, "Approve")
            expect(region(page, "Outcome")).to_contain_text("written, as you asked")
            expect(parts(opened(page, 1), "Answer")).to_have_text("Approved")
    assert provider.requests[-1].messages[-1].text == "Keep it short"
    assert (home / "written").exists() and not list(home.glob("*.db"))
