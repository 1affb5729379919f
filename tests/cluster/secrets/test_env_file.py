"""Slurm's jobs get the values of `.env`, and no script or log shows them."""

import os
import signal
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from leaking import PRINTED, TALKER, TOKEN, ended, leaks, log_of
from support import shell, wait_for

import orchestrator
from orchestrator.secrets import envfile


@pytest.fixture(autouse=True)
def own_environment(isolated, tmp_path):
    with mock.patch.dict(os.environ):
        yield
        envfile.load(tmp_path / "nowhere")


@pytest.fixture
def talker(plain):
    plain.write(".env", f"MY_TOKEN={TOKEN}\nCOLOUR=red\n")
    plain.write("talker.py", TALKER)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "talker:main"\n')
    plain.write("config/config.yaml", "token: null\ngate: null\nend: null\nslurm: {gpus: 0}\n")
    return plain


def test_slurm_settings_refer_to_any_variable_of_the_file(plain, slurm):
    partition = shell("sinfo", "--noheader", "--format=%R").split()[0]
    plain.write(".env", f"MY_PARTITION={partition}\nNOTE=zq8\nN=1\n")
    plain.write(
        "config/config.yaml",
        """
        site: ${oc.env:NOTE}
        slurm:
          gpus: 0
          partition: ${oc.env:MY_PARTITION,other}
          comment: for-${site}
          srun_args: ["--job-name=${oc.env:NOTE}"]
          additional_parameters: {hold: true, nice: "${oc.env:N}", mincpus: "1"}
        """,
    )
    [status] = orchestrator.launch([])
    assert (
        shell("squeue", "--noheader", f"--jobs={status.job_id}", "--format=%P %k %y")
        == f"{partition} for-zq8 1"
    )
    [script] = plain.root.glob("outputs/submissions/*/*.s*h")
    assert (
        "--partition=${oc.env:MY_PARTITION}" in script.read_text()
        and "#SBATCH --mincpus=1" in script.read_text()
    )
    assert leaks(plain.root / "outputs", "zq8") == []


def test_a_requeued_slurm_job_that_inherits_nothing_has_the_values_and_stores_none(talker, slurm):
    daemon = f"tail --pid={os.getpid()} -f /dev/null & echo $! >> daemons"
    asked = {
        "setup": ["set -x", f"export COPY={TOKEN}", "echo set-up $COPY", daemon],
        "srun_args": [f"--export=PATH,PYTHONPATH,SLURM_CONF,OTHER={TOKEN}"],
        "additional_parameters": {"export": "PATH,PYTHONPATH,SLURM_CONF"},
    }
    overrides = ["+slurm.comment=${oc.env:MY_TOKEN}", "gate=open", "end=crash"]
    [status] = orchestrator.launch(overrides, slurm=asked)
    first = status.attempt.log()
    wait_for(lambda: first.exists() and "colour red" in first.read_text())
    assert shell("squeue", "--noheader", f"--jobs={status.job_id}", "--format=%k") == TOKEN
    pid = orchestrator.info(status.sig).attempt.heartbeat().process["pid"]
    log = os.path.realpath(first)
    [log_filter] = [p for p in psutil.process_iter(["cmdline"]) if writes_to(p, log)]
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP):
        log_filter.send_signal(number)
    os.kill(pid, signal.SIGUSR2)
    wait_for((status.folder / "attempts/2/rank0.log").exists)
    assert "Requeueing" in first.read_text()
    (talker.root / "open").touch()
    assert ended(status.sig).state == "failed"
    wait_for(
        lambda: all(
            line in log_of(status.sig) for line in [*PRINTED, "last words\n", "Segmentation fault"]
        )
    )
    for pid in (talker.root / "daemons").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    [job_log] = talker.root.glob("outputs/submissions/*/0.log")
    assert "+ echo set-up ${MY_TOKEN}" in job_log.read_text()
    assert leaks(talker.root / "outputs") == []


def writes_to(process, log):
    is_filter = any(word.endswith("worker/log_filter.py") for word in process.info["cmdline"] or [])
    return is_filter and os.path.realpath(f"/proc/{process.pid}/fd/1") == log
