"""What `ctx.call` takes beyond a text: messages, images, a temperature and a listener."""

import threading

import pytest

from loopwarden import Controller, Image, UsageError
from loopwarden.journal import events as ev
from loopwarden.models import HttpModel, Price
from loopwarden.testing import ScriptedModel
from tests.controller.test_calls import Grade
from tests.support.images import images_in, png
from tests.support.provider import Answer, Provider

FORMATS = ["messages", "responses", "chat"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two and two?"},
    {"role": "assistant", "content": "Four."},
    {"role": "user", "content": "And two more?"},
]


def planning(callback, budget=1, **options):
    controller = Controller(budget, **{"max_steps": 1, "max_errors": 1} | options)
    controller.on_enter_plan(callback)
    return controller


@pytest.mark.parametrize("format", FORMATS)
def test_messages_images_and_a_temperature_reach_the_model(format, tmp_path):
    (tmp_path / "chart.png").write_bytes(png(3))
    messages = [*CHAT[:1], {"role": "user", "content": ["Two and two?", Image(png(1))]}, *CHAT[2:]]
    with Provider(["Six."]) as server:
        model, images = server.model(format, extra={"temperature": 1}), [png(2), tmp_path / "chart.png"]
        controller = planning(lambda ctx: ctx.call(model, messages, images=images, temperature=0))
        result = controller.run()
    [seen] = server.requests
    said = [(turn.role, turn.text) for turn in seen.messages if turn.text]
    assert (seen.system, said) == ("Be brief.", [(each["role"], each["content"]) for each in CHAT[1:]])
    assert (images_in(seen.body), seen.body["temperature"]) == ([png(1), png(2), png(3)], 0)
    assert (controller.context.plan, result.cost, result.stop_reason) == ("Six.", server.bill, "max_steps")


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("anthropic:claude-test", 1),
        ("openai-chat:gpt-4o-mini", 1),
        ("compatible:x", 1),
        ("compatible:x", 2001),
    ],
)
def test_images_are_held_at_a_little_more_than_the_provider_bills_at_its_dearest(name, side):
    with Provider(["A square."]) as server:
        model, held = HttpModel(name, base_url=server.url, price=Price(1, 2), api_key="none"), []
        images = [png(side=side)] * 2
        controller = planning(lambda ctx: ctx.call(model, "Look.", images=images, max_output_tokens=9))
        controller.on_event(lambda entry: isinstance(entry.event, ev.Held) and held.append(entry.event))
        assert controller.run().cost == server.bill
    assert 9000 < server.input_tokens < held[0].amount.tokens < 1.3 * server.input_tokens


def test_calls_that_differ_in_any_of_these_do_not_get_each_others_replies(home):
    variants = [
        {"prompt": "Go."},
        {"prompt": "Go.", "temperature": 0},
        {"prompt": "Go.", "temperature": 1},
        {"prompt": "Go.", "images": [png(1)]},
        {"prompt": "Go.", "images": [png(2)]},
        {"prompt": [*CHAT[1:3], {"role": "user", "content": "Go."}]},
    ]
    model, entries = ScriptedModel("012345"[n] for n in range(6)), []

    def plan(ctx):
        entries.append([ctx.call(model, **each) for each in (variants[::-1] if entries else variants)])
        ctx.ask("Go on?")

    first = planning(plan, home=home)
    first.run()
    first.approve()
    planning(plan, home=home).resume(first.run_id)
    assert entries == [list("012345"), list("543210")]


def test_the_record_shows_the_conversation_and_names_an_image_without_its_bytes(home):
    image = Image(png(padding=100_000))
    controller = planning(lambda ctx: ctx.call(ScriptedModel("Six."), CHAT, images=[image]), home=home)
    controller.run()
    [asked] = controller.context.store.events(controller.run_id, kinds=[ev.Asked.kind])
    assert asked.event.prompt == f"user: Two and two?\n\nassistant: Four.\n\nuser: {image!r}\nAnd two more?"
    assert repr(image).startswith("[image/png, 1×1, ") and bytes(image) == png(padding=100_000)


def test_a_reply_is_repaired_after_the_whole_conversation():
    with Provider(["nine", '{"score": 9}']) as server:
        controller = planning(lambda ctx: ctx.call(server.model(), CHAT, images=png(), output=Grade).score)
        controller.run()
    assert [turn.role for turn in server.requests[1].messages] == ["user", "assistant"] * 2 + ["user"]
    assert (controller.context.plan, images_in(server.requests[1].body)) == (9, [png()])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": []}, "last message must have the role user"),
        ({"prompt": CHAT[:3]}, "last message must have the role user"),
        ({"prompt": CHAT[::-1]}, "must come before the others"),
        ({"prompt": ["Hello"]}, "message 1 must be a dict"),
        ({"prompt": [{"role": "tool", "content": "4"}]}, "role of message 1"),
        ({"prompt": [{"role": "user", "content": [{"type": "text"}]}]}, "list of texts and Images"),
        ({"temperature": float("nan")}, "from 0 to 2"),
        ({"images": [b"%PDF-1.7"]}, "not a PNG, JPEG, GIF or WebP"),
        ({"images": [png()[:12]]}, "damaged"),
        ({"images": ["no-such.png"]}, "no-such.png"),
        ({"images": ["https://example.com/a.png"]}, "its bytes or its file's path"),
        ({"images": [png(padding=20 * 2**20)]}, "larger than the limit"),
        ({"images": [png()] * 101}, "the limit is 100"),
        ({"on_text": "print"}, "must be a function"),
    ],
    ids=range(14),
)
def test_bad_arguments_are_refused_before_any_hold(arguments, cause):
    ctx = Controller(1).context
    with pytest.raises(UsageError, match=cause):
        ctx.call(ScriptedModel("Yes", price=(1, 1)), **{"prompt": "Go."} | arguments)
    assert ctx.result.cost == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_listener_hears_the_pieces_and_on_the_next_entry_the_whole_text(format):
    heard, text = [], "Once upon a time there was a loop."

    def plan(ctx):
        heard.append([])
        assert ctx.call(model, "Tell.", on_text=heard[-1].append) == "".join(heard[-1])
        ctx.ask("Go on?")

    with Provider([text]) as server:
        model, controller = server.model(format), planning(plan)
        controller.run()
        controller.approve()
        result = controller.run()
    assert len(heard[0]) > 3 and heard[1] == [text] == ["".join(heard[0])]
    assert (result.stop_reason, result.cost) == ("max_steps", server.bill)


def test_a_listener_that_blocks_or_raises_does_not_harm_the_call():
    settled = threading.Event()

    def listener(piece):
        assert settled.wait(60)
        raise ValueError(piece)

    with Provider([Answer("All is well here.")]) as server:
        controller = planning(lambda ctx: ctx.call(server.model(), "Tell.", on_text=listener))
        controller.on_event(lambda entry: isinstance(entry.event, ev.Replied) and settled.set())
        result = controller.run()
    assert (controller.context.plan, result.cost, settled.is_set()) == (
        "All is well here.",
        server.bill,
        True,
    )
