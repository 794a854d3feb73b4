"""How each kind of step reads, on the page and in the exported file."""

import json
import re

import pytest
from playwright.sync_api import expect

from loopwarden import Agent, Controller, open_store
from loopwarden.journal.events import Noted
from loopwarden.testing import ScriptedModel
from loopwarden.web import export
from loopwarden.workspace import Workspace
from tests.support.processes import cli
from tests.web.browsing import opened, parts, press, region, replay, step, visit
from tests.web.serving import echo, echoes, live, scripted, sizes

A_CENT = {"max_output_tokens": 1}
PRICE = (0, 10_000)


def shrinking(folder, **options):
    (folder / "size").write_text("9\n")
    return {"extensions": [Workspace(folder, score="cat size", minimize=True, target=1, **options)]}


@pytest.mark.slow
def test_a_step_shows_its_own_request_and_cost_and_then_its_sub_agent(page, shared, show):
    helper = Agent(ScriptedModel([*echoes(1, 6), "from below"], price=PRICE), [echo], name="helper", **A_CENT)
    script = [("helper", {"task": "dig"}), "done"]
    show(scripted(shared.home, "lead", script, tools=[helper], price=(0, 20_000), **A_CENT))
    detail = opened(page, 1)
    expect(detail.locator("dt")).to_have_text(["Request", "Reply", "Call", "Result", "Sub-agent"])
    expect(parts(detail, "Reply")).to_contain_text("charged $0.02")
    expect(parts(detail, "Sub-agent")).to_contain_text("7 model calls · charged $0.07")
    parts(detail, "Sub-agent").get_by_role("link").click()
    expect(region(page, "Outcome")).to_contain_text("from below")
    expect(page.locator(".step")).to_have_count(7)


@pytest.mark.slow
def test_sub_agents_are_paged_past_fifty(page, shared, show):
    helper = Agent(ScriptedModel(["ok"] * 52), [], name="helper")
    calls = [("helper", {"task": f"task {number}"}) for number in range(52)]
    show(scripted(shared.home, "lead", [calls, "done"], tools=[helper]))
    card = region(page, "Sub-agents")
    expect(card.get_by_role("link")).to_have_count(50)
    card.get_by_role("button", name="Older").click()
    expect(card.get_by_role("link")).to_have_count(2)


@pytest.mark.slow
def test_a_callbacks_calls_show_their_prompts_replies_and_costs(page, shared, show):
    model = ScriptedModel([f"reply {number}" for number in range(6)], price=PRICE)
    controller = Controller(1, home=shared.home, max_steps=2)

    @controller.on_enter_execute
    def work(ctx):
        ctx.run_tool(echo, text="fetched")
        for number in range(1 if ctx.cycle == 1 else 5):
            ctx.call(model, f"prompt {number}", system="Be brief.", **A_CENT)

    show(controller.run())
    few = opened(page, 1)
    expect(few.locator("dt")).to_contain_text(["Call", "Result", "Request", "Reply"])
    expect(parts(few, "Request")).to_contain_text(re.compile("Be brief.*prompt 0.*held \\$0.01"))
    expect(parts(few, "Reply")).to_contain_text("reply 0charged $0.01")
    expect(step(page, 2).locator("> summary")).to_contain_text(re.compile("5 model calls.*\\$0.05"))
    many = opened(page, 2).locator(".call")
    expect(many.locator("summary")).to_contain_text(["fetched", *(f"reply {n}" for n in range(1, 6))])
    many.last.locator("summary").click()
    expect(parts(many.last, "Request").get_by_text("prompt 4")).to_be_visible()


def test_a_row_shows_what_a_judge_returned_and_not_the_last_reply(page, shared):
    model = ScriptedModel(["a draft", {"score": 7}, "a lesson"])
    controller = Controller(1, home=shared.home, max_steps=1)
    controller.on_enter_plan(lambda ctx: ctx.call(model, "Write"))
    controller.on_enter_evaluate(lambda ctx: ctx.call(model, "Grade", output=dict[str, int]))
    controller.on_enter_improve(lambda ctx: ctx.call(model, "Learn"))
    visit(page, shared, controller.run().run_id)
    expect(step(page, 1).locator(".what")).to_have_text('a draft{"score": 7}')


def test_a_controllers_rows_have_outcome_and_verdict_and_its_notes_are_data(page, shared, show):
    controller = Controller(1, home=shared.home)
    controller.on_enter_plan(lambda ctx: f"plan {ctx.cycle}")
    controller.on_enter_execute(lambda ctx: ctx.record(Noted("attempt", {"score": 3})) or f"made {ctx.cycle}")
    controller.on_enter_evaluate(lambda ctx: ctx.cycle == 2)
    show(controller.run())
    expect(page.locator(".step > summary")).to_have_text(["2plan 2made 2done", "1plan 1made 1not done"])
    expect(parts(opened(page, 1), "Note")).to_have_text('attempt{ "score": 3 }')
    expect(region(page, "Score")).to_be_hidden()


@pytest.mark.slow
def test_an_optimisers_best_step_is_marked_and_linked(page, shared, show, tmp_path):
    show(scripted(shared.home, "shrink", sizes(5, 3, 7), max_steps=6, **shrinking(tmp_path)))
    expect(page.locator(".step", has=page.locator(".tag", has_text="best"))).to_have_attribute(
        "data-step", "4"
    )
    region(page, "Totals").get_by_role("button", name="Step 4").click()
    expect(parts(step(page, 4), "Attempt")).to_contain_text("score 3")


@pytest.fixture(scope="module")
def noisy(shared, tmp_path_factory):
    """The score is the size plus a wobble of up to 20, which a counter outside the folder makes."""
    folder, count = tmp_path_factory.mktemp("noisy"), tmp_path_factory.mktemp("count") / "n"
    (folder / "size").write_text("500\n")
    score = f"echo >> {count}; echo $(( $(cat size) + $(wc -l < {count}) * 8 % 21 ))"
    job = Workspace(folder, score=score, minimize=True, min_gain=100, sandbox="off")
    return scripted(shared.home, "shrink", sizes(300, 301, 230), max_steps=6, extensions=[job])


@pytest.mark.slow
def test_a_noisy_score_has_its_spread_and_says_why_a_gain_was_not_kept(page, show, noisy):
    show(noisy)
    for number, marks in {
        2: r"bestgain \+\d+ ± .* · kept",
        4: r"± [\d.]+, within noise.*not kept",
        6: r"gain \+\d+.* ± [\d.]+, too small to keep.*not kept",
    }.items():
        expect(step(page, number).locator(".marks")).to_have_text(re.compile(marks))
    expect(parts(opened(page, 0), "Baseline")).to_contain_text(re.compile(r"score 5[\d.]+ ± "))
    expect(region(page, "Score").locator(".spread")).to_have_count(4)
    expect(parts(opened(page, 2), "Attempt")).to_contain_text(re.compile(r"measured \d+ times"))
    expect(parts(step(page, 2), "Note")).to_have_count(0)


@pytest.mark.slow
def test_show_gives_each_attempt_one_line_and_sums_up_the_gains(shared, noisy):
    shown = cli("show", noisy.run_id, "--home", shared.home).stdout
    assert re.search(r"^result +1 gain: the score went from [\d.]+ to [\d.]+$", shown, re.MULTILINE)
    assert re.findall(r"^ +4  (\w+)", shown, re.MULTILINE) == ["model", "attempt"]


@pytest.mark.slow
def test_the_changes_follow_a_live_optimiser(page, shared, tmp_path):
    with live(shared.home, "shrinking", **shrinking(tmp_path)) as reply:
        visit(page, shared, "shrinking")
        page.get_by_role("tab", name="Changes").click()
        for size in 5, 3:
            reply(*sizes(size))
            expect(page.locator(".added, .removed")).to_have_text(["-9", f"+{size}"])


@pytest.mark.slow
def test_a_live_list_says_when_an_open_step_holds_it_back_and_follows_again(page, shared):
    newest = page.locator(".step").first
    with live(shared.home, "long", max_steps=100) as reply:
        reply(*echoes(1, 2))
        visit(page, shared, "long")
        expect(step(page, 3)).to_contain_text("In progress")
        expect(parts(opened(page, 1), "Result")).to_be_visible()
        step(page, 1).scroll_into_view_if_needed()
        place = step(page, 1).bounding_box()["y"]
        reply(*echoes(3, 42), *echoes(1, 1), *echoes(1, 1))  # the repeats add a card above the steps
        expect(page.get_by_role("button", name="Show 42 newer steps")).to_be_visible()
        assert step(page, 1).bounding_box()["y"] == pytest.approx(place, abs=2)
        step(page, 1).locator("> summary").click()
        expect(newest).to_have_attribute("data-step", "45")
        reply(*echoes(45, 46))
        expect(newest).to_have_attribute("data-step", "47")


@pytest.mark.slow
def test_opening_a_flagged_step_leaves_the_other_flagged_ones(page, shared):
    script = [*echoes(1, 1), *echoes(1, 50), *echoes(50, 50), "done"]
    visit(page, shared, scripted(shared.home, "twice", script, max_steps=100).run_id)
    page.get_by_label("Flagged only").check()
    expect(parts(opened(page, 2), "Result")).to_have_text("word 1")
    expect(page.locator(".step > summary .number")).to_have_text(["52", "2"])


@pytest.mark.slow
def test_a_replay_has_the_changes_and_sub_agents_of_its_step(page, home, tmp_path):
    helper = Agent(ScriptedModel(["one", "two"]), [], name="helper")
    script = [("helper", {"task": "first"}), *sizes(5), ("helper", {"task": "second"}), *sizes(1)]
    replay(page, home, scripted(home, "shrink", script, tools=[helper], **shrinking(tmp_path)).run_id)
    page.get_by_role("tab", name="Changes").click()
    helpers, lines = (
        region(page, "Sub-agents").get_by_role("link"),
        page.locator(".pane :is(.added, .removed)"),
    )
    for at, title, count, changes in (
        (7, "2 gains: the score went from 9 to 1", 2, ["-9", "+1"]),
        (4, "1 gain: the score went from 9 to 5", 1, ["-9", "+5"]),
        (1, "No gain: the score stayed at 9", 0, []),
    ):
        page.get_by_role("slider").fill(str(at))
        expect(page.locator("h1")).to_have_text(title)
        expect(helpers).to_have_count(count)
        expect(lines).to_have_text(changes)
    page.get_by_role("slider").fill("4")
    child = helpers.inner_text()
    helpers.click()
    expect(page.locator("h1")).to_have_text("first")
    with page.expect_download() as download:
        press(page, "Download JSON")
    assert json.loads(download.value.path().read_text())["run"]["run_id"] == child


@pytest.mark.slow
def test_a_replay_has_the_cap_of_each_step_and_says_what_pruning_took(page, home):
    controller = Controller(1, home=home, max_steps=4, cooldown=0)

    @controller.on_enter_execute
    def spend(ctx):
        if ctx.cycle == 2:
            controller.budget.set_cap(5)
        controller.record_spend("0.6")
        ctx.record(Noted("spent"))

    run = controller.run().run_id
    replay(page, home, run)
    for totals in "$2.40 of $5.00", "$1.80 of $5.00", "$1.20 of $5.00", "$0.60 of $1.00":
        expect(region(page, "Totals")).to_contain_text(totals)
        press(page, "Previous")

    assert open_store(home).prune(0)
    replay(page, home, run)
    expect(region(page, "Totals")).to_contain_text("$2.40 of $5.00")
    press(page, "Previous")
    expect(region(page, "Totals")).to_contain_text("Not known at this step")
    expect(step(page, 3)).to_contain_text("has been pruned")


@pytest.mark.slow
def test_a_replay_says_which_diffs_it_leaves_out(page, home, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "STEP_DIFFS", 2)
    replay(page, home, scripted(home, "shrink", sizes(5, 1), **shrinking(tmp_path)).run_id)
    expect(parts(opened(page, 3), "Changes").locator(".added")).to_have_text("+1")
    expect(parts(opened(page, 1), "Changes")).to_contain_text("only the last 2 steps")
