"""An Agent or a Controller that a callback or a tool runs, under that run's caps."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, State, ToolContext, UsageError, open_store, tool
from loopwarden.models import Fault, ModelError
from loopwarden.testing import ManualClock, ScriptedModel
from tests.support.processes import until
from tests.support.provider import Answer, Provider

TO_THE_END = {"budget": "0.05", "on_escalate": "continue", "cooldown": 0}


@pytest.fixture
def server():
    with Provider(lambda _: Answer("no", output_tokens=300), price=(3, 15)) as server:
        yield server


@pytest.fixture
def judge(server):
    return Agent(server.model(), [])


def test_a_judge_with_a_parent_is_under_the_agents_cap(server, judge):
    evaluate = lambda answer, turn: judge.run(answer, parent=turn.context).content == "yes"  # noqa: E731
    model = ScriptedModel(map(str, itertools.count()))
    result = Agent(model, [], evaluate=evaluate, max_steps=99, **TO_THE_END).run("Work.")
    assert result.stop_reason == "budget"
    assert Decimal("0.04") < server.bill == result.cost <= Decimal("0.05")


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("method", ["run", "arun"])
def test_a_perpetual_controller_stops_when_its_children_reach_its_cap(server, judge, method, durable, home):
    controller = Controller(home=home if durable else None, **TO_THE_END)
    controller.on_enter_plan(lambda ctx: getattr(judge, method)("Plan.", parent=ctx))
    result = controller.run()
    assert (result.stop_reason, result.cost) == ("budget", server.bill)
    assert server.bill <= Decimal("0.05")
    assert len(open_store(home).runs(parent=result.run_id if durable else None)) == server.count + 1


def test_a_child_that_stops_at_its_own_cap_is_only_a_result(server):
    controller = Controller(5, max_steps=2)
    poor = Agent(server.model(), [], budget="0.0001")
    controller.on_enter_execute(lambda ctx: poor.run("Plan.", parent=ctx).stop_reason.value)
    assert (controller.run().stop_reason, controller.result.content) == ("max_steps", "budget")


def test_a_tool_gives_its_own_context_as_the_parent(server, judge):
    def consult(call: ToolContext):
        return judge.run("Well?", parent=call).content

    result = Agent(ScriptedModel([("consult", {}), "done"]), [consult], budget=1).run("go")
    assert result.cost == server.bill > 0


@pytest.mark.parametrize("durable", [False, True])
def test_a_callback_that_is_entered_again_gets_its_children_back(durable, home):
    sent = []
    send = tool(lambda: sent.append(1), name="send", approval=True)
    child = Agent(ScriptedModel(["first", ("send", {}), "second"]), [send])
    controller = Controller(home=home if durable else None)
    controller.on_enter_execute(lambda ctx: [child.run("the same", parent=ctx).content for _ in range(2)])
    controller.on_enter_evaluate(lambda: True)
    assert (controller.run().question.text, sent) == ("Run send({})?", [])
    controller.approve()
    assert (controller.run().content, sent) == ('["first", "second"]', [1])


def test_a_controller_that_stops_ends_its_parked_child_which_can_be_continued(home):
    send = tool(lambda: None, name="send", approval=True)
    child = Agent(ScriptedModel([("send", {}), lambda request: request.messages[-2].text]), [send])
    controller = Controller(home=home, run_id="top")
    controller.on_enter_plan(lambda ctx: child.run("go", parent=ctx))
    controller.run()
    open_store(home).request("top", "cancel")
    assert controller.run().stop_reason == "cancelled"
    (info,) = open_store(home).runs(parent="top")
    assert info.result.stop_reason == "cancelled"
    assert "not_run" in child.continue_from(info.run_id).content


def test_a_childs_outage_parks_its_parent():
    with Provider([Answer(status=503)] * 6 + ["back"]) as server:
        child, controller = Agent(server.model(), [], clock=ManualClock()), Controller()
        controller.on_enter_evaluate(lambda ctx: child.run("go", parent=ctx).content == "back")
        assert (controller.run().stop_reason, controller.run().state) == ("outage", State.COMPLETE)


def in_a_lambda_on_a_thread(judge):
    def plan():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda goal: judge.run(goal), ["One.", "Two."]))

    return plan


def as_a_controller(judge):
    def plan():
        inner = Controller(max_steps=2)
        inner.on_enter_plan(lambda ctx: ctx.call(judge.model, "Plan."))
        inner.run()

    return plan


def as_a_controller_moved_by_hand(judge):
    def plan():
        inner = Controller()
        inner.on_enter_plan(lambda ctx: ctx.call(judge.model, "Plan."))
        inner.start()

    return plan


def in_a_priced_tool(judge):
    consult = tool(lambda: judge.run("Plan.").content, name="consult", price="0.000001")
    return lambda ctx: ctx.run_tool(consult)


@pytest.mark.parametrize(
    "plan",
    [
        lambda judge: lambda: judge.run("Plan."),
        lambda judge: lambda: judge.arun("Plan."),
        lambda judge: lambda: judge.dry_run("Plan."),
        lambda judge: lambda: judge.continue_from(judge.run("Plan.").run_id),
        lambda judge: lambda ctx: judge.resume(judge.enqueue("Plan.", queue="q").run_id),
        lambda judge: lambda ctx: ctx.map(judge.run, ["One.", "Two."]),
        in_a_lambda_on_a_thread,
        in_a_priced_tool,
        as_a_controller,
        as_a_controller_moved_by_hand,
    ],
)
def test_whatever_a_callback_starts_is_under_its_cap(server, judge, plan, tmp_path):
    controller = Controller(home=tmp_path, max_steps=50, **TO_THE_END)
    controller.on_enter_plan(plan(judge))
    result = controller.run()
    assert result.stop_reason == "budget"
    assert Decimal("0.04") < server.bill <= result.cost <= Decimal("0.05")


def test_a_thread_that_may_or_may_not_be_a_callbacks_is_refused_with_the_cure(server, judge):
    controller = Controller(1, max_errors=1)

    @controller.on_enter_plan
    def plan():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(judge.run, "Plan.").result()

    assert ("give parent=ctx or use ctx.map" in controller.run().detail, server.count) == (True, 0)


def test_an_agent_on_another_thread_has_nothing_to_do_with_a_callback_that_is_running(server, judge):
    controller, done = Controller(1, max_steps=1), threading.Event()
    controller.on_enter_plan(lambda: judge and done.wait(60))

    def elsewhere():
        until(lambda: controller.state is State.PLANNING)
        judge.run("Plan.")
        done.set()

    threading.Thread(target=elsewhere).start()
    assert (controller.run().cost, server.count) == (0, 1)


def inside_a_hold(ctx, judge):
    with ctx.reserve(1) as hold:
        hold.settle(judge.run("Plan.").cost)


@pytest.mark.parametrize(
    ("plan", "charged"), [(inside_a_hold, 1), (lambda ctx, judge: judge.run("Plan.", parent=None), 0)]
)
def test_an_agent_is_no_child_where_the_user_has_seen_to_it(server, judge, plan, charged, home):
    controller = Controller(5, max_steps=1, home=home)
    controller.on_enter_plan(lambda ctx: plan(ctx, judge))
    assert (controller.run().cost, server.count) == (charged * server.bill, 1)
    assert open_store(home).runs(parent=controller.run_id) == []


def test_an_id_that_a_callback_chose_comes_back_only_to_that_call(judge, server, home):
    controller = Controller(1, home=home, max_errors=1)
    controller.on_enter_plan(lambda ctx: (judge.run(f"goal {ctx.cycle}", run_id="judge"), ctx.ask("Go on?")))
    controller.run()
    controller.approve()
    assert ("run judge already exists" in controller.run().detail, server.count) == (True, 1)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_child_controllers_question_is_asked_by_its_parent_and_its_work_is_kept(durable, named, home):
    done = []

    def execute(ctx):
        inner = Controller(parent=ctx) if named else Controller()
        inner.on_enter_plan(lambda: done.append("planned"))
        inner.on_enter_execute(lambda ctx: "sent" if ctx.ask("Send it?") else "kept")
        inner.on_enter_evaluate(lambda: True)
        return inner.run().content

    controller = Controller(home=home if durable else None)
    controller.on_enter_execute(execute)
    controller.on_enter_evaluate(lambda: True)
    assert controller.run().question.text == "Send it?"
    controller.approve()
    assert (controller.run().content, done) == ("sent", ["planned"])


def test_a_controller_that_was_made_outside_the_callback_is_its_child_too(server):
    inner, outer = Controller(), Controller("0.02", cooldown=0)
    inner.on_enter_plan(lambda ctx: ctx.call(server.model(), "Plan."))
    outer.on_enter_plan(lambda: inner.run())
    assert outer.run().stop_reason == "escalation"
    outer.deny()
    assert outer.result.cost == server.bill <= Decimal("0.02")


def test_a_parent_that_is_no_context_is_refused(judge):
    with pytest.raises(UsageError, match="parent takes a callback's context"):
        judge.run("go", parent=Controller())


def test_a_child_cannot_be_given_an_id_which_would_return_another_goals_answer(judge):
    controller = Controller(1, max_steps=2, max_errors=1)
    controller.on_enter_plan(lambda ctx: judge.run(f"goal {ctx.cycle}", run_id="judge", parent=ctx))
    result = controller.run()
    assert (result.stop_reason, result.cost, "leave out run_id" in result.detail) == ("error", 0, True)


@pytest.mark.parametrize("hook", ["on_open", "on_close"])
def test_an_agent_that_a_hook_runs_is_under_the_cap(server, judge, hook):
    controller = Controller(max_steps=1, **TO_THE_END)
    getattr(controller, hook)(lambda: [judge.run(f"Plan {n}.") for n in range(20)])
    assert Decimal("0.04") < controller.run().cost == server.bill <= Decimal("0.05")


@pytest.mark.parametrize("how", ["pause", "cancel"])
def test_an_agent_in_a_closing_hook_does_not_upset_a_pause_or_a_cancel(judge, how, home):
    controller = Controller(home=home)
    controller.on_enter_plan(lambda: getattr(controller, how)())
    controller.on_close(lambda: judge.run("Sum up."))
    assert controller.run().stop_reason == {"pause": "paused", "cancel": "cancelled"}[how]


def test_a_refused_child_is_a_result_and_is_tried_again_if_that_fails_the_callback(home):
    refusal = ModelError("against the policy", Fault.FATAL, billed=False)
    child, reasons = Agent(ScriptedModel([refusal, "Done."]), []), []
    controller = Controller(home=home, clock=ManualClock())

    @controller.on_enter_evaluate
    def evaluate():
        reasons.append(child.run("Work.").stop_reason)
        return 1 / (reasons[-1] == "completed") == 1

    assert (controller.run().state, reasons) == (State.COMPLETE, ["error", "completed"])


@pytest.mark.parametrize("kind", ["agent", "controller"])
def test_a_continued_child_comes_back_although_it_has_spent_what_was_left(server, kind, home):
    def make(**options):
        if kind == "agent":
            return Agent(server.model(), [], evaluate=lambda: False, stuck_threshold="unlimited", **options)
        inner = Controller(home=home, **options)
        inner.on_enter_plan(lambda ctx: ctx.spend("0.01"))
        return inner

    first = make(max_steps=1, **TO_THE_END)
    source, children = (first.run("Work.") if kind == "agent" else first.run()).run_id, []
    controller = Controller(home=home, max_steps=1)

    @controller.on_enter_plan
    def plan(ctx):
        children.append(make(on_escalate="continue", cooldown=0, max_steps=99).continue_from(source))
        ctx.ask("Go on?")

    controller.run()
    controller.approve()
    assert (controller.run().stop_reason, children[0].stop_reason) == ("max_steps", "budget")
    assert children[0] == children[1]


def test_a_child_whose_evaluator_may_write_is_not_begun_again_unasked(monkeypatch):
    monkeypatch.setattr("loopwarden.controller.replaying.replay._CATCH_UP", 0)
    posts, clock = [], itertools.count()
    child = Agent(ScriptedModel(itertools.repeat("A report.")), [], evaluate=lambda: not posts.append(1))
    controller = Controller()
    controller.on_enter_plan(lambda ctx: (child.run(f"It is {next(clock)}."), ctx.ask("Go on?")))
    controller.run()
    controller.approve()
    assert (controller.run().stop_reason, posts) == ("unknown_outcome", [1])
