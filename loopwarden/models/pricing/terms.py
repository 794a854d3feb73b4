"""What in a request bears on its price, for our own calls, LangChain's and the gateway's alike.

A field is bounded only if it is listed here. Providers add fields all the time, and some of them multiply
the price, so one that we do not know makes a paid request unbounded, wherever in the request it stands.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from loopwarden.errors import UsageError


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Fields that would replace the conversation, lift the output cap or hide the usage.
_RESERVED = _words("""
    model models messages input prompt system instructions tools functions documents chat_template
    response_format max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict n n_cmpl
    best_of prediction stream stream_options background previous_response_id conversation context_management
    plugins web_search_options mcp_servers container modalities audio cache_control prompt_cache_options
""")
# Fields that add no tokens and no fee. A dot leads into an object.
_HARMLESS = _words("""
    temperature top_p top_k top_a min_p typical_p seed random_seed stop stop_sequences logit_bias logprobs
    top_logprobs frequency_penalty presence_penalty repetition_penalty repeat_penalty min_tokens keep_alive
    tool_choice parallel_tool_calls truncation include store verbosity text.verbosity cache_prompt
    user metadata safety_identifier session_id trace prompt_cache_key prompt_cache_retention provider
    server_timeout_minutes usage.include
    reasoning_effort reasoning_format include_reasoning enable_thinking thinking_budget think
    reasoning.effort reasoning.summary reasoning.generate_summary reasoning.max_tokens reasoning.enabled
    reasoning.exclude reasoning.context thinking.type thinking.budget_tokens thinking.display
    thinking.block_binding output_config.effort extra_body.google.thinking_config
    chat_template_kwargs.enable_thinking chat_template_kwargs.thinking chat_template_kwargs.reasoning_effort
""")
_HARMLESS_VALUES = (("reasoning.mode", "standard"), ("n", 1), ("modalities", ["text"]))
_GROUPS = {path[: dot.start()] for path in _HARMLESS for dot in re.finditer(r"\.", path)}
_TIERS = ("service_tier", "speed", "inference_geo")

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint", "prompt_cache_options")
_IN_A_MARK = ("type", "mode", "scope", "comparison_response_id", "prewarm")
# How long a cache entry lives, and for a long life, what its write costs as a multiple of the input rate.
_LIFETIMES = {"5m": None, "30m": None, "1h": Decimal(2), "12h": Decimal("2.5")}

_LISTS_OF_BLOCKS = ("messages", "input", "system", "tools")
# Fields of a message, a block or a tool that hold further blocks, whose fields are checked in turn.
_NESTED = _words("""
    content output source image_url tool_calls function custom tools tool definition output_config reasoning
""")
# Those that hold only text, or data of the user's or the model's, so that their size bounds their cost.
_PLAIN = _words("""
    type role name id status text refusal phase index title context description data url media_type detail
    file_id transformations citations annotations logprobs parsed parsed_output parsed_arguments
    thinking signature summary encrypted_content reasoning_content reasoning_details thinking_blocks
    extra_content provider_specific_fields prefix partial clear_at effort author recipient
    metadata reasoning_items created_by internal_chat_message_metadata_passthrough encrypted_function_args
    call_id tool_call_id tool_use_id tool_name toolset_name namespace caller is_error function_call
    input arguments action operation execution environment async stdout stderr outcome max_output_length
    parameters input_schema output_schema input_examples format strict defer_loading allowed_callers
    eager_input_streaming max_characters display_width_px display_height_px display_number enable_zoom
    display_width display_height configs tabs state_changes actions pending_safety_checks
    acknowledged_safety_checks
""")
_RUN_BY_THE_CLIENT = re.compile(
    r"(bash|text_editor|computer|memory|computer_toolset|browser_toolset)_\d+"
    r"|local_shell|shell|apply_patch|tool_search|computer|computer_use_preview"
)


@dataclass(frozen=True, slots=True)
class Terms:
    """What a request asks for, as far as that changes its price."""

    tiers: tuple[tuple[str, str], ...] = ()
    """Such as `("service_tier", "flex")`."""
    long_write: Decimal | None = None
    """If it asks for a long-lived cache, what a write costs as a multiple of the input rate."""
    unknown: tuple[str, ...] = ()
    """The fields that may, for all we know, cost more than a hold."""

    @classmethod
    def of(cls, request: Mapping[str, Any], counted: Collection[str] = ()) -> Terms:
        """`counted` names the fields whose tokens the caller's own bound covers, such as the messages."""
        reader = _Reader(counted)
        reader.fields(request)
        tiers = tuple((name, str(request[name])) for name in _TIERS if request.get(name))
        return cls(tiers, max(reader.long_writes, default=None), tuple(reader.unknown))


class _Reader:
    def __init__(self, counted: Collection[str]) -> None:
        self._counted = counted
        self.long_writes: set[Decimal] = set()
        self.unknown: dict[str, None] = {}

    def fields(self, fields: Mapping[str, Any], within: str = "") -> None:
        for name, value in fields.items():
            path = f"{within}{name}"
            if _unset(value) or path in _HARMLESS or path in _TIERS or (path, value) in _HARMLESS_VALUES:
                continue
            if path in CACHE_MARKS:
                self._mark(value, path)
            elif path == "context_management" and isinstance(value, dict):
                kinds = (str(edit.get("type")) for edit in value.get("edits") or ())
                # Any other edit calls the model again.
                self.unknown |= {f"{path} {kind}": None for kind in kinds if not kind.startswith("clear_")}
            elif path in self._counted:
                self._blocks(value if path in _LISTS_OF_BLOCKS else None, path)
            elif path in _GROUPS and isinstance(value, dict):
                self.fields(value, f"{path}.")
            else:
                self.unknown[path] = None

    def _blocks(self, blocks: Any, path: str) -> None:
        for block in blocks if isinstance(blocks, list) else [blocks]:
            if not isinstance(block, dict):
                continue
            if path.endswith("tools") and is_hosted(block):
                self.unknown[f"the hosted tool {block['type']}"] = None
                continue
            for name in sorted(block.keys() - _PLAIN):
                if name in _NESTED:
                    self._blocks(block[name], f"{path}.{name}")
                elif name in CACHE_MARKS:
                    self._mark(block[name], f"{path}.{name}")
                elif not _unset(block[name]):
                    self.unknown[f"{path}.{name}"] = None

    def _mark(self, mark: Any, path: str) -> None:
        for name, value in mark.items() if isinstance(mark, dict) else ():
            if name == "ttl" and str(value) in _LIFETIMES:
                self.long_writes.update(filter(None, [_LIFETIMES[value]]))
            elif name not in _IN_A_MARK and not _unset(value):
                self.unknown[f"{path}.{name}"] = None


def _unset(value: Any) -> bool:
    """An empty object can turn a feature on, so only null, false and an empty list count as not set."""
    return value is None or value is False or value == []


def is_hosted(tool: Mapping[str, Any]) -> bool:
    """Whether the provider runs this tool, at a fee and with results that no hold covers."""
    kind, environment = str(tool.get("type") or "custom"), tool.get("environment")
    if not _RUN_BY_THE_CLIENT.fullmatch(kind):
        return kind not in ("function", "custom", "namespace")
    runs_at = tool.get("execution") or (environment.get("type") if isinstance(environment, dict) else None)
    return runs_at not in ("client", "local") and bool(runs_at or kind == "tool_search")


def checked_extra(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a user adds to each of our own requests."""
    try:
        extra: dict[str, Any] = json.loads(json.dumps(dict(fields), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(f"extra must be a mapping of JSON values: {error}") from None
    if reserved := sorted(extra.keys() & _RESERVED):
        raise UsageError(f"extra cannot set {', '.join(reserved)}: the spend cap would no longer hold")
    return extra
