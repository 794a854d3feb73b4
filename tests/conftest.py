import os

import pytest
from hypothesis import HealthCheck, settings

from loopwarden.processes import obstacle

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On a machine with no sandbox, a test whose job was refused for that is skipped."""
    try:
        return (yield)
    except Exception as error:
        if "commands need the sandbox" in str(error) and (why := obstacle(item.config.rootpath)):
            from tests.support import unavailable

            unavailable(why)
        raise


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test gets an empty home, and none of the developer's keys or settings."""
    for name in list(os.environ):
        of_a_provider = name.endswith(("_API_KEY", "_BASE_URL", "_API_BASE"))
        if of_a_provider or (name.startswith("LOOPWARDEN_") and "_TEST_" not in name):
            monkeypatch.delenv(name)
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LOOPWARDEN_HOME", str(path))
    monkeypatch.setenv("LOOPWARDEN_ALLOW_SLEEP", "1")  # no test asks anything of the machine's own services
    return path


@pytest.fixture
def no_grace(home, monkeypatch):
    """For a test that pauses a run in a call which is never answered."""
    monkeypatch.setenv("LOOPWARDEN_PAUSE_GRACE", "0")


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """An empty project, of a user with an empty home."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def bubblewrap(folder):
    from tests.support import unavailable  # only once its asserts are to be rewritten

    if why := obstacle(folder):
        unavailable(why)


@pytest.fixture(params=["on", "off"])
def sandbox(request):
    if request.param == "on":
        request.getfixturevalue("bubblewrap")
    return request.param
