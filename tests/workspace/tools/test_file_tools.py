"""What the file tools show the model, and which of its mistakes they catch."""

import json

import pytest

from tests.workspace.jobs import contents, edit, events, fill, read, write
from tests.workspace.tools.test_files import answers

CODE = "".join(f"def f{n}(x):\n    return x + {n}\n\n" for n in range(60))


def search(query, **options):
    return "search_files", {"query": query, **options}


def errors():
    return [json.loads(event.result)["message"] for event in events("tool_finished") if event.error]


def test_a_read_numbers_its_lines_from_the_offset(folder):
    fill(folder, {"a.py": CODE})
    shown = "4\tdef f1(x):\n5\t    return x + 1\n[lines 4 to 5 of 180; go on with offset=6]"
    assert answers(folder, [read("a.py", offset=4, limit=2)]) == [shown]


def test_a_query_is_a_regular_expression_only_when_it_says_so(folder):
    fill(folder, {"a.py": CODE, "b": "F7|f8\r\n"})
    calls = [search(r"^def f[78]\(", regex=True), search("f7|f8"), search("f8$", regex=True), search("f1.*x")]
    *found, none = answers(folder, calls)
    assert found == ["a.py:22: def f7(x):\na.py:25: def f8(x):", "b:1: F7|f8", "b:1: F7|f8"]
    assert none.startswith("No matches.") and "regex" in none


def test_context_keeps_its_indentation_and_shows_no_line_twice(folder):
    fill(folder, {"a": "hit\n  b\nhit\nd\ne\nf\nhit", "b": "x\nhit"})
    (found,) = answers(folder, [search("hit", context=1)])
    first = ["a:1: hit", "a-2-   b", "a:3: hit", "a-4- d", "--", "a-6- f", "a:7: hit"]
    assert found.split("\n") == [*first, "--", "b-1- x", "b:2: hit"]


def test_a_bad_or_explosive_pattern_does_not_hang_the_run(folder, capfd):
    fill(folder, {"a": "a" * 100_000 + "!"})
    bad = ["(", "(?<=a)b", "((a{1000}){1000}){1000}", "a" * 3000]
    calls = [search(each, regex=True) for each in ("(a+)+$", "(a|aa)*b", *bad)]
    found = answers(folder, [*calls, search("a", context=-1)])
    assert found == ["No matches."] * 2 + ["invalid_arguments"] * 5
    assert any("missing )" in error for error in errors())
    assert "re2" not in capfd.readouterr().err


def test_a_search_says_when_it_stops_early(folder):
    fill(folder, {"a": "x\n" * 60, "b": "x\n" * 40 + "xy"})
    *lines, last = answers(folder, [search("x")])[0].split("\n")
    assert (len(lines), lines[-1]) == (100, "b:40: x") and "there are more" in last


def test_a_search_that_runs_out_of_time_says_so(folder, monkeypatch):
    monkeypatch.setattr("loopwarden.workspace.tools.files._SEARCH_SECONDS", -1)
    fill(folder, {"a": "x"})
    assert answers(folder, [search("x")]) == ["[the search ran out of time at a; narrow the path]"]


def test_a_named_path_in_an_ignored_folder_is_listed_and_searched(folder, tmp_path):
    fill(tmp_path, {"outside/file": "needle"})
    files = ["node_modules/pad/index.js", "node_modules/pad/.env", "node_modules/pad/.git/config", "a.log"]
    fill(folder, dict.fromkeys(files, "needle") | {".gitignore": "*.log"})
    (folder / "node_modules/pad/out").symlink_to(tmp_path / "outside")
    paths = ["node_modules", "node_modules/pad/index.js", "a.log", "."]
    calls = [("list_files", {"path": "node_modules/pad"}), *(search("needle", path=path) for path in paths)]
    assert answers(folder, calls) == [
        "node_modules/pad/index.js\nnode_modules/pad/out",
        *["node_modules/pad/index.js:1: needle"] * 2,
        "a.log:1: needle",
        "No matches.",
    ]


@pytest.mark.parametrize(
    "old",
    [
        "def f41(x):\n\treturn x + 41",
        "def f41(x):\n    return x - 41",
        "def f41(y):\n    return y+41",
        "124\tdef f41(x):\n125\t    return x + 41",
    ],
    ids=["indentation", "one line", "every line", "line numbers"],
)
def test_an_edit_that_fails_shows_the_nearest_match(folder, old):
    fill(folder, {"a.py": CODE})
    assert answers(folder, [edit("a.py", old, "x")]) == ["no_match"]
    assert errors()[0].endswith("is:\n124\tdef f41(x):\n125\t    return x + 41")


def test_an_edit_with_nothing_alike_shows_nothing_and_an_ambiguous_one_says_where(folder):
    fill(folder, {"a.py": CODE, "empty": ""})
    calls = [edit("a.py", "SELECT * FROM t", ""), edit("empty", "a", ""), edit("a.py", " \n\t", "")]
    assert answers(folder, [*calls, edit("a.py", "x + 1", "")]) == ["no_match"] * 3 + ["ambiguous"]
    assert not any("nearest" in error for error in errors())
    assert "lines 5 and 32" in errors()[-1]


def test_a_remark_in_place_of_the_rest_of_a_file_is_refused(folder):
    remarks = [
        "# ... rest of the code unchanged ...",
        "// ... existing code ...",
        "/* The other functions remain the same */",
        "<!-- rest of the page -->",
        "    # (omitted for brevity)",
        "[… remaining methods …]",
    ]
    fill(folder, {"a.py": CODE})
    calls = [write("a.py", f"def f0(x):\n    return 0\n{remark}\n") for remark in remarks]
    assert answers(folder, [*calls, edit("a.py", CODE, remarks[0])]) == ["placeholder"] * 7
    assert remarks[0] in errors()[0] and "120 lines would become 3" in errors()[0]
    assert contents(folder) == {"a.py": CODE.encode()}


def test_such_words_are_written_where_they_stand_for_nothing(folder):
    remark = "# ... rest of the code unchanged ...\n"
    fill(folder, {"had it": remark + CODE, "grows": CODE, "shrinks": CODE})
    wanted = {
        "new": remark,
        "had it": remark,
        "grows": CODE + remark,
        "shrinks": "# Parse the rest of the line as a number.\ndef f(*rest): ...\n",
    }
    answers(folder, [write(name, text) for name, text in wanted.items()])
    assert contents(folder) == {name: text.encode() for name, text in wanted.items()}


def test_no_part_of_a_key_is_shown_where_a_line_is_cut(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-" + "Zq" * 20)
    fill(folder, {"a": "\n".join(f"pin {'.' * n}{key}" for n in (180, 280, 880))})
    calls = [
        read("a", offset=3),
        search("pin"),
        search("pin", context=1),
        edit("a", "pin " + "." * 99 + "\nx", ""),
    ]
    answers(folder, calls, {"max_tool_output": 1000})
    assert not any("Zq" in event.result for event in events("tool_finished"))
