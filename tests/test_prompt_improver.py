"""The example, killed and resumed against a server that keeps its own bill."""

import subprocess
import sys
from pathlib import Path

import pytest

from loopwarden import open_store
from tests.support.processes import until
from tests.support.provider import Answer, Provider

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys
from prompt_improver import bind
from loopwarden import Controller
from loopwarden.models import HttpModel, Price

controller = Controller(5, home=sys.argv[1], run_id="night", max_concurrency=1)
bind(controller, HttpModel("compatible:test", base_url=sys.argv[2], price=Price(3, 15)))
controller.resume() if sys.argv[3] != "0" else controller.run()
"""
CALLS = 5 * 12 + 6 + 1 + 3 * 12 + 6  # the start and its holdout, a rewrite, its passes and its holdout
KILLED_IN = (30, 67, 85, 109)  # the start's third pass, the rewrite, the confirmation and the last holdout


def script(seen):
    if not seen.system:
        text = "Only the number."
    else:
        product = int(seen.messages[0].text.split()[0]) * 12
        text = str(product) if "Only" in seen.system else f"It is {product}."
    return Answer(text, output_tokens=200, latency=100 * (seen.number in KILLED_IN))


@pytest.mark.slow
def test_after_kills_nothing_is_bought_twice_but_the_calls_in_flight(home):
    with Provider(script, price=(3, 15)) as server:
        for session, number in enumerate([*KILLED_IN, None]):
            process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, home, server.url, str(session)], cwd=ROOT / "examples"
            )
            if number:
                until(lambda number=number: server.count > number)
                process.kill()
            process.wait()
    result = open_store(home).run("night").result
    lost = [server.requests[number] for number in KILLED_IN]
    assert [seen.system for seen in lost] == ["Answer.", "", "Only the number.", "Only the number."]
    assert (result.stop_reason, result.content) == ("completed", "Only the number.")
    assert result.headline == "1 gain: the holdout went from 0 to 1, and the score went from 0 to 1"
    assert server.count == CALLS + len(lost)
    assert result.cost - result.cost_uncertain == server.bill - sum(seen.cost for seen in lost)


def test_it_is_the_readmes_example():
    code = (ROOT / "examples/prompt_improver.py").read_text(encoding="utf-8").split("\n", 2)[2]
    assert f"```python\n{code}```" in (ROOT / "README.md").read_text(encoding="utf-8")
