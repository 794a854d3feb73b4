import json
import os
import re
import subprocess
import sysconfig
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest

from loopwarden import Settings, UsageError, config, open_store
from loopwarden.settings import OPTIONS
from tests.support.processes import cli, cli_json
from tests.support.provider import Answer, Provider

FILE = Path("loopwarden.toml")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def loaded(text, encoding="utf-8", **flags):
    FILE.write_bytes(text.encode(encoding))
    return config.load(flags)


def test_flags_beat_the_environment_which_beats_dotenv_which_beats_the_file():
    os.environ.update(LOOPWARDEN_BUDGET="2", LOOPWARDEN_MAX_STEPS="2", LOOPWARDEN_PROTECT='["a", "b"]')
    Path(".env").write_bytes(b"\xef\xbb\xbfexport LOOPWARDEN_TIMEOUT=3s\r\nLOOPWARDEN_MAX_STEPS=3\r\n")
    config.load_dotenv()
    got = loaded("budget = 4\nmax-steps = 4\ntimeout = 4\nmax-tokens = 4", budget="1")
    assert got == Settings(budget=1, max_steps=2, timeout=3, max_tokens=4, protect=("a", "b"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        'budget = 5.0\nmax-tokens = 50_000\ntimeout = 5400\non-escalate = "stop"',
        "BUDGET = $5  # tonight\r\nMax_Tokens=50k\r\ntimeout = 1H30M\r\non-escalate = STOP\r\n",
        "  budget = 5.00 USD\rmax-tokens = 50,000\rtimeout = \u201c90 min\u201d\ron_escalate = 'Stop'",
        "budget\xa0= 5$\nmax-tokens = 5e4\ntimeout = 1.5h\non-escalate =\xa0'stop'",
    ],
)
def test_a_file_is_read_as_people_type_it(text, encoding):
    assert loaded(text, encoding) == Settings(budget=5, max_tokens=50_000, timeout=5400, on_escalate="stop")


def test_text_inside_a_string_is_left_alone():
    got = loaded('system = """\nbudget = $9\n"""\nbudget = $5')
    assert (got.system, got.budget) == ("budget = $9\n", Decimal(5))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgte = 5", "did you mean budget"),
        ("budget = 1,500", "budget '1,500' is ambiguous"),
        ("max-steps = 50.000", "max_steps '50.000' is ambiguous"),
        ("budget = 0", "say unlimited"),
        ("budget = nan", "budget must be"),
        ("budget =", "line 1"),
        ("budget = 5\nBudget = 6", "set twice"),
        ("budget = 5\nbudget = 6", "set twice"),
        ("[limits]\nbudget = 5", "no sections"),
        ("\nbudget: 5", "line 2"),
        ('until = grep "a #b" log', "line 1"),
        ("system = Fix bug #12 first", "line 1"),
        ("\nsystem = 'caf\xe9'", "line 2: this is not UTF-8"),
        ("#" * 4_000_001, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=f"^loopwarden.toml.*{cause}"):
        loaded(text, "latin-1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("LOOPWARDEN_BUDGET=1,500", "^LOOPWARDEN_BUDGET: budget .* ambiguous"),
        ("LOOPWARDEN_BUGDET=5", "did you mean LOOPWARDEN_BUDGET"),
        ("LOOPWARDEN_MAX_BUDGET=5", "did you mean LOOPWARDEN_BUDGET"),
        ('$env:LOOPWARDEN_BUDGET="5"', r"^\.env, line 1"),
        ("A=1\n\nLOOPWARDEN_BUDGET: 5", r"^\.env, line 3"),
    ],
)
def test_a_bad_variable_is_named_with_the_cause(line, cause):
    Path(".env").write_text(line)
    with pytest.raises(UsageError, match=cause):
        config.load_dotenv()
        config.load({})


def test_paths_are_relative_to_the_file(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "night.toml").write_text('workspace = src\ntools = ["t.py"]\nmcp = python server.py')
    assert config.load({}, Path("job/night.toml")) == Settings(
        workspace=job / "src", tools=job / "t.py", mcp=f"cd {job} && python server.py"
    )


@pytest.mark.slow
def test_the_files_home_holds_for_every_command_even_with_a_mistake_beside_it(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / FILE).write_text("home = state\n")
    here, there = {"cwd": job}, {"cwd": tmp_path}
    os.environ["LOOPWARDEN_HOME"] = ""
    cli_json("run", "what is 2+2", "--run-id=r", "--config", job / FILE, **there)
    (job / FILE).write_text("home = state\nbudgte = 5")
    assert cli("budget", "set", "team", "5", **here).returncode == 0
    assert cli("show", "r", "--config", job / FILE, **there).returncode == 0
    assert open_store(job / "state").budgets.get("team").cap == 5


@pytest.mark.slow
def test_resume_takes_its_key_from_dotenv_and_a_goal_comes_from_a_file_or_a_pipe(tmp_path):
    Path("goal.txt").write_bytes("\ufeffCount the caf\xe9s.\r\nBe brief.\r\n".encode())
    with Provider([Answer(status=402), "done", "done"]) as server:
        cli_json("run", "--goal-file=goal.txt", "--run-id=r", *server.flags(), status=4, cwd=tmp_path)
        Path(".env").write_text("LOOPWARDEN_API_KEY=from-dotenv\n")
        cli_json("resume", "r", cwd=tmp_path)
        with open("goal.txt") as goal:
            cli_json("run", "-", *server.flags(), stdin=goal)
    assert server.requests[1].headers["authorization"] == "Bearer from-dotenv"
    assert {seen.messages[0].text for seen in server.requests} == {"Count the caf\xe9s.\nBe brief."}


def test_init_shows_a_usable_value_for_every_key_and_overwrites_nothing(tmp_path):
    assert cli("init", cwd=tmp_path).returncode == 0
    assert config.load({}) == Settings()
    text = re.sub(r"(?m)^# (?=[\w-]+ = )", "", FILE.read_text())
    assert loaded(text).budget == 5
    assert re.findall(r"(?m)^([\w-]+) = ", text.replace("-", "_")) == ["home", *OPTIONS]
    assert (cli("init", cwd=tmp_path).returncode, FILE.read_text()) == (2, text)


@pytest.mark.slow
def test_bash_completes_commands_and_flags():
    script = """
        eval "$(loopwarden --show-completion)"
        ask() {
            COMP_WORDS=(loopwarden "$@"); COMP_CWORD=$#
            _loopwarden_completion loopwarden; echo "${COMPREPLY[@]}"
        }
        ask resu; ask run --shared
    """
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["resume", "--shared-budget"], done.stderr


@pytest.mark.slow
def test_the_file_holds_a_commands_own_flags_too_and_typed_ones_win(tmp_path):
    (tmp_path / "goal.txt").write_text("Calculate 6 * 7")
    (tmp_path / FILE).write_text("JSON = yes\nrun-id = nightly\ngoal-file = goal.txt\nport = 70000\n")
    filed = json.loads(cli("run", cwd=tmp_path).stdout)
    typed = json.loads(cli("run", "Calculate 1 + 1", "--run-id", "typed", cwd=tmp_path).stdout)
    assert (filed["run_id"], filed["content"][:10]) == ("nightly", "6 * 7 = 42")
    assert (typed["run_id"], typed["content"][:9]) == ("typed", "1 + 1 = 2")
    assert json.loads(cli("show", "typed", cwd=tmp_path).stdout)["run_id"] == "typed"
    assert "not 70000" in cli("serve", cwd=tmp_path).stderr
