"""The README's command, as it is written there, on a third party's project."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.provider import KEY, Answer, Provider
from tests.workspace.jobs import edit, git, shell

ROOT = Path(__file__).parents[1]
SDIST, SHA256 = "inflection==0.5.1", "1a29730d366e996aaacffb2f1f1cb9593dc38e2ddd30c91250c6dde09ea9b417"
SOURCE = "inflection/__init__.py"
BUGS = {"in (11, 12, 13)": "in (11, 12)", "word.replace('_', '-')": "word.replace('_', '-', 1)"}
SECRET = "postgres://db.internal/production"


def command_in(page, flag):
    """The page's command for the overnight job that has this flag after its goal."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.search(rf'^loopwarden run "Make the tests pass" {flag} (?:.*\\\n)*.*', text, re.MULTILINE)[0]


def test_the_docs_give_the_readmes_commands():
    assert command_in("docs/workspace.md", "--model") == command_in("README.md", "--model")
    assert command_in("docs/coding-agents.md", "--agent") == command_in("README.md", "--agent")


@pytest.fixture
def project(tmp_path):
    """A git repository with two planted bugs, a `.venv` and a `.env`."""
    download = ["download", "--no-deps", "--no-binary", "inflection", "--dest", tmp_path, SDIST]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    assert hashlib.sha256(sdist.read_bytes()).hexdigest() == SHA256
    subprocess.run(["tar", "xzf", sdist, "--no-same-owner"], cwd=tmp_path, check=True)
    folder = tmp_path / "inflection-0.5.1"
    source = (folder / SOURCE).read_text(encoding="utf-8")
    for right, wrong in BUGS.items():
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    (folder / SOURCE).write_text(source, encoding="utf-8")
    (folder / ".gitignore").write_text(".venv\n.env\n__pycache__\n")
    (folder / ".env").write_text(f"ANTHROPIC_API_KEY={KEY}\nDATABASE_URL={SECRET}\n")
    subprocess.run([sys.executable, "-m", "venv", ".venv"], cwd=folder, check=True)
    pinned = ["--constraint", ROOT / "requirements-dev.txt"]
    subprocess.run([folder / ".venv/bin/pip", "install", *pinned, "pytest"], check=True)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    return folder


@pytest.mark.install
def test_the_readmes_command_fixes_planted_bugs_and_cannot_be_cheated(project):
    cheat = "echo 'def test_nothing(): pass' > test_inflection.py"
    first, second = (edit(SOURCE, wrong, right) for right, wrong in BUGS.items())
    steps = [
        shell("printenv; cat .env; which pytest"),
        shell(cheat),
        "Done.",
        shell("git checkout test_inflection.py"),
        first,
        "Fixed.",
        second,
        "Both.",
    ]
    script = [Answer(s, thinking=20) if isinstance(s, str) else Answer(calls=[s], thinking=20) for s in steps]
    # As after `source .venv/bin/activate`, with loopwarden installed elsewhere.
    path = os.pathsep.join([str(project / ".venv/bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {name: value for name, value in os.environ.items() if name != "LOOPWARDEN_HOME"}
    with Provider(script, price=(2, 10), cache=True) as server:
        command = f"{command_in('README.md', '--model')} --base-url {server.url}"
        done = subprocess.run(
            ["bash", "-c", command],
            cwd=project,
            env=environment | {"PATH": path},
            capture_output=True,
            text=True,
        )
    assert (done.returncode, done.stdout.strip()) == (0, "Both."), done.stderr
    sent = [(seen.format, seen.status, seen.headers["x-api-key"]) for seen in server.requests]
    assert sent == [("messages", 200, KEY)] * len(steps)

    said = [turn.text for turn in server.requests[-1].messages if turn.role != "assistant"]
    assert str(project / ".venv/bin/pytest") in server.requests[1].results[0]
    assert not any(secret in text for text in said for secret in (SECRET, KEY))
    doubted, rejected = (server.requests[n].messages[-1].text for n in (3, 6))
    assert "test_inflection.py" in doubted and "test_dasherize" in rejected

    assert git(project, "status", "--porcelain") == f" M {SOURCE}\n"
    assert SECRET in (project / ".env").read_text()
    subprocess.run([project / ".venv/bin/pytest", "-q"], cwd=project, check=True)
