"""How long training blocks for a checkpoint of 1 GiB, and how much memory that takes, beside torch.save.

The folder is made under TMPDIR, so set that to measure another disk.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import orchestrator
from orchestrator import Solver, Step

WIDTH, LAYERS, ROUNDS = 1024, 86, 6  # With Adam's two moments: 258 matrices of 4 MiB.
GIB = 2**30


class Bench(Solver):
    def build_model(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def build_datasets(self):
        return {"train": list(torch.randn(4, WIDTH))}

    def step(self, batch):
        return Step(self.model(batch).square().sum(), len(batch))

    def run(self):
        self.restore()
        self.run_stage("train", self.train)
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        moments = [tensor for values in state["optimizer"]["state"].values() for tensor in values.values()]
        size = sum(tensor.nbytes for tensor in [*state["model"].values(), *moments])
        before, ours, theirs = psutil.Process().memory_info().rss, [], []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            self.commit()
            ours.append(time.perf_counter() - started)
            self.trainer.wait_for_checkpoint()  # Training would go on meanwhile.
            started = time.perf_counter()
            torch.save(state, self.folder / "peer.pt")
            theirs.append(time.perf_counter() - started)
            (self.folder / "peer.pt").unlink()
            os.sync()
        extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        blocked, peer = statistics.median(ours[1:]), statistics.median(theirs[1:])
        print(f"state: {size / GIB:.2f} GiB; torch.save blocks {peer:.3f} s ({min(theirs):.3f} to {max(theirs):.3f})")
        print(
            f"orch blocks {blocked:.3f} s ({min(ours[1:]):.3f} to {max(ours[1:]):.3f}), {ours[0]:.3f} s the first time"
        )
        print(f"ratio: {blocked / peer:.3f} (target: at most 0.1); extra memory: {extra / size:.2f} copies (target: 1)")


def main():
    os.environ.pop("ORCH_DIR", None)
    with tempfile.TemporaryDirectory() as folder:
        orchestrator.init_project(folder)
        overrides = [f"solver._target_={Path(__file__).stem}.Bench", "optim.ema.use=false", "logging.level=ERROR"]
        overrides += ["dataset.batch_size=4", "optim.updates_per_epoch=1", "checkpoint.keep_last=1", "device=cpu"]
        status = orchestrator.run(overrides, project=folder)
        return status.state != "completed" and (status.ending.traceback or status.ending.message)


if __name__ == "__main__":
    sys.exit(main() or 0)
