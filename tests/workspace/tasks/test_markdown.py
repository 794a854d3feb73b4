import pytest

from loopwarden import UsageError
from loopwarden.workspace.tasks.markdown import MOST_BYTES, MOST_TASKS, boxes, marked


def read(text):
    return [
        box.task
        for box in boxes(text if isinstance(text, bytes) else text.encode(), "TODO.md")
        if box.is_open
    ]


@pytest.mark.parametrize(
    "text",
    [
        "- [ ] One\n- [ ] Two",
        "# Plan\n\nSome words.\n* [ ] One\n\n## Later\n+ [ ] Two\n",
        "9. [ ] One\n10) [ ] Two",
        " 9. [ ] One\n10. [ ] Two",
        "- [ ] One\n - [ ] Two",
        "-[ ]One\n- [] Two  ",
        "• [\u00a0] One\n[ ] Two",
        "# Plan\n\n    - [ ] One\n    - [ ] Two",
        "1.1 [ ] One\n1.2. [ ] Two",
        "A. [ ] One\nii. [ ] Two",
        "- [ ] One\n- [ ] ~~Struck out~~\n- [ ] Two",
        "- [ ] One\n  ```\n  never closed\n- [x] Old\n  check:\n- [ ] Two",
        "a. [ ] One\n(b) [ ] Two",
        "\x1b[32m- [ ] One\x1b[0m\n- [ ] Two",
        "> - [ ] One\n> - [ ] Two",
        "- [x] Old\n  - [ ] Part of the old\n- [ ] One\n- [X] Older\n- [-] Dropped\n- [ ] Two\n- [ ]\n",
        "- Parser\n  - [ ] One\n- Docs\n\t- [ ] Two",
        "- [ ] One\n\n```\n- [ ] An example\n```\n<!--\n- [ ] Not now\n-->\n- [ ] Two",
        "<details>\n- [ ] One\n- [ ] Two\n</details>",
        "- [ ] One\n- [ ](https://example.invalid)\n- [ ] Two\n\n[x]: https://example.invalid",
    ],
)
def test_a_list_is_read_as_people_write_it(text):
    assert [task.title for task in read(text)] == ["One", "Two"]


def test_what_is_indented_under_a_task_belongs_to_it():
    text = (
        "# Plan\n## Parser\n- Errors\n  1. [ ] Name the line\nand the column.\n"
        "    - [ ] Also in JSON\n\n     ```yaml\n     check: never\n     ```\n     check: make errors\n\n"
        "Not a part.\n\n## Docs\n- [ ] Write them\n"
    )
    first, second = read(text)
    assert (first.title, first.check, first.section) == (
        "Name the line",
        "make errors",
        "Plan > Parser > Errors",
    )
    assert first.details.split() == "and the column. - [ ] Also in JSON ```yaml check: never ```".split()  # noqa: SIM905
    assert (second.details, second.check, second.section) == ("", "", "Plan > Docs")


@pytest.mark.parametrize(
    "line",
    [
        "  check: make  it",
        "\tCheck:make  it ",
        "  - check: `make  it`",
        "  **check:** `make  it` must pass",
        "  **Check**: ``make  it``.",
        "check: make  it",
        "  check:\n  ```sh\n  make  it\n  ```",
    ],
)
def test_a_task_can_have_its_own_check(line):
    assert [task.check for task in read(f"- [ ] One\n{line}\n- [ ] Two")] == ["make  it", ""]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- [ ] One\n  check:\n- [ ] Two", "line 2: `check:` has no command"),
        ("- [ ] One\n  check: `a` and `b`", "line 2: give each `check:` one command"),
        ("- [ ] One\n  ```\nTraceback\n  ```\n- [ ] Two", "line 2: this code block or comment has no end"),
        ("- [ ] One\n  ```\n  code\n  check: make", "line 2: this code block or comment has no end"),
        ("- [ ] One\n\n<!-- later\n\n- [ ] Two", "line 3: this code block or comment has no end"),
        ("- [ ] Café".encode("latin-1"), "line 1: this is not UTF-8"),
        ("x" * (MOST_BYTES + 1), "the limit is 500,000 bytes"),
        ("- [ ] One\n" * (MOST_TASKS + 1), "1,001 open tasks, and the limit is 1,000"),
    ],
    ids=range(8),
)
def test_a_list_that_cannot_be_read_is_refused_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


@pytest.mark.parametrize("margin", ["  ", ">   "])
def test_a_tasks_details_are_kept_as_written(margin):
    lines = ["> A quotation", "```", ">>> parse('')", "all:", "\tmake it", "```"]
    (task,) = read(f"{margin[:-2]}- [ ] One\n" + "".join(f"{margin}{line}\n" for line in lines))
    assert task.details.split("\n") == lines


def test_a_box_that_is_no_task_is_named_in_a_warning(caplog):
    boxes(b"## [ ] A heading\n- [ ] One\n  or [ ]\n\nWrite `[ ]`.\n\n| [ ] | A cell |", "TODO.md", warn=True)
    assert "lines='1, 7'" in caplog.text


def test_tasks_with_one_title_are_told_apart_whichever_are_ticked():
    text = "# A\n- [ ] Test it\n- [ ] Test it\n# B\n- [ ] Test it\n"
    keys = [task.key for task in read(text)]
    assert len(set(keys)) == 3
    assert [task.key for task in read(text.replace("[ ]", "[x]", 1))] == keys[1:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_tick_changes_nothing_else(encoding, end):
    text = "# Café\f\n\x1b[1m- [ ] One [ ]\n1. [] Two [a]\n- [ ] Three".replace("\n", end)
    data = text.encode(encoding)
    ticked = marked(data, [box.line for box in boxes(data, "")[:2]], "x")
    assert ticked == text.replace("[ ] One", "[x] One").replace("[] Two", "[x] Two").encode(encoding)


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32-be"])
def test_a_tick_keeps_the_byte_order(encoding):
    assert marked("\ufeff- [ ] One".encode(encoding), [0], "x") == "\ufeff- [x] One".encode(encoding)
