import http.server
import itertools
import json
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loopwarden import Agent, tool
from loopwarden.integrations.otel import Tracing
from loopwarden.testing import ScriptedModel
from tests.support.processes import cli_json
from tests.support.provider import Answer, Provider

CALL = ("search", {"query": "private query"})


@tool
def search(query: str) -> str:
    return "private result"


def traced(**options):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return [Tracing(provider, **options)], exporter.get_finished_spans


def test_a_run_has_a_span_for_each_attempt_and_each_tool():
    tracing, spans = traced()
    with Provider([CALL, Answer(status=503), "done"]) as server:
        Agent(server.model(), [search], extensions=tracing, cooldown=0).run("go")
    *children, run = spans()
    assert [span.name for span in children] == ["chat test", "execute_tool search", "chat test", "chat test"]
    assert {span.parent.span_id for span in children} == {run.context.span_id}
    assert [span.status.is_ok for span in spans()] == [True, True, False, True, True]
    assert all(run.start_time <= span.start_time < span.end_time <= run.end_time for span in children)
    assert children[0].attributes["gen_ai.usage.input_tokens"] == server.requests[0].input_tokens
    costs = [span.attributes["loopwarden.cost"] for span in children if span.name == "chat test"]
    assert costs == [float(seen.cost) for seen in server.requests]
    assert run.attributes["loopwarden.cost"] == float(server.bill)
    states = [event.attributes["loopwarden.state"] for event in run.events if "transition" in event.name]
    assert (states[0], states[-1], states.count("cooldown")) == ("planning", "complete", 1)


@pytest.mark.parametrize("content", [False, True])
def test_guards_always_show_and_content_only_on_request(content):
    tracing, spans = traced(content=content)
    Agent(ScriptedModel(itertools.repeat(CALL)), [search], extensions=tracing).run("private goal")
    run, everything = spans()[-1], "".join(span.to_json() for span in spans())
    verdicts = [event.attributes["loopwarden.verdict"] for event in run.events if "guard" in event.name]
    assert (verdicts, run.attributes["error.type"]) == (["nudge", "nudge", "stop"], "stuck")
    assert {f"private {word}" in everything for word in ("goal", "query", "result")} == {content}
    if content:
        assert json.loads(spans()[0].attributes["gen_ai.output.messages"])[0]["parts"][0]["name"] == "search"


def test_a_sub_agent_is_in_the_same_trace_and_its_calls_count_once():
    tracing, spans = traced()
    helper = Agent(ScriptedModel(["found"]), name="helper", extensions=tracing)
    Agent(ScriptedModel([("helper", {"task": "look"}), "done"]), [helper], extensions=tracing).run("go")
    assert len({span.context.trace_id for span in spans()}) == 1
    assert [span.name for span in spans()].count("chat scripted") == 3


@pytest.mark.slow
def test_the_command_exports_to_the_collector_that_the_environment_names():
    names = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            names.extend(span.name for scope in sent.resource_spans[0].scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint, "OTEL_TRACES_EXPORTER": "otlp,console"}
        cli_json("run", "what is 2+2", "--otel", env=env)
        collector.shutdown()
    assert names == ["chat demo", "execute_tool calculate", "chat demo", "invoke_agent"]


def test_cache_writes_have_their_current_name_and_their_older_one():
    tracing, spans = traced()
    with Provider(["done"], cache=True) as server:
        Agent(server.model("messages"), [], extensions=tracing).run("go")
    written = [
        spans()[0].attributes[f"gen_ai.usage.cache_{name}.input_tokens"] for name in ("write", "creation")
    ]
    assert written == [server.input_tokens] * 2
