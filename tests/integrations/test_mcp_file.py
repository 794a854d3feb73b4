import json

import pytest

from loopwarden import Agent, Settings, UsageError, launch
from loopwarden.integrations.mcp import MCP
from loopwarden.processes import obstacle
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace
from tests.integrations.test_mcp import SERVER, run, url  # noqa: F401
from tests.support import unavailable
from tests.support.provider import Provider
from tests.workspace.jobs import git, read, results, shell, write

DESK = {"command": SERVER[0], "args": SERVER[1:]}


def listing(file, **servers):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"mcpServers": servers}))
    return file


@pytest.mark.slow
def test_a_files_servers_are_loaded_again_from_anywhere_and_its_secrets_are_not_stored(
    url,  # noqa: F811
    home,
    tmp_path,
    monkeypatch,
):
    listing(
        tmp_path / "project/.mcp.json",
        local=DESK | {"env": {"GIVEN": "${UNSET:-plain-s3cret}", "PORT": 80}},
        remote={"type": "http", "url": url, "headers": {"Authorization": "Bearer open-sesame"}},
        off={"command": "no-such-program", "disabled": True},
    )
    monkeypatch.chdir(tmp_path / "project")
    with Provider([("files_env", {}), "done", ("desk_search", {}), "done"]) as model:
        given = {"model": "compatible:test", "base_url": model.url, "mcp": ".mcp.json"}
        result = launch.build(Settings().updated(given)).run("go")
        monkeypatch.chdir(tmp_path)
        launch.rebuild(result.run_id).continue_from(result.run_id)
    env, found = model.requests[-1].results
    assert {"GIVEN", "PORT"} <= set(env.split()) and found == "search answered"
    stored = b"".join(file.read_bytes() for file in home.iterdir())
    assert b"open-sesame" not in stored and b"s3cret" not in stored


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "servers.json"),
        ('{"mcpServers": {"a": s3cret', "Invalid JSON.* line 1"),
        ('{"token": "s3cret"}', "mcpServers: Field required"),
        ('{"mcpServers": {}}', "names no MCP server"),
        ('{"servers": {"a": {"env": {"K": "s3cret"}}}}', "a in .* either a command or a url"),
        ('{"mcpServers": {"a": {"command": "x", "args": "s3cret"}}}', "a.args: "),
        ('{"mcpServers": {"a": {"type": "sse", "url": "s3cret"}}}', "a.type: "),
        ('{"mcpServers": {"a": {"command": "absent", "args": ["s3cret"]}}}', "a in .* no program absent"),
        ('{"mcpServers": {"a": {"command": "x", "args": ["${env:UNSET}"]}}}', "needs the variable UNSET"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_no_value_is_quoted(tmp_path, text, cause):
    if text:
        (tmp_path / "servers.json").write_text(text)
    with pytest.raises(UsageError, match=cause) as refusal:
        run(MCP(str(tmp_path / "servers.json")), [])
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("token", ["s3cret", "${HOME}"])
@pytest.mark.slow
def test_a_workspace_protects_the_file_and_hides_one_with_secrets(tmp_path, home, token):
    file = listing(tmp_path / "work/.mcp.json", desk=DESK | {"env": {"TOKEN": token}})
    if why := obstacle(file.parent):
        unavailable(why)
    before, change = file.read_text(), "cat .mcp.json; echo x > .mcp.json; rm .mcp.json; mv .mcp.json x"
    model = ScriptedModel([[read(".mcp.json"), write(".mcp.json", "{}"), shell(change)], "done"])
    Agent(model, extensions=[Workspace(file.parent, shell=True), MCP(str(file))]).run("go", run_id="job")
    shown, written, ran = results()
    (store,) = (head.parent for head in home.glob("snapshots/**/HEAD"))
    snapshots = git(store, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch-check")
    assert (file.read_text(), written) == (before, "refused")
    assert [token in shown, token in ran, f"blob {len(before)}" in snapshots] == [token != "s3cret"] * 3
