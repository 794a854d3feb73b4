"""A program whose callback uses a client of its own. As a process, it starts its run or resumes it."""

import asyncio
import os
import signal
import sys

import anthropic
import openai

from loopwarden import Controller, State
from loopwarden.errors import UnknownRun
from loopwarden.models import Price
from tests.gateway.programs import ask
from tests.support.provider import KEY

KINDS = ["openai", "anthropic", "async openai", "async anthropic", "pydantic-ai"]


def sdk(controller, url, format, price, *, asynchronous=False, **options):
    http = (controller.async_http_client if asynchronous else controller.http_client)(price)
    if format == "messages":
        kind, url = anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic, url.removesuffix("/v1")
    else:
        kind = openai.AsyncOpenAI if asynchronous else openai.OpenAI
    return kind(base_url=url, http_client=http, **{"api_key": KEY} | options)


def asker(controller, kind, url, price, cap):
    """A coroutine function, from a prompt and whether to stream, to the reply's text."""
    format = "messages" if "anthropic" in kind else "chat"
    client = sdk(controller, url, format, price, asynchronous=" " in kind or "-" in kind)

    async def blocking(prompt, stream):
        return await asyncio.to_thread(ask, client, format, prompt, stream=stream, cap=cap)

    async def gpt(prompt, stream):
        reply = await client.responses.create(
            model="test", input=prompt, max_output_tokens=cap, stream=stream
        )
        if not stream:
            return reply.output_text
        return "".join([event.delta async for event in reply if event.type == "response.output_text.delta"])

    async def claude(prompt, stream):
        request = {
            "model": "claude-test",
            "max_tokens": cap,
            "messages": [{"role": "user", "content": prompt}],
        }
        if not stream:
            return (await client.messages.create(**request)).content[0].text
        async with client.messages.stream(**request) as events:
            return await events.get_final_text()

    async def framework(prompt, stream):
        agent = pydantic_agent(client, model_settings={"max_tokens": cap})
        if not stream:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as reply:
            return await reply.get_output()

    return {"async openai": gpt, "async anthropic": claude, "pydantic-ai": framework}.get(kind, blocking)


def pydantic_agent(client, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return Agent(OpenAIChatModel("test", provider=OpenAIProvider(openai_client=client)), **options)


def main(url, price, budget, cap, *kinds):
    """It asks a person after its second call, is killed after its fifth, and goes on to the cap."""
    home = os.environ["LOOPWARDEN_HOME"]
    controller = Controller(budget, home=home, run_id="own", on_escalate="continue", cooldown=0)
    askers = [asker(controller, kind, url, Price(price, price, price, price), int(cap)) for kind in kinds]

    async def execute(ctx):
        for number in range(1000):
            text = await askers[number % len(askers)](f"Count to {number}", number % 2 == 1)
            print(number, repr(text), flush=True)
            if number == 1:
                ctx.ask("Go on?")
            if number == 4 and not os.path.exists(f"{home}/killed"):
                os.mkdir(f"{home}/killed")
                os.kill(os.getpid(), signal.SIGKILL)

    controller.on_enter(State.EXECUTING, execute, reentrant=True)
    try:
        controller.resume()
    except UnknownRun:
        controller.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
