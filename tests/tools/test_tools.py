import asyncio
import inspect
import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import Field

from loopwarden import Controller, Tool, ToolContext, ToolError, UsageError, tool
from loopwarden.tools import calculate, load_tools
from tests.support.processes import until


@dataclass
class Point:
    x: int


def test_a_function_becomes_a_schema_and_stays_callable():
    @tool(effect="read")
    def find(
        query: Annotated[str, Field(description="Words")],
        call: ToolContext,
        order: Literal["new", "old"] = "new",
    ):
        """Find things."""
        return query

    assert (find.spec.name, find.spec.description, find("x", None)) == ("find", "Find things.", "x")
    assert find.spec.schema["properties"] == {
        "query": {"description": "Words", "type": "string"},
        "order": {"default": "new", "enum": ["new", "old"], "type": "string"},
    }
    assert find.spec.schema["required"] == ["query"]


def test_arguments_are_checked_and_converted_whatever_their_names():
    @tool
    def plot(schema: Point, _id: int, json: str = "no"): ...

    assert plot.effect == "write"
    assert plot.check({"schema": {"x": "3"}, "_id": 1}) == {"schema": Point(3), "_id": 1, "json": "no"}
    with pytest.raises(ToolError, match=r"schema\.x: .*integer.*_id: Field required.*colour: Extra"):
        plot.check({"schema": {"x": "three"}, "colour": "red"})


def test_a_json_schema_is_enforced():
    add = Tool("add", {"properties": {"n": {"type": "integer", "minimum": 1}}}, lambda n: n + 1)
    assert add.check({"n": 2}) == {"n": 2}
    with pytest.raises(ToolError, match="n: 0 is less than"):
        add.check({"n": 0})


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: tool(lambda: 1), "name"),
        (lambda: tool(lambda: 1, name="x", effect="safe"), "effect"),
        (lambda: tool(lambda *parts: 1, name="x"), "keyword"),
        (lambda: tool(lambda: 1, name="x", price=-1), "negative"),
        (lambda: Tool("x", {"type": "thing"}, print), "Schema"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_cause(declare, cause):
    with pytest.raises(UsageError, match=cause):
        declare()


def test_a_tools_file_is_loaded_or_its_fault_is_named(tmp_path):
    file = tmp_path / "my tools.py"
    with pytest.raises(UsageError, match="cannot read"):
        load_tools(file)
    for source, cause in (("def f(:", "SyntaxError"), ("x = 1", "no tools"), ("exit()", "SystemExit")):
        file.write_text(source)
        with pytest.raises(UsageError, match=cause):
            load_tools(file)
    file.write_bytes(
        b"\xef\xbb\xbffrom loopwarden import tool\r\n@tool\r\ndef ping() -> str: return 'pong'\r\n"
    )
    assert [each() for each in load_tools(file)] == ["pong"]


@pytest.mark.parametrize(
    ("expression", "value"),
    json.loads(
        '[["17 × 23", "391"], ["0.1 + 0.2", "0.3"], ["1/3*3", "1"], ["-7 // 2", "-4"], ["-7 % 3", "2"],'
        '["2^100", "1267650600228229401496703205376"], ["2 ** 0.5", "1.4142135623731"], ["1_000 ÷ 8", "125"]]'
    ),
)
def test_the_calculator_is_exact(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("9**9**9", "too large"),
        ("1e999999999999", "too large"),
        ("1 / 0", "division by zero"),
        ("0 / 0", "undefined|division by zero"),
        ("0 ** -1", "division by zero"),
        ("(-8) ** 0.5", "undefined"),
        ("__import__('os')", "only numbers"),
        ("True + 1", "only numbers"),
        ("1 << 99", "only numbers"),
        ("(" * 240 + "1" + ")" * 240, "only numbers"),
        ("1+" * 500, "longer"),
    ],
)
def test_the_calculator_refuses_all_else(expression, cause):
    with pytest.raises(ToolError, match=cause):
        calculate(expression)


def test_a_partials_keywords_are_hidden_and_fixed():
    def search(query: str, key: str, **filters: str):
        """Search."""

    bound = tool(partial(search, key="secret"))
    assert (bound.name, bound.spec.description, "secret" in repr(bound.spec)) == ("search", "Search.", False)
    named = partial(search, key="")
    named.__name__, named.__doc__ = "orders", "Search the orders."
    assert (tool(named).name, tool(named).spec.description) == ("orders", "Search the orders.")
    with pytest.raises(ToolError, match="key: there is no such argument"):
        bound.check({"query": "x", "key": "mine"})


def test_a_file_whose_neighbour_has_a_taken_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "own_settings.py").write_text("")
        (tmp_path / name / "t.py").write_text("import own_settings\nfrom loopwarden.tools import calculate")
    assert load_tools(tmp_path / "a" / "t.py") == [calculate]
    with pytest.raises(UsageError, match=r"neighbour own_settings\.py has the same name"):
        load_tools(tmp_path / "b" / "t.py")


def test_a_coroutine_that_a_tool_hands_back_after_its_time_limit_is_closed():
    coroutine = asyncio.sleep(600)

    def late(call: ToolContext):
        call.cancelled.wait()
        return coroutine

    controller = Controller(tool_timeout=0.01, max_errors=1)
    controller.on_enter_plan(lambda ctx: ctx.run_tool(late))
    assert "passed its limit" in controller.run().detail
    until(lambda: inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED)
