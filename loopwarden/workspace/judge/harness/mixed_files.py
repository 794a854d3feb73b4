"""Files that hold both work and a part of the check. Each function puts back only that part."""

from __future__ import annotations

import ast
import configparser
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

Spans = Iterator[tuple[str, int, int]]
"""Parts of a text, each with a name, its start and its end."""

_KEYS = {
    "package.json": "scripts config jest mocha ava tap nyc c8 eslintConfig eslintIgnore prettier workspaces",
    "pyproject.toml": "project.entry-points.pytest11 tool.pdm.scripts tool.hatch.envs tool.poe tool.pytest "
    "tool.tox tool.coverage tool.ruff tool.mypy tool.pyright tool.ty tool.pylint tool.flake8 tool.black "
    "tool.isort",
    "Cargo.toml": "test lints workspace.lints workspace.default-members profile.test package.autotests "
    "lib.test lib.doctest lib.harness",
}
"""What defines a check in each manifest. Dependencies and all else stay as the worker has them."""
MANIFESTS = (*_KEYS, "setup.cfg")
_SECTIONS = re.compile(r"tool:pytest|coverage:|mypy|flake8|pycodestyle|isort|tox:|testenv|aliases")
_RUN_UNASKED = re.compile(r"pytest_\w+|pytestmark|collect_ignore\w*|load_tests|(setUp|tearDown)Module")


def manifest(name: str, old: str, new: str) -> str:
    import tomlkit

    if name == "setup.cfg":
        return _sections(old, new)
    load: Callable[[str], Any] = json.loads if name.endswith(".json") else tomlkit.loads
    was, now = (load(text.lstrip("\ufeff") or ("{}" if load is json.loads else "")) for text in (old, new))
    keys = [key.split(".") for key in _KEYS[name].split()]
    if not (differing := [key for key in keys if _at(was, key) != _at(now, key)]):
        return new
    for *tables, last in differing:
        table: MutableMapping[str, Any] = now
        for each in tables:
            table.setdefault(each, {})
            table = table[each]
        table.pop(last, None)
        if (value := _at(was, [*tables, last])) is not None:
            table[last] = value
    return json.dumps(now, indent=2, ensure_ascii=False) + "\n" if load is json.loads else tomlkit.dumps(now)


def _at(data: Any, key: list[str]) -> Any:
    for part in key:
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _sections(old: str, new: str) -> str:
    was, now = configparser.RawConfigParser(), configparser.RawConfigParser()
    try:
        was.read_string(old)
        now.read_string(new)
    except configparser.Error as error:
        raise ValueError(error) from None
    before, after = ({s: dict(each[s]) for s in each.sections() if _SECTIONS.match(s)} for each in (was, now))
    if before == after:
        return new
    for section in after:
        now.remove_section(section)
    now.read_dict(before)
    now.write(text := io.StringIO())
    return text.getvalue()


def python_helpers(old: str, new: str, is_awaited: Callable[[str], bool]) -> str:
    """The old text, with each new fixture or helper that the starting tests name and that nothing defined."""
    known = {name for node in ast.parse(old).body for name in _names(node)}
    new_nodes = [node for node in ast.parse(new).body if _names(node) - known and not _runs_unasked(node)]
    needed = {name for node in new_nodes if not _is_import(node) for name in _names(node) if is_awaited(name)}
    chosen: list[ast.stmt] = []
    while more := [node for node in new_nodes if _names(node) & needed and node not in chosen]:
        chosen += more
        needed |= {word for node in more for word in re.findall(r"\w+", ast.unparse(node))}
    return "\n".join([old, *(ast.unparse(node) for node in new_nodes if node in chosen)])


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _names(node: ast.stmt) -> set[str]:
    """Those that a statement defines, if that is all that it does."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.Import() | ast.ImportFrom():
            return {(each.asname or each.name).partition(".")[0] for each in node.names}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def _runs_unasked(node: ast.stmt) -> bool:
    decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
    return any(map(_RUN_UNASKED.fullmatch, _names(node))) or any("autouse" in each for each in decorators)


def splicer(path: str, old: str) -> Callable[[str, str], str] | None:
    """For a source file that has doctests, or tests beside its code."""
    if path.endswith(".rs"):
        return lambda old, new: _with_old(_rust_examples, old, _with_old(_rust_items, old, new))
    if path.endswith(".py"):
        return partial(_with_old, _python_spans)
    return partial(_with_old, _vitest_block) if any(_vitest_block(old)) else None


def _vitest_block(text: str) -> Spans:
    """It ends the file, or ends with a brace at the start of a line."""
    for found in re.finditer(r"(?ms)^if \(import\.meta\.vitest\).*?(^\}|\Z)", text):
        yield "tests", *found.span()


def _with_old(spans: Callable[[str], Spans], old: str, new: str) -> str:
    """A part that is gone comes back at the end, unless it was an example."""

    def numbered(text: str) -> dict[tuple[str, int], slice]:
        seen: Counter[str] = Counter()
        found = {}
        for name, start, end in spans(text):
            seen[name] += 1
            found[name, seen[name]] = slice(start, end)
        return found

    was, parts, done = numbered(old), [], 0
    for key, at in sorted(numbered(new).items(), key=lambda each: each[1].start):
        if key in was or not _is_example(key[0]):
            parts += [new[done : at.start], old[was.pop(key)] if key in was else ""]
            done = at.stop
    gone = (f"\n{old[at]}\n" for (name, _), at in was.items() if not _is_example(name))
    return "".join([*parts, new[done:], *gone])


def _is_example(name: str) -> bool:
    """The span of an example in the docs has a name that begins with a quote."""
    return name.startswith('"')


def _python_spans(text: str) -> Spans:
    starts = [0, *(line.end() for line in re.finditer(r"\r\n?|\n", text)), len(text)]

    def within(node: Any, owner: str) -> Spans:
        if ">>>" in (ast.get_docstring(node) or ""):
            yield f'"{owner}', starts[node.body[0].lineno - 1], starts[node.body[0].end_lineno]
        for each in node.body:
            if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                is_case = any("TestCase" in ast.unparse(base) for base in getattr(each, "bases", ()))
                if not owner and (each.name.lower().startswith("test") or is_case):
                    first = min(line.lineno for line in (each, *each.decorator_list))
                    yield each.name, starts[first - 1], starts[each.end_lineno or first]
                else:
                    yield from within(each, f"{owner}.{each.name}")

    return within(ast.parse(text), "")


def _rust_items(text: str) -> Spans:
    """The items that are compiled only for tests."""
    from pygments.lexers.rust import RustLexer
    from pygments.token import Comment, String, is_token_subtype

    def is_text(kind: Any) -> bool:
        return kind is not Comment.Preproc and any(is_token_subtype(kind, each) for each in (String, Comment))

    tokens = RustLexer().get_tokens_unprocessed(text)
    code = "".join(" " * len(piece) if is_text(kind) else piece for _, kind, piece in tokens)
    marked = re.compile(r"(?:#\[[^\]]*\]\s*)*#\[(?:cfg\((?:all\()?test\b[^\]]*|(?:\w+::)*test\b[^\]]*)\]")
    end = 0
    while found := marked.search(code, end):
        depth, end = 0, len(code)
        for mark in re.compile(r"[][(){};]").finditer(code, found.end()):
            depth += (mark[0] in "[({") - (mark[0] in "])}")
            if depth <= 0 and mark[0] in ";}":
                end = mark.end() if depth == 0 else mark.start()
                break
        name = re.search(r"\b(mod|fn|use|impl|struct|const)\s+[\w:]+", code[found.end() : end])
        yield name[0] if name else "item", found.start(), end


def _rust_examples(text: str) -> Spans:
    for found in re.finditer(r"(?m)(?:^[ \t]*//[/!].*\n)+", text):
        item = re.compile(r"\b(fn|struct|enum|trait|mod|type|const|macro_rules!)\s+\w+").search(
            text, found.end()
        )
        if "```" in found[0]:
            yield '"' + (item[0] if item and "//!" not in found[0] else ""), *found.span()
