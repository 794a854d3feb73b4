"""The time that the gateway adds to a streamed request of 100 KB, and its memory with 50 calls in flight.

Beside it is `Controller.http_client`, which is the same relay in the caller's own process.

To measure LiteLLM's proxy beside it, install `litellm[proxy]` in an environment of its own, and give
`--litellm` the path of its `litellm` command. Memory and CPU are read from /proc, so this needs Linux.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.common import machine, result_text
from loopwarden import Controller
from loopwarden.gateway import Gateway
from loopwarden.settings import Settings

WARM_UP, REQUESTS, IN_FLIGHT = 10, 100, 50
MODELS = {"messages": "claude-sonnet-4-5", "chat": "gpt-4.1"}
PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions"}
SHORT, LONG, SLOW = 5, 200, 20
"""Words in a reply, which a request asks for by its output cap. The slow reply takes five seconds."""

_numbers = itertools.count()


class Target(NamedTuple):
    address: str
    key: str
    pid: int
    http: Any = None
    """Its own client, if it has one."""


def request(format: str, words: int) -> bytes:
    """As a coding agent's: instructions, 20 tools and 30 results, of which the last is new each time."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"name": f"tool_{n}", "description": result_text(n) * 5} for n in range(20)]
    messages = [{"role": "user", "content": "Make the tests pass"}]
    for n in [*range(29), 100 + next(_numbers)]:
        id, arguments, text = f"call_{n:020}", {"path": f"file_{n}.py"}, result_text(n) * 10
        if format == "messages":
            use = {"type": "tool_use", "id": id, "name": "tool_0", "input": arguments}
            result = {"type": "tool_result", "tool_use_id": id, "content": text}
            messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        else:
            function = {"name": "tool_0", "arguments": json.dumps(arguments)}
            calls = [{"id": id, "type": "function", "function": function}]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": id, "content": text})
    body, system = {"model": MODELS[format], "stream": True, "max_tokens": 4000 + words}, result_text(0) * 55
    if format == "messages":
        body |= {"system": system, "tools": [tool | {"input_schema": schema} for tool in tools]}
    else:
        body["tools"] = [{"type": "function", "function": tool | {"parameters": schema}} for tool in tools]
        messages.insert(0, {"role": "system", "content": system})
    return json.dumps(body | {"messages": messages}).encode()


def serve_upstream():
    from tests.support import provider_formats
    from tests.support.provider import Answer, Provider

    def script(seen):
        words = seen.cap - 4000
        return Answer("".join(f" word{n}" for n in range(words)), latency=5 * (words == SLOW))

    provider_formats._pieces = lambda text: re.findall(r" \w+", text)  # an event for each word
    with Provider(script, record=False) as server:
        print(server.url.removesuffix("/v1"), "none", flush=True)
        sys.stdin.read()


def serve_gateway(upstream: str):
    """With a journal on disk, a dollar cap, listed prices and the stuck detector, as in a real run."""
    with tempfile.TemporaryDirectory() as home:
        controller = Controller(10_000, home=home)
        gateway = Gateway(controller, Settings(base_url=upstream))

        @controller.on_enter_execute
        async def execute(ctx):
            async with gateway.serve(ctx) as served:
                print(served.address, served.key, flush=True)
                await served.until(asyncio.to_thread(sys.stdin.read))

        controller.on_enter_evaluate(lambda: True)
        result = controller.run()
        assert result.stop_reason == "completed" and result.cost and not result.cost_uncertain, result


@contextlib.contextmanager
def own_server(*arguments):
    command = [sys.executable, "-m", "benchmarks.gateway", "--serve", *arguments]
    pipe, environment = subprocess.PIPE, {"PATH": os.environ["PATH"]}  # and so no real key
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield Target(*process.stdout.readline().split(), process.pid)
    assert process.returncode == 0


@contextlib.contextmanager
def litellm(command: str, upstream: str):
    """With no database, and so with no budgets to keep or spend to store."""
    routes = {"messages": ("anthropic", upstream), "chat": ("openai", f"{upstream}/v1")}
    models = [
        {
            "model_name": MODELS[format],
            "litellm_params": {"model": f"{provider}/{MODELS[format]}", "api_base": base, "api_key": "none"},
        }
        for format, (provider, base) in routes.items()
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    key, address = "sk-benchmark-0123456789abcdef", f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as home:
        config = Path(home, "config.yaml")
        config.write_text(json.dumps({"model_list": models, "general_settings": {"master_key": key}}))
        flags = ["--config", config, "--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"]
        environment = {"HOME": home, "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        environment["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
        with subprocess.Popen(
            [command, *flags], cwd=home, env=environment, stdout=subprocess.DEVNULL
        ) as proxy:
            try:
                while not _listens(port):
                    assert proxy.poll() is None, "LiteLLM did not start"
                    time.sleep(0.5)
                yield Target(address, key, proxy.pid)
            finally:
                proxy.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def timed(http: httpx.Client, target: Target, format: str, body: bytes, words: int) -> float:
    """Milliseconds to the last byte of the reply."""
    headers = {"authorization": f"Bearer {target.key}", "content-type": "application/json"}
    headers["x-session-id"] = format
    start = time.perf_counter()
    response = (target.http or http).post(target.address + PATHS[format], content=body, headers=headers)
    took = time.perf_counter() - start
    assert response.is_success and response.text.count(" word") == words, response.text
    return took * 1000


def cpu_ms(target: Target) -> float:
    fields = Path(f"/proc/{target.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


def peak_mb(target: Target) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{target.pid}/status").read_text())[1]) * 1024 / 1e6


def compare(http: httpx.Client, targets: dict[str, Target], format: str, words: int) -> None:
    times = {name: [] for name in targets}
    for number in range(WARM_UP + REQUESTS):
        if number == WARM_UP:
            before = {name: cpu_ms(target) for name, target in targets.items()}
        body = request(format, words)
        for name, target in targets.items():  # in turn, so that a change in the machine's speed hits all
            times[name].append(timed(http, target, format, body, words))
            time.sleep(0.02)  # for what a proxy does after the reply, which must not slow the next target
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
    direct = medians.pop("direct")
    print(f"{format}, {len(body):,} bytes, a reply of {words} words: {direct:.1f} ms direct")
    for name, median in medians.items():
        cpu = (cpu_ms(targets[name]) - before[name]) / REQUESTS
        in_a_process = "" if targets[name].http else f", and takes {cpu:.1f} ms of CPU"
        print(f"  {name:12} adds {median - direct:.1f} ms{in_a_process}")


def crowd(http: httpx.Client, target: Target) -> None:
    bodies = [request("messages", SLOW) for _ in range(IN_FLIGHT)]
    start = time.perf_counter()
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(lambda body: timed(http, target, "messages", body, SLOW), bodies))
    assert time.perf_counter() - start < 10, "the calls were not all in flight at once"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", metavar="COMMAND")
    parser.add_argument("--serve", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve is not None:
        return serve_gateway(*options.serve) if options.serve else serve_upstream()
    print(machine())
    with contextlib.ExitStack() as stack:
        direct = stack.enter_context(own_server())
        proxies = {"loopwarden": stack.enter_context(own_server(direct.address))}
        if options.litellm:
            proxies["LiteLLM"] = stack.enter_context(
                litellm(os.path.abspath(options.litellm), direct.address)
            )
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=120))
        controller = Controller(10_000, home=stack.enter_context(tempfile.TemporaryDirectory()), max_steps=1)
        targets = {"direct": direct, "http_client": direct._replace(http=controller.http_client())} | proxies
        for format, words in itertools.product(MODELS, (SHORT, LONG)):
            controller.on_enter_execute(partial(compare, http, targets, format, words))
        result = controller.run()
        assert result.stop_reason == "max_steps" and result.cost and not result.cost_uncertain, result
        for name, target in proxies.items():
            crowd(http, target)
            print(f"{name}: peak memory {peak_mb(target):.0f} MB, with {IN_FLIGHT} calls in flight")
    return None


if __name__ == "__main__":
    main()
