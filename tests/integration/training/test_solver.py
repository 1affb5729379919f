"""What a solver gets without writing it."""

import functools
import importlib.util
import json
import math
import multiprocessing
import wave

import pytest
import torch
from feeds import on_ranks
from in_process import orch
from kills import recorded
from PIL import Image
from support import failure, train, without_timings
from torch._dynamo.testing import CompileCounterWithBackend

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.experiment.media import list_media
from orchestrator.experiment.steps import epoch_ends, read_steps


def test_training_equals_a_plain_torch_loop(project):
    status = train(
        "dataset.shuffle=false", "schedule.warmup=0", "schedule.name=constant", "optim.max_norm=0.5"
    )
    untrained = get_solver_from_xp(status, restore=False)
    model, data = untrained.model.train(), untrained.datasets["train"]
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.9, 0.95), weight_decay=0.01)
    snapshots, losses, norms = [], {}, {}
    for step in range(18):
        x, y, weights = torch.utils.data.default_collate(
            [data[step % 6 * 8 + index] for index in range(8)]
        )
        optimizer.zero_grad()
        (loss := (((model(x) - y) ** 2 * weights).sum() / weights.sum()).float()).backward()
        losses[step + 1], norms[step + 1] = (
            loss.item(),
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(),
        )
        optimizer.step()
        snapshots.append(model.last.weight.detach().clone())

    steps, series = recorded(status), read_steps(status.folder)
    assert (steps["loss"], steps["grad_norm"]) == (
        pytest.approx(losses, rel=1e-4),
        pytest.approx(norms, rel=1e-4),
    )
    assert (set(steps["lr"].values()), len(steps["size"]), epoch_ends(status.folder)[2]) == (
        {0.02},
        18,
        12,
    )
    weight_of_a_sample = (
        series["weight_per_second"].values[-1] / series["samples_per_second"].values[-1]
    )
    assert weight_of_a_sample == pytest.approx(float(weights.mean()), rel=1e-3)
    assert 0.05 < series["host_memory_gb"].values[-1] < 50

    trained = get_solver_from_xp(status, load_best=False)
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict())
    shares = torch.tensor([0.9**age for age in range(17, -1, -1)])
    average = (torch.stack(snapshots) * shares[:, None, None]).sum(0) / shares.sum()
    torch.testing.assert_close(trained.ema.weights["last.weight"], average)

    # Validation ran on the average, and counted each of the 21 samples once, by its weight.
    model.load_state_dict(trained.ema.weights)
    x, y, weights = torch.utils.data.default_collate(
        [trained.datasets["valid"][index] for index in range(21)]
    )
    errors = model(x).detach() - y
    assert status.history[-1]["valid"]["loss"] == pytest.approx(
        float((errors**2 * weights).sum() / weights.sum())
    )
    assert status.history[-1]["valid"]["size"] == pytest.approx(
        float((errors.abs() * weights).sum() / weights.sum())
    )


def test_the_seed_decides_everything(project):
    noisy = ["data.noise=0.3", "net.dropout=0.2", "optim.epochs=1"]
    first, again, other = (
        without_timings(train(*noisy, extra).history) for extra in ("label=a", "label=b", "seed=1")
    )
    assert first == again != other


def test_accumulation_splits_the_batch(project):
    whole, parts = train("data.noise=0.3"), train("data.noise=0.3", "optim.grad_accumulation=4")
    assert parts.metrics["valid"]["loss"] == pytest.approx(whole.metrics["valid"]["loss"], rel=1e-5)
    for name, values in recorded(whole).items():
        assert recorded(parts)[name] == pytest.approx(values, rel=1e-3)


def test_the_process_is_set_up(project, custom, monkeypatch, tmp_path):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path / "scratch"))
    solver = custom("""
    def generate(self):
        import multiprocessing, tempfile
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTORCH_CUDA_ALLOC_CONF")
        return {name: os.environ[name] for name in names} | {
            "threads": torch.get_num_threads(),
            "start": multiprocessing.get_start_method(),
            "tmp": tempfile.gettempdir(),
            "device": str(self.device),
            "dtype": str(self.dtype),
            "data": self.cfg.datasource.train,
            "url": self.cfg.datasource.valid,
        }
    """)
    monkeypatch.chdir(project.write("data/text.txt", "x").parent)
    before = multiprocessing.get_start_method()
    sources = ["datasource.train=data/text.txt", "datasource.valid='s3://bucket/x'"]
    try:
        seen = train(
            solver, "num_threads=3", "mp_start_method=spawn", "optim.epochs=1", *sources
        ).metrics["generate"]
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert (seen["threads"], seen["OMP_NUM_THREADS"], seen["MKL_NUM_THREADS"]) == (3, "3", "3")
    assert (seen["start"], seen["device"], seen["dtype"]) == ("spawn", "cpu", "torch.float32")
    assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert seen["tmp"].startswith(str(tmp_path / "scratch"))
    assert (seen["data"], seen["url"]) == (str(project.root / "data/text.txt"), "s3://bucket/x")
    assert "sees no GPU" in failure("device=cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast_and_loss_scaling(project, custom, dtype):
    solver = custom("""
    def step(self, batch):
        assert self.model(batch[0]).dtype == self.dtype != self.model.last.weight.dtype
        return super().step(batch)
    """)
    status = train(solver, f"dtype={dtype}", "optim.epochs=5")
    assert status.history[-1]["train"]["loss"] < status.history[0]["train"]["loss"]
    scale = get_solver_from_xp(status).scaler.get_scale()
    assert 1 < scale < 65536 if dtype == "float16" else scale == 1
    assert max(filter(math.isfinite, recorded(status)["grad_norm"].values())) < 100  # Unscaled.


ATTENDS = """
    def step(self, batch):
        x = torch.ones(1, 2, 8, 16)
        with torch.profiler.profile() as profile:
            nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=self.cfg.net.dropout)
        with open(self.folder / "kernels.txt", "a") as file:
            print(self.model.training, *[event.key for event in profile.key_averages()], file=file)
        return super().step(batch)
"""


@pytest.mark.parametrize(("name", "other"), [("math", "flash"), ("flash", "math")])
def test_the_attention_backend_selects_the_kernel(project, custom, name, other):
    status = train(
        custom(ATTENDS),
        f"efficient_attention_backend={name}",
        "optim.epochs=1",
        "optim.updates_per_epoch=1",
    )
    lines = (status.folder / "kernels.txt").read_text().splitlines()
    assert {line.split()[0] for line in lines} == {"True", "False"}
    assert all(name in line and other not in line for line in lines)


def test_an_attention_backend_that_cannot_run_says_why(project, custom):
    for name in ("memory_efficient", "cudnn"):
        assert "needs a CUDA GPU" in failure(f"efficient_attention_backend={name}")
    if not importlib.util.find_spec("xformers"):
        assert "pip install xformers" in failure("efficient_attention_backend=xformers")
    assert "dropout" in failure(
        custom(ATTENDS), "efficient_attention_backend=flash", "net.dropout=0.1"
    )


def test_each_step_has_the_rate_of_its_schedule(project, custom):
    solver = custom("""
    def step(self, batch):
        return Step(*super().step(batch)[:2], {"rate": self.optimizer.param_groups[0]["lr"]})
    """)
    status = train(
        solver, "schedule.name=linear", "optim.epochs=4", "optim.updates_per_epoch=1", "optim.lr=1"
    )
    rates = [0.5, 1, 1, 0.55]
    assert [entry["train"]["rate"] for entry in status.history] == pytest.approx(rates)
    assert list(recorded(status)["lr"].values()) == pytest.approx(rates)


def test_each_stage_has_its_period_and_evaluation_uses_the_best_state(project, custom):
    solver = custom("    def generate(self):\n        return {'made': self.epoch}")
    periods = [
        "valid.every=2",
        "evaluate.every=3",
        "generate.every=4",
        "optim.epochs=5",
        "valid_offsets=[0,0,0,9,9]",
    ]
    history = train(solver, *periods).history
    epochs = {stage: [n for n, e in enumerate(history, 1) if stage in e] for stage in history[-1]}
    assert epochs == {
        "train": [1, 2, 3, 4, 5],
        "valid": [2, 4, 5],
        "evaluate": [3, 5],
        "generate": [4, 5],
    }
    assert (
        history[4]["evaluate"]["loss"]
        == history[2]["evaluate"]["loss"]
        == history[1]["valid"]["loss"]
    )


@pytest.mark.parametrize(
    ("mode", "offsets", "epoch"), [("min", "[nan,9,nan]", 2), ("max", "[9,nan,0]", 1)]
)
def test_nan_is_never_best(project, mode, offsets, epoch):
    status = train(f"best.mode={mode}", f"valid_offsets={offsets}")
    assert get_solver_from_xp(status).best_state.epoch == epoch
    json.loads(orch("status", "--json").stdout, parse_constant=pytest.fail)


def test_mistakes_in_a_solver_are_explained(project, custom):
    assert "Did you mean 'size'" in failure("best.metric=sise", "best.mode=min")
    for result, cause in [
        ("torch.ones(3)", "shape (3,)"),
        ("{'loss': torch.ones(())}", "returned a dict"),
        ("torch.ones(()), {'accuracy': 1}", "a dict in place of the weight"),
        ("Step(1.0, 8)", "whose loss is a float"),
    ]:
        assert cause in failure(custom(f"    def step(self, batch):\n        return {result}"))
    assert "Did you mean 'Probe'" in failure("solver._target_=probe.Prob")
    assert "has 5 samples" in failure("data.train=5")


def test_an_epoch_can_be_one_pass_over_some_samples(project):
    assert train("optim.updates_per_epoch=null", "optim.epochs=2").step == 2 * (52 // 8)
    assert (
        train("optim.updates_per_epoch=null", "optim.epochs=2", "dataset.train.num_samples=17").step
        == 4
    )


def test_show_prints_the_model_and_writes_nothing(project, capsys):
    assert orchestrator.run(["show=true", "model.width=2"]) is None
    shown = capsys.readouterr().out
    assert "Linear(in_features=4, out_features=2" in shown
    assert "25 parameters" in shown
    assert not (project.root / "outputs").exists()


def test_execute_only_has_its_own_log_and_leaves_the_xp_as_it_was(project):
    trained = train("valid_offsets=[9,0,9]")
    best, log = trained.history[1]["valid"]["loss"], trained.attempt.log().read_text()
    with pytest.raises(orchestrator.OrchError, match="continue_from"):
        train("execute_only=evaluate")

    inplace = train(*trained.overrides, "execute_only=evaluate", "execute_inplace=true")
    assert (inplace.sig, inplace.metrics["evaluate"]["loss"]) == (trained.sig, best)
    assert "best weights" in orch("logs", trained.sig, "--stage", "evaluate").stdout
    assert "Did you mean 'evaluate'" in failure(
        *trained.overrides, "execute_only=evaluat", "execute_inplace=true"
    )
    after = orchestrator.info(trained.sig)
    assert (after.state, after.history, after.attempt.log().read_text()) == (
        "completed",
        trained.history,
        log,
    )

    other = train(f"continue_from={trained.sig}", "execute_only=evaluate")
    assert other.sig != trained.sig
    assert other.metrics["evaluate"]["loss"] == best
    assert not (other.folder / "checkpoints").exists()


def test_continue_from_takes_the_best_weights_and_says_so(project):
    source = train("valid_offsets=[9,0,9]")
    assert "Starting from scratch" in source.attempt.log().read_text()
    for reference in (source.sig, source.folder.relative_to(project.root)):
        status = train(f"continue_from={reference}", "optim.lr=0", "optim.epochs=1")
        assert status.metrics["valid"]["loss"] == pytest.approx(source.history[1]["valid"]["loss"])
        assert f"because continue_from={reference}" in status.attempt.log().read_text()
        assert status.step == 6
    assert len(project.statuses()) == 3
    train(f"continue_from={source.sig[:5]}", "optim.lr=0", "optim.epochs=1")
    assert len(project.statuses()) == 3


GAN = """
    def build_model(self):
        return nn.ModuleDict({"maker": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})

    def build_optimizer(self):
        self.critic_optimizer = torch.optim.Adam(self.model.critic.parameters(), 0.01)
        self.register_stateful("critic_optimizer")
        return torch.optim.Adam(self.model.maker.parameters(), 0.01)

    def update(self, batches):
        self.optimize(self.critic_optimizer, self.critic_step, batches, "critic")
        self.optimize(self.optimizer, self.step, batches)

    def critic_step(self, batch):
        fake = self.model.critic(self.model.maker(batch[0]).detach())
        real = self.model.critic(batch[0])
        return Step((fake**2 + (real - 1) ** 2).sum(), len(real))

    def step(self, batch):
        self.inject("step")
        return Step(((self.model.critic(self.model.maker(batch[0])) - 1) ** 2).sum(), len(batch[0]))
"""


def test_a_solver_with_two_optimizers_owns_its_update(project, custom):
    solver = custom(GAN)
    single = train(solver)
    assert (
        orchestrator.run([solver, "label=two", "fault.action=SIGTERM", "fault.step=7"]).state
        == "cancelled"
    )
    on_ranks(project, 2, [[solver, "label=two"]])
    resumed = project.statuses()[1]
    for key in ("loss", "critic"):
        assert resumed.metrics["train"][key] == pytest.approx(
            single.metrics["train"][key], rel=1e-4
        )
    assert set(recorded(single)) == {
        "loss",
        "lr",
        "grad_norm",
        "critic",
        "critic_lr",
        "critic_grad_norm",
    }
    for name, values in recorded(single).items():
        assert recorded(resumed)[name] == pytest.approx(values, rel=1e-3)


def test_compile_trains_the_same_and_keeps_the_keys(project, monkeypatch):
    """Torch traces the model and its backward pass. Only its generation of C++ is left out."""
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    eager = train("optim.epochs=1")
    assert not backend.graphs
    compiled = train("compile=true", "optim.epochs=1", "valid.every=0", "evaluate.every=0")
    torch.compiler.reset()
    assert backend.graphs
    weights = [
        get_solver_from_xp(status, load_best=False).model.state_dict()
        for status in (eager, compiled)
    ]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_a_step_never_reads_a_value_back_from_the_device(project, custom):
    """Meta tensors have no values, so anything that would wait for a GPU raises there."""
    solver = custom("""
    def build_optimizer(self):
        optimizer = torch.optim.AdamW(self.model.parameters())
        optimizer.defaults["fused"] = True  # As it is on a GPU. The meta device has no such kernel.
        optimizer.step = lambda: optimizer.found_inf.is_meta
        return optimizer

    def update(self, batches):
        if self.global_step == 5:
            raise RuntimeError("five steps went through")
        super().update(batches)
        self.log_step({"first": batches[0][0][0, 0]})
    """)
    for parts in (1, 2):
        shared = [
            solver,
            "device=meta",
            "net.batch_norm=true",
            "logging.log_updates=0",
            f"optim.grad_accumulation={parts}",
        ]
        assert "five steps went through" in failure(*shared)
    assert "meta" in failure(solver, "device=meta", "logging.log_updates=6")


LOGS = """
    def step(self, batch):
        if self.model.training:
            self.log_step({"during": torch.tensor(self.global_step + 1), "lr": -1})
            if self.global_step == 6:
                self.log_text("train", "seventh", "x")
        return super().step(batch)

    def generate(self):
        self.log_step({"after": self.epoch})
        self.log_text("generate", "../../a/b", f"épreuve {self.epoch}")
        images = torch.ones(3, 1, 4, 5, dtype=torch.bfloat16)
        self.log_image("generate", "grid", images, nrow=2, caption="W&B's")
        self.log_audio("generate", "tone", torch.zeros(2, 80, requires_grad=True), 8000)
        self.inject("generate")
"""


def test_a_solvers_own_values_and_media_are_recorded_once(project, custom):
    shared = [custom(LOGS), "generate.every=1", "optim.epochs=2"]
    assert "told to fail" in failure(*shared, "fault.action=raise", "fault.when=generate")
    assert "told to fail" in failure(*shared, "fault.action=raise", "fault.step=9")
    assert list(recorded(project.statuses()[0])["loss"]) == list(range(1, 10))
    status = train(*shared)
    steps = recorded(status)
    assert (steps["during"], steps["after"]) == (
        {step: step for step in range(1, 13)},
        {6: 1, 12: 2},
    )
    assert set(steps["lr"].values()) == {-1}

    train(*shared, "execute_only=generate", "execute_inplace=true")
    media = list_media(status.folder)
    assert [(item.key, item.epoch, item.step) for item in media if item.kind == "text"] == [
        ("../../a/b", 1, 6),
        ("seventh", 2, 7),
        ("../../a/b", 2, 12),
        ("../../a/b", 3, 12),
    ]
    assert (len(media), recorded(status)) == (10, steps)
    outputs = status.folder / "outputs"  # Where flashy puts them.
    assert (outputs / "generate_2/a/b.txt").read_text(encoding="utf-8") == "épreuve 2"
    assert (outputs / "generate_3/grid.png").read_bytes() == media[-2].path.read_bytes()
    with (
        Image.open(media[-2].path) as image,
        wave.open(str(outputs / "tone_3/generate.wav")) as sound,
    ):
        assert (image.size, image.getpixel((2, 2)), sound.getnchannels(), sound.getnframes()) == (
            (16, 14),
            255,
            2,
            80,
        )


def test_a_loop_of_the_solvers_own_keeps_its_steps_over_a_resume(project, custom):
    solver = custom("""
    def train(self):
        for step in range(3 * self.epoch - 2, 3 * self.epoch + 1):
            self.log_step({"epoch": self.epoch}, step)
        if self.epoch == 2:
            self.inject("step")
        return {}
    """)
    assert "told to fail" in failure(solver, "fault.action=raise", "fault.step=0", "valid.every=0")
    assert recorded(train(solver, "valid.every=0")) == {
        "epoch": {step: (step + 2) // 3 for step in range(1, 10)}
    }


def test_step_0_logged_before_the_restore_drops_no_earlier_step(project, custom):
    solver = custom("""
    def __init__(self, cfg):
        super().__init__(cfg)
        self.log_step({"parameters": 5}, 0)
    """)
    assert "told to fail" in failure(solver, "optim.epochs=2", "fault.action=raise", "fault.step=8")
    steps = recorded(train(solver, "optim.epochs=2"))
    assert (list(steps["loss"]), steps["parameters"]) == (list(range(1, 13)), {0: 5})


def test_recording_asks_nothing_new_of_a_solvers_own_parts(project, custom):
    solver = custom("""
    def __init__(self, cfg):
        from orchestrator.training.metrics import Meter

        class Silent(Meter):
            def add(self, *arguments):
                super().add(*arguments)

        super().__init__(cfg)
        self.meter, self.step_log, self.log_step, self.strategy.outcome = Silent(), [], 10, "mine"

    def build_model(self):
        model = super().build_model()
        model.table = nn.Embedding(3, 1, sparse=True)
        return model

    def step(self, batch):
        assert self.strategy.outcome == "mine"
        step = super().step(batch)
        return step._replace(loss=step.loss + self.model.table(torch.tensor([1, 1])).sum())
    """)
    steps = recorded(
        train(
            solver,
            "optim.epochs=1",
            "optim.optimizer=sgd",
            "optim.weight_decay=0",
            "optim.max_norm=null",
        )
    )
    assert (list(steps["loss"]), list(steps["grad_norm"])) == (list(range(1, 7)),) * 2


def test_steps_reach_the_file_while_a_run_hangs(project, custom):
    solver = custom("""
    def step(self, batch):
        if self.global_step == 3:
            self.wait()
        return super().step(batch)

    def wait(self):
        from support import wait_for
        from orchestrator.experiment.steps import read_steps
        wait_for(lambda: len(read_steps(self.folder).get("loss", ())) == 3, 60)
        raise ValueError("they were there")
    """)
    assert "they were there" in failure(solver)


def test_the_steps_up_to_a_divergence_are_recorded(project):
    poison = [
        "fault.action=nan_loss",
        "fault.step=7",
        "fault.once=false",
        "watchdog.non_finite_steps=3",
    ]
    assert "since step 8" in failure(*poison)
    losses = recorded(project.statuses()[0])["loss"]
    assert [math.isnan(losses[step]) for step in losses] == [False] * 7 + [True] * 3
