"""How the page and the exported file cope with a long run and many runs. It needs Chromium on PATH."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.common import machine, work
from loopwarden import Agent
from loopwarden.testing import ScriptedModel

STEPS, RUNS, VISITS = 10_000, 1000, 5
COMMAND = [sys.executable, "-m", "loopwarden"]


def timed(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def draw(page, address: str) -> None:
    page.goto(address)
    page.wait_for_selector(".step")


def open_the_middle(page) -> None:
    page.get_by_label("Go to step").fill(str(STEPS // 2))
    page.keyboard.press("Enter")
    page.wait_for_selector(f'[data-step="{STEPS // 2}"] dl')


def list_runs(page, link: str) -> None:
    page.goto(link)
    page.wait_for_selector(".runs")


def visit(browser, link: str) -> tuple[float, float, float]:
    with browser.new_context() as context:
        page = context.new_page()
        listed = timed(list_runs, page, link)
        return listed, timed(draw, page, f"{link.partition('#')[0]}#/runs/long"), timed(open_the_middle, page)


def main() -> None:
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        for number in range(RUNS - 1):
            Agent(ScriptedModel(["done"]), [], home=home).run(f"Goal {number}")
        script = [*(("work", {"n": n}) for n in range(STEPS - 1)), "done"]
        limits = {"max_steps": STEPS, "max_tool_calls": STEPS, "max_tokens": "unlimited"}
        result = Agent(ScriptedModel(script), [work], home=home, **limits).run("Work", run_id="long")
        assert not result.degraded, result.detail
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print(f"{machine()}, Chromium {browser.version}")
        serve = [*COMMAND, "serve", "--port", "0", "--home", home]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                link = server.stdout.readline().strip()
                listed, drawn, opened = zip(*(visit(browser, link) for _ in range(VISITS)), strict=True)
            finally:
                server.terminate()
        print(f"open the list of {RUNS:,} runs: {statistics.median(listed):.2f} s")
        print(f"open the run: {statistics.median(drawn):.2f} s")
        print(f"go to a step and open it: {statistics.median(opened):.2f} s")
        file = Path(home, "long.html")
        seconds = timed(
            subprocess.check_call, [*COMMAND, "export", "long", "--html", "-o", file, "--home", home]
        )
        print(f"export --html: {seconds:.2f} s, {file.stat().st_size / 1e6:.0f} MB")
        print(f"open that file: {timed(draw, browser.new_page(), file.as_uri()):.2f} s")


if __name__ == "__main__":
    main()
