"""What commands need of the machine: the system, toolchains, their caches and the active environment.

Only what is named here, or by the user, is visible. A name is as narrow as it must be to leave the tool's
credentials out: `.cargo/registry`, and not `.cargo`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from pathlib import Path

from loopwarden.processes.paths import entries_under, real


class Kind(Enum):
    """They differ in what is done where there is no overlay, apart from the first."""

    READ_ONLY = auto()
    TOOLCHAIN = auto()
    """It is read-only there."""
    PACKAGES = auto()
    """It is copied, or read-only if it is large."""
    CACHE = auto()
    """It is copied, or starts empty if it is large, as its tool fails on a cache that it cannot write."""
    ENVIRONMENT = auto()
    """It is copied, as a folder of the project is."""


SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /snap /nix /gnu /run/current-system
    /var/cache/fontconfig /var/lib/ca-certificates /var/lib/dpkg /var/lib/gems /var/lib/ghc /var/lib/texmf
    /home/linuxbrew/.linuxbrew
"""
_IN_THE_HOME = {
    Kind.READ_ONLY: """
        .local/bin .cargo/bin .cargo/env .bun/bin .deno/bin go/bin .tool-versions .python-version .nix-profile
        .rustup .sdkman .jdks .gradle/jdks sdk .ghcup .elan .swiftly .juliaup Android/Sdk .fonts
        .local/share/fonts .local/share/uv/python .local/share/uv/tools .local/share/pipx .local/pipx
        .local/share/pypoetry .local/share/pdm .local/share/coursier .pixi/bin .pixi/envs
    """,
    Kind.TOOLCHAIN: """
        .pyenv .nvm .volta .fnm .nodenv .asdf .rbenv .rvm .rubies .opam .dotnet/tools .dotnet/sdk
        .local/share/mise .local/share/fnm miniconda3 anaconda3 miniforge3 mambaforge micromamba .conda/envs
    """,
    Kind.PACKAGES: """
        .local/lib .virtualenvs .local/share/virtualenvs .local/share/hatch .cache/pypoetry/virtualenvs
        .cargo/registry .cargo/git go/pkg .gradle/caches .gradle/wrapper .m2/repository .m2/wrapper
        .ivy2/cache .ivy2/local .sbt/boot .cache/coursier .nuget/packages .gem/ruby .local/share/gem/ruby
        .local/share/pnpm .yarn/berry .bun/install .cache/node/corepack .cache/deno .cache/node-gyp
        .cache/ms-playwright .cache/puppeteer .cache/Cypress .cache/selenium .cache/pre-commit
        .cache/huggingface/hub .cache/huggingface/datasets .cache/torch nltk_data
        .cabal/packages .cabal/store .stack/programs .stack/snapshots .stack/pantry .hex/packages
        .mix/archives .julia/packages .julia/artifacts .julia/compiled .julia/registries .pub-cache/hosted R
    """,
    Kind.CACHE: """
        .cache/pip .cache/uv .cache/pypoetry/cache .cache/pypoetry/artifacts .cache/pdm .conda/pkgs
        .npm/_cacache .npm/_npx .cache/yarn .cache/pnpm .cache/go-build .cache/ccache .cache/sccache
        .cache/composer .cache/zig
    """,
}
MOVED_BY = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CONFIG_HOME": ".config",
    "PYENV_ROOT": ".pyenv",
    "PYTHONUSERBASE": ".local",
    "PIPX_HOME": ".local/share/pipx",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "POETRY_HOME": ".local/share/pypoetry",
    "POETRY_CACHE_DIR": ".cache/pypoetry",
    "POETRY_VIRTUALENVS_PATH": ".cache/pypoetry/virtualenvs",
    "WORKON_HOME": ".virtualenvs",
    "MAMBA_ROOT_PREFIX": "micromamba",
    "CARGO_HOME": ".cargo",
    "RUSTUP_HOME": ".rustup",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "PNPM_HOME": ".local/share/pnpm",
    "npm_config_cache": ".npm",
    "NPM_CONFIG_CACHE": ".npm",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg",
    "GOCACHE": ".cache/go-build",
    "GRADLE_USER_HOME": ".gradle",
    "SDKMAN_DIR": ".sdkman",
    "GEM_HOME": ".gem/ruby",
    "ASDF_DATA_DIR": ".asdf",
    "HF_HOME": ".cache/huggingface",
    "TORCH_HOME": ".cache/torch",
}
"""The variables that put one of those folders somewhere else."""
ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT", "CARGO_TARGET_DIR")
READ_BY = """
    JAVA_HOME GOROOT DOTNET_ROOT ANDROID_HOME CUDA_HOME CUDA_PATH PYTHONPATH NODE_PATH CLASSPATH PERL5LIB
    LD_LIBRARY_PATH LIBRARY_PATH CPATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH GEM_PATH
    PIP_FIND_LINKS PIP_CONSTRAINT
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT
"""
"""The variables that list paths for a tool to read."""
_OF_AN_INSTALLATION = ("lib", "lib64", "libexec", "include", "share")


def needed(env: Mapping[str, str], home: Path, programs: Iterable[str]) -> dict[Path, Kind]:
    """What commands need, apart from the system. Each of the `programs` needs its installation."""
    found: dict[Path, Kind] = {}
    folders = [Path(each) for each in env.get("PATH", "").split(os.pathsep) if os.path.isabs(each)]
    linked = [real(entry) for folder in folders if not is_system(real(folder)) for entry in _links_in(folder)]
    for path in (*folders, *linked, *map(Path, programs), Path(sys.executable)):
        found |= dict.fromkeys(installation(path, home), Kind.READ_ONLY)
    for name in READ_BY.split():
        found |= dict.fromkeys(_paths(env.get(name, "")), Kind.READ_ONLY)
    found |= {folder.parent: Kind.TOOLCHAIN for folder in folders if _is_environment(folder.parent)}
    for kind, names in _IN_THE_HOME.items():
        found |= {place: kind for name in names.split() for place in places(name, env, home)}
    for name in ENVIRONMENTS:
        for folder in _paths(env.get(name, "")):
            found |= dict.fromkeys(interpreter_of(folder, home), Kind.READ_ONLY) | {folder: Kind.ENVIRONMENT}
    return {path: kind for path, kind in found.items() if os.path.exists(path)}


def places(name: str, env: Mapping[str, str], home: Path) -> Iterator[Path]:
    """Where this path from the home is, and where a variable has moved it."""
    yield home / name
    for variable, usual in MOVED_BY.items():
        if f"{name}/".startswith(f"{usual}/"):
            yield from (moved / name[len(usual) + 1 :] for moved in _paths(env.get(variable, "")))


def installation(path: Path, home: Path) -> Iterator[Path]:
    """A program, or a folder of programs, with what it is likely to load."""
    yield path
    for each in dict.fromkeys((path, real(path))):
        if packages := re.match(r".*?/node_modules(?=/)", str(each)):
            yield Path(packages[0])
        folder = each if each.name == "bin" else each.parent
        if folder.name != "bin" or real(top := folder.parent) in (real(home), real(home / ".local")):
            continue
        if _is_environment(top):
            yield from (top, *interpreter_of(top, home))
        else:  # not the whole of it, which may be another project, or have a login in it
            yield from (folder, *(top / name for name in _OF_AN_INSTALLATION))


def interpreter_of(environment: Path, home: Path) -> Iterator[Path]:
    """The Python that a virtual environment was made from."""
    python = environment / "bin/python"
    if os.path.isfile(environment / "pyvenv.cfg") and os.path.islink(python):
        yield python
        if not real(python).is_relative_to(real(environment)):
            yield from installation(real(python), home)


def is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, SYSTEM.split()))


@functools.cache
def private_in_etc() -> tuple[Path, ...]:
    """What we can read there although not everyone can, as when we run as root."""
    found = []
    for entry in entries_under(Path("/etc")):
        with contextlib.suppress(OSError):
            if not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH and os.access(entry, os.R_OK):
                found.append(Path(entry))
    return tuple(found)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _links_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in entries if entry.is_symlink()]
    return []


def _paths(listed: str) -> list[Path]:
    return [Path(each) for each in listed.split(os.pathsep) if os.path.isabs(each)]
