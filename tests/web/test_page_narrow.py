import pytest
from playwright.sync_api import expect

from loopwarden.workspace import Workspace
from tests.web.browsing import opened, region, visit
from tests.web.serving import CALCULATE, scripted, sizes

# A word that is drawn in more than one box has been broken across lines.
BROKEN_WORDS = """() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const [range, broken] = [new Range(), []];
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/(?<!\\S)[\\w$.,]{2,16}(?!\\S)/g)) {
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


LOW_TARGETS = """() =>
  [...document.querySelectorAll("a, button, select, summary, label, input:not(label *)")]
  .filter((node) => node.checkVisibility() && node.getBoundingClientRect().height < 44)
  .map((node) => node.outerHTML)"""


def expect_it_fits(page):
    assert page.evaluate(LOW_TARGETS) == []
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_on_a_phone_no_word_breaks_nothing_sticks_out_and_a_finger_fits(page, shared, tmp_path):
    (tmp_path / "size").write_text("9\n")
    job = Workspace(tmp_path, score="cat size", minimize=True)
    money = {"price": (0, 10_000), "max_output_tokens": 1, "budget": "0.04", "cooldown": 0}
    run = scripted(
        shared.home, "Make the benchmark considerably smaller", sizes(5, 3), extensions=[job], **money
    )
    shared.post("run", message=CALCULATE)
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, shared)
    expect(region(page, "Memories")).to_contain_text("391")
    expect(page.locator(".runs li")).to_have_count(2)
    expect_it_fits(page)
    visit(page, shared, run.run_id)
    expect(region(page, "Question")).to_be_visible()
    expect(opened(page, 2)).to_contain_text("Attempt")
    expect_it_fits(page)
    for tab, content in ("Changes", ".diff"), ("Report", "table"):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel").locator(content).first).to_be_visible()
        expect_it_fits(page)
