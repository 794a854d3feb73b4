"""Words from a person reach a run once, at its next step."""

import pytest

from loopwarden import Agent, Controller, open_store, tool
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace
from tests.support.postgres import shared_cluster
from tests.support.processes import race
from tests.support.provider import Provider

ODD = "use ' ; -- %s ? $(rm) <b> 日本語"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, home):
    return open_store(home if request.param == "sqlite" else shared_cluster().new_database())


@tool(approval=True)
def pay():
    return "paid"


def texts(seen):
    return [turn.text for turn in seen.messages]


@pytest.mark.slow
def test_words_said_during_a_tool_call_are_in_the_next_request_once(store):
    def work(n: int):
        return n or store.say("r", ODD).status

    with Provider([("work", {"n": 0}), ("work", {"n": 1}), "done"]) as server:
        assert Agent(server.model(), [work], home=store).run("go", run_id="r").content == "done"
    assert [texts(seen).count(ODD) for seen in server.requests] == [0, 1, 1]
    assert texts(server.requests[1])[-2:] == ["running", ODD]
    assert store.inbox.waiting("r") == []


def test_words_for_a_parked_run_come_after_the_results_of_its_pending_calls(store):
    with Provider([("pay", {}), "done"]) as server:
        agent = Agent(server.model("messages"), [pay], home=store)
        agent.run("go", run_id="r")
        agent.say("r", "first")
        assert [said.text for said in store.inbox.waiting("r")] == ["first"]
        agent.approve("r")
        assert agent.resume("r", say="second").content == "done"
    assert "|".join(texts(server.requests[1])).replace("\n", "").replace("|", "").endswith("paidfirstsecond")


def test_words_said_during_the_last_reply_are_not_lost(home):
    def last(request):
        open_store(home).say("r", "in French")
        return "done"

    model = ScriptedModel([last, lambda request: str([each.text for each in request.messages])])
    assert Agent(model).run("go", run_id="r").content.count("in French") == 1


def test_every_message_outlives_compaction(home):
    def read(n: int):
        if n < 7:
            open_store(home).say("r", f"rule {n}.")
        return f"{n} " + "many words " * 150

    calls = (("read", {"n": n}) for n in range(25))
    with Provider(lambda seen: next(calls, "done") if seen.tools else "a summary") as server:
        Agent(server.model(), [read], context_window=6000, max_steps=50).run("go", run_id="r")
    last = server.requests[-1]
    assert "a summary" in last.messages[0].text
    assert ["".join(texts(last)).count(f"rule {n}.") for n in range(7)] == [1] * 7


@pytest.mark.slow
def test_a_message_outlives_the_fresh_conversation_of_each_attempt(home, tmp_path):
    def script(seen):
        if seen.number == 1:  # as it writes the answer that ends its first attempt
            open_store(home).say("r", "a rule.")
        return "tried" if seen.results else ("write_file", {"path": "size", "content": str(seen.number + 1)})

    (tmp_path / "size").write_text("0")
    job = Workspace(tmp_path, score="cat size", maximize=True, repeats=1)
    with Provider(script) as server:
        Agent(server.model(), extensions=[job], max_steps=7).run("go", run_id="r")
    assert server.requests[-1].results == []
    assert ["".join(texts(seen)).count("a rule.") for seen in server.requests] == [0, 0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("stored", [True, False])
def test_callbacks_read_what_is_new_and_all_so_far(home, stored):
    controller, seen = Controller(home=home if stored else None, max_steps=3), []
    controller.on_enter_plan(lambda ctx: ctx.cycle == 1 and controller.say("hint"))
    controller.on_enter_execute(lambda ctx: seen.append((ctx.said, ctx.guidance)))
    controller.run()
    assert seen == [((), ()), (("hint",), ("hint",)), ((), ("hint",))]


def test_a_run_that_is_moved_by_hand_hears_too(store):
    controller = Controller(home=store, run_id="r")
    controller.start()
    store.say("r", "hint")
    for _ in range(4):
        controller.advance()
    assert controller.context.said == ("hint",)


def test_people_who_speak_at_once_are_all_heard(store):
    controller = Controller(home=store, run_id="r")
    controller.pause()
    assert {info.run_id for info in race(lambda: store.say("r", "hint"))} == {"r"}
    controller.start()
    assert controller.context.said == ("hint",) * 8


def test_words_that_no_run_could_get_are_refused(store):
    Agent(ScriptedModel(["done"]), home=store).run("go", run_id="r")
    for text, cause in [
        (" ", "nothing to say"),
        ("x" * 10_001, "limit is 10,000"),
        ("hi", "continue r --say"),
    ]:
        with pytest.raises(UsageError, match=cause):
            store.say("r", text)
    with pytest.raises(UnknownRun):
        store.say("other", "hi")
