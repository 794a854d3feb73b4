"""Words that the job's warnings and results share."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection

from loopwarden.journal import Store, home_folder
from loopwarden.text import brief


def listed(paths: Collection[str], count: int = 0) -> str:
    """`count` is how many there are, if these are only the first."""
    count = max(count, len(paths))
    more = f" and {count - min(len(paths), 8):,} more" if count > min(len(paths), 8) else ""
    return ", ".join(map(brief, sorted(paths)[:8])) + more


def uncoloured(output: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", output)


def restore_command(store: Store | None, run_id: str, tree: str | None = None) -> str:
    """The command that puts `tree` back, or without one, the version that the run should end with."""
    home = store.folder if store else None
    where = f" --home {shlex.quote(str(home))}" if home and home != home_folder() else ""
    return f"loopwarden restore {run_id}{where}" + (f" --snapshot {tree[:12]}" if tree else "")
