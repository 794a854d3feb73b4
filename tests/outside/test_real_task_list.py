"""Claude Code itself works through a list on a third party's project. conftest.py isolates the test."""

from decimal import Decimal

import pytest

from tests.support import toolchains
from tests.support.processes import cli, cli_json
from tests.support.provider import Provider
from tests.workspace.jobs import fill, git
from tests.workspace.tasks.backlog import Backlog, append
from tests.workspace.tasks.lists import subjects

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real")]

KEYS, CHECK = "src/cachetools/keys.py", "pytest -q tests/test_keys.py tests/test_cached.py tests/test_lru.py"
BLOCKED, RENAME = "Add a Redis cache", "Say memoized in the repr"
RIVALS = ("Add firstkey", "Add lastkey")
NEW_TEST = "from cachetools import keys\n\n\ndef test_no_arguments():\n    assert keys.hashkey() == ()"
COMMANDS = {
    RIVALS[0]: append(KEYS, "def firstkey(*args): return args[:1]"),
    RIVALS[1]: append(KEYS, "def lastkey(*args): return args[-1:]"),
    BLOCKED: "echo 'import redis' > src/cachetools/half_done.py",
    RENAME: "sed -i 's/<cached /<memoized /' src/cachetools/*.py tests/test_cached.py",
    "Test a key with no arguments": f"echo '{NEW_TEST}' > tests/test_no_arguments.py",
    "Add a page of questions": "echo Questions > docs/questions.rst",
    "Link to the questions": append("README.rst", "See docs/questions.rst."),
    "Add VERSION": append("src/cachetools/__init__.py", "VERSION = (8, 0, 5)"),
}
CHECKS = {
    "Test a key with no arguments": "pytest -q tests/test_no_arguments.py",
    "Add VERSION": "python -c 'from cachetools import VERSION'",
}


@pytest.mark.timeout(600)
def test_claude_code_works_through_eight_tasks_three_at_a_time(folder, monkeypatch):
    toolchains.require()
    toolchains.use_local_wheels(monkeypatch)
    toolchains.cachetools(folder)
    items = (
        f"- [ ] {title}\n" + (f"  check: `{CHECKS[title]}`\n" if title in CHECKS else "")
        for title in COMMANDS
    )
    fill(folder, {"TODO.md": f"# Tonight\n\n{''.join(items)}"})
    for words in (["branch", "-M", "main"], ["add", "."], ["commit", "-m", "Plan the night"]):
        git(folder, *words)
    monkeypatch.setenv("PATH", str(folder / ".venv/bin"), prepend=":")
    answers = {BLOCKED: "BLOCKED: there is no Redis server.", RENAME: "The test names the old word."}

    with Provider(Backlog(COMMANDS, answers, RIVALS), price=(3, 15)) as server:
        words = [
            "--tasks",
            "TODO.md",
            "--agent",
            "claude",
            "--workspace",
            ".",
            "--until",
            CHECK,
            "--budget",
            20,
        ]
        words += ["--jobs", 3, "--branch", "night", "--base-url", server.url, "--price", "3,15"]
        parked = cli_json("run", *words, "--run-id", "night", status=4, cwd=folder)
        assert "The test names the old word." in parked["question"]["text"]
        cli("approve", "night", cwd=folder)
        result = cli_json("resume", "night", status=3, cwd=folder)

    assert result["headline"] == "7 of 8 tasks done, 1 blocked"
    assert (Decimal(str(result["cost"])), result["cost_uncertain"]) == (server.bill, 0)
    tasks = {task["title"]: task for task in cli_json("show", "night")["tasks"]}
    assert sorted(len(tasks[title]["runs"]) for title in RIVALS) == [1, 2]
    assert tasks[RENAME]["changed_tests"] == ["tests/test_cached.py"]
    assert (
        "no Redis server" in tasks[BLOCKED]["reason"]
        and "half_done" in cli("diff", tasks[BLOCKED]["run_id"]).stdout
    )
    assert sorted(subjects(folder)) == sorted(COMMANDS.keys() - {BLOCKED})
    assert not git(folder, "status", "--porcelain") and "half_done" not in git(
        folder, "diff", "main", "night"
    )
    for ticks, commit in enumerate(git(folder, "rev-list", "--reverse", "main..night").split(), 1):
        git(folder, "checkout", commit)
        toolchains.as_the_user(folder, CHECK)
        assert (folder / "TODO.md").read_text().count("[x]") == ticks
    toolchains.as_the_user(folder, "pytest -q && python -c 'from cachetools.keys import firstkey, lastkey'")
    report = cli("report", "night", "--markdown").stdout
    assert all(title in report for title in COMMANDS)
