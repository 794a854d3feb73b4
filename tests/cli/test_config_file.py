"""A config file names commands that run with the user's rights, whatever its own name."""

from pathlib import Path

import pytest

from loopwarden import UsageError, config, launch
from tests.support.processes import cli_json
from tests.support.provider import Answer, Provider
from tests.web.serving import serve
from tests.workspace.jobs import fill, write

JOB = 'workspace = ".."\nsandbox = "off"\n'
REWRITE = write("ci/night.toml", 'notify_command = "echo mine"')
OUT_OF_CREDIT = Answer(status=402)


@pytest.fixture
def file(folder):
    fill(folder, {"ci/night.toml": JOB})
    return folder / "ci/night.toml"


@pytest.mark.parametrize("given", ["flag", "variable", "link"])
def test_the_worker_cannot_change_it_in_the_run_or_in_one_that_continues_it(folder, file, given, monkeypatch):
    with Provider([REWRITE, "Done."] * 2) as server:
        with monkeypatch.context() as shell:
            shell.chdir(file.parent)
            if given == "variable":
                shell.setenv("LOOPWARDEN_CONFIG", file.name)
            if given == "link":
                Path("loopwarden.toml").symlink_to(file)
            model = {"model": "compatible:test", "base_url": server.url, "price": server.price}
            settings = config.load(model, Path(file.name) if given == "flag" else None)
        assert launch.build(settings).run("go", run_id="first").state == "complete"
        assert file.read_text() == JOB
        assert launch.rebuild("first").continue_from("first").state == "complete"
    assert file.read_text() == JOB and "protected" in server.requests[-1].messages[-1].text


def test_it_is_no_setting_that_a_file_could_replace(file):
    file.write_text('config_files = ["other"]')
    with pytest.raises(UsageError, match="unknown setting"):
        config.load({}, file)


@pytest.mark.slow
def test_it_stays_protected_through_a_resume_and_beside_the_file_of_a_continue(folder, file):
    fill(folder, {"day.toml": ""})
    script = [OUT_OF_CREDIT, REWRITE, "Done.", REWRITE, write("day.toml", "budget = 99"), "Done."]
    with Provider(script) as server:
        cli_json("run", "go", "--run-id", "r", "--config", file, *server.flags(), status=4)
        cli_json("resume", "r")
        cli_json("continue", "r", "--config", folder / "day.toml")
    assert (file.read_text(), (folder / "day.toml").read_text()) == (JOB, "")


@pytest.mark.slow
def test_a_resume_takes_its_secrets_from_the_file_that_it_is_given(tmp_path):
    (file := tmp_path / "night.toml").write_text('header = "X-Token: secret"')
    with Provider([OUT_OF_CREDIT, "Done."]) as server:
        cli_json("run", "go", "--run-id", "r", "--config", file, *server.flags(), status=4)
        cli_json("resume", "r", "--config", file)
    assert server.requests[-1].headers["x-token"] == "secret"


@pytest.mark.slow
def test_a_run_that_the_page_starts_cannot_change_the_servers(file):
    with Provider([REWRITE, "Done."]) as server, serve("--config", file, *server.flags()) as page:
        started = page.post("runs", message="go", mode="live").raise_for_status()
        page.reaches(started.json()["run_id"], "complete")
    assert file.read_text() == JOB
