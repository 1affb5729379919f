"""A mirror in a plain folder: outages, other projects, restored records, and slow copies."""

import json
import os
import re
import shutil
import stat
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from in_process import orch
from kills import recorded
from support import Sandbox, steps_taken, train, wait_for

import orchestrator
from orchestrator.experiment.media import list_media
from orchestrator.training.checkpoint import download, mounts, remote

STOP = ("fault.action=SIGTERM", "fault.step=8")
LOGS_TEXT = """
    def commit(self, *arguments, **options):
        self.log_text("train", "note", f"epoch {self.epoch}")
        super().commit(*arguments, **options)
"""


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A mount point, of a mirror that is not waited for."""
    monkeypatch.setattr(download, "WAIT_SECONDS", 0)
    (folder := tmp_path / "mnt").mkdir()
    return folder


@pytest.fixture
def mirrored(mount):
    return f"checkpoint.remote={mount}/backup"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forget_mirrors(project, tmp_path):
    """As on another machine."""
    shutil.rmtree(project.root / "outputs")
    shutil.rmtree(tmp_path / "user-state/orch-mirrors")


@pytest.mark.parametrize(
    "away", ["empty mount point", "missing parent", "not a folder", "in fstab"]
)
def test_an_xp_whose_mirror_is_away_trains_nothing(
    project, mount, mirrored, tmp_path, monkeypatch, away
):
    orchestrator.run([mirrored, *STOP])
    mount.rename(tmp_path / "disk")
    if away == "empty mount point":
        shutil.rmtree(project.root / "outputs")
    else:
        forget_mirrors(project, tmp_path)
    if away == "not a folder":
        mount.touch()
    elif away != "missing parent":
        mount.mkdir()
    if away == "in fstab":
        monkeypatch.setattr(
            mounts, "FSTAB", project.write("../fstab", f"# disks\nnas:/xps {mount}/ nfs defaults\n")
        )

    status = orchestrator.run([mirrored])
    assert (status.state, status.reason, steps_taken(status)) == (
        "failed",
        "mirror unreachable",
        [],
    )
    assert not (mount / "backup").exists()

    if away == "not a folder":
        mount.unlink()
    (tmp_path / "disk").replace(mount)
    assert steps_taken(train(mirrored)) == list(range(10, 19))


def test_an_xp_waits_for_its_mirror_and_can_be_cancelled_meanwhile(
    project, mount, mirrored, tmp_path
):
    shutil.rmtree(orchestrator.run([mirrored, *STOP]).folder)
    mount.rename(tmp_path / "disk")
    cancelled, waiting = project.fork("run", mirrored, "seed=5"), project.fork("run", mirrored)
    wait_for(lambda: all("Waiting up to" in run.output.read_text() for run in (cancelled, waiting)))
    cancelled.terminate()
    cancelled.wait()
    (tmp_path / "disk").rename(mount)
    assert waiting.wait() == 0
    assert {status.state: steps_taken(status) for status in project.statuses()} == {
        "cancelled": [],
        "completed": list(range(10, 19)),
    }


def test_nothing_is_uploaded_to_an_empty_mount_point_until_the_user_says_that_it_is_new(
    project, mount, mirrored
):
    orchestrator.run([mirrored, *STOP])
    shutil.rmtree(mount / "backup")
    log = train(mirrored).attempt.log().read_text()
    assert list(mount.iterdir()) == []
    assert os.system(re.search("mkdir -p .*", log)[0]) == 0
    assert (mount / "backup" / train(mirrored, "seed=5").sig / "history.json").exists()


@pytest.mark.parametrize("ending", [[], ["fault.action=raise", "fault.step=8"]])
def test_a_run_that_has_ended_stops_trying_its_mirror(project, mount, mirrored, ending):
    orchestrator.run([mirrored, "fault.action=SIGTERM", "fault.step=1"])
    shutil.rmtree(mount / "backup")
    orchestrator.run([mirrored, *ending])
    wait_for(lambda: "orch-mirror" not in [thread.name for thread in threading.enumerate()])


def test_a_failed_download_is_not_taken_for_damage(project, mirrored, monkeypatch):
    shutil.rmtree(orchestrator.run([mirrored, *STOP]).folder)
    real = remote.Remote.download

    def download_only_older(self, name, target):
        if "step9-" in name:
            raise ConnectionResetError
        real(self, name, target)

    monkeypatch.setattr(remote.Remote, "download", download_only_older)
    status = orchestrator.run([mirrored])
    assert (status.reason, steps_taken(status)) == ("mirror unreachable", [])


def test_a_second_project_neither_restores_nor_replaces_the_first_ones_xps(
    project, mount, mirrored, tmp_path
):
    train(mirrored, "optim.epochs=1")
    before, other = contents(mount), Sandbox.with_probe(tmp_path / "other").root
    for clear in (False, True):
        status = orchestrator.run([mirrored, "optim.epochs=1"], project=other, clear=clear)
        assert (status.state, status.history) == ("failed", [])
        assert str(project.root) in status.message and str(other) in status.message
    orchestrator.run(["seed=5", *STOP], project=other)
    assert orchestrator.run(["seed=5", mirrored], project=other).state == "completed"
    assert contents(mount) == before

    clone = shutil.copytree(
        project.root, tmp_path / "clone", ignore=shutil.ignore_patterns("outputs")
    )
    status = orchestrator.run([mirrored, "optim.epochs=1"], project=clone)
    assert (status.state, status.epoch, steps_taken(status)) == ("completed", 1, [])


def test_a_restored_xp_has_its_steps_and_media(project, custom, mount, mirrored):
    overrides = [custom(LOGS_TEXT), mirrored]
    unbroken = train(overrides[0], "label=unbroken")
    orchestrator.run([*overrides, "fault.action=SIGTERM", "fault.step=2"])
    folder = orchestrator.run([*overrides, *STOP]).folder
    shutil.rmtree(folder)
    orchestrator.run([*overrides, "fault.action=SIGTERM", "fault.step=13"])
    shutil.rmtree(folder / "checkpoints")  # The steps that are still there must not count twice.
    (folder / "kept.json").write_text(kept := '{"format": 1}')
    train(*overrides)
    shutil.rmtree(folder)

    restored = train(*overrides)
    assert steps_taken(restored) == []
    assert recorded(restored) == recorded(unbroken)
    assert [media.path.read_text() for media in list_media(folder)] == [
        "epoch 1",
        "epoch 2",
        "epoch 3",
    ]
    assert (folder / "kept.json").read_text() == kept
    assert [
        len(status["attempts"])
        for status in json.loads(orch("status", "--json").stdout)
        if status["sig"] == restored.sig
    ] == [1]

    orchestrator.run([*overrides, *STOP], clear=True)
    [records] = (mount / "backup" / restored.sig / "records").iterdir()
    assert len(list(records.glob("*steps.jsonl"))) == 1
    shutil.rmtree(folder)
    assert not (train(*overrides).folder / "kept.json").exists()


def test_a_restored_result_still_knows_what_made_it(project, custom, mirrored):
    shutil.rmtree(train(custom("    version = 1"), mirrored, "optim.epochs=1").folder)
    assert (
        steps_taken(orchestrator.run([custom("    version = 22"), mirrored, "optim.epochs=1"]))
        == []
    )
    [record] = json.loads(orch("status", "--json").stdout)
    assert "custom_" in str(record["stale"])


def test_an_older_copy_of_the_xp_leaves_the_mirrors_longer_history_alone(
    project, mount, mirrored, tmp_path
):
    folder = orchestrator.run([mirrored, *STOP]).folder
    shutil.copytree(folder, tmp_path / "older")
    train(mirrored)
    before = contents(mount)
    shutil.rmtree(folder)
    (tmp_path / "older").rename(folder)
    assert (
        steps_taken(orchestrator.run([mirrored, "fault.action=SIGTERM", "fault.step=13"]))[-1] == 14
    )
    assert contents(mount) == before


def test_a_mirror_without_records_restores(project, mount, mirrored):
    """The first release wrote neither the project nor the steps."""
    shutil.rmtree(folder := orchestrator.run([mirrored, *STOP]).folder)
    (mount / "backup/orch-project.json").unlink()
    shutil.rmtree(mount / "backup" / folder.name / "records")
    assert steps_taken(train(mirrored)) == list(range(10, 19))


def test_names_in_a_mirror_lead_nowhere_outside_the_xp(project, mount, mirrored):
    shutil.rmtree(folder := orchestrator.run([mirrored, *STOP]).folder)
    [manifest], [index] = mount.rglob("step9-*/checkpoint.json"), mount.rglob("index.json")
    for path, name, value in (
        (manifest, "../../../stray", [1, 0]),
        (index, "../../stray", "0" * 12),
    ):
        stored = json.loads(path.read_text())
        stored["files"][name] = value
        path.write_text(json.dumps(stored))
    for source in (mount / "backup/stray", index.with_name(f"{'0' * 12}-stray")):
        source.write_text("x")
    assert steps_taken(train(mirrored)) == list(range(7, 19))
    assert list(project.root.rglob("stray")) == []

    shutil.rmtree(folder)
    for manifest in mount.rglob("checkpoint.json"):
        manifest.write_text("")
    assert orchestrator.run([mirrored]).reason == "damaged checkpoints"


@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_a_mirrors_files_have_no_more_readers_than_the_xps(project, mount, mirrored, mode):
    project.root.chmod(mode)
    sig = train(mirrored, "optim.epochs=1").sig
    modes = {stat.S_IMODE(path.stat().st_mode) for path in contents(mount / "backup" / sig)}
    assert (
        all(found & 0o077 == 0 for found in modes)
        if mode == 0o700
        else any(found & 0o004 for found in modes)
    )


class SlowFileSystem(MemoryFileSystem):
    """Takes 6 s for a checkpoint's tensors, and like the SFTP store calls no callback."""

    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("slow://"))

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        if "w" in mode and path.endswith(".distcp"):
            write = file.write
            file.write = lambda piece: (
                time.sleep(0.4 * (file.tell() < 15 * len(piece))) or write(piece)
            )
        return file

    def get_file(self, path, target, **_):
        content = self.cat_file(path)
        with open(target, "wb", buffering=0) as file:
            for start in range(15):
                file.write(content[start * len(content) // 15 : (start + 1) * len(content) // 15])
                time.sleep(0.4 * path.endswith(".distcp"))


def test_a_slow_copy_that_still_moves_is_not_given_up(project, tmp_path, monkeypatch):
    fsspec.register_implementation("slow", SlowFileSystem, clobber=True)
    monkeypatch.setattr(remote.TransferWatch, "patience_seconds", 4)
    monkeypatch.setattr(remote, "PIECE_BYTES", 512)
    monkeypatch.setattr(download, "WAIT_SECONDS", 0)
    overrides = [f"checkpoint.remote=slow://{tmp_path.name}/backup", "optim.epochs=1"]
    first = train(*overrides)
    assert "lacks the newest checkpoint" not in first.attempt.log().read_text()
    shutil.rmtree(first.folder)
    assert steps_taken(train(*overrides)) == []
