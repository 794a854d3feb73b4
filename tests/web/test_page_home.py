"""The first page: the list of runs, the form and the memories."""

import re

import pytest
from playwright.sync_api import expect

from loopwarden import Agent, open_store
from loopwarden.models import Fault, ModelError
from loopwarden.testing import ScriptedModel
from tests.support.processes import start, until
from tests.support.provider import Answer, Provider
from tests.web.browsing import listed, press, region, standing, try_example, visit
from tests.web.serving import CALCULATE, scripted, serve


def goal_field(page):
    return page.get_by_label("Goal", exact=True)


@pytest.mark.slow
def test_every_run_that_needs_a_person_comes_first_and_is_counted(page, home):
    scripted(home, "has no credit", [ModelError("empty", Fault.NO_CREDIT, billed=False)])
    scripted(home, "meets an outage", [ModelError("503", Fault.TRANSIENT, billed=False)], model_retries=0)
    with Provider([Answer("late", latency=600)]) as model, start("run", "crashes", *model.flags()) as process:
        until(lambda: model.count)
        process.kill()
    for number in range(21):
        scripted(home, f"later {number}", ["done"])
    with serve() as server:
        visit(page, server)
        expect(page.locator(".runs .waiting")).to_have_text(
            [
                re.compile(each)
                for each in ("crashes.*Interrupted", "outage.*Resume it.*Needs you", "no credit.*Needs you")
            ]
        )
        expect(page.locator(".runs li").nth(3)).to_contain_text("later 20")
        expect(page).to_have_title("(3) loopwarden")
        page.get_by_label("Search runs").fill("later")
        press(page, "3 need you")
        expect(page.get_by_label("Search runs")).to_be_empty()
        expect(page.locator(".runs li")).to_have_count(3)
        page.get_by_label("Status").select_option("interrupted")
        expect(page.locator(".runs li")).to_have_text([re.compile("crashes")])
        listed(page, "crashes").click()
        expect(page).to_have_title("(3) crashes · loopwarden")


@pytest.mark.slow
def test_a_search_finds_words_that_are_far_into_a_goal_or_far_apart(page, shared):
    scripted(shared.home, f"Alpha {'and so on ' * 150}omega", ["done"])
    scripted(shared.home, "Alpha alone", ["done"])
    visit(page, shared)
    for words, found in ("omega", 1), ("alpha", 2), ("omega alpha", 1), ("omega alone", 0):
        page.get_by_label("Search runs").fill(words)
        expect(page.locator(".runs li")).to_have_count(found)


@pytest.mark.slow
def test_a_demo_goal_that_failed_or_was_not_understood_is_not_shown_as_complete(page, shared):
    shared.post("run", message="Refactor the parser")
    visit(page, shared)
    try_example(page, "Fail")
    expect(standing(page)).to_have_text("Goal failed")
    page.go_back()
    expect(listed(page, "1 / 0").locator(".status.bad")).to_have_text("Goal failed")
    expect(listed(page, "Refactor the parser").locator(".status.wary")).to_have_text("Not understood")


@pytest.mark.slow
def test_the_filters_and_the_search_agree_with_the_rows(page, shared):
    shared.post("runs", message="Recall sieved and unknown", run_id="00add17c0ffe")
    scripted(shared.home, "sieved 17", ["done"])
    shared.post("run", message="Keep recalling sieved", budget="0.05")
    visit(page, shared)
    rows, search = page.locator(".runs li .status"), page.get_by_label("Search runs")
    search.fill("sieved")
    for group, shown in ("failed", "Goal failed"), ("parked", "Needs you"), ("complete", "Complete"):
        page.get_by_label("Status").select_option(group)
        expect(rows).to_have_text([shown])
    page.get_by_label("Status").select_option("")
    for words, shown in ("sieved 17", ["Complete"]), ("sieved add", []), ("00add1", ["Goal failed"]):
        search.fill(words)
        expect(rows).to_have_text(shown)


@pytest.mark.slow
def test_an_old_link_in_a_second_tab_locks_neither(page, shared):
    visit(page, shared)
    second = page.context.new_page()
    second.goto(f"{shared.url}/#token=from-yesterday")
    expect(region(second, "Runs")).to_be_visible()
    page.reload()
    expect(region(page, "Runs")).to_be_visible()


@pytest.mark.slow
def test_the_form_says_what_a_run_draws_on_and_an_example_is_never_live(page, home):
    open_store(home).budgets.set("team", 5)
    terms = page.locator(".terms")
    with Provider([]) as provider:
        with serve(*provider.flags(), "--shared-budget", "team") as server:
            visit(page, server)
            page.get_by_label("Mode").select_option("live")
            expect(terms).to_contain_text(re.compile("real money.*shared budget team"))
        with serve(*provider.flags(), port=server.port) as server:
            page.goto(server.link)
            expect(terms).to_contain_text("It has no cap")
            goal_field(page).fill("  ")
            press(page, "Start run")
            expect(page.get_by_role("alert")).to_have_text(re.compile("^the goal must be some text"))
            press(page, "Run low on budget")
            page.reload()
            expect(terms).to_contain_text("spends no money")
            press(page, "Start run")
            expect(region(page, "Question")).to_contain_text("the money is made up")
            expect(region(page, "Totals")).to_contain_text("Made-up money")
            page.get_by_role("link", name="Runs").click()
            expect(listed(page, "treasure").locator(".spend")).to_contain_text("made-up money")
            goal_field(page).fill("calculate 17 x 23 and remember the result")
            page.get_by_label("Mode").select_option("demo")
            press(page, "Start run")
            expect(region(page, "Outcome")).to_contain_text("= 391. Saved as result")
    assert provider.count == 0


@pytest.mark.slow
def test_a_start_whose_reply_was_lost_makes_one_run_when_it_is_pressed_again(page, shared):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    visit(page, shared)
    page.route("**/api/runs", lose_the_reply, times=1)
    goal_field(page).fill("Calculate 4 * 111")
    press(page, "Start run")
    expect(region(page, "New run")).to_contain_text("The server is back")  # as the list is polled
    expect(page.get_by_text("cannot be reached")).to_have_count(0)
    page.reload()
    press(page, "Start run")
    expect(region(page, "Outcome")).to_contain_text("444")
    assert len(shared.get("runs", search="4 * 111")["runs"]) == 1


@pytest.mark.slow
def test_the_form_follows_a_restarted_server_and_remembers_the_mode(page):
    def flags(model, cap):
        return [
            "--model",
            f"compatible:{model}",
            "--base-url",
            provider.url,
            "--price",
            "1,2",
            "--budget",
            cap,
        ]

    env = {"LOOPWARDEN_TOKEN": "the-same"}
    with Provider([]) as provider:
        with serve(*flags("old", 5), env=env) as server:
            page.goto(f"{server.url}/#token=the-same")
            expect(page.get_by_label("Mode")).to_have_value("demo")
            page.get_by_label("Mode").select_option(label="Live: compatible:old")
            goal_field(page).fill("Half a thought")
        with serve(*flags("new", 2), port=server.port, env=env):
            for again in lambda: None, page.reload:
                again()
                expect(page.get_by_label("Mode").locator(":checked")).to_have_text("Live: compatible:new")
                expect(page.get_by_label("Budget", exact=True)).to_have_attribute("placeholder", "$2.00")
                expect(goal_field(page)).to_have_value("Half a thought")


@pytest.mark.slow
def test_going_back_from_a_run_keeps_the_goal_and_the_place_in_the_list(page, shared):
    for number in range(40):
        scripted(shared.home, f"paged {number:02}", ["done"])
    visit(page, shared)
    goal_field(page).fill(CALCULATE)
    page.get_by_label("Search runs").fill("paged")
    expect(page.locator(".runs li")).to_contain_text([f"paged {number}" for number in range(39, 19, -1)])
    press(page, "Older")
    expect(listed(page, "paged 19")).to_be_in_viewport()
    listed(page, "paged 00").click()
    expect(region(page, "Outcome")).to_be_visible()
    page.go_back()
    expect(listed(page, "paged 00")).to_be_in_viewport()
    expect(goal_field(page)).to_have_value(CALCULATE)
    expect(page.get_by_label("Search runs")).to_have_value("paged")


@pytest.mark.slow
def test_memories_are_whole_and_paged(page, shared):
    values = [f"{number} {'is worth keeping ' * 14}to its end" for number in range(140)]
    writes = [("remember", {"key": f"fact {at}", "value": value}) for at, value in enumerate(values)]
    Agent(ScriptedModel([writes, "done"]), home=shared.home, max_tool_calls=200).run("Remember a lot")
    visit(page, shared)
    card, seen = region(page, "Memories"), []
    for number in range(1, 8):
        if seen:
            card.get_by_role("button", name="Older").click()
        expect(card).to_contain_text(f"Page {number}")
        seen += card.locator("li p").all_inner_texts()
    expect(card.get_by_role("button", name="Older")).to_be_disabled()
    assert sorted(seen) == sorted(values)
