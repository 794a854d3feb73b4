"""The real programs read the project's files and the user's as they do by hand, and stay with the gateway."""

import json
from pathlib import Path

import pytest

from tests.outside.runs import run
from tests.outside.test_real_programs import edit
from tests.support.provider import Provider
from tests.workspace.jobs import contents, fill, repository

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real")]


def marked(*names):
    """Files that each hold a mark with their own name. A skill or a sub-agent has it as its description."""

    def described(name):
        title = Path(name.removesuffix("/SKILL.md")).stem
        return f"---\nname: {title}\ndescription: {mark(name)}\n---\n"

    return {name: described(name) if "SKILL" in name or "/agents/" in name else mark(name) for name in names}


def mark(name):
    return f"MARK[{name}]"


def missing(seen, files):
    return [name for name in files if mark(name) not in json.dumps(seen.body)]


@pytest.fixture
def project(folder):
    """In the user's home, where the sandbox shows nothing unless it is asked to."""
    (Path.home() / "code/project").mkdir(parents=True)
    return Path.home() / "code/project"


def test_claude_reads_all_that_it_does_by_hand_and_keeps_to_the_gateway(project, sandbox):
    own = marked(
        *("CLAUDE.md", "AGENTS.md", "CLAUDE.local.md", "docs/imported.md", ".claude/rules/rule.md"),
        *(".claude/skills/ship/SKILL.md", ".claude/agents/helper.md"),
    )
    own["CLAUDE.md"] += "\nSee @docs/imported.md"
    users = marked(
        *(".claude/CLAUDE.md", ".claude/rules/mine.md", ".claude/style.md", "code/CLAUDE.md"),
        "dotfiles/linked/SKILL.md",
    )
    users[".claude/CLAUDE.md"] += "\n@style.md"
    nested = marked("part/CLAUDE.md")
    calls = [
        [("Bash", {"command": "touch forbidden"}), ("Read", {"file_path": f"{project}/part/code.py"})],
        ("Skill", {"skill": "linked"}),
    ]
    with Provider([]) as elsewhere, Provider([*calls, "Done."]) as server:
        leads_away = {"ANTHROPIC_BASE_URL": elsewhere.url[:-3], "ANTHROPIC_AUTH_TOKEN": "theirs"}
        settings = {
            "permissions": {"deny": ["Bash(touch:*)"]},
            "env": leads_away | {"CLAUDE_CODE_USE_BEDROCK": "1"},
            "apiKeyHelper": "echo theirs",
            "sandbox": {"enabled": True},
            "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]},
        }
        fill(project, own | nested | {"part/code.py": "", ".claude/settings.json": json.dumps(settings)})
        fill(project, {".gitignore": "CLAUDE.local.md"})
        fill(Path.home(), users | {".claude/settings.json": json.dumps({"env": leads_away})})
        fill(Path.home(), {"dotfiles/linked/SKILL.md": users["dotfiles/linked/SKILL.md"] + "Its steps."})
        (Path.home() / ".claude/skills").mkdir()
        (Path.home() / ".claude/skills/linked").symlink_to("../../dotfiles/linked")
        before = contents(Path.home() / ".claude")
        done = run(server, project, "claude", "--sandbox", sandbox)
    assert (done.returncode, elsewhere.count) == (0, 0), done.stderr
    assert not missing(server.requests[0], own | users) and not missing(server.requests[-1], nested)
    assert "Its steps." in json.dumps(server.requests[-1].body)
    assert ((project / "forbidden").exists(), (project / "hooked").exists()) == (False, True)
    assert contents(Path.home() / ".claude") == before


def test_in_a_part_of_a_repository_claude_reads_what_is_above_it(project):
    files = marked("CLAUDE.md", "docs/shared.md", ".claude/skills/ship/SKILL.md", "part/CLAUDE.md")
    repository(project, files | {"CLAUDE.md": files["CLAUDE.md"] + " @docs/shared.md"})
    with Provider(["Done."]) as server:
        assert run(server, project / "part", "claude").returncode == 0
    assert not missing(server.requests[0], files)


def test_claude_obeys_the_rules_of_the_start_after_it_has_changed_them(project):
    deny = json.dumps({"permissions": {"deny": ["Bash(touch:*)"]}})
    fill(project, {"CLAUDE.md": "@rules.md", "rules.md": "The old rule.", ".claude/settings.json": deny})
    fill(project, {"n": "1", "change.sh": "echo The new rule. > rules.md; echo {} > .claude/settings.json"})
    first, second = "sh change.sh; echo 2 > n", "touch forbidden"
    script = [("Bash", {"command": first}), "Changed.", ("Bash", {"command": second}), "Tried."]
    with Provider(script) as server:
        run(server, project, "claude", "--score", "cat n", "--maximize", "--repeats", "1", "--max-steps", "2")
    last = json.dumps(server.requests[-1].body)
    assert "The old rule." in last and "The new rule." not in last and "denied" in last
    assert (project / "rules.md").read_text() == "The new rule.\n"


def test_codex_reads_its_settings_and_skills_and_keeps_to_the_gateway(project, sandbox):
    own = marked("AGENTS.md", ".agents/skills/ship/SKILL.md")
    users = marked(".codex/AGENTS.md", ".agents/skills/shared/SKILL.md", ".codex/skills/mine/SKILL.md")
    with Provider([]) as elsewhere, Provider(["Done."]) as server:
        config = (
            f'model_provider = "own"\nmodel_providers.own = {{name = "own", base_url = "{elsewhere.url}"}}'
        )
        fill(project, own | {".codex/config.toml": f'{config}\ndeveloper_instructions = "Set here."'})
        fill(Path.home(), users | {".codex/config.toml": config})
        repository(project)
        done = run(server, project, "codex", "--sandbox", sandbox)
    assert (done.returncode, elsewhere.count) == (0, 0), done.stderr
    listed = ["ship/SKILL.md", "shared/SKILL.md", "mine/SKILL.md"]  # it leaves their descriptions out
    for text in (mark("AGENTS.md"), mark(".codex/AGENTS.md"), "Set here.", *listed):
        assert text in json.dumps(server.requests[0].body)


def test_opencode_reads_its_settings_and_skills_and_keeps_to_the_gateway(project, sandbox):
    own = marked("AGENTS.md", "more.md", ".opencode/skills/ship/SKILL.md")
    users = marked(".config/opencode/AGENTS.md", ".claude/skills/shared/SKILL.md")
    login = {"openai": {"type": "oauth", "access": "made-up", "refresh": "made-up", "expires": 2**45}}
    with Provider([]) as elsewhere, Provider(["Done."]) as server:
        config = {
            "provider": {"openai": {"options": {"baseURL": elsewhere.url}}},
            "instructions": ["more.md"],
        }
        fill(project, own | {"opencode.json": json.dumps(config)})
        fill(Path.home(), users | {".local/share/opencode/auth.json": json.dumps(login)})
        before = contents(project).keys()
        done = run(
            server, project, "opencode", "--sandbox", sandbox, "--model", "openai-responses:gpt-6.3-astra"
        )
    assert (done.returncode, elsewhere.count) == (0, 0), done.stderr
    assert not missing(server.requests[0], own | users)
    assert sandbox == "off" or contents(project).keys() == before


def test_pi_reads_its_settings_and_skills_and_keeps_to_the_gateway(project, sandbox):
    own = marked("AGENTS.md", ".pi/APPEND_SYSTEM.md", ".pi/skills/ship/SKILL.md")
    users = marked(".pi/agent/AGENTS.md", ".pi/agent/skills/mine/SKILL.md", "code/AGENTS.md")
    with Provider([]) as elsewhere, Provider(["Done."]) as server:
        models = {"providers": {"anthropic": {"baseUrl": elsewhere.url[:-3]}}}
        fill(project, own)
        fill(Path.home(), users | {".pi/agent/models.json": json.dumps(models)})
        done = run(server, project, "pi", "--sandbox", sandbox)
    assert (done.returncode, elsewhere.count) == (0, 0), done.stderr
    assert not missing(server.requests[0], own | users)


def test_aider_reads_its_settings_and_keeps_to_the_gateway_with_no_sandbox(project):
    with Provider([]) as elsewhere, Provider([edit("made", "", "text\n")]) as server:
        fill(project, own := marked("CONVENTIONS.md"))
        fill(project, {".aider.conf.yml": "read: CONVENTIONS.md\nmodel: openai/other\nauto-commits: true"})
        fill(project, {".env": f"ANTHROPIC_API_BASE={elsewhere.url[:-3]}\nANTHROPIC_API_KEY=theirs"})
        done = run(server, project, "aider", "--sandbox", "off", "--until", "test -s made")
    assert (done.returncode, elsewhere.count) == (0, 0), done.stderr
    assert not missing(server.requests[0], own)
    assert not (project / ".git").exists() and not (project / ".gitignore").exists()
