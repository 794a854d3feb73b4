"""Secrets that are planted where people keep them do not reach the provider."""

import json

import pytest

from tests.support.processes import cli
from tests.support.provider import Provider
from tests.workspace.jobs import fill, git, read, shell

IN_THE_HOME = """
    .my.cnf .gradle/gradle.properties .m2/settings.xml .cargo/credentials.toml .ssh/id_ed25519 .npmrc .pypirc
    .cache/huggingface/token .cache/some-tool/session .local/share/some-tool/login .config/pypoetry/auth.toml
    .config/gh/hosts.yml .python_history .gitconfig.local Documents/passwords.txt code/neighbour/settings.py
    code/.env
"""
IN_THE_PROJECT = ".env prod.env secrets/.env data/large/.env.production"
VARIABLES = {
    "MYSQL_PWD": "{}",
    "SLACK_HOOK": "https://hooks.example.invalid/services/T0/B0/{}",
    "STORAGE": "DefaultEndpointsProtocol=https;AccountName=a;AccountKey={}",
    "DATABASE": "Server=db;User Id=me;Pwd={}",
    "POETRY_PYPI_TOKEN_PYPI": "{}",
    "PIP_EXTRA_INDEX_URL": "https://{}@index.example.invalid",
}
SECRET = "made-up-s3cret"


@pytest.mark.slow
def test_no_planted_secret_reaches_the_provider(machine, overlays, monkeypatch):
    project, places = machine.project, IN_THE_PROJECT.split()
    fill(machine.home, dict.fromkeys(IN_THE_HOME.split(), f"token={SECRET}\n"))
    fill(machine.top, {"elsewhere/notes": SECRET})
    fill(project, dict.fromkeys(places, f"TOKEN={SECRET}\n"))
    fill(project, {".gitignore": "secrets/\ndata/\n", "data/large/rows": "x" * 2**21, "open": "made-up-open"})
    git(project, "init")
    git(project, "remote", "add", "origin", f"https://me:{SECRET}@example.invalid/app.git")
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value.format(SECRET))
    look = f"grep -rs made-up {machine.top} /run; git remote -v; env; cat /proc/*/environ; false"
    searches = [("search_files", {"query": "made-up", "path": path}) for path in (".", "secrets", "data")]
    reads = map(read, [*places, ".git/config", "../neighbour/settings.py", f"{machine.home}/.my.cnf"])
    with Provider([[shell(look), *searches, *reads], "Done.", "Done."]) as server:
        job = "--workspace", project, "--shell", "--until", "grep -rs made-up ~; env; false"
        limits = "--max-steps", 3, "--stuck-threshold", "unlimited", "--max-tool-output", 10**6
        cli("run", "Look round", *server.flags(), *job, *limits, cwd=project)
    sent = json.dumps([seen.body for seen in server.requests])
    assert server.count == 3 and sent.count("made-up-open") >= 3
    assert SECRET not in sent
