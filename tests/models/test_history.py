"""Older messages are encoded once, and that changes nothing in what is sent."""

import asyncio
import contextlib
import json
import random

import httpx
import pytest

from loopwarden.messages import Message, ToolCall
from loopwarden.models import HttpModel, ModelError, Price
from loopwarden.models.formats import history
from tests.models.asking import GOAL, request

MODELS = ["compatible:test", "openai-responses:test", "anthropic:claude-test", "openrouter:anthropic/claude"]


def body_of(spec, messages, memo, system):
    sent = []

    def refuse(seen):
        sent.append(json.loads(seen.content))
        return httpx.Response(400)

    options = {"base_url": "http://localhost/v1", "price": Price(1, 2), "api_key": "key"}
    model = HttpModel(spec, transport=httpx.MockTransport(refuse), **options)
    with contextlib.suppress(ModelError):
        asyncio.run(model.complete(request(*messages, system=system, memo=memo)))
    return sent[0]


def conversations(rng):
    """One that grows, and is now and then cut short or rewritten."""
    messages = [GOAL]
    for n in range(60):
        call = ToolCall(f"call_{n}", "search", {"query": f'é "{n}"\ud800'})
        messages += rng.choice(
            [
                [Message("assistant", calls=(call,)), Message("tool", f"found {n}", call_id=call.id)],
                [Message("assistant", f"answer {n}")],
                [Message("user", f"more {n}")],
            ]
        )
        if rng.random() < 0.05:
            messages[rng.randrange(len(messages))] = Message("user", f"rewritten {n}")
        if rng.random() < 0.05:
            del messages[rng.randrange(1, len(messages)) :]
        yield messages


@pytest.mark.parametrize("system", ["", "Be brief."])
@pytest.mark.parametrize("spec", MODELS)
def test_a_request_is_the_same_as_if_all_of_it_were_encoded_afresh(spec, system, monkeypatch):
    memo = {}
    for messages in conversations(random.Random(spec + system)):
        sent = body_of(spec, messages, memo, system)
        with monkeypatch.context() as patch:
            patch.setattr(history, "_RECENT_REPLIES", 10**9)
            assert sent == body_of(spec, messages, {}, system)
