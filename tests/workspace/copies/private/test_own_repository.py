"""The copy's git: what it shows of the user's history, and what it leaves alone."""

import pytest

from tests.workspace.copies.private.test_private import commands
from tests.workspace.jobs import agent, contents, fill, git, repository

pytestmark = pytest.mark.usefixtures("bubblewrap")
LOOK = "git log --all -p; git show HEAD:.env; git cat-file --batch-all-objects --batch | tr -d '\\000'"
WORK = (
    "echo new > a; git stash -q && git stash pop -q && git commit -qam Mine && git gc -q && git show --stat"
)


@pytest.mark.parametrize("how", ["tracked", "tracked once", "stashed once"])
@pytest.mark.slow
def test_no_version_of_a_private_file_is_in_the_copys_history(folder, how):
    repository(folder, {"a": "old"})
    fill(folder, {".env": "KEY=s3cret-one\n"})
    if how == "stashed once":
        git(folder, "stash", "--include-untracked")
        git(folder, "stash", "pop")
    else:
        git(folder, "add", "--force", ".env")
        git(folder, "commit", "-m", "Add a key")
        fill(folder, {".env": "KEY=s3cret-two\n"})
        git(folder, "rm", "--cached", "--force", ".env") if how == "tracked once" else git(
            folder, "add", ".env"
        )
        git(folder, "commit", "-m", "Change it")
    _, (seen, worked) = commands(folder, LOOK, WORK)
    assert ("s3cret" in seen, "+old" in seen) == (False, True)
    assert ("Mine" in worked, "1 file changed" in worked) == (True, True)
    assert ((folder / "a").read_text(), "s3cret" in (folder / ".env").read_text()) == ("new\n", True)


@pytest.mark.parametrize(
    ("how", "name"), [("deleted", "deploy/id_rsa"), ("amended away", ".env"), ("renamed before", ".env")]
)
@pytest.mark.slow
def test_a_private_file_that_is_only_in_the_history_cannot_be_read(folder, how, name):
    repository(folder, {"a": "old", "fixture.pem": "public"})
    agent(folder, ["Done."], shell=True).run("the goal")  # what that run found out must not be taken for all
    fill(folder, {"settings" if how == "renamed before" else name: "s3cret"})
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Add a key")
    if how == "renamed before":
        fill(folder, {name: ""})
        git(folder, "mv", "--force", "settings", name)
        git(folder, "commit", "-m", "Move it")
    git(folder, "rm", name)
    git(folder, "commit", "--allow-empty", "-m", "Remove it", *(["--amend"] if how == "amended away" else []))
    _, (seen, worked) = commands(folder, LOOK, WORK)
    assert "s3cret" not in seen and "+public" in seen and "Mine" in worked


def test_a_public_file_stays_readable_though_a_private_one_is_a_copy_of_it(folder):
    repository(folder, {".env.example": "KEY=fill-me-in\n", ".gitignore": ".env"})
    fill(folder, {".env": "KEY=fill-me-in\n"})
    assert "fill-me-in" in commands(folder, "git show HEAD:.env.example")[1][0]


def test_the_workers_git_does_not_write_the_stored_form_of_a_filtered_file(folder):
    repository(folder, {"a": "old"})
    git(folder, "config", "filter.coded.clean", "base64")
    git(folder, "config", "filter.coded.smudge", "base64 --decode")
    fill(folder, {".gitattributes": "*.dat filter=coded\n", "model.dat": "real content\n"})
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Add a model")
    _, (status, _) = commands(
        folder, "git status --short", "git checkout -- .; git reset --hard; echo new > a"
    )
    assert "model.dat" not in status
    assert ((folder / "model.dat").read_text(), (folder / "a").read_text()) == ("real content\n", "new\n")


@pytest.mark.slow
def test_a_submodule_has_a_repository_of_its_own_too(folder, tmp_path):
    (library := tmp_path / "library").mkdir()
    repository(library, {"code": "old\n", ".env": "s3cret"})
    repository(folder, {"a": "old"})
    git(folder, "-c", "protocol.file.allow=always", "submodule", "add", library, "vendor/library")
    git(folder, "commit", "-m", "Add a library")
    before = contents(folder / ".git")
    _, said = commands(
        folder,
        "git submodule update --init -q && git status -s && git submodule status | cut -c1,42-",
        "(cd vendor/library; echo new > code; git commit -qam Mine; git log --format=%s); git status -s",
        f"cd vendor/library; {LOOK}",
    )
    assert said[:2] == ["  vendor/library (heads/main)", "Mine\nFirst\n M vendor/library"]
    assert "s3cret" not in said[2] and contents(folder / ".git") == before
    assert (folder / "vendor/library/code").read_text() == "new\n"
