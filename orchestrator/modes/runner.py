"""Carrying out a task: building a solver with the weights asked for, and calling the mode."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from ..config.settings import load_settings
from ..errors import OrchError, UsageError
from ..experiment.attempt import EVAL, EXPORT, PREDICT
from ..experiment.config import Config
from ..experiment.entries import Entry
from ..experiment.evaluations import record_evaluation
from ..experiment.files import PREDICTIONS, RESULT
from ..experiment.task import Task, TaskRecord
from ..secrets.audience import audience_for
from ..text import say
from ..training.checkpoint.layout import Slot
from ..training.checkpoint.reader import StoredCheckpoint, read_newest
from ..training.randomness import preserved_rng
from ..training.runtime import resolve_device
from ..training.solver import Solver
from ..training.solver_class import load_solver_class
from ..util import records
from ..worker.context import Run, current_run, entered
from ..worker.dora_xp import dora_xp
from ..worker.fence import require_claim
from ..worker.loading import load_object, typed_config
from ..worker.runners import EntryRunner
from ..worker.stop_callbacks import StopCallbacks
from . import inputs, outputs
from .evaluation import DataWatch, evaluate
from .exporting import write_folder, write_program
from .prediction import predict
from .subject import no_such_weights

logger = logging.getLogger(__name__)


class TaskRunner(EntryRunner):
    """Carries out the task of `orch eval`, `predict` or `export`."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        return cls(partial(_run_attempt, config))

    @staticmethod
    def run_here(
        run: Run,
        task: Task,
        config: Config,
        values: Iterable[Any],
        write: Callable[[list[str]], None],
    ) -> TaskRecord:
        """Predict or export without an attempt. Lines that go to no file go to `write`."""
        with chdir(run.root), entered(run), ExitStack() as stack:
            cfg = typed_config(stack, config, run)
            stack.enter_context(dora_xp(run, cfg).enter(stack=True))
            stack.enter_context(preserved_rng(resolve_device(load_settings(cfg).device)))
            solver, record = _open_solver(task, cfg, run)
            record.output = task.output
            if task.mode == EXPORT:
                _export(solver, run, task, config, record)
            elif task.output:
                record.count = _predict_to_file(solver, run, task, values, Path(task.output))
            else:
                record.count = predict(solver, run, task, values, write)
        return record


def _run_attempt(config: Config, cfg: DictConfig) -> None:
    """Carry out the running attempt's task, and record the result."""
    run = current_run()
    assert run and run.attempt
    attempt, task = run.attempt, Task.of(run.attempt)
    watch = DataWatch(cfg, task.data) if task.mode == EVAL and task.files else None
    solver, record = _open_solver(task, cfg, run)
    if task.mode == EVAL:
        record.name = task.name
        record.data = task.files
        record.metrics = evaluate(solver, watch)
        if "datasets" in vars(solver):
            record.split = " and ".join(sorted(solver.datasets.used))
    elif task.mode == PREDICT:
        values = inputs.read_files(inputs.files_of(task.files)) if task.files else task.values
        record.output = task.output or str(attempt.folder / PREDICTIONS)
        record.count = _predict_to_file(solver, run, task, values, Path(record.output))
    else:
        record.output = task.output
        _export(solver, run, task, config, record)
    if solver.rank == 0:
        require_claim(attempt)
        record.attempt = attempt.folder.name
        records.write(attempt.folder / RESULT, record)
        if task.mode == EVAL:
            record_evaluation(run.xp, record)
    solver.runtime.close()


def _load_weights(solver: Solver, task: Task, stored: StoredCheckpoint) -> TaskRecord:
    """Give the solver the state of a checkpoint, with the weights that the task asks for."""
    saved = stored.skeleton
    last = {
        key: value
        for key, value in saved["model"].items()
        if isinstance(value, Slot | torch.Tensor)
    }
    ema = saved["ema"]["weights"] if "ema" in saved else None
    choices = {"best": saved["best_state"]["weights"], "ema": ema, "last": last}
    available = {name: weights for name, weights in choices.items() if weights is not None}
    if task.weights not in available:
        raise no_such_weights(str(stored.path), task.weights, list(available))
    solver.state.load(stored, solver.state.only_for_training())
    if task.weights != "last":
        solver.state.assign_weights(stored, available[task.weights])
        if solver.ema:
            solver.ema.reset()
    solver.progress.pending = {}
    solver.progress.restored = set()
    return TaskRecord(
        weights=task.weights,
        checkpoint=str(stored.path),
        step=stored.manifest.step,
        best_epoch=saved["best_state"]["epoch"] if task.weights == "best" else None,
        overrides=task.overrides,
        code=task.code,
    )


def _build_solver(task: Task, cfg: DictConfig) -> Solver:
    configured = OmegaConf.select(cfg, "solver._target_", throw_on_resolution_failure=False)
    # A name that only the checkpoint gives must prove to be a solver's before it is called.
    load = load_object if task.solver == configured else load_solver_class
    solver = load(task.solver, "The checkpoint's solver")(cfg)
    if not isinstance(solver, Solver):
        raise UsageError(
            f"{task.solver} is not a subclass of orchestrator.Solver, "
            f"which `orch {task.mode}` needs."
        )
    return solver


def _open_solver(task: Task, cfg: DictConfig, run: Run) -> tuple[Solver, TaskRecord]:
    """The solver with the task's weights, and a record that says which those are."""
    solver = _build_solver(task, cfg)
    run.stops_itself = False  # There is nothing to save, so a signal can end it anywhere.
    if run.attempt:
        where = f"rank {solver.rank} of {solver.world_size}, on {solver.device} in {solver.dtype}"
        logger.info("XP %s, %s", run.xp.sig, where)
    load = partial(_load_weights, solver, task)
    record = read_newest(Path(task.source), solver.runtime.control_group, load)
    if record is None:
        raise OrchError(
            f"{task.source} has no checkpoint any more. Give the XP's signature to use its newest."
        )
    solver.model.eval()
    run.report["loaded"] = {
        "why": f"{task.mode} took the {record.weights} weights of",
        "checkpoint": record.checkpoint,
        "step": record.step,
        "epoch": len(solver.history),
    }
    report = logger.info if run.attempt else say
    report(f"Using the {record.weights_text}, from {record.checkpoint}.")
    run.progressed()
    return solver, record


@contextmanager
def _writing(run: Run, task: Task, path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` after the block, as private as the task's sources."""
    attempt = run.attempt
    tag, number = (attempt.spec.token, attempt.number) if attempt else (os.urandom(6).hex(), 1)
    draft = outputs.draft_of(path, f"{tag}-{number}")
    for earlier in range(1, number):  # An earlier start of this job may have been killed.
        outputs.remove(outputs.draft_of(path, f"{tag}-{earlier}"))
    if attempt:
        run.stop_callbacks = StopCallbacks([partial(outputs.remove, draft)], attempt, rank=0)
    with outputs.publishing(path, draft, task.writes_folder, task.force):
        sources = [Path(task.source), *inputs.files_of(task.files)]
        audience_for(path.parent, sources).limit_for_good(draft)
        yield draft
        if attempt:
            require_claim(attempt)


def _predict_to_file(
    solver: Solver, run: Run, task: Task, values: Iterable[Any], path: Path
) -> int:
    with _writing(run, task, path) as draft, open(draft, "w", encoding="utf-8") as file:
        return predict(solver, run, task, values, file.writelines)


def _export(solver: Solver, run: Run, task: Task, config: Config, record: TaskRecord) -> None:
    assert task.output
    run.hang_seconds = None  # Nothing tells of its progress.
    with _writing(run, task, Path(task.output)) as draft:
        if task.writes_folder:
            write_folder(solver, draft, task, config, record)
        else:
            write_program(solver, draft)
