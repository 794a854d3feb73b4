import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from loopwarden import Agent, Image, Settings, UsageError, launch, open_store
from loopwarden.integrations.mcp import MCP
from loopwarden.testing import ScriptedModel
from loopwarden.workspace import Workspace
from tests.support.images import images_in, png
from tests.support.processes import cli_json, start, until
from tests.support.provider import Provider

SERVER = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]
COMMAND = shlex.join(SERVER)


def run(server, names, **options):
    agent, seen = (
        Agent(ScriptedModel([*((name, {}) for name in names), "done"]), extensions=[server], **options),
        [],
    )
    agent.on("tool_call", seen.append)
    return agent.run("go"), seen


@pytest.fixture
def url():
    with subprocess.Popen([*SERVER, "http"], stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        process.kill()


@pytest.mark.slow
def test_a_stdio_servers_pages_clashes_errors_and_death_are_handled(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    names = ["desk_calculate", "files_env", "fail", "die", *["search"] * 9]
    result, (clash, env, fail, die, search, *_) = run(MCP(f"GIVEN=1 {COMMAND}"), names)
    assert (clash.result, search.result) == ("calculate answered", "search answered")
    assert "GIVEN" in env.result and "OPENAI_API_KEY" not in env.result
    assert json.loads(fail.result) == {"error": "failed", "message": "fail answered"}
    assert json.loads(die.result)["error"] == "server_lost"
    assert result.stop_reason == "stuck"
    finished = open_store().events(result.run_id, kinds=["tool_finished"])
    assert {entry.event.effect for entry in finished} == {"write"}  # though the server says read-only


@pytest.mark.slow
def test_an_http_server_gets_its_secret_and_the_journal_does_not(url, home, monkeypatch):
    with pytest.raises(UsageError, match="401") as refusal:
        run(MCP(f"{url}?key=wrong-secret"), [])
    assert "wrong-secret" not in str(refusal.value)

    with Provider([("search", {}), "done"]) as model:
        given = {"model": "compatible:test", "base_url": model.url, "mcp": f"{url}?key=open-sesame"}
        result = launch.build(Settings().updated(given)).run("go")
    assert model.requests[1].results == ["search answered"]
    assert not any(b"open-sesame" in file.read_bytes() for file in home.iterdir())
    with pytest.raises(UsageError, match="was not stored"):
        launch.rebuild(result.run_id).continue_from(result.run_id)

    monkeypatch.setenv("DESK", "open-sesame")
    server = MCP(f'Authorization="Bearer ${{DESK}}" {url}')
    result, seen = run(server, ["sleep", "die", "search"], tool_timeout=1)
    assert [json.loads(each.result)["error"] for each in seen] == ["timeout", "server_lost", "server_down"]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.slow
def test_after_a_crash_the_server_is_gone_and_a_trusted_read_runs_again(tmp_path):
    pid, lease = tmp_path / "pid", {"LOOPWARDEN_LEASE": "1"}
    with Provider([("hang_once", {}), "done"]) as model:
        with start(
            "run",
            "go",
            "--run-id=r",
            "--mcp",
            COMMAND,
            "--trust-mcp",
            *model.flags(),
            cwd=tmp_path,
            env=lease,
        ) as first:
            until(lambda: pid.exists() and pid.read_text())
            first.kill()
        until(lambda: not alive(pid.read_text()), 20)
        until(lambda: not open_store().run("r").live)
        result = cli_json("resume", "r")  # from another folder
    assert (result["stop_reason"], model.requests[1].results) == ("completed", ["hang_once answered"])


@pytest.mark.slow
def test_a_server_that_cannot_be_used_is_named_before_any_model_call():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dead = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    for server, cause in [
        (MCP("no-such-program"), "there is no program"),
        (MCP("sh -c 'echo bad config >&2'"), "it said: bad config"),
        (MCP("sh -c 'cat >/dev/null'", connect_timeout=0.2), "did not answer"),
        (MCP("server ${NOT_SET}"), "needs the variable NOT_SET"),
        (MCP(dead), "cannot use the MCP server http"),
    ]:
        with pytest.raises(UsageError, match=cause):
            run(server, [])


@pytest.mark.parametrize(
    "line",
    [
        "https://me:s3cret@host/mcp",
        "https://host/mcp?a=true&k=s3cret",
        "https://host/s/s3cret0123456789abcdefgh/mcp",
        "GITHUB_TOKEN=s3cret server",
        "'Authorization=Bearer s3cret' https://host/mcp",
        "server --api-key s3cret",
        "server postgres://me:s3cret@db/x",
        "server s3cret0123456789abcdefgh",
        "server -ps3cret0123456789abcdefgh",
    ],
)
def test_a_literal_secret_is_not_stored_and_a_named_one_is_kept(line, monkeypatch):
    monkeypatch.setenv("DESK_PASSWORD", "s3cret0123456789abcdefgh")
    assert "s3cret" not in str(Settings(mcp=line).to_dict()) + MCP(line).need
    named = line.replace("s3cret0123456789abcdefgh", "${S}").replace("s3cret", "${S}")
    assert Settings(mcp=named).to_dict() == {"mcp": [named]}


@pytest.mark.slow
def test_a_workspace_protects_the_servers_script_but_not_its_data(tmp_path):
    (script := tmp_path / "work" / "my tools" / "server.py").parent.mkdir(parents=True)
    script.write_text(source := Path(SERVER[1]).read_text())
    (data := script.with_name("notes.db")).write_text("old")
    server = MCP(f"cd {shlex.quote(str(script.parent))} && {shlex.quote(sys.executable)} server.py notes.db")
    writes = [("write_file", {"path": str(file), "content": "new"}) for file in (script, data)]
    model = ScriptedModel([writes, "done"])
    result = Agent(model, extensions=[Workspace(tmp_path / "work"), server]).run("go")
    assert (result.tool_calls, script.read_text(), data.read_text()) == (2, source, "new")


@pytest.mark.slow
def test_a_servers_image_reaches_the_model_and_its_audio_is_named():
    with Provider([("snap", {"data": Image(png()).data}), "done"]) as server:
        Agent(server.model("messages"), extensions=[MCP(COMMAND)], budget=1).run("Look.")
    assert images_in(server.requests[1].body) == [png()]
    assert "snap answered" in (said := server.requests[1].results[0]) and "audio not shown" in said
