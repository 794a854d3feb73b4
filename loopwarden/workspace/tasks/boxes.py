"""The list in the project's versions. Its boxes are ticked there, and never in a list that is elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.tasks import markdown
from loopwarden.workspace.tasks.board import Board
from loopwarden.workspace.tasks.markdown import Box
from loopwarden.workspace.tasks.matching import recognised


class Boxes:
    """Its methods block."""

    def __init__(self, file: Path, copy: Copy, board: Board) -> None:
        self._file, self._snapshots, self._board = file, copy.snapshots, board
        path = copy.layout.relative(file)
        self.path = path if path and copy.snapshots.holds(copy.progress.versions.base, path) else ""
        """From the project's top. It is "" if the list is outside the project, or is ignored."""
        self._lines: dict[str, int] = {}

    def read(self, tree: str) -> list[Box]:
        """Call it before `marked`, and again after the user's edits, since they move the lines."""
        data = self._content(tree)[1] if self.path else markdown.load(self._file)
        boxes = recognised(markdown.boxes(data, str(self._file)), self._board.cards.values())
        self._lines = {box.task.key: box.line for box in boxes if self.path}
        return boxes

    def marked(self, tree: str, keys: Collection[str], mark: str) -> str:
        """This version, with the mark in these tasks' boxes."""
        if not (lines := [self._lines[key] for key in keys if key in self._lines]):
            return tree
        mode, data = self._content(tree)
        return self._with(tree, mode, markdown.marked(data, lines, mark))

    def as_saved(self, tree: str) -> str:
        """This version, with the list as the user has it now, if that can be read."""
        with contextlib.suppress(UsageError):
            if self.path:
                markdown.boxes(data := markdown.load(self._file), "")
                return self._with(tree, self._content(tree)[0], data)
        return tree

    def _content(self, tree: str) -> tuple[str, bytes]:
        mode, _, blob = self._snapshots.git("ls-tree", tree, "--", f":(literal){self.path}").split()[:3]
        return mode.decode(), self._snapshots.git("cat-file", "blob", blob.decode())

    def _with(self, tree: str, mode: str, data: bytes) -> str:
        blob = self._snapshots.git("hash-object", "-w", "--stdin", stream=[data]).decode().strip()
        return self._snapshots.changed(tree, [Change(self.path, "M", mode, blob)])
