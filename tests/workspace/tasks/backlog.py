"""A model for the test server that works through a list by running one shell command for each task."""

import json
from collections import Counter

from tests.support.provider import Answer
from tests.workspace.tasks.lists import once

_RAN = "it-has-run"


class Backlog:
    """`commands` has one for each title. It goes by the request alone, so a kill cannot confuse it.

    Each of the `rivals` holds its answer back until all of them have begun, so that they conflict.
    """

    def __init__(self, commands, answers, rivals=(), **answer):
        self._commands, self._answers, self._rivals, self._answer = commands, answers, rivals, answer
        self.requests = Counter()

    async def __call__(self, seen):
        opening = json.dumps([turn.text for turn in seen.messages if turn.role == "user"])
        title = next(title for title in self._commands if title in opening.partition("That is your task")[0])
        self.requests[title] += 1
        if not any(_RAN in result for result in seen.results):
            tool = "Bash" if "Bash" in seen.tools else "shell"
            return Answer(
                calls=[(tool, {"command": f"{self._commands[title]}\necho {_RAN}"})], **self._answer
            )
        answer = Answer(self._answers.get(title, "Done."), **self._answer)
        rivals = self._rivals if title in self._rivals else ()
        return await once(lambda: all(self.requests[each] for each in rivals), answer)()


def append(file, line):
    """It can be run twice."""
    return f"grep -qxF '{line}' {file} 2>/dev/null || echo '{line}' >> {file}"
