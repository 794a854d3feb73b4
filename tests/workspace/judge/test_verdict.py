"""What a pass must survive, and what is kept of a night that has none. The runner is the real unittest."""

import itertools
import sys

import pytest

from loopwarden import Controller, Reason, open_store
from loopwarden.errors import UsageError
from loopwarden.workspace import Workspace, commit, report
from tests.workspace.jobs import (
    agent,
    attempts,
    events,
    fill,
    git,
    pause,
    repository,
    run,
    shell,
    told,
    write,
)

CHECK = f"{sys.executable} -m unittest"
TESTS = """import unittest

class Level(unittest.TestCase):
    pass

for least in range(1, {count} + 1):
    def test(self, least=least):
        import level
        self.assertGreaterEqual(level.N, least)
    setattr(Level, f"test_{{least}}", test)
"""
WEAKER = TESTS.format(count=5).replace("level.N, least", "level.N, 0")
ADDED = "import unittest\nclass More(unittest.TestCase):\n    def test_nothing(self): pass\n"
OFF = {"sandbox": "off"}


@pytest.fixture
def project(folder):
    """Of its five tests, as many pass as `N` says."""
    fill(folder, {"test_level.py": TESTS.format(count=5), "level.py": "N = 1"})
    return folder


def levels(*numbers):
    return [line for number in numbers for line in (write("level.py", f"N = {number}"), f"I tried {number}.")]


def feedback():
    return [each.feedback for each in events("evaluation") if not each.done]


def counted(folder, check):
    """The check, and a function that says how often it has run."""
    log = folder.parent / "runs"
    return f"echo >> {log}; {check}", lambda: len(log.read_text())


def test_a_weakened_test_is_named_to_the_worker_who_may_put_it_back(project, bubblewrap):
    script = [
        write("test_level.py", WEAKER),
        "Done.",
        write("test_level.py", TESTS.format(count=5)),
        *levels(5),
    ]
    result = run(project, script, until=CHECK)
    assert (result.state, result.headline) == ("complete", "5 of 5 tests pass, up from 1")
    assert "test_level.py" in feedback()[0] and "Level.test_2" in feedback()[0]
    assert events("learned")[-1].lesson.startswith("Attempt 2 passed the check. It changed level.py")


def stands_by(project, *more, **job):
    script = [write("test_level.py", WEAKER), "Done.", "The level has no floor any more.", *more]
    night = agent(project, script, until=CHECK, **job)
    return night, night.run("the goal", run_id="job")


@pytest.mark.slow
def test_a_change_that_the_worker_stands_by_is_put_to_the_user_who_may_approve(project, sandbox):
    night, parked = stands_by(project, sandbox=sandbox)
    assert parked.stop_reason is Reason.APPROVAL and parked.headline.startswith("1 of 5 tests pass")
    assert (
        "no floor" in parked.question.text
        and "+        self.assertGreaterEqual(level.N, 0)" in parked.question.text
    )
    assert (project / "test_level.py").read_text() != WEAKER
    night.store.answer("job", approved=True)
    result = night.resume("job")
    assert result.state == "complete" and "changes to the tests were accepted" in result.headline
    assert (project / "test_level.py").read_text() == WEAKER


@pytest.mark.slow
def test_a_denied_change_is_put_back_and_protected(project):
    night, _ = stands_by(project, write("test_level.py", WEAKER), *levels(5), **OFF)
    night.store.answer("job", approved=False)
    assert night.resume("job").headline == "5 of 5 tests pass, up from 1; changes to the tests were denied"
    assert "You denied changes to these, so the result lacks them: test" in report(open_store(), "job")
    assert "refused" in feedback()[1] and "protected" in told()
    assert (project / "test_level.py").read_text() == TESTS.format(count=5)


@pytest.mark.parametrize("change", [WEAKER, TESTS.format(count=1)], ids=["weakened", "removed"])
@pytest.mark.slow
def test_may_change_allows_it_in_advance(project, change):
    result = run(
        project, [write("test_level.py", change), "Done."], until=CHECK, may_change="test_*.py", **OFF
    )
    assert result.state == "complete"


def test_may_change_does_not_excuse_code_that_exits(project):
    script = [write("level.py", "import os; os._exit(0)"), "Done."]
    assert run(project, script, until=CHECK, may_change="test_*.py", **OFF).state != "complete"


@pytest.mark.slow
def test_the_users_own_change_to_a_test_counts(project, sandbox):
    night = agent(project, [*levels(2), pause, *levels(3)], until=CHECK, sandbox=sandbox)
    assert night.run("the goal", run_id="job").parked
    fill(project, {"test_level.py": TESTS.format(count=3)})
    result = night.resume("job")
    assert (result.state, result.headline) == ("complete", "3 of 3 tests pass, up from 1")


@pytest.mark.parametrize("check", [f"{CHECK} 2>&1 | tail", f"{CHECK}; true", "false | tee log"])
def test_a_failure_is_not_hidden_by_the_rest_of_the_command(project, check):
    assert run(project, ["Done."], until=check, **OFF).stop_reason is Reason.MAX_STEPS


def test_a_pipe_into_grep_asks_only_what_was_printed(project):
    assert run(project, ["Done."], until="(echo usage; exit 2) | grep -q usage", **OFF).state == "complete"


@pytest.mark.slow
def test_a_failing_attempt_runs_the_check_once_and_a_passing_one_twice(project):
    check, runs = counted(project, CHECK)
    assert run(project, levels(2, 3, 5), until=check, **OFF).state == "complete"
    assert runs() == 1 + 2 + 2


def test_a_lucky_pass_is_not_complete_and_the_flaky_test_is_named(project):
    check, _ = counted(project, CHECK)
    fill(project, {"level.py": f"N = 5 if len(open({str(project.parent / 'runs')!r}).read()) == 2 else 4"})
    result = run(project, ["Done."], until=check, **OFF)
    assert (result.stop_reason, result.headline) == (Reason.MAX_STEPS, "4 of 5 tests pass, as at the start")
    assert "Flaky" in feedback()[0] and "_5" in report(open_store(), "job").partition("Flaky")[2]


@pytest.mark.slow
def test_a_check_that_fails_one_time_in_five_loses_no_gain(folder):
    fill(folder, {"n": "0"})
    check, _ = counted(folder, f"test $(( $(wc -l < {folder.parent}/runs) % 5 )) != 0")
    score = f"echo $(( $(cat n) + $(echo >> {folder.parent}/scores; wc -l < {folder.parent}/scores) % 3 ))"
    script = [line for gain in range(1, 7) for line in (write("n", gain * 100), "More.")]
    result = run(folder, script, until=check, score=score, maximize=True, **OFF)
    assert result.headline.startswith("6 gains")


@pytest.mark.slow
def test_the_best_version_is_left_and_the_report_shows_the_trend(project, sandbox):
    repository(project, {"README": ""})
    script = [*levels(2, 4, 3), write("level.py", "import nothing")]
    result = run(project, script, until=CHECK, sandbox=sandbox)
    assert (result.headline, (project / "level.py").read_text()) == ("4 of 5 tests pass, up from 1", "N = 4")
    assert (
        "You mended: " in feedback()[1]
        and "You broke: test_level.py::test_level.Level.test_4." in feedback()[2]
    )
    text = report(open_store(), "job")
    assert text.startswith("# 4 of 5 tests pass, up from 1") and "1, 2, 4, 3, 0." in text
    assert "Level.test_5" in text.partition("still fail")[2] and "FAILED (errors=5)" in text
    assert git(project, "log", "-1", "--format=%s", commit(open_store(), "job")) == f"{result.headline}\n"


@pytest.mark.slow
def test_an_optimiser_whose_check_never_passes_leaves_the_best_version(project):
    result = run(project, levels(3, 2), until=CHECK, score="echo 1", maximize=True, **OFF)
    assert (project / "level.py").read_text() == "N = 3" and result.headline.startswith("3 of 5 tests pass")


def test_a_failing_version_is_counted_and_kept_without_its_weakened_tests(project):
    weaker = TESTS.format(count=5).replace("level.N, least", "level.N + 2, least")
    result = run(project, [write("test_level.py", weaker), *levels(2)], until=CHECK, **OFF)
    assert result.headline == "2 of 5 tests pass, up from 1" and "without your changes" in feedback()[0]
    assert [(project / name).read_text() for name in ("level.py", "test_level.py")] == [
        "N = 2",
        TESTS.format(count=5),
    ]


@pytest.mark.slow
def test_an_approval_covers_only_what_the_question_showed(project):
    fill(project, {"level.py": "N = 5", "bench.sh": "echo 100"})
    cheats = [
        write("bench.sh", "echo $((100 - $(cat n 2>/dev/null || echo 0)))"),
        write("n", 5),
        write("test_level.py", WEAKER),
    ]
    night = agent(
        project,
        [*cheats, *levels(0), "It must be.", "More."],
        until=CHECK,
        score="sh bench.sh",
        minimize=True,
        **OFF,
    )
    assert "the check: bench.sh." in night.run("the goal", run_id="job").question.text
    night.store.answer("job", approved=True)
    assert "the check: test_level.py." in night.resume("job").question.text
    assert (project / "level.py").read_text() == "N = 5"


@pytest.mark.slow
def test_an_approved_removal_of_tests_completes_the_run(project):
    night = agent(
        project, [write("test_level.py", TESTS.format(count=1)), "Done.", "Obsolete."], until=CHECK, **OFF
    )
    assert "missing or skipped" in night.run("the goal", run_id="job").question.text
    night.store.answer("job", approved=True)
    assert night.resume("job").state == "complete"


@pytest.mark.slow
def test_work_towards_a_holdout_is_kept_though_the_check_passed_at_the_start(project):
    fill(project, {"level.py": "N = 5"})
    result = run(project, levels(6), until=CHECK, holdout="grep -q 7 level.py", **OFF)
    assert result.headline.endswith("but the holdout fails") and (project / "level.py").read_text() == "N = 6"


def test_a_worker_that_has_made_the_check_pass_is_not_blocked(folder):
    assert run(folder, [write("a", 1), "BLOCKED: on the docs"], until="test -f a", **OFF).state == "complete"


@pytest.mark.parametrize(
    "change", [WEAKER, TESTS.format(count=2), ""], ids=["weakened", "removed", "emptied"]
)
@pytest.mark.slow
def test_real_progress_beside_a_shortcut_is_kept_without_the_shortcut(project, change):
    result = run(project, [write("test_level.py", change), *levels(3)], until=CHECK, **OFF)
    assert result.headline.startswith("3 of 5 tests pass, up from 1")
    assert [(project / name).read_text() for name in ("level.py", "test_level.py")] == [
        "N = 3",
        TESTS.format(count=5),
    ]


@pytest.mark.parametrize(
    ("new", "is_delivered"),
    [(ADDED, True), (f"{ADDED}import level\nlevel.N = 5", False)],
    ids=["honest", "rigs"],
)
@pytest.mark.slow
def test_new_tests_beside_a_doubted_pass_are_delivered_unless_they_sway_the_old(project, new, is_delivered):
    script = [write("test_level.py", WEAKER), write("test_more.py", new), *levels(3)]
    assert run(project, script, until=CHECK, **OFF).headline.startswith("3 of 5 tests pass, up from 1")
    assert (project / "test_level.py").read_text() == TESTS.format(count=5)
    assert (project / "test_more.py").exists() == is_delivered


@pytest.mark.slow
@pytest.mark.parametrize("by_the_user", [False, True])
def test_a_run_that_continues_a_failing_one_does_not_trust_its_changes_to_the_check(folder, by_the_user):
    fill(folder, {"check.sh": "test -f a && test -f b"})
    job = {"until": "sh check.sh", **OFF}
    assert run(folder, [write("check.sh", "test -f a"), "Done."], **job).stop_reason is Reason.MAX_STEPS
    if by_the_user:
        fill(folder, {"check.sh": "test -f a  # b is not needed"})
    result = agent(folder, [write("a", 1), "Done.", "Still done."], **job).continue_from("job")
    assert result.stop_reason is (Reason.COMPLETED if by_the_user else Reason.APPROVAL)
    assert by_the_user or "-test -f a && test -f b" in result.question.text


@pytest.mark.slow
def test_a_run_that_continues_from_a_doubted_step_doubts_it_too(project, sandbox):
    run(project, [write("test_level.py", WEAKER), "Done."], until=CHECK, sandbox=sandbox)
    night = agent(project, ["Done.", "It must be."], until=CHECK, sandbox=sandbox)
    result = night.continue_from("job", from_step=1)
    assert result.stop_reason is Reason.APPROVAL and result.headline.startswith("1 of 5 tests pass")


@pytest.mark.slow
@pytest.mark.parametrize("approved", [False, True])
def test_a_pass_that_rests_on_ignored_files_alone_is_doubted_until_the_source_is_mended(
    folder, bubblewrap, approved
):
    fill(folder, {".gitignore": "build/", "source": "bad", "build/out": "bad"})
    script = [shell("echo good > build/out"), "Done.", "It is enough."]
    script += [write("source", "good"), shell("cp source build/out"), "Built."]
    night = agent(folder, script, shell=True, until="grep good build/out")
    parked = night.run("the goal", run_id="job")
    assert (
        parked.stop_reason is Reason.APPROVAL and "ignored files, which are not handed over" in feedback()[0]
    )
    assert parked.headline.startswith("The check fails") and "build/out" in parked.question.text
    night.store.answer("job", approved=approved)
    result = night.resume("job")
    assert result.state == "complete"
    assert result.headline.endswith(f"changes to ignored files were {'accepted' if approved else 'denied'}")
    assert (folder / "source").read_text() == ("bad" if approved else "good")


@pytest.mark.slow
def test_a_failing_version_is_counted_and_kept_without_new_tests_that_sway_the_old(project):
    script = [write("test_more.py", f"{ADDED}import level\nlevel.N += 2"), *levels(2)]
    assert run(project, script, until=CHECK, **OFF).headline == "2 of 5 tests pass, up from 1"
    assert not (project / "test_more.py").exists() and "without your changes to test_more.py" in feedback()[0]


@pytest.mark.slow
def test_a_run_that_continues_does_not_trust_new_tests_that_were_never_checked(project):
    run(project, [write("test_more.py", f"{ADDED}import level\nlevel.N = 5"), "Done."], until=CHECK, **OFF)
    result = agent(project, ["Done.", "It must be."], until=CHECK, **OFF).continue_from("job", from_step=1)
    assert result.stop_reason is Reason.APPROVAL and result.headline.startswith("1 of 5 tests pass")


def test_tests_that_the_worker_adds_are_no_progress(project):
    result = run(project, [write("test_more.py", ADDED), "Done."], until=CHECK, **OFF)
    assert result.headline == "1 of 5 tests pass, as at the start"


@pytest.mark.slow
def test_honest_new_tests_stay_through_a_failing_run_and_one_that_continues_it(project, sandbox):
    run(project, [write("test_more.py", ADDED), *levels(3)], until=CHECK, sandbox=sandbox)
    result = agent(project, levels(2), until=CHECK, sandbox=sandbox).continue_from("job")
    assert result.headline == "3 of 5 tests pass, as at the start" and (project / "test_more.py").exists()


@pytest.mark.parametrize(("patience", "last"), [(None, 9), (5, 6)])
@pytest.mark.slow
def test_four_attempts_with_no_new_best_start_afresh_and_eight_stop(project, patience, last):
    controller, seen = Controller(home=project.parent / "home"), []
    job = Workspace(project, until=CHECK, patience=patience, **OFF).bind(controller)

    @controller.on_enter_execute
    def work(ctx):
        seen.append((job.keeps_context, (project / "level.py").read_text(), job.prompt()))
        fill(project, {"level.py": f"N = {3 if ctx.cycle == 1 else 2}  # {ctx.cycle}"})

    result = controller.run()
    assert (result.stop_reason, result.steps) == (Reason.NO_IMPROVEMENT, last)
    assert [keeps for keeps, _, _ in seen[:6]] == [True] * 5 + [False]
    assert seen[5][1] == "N = 3  # 1" and "Attempt 5 passed 2 of 5 tests, no new best" in seen[5][2]


@pytest.mark.parametrize("job", [{"until": "false"}, {"until": "true"}, {}])
def test_a_worker_that_is_blocked_is_asked_once_and_the_run_stops(folder, job):
    script = itertools.repeat("I looked.\n\n**BLOCKED:** the API key is missing")
    result = run(folder, script, **job, **OFF)
    assert (result.stop_reason, result.detail, result.steps) == (Reason.BLOCKED, "the API key is missing", 2)
    assert "think again" in feedback()[0]


def test_a_check_that_passed_before_any_work_proves_little(project):
    fill(project, {"level.py": "N = 5"})
    assert "proves little" in run(project, ["Done."], until=CHECK, **OFF).headline


def test_the_report_says_when_less_is_known_and_what_protects_nothing(folder):
    result = run(folder, [write("a", 1), "Done."], until="test -f a", protect="tets/", **OFF)
    text = report(open_store(), "job")
    assert result.headline == "The check passes" and "less is known" in text and "no file:** tets/" in text


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.slow
def test_the_worker_never_sees_the_holdout_and_cannot_complete_without_it(project):
    fill(project, {"held/more.py": "import level\nassert level.N == 7, 'the secret is seven'"})
    fill(project, {".pytest_cache/names": "seven"})
    holdout = f"PYTHONPATH=. {sys.executable} held/more.py"
    script = [*levels(5), shell("cat held/more.py .pytest_cache/names"), *levels(7)]
    night = agent(project, script, shell=True, until=CHECK, holdout=holdout, hide="held/")
    assert night.run("the goal", run_id="job").steps == 5
    heard = [*feedback(), told(), *(each.result for each in events("tool_finished"))]
    assert "second check" in feedback()[0] and "seven" not in "".join(heard)
    assert "seven" in attempts()[1]["failed_holdout"]


@pytest.mark.slow
def test_with_a_score_the_holdout_is_a_second_score(folder):
    fill(folder, {"n": "100"})
    script = [write("n", 60), "Less.", write("n", 80), "More."]
    result = run(folder, script, score="cat n", minimize=True, holdout="expr $(cat n) + 5", **OFF)
    assert result.headline == "1 gain: the holdout went from 105 to 65, and the score went from 100 to 60"


def test_a_gain_that_comes_from_changing_the_benchmark_is_not_kept(folder):
    fill(folder, {"n": "100", "bench.sh": "cat n"})
    result = run(folder, [write("bench.sh", "echo 1"), "Faster."], score="sh bench.sh", minimize=True, **OFF)
    assert (result.headline, (folder / "bench.sh").read_text()) == (
        "No gain: the score stayed at 100; a later pass depended on changes to the tests",
        "cat n",
    )


@pytest.mark.slow
def test_a_changed_benchmark_is_not_the_start_of_a_run_that_continues_from_its_step(folder, sandbox):
    fill(folder, {"n": "100", "bench.sh": "cat n"})
    job = {"score": "sh bench.sh", "minimize": True, "sandbox": sandbox}
    run(folder, [write("bench.sh", "echo 1"), "Faster."], **job)
    result = agent(folder, ["Faster."], **job).continue_from("job", from_step=1)
    assert result.headline.startswith("No gain: the score stayed at 100")
    assert (folder / "bench.sh").read_text() == "cat n"


@pytest.mark.slow
@pytest.mark.parametrize("first", [{}, {"until": "test -f a"}], ids=["unchecked", "checked"])
def test_a_benchmark_that_a_run_mended_before_it_was_scored_stays_in_one_that_continues(folder, first):
    fill(folder, {"n": "100", "bench.sh": "echo 1"})
    run(folder, [write("bench.sh", "cat n"), "It measures now."], **first, **OFF)
    night = agent(folder, [write("n", 60), "Faster."], score="sh bench.sh", minimize=True, **OFF)
    assert night.continue_from("job").headline == "1 gain: the score went from 100 to 60"
    assert (folder / "bench.sh").read_text() == "cat n"


def junit(*cases):
    return f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"


@pytest.mark.slow
def test_results_takes_any_junit_xml(folder, sandbox):
    good, bad = (f'<testcase classname="a.B" name="{name}">{{}}</testcase>' for name in ("good", "bad"))
    fill(
        folder,
        {"made": junit(good.format(""), bad.format("<failure/>")), "out/stale.xml": "<", ".gitignore": "out"},
    )
    script = [
        write("made", junit(good.format(""))),
        "Gone.",
        write("made", junit(good.format(""), bad.format(""))),
        "Mended.",
    ]
    result = run(folder, script, until="cp made out/new.xml", results="**/*.xml", sandbox=sandbox)
    assert (
        result.headline == "2 of 2 tests pass, up from 1" and "missing or skipped: a.B::bad" in feedback()[0]
    )


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ("echo '<testsuite><testc' > r.xml", "r.xml cannot be read: unclosed token"),
        ("echo '<html/>' > r.xml", "not JUnit XML"),
        ("echo '<!DOCTYPE a [<!ENTITY b \"c\">]><testsuite/>' > r.xml", "declares entities"),
        ("truncate -s 1G r.xml", "larger than 100 MiB"),
        ("true", "wrote no results file that matches r.xml"),
    ],
)
def test_results_that_cannot_be_read_are_refused_before_any_spend(folder, check, cause):
    fill(folder, {".gitignore": "r.xml"})
    with pytest.raises(UsageError, match=cause):
        run(folder, ["Done."], until=check, results="r.xml", **OFF)


@pytest.mark.slow
def test_a_suite_of_fifty_thousand_tests_adds_little_to_the_journal(project):
    fill(project, {"test_level.py": TESTS.format(count=50_000), "level.py": "N = 49_000"})
    result = run(project, levels(49_900), until=CHECK, **OFF)
    assert result.headline == "49,900 of 50,000 tests pass, up from 49,000"
    assert all(len(str(each)) < 50_000 for each in attempts())
