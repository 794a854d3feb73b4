"""A git repository for a copy, with the project's history.

It borrows the user's objects, which the sandbox shows read-only. It has its own refs, index and settings, no
hooks and no remote's address. Once a command has had it, we never run git on it again, since its settings
could name a program. For the same reason it is kept beside the copy, where no shell's prompt will find it.

If the user's objects hold a version of a private file, it borrows none. It gets a pack of all the others.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Sequence, Set
from functools import partial
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.processes import remove_tree
from loopwarden.processes.paths import name_for
from loopwarden.tempfolders import temporary_folder
from loopwarden.workspace.copies.private.private_objects import private_objects
from loopwarden.workspace.store.layout import within
from loopwarden.workspace.store.project import Project
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.store.threads import both, side_by_side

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
Git = Callable[..., str]


def own_repositories(
    project: Project, own: Path, private: Collection[str], earlier: Sequence[Change] = ()
) -> tuple[Mounts, Mounts]:
    """Make the project's, and one for each repository in it, such as a submodule, unless they are there.

    Returns the read-only and the writable mounts that show them. The `earlier` changes are other tasks'
    work. They are committed there, or `git checkout .` would undo them.
    """
    readable, writable = _own_repository(project, "", own / "git", private, earlier)

    def add(path: str) -> None:
        inside = [each.removeprefix(path) for each in private if each.startswith(path)]
        with contextlib.suppress(UsageError):  # git refuses it, so the user cannot use it either
            if Repository(project.root / path).top() == project.root / path:
                mounts = _own_repository(project, path, own / f"git-{name_for(Path(path))}", inside)
                readable.update(mounts[0])
                writable.update(mounts[1])

    side_by_side(add, [path.removesuffix(".git") for path in private if path.endswith("/.git")])
    return readable, writable


def _own_repository(
    project: Project, path: str, folder: Path, private: Collection[str], earlier: Sequence[Change] = ()
) -> tuple[Mounts, Mounts]:
    """`path` leads from the project to the user's repository. It is empty, or ends in a slash."""
    user = Repository(root := project.root / path)
    head = user.commit_named("HEAD") if path else project.layout.rules.head
    if (top := user.top()) is None or user.ignores_the_folder():
        return {}, {}
    lenders = [
        row.partition(": ")[2] for row in user.ask("count-objects", "-v").splitlines() if "alternate:" in row
    ]
    sources = [user.place("objects"), *(root / each for each in lenders)]
    borrowed = {
        _SHOWN_AT / f"{folder.name}-objects-{number}": source for number, source in enumerate(sources)
    }
    borrows_none = folder.with_name(f"{folder.name}-borrows-none")  # where no command can change it
    if not folder.exists():
        remove_tree(draft := folder.with_suffix(".new"))
        git, secret = both(
            lambda: _make(user, top, head, draft, sources, private),
            lambda: private_objects(project, path, private),
        )
        if earlier and head:
            _commit(git, project, user.ask("rev-parse", "--show-prefix"), list(earlier))
        if secret or project.layout.rules.hide:  # the user may commit a hidden file while the run is live
            _pack_without(git, draft, secret)
            borrows_none.touch()
        alternates = "" if borrows_none.exists() else "".join(f"{place}\n" for place in borrowed)
        (draft / "objects/info/alternates").write_text(alternates)
        draft.rename(folder)
    borrowed = {} if borrows_none.exists() else borrowed
    if top == root or (top / ".git").is_dir():
        return borrowed, {top / ".git": folder}
    # A subfolder of a linked worktree, whose `.git` is a file. Only a file can be shown in its place.
    (link := folder.with_name("git-file")).write_text(f"gitdir: {_SHOWN_AT}/own\n")
    return borrowed | {top / ".git": link}, {_SHOWN_AT / "own": folder}


def _make(
    user: Repository, top: Path, head: str, folder: Path, objects: list[Path], private: Collection[str]
) -> Git:
    """Returns the way to run git on it."""
    env = {"GIT_DIR": str(folder), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    env["GIT_DEFAULT_REF_FORMAT"] = "files"

    git = partial(user.run, "-C", str(top), env=env | {"GIT_WORK_TREE": str(top)})

    hashing = user.ask("rev-parse", "--show-object-format")
    user.run("init", "--bare", "--template=", f"--object-format={hashing}", env=env)
    (folder / "objects/info/alternates").write_bytes(b"".join(bytes(each) + b"\n" for each in objects))
    git("config", "core.bare", "false")
    for name, default in _SETTINGS.items():
        if value := user.ask("config", name) or default:
            git("config", name, value)
    for name in re.findall(r"^(submodule\..*)\.url$", user.ask("config", "--name-only", "--list"), re.M):
        git("config", f"{name}.active", "true")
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
        return git
    git("update-ref", "HEAD", head)
    git("read-tree", head)
    # What the copy lacks must not seem deleted: files beside it, private ones and those of a sparse checkout.
    # Nor must a file seem changed because a filter of the user's, such as Git LFS, stores it in another form.
    prefix = user.ask("rev-parse", "--show-prefix")
    has_filters = user.ask("config", "--get-regexp", r"^filter\.")
    filtered = user.paths("ls-files", "--", ".", ":(exclude,attr:!filter)") if has_filters else []
    sparse = re.findall(r"\0S ([^\0]*)", "\0" + user.ask("ls-files", "-tz"))
    absent = {prefix + path for path in (*private, *sparse, *filtered)}
    folders = tuple(f"{prefix}{path}/" for path in private if (user.root / path).is_dir())
    tracked = git("ls-files", "-z").split("\0")[:-1]
    skipped = [
        each for each in tracked if each in absent or each.startswith(folders) or not each.startswith(prefix)
    ]
    if skipped:
        git("update-index", "--skip-worktree", "-z", "--stdin", feed=skipped)
    return git


def _commit(git: Git, project: Project, prefix: str, changes: list[Change]) -> None:
    """A change inside a submodule is left out, since git would take it for the submodule's replacement."""
    modules = set(re.findall(r"\x00160000 [^\t]*\t([^\0]*)", "\0" + git("ls-files", "--stage", "-z")))
    paths = [prefix + change.path for change in changes if not within(prefix + change.path, modules)]
    with temporary_folder() as top:
        (top / prefix).mkdir(parents=True, exist_ok=True)
        project.snapshots.export(changes, top / prefix)
        there = partial(git, "-C", str(top), f"--work-tree={top}")
        there("update-index", "--add", "--remove", "--replace", "-z", "--stdin", feed=paths)
    commit = git("commit-tree", "-p", "HEAD", "-m", "The tasks done so far", git("write-tree").strip())
    git("update-ref", "HEAD", commit.strip())


def _pack_without(git: Git, folder: Path, secret: Set[str]) -> None:
    """Copy the history, and have git show a note in place of each of these objects."""
    listed = git("rev-list", "--objects", "--all", "--missing=allow-any").split("\n")[:-1]
    others = [row for row in listed if row.partition(" ")[0] not in secret]
    git("pack-objects", "--quiet", "--window=0", str(folder / "objects/pack/pack"), feed=others, end=b"\n")
    (folder / "objects/info/alternates").unlink()
    note = git("hash-object", "-w", "--stdin", feed=["(This file is private.)"], end=b"\n").strip()
    for name in secret:
        # Git commits a tree only if some object has each of its ids, whatever is shown in its place.
        (stub := folder / "objects" / name[:2] / name[2:]).parent.mkdir(exist_ok=True)
        stub.write_bytes(zlib.compress(b"blob 0\0"))
        git("update-ref", f"refs/replace/{name}", note)
