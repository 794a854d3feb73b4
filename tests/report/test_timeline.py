"""Steps as they are put together from the record, in the lines that `show` prints."""

import itertools

from loopwarden import Agent, Controller, open_store
from loopwarden.agent.conversation import SUMMARY_PART
from loopwarden.amounts import show_dollars
from loopwarden.journal.events import Noted
from loopwarden.optimise import Optimiser
from loopwarden.report.timeline import describe, read_steps
from loopwarden.testing import ManualClock, ScriptedModel
from loopwarden.workspace import record
from tests.support.provider import Answer, Provider


def parts_of(result):
    return [part for step in read_steps(open_store(), result.run_id) for part in describe(step)]


def lines_of(result):
    return [part.line for part in parts_of(result) if part.line]


def test_the_tries_of_an_outage_are_one_part_with_all_their_cost():
    with Provider([Answer(status=504)] * 9 + ["done"]) as server:
        result = Agent(server.model(), wait_out="8h", clock=ManualClock()).run("go")
    failure, wait, *rest = lines_of(result)
    assert failure.startswith("error, the last of 9 failed tries: ") and "HTTP 504" in failure
    assert wait.startswith("waiting (waiting_out): going on at ")
    assert sorted(rest) == ["compatible:test answers again", "model: done"]
    assert f"charged {show_dollars(result.cost_uncertain)}, uncertain" in parts_of(result)[0].facts


def test_a_fallbacks_tries_are_not_counted_as_the_first_models():
    with Provider([Answer(status=503)] * 3 + ["done"]) as server:
        result = Agent(server.model(), fallback="compatible:spare", clock=ManualClock()).run("go")
    requests = [part.facts[0] for part in parts_of(result) if part.label == "Request"]
    assert requests == ["compatible:test", "compatible:spare", "compatible:spare"]
    errors = [line.partition(":")[0] for line in lines_of(result) if line.startswith("error")]
    assert errors == ["error, the last of 2 failed tries", "error"]


def test_our_own_bookkeeping_is_not_shown_as_data(home):
    ours = [record.noted(record.Excluded(["run.log"])), record.noted(record.Unfinished("0" * 40, "no room"))]
    notes = [*ours, Noted(SUMMARY_PART, {"end": 9, "text": "so far"}), Noted("mine", {"size": 1})]
    controller = Controller(1, home=home, max_steps=1)

    @controller.on_enter_execute
    def note(ctx):
        for each in notes:
            ctx.record(each)

    assert [part.name for part in parts_of(controller.run()) if part.label == "Note"] == ["mine"]


def test_an_optimisers_steps_give_each_candidates_verdict_and_only_count_the_calls(home):
    controller, model = Controller(1, home=home, max_steps=2), ScriptedModel(itertools.repeat("a reply"))

    def score(ctx, text, example):
        return len(text), ctx.call(model, example)

    Optimiser("ab", score=score, examples=[*"abcdefgh"], maximize=True, repeats=1).bind(controller)
    controller.on_enter_execute(lambda ctx: ["abc", "a"][ctx.cycle - 1])
    assert lines_of(controller.run()) == [
        "16 model calls, charged $0.00",
        "baseline: score 2, best 2",
        "attempt: score 3, gain +1, best 3, kept: abc",
        "8 model calls, charged $0.00",
        "attempt: score 1, gain -2, best 3, not kept: a",
    ]
