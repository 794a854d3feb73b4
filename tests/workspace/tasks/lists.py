"""Short ways to script a model for each task of a list, and to read what came of it."""

import asyncio
import inspect
from collections import defaultdict

from loopwarden import Agent, open_store
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace, list_tasks
from tests.workspace.jobs import git

RUN = "night"


class ByTask(ScriptedModel):
    """Each task's title leads to one script for all its turns. A line may be a coroutine function."""

    def __init__(self, scripts, price=None):
        super().__init__(iter(lambda: self._line, None), price=price)
        self._scripts = {title: iter(script) for title, script in scripts.items()}
        self.prompts, self.heard = defaultdict(list), defaultdict(str)

    async def complete(self, request):
        title = request.messages[0].text.partition("\n")[0]
        if not any(message.role == "assistant" for message in request.messages):
            self.prompts[title].append(request.messages[0].text)
        self.heard[title] = "\n".join(message.text for message in request.messages)
        line = next(self._scripts[title], None)
        self._line = await line() if inspect.iscoroutinefunction(line) else line
        assert self._line is not None, f"the script of {title} has run out"
        return await super().complete(request)


def todo(*titles):
    return "".join(f"- [ ] {title}\n" for title in titles)


def agent(folder, model, settings=None, **job):
    model = ByTask(model) if isinstance(model, dict) else model
    job = {"tasks": folder / "TODO.md"} | job
    return Agent(model, tools=[], extensions=[Workspace(folder, **job)], **{"cooldown": 0} | (settings or {}))


def run(*arguments, goal="", **job):
    return agent(*arguments, **job).run(goal, run_id=RUN)


def tasks(run_id=RUN):
    return {task.title: task for task in list_tasks(open_store(), run_id)}


def states(run_id=RUN):
    return {title: task.state for title, task in tasks(run_id).items()}


def subjects(folder, branch="night"):
    return git(folder, "log", "--reverse", "--format=%s", f"main..{branch}").splitlines()


def once(condition, reply):
    """A line of a script that waits, while the other tasks go on."""

    async def line():
        while not condition():
            await asyncio.sleep(0.02)
        return reply

    return line


def once_done(title, reply):
    return once(lambda: states()[title] == "done", reply)
