"""A tool's images reach the model, under the cap."""

import json
from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, Image, open_store, tool
from tests.support.images import images_in, png
from tests.support.provider import Answer, Provider

FORMATS = ["messages", "responses", "chat"]


@tool(effect="pure")
def draw(shade: int) -> dict:
    """Draw a pixel."""
    return {"title": "A pixel", "pictures": [Image(png(shade))]}


@tool(approval=True)
def publish() -> str:
    """Publish it."""
    return "published"


def drawing(times):
    def script(seen):
        if not seen.tools:
            return "A summary."
        return ("draw", {"shade": seen.number}) if seen.number < times else "done"

    return script


@pytest.mark.parametrize("format", FORMATS)
def test_images_reach_the_model_in_order_also_after_a_restart(format, home):
    calls = [("draw", {"shade": 1}), ("draw", {"shade": 2})]
    with Provider([calls, calls[0], ("publish", {}), "done"]) as server:
        parked = Agent(server.model(format), [draw, publish], budget=5).run("Draw.")
        open_store().answer(parked.run_id, approved=True)
        result = Agent(server.model(format), [draw, publish]).resume(parked.run_id)
    assert (result.content, result.cost) == ("done", server.bill)
    assert images_in(server.requests[-1].body) == [png(1), png(2), png(1)]
    assert json.loads(server.requests[-1].results[0])["pictures"] == [repr(Image(png(1)))]
    exported = [json.dumps(open_store().export(result.run_id, private=private)) for private in (False, True)]
    assert [each.count(Image(png(2)).data) for each in exported] == [0, 1]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_images_that_the_provider_bills_at_their_dearest_stay_under_the_cap(format):
    with Provider(drawing(200), price=(15, 15)) as server:
        result = Agent(server.model(format), [draw], budget=1, on_escalate="continue").run("Draw.")
    assert result.stop_reason == "budget" and Decimal("0.5") < result.cost == server.bill <= 1


def test_a_local_model_is_shown_several_images_under_the_default_limits():
    with Provider([[("draw", {"shade": n}) for n in range(4)], "done"], price=(0, 0)) as server:
        assert Agent(server.model(), [draw]).run("Draw.").content == "done"


def test_a_conversation_sheds_its_older_images():
    with Provider(drawing(45), price=(0, 0)) as server:
        result = Agent(server.model("messages"), [draw], max_steps=50).run("Draw.")
    counts = [len(images_in(seen.body)) for seen in server.requests if seen.tools]
    assert (result.content, max(counts), min(counts[1:]) > 0) == ("done", 20, True)


@pytest.mark.parametrize(("refused", "shown"), [({png(0), png(1), png(2)}, []), ({png(1)}, [png(0), png(2)])])
def test_a_model_that_takes_no_images_or_a_damaged_one_goes_on_without(refused, shown):
    def script(seen):
        if refused.intersection(images_in(seen.body)):
            return Answer(status=400, body={"error": {"message": "content must be a string"}})
        return ("draw", {"shade": len(seen.results)}) if len(seen.results) < 3 else "done"

    with Provider(script) as server:
        result = Agent(server.model(), [draw], budget=5).run("Draw.")
    assert (result.content, result.cost, images_in(server.requests[-1].body)) == ("done", server.bill, shown)
    assert "refused them" in server.requests[-1].results[1] and server.count == 4 + len(refused)


def test_an_image_that_is_too_large_or_one_too_many_is_only_described():
    @tool
    def gallery() -> list:
        """All the pictures."""
        return [Image(png(padding=4 * 2**20)), *(Image(png(shade)) for shade in range(9))]

    with Provider([("gallery", {}), "done"]) as server:
        Agent(server.model(), [gallery], budget=5).run("Look.")
    assert images_in(server.requests[1].body) == [png(shade) for shade in range(8)]
    assert server.requests[1].results[0].count("is not shown") == 2


def test_a_new_image_from_the_same_call_is_progress_and_the_same_one_is_a_loop():
    def run(shades):
        screenshot = tool(lambda: Image(png(next(shades))), name="screenshot", effect="read")
        with Provider([("screenshot", {})] * 8 + ["done"], price=(0, 0)) as server:
            return (
                Agent(server.model("messages"), [screenshot], budget=1, max_tokens="unlimited")
                .run("Watch.")
                .stop_reason
            )

    assert (run(iter(range(8))), run(iter([0] * 8))) == ("completed", "stuck")


def test_a_callback_gets_its_tools_image_back_after_a_restart(home):
    def snap() -> Image:
        return Image(png(7))

    def make():
        controller = Controller(home=home, max_steps=1)
        controller.on_enter_plan(lambda ctx: (got.append(ctx.run_tool(snap)), ctx.ask("Go on?")))
        return controller

    got, first = [], make()
    first.run()
    first.approve()
    make().resume(first.run_id)
    assert got == [Image(png(7))] * 2
