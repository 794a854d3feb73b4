"""A run that works in place keeps a spare of each ignored file, and says so if it cannot."""

import os
import re
import shutil
from pathlib import Path

import pytest

from loopwarden import Controller, open_store
from loopwarden.errors import UsageError
from loopwarden.workspace import Workspace, report
from loopwarden.workspace.copies import spares
from tests.workspace.jobs import agent, contents, fill, pause, repository, run, shell, write

IN_PLACE = {"shell": True, "sandbox": "off"}


def earlier(result):
    """What is in each folder of spares that the result names."""
    places = re.search(r"the earlier ones are in (\S+(?:, \S+)*)\.", result.handover)[1]
    return [contents(Path(place)) for place in places.split(", ")]


@pytest.fixture
def little_room(request, monkeypatch):
    """Files are copied up to 100,000 bytes in all, as on a disk that cannot share their blocks."""
    monkeypatch.setattr("loopwarden.processes.copying._FICLONE", 0)
    if request.param == "limit":
        monkeypatch.setattr(spares, "MOST_COPIED", 100_000)
    else:
        usage = shutil.disk_usage("/")._replace(free=200_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize("inside", [False, True])
def test_ignored_files_that_a_command_removes_or_overwrites_can_be_got_back(folder, home, inside):
    repository(folder, {".gitignore": "data/\n*.db\n.env"})
    lost = {"data/deep/small": b"small", ".env": b"KEY=1", "app.db": b"rows"}
    fill(folder, lost | {"same.db": "same"})
    home = folder / ".loopwarden" if inside else home
    script = [shell("echo > app.db; git clean -qfdx -e same.db"), "Done."]
    result = run(folder, script, {"home": home}, **IN_PLACE)
    assert "changed or removed: .env, app.db, data." in result.handover and earlier(result) == [lost]


def test_so_can_a_large_file_and_an_installed_one_that_a_callback_writes_over(folder, home):
    lost = {"model.bin": b"w" * (2**26 + 1), "node_modules/a/index.js": b"patched by hand"}
    fill(folder, lost | {".gitignore": "*.bin"})
    Workspace(folder, sandbox="off").bind(controller := Controller(home=home))
    controller.on_enter_execute(lambda ctx: fill(folder, dict.fromkeys(lost, "gone")))
    is_whole = earlier(controller.run()) == [lost]
    assert is_whole


def test_what_the_user_saves_during_a_pause_gets_a_spare_of_its_own(folder):
    fill(folder, {".gitignore": "*.db", "app.db": "first"})
    job = agent(folder, [shell("echo > app.db"), pause, shell("rm app.db"), "Done."], **IN_PLACE)
    job.run("the goal", run_id="job")
    fill(folder, {"app.db": "second"})
    assert earlier(job.resume("job")) == [{"app.db": b"first"}, {"app.db": b"second"}]


@pytest.mark.parametrize("little_room", ["limit", "disk"], indirect=True)
def test_what_cannot_be_copied_is_named_before_any_spend_and_in_the_report_if_it_is_lost(
    folder, little_room, caplog
):
    large = dict.fromkeys(["written.bin", "removed.bin", "same.bin"], bytes(200_000))
    fill(folder, large | {".gitignore": "*.bin", "small.bin": bytes(60_000), ".venv/a": bytes(50_000)})
    warned, harm = [], shell("echo | tee written.bin small.bin; rm removed.bin")
    result = run(folder, [lambda _: warned.append(caplog.text) or harm, "Done."], **IN_PLACE)
    assert "files='.venv, removed.bin, same.bin, written.bin'" in warned[0]
    assert earlier(result) == [{"small.bin": bytes(60_000), "removed.bin": bytes(200_000)}]
    assert "had no copy, and their earlier contents are lost: written.bin." in report(open_store(), "job")


@pytest.mark.parametrize("little_room", ["limit"], indirect=True)
def test_with_no_link_a_removal_is_a_loss_too_but_an_edit_during_a_pause_is_not(
    folder, little_room, monkeypatch
):
    def on_another_disk(*_, **__):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", on_another_disk)
    fill(folder, {".gitignore": "*.bin", "removed.bin": bytes(200_000), "edited.bin": bytes(200_000)})
    job = agent(folder, [shell("rm removed.bin"), pause, "Done."], **IN_PLACE)
    job.run("the goal", run_id="job")
    fill(folder, {"edited.bin": bytes(300_000)})
    assert job.resume("job").handover.endswith("are lost: removed.bin.")


def test_nothing_is_left_of_the_spares_that_were_not_needed(folder, home):
    fill(folder, {".gitignore": "data/", "data/a": "mine"})
    assert run(folder, ["Done."], sandbox="off").handover == "The run worked in the folder itself."
    assert not list(home.glob("copies/job*"))


def test_a_run_that_is_refused_leaves_no_spares_and_the_repository_as_it_was(folder):
    repository(folder, {".gitignore": "data/", "out": "loss: 1\nlayers: 2"})
    fill(folder, {"data/a": "mine"})
    home, before = folder / ".loopwarden", (folder / ".git/info/exclude").read_text()
    with pytest.raises(UsageError, match="--metric"):
        run(folder, ["Done."], {"home": home}, score="cat out", minimize=True, sandbox="off")
    assert not [*home.glob("copies/job*"), *home.glob(".git")]
    assert (folder / ".git/info/exclude").read_text() == before


@pytest.mark.slow
def test_a_run_that_continues_has_its_spares_before_its_first_check(folder):
    fill(folder, {".gitignore": "*.db", "check.sh": "rm -f app.db; false"})
    job = {"until": "sh check.sh", "sandbox": "off"}
    run(folder, [write("check.sh", "rm -f app.db; test -f a"), "Done."], **job)
    fill(folder, {"app.db": "rows"})
    assert earlier(agent(folder, ["Done."], **job).continue_from("job")) == [{"app.db": b"rows"}]
