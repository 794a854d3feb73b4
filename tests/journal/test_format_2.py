"""format-2.db and the exports stand for what users have stored, so they must never be written again."""

import shutil
from pathlib import Path

import pytest

from loopwarden import Agent, Controller, open_store
from loopwarden.testing import ScriptedModel
from tests.journal import format_2_program as program

HERE = Path(__file__).parent


@pytest.fixture
def store(home):
    program.done.clear()
    shutil.copy(HERE / "format-2.db", home / "journal.db")
    return open_store(home)


def test_every_run_opens_with_its_totals_and_every_event_can_be_read(store):
    runs = {info.run_id: info.status for info in store.runs()}
    waiting = dict.fromkeys(["tool", "closure", "parent"], "waiting")
    assert runs == waiting | {"outside": "stopped", "sum": "complete"}
    assert all(len(store.export(run_id)["events"]) == store.run(run_id).seq for run_id in runs)
    assert store.run("outside").result.cost_outside == store.run("sum").result.cost > 0


def test_a_parked_callback_gets_its_reply_and_its_write_back(store):
    store.answer("tool", approved=True)
    result = program.orders(store, "tool", "tool").resume()
    assert (result.content, result.tool_calls, program.done) == ("sent to 0", 1, [])


def test_a_write_that_was_known_only_by_its_order_is_asked_about(store):
    store.answer("closure", approved=True)
    result = program.orders(store, "closure", "closure").resume()
    assert (result.stop_reason, program.done) == ("unknown_outcome", [])


def test_a_parked_child_goes_on_where_it_was(store):
    store.answer("parent", approved=True)
    assert (program.parent(store, ["Done."]).resume().content, program.done) == ("Done.", ["paid"])


def test_an_ended_controllers_run_can_be_continued(store):
    controller = Controller(home=store, max_steps=1)
    assert "42" in controller.continue_from("outside").content
    assert controller.context.guidance == ("Be brief",)


@pytest.mark.parametrize("format", [1, 2])
def test_an_export_can_be_replayed(format):
    result = Agent(ScriptedModel.from_run(HERE / f"format-{format}.json")).run("Calculate 6 * 7")
    assert (result.tool_calls, "42" in result.content) == (1, True)
