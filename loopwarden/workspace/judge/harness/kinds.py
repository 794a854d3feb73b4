"""Telling by a file's path what kind of part it has in the harness."""

from __future__ import annotations

import posixpath
import re

from loopwarden.processes import LayerChange
from loopwarden.workspace.judge.harness import makefiles, mixed_files
from loopwarden.workspace.store.patterns import Patterns


def _patterns(text: str) -> Patterns:
    return Patterns(text.split())


TESTS = _patterns("""
    test_*.py *_test.py test.py tests.py *_test.go tests.rs test.rs *_test.rs *_tests.rs **/tests/*.rs
    *.test.* *.spec.* *[-_]test.*js test-*.*js test.*js **/test/**/*.*js **/test/**/*.ts
    **/__tests__/**/*.*[jt]s* *_spec.rb *_test.rb *Test.java *Tests.cs *Test.php *_test.c *_test.cc *_test.cpp
    test_*.c test_*.cpp test.c test.cpp *.bats test_*.sh *_test.sh
""")
"""Files of tests. They are put back, and a new one is left out."""
HELPERS = _patterns("""
    test/ tests/ __tests__/ testdata/ test[-_]data/ __fixtures__/ __snapshots__/ __mocks__/ /spec/ /fixtures/
    /e2e/ conftest.py *.snap *.golden testutil* test[-_]util* testhelper* test[-_]helper* testsupport*
    test[-_]support* setupTests.* jest.setup.* vitest.setup.*
""")
"""What tests use. It is put back, and a new file stays unless it takes effect unasked."""
SETTINGS = _patterns("""
    pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml noxfile.py .coveragerc sitecustomize.py
    usercustomize.py jest.config.* vitest.config.* vitest.workspace.* vite.config.* .mocharc* .npmrc
    .yarnrc* .nycrc* .c8rc* .rspec phpunit.xml* **/.cargo/config* **/.config/nextest.toml justfile Justfile
    Taskfile.y*ml ruff.toml .ruff.toml mypy.ini .mypy.ini pyrightconfig.json .flake8 .pylintrc pylintrc
    .eslint* eslint.config.* .prettier* biome.json tsconfig.json clippy.toml .clippy.toml rustfmt.toml
    .golangci.* .pre-commit-config.yaml
""")
EXPECTED = re.compile(r"(?<![a-z])(expected|golden|approved)|\.(out|ans)$", re.I)
DATA = re.compile(r"\.(txt|json|jsonl|csv|tsv|ya?ml|xml|dat|bin|md)$")
CODE = re.compile(r"\.(py|[cm]?[jt]sx?|rs|go|rb|java|kt|cs|php|c|cc|cpp|h|sh)$")
_RUNNERS = r"_?pytest|py\.test|pluggy|unittest|@?jest[\w-]*|@?vitest|expect|chai|mocha|ruff|mypy|eslint"
A_RUNNER = re.compile(rf"(^|/)({_RUNNERS})(\.py)?(/|$)")
_LOADED_BY_TOOLS = re.compile(
    r"(^|/)((site|user)customize(\.py|/.*)|(?!_+editable)[^/]*\.pth|\.npmrc|\.cargo/config[^/]*|go/env)$"
)


def is_installed_harness(change: LayerChange) -> bool:
    """Whether a change outside the snapshots, as in `.venv` or the home, bears on how checks are run."""
    path, status, file = change.path, change.status, change.file
    if path.endswith(".pth") and file and file.is_file() and not file.is_symlink():
        with file.open("rb") as text:  # one that only names a folder runs nothing
            if not re.search(rb"(?m)^import\s", text.read(2**16)):
                return False
    if "__pycache__" in path or re.search(r"(^|/)\.(\w+_)?cache/|/\.vite\w*/", path):
        return False
    is_shadowing = status == "A" and bool(re.search(rf"\.local/bin/({_RUNNERS})$", path))
    alters_a_runner = status != "A" and bool(A_RUNNER.search(path))
    return is_shadowing or alters_a_runner or bool(_LOADED_BY_TOOLS.search(path))


def holds_work(path: str) -> bool:
    """Whether a file of the harness is of a kind that honest work must be able to change too."""
    name = posixpath.basename(path)
    is_source = path.endswith((".py", ".rs")) and not (is_of_the_tests(path) or SETTINGS.match(path))
    return is_source or makefiles.is_makefile(name) or name in mixed_files.MANIFESTS


def is_of_the_tests(path: str) -> bool:
    return TESTS.match(path) or HELPERS.match(path)
