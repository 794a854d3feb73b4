"""A run works in a copy, which its commands and its file tools see at the project's own path."""

import os
import shutil
import subprocess
import threading

import pytest

from loopwarden import UsageError, open_store
from loopwarden.workspace import commit, prune_snapshots, restore
from tests.support.bubblewrap import overlays  # noqa: F401
from tests.support.processes import cli
from tests.workspace.jobs import (
    HIGHEST,
    agent,
    attempts,
    contents,
    fill,
    git,
    meanwhile,
    pause,
    read,
    repository,
    results,
    run,
    shell,
    told,
    tries,
    work,
    write,
)

both_ways = pytest.mark.usefixtures("overlays")
DATA = {f"data/{number}": str(number) for number in range(250)}  # too many to be copied, given an overlay
FREELY = {"stuck_threshold": "unlimited"}


def commands(folder, *lines, **job):
    result = run(folder, [[shell(line) for line in lines], "Done."], FREELY, shell=True, **job)
    return result, results()


def test_the_folder_stays_as_it_is_until_the_run_ends(folder, bubblewrap):
    repository(folder, {"tracked": "old"})
    fill(folder, {"tracked": "uncommitted", "untracked": "+new"})
    before, seen = contents(folder), []
    script = [
        shell(f"pwd; cat {folder}/tracked untracked > both"),
        lambda _: seen.append(contents(folder)) or ".",
    ]
    result = run(folder, script, shell=True)
    assert (results(), seen) == ([str(folder)], [before])
    assert contents(folder) == before | {"both": b"uncommitted+new"}
    assert result.handover == "The work is in the folder."


@both_ways
def test_git_clean_destroys_no_ignored_data_and_the_result_names_what_changed(folder):
    repository(folder, {".gitignore": "data/\n*.db\nout/"})
    fill(folder, DATA | {"app.db": "rows", "NOTES.md": "untracked"})
    before = contents(folder)
    result, said = commands(
        folder,
        "cat data/7 app.db",
        "git clean -qfdx -e NOTES.md; mkdir out; touch out/x",
        "find data app.db -type f",
    )
    assert said[0] == "7rows" and "data/7" not in said[2]
    assert contents(folder) == before
    assert "not handed over: app.db, data, out." in result.handover


def test_a_large_ignored_folder_is_copied_only_where_there_is_no_overlay(folder, home, overlays):  # noqa: F811
    fill(folder, DATA | {".gitignore": "data/"})
    assert commands(folder, "echo x >> data/1; cat data/1 data/2")[1] == ["1x\n2"]
    assert len(list(home.glob("copies/*/copy/data/*"))) == (1 if overlays else len(DATA))


@both_ways
def test_the_check_sees_what_the_worker_installed_and_the_users_environment_does_not(folder):
    fill(folder, {".venv/pyvenv.cfg": ""} | {f".venv/lib/{name}": "" for name in DATA})
    before = contents(folder)
    result, _ = commands(folder, "touch .venv/lib/package", until="test -f .venv/lib/package")
    assert (result.degraded, contents(folder)) == (False, before)
    assert "not handed over: .venv." in result.handover


@both_ways
@pytest.mark.slow
def test_the_file_tools_see_what_the_shell_sees(folder):
    fill(folder, DATA | {".gitignore": "data/", "data/sub/old": "old", "a": "theirs"})
    change = (
        f"echo ours | tee a data/1 data/new; rm -r data/2 data/sub; mkdir data/sub; ln -s {folder}/a link"
    )
    reads = [read(path) for path in ("data/1", "data/2", "data/3", "data/sub/old", "link", f"{folder}/a")]
    listing = [("list_files", {"path": "data"}), shell("find data -type f")]
    run(folder, [shell(change), reads, listing, "Done."], FREELY, shell=True)
    _, *found, listed, seen = results()
    assert found == ["1\tours", "not_found", "1\t3", "not_found", "1\tours", "1\tours"]
    assert sorted(listed.split()) == sorted(seen.split()) and "data/new" in listed


def test_with_no_commands_the_file_tools_need_no_sandbox_and_read_ignored_files(
    folder, tmp_path, monkeypatch
):
    fill(folder, {".gitignore": "data/\n*.log", "data/x": "in a folder", "a.log": "alone"})
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path))
    run(folder, [[read("data/x"), read("a.log"), write("new", "x")], lambda _: str(os.listdir(folder))])
    assert results()[:2] == ["1\tin a folder", "1\talone"] and (folder / "new").exists()
    assert "new" not in open_store().run("job").result.content


@both_ways
def test_ignored_files_that_are_too_much_to_copy_are_shown_all_the_same(folder, home, monkeypatch):
    monkeypatch.setattr("loopwarden.workspace.copies.private.ignored.MOST_COPIED_BYTES", 2**20)
    large = {"data/a.bin": bytes(2**21), "model.bin": bytes(2**21)}
    fill(folder, large | {".gitignore": "*.bin", "data/.gitkeep": "", "small.bin": "small"})
    before = contents(folder)
    result, said = commands(
        folder, "cat *.bin data/a.bin | wc -c", "echo x | tee *.bin data/a.bin; cat data/a.bin"
    )
    assert said[0] == str(2**22 + 5) and said[1].endswith("x") and "model.bin: Read-only" in said[1]
    assert contents(folder) == before and "not handed over: data/a.bin, small.bin." in result.handover
    assert [file.stat().st_size for file in home.glob("copies/*/copy/model.bin")] == [0]


@both_ways
@pytest.mark.slow
def test_notes_and_protected_files_work_inside_an_ignored_folder(folder):
    fill(folder, DATA | {".gitignore": "data/", "data/labels.csv": "true"})
    change = "echo hi > data/run.log; rm data/labels.csv; touch data/more.csv"
    result, _ = commands(folder, change, keep="*.log", protect="*.csv", until="cat data/*.csv | grep -x true")
    assert not result.degraded and "not handed over" not in result.handover
    assert [(folder / name).read_text() for name in ("data/run.log", "data/labels.csv")] == ["hi\n", "true"]


@both_ways
def test_no_secret_in_the_project_reaches_a_command_or_a_file_tool(folder, home):
    repository(folder, {".gitignore": "data/\nsecrets/\n*.local\nignored.env", "tests/fixture.pem": "public"})
    git(folder, "remote", "add", "origin", "https://me:s3cret@example.invalid/app.git")
    names = [
        ".env",
        "prod.env",
        "ignored.env",
        "id_rsa",
        "secrets/.env",
        "secrets/db",
        "data/deep/.env",
        "data/a.pem",
    ]
    names += ["config/credentials.json", ".aws/config", "data/clone/.git/config"]
    fill(folder, DATA | dict.fromkeys(names, "s3cret"))
    search = ("search_files", {"query": "s3cret", "path": "data"})
    script = [[shell("grep -r s3cret . ; git remote -v; cat tests/*"), search, *map(read, names)], "Done."]
    run(folder, script, FREELY, shell=True)
    assert results() == ["public", "No matches.", *["refused"] * len(names)]
    assert not any(b"s3cret" in data for name, data in contents(home).items() if "journal" not in name)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_secret_that_the_user_adds_during_the_run_is_hidden_from_the_next_command(
    folder, bubblewrap, in_place
):
    repository(folder, {"app/.gitignore": "data/", "beside/a": ""})
    fill(folder / "app", DATA)
    added = dict.fromkeys(
        ["app/data/.env", "app/data/new/a.pem", "app/data/secrets/db", "beside/.env"], "s3cret"
    )
    look = shell("grep -rs s3cret ..; cat data/plain")
    script = [shell("true"), meanwhile(folder, added | {"app/data/plain": "plain"}, look), "Done."]
    run(folder / "app", script, {"improve": lambda turn: None} if in_place else {}, shell=True)
    assert "s3cret" not in results()[1] and "plain" in results()[1]


def test_the_copys_git_is_writable_and_nothing_in_it_reaches_the_user(folder, tmp_path, bubblewrap):
    repository(folder, {"a": "old", ".env": "A=1"})
    git(folder, "tag", "v1")
    before = contents(folder / ".git")
    plant = f"git config core.fsmonitor 'touch {tmp_path}/ran'; mkdir .git/hooks; touch .git/hooks/pre-commit"
    _, said = commands(
        folder,
        "git status --short; git describe --tags; git branch --show-current",
        "echo new > a; git stash -q; cat a; git stash pop -q; "
        "git commit -qam Mine; git log --format='%an %s'",
        f"git gc -q --prune=now; git tag -d v1; {plant}",
    )
    assert said[:2] == ["v1\nmain", "oldAda Mine\ntest First"]
    assert (contents(folder / ".git"), (tmp_path / "ran").exists()) == (before, False)
    assert git(folder, "status", "--short") == " M a\n"


@pytest.mark.parametrize("place", ["work/app", "linked", "linked/app", "shallow"])
def test_git_works_in_a_subfolder_a_linked_worktree_and_a_shallow_clone(folder, tmp_path, bubblewrap, place):
    repository(folder, {"app/a": "old", "beside": "x"})
    git(folder, "commit", "--allow-empty", "-m", "Second")
    git(folder, "worktree", "add", tmp_path / "linked")
    git(tmp_path, "clone", "--depth", "1", f"file://{folder}", "shallow")
    line = "git status -s; echo x > new; git add -A; git commit -qm Mine; git log -2 --format=%s --name-only"
    said = commands(tmp_path / place, line)[1][0].split()
    assert said[:3] == ["Mine", "app/new" if place.endswith("app") else "new", "Second"]


def test_a_repository_that_git_refuses_is_refused_with_gits_reason_before_any_spend(
    folder, tmp_path, monkeypatch
):
    repository(folder, {"a": "old"})
    as_another_user = f'#!/bin/sh\nGIT_TEST_ASSUME_DIFFERENT_OWNER=1 exec {shutil.which("git")} "$@"\n'
    fill(tmp_path, {"bin/git": as_another_user})
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    with pytest.raises(UsageError, match=r"dubious ownership.*safe\.directory"):
        run(folder, ["Done."])
    assert open_store().runs() == []


@pytest.mark.slow
def test_several_runs_share_a_project_and_its_snapshots(folder, home, bubblewrap):
    fill(folder, {"text": "one\n.\n.\n.\ntwo\n.\n.\n.\nthree\n"})
    together, ends = threading.Barrier(3, timeout=120), []

    def work_on(word):
        script = [shell(f"sed -i s/{word}/{word.upper()}/ text"), lambda _: str(together.wait())]
        ends.append(agent(folder, script, shell=True, until=f"grep {word.upper()} text").run("the goal"))

    threads = [threading.Thread(target=work_on, args=[word]) for word in ("one", "two", "three")]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert (folder / "text").read_text().replace(".\n", "").split() == ["ONE", "TWO", "THREE"]
    assert sorted("not itself checked" in each.handover for each in ends) == [False, True, True]
    assert len(list(home.glob("snapshots/*/objects"))) == 1


@pytest.mark.slow
def test_a_keep_file_that_the_model_overwrote_can_be_got_back(folder, sandbox):
    fill(folder, {"NOTES.md": "weeks of notes", "a": "old"})
    run(folder, [[write("NOTES.md", "gone"), write("a", "new")], "Done."], keep="NOTES.md", sandbox=sandbox)
    prune_snapshots(open_store(), 0)
    undo = restore(open_store(), "job", 0, paths=["NOTES.md"])
    assert contents(folder) == {"NOTES.md": b"weeks of notes", "a": b"new"}
    restore(open_store(), "job", snapshot=undo)
    assert (folder / "NOTES.md").read_text() == "gone"


@pytest.mark.slow
def test_a_copy_that_has_been_deleted_is_made_again(folder, home, bubblewrap):
    fill(folder, {"n": "1"})
    job = agent(folder, [*tries(5), write("n", 8), pause, "Eight."], {"max_steps": 4}, **HIGHEST)
    job.run("the goal", run_id="job")
    shutil.rmtree(home / "copies")
    job.resume("job")
    assert ([each["score"] for each in attempts()], work(folder)) == ([1, 5, 8], {"n": b"8"})


def test_what_a_power_cut_did_to_the_copy_is_not_handed_over(folder, home):
    fill(folder, {"a": "precious"})
    job = agent(folder, [write("b", "new"), pause, read("a"), "Done."])
    job.run("the goal", run_id="job")
    (own,) = home.glob("copies/job-*")
    fill(own, {"copy/a": "", "made": "an earlier boot"})
    job.resume("job")
    assert contents(folder) == {"a": b"precious", "b": b"new"} and "machine restarted" in told()


@pytest.mark.slow
def test_show_says_where_the_copy_is_and_prune_frees_it_once_the_run_has_ended(folder, home, bubblewrap):
    fill(folder, {".gitignore": "out", "a": "x"})
    job = agent(folder, [shell("head -c 3000000 /dev/zero | tee out > ~/cache"), pause, "Done."], shell=True)
    job.run("the goal", run_id="job")
    (own,) = home.glob("copies/job-*")
    shown = cli("show", "job").stdout
    assert f" {own}/copy\n" in shown and f" {own}/layers\n" in shown
    assert prune_snapshots(job.store, 0) == 0
    job.resume("job")
    assert list(contents(own / "copy")) == ["out"]  # the rest is in the snapshots
    assert prune_snapshots(job.store, 3600) == 0
    assert "freed 6.0 MB" in cli("prune", "--older-than", "0s").stdout
    assert not own.exists() and "/layers" not in cli("show", "job").stdout


def test_the_copy_is_the_folder_however_that_differs_from_the_last_commit(folder, bubblewrap):
    names = ("same", "edited", "gone/file", "was_a_file", "was_a_folder/file", "script", ".env", "now.log")
    repository(folder, dict.fromkeys(names, "committed"))
    git(folder, "rm", "-r", "gone", "was_a_file", "was_a_folder")
    git(folder, "rm", "--cached", "now.log")
    fill(folder, dict.fromkeys(["edited", "was_a_file/file", "was_a_folder", "now.log"], "unstaged!"))
    fill(folder, {".gitignore": "*.log"})
    (folder / "script").chmod(0o755)
    (folder / "link").symlink_to("same")
    look = "find * -printf '%p %y %m %l\\n' | sort; grep -r . * | sort"
    expected = subprocess.run(["bash", "-c", look], cwd=folder, capture_output=True, text=True).stdout
    _, (seen, secret) = commands(folder, look, "wc -c < .env")
    assert (sorted(seen.split()), secret) == (sorted(expected.split()), "0")


@pytest.mark.slow
@pytest.mark.parametrize("branch", [None, "night"])
def test_a_new_file_that_the_run_stops_ignoring_is_part_of_the_work(folder, bubblewrap, branch):
    repository(folder, {".gitignore": "lib/\n*.log\n*.db\n"})
    fill(folder, {"app.db": "mine"})
    change = "echo '*.log' > .gitignore; mkdir lib; echo one | tee lib/code.py lib/a.log app.db"
    job = agent(folder, [shell(change), pause, write("lib/code.py", "two"), "."], shell=True, branch=branch)
    job.run("the goal", run_id="job")
    assert "not handed over: app.db, lib/a.log." in job.resume("job").handover
    name = branch or commit(job.store, "job")
    assert git(folder, "ls-tree", "-r", "--name-only", name).split() == [".gitignore", "lib/code.py"]
    assert git(folder, "show", f"{name}:lib/code.py") == "two"
    delivered = {} if branch else {"lib/code.py": b"two"}
    assert {k: v for k, v in work(folder).items() if k != ".gitignore"} == {"app.db": b"mine"} | delivered


@both_ways
@pytest.mark.slow
def test_a_large_ignored_folder_can_be_removed_and_made_again(folder, overlays):  # noqa: F811
    fill(folder, DATA | {f"old/{name}": "" for name in DATA} | {".gitignore": "data/\nold/"})
    before, build = contents(folder), "rm -r data && mkdir data && touch data/built"
    result, said = commands(folder, "rm -r old", "rm -rf old && ls . data", until=build)
    assert ("run it again" in said[0], said[1].split()) == (overlays, [".:", "data", "data:", "built"])
    assert [each["passed"] for each in attempts()] == [True, True]
    assert "not handed over: data, old." in result.handover and contents(folder) == before


@both_ways
def test_the_result_names_what_the_run_changed_in_the_repository_around_it(folder):
    repository(
        folder, {"app/a": "", "package-lock.json": "old", "uv.lock": "old", ".gitignore": "node_modules"}
    )
    fill(folder, {f"node_modules/{name}": "" for name in DATA} | {".venv/x": ""})
    change = shell("echo new | tee ../package-lock.json ../node_modules/added")
    result = run(folder / "app", [meanwhile(folder, {"uv.lock": "mine"}, change), "Done."], shell=True)
    assert "not handed over: ../node_modules, ../package-lock.json." in result.handover
    assert (folder / "package-lock.json").read_text() == "old"


def test_a_link_in_place_of_the_users_ignored_files_is_not_called_their_edit(folder, bubblewrap):
    fill(folder, {".gitignore": "*.bin", "data/code": "", "data/large.bin": "mine"})
    result, _ = commands(folder, "rm -r data; ln -s elsewhere data")
    assert result.handover.startswith("The work needs the place of your ignored or private files at data, so")
    assert (folder / "data/large.bin").read_text() == "mine"
