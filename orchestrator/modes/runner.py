"""Building a solver with the weights that a task asks for, and handing it to its mode."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from ..config.settings import load_settings
from ..errors import OrchError, UsageError
from ..experiment.attempt import EVAL, PREDICT, Attempt
from ..experiment.config import Config, from_yaml
from ..experiment.entries import Entry
from ..experiment.evaluations import record_evaluation
from ..experiment.task import PREDICTIONS, RESULT, Done, Task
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
from ..worker.loading import load_object, runtime_config
from ..worker.runners import EntryRunner
from ..worker.stop_callbacks import StopCallbacks
from . import inputs, outputs
from .evaluation import DataWatch, evaluate
from .exporting import write_folder, write_program
from .prediction import predict
from .subject import no_such_weights

logger = logging.getLogger(__name__)


def _load(solver: Solver, task: Task, stored: StoredCheckpoint) -> Done:
    saved = stored.skeleton
    found = {
        "best": saved["best_state"]["weights"],
        "ema": saved["ema"]["weights"] if "ema" in saved else None,
        "last": {
            key: value
            for key, value in saved["model"].items()
            if isinstance(value, Slot | torch.Tensor)
        },
    }
    if (weights := found[task.weights]) is None:
        raise no_such_weights(
            str(stored.path), task.weights, [name for name in found if found[name] is not None]
        )
    solver.state.load(stored, solver.state.only_for_training())
    if task.weights != "last":
        solver.state.assign_weights(stored, weights)
        if solver.ema:
            solver.ema.reset()
    solver.progress.pending, solver.progress.restored = {}, set()
    best_epoch = saved["best_state"]["epoch"] if task.weights == "best" else None
    return Done(
        task.weights,
        str(stored.path),
        stored.manifest.step,
        best_epoch,
        overrides=task.overrides,
        code=task.code,
    )


def _open(task: Task, cfg: DictConfig, run: Run) -> tuple[Solver, Done]:
    is_configured = task.solver == OmegaConf.select(
        cfg, "solver._target_", throw_on_resolution_failure=False
    )
    solver = (load_object if is_configured else load_solver_class)(
        task.solver, "The checkpoint's solver"
    )(cfg)
    if not isinstance(solver, Solver):
        raise UsageError(
            f"{task.solver} is not a subclass of orchestrator.Solver, which `orch {task.mode}` needs."
        )
    run.stops_itself = False  # There is nothing to save, so a signal can end it anywhere.
    if run.attempt:
        logger.info(
            "XP %s, rank %d of %d, on %s in %s",
            run.xp.sig,
            solver.rank,
            solver.world_size,
            solver.device,
            solver.dtype,
        )
    done = read_newest(
        Path(task.source), solver.runtime.control_group, lambda stored: _load(solver, task, stored)
    )
    if done is None:
        raise OrchError(
            f"{task.source} has no checkpoint any more. Give the XP's signature to use its newest."
        )
    solver.model.eval()
    why = f"{task.mode} took the {done.weights} weights of"
    run.report["loaded"] = {
        "why": why,
        "checkpoint": done.checkpoint,
        "step": done.step,
        "epoch": len(solver.history),
    }
    (logger.info if run.attempt else say)(f"Using the {done.weights_text}, from {done.checkpoint}.")
    run.progressed()
    return solver, done


@contextmanager
def _writing(run: Run, task: Task, path: Path, is_folder: bool = False) -> Iterator[Path]:
    attempt = run.attempt
    tag = attempt.spec.token if attempt else os.urandom(6).hex()
    draft = outputs.draft_of(path, f"{tag}-{attempt.number if attempt else 1}")
    if attempt:
        for number in range(
            1, attempt.number
        ):  # An earlier start of this job may have been killed.
            outputs.remove(outputs.draft_of(path, f"{tag}-{number}"))
        run.stop_callbacks = StopCallbacks([lambda: outputs.remove(draft)], attempt, 0)
    with outputs.appearing(path, draft, is_folder, task.force):
        sources = [task.source, *(inputs.files_of(task.files) if task.files else ())]
        audience_for(path.parent, sources).limit_for_good(draft)
        yield draft
        if attempt:
            require_claim(attempt)


def _predict_to_file(
    solver: Solver, run: Run, task: Task, values: Iterable[Any], path: Path
) -> int:
    with _writing(run, task, path) as draft, open(draft, "w", encoding="utf-8") as file:
        return predict(solver, run, task, values, file.writelines)


def _export(solver: Solver, run: Run, task: Task, config: Config, done: Done) -> None:
    assert task.output
    run.hang_seconds = None  # Nothing tells of its progress.
    with _writing(run, task, Path(task.output), task.writes_folder) as draft:
        if task.writes_folder:
            write_folder(solver, draft, task, config, done)
        else:
            write_program(solver, draft)
    done.output = task.output


def _carry_out(attempt: Attempt, run: Run, cfg: DictConfig) -> None:
    task = Task.of(attempt)
    watch = DataWatch(cfg, task.data) if task.mode == EVAL and task.files else None
    solver, done = _open(task, cfg, run)
    if task.mode == EVAL:
        done.name, done.data, done.metrics = task.name, task.files, evaluate(solver, watch)
        done.split = (
            " and ".join(sorted(solver.datasets.used)) if "datasets" in vars(solver) else None
        )
    elif task.mode == PREDICT:
        done.output = task.output or str(attempt.folder / PREDICTIONS)
        values = inputs.read_files(inputs.files_of(task.files)) if task.files else task.values
        done.count = _predict_to_file(solver, run, task, values, Path(done.output))
    else:
        _export(solver, run, task, from_yaml(attempt.spec.config), done)
    if solver.rank == 0:
        require_claim(attempt)
        done.attempt = attempt.folder.name
        records.write(attempt.folder / RESULT, done)
        if task.mode == EVAL:
            record_evaluation(run.xp, done)
    solver.runtime.close()


def _carry_out_attempt(cfg: DictConfig) -> None:
    run = current_run()
    assert run and run.attempt
    _carry_out(run.attempt, run, cfg)


class TaskRunner(EntryRunner):
    """Carries out the task of an attempt of `orch eval`, `predict` or `export`."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        return cls(_carry_out_attempt)

    @staticmethod
    def run_here(
        run: Run,
        task: Task,
        config: Config,
        values: Iterable[Any] = (),
        take: Callable[[list[str]], None] = sys.stdout.writelines,
    ) -> Done:
        """Predict or export without an attempt. `take` gets each batch's lines, unless the task has an output file."""
        cfg = runtime_config(config, run)
        device = resolve_device(load_settings(cfg).device)
        with (
            chdir(run.root),
            entered(run),
            dora_xp(run, cfg).enter(stack=True),
            preserved_rng(device),
        ):
            solver, done = _open(task, cfg, run)
            if task.mode != PREDICT:
                _export(solver, run, task, config, done)
            elif task.output:
                done.output, done.count = (
                    task.output,
                    _predict_to_file(solver, run, task, values, Path(task.output)),
                )
            else:
                done.count = predict(solver, run, task, values, take)
        return done
