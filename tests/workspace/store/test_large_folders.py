"""In a large folder, a snapshot looks only where something has changed, and misses nothing."""

import os
import random
import shutil
import time
from types import SimpleNamespace

import pytest

from loopwarden.workspace.store import index, listing
from loopwarden.workspace.store.layout import Layout, Rules
from loopwarden.workspace.store.project import Project
from tests.workspace.jobs import fill


@pytest.fixture(autouse=True)
def every_folder_is_large(monkeypatch):
    monkeypatch.setattr("loopwarden.workspace.store.folder.MANY_FILES", 0)


def taker(folder, home):
    with Project(Layout(folder, Rules(), home)).turn() as project:
        return lambda: project.take(None).tree


def change(folder, dice):
    """Put something else at a random path. A file keeps its size, so that only its times can tell."""
    place = folder.joinpath(*dice.choices("ab", k=dice.randint(1, 3)))
    for each in [*reversed(place.parents)][len(folder.parts) :]:
        if each.is_symlink() or each.is_file():
            each.unlink()
    place.parent.mkdir(parents=True, exist_ok=True)
    action = dice.choice(["write", "write", "remove", "link", "chmod"])
    if place.is_symlink() or (place.is_file() and action in ("remove", "link")):
        place.unlink()
    shutil.rmtree(place, ignore_errors=True)
    if action == "link":
        place.symlink_to(dice.choice("ab"))
    elif action != "remove":
        place.write_text(str(dice.randint(0, 9)))
        place.chmod(0o755 if action == "chmod" else 0o644)


@pytest.mark.slow
def test_a_snapshot_that_follows_the_changes_equals_one_taken_afresh(folder, tmp_path):
    dice, follow = random.Random(1), taker(folder, tmp_path / "following")
    for _ in range(25):
        for _ in range(dice.randint(0, 3)):
            change(folder, dice)
        assert follow() == taker(folder, tmp_path / "afresh")()


def test_a_folder_that_has_settled_is_read_again_only_once_it_changes(folder, home, monkeypatch):
    monkeypatch.setattr(listing, "SETTLE_SECONDS", 0)
    fill(folder, {"still/a": "a", "busy/b": "b"})
    os.utime(folder / "busy", (0, 0))  # so that the next change is in another tick
    project, read, entries = Project(Layout(folder, Rules(), home)).folder(), [], listing.entries
    project.scan(), project.scan()
    monkeypatch.setattr(listing, "entries", lambda place: read.append(place) or entries(place))
    fill(folder, {"busy/.env": "A=1", "busy/c": "c"})
    found = project.scan()
    assert (sorted(found.files), found.private) == (["busy/b", "busy/c", "still/a"], ["busy/.env"])
    assert read == [f"{folder}/busy"]


def test_a_change_within_one_tick_of_the_folders_times_is_seen(folder, home, monkeypatch):
    monkeypatch.setattr(listing, "SETTLE_SECONDS", 3600)
    lister, facts = (
        listing.Lister(str(folder), lambda folder, entries: ["files"] * len(entries)),
        folder.lstat(),
    )
    for name in "abc":
        fill(folder, {name: name})
        assert name in lister.read("", facts, trust_times=True).files


def test_a_file_that_is_away_just_as_git_looks_is_in_the_next_snapshot(folder, tmp_path, monkeypatch):
    fill(folder, {"a": "a", "b": "b"})
    take, update = taker(folder, tmp_path / "following"), index._update
    with monkeypatch.context() as patch:
        patch.setattr(index, "_update", lambda *given: ((folder / "b").unlink(), update(*given)))
        take()
    fill(folder, {"b": "b"})
    assert take() == taker(folder, tmp_path / "afresh")()


def test_a_first_snapshot_that_is_packed_equals_one_that_is_not(folder, tmp_path, monkeypatch):
    odd = ["-rf", "a\nb", 'é "q"', os.fsdecode(b"\xff"), "git~1", "back\\slash", " space", "a/b/c"]
    fill(
        folder,
        {name: name.encode(errors="replace") for name in odd} | {"empty": "", "big": bytes(17 * 2**20)},
    )
    (folder / "link").symlink_to("a/b")
    (folder / "empty").chmod(0o755)
    loose = taker(folder, tmp_path / "loose")()
    monkeypatch.setattr(index, "PACKED_FROM", 1)
    assert taker(folder, tmp_path / "packed")() == loose
    assert not [*tmp_path.glob("packed/snapshots/*/index"), *tmp_path.glob("packed/snapshots/*/refs/*/*")]


@pytest.mark.parametrize(("other", "is_trusted"), [(1, True), (0, False), (10**18, False)])
def test_a_later_change_elsewhere_shows_that_a_folders_tick_has_passed(folder, other, is_trusted):
    """A time in the future shows nothing, since the clock has been set back."""
    lister = listing.Lister(str(folder), lambda folder, entries: ["files"] * len(entries))

    def facts(changed):
        return SimpleNamespace(st_dev=1, st_ino=1, st_mtime_ns=changed, st_ctime_ns=changed)

    (folder / "other").mkdir()
    lister.read("other", facts((now := time.time_ns() - 10**9) + other), trust_times=True)
    first = lister.read("", facts(now), trust_times=True)
    fill(folder, {"new": "new"})
    assert (lister.read("", facts(now), trust_times=True) is first) is is_trusted
