"""A property test to copy: however the improver is driven, paused or killed, it keeps its cap and its best.

Run it with pytest, or as a script.
"""

import itertools

from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from prompt_improver import bind, pretend

from loopwarden.testing import ScriptedModel, callback_machine


def only_a_gain_is_kept(controller, job):
    return job.best in ("Answer.", "Give only the number.")


def test_the_improver():
    model = ScriptedModel(itertools.repeat(pretend), price=(3, 15))
    machine = callback_machine(lambda controller: bind(controller, model), invariants=[only_a_gain_is_kept])
    run_state_machine_as_test(
        machine, settings=settings(max_examples=10, stateful_step_count=10, deadline=None)
    )


if __name__ == "__main__":
    test_the_improver()
    print("the cap held")
