"""The program that wrote format-2.db, run with that release. The tests resume its runs with the same code."""

import itertools

from loopwarden import Agent, Controller, State, tool
from loopwarden.testing import ScriptedModel

done = []


@tool
def send(to: str) -> str:
    done.append(to)
    return f"sent to {to}"


@tool(approval=True)
def pay() -> str:
    done.append("paid")
    return "paid"


def orders(home, run_id, write):
    """It calls a model and writes, and then parks with a question."""
    model = ScriptedModel(map(str, itertools.count(len(done))), price=(3, 15))
    controller = Controller(5, home=home, run_id=run_id)

    def execute(ctx):
        reply = ctx.call(model, "Whom?")
        sent = ctx.run_tool(send, to=reply) if write == "tool" else ctx.run_tool(lambda: send(reply))
        return ctx.ask("Go on?") and sent

    controller.on_enter(State.EXECUTING, execute, reentrant=True)
    controller.on_enter_evaluate(lambda: True)
    return controller


def parent(home, script):
    """Its child has written once, and asks before it pays."""
    child, controller = Agent(ScriptedModel(script), [send, pay]), Controller(5, home=home, run_id="parent")
    controller.on_enter_execute(lambda ctx: child.run("Send, then pay.", parent=ctx).content)
    controller.on_enter_evaluate(lambda: True)
    return controller


def write_runs(home):
    orders(home, "tool", "tool").run()
    orders(home, "closure", "closure").run()
    parent(home, [("send", {"to": "the child's"}), ("pay", {})]).run()
    priced = Agent(price=(3, 15), home=home)
    outside = Controller(1, home=home, run_id="outside", max_steps=1)
    outside.on_open(lambda: outside.say("Be brief"))
    outside.on_enter_execute(lambda: priced.run("Calculate 6 * 7", run_id="sum").content)
    outside.run()
