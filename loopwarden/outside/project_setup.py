"""The project's files that set a coding agent up. Each attempt gets them as they were at the start.

The program reads them by itself, as it does by hand. A worker may change them, and that is part of its work.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from loopwarden.processes import Access
from loopwarden.workspace.blocking import blocking
from loopwarden.workspace.copies.copy import Copy
from loopwarden.workspace.copies.lending import is_lent, lend
from loopwarden.workspace.instructions import imports
from loopwarden.workspace.progress import Stage
from loopwarden.workspace.store.layout import within
from loopwarden.workspace.store.patterns import Patterns
from loopwarden.workspace.store.snapshots import EMPTY
from loopwarden.workspace.wording import listed

_INSTRUCTIONS = "CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md CONVENTIONS.md **/.claude/rules/"
_SETTINGS = """
    .claude .mcp.json .codex .agents .opencode opencode.json opencode.jsonc .pi .aider.conf.yml .aider.model.*
"""
_IMPORTING, _SETUP = Patterns(_INSTRUCTIONS.split()), Patterns(f"{_INSTRUCTIONS} {_SETTINGS}".split())
_LINK = "120000"


class ProjectSetup:
    def __init__(self, copy: Copy, start: str) -> None:
        """`start` is the snapshot of the project as the user had it."""
        self._copy, self._start = copy, start

    async def restore(self, litter: Sequence[str]) -> str:
        """Put the files back for one run of the program. Returns what to tell the model, if anything.

        `litter` is what the program writes in a project for its own use.
        """
        copy = self._copy
        copy.exclude([path for path in litter if not await blocking(copy.snapshots.holds, self._start, path)])
        if copy.progress.stage is not Stage.SETTLED or is_lent(copy.own):
            await copy.snapshot("model")
        now = copy.progress.versions.tree
        if not (changed := await blocking(self._changed, now)):
            return ""
        await blocking(lend, copy.folder, copy.own, now, self._start, changed)
        return (
            f"These files set you up, so for now you see them as they were at the start: {listed(changed)}. "
            "The changes made to them since are kept, and are merged back in when you finish."
        )

    def guarded(self, access: Access) -> Access:
        """No snapshot has the ignored ones. So the sandbox freezes the user's, and hides any others."""
        listing, root = self._copy.folder.scan(), self._copy.project.root
        ignored = [path for path in (*listing.ignored, *listing.skipped) if _SETUP.match(path)]
        ignored = [path for path in ignored if not self._copy.layout.left_alone(path)]
        new = [path for path in ignored if not os.path.lexists(root / path)]
        frozen = [path for path in ignored if path not in new]
        return replace(access, read_only=[*access.read_only, *frozen], hidden=[*access.hidden, *new])

    def _changed(self, now: str) -> list[str]:
        changed = self._copy.snapshots.paths(self._start, now)
        named = self._named_by_setup() if changed else set()
        paths = (path for path in changed if _SETUP.match(path) or within(path, named))
        return sorted(path for path in paths if not self._copy.layout.left_alone(path))

    def _named_by_setup(self) -> set[str]:
        """The paths that those files import or link to."""
        snapshots, named = self._copy.snapshots, set[str]()
        files = {each.path: each for each in snapshots.changes(EMPTY, self._start)}
        ahead = [
            path for path, file in files.items() if (_SETUP if file.mode == _LINK else _IMPORTING).match(path)
        ]
        while ahead:
            file = files[ahead.pop()]
            text = os.fsdecode(snapshots.git("cat-file", "blob", file.blob))
            for name in [text] if file.mode == _LINK else imports(text):
                if (path := os.path.normpath(os.path.join(os.path.dirname(file.path), name))) not in named:
                    named.add(path)
                    ahead += [path] if path in files else []
        return named
