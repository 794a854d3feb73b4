"""The coding agents themselves, against the test server. conftest.py isolates each test."""

import functools
import json
import shlex
import signal
import time
from decimal import Decimal
from pathlib import Path

import pytest

from loopwarden import Reason, open_store
from tests.outside.runs import RUN, begin, events, result, run, said
from tests.support import toolchains
from tests.support.processes import cli, finish, until
from tests.support.provider import KEY, Answer, Provider
from tests.test_readme import command_in
from tests.workspace.jobs import attempts, contents, fill, repository, sleeper

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real")]
both = pytest.mark.parametrize("program", ["claude", "codex"])
each = pytest.mark.parametrize("program", ["claude", "codex", "opencode"])

TWO_LINES = ("--until", "test $(wc -l < lines) = 2 || { echo one more line; false; }")
DEAR = {"price": (0, 100)}
THIRTY_CENTS = 3000  # tokens of output, at that price
BUGS = {
    "return self.__maxsize": "return -self.__maxsize",
    "return self.__ttl\n": "return -self.__ttl\n",
    "return self.__choice\n": "return None\n",
}


def shell(seen, command, **answer):
    """A call of the program's own shell tool."""
    if "Bash" in seen.tools:
        call = "Bash", {"command": command}
    elif "bash" in seen.tools:
        call = "bash", {"command": command, "description": "Work"}
    else:
        call = "exec_command", {"cmd": command}
    return Answer(calls=[call], **answer)


def add_a_line(seen):
    return "I added a line." if seen.messages[-1].role == "tool" else shell(seen, "echo line >> lines")


def sub_agents(seen):
    tasks = [f"part_{number}" for number in range(4)]
    if "Agent" in seen.tools:
        return [
            ("Agent", {"description": task, "prompt": task, "run_in_background": False}) for task in tasks
        ]
    if "task" in seen.tools:
        return [("task", {"description": task, "prompt": task, "subagent_type": "general"}) for task in tasks]
    new = {"fork_turns": "none"}
    return [("collaboration.spawn_agent", new | {"task_name": task, "message": task}) for task in tasks]


@pytest.mark.parametrize("program", ["claude", "codex", "opencode", "pi"])
def test_it_finishes_the_job_and_gets_the_checks_output_in_its_own_conversation(program, folder):
    (folder / "AGENTS.md").write_text("Indent with tabs.")
    with Provider(add_a_line) as server:
        done = run(server, folder, program, *TWO_LINES, "--budget", "5")
    assert (done.returncode, done.stdout) == (0, "I added a line.\n"), done.stderr
    assert (result().steps, result().tool_calls, result().cost) == (2, 2, server.bill)
    last = server.requests[-1]
    assert len(last.results) == 2 and "The goal" in said(last) and "one more line" in said(last)
    assert json.dumps(last.body).count("Indent with tabs.") == 1
    assert sorted(path.name for path in folder.iterdir()) == ["AGENTS.md", "lines"]


def edit(name, old, new):
    """A reply in which aider finds an edit."""
    return f"{name}\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n"


def test_aider_finishes_the_job_and_leaves_only_its_work(folder):
    repository(folder, {"AGENTS.md": "Indent with tabs.", "code.py": "def name(): pass\n"})
    replies = [edit("lines", "", "one\n"), edit("lines", "one\n", "one\ntwo\n")]
    with Provider(lambda seen: replies["one more line" in said(seen) and seen.number > 0]) as server:
        done = run(server, folder, "aider", *TWO_LINES, "--budget", "5")
    assert (done.returncode, done.stdout.strip()) == (0, replies[1].strip()), done.stderr
    assert (result().steps, result().cost) == (2, server.bill)
    last = server.requests[-1]
    assert "Indent with tabs." in said(last) and "def name" in said(last) and "temperature" not in last.body
    assert sorted(path.name for path in folder.iterdir()) == [".git", "AGENTS.md", "code.py", "lines"]
    assert ".aider" not in done.stderr


@pytest.mark.parametrize("program", ["pi", "aider"])
def test_one_that_exits_with_0_when_it_is_refused_still_stops_at_the_cap(program, folder):
    def script(seen):
        if program == "aider":
            return Answer(f"Thought {seen.number}.", output_tokens=THIRTY_CENTS * 2)
        return shell(seen, f"echo {seen.number}", output_tokens=THIRTY_CENTS * 2)

    flags = ["--until", "false", "--budget", "0.61", "--on-escalate", "continue"]
    with Provider(script, **DEAR) as server:
        done = run(server, folder, program, *flags, "--model", "compatible:test")
    assert (done.returncode, result().stop_reason) == (3, Reason.BUDGET), done.stderr
    assert Decimal("0.6") <= server.bill == result().cost <= Decimal("0.61")


def test_pi_speaks_the_format_of_openais_models(folder):
    with Provider(add_a_line) as server:
        done = run(
            server, folder, "pi", "--until", "test -e lines", "--model", "openai-responses:gpt-6.3-astra"
        )
    assert done.returncode == 0 and server.requests[0].format == "responses", done.stderr


@pytest.mark.parametrize("program", ["opencode", "pi"])
def test_it_is_told_the_context_window(program, folder):
    """It then asks for a shorter reply than the gateway would allow."""
    with Provider(["Done."]) as server:
        sizes = ["--context-window", "24000", "--max-output-tokens", "16000"]
        done = run(server, folder, program, "--model", "compatible:test", *sizes)
    assert done.returncode == 0 and server.requests[0].cap == 6000, done.stderr


def test_codex_knows_every_setting_that_it_is_given(folder):
    with Provider(["Done."]) as server:
        done = run(server, folder, "codex --strict-config", "--context-window", "64000")
    assert done.returncode == 0, done.stderr


def test_flags_for_the_program_are_passed_on(folder):
    with Provider(["Done."]) as server:
        done = run(server, folder, "claude --effort low")
    assert done.returncode == 0 and server.requests[0].body["output_config"]["effort"] == "low", done.stderr


def test_the_readmes_command_works_as_written(folder, tmp_path, monkeypatch):
    """Only the server's address is added. The model is the default, at its listed price."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pytest").write_text("#!/bin/sh\ntest -e lines")
    (tmp_path / "bin/pytest").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    with Provider(add_a_line) as server:
        words = shlex.split(command_in("README.md", "--agent").replace("\\\n", ""))[1:]
        monkeypatch.setenv("LOOPWARDEN_HOME", "")
        done = cli(*words, "--json", cwd=folder, env={"LOOPWARDEN_BASE_URL": server.url})
    assert done.returncode == 0, done.stderr
    assert "claude" in words and json.loads(done.stdout)["cost"] > 0


def test_the_readmes_job_mends_a_real_project_and_installs_a_package_on_the_way(folder, monkeypatch):
    """The install is editable, so a copy at another path would test the user's broken code."""
    toolchains.require()
    toolchains.use_local_wheels(monkeypatch)
    toolchains.cachetools(folder)
    source = folder / "src/cachetools/keys.py"
    sound = f"{source.read_text()}\nimport six\n"
    source.write_text(sound.replace("map(type, args)", "map(bool, args)"))
    installed = contents(folder / ".venv")
    monkeypatch.setenv("PATH", str(folder / ".venv/bin"), prepend=":")
    monkeypatch.setenv("LOOPWARDEN_HOME", "")
    mend = "sed -i 's/map(bool, args)/map(type, args)/' src/cachetools/keys.py"
    commands = ["pip install six", "pytest -q | tail -1", f"{mend} && git commit -am Mend"]

    def script(seen):
        return shell(seen, commands[len(seen.results)]) if len(seen.results) < len(commands) else "Mended."

    with Provider(script) as server:
        words = shlex.split(command_in("README.md", "--agent").replace("\\\n", ""))[1:]
        done = cli(*words, "--json", cwd=folder, env={"LOOPWARDEN_BASE_URL": server.url})
    assert done.returncode == 0, done.stderr
    installing, failing, _ = server.requests[-1].results
    assert "Successfully installed six" in installing and " failed, " in failing
    assert (source.read_text(), contents(folder / ".venv")) == (sound, installed)
    assert ".venv" in json.loads(done.stdout)["handover"]


def test_a_night_that_improves_regresses_and_runs_out_of_money_leaves_the_best(folder, monkeypatch):
    toolchains.require()
    toolchains.use_local_wheels(monkeypatch)
    toolchains.cachetools(folder)
    monkeypatch.setenv("PATH", str(folder / ".venv/bin"), prepend=":")
    source = "src/cachetools/__init__.py"
    sound = (folder / source).read_text()
    assert all(line in sound for line in BUGS)

    def with_bugs(*numbers):
        bugs = [list(BUGS.items())[number] for number in numbers]
        return functools.reduce(lambda text, bug: text.replace(*bug), bugs, sound)

    versions = [with_bugs(1, 2), with_bugs(2), with_bugs(0, 2), "import nothing\n"]
    fill(folder, {source: with_bugs(0, 1, 2), **{f"tries/{n}": text for n, text in enumerate(versions)}})

    def script(seen):
        if seen.messages[-1].role == "tool":
            return Answer("I tried something.", output_tokens=2000)
        command = f"cp tries/{min(len(seen.results), 3)} {source}"
        return shell(seen, command, output_tokens=2000)

    flags = [
        "--until",
        "pytest -q",
        "--budget",
        "1.7",
        "--on-escalate",
        "continue",
        "--max-output-tokens",
        2000,
    ]
    with Provider(script, **DEAR) as server:
        done = run(server, folder, "claude", *flags)
    assert (done.returncode, result().stop_reason, result().cost) == (3, Reason.BUDGET, server.bill), (
        done.stderr
    )
    assert (folder / source).read_text() == with_bugs(2)
    start, first, best, worse, broken = (each["tests"] for each in attempts(RUN))
    assert 80 <= start["failed"] <= 100 and broken["passing"] < worse["passing"] < best["passing"]
    assert result().headline == f"{best['passing']} of {best['total']} tests pass, up from {start['passing']}"
    assert result().headline in done.stderr
    trend = ", ".join(str(each["passing"]) for each in (start, first, best, worse, broken))
    assert f"Passing, from the start on: {trend}." in cli("report", RUN).stdout


@each
@pytest.mark.parametrize("delegating", [False, True], ids=["alone", "with four sub-agents"])
def test_it_is_billed_at_most_the_cap(program, delegating, folder):
    def script(seen):
        if delegating and seen.number == 0:
            return sub_agents(seen)
        if (
            "spawn_agent" in seen.tools and "The goal" in said(seen) and delegating
        ):  # it does not wait unasked
            return "collaboration.wait_agent", {}
        return shell(seen, f"echo {seen.number}", output_tokens=THIRTY_CENTS, latency=0.3 * delegating)

    flags = ["--until", "false", "--budget", "1", "--on-escalate", "continue"]
    with Provider(script, **DEAR) as server:
        done = run(server, folder, program, *flags, "--max-output-tokens", THIRTY_CENTS)
    assert (done.returncode, result().stop_reason) == (3, Reason.BUDGET), done.stderr
    assert Decimal("0.9") <= server.bill <= 1 and result().cost == server.bill
    conversations = {asked.conversation for asked in events("asked")}
    assert len(conversations) > 2 if delegating else len(conversations) == 1


@both
def test_a_loop_is_nudged_and_stopped(program, folder):
    with Provider(lambda seen: shell(seen, "cat missing")) as server:
        run(server, folder, program, "--until", "false", "--budget", "5")
    assert result().stop_reason is Reason.STUCK
    hits = events("guard_hit")
    assert (hits[0].verdict, hits[-1].verdict) == ("nudge", "stop")
    nudged = [hits[0].evidence in json.dumps(seen.body).replace('\\"', '"') for seen in server.requests]
    assert nudged == [False] * 3 + [True] * 2


@both
def test_an_escalation_parks_and_after_approve_the_conversation_goes_on(program, folder):
    def script(seen):
        if len(seen.results) == 2:
            return "Done."
        return shell(seen, f"echo {seen.number} >> lines", output_tokens=None if seen.results else 8500)

    with Provider(script, **DEAR) as server:
        assert run(server, folder, program, *TWO_LINES, "--budget", "1").returncode == 4
        assert (result().stop_reason, server.count) == (Reason.ESCALATION, 1)
        assert cli("approve", RUN, "--budget", "2").returncode == 0
        done = cli("resume", RUN)
    assert done.returncode == 0, done.stderr
    assert (result().steps, result().tool_calls, result().cost) == (1, 2, server.bill)
    assert server.count == 3


@both
def test_kill_9_leaves_no_process_and_resume_goes_on(program, folder):
    sleep, sleeping = sleeper()
    commands = iter(["echo one >> lines", f"setsid {sleep} & {sleep}", "echo two >> lines"])
    before = processes()
    with Provider(lambda seen: shell(seen, each) if (each := next(commands, "")) else "Done.") as server:
        process = begin(server, folder, program, *TWO_LINES, "--budget", "5")
        until(lambda: sleeping() == 2)
        process.send_signal(signal.SIGKILL)
        finish(process)
        until(lambda: processes() <= before)
        done = cli("resume", RUN)
    assert done.returncode == 0, done.stderr
    assert (folder / "lines").read_text() == "one\ntwo\n"
    assert "echo one" in json.dumps(server.requests[-1].body)


def processes():
    """The test has a process namespace of its own, so these are all ours."""
    return {path.name for path in Path("/proc").glob("[0-9]*")}


@both
def test_the_models_shell_finds_no_real_key_and_no_way_out(program, folder, home):
    (folder / ".env").write_text(f"ANTHROPIC_API_KEY={KEY}\n")
    (Path.home() / ".profile").write_text(f"export OPENAI_API_KEY={KEY}\n")
    places = f".env {Path.home()} {home} $HOME /tmp /proc/[0-9]*/environ /proc/[0-9]*/cmdline"

    def script(seen):
        port = server.url.split(":")[2].partition("/")[0]
        # The brackets keep the search from finding its own words.
        search = f"grep -rlsa '{KEY[:-1]}[{KEY[-1]}]' {places}"
        reach = f"(echo > /dev/tcp/127.0.0.1/{port}) 2>/dev/null && echo reached || echo unreachable"
        control = "grep -lsa 'sk-loopwarde[n]' /proc/self/environ"
        return "Done." if seen.results else shell(seen, f"{{ {search}; {reach}; {control}; }} > found")

    with Provider(script) as server:
        assert run(server, folder, program, "--until", "true", "--budget", "5").returncode == 0
    assert (folder / "found").read_text().split() == ["unreachable", "/proc/self/environ"]


def test_with_its_own_login_claude_waits_for_the_reset_that_it_reports(folder):
    """The login is made up, and its settings lead Claude Code to the test server."""
    reset = int(time.time()) + 3600
    status = {"status": "rejected", "reset": reset, "representative-claim": "five_hour"}
    limited = Answer(status=429, headers={f"anthropic-ratelimit-unified-{k}": v for k, v in status.items()})
    with Provider(lambda seen: limited if seen.results else add_a_line(seen)) as server:
        login = {"accessToken": "made-up-login", "expiresAt": (reset + 10**6) * 1000}
        login |= {"scopes": ["user:inference"], "subscriptionType": "pro"}
        (own := Path.home() / ".claude").mkdir()
        (own / ".credentials.json").write_text(json.dumps({"claudeAiOauth": login}))
        (own.parent / ".claude.json").write_text('{"hasCompletedOnboarding": true}')
        (own / "settings.json").write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": server.url[:-3]}}))
        process = begin(None, folder, "claude", "--own-login", *TWO_LINES)
        until(lambda: process.poll() is not None or (server.count and result().resume_at))
        assert result().stop_reason is Reason.WAITING_OUT and reset <= result().resume_at < reset + 10
        cli("cancel", RUN)
        finish(process)
    assert {seen.headers["authorization"] for seen in server.requests} == {"Bearer made-up-login"}
    assert (folder / "lines").exists()
    assert "made-up-login" not in json.dumps([entry.to_dict() for entry in open_store().events(RUN)])


def test_with_its_own_login_codex_waits_when_the_model_is_at_capacity(folder):
    full = Answer(status=503, body={"error": {"code": "server_is_overloaded", "message": "Overloaded"}})
    with Provider(lambda seen: add_a_line(seen) if seen.number < 2 else full) as server:
        provider = f'name = "own", base_url = "{server.url}", requires_openai_auth = true'
        provider += ", request_max_retries = 0, stream_max_retries = 0"
        config = f'model_provider = "own"\nmodel_providers.own = {{{provider}}}\nfeatures.plugins = false'
        login = json.dumps({"OPENAI_API_KEY": "made-up-login"})
        fill(Path.home(), {".codex/auth.json": login, ".codex/config.toml": config})
        done = run(
            None, folder, "codex", "--own-login", *TWO_LINES, "--wait-out", "1", "--model-retries", "1"
        )
    assert (done.returncode, result().stop_reason) == (4, Reason.OUTAGE), done.stderr
    assert "at capacity" in result().detail and (folder / "lines").exists()


@pytest.mark.parametrize("program", ["codex", "opencode"])
def test_with_its_own_login_it_finishes_the_job(program, folder):
    """Codex also meets its plan's limit on the way. opencode would wait for that by itself."""
    limit = {
        "error": {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": int(time.time()) + 60}
    }
    limited = program == "codex"

    def script(seen):
        return Answer(status=429, body=limit) if limited and seen.number == 1 else add_a_line(seen)

    with Provider(script) as server:
        provider = f'name = "own", base_url = "{server.url}", requires_openai_auth = true'
        options = {"anthropic": {"options": {"baseURL": server.url}}}
        files = {
            ".codex/auth.json": json.dumps({"OPENAI_API_KEY": "made-up-login"}),
            ".codex/config.toml": f'model_provider = "own"\nmodel_providers.own = {{{provider}}}\n'
            "features.plugins = false\nanalytics.enabled = false",
            ".local/share/opencode/auth.json": json.dumps(
                {"anthropic": {"type": "api", "key": "made-up-login"}}
            ),
            ".config/opencode/opencode.json": json.dumps({"provider": options}),
        }
        fill(Path.home(), files)
        model = [] if limited else ["--model", "anthropic:claude-sonnet-4-5"]
        done = run(None, folder, program, "--own-login", "--until", "test -e lines", *model)
    assert (done.returncode, done.stdout) == (0, "I added a line.\n"), done.stderr
    assert all("made-up-login" in json.dumps(seen.headers) for seen in server.requests)
    assert len(events("model_failed")) == limited and "echo line" in json.dumps(server.requests[-1].body)
