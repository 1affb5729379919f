"""Which files a snapshot holds, and how it is stored."""

import json
import os
import shutil
import socket
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from in_process import files_under, orch
from snapshotting import (
    commit_all,
    configure,
    git,
    held,
    put,
    snapshot,
)

from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.snapshot import snapshots
from orchestrator.snapshot.contents import RECORD
from orchestrator.snapshot.git_state import read_git_state
from orchestrator.snapshot.snapshots import check_snapshot
from orchestrator.worker import redirect

PLAIN = {"pyproject.toml", "plain.py", "config/config.yaml"}


@pytest.mark.parametrize(
    "repository", ["none", "no commit", "committed", "ignores the project", "no git program"]
)
def test_which_files_are_taken(repository, plain, monkeypatch, tmp_path):
    odd = ["a b.py", "-x", "é\n\\*.txt", ":(top)x", os.fsdecode(b"\xff.py")]
    taken = {
        *odd,
        "keep.log",
        "sub/a.py",
        "sub/deep/local.txt",
        "logs/kept.txt",
        "pack/fast.so",
        "data/index.json",
    }
    left = [
        "a.log",
        "sub/local.txt",
        "data/big.bin",
        "data/keep.log",
        "logs/a.txt",
        "build/slow.so",
        "notes/a.md",
    ]
    left += [
        ".env",
        "sub/.env.local",
        "env/pyvenv.cfg",
        "env/a.py",
        "conda/conda-meta/a",
        "sub/.mypy_cache/a",
    ]
    left += ["outputs/xps/0123abcd/xp.json", "runs/anything"]
    put(plain, *taken, *left)
    plain.write(".gitignore", "*.log\n!keep.log\n/data/\n*.so\nlogs/**\n!logs/kept.txt\n[\n!\n")
    plain.write("sub/.gitignore", "/local.txt\n")
    configure(
        plain, 'snapshot = {include = ["/pack/*.so", "/data/*.json", ".env"], exclude = ["notes/"]}'
    )
    monkeypatch.setenv("ORCH_DIR", "runs")
    if repository == "no commit":
        git("init")
    elif repository == "ignores the project":
        (tmp_path / ".gitignore").write_text("/work/\n")
        commit_all(tmp_path)
    elif repository != "none":
        commit_all()
    if repository == "no git program":
        monkeypatch.setenv("PATH", "")
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        assert held(snapshot()) == PLAIN | taken | {".gitignore", "sub/.gitignore"}
    commit = read_git_state(find_project()).provenance.commit
    assert (commit is not None) == (repository == "committed")


def test_git_decides_for_tracked_files_submodules_and_nested_repositories(plain, tmp_path):
    put(plain, "../library/lib.py", "forced.log", "private.txt", "deleted.py")
    commit_all(tmp_path / "library")
    commit_all()
    git("rm", "--cached", "private.txt")
    git("-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "library", "module")
    plain.write(".git/info/exclude", "*.log\nprivate.txt")
    put(plain, "module/new.py", "nested/a.py", "nested/a.log", "nested/b.tmp", "other.log")
    git("init", "nested")
    plain.write("nested/.git/info/exclude", "*.tmp")
    os.remove("deleted.py")
    inner = {"module/lib.py", "module/new.py", "nested/a.py", "nested/a.log"}
    assert held(snapshot()) == PLAIN | inner | {"forced.log", ".gitmodules"}
    assert read_git_state(find_project()).provenance.dirty is True


def test_links_modes_and_copies(plain, tmp_path):
    put(
        plain,
        "../data/big.bin",
        "../one.py",
        "../pack/__init__.py",
        "real/a.txt",
        "cache/a.bin",
        "run.sh",
        ".env",
    )
    plain.write(".gitignore", "/cache/")
    links = {
        "data": "../data",
        "one.py": "../one.py",
        "pack": "../pack",
        "pack/again": ".",
        "up": "..",
        "loop": "loop",
    }
    links |= {
        "alias": plain.root / "real",
        "cached": "cache",
        "broken": "nowhere",
        "settings.py": ".env",
    }
    for name, target in links.items():
        os.symlink(target, name)
    os.chmod("run.sh", 0o700)
    folder = snapshot()
    assert {name: os.readlink(folder / name) for name in links if (folder / name).is_symlink()} == {
        "data": f"{tmp_path}/data",
        "pack/again": f"{tmp_path}/pack",
        "up": str(tmp_path),
        "alias": "real",
        "loop": f"{plain.root}/loop",
        "cached": f"{plain.root}/cache",
        "broken": f"{plain.root}/nowhere",
        "settings.py": f"{plain.root}/.env",
    }
    assert {"one.py", "pack/__init__.py"} < held(folder)
    assert (folder / "run.sh").stat().st_mode & 0o777 == 0o500
    assert (
        (folder / "plain.py").stat().st_mode & 0o333,
        (folder / "plain.py").stat().st_nlink,
    ) == (0, 1)


def test_an_unreadable_module_is_an_error_and_other_unreadable_files_are_left(plain, monkeypatch):
    access = os.access  # Root may read anything, whatever its mode.
    monkeypatch.setattr(
        os, "access", lambda path, mode: Path(path).stem != "closed" and access(path, mode)
    )
    put(plain, "closed.txt")
    assert held(snapshot()) == PLAIN
    put(plain, "closed.py")
    with pytest.raises(UsageError, match=r"closed.py can't be read.*exclude = \['/closed.py'\]"):
        check_snapshot(find_project())


def test_the_xp_folder_may_be_the_root(plain, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", ".")
    put(plain, "grids/g.py", "grids/g.json", "xps/0123abcd/xp.json")
    assert snapshot() == snapshot()
    assert held(snapshot()) == PLAIN | {"grids/g.py"}


def test_too_much_is_refused_with_the_lines_that_make_it_fit(plain):
    for name, megabytes in {"data/raw/a.bin": 200, "data/b.bin": 90, "model [1].pt": 60}.items():
        os.truncate(plain.write(name, ""), megabytes * 1_000_000)
    before = files_under(Path("config")), sorted(os.listdir())
    for flags in (["--dry-run"], []):
        message = orch("launch", *flags, status=2).stderr
        assert "350.0 MB, and the limit is 100 MB" in message
        assert message.index("200.0 MB  data/raw/a.bin") < message.index("60.0 MB  model [1].pt")
    assert (files_under(Path("config")), sorted(os.listdir())) == before
    lines = message[message.index("[tool.orch.snapshot]") :].splitlines()[:2]
    configure(plain, "\n".join(lines))
    assert held(snapshot()) == PLAIN
    assert tomllib.loads(lines[1])["exclude"][0] == "/data/"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_files = 10", r'(?s)limit of 10 files.*images/.*exclude = \["/images/"\]'),
        ("max_mb = -1", "snapshot.max_mb is -1"),
        ("includ = []", "Did you mean 'include'"),
        ("include = '*.so'", "must be a list"),
        ("exclude = ['./data']", "'./data', which is not a gitignore pattern"),
    ],
)
def test_settings_that_refuse(setting, message, plain):
    put(plain, *(f"images/{number}.png" for number in range(20)))
    configure(plain, f"[tool.orch.snapshot]\n{setting}")
    with pytest.raises(UsageError, match=message):
        check_snapshot(find_project())


def test_one_folder_for_each_content(plain):
    with ThreadPoolExecutor(8) as pool:
        [folder] = set(pool.map(lambda _: snapshot(), range(8)))
    assert (os.listdir(folder.parent), held(folder)) == ([folder.name], PLAIN)
    os.utime(folder, (0, 0))
    os.utime("plain.py")
    assert snapshot() == folder
    assert folder.stat().st_mtime > 0
    os.chmod("plain.py", 0o755)
    assert snapshot() != folder
    assert json.loads((folder / RECORD).read_text())["format"] == redirect.FORMAT


def test_files_that_change_during_the_copy(plain, monkeypatch):
    put(plain, "a.py", "gone/b.py", "z.py")
    copy, edits = (
        snapshots._SnapshotBuilder._copy,
        [lambda: (put(plain, "a.py", "z.py", "new.py", value="later"), shutil.rmtree("gone"))],
    )

    def copy_and_edit(builder, source, target):
        entry = copy(builder, source, target)
        if source.name == "plain.py" and edits:
            edits.pop()()
        if source.name.startswith("restless"):
            source.path.write_text(source.path.read_text() + "#")
        return entry

    monkeypatch.setattr(snapshots._SnapshotBuilder, "_copy", copy_and_edit)
    folder = snapshot()
    assert {(folder / name).read_text() for name in ("a.py", "z.py", "new.py")} == {
        "VALUE = 'later'\n"
    }
    assert not (folder / "gone").exists()
    assert snapshot() == folder
    put(plain, "restless.log")
    assert "restless.log" in held(snapshot())
    put(plain, "restless.py")
    with pytest.raises(UsageError, match=r"restless\.py kept changing"):
        snapshot()
