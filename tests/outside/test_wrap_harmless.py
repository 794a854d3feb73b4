"""`wrap` does not harm the program that it wraps."""

import json
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from loopwarden import Reason, UsageError, open_store
from loopwarden.outside import Wrapper, wrap
from loopwarden.testing import ManualClock
from tests.outside.runs import COMMAND, RUN, STAND_IN, begin, said, shell
from tests.support.processes import cli, finish, until
from tests.support.provider import KEY, Answer, Provider
from tests.workspace.jobs import sleeper

BATCH = [sys.executable, str(Path(__file__).with_name("batch.py"))]
ASK = [*STAND_IN, "Hello"]
LOOK = ("look", {})


def wrapped(server, command, **options):
    options = {"base_url": server.url, "price": server.price, "cooldown": 0.01} | options
    return wrap(list(map(str, command)), run_id=RUN, **options)


def logged(tmp_path, command):
    """The command, and a function that says how often it was started."""
    log = tmp_path / "starts"
    return ["sh", "-c", f'echo >> {log}; exec "$@"', "sh", *command], lambda: log.read_text().count("\n")


@pytest.mark.slow
def test_a_batch_that_fits_its_budget_finishes_with_no_question(capfd):
    with Provider(lambda _: Answer("ok", output_tokens=905), price=(0, 10)) as server:
        done = wrapped(server, [*BATCH, 100, 1000], budget="0.93")
    assert (done.stop_reason, done.cost, done.detail) == (Reason.COMPLETED, Decimal("0.905"), "")
    assert capfd.readouterr().out.count(" stop\n") == 100


@pytest.mark.slow
def test_with_wait_out_the_command_lives_through_an_outage_of_hours_and_the_user_is_told(tmp_path, caplog):
    clock, (command, starts) = ManualClock(), logged(tmp_path, ASK)
    ends = clock.now() + 3 * 3600
    night = {"wait_out": "6h", "notify_command": f"sh -c 'cat; echo' >> {tmp_path}/messages", "clock": clock}
    caplog.set_level("INFO", "loopwarden")
    with Provider(lambda _: Answer(status=503) if clock.now() < ends else "Back.") as server:
        wrapper = Wrapper(command, base_url=server.url, price=server.price, **night)
        done = wrapper.run(wrapper.goal)
    assert (done.stop_reason, done.content, starts()) == (Reason.COMPLETED, "Back.", 1)
    messages = filter(None, (tmp_path / "messages").read_text().splitlines())
    assert [json.loads(each)["event"] for each in messages] == ["waiting", "ended"]
    assert "waiting_out" in caplog.text


@pytest.mark.slow
def test_a_command_that_gives_up_during_an_outage_fails_the_run_and_is_not_started_again(tmp_path):
    impatient = "import socket, runpy, sys; socket.setdefaulttimeout(2)"
    impatient += "; runpy.run_path(sys.argv[1], None, '__main__')"
    command, starts = logged(tmp_path, [sys.executable, "-S", "-c", impatient, *ASK[2:]])
    with Provider(lambda _: Answer(status=429, headers={"retry-after": "600"})) as server:
        done = wrapped(server, ["sh", "-c", '"$@"; true', "sh", *command], wait_out="6h")
    assert (done.stop_reason, starts()) == (Reason.ERROR, 1) and "would wait no longer" in done.detail


@pytest.mark.parametrize("approved", [True, False])
def test_after_any_park_the_command_runs_again_only_if_a_person_says_yes_to_that(approved, tmp_path):
    command, starts = logged(tmp_path, ASK)
    with Provider([Answer(status=402), "Done."]) as server:
        wrapper = Wrapper(command, base_url=server.url, price=server.price)
        assert wrapper.run(wrapper.goal, run_id=RUN).stop_reason is Reason.NO_CREDIT
        for _ in range(2):
            assert "Run it again from its start" in wrapper.resume(RUN).question.text and starts() == 1
        wrapper.approve(RUN) if approved else wrapper.deny(RUN)
        done = wrapper.resume(RUN)
    assert (done.exit_status, starts()) == ((0, 2) if approved else (3, 1))


@pytest.mark.slow
def test_the_programs_own_output_cap_is_kept_while_money_allows(capfd):
    with Provider([Answer("long", output_tokens=30_000), Answer("longer", output_tokens=40_000)]) as server:
        done = wrapped(server, [*BATCH, 2, 32_000], budget=50)
    assert [seen.cap for seen in server.requests] == [32_000] * 2
    assert (capfd.readouterr().out, done.stop_reason, done.detail) == ("0 stop\n1 length\n", "completed", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cap", "options", "remark"),
    [
        (32_000, {"budget": "0.02"}, "the budget cut 1 reply short"),
        (
            32_000,
            {"max_output_tokens": 500},
            "the limit of 500 tokens (--max-output-tokens) cut 1 reply short",
        ),
        (0, {}, "the limit of 16,384 tokens (--max-output-tokens) cut 1 reply short"),
    ],
)
def test_any_cut_of_ours_is_in_the_result_though_a_later_reply_is_whole(cap, options, remark):
    # The first reply is billed for less input than was held, which leaves money for the second.
    def script(seen):
        return "short" if seen.number else Answer("long", output_tokens=30_000)

    with Provider(script, price=(20, 1)) as server:
        done = wrapped(server, [*BATCH, 2, cap, "--long-first"], **options)
    assert (done.stop_reason, done.detail) == (Reason.COMPLETED, remark)


@pytest.mark.slow
@pytest.mark.parametrize("looping", [0, 9])
def test_a_loop_stops_only_its_own_conversation(looping, capfd):
    def script(seen):
        return LOOK if not seen.results or seen.messages[0].text == f"Item {looping}" else "Done."

    with Provider(script) as server:
        done = wrapped(server, [*BATCH, 10, 100, "--tools"])
    lines = capfd.readouterr().out.splitlines()
    assert "this conversation was stopped" in lines.pop(looping) and [x[2:] for x in lines] == ["stop"] * 9
    assert (done.stop_reason, done.detail) == (Reason.COMPLETED, "stopped 1 conversation that looped")
    assert server.count == 9 * 2 + 5


@pytest.mark.parametrize("script", ['"$@"', '"$@"; true'])
def test_a_program_that_does_nothing_but_loop_is_stuck_whatever_its_status(script):
    with Provider(lambda _: shell("true")) as server:
        done = wrapped(server, ["sh", "-c", script, "sh", *ASK])
    assert (done.stop_reason, server.count) == (Reason.STUCK, 5)


@pytest.mark.slow
def test_a_program_that_sends_a_stopped_conversation_for_ever_is_ended(tmp_path):
    source = Path(STAND_IN[-1]).read_text().replace("sys.exit(error.read().decode())", "return ask(messages)")
    (tmp_path / "stubborn.py").write_text(f"import sys; sys.setrecursionlimit(10**6)\n{source}")
    with Provider(lambda _: shell("true")) as server:
        done = wrapped(server, [sys.executable, tmp_path / "stubborn.py", "Hello"])
    assert (done.stop_reason, server.count) == (Reason.STUCK, 5)


@pytest.mark.parametrize("calls_tools", [False, True])
def test_what_a_person_says_is_sent_or_reported_as_unread(calls_tools):
    def script(seen):
        if seen.number == 0:
            open_store().say(RUN, "Use blue")
        return shell("true") if calls_tools and seen.number == 0 else "Done."

    with Provider(script) as server:
        done = wrapped(server, ASK)
    assert ("Use blue" in said(server.requests[-1])) is calls_tools
    assert ("no model read 1 message of yours" in done.detail) is not calls_tools


@pytest.mark.parametrize("status", [0, 3])
def test_the_result_says_when_no_call_came_through(status):
    assert wrap(["sh", "-c", f"exit {status}"]).detail.endswith("no model call came through the gateway")


KEYS = """
    GROQ_API_KEY MISTRAL_API_KEY XAI_API_KEY TOGETHER_API_KEY TOGETHERAI_API_KEY AZURE_OPENAI_API_KEY
    AZURE_API_KEY AZURE_OPENAI_AD_TOKEN FIREWORKS_AI_API_KEY CO_API_KEY HF_TOKEN AWS_BEARER_TOKEN_BEDROCK
    GOOGLE_GENERATIVE_AI_API_KEY CLAUDE_CODE_OAUTH_TOKEN ANTHROPIC_AUTH_TOKEN OPENAI_API_KEY_2 LLM_API_KEY
    NEW_PROVIDER_API_KEY API_KEY CLOUDFLARE_API_KEY
""".split()  # noqa: SIM905
OTHERS = ["GITHUB_TOKEN", "TAVILY_API_KEY", "AZURE_STORAGE_KEY", "HF_HOME", "LLM_MAX_TOKENS", "COCO_KEY"]
OTHERS += ["AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS", "LANGSMITH_API_KEY"]


def environment(tmp_path, *flags):
    done = cli("wrap", *flags, "--", "env", cwd=tmp_path)
    return dict(line.partition("=")[::2] for line in done.stdout.splitlines()), done.stderr


def test_a_variable_that_names_a_folder_of_keys_does_not_take_the_paths_through_it(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEYS_DIR", str(tmp_path))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / ".venv"))
    assert wrap(["sh", "-c", 'test -n "$VIRTUAL_ENV"']).stop_reason == "completed"


@pytest.mark.slow
def test_no_providers_key_is_passed_on_unless_env_names_it(tmp_path, monkeypatch):
    for number, name in enumerate((*KEYS, *OTHERS)):
        monkeypatch.setenv(name, f"a-long-secret-{number:03}")
    monkeypatch.setenv("A_COPY", "Bearer a-long-secret-000")
    monkeypatch.setenv("ODD_NAME", "gsk_" + "x" * 52)
    monkeypatch.setenv("ODDER", "sk-" + "x" * 32)
    (tmp_path / ".env").write_text("CEREBRAS_API_KEY=from-the-file")
    seen, told = environment(tmp_path)
    assert seen.keys() & {*KEYS, *OTHERS, "A_COPY", "ODD_NAME", "ODDER", "CEREBRAS_API_KEY"} == set(OTHERS)
    assert "GROQ_API_KEY" in told and "--env" in told and "a-long-secret" not in told
    seen, _ = environment(tmp_path, "--env", "GROQ_API_KEY", "--env", "CEREBRAS_API_KEY")
    assert (seen["GROQ_API_KEY"], seen["CEREBRAS_API_KEY"]) == ("a-long-secret-000", "from-the-file")
    assert "MISTRAL_API_KEY" not in seen


CLOUD_CALL = """
import os, sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
try:
    opener.open(os.environ[sys.argv[1]] + "/chat/completions", sys.argv[2].encode())
except OSError as error:
    print(error.read().decode())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "opener"),
    [
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_REGION"),
        ("GOOGLE_VERTEX_BASE_URL", "GOOGLE_CLOUD_PROJECT"),
        ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_a_clouds_model_service_is_closed_unless_env_opens_it(address, opener, monkeypatch, capfd):
    request = '{"model": "dear", "messages": [{"role": "user", "content": "Hi"}]}'
    command = [sys.executable, "-S", "-c", CLOUD_CALL, address, request]
    with Provider(["Hi."]) as cloud:
        monkeypatch.setenv(opener, "somewhere")
        monkeypatch.setenv(address, cloud.url)
        closed = wrap(command)
        assert (closed.stop_reason, cloud.count) == ("error", 0)
        assert f"--env {opener}" in closed.detail and f"--env {opener}" in capfd.readouterr().out
        assert (wrap(command, env=opener).stop_reason, cloud.count) == ("completed", 1)


def test_a_command_that_is_given_the_real_key_still_goes_through_the_gateway():
    with Provider(["Hi."]) as server:
        command = ["sh", "-c", f'[ "$ANTHROPIC_API_KEY" = {KEY[:5]}"{KEY[5:]}" ] && "$@"', "sh", *ASK]
        done = wrapped(server, command, env="ANTHROPIC_API_KEY")
    assert (done.content, done.cost) == ("Hi.", server.bill)


def test_env_refuses_a_variable_that_is_not_set():
    with pytest.raises(UsageError, match="NO_SUCH_VARIABLE, which is not set"):
        wrap(["true"], env="NO_SUCH_VARIABLE")


@pytest.mark.slow
def test_the_temporary_folder_of_a_killed_run_is_removed_by_the_next(folder, tmp_path, monkeypatch):
    (tmp_path / "t").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "t"))
    sleep, sleeping = sleeper()
    with Provider([shell(sleep)]) as server:
        process = begin(server, folder, COMMAND, "--budget", "1")
        until(sleeping)
        process.kill()
        finish(process)
    assert list((tmp_path / "t").iterdir())
    assert cli("wrap", "--", "true").returncode == 0
    assert not list((tmp_path / "t").iterdir())
