"""A git repository for a copy, with the project's history.

It borrows the user's objects, which the sandbox shows read-only. It has its own refs, index and settings, no
hooks and no remote's address. Once a command has had it, we never run git on it again, since its settings
could name a program. For the same reason it is kept beside the copy, where no shell's prompt will find it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from loopwarden.processes import remove_tree
from loopwarden.workspace.store.repository import Repository

_SHOWN_AT = Path("/run/loopwarden/repository")
_SETTINGS = {
    "user.name": "loopwarden",
    "user.email": "loopwarden@localhost",
    "core.autocrlf": "",
    "core.eol": "",
    "core.fileMode": "",
}
"""The user's settings that it takes over, each with its default."""

Mounts = dict[Path, Path]


def own_repository(root: Path, head: str, folder: Path, private: Collection[str]) -> tuple[Mounts, Mounts]:
    """Make it in `folder`, unless it is there. Returns the read-only and the writable mounts that show it."""
    user = Repository(root)
    if (top := user.top()) is None or user.ignores_the_folder():
        return {}, {}
    lenders = [
        row.partition(": ")[2] for row in user.ask("count-objects", "-v").splitlines() if "alternate:" in row
    ]
    sources = [user.place("objects"), *(root / each for each in lenders)]
    borrowed = {_SHOWN_AT / f"objects-{number}": source for number, source in enumerate(sources)}
    if not folder.exists():
        remove_tree(draft := folder.with_suffix(".new"))
        _make(user, top, head, draft, sources, private)
        (draft / "objects/info/alternates").write_text("".join(f"{place}\n" for place in borrowed))
        draft.rename(folder)
    if top == root or (top / ".git").is_dir():
        return borrowed, {top / ".git": folder}
    # A subfolder of a linked worktree, whose `.git` is a file. Only a file can be shown in its place.
    (link := folder.with_name("git-file")).write_text(f"gitdir: {_SHOWN_AT}/own\n")
    return borrowed | {top / ".git": link}, {_SHOWN_AT / "own": folder}


def _make(
    user: Repository, top: Path, head: str, folder: Path, objects: list[Path], private: Collection[str]
) -> None:
    env = {"GIT_DIR": str(folder), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    env["GIT_DEFAULT_REF_FORMAT"] = "files"

    def git(*arguments: str, feed: Collection[str] = ()) -> str:
        return user.run("-C", str(top), *arguments, feed=feed, env=env | {"GIT_WORK_TREE": str(top)})

    hashing = user.ask("rev-parse", "--show-object-format")
    user.run("init", "--bare", "--template=", f"--object-format={hashing}", env=env)
    (folder / "objects/info/alternates").write_bytes(b"".join(bytes(each) + b"\n" for each in objects))
    git("config", "core.bare", "false")
    for name, default in _SETTINGS.items():
        if value := user.ask("config", name) or default:
            git("config", name, value)
    (folder / "info").mkdir(exist_ok=True)
    for name in ("info/exclude", "shallow"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(user.place(name), folder / name)
    refs = user.ask(
        "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags"
    )
    (folder / "packed-refs").write_bytes(os.fsencode(refs and f"{refs}\n"))
    branch = user.ask("symbolic-ref", "HEAD")
    (folder / "HEAD").write_bytes(os.fsencode(f"ref: {branch}\n" if branch else f"{head}\n"))
    if not user.commit_named(head):
        return
    git("update-ref", "HEAD", head)
    git("read-tree", head)
    # What the copy lacks must not seem deleted: files beside it, private ones and those of a sparse checkout.
    prefix = user.ask("rev-parse", "--show-prefix")
    sparse = (row[2:] for row in user.paths("ls-files", "-t") if row.startswith("S "))
    absent = {prefix + path for path in (*private, *sparse)}
    tracked = git("ls-files", "-z").split("\0")[:-1]
    if skipped := [path for path in tracked if path in absent or not path.startswith(prefix)]:
        git("update-index", "--skip-worktree", "-z", "--stdin", feed=skipped)
