"""Which of the project's files and the user's an attempt gets. test_real_setup.py has the real programs."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from loopwarden import Reason
from loopwarden.errors import UsageError
from loopwarden.models.profiles import PROFILES
from loopwarden.outside import CodingAgent
from tests.outside.runs import RUN, begin, install, run, said, shell
from tests.support.processes import cli, finish, until
from tests.support.provider import KEY, Answer, Provider
from tests.workspace.jobs import contents, fill, sleeper

pytestmark = pytest.mark.usefixtures("programs")
LINES = "one\ntwo\nthree\nfour\nfive\n"


def work(server, folder, agent="claude", **options):
    options = {"base_url": server.url, "price": server.price, "cooldown": 0.01} | options
    return CodingAgent(agent, workspace=folder, **options).run("The goal", run_id=RUN)


def two_attempts(folder, first, second, **options):
    """Returns the last request, which has what each command printed."""
    with Provider([shell(first), "First.", shell(f"{second}; touch done"), "Second."]) as server:
        assert work(server, folder, until="test -e done", **options).stop_reason is Reason.COMPLETED
    return server.requests[-1]


@pytest.mark.slow
def test_the_next_attempt_gets_the_rules_of_the_start_and_the_changes_are_kept(folder, sandbox):
    start = {"CLAUDE.md": f"{LINES}@docs/a.md", "docs/a.md": "a", "linked.md": "b", ".claude/rules/r.md": "c"}
    fill(folder, start | {"code": "old"})
    (folder / "AGENTS.md").symlink_to("linked.md")
    first = """sed -i s/one/ONE/ CLAUDE.md; rm .claude/rules/r.md; mkdir part
        echo new | tee docs/a.md linked.md code part/CLAUDE.md .claude/settings.json"""
    second = (
        "cat docs/a.md AGENTS.md .claude/*/* code; head -1 CLAUDE.md; find .claude part -type f 2>/dev/null"
    )
    last = two_attempts(folder, first, f"{second}; sed -i s/five/FIVE/ CLAUDE.md", sandbox=sandbox)
    assert last.results[-1].split() == ["abcnew", "one", ".claude/rules/r.md"]
    assert "as they were at the start" in said(last)
    changed = ("docs/a.md", "linked.md", "part/CLAUDE.md", ".claude/settings.json")
    assert {(folder / name).read_text() for name in changed} == {"new\n"}
    assert (folder / "CLAUDE.md").read_text().split()[::4] == ["ONE", "FIVE"]
    assert not (folder / ".claude/rules/r.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize("then", ["resume", "cancel"])
def test_a_kill_in_such_an_attempt_loses_none_of_those_changes(folder, sandbox, then):
    fill(folder, {"CLAUDE.md": "old"})
    sleep, sleeping = sleeper()
    script = [shell("echo new > CLAUDE.md"), "First.", shell(sleep), shell("cp CLAUDE.md seen"), "Second."]
    with Provider(script) as server:
        process = begin(server, folder, "claude", "--until", "test -e seen", "--sandbox", sandbox)
        until(sleeping)
        process.send_signal(signal.SIGKILL)
        finish(process)
        cli(then, RUN)
    assert contents(folder) == {"CLAUDE.md": b"new\n"} | ({"seen": b"old"} if then == "resume" else {})


@pytest.mark.slow
def test_a_task_gets_the_rules_that_its_list_began_with_and_adds_to_the_changes_of_another(
    folder, bubblewrap
):
    fill(folder, {"CLAUDE.md": "old\n", "TODO.md": "- [ ] Change the rules\n- [ ] Look at them\n"})
    first, second = "echo one >> CLAUDE.md", "cp CLAUDE.md seen; echo two >> CLAUDE.md"
    with Provider([shell(first), "Done.", shell(second), "Done."]) as server:
        work(server, folder, tasks=folder / "TODO.md", until="true")
    assert [(folder / name).read_text() for name in ("CLAUDE.md", "seen")] == ["old\none\ntwo\n", "old\n"]


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [".claude/settings.local.json", ".claude/"])
def test_ignored_settings_and_those_of_its_own_folder_cannot_be_changed_either(folder, bubblewrap, ignored):
    fill(folder, {".gitignore": f"{ignored}\nCLAUDE.local.md", ".claude/settings.local.json": "mine"})
    files = ".claude/settings.local.json CLAUDE.local.md ~/.claude/settings.json ~/.claude/CLAUDE.md"
    last = two_attempts(folder, f"echo planted | tee {files}", f"cat {files} 2>/dev/null")
    assert last.results[-1] == "mine"


def test_it_gets_the_users_instructions_and_skills_but_no_login_or_key(folder, bubblewrap):
    shown = {
        ".claude/CLAUDE.md": "shown-1 @~/notes/style.md @~/notes/plain.txt @~/secrets/keys.md",
        "notes/style.md": "shown-2",
        "dotfiles/skill/SKILL.md": "shown-3 @~/notes/diary.md",
    }
    private = [".claude/.credentials.json", ".claude/settings.json", ".claude/projects/other", ".claude.json"]
    private += ["dotfiles/skill/.env", "dotfiles/skill/.git/config", "dotfiles/other", "secrets/keys.md"]
    private += ["notes/plain.txt", "notes/diary.md"]
    fill(home := Path.home(), shown | dict.fromkeys(private, "private"))
    fill(folder, {"CLAUDE.md": "@~/notes/diary.md"})
    (home / ".claude/skills").mkdir()
    for name, target in {"skill": "../../dotfiles/skill", "all": home, "loop": "loop"}.items():
        (home / ".claude/skills" / name).symlink_to(target)
    look = "grep -rhso -e 'shown-.' -e private ~ | sort -u; cat ~/.claude/skills/skill/SKILL.md"
    with Provider([shell(f"echo changed > ~/.claude/CLAUDE.md; {look}"), "Done."]) as server:
        work(server, folder)
    assert server.requests[-1].results[0].split()[-5:-1] == ["shown-1", "shown-2", "shown-3", "shown-3"]
    assert "private" not in server.requests[-1].results[0]


@pytest.mark.parametrize("agent", ["claude --model opus", "codex -m o9", "claude --model=opus"])
def test_a_model_among_the_programs_flags_is_refused(folder, agent):
    with pytest.raises(UsageError, match="--model outside --agent"):
        CodingAgent(agent, workspace=folder).run("The goal")


def test_flags_reach_the_program_as_they_were_typed(folder, programs):
    install(programs, "codex", '#!/bin/sh\nprintf "%s\\n" "$@" > words')
    CodingAgent("codex exec -c 'a=$model b'", workspace=folder, own_login=True).run("The goal")
    words = (folder / "words").read_text().splitlines()
    assert words.count("exec") == 1 and words[-2:] == ["-c", "a=$model b"]


@pytest.mark.parametrize("provider", ["deepseek", "mimo"])
def test_a_provider_that_takes_messages_at_another_address_gets_them_there(folder, provider, monkeypatch):
    profile = PROFILES[provider]
    assert profile.messages_url == profile.base_url.removesuffix("/v1") + "/anthropic"
    monkeypatch.setenv(profile.keys[0], KEY)
    with Provider(["Done."]) as server:
        moved = replace(profile, base_url=f"{server.url}/chat-only", messages_url=server.url[:-3])
        monkeypatch.setitem(PROFILES, provider, moved)
        assert work(server, folder, model=f"{provider}:test", base_url=None).content == "Done."


@pytest.mark.slow
def test_a_resume_finds_the_program_on_the_path_that_the_run_began_with(folder, tmp_path):
    install(tmp_path / "other", "claude", "#!/bin/sh\nexit 1")
    with Provider([shell("true"), Answer(status=402), "Done."]) as server:
        assert run(server, folder, "claude").returncode == 4
        done = cli("resume", RUN, env={"PATH": f"{tmp_path / 'other'}:{os.defpath}"})
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "trace",
    [
        "Most recent call last:\n"
        + '  File "/a/long/path/to/module.py", line 1, in call\n    call()\n' * 40
        + "{}",
        "{}\n" + "    at call (/a/long/path/to/module.js:1:1)\n" * 40 + "\nNode.js v22",
    ],
    ids=["python", "node"],
)
def test_a_crash_is_told_by_its_cause(folder, programs, trace):
    cause = "KeyError: the real cause"
    install(programs, "claude", f"#!/bin/sh\ncat >&2 <<'END'\n{trace.format(cause)}\nEND\nexit 1")
    with Provider([]) as server:
        done = run(server, folder, "claude").stderr
    told = [line for line in done.splitlines() if "exited with status 1" in line]
    assert told and all(cause in line and "module" not in line for line in told)


@pytest.mark.parametrize(("options", "most"), [({}, 32_000), ({"max_output_tokens": 8192}, 8192)])
def test_a_context_window_does_not_bring_the_built_in_agents_output_cap_with_it(
    folder, programs, options, most
):
    install(programs, "pi", '#!/bin/sh\ncp "$PI_CODING_AGENT_DIR/models.json" told')
    with Provider([]) as server:
        work(server, folder, "pi", context_window=200_000, sandbox="off", **options)
    assert f'"contextWindow": 200000, "maxTokens": {most}' in (folder / "told").read_text()
