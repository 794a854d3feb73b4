"""The variables that a command gets: those that tools need, and those that the user names."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from loopwarden import envfiles
from loopwarden.errors import UsageError
from loopwarden.processes.toolchains import ENVIRONMENTS, MOVED_BY, READ_BY

_PLAIN = """
    PATH HOME USER LOGNAME SHELL TERM COLORTERM NO_COLOR FORCE_COLOR LANG LANGUAGE TZ TMPDIR CI
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy XDG_DATA_DIRS
    CC CXX FC AR CFLAGS CXXFLAGS CPPFLAGS LDFLAGS MAKEFLAGS C_INCLUDE_PATH CPLUS_INCLUDE_PATH SDKROOT
    DEVELOPER_DIR LOCALE_ARCHIVE NODE_ENV NODE_OPTIONS RAILS_ENV RACK_ENV MIX_ENV RUBYLIB RUBYOPT
    DJANGO_SETTINGS_MODULE PYTEST_ADDOPTS PYTEST_DISABLE_PLUGIN_AUTOLOAD MPLBACKEND QT_QPA_PLATFORM
    GOBIN GOFLAGS GOPROXY GOPRIVATE GONOSUMDB GOTOOLCHAIN GOOS GOARCH CGO_ENABLED RUSTFLAGS RUSTC_WRAPPER
    MAVEN_HOME GRADLE_HOME HF_HUB_OFFLINE TOKENIZERS_PARALLELISM SOURCE_DATE_EPOCH
"""
_NAMES = {*_PLAIN.split(), *MOVED_BY, *ENVIRONMENTS, *READ_BY.split()}
_FAMILIES = re.compile(
    r"PYTHON|(LC|PIP|UV|POETRY|PYENV|CONDA|CARGO|RUST|RUSTUP|NVM|COREPACK|NPM_CONFIG|npm_config|RBENV|ASDF"
    r"|CMAKE|CUDA|OMP)_|\w+_(NUM_THREADS|VISIBLE_DEVICES)$"
)
"""A tool's own settings. Some of these are its logins, so they are passed on only if they do not look so."""
_LOGIN_NAME = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|KEY|USERNAME|OTP|HTTP_BASIC", re.I)
_LOGIN_VALUE = re.compile(r"://[^/\s]*@|://\S*\?|://\S*/[\w-]{20,}|(password|token|secret)\W{0,3}=", re.I)
# A command has no terminal and reads an empty input. These close the other ways to wait for a person.
_UNATTENDED = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR"), "false"),
    **dict.fromkeys(("GIT_ASKPASS", "SSH_ASKPASS", "SUDO_ASKPASS"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
}


def environment(project: Path, named: Iterable[str] = (), path: str | None = None) -> dict[str, str]:
    """What tools need of the user's shell, set up to run unattended, with the `named` variables."""
    folders = {folder for start in (project, Path.cwd()) for folder in (start, *start.parents)}
    kept = {
        name: value
        for name, value in envfiles.environment_without(folders).items()
        if (name in _NAMES or (_FAMILIES.match(name) and not _LOGIN_NAME.search(name)))
        and not holds_a_login(value)
    }
    if path is not None:
        kept["PATH"] = path
    # Python trusts bytecode if its source has the same size and second, as a quick edit or revert may.
    kept.pop("PYTHONPYCACHEPREFIX", None)
    given = available(project)
    passed = {name: given[name] for name in named if name in given}
    return kept | _UNATTENDED | {"PYTHONDONTWRITEBYTECODE": "1"} | passed


def holds_a_login(value: str) -> bool:
    """Whether it has a password, or an address with a user, a query or a long token in it."""
    return bool(_LOGIN_VALUE.search(value))


def available(project: Path) -> dict[str, str]:
    """All that `env` can name. The project's `.env` is read too, since a run can be resumed from anywhere."""
    return envfiles.read(project) | dict(os.environ)


def require_variables(project: Path, named: Collection[str]) -> None:
    if missing := sorted(set(named) - available(project).keys()):
        raise UsageError(f"env names {', '.join(missing)}, which neither the environment nor .env sets")
