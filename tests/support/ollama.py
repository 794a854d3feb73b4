"""A stand-in for Ollama's window: what does not fit is dropped, and the reply does not say so.

As in Ollama 0.24, the oldest messages go first, and a last message that is too long by itself is cut.
"""

import json

from tests.support.provider import Answer, Provider, _send


class Ollama(Provider):
    """Its script is asked only for replies of more than one token, and `calls` has those requests."""

    def __init__(self, script, window):
        super().__init__(lambda seen: "x" if seen.cap == 1 else script(seen), price=(0, 0))
        self.window, self.loaded, self.lost_input = window, [], False

    @property
    def calls(self):
        return [seen for seen in self.requests if seen.cap != 1]

    async def _handle(self, path, headers, body, writer):
        if path == "/api/generate":
            self.loaded = [{"name": f"{json.loads(body)['model']}:latest", "context_length": self.window}]
            return await _send(writer, Answer(), {"done": True, "done_reason": "load"})
        if path == "/api/ps":
            other = {"name": "other:latest", "context_length": 10**6}
            return await _send(writer, Answer(), {"models": [other, *self.loaded]})
        return await super()._handle(path, headers, body, writer)

    def _read(self, wire, seen):
        sizes = super()._read(wire, seen)
        whole = seen.input_tokens
        oldest_gone = (whole - (size - sizes[0]) for size in sizes[:-1])
        seen.input_tokens = next((size for size in oldest_gone if size <= self.window), self.window)
        self.lost_input |= seen.cap != 1 and seen.input_tokens < whole
        return sizes
