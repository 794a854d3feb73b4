"""The score's chart, for runs that have no folder."""

import pytest
from playwright.sync_api import expect

from loopwarden import Controller
from loopwarden.optimise import Optimiser
from tests.web.browsing import listed, region, visit


@pytest.mark.slow
def test_an_optimisers_chart_has_the_start_and_each_candidate(page, shared, show):
    controller = Controller(home=shared.home, max_steps=3)
    Optimiser(5, score=lambda ctx, number: number, maximize=True).bind(controller)
    controller.on_enter_execute(lambda ctx: [3, 8, 6][ctx.cycle - 1])
    show(controller.run())
    expect(region(page, "Score").locator(".dot")).to_have_count(4)
    expect(region(page, "Score").locator(".dot.kept")).to_have_count(2)


@pytest.mark.slow
def test_an_evaluator_that_returns_a_number_gets_a_chart(page, shared, show):
    controller = Controller(home=shared.home, max_steps=5)
    controller.on_enter_evaluate(lambda ctx: [1, "no score", float("nan"), 10**400, 2.5][ctx.cycle - 1])
    show(controller.run())
    expect(region(page, "Score").locator(".dot")).to_have_count(2)
    expect(region(page, "Score")).to_contain_text("latest 2.5")


@pytest.mark.slow
def test_the_list_has_an_optimisers_headline_and_does_not_call_unseen_spend_free(page, shared):
    controller = Controller(home=shared.home, max_steps=1)
    Optimiser(40, score=lambda ctx, number: number, maximize=True).bind(controller)
    controller.on_enter_execute(lambda ctx: 60)
    controller.run()
    visit(page, shared)
    expect(listed(page, "1 gain: the score went from 40 to 60").locator(".spend")).to_have_text(
        "no call counted"
    )
