"""Projects of real package managers run with no flag, and the worker can install a package on the way."""

import json
import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import toolchains, unavailable
from tests.support.processes import cli
from tests.support.provider import Provider
from tests.support.toolchains import PROGRAMS, WHEELS, as_the_user
from tests.workspace.jobs import contents, fill, git, shell

pytestmark = pytest.mark.slow
RUSTUP = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
INSTALLED = {name: shutil.which(name) for name in ("npm", "cargo")}
PYTHON_PROJECT = {
    ".gitignore": ".venv/\n*.egg-info/\n",
    "pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
    'dependencies = ["pytest"]\n[build-system]\nrequires = ["setuptools"]\n'
    'build-backend = "setuptools.build_meta"\n',
    "src/app/__init__.py": "ANSWER = 41\n",
    "tests/test_app.py": "import six, app\ndef test_answer():\n    assert app.ANSWER == 42\n",
}


@pytest.fixture
def project(machine, monkeypatch):
    toolchains.require()
    toolchains.use_local_wheels(monkeypatch)
    (tools := machine.home / ".local/bin").mkdir(parents=True)
    for name in ("poetry", "uv"):  # as pipx installs them
        (tools / name).symlink_to(PROGRAMS / name)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    return machine.project


def use(name, monkeypatch):
    if not INSTALLED[name]:
        unavailable(f"{name} is not installed")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(INSTALLED[name]).parent}")


def work(project, commands, until, changing):
    """The check fails until the worker has run its commands, which change only these files of the user's."""
    git(top := Path.home() / "code/app", "init")
    before = contents(Path.home())
    with Provider([shell(f"! {until}"), shell(commands), "Done."]) as server:
        done = cli("run", "Mend it", *server.flags(), "--workspace", project, "--shell", "--until", until)
    results = server.requests[-1].results
    assert done.returncode == 0 and not any("exit status" in each for each in results), (done.stderr, results)
    after = contents(Path.home())
    changed = {Path.home() / name for name in before | after if before.get(name) != after.get(name)}
    assert changed == {top / name for name in changing}


def test_pip_installs_into_the_projects_environment(project, overlays, monkeypatch):
    fill(project, PYTHON_PROJECT)
    as_the_user(project, f"{sys.executable} -m venv .venv && .venv/bin/pip install --editable .")
    monkeypatch.setenv("PATH", str(project / ".venv/bin"), prepend=os.pathsep)
    mend = "pip install six && echo ANSWER = 42 > src/app/__init__.py"
    work(project, mend, "pytest -q", ["src/app/__init__.py"])


def test_the_check_sees_what_pip_installed_for_the_user(project):
    python = os.path.realpath(sys.executable)
    install = f"{PROGRAMS}/pip --python {python} install --user --ignore-installed --break-system-packages"
    as_the_user(project, f"{install} iniconfig")
    check = f"{python} -c 'import iniconfig, six, site; assert six.__file__.startswith(site.USER_SITE)'"
    work(project, f"{install} six", check, [])


def test_poetry_finds_its_environment_in_the_home(project):
    fill(project, PYTHON_PROJECT)
    as_the_user(project, "poetry run pip install --editable .")
    assert list(Path.home().glob(".cache/pypoetry/virtualenvs/app-*"))
    mend = "poetry run pip install six && echo ANSWER = 42 > src/app/__init__.py"
    work(project, mend, "poetry run pytest -q", ["src/app/__init__.py"])


def uv_sync(project):
    """The index is gone by the time of the run, and what uv has cached of it is stale."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=WHEELS)) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        settings = f'no-index = true\nfind-links = ["http://127.0.0.1:{index.server_port}/"]\n'
        fill(Path.home(), {".config/uv/uv.toml": settings})
        fill(project, PYTHON_PROJECT)
        as_the_user(project, f"uv run --python {os.path.realpath(sys.executable)} --with six true")
        index.shutdown()


def test_uv_runs_a_project_when_its_cache_is_too_large_to_copy(project, overlays):
    uv_sync(project)
    with (Path.home() / ".cache/uv/large").open("wb") as large:
        large.truncate(2**28 + 1)
    check = "uv run python -c 'import app, pytest; assert app.ANSWER == 42'"
    work(project, "echo ANSWER = 42 > src/app/__init__.py", check, ["src/app/__init__.py"])


def test_uv_adds_a_package_from_its_cache(project, overlays):
    uv_sync(project)
    mend = "uv add six && echo ANSWER = 42 > src/app/__init__.py"
    work(project, mend, "uv run pytest -q", ["src/app/__init__.py", "pyproject.toml", "uv.lock"])


@pytest.mark.parametrize("workspace", ["", "packages/web"], ids=["at the top", "in one package"])
def test_npm_installs_into_a_monorepos_hoisted_modules(project, monkeypatch, workspace):
    use("npm", monkeypatch)

    def package(name, **more):
        return json.dumps({"name": name, "version": "1.0.0", **more})

    for name in ("first", "second"):
        fill(project / "vendor" / name, {"package.json": package(name), "index.js": f"//{'x' * 2**21}"})
        as_the_user(project / "vendor", f"npm pack ./{name} && rm -r {name}")
    test = {"test": """node -e 'require("first"); require("second")'"""}
    fill(
        project, {".gitignore": "node_modules/\n", "package.json": package("top", workspaces=["packages/*"])}
    )
    fill(project, {"packages/web/package.json": package("web", scripts=test)})
    install = "npm install --offline --no-audit"
    as_the_user(project / "packages/web", f"{install} ../../vendor/first-1.0.0.tgz")
    shutil.move(project / "vendor/second-1.0.0.tgz", project / "packages/web")
    there = f"cd {project}/packages/web &&"
    check = "npm test" if workspace else "npm test --workspaces"
    changing = ["packages/web/package.json", *([] if workspace else ["package-lock.json"])]
    work(project / workspace, f"{there} {install} ./second-1.0.0.tgz", check, changing)


def test_cargo_builds_from_the_users_cache(project, machine, monkeypatch):
    use("cargo", monkeypatch)
    monkeypatch.setenv("RUSTUP_HOME", str(RUSTUP))
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'.format
    fill(
        library := machine.top / "library",
        {"Cargo.toml": manifest("one"), "src/lib.rs": "pub const N: u8 = 1;"},
    )
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(library, *words)
    needs = f'[dependencies]\none = {{ git = "file://{library}" }}\n'
    fill(project, {"Cargo.toml": manifest("app") + needs, ".gitignore": "target/\n"})
    code = "pub const SUM: u8 = one::N + 40;\n#[test]\nfn adds() { assert_eq!(SUM, 42); }\n"
    fill(project, {"src/lib.rs": code})
    as_the_user(project, "cargo test --no-run")
    work(project, "sed -i s/40/41/ src/lib.rs", "cargo test", ["src/lib.rs"])
