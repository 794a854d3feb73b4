"""Why a result that merges cleanly must still stay out of the user's folder."""

from __future__ import annotations

from itertools import pairwise

from loopwarden.workspace.store.folder import Contents
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.versions.history import History


def elsewhere(layout: Layout) -> str:
    """What the user's repository is at, if that is no longer what the run began with."""
    repository, rules = Repository(layout.root), layout.rules
    if not rules.head:
        return ""
    if rules.unmerged is None and repository.unmerged() is not None:
        return "in the middle of a merge or a rebase"
    moved = rules.branch not in (None, repository.branch()) and repository.commit_named("HEAD") != rules.head
    return "on another branch" if moved else ""


def discarded(history: History, shared: Contents, result: Contents) -> list[str]:
    """The files whose uncommitted changes the result would drop, as after `git stash -u` or `git clean`."""
    snapshots, opened = history.snapshots, history.opened
    if not (head := opened.rules.head):
        return []
    repository, whole = Repository(snapshots.root), snapshots.joined(*result)
    changes = snapshots.changes(snapshots.joined(*shared), whole)
    if not (changes := [each for each in changes if each.status != "A"]):
        return []
    rows = (row.split("\t", 1) for row in repository.paths("ls-tree", "-r", head))
    committed = {path: facts.split()[2] for facts, path in rows}
    since = snapshots.changes(snapshots.joined(opened.found or opened.tree, opened.kept), whole)
    users = {each.path for each in since if each.status != "A" and each.old_blob != committed.get(each.path)}
    for old, new in pairwise(history.versions):
        if new.by == "user" and snapshots.has(old.tree):
            users |= snapshots.paths(old.tree, new.tree)
    moved = {each.blob for each in since if each.status == "A"}
    lost = {
        each.path
        for each in changes
        if each.blob == committed.get(each.path) or (each.status == "D" and each.old_blob not in moved)
    }
    return sorted(lost & users and lost & users & repository.uncommitted())
