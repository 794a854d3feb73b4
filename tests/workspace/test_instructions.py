"""The project's instructions, as the built-in agent gets them."""

import pytest

from tests.workspace.jobs import fill, repository, run


def system(folder):
    seen = []
    run(folder, [lambda request: seen.append(request.system) or "Done."])
    return seen[0]


def test_imports_are_loaded_once_each_from_the_importing_files_folder(folder):
    top = (
        "See @docs/rules.md, and @docs/with\\ space.md. Not `@quoted.md`, me@host.md or\n```\n@fenced.md\n```"
    )
    files = {"docs/rules.md": "Rule one. @more.md @../AGENTS.md", "docs/more.md": "Rule two. @rules.md"}
    files |= {"docs/with space.md": "Rule three."}
    fill(folder, {"AGENTS.md": top} | files | dict.fromkeys(("quoted.md", "fenced.md", "host.md"), "Rule 0."))
    rules = [line.partition(".")[0] for line in system(folder).splitlines() if line.startswith("Rule")]
    assert rules == ["Rule one", "Rule two", "Rule three"]


@pytest.mark.parametrize("path", ["../outside.md", "~/home.md", "secrets/keys.md", ".env", "link.md"])
def test_an_import_opens_nothing_private(folder, path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    fill(folder, dict.fromkeys(("../outside.md", "../home.md", "secrets/keys.md", ".env"), "Private."))
    fill(folder, {"AGENTS.md": f"Use tabs. @{path}"})
    (folder / "link.md").symlink_to(".env")
    assert "Use tabs." in (text := system(folder)) and "Private." not in text


def test_a_part_of_a_repository_gets_those_above_it_first(folder):
    files = {"AGENTS.md": "Top rule. @docs/a.md", "docs/a.md": "Shared rule.", "part/CLAUDE.md": "Own rule."}
    repository(folder, files | {"other/AGENTS.md": "Other rule."})
    fill(folder, {"../AGENTS.md": "Outside rule."})
    rules = [line.split()[0] for line in system(folder / "part").splitlines() if " rule." in line]
    assert rules == ["Top", "Shared", "Own"]
