"""Which objects of the user's repository hold a version of a private or hidden file.

Every commit counts, even one that no branch leads to, such as a dropped stash. The store remembers which
have been read, so only a project's first run reads the whole history.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection
from itertools import compress

from loopwarden.processes.paths import entries_under, name_for
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.layout import Layout, is_never_shown, within
from loopwarden.workspace.store.project import Project
from loopwarden.workspace.store.repository import Repository

_OFFLINE = {"GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1"}
_NEW_FILES = ("diff-tree", "--stdin", "--no-commit-id", "--root", "-r", "-c", "--raw", "-z")

Versions = dict[str, set[str]]
"""Each path from the repository's top, with the ids of its contents."""


def private_objects(project: Project, inner: str, private: Collection[str]) -> set[str]:
    """`inner` leads from the project to a repository in it, or is empty.

    `private` are the paths from there that are so now. One that has gone is judged by its name.
    """
    user, layout = Repository(project.root / inner), project.layout
    prefix, now = user.ask("rev-parse", "--show-prefix"), set(private)
    tops, top = tuple(prefix + path for path in now), user.top()
    rows = user.paths("ls-files", "--full-name", "--stage", "--", ":/")
    tracked = {path: facts for facts, _, path in (row.partition("\t") for row in rows)}

    def is_private(path: str) -> bool:
        if path.startswith(tops) and within(path.removeprefix(prefix), now):
            return True
        if layout.rules.hide and path.startswith(prefix) and layout.hidden(inner + path.removeprefix(prefix)):
            return True
        return path not in tracked and is_never_shown(path)

    def is_public(path: str) -> bool:
        return path in tracked and not is_private(path) and os.path.lexists(f"{top}/{path}")

    contents = _blobs(user, _contents(layout, user, [inner + path for path in now]))

    def suspects(blobs: list[str], paths: list[str]) -> set[str]:
        """A private file may have had another name before."""
        named = set(filter(is_private, set(paths)))
        ids = _blobs(user, contents.union(compress(blobs, map(named.__contains__, paths))))
        return named.union(compress(paths, map(ids.__contains__, blobs)))

    found = _in_history(project, user, [sorted(now), sorted(contents), layout.rules.hide], suspects)
    secret = contents.union(*(ids for path, ids in found.items() if not is_public(path)))
    if secret:  # a .env is often a plain copy of .env.example
        secret -= {
            blob
            for path, facts in tracked.items()
            if (blob := facts.split()[1]) in secret and is_public(path)
        }
    return _blobs(user, secret)


def _in_history(
    project: Project, user: Repository, question: object, choose: Callable[[list[str], list[str]], set[str]]
) -> Versions:
    """The history of the chosen paths. An earlier answer to the same `question` is built on."""
    file = project.snapshots.path / f"private-objects-{name_for(user.root)}.json"
    kinds = user.ask(
        "cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objecttype) %(objectname)"
    )
    commits = set(re.findall(r"commit (\w+)", kinds))
    key = hashlib.sha256(ascii(question).encode()).hexdigest()
    saved = json.loads(file.read_bytes()) if file.exists() else {}
    read, found = (saved["commits"], saved["versions"]) if saved.get("key") == key else ([], {})
    if unread := commits.difference(read):
        blobs, paths = _versions(user, unread)
        chosen = choose(blobs, paths)
        found = {path: {*found.get(path, ())} for path in chosen.union(found)}
        for blob, path in compress(zip(blobs, paths, strict=True), map(chosen.__contains__, paths)):
            found[path].add(blob)
        with project.turn():
            text = json.dumps({"key": key, "commits": sorted(commits), "versions": found}, default=sorted)
            project.snapshots.write_list(file.name, [text])
    return {path: set(ids) for path, ids in found.items()}


def _versions(user: Repository, commits: Collection[str]) -> tuple[list[str], list[str]]:
    """The id of each version of a file, and in the same order its path."""
    try:
        fields = user.run(*_NEW_FILES, feed=commits, end=b"\n", env=_OFFLINE).split("\0")
        return [facts.rsplit(" ", 2)[1] for facts in fields[:-1:2]], fields[1::2]
    except WorkspaceError:  # some trees are missing, as in a partial clone
        rows = user.run("rev-list", "--objects", "--all", "--reflog", "--missing=allow-any").split("\n")
        pairs = [row.split(" ", 1) for row in rows if " " in row]
        return [blob for blob, _ in pairs], [path for _, path in pairs]


def _contents(layout: Layout, user: Repository, private: Collection[str]) -> set[str]:
    """The ids that the files have now, which may be staged, or committed under another name."""
    files = [str(layout.root / path) for path in private]
    for path in private:
        if layout.hidden(path, folder=True) and not layout.ignored(path, folder=True):
            files += (entry.path for entry in entries_under(layout.root / path))
    files = [file for file in files if os.path.isfile(file) and os.access(file, os.R_OK) and "\n" not in file]
    words = ("hash-object", "--no-filters", "--stdin-paths")
    return set(user.run(*words, feed=files, end=b"\n").split()) if files else set()


def _blobs(user: Repository, ids: Collection[str]) -> set[str]:
    """Those that are the contents of a file, and not of an empty one."""
    rows = (
        user.run("cat-file", "--batch-check", feed=ids, end=b"\n", env=_OFFLINE).splitlines() if ids else []
    )
    return {row.split()[0] for row in rows if " blob " in row and not row.endswith(" 0")}
