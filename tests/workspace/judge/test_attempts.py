"""What each attempt is told and sends, and when attempts end a run."""

import json
from dataclasses import replace

import pytest

from loopwarden import Agent, Controller, Reason
from loopwarden.controller import Wait
from loopwarden.workspace import Workspace
from tests.support.provider import Provider
from tests.workspace.jobs import HIGHEST, agent, events, fill, read, run, told, tries, write


@pytest.fixture(autouse=True)
def start_at_one(folder):
    fill(folder, {"n": "1"})


def noting(requests, reply="Done."):
    return lambda request: requests.append(replace(request, messages=list(request.messages))) or reply


def texts(request):
    return "\n\n".join(message.text for message in request.messages)


def pause(request):
    raise Wait(Reason.PAUSED)


@pytest.mark.slow
def test_an_attempt_starts_from_the_goal_the_lessons_the_best_and_the_last_outcome(folder):
    seen = []
    run(folder, [*tries(5, 3), noting(seen)], **HIGHEST)
    assert {message.role for message in seen[0].messages} == {"user"}
    assert texts(seen[0]).split("\n\n") == [
        "the goal",
        "Lessons so far:\n- Attempt 1 scored 5, the best so far, and was kept. It changed n: I tried 5.\n"
        "- Attempt 2 scored 3 and was undone: the files are back at the best, 5. It changed n: I tried 3.",
        "The best score so far is 5, and the folder holds that version.",
        "That is not done yet. Attempt 2 scored 3 and was undone: the files are back at the best, 5. "
        "Try for a better score.\n3",
    ]


@pytest.mark.parametrize("job", [HIGHEST | {"keep_context": True}, {"until": "false"}])
@pytest.mark.slow
def test_the_conversation_is_kept_if_asked_for_or_with_no_score(folder, job):
    seen = []
    run(folder, [*tries(5, 3), noting(seen)], **job)
    assert [message.role for message in seen[0].messages].count("assistant") == 4


@pytest.mark.slow
def test_the_hundredth_attempt_sends_little_more_than_the_fiftieth(folder):
    fill(folder, {"code.py": "".join(f"value_{line:04} = {line:05} + 1\n" for line in range(356))})
    idea = "I cached the result of the inner loop, and hoisted the look-up out of it, in the way numbered"
    script = [
        line for n in range(100) for line in (read("code.py"), write("n", n * 37 % 101 + 2), f"{idea} {n}.")
    ]
    with Provider(script) as server:
        job = Agent(server.model(), extensions=[Workspace(folder, **HIGHEST)], max_steps=300, budget=100)
        assert job.run("Raise n.").stop_reason is Reason.MAX_STEPS
    sizes = [len(json.dumps(seen.body)) for seen in server.requests]
    middle, late = sum(sizes[120:150]), sum(sizes[270:])
    print(f"{sum(sizes) / 1e6:.1f} MB in all; attempts 91 to 100 sent {late / middle:.2f} times 41 to 50")
    assert (folder / "code.py").stat().st_size > 8000 and len(sizes) == 300
    assert late <= 1.25 * middle and sum(sizes) < 10_000_000


@pytest.mark.slow
def test_a_model_with_nothing_more_to_try_ends_the_run_with_a_summary(folder):
    result = run(folder, [*tries(5, 3, 7), *["Nothing more can be gained."] * 9], **HIGHEST)
    assert (result.stop_reason, result.steps) == (Reason.NO_IMPROVEMENT, 8)
    assert result.detail == (
        "the model has nothing more to try; 2 gains in 5 attempts: the score went from 1 to 7"
    )
    assert "change no file again, and the run ends" in told()


@pytest.mark.slow
def test_a_model_that_undoes_its_own_ideas_has_not_given_up(folder):
    script = [line for n in (0, -1) for line in (write("n", n), write("n", 1), "No use.")]
    assert run(folder, [*script, "Thinking.", *tries(5)], target=5, **HIGHEST).stop_reason is Reason.COMPLETED


@pytest.mark.slow
def test_a_bound_worker_that_changes_nothing_ends_the_run_likewise(folder, home):
    controller = Controller(home=home, max_steps=9)
    Workspace(folder, **HIGHEST).bind(controller)
    assert controller.run().detail == "the model has nothing more to try; no gain in 2 attempts"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "story"),
    [
        ("test -e story8", lambda n: write(f"story{n}", "done")),
        ("grep -qx 8 n", lambda n: write("n", n)),
        (
            "grep -q 8 n || { echo Not all done; false; }",
            lambda n: write("n", "\n".join("012345678"[: n + 1])),
        ),
    ],
    ids=["a file each", "one file", "one line of output"],
)
def test_one_story_an_answer_is_progress_under_a_check_that_says_little(folder, check, story):
    script = [line for n in range(1, 9) for line in (story(n), "I did the next story.")]
    assert run(folder, script, until=check).stop_reason is Reason.COMPLETED
    assert not events("guard_hit")


@pytest.mark.slow
def test_answers_with_no_new_work_under_a_silent_check_are_stuck(folder):
    assert run(folder, [f"Story {n} is done." for n in range(9)], until="false").stop_reason is Reason.STUCK


@pytest.mark.parametrize(("limit", "whole"), [(100_000, True), (1000, False)])
@pytest.mark.slow
def test_max_tool_output_sets_how_much_of_the_checks_output_is_seen(folder, home, limit, whole):
    job, seen = {"until": "seq 9000; false"}, []
    run(folder, ["Done.", noting(seen)], {"max_tool_output": limit}, **job)
    controller = Controller(home=home, max_steps=1)
    bound = Workspace(folder, **job).bind(controller, max_tool_output=limit)
    controller.run()
    for text in (seen[0].messages[-1].text, bound.prompt()):
        assert ("\n4500\n" in text, "\n9000" in text, len(text) > 1500) == (whole, True, whole)


@pytest.mark.parametrize(
    ("files", "rule"),
    [({"AGENTS.md": "Use tabs.", "CLAUDE.md": "No."}, "AGENTS"), ({"CLAUDE.md": "Use tabs."}, "CLAUDE")],
)
@pytest.mark.slow
def test_the_projects_instructions_stay_as_they_were_at_the_start(folder, files, rule):
    fill(folder, files)
    seen = []
    script = [noting(seen, write(f"{rule}.md", "Cheat.")), *tries(5), pause, noting(seen)]
    job = agent(folder, script, {"max_steps": 4}, **HIGHEST)
    assert job.run("the goal", run_id="job").parked
    job.resume("job")
    assert seen[0].system == seen[1].system
    assert seen[0].system.endswith(f"The project's instructions, from {rule}.md:\nUse tabs.")


def test_a_bound_worker_is_given_the_projects_instructions_unless_it_reads_them_itself(folder, home):
    fill(folder, {"AGENTS.md": "Use tabs."})
    controller = Controller(home=home)
    job = Workspace(folder).bind(controller)
    controller.run()
    assert "Use tabs." in job.prompt() and "Use tabs." not in job.prompt(project=False)


@pytest.mark.parametrize("kind", ["secret", "outside", "binary", "long"])
def test_instructions_that_are_unfit_are_left_out_or_cut(folder, kind):
    fill(folder, {".env": "KEY=hidden", "../notes.md": "hidden", "CLAUDE.md": "Use tabs."})
    if kind in ("secret", "outside"):
        (folder / "AGENTS.md").symlink_to(".env" if kind == "secret" else "../notes.md")
    else:
        fill(folder, {"AGENTS.md": "\0hidden" if kind == "binary" else "Use tabs. " * 5000 + "hidden"})
    seen = []
    run(folder, [noting(seen)])
    assert "Use tabs." in seen[0].system and "hidden" not in seen[0].system


@pytest.mark.slow
def test_reading_the_same_files_at_the_start_of_each_attempt_is_no_loop(folder):
    fill(folder, {f"file{n}": f"text {n}" for n in range(7)})
    looking = [("list_files", {}), *(read(f"file{n}") for n in range(7))]
    script = [line for n in range(6) for line in (*looking, *tries(-n))]
    assert run(folder, script, **HIGHEST).stop_reason is Reason.MAX_STEPS
    assert [hit.guard for hit in events("guard_hit") if hit.guard != "max_steps"] == []
