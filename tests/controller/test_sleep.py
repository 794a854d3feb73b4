"""`ctx.sleep` puts a durable wait between two cycles."""

import asyncio

import pytest

from loopwarden import Controller, State, UsageError
from loopwarden.testing import ManualClock


def hourly(clock, starts, **options):
    controller = Controller(clock=clock, **{"max_steps": 3} | options)

    @controller.on_enter_execute
    def work(ctx):
        starts.append(clock.now())
        ctx.sleep("1h")
        clock.advance("10m")

    return controller


def test_cycles_begin_an_hour_apart_and_no_callback_is_entered_twice(tmp_path):
    clock, starts, moves = ManualClock(0), [], []
    controller = hourly(clock, starts, notify_command=f"echo told >> {tmp_path}/told")
    controller.on_phase_change(lambda source, target: target is State.COOLDOWN and moves.append(source))
    assert controller.run().stop_reason == "max_steps"
    assert (starts, clock.sleeps, moves) == ([0, 3600, 7200], [3000, 3000], [State.IMPROVING] * 2)
    assert (tmp_path / "told").read_text() == "told\n"  # of its end, and not of each sleep


def test_a_later_callback_cannot_shorten_the_sleep():
    controller = hourly(ManualClock(0), starts := [])
    controller.on_enter_improve(lambda ctx: ctx.sleep("1s"))
    controller.run()
    assert starts == [0, 3600, 7200]


def test_a_run_that_completes_does_not_sleep():
    controller = hourly(clock := ManualClock(0), [])
    controller.on_enter_evaluate(lambda: True)
    assert (controller.run().state, clock.sleeps) == ("complete", [])


@pytest.mark.parametrize(("away", "second"), [("20m", 3600), ("2h", 7800)])
@pytest.mark.parametrize("left_by", ["a pause", "a scheduler"])
def test_a_new_process_sleeps_only_what_is_left(home, left_by, away, second):
    clock, starts = ManualClock(0), []
    first = hourly(clock, starts, home=home, max_steps=2)
    if left_by == "a pause":
        first.on_phase_change(lambda source, target: target is State.COOLDOWN and first.pause())
        assert first.run().stop_reason == "paused"
    else:
        parked = asyncio.run(first.arun(slice="1d"))
        assert (parked.stop_reason, parked.resume_at) == ("sleeping", 3600)
    clock.advance(away)
    hourly(clock, starts, home=home).resume(first.run_id)
    assert starts == [0, second]


def test_a_cancel_ends_a_sleep():
    controller = Controller()
    controller.on_enter_plan(lambda ctx: ctx.sleep("1h"))
    controller.on_phase_change(lambda source, target: target is State.COOLDOWN and controller.cancel())
    assert controller.run().stop_reason == "cancelled"


def test_by_hand_the_run_rests_in_cooldown_until_it_is_started():
    controller = hourly(ManualClock(0), [])
    controller.start()
    assert [controller.advance() for _ in range(4)][-1] is State.COOLDOWN
    assert (controller.result.resume_at, controller.start(), controller.context.cycle) == (
        3600,
        "planning",
        2,
    )


def test_a_loop_that_expects_it_to_block_is_told_so():
    def poll(ctx):
        while True:
            ctx.sleep(1)

    controller = Controller(max_errors=1)
    controller.on_enter_plan(poll)
    assert "returns at once" in controller.run().detail
    with pytest.raises(UsageError, match="duration"):
        Controller().context.sleep("soon")
