"""Recording each step's metrics. A step only queues values: another thread reads and writes them.

So training never waits for a GPU or a disk for their sake.
"""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.optim import Optimizer

from ..worker.context import Run
from ..worker.loggable import as_number, checked_step, flat_metrics
from .control_group import ControlGroup
from .metrics import Meter, Scalar, Term
from .strategies import UpdateResult
from .weights import local_shard

WAIT_SECONDS = 1
"""How long ranks collect step metrics before they add them up, which costs a message."""


@dataclass
class _QueuedStep:
    """The values of one step, of which some may still be tensors on a GPU."""

    step: int
    time: float = 0.0
    seconds: float | None = None
    """How long the step took. None for values that were logged between steps."""
    samples: int = 0
    weight: Scalar | None = None
    terms: list[Term] = field(default_factory=list)
    rank_terms: list[Term] = field(default_factory=list)
    """Those of this rank's share alone, which are yet to be summed over the ranks."""
    measured: dict[str, Scalar] = field(default_factory=dict)
    """The learning rate and the gradient's norm."""
    logged: dict[str, Scalar] = field(default_factory=dict)
    """What the user gave `log_step`."""
    ends_epoch: int | None = None

    def scalars(self) -> Iterable[Any]:
        yield from (self.weight, *self.measured.values(), *self.logged.values())
        for _, total, weight in self.terms:
            yield from (total, weight)

    def as_row(self, tensor_values: dict[int, float], memory: dict[str, float]) -> dict[str, float]:
        """The step's metrics by name. `tensor_values` has the value of each tensor, by its id."""

        def value(scalar: Any) -> float:
            return float(tensor_values.get(id(scalar), scalar))

        meter = Meter()
        meter.include((str(key), value(total), value(weight)) for key, total, weight in self.terms)
        totals = meter.totals().items()
        row = {key: _rounded(total / weight) for key, (total, weight) in totals if weight}
        measured = {key: _rounded(value(scalar)) for key, scalar in self.measured.items()}
        if self.seconds:
            measured["samples_per_second"] = _rounded(self.samples / self.seconds, 5)
            if self.weight is not None:
                measured["weight_per_second"] = _rounded(value(self.weight) / self.seconds, 5)
            measured |= memory
        row |= {key: number for key, number in measured.items() if key not in row}
        return row | {key: value(scalar) for key, scalar in self.logged.items()}


def _snapshot(value: Any) -> Scalar:
    """A copy that a later change in place doesn't reach. A value on a GPU stays there."""
    if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_complex():
        return value.detach().reshape(()).clone()
    return as_number(value)


def _rounded(number: float, digits: int = 9) -> float:
    """Round to so many digits. Nine hold any float32, and parse much faster than seventeen."""
    return float(f"{number:.{digits}g}")


def _read_tensors(scalars: Iterable[Any]) -> dict[int, float]:
    """The values of the tensors among these, by their ids. Only the calling thread waits."""
    groups = defaultdict(list)
    for scalar in scalars:
        if isinstance(scalar, torch.Tensor):
            groups[scalar.device, scalar.dtype].append(scalar)
    values: dict[int, float] = {}
    for (device, _), tensors in groups.items():
        stacked = torch.stack([local_shard(tensor).reshape(()) for tensor in tensors])
        copied = stacked.to("cpu", non_blocking=device.type == "cuda")
        if device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.current_stream(device))
            done.synchronize()
        values.update(zip(map(id, tensors), map(float, copied.tolist()), strict=True))
    return values


class StepLog:
    """Queues step metrics for rank 0's recorder. Other ranks add to them in `sum_over_ranks`."""

    def __init__(self, run: Run, device: torch.device, group: ControlGroup) -> None:
        self._run = run
        self._device = device
        self._group = group
        self._recorder = run.recorder if run.recorder and run.recorder.takes_steps else None
        has_stream = self._recorder and device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if has_stream else None
        self._current: _QueuedStep | None = None
        self._waiting: list[_QueuedStep] = []
        """Steps whose metrics lack those of the other ranks, and what came after them."""
        self._waiting_since = 0.0
        self._ready: deque[_QueuedStep] = deque()
        """Steps that the recorder's thread may write."""
        self._step_began = time.perf_counter()
        self._has_begun = False

    def begin(
        self, step: int, loaded: Mapping[str, Any] | None = None, is_own: bool = True
    ) -> None:
        """Start recording after `step`. Nothing is written before this.

        `loaded` describes the checkpoint that was restored. Unless that `is_own`, the steps of the
        XP that it belongs to are copied.
        """
        # A loop of the user's counts its own steps, so the first that it logs will tell.
        is_step_unknown = loaded and is_own and not step
        if self._recorder is None or self._has_begun or is_step_unknown:
            return
        self._has_begun = True
        self._recorder.begin(step if is_own else -1)
        if loaded and step and not is_own:
            checkpoint = Path(loaded["checkpoint"])
            number = checkpoint.name.partition("-")[0]  # 000 if it came from the remote mirror.
            last_attempt = int(number) if number.isdecimal() else 0
            parent = checkpoint.parent.parent
            self._recorder.inherit(parent, last_attempt or math.inf, step, self._run.progressed)
        self._recorder.collectors.append(self._write_ready)

    def current_step(self, default: int) -> int:
        """The step that is being taken, if one is."""
        return self._current.step if self._current else default

    def start_clock(self) -> None:
        """Time the next step from here, and not from the end of the last one."""
        self._step_began = time.perf_counter()

    def start_step(self, step: int, samples: int) -> None:
        self.begin(step - 1)
        self._current = _QueuedStep(step, samples=samples)

    def note_update(
        self, name: str, optimizer: Optimizer, terms: list[list[Term]], result: UpdateResult | None
    ) -> None:
        """Add an update to the step. `terms` are what this rank's meter took from each batch.

        Any of these may be the user's own: a meter that returns nothing, a strategy with no
        `result`, or an optimizer whose rate isn't a number.
        """
        current = self._current
        if current is None:
            return
        prefix = "" if name == "loss" else f"{name}_"
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            current.measured[f"{prefix}lr"] = _snapshot(optimizer.param_groups[0]["lr"])
        if result:
            current.weight = result.weight
            current.terms.append((name, result.loss, result.weight))
            if result.grad_norm is not None:
                current.measured[f"{prefix}grad_norm"] = result.grad_norm
        target = current.rank_terms if self._group.size > 1 else current.terms
        for of_batch in terms:
            if isinstance(of_batch, list):
                target += of_batch[1:] if result else of_batch  # The first is the loss.

    def end_step(self) -> None:
        ended, self._current = self._current, None
        if ended is None:
            return
        ended.time, ended.seconds = time.time(), time.perf_counter() - self._step_began
        self._step_began += ended.seconds
        if self._recorder:
            self._recorder.last_step = ended.step
        self._enqueue(ended)

    def end_epoch(self, epoch: int, step: int) -> None:
        if self._has_begun and step:
            self._enqueue(_QueuedStep(step, ends_epoch=epoch))

    def log(self, metrics: Mapping[str, Any], step: int | None, global_step: int) -> None:
        """Carry out `Solver.log_step`."""
        if not (self._recorder and self._recorder.is_open):
            return
        logged = flat_metrics(metrics, _snapshot)
        if step is None and self._current:
            self._current.logged |= logged
            return
        if step is not None:
            step = checked_step(step, "step")
        if step:  # Step 0 doesn't tell where the run resumed: a constructor may log it.
            self.begin(step - 1)
        if not self._has_begun and self._ready:  # Nothing empties the queue yet.
            logged = self._ready.pop().logged | logged
        self._enqueue(
            _QueuedStep(global_step if step is None else step, time.time(), logged=logged)
        )

    def _enqueue(self, queued: _QueuedStep) -> None:
        if queued.rank_terms or self._waiting:
            if not self._waiting:
                self._waiting_since = time.monotonic()
            self._waiting.append(queued)
        elif self._recorder:
            self._ready.append(queued)

    def has_waited(self) -> bool:
        """Whether it is time for `sum_over_ranks`."""
        return bool(self._waiting) and time.monotonic() - self._waiting_since > WAIT_SECONDS

    def sum_over_ranks(self) -> None:
        """Add up the metrics of the waiting steps over the ranks, which all call this together."""
        if self._group.size == 1:
            return
        terms = [(queued.step, *term) for queued in self._waiting for term in queued.rank_terms]
        values = _read_tensors(itertools.chain(*terms))
        plain_terms: list[Any] = [[values.get(id(item), item) for item in term] for term in terms]
        steps = {queued.step: queued for queued in self._waiting if queued.seconds is not None}
        for step, name, total, weight in itertools.chain(*self._group.gather(plain_terms)):
            if step not in steps:  # Only other ranks had metrics for it.
                steps[step] = _QueuedStep(step, time.time())
                self._waiting.append(steps[step])
            steps[step].terms.append((name, total, weight))
        self.release()

    def release(self) -> None:
        """Have the waiting steps written as they are."""
        waiting, self._waiting = self._waiting, []
        if self._recorder:
            self._ready.extend(waiting)

    def _memory_gb(self) -> dict[str, float]:
        used = {"host_memory_gb": psutil.Process().memory_info().rss}
        if self._device.type == "cuda":
            used["gpu_memory_gb"] = torch.cuda.max_memory_allocated(self._device)
        return {name: round(size / 1e9, 4) for name, size in used.items()}

    def _write_ready(self) -> None:
        """Read the queued values and write them. The recorder's thread calls this."""
        assert self._recorder
        steps = [self._ready.popleft() for _ in range(len(self._ready))]
        if not steps:
            return
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            values = _read_tensors(scalar for queued in steps for scalar in queued.scalars())
        memory = self._memory_gb()
        rows = [queued.as_row(values, memory) for queued in steps]
        with self._recorder.writing() as writer:
            if writer is None:
                return
            for queued, row in zip(steps, rows, strict=True):
                if queued.ends_epoch:
                    writer.end_epoch(queued.ends_epoch, queued.step)
                elif row:
                    writer.write(queued.step, row, queued.time)
