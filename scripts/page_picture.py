"""Takes docs/page.png, of real runs with a scripted model. Run it as `python -m scripts.page_picture`."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from loopwarden import Agent, launch
from loopwarden.settings import Settings
from tests.support.provider import Provider
from tests.web.serving import CALCULATE, serve
from tests.workspace.jobs import repository, write

PICTURE = Path(__file__).parent.parent / "docs/page.png"
QUIET = ["--disable-background-networking", "--disable-component-update"]
CHECK = f"{sys.executable} -B -m unittest"
TESTS = """import unittest, work

class Each(unittest.TestCase):
    pass

for least in range(1, {} + 1):
    setattr(Each, f"test_{{least}}", lambda self, least=least: self.assertGreaterEqual(work.N, least))
"""


def night(folder, files, goal, script, **settings):
    folder.mkdir()
    repository(folder, files)
    with Provider(script, price=(10, 50)) as server:
        model = {"model": "compatible:scripted", "base_url": server.url, "price": server.price}
        given = Settings(**model, workspace=folder, max_output_tokens=1000, **{"budget": 2} | settings)
        launch.build(given).run(goal)


def attempts(path, *contents):
    return [line for content in contents for line in (write(path, content), "Done.")]


def make_runs(top):
    Agent().run(CALCULATE)
    script = attempts("length", 2410, 2655, 1772, 1903, 1840, 2011)
    job = {"score": "cat length", "minimize": True, "patience": 3}
    night(top / "route-solver", {"length": "2961"}, "Shorten the delivery route", script, **job)

    files = {"test_each.py": TESTS.format(24), "work.py": "N = 5"}
    script = attempts("work.py", *(f"N = {passing}" for passing in (9, 16, 12, 21, 19)))
    goal = "Port the date parser to the new calendar API"
    night(top / "datekit", files, goal, script, until=CHECK, max_steps=10, budget=5)

    files = {"TODO.md": "- [ ] Search\n- [ ] Coupons\n- [ ] Refunds\n- [ ] Wish lists\n"}
    script = [*attempts("a", 1), *attempts("b", 1), *["BLOCKED: it needs a key"] * 2, *attempts("c", 1)]
    job = {"tasks": top / "storefront/TODO.md", "branch": "night", "budget": 5}
    night(top / "storefront", files, "", script, **job)

    files = {"test_each.py": TESTS.format(3), "work.py": "N = 1"}
    weaker = TESTS.format(3).replace("work.N", "work.N + 1")
    script = [*attempts("work.py", "N = 2"), *attempts("test_each.py", weaker), "It has the old rate."]
    night(top / "billing", files, "Charge 20% VAT on invoices", script, until=CHECK)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"LOOPWARDEN_HOME": f"{name}/home", "LOOPWARDEN_ALLOW_SLEEP": "1"}
        make_runs(Path(name))
        with serve() as server, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            page = browser.new_page(viewport={"width": 1280, "height": 770}, device_scale_factor=2)
            page.goto(server.link)
            expect(page.locator(".runs li")).to_have_count(5)
            expect(page.get_by_text("391", exact=True)).to_be_visible()
            page.screenshot(path=PICTURE)
