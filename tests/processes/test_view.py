import shlex
import socket
import sys
import threading
import tomllib

import pytest

from loopwarden import UsageError
from loopwarden.processes import vet
from loopwarden.settings import Settings
from tests.workspace.jobs import contents, fill

PYTHON = shlex.quote(sys.executable)
LARGE = "x" * 2**21


def script(path, text):
    fill(path.parent, {path.name: f"#!/bin/sh\n{text}\n"})
    path.chmod(0o755)


def test_the_copy_is_at_the_projects_path(machine):
    fill(machine.project, {"a": "the user's"})
    fill(machine.copy, {"a": "the run's"})
    assert machine.session()("pwd; cat a; touch b") == f"{machine.project}\nthe run's"
    assert list(contents(machine.project)) == ["a"]


def test_worker_and_check_share_a_home_that_is_not_the_users(machine):
    sh = machine.session()
    assert sh("mkdir -p ~/.local/bin; echo made > ~/.local/bin/tool; echo x > /tmp/x; echo $HOME") == str(
        machine.home
    )
    assert sh("cat ~/.local/bin/tool; test ! -e /tmp/x", check=True) == "made"
    assert not contents(machine.home)


def test_nothing_lasts_in_the_folders_above_the_project(machine):
    sh = machine.session()
    assert sh("touch ../conftest.py; mv ~/code ~/moved 2>/dev/null; ls ~") == "code"
    assert sh("ls ..", check=True) == "app"


def test_only_the_system_is_seen_outside_the_home(machine):
    seen = set(
        machine.session()("ls /; test -w /usr || test -w / || test -s /etc/shadow || echo safe").split()
    )
    assert {"usr", "etc", "safe"} <= seen and not {"srv", "mnt", "media", "boot"} & seen


@pytest.mark.parametrize("cache", [".gradle/caches", ".cache/ms-playwright", ".cargo/registry", ".cache/uv"])
def test_a_cache_is_there_and_writable_and_the_users_is_unchanged(machine, overlays, cache):
    fill(machine.home / cache, {"one": "cached", "large": LARGE})
    before, sh = contents(machine.home), machine.session()
    assert sh(f"cd ~/{cache} && echo ' and more' >> one && touch a.lock ../b.lock") == ""
    assert sh(f"cat ~/{cache}/one", check=True) == "cached and more"
    assert contents(machine.home) == before


def test_a_tools_folder_is_found_where_a_variable_or_a_link_has_moved_it(machine, overlays, monkeypatch):
    fill(
        machine.top / "rust",
        {"registry/one": "crate ", "registry/large": LARGE, "credentials.toml": "s3cret"},
    )
    fill(machine.top / "disk", {"pip/one": "wheel", "pip/large": LARGE, "other/token": "s3cret"})
    monkeypatch.setenv("CARGO_HOME", str(machine.top / "rust"))
    (machine.home / ".cache").symlink_to(machine.top / "disk")
    for _ in range(2):
        sh = machine.session()
        assert sh("touch $CARGO_HOME/{lock,registry/new} ~/.cache/pip/new") == ""
        assert sh("cat $CARGO_HOME/registry/one ~/.cache/pip/one", check=True) == "crate wheel"
        assert "s3cret" not in sh("cat $CARGO_HOME/credentials.toml ~/.cache/other/token")


def test_a_program_on_the_path_works_and_the_login_beside_it_is_hidden(machine, monkeypatch):
    script(machine.home / ".tool/bin/tool", 'cat "${0%/*}/../lib/words"')
    script(machine.home / "apps/other/bin/other", "echo linked")
    fill(
        machine.home,
        {".tool/lib/words": "works\n", ".tool/login": "s3cret", "bin/.keep": "", "lib/x": "s3cret"},
    )
    (machine.home / "bin/other").symlink_to("../apps/other/bin/other")
    monkeypatch.setenv("PATH", f"{machine.home}/.tool/bin:{machine.home}/bin", prepend=":")
    assert machine.session()("tool; other; grep -r s3cret ~; true") == "works\nlinked"


def test_package_managers_get_their_settings_without_their_logins(machine):
    files = {
        ".npmrc": "registry=https://mirror.test/\n//mirror.test/:_authToken=s3cret\n",
        ".config/pip/pip.conf": "[global]\nindex-url = https://mirror.test\nextra-index-url = https://a:s3cret@b\n",
        ".cargo/config.toml": '[source.m]\nregistry = "https://mirror.test"\n[registry]\ntoken = "s3cret"\n',
        ".config/uv/uv.toml": '[[index]]\nurl = "https://mirror.test"\ndefault = true\n',
    }
    fill(machine.home, files)
    sh = machine.session()
    seen = {name: sh(f"cat ~/{name}") for name in files}
    assert all("mirror.test" in text and "s3cret" not in text for text in seen.values())
    assert tomllib.loads(seen[".config/uv/uv.toml"]) == tomllib.loads(files[".config/uv/uv.toml"])


def test_read_opens_a_path_for_reading_only(machine):
    fill(machine.home, {"code/lib/a": "beside ", "notes/b": "noted ", "notes/c": "s3cret"})
    fill(machine.project, {".env": "opened"})
    opened = ["~/code/lib", "~/notes/b", machine.project / ".env"]
    sh = machine.session({"read": opened}, hidden=[".env"])
    assert sh("cat ../lib/a ~/notes/* .env") == "beside noted opened"
    assert "Read-only" in sh("touch ../lib/new")


def test_reading_the_whole_home_still_hides_the_journal_and_shows_the_copy(machine):
    fill(machine.home, {"notes": "noted ", ".journal/db": "s3cret", "code/app/a": "the user's"})
    fill(machine.copy, {"a": "the run's"})
    sh = machine.session({"read": "~"}, hidden=[machine.home / ".journal"])
    assert sh("cat ~/notes a; ls ~/.journal; ls ~/code") == "noted the run'sapp"


def test_a_link_left_in_the_home_cannot_redirect_a_mount(machine):
    fill(machine.top, {"user/deep/er/notes": "noted", "outside/kept": ""})
    sh = machine.session({"read": "~/deep/er/notes"})
    sh(f"mv ~/deep ~/old; ln -s /oldroot{machine.top}/outside ~/deep; chmod 0 ~")
    assert sh("cat ~/deep/er/notes") == "noted"
    assert [path.name for path in (machine.top / "outside").iterdir()] == ["kept"]


def test_work_in_place_hides_and_freezes_what_it_is_told_to(machine):
    fill(machine.project, {"a/.env": "s3cret", ".git/config": "fixed"})
    sh = machine.session(copy=machine.project, hidden=["a/.env"], read_only=[".git"])
    assert sh("exec 2>&-; mv a b; cat a/.env; echo x > .git/config; touch made") == ""
    assert contents(machine.project) == {"a/.env": b"s3cret", ".git/config": b"fixed", "made": b""}


@pytest.fixture
def services():
    def greet(server):
        while True:
            try:
                line = server.accept()[0]
            except OSError:
                return
            with line:
                line.sendall(line.recv(100).upper())

    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        for server in (first, second):
            threading.Thread(target=greet, args=(server,), daemon=True).start()
        yield [server.getsockname()[1] for server in (first, second)]
        for server in (first, second):
            server.shutdown(socket.SHUT_RDWR)


def test_an_allowed_port_is_reached_and_no_other(machine, services):
    sh = machine.session({"allow_port": services[0]})
    allowed, other = (f"exec 3<>/dev/tcp/localhost/{port} && echo hello >&3 && cat <&3" for port in services)
    assert sh(allowed) == sh(allowed, check=True) == "HELLO"
    assert "refused" in sh(other)


@pytest.mark.parametrize("port", ["http", 80, 70000, "5432,6379", True])
def test_what_is_no_port_is_refused(port):
    with pytest.raises(UsageError, match="a port from 1024 to 65535"):
        Settings(allow_port=port)


def test_a_path_to_read_that_does_not_exist_is_refused(machine):
    with pytest.raises(UsageError, match="typo, which does not exist"):
        vet(machine.project, Settings(read="~/typo"))


def test_package_managers_work_offline_unless_a_mirror_is_in_reach(machine, monkeypatch):
    monkeypatch.setenv("UV_INDEX_URL", "http://localhost:3141/simple")
    settings = [{}, {"allow_port": 5432}, {"allow_port": 3141}, {"allow_network": True}]
    assert [machine.session(each)("echo $UV_OFFLINE") for each in settings] == ["1", "1", "", ""]


def test_only_the_variables_that_tools_need_are_passed(machine, monkeypatch):
    needed = {"LC_TIME": "C", "RUSTFLAGS": "-g", "PIP_INDEX_URL": "https://mirror.test/simple", "NAMED": "1"}
    secret = {
        "MYSQL_PWD": "s3cret",
        "HOOK": "https://hooks.test/s3cret",
        "CARGO_REGISTRY_TOKEN": "s3cret",
        "UV_INDEX_URL": "https://s3cret@mirror.test",
        "HTTPS_PROXY": "http://me:s3cret@proxy.test",
    }
    for name, value in (needed | secret).items():
        monkeypatch.setenv(name, value)
    seen = machine.session({"env": "NAMED"})("env; cat /proc/*/environ 2>&-; true")
    assert all(f"{name}={value}\n" in seen for name, value in needed.items()) and "s3cret" not in seen


def test_a_later_session_has_the_runs_own_path(machine):
    script(machine.home / "tools/score", "echo 7")
    assert machine.session(path=f"{machine.home}/tools:/usr/bin:/bin")("score") == "7"


def test_a_failed_check_is_told_which_flag_gives_what_it_lacked(machine, services, monkeypatch):
    fill(machine.home, {"data/rows.csv": "", "code/lib/a": ""})
    monkeypatch.setenv("DATABASE", "x")
    machine.session()
    cures = {
        "cat ~/data/rows.csv": f"--read {machine.home}/data/rows.csv",
        "cat ../lib/a": f"--read {machine.home}/code/lib/a",
        f"""{PYTHON} -c 'import os; os.environ["DATABASE"]'""": "--env DATABASE",
        f": > /dev/tcp/127.0.0.1/{services[0]}": f"--allow-port {services[0]}",
    }
    for command, cure in cures.items():
        (said,) = machine.commands.lacks(command, machine.run(command, check=True))
        assert said.text.endswith(cure) and said.is_named


@pytest.mark.parametrize(
    "command",
    [
        "cat absent ~/absent /etc/absent",
        "echo DATABASE ~/data; false",
        "echo SKIPPED: DATABASE is not set; false",
    ],
)
def test_a_check_that_fails_by_itself_is_not_blamed_on_the_sandbox(machine, monkeypatch, command):
    fill(machine.home, {"data/rows.csv": ""})
    monkeypatch.setenv("DATABASE", "x")
    machine.session()
    assert machine.commands.lacks(command, machine.run(command, check=True)) == []


def test_a_command_that_takes_too_much_scratch_space_is_stopped(machine, monkeypatch):
    monkeypatch.setattr("loopwarden.processes.sandbox.space.MOST_IN_TMP", 2**24)
    sh = machine.session()
    assert "/tmp may hold at most" in sh("while :; do head -c 4M /dev/zero >> /tmp/big; sleep 0.01; done")
    assert sh("ls /tmp/big").startswith("[exit status")
