import itertools
import shlex
import sys

import pytest

from loopwarden import Reason, UsageError, open_store
from loopwarden.workspace import diff, report
from tests.workspace.jobs import edit, fill, git, repository, work, write
from tests.workspace.tasks.lists import RUN, ByTask, agent, once_done, run, states, subjects, tasks, todo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]

UNITTEST = f"{shlex.quote(sys.executable)} -B -m unittest"
PYTEST = f"{shlex.quote(sys.executable)} -B -m pytest -q -p no:cacheprovider"


def project(**values):
    """A module for each, with a test that wants its N to be 1."""
    test = "import unittest\nimport {0}\n\nclass Test(unittest.TestCase):\n"
    test += "    def test_{0}(self):\n        assert {0}.N == 1\n"
    modules = {f"{name}.py": f"N = {value}\n" for name, value in values.items() if value is not None}
    return modules | {f"test_{name}.py": test.format(name) for name in values}


def sets(name, value=1):
    return [write(f"{name}.py", f"N = {value}\n"), "Done."]


def insists(*lines, answer="Done."):
    return itertools.chain(lines, itertools.repeat(answer))


def test_a_tasks_own_check_must_pass_beside_the_lists(folder):
    text = "- [ ] A\n  check: sh a.sh # it is yet to be written\n- [ ] B\n  check: true\n"
    fill(folder, {"TODO.md": text})
    first = [write("a.sh", "echo not yet; false"), "Done.", write("a.sh", "true"), "Done."]
    model = ByTask({"A": first, "B": insists(write("bad", 1))})
    run(folder, model, until="test ! -e bad")
    assert states() == {"A": "done", "B": "failed"} and "not yet" in model.heard["A"]


def test_a_check_that_the_shell_cannot_read_is_refused_with_its_line(folder):
    fill(folder, {"TODO.md": "- [ ] A\n- [ ] B\n  check: echo 'open\n"})
    with pytest.raises(UsageError, match="line 2: the check command cannot start"):
        run(folder, {})


def test_a_blocked_task_is_set_aside_with_its_reason_and_its_work(folder):
    repository(folder, {"TODO.md": todo("Deploy", "A"), **project(a=1)})
    scripts = {"Deploy": insists(write("half", 1), answer="BLOCKED: no *server*."), "A": sets("b")}
    result = run(folder, scripts, until=UNITTEST)
    assert (result.headline, "half" in work(folder)) == ("1 of 2 tasks done, 1 blocked", False)
    child, text = tasks()["Deploy"].run_id, report(open_store(), RUN)
    assert "half" in diff(open_store(), child)
    assert text.startswith("# 1 of 2 tasks done, 1 blocked") and r"(blocked): no \*server\*." in text
    assert f"loopwarden diff {child}" in text and f"loopwarden commit {RUN}" in text


@pytest.mark.parametrize(("check", "start", "jobs"), [(UNITTEST, 0, 1), (UNITTEST, 0, 2), (PYTEST, None, 1)])
def test_a_task_need_not_mend_the_tests_of_other_tasks(folder, check, start, jobs):
    repository(folder, {"TODO.md": todo("A", "B", "C"), **project(a=start, b=start, c=start)})
    scripts = {
        "A": sets("a"),
        "B": [sets("b")[0], once_done("A", "Done.")],
        "C": [sets("c")[0], once_done("B", "Done.")],
    }
    assert run(folder, scripts, until=check, jobs=jobs, branch="night").state == "complete"
    assert subjects(folder) == ["A", "B", "C"] and [len(task.runs) for task in tasks().values()] == [1, 1, 1]


def test_while_the_check_fails_a_task_must_mend_a_test_honestly_and_break_none(folder):
    fill(folder, {"TODO.md": todo("Trades", "Idles", "Weakens"), **project(a=0, b=0, c=1)})
    scripts = {
        "Trades": insists(sets("a")[0], sets("c", 0)[0]),
        "Idles": insists(write("other", 1)),
        "Weakens": insists(edit("test_a.py", "== 1", "== 0")),
    }
    result = run(folder, scripts, until=UNITTEST, patience=2)
    assert states() == {"Trades": "failed", "Idles": "failed", "Weakens": "done"}
    assert result.question and tasks()["Weakens"].changed_tests == ("test_a.py",)


def test_a_better_total_does_not_hide_a_broken_test(folder):
    fill(folder, {"TODO.md": todo("Trades"), **project(a=0, b=0, c=1)})
    script = insists([sets("a")[0], sets("b")[0], sets("c", 0)[0]])
    run(
        folder, {"Trades": script}, until=UNITTEST.replace("-B", "-S -B"), patience=1
    )  # which no probe reaches
    assert states() == {"Trades": "failed"}


def test_a_task_that_mends_no_test_gets_another_turn_once_the_check_passes(folder):
    repository(folder, {"TODO.md": todo("Docs", "A"), **project(a=0)})
    docs = [write("README", "Hello"), "BLOCKED: another's test fails.", "BLOCKED: it still does.", "Done."]
    assert run(folder, {"Docs": docs, "A": sets("a")}, until=UNITTEST, branch="night").state == "complete"
    assert subjects(folder) == ["A", "Docs"] and git(folder, "show", "night:README") == "Hello"


def test_a_test_that_a_task_has_mended_must_still_pass_once_it_is_merged(folder):
    fill(folder, {"TODO.md": todo("B", "A"), "base.py": "N = 1\n", **project(a=0, b=0)})
    scripts = {
        "B": [write("base.py", "N = 2\n"), *sets("b")],
        "A": [write("a.py", "from base import N\n"), once_done("B", "Done."), *sets("a")],
    }
    assert run(folder, scripts, until=UNITTEST, jobs=2).headline == "2 of 2 tasks done"
    assert len(tasks()["A"].runs) == 2


def test_a_denied_task_must_still_pass_its_own_check(folder):
    fill(folder, {"TODO.md": "- [ ] Two\n  check: grep -q 2 a.py\n", **project(a=1)})
    changes = [sets("a", 2)[0], edit("test_a.py", "== 1", "== 2"), "Done.", "The test has the old number."]
    script = insists(*changes, write("a.py", "N = 1  # as it was\n"))
    runner = agent(folder, {"Two": script}, until=UNITTEST, patience=2)
    runner.run(run_id=RUN)
    runner.deny(RUN)
    assert runner.resume(RUN).headline == "0 of 1 task done, 1 failed"


def test_the_run_is_not_complete_while_the_check_fails(folder):
    fill(folder, {"TODO.md": "- [ ] A\n  check: test -e new.py\n", **project(old=0)})
    result = run(folder, {"A": sets("new")}, until=UNITTEST)
    assert (result.stop_reason, result.headline) == (
        Reason.TASKS_LEFT,
        "1 of 1 task done, but the check fails",
    )
    assert "test_old" in report(open_store(), RUN)


def test_the_holdout_is_run_on_the_whole(folder):
    fill(folder, {"TODO.md": todo("A", "B"), "secret/check.sh": "test -e a.py -a -e b.py && grep -q 1 b.py"})
    job = {"holdout": "sh secret/check.sh", "hide": "secret/"}
    assert run(folder, {"A": sets("a"), "B": sets("b", 2)}, **job).headline.endswith(
        "done, but the holdout fails"
    )
    fill(folder, {"TODO.md": todo("B")})
    assert agent(folder, {"B": sets("b")}, **job).run().state == "complete"


@pytest.mark.parametrize("approved", [True, False])
def test_a_task_that_changes_a_test_is_kept_and_asked_about_at_the_end(folder, approved):
    repository(folder, {"TODO.md": todo("Two", "B"), **project(a=1)})
    changes = [sets("a", 2)[0], edit("test_a.py", "== 1", "== 2"), "Done.", "The test has the old number."]
    again = [edit("test_a.py", "== 1", "== 2"), write("a.py", "N = 1\nM = 2\n"), "Done."]
    runner = agent(folder, {"Two": changes + again, "B": sets("b")}, until=UNITTEST, branch="night")
    parked = runner.run(run_id=RUN)
    assert parked.headline == "2 of 2 tasks done (1 with changed tests to approve)"
    assert (
        "The test has the old number." in parked.question.text
        and "+        assert a.N == 2" in parked.question.text
    )
    assert "Changed-Tests: test_a.py" in git(folder, "show", tasks()["Two"].commit)
    (runner.approve if approved else runner.deny)(RUN)
    result = runner.resume(RUN)
    assert (result.state, result.headline) == ("complete", "2 of 2 tasks done")
    assert subjects(folder) == (["Two", "B"] if approved else ["Two", "B", 'Revert "Two"', "Two"])
    assert ("== 2" in git(folder, "show", "night:test_a.py")) == approved
    assert git(folder, "show", "night:TODO.md") == "- [x] Two\n- [x] B\n"


def test_the_check_of_a_ticked_task_cannot_refuse_the_run(folder):
    fill(folder, {"TODO.md": "- [x] old\n  check: echo (\n- [ ] new\n"})
    assert run(folder, {"new": [write("new", 1), "Done."]}, sandbox="off").state == "complete"
