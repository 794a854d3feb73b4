import itertools
from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, Reason, UsageError, open_store, tool
from loopwarden.models import Fault, ModelError
from loopwarden.workspace import Workspace, commit, diff, prune_snapshots, restore
from tests.workspace.jobs import fill, git, meanwhile, pause, read, repository, shell, work, write
from tests.workspace.tasks.lists import (
    RUN,
    ByTask,
    agent,
    once,
    once_done,
    run,
    states,
    subjects,
    tasks,
    todo,
)

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("bubblewrap")


def writes(name, content=1):
    return [write(name, content), "Done."]


def stuck_after(*lines):
    return itertools.chain(lines, itertools.repeat(read("TODO.md")))


def test_each_task_becomes_one_commit_with_its_box_ticked(folder):
    repository(folder, {"TODO.md": "# Plan\n- [ ] A\n  With care.\n- [x] Old\n- [ ] B\n"})
    model = ByTask({"A": writes("a"), "B": [read("a"), *writes("b")]}, price=(1, 2))
    result = run(folder, model, goal="Ship it", branch="night")
    assert (result.state, result.headline) == ("complete", "2 of 2 tasks done")
    assert subjects(folder) == ["A", "B"] and sorted(work(folder)) == ["TODO.md"]
    first, second = tasks().values()
    assert git(folder, "show", "--name-only", "--format=", first.commit).split() == ["TODO.md", "a"]
    assert (
        git(folder, "show", f"{first.commit}:TODO.md")
        == "# Plan\n- [x] A\n  With care.\n- [x] Old\n- [ ] B\n"
    )
    assert second.commit == git(folder, "rev-parse", "night").strip()
    assert model.prompts["A"][0].startswith("A\nWith care.\n") and "Ship it" in model.prompts["B"][0]
    assert "1\t1" in model.heard["B"] and "With care" not in model.heard["B"]
    assert first.cost + second.cost == result.cost > 0


@slow
def test_a_task_that_is_set_aside_leaks_nothing_and_the_night_goes_on(folder, sandbox):
    fill(folder, {"TODO.md": todo("Stuck", "Idle", "Good")})
    scripts = {
        "Stuck": stuck_after(write("half", 1)),
        "Idle": ["It is there already."],
        "Good": writes("good"),
    }
    result = run(folder, scripts, sandbox=sandbox)
    assert (result.stop_reason, result.exit_status) == (Reason.TASKS_LEFT, 3)
    assert result.headline == "1 of 3 tasks done, 1 failed, 1 unchanged"
    assert work(folder) == {"TODO.md": b"- [ ] Stuck\n- [ ] Idle\n- [x] Good\n", "good": b"1"}
    assert "It is there already." in tasks()["Idle"].reason and "read_file" in tasks()["Stuck"].reason
    assert "half" in diff(open_store(), tasks()["Stuck"].run_id) and "half" not in diff(open_store(), RUN)


@slow
def test_the_worker_cannot_tick_a_box_or_change_the_list(folder):
    fill(folder, {"TODO.md": todo("A", "B")})
    run(folder, {"A": [write("TODO.md", "- [x] A\n- [x] B\n"), *writes("a")], "B": ["No."]})
    assert work(folder)["TODO.md"] == b"- [x] A\n- [ ] B\n"


@slow
def test_tasks_work_side_by_side_and_one_that_conflicts_is_redone_on_top(folder):
    repository(folder, {"TODO.md": todo("A", "B", "C"), "n": "0\n"})
    model = ByTask(
        {
            "A": [once(lambda: len(model.prompts) == 3, write("n", "A\n")), "Done."],
            "B": [write("n", "B\n"), once_done("C", "Done."), read("n"), *writes("n", "A and B\n")],
            "C": [write("c", 1), once_done("A", "Done.")],
        }
    )
    assert run(folder, model, jobs=3, branch="night", until="test -s n").state == "complete"
    assert subjects(folder) == ["A", "C", "B"] and git(folder, "show", "night:n") == "A and B\n"
    assert "+B" in model.prompts["B"][1] and "1\tA" in model.heard["B"]
    assert [len(task.runs) for task in tasks().values()] == [1, 2, 1]


@slow
def test_work_that_merges_but_then_fails_the_check_is_redone_on_top(folder):
    repository(folder, {"TODO.md": todo("A", "B")})
    check = "test ! -e a -o ! -e b -o -e both || { echo they clash; false; }"
    model = ByTask({"A": writes("a"), "B": [write("b", 1), once_done("A", "Done."), *writes("both")]})
    assert run(folder, model, jobs=2, branch="night", until=check).state == "complete"
    assert "they clash" in model.prompts["B"][1]
    assert git(folder, "show", "--name-only", "--format=", "night").split() == ["TODO.md", "b", "both"]


def endless(name):
    return (write(f"{name}-{number}", "x" * 4000) for number in itertools.count())


DEAR = (0, 100)  # so each of those writes costs ten cents
CAPPED = {"budget": 1, "max_output_tokens": 1100, "on_escalate": "stop"}


@slow
def test_no_task_eats_the_night_and_the_cap_holds(folder):
    fill(folder, {"TODO.md": todo("Greedy", "A", "B")})
    model = ByTask({"Greedy": endless("g"), "A": writes("a"), "B": writes("b")}, price=DEAR)
    result = run(folder, model, CAPPED)
    assert (result.stop_reason, result.headline) == (Reason.BUDGET, "2 of 3 tasks done, 1 left")
    assert Decimal("0.8") < result.cost <= 1 and sorted(work(folder)) == ["TODO.md", "a", "b"]


@slow
def test_a_task_that_used_its_share_goes_on_from_its_work_after_the_others(folder):
    repository(folder, {"TODO.md": todo("Long", "A", "B")})
    long = [*itertools.islice(endless("part"), 3), *itertools.repeat(write("last", "x" * 4000), 2), "Done."]
    result = run(
        folder, ByTask({"Long": long, "A": writes("a"), "B": writes("b")}, price=DEAR), CAPPED, branch="night"
    )
    assert result.state == "complete" and subjects(folder) == ["A", "B", "Long"]
    files = git(folder, "show", "--name-only", "--format=", "night").split()
    assert files == ["TODO.md", "last", "part-0", "part-1", "part-2"]


@slow
def test_the_question_about_the_last_of_the_budget_is_the_whole_runs(folder):
    fill(folder, {"TODO.md": todo("Long")})
    model = ByTask({"Long": [*itertools.islice(endless("part"), 12), "Done."]}, price=DEAR)
    runner = agent(folder, model, CAPPED | {"on_escalate": "ask"})
    assert runner.run(run_id=RUN).stop_reason == Reason.ESCALATION
    runner.approve(RUN, budget=3)
    assert runner.resume(RUN).state == "complete" and len(work(folder)) == 13


@slow
@pytest.mark.parametrize("bound", [{"max_tool_calls": 12}, {"budget": 12, "budget_unit": "calls"}])
def test_other_bounds_are_shared_as_money_is(folder, bound):
    fill(folder, {"TODO.md": todo("Greedy", "A")})
    result = run(folder, {"Greedy": endless("g"), "A": writes("a")}, bound | {"on_escalate": "stop"})
    assert (result.exit_status, result.headline) == (
        3,
        "1 of 2 tasks done, 1 left",
    ) and result.tool_calls <= 12


@slow
def test_the_default_limits_are_for_each_task(folder):
    fill(folder, {"TODO.md": todo("A", "B")})
    many = {name: [[write(f"{name}{n}", n) for n in range(60)], "Done."] for name in "AB"}
    assert run(folder, many).state == "complete"


@slow
def test_a_parked_list_is_edited_and_resumed_and_no_finished_task_is_redone(folder, sandbox):
    fill(folder, {"TODO.md": todo("A", "B", "Dropped")})
    model = ByTask({"A": writes("a"), "B": [write("b", 1), pause, "Done."], "New": writes("new")})
    runner = agent(folder, model, sandbox=sandbox)
    parked = runner.run(run_id=RUN)
    assert (parked.stop_reason, parked.headline) == (Reason.PAUSED, "1 of 3 tasks done, 2 left")
    assert work(folder)["TODO.md"].startswith(b"- [x] A\n- [ ] B") and ("b" in work(folder)) == (
        sandbox == "off"
    )
    fill(folder, {"TODO.md": todo("New", "A", "B")})
    assert runner.resume(RUN, say="Be brief.").headline == "3 of 3 tasks done"
    assert work(folder) == {"TODO.md": b"- [x] New\n- [x] A\n- [x] B\n", "a": b"1", "b": b"1", "new": b"1"}
    assert "Be brief." in model.heard["B"] and "Be brief." in model.prompts["New"][0]
    assert [len(prompts) for prompts in model.prompts.values()] == [1, 1, 1]


@slow
def test_a_task_that_is_removed_during_its_turn_leaves_nothing(folder, sandbox):
    fill(folder, {"TODO.md": todo("A", "B")})
    runner = agent(folder, {"A": [write("a", 1), pause], "B": writes("b")}, sandbox=sandbox)
    runner.run(run_id=RUN)
    fill(folder, {"TODO.md": todo("B")})
    assert runner.resume(RUN).state == "complete"
    assert sorted(work(folder)) == ["TODO.md", "b"] and not open_store().unfinished_children(RUN)


@slow
def test_a_task_that_is_added_while_the_run_is_live_stays_in_the_list(folder):
    fill(folder, {"TODO.md": todo("A")})
    result = run(folder, {"A": [meanwhile(folder, {"TODO.md": todo("A", "Later")}, write("a", 1)), "Done."]})
    assert result.state == "complete" and work(folder) == {"TODO.md": b"- [x] A\n- [ ] Later\n", "a": b"1"}


@slow
def test_what_is_said_reaches_the_tasks_under_way(folder):
    fill(folder, {"TODO.md": todo("A", "B")})

    async def says():
        await once(lambda: "B" in model.prompts, "")()
        open_store().say(RUN, "Use tabs.")
        return await once(is_passed_on, write("a", 1))()

    def is_passed_on():
        return len(list(open_store().inbox.waiting(tasks()["B"].run_id))) or "Use tabs." in model.heard["B"]

    model = ByTask({"A": [says, "Done."], "B": [once(is_passed_on, write("b", 1)), "Done."]})
    assert run(folder, model, jobs=2).state == "complete"
    assert [heard.count("Use tabs.") for heard in model.heard.values()] == [1, 1]


@slow
def test_a_cancel_hands_over_only_the_finished_tasks(folder, sandbox):
    fill(folder, {"TODO.md": todo("A", "B")})
    runner = agent(folder, {"A": writes("a"), "B": [write("b", 1), pause]}, sandbox=sandbox)
    runner.run(run_id=RUN)
    assert runner.cancel(RUN).headline == "1 of 2 tasks done, 1 left"
    assert sorted(work(folder)) == ["TODO.md", "a"] and states() == {"A": "done", "B": "waiting"}


@slow
@pytest.mark.parametrize("inside", [True, False])
def test_continue_gives_another_turn_only_to_what_is_not_done(folder, tmp_path, inside):
    file = (folder if inside else tmp_path) / "TODO.md"
    repository(folder, {"TODO.md": todo("A", "B")})
    file.write_text(todo("A", "B"))
    model = ByTask({"A": writes("a"), "B": ["I do not know how.", *writes("b")]})
    runner = agent(folder, model, tasks=file, branch="night")
    runner.run(run_id=RUN)
    first = tasks()["A"].commit
    result = runner.continue_from(RUN, say="Write b.", run_id="again")
    assert (result.state, result.headline) == ("complete", "2 of 2 tasks done")
    assert subjects(folder) == ["A", "B"] and tasks("again")["A"].commit == first
    assert "Write b." in model.prompts["B"][1] and len(model.prompts["A"]) == 1
    assert file.read_text() == todo("A", "B") and ("[x] B" in git(folder, "show", "night:TODO.md")) == inside


@slow
@pytest.mark.parametrize("inside", [True, False])
def test_a_task_whose_work_the_user_has_thrown_away_is_not_called_done(folder, tmp_path, inside):
    file = (folder if inside else tmp_path) / "TODO.md"
    repository(folder, {"TODO.md": todo("A", "B", "C"), "n": "0"})
    file.write_text(todo("A", "B", "C"))
    runner = agent(folder, {"A": writes("n", 1) * 2, "B": writes("n", 2) * 2, "C": writes("c")}, tasks=file)
    runner.run(run_id=RUN)
    git(folder, "checkout", ".")  # which leaves the new file
    assert runner.continue_from(RUN, run_id="again").headline == "3 of 3 tasks done"
    assert work(folder)["n"] == b"2" and [len(task.runs) for task in tasks("again").values()] == [2, 2, 1]


@slow
def test_a_new_task_with_a_finished_ones_title_is_worked_on(folder):
    fill(folder, {"TODO.md": "- [ ] Docs\n  For a.\n"})
    runner = agent(folder, {"Docs": [*writes("a"), *writes("b")]})
    runner.run(run_id=RUN)
    fill(folder, {"TODO.md": "- [ ] Docs\n  For b.\n"})
    assert runner.continue_from(RUN).headline == "2 of 2 tasks done"
    assert work(folder) == {"TODO.md": b"- [x] Docs\n  For b.\n", "a": b"1", "b": b"1"}


@slow
def test_a_reworded_task_starts_afresh_and_a_new_heading_disturbs_none(folder):
    fill(folder, {"TODO.md": todo("A", "B")})
    model = ByTask({"A": stuck_after(write("half", 1)), "B": [write("b", 1), pause, "Done."]})
    runner = agent(folder, model)
    runner.run(run_id=RUN)
    fill(folder, {"TODO.md": "# Tonight\n- [ ] A\n  In another way.\n- [ ] B\n"})
    assert agent(folder, {"A": writes("a"), "B": ["Done."]}).resume(RUN).state == "complete"
    assert sorted(work(folder)) == ["TODO.md", "a", "b"] and len(tasks()["B"].runs) == 1


@slow
def test_a_title_is_never_taken_for_a_coding_agents_command(folder):
    fill(folder, {"TODO.md": todo("/login is slow", "!important must go")})
    scripts = {"Task: /login is slow": writes("a"), "Task: !important must go": writes("b")}
    assert run(folder, scripts).state == "complete"


@slow
def test_a_tasks_question_holds_up_no_other(folder):
    @tool(approval=True)
    def deploy() -> str:
        """Deploy."""
        return "deployed"

    fill(folder, {"TODO.md": todo("A", "B")})
    model = ByTask({"A": [("deploy", {}), *writes("a")], "B": writes("b")})
    runner = Agent(model, [deploy], extensions=[Workspace(folder, tasks="TODO.md")])
    assert runner.run(run_id=RUN).question and states() == {"A": "working", "B": "done"}
    runner.approve(RUN)
    assert runner.resume(RUN).state == "complete" and "deployed" in model.heard["A"]


@slow
def test_a_task_gets_the_packages_that_finished_tasks_have_installed(folder):
    many = {f"node_modules/old/{number}.js": "" for number in range(300)}  # enough for an overlay
    fill(folder, {"TODO.md": todo("Idle", "A", "B"), "node_modules/gone/index.js": "", **many})
    user = "~/.local/lib/python3.11/site-packages"
    install = (
        f"rm -r node_modules/gone; mkdir -p node_modules/new {user}; touch node_modules/new/x {user}/six.py a"
    )
    scripts = {
        "Idle": [shell("mkdir node_modules/unwanted"), "No."],
        "A": [shell(install), "Done."],
        "B": [shell(f"echo $(ls node_modules) $(ls node_modules/new) $(ls {user}) > b"), "Done."],
    }
    run(folder, scripts, shell=True)
    assert work(folder)["b"] == b"new old x six.py\n"
    assert sorted(each.name for each in (folder / "node_modules").iterdir()) == ["gone", "old"]


@slow
@pytest.mark.parametrize("part", ["", "part"])
def test_git_in_a_tasks_copy_has_the_earlier_tasks_as_committed(folder, part):
    repository(
        folder, {f"./{part}/{name}": text for name, text in {"TODO.md": todo("A", "B"), "old": ""}.items()}
    )
    start_over = "git stash -u; git reset --hard; echo $(git status --short) > /tmp/b; cp /tmp/b b"
    run(
        folder / part,
        {"A": [shell("rm old; touch a"), "Done."], "B": [shell(start_over), "Done."]},
        shell=True,
    )
    assert work(folder / part) == {"TODO.md": b"- [x] A\n- [x] B\n", "a": b"", "b": b"\n"}


@slow
def test_what_the_check_writes_is_no_work_and_no_conflict(folder):
    fill(folder, {"TODO.md": todo("A", "B", "Idle")})
    scripts = {"A": writes("a"), "B": [write("b", 1), once_done("A", "Done.")], "Idle": ["No."]}
    run(folder, scripts, jobs=2, until="date +%N > last-check.log")
    assert states() == {"A": "done", "B": "done", "Idle": "unchanged"}


@slow
@pytest.mark.parametrize("curable", [True, False])
def test_a_provider_that_refuses_all_parks_the_whole_run_and_fails_no_task(folder, curable):
    repository(folder, {"TODO.md": todo("A", "B", "C")})
    refusal = ModelError("the key was revoked", Fault.FATAL, billed=False, curable=curable)
    scripts = {"A": writes("a"), "B": [refusal, *writes("b")], "C": [refusal] * (not curable) + writes("c")}
    runner = agent(folder, ByTask(scripts, price=(1, 1)), branch="night")
    parked = runner.run(run_id=RUN)
    assert (parked.stop_reason, parked.headline) == (Reason.PROVIDER_REFUSED, "1 of 3 tasks done, 2 left")
    assert "revoked" in parked.detail and runner.resume(RUN).state == "complete"
    assert subjects(folder) == ["A", "B", "C"]


@slow
def test_a_task_that_the_provider_refuses_fails_alone(folder):
    fill(folder, {"TODO.md": todo("Filtered", "B")})
    refusal = ModelError("it is against the usage policy", Fault.FATAL, billed=False)
    result = run(folder, ByTask({"Filtered": [refusal] * 2, "B": writes("b")}, price=(1, 1)))
    assert result.headline == "1 of 2 tasks done, 1 failed" and "policy" in tasks()["Filtered"].reason


@slow
def test_a_task_whose_evaluator_keeps_raising_fails_alone(folder):
    fill(folder, {"TODO.md": todo("A", "B")})
    runner = agent(
        folder,
        {"A": writes("a"), "B": writes("b")},
        {"evaluate": lambda: 1 / (not (folder / "a").exists()) > 0},
    )
    assert runner.run(run_id=RUN).headline == "1 of 2 tasks done, 1 failed"
    assert "ZeroDivisionError" in tasks()["A"].reason and sorted(work(folder)) == ["TODO.md", "b"]


@slow
def test_a_check_that_cannot_start_is_refused_before_any_task(folder):
    fill(folder, {"TODO.md": todo("A")})
    with pytest.raises(UsageError, match="the check command cannot start"):
        run(folder, {}, until="true && no-such-program")
    assert states() == {"A": "waiting"}


@slow
def test_edits_to_the_list_while_a_branch_is_made_leave_its_ticks(folder):
    repository(folder, {"TODO.md": todo("A", "B")})
    runner = agent(folder, {"A": writes("a"), "B": [pause, *writes("b")], "New": writes("c")}, branch="night")
    runner.run(run_id=RUN)
    fill(folder, {"TODO.md": todo("A", "New", "B")})
    assert runner.resume(RUN).state == "complete"
    assert subjects(folder) == ["A", "Your edits during the run", "B", "New"]
    assert git(folder, "show", "night~2:TODO.md") == "- [x] A\n- [ ] New\n- [ ] B\n"


@slow
def test_a_file_that_a_task_stops_ignoring_stays_in_the_work(folder):
    repository(folder, {"TODO.md": todo("A", "B"), ".gitignore": "*.dat\n"})
    scripts = {
        "A": [shell("echo > .gitignore; echo 1 > a.dat"), "Done."],
        "B": [shell("cp a.dat b.dat"), "Done."],
    }
    assert run(folder, scripts, shell=True, until="true", branch="night").state == "complete"
    assert git(folder, "show", "night:a.dat", "night:b.dat") == "1\n1\n"


@slow
def test_notes_are_kept_whatever_comes_of_a_task(folder):
    fill(folder, {"TODO.md": todo("A", "B")})
    model = ByTask({"A": writes("NOTES.md", "Mind the gap.\n"), "B": [read("NOTES.md"), *writes("b")]})
    run(folder, model, keep="NOTES.md")
    assert "Mind the gap." in model.heard["B"] and work(folder)["NOTES.md"] == b"Mind the gap.\n"


@slow
def test_the_whole_is_committed_undone_and_restored_even_after_a_prune(folder):
    repository(folder, start := {"TODO.md": todo("A", "B").encode()})
    run(folder, {"A": writes("a"), "B": writes("b")})
    store, end = open_store(), work(folder)
    prune_snapshots(store, 0)
    store.prune(0)
    assert subjects(folder, commit(store, RUN)) == ["A", "B"] and states() == {"A": "done", "B": "done"}
    restore(store, RUN, 0)
    assert work(folder) == start
    restore(store, RUN)
    assert work(folder) == end and not list((store.folder / "copies").glob("*/"))


@pytest.mark.parametrize(
    ("text", "job", "cause"),
    [
        ("- [x] A", {}, "no open task: every box is ticked"),
        ("- A", {}, "no open task: a task is a line such as"),
        (None, {}, "cannot read the task list"),
        ("- [ ] A", {"jobs": 2, "sandbox": "off"}, "leave out --jobs"),
        ("- [ ] A", {"jobs": 0}, "jobs must be from 1 to 64"),
        ("- [ ] A", {"jobs": 2, "tasks": None}, "jobs needs a task list"),
        ("- [ ] A", {"score": "true", "maximize": True}, "cannot have a score"),
        ("- [ ] A", {"until": "no-such-program"}, "there is no program"),
    ],
)
def test_a_list_that_cannot_work_is_refused_before_anything_is_recorded(folder, text, job, cause):
    fill(folder, {"TODO.md": text} if text else {})
    with pytest.raises(UsageError, match=cause):
        run(folder, {}, **job)
    assert not open_store().runs()


def test_a_plain_controller_cannot_work_through_a_list(folder, home):
    with pytest.raises(UsageError, match="give the Workspace to an Agent"):
        Workspace(folder, tasks="TODO.md").bind(Controller(home=home))
