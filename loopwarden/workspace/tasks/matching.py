"""After the user's edits: which box is which task, and which finished tasks they have undone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.snapshots import EMPTY, Snapshots
from loopwarden.workspace.tasks.board import Card, Ended, Status
from loopwarden.workspace.tasks.markdown import Box


def recognised(boxes: list[Box], cards: Collection[Card]) -> list[Box]:
    """Each box with the key of the task that it is most like, or else with one that no task has.

    An open box is a finished task only if it asks for the same thing, in the same place or under a heading
    that has been renamed. Otherwise new work with an old title would be called done.
    """
    sections = {box.task.section for box in boxes}
    free, keys = {card.task.key: card for card in cards}, dict[int, str]()

    def pair(likeness: Callable[[Box], Hashable], among: Callable[[Card], bool] = lambda _: True) -> None:
        alike = defaultdict[Hashable, list[str]](list)
        for key, card in free.items():
            if among(card):
                alike[likeness(Box(card.task, 0, card.status is not Status.DONE))].append(key)
        for box in boxes:
            if box.line not in keys and (found := alike[likeness(box)]):
                keys[box.line] = free.pop(found.pop(0)).task.key

    pair(lambda box: (box.task.request, box.task.section, box.task.key))
    pair(lambda box: (box.task.request, box.task.section, box.is_open))
    pair(lambda box: (box.task.request, box.task.section))
    pair(lambda box: (box.task.request, box.is_open))
    pair(lambda box: box.task.request, among=lambda card: card.task.section not in sections)
    pair(lambda box: (box.task.title, box.is_open))
    taken = {card.task.key for card in cards}
    for box in boxes:
        if box.line not in keys:
            key = box.task.key
            while key in taken:
                key += "\n"
            keys[box.line] = key
            taken.add(key)
    return [box._replace(task=replace(box.task, key=keys[box.line])) for box in boxes]


def undone(snapshots: Snapshots, layout: Layout, finished: Collection[Ended], tree: str) -> list[Ended]:
    """Those that changed a file which `tree` has as it was before, though no task left it so."""
    present = snapshots.present(each for note in finished for each in (note.start, note.work))
    changes = [
        (note, change)
        for note in finished
        if present >= {note.start, note.work}
        for change in snapshots.changes(note.start, note.work)
        if layout.is_work(change.path) and not layout.private(change.path)
    ]
    now = {change.path: change.blob for change in snapshots.changes(EMPTY, tree)}

    def holds(path: str, blob: str) -> bool:
        return now[path] == blob if path in now else not blob.strip("0")

    back = {change.path for _, change in changes if holds(change.path, change.old_blob)}
    back -= {change.path for _, change in changes if holds(change.path, change.blob)}
    return list({note.key: note for note, change in changes if change.path in back}.values())
