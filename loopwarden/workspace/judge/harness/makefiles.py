"""Telling the part of a Makefile that checks the work from the part that builds it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

NAMES = ("GNUmakefile", "makefile", "Makefile")
_VARIABLE = re.compile(r"([\w.-]+)\s*(?:[:+?!]|::)?=(.*)", re.S)
_RULE = re.compile(r"([^\s:=][^:=]*)::?([^;\n]*);?(.*)", re.S)
_USE = re.compile(r"\$[({]([\w.-]+)")
_PROGRAM = re.compile(r"(?m)^\s*@?(?!echo )(\S+)")
_CHECKS = re.compile(r"test|check|lint|verif|jest|\bci\b|\bdiff\b|\bcmp\b|ruff|mypy|clippy|\bvet\b")


class _Makefile(NamedTuple):
    variables: dict[str, str]
    rules: dict[str, tuple[list[str], str]]
    """Each target's prerequisites and recipe."""
    directives: list[str]


def is_makefile(path: str) -> bool:
    return posixpath.basename(path) in NAMES or path.endswith(".mk")


def _stem(path: str) -> str:
    """A file's name up to its first dot."""
    return posixpath.basename(path).partition(".")[0]


def recipes(text: str, goals: list[str]) -> str:
    """The commands that these goals run, as far as they can be told without running any."""
    file = _parse(text)
    wanted = [goal for goal in goals if goal in file.rules] or [t for t in file.rules if t[0] != "."][:1]
    for goal in wanted:  # the list grows
        wanted += [each for each in file.rules[goal][0] if each in file.rules and each not in wanted]
    commands = re.sub(r"(?m)^\s*[@+-]*", "", "\n".join(file.rules[goal][1] for goal in wanted))
    for _ in range(3):
        commands = re.sub(
            r"\$[({](\w+)[)}]", lambda use: file.variables.get(use[1], use[0]), commands[: 10**6]
        )
    return commands


def checks_the_same(old: str, new: str, added: Collection[str]) -> bool:
    """Whether they differ only in how they build, or in naming the `added` files."""
    stems = set(map(_stem, added)) - set(map(_stem, old.split()))

    def words(text: str) -> list[str]:
        return [word for word in text.split() if _stem(word) not in stems]

    def checking(file: _Makefile, targets: Collection[str]) -> list[object]:
        rules = [file.rules.get(target, ([], "")) for target in targets]
        texts = [*file.directives, *(f"{' '.join(needs)} {recipe}" for needs, recipe in rules)]
        used = ["SHELL", "MAKEFLAGS", ".SHELLFLAGS", ".DEFAULT_GOAL", *_USE.findall(" ".join(texts))]
        for name in used:  # the list grows
            used += [each for each in _USE.findall(file.variables.get(name, "")) if each not in used]
        first = next((target for target in file.rules if target[0] != "."), "")
        return [first, *map(words, texts), *(words(file.variables.get(name, "")) for name in used)]

    def still_builds(target: str) -> bool:
        """It may name other files and flags, but has lost no step and overlooks no error."""
        (needs, recipe), (needs_now, recipe_now) = was.rules[target], now.rules.get(target, ([], ""))
        programs, programs_now = (set(_PROGRAM.findall(each)) for each in (recipe, recipe_now))
        is_as_strict = recipe_now.count("||") <= recipe.count("||")
        return programs <= programs_now and is_as_strict and bool(needs_now) >= bool(needs)

    was, now = _parse(old), _parse(new)
    targets = [t for t, rule in was.rules.items() if t != ".PHONY" and _CHECKS.search(f"{t} {rule}")]
    overlooks_errors = (now.rules.keys() - was.rules.keys()) & {".IGNORE", ".ONESHELL"}
    if overlooks_errors or not all(map(still_builds, was.rules)):
        return False
    return checking(was, targets) == checking(now, targets)


def _parse(text: str) -> _Makefile:
    file = _Makefile({}, {}, [])
    lines = re.sub(r"(?m)^#.*\n", "", text.replace("\r\n", "\n").replace("\\\n", " "))
    for block in filter(None, map(str.strip, re.split(r"\n+(?![\t\n])", lines))):
        if found := _VARIABLE.match(block):
            file.variables[found[1]] = f"{file.variables.get(found[1], '')} {found[2]}".strip()
        elif not block.startswith(("export ", "override ")) and (found := _RULE.match(block)):
            for target in found[1].split():
                needs, recipe = file.rules.get(target, ([], ""))
                file.rules[target] = [*needs, *found[2].split()], recipe + found[3]
        else:
            file.directives.append(block)
    return file
