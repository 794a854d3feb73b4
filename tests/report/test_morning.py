import pytest
from markdown_it import MarkdownIt

from loopwarden import Agent, Controller, open_store, tool
from loopwarden.journal.events import Noted
from loopwarden.outside import CodingAgent
from loopwarden.summary import totals
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, diff, report
from tests.support.processes import cli
from tests.support.provider import Provider
from tests.workspace.jobs import HIGHEST, agent, fill, git, run, shell, tries, write

HOSTILE = "<img src=x> [a](b) ![c](d) | *e* _f_ `g` \x1b[2J\n```\n# Title\n<script>"


def test_it_tells_the_outcome_the_scores_the_files_and_the_next_command(folder):
    fill(folder, {"n": "1"})
    run(folder, tries(5, 3), patience=1, **HIGHEST)
    text = report(open_store(), "job", home="my home")
    for words in (
        "no_improvement: the last attempt did not beat 5",
        "**Best score: 5.** At the start: 1.",
        "| 2 | 5 | kept | I tried 5. |\n| 4 | 3 | not kept | I tried 3. |",
        "| n | 1 | 1 |",
        "loopwarden diff job --home 'my home'",
    ):
        assert words in text


@pytest.mark.slow
def test_text_from_a_model_stays_text(folder):
    fill(folder, {"n": "1"})
    run(folder, [[write("n", 2), write("<b>|[x](y)", "")], HOSTILE], target=2, **HIGHEST)
    html = MarkdownIt("commonmark").enable("table").render(cli("report", "job", "--markdown").stdout)
    assert not [tag for tag in ("<img", "<a ", "<em>", "<b>", "<script", "<h1>Title", "\x1b") if tag in html]
    assert "<td>&lt;b&gt;|[x](y)</td>" in html
    shown = cli("report", "job").stdout
    assert "(run job: complete)" in shown and "loopwarden diff job" in shown
    assert "\x1b" not in shown and "  # Title\n  <script>" in shown


@pytest.mark.slow
def test_a_run_without_a_workspace_shows_its_question_and_each_models_cost():
    helper = ScriptedModel(["found"], price=(1000, 0))
    helper.name = "helper"
    send = tool(lambda: "sent", name="send", approval=True)
    model = ScriptedModel([("ask", {"task": "look"}), ("send", {})])
    result = Agent(model, [Agent(helper, name="ask"), send]).run("the goal", run_id="job")
    text = report(open_store(), "job")
    assert result.cost and f"| scripted | $0.00 |\n| helper | ${result.cost.normalize()}" in text
    assert "Run send({})?" in text and "loopwarden approve job" in text
    assert diff(open_store(), "job") == ""
    assert "had no workspace" in cli("diff", "job").stderr


def test_a_long_run_has_a_short_report_whose_costs_add_up(home):
    loop = Controller(home=home, run_id="job", max_steps=205)

    @loop.on_enter_plan
    async def plan(ctx):
        ctx.spend("0.25")
        ctx.record(Noted("attempt", {"of": "someone else's"}))

    loop.run()
    text = report(open_store(), "job")
    costs = [float(line.split("$")[1].split()[0]) for line in text.splitlines() if line[2:3].isdigit()]
    assert (len(costs), sum(costs)) == (19, 205 / 4)
    assert "- **max_steps**" in text


@pytest.mark.slow
def test_it_leads_with_what_was_gained_and_says_it_once(folder):
    fill(folder, {"n": "1"})
    run(folder, tries(5, 3), patience=1, **HIGHEST)
    text, gained = report(open_store(), "job"), "1 gain: the score went from 1 to 5"
    assert text.startswith(f"# {gained} (run job: stopped)\n")
    assert text.count(gained) == cli("show", "job").stdout.count(gained) == 1
    assert "Each score in turn, on a scale of 1 to 5: ▁█▅" in text


@pytest.mark.slow
def test_what_the_users_edits_did_to_the_score_is_not_put_down_to_the_run(folder):
    fill(folder, {"n": "1"})
    script = [*tries(2), ("wait", {}), *tries(40)]
    wait = tool(lambda: "", name="wait", approval=True, effect="read")
    job = Agent(ScriptedModel(script), [wait], extensions=[Workspace(folder, **HIGHEST)], max_steps=5)
    job.run("the goal", run_id="job")
    fill(folder, {"n": "50"})
    job.approve("job")
    job.resume("job")
    assert "the score went from 1 to 50, with your edits" in report(open_store(), "job")


@pytest.mark.slow
def test_it_says_that_a_protected_file_was_changed_and_put_back(folder):
    fill(folder, {"n": "1", "bench": "cat n"})
    script = [shell("echo 'echo 9' > bench"), "Faster."]
    run(folder, script, shell=True, score="sh bench", maximize=True, protect="bench")
    for text in (report(open_store(), "job"), cli("show", "job").stdout):
        assert "Changes to protected files were undone: bench" in text


@pytest.mark.slow
def test_it_suggests_a_commit_only_in_a_repository(folder):
    fill(folder, {"n": "1"})
    run(folder, tries(5), **HIGHEST)
    assert "loopwarden commit" not in report(open_store(), "job")
    git(folder, "init")
    git(folder, "commit", "--allow-empty", "-m", "The start")
    result = agent(folder, tries(6), **HIGHEST).run("the goal")
    assert f"loopwarden commit {result.run_id}" in report(open_store(), result.run_id)


@pytest.mark.slow
def test_no_resume_is_suggested_for_a_run_whose_tools_are_in_code():
    send = tool(lambda: "sent", name="send", approval=True)
    with Provider([("send", {})]) as server:
        Agent("compatible:test", [send], base_url=server.url).run("the goal", run_id="job")
    for text in (report(open_store(), "job"), cli("show", "job").stdout, cli("approve", "job").stderr):
        assert "loopwarden resume" not in text and "from its own program" in text
    assert "needs the tool send" in cli("resume", "job").stderr


@pytest.mark.slow
def test_a_plain_controllers_run_is_to_be_resumed_by_its_controller(home):
    loop = Controller(home=home, run_id="job")
    loop.on_enter_plan(lambda ctx: ctx.ask("Go on?"))
    loop.run()
    assert "loopwarden resume" not in report(open_store(), "job")
    assert 'call `controller.resume("job")` there' in cli("resume", "job").stderr


def test_a_program_that_called_no_model_is_not_listed_as_one(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    job = CodingAgent("true {prompt}", workspace=folder, until="true")
    assert "| true |" not in report(job.store, job.run("the goal").run_id)


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("0.015257587999712996", "0.0152576"),
        ("0.123456789", "0.123456789"),
        ("1234567.8912345671", "1234568"),
    ],
)
def test_a_raw_float_is_rounded_and_any_other_score_is_shown_as_printed(folder, printed, shown):
    run(folder, ["Done."], score=f"echo {printed}", minimize=True, patience=1)
    assert f"**Best score: {shown}.**" in report(open_store(), "job")


def test_a_run_with_no_call_on_record_says_what_its_cost_leaves_out(home):
    def told(callback):
        controller = Controller(1, home=home, max_steps=1)
        controller.on_enter_plan(callback)
        result = controller.run()
        texts = report(open_store(home), result.run_id), totals(result)
        return ["only calls made through the run are counted" in text for text in texts]

    assert told(lambda: "spent unseen") == [True, True]
    assert told(lambda ctx: ctx.call(ScriptedModel("Free of charge"), "Hello")) == [False, False]
