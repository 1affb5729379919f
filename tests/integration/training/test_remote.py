"""`checkpoint.remote`, against a real S3 server on loopback: MinIO."""

import http.client
import os
import re
import shutil
import signal
import socket
import subprocess

import fsspec
import pytest
from kills import NOISY, differences
from support import steps_taken, unavailable, wait_for

import orchestrator
from orchestrator.training.checkpoint import download, remote

KEY = "dummy-key"
REMOTE = "checkpoint.remote=s3://bucket/runs"


class Server:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def is_up(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def start(self):
        settings = {
            "ROOT_USER": KEY,
            "ROOT_PASSWORD": KEY,
            "UPDATE": "off",
            "BROWSER": "off",
            "CALLHOME_ENABLE": "off",
        }
        self.process = subprocess.Popen(
            [
                "minio",
                "server",
                "--quiet",
                f"--address=127.0.0.1:{self.port}",
                self.folder / "data",
            ],
            env=os.environ
            | {f"MINIO_{name}": value for name, value in settings.items()}
            | {"HOME": str(self.folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(self.is_up)
        self.files = fsspec.filesystem("s3", use_listings_cache=False)
        self.files.makedirs("bucket", exist_ok=True)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def find(self, status, pattern):
        return self.files.glob(f"bucket/runs/{status.sig}/{pattern}")

    def steps(self, status):
        manifests = self.find(status, "checkpoints/*/checkpoint.json")
        return sorted(int(re.search(r"/step(\d+)-", path)[1]) for path in manifests)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if not shutil.which("minio"):
        unavailable("needs MinIO's server, `minio`, on the path")
    server = Server(tmp_path / "s3")
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.start()
    yield server
    server.stop()


def test_an_xp_with_an_empty_folder_restores_from_the_store(project, s3):
    shared = [*NOISY, "valid_offsets=[0,9,9]"]
    stopped = orchestrator.run([*shared, REMOTE, "fault.action=SIGTERM", "fault.step=8"])
    assert s3.steps(stopped) == [6, 9]
    for name in ("history.json", "config.yaml"):
        assert s3.files.cat_file(*s3.find(stopped, name)) == (stopped.folder / name).read_bytes()

    shutil.rmtree(stopped.folder)
    resumed = orchestrator.run([*shared, REMOTE])
    assert steps_taken(resumed) == list(range(10, 19))
    assert differences(resumed, orchestrator.run([*shared, "label=unbroken"])) == []
    assert s3.steps(resumed) == [6, 12, 18]

    shutil.rmtree(resumed.folder)
    s3.files.pipe_file(*s3.find(resumed, "checkpoints/step18-*/state.pkl"), b"torn")
    assert steps_taken(orchestrator.run([*shared, REMOTE])) == list(range(13, 19))
    assert s3.files.cat_file(*s3.find(resumed, "checkpoints/step18-*/state.pkl")) != b"torn"

    shutil.rmtree(resumed.folder)
    for path in s3.find(resumed, "checkpoints/*/state.pkl"):
        s3.files.rm_file(path)
    assert orchestrator.run([*shared, REMOTE]).reason == "damaged checkpoints"

    cleared = orchestrator.run([*shared, REMOTE], clear=True)
    assert steps_taken(cleared) == list(range(1, 19))
    assert s3.steps(cleared) == [6, 12, 18]


def test_a_remote_checkpoint_of_other_defaults_is_refused(project, s3):
    shutil.rmtree(orchestrator.run([REMOTE, "optim.epochs=1"]).folder)
    config = project.root / "config/config.yaml"
    config.write_text(config.read_text().replace("lr: 0.02", "lr: 0.03"))
    for _ in range(2):
        assert (
            "optim.lr was 0.02 and is now 0.03"
            in orchestrator.run([REMOTE, "optim.epochs=1"]).exit_record.message
        )


def test_an_outage_does_not_stop_training_and_the_store_catches_up(project, s3):
    run = project.fork("run", REMOTE, "optim.epochs=100000", "fault.pace=0.03", "valid.every=0")
    [status] = wait_for(lambda: [status for status in project.statuses() if s3.steps(status)])
    s3.stop()
    wait_for(lambda: "can't be mirrored" in run.output.read_text())
    during = len(steps_taken(status))
    wait_for(lambda: len(steps_taken(status)) > during + 12)
    s3.start()
    wait_for(
        lambda: "up to date again" in run.output.read_text() and s3.steps(status)[-1] > during + 6
    )
    run.terminate()
    run.wait()
    assert project.states() == ["cancelled"]


def test_a_store_that_hangs_delays_the_start_and_the_end_by_a_bounded_time(
    project, s3, monkeypatch
):
    monkeypatch.setattr(remote.TransferWatch, "patience_seconds", 1)
    monkeypatch.setattr(download, "WAIT_SECONDS", 0)
    s3.process.send_signal(signal.SIGSTOP)
    status = orchestrator.run([REMOTE])
    assert (status.reason, steps_taken(status)) == ("mirror unreachable", [])
    status = orchestrator.run([REMOTE], clear=True)
    assert status.state == "completed"
    assert "lacks the newest checkpoint" in status.attempt.log().read_text()


def test_any_fsspec_store_serves(project, tmp_path):
    for url in (f"{tmp_path}/backup", f"memory://{tmp_path.name}/backup"):
        overrides = [f"checkpoint.remote={url}", f"seed={len(url)}"]
        shutil.rmtree(orchestrator.run([*overrides, "fault.action=SIGTERM", "fault.step=8"]).folder)
        assert steps_taken(orchestrator.run(overrides)) == list(range(10, 19))
    assert (
        "fsspec can't open"
        in orchestrator.run(["checkpoint.remote=nosuch://x", "seed=1"]).exit_record.message
    )
