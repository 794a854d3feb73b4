"""Telling model providers' keys from the other secrets that a wrapped command may need."""

from __future__ import annotations

import os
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
# There are new providers every month, so an API key counts as one's unless it is known to be for another job.
_OTHER_SERVICES = """
    airtable algolia apify arize braintrust brave browserbase chroma comet datadog daytona dd e2b
    exa firecrawl honeycomb langchain langfuse langsmith linear logfire mailgun maps notion opik phoenix
    pinecone posthog qdrant resend sendgrid sentry serp serpapi serper stripe supabase tavily twilio wandb
    weaviate youtube
"""
_NAMES_A_PROVIDER = re.compile(rf"(^|_)({'|'.join(_PROVIDERS.split())})(ai)?(_|$)")
_NAMES_ANOTHER_SERVICE = re.compile(rf"(^|_)({'|'.join(_OTHER_SERVICES.split())})_")
_NAMES_A_SECRET = re.compile(r"(^|_)(api)?(keys?|token|secret|credentials?)(_|$)|_custom_headers$")
_NAMES_AN_API_KEY = re.compile(r"(^|_)api_?keys?(_|$)")
# How the keys of OpenAI and its many imitators, Groq, xAI and others begin. Langfuse's is the exception.
_LOOKS_LIKE_A_KEY = re.compile(r"(?<![\w-])(sk-(?!lf-)|gsk_|xai-|pplx-|csk-|nvapi-)[\w-]{32}")
_SHORTEST_KEY = 12  # a placeholder such as "none" is found in ordinary values


def provider_keys(env: Mapping[str, str]) -> set[str]:
    """The variables that may hold a model provider's key, under its usual name or as a copy under another."""
    named = {name for name in env if name in KEY_VARIABLES or _names_a_key(name.lower())}
    # A folder of keys is no key, and PATH may lead through it.
    values = (env[name].strip() for name in named)
    keys = [key for key in values if len(key) >= _SHORTEST_KEY and not os.path.isdir(key)]
    copies = (
        name
        for name, value in env.items()
        if _LOOKS_LIKE_A_KEY.search(value) or any(key in value for key in keys)
    )
    return named.union(copies)


def _names_a_key(name: str) -> bool:
    if _NAMES_A_PROVIDER.search(name):
        return bool(_NAMES_A_SECRET.search(name))
    return bool(_NAMES_AN_API_KEY.search(name)) and not _NAMES_ANOTHER_SERVICE.search(name)
