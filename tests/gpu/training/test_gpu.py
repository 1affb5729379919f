"""Training on a real CUDA GPU. Without one these tests skip, in CI too.

Only the commands that they start see the GPU. This process never does, since CUDA can't be hidden
again from the tests that follow. So every checkpoint that is opened here is opened on the CPU.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from kills import NOISY, differences
from support import REPOSITORY, steps_taken, without_timings

from orchestrator import get_solver_from_sig, get_solver_from_xp
from orchestrator.backends import hardware
from orchestrator.experiment.steps import read_steps

ONE_GPU = {"CUDA_VISIBLE_DEVICES": ",".join(hardware.gpus()[:1])}
FULL = "test_running_out_of_memory_is_named"

SOLVERS = """
    import copy
    from unittest import mock

    from probe import *

    from orchestrator.recipes.lm import LMSolver
    from orchestrator.training.strategies import DdpStrategy

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}")
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


    class Seen(Probe):
        def step(self, batch):
            dtype = self.model.first(batch[0]).dtype
            self.note = {"batch": batch[0].device.type, "matmul": str(dtype)}
            return super().step(batch)

        def generate(self):
            segments = torch.cuda.memory_snapshot()
            return self.note | {
                "device": str(self.device),
                "visible": os.environ["CUDA_VISIBLE_DEVICES"],
                "ranks": self.world_size,
                "backend": torch.distributed.get_backend_config() if self.world_size > 1 else None,
                "strategy": type(self.strategy).__name__,
                "ema": self.ema.weights["last.weight"].device.type,
                "expandable": sorted({segment["is_expandable"] for segment in segments}),
            }


    class Strict(Hook):
        # The first step makes the optimizer's state, and the epoch's metrics follow the last.
        # In the second, DDP has the ranks agree on the order of its buckets, once for each process.
        def after_step(self, solver):
            warm_up = 2 if isinstance(solver.strategy, DdpStrategy) else 1
            is_strict = warm_up <= solver.global_step < solver.total_steps
            torch.cuda.set_sync_debug_mode("error" if is_strict else "default")


    class NeverWaits(Probe):
        def build_hooks(self):
            return [Strict()]


    class Waits(NeverWaits):
        def step(self, batch):
            batch[0].sum().item()
            return super().step(batch)


    class Greedy(Probe):
        def step(self, batch):
            if self.global_step == 7:
                torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=self.device)
            return super().step(batch)


    class Broadcasts(Probe):
        @staticmethod
        def collate(samples):
            x, y, _ = torch.utils.data.default_collate(samples)
            return x, y, torch.ones(1).expand(len(x))


    class Witness(Hook):
        def on_checkpoint(self, solver, path):
            parameters = solver.model.named_parameters()
            moments = {name: solver.optimizer.state[p]["exp_avg"] for name, p in parameters}
            solver.truth[path.name] = copy.deepcopy([solver.model.state_dict(), moments])

        def on_end(self, solver):
            torch.save(solver.truth, solver.folder / "truth.pt")


    class Witnessed(Probe):
        truth = {}

        def build_hooks(self):
            return [Witness()]


    class Unlocked(Witnessed):
        def run(self):
            register = torch.cuda.cudart().cudaHostRegister
            refusing = mock.Mock(cudaHostRegister=lambda _, size, flags: register(0, size, flags))
            with mock.patch("torch.cuda.cudart", return_value=refusing):
                super().run()


    class StopOnce(Hook):
        def after_step(self, solver):
            if solver.global_step == int(os.environ.get("STOP_AT", 0)):
                os.kill(os.getpid(), signal.SIGTERM)


    class Lm(LMSolver):
        def build_hooks(self):
            return [StopOnce()]


    class DeterministicLm(Lm):
        def run(self):
            torch.use_deterministic_algorithms(True)
            super().run()


    class StrictLm(LMSolver):
        def build_hooks(self):
            return [Strict()]
"""


@pytest.fixture(scope="session")
def cuda():
    asks = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]
    if not ONE_GPU["CUDA_VISIBLE_DEVICES"]:
        pytest.skip("needs a CUDA GPU")
    if subprocess.run(asks, env=os.environ | ONE_GPU, capture_output=True).returncode:
        pytest.skip(f"needs a CUDA GPU that torch {torch.__version__} can use")


@pytest.fixture(autouse=True)
def turn(cuda, request, tmp_path_factory):
    """Tests in parallel share the GPU, but for the one that fills it."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.name == FULL else fcntl.LOCK_SH)
        yield


def runner(sandbox, default):
    def run(*arguments, solver=default, status=0, env=None):
        """`orch run` on the GPU. Returns the status of the XP that was made last."""
        sandbox.orch(
            "run",
            *arguments,
            f"solver._target_=on_gpu.{solver}",
            status=status,
            env=ONE_GPU | (env or {}),
        )
        return sandbox.statuses()[-1]

    sandbox.write("on_gpu.py", SOLVERS)
    return run


@pytest.fixture
def run(project):
    return runner(project, "Probe")


@pytest.fixture
def run_lm(project):
    """The same with the lm recipe's config."""
    project.write("config/config.yaml", (REPOSITORY / "config/config.yaml").read_text())
    for group in ("model", "solver"):
        shutil.copytree(
            REPOSITORY / "config" / group, project.root / "config" / group, dirs_exist_ok=True
        )
    return runner(project, "Lm")


def fault(action, step, rank=0):
    return [f"fault.action={action}", f"fault.step={step}", f"fault.rank={rank}"]


def last_state(status):
    return get_solver_from_xp(status, load_best=False)


def assert_trained_alike(one, other):
    ours, theirs = last_state(one), last_state(other)
    for part in (
        lambda s: s.model.state_dict(),
        lambda s: s.ema.weights,
        lambda s: s.best_state.weights,
    ):
        torch.testing.assert_close(part(ours), part(theirs), rtol=1e-3, atol=1e-4)
    histories = [
        [{stage: entry[stage] for stage in ("train", "valid")} for entry in s.history]
        for s in (ours, theirs)
    ]
    torch.testing.assert_close(*map(without_timings, histories), rtol=1e-3, atol=0)


def test_compile_trains_the_lm_as_eager_does(run_lm):
    shared = ["optim.epochs=1", "solver.sample_bytes=4", "dataset.valid.num_samples=32"]
    eager = run_lm(*shared)
    compiled = run_lm(*shared, "compile=true", env={"TORCH_LOGS": "output_code"})
    assert "@triton.jit" in compiled.attempt.log().read_text()
    assert compiled.metrics["valid"]["loss"] == pytest.approx(
        eager.metrics["valid"]["loss"], rel=0.02
    )
    assert (
        last_state(compiled).model.state_dict().keys()
        == last_state(eager).model.state_dict().keys()
    )


def test_a_compiled_run_resumes_to_the_bit(run):
    shared = [*NOISY, "compile=true", "valid.every=0", "evaluate.every=0"]
    unbroken = run(*shared, "label=unbroken")
    run(*shared, *fault("SIGTERM", 8), status=130)
    assert differences(run(*shared), unbroken) == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_two_nccl_ranks_resume_to_the_bit(run, layout, dtype):
    shared = [
        "--nproc-per-node=2",
        *NOISY,
        f"fsdp.use={layout == 'fsdp'}",
        f"dtype={dtype}",
        "model.width=7",
    ]
    shared += ["optim.ema.device=cpu"] * (dtype == "float16")
    unbroken = run(*shared, "label=unbroken")
    if dtype == "float16":
        assert (
            run(*shared, *fault("SIGKILL", 14, rank=1), status=1).exit_record.message
            == "Rank 1 was killed by SIGKILL."
        )
    else:
        assert run(*shared, *fault("SIGTERM", 8, rank=1), status=130).step == 9
    resumed = run(*shared)
    assert resumed.heartbeat.first_step >= 6
    assert differences(resumed, unbroken) == []


def test_three_nccl_ranks_resume_to_the_bit(run):
    shared = ["--nproc-per-node=3", *NOISY, "dataset.batch_size=12", "dtype=float32"]
    unbroken = run(*shared, "label=unbroken")
    run(*shared, *fault("SIGTERM", 8, rank=2), status=130)
    assert differences(run(*shared), unbroken) == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_nccl_ranks_train_as_one_does(run, layout):
    shared = ["dtype=float32", "data.noise=0.3", "model.width=7"]
    single = run(*shared)
    double = run("--nproc-per-node=2", *shared, f"fsdp.use={layout == 'fsdp'}", solver="Seen")
    seen = double.metrics["generate"]
    strategy = f"{layout.capitalize()}Strategy"
    assert (seen["ranks"], seen["device"], seen["strategy"]) == (2, "cuda:0", strategy)
    assert "cuda:nccl" in seen["backend"]
    assert_trained_alike(double, single)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_run_resumes_to_the_bit_after_sigterm_and_sigkill(run, dtype):
    shared = [*NOISY, f"dtype={dtype}"]
    unbroken = run(*shared, "label=unbroken")
    stopped = run(*shared, *fault("SIGTERM", 3), status=130)
    assert (stopped.state, stopped.heartbeat.saved_step) == ("cancelled", 4)
    scale = last_state(stopped).scaler.get_scale()
    killed = run(
        *shared,
        *fault("SIGKILL", 14),
        "dataset.num_workers=2",
        "checkpoint.every_steps=1",
        status=-9,
    )
    assert killed.state == "failed"
    resumed = run(*shared)
    assert resumed.heartbeat.first_step in (13, 14)
    assert steps_taken(resumed) == [*range(1, 15), *range(resumed.heartbeat.first_step + 1, 19)]
    assert differences(resumed, unbroken) == []
    assert last_state(resumed).scaler.get_scale() <= scale
    assert 1 < scale < 65536 if dtype == "float16" else scale == 1  # A new scaler would differ.


@pytest.mark.parametrize("solver", ["Lm", "DeterministicLm"])
def test_the_lm_resumes_to_the_bit_if_its_kernels_are_deterministic(run_lm, solver):
    shared = [
        "model=small",
        "model.context=1024",
        "model.dropout=0.1",
        "optim.lr=0.001",
        "optim.epochs=1",
    ]
    shared += ["solver.sample_bytes=2"]
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if solver == "DeterministicLm" else {}
    unbroken = run_lm(*shared, "label=unbroken", solver=solver, env=env)
    assert run_lm(*shared, solver=solver, env=env | {"STOP_AT": "20"}, status=130).step == 20
    resumed = run_lm(*shared, solver=solver, env=env)
    found, losses = (
        differences(resumed, unbroken),
        [status.metrics["valid"]["loss"] for status in (resumed, unbroken)],
    )
    print(f"{len(found)} parts differ; validation losses: {losses}")
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert solver == "Lm" or found == []


def test_a_grid_gives_the_gpu_to_one_job_at_a_time(project, run):
    project.grid(
        "pair",
        "for seed in (1, 2):\n"
        "    launcher({'solver._target_': 'on_gpu.Seen', 'slurm.gpus': 1}, seed=seed)",
    )
    records = project.json("grid", "pair", env=ONE_GPU)
    assert [record["state"] for record in records] == ["completed"] * 2
    for record in records:
        seen = record["metrics"]["generate"]
        assert (seen["device"], seen["visible"]) == ("cuda:0", ONE_GPU["CUDA_VISIBLE_DEVICES"])
    first, second = (status.folder for status in project.statuses())
    assert (first / "history.json").stat().st_mtime < (second / "steps.txt").stat().st_mtime


def test_a_job_that_asks_for_no_gpu_gets_none(project):
    project.grid("none", "launcher({'slurm.gpus': 0})")
    project.orch("grid", "none", env=ONE_GPU)
    assert "on cpu in torch.float32" in project.statuses()[0].attempt.log().read_text()


@pytest.mark.parametrize("flags", [[], ["-d"]], ids=["run", "run -d"])
def test_the_defaults_train_on_the_gpu_in_half_precision(run, flags):
    status = run(*flags, solver="Seen")
    seen = status.metrics["generate"]
    assert (seen["device"], seen["batch"], seen["ema"], seen["ranks"]) == (
        "cuda:0",
        "cuda",
        "cuda",
        1,
    )
    assert seen["matmul"] in ("torch.bfloat16", "torch.float16")
    assert seen["expandable"] == [True]
    assert status.history[-1]["train"]["loss"] < status.history[0]["train"]["loss"]


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_own_allocator_setting_wins(run, variable):
    assert run(solver="Seen", env={variable: "max_split_size_mb:64"}).metrics["generate"][
        "expandable"
    ] == [False]


def test_the_ema_is_the_same_on_the_cpu(run):
    on_gpu, on_cpu = (
        run("dtype=float32", f"optim.ema.device={at}", f"label={at}", solver="Seen")
        for at in ("cuda", "cpu")
    )
    assert [status.metrics["generate"]["ema"] for status in (on_gpu, on_cpu)] == ["cuda", "cpu"]
    torch.testing.assert_close(last_state(on_cpu).ema.weights, last_state(on_gpu).ema.weights)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("math", "attention_math"),
        ("flash", "flash"),
        ("memory_efficient", "efficient"),
        ("cudnn", "cudnn"),
    ],
)
def test_each_attention_backend_trains_the_lm_with_its_kernel(run_lm, name, kernel):
    status = run_lm(
        f"efficient_attention_backend={name}", "profiler.enabled=true", "optim.epochs=2"
    )
    events = json.loads((status.attempt.folder / "trace-rank0.json").read_text())["traceEvents"]
    called = {
        event["name"]
        for event in events
        if event.get("name", "").startswith("aten::_scaled_dot_product")
    }
    assert called
    assert all(kernel in operator for operator in called), called
    assert any(event.get("cat") == "kernel" for event in events)
    assert status.metrics["valid"]["loss"] < 2.6


def test_an_attention_backend_that_cannot_take_the_dtype_says_so(run_lm):
    message = run_lm(
        "efficient_attention_backend=flash", "dtype=float32", status=2
    ).exit_record.message
    assert "can't run on cuda:0 with torch.float32" in message
    assert "BFloat16" in message
    assert "not used because" not in message
    assert message.endswith("instead. Use auto.")


QUIET = ["optim.epochs=1", "optim.updates_per_epoch=12", "logging.log_updates=0"]


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["dtype=float16", *NOISY, "dataset.num_workers=2"],
        ["--nproc-per-node=2", *NOISY],
        ["--nproc-per-node=2", "fsdp.use=true"],
    ],
    ids=["default", "float16", "ddp", "fsdp"],
)
def test_a_step_never_waits_for_the_gpu(run, arguments):
    status = run(*arguments, *QUIET, solver="NeverWaits")
    assert status.step == 12
    steps = read_steps(status.folder)
    for name in ("loss", "size", "lr", "grad_norm", "samples_per_second", "gpu_memory_gb"):
        assert list(steps[name].steps) == list(range(1, 13))
    assert min(steps["loss"].values) > 0
    assert steps["gpu_memory_gb"].values[-1] > 0


def test_a_step_of_the_lm_never_waits_for_the_gpu(run_lm):
    assert run_lm(*QUIET, solver="StrictLm").step == 12


def test_a_step_that_waits_would_be_seen(run):
    assert (
        "synchronizing CUDA operation" in run(*QUIET, solver="Waits", status=1).exit_record.message
    )


@pytest.mark.parametrize(
    "arguments", [[], ["--nproc-per-node=2", "fsdp.use=true"]], ids=["single", "fsdp"]
)
def test_a_loss_that_is_not_finite_makes_no_update(run, arguments):
    solver = last_state(run(*arguments, *fault("nan_loss", 3)))
    assert all(tensor.isfinite().all() for tensor in solver.model.state_dict().values())
    assert {int(state["step"]) for state in solver.optimizer.state.values()} == {17}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_skipped_update_leaves_the_buffers_and_is_counted(run, optimizer):
    status = run(f"optim.optimizer={optimizer}", "net.batch_norm=true", *fault("nan_loss", 3))
    solver = last_state(status)
    assert all(tensor.isfinite().all() for tensor in solver.model.state_dict().values())
    assert (
        solver.model.norm.num_batches_tracked,
        status.history[0]["train"]["skipped_updates"],
    ) == (17, 1)


def test_divergence_is_noticed(run):
    status = run(*fault("nan_loss", 7), "fault.once=false", "watchdog.non_finite_steps=4", status=1)
    assert status.reason == "diverged"
    assert "since step 8" in status.exit_record.message


@pytest.mark.parametrize("solver", ["Witnessed", "Unlocked"])
def test_a_checkpoint_has_the_state_of_its_own_step_while_training_goes_on(run, solver):
    every = [
        "checkpoint.every_steps=1",
        "checkpoint.keep_last=9",
        "optim.epochs=1",
        "optim.updates_per_epoch=4",
    ]
    status = run(*every, "model.width=2048", "optim.lr=0.0001", solver=solver)
    truth = torch.load(status.folder / "truth.pt", map_location="cpu")
    assert len(truth) == 4
    for name, (weights, moments) in truth.items():
        moments = {f"optimizer/state/model/{key}/exp_avg": value for key, value in moments.items()}
        expected = {f"model/{key}": value for key, value in weights.items()} | moments
        saved = {key: torch.empty_like(value) for key, value in expected.items()}
        dcp.load(saved, checkpoint_id=status.folder / "checkpoints" / name, no_dist=True)
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(run):
    unbroken = run("dtype=float32", "label=unbroken")
    run("dtype=float32", *fault("SIGTERM", 4), status=130)
    run("dtype=float32", *fault("SIGTERM", 10), "device=cpu", status=130)
    moved = run("dtype=float32")
    assert steps_taken(moved) == list(range(1, 19))
    assert_trained_alike(moved, unbroken)

    solver = get_solver_from_sig(unbroken.sig)
    assert solver.device.type == "cpu"
    assert solver.measure("valid")["loss"] == pytest.approx(
        unbroken.metrics["evaluate"]["loss"], rel=1e-4
    )


def test_a_notebook_opens_an_xp_on_the_gpu_and_keeps_its_own_random_numbers(project, run):
    status = run()
    cell = f"""
import torch, orchestrator
torch.manual_seed(5)
before = torch.cuda.get_rng_state()
solver = orchestrator.get_solver_from_sig("{status.sig}")
loss = solver.measure("valid")["loss"]
print(solver.device, loss, torch.equal(torch.cuda.get_rng_state(), before))
"""
    done = subprocess.run(
        [sys.executable, "-c", cell], env=os.environ | ONE_GPU, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["cuda:0", str(status.metrics["evaluate"]["loss"]), "True"]


def test_a_batch_may_hold_an_expanded_tensor(run):
    assert run(solver="Broadcasts").step == 18


def test_more_ranks_than_gpus_are_refused(project):
    assert (
        "needs GPU 1, but torch sees only 1"
        in project.orch("run", "--nproc-per-node=2", env=ONE_GPU, status=2).stderr
    )


def test_running_out_of_memory_is_named(run):
    status = run(solver="Greedy", status=1)
    assert (status.state, status.reason, status.step) == ("failed", "GPU out of memory", 7)
    assert "CUDA out of memory" in status.exit_record.message
