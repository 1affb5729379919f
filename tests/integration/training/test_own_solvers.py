"""Solvers that go their own way, and the mistakes that they make."""

import multiprocessing

import pytest
from feeds import on_ranks, refusal_on_two_ranks
from kills import differences
from support import steps_taken

import orchestrator

STOP = ["fault.action=SIGTERM", "fault.step=8"]

OWN_VALIDATION = """
    def valid(self):
        steps = [self.step(batch) for batch in self.batches("valid")]
        weight = float(sum(step.weight for step in steps))
        metrics = {"loss": float(sum(step.loss for step in steps)) / weight}
        return metrics if self.cfg.label == "careless" else self.average(metrics, weight)
"""


def test_its_own_validation_is_averaged_over_ranks_or_refused(project, custom):
    shared = [custom(OWN_VALIDATION), "optim.epochs=1", "data.valid=19"]
    single = orchestrator.run([*shared, "checkpoint.keep_last=9"])
    [last] = (single.folder / "checkpoints").iterdir()
    assert last.name == "001-00002-step6"  # It has replaced the one from before the stage.
    careful = on_ranks(project, 2, [[*shared, "label=careful"]])("label=careful")
    expected = single.metrics["valid"]["loss"]
    assert careful.metrics["valid"]["loss"] == pytest.approx(expected, rel=1e-5)
    refusal = refusal_on_two_ranks(project, *shared, "label=careless")
    assert "self.average(metrics, weight)" in refusal


def test_under_fsdp_a_hook_can_measure_and_uneven_batches_are_refused(project, custom):
    measuring = """
    def build_hooks(self):
        hook = Hook()
        hook.on_start = lambda solver: print("measured", solver.measure("valid"))
        return [hook]
    """
    solver = custom(OWN_VALIDATION + measuring)
    output = refusal_on_two_ranks(project, solver, "fsdp.use=true", "data.valid=19")
    assert "measured {'loss'" in output
    assert "all ranks must run the model together" in output


def test_a_dataset_that_raises_in_a_worker_ends_the_job(project, custom):
    solver = custom("""
    def build_datasets(self):
        return {"train": {index + 1: 0 for index in range(8)}}
    """)
    run = project.fork("run", solver, "dataset.num_workers=2")
    assert run.wait() == 1
    assert "KeyError" in run.output.read_text()


def test_exiting_early_is_not_completing(project, custom):
    status = orchestrator.run([custom("    def step(self, batch):\n        raise SystemExit(0)")])
    assert status.state == "failed"
    assert "unfinished" in status.exit_record.message


def test_a_run_written_with_flashys_verbs_resumes_exactly(project, custom):
    solver = custom("""
    def run(self):
        self.restore()
        while self.epoch <= 3:
            self.run_stage("train", self.train)
            self.run_stage("valid", self.valid)
            self.commit()
    """)
    assert orchestrator.run([solver, *STOP]).state == "cancelled"
    assert orchestrator.run([solver, *STOP, "fault.when=valid"]).state == "cancelled"
    resumed = orchestrator.run([solver])
    assert steps_taken(resumed) == list(range(1, 19))
    assert differences(resumed, orchestrator.run([solver, "label=unbroken"])) == []


def test_its_own_generator_survives_a_stop_in_validation(project, custom):
    solver = custom("""
    def __init__(self, cfg):
        super().__init__(cfg)
        self.noise, self.note = torch.Generator().manual_seed(0), "kept"
        self.register_stateful("noise")
        self.register_stateful("note", write_only=True)

    def step(self, batch):
        return super().step([batch[0] + torch.randn(4, generator=self.noise), *batch[1:]])
    """)
    stopped = orchestrator.run([solver, *STOP, "fault.when=valid"])
    assert b"kept" in next(stopped.folder.glob("checkpoints/*/state.pkl")).read_bytes()
    assert (
        differences(orchestrator.run([solver]), orchestrator.run([solver, "label=unbroken"])) == []
    )


def test_a_stream_is_told_each_pass(project, custom):
    solver = custom("""
    def build_datasets(self):
        class Epochs(ResumableStream):
            epoch = 0
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __iter__(self):
                return ((x, y, 1.0 + self.epoch) for x, y, _ in super().__iter__())
            def state_dict(self):
                return {"next": self.next, "epoch": self.epoch}
            def load_state_dict(self, state):
                vars(self).update(state)
        return {"train": Epochs(Points(48, 0))}

    def step(self, batch):
        return Step(*super().step(batch)[:2], {"pass": batch[2].mean()})
    """)
    orchestrator.run([solver, *STOP])
    assert [entry["train"]["pass"] for entry in orchestrator.run([solver]).history] == [1, 2, 3]


def test_nan_in_a_buffer_is_divergence_too(project, custom):
    solver = custom("""
    def step(self, batch):
        step = super().step(batch)
        if self.global_step == 8:
            self.model.norm.running_mean.data[0] = float("nan")
        return step
    """)
    status = orchestrator.run([solver, "net.batch_norm=true"])
    assert status.reason == "diverged"
    assert "norm.running_" in status.exit_record.message


def test_replacing_what_orch_set_up_is_refused(project, custom):
    solver = custom("""
    def __init__(self, cfg):
        super().__init__(cfg)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
    """)
    assert "Override build_optimizer()" in orchestrator.run([solver]).exit_record.message


def test_parameters_outside_the_model_are_refused_on_several_ranks(project, custom):
    solver = custom("""
    def build_optimizer(self):
        return torch.optim.SGD([*self.model.parameters(), nn.Parameter(torch.ones(1))], 0.1)
    """)
    assert "wouldn't keep them equal" in refusal_on_two_ranks(project, solver)


def test_workers_that_are_not_forked(project, custom):
    bound = custom("    def collate(self, samples):\n        return Solver.collate(samples)")
    shared = ["dataset.num_workers=1", "optim.epochs=1", "data.valid=0", "data.noise=0.3"]
    forked, before = orchestrator.run([*shared, bound]), multiprocessing.get_start_method()
    try:
        assert (
            "@staticmethod"
            in orchestrator.run(
                [*shared, bound, "seed=1", "mp_start_method=spawn"]
            ).exit_record.message
        )
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert project.fork("run", *shared, "mp_start_method=spawn").wait() == 0
    assert project.statuses()[2].metrics["train"]["loss"] == forked.metrics["train"]["loss"]
