"""The sandbox as the model meets it: scratch, git, time limits and GPUs."""

import pytest

from loopwarden.processes import running
from tests.workspace.jobs import agent, attempts, contents, events, fill, pause, results, run, shell
from tests.workspace.test_commands import outputs


@pytest.mark.slow
def test_scratch_lasts_for_the_run_and_no_check_or_later_run_sees_it(folder, home, bubblewrap):
    make = "echo 'echo hello' > /tmp/s.sh; mkdir -p /tmp/cache/a; chmod 500 /tmp/cache"
    script = [shell(make), shell("sh /tmp/s.sh"), pause, shell("sh /tmp/s.sh; true"), "done"]
    job = agent(folder, script, shell=True, until="! test -e /tmp/s.sh")
    assert job.run("the goal", run_id="job").parked
    assert not job.resume("job").degraded
    assert results()[1:] == ["hello"] * (len(results()) - 1) and len(results()) >= 3
    assert not list(home.glob("copies/*/layers/tmp"))


def test_a_command_cannot_replace_the_way_to_a_workspace_in_tmp(folder, bubblewrap):
    top = f"/tmp/{folder.parts[2]}"
    swap = f"test -d {top} && mv {top} /tmp/moved 2>/dev/null; chmod 0 /tmp"
    assert outputs(folder, swap, "ls /tmp/moved 2>/dev/null; touch made")[1] == "ok, with no output"
    assert contents(folder) == {"made": b""}


def test_the_model_can_shorten_the_time_limit_of_one_command_but_not_lengthen_it(folder):
    calls = [("shell", {"command": "sleep 60", "timeout_seconds": limit}) for limit in (0.1, 999, 0)]
    run(folder, [calls, "done"], shell=True, command_timeout=0.5)
    stopped = [f"It was stopped at its time limit of {limit}s." for limit in (0.1, 0.5)]
    assert results() == [*stopped, "invalid_arguments"]


def test_a_larger_limit_on_results_shows_more_of_a_command(folder):
    (shown,) = outputs(folder, "seq 15000", settings={"max_tool_output": 100_000})
    assert shown.split() == [str(number) for number in range(1, 15001)]


@pytest.mark.parametrize("kept", [100, 5000], ids=["as it is read", "as it is shown"])
def test_no_part_of_a_key_is_shown_where_output_is_cut(folder, monkeypatch, kept):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-" + "Zq" * 20)
    monkeypatch.setattr(running, "_KEPT_BYTES", kept)
    fill(folder, {"keys": key * 60})
    (shown,) = outputs(folder, "cat keys", settings={"max_tool_output": 300})
    assert "cut ...]" in shown and "Zq" not in shown and "qZ" not in shown


@pytest.fixture
def gpu(tmp_path, monkeypatch, bubblewrap):
    """A real device, under a name that the sandbox does not show."""
    (tmp_path / "nvidia0").symlink_to("/dev/zero")
    monkeypatch.setattr("loopwarden.processes.sandbox.sandbox.GPU_DEVICES", [f"{tmp_path}/nvidia*"])
    monkeypatch.setenv("DEVICE", str(tmp_path / "nvidia0"))
    return {"env": "DEVICE", "score": 'set -o pipefail; head -c 7 "$DEVICE" | wc -c', "maximize": True}


@pytest.mark.parametrize("settings", [{"gpu": True}, {"sandbox": "off"}])
def test_a_score_can_use_the_gpu_if_that_is_allowed(folder, gpu, caplog, settings):
    run(folder, ["done"], **gpu, **settings)
    assert attempts()[0]["score"] == 7
    assert "--gpu" not in caplog.text


def test_a_score_that_fails_with_the_gpu_hidden_is_warned_of_before_any_spend(folder, gpu, caplog):
    run(folder, [lambda _: f"warned: {'--gpu' in caplog.text}"], **gpu)
    assert attempts()[0]["score"] is None
    assert events("replied")[0].message.text == "warned: True"


def test_a_score_that_needs_no_gpu_gets_no_warning(folder, gpu, caplog):
    run(folder, ["done"], score="echo 1", maximize=True)
    assert "--gpu" not in caplog.text
