"""The time of a step through the solver, beside the same step in a plain torch loop, on one rank and on two.

The two take turns in short blocks within the same processes, so that both meet the same noise.
"""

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

WIDTH, PER_RANK, ROWS, STEPS, ROUNDS = 256, 16, 34, 10, 60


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


class Bench(Solver):
    def build_model(self):
        return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())))

    def build_datasets(self):
        return {"train": Samples()}

    def step(self, batch):
        return Step((self.model(batch) - batch).square().sum(), batch.numel())

    def run(self):
        model = copy.deepcopy(self.model)
        model = nn.parallel.DistributedDataParallel(model) if self.world_size > 1 else model
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95))
        sampler = DistributedSampler(self.datasets["train"], self.world_size, self.rank)
        batches = endless(DataLoader(self.datasets["train"], PER_RANK, sampler=sampler))

        def plain_block():
            for _ in range(STEPS):
                batch = next(batches)
                optimizer.zero_grad()
                (model(batch) - batch).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

        self.restore()
        started = time.perf_counter()
        ours, theirs = [], []

        class Turns(orchestrator.Hook):
            def after_step(self, solver):
                nonlocal started
                if solver.global_step % STEPS == 0:
                    middle = time.perf_counter()
                    plain_block()
                    ours.append(middle - started)
                    started = time.perf_counter()
                    theirs.append(started - middle)

        self.trainer.hooks.append(Turns())
        self.run_stage("train", self.train)
        ratios = [one / other for one, other in zip(ours[3:], theirs[3:], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        if self.rank == 0:
            print(
                f"{self.world_size} rank(s): plain {statistics.median(theirs) / STEPS * 1e3:.1f} ms, orch "
                f"{statistics.median(ours) / STEPS * 1e3:.1f} ms; ratio {median:.3f} "
                f"(quartiles {low:.3f} to {high:.3f}; target: at most 1.03)"
            )
        self.runtime.close()


def main():
    os.environ.pop("ORCH_DIR", None)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent.resolve()), os.environ.get("PYTHONPATH", "")])
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            orchestrator.init_project(folder)
            overrides = [f"solver._target_={Path(__file__).stem}.Bench", "optim.ema.use=false", "logging.level=ERROR"]
            overrides += [f"dataset.batch_size={PER_RANK * ranks}", f"optim.updates_per_epoch={STEPS * ROUNDS}"]
            overrides += ["optim.lr=1e-4", "num_threads=1", "device=cpu"]
            status = orchestrator.run(overrides, torchrun=["--nproc-per-node=2"] * (ranks - 1), project=folder)
            if status.state != "completed":
                return status.ending.traceback or status.ending.message
    return 0


if __name__ == "__main__":
    sys.exit(main())
