"""Binds a model, tools and checks to the four phases. Start reading at phases.py."""

from loopwarden.agent.agent import Agent
from loopwarden.agent.extensions import Extension, Setup, Turn
from loopwarden.agent.notifications import DryRun, Step, ToolResult
from loopwarden.agent.runner import Runner

__all__ = ["Agent", "DryRun", "Extension", "Runner", "Setup", "Step", "ToolResult", "Turn"]
