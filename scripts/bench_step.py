"""Time a step through the solver against the same step in a plain torch loop, on 1 and 2 ranks.

The two take turns in short blocks within the same processes, so that both meet the same noise. On a
GPU, two ranks are measured only if there are two GPUs.
"""

import argparse
import contextlib
import copy
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import orchestrator
from orchestrator import Solver, Step
from orchestrator.recipes.lm import LMSolver

WIDTH, PER_RANK, ROWS, STEPS = 256, 16, 34, 10


class Samples(torch.utils.data.Dataset):
    """An ordinary dataset: orch seeds each of its samples."""

    def __init__(self):
        self.inputs = torch.randn(4096, ROWS, WIDTH)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index]


def endless(loader):
    while True:
        yield from loader


class Race(Solver):
    """Runs a block of plain steps after each block of its own. A subclass gives `plain_loss`."""

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def run(self):
        on_gpu, data = self.device.type == "cuda", self.datasets["train"]
        model = copy.deepcopy(self.model)
        model = nn.parallel.DistributedDataParallel(model) if self.world_size > 1 else model
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), fused=on_gpu or None)
        sampler = DistributedSampler(data, self.world_size, self.rank)
        batches = endless(
            DataLoader(data, PER_RANK, sampler=sampler, pin_memory=on_gpu, drop_last=True)
        )

        def plain_block():
            for _ in range(STEPS):
                batch = next(batches).to(self.device, non_blocking=True)
                optimizer.zero_grad()
                with self.runtime.autocast():
                    loss = self.plain_loss(model, batch)
                loss.backward()
                if max_norm := self.settings.optim.max_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
                optimizer.step()

        self.restore()
        started = self.now()
        ours, theirs = [], []

        class Turns(orchestrator.Hook):
            def after_step(self, solver):
                nonlocal started
                if solver.global_step % STEPS == 0:
                    middle = solver.now()
                    plain_block()
                    ours.append(middle - started)
                    started = solver.now()
                    theirs.append(started - middle)

        self.trainer.hooks.append(Turns())
        self.run_stage("train", self.train)
        ratios = [
            solver_time / plain_time
            for solver_time, plain_time in zip(ours[3:], theirs[3:], strict=True)
        ]
        low, median, high = statistics.quantiles(ratios)
        if self.rank == 0:
            print(
                f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {self.world_size} rank(s): "
                f"plain {statistics.median(theirs) / STEPS * 1e3:.2f} ms, orch "
                f"{statistics.median(ours) / STEPS * 1e3:.2f} ms; ratio {median:.3f} "
                f"(quartiles {low:.3f} to {high:.3f}; target: at most 1.03)"
            )
        self.runtime.close()


class Mlp(Race):
    def build_model(self):
        return nn.Sequential(
            *(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU()))
        )

    def build_datasets(self):
        return {"train": Samples()}

    def step(self, batch):
        return Step((self.model(batch) - batch).square().sum(), batch.numel())

    @staticmethod
    def plain_loss(model, batch):
        return (model(batch) - batch).square().mean()


class Lm(Race, LMSolver):
    @staticmethod
    def plain_loss(model, batch):
        return nn.functional.cross_entropy(
            model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--lm",
        choices=["tiny", "small", "base"],
        help="this model of the lm recipe, not a small MLP",
    )
    parser.add_argument(
        "--rounds", type=int, default=60, help="how many blocks each takes (at least 5)"
    )
    parser.add_argument(
        "--no-clipping",
        action="store_true",
        help="orch then still checks the gradient, the loop doesn't",
    )
    options = parser.parse_args()
    os.environ.pop("ORCH_DIR", None)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parent.resolve()), os.environ.get("PYTHONPATH", "")]
    )
    overrides = [
        f"solver._target_={Path(__file__).stem}.{'Lm' if options.lm else 'Mlp'}",
        f"model={options.lm or 'tiny'}",
        f"device={options.device}",
        f"optim.updates_per_epoch={STEPS * options.rounds}",
        "optim.ema.use=false",
        "optim.lr=1e-4",
        "logging.level=ERROR",
        "num_threads=1",
    ]
    if options.no_clipping:
        overrides.append("optim.max_norm=null")
    has_one_gpu = options.device == "cuda" and torch.cuda.device_count() < 2
    for ranks in (1,) if has_one_gpu else (1, 2):
        # In an empty folder, orch uses its built-in project.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            batch = f"dataset.batch_size={PER_RANK * ranks}"
            torchrun = ["--nproc-per-node=2"] if ranks == 2 else []
            status = orchestrator.run([*overrides, batch], torchrun=torchrun)
            if status.state != "completed":
                return status.exit_record.traceback or status.exit_record.message
    return 0


if __name__ == "__main__":
    sys.exit(main())
