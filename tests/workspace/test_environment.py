import os
import subprocess
import sys

import dotenv
import pytest

from loopwarden import UsageError
from loopwarden.workspace import Workspace
from tests.support.processes import cli
from tests.support.provider import Provider
from tests.workspace.jobs import contents, fill, results, run, shell

DOTENV = "APP_DB=production.db\nAPP_MODE=from-file\nAPP_SAME=both\nAPP_TOKEN=t0ps3cret\n"
SHOW = 'echo "$APP_DB,$APP_MODE,$APP_SAME,$APP_TOKEN"'


@pytest.fixture(autouse=True)
def restored_environment():
    yield
    for name in [name for name in os.environ if name.startswith("APP_")]:
        del os.environ[name]


def flags(server, folder):
    return "--model", "compatible:test", "--base-url", server.url, "--workspace", folder, "--shell"


@pytest.mark.slow
def test_commands_and_checks_get_nothing_from_dotenv(folder, sandbox):
    fill(folder, {".env": DOTENV})
    with Provider([shell(SHOW), "done"]) as server:
        check = "--until", f"{SHOW} > seen", "--sandbox", sandbox
        assert cli("run", "goal", *flags(server, folder), *check, cwd=folder).returncode == 0
    assert (server.requests[1].results, (folder / "seen").read_text()) == ([",,,"], ",,,\n")


@pytest.mark.slow
def test_the_dotenv_beside_a_config_file_is_withheld_too(folder, tmp_path):
    fill(tmp_path, {"elsewhere/.env": DOTENV, "elsewhere/job.toml": 'env = ["APP_MODE"]'})
    with Provider([shell(SHOW), "done"]) as server:
        cli("run", "goal", *flags(server, folder), "--config", tmp_path / "elsewhere/job.toml", cwd=folder)
    assert server.requests[1].results == [",from-file,,"]


@pytest.mark.slow
def test_a_named_variable_is_read_afresh_by_each_process_and_never_stored(folder, tmp_path, home):
    fill(folder, {".env": DOTENV})
    with Provider([shell(f"{SHOW} > first"), "done", shell(f"{SHOW} > second"), "done"]) as server:
        cli("run", "goal", "--run-id", "job", *flags(server, folder), "--env", "APP_MODE", cwd=folder)
        assert not any(b"from-file" in data for name, data in contents(home).items() if "journal" in name)
        fill(folder, {".env": DOTENV.replace("from-file", "changed")})
        assert cli("continue", "job", "--say", "again", cwd=tmp_path).returncode == 0
    assert [(folder / name).read_text() for name in ("first", "second")] == [",from-file,,\n", ",changed,,\n"]


def test_a_dotenv_that_the_users_program_loaded_is_withheld_unless_named(folder):
    fill(folder, {".env": DOTENV})
    dotenv.load_dotenv(folder / ".env")
    run(folder, [shell(SHOW), "done"], shell=True, env="APP_TOKEN")
    assert results() == [",,,t0ps3cret"]


def test_a_name_that_is_not_set_is_refused_before_the_run(folder):
    with pytest.raises(UsageError, match="APP_TYPO, which neither"):
        run(folder, ["done"], until="true", env=["APP_TYPO"])


@pytest.mark.parametrize("given", ["A=t0ps3cret", ["A t0ps3cret"], {"A": "t0ps3cret"}, [""]])
def test_a_value_in_place_of_a_name_is_refused_and_not_shown(folder, given):
    with pytest.raises(UsageError, match="name alone") as refusal:
        Workspace(folder, env=given)
    assert "t0ps3cret" not in str(refusal.value)


def test_a_program_that_wants_an_editor_or_an_answer_fails_at_once(folder, sandbox, monkeypatch):
    for name in ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_ASKPASS", "SSH_ASKPASS", "SVN_EDITOR"):
        monkeypatch.setenv(name, "sleep 300 #")
    commands = (
        "git init -q new; git -C new -c user.name=a -c user.email=a@example.invalid commit --allow-empty",
        "printf 'url=https://example.invalid\\n' | git -c credential.helper= credential fill",
        "eval ${SVN_EDITOR:-$VISUAL} notes",
        "read -p 'Sure? ' answer",
        "read answer < /dev/tty",
    )
    script = [[shell(command) for command in commands], "done"]
    run(folder, script, {"stuck_threshold": "unlimited"}, shell=True, sandbox=sandbox, command_timeout=5)
    assert [result.startswith("[exit status") for result in results()] == [True] * len(commands)


@pytest.mark.slow
def test_a_dotenv_with_accents_works_under_an_ascii_locale(folder):
    fill(folder, {".env": "APP_MODE=café 日本\nLOOPWARDEN_SYSTEM=Réponds en français\n"})
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with Provider([shell(SHOW), "done"]) as server:
        words = sys.executable, "-m", "loopwarden", "run", "goal", *flags(server, folder), "--env", "APP_MODE"
        done = subprocess.run(words, cwd=folder, env=ascii_only, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert server.requests[1].results == [",café 日本,,"]
    assert server.requests[0].body["messages"][0]["content"].startswith("Réponds en français")


@pytest.mark.parametrize(
    ("said", "cured"),
    [
        ("setting up uid map: Permission denied", True),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", True),
        ("Unknown option", False),
    ],
)
def test_the_refusal_gives_the_cure_when_apparmor_blocks_bubblewrap(
    folder, tmp_path, monkeypatch, said, cured
):
    fill(tmp_path, {"bin/bwrap": f"#!/bin/sh\necho 'bwrap: {said}' >&2; exit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(UsageError, match=said) as refusal:
        run(folder, ["done"], shell=True)
    assert ("sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict" in str(refusal.value)) == cured
