import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from loopwarden import Agent, Controller, launch, open_store
from loopwarden.settings import Settings
from loopwarden.testing import ScriptedModel
from tests.support.processes import finish, start, until
from tests.support.provider import Answer, Provider
from tests.web.browsing import lit, opened, press, region, step, try_example, visit
from tests.web.serving import MARKUP, echo, full_of_markup, scripted, serve


@pytest.mark.slow
def test_a_result_is_remembered_across_a_restart_and_a_failure_leaves_it(page):
    with serve() as server:
        visit(page, server)
        try_example(page, "Calculate and remember")
        expect(region(page, "Outcome")).to_contain_text("17 × 23 = 391")
        expect(lit(page)).to_have_text("Complete")
        expect(page.locator(".move")).to_have_count(19)
        expect(opened(page, 1)).to_contain_text(
            re.compile("goal.*Calculate 17.*output capped.*expression.*391", re.S)
        )
        expect(opened(page, 2)).to_contain_text("result of calculate391")
    with serve(port=server.port) as server:
        page.get_by_role("link", name="loopwarden").click()
        page.get_by_label("Token", exact=True).fill(server.token)
        press(page, "Unlock")
        try_example(page, "Recall")
        expect(region(page, "Outcome")).to_contain_text("launch score is 391")
        try_example(page, "Fail")
        expect(region(page, "Outcome")).to_contain_text("Nothing was saved")
        expect(opened(page, 1).locator("pre.bad")).to_contain_text("zero")
        page.get_by_role("link", name="Runs").click()
        expect(region(page, "Memories")).to_contain_text("391")
        page.get_by_label("Search runs").fill("recall")
        expect(page.locator(".runs li")).to_have_count(1)


@pytest.mark.slow
@pytest.mark.usefixtures("no_grace")
def test_a_run_of_another_process_is_watched_live_then_paused_resumed_and_cancelled(page, shared):
    slow = Answer("late", latency=600)
    with Provider([("calculate", {"expression": "6 * 7"}), slow, ("clock", {}), slow]) as provider:
        flags = ["--run-id", "elsewhere", "--home", shared.home, "--budget", "1", *provider.flags()]
        with start("run", "Take your time", *flags) as process:
            try:
                visit(page, shared)
                page.get_by_role("link", name="Take your time").click()
                expect(step(page, 1)).to_contain_text("42")
                expect(step(page, 2)).to_contain_text("In progress")
                expect(lit(page)).to_have_text("Planning")
                expect(page.locator(".threshold")).to_have_count(4)
                press(page, "Pause")
                expect(lit(page)).to_have_text("Cooldown")
                expect(step(page, 2)).not_to_contain_text("In progress")
                expect(region(page, "Spend")).to_contain_text("uncertain")
                expect(region(page, "Totals")).to_contain_text(re.compile("Uncertain.*No provider confirmed"))
                assert finish(process).returncode == 4
            finally:
                process.kill()
        press(page, "Resume")
        expect(step(page, 2)).to_contain_text("clock()")
        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Cancel run")
        expect(region(page, "Outcome")).to_contain_text("Cancelled")


@pytest.mark.slow
@pytest.mark.usefixtures("no_grace")
def test_the_page_follows_a_run_again_once_its_server_is_back(page):
    env = {"LOOPWARDEN_TOKEN": "the-same"}
    with Provider([("clock", {}), Answer("late", latency=600), "finished"]) as provider:
        with serve(*provider.flags(), env=env) as server:
            page.goto(f"{server.url}/#token=the-same")
            page.get_by_label("Goal", exact=True).fill("Outlast the server")
            page.get_by_label("Mode").select_option("live")
            press(page, "Start run")
            expect(step(page, 2)).to_be_visible()
            until(lambda: provider.count == 2)
        expect(page.get_by_text("Reconnecting")).to_be_visible()
        with serve(port=server.port, env=env):
            press(page, "Resume")
            expect(region(page, "Outcome")).to_contain_text("finished")
            expect(page.locator(".step")).to_have_count(2)


@pytest.mark.slow
def test_an_escalation_is_approved_and_a_guard_followed_by_keyboard_alone(page, shared):
    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(":focus").and_(name).count():
                return
        raise AssertionError(f"Tab never reaches {name}")

    visit(page, shared)
    tab_to(page.get_by_role("button", name="Run low on budget"))
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(region(page, "Question")).to_contain_text("Go on past 95%")
    tab_to(page.get_by_label("New cap"))
    page.keyboard.type("5\n")
    expect(page.locator(".problem")).to_contain_text("at most $1.00")
    page.keyboard.press("Backspace")
    page.keyboard.type("1\n")
    expect(region(page, "Outcome")).to_contain_text("Stuck")
    expect(region(page, "Totals")).to_contain_text("of $1.00")
    tab_to(region(page, "Guards").get_by_role("button", name="Step 2"))
    page.keyboard.press("Enter")
    expect(step(page, 2).locator("summary")).to_be_focused()
    expect(step(page, 2).locator(".detail")).to_contain_text("nothing is saved as treasure")
    page.get_by_role("tab", name="Steps").press("ArrowLeft")
    expect(page.get_by_role("tabpanel", name="Report")).to_contain_text("stuck")


def expect_only_text(page):
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(opened(page, 1).locator("pre").last).to_have_text(MARKUP)
    expect(page.locator("main img, #planted")).to_have_count(0)
    page.get_by_role("tab", name="Report").click()
    expect(page.locator(".report li").first).to_have_text(f"Goal: {MARKUP}")
    expect(page.locator("main img, #planted")).to_have_count(0)
    assert page.title() != "owned"


def test_markup_from_goals_models_and_tools_stays_text(page, shared):
    run = full_of_markup(shared.home).run_id
    visit(page, shared)
    page.get_by_role("link", name=MARKUP).click()
    expect_only_text(page)
    with page.expect_download() as download:
        press(page, "Download JSON")
    assert json.loads(download.value.path().read_text())["run"]["run_id"] == run


@pytest.mark.slow
def test_the_export_needs_no_web_extra_and_steps_through_a_run_offline(page, home, tmp_path):
    bare = "import sys; sys.modules.update(starlette=None, uvicorn=None); import loopwarden.__main__"
    file, run = tmp_path / "run.html", full_of_markup(home).run_id
    subprocess.run([sys.executable, "-c", bare, "export", run, "--html", "-o", file], check=True, cwd=home)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(file.as_uri())
    expect(lit(page)).to_have_text("Complete")
    press(page, "Previous")
    expect(lit(page)).to_have_text("Improving")
    expect(step(page, 2)).to_have_count(0)
    expect(region(page, "Outcome")).to_have_count(0)
    page.get_by_role("slider").press("ArrowRight")
    expect(region(page, "Outcome")).to_contain_text(MARKUP)
    expect_only_text(page)
    assert [url for url in fetched if not url.startswith("data:")] == [file.as_uri()]


@pytest.mark.slow
def test_a_long_run_shows_one_page_and_any_step_on_request(page, shared):
    script = [("echo", {"text": f"word {n // 2 if n < 2 else n}"}) for n in range(120)]
    visit(page, shared, scripted(shared.home, "long", [*script, "done"], max_steps=200).run_id)
    expect(page.locator(".step")).to_have_count(40)
    press(page, "Older")
    expect(page.locator(".step").first).to_have_attribute("data-step", "81")
    page.get_by_label("Go to step").press_sequentially("8\n")
    expect(step(page, 8).locator(".detail")).to_contain_text("word 7")
    page.get_by_label("Flagged only").check()
    expect(page.locator(".step")).to_have_text([re.compile("^2.*cached")])


@pytest.mark.slow
def test_a_workspace_run_shows_its_scores_and_its_diffs(page, shared, tmp_path):
    (tmp_path / "size").write_text("9\n")
    writes = [("write_file", {"path": "size", "content": f"{size}\n"}) for size in (5, 7, 1)]
    with Provider([reply for write in writes for reply in (write, "try it")]) as provider:
        settings = Settings(model="compatible:test", base_url=provider.url, price=provider.price).updated(
            {"workspace": tmp_path, "score": "cat size", "minimize": True, "target": 1}
        )
        run = launch.build(settings, home=shared.home).run("Make it small")
    visit(page, shared, run.run_id)
    expect(region(page, "Score").locator(".dot")).to_have_count(4)
    expect(region(page, "Score").locator(".dot.kept")).to_have_count(3)
    (worse := page.locator(".step", has_text="7 · not kept")).locator("summary").click()
    expect(worse.locator(".added, .removed")).to_have_text(["-5", "+7"])
    page.get_by_role("tab", name="Changes").click()
    expect(page.locator(".added, .removed")).to_have_text(["-9", "+1"])


@pytest.mark.slow
def test_sub_agents_plain_controllers_and_pruned_runs_display(page, shared):
    helper = Agent(ScriptedModel(["from below"]), [echo], name="helper")
    parent = scripted(shared.home, "lead", [("helper", {"task": "dig"}), "done"], tools=[helper])
    visit(page, shared, parent.run_id)
    region(page, "Sub-agents").get_by_role("link").click()
    expect(region(page, "Outcome")).to_contain_text("from below")
    expect(page.get_by_role("link", name=parent.run_id)).to_be_visible()

    loop = Controller(budget=100, home=shared.home, max_steps=2)
    loop.on_enter_plan(lambda: "a plan")
    loop.on_enter_execute(lambda: loop.record_spend(30))
    visit(page, shared, loop.run().run_id)
    expect(opened(page, 2)).to_contain_text(re.compile(r"a plan.*charged \$30.00"))

    assert open_store(shared.home).prune(0)
    page.reload()
    expect(page.get_by_text("has been pruned")).to_be_visible()
    expect(region(page, "Totals")).to_contain_text("$60.00 of $100.00")
