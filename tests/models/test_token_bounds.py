from hypothesis import given, settings
from hypothesis import strategies as st

from loopwarden.messages import Message, Usage
from loopwarden.models.pricing.token_bounds import carried, message_size, request_size
from tests.models.asking import SEARCH, answered, ask
from tests.support.provider import SPECS, Answer, Provider

TEXTS = st.builds(str.__mul__, st.text(min_size=1, max_size=8), st.integers(1, 400))


@settings(max_examples=20)
@given(st.sampled_from(list(SPECS)), TEXTS, TEXTS, TEXTS, st.integers(0, 2000))
def test_no_count_passes_the_first_bound_or_the_tightened_one(format, goal, argument, result, thinking):
    answer = Answer("Looking.", [("search", {"query": argument})], thinking=thinking)
    messages, start = [Message("user", goal)], request_size("Be brief.", [SEARCH])
    with Provider([answer, "done"]) as server:
        first = ask(server.model(format), *messages, cap=10**6)
        assert first.usage.input <= start + message_size(messages[0])
        messages += answered(first.message, result)
        second = ask(server.model(format), *messages)
    assert second.usage.input <= start + sum(map(message_size, messages))
    assert second.usage.input <= first.usage.input + carried(first.message, first.usage) + message_size(
        messages[-1]
    )


def test_reasoning_that_is_not_itemised_is_carried_on_top_of_the_text():
    assert carried(Message("assistant", "7" * 500, echo={"hidden": "x"}), Usage(10, 1000)) >= 1500
