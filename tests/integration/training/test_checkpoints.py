"""Keeping, writing and finding damage in checkpoints, and the watchdog."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from kills import NOISY, differences
from support import FIXTURES, unavailable, wait_for

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.experiment.checkpoints import list_checkpoints, read_manifest
from orchestrator.training.checkpoint.staging import StagingArea

STOP = ["fault.action=SIGTERM", "fault.step=8"]


def kept(status):
    return [read_manifest(path).step for path in reversed(list_checkpoints(status.folder))]


def test_retention(project):
    shared = ["optim.epochs=7", "optim.updates_per_epoch=3", "valid_offsets=[9,0,9,9,9,9,9]"]
    shared += ["checkpoint.every_steps=2"]
    assert kept(orchestrator.run([*shared, "checkpoint.keep_last=1"])) == [6, 21]
    more = ["label=b", "checkpoint.keep_last=3", "checkpoint.save_every=4"]
    assert kept(orchestrator.run([*shared, *more])) == [6, 12, 18, 20, 21]


def test_checkpoints_by_the_clock(project):
    shared = ["optim.epochs=1", "checkpoint.keep_last=9"]
    assert kept(orchestrator.run([*shared, "checkpoint.every_minutes=1e-9"])) == [1, 2, 3, 4, 5, 6]
    assert kept(orchestrator.run([*shared, "label=b"])) == [6]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", truncate),
        ("state.pkl", os.unlink),
        ("checkpoint.json", truncate),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, name, damage):
    shared = [*NOISY, "optim.epochs=2"]
    unbroken = orchestrator.run([*shared, "label=unbroken"])
    stopped = orchestrator.run([*shared, *STOP])
    newest, older = list_checkpoints(stopped.folder)
    damage(newest / name)
    (newest.parent / ".001-00009-step12.tmp").mkdir()
    assert get_solver_from_xp(stopped).global_step == 6
    resumed = orchestrator.run(shared)
    assert f"WARNING] The checkpoint {newest} is damaged" in resumed.attempt.log().read_text()
    assert resumed.heartbeat.loaded["checkpoint"] == str(older)
    assert differences(resumed, unbroken) == []
    assert not list(newest.parent.glob(".*"))


def test_without_a_good_checkpoint_the_run_stops(project):
    stopped = orchestrator.run(STOP)
    for path in list_checkpoints(stopped.folder):
        truncate(path / "__0_0.distcp")
    for spoil in (
        lambda: None,
        lambda: None,
        lambda: shutil.rmtree(stopped.folder / "checkpoints"),
    ):
        spoil()
        status = orchestrator.run([])
        assert (status.state, status.reason) == ("failed", "damaged checkpoints")
        assert "--clear" in status.exit_record.message
    assert (status.folder / "steps.txt").read_text().split()[-1] == "9"


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(project):
    stopped = orchestrator.run(STOP)
    manifest = list_checkpoints(stopped.folder)[0] / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "Upgrade orch" in orchestrator.run([]).exit_record.message
    assert manifest.exists()


def test_an_xp_stored_in_format_1_opens_and_resumes(project):
    (xps := project.root / "outputs/xps").mkdir(parents=True)
    subprocess.run(
        ["tar", "xzf", FIXTURES / "format1.tar.gz", "--no-same-owner", "-C", xps], check=True
    )
    [stored] = project.statuses()
    assert (stored.state, stored.epoch, stored.step) == ("cancelled", 1, 9)
    assert get_solver_from_xp(stored, project=project.root).valid()["loss"] == pytest.approx(
        stored.metrics["valid"]["loss"]
    )
    assert orchestrator.evaluate(stored).metrics["loss"] == pytest.approx(
        stored.metrics["valid"]["loss"]
    )
    resumed = orchestrator.run(["model.width=2"], on_drift="keep")
    assert (resumed.sig, resumed.state, resumed.heartbeat.first_step) == (
        stored.sig,
        "completed",
        9,
    )


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", disk], capture_output=True
    ).returncode:
        unavailable("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_all_ranks_and_spares_the_last_checkpoint(
    project, small_disk, monkeypatch
):
    monkeypatch.setenv("ORCH_DIR", str(small_disk))
    # A checkpoint takes 2.2 MB, so the third has no room.
    shared = ["model.width=256", "checkpoint.every_steps=2", "optim.updates_per_epoch=1000000"]
    done = project.orch_in_forks("run", "-d", *shared, status=1)
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    [status] = project.statuses()
    assert (status.state, status.reason, kept(status)) == ("failed", "checkpoint failed", [2, 4])
    assert get_solver_from_xp(status).global_step == 4
    assert not list((status.folder / "checkpoints").glob(".*"))


def test_training_goes_on_while_a_checkpoint_is_written(project, monkeypatch):
    import torch.distributed.checkpoint as dcp

    save, in_flight = dcp.save, []

    def slow_disk(state, storage_writer, **options):
        """The save of step 2 lasts until step 4 is done, so training must not wait for it."""
        in_flight.append(storage_writer.path.name)
        steps = storage_writer.path.parent.parent / "steps.txt"
        wait_for(lambda: len(steps.read_text().split()) >= 4)
        save(state, storage_writer=storage_writer, **options)
        assert in_flight.pop() == storage_writer.path.name
        assert not in_flight

    reference = orchestrator.run(
        ["label=reference", "optim.epochs=1", "fault.action=SIGTERM", "fault.step=1"]
    )
    monkeypatch.setattr(dcp, "save", slow_disk)
    status = orchestrator.run(
        ["optim.epochs=1", "checkpoint.every_steps=2", "checkpoint.keep_last=3"]
    )
    assert kept(status) == [2, 4, 6]
    for later in list_checkpoints(status.folder)[:2]:
        shutil.rmtree(later)
    weights = [
        get_solver_from_xp(xp, load_best=False).model.last.weight for xp in (status, reference)
    ]
    assert torch.equal(*weights)


def test_the_next_update_waits_until_the_optimizers_state_is_copied(project, monkeypatch):
    stage = StagingArea.copy

    def slow_copy(writer, tensors):
        if any("exp_avg" in key for key in tensors):
            time.sleep(0.3)  # The fault: a copy that takes far longer than a step.
        stage(writer, tensors)

    reference = orchestrator.run(
        ["label=reference", "optim.epochs=1", "fault.action=SIGTERM", "fault.step=1"]
    )
    monkeypatch.setattr(StagingArea, "copy", slow_copy)
    status = orchestrator.run(
        ["optim.epochs=1", "checkpoint.every_steps=2", "checkpoint.keep_last=3"]
    )
    for later in list_checkpoints(status.folder)[:2]:
        shutil.rmtree(later)
    states = [get_solver_from_xp(xp).optimizer.state_dict()["state"] for xp in (status, reference)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_loss_that_stays_non_finite_stops_the_run_and_displaces_nothing(project):
    nan = [
        "fault.action=nan_loss",
        "fault.step=8",
        "checkpoint.every_steps=1",
        "optim.epochs=9",
        "valid.every=0",
    ]
    status = orchestrator.run([*nan, "fault.once=false", "watchdog.non_finite_steps=10"])
    assert (status.state, status.reason, status.step) == ("failed", "diverged", 18)
    assert "since step 9" in status.exit_record.message
    assert kept(status)[:2] == [7, 8]
    assert get_solver_from_xp(status, load_best=False).model.last.weight.isfinite().all()
    assert orchestrator.run([*nan, "fault.once=false", "optim.epochs=2"]).reason == "diverged"


def test_one_bad_batch_is_skipped(project):
    project.write(
        "fused.py",
        """
        from probe import *

        class Fused(Probe):
            def build_optimizer(self):
                return torch.optim.AdamW(self.model.parameters(), fused=True)
        """,
    )
    for solver in ("probe.Probe", "fused.Fused"):
        status = orchestrator.run(
            ["fault.action=nan_loss", "fault.step=8", "valid.every=3", f"solver._target_={solver}"]
        )
        assert status.state == "completed"
        assert status.metrics["valid"]["loss"] < 10


def test_weights_that_hold_nan_are_never_saved(project):
    status = orchestrator.run(["fault.action=poison", "fault.step=8", "checkpoint.every_steps=1"])
    assert (status.reason, kept(status)) == ("diverged", [6, 7, 8])
    assert "last.bias" in status.exit_record.message


def test_the_watchdog_dumps_every_rank_and_ends_the_attempt(project):
    project.write(
        "impatient.py",
        """
        from probe import *

        class Impatient(Probe):
            def train(self):
                self._run.progressed()
                self._run.hang_seconds = 4  # Starting up may take longer on a busy machine.
                return super().train()
        """,
    )
    shared = ["solver._target_=impatient.Impatient", "fault.step=2"]
    project.orch_in_forks("run", "-d", *shared, "fault.action=hang", "fault.rank=1", status=1)
    holding = project.fork("run", *shared, "label=gil", "fault.action=hold_gil", "fault.pace=0.3")
    assert holding.wait() == -signal.SIGKILL
    sleeping, spinning = project.statuses()
    assert [(status.state, status.reason) for status in (sleeping, spinning)] == [
        ("failed", "hang")
    ] * 2
    stacks = sleeping.attempt.stacks.read_text()
    assert "Rank 0, MainThread" in stacks
    assert "time.sleep(3600)" in stacks.partition("Rank 1, MainThread")[2]
    assert "in inject" in spinning.attempt.stacks.read_text()


def test_the_watchdog_follows_its_setting(project):
    run = project.fork("run", "watchdog.hang_minutes=0.01", "fault.action=hang", "fault.when=start")
    assert run.wait() == 1
    assert "No progress for 0.01 minutes" in run.output.read_text()
    assert project.statuses()[0].reason == "hang"


def test_the_profiler_traces_a_few_steps(project):
    status = orchestrator.run(["profiler.enabled=true", "profiler.steps=2", "optim.epochs=1"])
    events = json.loads((status.attempt.folder / "trace-rank0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2


def test_a_superseded_worker_stops_without_writing(project):
    run = project.fork("run", "optim.updates_per_epoch=1000000", "checkpoint.every_steps=5")
    [status] = wait_for(
        lambda: [status for status in project.statuses() if list_checkpoints(status.folder)]
    )
    status.xp.claim(status.attempt.spec, after=status.attempt)
    published = {path.name for path in list_checkpoints(status.folder)}
    assert run.wait() != 0
    assert "has a newer attempt" in status.attempt.log().read_text()
    assert len({path.name for path in list_checkpoints(status.folder)} - published) <= 1
