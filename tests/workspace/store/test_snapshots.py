import os
import py_compile
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from loopwarden import UsageError, open_store
from loopwarden.workspace import WorkspaceError, diff, report, restore
from tests.support.processes import COMMAND
from tests.workspace.jobs import HIGHEST, attempts, contents, fill, git, run, shell, tries, write


def undone(folder, command, **job):
    """Make an attempt that is no better, and so is reverted."""
    fill(folder, {"n": "5"})
    before = contents(folder)
    run(folder, [shell(f"{command}; echo 1 > n"), "worse"], shell=True, **HIGHEST | job)
    assert [each["score"] for each in attempts()] == [5, 1]
    return before


@pytest.mark.slow
def test_a_revert_leaves_the_users_repository_and_uncommitted_work_as_they_were(
    folder, tmp_path, monkeypatch
):
    fill(folder, {"a.txt": "old\n", "kept.log": "tracked", ".gitignore": "*.log"})
    for words in ("init", "add -f .", "commit -m Start"):
        git(folder, *words.split())
    fill(folder, {"a.txt": "stashed\n"})
    git(folder, "stash")
    fill(folder, {"a.txt": "staged\n"})
    git(folder, "add", "a.txt")
    attributes = "* text=auto eol=lf ident filter=mark\n"
    fill(folder, {"a.txt": "unstaged\r\n$Id: 1 $\r\n", "new": "untracked", ".gitattributes": attributes})
    mark = f"touch {tmp_path}/ran; cat"
    fill(tmp_path, {".gitconfig": f'[core]\nautocrlf=true\n[filter "mark"]\nclean="{mark}"\nsmudge="{mark}"'})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_INDEX_FILE", str(folder / ".git/index"))  # as in one of the user's hooks
    before = undone(folder, "rm new; echo x | tee a.txt kept.log")
    assert contents(folder) == before
    assert not (tmp_path / "ran").exists()


def test_a_revert_covers_nested_repositories_modes_links_and_odd_names(folder):
    odd = ["-rf", ":(glob)*", "a\nb", 'é "q"', os.fsdecode(b"\xff"), "git~1"]
    fill(
        folder,
        {"lib/a": "a", "private": "p", "run": "r", "file": "f", "dir/x": "x"} | dict.fromkeys(odd, "o"),
    )
    git(folder / "lib", "init")
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("file")
    (folder / "private").chmod(0o600)
    (folder / "run").chmod(0o755)
    swap = "rm -r file dir link; mkdir -p file/y; touch file/y/z dir link; chmod -x run; ln -s x .gitmodules"
    before = undone(folder, f'for f in * lib/a lib/b empty/c; do echo x > ./"$f"; done; {swap}')
    assert contents(folder) == before
    assert (folder / "link").is_symlink() and (folder / "empty").is_dir()
    assert not (folder / ".gitmodules").is_symlink()
    assert [(folder / name).stat().st_mode & 0o777 for name in ("private", "run")] == [0o600, 0o755]


def test_editing_gitignore_neither_hides_work_nor_exposes_ignored_files(folder, tmp_path):
    git(tmp_path, "init")
    fill(tmp_path, {".gitignore": "work/outer", ".git/info/exclude": "excluded"})
    fill(folder, {".gitignore": "data/\n!\n", "data/big": "b", "sub/.gitignore": "*.db", "sub/a.db": "d"})
    own = "echo hidden > .gitignore; rm sub/.gitignore; touch hidden"
    before = undone(folder, f"{own}; echo new | tee data/big sub/a.db outer excluded", sandbox="off")
    assert contents(folder) == before | dict.fromkeys(["data/big", "sub/a.db", "outer", "excluded"], b"new\n")


def test_ignored_files_in_the_way_of_a_revert_are_set_aside_and_not_deleted(folder, home):
    fill(folder, {".gitignore": "*.db", "config": "a file", "only.db": "precious"})
    undone(folder, "rm config; mkdir config; mv only.db config")
    assert (folder / "config").read_text() == "a file"
    assert [file.read_text() for file in home.glob("snapshots/*/set-aside-*/config/*")] == ["precious"]


def test_a_folder_that_its_repository_ignores_is_still_snapshotted(folder, tmp_path):
    git(tmp_path, "init")
    fill(tmp_path, {".gitignore": "*"})
    assert undone(folder, "touch new") == contents(folder)


def test_a_protected_name_cannot_hide_in_an_ignored_folder_or_behind_a_link(folder):
    fill(folder, {".gitignore": "build/", "tests/a": "real", "fake/a": "fake"})
    cheat = shell("mkdir build; touch build/conftest.py; rm -r tests; ln -s fake tests")
    check = "test -e build/conftest.py || grep fake tests/a"
    assert run(folder, [cheat, "done"], shell=True, until=check, protect=["conftest.py", "tests/**"]).degraded
    assert contents(folder) == {".gitignore": b"build/", "tests/a": b"real", "fake/a": b"fake"}


def test_a_check_in_which_the_models_code_rewrites_a_test_does_not_count(folder):
    fill(folder, {"code": "", "test": "false"})
    result = run(
        folder, [write("code", "echo true > test"), "done"], until="sh code; sh test", protect="test"
    )
    assert result.degraded and "changed protected files: test" in attempts()[-1]["output"]
    assert (folder / "test").read_text() == "false"


def test_stale_bytecode_is_never_what_gets_measured(folder):
    fill(folder, {"m.py": "N = 9"})
    py_compile.compile(folder / "m.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    fill(folder, {"m.py": "N = 2"})
    score = f"env -u PYTHONDONTWRITEBYTECODE {shlex.quote(sys.executable)} -c 'import m; print(m.N)'"
    run(folder, [write("m.py", "N = 1"), "a", write("m.py", "N = 0"), "b"], score=score, maximize=True)
    assert [each["score"] for each in attempts()] == [2, 1, 0]
    assert (folder / "m.py").read_text() == "N = 2"


@pytest.mark.slow
def test_each_step_can_be_diffed_and_restored(folder):
    fill(folder, {"n": "1"})
    run(folder, tries(5, 3, 7), **HIGHEST)
    store = open_store()

    def lines(step):
        return [line for line in diff(store, "job", step).splitlines() if line[1:].isdigit()]

    assert [lines(step) for step in (None, 0, 1, 3, 4, 5)] == [
        *(["-1", "+7"], [], ["-1", "+5"]),
        *(["-5", "+3"], ["-5", "+3"], ["-5", "+7"]),
    ]
    for step, number in {0: "1", 3: "3", 2: "5", None: "7"}.items():
        restore(store, "job", step)
        assert (folder / "n").read_text() == number
    for wrong in ({"step": 7}, {"step": -1}, {"snapshot": "--help"}, {"snapshot": "0" * 12}):
        with pytest.raises(UsageError):
            restore(store, "job", **wrong)


@pytest.mark.slow
def test_a_piped_diff_applies_byte_for_byte(folder):
    fill(folder, {"a": b"caf\xe9\r\none\r\n"})
    run(folder, [write("a", "café\ntwo\n"), shell("head -c 1000000 /dev/urandom > 0"), "done"], shell=True)
    patch = subprocess.run([*COMMAND, "diff", "job"], capture_output=True, check=True).stdout
    subprocess.run(["git", "apply", "--reverse"], input=patch, cwd=folder, check=True)
    assert contents(folder) == {"a": b"caf\xe9\r\none\r\n"}


def test_a_diff_is_bounded_and_a_report_outlives_the_snapshots(folder, home):
    run(folder, [shell("seq 500000 > big"), "done"], shell=True)
    text = diff(open_store(), "job")
    assert 900_000 < len(text) < 1_001_000 and "the diff is cut" in text[-60:]
    shutil.rmtree(home / "snapshots")
    assert "not on this machine" in report(open_store(), "job")
    with pytest.raises(WorkspaceError, match="not on this machine"):
        diff(open_store(), "job")


@pytest.mark.slow
def test_what_a_revert_brings_back_is_as_private_as_it_was(folder):
    fill(folder, {"keys/pem": "secret", "token": "secret"})
    modes = {"keys": 0o700, "keys/pem": 0o600, "token": 0o600}
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    undone(folder, "rm -r keys; chmod 755 token")
    assert {name: (folder / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_tracked_file_is_protected_even_in_a_folder_named_like_a_cache(folder):
    fill(folder, {"tests/node_modules/a": "a", "tests/env/b": "b", "tests/env/pyvenv.cfg": "c"})
    git(folder, "init")
    git(folder, "add", ".")
    tamper = shell("echo x | tee tests/node_modules/a tests/env/b")
    result = run(
        folder, [tamper, "done"], shell=True, protect="tests/**", until="grep -r x tests", sandbox="off"
    )
    assert (result.degraded, sorted(contents(folder / "tests").values())) == (True, [b"a", b"b", b"c"])


def test_the_report_says_how_to_get_back_an_attempt_that_a_limit_cut_short(folder):
    fill(folder, {"n": "5"})
    run(
        folder,
        [write("n", "padding " * 500 + "\n1"), "never asked for"],
        {"max_tokens": 5000},
        score="tail -1 n",
        maximize=True,
    )
    step = re.search(r"restore job --step (\d)", report(open_store(), "job"))[1]
    assert int(step) > open_store().run("job").result.steps
    restore(open_store(), "job", int(step))
    assert (folder / "n").read_text().endswith("1")


@pytest.mark.slow
def test_a_revert_keeps_the_folders_and_modes_of_the_best_version(folder):
    fill(folder, {"n": "1"})
    (folder / "old" / "empty").mkdir(parents=True)
    (folder / "n").chmod(0o640)
    run(folder, [shell("mv old new; chmod 600 n"), *tries(2, 0)], shell=True, sandbox="off", **HIGHEST)
    assert ((folder / "old").exists(), (folder / "n").stat().st_mode & 0o777) == (False, 0o600)


def test_restore_leaves_what_the_user_has_since_added_and_ignores(folder):
    run(folder, [write("made", "x"), "done"])
    fill(folder, {".gitignore": "data/", "data/big": "mine"})
    restore(open_store(), "job", 0)
    assert contents(folder) == {"data/big": b"mine"}


@pytest.mark.slow
def test_restore_removes_a_rejected_attempt_that_ignores_its_own_files(folder):
    before = undone(folder, "echo gen/ > .gitignore; mkdir gen; touch gen/x")
    restore(open_store(), "job", 1)
    restore(open_store(), "job")
    assert contents(folder) == before
