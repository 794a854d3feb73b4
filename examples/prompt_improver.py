"""Improves a prompt until it gets every example right. The model is scripted, so it needs no key."""

import itertools

from loopwarden import Controller, State
from loopwarden.optimise import Optimiser
from loopwarden.testing import ScriptedModel

SUMS = [(f"{number} times 12?", str(number * 12)) for number in range(18)]


def bind(controller, model):
    def score(ctx, prompt, example):
        question, answer = example
        reply = ctx.call(model, question, system=prompt)
        return reply == answer, f"It replied {reply!r}."

    def rewrite(ctx):
        return ctx.call(model, f"{job.prompt()}\n\nReply with a better prompt, and nothing else.")

    job = Optimiser("Answer.", score=score, examples=SUMS[:12], holdout=SUMS[12:], maximize=True, target=1)
    job.bind(controller)
    controller.on_enter(State.EXECUTING, rewrite, reentrant=True)  # after a crash it may just run again
    return job


def pretend(request):
    if not request.system:
        return "Give only the number." if "Be brief." in request.messages[0].text else "Be brief."
    answer = dict(SUMS)[request.messages[0].text]
    return answer if "only" in request.system else f"It is {answer}."


if __name__ == "__main__":
    controller = Controller(budget=5, home=".loopwarden")
    model = ScriptedModel(itertools.repeat(pretend), price=(3, 15))  # or "anthropic:claude-sonnet-5-5"
    job = bind(controller, model)
    print(controller.run().headline)  # 1 gain: the holdout went from 0 to 1, and the score went from 0 to 1
    print(job.best)  # Give only the number.
