"""What each model accepts, whoever serves it. A new model is one more row of `_MODELS`."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

_ALWAYS = ("low", "medium", "high")
_OPTIONAL = ("none", *_ALWAYS)


@dataclass(frozen=True, slots=True)
class Capabilities:
    """The defaults are for a model that we do not know, and are the least likely to be refused."""

    efforts: tuple[str, ...] | None = None
    """The thinking efforts that it takes, lowest first. Empty if it takes none, and None if unknown."""
    structured_output: bool = True
    """False if it is known that it cannot be held to a JSON Schema. Otherwise one is tried."""
    extra_fees: bool = False
    """Whether it searches, or runs other models, at a cost that its tokens do not bound."""
    claude: Literal["budget", "adaptive"] | None = None
    """How a Claude model is told to think. Claude also caches only what a request marks."""
    between_tools: bool = False
    """Whether Anthropic's word for no thinking is `between_tools`, and `disabled` is refused."""
    regional: bool = False
    """Whether Anthropic can serve it from one region, at a higher price."""
    completion_cap: bool = False
    """Whether the Chat format's `max_tokens` is refused, in favour of `max_completion_tokens`."""
    chat_tools: Literal["always", "if_not_asked_to_think", "if_told_not_to_think"] = "always"
    """When OpenAI lets it have tools in the Chat format."""


_OLD_CLAUDE = Capabilities(_OPTIONAL, claude="budget")
_CLAUDE = Capabilities(_ALWAYS, claude="adaptive", regional=True)
_GPT_5 = Capabilities(_ALWAYS, completion_cap=True)
_GPT_6 = replace(_GPT_5, chat_tools="if_told_not_to_think")
_SNAPSHOT = r"(-\d{4,8}\b.*|-v\d.*|-latest|[@:].*)?$"  # the same model, and not the next version

# The first pattern that matches the start of the model's bare name counts.
_MODELS = {
    r".*(:online|-online|-search|-deep-research|-multi-agent)\b|sonar|compound": Capabilities(
        extra_fees=True
    ),
    # Anthropic
    r"claude-[a-z]+-4-5": _OLD_CLAUDE,
    r"claude-(3|4-|[a-z]+-4(-[0-4])?(?!-\d\b))": replace(_OLD_CLAUDE, structured_output=False),
    rf"claude-((opus|sonnet)-(4-[678]|5)|haiku-5-5){_SNAPSHOT}": replace(_CLAUDE, efforts=_OPTIONAL),
    rf"claude-sonnet-5-5{_SNAPSHOT}": replace(_CLAUDE, between_tools=True),
    r"claude": _CLAUDE,
    # OpenAI
    r"gpt-4\.1|gpt-4o(-mini)?$": Capabilities(()),
    r"gpt-[34]|chatgpt|gpt-5-chat": Capabilities((), structured_output=False),
    r"gpt-5\.\d-chat": replace(_GPT_5, efforts=("medium",), structured_output=False),
    r"gpt-5-pro": replace(_GPT_5, efforts=("high",)),
    r"gpt-[\d.]+(-[a-z]+)?-pro\b": replace(_GPT_5, efforts=("medium", "high"), structured_output=False),
    rf"gpt-5(-mini|-nano)?{_SNAPSHOT}": replace(_GPT_5, efforts=("minimal", *_ALWAYS)),
    r"o\d|gpt-5(\.[1-3])?-codex": replace(_GPT_5, structured_output=False),
    r"gpt-5\.[1235]\b": replace(_GPT_5, efforts=_OPTIONAL),
    r"gpt-5\.4\b": replace(_GPT_5, efforts=_OPTIONAL, chat_tools="if_not_asked_to_think"),
    r"gpt-(5\.6\b|6-sol|6-luna|6\.1-terra)": replace(_GPT_6, efforts=_OPTIONAL),
    r"gpt-\d": _GPT_6,
    # Google
    r"gemini-2\.5-flash": Capabilities(_OPTIONAL),
    r"gemini-(2\.5-pro|3|4)": Capabilities(_ALWAYS),
    # xAI and Mistral
    r"grok-(4\.3|latest)": Capabilities(_OPTIONAL),
    r"grok-3-mini": Capabilities(("none", "low", "high")),
    r"grok-(4\.20|code|build-0)": Capabilities(()),
    r"mistral-large-(4|latest)": Capabilities(_ALWAYS),
    r"m(agi|i)stral-(small|medium)(-latest|-26\d\d|-3[-.]5)?$": Capabilities(("none", "high")),
    r"(mi|magi|mini|code|dev)stral|(meta-)?llama-?[34]": Capabilities(()),
    # Open models, whose thinking can be turned off
    r"qwen3(?!.*thinking)|deepseek-(chat|v[34])|mimo-": Capabilities(_OPTIONAL),
}


def capabilities(name: str) -> Capabilities:
    """For a model's name at any provider, such as `anthropic/claude-opus-5.5` or `us.openai.gpt-6-sol`."""
    bare = re.sub(r"\A(ft:|([a-z-]+\.)+(?=[a-z]))", "", name.lower().rpartition("/")[2])
    if bare.startswith("claude"):
        bare = bare.replace(".", "-")
    return next((found for pattern, found in _MODELS.items() if re.match(pattern, bare)), Capabilities())
