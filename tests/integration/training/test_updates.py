"""Skipped updates, frozen layers, schedules, the best state and early ends."""

import math

import pytest
import torch
from feeds import on_ranks
from in_process import orch
from kills import differences, recorded
from support import failure, steps_taken, train
from torch.optim import lr_scheduler

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.training.layers import Layers

PLAIN = [
    "dataset.shuffle=false",
    "schedule.warmup=0",
    "schedule.name=constant",
    "optim.max_norm=null",
]
UNVALIDATED = ["valid.every=0", "evaluate.every=0"]
STOP = ["fault.action=SIGTERM", "fault.step=8"]


def plain_loop(status, before_step):
    """The model after 18 steps. `before_step(model, step)` may return False to skip a step."""
    untrained = get_solver_from_xp(status, restore=False)
    model, data = untrained.model.train(), untrained.datasets["train"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.9, 0.95), weight_decay=0.01)
    for step in range(18):
        if before_step(model, step) is not False:
            x, y, weights = torch.utils.data.default_collate(
                [data[step % 6 * 8 + index] for index in range(8)]
            )
            optimizer.zero_grad()
            (((model(x) - y) ** 2 * weights).sum() / weights.sum()).backward()
            optimizer.step()
    return model


def assert_same_weights(status, model):
    trained = get_solver_from_xp(status, load_best=False).model
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


POISONED = """
    def build_model(self):
        model = super().build_model()
        model.first.bias = None  # Before a norm its gradient is noise, which Adam would blow up.
        return model

    def step(self, batch):
        if not (self.model.training and {when}):
            return super().step(batch)
        if self.cfg.label == "gradient":
            loss, weight, _ = super().step(batch)
            return Step(loss + (self.model.last.bias[0] * 0).sqrt(), weight)
        return super().step([batch[0] * float("nan"), *batch[1:]])
"""


@pytest.mark.parametrize("poison", ["loss", "gradient"])
@pytest.mark.parametrize("clipping", ["null", "1000"])
def test_an_update_that_is_not_finite_changes_no_weight_or_buffer(
    project, custom, poison, clipping
):
    solver = custom(POISONED.format(when="self.global_step == 8"))
    status = train(
        solver, *PLAIN, f"optim.max_norm={clipping}", f"label={poison}", "net.batch_norm=true"
    )
    assert_same_weights(status, plain_loop(status, lambda model, step: step != 8))
    assert [entry["train"].get("skipped_updates") for entry in status.history] == [None, 1, None]
    assert math.isfinite(status.history[1]["train"]["loss"])
    assert "1 update of this epoch skipped" in status.attempt.log().read_text()


def test_one_ranks_nan_skips_the_update_on_all(project, custom):
    solver = custom(POISONED.format(when="self.global_step == 8 and self.rank == 1"))
    runs = [
        [solver, *PLAIN, *UNVALIDATED, f"label={poison}", f"fsdp.use={fsdp}"]
        for poison in ("loss", "gradient")
        for fsdp in ("false", "true")
    ]
    on_ranks(project, 2, runs)
    for status in project.statuses():
        assert_same_weights(status, plain_loop(status, lambda model, step: step != 8))


def test_buffers_may_be_lazy_or_change_their_shape(project, custom):
    solver = custom("""
    def build_model(self):
        model = super().build_model()
        model.norm = nn.LazyBatchNorm1d(affine=False)
        model.register_buffer("grows", torch.zeros(0))
        return model

    def step(self, batch):
        self.model.grows.resize_(min(3, self.global_step + 1)).zero_()
        return super().step(batch)
    """)
    assert train(solver, "optim.ema.use=false").step == 18


def test_a_run_that_skips_a_large_share_has_diverged(project, custom):
    shared = [custom(POISONED.format(when="self.global_step % 4 == 0")), "label=loss", *UNVALIDATED]
    assert orchestrator.run([*shared, *STOP]).state == "cancelled"
    status = orchestrator.run(shared)
    assert (status.reason, status.exit_record.message.partition(",")[0]) == (
        "diverged",
        "5 of 18 updates were skipped",
    )
    assert train(*shared, "watchdog.max_skipped=0.3").sig == status.sig
    assert orchestrator.run([*shared, "optim.epochs=1000"]).step < 100


THAWING = """
    def build_model(self):
        model = super().build_model()
        model.first.requires_grad_(False)
        return model

    def build_hooks(self):
        def thaw(solver):
            if solver.global_step == 6:
                solver.model.first.requires_grad_(True)
                solver.model.last.requires_grad_(False)
                if solver.cfg.label == "own_group":
                    solver.optimizer.add_param_group({"params": solver.model.first.parameters()})

        hook = Hook()
        hook.on_epoch_end = thaw
        return [hook, *super().build_hooks()]
"""


def thaw(model, step):
    if step == 6:
        model.first.requires_grad_(True)
        model.last.requires_grad_(False)


@pytest.mark.parametrize("label", ["null", "own_group"])
def test_a_layer_that_is_unfrozen_later_trains_also_after_a_stop(project, custom, label):
    shared = [custom(THAWING), *PLAIN, f"label={label}"]
    assert orchestrator.run([*shared, *STOP]).state == "cancelled"
    status = train(*shared)
    assert_same_weights(status, plain_loop(status, thaw))


def test_a_layer_that_is_unfrozen_later_trains_on_two_ranks(project, custom):
    shared = [custom(THAWING), *PLAIN]
    stopped = [*shared, "label=stopped"]
    on_ranks(project, 2, [shared, [*shared, "fsdp.use=true"], [*stopped, *STOP], stopped])
    for status in project.statuses():
        assert_same_weights(status, plain_loop(status, thaw))


def test_a_module_in_eval_mode_stays_there(project, custom):
    solver = custom("""
    def build_model(self):
        model = super().build_model()
        model.norm.eval()
        return model

    def build_hooks(self):
        def change(solver):
            if solver.global_step == 6:
                solver.model.blocks[0].eval()
            elif solver.global_step == 12:
                solver.model.eval()  # To measure something, and without a thought of what follows.

        hook = Hook()
        hook.on_epoch_end = change
        return [hook]

    def step(self, batch):
        first, second = (block[1] for block in self.model.blocks)
        modules = {"norm": self.model.norm, "first": first, "second": second}
        modes = {name: module.training for name, module in modules.items()}
        return Step(*super().step(batch)[:2], modes)
    """)
    shared = [solver, "net.batch_norm=true"]
    assert orchestrator.run([*shared, *STOP]).state == "cancelled"
    status = train(*shared)
    modes = [
        [entry["train"][name] for name in ("norm", "first", "second")] for entry in status.history
    ]
    assert modes == [[0, 1, 1], [0, 0, 1], [0, 0, 1]]
    assert get_solver_from_xp(status, load_best=False).model.norm.num_batches_tracked == 0


def test_a_pretrained_model_trains_unless_it_is_frozen(tmp_path):
    import transformers

    config = transformers.GPT2Config(
        n_embd=4, n_layer=1, n_head=1, vocab_size=4, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    student, teacher = (transformers.GPT2Model.from_pretrained(tmp_path) for _ in range(2))
    Layers(torch.nn.ModuleList([student, teacher.requires_grad_(False)])).set_training()
    assert (student.drop.training, teacher.drop.training) == (True, False)


SCHEDULERS = [
    "CosineAnnealingLR(optimizer, steps)",
    "LinearLR(optimizer, 1, 0, steps)",
    "OneCycleLR(optimizer, 0.05, steps)",
    "LambdaLR(optimizer, lambda step: 1 - step / steps)",
    "SequentialLR(optimizer, [LinearLR(optimizer, 0.1, 1, 2), "
    "CosineAnnealingLR(optimizer, steps - 2)], [2])",
    "ChainedScheduler([ExponentialLR(optimizer, 0.9), PolynomialLR(optimizer, steps)])",
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_extending_a_run_gives_the_schedule_of_the_longer_run(project, custom, scheduler):
    solver = custom(f"""
    def build_scheduler(self):
        names = {{"optimizer": self.optimizer, "steps": self.total_steps}}
        return eval({scheduler!r}, vars(torch.optim.lr_scheduler) | names)
    """)
    shared = [solver, *UNVALIDATED]
    extension = [*shared, f"resume_from={train(*shared, 'optim.epochs=1').sig}"]
    assert orchestrator.run([*extension, *STOP]).state == "cancelled"
    optimizer = torch.optim.AdamW([torch.zeros(1)], 0.02)
    plain, rates = eval(scheduler, vars(lr_scheduler) | {"optimizer": optimizer, "steps": 18}), []
    for _ in range(18):
        rates.append(optimizer.param_groups[0]["lr"])
        plain.step()
    assert list(recorded(train(*extension))["lr"].values())[6:] == pytest.approx(
        rates[6:], rel=1e-6
    )


def test_a_cosine_over_epochs_is_refused(project, custom):
    solver = custom("""
    def build_scheduler(self):
        return torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 3)
    """)
    assert "T_max=self.total_steps" in failure(solver)


PLATEAU = """
    def build_scheduler(self):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0)
"""


def test_plateau_follows_the_direction_of_the_best_metric(project, custom):
    status = train(
        custom(PLATEAU), "best.mode=max", "optim.epochs=4", "valid_offsets=[10,20,15,30]"
    )
    assert [recorded(status)["lr"][step] for step in (6, 12, 18, 24)] == [0.02, 0.02, 0.02, 0.01]


def test_another_metric_than_the_loss_needs_its_direction(project):
    assert "Add best.mode=max" in orch("run", "best.metric=size", status=2).stderr


def test_an_inherited_best_state_counts_only_if_it_is_still_the_best(project, custom):
    solver = custom("""
    def step(self, batch):
        shift = 3 + 2 * torch.randn_like(batch[1]) if self.cfg.label == "other_task" else 0
        return super().step([batch[0], batch[1] + shift, batch[2]])
    """)
    parent = train(solver)
    longer = [solver, f"resume_from={parent.sig}", "optim.epochs=4"]
    other_task = train(*longer, "label=other_task", "optim.epochs=8", "schedule.name=constant")
    assert other_task.metrics["valid"]["loss"] > parent.heartbeat.best["value"]
    assert other_task.heartbeat.best["epoch"] > 3
    assert other_task.metrics["evaluate"]["loss"] == other_task.heartbeat.best["value"]
    assert train(*longer, "valid_offsets=[0,0,0,9]").heartbeat.best == parent.heartbeat.best
    unvalidated = get_solver_from_xp(train(*longer, "label=other_task", "valid.every=0"))
    assert unvalidated.best_state.weights is None


def test_validation_takes_no_more_samples_at_once_than_training(project, custom):
    solver = custom("""
    def step(self, batch):
        from orchestrator import Gathered
        return Step(*super().step(batch)[:2], {"most": Gathered(max, [len(batch[0])])})
    """)
    shared = [solver, "optim.epochs=1", "optim.grad_accumulation=4"]
    assert train(*shared).metrics["valid"]["most"] == 2
    assert train(*shared, "dataset.train.batch_size=4").metrics["evaluate"]["most"] == 1
    assert train(*shared, "dataset.valid.batch_size=16").metrics["valid"]["most"] == 16


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failure_in_validation_loses_no_training(project, ranks):
    fault = ["fault.action=raise", "fault.when=valid", "fault.step=12", f"fault.rank={ranks - 1}"]
    if ranks == 1:
        assert "told to fail" in failure(*fault)
    else:  # The command kills the other rank.
        assert "told to fail" in project.orch_in_forks("run", "-d", *fault, status=1).stderr
    on_ranks(project, ranks, [[]])
    assert steps_taken(project.statuses()[0]) == list(range(1, 19))


def test_a_failure_in_validation_loses_nothing_of_a_train_stage_of_the_solvers_own(project, custom):
    solver = custom(
        "    def train(self):\n        print(self.epoch, file=open('epochs.txt', 'a'), flush=True)"
    )
    assert "told to fail" in failure(solver, "fault.action=raise", "fault.when=valid")
    train(solver)
    assert (project.root / "epochs.txt").read_text().split() == ["1", "2", "3"]


def test_a_loop_of_the_solvers_own_cannot_be_ended_by_orch(project, custom):
    solver = custom("""
    def run(self):
        self.restore()
        self.run_stage("train", self.train)
        self.stop()
    """)
    assert "Break out of that" in failure(solver)
    assert "best.patience ends orch's own loop" in failure(solver, "best.patience=1")


def test_a_solver_that_lacks_what_a_stage_needs_is_refused_before_training(project, custom):
    stepless = custom("""
    step = Solver.step

    def update(self, batches):
        self.optimize(self.optimizer, super().step, batches)
    """)
    assert "The valid stage runs step()" in failure(stepless)
    assert "The evaluate stage runs step()" in failure(stepless, "valid.every=0")
    assert "asks for the generate stage" in failure("generate.every=1")
    assert "asks for the evaluate stage" in failure("evaluate.every=2", "data.valid=0")
    assert "best.patience needs the valid stage" in failure("best.patience=2", "data.valid=0")
    assert "ReduceLROnPlateau needs the valid stage" in failure(custom(PLATEAU), "valid.every=0")
    assert {status.step for status in project.statuses()} == {0}


STOPPING = """
    def build_hooks(self):
        def stop(solver):
            is_last_rank = solver.rank == solver.world_size - 1
            if is_last_rank and solver.global_step == (8 if event == "after_step" else 6):
                solver.stop()

        hook, event = Hook(), self.cfg.label
        setattr(hook, event, stop)
        return [hook, *super().build_hooks()]

    def generate(self):
        self.inject("generate")
        return {"epoch": self.epoch}
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_stop_ends_a_run_as_completed_with_its_final_stages(project, custom, ranks):
    shared = [custom(STOPPING), "valid.every=3"]
    runs = [[*shared, f"label={event}"] for event in ("after_step", "on_epoch_end")]
    find = on_ranks(project, ranks, runs)
    for run, steps, epochs in zip(runs, (8, 6), (2, 1), strict=True):
        status = find(*run)
        assert (status.state, steps_taken(status), len(status.history)) == (
            "completed",
            [*range(1, steps + 1)],
            epochs,
        )
        assert list(status.history[-1]) == ["train", "valid", "evaluate", "generate"]
        assert (
            status.metrics["generate"]["epoch"]
            == get_solver_from_xp(status).best_state.epoch
            == epochs
        )


def test_a_run_that_is_interrupted_as_it_ends_early_does_not_train_on(project, custom):
    shared = [custom(STOPPING), "label=after_step"]
    assert "told to fail" in failure(*shared, "fault.action=raise", "fault.when=generate")
    status = train(*shared)
    assert (steps_taken(status)[-1], len(status.history), status.metrics["generate"]["epoch"]) == (
        8,
        2,
        2,
    )


def test_patience_ends_a_run_when_validation_stops_improving(project):
    shared = ["best.patience=2", "optim.epochs=9", "valid_offsets=[9,10,0,9,9,0,0,0,0]"]
    assert orchestrator.run([*shared, "fault.action=SIGTERM", "fault.step=26"]).state == "cancelled"
    status = train(*shared)
    assert (len(status.history), status.heartbeat.best["epoch"]) == (5, 3)
    assert status.metrics["evaluate"]["loss"] == status.history[2]["valid"]["loss"]
    assert differences(status, train(*shared, "label=unbroken")) == []
    assert len(train(f"resume_from={status.sig}", "optim.epochs=6").history) == 6
