import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model

from loopwarden.messages import ToolSpec
from loopwarden.models import HttpModel, Price
from loopwarden.models.pricing.token_bounds import message_size, request_size
from tests.models.asking import GOAL, ask, every_format
from tests.support.provider import KEY, Answer, Provider
from tests.support.provider_rules import output_schema


class ById(BaseModel):
    kind: Literal["id"]
    id: int


class ByName(BaseModel):
    kind: Literal["name"]
    name: str


class Grade(BaseModel):
    minimum: int = Field(ge=0, le=10)
    title: str | None = None
    of: list[ById | ByName]


class Tree(BaseModel):
    children: list["Tree"]


class Notes(BaseModel):
    notes: dict[str, str]


EITHER = TypeAdapter(ById | ByName).json_schema()
STRUCTURED = [
    "anthropic:claude-sonnet-5-5",
    "openai-responses:gpt-6.1-terra",
    "openai-chat:gpt-6.1-terra",
    "gemini:gemini-4-argon",
    "openrouter:anthropic/claude-sonnet-5.5",
]


def asked_for(schema, spec, **options):
    with Provider(["{}"], cache=True) as server:
        model = HttpModel(spec, base_url=server.url, api_key=KEY, price=Price(1, 2), **options)
        ask(model, tools=(), purpose="call", output_schema=schema)
    return server.requests[0]


@pytest.mark.parametrize("spec", STRUCTURED)
def test_a_schema_for_the_reply_is_sent_in_strict_form_within_the_bound_and_uncached(spec):
    schema = Grade.model_json_schema()
    seen, plain = asked_for(schema, spec), asked_for(None, spec)
    sent = output_schema(seen.body)
    assert sent["required"] == ["minimum", "title", "of"]
    assert [kind["required"] for kind in sent["properties"]["of"]["items"]["anyOf"]] == [
        ["kind", "id"],
        ["kind", "name"],
    ]
    assert (
        plain.input_tokens < seen.input_tokens <= request_size("Be brief.", (), schema) + message_size(GOAL)
    )
    assert "cache_control" not in json.dumps(seen.body)
    assert schema == Grade.model_json_schema()


def test_a_schema_and_an_effort_share_anthropics_output_config():
    seen = asked_for(ById.model_json_schema(), STRUCTURED[0], thinking="low")
    assert seen.body["output_config"].keys() == {"effort", "format"}


@pytest.mark.parametrize(
    "kind",
    [
        *(Tree, Notes, list[int], ById | ByName, dict),
        create_model("Wide", **{f"n{n}": (int | None, None) for n in range(17)}),
        create_model("Made", items=(list[int], Field(default_factory=list))),
    ],
)
def test_a_schema_that_might_be_refused_is_not_sent(kind):
    assert output_schema(asked_for(TypeAdapter(kind).json_schema(), STRUCTURED[0]).body) is None


@pytest.mark.parametrize("spec", ["anthropic:claude-opus-4-1", "deepseek:deepseek-v4-pro", "openai:gpt-4"])
def test_no_schema_is_sent_to_a_model_that_is_known_to_take_none(spec):
    assert output_schema(asked_for(ById.model_json_schema(), spec).body) is None


@pytest.mark.parametrize(
    "spec",
    ["anthropic:claude-sonnet-5-6", "openai:gpt-7", "gemini:gemini-5", "compatible:mine", "ollama:qwen3"],
)
def test_a_model_that_we_do_not_know_is_sent_the_schema(spec):
    assert output_schema(asked_for(ById.model_json_schema(), spec).body)["required"] == ["kind", "id"]


def test_a_server_that_refuses_a_schema_is_asked_without_one_from_then_on():
    def script(seen):
        refusal = Answer(status=400, body={"error": {"message": "This response_format type is unavailable"}})
        return refusal if output_schema(seen.body) else "{}"

    with Provider(script) as server:
        model = server.model()
        replies = [ask(model, output_schema=ById.model_json_schema()) for _ in range(2)]
    assert [seen.status for seen in server.requests] == [400, 200, 200]
    assert sum(reply.cost for reply in replies) == server.bill


@every_format
@pytest.mark.parametrize(
    ("schema", "required"),
    [
        (EITHER, ["kind"]),
        ({"$defs": EITHER["$defs"], "oneOf": EITHER["anyOf"]}, ["kind"]),
        ({"$defs": EITHER["$defs"], "allOf": EITHER["anyOf"]}, ["id", "kind", "name"]),
        (
            {
                "$defs": EITHER["$defs"] | {"A": {"anyOf": [{"$ref": "#"}, *EITHER["anyOf"]]}},
                "$ref": "#/$defs/A",
            },
            [],
        ),
    ],
)
def test_a_tools_branches_are_sent_as_one_object(format, schema, required):
    find = ToolSpec("find", "Find one.", schema)
    with Provider(["ok"]) as server:
        reply = ask(server.model(format), tools=[find])
    [tool] = server.requests[0].body["tools"]
    sent = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert (sent["type"], set(sent["properties"]), sent["required"]) == (
        "object",
        {"kind", "id", "name"},
        required,
    )
    assert [kind["const"] for kind in sent["properties"]["kind"]["anyOf"]] == ["id", "name"]
    assert reply.usage.input <= request_size("Be brief.", [find]) + message_size(GOAL)
