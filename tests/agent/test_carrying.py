from decimal import Decimal

import pytest

from loopwarden import Agent, Controller, UsageError, open_store
from loopwarden.models import Price
from tests.support.processes import cli, cli_json
from tests.support.provider import Answer, Provider

MODEL = "compatible:test"


@pytest.fixture
def server():
    def busy(seen):
        return Answer(calls=[("calculate", {"expression": f"{seen.number} + 1"})], output_tokens=250)

    with Provider(busy, price=(1, 20)) as server:
        yield server


def started(server, **options):
    """A run that has nearly spent its $0.10, at an address that is free unless priced."""
    given = {"budget": "0.1", "max_output_tokens": 300, "cooldown": 0} | options
    return Agent(MODEL, base_url=server.url, price=server.price, **given).run("go", run_id="r")


def test_a_resumed_run_keeps_its_price_and_what_else_the_agent_leaves_out(server):
    assert started(server, system="Never delete.").stop_reason == "escalation"
    agent = Agent(MODEL, base_url=server.url, max_output_tokens=280)
    agent.approve("r", budget="0.2")
    result = agent.resume("r")
    assert Decimal("0.1") < result.cost == server.bill <= Decimal("0.2")
    assert (server.requests[-1].system, server.requests[-1].cap) == ("Never delete.", 280)
    assert agent.settings.system is None


def test_a_paid_run_is_not_resumed_by_a_model_that_has_no_price(server):
    Agent(server.model(), budget="0.1", max_output_tokens=300, cooldown=0, max_steps=40).run("go", run_id="r")
    with pytest.raises(UsageError, match="no price is known"):
        Agent(server.model(price=None)).resume("r")
    assert Agent(server.model(price=Price(0, 0))).resume("r").stop_reason == "max_steps"


def test_a_continued_run_keeps_its_budgets_unit(server):
    started(server, budget=5, budget_unit="calls", on_escalate="continue")
    result = Agent(MODEL, base_url=server.url).continue_from("r", budget=3)
    assert (result.stop_reason, result.budget_unit, server.count) == ("budget", "calls", 8)


@pytest.mark.slow
def test_continue_keeps_a_price_for_the_same_model_and_wants_one_for_another(server):
    started(server, on_escalate="stop")
    before = server.bill
    again = cli_json("continue", "r", "--model", MODEL, "--budget", "0.05", status=3)
    assert 0 < again["cost"] == float(server.bill - before) <= 0.05
    other = [
        "continue",
        "r",
        "--model",
        "compatible:other",
        "--base-url",
        f"{server.url}/",
        "--budget",
        "0.05",
    ]
    assert "no price is known" in cli(*other).stderr
    Agent(server.model("messages"), budget=1, max_steps=1).run("go", run_id="claude")
    assert "no price is known" in cli("continue", "claude", *other[2:]).stderr
    assert cli_json(*other, "--price", "1,20", status=3)["stop_reason"] == "budget"
    assert server.requests[-1].body["model"] == "other"


@pytest.mark.slow
def test_a_run_is_not_resumed_without_its_improver_or_by_bare_callbacks(server):
    started(server, improve=lambda: None)
    assert "needs an improve callback" in cli("resume", "r").stderr
    with pytest.raises(UsageError, match="an agent's"):
        Controller(home=open_store()).resume("r")
    assert open_store().run("r").status == "waiting"


def test_a_continued_run_gets_no_more_than_its_agents_own_budget(server):
    started(server, budget=10, max_steps=1)
    assert Agent(MODEL, base_url=server.url, budget="0.5").continue_from("r").budget == Decimal("0.5")
