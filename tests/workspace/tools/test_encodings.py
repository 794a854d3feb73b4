import codecs

import pytest

from loopwarden.textfiles import read_text
from tests.workspace.jobs import contents, edit, fill, read, unnumbered, write
from tests.workspace.tools.test_files import answers

UNICODE = ["a", "é", "x = '日本'", "\x1b[0m é", "\x01\x02", "~{ab~}", "%PDF-1 é", "# coding: cp1252\né"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_read_exactly_and_with_no_remark(folder, encoding):
    files = {str(number): text.encode(encoding) for number, text in enumerate(UNICODE)}
    fill(folder, files)
    assert list(map(unnumbered, answers(folder, [*map(read, files)]))) == UNICODE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_goal_or_config_file_can_be_in_any_unicode_encoding(folder, encoding):
    files = {str(number): text.encode(encoding) for number, text in enumerate(UNICODE)}
    fill(folder, files)
    assert [read_text(folder / name) for name in files] == UNICODE


@pytest.mark.parametrize(
    "data",
    [
        "# café 日本語\n".encode() + b"\xff\nx = 1\n",
        codecs.BOM_UTF8 + "# café\n".encode() + b"\xff\nx = 1\n",
        "x = 1\n# 中文注释\n".encode("gbk"),
        "# © 2020 Müller\nx = 1\n".encode("cp1252"),
    ],
    ids=["bad byte", "bad byte after a mark", "gbk", "windows"],
)
def test_the_model_is_told_of_other_bytes_and_an_edit_keeps_them(folder, data):
    fill(folder, {"file": data})
    shown, _ = answers(folder, [read("file"), edit("file", "x = 1", "x = 22")])
    assert "not valid UTF-8" in shown
    assert contents(folder) == {"file": data.replace(b"x = 1", b"x = 22")}


def test_writing_back_what_was_shown_cannot_lose_other_bytes(folder):
    fill(folder, {"file": b"M\xfcller\n"})
    assert answers(folder, [write("file", "M\ufffdller\nmore\n")]) == ["encoding"]
    assert contents(folder) == {"file": b"M\xfcller\n"}


def test_a_file_with_a_nul_is_binary(folder):
    fill(folder, {"samples": b"a\0b\0c\0" * 9, "wide": "text".encode("utf-16")})
    assert answers(folder, [read("samples"), read("wide")]) == ["binary"] * 2
