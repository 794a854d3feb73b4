import pytest

from loopwarden.processes import obstacle
from tests.support import unavailable


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """An empty project, of a user with an empty home."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def bubblewrap(folder):
    if why := obstacle(folder):
        unavailable(why)


@pytest.fixture(params=["on", "off"])
def sandbox(request):
    if request.param == "on":
        request.getfixturevalue("bubblewrap")
    return request.param
