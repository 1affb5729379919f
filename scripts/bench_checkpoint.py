"""Time how long a checkpoint of 1 GiB blocks training, and its extra memory, against torch.save.

The folder is made under TMPDIR, so set that to measure another disk.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

import orchestrator
from orchestrator import Solver, Step

WIDTH, LAYERS, ROUNDS = 1024, 86, 6  # With Adam's two moments: 258 matrices of 4 MiB.
BATCH = 64
GIB = 2**30


class Bench(Solver):
    def build_model(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def build_datasets(self):
        return {"train": list(torch.randn(BATCH, WIDTH))}

    def step(self, batch):
        for layer in self.model:
            batch = batch + 0.1 * layer(batch)
        return Step(batch.square().sum(), len(batch))

    def timed(self, work):
        """Return the seconds that `work` takes, until a GPU's training stream has done it too."""
        started = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started

    def run(self):
        self.restore()
        self.run_stage("train", self.train)
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        moments = [
            tensor for values in state["optimizer"]["state"].values() for tensor in values.values()
        ]
        size = sum(tensor.nbytes for tensor in [*state["model"].values(), *moments])
        batch = torch.randn(BATCH, WIDTH, device=self.device)
        for _ in range(3):  # So that the peak before the first save is that of training alone.
            self.timed(lambda: self.update([batch]))
        peak_before = peak_memory()
        marks, blocked, peer, costs = [], [], [], []
        # orch's own hook, which holds an update until the copy is done, will sit between two marks.
        self.optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
        for number in range(ROUNDS):
            undisturbed = self.timed(lambda: self.update([batch]))
            saving = self.timed(self.commit)
            if number == 0:
                self.optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
            disturbed = self.timed(lambda: self.update([batch]))
            blocked.append(saving + marks[-1] - marks[-2])
            costs.append(saving + disturbed - undisturbed)
            self.trainer.conclude(stopped=False)  # Waits for the write, which training wouldn't.
            started = time.perf_counter()
            torch.save(state, self.folder / "peer.pt")
            peer.append(time.perf_counter() - started)
            (self.folder / "peer.pt").unlink()
            os.sync()
        copies = (peak_memory() - peak_before) / size
        ratio = median(blocked[1:]) / median(peer[1:])
        device = torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU"
        print(f"{device} with torch {torch.__version__}")
        print(f"state: {size / GIB:.2f} GiB; torch.save blocks {spread(peer[1:])}")
        print(f"orch blocks {spread(blocked[1:])}, {blocked[0]:.3f} s the first time")
        print(f"with the next step's slowdown, a save costs {median(costs[1:]):.3f} s")
        print(
            f"ratio: {ratio:.3f} (target: at most 0.1); "
            f"extra memory: {copies:.2f} copies (target: 1)"
        )


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def spread(seconds):
    return f"{median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    os.environ.pop("ORCH_DIR", None)
    with tempfile.TemporaryDirectory() as folder:
        orchestrator.init_project(folder)
        overrides = [
            f"solver._target_={Path(__file__).stem}.Bench",
            "optim.max_norm=1.0",
            "logging.level=ERROR",
            f"dataset.batch_size={BATCH}",
            "optim.updates_per_epoch=1",
            "checkpoint.keep_last=1",
            f"device={device}",
        ]
        status = orchestrator.run(overrides, project=folder)
        if status.state != "completed":
            return status.exit_record.traceback or status.exit_record.message
    return 0


if __name__ == "__main__":
    sys.exit(main())
