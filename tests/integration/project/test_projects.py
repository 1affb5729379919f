"""An XP folder knows its project."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from made_up import Shelf
from support import Sandbox, shell, wait_for

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project

RECORD = "orch-project.json"


@pytest.fixture
def common(tmp_path, monkeypatch):
    """One ORCH_DIR for all projects."""
    monkeypatch.setenv("ORCH_DIR", str(folder := tmp_path / "common"))
    return folder


def git(root, *arguments):
    return shell(
        "git", "-C", root, "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments
    )


def commit(root):
    git(root, "init", "-q")
    git(root, "add", "-A")
    git(root, "commit", "-q", "--allow-empty", "-m", str(root))


def give_id(root, text):
    file = root / "pyproject.toml"
    file.write_text(re.sub(r"(?m)^id = .*\n", "", file.read_text()) + f'id = "{text}"\n')


def with_an_xp(root, recorded=True):
    """A project without an id. Unless `recorded`, its XP folder has only the attempts to go by."""
    shelf = Shelf(root)
    if recorded:
        shelf.project.claim_store()
    return shelf.add(f"label={root.name}").sig


def seen_by(root):
    return find_project(root).store.sigs()


def refusal_of(root):
    with pytest.raises(UsageError) as caught:
        seen_by(root)
    return str(caught.value)


def test_a_second_project_neither_reads_nor_cancels_nor_clears_the_first_ones_xps(tmp_path, common):
    first, second = (Sandbox.with_plain_main(tmp_path / name) for name in ("first", "second"))
    for sandbox in (first, second):
        give_id(sandbox.root, sandbox.root.name)
    first.grid("my_grid", f"launcher(x=1); launcher(x=2, gate='{tmp_path / 'gate'}')")
    second.grid("my_grid", "launcher(x=1)")
    try:
        orchestrator.run_grid("my_grid", project=first.root, monitor=False)
        wait_for(lambda: first.states("my_grid") == ["completed", "running"])
        before = [status.attempt.spec.token for status in first.statuses()]
        assert second.statuses() == []
        with pytest.raises(UsageError, match="No XP has the signature"):
            orchestrator.cancel(first.statuses("my_grid")[1].sig, project=second.root)

        told = second.orch("grid", "my_grid", "--clear", "--yes").stderr
        [own] = second.statuses()
        assert (own.state, own.sig) == ("completed", first.statuses("my_grid")[0].sig)
        assert own.folder.is_relative_to(common / "projects")
        assert str(first.root) in told
        assert first.states("my_grid") == ["completed", "running"]
        assert [status.attempt.spec.token for status in first.statuses()] == before
    finally:
        (tmp_path / "gate").touch()
    wait_for(lambda: first.states() == ["completed", "completed"])


def test_each_new_project_has_an_id_that_its_copies_share(tmp_path, common):
    for name in ("first", "second"):
        orchestrator.init_project(tmp_path / name)
        find_project(tmp_path / name).claim_store()
        shutil.copytree(tmp_path / name, tmp_path / f"colleagues-{name}")
    folders = {path.name: find_project(path).store.folder for path in tmp_path.glob("*[td]")}
    assert folders["first"] == folders["colleagues-first"] == common
    assert folders["second"] == folders["colleagues-second"] != common


def test_a_command_that_only_reads_takes_no_folder(tmp_path, common):
    assert Shelf(tmp_path / "reader").statuses() == []
    assert not common.exists()


@pytest.mark.parametrize("recorded", [True, False])
def test_clones_and_worktrees_without_an_id_are_the_same_project(tmp_path, common, recorded):
    sig = with_an_xp(first := tmp_path / "first", recorded)
    commit(first)  # Only after its last XP.
    commit(first)
    git(tmp_path, "clone", "-q", first, "clone")
    git(first, "worktree", "add", "-q", tmp_path / "worktree")
    assert seen_by(tmp_path / "clone") == seen_by(tmp_path / "worktree") == [sig]

    find_project(tmp_path / "clone").claim_store()
    git(tmp_path, "clone", "-q", "--depth=1", f"file://{first}", "shallow")
    git(tmp_path / "shallow", "remote", "set-url", "origin", f"ssh://me@{first}.git")
    assert seen_by(tmp_path / "shallow") == [sig]


def test_two_folders_of_one_repository_are_two_projects(tmp_path, common):
    for name in ("first", "second"):
        Shelf(tmp_path / "repository" / name)
    commit(tmp_path / "repository")
    with_an_xp(tmp_path / "repository/first")
    assert "repository/first" in refusal_of(tmp_path / "repository/second")


def test_a_project_keeps_its_xps_through_moves_git_init_and_a_new_id(tmp_path, common):
    sig = with_an_xp(root := tmp_path / "first")
    root = root.rename(tmp_path / "renamed")
    assert seen_by(root) == [sig]
    find_project(root).claim_store()
    other_disk = Path(shutil.copytree(root, tmp_path / "disk" / root.name))
    shutil.rmtree(root)
    assert seen_by(other_disk) == [sig]
    find_project(other_disk).claim_store()
    commit(other_disk)
    assert seen_by(other_disk) == [sig]
    give_id(other_disk, "late")
    assert seen_by(other_disk) == [sig]
    assert seen_by(
        shutil.copytree(other_disk, tmp_path / "copy", ignore=shutil.ignore_patterns(".git"))
    ) == [sig]


def test_a_project_that_is_copied_with_its_outputs_keeps_them_and_no_other_gets_them(
    tmp_path, monkeypatch
):
    sig = with_an_xp(tmp_path / "first")
    give_id(copy := shutil.copytree(tmp_path / "first", tmp_path / "copy"), "new")
    assert seen_by(copy) == [sig]
    other = Shelf(tmp_path / "other").root
    monkeypatch.setenv("ORCH_DIR", str(tmp_path / "first/outputs"))
    assert "belongs to" in refusal_of(other)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_project_in_doubt_is_refused_and_either_answer_is_remembered(
    tmp_path, common, monkeypatch, recorded
):
    first = Shelf(tmp_path / "first").root
    same, other = (shutil.copytree(first, tmp_path / name) for name in ("same", "other"))
    sig = with_an_xp(first, recorded)
    message = refusal_of(same)
    assert str(first) in message and str(same) in message
    with monkeypatch.context() as once:
        once.setenv(*re.search(r"(ORCH_SAME_PROJECT)=(\S+)", message).groups())
        assert seen_by(same) == [sig]
    assert seen_by(same) == [sig]

    shell(*shlex.split(re.search("mkdir .*", refusal_of(other))[0]))
    own = with_an_xp(other)
    assert seen_by(other.rename(tmp_path / "moved")) == [own]
    assert seen_by(first) == [sig]


def test_a_changed_id_or_an_unrelated_repository_at_the_same_path_is_refused(tmp_path, common):
    give_id(root := Shelf(tmp_path / "first").root, "one")
    commit(root)
    with_an_xp(root)
    give_id(root, "two")
    assert "ORCH_SAME_PROJECT" in refusal_of(root)

    root.rename(tmp_path / "away")
    root.mkdir()
    shutil.copytree(tmp_path / "away/config", root / "config")
    (root / "pyproject.toml").write_text("[tool.orch]\n")
    commit(root)
    assert "ORCH_SAME_PROJECT" in refusal_of(root)


def test_a_folder_without_a_record_knows_a_deleted_checkouts_clone_by_its_commit(tmp_path, common):
    commit(first := Sandbox.with_plain_main(tmp_path / "first").root)
    sig = orchestrator.run([], project=first).sig
    (common / RECORD).unlink()
    git(tmp_path, "clone", "-q", first, "clone")
    shutil.rmtree(first)
    assert seen_by(tmp_path / "clone") == [sig]


def test_a_project_with_xps_in_anothers_older_folder_is_never_sent_to_an_empty_one(
    tmp_path, common
):
    first, second = (Shelf(tmp_path / name) for name in ("first", "second"))
    assert first.project.store == second.project.store
    sigs = sorted([second.add("seed=1").sig, first.add("seed=2").sig])
    for shelf in (first, second):
        give_id(shelf.root, shelf.root.name)
    assert seen_by(first.root) == sigs
    assert "ORCH_SAME_PROJECT" in refusal_of(second.root)


def test_of_two_projects_that_find_the_folder_empty_only_one_gets_it(tmp_path, common):
    first, second = (Shelf(tmp_path / name).project for name in ("first", "second"))
    assert first.store == second.store
    first.claim_store()
    with pytest.raises(UsageError, match="has just been taken"):
        second.claim_store()


def test_a_damaged_record_is_made_anew_from_the_attempts(tmp_path, common):
    sig = with_an_xp(tmp_path / "first")
    (common / RECORD).write_text("{")
    assert seen_by(tmp_path / "first") == [sig]
    assert list(json.loads((common / RECORD).read_text())["checkouts"]) == [str(tmp_path / "first")]


def test_the_built_in_project_is_the_same_everywhere_and_leaves_room_for_others(tmp_path, common):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    find_project(tmp_path / "here").claim_store()
    assert find_project(tmp_path / "there").store.folder == common
    assert Shelf(tmp_path / "own").project.store.folder.parent == common / "projects"
    orchestrator.init_project(tmp_path / "here")
    assert find_project(tmp_path / "here").store.folder == common


def test_outside_any_project_the_refusal_says_where_to_go(tmp_path, common):
    with_an_xp(tmp_path / "first")
    (tmp_path / "notebooks").mkdir()
    assert f"run the command in {tmp_path / 'first'}" in refusal_of(tmp_path / "notebooks")


def test_a_dora_project_is_known_by_its_package(tmp_path, common):
    for root, package in (("first", "speech"), ("colleagues", "speech"), ("second", "vision")):
        Sandbox(tmp_path / root).write(f"{package}/train.py", "from dora import hydra_main")
    find_project(tmp_path / "first").claim_store()
    assert find_project(tmp_path / "colleagues").store.folder == common
    assert "belongs to the Dora package speech" in refusal_of(tmp_path / "second")


def copy_of(sandbox):
    return Sandbox(shutil.copytree(sandbox.root, sandbox.root.with_name("copy"), symlinks=True))


def test_a_copy_does_not_stop_the_originals_orch_run(plain, tmp_path):
    plain.write(".env", "ORCH_DIR=runs")
    run = plain.start("run", f"gate={tmp_path / 'gate'}")
    wait_for(lambda: plain.states() == ["running"])
    copy = copy_of(plain)
    [status] = copy.statuses()
    assert (status.state, status.reason) == ("cancelled", "copied")
    orchestrator.cancel(status.sig, project=copy.root)
    (tmp_path / "gate").touch()
    assert run.wait() == 0
    assert orchestrator.run([f"gate={tmp_path / 'gate'}"], project=copy.root).state == "completed"
