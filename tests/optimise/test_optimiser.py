"""An Optimiser under a plain Controller."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from loopwarden import Agent, Controller, Reason, UsageError, open_store
from loopwarden.optimise import Optimiser
from loopwarden.testing import ManualClock, ScriptedModel
from loopwarden.workspace import report
from tests.support.provider import KEY, Answer, Provider


def search(start, candidates, *, controller=None, **options):
    """A Controller that proposes these in turn, and its Optimiser."""
    controller = Controller(max_steps=len(candidates), clock=ManualClock(), **controller or {})
    way = {} if "minimize" in options else {"maximize": True}
    job = Optimiser(start, **{"score": lambda ctx, number: number, **way, **options}).bind(controller)
    controller.on_enter_execute(lambda ctx: candidates[ctx.cycle - 1])
    return controller, job


def saved(home, **more):
    return {"home": home, "run_id": "job", **more}


def below(ctx, limit, example):
    return example < limit, f"{example} is not below {limit}"


def test_the_best_candidate_is_the_result_and_not_the_last():
    controller, job = search(5, [7, 3, 9.5, 8])
    result = controller.run()
    assert (job.best, job.score, result.content) == (9.5, 9.5, "9.5")
    assert result.headline == "2 gains: the score went from 5 to 9.5"
    assert controller.context.feedback == "Attempt 4 scored 8, and was not kept."


@pytest.mark.parametrize(
    ("options", "candidates", "reason", "steps"),
    [
        ({"minimize": True, "target": 2}, [4, 2, 1], Reason.COMPLETED, 2),
        ({"patience": 2}, [1, 6, 2, 6, 9], Reason.NO_IMPROVEMENT, 4),
        ({}, [None, 6, None, None, 9], Reason.NO_IMPROVEMENT, 4),
        ({}, [5, 5, 5, 5], Reason.MAX_STEPS, 4),
        ({"min_gain": "50%", "patience": 2}, [6, 7, 9], Reason.NO_IMPROVEMENT, 2),
    ],
)
def test_it_ends_at_its_target_or_when_patience_or_ideas_run_out(options, candidates, reason, steps):
    result = search(5, candidates, **options)[0].run()
    assert (result.stop_reason, result.steps) == (reason, steps)


def test_a_noisy_judges_luck_is_not_kept_and_a_real_gain_is():
    errors, luck = itertools.cycle([0, 2, -1, 1, -2, 0, 1, -1]), {"lucky": 30}

    def score(ctx, name):
        return 100 + 20 * (name == "better") + luck.pop(name, 0) + next(errors)

    controller, job = search("start", ["lucky", "better"], score=score)
    assert controller.run().headline.startswith("1 gain:") and job.best == "better"
    assert not luck and job.score == pytest.approx(120, abs=2)


def test_a_plain_loser_is_scored_on_few_examples_and_the_worst_are_named():
    seen = Counter()

    async def score(ctx, limit, example):
        seen[limit] += 1
        return below(ctx, limit, example)

    controller, job = search(80, [0, 97], score=score, examples=range(100))
    controller.run()
    assert (job.best, seen[0], seen[97]) == (97, 10, 200)
    worst = {(each.example, each.score, each.feedback) for each in job.worst(3)}
    assert worst == {(number, 0, f"{number} is not below 97") for number in (97, 98, 99)}
    assert "98 (score 0) 98 is not below 97" in job.prompt() and "It was: 0" in job.prompt()


def test_a_function_may_return_the_list_of_scores_itself():
    def score(ctx, guess):
        return [abs(guess - number) for number in (1, 2, 9)]

    controller, job = search(0, [7, 2], score=score, minimize=True)
    controller.run()
    assert job.best == 2 and [(each.index, each.score) for each in job.worst(2)] == [(2, 7), (0, 1)]


def test_the_headline_leads_with_the_holdout_which_the_worker_never_sees(home):
    options = {"score": below, "examples": range(4), "holdout": [1.5, 7.5, 8.5, 9.5, 0.5]}
    controller, job = search(1, [4, 2], controller=saved(home), **options)
    headline = "1 gain: the holdout went from 0.2 to 0.4, and the score went from 0.25 to 1"
    assert (controller.run().headline, job.holdout) == (headline, (0.2, 0.4))
    assert "0.4" not in job.prompt() + controller.context.feedback and "7.5" not in job.prompt()
    text = report(open_store(home), "job")
    assert text.startswith(f"# {headline}") and "| start | 0.25 | baseline |" in text
    assert "| 1 | 1 | kept | 4 |\n| 2 | 0.5 | not kept | 2 |" in text


def test_a_gain_is_kept_when_the_money_ends_before_its_holdout():
    def holdout(ctx, number):
        with ctx.reserve("0.6") as hold:
            hold.settle("0.6")
        return number

    controller, job = search(1, [2], holdout=holdout, controller={"budget": 1, "on_escalate": "stop"})
    result = controller.run()
    assert (result.stop_reason, result.content, job.holdout) == (Reason.BUDGET, "2", (1, None))
    assert result.headline.endswith("from 1 to 2, but the best version has no score on the holdout")


@pytest.mark.parametrize("nothing", [None, float("nan"), float("inf"), [1, None]])
def test_a_candidate_with_no_score_is_not_kept(nothing):
    controller, job = search("", ["broken"], score=lambda ctx, text: nothing if text else [0, 0])
    assert (controller.run().content, job.best) == ('""', "")
    assert "Attempt 1 gave no score" in controller.context.feedback


@pytest.mark.parametrize("examples", [None, [0, 1]])
def test_a_start_with_no_score_gives_way_to_the_first_that_has_one(examples):
    controller, _ = search(None, [3, 2, 4], score=lambda ctx, number, *_: number, examples=examples)
    assert controller.run().headline == "1 gain: the score went from 3 to 4; the start gave no score"


@dataclass
class Shape:
    sizes: tuple[int, int]


class Config(BaseModel):
    sizes: tuple[int, int]


@pytest.mark.parametrize("kind", [Shape, Config])
def test_the_best_comes_back_as_its_type_after_a_restart_and_in_a_continuation(home, kind):
    def score(ctx, candidate):
        if candidate.sizes == (3, 3) and ctx.run_id == "job" and ctx.cycle == 2:
            ctx.ask("Go on?")
        return sum(candidate.sizes)

    def made(**controller):
        candidates = [kind(sizes=(size, size)) for size in (2, 3, 1)]
        return search(kind(sizes=(1, 1)), candidates, score=score, controller=controller)

    assert made(**saved(home))[0].run().parked
    open_store(home).answer("job", approved=True)
    controller, job = made(**saved(home))
    assert controller.resume().headline == "2 gains: the score went from 2 to 6"
    assert job.best == kind(sizes=(3, 3))
    controller, job = made(home=home)
    assert controller.continue_from("job").headline == "No gain: the score stayed at 6"
    assert job.best == kind(sizes=(3, 3))


def test_changing_the_best_in_place_does_not_change_it():
    controller, job = search({"n": 1}, [None], score=lambda ctx, config: config.pop("n"))
    controller.on_enter_plan(lambda: job.best.clear())
    controller.run()
    assert job.best == {"n": 1}


def on_a_thread(ctx, model):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ctx.call, model, "Judge.").result()


WAYS = {
    "ctx.call": lambda ctx, model: ctx.call(model, "Judge."),
    "a thread": on_a_thread,
    "an agent": lambda ctx, model: Agent(model, tools=[]).run("Judge.").content,
    "a write": lambda ctx, model: ctx.run_tool(next_reply, script=model.name),
}
REPLIES = {}


def next_reply(script: str) -> str:
    return next(REPLIES[script])


@pytest.mark.parametrize("way", WAYS)
def test_after_a_restart_no_measurement_gets_the_replies_of_another_or_is_bought_again(home, way):
    replies, scores = map(str, itertools.count(100)), []
    model = ScriptedModel(replies)
    REPLIES[model.name] = replies

    def score(ctx, candidate):
        scores.append(int(WAYS[way](ctx, model)))
        if scores[-1] == 102:
            ctx.ask("Go on?")
        return scores[-1]

    assert search("start", [None], score=score, controller=saved(home))[0].run().parked
    open_store(home).answer("job", approved=True)
    assert not search("start", [None], score=score, controller=saved(home))[0].resume().parked
    assert scores == [100, 101, 102, 102, 103, 104, 105, 106, 107]


@pytest.mark.slow
def test_a_score_may_use_a_client_of_the_users_own(home):
    from openai import OpenAI

    def run(server, method):
        def score(ctx, candidate, example):
            reply = client.chat.completions.create(
                model="test", messages=[{"role": "user", "content": "Judge."}]
            )
            if reply.choices[0].message.content == "30":
                ctx.ask("Go on?")
            return 1

        controller, _ = search("start", [None], score=score, examples=range(12), controller=saved(home))
        client = OpenAI(base_url=server.url, api_key=KEY, http_client=controller.http_client(price=(3, 15)))
        return getattr(controller, method)()

    with Provider(lambda seen: Answer(str(seen.number)), price=(3, 15)) as server:
        assert run(server, "run").parked
        open_store(home).answer("job", approved=True)
        assert run(server, "resume").cost == server.bill and server.count == 5 * 12


def paused_at_step_2(home, **options):
    controller, job = search(1, [2, 3], controller=saved(home), score=below, **options)
    controller.on_enter_plan(lambda ctx: ctx.cycle == 2 and ctx.ask("Go on?"))
    return controller, job


def test_the_best_is_measured_afresh_if_the_examples_have_changed(home):
    paused_at_step_2(home, examples=range(4))[0].run()
    open_store(home).answer("job", approved=True)
    controller, job = paused_at_step_2(home, examples=range(10))
    assert controller.resume().headline == "2 gains: the score went from 0.25 to 0.3, with your edits"
    assert job.best == 3


@pytest.mark.parametrize("before", [None, [9]])
def test_a_holdout_that_is_new_at_a_resume_is_scored_for_the_start_too(home, before):
    paused_at_step_2(home, examples=range(4), holdout=before)[0].run()
    open_store(home).answer("job", approved=True)
    controller, _ = paused_at_step_2(home, examples=range(4), holdout=[0, 9])
    assert controller.resume().headline.startswith("2 gains: the holdout stayed at 0.5, and")


@pytest.mark.parametrize("examples", [lambda each: each, lambda each: [each]], ids=["a set", "a set in each"])
def test_the_order_of_a_set_is_no_change_of_the_examples(home, examples):
    def made(numbers):
        options = {"score": lambda ctx, number, _: scored.append(number) or number, "repeats": 1}
        controller, _ = search(1, [None], controller=saved(home), examples=examples(set(numbers)), **options)
        controller.on_enter_execute(lambda ctx: ctx.ask("Go on?") and None)
        return controller

    scored = []
    assert list(set([0, 8])) != list(set([8, 0])) and made([0, 8]).run().parked  # noqa: C405
    open_store(home).answer("job", approved=True)
    scored.clear()
    assert made([8, 0]).resume().stop_reason == Reason.MAX_STEPS and not scored


def test_the_best_passes_through_a_continuation_that_ended_before_it_began(home):
    search(1, [5], controller=saved(home))[0].run()
    stopped = Controller(home=home)
    stopped.on_enter_plan(stopped.cancel)
    Optimiser(1, score=lambda ctx, number: number, maximize=True).bind(stopped)
    between = stopped.continue_from("job")
    assert search(1, [2], controller={"home": home})[0].continue_from(between.run_id).content == "5"


def test_a_score_whose_feedback_is_none_still_counts():
    controller, job = search(1, [2], score=lambda ctx, number: (number, None if number == 2 else "Too low."))
    controller.run()
    assert job.best == 2


def test_a_candidate_that_cannot_be_stored_is_told_to_the_worker_unless_it_is_the_first(home):
    candidates = [{"sizes": [2, 2]}, {"sizes": "big"}, {"sizes": [3, 3]}]
    options = {"score": lambda ctx, config: sum(config.sizes)}
    controller, job = search(Config(sizes=(1, 1)), candidates, controller=saved(home), **options)
    told = []
    controller.on_enter_improve(lambda ctx: told.append(ctx.feedback))
    assert controller.run().headline == "2 gains: the score went from 2 to 6"
    assert told[1].startswith("Attempt 2 gave no score") and "does not fit" in told[1]
    assert "big" in job.prompt() and "big" in report(open_store(home), "job")
    assert "would not come back" in search(1, [object(), 2])[0].run().detail


def test_a_resume_cannot_turn_the_direction_round(home):
    paused_at_step_2(home, examples=range(4))[0].run()
    open_store(home).answer("job", approved=True)
    result = paused_at_step_2(home, examples=range(4), minimize=True)[0].resume()
    assert result.parked and "began with maximize=True" in result.detail and result.content == "2"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"maximize": False}, "one direction"),
        ({"score": lambda candidate: 1}, r"function of \(ctx, candidate\)"),
        ({"score": below}, "needs examples"),
        ({"examples": [1]}, r"function of \(ctx, candidate, example\)"),
        ({"score": below, "examples": []}, "list of examples"),
        ({"score": below, "examples": "abc"}, "list of examples"),
        ({"holdout": [1]}, "needs examples"),
        ({"patience": 0}, "at least 1"),
        ({"start": ThreadPoolExecutor(1)}, "cannot be stored"),
        ({"start": {"sizes": (1, 2)}}, "would not come back"),
        ({"start": "x" * 1_000_001}, "the limit is"),
    ],
)
def test_what_could_not_work_is_refused_at_once(options, words):
    with pytest.raises(UsageError, match=words):
        Optimiser(**{"start": 1, "score": lambda ctx, number: number, "maximize": True, **options})


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ("7", "a score is a number"),
        ({"a": 1}, "a score is a number"),
        ([], "an empty list"),
        ([1, 2], "one number before, and now a list of 2"),
    ],
)
def test_a_bad_score_is_named_and_the_best_is_not_lost(candidate, words):
    result = search(1, [2, candidate])[0].run()
    assert words in result.detail and result.content == "2"


def test_a_long_run_goes_on_from_its_stored_state(home, monkeypatch):
    monkeypatch.setattr("loopwarden.controller.recorder.SNAPSHOT_EVENTS", 1)
    options = {"examples": range(4), "holdout": [1.5, 2.5]}
    paused_at_step_2(home, **options)[0].run()
    open_store(home).answer("job", approved=True)
    controller, job = paused_at_step_2(home, **options)
    assert controller.resume().headline.startswith("2 gains: the holdout went from 0 to 1, and")
    assert (job.best, job.worst(1)[0].feedback) == (3, "3 is not below 3")
