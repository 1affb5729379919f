"""Compare the planner's memory for the `lm` recipe with torch's memory tracker.

    python scripts/planner_memory.py [PART_OF_A_CASE ...] [--random N] [--seed N]

One rank of each case builds the recipe's solver on fake tensors, in a fake process group, and takes
two steps. Fake tensors have no values, so the few places that read one are told that the loss is
finite and the experts equally busy. Plain DDP takes real tensors. The estimate is without its fixed
overhead, which no tensor holds. The exit status is 1 if an estimate is off by 10%.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore

from orchestrator import plan
from orchestrator.config.settings import load_settings
from orchestrator.planner.hardware import GB
from orchestrator.planner.job import ranks_of
from orchestrator.planner.keys import LM, UNSPLIT
from orchestrator.planner.lm_memory import lm_memory_of, uses_fsdp
from orchestrator.project.discovery import find_project
from orchestrator.recipes.lm.solver import LMSolver
from orchestrator.training import optimizers, solver
from orchestrator.training.control_group import ControlGroup
from orchestrator.training.mesh import Mesh
from orchestrator.training.parallel import building
from orchestrator.training.parallel.strategy import MeshStrategy
from orchestrator.training.runtime import Runtime
from orchestrator.training.strategies import DdpStrategy

TOLERANCE = 0.1
LAYERS = 8
"""The published models are cut to this many, since fake tensors are slow."""
SIZES = {
    "small": "layers=6 dim=256 heads=8 kv_heads=4 hidden=688 vocab=256",
    "base": f"layers={LAYERS} dim=768 heads=12 kv_heads=4 hidden=2048 vocab=256",
    "llama3-8b": f"layers={LAYERS} dim=4096 heads=32 kv_heads=8 hidden=14336 vocab=128256",
    "llama2-7b": f"layers={LAYERS} dim=4096 heads=32 kv_heads=32 hidden=11008 vocab=32000",
    "mixtral": "layers=4 dim=4096 heads=32 kv_heads=8 hidden=14336 vocab=32000 experts=8",
}
CASES = (
    "small gpus=1 seq_len=256 micro_batch=16 precision=fp32",
    "small gpus=1 seq_len=256 micro_batch=16",
    "base gpus=1 seq_len=1024 micro_batch=8",
    "base gpus=1 seq_len=1024 micro_batch=1 parts=1",
    "base gpus=1 seq_len=1024 micro_batch=16 recompute=selective",
    "base gpus=1 seq_len=1024 micro_batch=16 recompute=full",
    "base gpus=1 seq_len=1024 micro_batch=16 recompute=full precision=fp32",
    "small gpus=2 seq_len=256 micro_batch=1 precision=fp32",
    "llama3-8b gpus=1 seq_len=2048 micro_batch=1 parts=1",
    "llama3-8b gpus=8 seq_len=8192 sharding=zero3 parts=1",
    "llama3-8b gpus=8 seq_len=8192 sharding=zero3 recompute=selective",
    "llama3-8b gpus=8 seq_len=4096 sharding=zero2",
    "llama3-8b gpus=8 seq_len=4096 sharding=zero1",
    "llama2-7b gpus=64 seq_len=4096 micro_batch=4 sharding=zero3 recompute=full",
    "llama2-7b gpus=64 seq_len=512 sharding=zero3 recompute=full",
    "llama3-8b gpus=4 seq_len=8192 tp=4",
    "llama3-8b gpus=16 seq_len=8192 tp=8 micro_batch=4 sharding=zero3 recompute=selective",
    "llama3-8b gpus=8 seq_len=32768 cp=4 sharding=zero3",
    "llama2-7b gpus=4 seq_len=4096 pp=4 parts=8",
    "llama3-8b gpus=4 seq_len=4096 pp=2 parts=4 sharding=zero1 rank=last",
    "llama2-7b gpus=8 seq_len=8192 pp=2 tp=2 interleave=2 parts=4 sharding=zero1",
    "llama3-8b gpus=8 seq_len=1024 tp=8 parts=1",
    "llama3-8b gpus=16 seq_len=1024 tp=4 sharding=zero2 recompute=full",
    "llama3-8b gpus=8 seq_len=8192 tp=2 cp=2 pp=2 sharding=zero3 recompute=selective",
    "llama3-8b gpus=64 seq_len=8192 pp=8 cp=4 micro_batch=16 sharding=zero1 recompute=full "
    "parts=4 rank=last",
    "mixtral gpus=8 seq_len=4096 ep=8",
    "mixtral gpus=16 seq_len=8192 ep=4 tp=2 micro_batch=2 sharding=zero3",
    "mixtral gpus=16 seq_len=8192 sharding=zero3 recompute=full",
)


class Peak(MemTracker):
    """Tracks only the total. The accounts for each module allow neither FSDP nor a second step."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _track_optimizer_states = _pre_fw_hook


def planned(case, project):
    """Return a case's estimate, its pipeline rank, and the overrides that train it."""
    name, *words = case.split()
    given = UNSPLIT | {"micro_batch": 1} | dict(word.split("=") for word in words)
    is_last = given.pop("rank", None) == "last"
    parts = int(given.pop("parts", 2))
    replicas = int(given["gpus"]) // (int(given["tp"]) * int(given["pp"]) * int(given["cp"]))
    overrides = [f"model.{word}" for word in SIZES[name].split()]
    overrides += [f"dtype={'float32' if given.get('precision') == 'fp32' else 'bfloat16'}"]
    batch = replicas * parts * int(given["micro_batch"])
    [estimate] = plan(overrides=overrides, global_batch=batch, project=project, **given).estimates
    job, layout = estimate.job, estimate.layout
    values = layout._asdict() | {"seq_len": job.seq_len, "global_batch": batch}
    overrides += [f"{key}={value}" for key, value in LM.write(values).items()]
    return estimate, ranks_of(job, layout)[-1 if is_last else 0], overrides


def with_real_tensors(function):
    """Wrap a function that needs real tensors, as for a mesh's ranks or DTensor's shapes."""

    def call(*args, **kwargs):
        with unset_fake_temporarily():
            return function(*args, **kwargs)

    return call


def without_values(stack, job, layout):
    """Patch the places that read a tensor's values, until `stack` closes."""
    tokens = int(layout.micro_tokens(job))
    find_shapes = ShardingPropagator._propagate_tensor_meta_non_cached

    def evenly(counts):
        per_expert = [tokens * job.model.active_experts // counts.shape[-1]] * counts.shape[-1]
        return per_expert if counts.dim() == 1 else [per_expert] * len(counts)

    def note_boundaries(strategy, *_):
        shape = (layout.micro_batch, job.seq_len // layout.cp // layout.tp, job.model.hidden)
        strategy._stages.boundaries = [
            torch.empty(shape, dtype=strategy.runtime.dtype, device="meta")
        ] * strategy._stages.count

    for owner, name, value in (
        (FakeTensor, "tolist", evenly),
        (FakeTensor, "__bool__", lambda _: True),
        (FakeTensor, "item", lambda _: 1),
        (ShardingPropagator, "_propagate_tensor_meta_non_cached", with_real_tensors(find_shapes)),
        (FakeTensor, "__float__", lambda _: 1.0),
        (Mesh, "connect", with_real_tensors(Mesh.connect)),
        (DeviceMesh, "__init__", with_real_tensors(DeviceMesh.__init__)),
        (DeviceMesh, "mesh", property(with_real_tensors(DeviceMesh.mesh.fget))),
        # The model is on its device already, and `to` can't swap a tensor that is tracked.
        (torch.nn.Module, "to", lambda module, _: module),
        (building, "initialize", lambda *_: None),
        (MeshStrategy, "_try_out", note_boundaries),
        (MeshStrategy, "_from_last_stage", lambda _, steps: steps),
    ):
        stack.enter_context(patch.object(owner, name, value, create=True))


def ddp_alone(lm):
    """Build a DDP strategy that sends nothing, since a fake process group gives nothing back."""
    with patch.object(lm.runtime, "device", torch.device("meta")):  # Any device but the CPU.
        strategy = DdpStrategy(lm.model, lm.runtime, find_unused_parameters=False)
    strategy._wrapper.register_comm_hook(None, noop_hook)
    return strategy


def tracked(estimate, rank, cfg):
    """Train a rank for two steps, and return the peak of its tensors in bytes."""
    job, layout = estimate.job, estimate.layout
    ranks = job.cluster.gpus
    global_rank = rank.number * ranks // layout.pp
    dist.init_process_group("fake", store=FakeStore(), rank=global_rank, world_size=ranks)

    settings = load_settings(cfg)
    mesh = Mesh(settings.parallel, global_rank, ranks)
    runtime = Runtime(
        torch.device("cpu"), getattr(torch, settings.dtype), ControlGroup(alone=True), mesh=mesh
    )

    def as_on_a_gpu(parameters, *_):
        return torch.optim.AdamW(parameters, fused=True)

    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch.object(solver, "set_up", lambda *_: runtime))
        stack.enter_context(patch.object(optimizers, "build_optimizer", as_on_a_gpu))
        stack.enter_context(
            patch.object(
                LMSolver, "world_size", property(lambda _: ranks, lambda *_: None), create=True
            )
        )
        if ranks > 1 and not uses_fsdp(job, layout):  # DDP reads its tensors in C++.
            stack.enter_context(
                patch.object(torch.nn.parallel.distributed, "_verify_param_shape_across_processes")
            )
            stack.enter_context(patch.object(LMSolver, "build_strategy", ddp_alone))
        else:
            without_values(stack, job, layout)
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        tracker = stack.enter_context(Peak())
        lm = LMSolver(cfg)
        for _ in range(2):
            batch = torch.zeros(layout.micro_batch, job.seq_len + 1, dtype=torch.long)
            batches = [batch] * layout.micro_batches(job)
            lm.strategy.update(lm.optimizer, lm.step, batches, job.global_batch // layout.dp, 1.0)
            lm.ema.update()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def compare(case, project):
    """Return the estimate and the tracker's peak, in GB."""
    estimate, rank, overrides = planned(case, project)
    expected = sum(lm_memory_of(estimate.job, estimate.layout, rank))
    return expected / GB, tracked(estimate, rank, project.composer().compose(overrides).cfg) / GB


def random_case(generator, project):
    """Draw a layout that the planner offers, other than plain DDP, which takes real memory."""
    name = generator.choice(list(SIZES)[1:])
    gpus = generator.choice((2, 4, 8, 16, 64))
    seq_len = generator.choice((1024, 2048, 4096, 8192))
    batch = gpus * generator.choice((1, 2))
    overrides = [f"model.{word}" for word in SIZES[name].split()]
    result = plan(
        overrides=overrides, gpus=gpus, seq_len=seq_len, global_batch=batch, project=project
    )
    candidates = [
        estimate
        for estimate in result.fitting
        if estimate.layout.micro_batches(estimate.job) <= 4
        and uses_fsdp(estimate.job, estimate.layout)
    ]
    estimate = generator.choice(candidates)
    layout = {
        key: value
        for key, value in estimate.layout._asdict().items()
        if value not in (1, "none") and key != "dp"
    }
    given = {
        "gpus": gpus,
        "seq_len": seq_len,
        **layout,
        "parts": estimate.layout.micro_batches(estimate.job),
    }
    if "pp" in layout and generator.random() < 0.5:
        given["rank"] = "last"
    return " ".join([name, *(f"{key}={value}" for key, value in given.items())])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="Run only the cases that hold one of these.")
    parser.add_argument(
        "--random", type=int, default=0, metavar="N", help="Run so many random cases instead."
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    parts = arguments.parts
    cases = [case for case in CASES if not parts or any(part in case for part in parts)]
    if not cases:
        parser.error(f"No case holds {parts[0]!r}.")
    warnings.filterwarnings("ignore", "The module hierarchy")  # `Peak` doesn't track modules.
    print("| Case | Estimate, GB | Tracker, GB | Error |\n|---|---|---|---|")
    generator = random.Random(arguments.seed)
    errors = []
    with tempfile.TemporaryDirectory() as empty:
        project = find_project(empty)
        for case in [random_case(generator, project) for _ in range(arguments.random)] or cases:
            # A process for each, since DTensor remembers the last case's groups.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                expected, peak = pool.apply(compare, (case, project))
            errors.append(expected / peak - 1)
            print(f"| {case} | {expected:.3g} | {peak:.3g} | {errors[-1]:+.1%} |", flush=True)
    return max(map(abs, errors)) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
