"""A deliberately stuck model, driven through the real loop."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopwarden.amounts import show_dollars
from loopwarden.cli.options import Json
from loopwarden.cli.output import say, say_json
from loopwarden.summary import totals

if TYPE_CHECKING:
    from loopwarden.journal import Result

_PRICE = (3, 15)


def test_loop(
    iterations: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=10_000, help="How often the model repeats itself if not stopped."
        ),
    ] = 100,
    as_json: Json = False,
) -> None:
    """Show where the guards stop a stuck model, and what that saves."""
    hits: list[Any] = []
    guarded, unguarded = _run(iterations, hits), _run(iterations, [], stuck_threshold="unlimited")
    saved = {
        "steps": unguarded.steps - guarded.steps,
        "tokens": unguarded.tokens_used - guarded.tokens_used,
        "cost": float(unguarded.cost - guarded.cost),
    }
    if as_json:
        return say_json(guarded.to_dict() | {"unguarded": unguarded.to_dict(), "saved": saved})
    say(f"A scripted model repeats one search up to {iterations:,} times.")
    say(f"Tokens are estimated, at a made-up ${_PRICE[0]} in and ${_PRICE[1]} out per million.\n")
    for hit in hits:
        say(f"step {max(hit.steps)}: {hit.verdict}: {hit.evidence}")
    say(f"\nwith guards:    {totals(guarded)} ({guarded.stop_reason})")
    say(f"without guards: {totals(unguarded)} ({unguarded.stop_reason})")
    cost = show_dollars(max(unguarded.cost, guarded.cost) - guarded.cost)
    return say(f"saved:          {saved['steps']:,} steps, {max(saved['tokens'], 0):,} tokens, {cost}")


def _run(iterations: int, hits: list[Any], **options: Any) -> Result:
    from loopwarden import Agent, tool
    from loopwarden.journal import IN_MEMORY
    from loopwarden.models.scripted import ScriptedModel

    @tool(effect="read")
    def search(query: str) -> str:
        return "no results"

    model = ScriptedModel(itertools.repeat(("search", {"query": "the missing report"})), price=_PRICE)
    agent = Agent(model, [search], home=IN_MEMORY, max_steps=iterations, **options)
    agent.on("guard_triggered", hits.append)
    return agent.run("Find the missing report")
