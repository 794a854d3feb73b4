"""What a person finds after a night's work: in the list, and on each run's page."""

import re
import sys
import tarfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from loopwarden import launch
from loopwarden.settings import Settings
from tests.support.provider import Provider
from tests.web.browsing import listed, opened, parts, press, region, standing, step, visit
from tests.web.serving import serve, sizes
from tests.workspace import jobs
from tests.workspace.jobs import fill, git, repository, write

pytestmark = pytest.mark.slow

CHECK = f"{sys.executable} -m unittest"
TESTS = """import unittest, work

class Each(unittest.TestCase):
    pass

for name in "abcde":
    setattr(Each, f"test_{name}", lambda self, name=name: self.assertIn(name, work.DONE))
"""


def night(home, provider, folder, goal, **settings):
    model = Settings(model="compatible:test", base_url=provider.url, price=provider.price)
    return launch.build(model.updated({"workspace": folder, **settings}), home=home).run(goal)


def passing(*versions):
    """An attempt for each, in which the tests with these letters pass."""
    return [line for letters in versions for line in (write("work.py", f"DONE = {letters!r}"), "try")]


def project(tmp_path):
    fill(folder := tmp_path / "letters", {"test_each.py": TESTS, "work.py": "DONE = 'a'"})
    return folder


def test_a_row_and_its_page_lead_with_the_tests_that_were_mended(page, shared, tmp_path):
    folder, headline = project(tmp_path), "3 of 5 tests pass, up from 1"
    with Provider(passing("ab", "", "bcd", "e")) as provider:
        night(shared.home, provider, folder, "Mend them", until=CHECK, max_steps=8, sandbox="off")
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, shared)
    row = listed(page, "Mend them")
    expect(row).to_have_text(re.compile(f"^{headline}.*Review its changes, or continue it.*letters"))
    assert row.evaluate("row => [...row.querySelectorAll('*')].every((n) => n.scrollWidth <= n.clientWidth)")
    assert row.bounding_box()["y"] < region(page, "New run").bounding_box()["y"]
    row.click()
    expect(page.locator("h1")).to_have_text(headline)
    expect(region(page, "Passing tests").locator(".dot")).to_have_count(5)
    expect(region(page, "Passing tests").locator(".dot.kept")).to_have_count(3)
    for name, letters in ("Mended", "bcd"), ("Broken", "a"), ("Still failing", "e"):
        expect(region(page, name).locator("li")).to_have_text([re.compile(f"test_{n}$") for n in letters])
        expect(region(page, name).locator(".tag")).to_have_text(str(len(letters)))
    expect(region(page, "Where the work is")).to_contain_text(f"{folder}The run worked in the folder")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_question_about_changed_tests_has_their_diff_beside_the_answers(page, shared, tmp_path):
    folder, weaker = project(tmp_path), TESTS.replace("work.DONE", "'abcde'")
    with Provider([write("test_each.py", weaker), "Done.", "The test was wrong."]) as provider:
        night(shared.home, provider, folder, "Take a shortcut", until=CHECK, sandbox="off")
        visit(page, shared)
        expect(listed(page, "shortcut").locator(".next")).to_have_text(
            "Answer: Accept this change to the tests?"
        )
        listed(page, "shortcut").click()
        question = region(page, "Question")
        expect(question).to_contain_text("The test was wrong.")
        expect(question.locator(".removed, .added")).to_contain_text(["work.DONE", "'abcde'))"])
        expect(question.get_by_role("button")).to_have_text(["Approve", "Deny"])
        press(page, "Approve")
        expect(standing(page)).to_have_text("Complete")
    expect(page.locator("h1")).to_contain_text("changes to the tests were accepted")


@pytest.mark.usefixtures("bubblewrap")
def test_a_list_shows_each_tasks_state_cost_and_commit_and_its_branch(page, shared, show, tmp_path):
    repository(tmp_path, {"TODO.md": "- [ ] Write it\n- [ ] Fly\n"})
    with Provider([write("it", 1), "Done.", *["BLOCKED: no wings"] * 2], price=(3, 15)) as provider:
        show(night(shared.home, provider, tmp_path, "", tasks=tmp_path / "TODO.md", branch="night"))
    commit = git(tmp_path, "rev-parse", "night")[:8]
    expect(page.locator("h1")).to_have_text("1 of 2 tasks done, 1 blocked")
    expect(region(page, "Tasks").locator("li")).to_have_text(
        [re.compile(rf"DoneWrite it{commit}\$0\.\d*[1-9]"), re.compile(r"BlockedFlyno wings\$0\.\d*[1-9]")]
    )
    expect(region(page, "Where the work is")).to_contain_text("Branchnight")
    page.get_by_role("link", name="Write it").click()
    expect(step(page, 1)).to_contain_text("write_file")


def test_an_optimisers_gain_leads_in_digits_that_fit_and_a_crashed_score_has_its_cause(
    page, shared, tmp_path
):
    fill(folder := tmp_path / "work", {"size": "500\n"})
    wobble = f"$(wc -l < {tmp_path}/n) * 8 % 21"
    score = f"echo >> {tmp_path}/n; size=$(expr $(cat size) + 0) && echo $(( size + {wobble} )).123456789"
    with Provider(sizes(250, "junk")) as provider:
        job = {"score": score, "minimize": True, "patience": 1, "sandbox": "off"}
        assert night(shared.home, provider, folder, "Halve it", **job).stop_reason == "no_improvement"
    visit(page, shared)
    headline = re.compile(r"^1 gain: the score went from 5\d\d(\.\d)? to 2\d\d(\.\d)?$")
    expect(listed(page, "Halve it").locator(".lead")).to_have_text(headline)
    listed(page, "Halve it").click()
    expect(page.locator("h1")).to_have_text(headline)
    expect(page.locator(".status.wary, .notice.wary")).to_have_count(0)
    expect(step(page, 4).locator("> summary")).to_contain_text(re.compile("no score.*non-integer"))
    expect(parts(opened(page, 2), "Attempt").locator(".aside")).to_have_text(
        re.compile(r"score 2\d\d(\.\d)? · gain")
    )
    for place in (
        region(page, "Outcome").locator("> p"),
        region(page, "Totals"),
        page.locator(".step > summary"),
    ):
        assert ".1234" not in "".join(place.all_inner_texts())


def test_a_run_that_the_first_release_stored_has_its_headline_too(page, home):
    with tarfile.open(Path(jobs.__file__).with_name("samples") / "format-2.tar.gz") as sample:
        sample.extractall(home, filter="data")
    with serve("--home", home / "home") as server:
        visit(page, server)
        expect(page.locator('[href="#/runs/ended"] .lead')).to_have_text(
            "2 gains: the score went from 1 to 8"
        )
