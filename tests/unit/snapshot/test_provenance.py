"""The record of an attempt's commit, diff and packages."""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from in_process import files_under
from snapshotting import (
    commit_all,
    git,
    held,
    put,
    snapshot,
)

from orchestrator.project.discovery import find_project
from orchestrator.snapshot import git_state
from orchestrator.snapshot.provenance import describe_code, package_versions, record_provenance

PLAIN = {"pyproject.toml", "plain.py", "config/config.yaml"}


def attempt_of(provenance):
    return SimpleNamespace(spec=SimpleNamespace(snapshot=None, provenance=provenance))


def provenance():
    project = find_project()
    name = record_provenance(project)
    record = json.loads((project.store.provenance(name) / "provenance.json").read_text())
    return record | describe_code(project.store, attempt_of(name))


@pytest.mark.parametrize("top", [".", ".."])
def test_the_diff_rebuilds_the_project_from_its_commit(top, plain, tmp_path_factory):
    put(plain, "edited.py", "deleted.py", "staged.py", "to_folder", ".env", "sub/.env.prod")
    commit = commit_all(top)
    clean = provenance()
    assert [clean[key] for key in ("commit", "branch", "dirty", "diff")] == [
        commit,
        "trunk",
        False,
        None,
    ]
    os.remove("deleted.py")
    os.remove("to_folder")
    put(
        plain, "edited.py", "staged.py", "new dir/é [1].py", ":odd", "to_folder/a.py", value="later"
    )
    put(plain, ".env", "sub/.env.prod", ".env.new", "to_folder/.env", value="secret")
    Path("blob.bin").write_bytes(bytes(range(256)))
    Path("windows.txt").write_bytes(b"caf\xe9\r\nno end")
    Path("empty.py").touch(0o755)
    git("add", "staged.py", "to_folder/.env")
    for setting in ("diff.noprefix", "color.ui"):
        git("config", setting, "true" if "diff" in setting else "always")
    before = files_under(Path(top, ".git"))
    record = provenance()
    assert files_under(Path(top, ".git")) == before
    assert record == provenance()
    assert {".env", "sub/.env.prod"} <= set(record["omitted"])
    assert not [
        path
        for path in Path("outputs").rglob("*")
        if path.is_file() and b"secret" in path.read_bytes()
    ]
    clone = tmp_path_factory.mktemp("clone")
    git("clone", top, clone)
    git("apply", "--whitespace=nowarn", record["diff"], at=clone)
    folder = snapshot()
    rebuilt = clone / record["folder"]
    assert all(
        (rebuilt / name).read_bytes() == (folder / name).read_bytes() for name in held(folder)
    )
    assert not (rebuilt / "deleted.py").exists()


def test_a_diff_before_the_first_commit_and_past_its_size(plain, monkeypatch):
    git("init")
    monkeypatch.setattr(git_state, "MAX_BYTES", 10_000)
    plain.write("large.txt", "x" * 20_000)
    record = provenance()
    assert (record["commit"], record["dirty"], record["omitted"]) == (None, True, ["large.txt"])
    assert {
        line.split("\t")[2] for line in git("apply", "--numstat", record["diff"]).splitlines()
    } == PLAIN


def test_provenance_never_fails_and_its_readers_take_damage(plain, capsys, monkeypatch):
    plain.write(".git/HEAD", "not a repository")
    project = find_project()
    attempt = attempt_of(recorded := record_provenance(project))
    assert package_versions(project.store, attempt)["python"] == sys.version.split()[0]
    for name in ("provenance.json", "packages.json"):
        (project.store.provenance(recorded) / name).write_text("{")
    for damaged in map(attempt_of, (recorded, None, "0123", "../x")):
        assert describe_code(project.store, damaged)["commit"] is None
        assert package_versions(project.store, damaged) == {}
    assert record_provenance(project) == recorded
    assert package_versions(project.store, attempt)["hydra-core"] == version("hydra-core")
    monkeypatch.setenv("ORCH_DIR", "plain.py/under-a-file")
    assert record_provenance(find_project()) == recorded
    assert "can't be written" in capsys.readouterr().err
