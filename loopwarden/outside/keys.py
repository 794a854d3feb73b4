"""Telling model providers' keys from the other secrets that a wrapped command may need."""

from __future__ import annotations

import re
from collections.abc import Mapping

from loopwarden.models import KEY_VARIABLES

_PROVIDERS = """
    ai21 aiml anthropic anyscale arcee ark baseten bedrock cerebras chutes claude co codestral codex cohere
    dashscope deepinfra deepseek featherless fireworks friendli gemini genai generative grok groq helicone hf
    huggingface hugging_face huggingfacehub hyperbolic inception jina kimi litellm llama llm minimax mimo
    mistral moonshot nebius nim novita nscale nvidia ollama openai opencode openrouter perplexity portkey pplx
    qwen replicate requesty sambanova siliconflow together upstage venice vertex volcengine voyage watsonx xai
    zai zhipu ai_gateway azure_ai azure_inference foundry
"""
_NAMES_A_PROVIDER = re.compile(rf"(^|_)({'|'.join(_PROVIDERS.split())})(ai)?(_|$)|^azure_(.*_)?api_key")
_NAMES_A_SECRET = re.compile(r"(^|_)(api)?(keys?|token|secret|credentials?)(_|$)|_custom_headers$")
# How the keys of Anthropic, OpenAI, OpenRouter, Groq, xAI and others begin, whatever variable holds them.
_LOOKS_LIKE_A_KEY = re.compile(r"\b(sk-(ant|proj|svcacct|or)-|gsk_|xai-|pplx-|csk-|nvapi-)[\w-]{32}")
_SHORTEST_KEY = 12  # a placeholder such as "none" is found in ordinary values


def provider_keys(env: Mapping[str, str]) -> set[str]:
    """The variables that hold a model provider's key, under its usual name or as a copy under another."""
    named = {
        name
        for name in env
        if name in KEY_VARIABLES
        or (_NAMES_A_PROVIDER.search(name.lower()) and _NAMES_A_SECRET.search(name.lower()))
    }
    keys = [key for name in named if len(key := env[name].strip()) >= _SHORTEST_KEY]
    copies = (
        name
        for name, value in env.items()
        if _LOOKS_LIKE_A_KEY.search(value) or any(key in value for key in keys)
    )
    return named.union(copies)
