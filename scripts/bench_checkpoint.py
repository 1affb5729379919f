"""How long training blocks for a checkpoint of 1 GiB, and how much memory that takes, beside torch.save.

The folder is made under TMPDIR, so set that to measure another disk.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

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
        """A GPU's time counts too: that of the stream that trains."""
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
        batch, marks, ours, theirs, lost = (
            torch.randn(BATCH, WIDTH, device=self.device),
            [],
            [],
            [],
            [],
        )
        for _ in range(3):  # So that the peak before the first save is that of training alone.
            self.timed(lambda: self.update([batch]))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        # orch's own hook, which holds the next update until the copy is done, will sit between these two.
        self.optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
        for number in range(ROUNDS):
            undisturbed = self.timed(lambda: self.update([batch]))
            saving = self.timed(self.commit)
            if number == 0:
                self.optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
            disturbed = self.timed(lambda: self.update([batch]))
            ours.append(saving + marks[-1] - marks[-2])
            lost.append(saving + disturbed - undisturbed)
            self.trainer.conclude(
                stopped=False
            )  # Waits for the write. Training would go on meanwhile.
            started = time.perf_counter()
            torch.save(state, self.folder / "peer.pt")
            theirs.append(time.perf_counter() - started)
            (self.folder / "peer.pt").unlink()
            os.sync()
        extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        blocked, peer = statistics.median(ours[1:]), statistics.median(theirs[1:])
        print(
            torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU",
            "with torch",
            torch.__version__,
        )
        print(
            f"state: {size / GIB:.2f} GiB; torch.save blocks {peer:.3f} s ({min(theirs):.3f} to {max(theirs):.3f})"
        )
        print(
            f"orch blocks {blocked:.3f} s ({min(ours[1:]):.3f} to {max(ours[1:]):.3f}), {ours[0]:.3f} s the first time"
        )
        print(f"with the next step's slowdown, a save costs {statistics.median(lost[1:]):.3f} s")
        print(
            f"ratio: {blocked / peer:.3f} (target: at most 0.1); extra memory: {extra / size:.2f} copies (target: 1)"
        )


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
        ]
        overrides += [
            f"dataset.batch_size={BATCH}",
            "optim.updates_per_epoch=1",
            "checkpoint.keep_last=1",
            f"device={device}",
        ]
        status = orchestrator.run(overrides, project=folder)
        return status.state != "completed" and (
            status.exit_record.traceback or status.exit_record.message
        )


if __name__ == "__main__":
    sys.exit(main() or 0)
