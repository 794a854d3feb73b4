import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwarden.processes import Access, remove_tree
from tests.workspace.jobs import contents, fill

LARGE = {"large": "x" * 2**21}


@pytest.fixture
def data(machine, overlays):
    fill(machine.project / "data", {"a": "mine", "deep/b": "mine", **LARGE})
    return machine.project / "data"


def test_commands_can_change_a_layer_and_the_users_folder_stays_whole(machine, data, overlays):
    before, sh = contents(data), machine.session(layers=["data"])
    assert sh("echo ours > data/a; rm -r data/deep; echo new > data/c") == ""
    assert sh("ls data; cat data/a", check=True).split() == ["a", "c", "large", "ours"]
    assert contents(data) == before
    assert (machine.copy / "data/c").read_text() == "new\n"
    assert machine.commands.shows_through("data") == overlays != (machine.copy / "data/large").exists()


def test_the_next_session_has_the_runs_changes_and_the_users(machine, data):
    fill(data, {"edited": "old", "dropped": "old"})
    machine.session(layers=["data"])("echo ours > data/a; rm -r data/deep")
    fill(data, {"a": "theirs", "edited": "newer", "added": "new"})
    (data / "dropped").unlink()
    seen = machine.session(layers=["data"])("cd data; ls; cat a edited")
    assert seen.split() == ["a", "added", "edited", "large", "ours", "newer"]


def test_a_small_layer_can_be_removed_whole(machine, overlays):
    fill(machine.project, {"dist/app": "built"})
    sh = machine.session(layers=["dist"])
    assert sh("cat dist/app && rm -r dist") == "built"
    assert sh("ls") == machine.session(layers=["dist"])("ls") == ""
    assert contents(machine.project) == {"dist/app": b"built"}


def test_a_layer_that_is_too_large_to_copy_is_read_only(machine, data, overlays, caplog):
    os.truncate(data / "large", 2**31)
    fill(machine.copy, {"data/a": "tracked"})
    sh = machine.session(layers=["data"])
    assert sh("echo ' and edited' >> data/a; cat data/a data/deep/b") == "tracked and edited\nmine"
    assert ("Read-only" in sh("touch data/new")) == ("too large to copy" in caplog.text) == (not overlays)


def test_what_is_hidden_in_a_layer_cannot_be_read_or_uncovered(machine, data):
    fill(data, {"deep/.env": "s3cret", "keys/one": "s3cret"})
    sh = machine.session(layers=["data"], hidden=["data/deep/.env", "data/keys"])
    for command in ("true", "mv data/deep data/moved", "rm -rf data/keys data/deep/.env; mkdir data/keys"):
        assert "s3cret" not in sh(f"{command}; grep -r s3cret .")


def test_a_link_in_place_of_a_layers_parent_leads_nowhere(machine, overlays):
    fill(machine.project / "web/modules", LARGE)
    fill(machine.top, {"outside/modules/kept": "s3cret"})
    sh = machine.session(layers=["web/modules"])
    sh(f"mv web old; ln -s {machine.top}/outside web")
    assert "s3cret" not in sh("cat web/modules/kept; touch web/modules/made")
    assert contents(machine.top / "outside") == {"modules/kept": b"s3cret"}


def test_a_layer_that_the_user_removes_during_the_run_stops_no_command(machine, data):
    sh = machine.session(layers=["data"])
    shutil.rmtree(data)
    assert sh("echo still") == "still"


def test_commands_take_turns_at_a_layer(machine, data):
    sh = machine.session(layers=["data"])
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(sh, ["mkdir data/in && sleep 0.1 && rmdir data/in"] * 3)) == [""] * 3


def test_one_command_can_be_denied_more_than_the_others(machine, overlays):
    fill(machine.copy, {"tests/held": "s3cret", "rules": "fixed"})
    sh, less = machine.session(), Access(hidden=["tests/held"], read_only=["rules"])
    assert (
        sh("cat tests/held; (mv tests old || echo x > rules) 2>/dev/null", access=less) == "[exit status 1]"
    )
    assert sh("cat tests/held rules") == "s3cretfixed"


def test_all_that_a_run_made_can_be_removed(machine, data):
    machine.session(layers=["data"])("mkdir -p ~/go/a /tmp/b/c; rm data/a; chmod 0 ~/go /tmp/b")
    remove_tree(machine.top / "run")
    assert not (machine.top / "run").exists()
