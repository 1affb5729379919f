"""What a solver records of each step. The step only queues its values: another thread reads and writes them."""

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
"""How long the step metrics of several ranks are collected before they are added up, which costs a message."""


@dataclass
class _Entry:
    step: int
    time: float = 0.0
    seconds: float | None = None
    """How long the step took. None for values that were logged between steps."""
    samples: int = 0
    weight: Scalar | None = None
    terms: list[Term] = field(default_factory=list)
    own_terms: list[Term] = field(default_factory=list)
    """Of this rank's share alone."""
    measured: dict[str, Scalar] = field(default_factory=dict)
    given: dict[str, Scalar] = field(default_factory=dict)
    ends_epoch: int | None = None

    def scalars(self) -> Iterable[Any]:
        yield from (self.weight, *self.measured.values(), *self.given.values())
        for _, total, weight in self.terms:
            yield from (total, weight)


def _kept(value: Any) -> Scalar:
    """A copy that a later change in place doesn't reach. A value on a GPU stays there."""
    if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_complex():
        return value.detach().reshape(()).clone()
    return as_number(value)


def _rounded(number: float, digits: int = 9) -> float:
    """Nine digits hold any float32, and parse several times as fast as seventeen."""
    return float(f"{number:.{digits}g}")


def _read(tensors: list[torch.Tensor]) -> dict[int, float]:
    """The tensors' values by their ids, with one copy for each device and type. Only the calling thread waits."""
    groups, values = defaultdict(list), dict[int, float]()
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    for (device, _), group in groups.items():
        stacked = torch.stack(
            [
                one if type(one) is torch.Tensor and not one.dim() else local_shard(one).reshape(())
                for one in group
            ]
        )
        copied = stacked.to("cpu", non_blocking=device.type == "cuda")
        if device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.current_stream(device))
            done.synchronize()
        values.update(zip(map(id, group), map(float, copied.tolist()), strict=True))
    return values


class StepLog:
    """Rank 0 writes. The others only keep their part of the `Step`'s metrics until `share` is called."""

    def __init__(self, run: Run, device: torch.device, control_group: ControlGroup) -> None:
        self._run, self._device, self._control_group = run, device, control_group
        self._waiting: list[_Entry] = []
        """Steps whose metrics lack those of the other ranks, and what came after them."""
        self._waiting_since = 0.0
        self._recorder = run.recorder if run.recorder and run.recorder.takes_steps else None
        self._stream = (
            torch.cuda.current_stream(device) if self._recorder and device.type == "cuda" else None
        )
        self._queue: deque[_Entry] = deque()
        self._current: _Entry | None = None
        self._since = time.perf_counter()
        self._has_begun = False

    def begin(
        self, step: int, loaded: Mapping[str, Any] | None = None, is_own: bool = True
    ) -> None:
        """The state is that of `step`, from the checkpoint that `loaded` describes. Nothing is written before this."""
        if self._recorder is None or self._has_begun or (loaded and is_own and not step):
            return  # In the last case a loop of the user's counts the steps, and the first that it logs will tell.
        self._has_begun = True
        self._recorder.begin(step if is_own else -1)
        if loaded and step and not is_own:
            checkpoint = Path(loaded["checkpoint"])
            number = checkpoint.name.partition("-")[0]  # 000 if it came from the remote mirror.
            last_attempt = (number.isdecimal() and int(number)) or math.inf
            self._recorder.inherit(
                checkpoint.parent.parent, last_attempt, step, self._run.progressed
            )
        self._recorder.collectors.append(self._collect)

    def step_or(self, global_step: int) -> int:
        """The step that is being taken, if one is."""
        return self._current.step if self._current else global_step

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def open(self, step: int, samples: int) -> None:
        self.begin(step - 1)
        self._current = _Entry(step, samples=samples)

    def note_update(
        self, name: str, optimizer: Optimizer, parts: list[list[Term]], outcome: UpdateResult | None
    ) -> None:
        """`parts` are what this rank's meter took from each batch.

        Any of these may be the user's own: a meter that returns nothing, a strategy with no `outcome`, or an optimizer
        whose rate isn't a number.
        """
        if (entry := self._current) is None:
            return
        prefix = "" if name == "loss" else f"{name}_"
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            entry.measured[f"{prefix}lr"] = _kept(optimizer.param_groups[0]["lr"])
        if outcome:
            entry.weight = outcome.weight
            entry.terms.append((name, outcome.loss, outcome.weight))
            if outcome.grad_norm is not None:
                entry.measured[f"{prefix}grad_norm"] = outcome.grad_norm
        own = entry.own_terms if self._control_group.size > 1 else entry.terms
        for terms in parts:
            if isinstance(terms, list):
                own += terms[1:] if outcome else terms

    def close(self) -> None:
        if entry := self._current:
            now = time.perf_counter()
            entry.time, entry.seconds, self._since, self._current = (
                time.time(),
                now - self._since,
                now,
                None,
            )
            if self._recorder:
                self._recorder.last_step = entry.step
            self._add(entry)

    def _add(self, entry: _Entry) -> None:
        if entry.own_terms or self._waiting:
            self._waiting_since = self._waiting_since if self._waiting else time.monotonic()
            self._waiting.append(entry)
        elif self._recorder:
            self._queue.append(entry)

    def has_waited(self) -> bool:
        return bool(self._waiting) and time.monotonic() - self._waiting_since > WAIT_SECONDS

    def share(self) -> None:
        """Add up the metrics of the waiting steps over the ranks, which all call this together."""
        if self._control_group.size == 1:
            return
        terms = [(entry.step, *term) for entry in self._waiting for term in entry.own_terms]
        values = _read(
            [value for term in terms for value in term if isinstance(value, torch.Tensor)]
        )
        own: list[Any] = [[values.get(id(value), value) for value in term] for term in terms]
        entries = {entry.step: entry for entry in self._waiting if entry.seconds is not None}
        for step, name, total, weight in itertools.chain(*self._control_group.gather(own)):
            if step not in entries:  # Only other ranks had metrics for it.
                self._waiting.append(entries.setdefault(step, _Entry(step, time.time())))
            entries[step].terms.append((name, total, weight))
        self.release()

    def release(self) -> None:
        """Write the waiting steps as they are."""
        waiting, self._waiting = self._waiting, []
        if self._recorder:
            self._queue.extend(waiting)

    def log(self, metrics: Mapping[str, Any], step: int | None, global_step: int) -> None:
        if not (self._recorder and self._recorder.is_open):
            return
        given = flat_metrics(metrics, _kept)
        if step is None and self._current:
            self._current.given |= given
            return
        # Step 0 doesn't tell where the run resumed: a constructor may log it, before the checkpoint is restored.
        if step is not None and (step := checked_step(step, "step")):
            self.begin(step - 1)
        if (
            not self._has_begun and self._queue
        ):  # Nothing empties the queue yet, so it must not grow.
            given = self._queue.pop().given | given
        self._add(_Entry(global_step if step is None else step, time.time(), given=given))

    def end_epoch(self, epoch: int, step: int) -> None:
        if self._has_begun and step:
            self._add(_Entry(step, ends_epoch=epoch))

    def _memory(self) -> dict[str, float]:
        used = {"host_memory_gb": psutil.Process().memory_info().rss}
        if self._device.type == "cuda":
            used["gpu_memory_gb"] = torch.cuda.max_memory_allocated(self._device)
        return {name: round(size / 1e9, 4) for name, size in used.items()}

    def _collect(self) -> None:
        assert self._recorder
        if not (entries := [self._queue.popleft() for _ in range(len(self._queue))]):
            return
        tensors = [
            value
            for entry in entries
            for value in entry.scalars()
            if isinstance(value, torch.Tensor)
        ]
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            values = _read(tensors)
        memory = self._memory()
        rows = [self._row(entry, values, memory) for entry in entries]
        with self._recorder.writing() as writer:
            if writer is None:
                return
            for entry, row in zip(entries, rows, strict=True):
                if entry.ends_epoch:
                    writer.end_epoch(entry.ends_epoch, entry.step)
                elif row:
                    writer.write(entry.step, row, entry.time)

    def _row(
        self, entry: _Entry, values: dict[int, float], memory: dict[str, float]
    ) -> dict[str, float]:
        def value(scalar: Any) -> float:
            return float(values.get(id(scalar), scalar))

        meter = Meter()
        meter.include((str(key), value(total), value(weight)) for key, total, weight in entry.terms)
        row = {
            key: _rounded(total / weight)
            for key, (total, weight) in meter.totals().items()
            if weight
        }
        measured = {key: _rounded(value(scalar)) for key, scalar in entry.measured.items()}
        if entry.seconds:
            measured["samples_per_second"] = _rounded(entry.samples / entry.seconds, 5)
            if entry.weight is not None:
                measured["weight_per_second"] = _rounded(value(entry.weight) / entry.seconds, 5)
            measured |= memory
        row |= {key: number for key, number in measured.items() if key not in row}
        return row | {key: value(scalar) for key, scalar in entry.given.items()}
