"""A workspace has the submitted files and the project's others, and never harms either."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from snapshotting import held, snapshot

from orchestrator.snapshot import workspace
from orchestrator.snapshot.contents import RECORD, Contents
from orchestrator.snapshot.workspace import Workspace
from orchestrator.util import records


def filled(sandbox, name="xp"):
    folder = snapshot()
    home = sandbox.root / "outputs" / name
    home.mkdir(exist_ok=True)
    made = Workspace(home / ".workspace", sandbox.root, folder)
    made.fill(records.read(folder / RECORD, Contents))
    return made


@pytest.fixture
def lab(plain):
    plain.write(".gitignore", "/outputs/\n/data/*\n!.gitkeep\n*.pt\n.env\n")
    for name in ("data/.gitkeep", "data/a.txt", "prompt.txt", "pack/__init__.py", "../beside.txt"):
        plain.write(name, "old")
    return plain


def test_it_has_the_submitted_files_and_todays_data_but_no_newer_module(lab):
    folder = snapshot()
    for name in ("prompt.txt", "data/a.txt", "pack/added.py", "pack/weights.pt"):
        lab.write(name, "later")
    made = Workspace(lab.root / "outputs/.workspace", lab.root, folder)
    made.fill(records.read(folder / RECORD, Contents))
    names = ("prompt.txt", "data/a.txt", "../beside.txt")
    assert [(made.root / name).read_text() for name in names] == ["old", "later", "old"]
    assert sorted(os.listdir(made.root / "pack")) == ["__init__.py", "weights.pt"]
    (made.root / "data/b.txt").write_text("at once")
    assert Path("data/b.txt").read_text() == "at once"


@pytest.mark.parametrize("has_own_disk", [False, True])
def test_what_a_job_writes_outlasts_new_code_and_ends_up_in_the_project(
    lab, monkeypatch, has_own_disk
):
    first, shared = filled(lab), snapshot()
    before = held(shared)
    (first.root / "logs/deep").mkdir(parents=True)
    (first.root / "logs/deep/last.txt").write_text("step 1")
    lab.write("pack/__init__.py", "mended")
    Path("plain.py").unlink()
    second = filled(lab)
    assert (second.root / "pack/__init__.py").read_text() == "mended"
    assert not (second.root / "plain.py").exists() and not Path("logs").exists()

    (second.root / "prompt.txt").write_text("by the job")

    def within_a_disk(function, path, target, **options):
        if path.is_relative_to(second.folder):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        function(path, target, **options)

    for name in ("rename", "replace", "link") if has_own_disk else ():
        monkeypatch.setattr(os, name, partial(within_a_disk, getattr(os, name)))
    assert second.hand_over() == []
    assert Path("logs/deep/last.txt").read_text() == "step 1"
    assert Path("prompt.txt").read_text() == "by the job"
    assert (second.root / "logs/deep/last.txt").exists()
    assert all(path.is_symlink() for path in second.root.iterdir())
    assert held(shared) == before and (shared / "prompt.txt").read_text() == "old"
    assert sorted(os.listdir("data")) == [".gitkeep", "a.txt"]


def test_it_replaces_only_files_that_the_job_started_from(lab):
    first, second = filled(lab, "first"), filled(lab, "second")
    lab.write("prompt.txt", "edited")
    for made, text in ((first, "first"), (second, "second")):
        (made.root / "result.txt").write_text(text)
    (second.root / "prompt.txt").write_text("by the job")
    assert first.hand_over() == []
    assert second.hand_over() == [second.root / "prompt.txt", second.root / "result.txt"]
    assert [Path(name).read_text() for name in ("prompt.txt", "result.txt")] == ["edited", "first"]

    again = filled(lab, "second")  # A retry, whose snapshot has both of those.
    assert len(again.hand_over()) == 2
    assert [Path(name).read_text() for name in ("prompt.txt", "result.txt")] == ["edited", "first"]


def test_a_job_that_sets_old_results_aside_does_not_destroy_them(lab):
    lab.write("model.pt", "old")
    made = filled(lab)
    for name in ("model.pt", "data"):  # It renames only the links.
        (made.root / name).rename(made.root / f"{name}.bak")
    (made.root / "data").mkdir()
    written = [made.root / "data/a.txt", made.root / "model.pt"]
    for path in written:
        path.write_text("new")
    assert made.hand_over() == written
    assert [Path(name).read_text() for name in ("model.pt.bak", "data.bak/a.txt")] == ["old"] * 2


def test_of_two_xps_that_complete_at_once_neither_loses_a_file(lab, monkeypatch):
    made = filled(lab)
    (made.root / "result.txt").write_text("second")
    lab.write("result.txt", "first")
    monkeypatch.setattr(os.path, "lexists", lambda path: path == made.root / "result.txt")
    assert made.hand_over() == [made.root / "result.txt"]
    assert Path("result.txt").read_text() == "first"


def test_a_large_folder_is_linked_whole_and_keeps_its_files(lab, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_LINKS", 1)
    for name in ("images/list.txt", "images/sub/more.txt", "images/1.pt", "images/2.pt", ".env"):
        lab.write(name, "A=1")
    before = held(lab.root / "images")
    made = filled(lab)
    assert (made.root / "images").is_symlink()
    made.unlink_secrets()
    assert not os.path.lexists(made.root / ".env") and os.path.exists(".env")
    filled(lab).hand_over()
    shutil.rmtree(made.folder)
    assert held(lab.root / "images") == before
