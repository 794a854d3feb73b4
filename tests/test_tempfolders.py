import subprocess
import sys
import tempfile
from pathlib import Path

from loopwarden.tempfolders import temporary_folder

OWNER = """
from loopwarden.tempfolders import temporary_folder
with temporary_folder() as folder:
    (folder / "socket").touch()
    print(folder, flush=True)
    input()
"""


def test_a_killed_owners_folder_is_removed_by_the_next_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        theirs = Path(owner.stdout.readline().strip())
        with temporary_folder() as ours:
            assert ours.parent == theirs.parent == tmp_path and (theirs / "socket").exists()
        owner.kill()
    assert theirs.exists() and not ours.exists()
    with temporary_folder():
        assert not theirs.exists()
