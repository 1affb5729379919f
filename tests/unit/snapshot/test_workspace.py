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


def outcome(made):
    """Hand over, and return the names of the files that didn't get their own."""
    delivery = made.hand_over("SIG")
    assert delivery.left == []
    return [path.name for path in delivery.beside]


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
    assert outcome(second) == []
    assert Path("logs/deep/last.txt").read_text() == "step 1"
    assert Path("prompt.txt").read_text() == "by the job"
    assert (second.root / "logs/deep/last.txt").exists()
    assert all(path.is_symlink() for path in second.root.iterdir())
    assert held(shared) == before and (shared / "prompt.txt").read_text() == "old"
    assert sorted(os.listdir("data")) == [".gitkeep", "a.txt"]


def texts(*names):
    return [Path(name).read_text() for name in names]


def test_a_file_that_has_changed_meanwhile_keeps_its_name_and_the_jobs_goes_beside_it(lab):
    first, second = filled(lab, "first"), filled(lab, "second")
    lab.write("prompt.txt", "edited")
    for made, text in ((first, "first"), (second, "second")):
        (made.root / "result.txt").write_text(text)
        (made.root / "same.txt").write_text("same")
    (second.root / "prompt.txt").write_text("by the job")
    assert outcome(first) == []
    second = filled(lab, "second")  # A retry, whose snapshot has all of those.
    assert outcome(second) == ["prompt.SIG.txt", "result.SIG.txt"]
    assert texts("prompt.txt", "result.txt", "same.txt") == ["edited", "first", "same"]
    assert texts("prompt.SIG.txt", "result.SIG.txt") == ["by the job", "second"]

    again = filled(lab, "second")
    (again.root / "result.txt").write_text("redone")
    lab.write("result.txt", "edited")
    assert outcome(again) == ["result.SIG-2.txt"]


def test_an_ignored_file_is_replaced_by_the_first_xp_that_renames_onto_it(lab):
    lab.write("best.pt", "old")
    for name in ("first", "second"):
        made = filled(lab, name)
        (made.root / "draft").write_text(name)
        (made.root / "draft").replace(made.root / "best.pt")
    assert [outcome(filled(lab, name)) for name in ("first", "second")] == [[], ["best.SIG.pt"]]
    assert texts("best.pt", "best.SIG.pt") == ["first", "second"]
    assert texts(*Path(".orch-replaced").glob("*best.pt")) == ["old"]


def test_lines_added_to_a_submitted_file_in_any_way_and_any_attempt_are_appended(lab):
    lab.write("table.csv", "loss\n")
    for name in ("first", "second"):
        (filled(lab, name).root / "table.csv").write_text(f"loss\n{name}\n")
    assert [outcome(filled(lab, name)) for name in ("first", "second")] == [[], []]
    assert texts("table.csv") == ["loss\nfirst\nsecond\n"]

    made = filled(lab)  # It writes the whole table anew, with another XP's line.
    lab.write("table.csv", "loss\nfirst\nsecond\nthird\n")
    (made.root / "table.csv").write_text("loss\nfirst\nsecond\nthird\nfourth\n")
    assert outcome(made) == ["table.SIG.csv"]


def test_a_file_with_an_old_date_and_a_link_to_elsewhere_are_the_jobs(lab):
    lab.write("other.pt", "new")
    os.utime("other.pt", (1, 1))
    Path("latest").symlink_to("prompt.txt")
    made = filled(lab)
    shutil.copy2("other.pt", made.root / "prompt.txt")
    (made.root / "latest").unlink()
    (made.root / "latest").symlink_to("other.pt")
    assert outcome(made) == ["latest.SIG"]
    assert texts("prompt.txt") == ["new"] and os.readlink("latest.SIG") == "other.pt"


def test_lines_in_a_file_that_the_job_has_left_open_arrive(lab):
    lab.write("table.csv", "loss\n")
    made = filled(lab)
    with open(made.root / "table.csv", "a") as file:
        file.write("1\n")
        assert outcome(made) == []
    assert texts("table.csv") == ["loss\n1\n"]


def test_a_job_that_sets_old_results_aside_does_not_destroy_them(lab):
    lab.write("model.pt", "old")
    made = filled(lab)
    for name in ("model.pt", "data"):  # It renames only the links.
        (made.root / name).rename(made.root / f"{name}.bak")
    (made.root / "data").mkdir()
    for name in ("data/a.txt", "model.pt"):
        (made.root / name).write_text("new")
    assert outcome(made) == []
    assert texts("model.pt.bak", "data.bak/a.txt") == ["old"] * 2
    assert texts("model.pt", "data/a.txt") == ["new"] * 2


def test_a_folder_that_is_made_anew_has_no_old_file_and_the_xps_stay_where_they_are(lab):
    made = filled(lab)
    for name in ("data", "outputs"):
        (made.root / name).unlink()
        (made.root / name).mkdir()
        (made.root / name / "b.txt").write_text("new")
    [old] = made.hand_over("SIG").replaced
    assert os.listdir("data") == ["b.txt"] and texts(old / "a.txt") == ["old"]
    assert {"b.txt", "xp"} <= set(os.listdir("outputs"))
    assert not any(".orch-replaced" in name for name in held(snapshot()))


def test_of_two_xps_that_complete_at_once_neither_loses_a_file(lab, monkeypatch):
    made = filled(lab)
    (made.root / "result.txt").write_text("second")
    lab.write("result.txt", "first")
    monkeypatch.setattr(os.path, "lexists", lambda path: False)
    assert outcome(made) == ["result.SIG.txt"]
    assert texts("result.txt", "result.SIG.txt") == ["first", "second"]


def test_a_walk_through_a_folder_of_data_finds_the_ignored_files(lab):
    for name in ("sets/labels.csv", "sets/train/1.pt", "kept/raw/.gitkeep", "kept/raw/2.pt"):
        lab.write(name, "old")
    lab.write("prompts/first.txt", "old")
    root = filled(lab).root
    lab.write("prompts/first.txt", "later")
    found = [path.name for name in ("sets", "kept") for path in (root / name).rglob("*.pt")]
    assert found == ["1.pt", "2.pt"] and texts(root / "prompts/first.txt") == ["old"]


def test_a_large_folder_is_linked_whole_and_keeps_its_files(lab, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_LINKS", 1)
    for name in ("images/list.txt", "images/sub/more.txt", "images/1.pt", "images/2.pt", ".env"):
        lab.write(name, "A=1")
    before = held(lab.root / "images")
    made = filled(lab)
    assert (made.root / "images").is_symlink()
    made.unlink_secrets()
    assert not os.path.lexists(made.root / ".env") and os.path.exists(".env")
    outcome(filled(lab))
    shutil.rmtree(made.folder)
    assert held(lab.root / "images") == before
