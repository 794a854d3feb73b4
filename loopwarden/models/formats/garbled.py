"""Replies that are no answer: a sentence said over and over, or a tool call written out as text."""

from __future__ import annotations

import re
from collections.abc import Collection

_REPEATS = 128  # more than anyone asks for, as in "write it a hundred times"
_SPAN = 16_000  # a long passage needs only to fill this many characters
_LONGEST_PASSAGE = 2_000
_STRIDE, _PROBE = 256, 64
_FENCE = "\n```"

_MARKUP = re.compile(
    r"""
      <(?:\w+:)?(?:tool_calls?|function_calls?|tool_use|toolcall)> \s* (?= [{<\[] | [\w.-]+ \s* [<({\n] )
    | <function=[\w.-]+> | <invoke\ name=                      # Qwen Coder, Llama; MiniMax
    | \[TOOL_CALLS\] | <\|python_tag\|>                        # Mistral; Llama
    | <[|\uff5c]+ (?:DSML|tool.calls?.(?:section.)?(?:begin|start))   # DeepSeek, Kimi, LFM
    | <\|tool_call\|?>                                         # Granite, Gemma
    | <\|channel\|> \w+ \s to=                                 # gpt-oss
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BARE_CALL = re.compile(
    r'(?:```\w*\s*)?(?:\[\s*)?\{\s*(?:"type":\s*"function",\s*)?'
    r'"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":'
)


class Repetition:
    """Watches a text as it grows. Data and fenced code may repeat as they like; only prose may not."""

    def __init__(self) -> None:
        self._tail = "\n"
        self._unread = ""
        self._fenced = False

    def feed(self, piece: str) -> bool:
        """Take the next piece, and say whether the text has fallen into a loop."""
        text = self._unread + piece
        whole = len(text) - len(text) % _STRIDE
        self._unread = text[whole:]
        return any(self._loops(text[start : start + _STRIDE]) for start in range(0, whole, _STRIDE))

    def _loops(self, stride: str) -> bool:
        self._fenced ^= (self._tail[1 - len(_FENCE) :] + stride).count(_FENCE) % 2 == 1
        tail = self._tail = self._tail[-_SPAN:] + stride
        earlier = tail.rfind(tail[-_PROBE:], -_LONGEST_PASSAGE - _PROBE, -1)
        if self._fenced or earlier < 0:
            return False
        passage = tail[earlier + _PROBE :]
        return tail.endswith(passage * min(_REPEATS, _SPAN // len(passage))) and _is_prose(passage)


def _is_prose(passage: str) -> bool:
    wordy = sum(char.isalpha() or char.isspace() for char in passage) >= 0.8 * len(passage)
    # The passage may start anywhere in the sentence, so its end is looked for in two of them.
    return wordy and len(passage) >= 8 and bool(re.search(r"\w[.!?…]+\s|[。\uff01\uff1f]", passage * 2))


def leaks_call(text: str, tools: Collection[str]) -> bool:
    """Whether the text tries to call a tool. One that quotes a call, as code or in mid-sentence, does not."""
    text = text.strip()
    closed = text.endswith((">", "}", "]", ")"))
    if bare := _BARE_CALL.match(text):
        return bare[1] in tools and (closed or text.endswith("```"))
    read, quoted = 0, False
    for markup in _MARKUP.finditer(text):
        start = markup.start()
        quoted ^= len(re.findall("`+", text[read:start])) % 2 == 1
        read = start
        named = any(word in tools for word in re.findall(r"[\w-]+", text[start : start + 200]))
        if not quoted and (named or closed if start == 0 else named and closed):
            return True
    return False
