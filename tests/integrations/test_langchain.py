import asyncio
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.tools import ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from loopwarden import Agent, BudgetEnforcer, Controller, UsageError, open_store
from loopwarden.guards import BudgetExceeded, LoopDetected
from loopwarden.integrations.langchain import GuardHandler, GuardMiddleware, from_langchain
from loopwarden.testing import ScriptedModel
from tests.support.provider import KEY, Answer, Provider

ASK = {"messages": [("user", "Find the report")]}
SAME = ("search", {"query": "report"})
both_ways = pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])


@tool
def search(query: str) -> str:
    """Search the files."""
    return f"page {query}" if query.isdigit() else "no hits"


def working(seen):
    return Answer(calls=[("search", {"query": str(seen.number)})], output_tokens=min(seen.cap or 900, 900))


def chat(server, model="test", **options):
    return ChatOpenAI(model=model, base_url=server.url, api_key=KEY, **{"max_retries": 0} | options)


def invoke(agent, awaited=False, config=None, given=ASK):
    return asyncio.run(agent.ainvoke(given, config)) if awaited else agent.invoke(given, config)


@both_ways
@pytest.mark.parametrize("on_model", [False, True], ids=["config", "model"])
def test_the_handler_stops_an_agent_that_repeats_one_call(awaited, on_model):
    callbacks = {"callbacks": [GuardHandler()]}
    with Provider(itertools.repeat(SAME, 20)) as server, pytest.raises(LoopDetected, match="search"):
        agent = create_agent(chat(server, **callbacks if on_model else {}), [search])
        invoke(agent, awaited, None if on_model else callbacks)
    assert server.count == 5


def test_the_handler_lets_one_question_be_asked_in_many_invocations():
    handler = GuardHandler(1, price=(1, 2))
    with Provider([SAME, "none"] * 6) as server:
        agent = create_agent(chat(server), [search])
        answers = {invoke(agent, config={"callbacks": [handler]})["messages"][-1].text for _ in range(6)}
    assert (answers, handler.cost) == ({"none"}, server.bill)


def test_the_handler_stops_a_plain_graph_that_has_no_model():
    graph = StateGraph(dict).add_node("look", lambda state: {"found": search.invoke({"query": "x"})})
    graph.add_edge(START, "look").add_edge("look", "look")
    with pytest.raises(LoopDetected):
        graph.compile().invoke({}, {"callbacks": [GuardHandler()], "recursion_limit": 10})


def test_the_handler_makes_no_call_once_the_budget_is_used():
    with Provider(working, price=(10, 100)) as server, pytest.raises(BudgetExceeded):
        invoke(create_agent(chat(server, callbacks=[GuardHandler("$0.25", price=(10, 100))]), [search]))
    assert server.bill - server.requests[-1].cost < Decimal("0.25") <= server.bill


def test_an_unpriced_model_is_refused_before_any_call():
    with Provider([]) as server:
        with pytest.raises(UsageError, match="no price"):
            invoke(create_agent(chat(server, callbacks=[GuardHandler(1)])))
        with pytest.raises(UsageError, match="no price"):
            invoke(create_agent(chat(server), middleware=[GuardMiddleware(1)]))
    assert server.count == 0


@both_ways
def test_the_middleware_nudges_then_stops_and_keeps_a_record(awaited):
    with Provider(itertools.repeat(SAME, 20)) as server:
        out = invoke(
            create_agent(chat(server), [search], middleware=[GuardMiddleware(price=(1, 2))]), awaited
        )
    assert out["messages"][-1].text.startswith("Stopped (stuck)")
    assert ["Change your approach" in seen.messages[-1].text for seen in server.requests] == [0, 0, 0, 1, 1]
    stored = open_store().run(out["loopwarden"]["run_id"])
    assert (stored.result.stop_reason, stored.result.steps, stored.result.tool_calls) == ("stuck", 5, 5)
    assert (stored.result.cost, stored.live) == (server.bill, False)
    assert "no hits" in stored.result.content


def test_a_working_agent_completes_at_the_listed_price():
    with Provider([[SAME, ("search", {"query": "1"})], "Found."], price=("0.15", "0.6")) as server:
        agent = create_agent(
            chat(server, "gpt-4o-mini", max_tokens=300), [search], middleware=[GuardMiddleware(1)]
        )
        result = invoke(agent)["loopwarden"]
    assert (result["state"], result["content"], result["steps"]) == ("complete", "Found.", 2)
    assert (result["cost"], server.requests[0].cap) == (float(server.bill), 300)


@both_ways
def test_eight_agents_bill_one_dollar_at_most(awaited):
    open_store().budgets.set("team", 1)
    budget = {"budget": BudgetEnforcer(1)} if awaited else {"shared_budget": "team"}
    with Provider(working, price=(3, 40)) as server:
        guard = GuardMiddleware(**budget, price=(3, 40), max_output_tokens=1500, cooldown=0)
        agents = [create_agent(chat(server), [search], middleware=[guard]) for _ in range(8)]

        async def together():
            return await asyncio.gather(*(agent.ainvoke(ASK) for agent in agents))

        with ThreadPoolExecutor(8) as pool:
            outs = asyncio.run(together()) if awaited else list(pool.map(invoke, agents))
    assert Decimal("0.95") < server.bill <= 1
    assert {out["loopwarden"]["stop_reason"] for out in outs} == {"budget"}
    assert sum(run.result.cost for run in open_store().runs()) == server.bill


def test_the_last_reply_is_cut_to_fit_on_anthropic_too():
    with Provider(working, price=(3, 15)) as server:
        url = server.url.removesuffix("/v1")
        model = ChatAnthropic(model="claude-sonnet-4-5", base_url=url, api_key=KEY, max_retries=0)
        out = invoke(create_agent(model, [search], middleware=[GuardMiddleware("0.10", cooldown=0)]))
    assert out["loopwarden"]["cost"] == float(server.bill) <= 0.10
    assert server.requests[-1].cap < 1024 < server.requests[0].cap


def test_each_retry_has_its_own_hold_and_a_refusal_costs_nothing():
    retry = ModelRetryMiddleware(max_retries=3, initial_delay=0, retry_on=(Exception,))
    with Provider([Answer(status=503), Answer(status=500), Answer(status=504), "Found."]) as server:
        out = invoke(create_agent(chat(server), middleware=[retry, GuardMiddleware(1, price=(1, 2))]))
    result = open_store().run(out["loopwarden"]["run_id"]).result
    assert result.cost - result.cost_uncertain == server.requests[3].cost
    assert 8192 * 2 <= result.cost_uncertain * 10**6 < 2 * 8192 * 2


@pytest.mark.parametrize("kind", [ChatOpenAI, ChatAnthropic])
def test_a_client_that_retries_by_itself_is_refused_where_that_could_pass_the_cap(kind):
    def run(**options):
        url = server.url if kind is ChatOpenAI else server.url.removesuffix("/v1")
        model = kind(model="test", base_url=url, api_key=KEY, max_tokens=300)
        return invoke(create_agent(model, middleware=[GuardMiddleware(**options)]))["loopwarden"]

    with Provider(itertools.repeat("Found.")) as server:
        with pytest.raises(UsageError, match="max_retries=0"):
            run(budget=1, price=(1, 2))
        assert server.count == 0
        assert run(price=(1, 2))["stop_reason"] == run(budget=1, price=(0, 0))["stop_reason"] == "completed"


def test_a_provider_that_ignores_the_cap_stops_the_run():
    with Provider([Answer(calls=[SAME], output_tokens=900, ignore_cap=True)]) as server:
        out = invoke(
            create_agent(chat(server), [search], middleware=[GuardMiddleware(max_output_tokens=300)])
        )
    assert out["loopwarden"]["stop_reason"] == "overspend"


@pytest.mark.parametrize("limit", ["max_steps", "max_tool_calls"])
def test_a_limit_ends_the_agent_with_one_notice(limit):
    with Provider(working) as server:
        out = invoke(create_agent(chat(server), [search], middleware=[GuardMiddleware(**{limit: 2})]))
    assert (out["loopwarden"]["stop_reason"], out["loopwarden"]["tool_calls"]) == (limit, 2)
    assert "page 1" in out["loopwarden"]["content"]
    assert sum(message.text.startswith("Stopped") for message in out["messages"]) == 1


def test_a_checkpoint_resumed_elsewhere_gets_only_what_was_left():
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}
    with Provider([SAME, "Found."]) as server:

        def agent():
            middleware = [HumanInTheLoopMiddleware({"search": True}), GuardMiddleware(1, price=(1, 2))]
            return create_agent(chat(server), [search], middleware=middleware, checkpointer=saver)

        invoke(agent(), config=thread)
        out = invoke(agent(), config=thread, given=Command(resume={"decisions": [{"type": "approve"}]}))
    result = out["loopwarden"]
    assert (result["state"], result["budget"]) == ("complete", float(1 - server.requests[0].cost))


def test_langchain_tools_serve_our_agent():
    @tool
    async def fetch(page: int) -> str:
        """Fetch a page."""
        raise ToolException("no such page")

    fetch.handle_tool_error = True
    script = [("search", {"query": "7"}), ("fetch", {"page": 1}), ("fetch", {"page": "x"}), "done"]
    agent, seen = (
        Agent(ScriptedModel(script), [from_langchain(search, effect="read"), from_langchain(fetch)]),
        [],
    )
    agent.on("tool_call", seen.append)
    agent.run("go")
    assert [each.error for each in seen] == [False, True, True]
    assert seen[0].result == "page 7"
    assert "no such page" in seen[1].result and "invalid_arguments" in seen[2].result


@both_ways
def test_retry_middleware_cannot_turn_the_handlers_stop_into_an_answer(awaited):
    retry = ModelRetryMiddleware(initial_delay=0, on_failure=lambda error: "Sorry, try later.")
    with Provider(itertools.repeat(SAME, 20)) as server, pytest.raises(LoopDetected):
        agent = create_agent(chat(server), [search], middleware=[retry])
        invoke(agent, awaited, {"callbacks": [GuardHandler()]})


def test_a_failure_that_retry_middleware_turns_into_an_answer_is_no_completion():
    with Provider(itertools.repeat(Answer(status=503))) as server:
        middleware = [ModelRetryMiddleware(initial_delay=0), GuardMiddleware()]
        result = invoke(create_agent(chat(server), middleware=middleware))["loopwarden"]
    assert (result["stop_reason"], "503" in result["detail"]) == ("error", True)


@pytest.mark.parametrize("approved", [False, True])
def test_the_handler_spares_one_reply_of_fruitless_calls(approved):
    guesses = [("search", {"query": "the lost report " + "again " * n}) for n in range(8)]
    with Provider([guesses, "Not there."]) as server:
        asking = [HumanInTheLoopMiddleware({"search": True})] * approved
        agent = create_agent(chat(server), [search], middleware=asking, checkpointer=InMemorySaver())
        config = {"callbacks": [GuardHandler()], "configurable": {"thread_id": "1"}}
        out = agent.invoke(ASK, config)
        if approved:
            out = agent.invoke(Command(resume={"decisions": [{"type": "approve"}] * 8}), config)
    assert out["messages"][-1].text == "Not there."


def test_the_handler_stops_failures_in_a_loop_within_one_node():
    @tool
    def query(sql: str) -> str:
        """Run a query."""
        raise ValueError("no such table")

    def node(state):
        for n in range(30):
            with contextlib.suppress(ValueError):
                sql = f"select column{n} from the report table"
                query.invoke({"type": "tool_call", "id": str(n), "name": "query", "args": {"sql": sql}})

    graph = StateGraph(dict).add_node(node).add_edge(START, "node").compile()
    with pytest.raises(LoopDetected):
        graph.invoke({}, {"callbacks": [GuardHandler()]})


def test_a_stop_that_the_users_own_node_catches_is_not_raised_again():
    def node(state):
        with contextlib.suppress(BudgetExceeded):
            while True:
                state["best"] = chat(server).invoke("Draft").text
        return state

    graph = StateGraph(dict).add_node(node).add_edge(START, "node").compile()
    with Provider(["one", "two"]) as server:
        assert graph.invoke({}, {"callbacks": [GuardHandler(max_steps=2)]}) == {"best": "two"}


def test_a_key_in_a_tool_result_is_not_stored(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    leak = tool("leak", description="Leak.")(lambda: f"the key is {KEY}")
    with Provider([("leak", {}), "done"]) as server:
        state = invoke(create_agent(chat(server), [leak], middleware=[GuardMiddleware()]))
    stored = str(open_store().export(state["loopwarden"]["run_id"]))
    assert (KEY in stored, "the key is [API key]" in stored) == (False, True)


class ChatOllama(GenericFakeChatModel):
    __module__ = "langchain_ollama"
    model: str
    base_url: str | None = None


@pytest.mark.parametrize(
    "options", [{"model": "gpt-oss:120b-cloud"}, {"model": "gpt-oss:120b", "base_url": "https://ollama.com"}]
)
def test_an_ollama_cloud_model_does_not_count_as_free(options):
    def run(**options):
        model = ChatOllama(messages=iter(["done"]), **options)
        return invoke(create_agent(model, [], middleware=[GuardMiddleware(1)]))

    assert run(model="gpt-oss:20b")["loopwarden"]["stop_reason"] == "completed"
    with pytest.raises(UsageError, match="no price is known"):
        run(**options)


@both_ways
@pytest.mark.parametrize(("on_escalate", "reason"), [("ask", "escalation"), ("continue", "budget")])
def test_an_agent_that_a_callback_invokes_is_under_that_runs_cap(awaited, on_escalate, reason, home):
    with Provider(working, price=(10, 100)) as server:
        agent = create_agent(chat(server), [search], middleware=[GuardMiddleware(price=(10, 100))])
        controller = Controller("0.5", on_escalate=on_escalate, cooldown=0, home=home)
        controller.on_enter_plan(lambda: agent.ainvoke(ASK) if awaited else agent.invoke(ASK))
        result = controller.run()
    assert (result.stop_reason, result.cost) == (reason, server.bill)
    assert Decimal("0.3") < server.bill <= Decimal("0.5")
