"""A model request: whose it is, the most that it can take, and how to cap its output."""

from __future__ import annotations

import json
import warnings

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from loopwarden.errors import UsageError
from loopwarden.integrations.langchain import values
from loopwarden.messages import ToolSpec, Usage
from loopwarden.models import Price
from loopwarden.models.pricing.input_bound import InputBound
from loopwarden.models.pricing.prices import FREE
from loopwarden.models.pricing.tariff import Tariff
from loopwarden.models.pricing.terms import CACHE_MARKS, Terms
from loopwarden.models.pricing.token_bounds import built_in_tool_size, request_size

_OTHER_CAP_FIELDS = ("max_output_tokens", "num_predict", "max_new_tokens")
# The attributes of a chat model that can change the price.
_SENT_AS_THEY_ARE = (
    *("service_tier", "speed", "inference_geo", "n", "reasoning", "prompt_cache_options"),
    *("context_management", "mcp_servers", "container"),
)
_COUNTED = (
    *("messages", "tools", "max_tokens", "max_completion_tokens", *_OTHER_CAP_FIELDS),
    *("strict", "stream", "stream_options", "stream_usage", "betas", "extra_headers", "timeout"),
)


def identity(model: BaseChatModel) -> tuple[str, str]:
    """The provider, by the package that the model's class is from, and the model's name."""
    package = next(name for name in _packages(model) if name.startswith("langchain_"))
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    provider = "langchain" if package == "langchain_core" else package.removeprefix("langchain_")
    return provider, next((name for name in names if isinstance(name, str)), type(model).__name__)


def _packages(model: BaseChatModel) -> list[str]:
    return [kind.__module__.partition(".")[0] for kind in type(model).__mro__]


def check_no_retries(model: BaseChatModel, tariff: Tariff) -> None:
    """A failed try may be billed, and one that the provider's client repeats by itself is never seen here."""
    if getattr(model, "max_retries", 0) == 0 or tariff.rates(0) in (None, FREE.rates()):
        return
    message = f"{tariff.name} retries with no hold, so it can pass the cap; give it max_retries=0"
    if {"langchain_openai", "langchain_anthropic"}.isdisjoint(_packages(model)):
        warnings.warn(message, stacklevel=1)  # we do not know what the field means in another package
    else:
        raise UsageError(f"{message}, and put ModelRetryMiddleware() before GuardMiddleware")


def tariff_for(request: ModelRequest, price: Price | None) -> Tariff:
    model = request.model
    urls = (getattr(model, field, None) for field in ("base_url", "openai_api_base", "anthropic_api_url"))
    return values.tariff_of(*identity(model), price, next(filter(None, urls), None), _terms(request))


def _terms(request: ModelRequest) -> Terms:
    """From the fields that the model and the call add to the request, and from its tools and blocks."""
    model = request.model
    fields = {name: getattr(model, name, None) for name in _SENT_AS_THEY_ARE}
    fields |= (getattr(model, "model_kwargs", None) or {}) | request.model_settings
    fields |= (getattr(model, "extra_body", None) or {}) | (fields.pop("extra_body", None) or {})
    # LangChain rewrites its own blocks for the provider, and passes on only their cache marks as they are.
    messages = filter(None, [request.system_message, *request.messages])
    blocks = (
        block for message in messages if not isinstance(message.content, str) for block in message.content
    )
    marks = [
        {name: block[name]}
        for block in blocks
        if isinstance(block, dict)
        for name in CACHE_MARKS
        if name in block
    ]
    tools = [
        tool for tool in request.tools if isinstance(tool, dict) and tool.get("type", "object") != "object"
    ]
    return Terms.of(fields | {"messages": marks, "tools": tools}, _COUNTED)


def own_cap(request: ModelRequest) -> int | None:
    """The output cap that the user has set already."""
    fields = ("max_tokens", *_OTHER_CAP_FIELDS)
    caps = [*map(request.model_settings.get, fields), *(getattr(request.model, name, 0) for name in fields)]
    return next((cap for cap in caps if isinstance(cap, int) and cap > 0), None)


def capped(request: ModelRequest, tokens: int) -> ModelRequest:
    for field in _OTHER_CAP_FIELDS:  # not all such models take it as an argument of the call
        if field in type(request.model).model_fields:
            settings = {key: value for key, value in request.model_settings.items() if key != field}
            return request.override(
                model=request.model.model_copy(update={field: tokens}), model_settings=settings
            )
    return request.override(model_settings=request.model_settings | {"max_tokens": tokens})


class SentHistory:
    """The messages of the last request. Other middleware may rewrite them, so each request is compared."""

    def __init__(self) -> None:
        self._sent: list[BaseMessage] = []
        self._sizes = InputBound()
        self._frame = 0

    def bound(self, request: ModelRequest) -> int:
        schemas = [each if isinstance(each, dict) else convert_to_openai_tool(each) for each in request.tools]
        if shape := request.response_format:
            schemas += (spec.json_schema for spec in ToolStrategy(shape.schema).schema_specs)
        specs = [ToolSpec("", json.dumps(schema, default=str), {}) for schema in schemas]
        self._frame = hash((identity(request.model), *(spec.description for spec in specs)))
        messages: list[BaseMessage] = [*filter(None, [request.system_message]), *request.messages]
        if messages[: len(self._sent)] != self._sent:
            self._sent = []
            self._sizes.restart()
        new = messages[len(self._sent) :]
        self._sent += [each.model_copy(deep=True) for each in new]
        self._sizes.grow(values.size(new))
        kinds = {each.get("type", "object") for each in request.tools if isinstance(each, dict)} - {"object"}
        return self._sizes.input_bound(
            self._frame, request_size("", specs) + sum(map(built_in_tool_size, kinds))
        )

    def confirm(self, usage: Usage | None) -> None:
        self._sizes.counted(usage.total if usage else 0, self._frame)
