import os

import pytest

from tests.workspace.jobs import contents, edit, events, fill, read, results, run, write


def answers(folder, calls, settings=None, **job):
    assert run(folder, [calls, "done"], {"stuck_threshold": "unlimited"} | (settings or {}), **job).steps == 2
    return results((settings or {}).get("home"))


def test_every_way_out_of_the_folder_is_refused(folder, tmp_path):
    fill(tmp_path, {"secret": "s3cret", "work-too/secret": "s3cret"})
    fill(folder, {".git/config": "s3cret", "a/.git/x": "s3cret", ".env": "s3cret", "a/.env.local": "s3cret"})
    links = {
        "up": "..",
        "out": "../secret",
        "dangling": "../new",
        "env": ".env",
        "dot": ".git",
        "loop": "loop",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    paths = [
        *("../secret", "a/../../secret", "../work-too/secret", str(tmp_path / "secret")),
        *("up/secret", "up/new/file", "out", "dangling", "loop/../up/secret", "env", "dot/config"),
        *(".git/config", ".GIT/hooks/pre-commit", "a/.git/x", "new/.git/config"),
        *(".env", "a/.env.local", ".envrc", "state/journal.db", "state/new"),
    ]
    calls = [call for p in paths for call in (read(p), write(p, "x"), edit(p, "s3cret", "x"))]
    calls += [("list_files", {"path": "up"}), ("search_files", {"query": "s3cret", "path": ".."})]
    before = contents(tmp_path)
    found = answers(folder, [*calls, ("search_files", {"query": "s3cret"})], {"home": folder / "state"})
    assert found == ["refused"] * len(calls) + ["No matches."]
    assert {name: data for name, data in contents(tmp_path).items() if "state/" not in name} == before


def test_protected_and_ignored_files_can_be_read_and_not_written(folder):
    fill(folder, {"tests/a.py": "a", "loopwarden.toml": "b", ".gitignore": "data/", "data/x": "c"})
    (folder / "alias").symlink_to("tests")
    paths = ["tests/a.py", "alias/a.py", "loopwarden.toml", "data/x"]
    writes = [write(path, "x") for path in (*paths, "tests/new.py", "src/conftest.py")]
    found = answers(folder, [*map(read, paths), *writes], protect=["./tests", "conftest.py"])
    assert found == ["1\ta", "1\ta", "1\tb", "1\tc"] + ["refused"] * 6


def test_an_edit_keeps_line_ends_bom_and_mode(folder):
    forms = {
        "crlf": lambda text: text.replace("\n", "\r\n").encode(),
        "cr": lambda text: text.replace("\n", "\r").encode(),
        "bom": lambda text: text.encode("utf-8-sig"),
    }
    fill(folder, {name: form("café\none\ntwo\n") for name, form in forms.items()} | {"mixed": "a\r\nb\nc\n"})
    (folder / "crlf").chmod(0o750)
    answers(folder, [edit("mixed", "b", "x"), *(edit(name, "é\none\n", "€\n1\n1.5\n") for name in forms)])
    wanted = {name: form("caf€\n1\n1.5\ntwo\n") for name, form in forms.items()}
    assert contents(folder) == wanted | {"mixed": b"a\r\nx\nc\n"}
    assert (folder / "crlf").stat().st_mode & 0o777 == 0o750


def test_what_cannot_be_done_is_named_and_changes_nothing(folder):
    fill(folder, {"binary": b"\x89PNG\0", "text": "aaa b", "latin": b"\xe9", "dir/x": "", "huge": ""})
    os.truncate(folder / "huge", 11 * 1024**2)
    os.mkfifo(folder / "pipe")
    before = contents(folder)
    cases = [
        (read("binary"), "binary"),
        (read("huge"), "too_large"),
        (read("pipe"), "not_a_file"),
        (write("dir", "x"), "not_a_file"),
        (read("absent"), "not_found"),
        (read("a\0b"), "invalid_arguments"),
        (read("text", offset=9), "invalid_arguments"),
        (edit("text", "aa", "x"), "ambiguous"),
        (edit("text", "c", "x"), "no_match"),
        (write("latin", "\ufffd"), "encoding"),
    ]
    assert answers(folder, [call for call, _ in cases], sandbox="off") == [kind for _, kind in cases]
    assert contents(folder) == before


@pytest.mark.parametrize("longest", [300, 20_000])
def test_following_the_pages_gives_every_line_once(folder, longest):
    lines = [f"line {number}" for number in range(60 if longest == 300 else 5000)]
    fill(folder, {"long": "\n".join(lines) + "\n"})
    seen = []

    def page(request):
        *text, last = request.messages[-1].text.split("\n")
        seen.extend(text if "offset=" in last else [*text, last])
        return read("long", offset=int(last.split("=")[1][:-1])) if "offset=" in last else "done"

    run(folder, [read("long"), *[page] * 9], {"max_tool_output": longest})
    assert seen == [f"{number}\t{line}" for number, line in enumerate(lines, 1)]
    assert len(events("tool_finished")) > 2


@pytest.mark.slow
def test_listing_and_searching_show_the_work_only(folder):
    fill(folder, {".gitignore": "*.log", "a.log": "Needle", "src/a.py": "x\nNeedle(\n", ".env.example": ""})
    fill(folder, {f"many/{number}": "" for number in range(501)})
    calls = [("list_files", {}), ("list_files", {"path": "src"}), ("search_files", {"query": "needle("})]
    assert answers(folder, calls) == [
        ".env.example\n.gitignore\nmany/\nsrc/",
        "src/a.py",
        "src/a.py:2: Needle(",
    ]
