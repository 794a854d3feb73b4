"""JSON Schemas cut down to what providers accept. The caller validates against the original.

Providers refuse a tool whose schema has `anyOf`, `oneOf` or `allOf` at its root. Structured output takes no
limits on values, no recursion, no free-form object and no optional property without a default.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

Schema = dict[str, Any]

_COMBINERS = ("allOf", "anyOf", "oneOf")
_KEPT = {"type", "description", "enum", "const"}
# Notes, and limits on a value that some provider refuses. Leaving them out only allows more.
_LEFT_OUT = {
    *("title", "default", "examples", "deprecated", "discriminator", "$defs", "$schema", "format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems"),
}
# Within the limits of both Anthropic and OpenAI.
_MOST = {"unions": 16, "properties": 100, "choices": 250}
_DEEPEST = 5


def flattened(schema: Schema) -> Schema:
    """A tool's schema as one object, since providers refuse `anyOf` and its kin at the root."""
    if not schema.keys() & {*_COMBINERS, "$ref"}:
        return schema
    options, required = _gather(schema, schema, set())
    flat = {
        key: value
        for key, value in schema.items()
        if key not in (*_COMBINERS, "$ref", "discriminator", "additionalProperties")
    }
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in options.items()}
    return flat | {"type": "object", "properties": properties, "required": sorted(required & {*options})}


def _gather(node: Any, root: Schema, followed: set[str]) -> tuple[dict[str, list[Any]], set[str]]:
    """The schemas that each property has in any branch, and the properties that every branch requires."""
    if not isinstance(node, dict):
        return {}, set()
    options = {name: [each] for name, each in (node.get("properties") or {}).items()}
    required = set(node.get("required") or ())
    groups = [node.get("anyOf"), node.get("oneOf"), *([each] for each in node.get("allOf") or ())]
    if (ref := node.get("$ref")) and ref not in followed:
        followed.add(ref)
        groups.append([_target(ref, root)])
    for group in filter(None, groups):
        branches = [_gather(branch, root, followed) for branch in group]
        required |= set.intersection(*(names for _, names in branches))
        for theirs, _ in branches:
            for name, schemas in theirs.items():
                known = options.setdefault(name, [])
                known += [each for each in schemas if each not in known]
    return options, required


def _target(ref: str, root: Schema) -> Any:
    node: Any = root
    for key in ref.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node if ref.startswith("#") else None


class _Unsupported(Exception):
    pass


def strict(schema: Schema) -> Schema | None:
    """A reply's schema in the form that structured output takes everywhere, or None if it has none."""
    try:
        closed = _closed(schema, schema, Counter(), 0, ())
    except _Unsupported:
        return None
    return closed if closed.get("type") == "object" else None


def _closed(given: Any, root: Schema, used: Counter[str], depth: int, refs: tuple[str, ...]) -> Schema:
    if not isinstance(given, dict) or depth > _DEEPEST or any(used[kind] > _MOST[kind] for kind in _MOST):
        raise _Unsupported
    node: Schema = {key: value for key, value in given.items() if key not in _LEFT_OUT}
    if ref := node.pop("$ref", None):
        if ref in refs or node.keys() - {"description"}:
            raise _Unsupported
        return _closed(_target(ref, root), root, used, depth, (*refs, ref)) | node
    if branches := node.pop("anyOf", None) or node.pop("oneOf", None):
        if node.keys() - {"description"}:
            raise _Unsupported
        used["unions"] += 1
        return node | {"anyOf": [_closed(branch, root, used, depth, refs) for branch in branches]}
    inner: Schema = {}
    if node.get("type") == "array":
        inner = {"items": _closed(node.pop("items", None), root, used, depth + 1, refs)}
    elif node.get("type") == "object":
        properties, required = node.pop("properties", None), node.pop("required", ())
        if not properties or node.pop("additionalProperties", False) is not False:
            raise _Unsupported
        used["properties"] += len(properties)
        closed = {name: _closed(each, root, used, depth + 1, refs) for name, each in properties.items()}
        # Every property must be required, which is harmless only where the model can write the default.
        if any(name not in required and "default" not in each for name, each in properties.items()):
            raise _Unsupported
        inner = {"properties": closed, "required": list(closed), "additionalProperties": False}
    used["choices"] += len(node.get("enum", ()))
    if node.keys() - _KEPT or not isinstance(node.get("type"), str) or used["choices"] > _MOST["choices"]:
        raise _Unsupported
    return node | inner
