from tests.workspace.conftest import folder  # noqa: F401
