import shutil
import threading
from decimal import Decimal

import pytest

from loopwarden import Agent, Reason, UsageError, launch, open_store
from loopwarden.messages import Message, ToolCall
from loopwarden.models import Reply
from loopwarden.settings import Settings
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, restore
from loopwarden.workspace.judge.scores import read_score
from tests.support.processes import cli, cli_json, until
from tests.workspace.jobs import (
    HIGHEST,
    agent,
    attempts,
    contents,
    events,
    fill,
    pause,
    run,
    sleeper,
    told,
    tries,
    write,
)


@pytest.fixture(autouse=True)
def start_at_one(folder):
    fill(folder, {"n": "1"})


def number(folder):
    return (folder / "n").read_text()


def guard_hits():
    return [(hit.guard, hit.verdict) for hit in events("guard_hit")]


@pytest.mark.slow
def test_reaching_the_target_completes(folder):
    result = run(folder, tries(4, -2, -3, -9), score="cat n", minimize=True, target=-3)
    assert (result.stop_reason, number(folder)) == (Reason.COMPLETED, "-3")


@pytest.mark.slow
def test_only_a_passing_attempt_with_a_score_can_be_best(folder):
    run(folder, tries(2, 99, "nan", 3, "3.0"), until="! grep 99 n", **HIGHEST)
    facts = [(each["passed"], each["score"], each["kept"], each["best"]) for each in attempts()[1:]]
    assert facts == [(1, 2, 1, 2), (0, None, 0, 2), (1, None, 0, 2), (1, 3, 1, 3), (1, 3, 0, 3)]
    assert number(folder) == "3"


def test_work_builds_up_until_something_passes_and_is_left_if_nothing_does(folder):
    run(folder, [write("a", ""), "one", write("b", ""), "two"], until="ls; test -e c", **HIGHEST)
    assert {"a", "b"} <= set(attempts()[-1]["output"].split())
    assert contents(folder) == {"n": b"1", "a": b"", "b": b""}


@pytest.mark.parametrize(("draft", "left"), [(3, "5"), (8, "8")])
@pytest.mark.slow
def test_a_draft_that_a_limit_cuts_short_is_measured_too(folder, draft, left):
    assert run(folder, [*tries(5), write("n", draft)], **HIGHEST).stop_reason is Reason.MAX_STEPS
    assert number(folder) == left


@pytest.mark.slow
def test_noise_cannot_make_an_unchanged_folder_better(folder):
    run(folder, ["again", "and again"], score="date +%s", maximize=True)
    assert [each["output"] for each in attempts()[1:]] == ["No file was changed."] * 2


@pytest.mark.slow
def test_what_was_tried_outlives_compaction(folder):
    last = []
    padded = [write("n", f"{'padding ' * 500}\n{score}") for score in range(2, 8)]
    script = [*tries(0), *padded, lambda request: last.append(request.messages[0].text) or "done"]
    run(folder, script, {"context_window": 6000, "max_output_tokens": 300}, **HIGHEST)
    assert events("compacted")
    assert "scored 0 and was undone" in last[0] and "I tried 0." in last[0]


@pytest.mark.slow
def test_a_paused_optimiser_leaves_its_best_and_resumes_with_its_draft(folder, monkeypatch):
    monkeypatch.setattr("loopwarden.controller.recorder.SNAPSHOT_EVENTS", 10)  # as in a long run
    job = agent(folder, [*tries(5), write("n", 8), pause, "eight"], {"max_steps": 4}, **HIGHEST)
    assert job.run("the goal", run_id="job").parked
    assert number(folder) == "5"
    job.resume("job")
    assert [each["score"] for each in attempts()] == [1, 5, 8]


@pytest.mark.slow
def test_edits_made_while_parked_are_measured_and_never_reverted(folder):
    fill(folder, {"test": "old", "gone": ""})
    script = [*tries(5), write("draft", "x"), pause, *tries(2)]
    job = agent(folder, script, {"max_steps": 5}, protect="test", **HIGHEST)
    job.run("the goal", run_id="job")
    fill(folder, {"test": "mine", "n": "3", "new": "mine"})
    (folder / "gone").unlink()
    job.resume("job")
    assert [(each["score"], each["best"]) for each in attempts()] == [(1, 1), (5, 5), (3, 3), (2, 3)]
    assert contents(folder) == {"test": b"mine", "n": b"3", "new": b"mine"}
    assert "the user changed: gone, n, new, test" in told()
    restore(open_store(), "job", 4)
    assert contents(folder) == {"test": b"mine", "n": b"2", "new": b"mine", "draft": b"x"}


@pytest.mark.slow
def test_with_a_budget_that_refills_an_optimiser_outlasts_one_window(folder):
    open_store().budgets.set("nightly", "0.03", per="0.3s")
    costly = [
        Reply(Message("assistant", calls=(ToolCall(f"c{n}", *write("n", n)),)), cost=Decimal("0.009"))
        for n in range(2, 8)
    ]
    script = [line for reply in costly for line in (reply, "Tried.")]
    model = ScriptedModel(script, price=(0, 35))
    job = Agent(
        model,
        extensions=[Workspace(folder, target=7, **HIGHEST)],
        shared_budget="nightly",
        max_output_tokens=300,
        cooldown=0,
    )
    result = job.run("the goal", run_id="job")
    assert (result.stop_reason, number(folder)) == (Reason.COMPLETED, "7")
    assert result.cost > Decimal("0.03")


def test_a_run_is_not_resumed_without_its_checks_or_its_snapshots(folder, home):
    run(folder, [write("n", 2), pause], until="true")
    with pytest.raises(UsageError, match=r"needs the extension Workspace.*until='true'"):
        agent(folder, ["done"]).resume("job")
    shutil.rmtree(home / "snapshots")
    with pytest.raises(UsageError, match="snapshots are not in"):
        agent(folder, ["done"], until="true").resume("job")
    assert open_store().run("job").status == "parked"


def test_a_run_whose_folder_has_gone_can_be_cancelled(folder):
    job = launch.build(Settings(workspace=folder, model="demo", **HIGHEST))
    job.model = ScriptedModel([pause])
    job.run("the goal", run_id="job")
    shutil.rmtree(folder)
    assert launch.cancel("job").stop_reason is Reason.CANCELLED


@pytest.mark.slow
def test_a_continued_run_starts_from_the_best(folder):
    run(folder, tries(5, 2), **HIGHEST)
    agent(folder, tries(4), **HIGHEST).continue_from("job")
    assert number(folder) == "5"


def test_a_dry_run_changes_nothing(folder, home):
    plan = agent(folder, [write("n", 2)], shell=True, until="touch ran").dry_run("the goal")
    assert [call.name for call in plan.calls] == ["write_file"]
    assert contents(folder) == {"n": b"1"} and not (home / "snapshots").exists()


def test_a_run_that_works_in_place_has_its_folder_and_those_inside_it_alone(folder, tmp_path):
    (folder / "sub").mkdir()
    (tmp_path / "beside").mkdir()

    def meanwhile(request):
        for other in (folder, folder / "sub", tmp_path):
            with pytest.raises(UsageError, match="another run is working on"):
                run(other, ["done"], {"home": ":memory:"}, sandbox="off" if other == tmp_path else "auto")
        return run(tmp_path / "beside", ["free"], {"home": ":memory:"}).content

    assert run(folder, [meanwhile], sandbox="off").content == "free"


def test_going_back_and_forth_is_nudged_and_then_stopped(folder):
    script = [write("n", 2 - step % 2) for step in range(20)]
    for step in range(1, 20):  # with news in between, so that only the folder gives the loop away
        script[step] = [script[step], ("read_file", {"path": f"note{step}"})]
    fill(folder, {f"note{step}": f"news {step}" for step in range(20)})
    assert run(folder, script).stop_reason is Reason.STUCK
    assert guard_hits() == [("repeated_state", "nudge")] * 2 + [("repeated_state", "stop")]


def test_the_same_failure_is_nudged_and_then_stopped_whatever_the_timings(folder):
    result = run(folder, tries(*range(2, 12)), until="echo 1 failed in 0.$RANDOM\\s; false")
    assert (result.stop_reason, result.steps) == (Reason.STUCK, 10)
    assert guard_hits() == [("same_failure", "nudge")] * 2 + [("same_failure", "stop")]


def test_a_check_that_complains_of_a_falling_duration_is_not_the_same_failure(folder):
    check = 'echo "took $(cat n) ms, over the limit"; test $(cat n) = 4'
    assert run(folder, tries(9, 8, 7, 4), until=check).stop_reason is Reason.COMPLETED
    assert not guard_hits()


@pytest.mark.slow
def test_an_optimiser_that_tries_one_version_again_and_again_is_stopped(folder):
    script = [line for step in range(9) for line in (write("n", 0), f"idea {step}")]
    assert run(folder, script, **HIGHEST).stop_reason is Reason.STUCK
    assert guard_hits()[-1] == ("repeated_state", "stop")


@pytest.mark.slow
def test_an_optimiser_with_new_ideas_is_never_stuck_however_many_are_undone(folder):
    common = [write(name, "the same groundwork each time") for name in "abcd"]
    script = [line for n in range(3) for line in (*common, write("n", -n), "Tried.")]
    script += [line for n in range(6) for line in (write("n", f"broken {n}"), "Tried.")]
    result = run(folder, script, {"max_tokens": "unlimited"}, until="! grep -o broken n", **HIGHEST)
    assert (result.stop_reason, contents(folder)) == (Reason.MAX_STEPS, {"n": b"1"})
    assert {name for name, _ in guard_hits()} == {"same_failure"}


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"until": "no-such-program -q"}, "check command cannot start: there is no program no-such-program"),
        ({"until": "echo 'open"}, "check command cannot start"),
        ({"until": "cd . && no-such-program"}, "no-such-program: .*not found"),
        ({"score": "./n", "minimize": True}, "score command cannot start"),
        ({"until": "echo 2 > n", "protect": "n"}, "changes protected files: n; .* --protect '!n'"),
        ({"score": "cat n"}, "either --maximize or --minimize"),
        ({"target": 0}, "target needs a score"),
        ({"protect": "tests/**, conftest.py"}, "looks like a list"),
        ({"protect": "../tests"}, "within the workspace"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_any_spend(folder, job, words):
    asked = []
    with pytest.raises(UsageError, match=words):
        run(folder, [asked.append], **job)
    assert not asked


def test_a_missing_or_huge_folder_and_a_missing_sandbox_are_refused(folder, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="is not a folder"):
        run(folder / "absent", ["done"])
    with (folder / "huge").open("wb") as sparse:
        sparse.truncate(3 * 1024**3)
    with pytest.raises(UsageError, match="too large to snapshot"):
        run(folder, ["done"])
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="bubblewrap is not installed"):
        Agent(extensions=[Workspace(folder, shell=True, sandbox="on")]).run("the goal")


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("epoch 1\nepoch 2\n0.93\n\n", 0.93),
        ("f1: -1.5e-3\r\n", -0.0015),
        ("top-5 accuracy=.5", 0.5),
        ("\x1b[32m12.5ms\x1b[0m", 12.5),
        ("total $1,234.50", 1234.5),
        ('{"score": 87}', 87),
        ("1_000", 1000),
        ("1e3", 1000),
    ],
)
def test_a_score_is_the_number_on_the_last_line(output, score):
    assert read_score(output).number == score


@pytest.mark.parametrize(
    "output", ["", "3\nnan", "1e999", "0,5", "1,500", "0.9 in 3s", "1.2.3", "real 0m1.5s", "1.1k"]
)
def test_a_score_is_never_guessed(output):
    with pytest.raises(ValueError, match="exactly one number"):
        read_score(output)


@pytest.mark.slow
def test_continue_can_change_the_check(folder):
    done = cli_json("run", "Calculate 1 + 1", "--workspace", folder, "--until", "true", "--run-id", "job")
    again = cli_json("continue", "job", "--until", "false", "--max-steps", 1, status=3)
    assert (done["degraded"], again["stop_reason"]) == (False, "max_steps")


@pytest.mark.slow
def test_continue_does_not_drop_a_check_that_was_given_in_code(folder):
    run(folder, ["done"], until="false")
    refused = cli("continue", "job", "--model", "demo", "--workspace", folder)
    assert (refused.returncode, "until='false'" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_one_flaky_check_after_the_users_edit_does_not_lose_the_best(folder, tmp_path):
    flaky = {"until": f"! rm {tmp_path}/flake", "sandbox": "off"}
    job = agent(folder, [*tries(90), pause, *tries(7)], {"max_steps": 4}, **HIGHEST | flaky)
    job.run("the goal", run_id="job")
    fill(tmp_path, {"flake": "", "work/README": "a typo mended"})
    job.resume("job")
    assert (number(folder), attempts()[-1]["best"]) == ("90", 90)


@pytest.mark.slow
@pytest.mark.parametrize("how", [lambda job: job.cancel("job"), Agent.pause], ids=["cancel", "pause"])
def test_nobody_has_to_wait_for_the_closing_measurement(folder, how):
    sleep, running = sleeper()
    job = agent(folder, [write("n", 2)], score=f"grep -q 2 n && {sleep}; cat n", maximize=True)
    threading.Thread(target=lambda: until(running) and how(job)).start()
    assert job.run("the goal", run_id="job").stop_reason is Reason.MAX_STEPS
    assert (number(folder), running()) == ("1", 0)
