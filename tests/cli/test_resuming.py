"""What a resume can change, and what it keeps."""

import pytest

from loopwarden import Agent, open_store
from loopwarden.controller import recorder
from loopwarden.errors import UsageError
from tests.support.processes import cli, cli_json
from tests.support.provider import Answer, Provider

RETIRED = Answer(status=404, body={"error": {"code": "model_not_found", "message": "no such model"}})
EMPTY = Answer(status=402)
TOOLS = """
from pathlib import Path
from loopwarden import tool

@tool(approval=True)
def write():
    Path("written").touch()
"""


@pytest.mark.slow
def test_a_switch_of_model_lasts_through_a_prune_and_a_plain_resume(home, monkeypatch):
    monkeypatch.setattr(recorder, "SNAPSHOT_EVENTS", 1)  # so that there is something to prune
    one, two, three = (("calculate", {"expression": f"{n}+1"}) for n in range(3))
    with Provider([one, RETIRED, two, EMPTY, three, EMPTY, "done"]) as server:
        agent = Agent("compatible:old", base_url=server.url, price="1,2", budget=1)
        assert "--model" in agent.run("go", run_id="r").detail
        refused = cli("resume", "r", "--model", "compatible:new", "--say", "never said")
        assert (refused.returncode, "no price is known" in refused.stderr) == (2, True)
        changes = ["--model", "compatible:new", "--price", "1,2", "--max-output-tokens", "500"]
        assert cli_json("resume", "r", *changes, "--say", "hint", status=4)["stop_reason"] == "no_credit"
        assert agent.resume("r").stop_reason == "no_credit"
        assert open_store(home).prune(0)
        assert cli_json("resume", "r")["cost"] == float(server.bill)
    sent = [(seen.body["model"], seen.cap) for seen in server.requests]
    assert sent == [("old", 8192)] * 2 + [("new", 500)] * 5
    assert [turn.text for turn in server.requests[-1].messages if turn.role == "user"] == ["go", "hint"]
    assert open_store(home).run("r").model == "compatible:new"


def test_a_resume_cannot_change_the_bounds():
    with Provider([EMPTY]) as server:
        agent = Agent(server.model(), budget=1)
        agent.run("go", run_id="r")
        with pytest.raises(UsageError, match="cannot change budget"):
            agent.resume("r", budget=100)


@pytest.mark.slow
def test_say_reaches_a_parked_run_from_another_process():
    with Provider([EMPTY, "done"]) as server:
        agent = Agent(server.model())
        agent.run("go", run_id="r")
        assert "resume it from its own program" in cli("say", "r", "hint").stderr
        assert "needs the model" in cli("resume", "r").stderr
        assert "not read yet  hint" in cli("show", "r").stdout
        agent.resume("r")
    assert server.requests[-1].messages[-1].text == "go\n\nhint"


@pytest.mark.slow
def test_tools_work_in_the_folder_that_the_run_was_started_in(tmp_path, home):
    (tmp_path / "tools.py").write_text(TOOLS)
    with Provider([("write", {}), "done"]) as server:
        cli_json("run", "go", "--run-id", "r", "--tools", "tools.py", *server.flags(), cwd=tmp_path, status=4)
        open_store(home).answer("r", approved=True)
        cli_json("resume", "r")
    assert ((tmp_path / "written").exists(), (home / "written").exists()) == (True, False)
