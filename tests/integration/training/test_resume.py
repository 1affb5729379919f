"""A run that is stopped anywhere and resumed ends as an unbroken one does."""

import os
import signal
from pathlib import Path

import pytest
import torch
from feeds import on_ranks
from kills import NOISY, differences, recorded, run_with_kills
from safetensors.torch import load_file
from support import steps_taken, wait_for, without_timings

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.experiment.steps import epoch_ends, read_steps
from orchestrator.modes.api import export


def stop_at(step, when="step", action="SIGTERM"):
    return [f"fault.action={action}", f"fault.step={step}", f"fault.when={when}"]


@pytest.mark.parametrize("stream", ["null", "resumable", "plain"])
def test_stopping_at_every_kind_of_place_changes_nothing(project, stream):
    shared = [*NOISY, f"data.stream={stream}", "optim.updates_per_epoch=5"]
    unbroken = orchestrator.run([*shared, "label=unbroken"])
    places = [
        stop_at(0, "start"),
        stop_at(2),
        stop_at(4),
        stop_at(5, "valid"),
        stop_at(5, "save"),
        stop_at(6),
    ]
    places += [stop_at(8, action="SIGINT"), stop_at(11, action="SIGUSR2"), stop_at(15, "valid")]
    for number, place in enumerate(places):
        status = orchestrator.run([*shared, *place, f"dataset.num_workers={number % 3}"])
        assert status.state == "cancelled", status.exit_record
    resumed = orchestrator.run(shared)
    assert resumed.state == "completed"
    assert steps_taken(resumed) == list(recorded(resumed)["loss"]) == list(range(1, 16))
    assert differences(resumed, unbroken) == []


def test_the_comparison_sees_a_difference(project):
    shared = [*NOISY, "optim.epochs=1"]
    first, second = (orchestrator.run([*shared, f"optim.lr={lr}"]) for lr in (0.02, 0.0200001))
    assert {"model", "ema", "best_state", "optimizer", "history", "steps"} <= {
        found.split("/")[0] for found in differences(first, second)
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_kills_change_nothing(project, ranks):
    outcome = run_with_kills(project, ranks, kills=4, seed=ranks)
    assert {"SIGKILL", "SIGTERM", "SIGKILL in a save", "SIGTERM in a save"} == set(outcome.kills)
    assert outcome.differences == []


def test_three_ranks_resume_to_the_bit(project):
    shared = [*NOISY, "dataset.batch_size=12", "optim.epochs=1"]
    on_ranks(project, 3, [[*shared, "label=unbroken"], [*shared, *stop_at(2), "fault.rank=2"]])
    assert project.states() == ["completed", "cancelled"]
    on_ranks(project, 3, [shared])
    unbroken, resumed = project.statuses()
    assert steps_taken(resumed) == list(range(1, 7))
    steps = {
        name: torch.tensor(series.values) for name, series in read_steps(resumed.folder).items()
    }
    weights = steps["weight_per_second"] / steps["samples_per_second"]  # Over all ranks.
    assert float(steps["loss"] @ weights / weights.sum()) == pytest.approx(
        resumed.metrics["train"]["loss"], rel=1e-3
    )
    assert differences(resumed, unbroken) == []


def test_ctrl_c_saves_and_stays_stopped(project):
    run = project.fork("run", "optim.updates_per_epoch=1000000", "dataset.num_workers=2")
    [status] = wait_for(project.statuses)
    wait_for(lambda: len(steps_taken(status)) > 3)
    os.killpg(run.pid, signal.SIGINT)  # As a terminal does: the loader's workers get it too.
    assert run.wait() == 130
    assert "Traceback" not in run.output.read_text()
    assert project.states() == ["cancelled"]
    assert get_solver_from_xp(status).global_step == steps_taken(status)[-1]


def test_resuming_reads_none_of_the_skipped_data(project):
    project.write(
        "counting.py",
        """
        from probe import Probe

        class Counting(Probe):
            def generate(self):
                return {"reads": self.datasets["train"].reads}
        """,
    )
    shared = ["solver._target_=counting.Counting", "optim.epochs=1", "optim.updates_per_epoch=50"]
    orchestrator.run([*shared, *stop_at(46)])
    assert orchestrator.run(shared).metrics["generate"]["reads"] == 3 * 8


def test_registered_state_of_every_kind_comes_back(project):
    project.write(
        "keeping.py",
        """
        from probe import *

        class Keeping(Probe):
            def __init__(self, cfg):
                super().__init__(cfg)
                self.generator, self.seen, self.table = np.random.default_rng(0), [], {}
                self.register_stateful("generator", "seen", "table")

            def build_scheduler(self):
                return torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)

            def step(self, batch):
                if self.model.training:
                    self.seen.append(self.generator.random())
                    self.table[self.global_step] = batch[0][0]
                return super().step(batch)
        """,
    )
    shared = ["solver._target_=keeping.Keeping", "dtype=float16"]
    unbroken = orchestrator.run([*shared, "label=unbroken"])
    orchestrator.run([*shared, *stop_at(8)])
    resumed = orchestrator.run(shared)
    assert len(get_solver_from_xp(resumed).table) == 18
    assert differences(resumed, unbroken) == []


def test_fsdp_resumes_on_any_number_of_ranks(project):
    shared = [
        "fsdp.use=true",
        "data.noise=0.3",
        "optim.grad_accumulation=2",
        "model.width=7",
        "valid_offsets=[0,9,9]",
    ]
    unbroken = orchestrator.run([*shared, "label=unbroken"])
    on_ranks(project, 2, [[*shared, *stop_at(8)]])
    stopped = project.statuses()[1]
    assert stopped.state == "cancelled"
    [newest] = (stopped.folder / "checkpoints").glob(f"*-step{stopped.step}")
    shards = [path.stat().st_size for path in newest.glob("*.distcp")]
    assert len(shards) == 2
    assert min(shards) > max(shards) / 2

    whole = load_file(Path(export(newest, "exported").output, "model.safetensors"))
    torch.testing.assert_close(
        whole, get_solver_from_xp(unbroken).model.state_dict(), rtol=1e-3, atol=1e-5
    )

    on_one = orchestrator.run([*shared, "fsdp.use=false", f"resume_from={stopped.sig}"])
    assert on_one.heartbeat.loaded["unfinished"]
    assert on_one.heartbeat.loaded["checkpoint"] == str(newest)
    assert f"{stopped.sig} is unfinished" in on_one.attempt.log().read_text()
    on_ranks(project, 4, [shared])
    on_four = orchestrator.info(stopped.sig)
    assert steps_taken(on_four) == list(range(1, 19))

    expected = get_solver_from_xp(unbroken, load_best=False)
    for status in (on_one, on_four):
        solver = get_solver_from_xp(status, load_best=False)
        assert solver.best_state.epoch == 1
        for name in ("loss", "grad_norm", "lr"):  # Those before step 9 were recorded on two ranks.
            assert recorded(status)[name] == pytest.approx(recorded(unbroken)[name], rel=1e-3)
        assert epoch_ends(status.folder) == {1: 6, 2: 12, 3: 18}
        for part in (
            lambda s: s.model.state_dict(),
            lambda s: s.ema.weights,
            lambda s: s.best_state.weights,
        ):
            torch.testing.assert_close(part(solver), part(expected), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(
            without_timings(solver.history), without_timings(expected.history), rtol=1e-4, atol=0
        )


def test_a_plain_checkpoint_goes_on_under_fsdp_and_longer(project):
    shared = ["schedule.name=constant", "model.width=7", "optim.max_norm=null"]
    short, long = orchestrator.run([*shared, "optim.epochs=1"]), orchestrator.run(shared)
    sharded = [*shared, "fsdp.use=true", f"resume_from={short.sig}"]
    # It is stopped while the model has the EMA's weights, gathered.
    on_ranks(project, 2, [[*sharded, *stop_at(12, "valid")], sharded])
    longer = project.statuses()[2]
    assert [attempt.exit_record().state for attempt in longer.attempts] == [
        "cancelled",
        "completed",
    ]
    assert steps_taken(longer) == list(range(7, 19))
    assert list(recorded(longer)["grad_norm"]) == list(range(1, 19))
    assert recorded(longer)["grad_norm"] == pytest.approx(recorded(long)["grad_norm"], rel=1e-3)
    assert longer.metrics["valid"]["loss"] == pytest.approx(long.metrics["valid"]["loss"], rel=1e-4)


def test_resume_from_follows_the_new_config(project):
    source = orchestrator.run(["optim.epochs=1"])
    frozen = orchestrator.run(
        [f"resume_from={source.sig}", "optim.lr=0", "optim.epochs=2", "optim.weight_decay=0.5"]
    )
    before, after = (get_solver_from_xp(status, load_best=False) for status in (source, frozen))
    assert torch.equal(before.model.last.weight, after.model.last.weight)
    assert after.optimizer.param_groups[0]["weight_decay"] == 0.5
    assert after.history[0] == before.history[0]
    assert (
        "Raise it to train longer"
        in orchestrator.run([f"resume_from={source.sig}", "optim.epochs=1"]).exit_record.message
    )
    assert (
        "another kind"
        in orchestrator.run(
            [f"resume_from={source.sig}", "optim.optimizer=sgd"]
        ).exit_record.message
    )


@pytest.mark.parametrize("key", ["continue_from", "resume_from"])
def test_keys_and_shapes_that_do_not_match_are_listed(project, key):
    source = orchestrator.run(["optim.epochs=1"])
    message = orchestrator.run(
        [f"{key}={source.sig}", "model.width=3", "net.batch_norm=true"]
    ).exit_record.message
    assert "missing from the checkpoint: norm.weight, norm.bias" in message
    assert "last.weight is (1, 64) in the checkpoint and (1, 3) here" in message


WITHOUT_HOOKS = """
    def build_hooks(self):
        return []

    def step(self, batch):
        assert len([*self.strategy._wrapper.parameters()]) == len([*self.model.parameters()])
        if self.cfg.label == "finishes" and self.global_step == 3 and self.rank == 1:
            self.stop()
        return super().step(batch)
"""


def test_the_vote_of_a_step_stops_both_ranks_after_that_step(project, custom):
    """A hook on steps would have the ranks vote again."""
    shared = [custom(WITHOUT_HOOKS), *NOISY, "optim.epochs=1"]
    signalled = [*shared, "label=signalled"]
    runs = [[*shared, f"label={label}"] for label in ("finishes", "unbroken")]
    find = on_ranks(project, 2, [*runs, [*signalled, *stop_at(3), "fault.rank=1"], signalled])
    assert (find("label=finishes").state, find("label=finishes").step) == ("completed", 4)
    assert find("label=signalled").heartbeat.first_step == 4
    assert differences(find("label=signalled"), find("label=unbroken")) == []
