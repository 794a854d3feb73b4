"""What a type checker says of a user's program."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from loopwarden.agent.keywords import AgentSettings
from loopwarden.settings import OPTIONS, Group

PROGRAM = """
from typing import Any, assert_type

from loopwarden import Agent, Context, Controller, State, Tool, Turn, tool
from loopwarden.journal import Entry

Agent("demo", budget="$5", max_steps=10, timeout="1h", price=(3, 15), fallback=["demo"])
Agent(budgte=5)  # rejected
Agent(until="pytest")  # rejected
Agent(on_escalate="halt")  # rejected
Agent(stream="yes please")  # rejected

def judge(answer: str, turn: Turn) -> bool | str: return True
async def judge_later(answer: str) -> bool: return True
def advise(turn: Turn) -> None: ...
def grade(answer: str) -> float: return 0.5
Agent(evaluate=judge, improve=advise)
Agent(evaluate=judge_later, improve=lambda turn: turn.feedback)
Agent(evaluate=lambda answer: answer.endswith("."))
Agent(evaluate=advise)  # rejected
Agent(evaluate=grade)  # rejected
Agent(improve=judge)  # rejected

def count(text: str) -> int: return len(text)
async def fetch(url: str) -> bytes: return b""
@tool
def plain(text: str) -> list[str]: return [text]
@tool(effect="read")
async def later(text: str) -> float: return 1.0
Agent(tools=[count, plain, later])
tools = [plain, later]
Agent(tools=tools)

controller = Controller()
@controller.on_enter_plan
def plan(ctx: Context, untyped: Tool | None = None) -> str:
    assert_type(ctx.run_tool(count, text=""), int)
    assert_type(ctx.run_tool(fetch, url=""), bytes)
    assert_type(ctx.run_tool(plain, text=""), list[str])
    assert_type(ctx.run_tool(later, text=""), float)
    assert_type(ctx.run_tool(untyped or Tool("a", {}, count)), Any)
    return ctx.run_tool(count, text="")  # rejected
assert_type(plan(controller.context), str)

@controller.on_enter_execute
async def execute(ctx: Context) -> None:
    assert_type(await ctx.arun_tool(count, text=""), int)
    assert_type(await ctx.arun_tool(later, text=""), float)

def two(ctx: Context, other: int) -> None: ...
def moved(source: State, target: State) -> None: ...
def failed(state: State, error: Exception) -> None: ...
def seen(entry: Entry) -> None: ...
controller.on_enter_evaluate(lambda: True)
controller.on_enter_improve(lambda ctx: ctx.cycle)
controller.on_phase_change(moved)
controller.on_error(failed)
controller.on_event(seen)
controller.on_enter_plan(count)  # rejected
controller.on_enter_execute(two)  # rejected
controller.on_enter(State.PLANNING, two)  # rejected
controller.on_close(seen)  # rejected
controller.on_phase_change(failed)  # rejected
controller.on_error(moved)  # rejected
controller.on_event(plan)  # rejected
"""


def test_the_typed_keywords_of_agent_are_the_settings_that_it_takes():
    own = (name for name, each in OPTIONS.items() if each.group not in (Group.WORKSPACE, Group.CODING_AGENTS))
    assert set(AgentSettings.__annotations__) == set(own) - {"model", "tools", "mcp", "otel"}


@pytest.mark.slow
def test_mypy_rejects_each_mistake_and_nothing_else(tmp_path):
    (file := tmp_path / "use.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", file]
    said = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# rejected")}
    assert set(map(int, re.findall(r"use\.py:(\d+): error", said))) == wrong, said
