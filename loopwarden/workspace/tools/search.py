"""Finding lines in files, with RE2, whose time is linear whatever the pattern."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from loopwarden.text import brief, encodable, printable
from loopwarden.tools import ToolError

_LONGEST_QUERY = 2000
_LONGEST_LINE = 200


class Query:
    def __init__(self, query: str, *, regex: bool) -> None:
        import re2

        if not 0 < len(query) <= _LONGEST_QUERY:
            raise ToolError(f"a query has 1 to {_LONGEST_QUERY:,} characters", "invalid_arguments")
        options = re2.Options()
        options.literal, options.case_sensitive, options.log_errors = not regex, not query.islower(), False
        options.never_capture, options.max_mem = True, 2**20
        try:
            self._pattern = re2.compile(encodable(query), options)
        except re2.error as error:
            why = brief(error.args[0].decode(errors="replace"), 200)
            advice = "the syntax is RE2's, with no look-around or back-references"
            raise ToolError(f"bad regular expression ({why}); {advice}", "invalid_arguments") from None
        self._literal = not regex

    def matches(self, lines: Sequence[str]) -> Iterator[tuple[int, int]]:
        """The index of each line that matches, and the column at which it does."""
        if self._literal and not self._pattern.search("\n".join(lines)):
            return
        for index, line in enumerate(lines):
            if match := self._pattern.search(line):
                yield index, match.start()


def excerpt(name: str, lines: Sequence[str], columns: dict[int, int], context: int) -> Iterator[str]:
    """The matches as grep prints them: `name:N:` before a match, `name-N-` before a line around one."""
    around = {at for index in columns for at in range(index - context, index + context + 1)}
    for index in sorted(at for at in around if 0 <= at < len(lines)):
        if context and (index == 0 or index - 1 not in around):
            yield "--"
        start = max(0, columns.get(index, 0) - _LONGEST_LINE // 2)
        rest, mark = lines[index][start:], ":" if index in columns else "-"
        indented = printable(rest[:_LONGEST_LINE]) + ("…" if len(rest) > _LONGEST_LINE else "")
        yield f"{name}{mark}{index + 1}{mark} {indented if context else brief(rest, _LONGEST_LINE)}"
