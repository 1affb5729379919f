"""`checkpoint.remote`, against a real S3 server on loopback: `rclone serve s3`."""

import shutil
import signal
import socket
import subprocess

import fsspec
import pytest
from conftest import unavailable
from kills import NOISY, differences
from support import steps_taken, wait_for

import orchestrator
from orchestrator.training.checkpoint import mirror

REMOTE = "checkpoint.remote=s3://bucket/runs"


class Server:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bucket").mkdir(parents=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def is_up(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        options = ["--config=", f"--addr=127.0.0.1:{self.port}", "--dir-cache-time=0s"]
        self.process = subprocess.Popen(["rclone", "serve", "s3", *options, self.folder], stderr=subprocess.DEVNULL)
        wait_for(self.is_up)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def xp(self, status):
        return self.folder / "bucket/runs" / status.sig

    def steps(self, status):
        manifests = self.xp(status).glob("checkpoints/*/checkpoint.json")
        return sorted(int(path.parent.name.partition("-")[0].removeprefix("step")) for path in manifests)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if not shutil.which("rclone"):
        unavailable("needs rclone 1.65 or later, to serve S3")
    server = Server(tmp_path / "s3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    for name, value in {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.start()
    yield server
    server.stop()


def test_an_xp_with_an_empty_folder_restores_from_the_store(project, s3):
    shared = [*NOISY, "valid_offsets=[0,9,9]"]
    stopped = orchestrator.run([*shared, REMOTE, "fault.action=SIGTERM", "fault.step=8"])
    assert s3.steps(stopped) == [6, 9]
    for name in ("history.json", "config.yaml"):
        assert (s3.xp(stopped) / name).read_bytes() == (stopped.folder / name).read_bytes()

    shutil.rmtree(stopped.folder)
    resumed = orchestrator.run([*shared, REMOTE])
    assert steps_taken(resumed) == list(range(10, 19))
    assert differences(resumed, orchestrator.run([*shared, "label=unbroken"])) == []
    assert s3.steps(resumed) == [6, 12, 18]

    shutil.rmtree(resumed.folder)
    next(s3.xp(resumed).glob("checkpoints/step18-*/state.pkl")).write_bytes(b"torn")
    assert steps_taken(orchestrator.run([*shared, REMOTE])) == list(range(13, 19))

    shutil.rmtree(resumed.folder)
    for path in s3.xp(resumed).glob("checkpoints/*/state.pkl"):
        path.unlink()
    assert orchestrator.run([*shared, REMOTE]).reason == "damaged checkpoints"

    cleared = orchestrator.run([*shared, REMOTE], clear=True)
    assert steps_taken(cleared) == list(range(1, 19))
    assert s3.steps(cleared) == [6, 12, 18]


def test_a_remote_checkpoint_of_other_defaults_is_refused(project, s3):
    shutil.rmtree(orchestrator.run([REMOTE, "optim.epochs=1"]).folder)
    config = project.root / "config/config.yaml"
    config.write_text(config.read_text().replace("lr: 0.02", "lr: 0.03"))
    for _ in range(2):
        assert "optim.lr was 0.02 and is now 0.03" in orchestrator.run([REMOTE, "optim.epochs=1"]).ending.message


def test_an_outage_does_not_stop_training_and_the_store_catches_up(project, s3):
    run = project.start("run", REMOTE, "optim.epochs=100000", "fault.pace=0.03", "valid.every=0")
    [status] = wait_for(lambda: [status for status in project.statuses() if s3.steps(status)])
    s3.stop()
    wait_for(lambda: "can't be mirrored" in run.output.read_text())
    during = len(steps_taken(status))
    wait_for(lambda: len(steps_taken(status)) > during + 12)
    s3.start()
    wait_for(lambda: "up to date again" in run.output.read_text() and s3.steps(status)[-1] > during + 6)
    run.terminate()
    run.wait()
    assert project.states() == ["cancelled"]


def test_a_store_that_hangs_delays_the_start_and_the_end_by_a_bounded_time(project, s3, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 1)
    s3.process.send_signal(signal.SIGSTOP)
    status = orchestrator.run([REMOTE])
    assert status.state == "completed"
    assert "can't be asked for a checkpoint" in status.attempt.log().read_text()
    assert "lacks the newest checkpoint" in status.attempt.log().read_text()


def test_any_fsspec_store_serves(project, tmp_path):
    remote = f"checkpoint.remote={tmp_path}/backup"
    shutil.rmtree(orchestrator.run([remote, "fault.action=SIGTERM", "fault.step=8"]).folder)
    assert steps_taken(orchestrator.run([remote])) == list(range(10, 19))
    assert "fsspec can't open" in orchestrator.run(["checkpoint.remote=nosuch://x", "seed=1"]).ending.message
