"""`orch run`."""

import json
import os
import pty
import socket
import subprocess

import pytest
from in_process import orch
from support import ORCH, wait_for, without_timings

import orchestrator
from orchestrator import OrchError


def assert_close(history, expected):
    assert len(history) == len(expected)
    for entry, other in zip(without_timings(history), without_timings(expected), strict=True):
        assert entry.keys() == other.keys()
        for stage in entry:
            assert entry[stage] == pytest.approx(other[stage], rel=1e-4)


def test_two_distributed_runs_at_once_match_one_process(project):
    # 21 validation samples in batches of 10 leave one rank nothing in the last batch, and the
    # samples weigh differently.
    shared = ["data.noise=0.3", "dataset.valid.batch_size=10"]
    runs = [
        project.fork_with_ranks("run", "-d", "label=ddp", *shared),
        project.fork_with_ranks(
            "run", "label=parts", "--nproc_per_node", 2, "optim.grad_accumulation=2", *shared
        ),
    ]
    assert [run.wait() for run in runs] == [0, 0], [run.output.read_text() for run in runs]
    assert "Valid Summary | Epoch 3" in runs[0].output.read_text()
    distributed = project.statuses()
    single = orchestrator.run(shared)
    for status in distributed:
        assert status.heartbeat.ranks == 2
        assert_close(status.history, single.history)


def test_two_machines_share_one_attempt(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    options = [
        "--nnodes=2",
        "--nproc-per-node=1",
        "--rdzv-endpoint",
        endpoint,
        "--local-addr=127.0.0.1",
    ]
    nodes = [project.start("run", *options) for _ in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], [node.output.read_text() for node in nodes]
    [status] = project.statuses()
    assert (status.state, len(status.attempts), status.heartbeat.ranks) == ("completed", 1, 2)


@pytest.mark.parametrize(
    ("action", "shown"),
    [("raise", "ValueError: rank 1 was told to fail"), ("SIGKILL", "Rank 1 was killed by SIGKILL")],
)
def test_when_a_rank_dies_all_stop_and_it_is_named(project, action, shown):
    fault = [f"fault.action={action}", "fault.rank=1", "fault.step=3"]
    done = project.orch_in_forks("run", "-d", *fault, status=1)
    assert done.stderr.count(shown) == 1
    assert (done.stdout + done.stderr).count("Traceback") == (action == "raise")
    [status] = project.statuses()
    assert status.state == "failed"
    assert not orchestrator.util.processes.is_alive(status.attempt.heartbeat().process)


def test_a_finished_xp_says_so_and_clear_starts_afresh(project, capsys):
    first = orchestrator.run(["seed=4", "optim.epochs=1"])
    capsys.readouterr()
    assert len(orchestrator.run(["optim.epochs=1", "seed=4"]).attempts) == 1
    said = capsys.readouterr().err
    assert "already finished" in said
    assert "--clear" in said
    assert str(first.folder) in said

    (first.folder / "stray").touch()
    again = orchestrator.run(from_sig=first.sig, clear=True)
    assert (again.sig, len(again.attempts), again.state) == (first.sig, 1, "completed")
    assert not (first.folder / "stray").exists()
    assert orchestrator.run(["seed=5"], from_sig=first.sig[:4]).overrides == [
        "optim.epochs=1",
        "seed=5",
    ]


def test_the_folder_holds_the_whole_xp(project):
    status = orchestrator.run(["optim.lr=0.01", "dataset.num_workers=0", "optim.epochs=1"])
    frozen = status.xp.frozen_config()
    assert frozen["optim"]["lr"] == 0.01
    assert not {"device", "slurm", "dora", "checkpoint"} & frozen.keys()
    assert "num_workers" not in frozen["dataset"]
    assert "num_workers" in status.attempt.spec.config
    for name in (
        "xp.json",
        "history.json",
        "attempts/1/rank0.log",
        "checkpoints/001-00002-step6/.metadata",
    ):
        assert (status.folder / name).stat().st_size


def test_changed_defaults_never_pass_for_the_old_result(project):
    config = project.root / "config/config.yaml"
    old = orchestrator.run(["optim.epochs=1"])
    config.write_text(config.read_text().replace("lr: 0.02", "lr: 0.03") + "added: 1\n")
    with pytest.raises(OrchError, match=r"optim.lr was 0.02 and is now 0.03"):
        orchestrator.run(["optim.epochs=1"])
    drift = json.loads(orch("info", old.sig, "--json").stdout)["drift"]
    assert drift == {"optim.lr": {"old": 0.02, "new": 0.03}}
    solver = orchestrator.get_solver_from_sig(old.sig)
    assert (solver.cfg.optim.lr, solver.cfg.added) == (0.02, 1)


def test_a_debugger_works(project):
    ours, theirs = pty.openpty()
    command = [*ORCH, "run", "fault.action=debug", "fault.step=2", "optim.epochs=1"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    project.started.append(process)
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows(text):
        try:
            screen.extend(os.read(ours, 1 << 16))
        except BlockingIOError:
            return text in screen
        return False

    wait_for(lambda: shows(b"(Pdb)"))
    os.write(ours, b"p self.global_step * 1111\nc\n")
    wait_for(lambda: shows(b"completed"))
    assert b"2222" in screen
    assert process.wait() == 0
