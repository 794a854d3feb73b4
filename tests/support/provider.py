"""A real model server on loopback that speaks three wire formats and keeps its own bill.

    with Provider([("search", {"query": "x"}), Answer(status=503), "done"], price=(3, 15)) as server:
        Agent(server.model("messages", stream=True), ...)    # or the CLI, with *server.flags("chat")
        server.bill          # Decimal dollars, by the server's own count
        server.requests      # every `Seen` request, refused ones too

The script is an iterable of replies, or a function (plain or async) from a `Seen` to a reply. A reply is an
`Answer` or short for one: text, one `(tool, arguments)` call, or a list of calls. The function runs on the
server's event loop, so it must not block: use `Answer(latency=...)`.

Like a hosted provider, it refuses with 400 a call without its result, a result without its call and a
repeated id, signed thinking from under another system text, tools or history, and what `provider_rules`
lists. So it does when the script has run out. An exception in the script is raised on leaving the `with`
block. It shares no code with loopwarden, so its bill is an independent judge.

As a process: `python -m tests.support.provider [--price 3,15] [--latency S] [--steps N --tool NAME]` prints
its URL, and `GET /bill` gives the totals.
"""

import argparse
import asyncio
import inspect
import json
import math
import re
import socket
import struct
import threading
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate
from typing import Any

from tests.support import provider_rules
from tests.support.images import images_in
from tests.support.provider_formats import FORMATS, Invalid, Output, Turn

SPECS = {"chat": "compatible:test", "responses": "openai-responses:test", "messages": "anthropic:claude-test"}
KEY = "sk-test-0123456789"
KEYS = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
"""The environment that a process needs, to call the server in every format."""

# Words go four letters to a token. Digits, most hex, punctuation and all else cost a token a byte.
_TOKEN = re.compile(rb" ?[g-zG-Z][a-zA-Z]{0,3}| ?[a-fA-F][g-z][a-z]{0,2}|.", re.DOTALL)
_TOOL_PREAMBLE = 340
_SCHEMA_PREAMBLE = 200


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: Any = ()
    """Each is `(name, arguments)` or `(name, arguments, id)`. Arguments in a string are sent as they are."""
    output_tokens: int | None = None
    """The output to bill, in place of the server's count. Past the request's cap, the reply is truncated."""
    thinking: int = 0
    """Tokens of reasoning, which come first. More than the cap thinks the whole reply away."""
    latency: float = 0
    status: int = 200
    """Any other is an error. Only a proxy's is billed: a 504, or a 500 or 502 whose `body` is text."""
    body: Any = None
    """JSON, text or bytes to send in place of the reply or the error. A list of dicts is sent as events."""
    headers: dict = field(default_factory=dict)
    cut: bool = False
    """Bill in full, and drop the connection halfway through the reply."""
    drip: float = 0
    """Seconds of keep-alive bytes before the reply."""
    usage: Any = True
    """False leaves the usage out, and a dict is sent in its place."""
    ignore_cap: bool = False


@dataclass
class Seen:
    """One request, the same in every format."""

    number: int
    """How many requests came before it."""
    format: str
    headers: dict
    body: dict
    system: str = ""
    messages: list[Turn] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    cap: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = Decimal(0)
    status: int | None = None

    @property
    def results(self):
        """The text of each tool result so far."""
        return [turn.text for turn in self.messages if turn.role == "tool"]


@lru_cache(maxsize=4096)
def tokens(text):
    """The server's count for a text."""
    return len(_TOKEN.findall(text.encode("utf-8", "surrogatepass")))


class Provider:
    """`price` is dollars per million tokens in and out. A request that with its cap passes `window` tokens
    is refused as too long. With `cache`, marked prompts are written at 1.25 and read at 0.1 times
    the input rate. With `record=False`, `requests` stays empty, for long runs."""

    def __init__(self, script, *, price=(1, 2), window=None, cache=False, record=True):
        replies = None if callable(script) else iter(script)
        ended = Answer(status=400, body={"error": {"message": "the test server's script has run out"}})
        self._script = script if replies is None else lambda _: next(replies, ended)
        self.price = tuple(Decimal(str(rate)) for rate in price)
        self._window, self._cache, self._record = window, set() if cache else None, record
        self.requests, self.look_ups = [], []
        self.bill = Decimal(0)
        self.count = self.input_tokens = self.output_tokens = self.connections = 0
        self._errors = []

    def model(self, format="chat", **options):
        """An HttpModel that calls this server at its price."""
        from loopwarden.models import HttpModel, Price

        defaults = {"base_url": self.url, "price": Price(*self.price), "api_key": KEY}
        return HttpModel(SPECS[format], **defaults | options)

    def flags(self, format="chat"):
        """The same, as command-line flags. All but "chat" need `KEYS` in the environment."""
        return ["--model", SPECS[format], "--base-url", self.url, "--price", "{:f},{:f}".format(*self.price)]

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        ready = threading.Event()

        async def serve():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            server = await asyncio.start_server(self._connection, sock=listener, backlog=4096)
            ready.set()
            await self._stop.wait()
            server.close()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._errors:
            raise self._errors[0]

    async def _connection(self, reader, writer):
        self.connections += 1
        try:
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {
                    name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)
                }
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._handle(start.split()[1].partition("?")[0], headers, body, writer)
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            writer.close()

    async def _handle(self, path, headers, body, writer):
        if path.endswith("/bill"):
            return await _send(writer, Answer(), {"bill": str(self.bill), "requests": self.count})
        if path == "/v1/embeddings":
            return await _send(
                writer, Answer(), self._embed(Seen(self.count, "embeddings", headers, json.loads(body)))
            )
        if path.startswith("/v1/models") or path.endswith(("/count_tokens", "/input_tokens")):
            self.look_ups.append((path, headers, json.loads(body or "null")))
            free = {"input_tokens": len(body)} if body else {"object": "list", "data": [{"id": "test"}]}
            return await _send(writer, Answer(), free)
        name = next((name for name, wire in FORMATS.items() if path == f"/v1{wire.path}"), None)
        if name is None:
            return await _send(writer, Answer(status=404), {"error": {"message": "no such path"}})
        wire, seen = FORMATS[name], Seen(self.count, name, headers, json.loads(body))
        self.count += 1
        if self._record:
            self.requests.append(seen)
        try:
            sizes = self._read(wire, seen)
            reply = self._script(seen)
            answer = _answer(await reply if inspect.isawaitable(reply) else reply)
        except Invalid as error:
            answer = Answer(status=400, body=wire.error(400, str(error)))
        seen.status = answer.status
        payload = wire.error(answer.status, f"scripted error {answer.status}")
        if answer.status in (200, 504) or (answer.status in (500, 502) and isinstance(answer.body, str)):
            output = _generate(answer, seen)
            output.output *= seen.body.get("n") or 1
            self._charge(seen, output, sizes)
            if answer.status == 200:
                payload = (wire.events if seen.body.get("stream") else wire.reply)(output, seen.body)
        await asyncio.sleep(answer.latency)
        return await _send(writer, answer, payload if answer.body is None else answer.body)

    def _embed(self, seen):
        given = seen.body["input"]
        inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        seen.input_tokens = sum(tokens(each) if isinstance(each, str) else len(each) for each in inputs)
        self.requests.append(seen)
        self.count += 1
        self.bill += seen.input_tokens * self.price[0] / 1_000_000
        data = [{"index": at, "embedding": [len(each), 0.5]} for at, each in enumerate(inputs)]
        return {"data": data, "usage": dict.fromkeys(["prompt_tokens", "total_tokens"], seen.input_tokens)}

    def _read(self, wire, seen):
        """Fill in `seen`, and return the tokens of each prefix of its prompt."""
        seen.system, seen.messages, seen.tools, seen.cap = wire.parse(seen.body)
        _check_pairs(seen.messages)
        provider_rules.check(seen.format, seen.body)
        tools = _TOOL_PREAMBLE + tokens(json.dumps(seen.body.get("tools"))) if seen.tools else 0
        schema = provider_rules.output_schema(seen.body)
        frame = (
            8 + tokens(seen.system) + tools + (_SCHEMA_PREAMBLE + tokens(json.dumps(schema)) if schema else 0)
        )
        sizes = list(accumulate(map(_turn_tokens, seen.messages), initial=frame))
        sizes[-1] += sum(_image_tokens(seen.body["model"], image) for image in images_in(seen.body))
        seen.input_tokens = sizes[-1]
        if self._window and seen.input_tokens + (seen.cap or 0) > self._window:
            raise Invalid(
                wire.overflow.format(tokens=seen.input_tokens + (seen.cap or 0), window=self._window)
            )
        return sizes

    def _charge(self, seen, output, sizes):
        weighted = Decimal(seen.input_tokens)
        if self._cache is not None and '"cache_control"' in json.dumps(seen.body):
            start = hash((seen.system, *seen.tools))
            prefixes = list(accumulate(seen.messages, lambda a, turn: hash((a, repr(turn))), initial=start))
            output.read = max(
                (n for p, n in zip(prefixes, sizes, strict=True) if p in self._cache), default=0
            )
            output.written = seen.input_tokens - output.read
            self._cache.add(prefixes[-1])
            weighted = output.read * Decimal("0.1") + output.written * Decimal("1.25")
        seen.output_tokens = output.output
        seen.cost = (weighted * self.price[0] + output.output * self.price[1]) / 1_000_000
        self.bill += seen.cost
        self.input_tokens += seen.input_tokens
        self.output_tokens += seen.output_tokens


def _answer(reply):
    if isinstance(reply, Answer):
        return reply
    return (
        Answer(reply)
        if isinstance(reply, str)
        else Answer(calls=[reply] if isinstance(reply, tuple) else reply)
    )


def _turn_tokens(turn):
    calls = sum(8 + tokens(f"{id} {name} {json.dumps(arguments)}") for id, name, arguments in turn.calls)
    return 5 + tokens(turn.text) + tokens(turn.call_id) + tokens(turn.reasoning) + calls


def _image_tokens(model, png):
    """The dearest for Claude and for gpt-4o-mini. Other models take a token for 16 by 16 pixels."""
    width, height = struct.unpack(">II", png[16:24])
    if "claude" in model or model == "gpt-4o-mini":
        return 4784 if "claude" in model else 48_169
    return min(48_169, max(6404, math.ceil(height / 16) * (math.ceil(width / 16) + 1)))


def _check_pairs(turns):
    used, waiting = set(), set()
    for turn in turns:
        if turn.role == "tool":
            if turn.call_id not in waiting:
                raise Invalid(f"the tool result {turn.call_id!r} answers no call in the message before it")
            waiting.remove(turn.call_id)
        elif waiting:
            break
        elif turn.role == "assistant" and not (turn.text or turn.calls):
            raise Invalid("an assistant message has neither text nor calls")
        for id, _, _ in turn.calls:
            if not id or id in used:
                raise Invalid(f"the call id {id!r} is empty or used twice")
            used.add(id)
            waiting.add(id)
    if waiting or not turns:
        raise Invalid(f"calls without results: {sorted(waiting)}" if turns else "there are no messages")


def _generate(answer, seen):
    calls = [
        (
            id[0] if id else f"call_{seen.number}_{n}",
            name,
            args if isinstance(args, str) else json.dumps(args),
        )
        for n, (name, args, *id) in enumerate(answer.calls)
    ]
    visible = tokens(answer.text) + sum(4 + tokens(name + arguments) for _, name, arguments in calls)
    wanted = max(answer.thinking + 1, answer.output_tokens or answer.thinking + visible)
    cap = wanted if answer.ignore_cap or seen.cap is None else min(wanted, seen.cap)
    thinking, text = min(answer.thinking, cap), answer.text
    if cap < wanted:
        room = cap - thinking
        text = b"".join(_TOKEN.findall(text.encode())[:room]).decode(errors="ignore")
        calls = [(id, name, args[: len(args) // 2]) for id, name, args in calls[:1] if room > tokens(text)]
    return Output(seen.number, text, calls, thinking, cap < wanted, seen.input_tokens, cap, answer.usage)


async def _send(writer, answer, payload):
    streamed = isinstance(payload, list) and answer.status == 200
    if streamed:
        parts = [_event(event) for event in payload]
    else:
        data = payload if isinstance(payload, bytes | str) else json.dumps(payload)
        parts = [data.encode() if isinstance(data, str) else data]
    headers = {"content-type": "text/event-stream" if streamed else "application/json"} | answer.headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"HTTP/1.1 {answer.status} Scripted\r\n{lines}transfer-encoding: chunked\r\n\r\n".encode())
    until = asyncio.get_running_loop().time() + answer.drip
    while asyncio.get_running_loop().time() < until:
        writer.write(_chunk(b": keep-alive\n\n" if streamed else b"\n"))
        await writer.drain()
        await asyncio.sleep(0.02)
    data = b"".join(map(_chunk, filter(None, parts)))
    writer.write(data[: len(data) // 2] if answer.cut else data + _chunk(b""))
    await writer.drain()
    if answer.cut:
        raise ConnectionAbortedError


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def main():
    parser = argparse.ArgumentParser(description="Ask for a tool a number of times in each run, then answer.")
    parser.add_argument("--price", default="1,2")
    parser.add_argument("--latency", type=float, default=0)
    parser.add_argument("--steps", type=int, default=0, help="tool calls before the answer")
    parser.add_argument("--tool", default="work", help="called with n=0, 1, 2 and so on")
    options = parser.parse_args()

    def script(seen):
        done = len(seen.results)
        calls = [(options.tool, {"n": done})] if done < options.steps else []
        return Answer("" if calls else "done", calls, latency=options.latency)

    with Provider(script, price=options.price.split(","), record=False) as server:
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
