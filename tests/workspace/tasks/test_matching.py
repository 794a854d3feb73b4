import pytest

from loopwarden.workspace.tasks.board import Card, Status
from loopwarden.workspace.tasks.markdown import boxes
from loopwarden.workspace.tasks.matching import recognised


def read(text):
    """In short: `|` ends a line, and `o` and `x` are boxes."""
    return boxes(text.replace("|", "\n").replace("o ", "- [ ] ").replace("x ", "- [x] ").encode(), "")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("o A|o B", "o B|o A", ["waiting", "done"]),
        ("# Plan|o A", "# Night|o A", ["done"]),
        ("o A|  check: true", "x A|  check: true|  A remark.", ["done"]),
        ("o A|o B", "x A|o B|  A hint.", ["done", "waiting"]),
        ("# One|o A|o B", "# One|o B|# Finished|x A", ["waiting", "done"]),
        ("x A|o A", "x A|o A|o B", ["new", "done", "new"]),
        ("# One|o A", "# One|o A|# Next|o A", ["done", "new"]),
        ("o A", "o A|x A", ["new", "done"]),
        ("o A|o A|o A", "o A|o A", ["waiting", "waiting"]),
        ("# One|o A|o B", "# One|o B|# Next|o A", ["waiting", "new"]),
        ("o A|  First.", "o A|  Second.", ["new"]),
    ],
)
def test_after_an_edit_only_the_finished_task_counts_as_done(before, after, expected):
    first, *others = (box.task for box in read(before) if box.is_open)
    cards = {card.task.key: card for card in (Card(first, Status.DONE), *map(Card, others))}
    keys = [box.task.key for box in recognised(read(after), cards.values())]
    assert [cards[key].status if key in cards else "new" for key in keys] == expected
    assert len(set(keys)) == len(keys)
