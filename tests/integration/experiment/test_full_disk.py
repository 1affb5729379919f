"""A disk that is full or read-only, and other errors of the operating system."""

import errno
import itertools
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from in_process import orch
from support import ORCH, live_jobs, unavailable, wait_for

import orchestrator
from orchestrator.util.os_errors import explain


class Disk:
    """A small tmpfs, mounted as the project's XP folder."""

    def __init__(self, folder):
        self.folder = folder

    def mount(self, options):
        return subprocess.run(
            ["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.folder], capture_output=True
        )

    def fill(self):
        """Use up its blocks and its inodes."""
        (self.folder / "filler").mkdir(exist_ok=True)
        with suppress(OSError), open(self.folder / "filler/blocks", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with suppress(OSError):
            for number in itertools.count():
                (self.folder / f"filler/{number}").touch()

    def make_room(self):
        assert self.mount("remount,rw,size=16m,nr_inodes=5000").returncode == 0


@pytest.fixture
def disk(plain):
    disk = Disk(plain.root / "outputs")
    disk.folder.mkdir()
    if disk.mount("size=2m,nr_inodes=300").returncode:
        unavailable("needs the right to mount a tmpfs")
    yield disk
    disk.make_room()
    plain.close()
    subprocess.run(["umount", "--lazy", disk.folder], check=True)


def test_cancel_stops_jobs_and_they_stay_cancelled(anywhere, plain, disk, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    held = (
        "launcher.slurm(additional_parameters={'hold': True})"
        if anywhere == "slurm"
        else "launcher"
    )
    plain.grid("g", f"launcher(gate='never')\n{held}(gate='never', x=1)")
    running, _ = orchestrator.run_grid("g", monitor=False)
    wait_for(
        lambda: running.attempt.log().exists() and "has x=0" in running.attempt.log().read_text()
    )
    assert plain.states("g") == ["running", "pending"]
    disk.fill()
    assert "No space left" in orch("grid", "g", "--replace", "--no-monitoring", status=1).stderr
    assert plain.states("g") == ["running", "pending"]
    disk.fill()
    assert orch("cancel", "g").stdout.count("cancelled") == 2
    assert not live_jobs(plain, anywhere)
    disk.make_room()
    again = orchestrator.run_grid("g", monitor=False)
    assert [(status.state, len(status.attempts)) for status in again] == [("cancelled", 1)] * 2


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
    for name in ("rename", "write"):
        monkeypatch.setattr(os, name, over_quota)
    assert orchestrator.gc(xps=xp.sig, yes=True).freed > 0
    assert os.listdir(xp.folder.parent) == []


@pytest.mark.parametrize("cause", ["No space left on device", "Read-only file system"])
def test_every_command_works_or_says_what_is_wrong(plain, disk, cause):
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    sig = orchestrator.run(["x=1"]).sig
    disk.fill() if "space" in cause else disk.mount("remount,ro").check_returncode()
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


@pytest.mark.parametrize("command", ["status", "ls", "grid g", "init new", "gc"])
def test_a_deleted_current_folder(tmp_path, command):
    (tmp_path / "gone").mkdir()
    os.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "current folder has been deleted" in orch(*command.split(), status=1).stderr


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


def test_a_quota_is_explained():
    error = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "outputs/xps")
    assert explain(error).startswith(
        "outputs/xps: Disk quota exceeded."
    ) and "`orch gc`" in explain(error)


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
