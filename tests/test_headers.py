import json

import pytest

from loopwarden import Agent, UsageError, open_store
from loopwarden.journal import events as ev
from loopwarden.models import HttpModel
from tests.gateway.programs import Served, body, post
from tests.models.asking import ask, every_format, failure
from tests.support.processes import cli
from tests.support.provider import KEYS, Answer, Provider

WORKSPACE = "anthropic-workspace-id"
SECRET = "proxy-secret-0123456789"


def stored(run_id):
    return json.dumps([entry.to_dict() for entry in open_store().events(run_id)])


@every_format
def test_headers_are_sent_with_each_call_and_a_fallback_of_the_same_provider_shares_them(format):
    with Provider(["a", "b"]) as server:
        model = server.model(format, headers={"Anthropic-Workspace-Id": "wrkspc_1"})
        ask(model), ask(model.stand_in(f"{model.name}-spare"))
    assert [seen.headers[WORKSPACE] for seen in server.requests] == ["wrkspc_1"] * 2


def test_the_gateway_sends_them_beside_the_programs_own_and_shows_the_program_no_secret():
    settings = {"header": [f"{WORKSPACE}: wrkspc_1", "anthropic-beta: ours", f"x-proxy: Bearer {SECRET}"]}
    theirs = {WORKSPACE: "wrkspc_other", "anthropic-beta": "theirs"}

    def program(serving):
        return post(serving, "messages", body("messages"), headers=theirs)

    with Provider([Answer(status=400, body={"error": {"message": f"bad {SECRET}"}})]) as server:
        run = Served(server, program, settings=settings).run()
    sent = server.requests[0].headers
    assert (sent[WORKSPACE], sent["anthropic-beta"]) == ("wrkspc_1", "theirs,ours")
    assert sent["x-proxy"] == f"Bearer {SECRET}"
    assert "bad [key]" in run.value.text and "bad [key]" in run.of(ev.ModelFailed)[0].error


def test_a_key_that_needs_a_workspace_says_which_setting_names_it():
    with Provider([Answer(status=400, body={"error": {"message": f"{WORKSPACE} is required"}})]) as server:
        error = failure(server.model("messages"))
    assert error.curable and "--header" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["flag", "variable", "config"])
def test_a_secret_value_is_not_stored_and_a_resume_gets_it_again(given, tmp_path, monkeypatch):
    lines = [f"{WORKSPACE}: wrkspc_1", f"x-proxy: {'${PROXY}' if given == 'variable' else SECRET}"]
    flags = [] if given == "config" else [word for line in lines for word in ("--header", line)]
    (tmp_path / "loopwarden.toml").write_text(f"header = {json.dumps(lines)}" if given == "config" else "")
    monkeypatch.setenv("PROXY", SECRET)
    with Provider([Answer(status=402), "done"]) as server:
        assert cli("run", "Work", "--run-id", "r", *server.flags(), *flags, cwd=tmp_path).returncode == 4
        if given == "flag":
            refused = cli("resume", "r", cwd=tmp_path)
            assert refused.returncode == 2 and "x-proxy was not stored" in refused.stderr
        assert cli("resume", "r", *(flags if given == "flag" else ()), cwd=tmp_path).returncode == 0
    sent = [(seen.headers[WORKSPACE], seen.headers["x-proxy"]) for seen in server.requests]
    assert sent == [("wrkspc_1", SECRET)] * 2 and SECRET not in stored("r")


def test_a_run_that_goes_on_at_another_provider_leaves_its_headers_behind(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEYS["ANTHROPIC_API_KEY"])
    with Provider([Answer(status=402), "done"]) as server:
        place = {"base_url": server.url, "price": (1, 2)}
        agent = Agent("compatible:test", header={"x-proxy": SECRET}, **place)
        parked = agent.run("Work")
        assert agent.resume(parked.run_id, model="anthropic:claude-test", **place).content == "done"
    assert [seen.headers.get("x-proxy") for seen in server.requests] == [SECRET, None]


@pytest.mark.parametrize(
    "header", [SECRET, f"x: {SECRET}\r\nhost: evil", f"x y: {SECRET}", "x: é", "x:", {"x": 1}, "Host: evil"]
)
def test_a_bad_header_is_refused_without_being_quoted(header):
    for make in (lambda: Agent("ollama:x", header=header), lambda: HttpModel("ollama:x", headers=header)):
        with pytest.raises(UsageError, match="header") as caught:
            make()
        assert SECRET not in str(caught.value)


def test_a_variable_that_is_not_set_is_refused_before_any_record():
    with pytest.raises(UsageError, match="needs NO_SUCH_VARIABLE"):
        Agent("ollama:x", header="x-proxy: ${NO_SUCH_VARIABLE}").run("Work")
    assert open_store().runs() == []
