"""What a check's command runs, read from its words and from the scripts and recipes that those name."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator

from loopwarden.workspace.judge.harness import makefiles
from loopwarden.workspace.judge.results import is_in

_WRAPPER = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|[!{]|if|then|else|do|env|exec|time|timeout|nice|xvfb-run|npx|bunx|bundle|run"
    r"|uv|uvx|poetry|pdm|hatch|pipenv|coverage|c8|nyc|cross-env"
)
_INTERPRETER = re.compile(r"python[\d.]*|node|tsx|deno|ruby|perl|php|(ba|da|z)?sh|source|\.")
_SHELL_SCRIPT = re.compile(r"#!.*\b(ba|da|z)?sh\b")
_RUNNER = re.compile(
    r"((?!test )\S*test\S*|jest|mocha|ava|tap|jasmine|karma|rspec|bats|phpunit|tox|nox|nose2|prove"
    r"|\S+ (test|nextest))( |$)|node .*--test\b"
)
_CHECKING_NAME = re.compile(r"(?<![a-z])(tests?|check\w*|verif\w+|validate|lint|ci|grade|runtests)(?![a-z])")
_SCORING_NAME = re.compile(r"(?<![a-z])(bench\w*|scor(e|ing)|eval\w*|measure)(?![a-z])")
_CHECKING_TEXT = re.compile(r"^\s*assert\b|\b(pytest|unittest|node:test|node:assert)\b|\(.assert.\)", re.M)


class Invocation:
    def __init__(self, command: str, files: set[str], read: Callable[[str], str]) -> None:
        """`files` are those of the version that `read` gives the text of."""
        self._files, self._read = files, read
        self._followed: set[str] = set()
        self.lines: list[str] = []
        """Each simple command, from its program on."""
        self.scripts: set[str] = set()
        """The files that it runs to check the work. A program that is itself the work is not one."""
        self.scorers: set[str] = set()
        """Those of them whose name says that they measure it."""
        self.named: set[str] = set()
        """The other files that it names."""
        self.doctests: set[str] = set()
        self._follow(command)

    @property
    def runs_tests(self) -> bool:
        """A linter or a build does not."""
        in_a_script = any("test" in path.lower() for path in self.scripts)
        return in_a_script or any(map(_RUNNER.match, self.lines))

    def _follow(self, text: str) -> None:
        if text in self._followed:
            return
        self._followed.add(text)
        for words in _simple_commands(text):
            while words and _WRAPPER.fullmatch(words[0]):
                del words[0]
            if not words:
                continue
            program, operands = posixpath.basename(words[0]), [w for w in words[1:] if not w.startswith("-")]
            self.named.update(path for word in words[1:] for path in self._paths(word.rpartition("=")[2]))
            if program in ("make", "gmake", "$(MAKE)"):
                self._follow_make(operands)
            elif program in ("npm", "pnpm", "yarn", "bun") and self._follow_npm(operands):
                pass
            elif _INTERPRETER.fullmatch(program) and ("-m" in words or "-c" in words) and operands:
                self._follow(shlex.join(words[words.index("-m") + 1 :]) if "-m" in words else operands[0])
                module = operands[0].replace(".", "/") if "-m" in words else ""
                for path in {f"{module}.py", f"{module}/__main__.py", f"src/{module}.py"} & self._files:
                    self._follow_script(path)
                if module == "doctest":
                    self.doctests.update(path for word in operands for path in self._paths(word))
            else:
                self.lines.append(" ".join([program, *words[1:]]))
                for script in operands[:1] if _INTERPRETER.fullmatch(program) else words[:1]:
                    for path in self._paths(script):
                        self._follow_script(path)

    def _follow_script(self, path: str) -> None:
        text, before = self._read(path), set(self.named)
        drives = False
        if path.endswith((".sh", ".bash")) or _SHELL_SCRIPT.match(text):
            lines = len(self.lines)
            self._follow(text)
            drives = any(map(_RUNNER.match, self.lines[lines:])) or bool(self.named - before - {path})
        elif _CHECKING_TEXT.search(text):  # one that checks only itself is the work
            modules = {posixpath.basename(each).partition(".")[0] for each in self._files if each != path}
            imports = " ".join(re.findall(r"(?m)^.*\b(?:import|require)\b.*", text))
            drives = not modules.isdisjoint(re.findall(r"[\w-]+", imports))
        if _SCORING_NAME.search(path.lower()):
            self.scorers.add(path)
        if drives or path in self.scorers or _CHECKING_NAME.search(path.lower()):
            self.scripts.add(path)

    def _follow_make(self, goals: list[str]) -> None:
        for path in (path for path in self._files if makefiles.is_makefile(path)):
            self._follow(makefiles.recipes(self._read(path), goals))

    def _follow_npm(self, operands: list[str]) -> bool:
        names = [{"t": "test"}.get(word, word) for word in operands if word not in ("run", "run-script")][:1]
        found = []
        for path in self._paths("package.json"):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                scripts = json.loads(self._read(path).lstrip("\ufeff"))["scripts"]
                wanted = (when + name for name in names for when in ("pre", "", "post"))
                found += [str(scripts[name]) for name in wanted if name in scripts]
        for script in found:
            self._follow(script)
        return bool(found)

    def _paths(self, word: str) -> list[str]:
        """The command may have changed its folder, so a name that is not at the top is looked for below."""
        if (name := posixpath.normpath(word)) in self._files:
            return [name]
        if "." not in name:
            return []
        return [path for path in self._files if path.endswith(name) and is_in(name, path)]


def _simple_commands(text: str) -> Iterator[list[str]]:
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line.replace("$(MAKE)", "make"), posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        words: list[str] = []
        with contextlib.suppress(ValueError):  # a quote that goes on in the next line
            for word in lexer:
                if word.strip(";&|()"):
                    words.append(word)
                else:
                    yield words
                    words = []
        yield words
