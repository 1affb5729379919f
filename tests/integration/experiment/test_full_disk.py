"""A disk that is full or read-only, and other errors of the operating system."""

import errno
import os
import subprocess
from pathlib import Path

import pytest
from in_process import orch
from small_disk import mount_small_disk
from support import ORCH

import orchestrator


@pytest.fixture
def disk(plain):
    yield from mount_small_disk(plain)


def test_gc_frees_space_even_with_its_output_on_that_disk(plain, disk):
    xp = orchestrator.run(["x=1"]).xp
    (xp.folder / "weights").write_bytes(bytes(1 << 20))
    with open(disk.folder / "gc.log", "w") as log:
        disk.fill()
        subprocess.run([*ORCH, "gc", xp.sig, "--yes"], stdout=log, stderr=log, check=True)
    assert os.listdir(xp.folder.parent) == [] and "Deleted 1 item" in Path(log.name).read_text()
    assert orchestrator.run(["x=2"]).state == "completed"


def test_gc_frees_space_where_even_renaming_needs_some(shelf, monkeypatch):
    def over_quota(*arguments):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    xp = shelf.add("seed=1")
    for name in ("rename", "fsync"):
        monkeypatch.setattr(os, name, over_quota)
    assert orchestrator.gc(xps=xp.sig, yes=True).freed > 0
    assert os.listdir(xp.folder.parent) == []


@pytest.mark.parametrize("cause", ["No space left on device", "Read-only file system"])
def test_every_command_works_or_says_what_is_wrong(plain, disk, cause):
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    sig = orchestrator.run(["x=1"]).sig
    if "space" in cause:
        disk.fill()
    else:
        disk.mount("remount,ro").check_returncode()
    for command in (
        "status",
        "ls",
        f"info {sig}",
        f"logs {sig}",
        "grid g --dry-run",
        f"cancel {sig}",
        "gc",
        "cat",
    ):
        orch(*command.split())
    for command in (
        "grid g",
        "grid g --retry",
        "launch x=3",
        "run x=3",
        f"tag {sig} best",
        f"note {sig} Good.",
    ):
        said = orch(*command.split(), status=1).stderr
        assert cause in said and str(disk.folder) in said, command


@pytest.mark.parametrize("command", ["status --json", "ls --json"])
def test_output_that_cannot_be_written(shelf, command):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*ORCH, *command.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (
        done.returncode == 1
        and done.stderr.startswith("error: No space left")
        and done.stderr.count("\n") == 1
    )


def test_an_error_of_the_users_own_code_keeps_its_traceback(plain):
    plain.write("plain.py", "def main(cfg):\n    open('no-such-data')\n")
    said = plain.orch("run", status=1).stderr
    assert "Traceback" in said and 'plain.py", line 2' in said
    plain.grid("g", "open('no-such-data')")
    assert "g.py, line 5: FileNotFoundError" in orch("grid", "g", status=2).stderr


def test_so_does_one_that_is_raised_outside_any_attempt(project, custom):
    solver = custom("    def __init__(self, *arguments):\n        open('no-such-data')\n")
    with pytest.raises(FileNotFoundError, match="no-such-data"):
        orch("run", solver, "show=true")
