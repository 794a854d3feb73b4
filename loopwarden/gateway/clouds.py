"""The clouds' model services, whose calls the gateway cannot put under a cap.

A program may need its cloud credentials for other things, and finds them in files as well as in variables.
So they stay, and the variables that give these services' addresses lead to the gateway, which refuses.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple


class Cloud(NamedTuple):
    service: str
    prefixes: tuple[str, ...]
    """How the names of the cloud's variables begin."""
    example: str
    addresses: str
    """The variables that its own clients, Anthropic's, OpenAI's and LiteLLM read."""
    addresses_if_set: str = ""
    """Those that have no default. A program may choose this cloud because one is set."""


_CLOUDS = {
    "aws": Cloud(
        "Amazon Bedrock",
        ("AWS_",),
        "AWS_REGION",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME AWS_ENDPOINT_URL_BEDROCK_AGENT_RUNTIME AWS_BEDROCK_BASE_URL "
        "AWS_BEDROCK_RUNTIME_ENDPOINT ANTHROPIC_BEDROCK_BASE_URL ANTHROPIC_BEDROCK_MANTLE_BASE_URL "
        "ANTHROPIC_AWS_BASE_URL",
    ),
    "google": Cloud(
        "Vertex AI",
        ("GOOGLE_", "VERTEX", "CLOUD_ML_"),
        "GOOGLE_CLOUD_PROJECT",
        "GOOGLE_VERTEX_BASE_URL VERTEXAI_API_BASE ANTHROPIC_VERTEX_BASE_URL ANTHROPIC_GOOGLE_CLOUD_BASE_URL",
    ),
    "azure": Cloud(
        "Azure's model service",
        ("AZURE_", "ANTHROPIC_FOUNDRY_"),
        "AZURE_OPENAI_ENDPOINT",
        "",
        "AZURE_OPENAI_ENDPOINT AZURE_API_BASE AZURE_AI_API_BASE ANTHROPIC_FOUNDRY_BASE_URL",
    ),
}


def closed_addresses(address: str, key: str, passed: Collection[str]) -> dict[str, str]:
    """The variables that close each cloud's service, unless one of its variables is `passed` on by name."""
    return {
        variable: address + _path(key, name)
        for name, cloud in _CLOUDS.items()
        if not any(each.startswith(cloud.prefixes) for each in passed)
        for variable in (*cloud.addresses.split(), *(os.environ.keys() & cloud.addresses_if_set.split()))
    }


def why_closed(path: str, key: str) -> str | None:
    """The refusal of a request to one of those addresses."""
    if cloud := next((cloud for name, cloud in _CLOUDS.items() if path.startswith(_path(key, name))), None):
        return (
            f"calls to {cloud.service} cannot be put under the cap; to allow them outside it, pass on one of "
            f"that cloud's variables by name, as with --env {cloud.example}"
        )
    return None


def _path(key: str, cloud: str) -> str:
    """These clients send their own credentials, so the path carries the key."""
    return f"/{key}/{cloud}"
