"""The hooks in Lightning, under both of its names: its ranks, its signals and its metrics."""

import os
import re
import sys
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from ...errors import UsageError
from ...text import count, say
from ...worker import patches
from ...worker.process_rank import launched_ranks
from .lightning_fit import Fit
from .metric_log import TEST, TRAIN, VALID, by_stage
from .training import command_nodes, record_separate_evaluation, running_attempt

_OLDEST = (2, 2)
_RANK_ADVICE = (
    "Leave devices and num_nodes out, or make their product the job's ranks: slurm.gpus=N gives N "
    "ranks, and so does slurm.gpus=0 slurm.tasks_per_node=N."
)


def hook_lightning(stack: ExitStack) -> None:
    """Hook `lightning.pytorch` until the stack closes."""
    _Hooks("lightning.pytorch").install(stack)


def hook_pytorch_lightning(stack: ExitStack) -> None:
    """Hook `pytorch_lightning` until the stack closes."""
    _Hooks("pytorch_lightning").install(stack)


def _starts_own_ranks() -> bool:
    """Whether Lightning may start ranks itself, which it does by running the script again."""
    return running_attempt()[1].is_command and launched_ranks() == 1


def _job_shape() -> tuple[int, int]:
    """The job's ranks on each node, and its nodes."""
    if _starts_own_ranks():
        return int(os.environ.get("NPROC_PER_NODE", 1)), command_nodes()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", launched_ranks()))
    return local_ranks, launched_ranks() // local_ranks


def _ranks_of(trainer: Any) -> int:
    return trainer.num_devices * trainer.num_nodes


def _fits_job(trainer: Any) -> bool:
    if _starts_own_ranks():
        return trainer.num_nodes == command_nodes()
    return _ranks_of(trainer) == launched_ranks()


def _mismatch(trainer: Any) -> UsageError:
    if _starts_own_ranks():
        problem = f"{count(command_nodes(), 'node')}. Leave num_nodes out, or set slurm.nodes."
    else:
        problem = f"{count(launched_ranks(), 'rank')}. {_RANK_ADVICE}"
    return UsageError(
        f"Lightning's Trainer has devices={trainer.num_devices} and num_nodes={trainer.num_nodes}, "
        f"but this job has {problem}"
    )


def _without_suffix(trainer: Any, metrics: dict[str, Any], suffix: str) -> dict[str, Any]:
    """Undo the suffix that Lightning gives a metric which is logged by step and by epoch."""
    logged = [result.meta for result in (trainer._results or {}).values()]
    names = {meta.name + suffix: meta.name for meta in logged if meta.forked}
    return {names.get(key, key): value for key, value in metrics.items()}


class _Hooks:
    """Each hook takes the method that it stands in for, and then that method's arguments."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._fit: Fit | None = None

    def _class(self, name: str) -> Any:
        module, _, attribute = name.rpartition(".")
        return getattr(import_module(f"{self._package}.{module}"), attribute)

    def install(self, stack: ExitStack) -> None:
        version = sys.modules[self._package].__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            say(f"warning: orch can't record or resume Lightning {version}. Install 2.2 or later.")
            return
        trainer = self._class("trainer.Trainer")
        connectors = "trainer.connectors"
        accelerators = self._class(f"{connectors}.accelerator_connector._AcceleratorConnector")
        checkpoints = self._class(f"{connectors}.checkpoint_connector._CheckpointConnector")
        loggers = self._class(f"{connectors}.logger_connector._LoggerConnector")
        signals = self._class(f"{connectors}.signal_connector._SignalConnector")
        epoch_loop = self._class("loops.training_epoch_loop._TrainingEpochLoop")
        fetcher = self._class("loops.fetchers._DataFetcher")

        wrap = partial(patches.wrap_method, stack)
        wrap(trainer, "__init__", self._init_trainer)
        wrap(trainer, "fit", self._check_ranks)
        wrap(trainer, "_fit_impl", self._run_fit)
        wrap(accelerators, "_choose_and_init_cluster_environment", self._choose_environment)
        wrap(loggers, "log_metrics", self._log_metrics)
        wrap(trainer, "_run_stage", partial(self._in_fit, Fit.run))
        wrap(checkpoints, "_restore_modules_and_callbacks", partial(self._in_fit, Fit.restore))
        wrap(epoch_loop, "advance", partial(self._in_fit, Fit.advance))
        wrap(epoch_loop, "on_advance_end", partial(self._in_fit, Fit.end_batch))
        wrap(fetcher, "__iter__", self._start_fetching)

        # Lightning would requeue the job itself, and resume from any XP's hpc_ckpt file.
        slurm = self._class("plugins.environments.SLURMEnvironment")
        patches.replace(stack, slurm, "detect", staticmethod(lambda: False))
        patches.replace(stack, signals, "register_signal_handlers", lambda connector: None)

    # Ranks.

    def _init_trainer(self, original: Any, trainer: Any, *args: Any, **options: Any) -> None:
        """Have the Trainer use the job's ranks, unless it is told how many to use."""
        devices, nodes = _job_shape()
        if options.get("devices", "auto") in ("auto", -1, "-1"):
            options["devices"] = devices
        if options["devices"] == devices:
            options.setdefault("num_nodes", nodes)
        original(trainer, *args, **options)
        if _ranks_of(trainer) == 1 and trainer.strategy.launcher is None:
            return
        if not _fits_job(trainer):
            raise _mismatch(trainer)
        if _starts_own_ranks():
            if "RANK" in os.environ:  # With these, Lightning waits for ranks that nobody starts.
                for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
                    os.environ.pop(name, None)
            return
        launcher = trainer.strategy.launcher
        if isinstance(launcher, self._class("strategies.launchers._MultiProcessingLauncher")):
            raise UsageError(
                "Lightning's Trainer has a strategy that spawns or forks its ranks, but this job "
                "has its ranks already. Use strategy='ddp'."
            )

    def _choose_environment(self, original: Any, connector: Any) -> Any:
        """Have Lightning go by torchrun's variables, which orch sets on every back end."""
        slurm, plain, elastic = (
            self._class(f"plugins.environments.{name}Environment")
            for name in ("SLURM", "Lightning", "TorchElastic")
        )
        given = connector._cluster_environment_flag
        if given is not None and type(given) not in (slurm, plain):
            return original(connector)
        environment = elastic() if launched_ranks() > 1 else plain()
        if getattr(connector._strategy_flag, "cluster_environment", None):
            connector._strategy_flag.cluster_environment = environment
        return environment

    def _check_ranks(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Refuse a copy of the training on each rank. To test on one rank alone is fine."""
        if self._fit is None and not _fits_job(trainer):
            raise _mismatch(trainer)
        return original(trainer, *args, **kwargs)

    # Training.

    def _run_fit(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if self._fit or is_tuning or trainer.fast_dev_run:
            return original(trainer, *args, **kwargs)
        self._fit = Fit(trainer)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            self._fit.close()
            self._fit = None

    def _in_fit(self, hook: Any, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a method of `Fit`, if `owner` is the trainer that fits or a part of it."""
        call = partial(original, owner)
        if self._fit and self._fit.trainer is getattr(owner, "trainer", owner):
            return hook(self._fit, call, *args, **kwargs)
        return call(*args, **kwargs)

    def _start_fetching(self, original: Any, fetcher: Any) -> Any:
        if self._fit:
            self._fit.note_fetching(fetcher)
        return original(fetcher)

    def _log_metrics(self, original: Any, connector: Any, metrics: Any, step: Any = None) -> None:
        """Record what `self.log` has collected. Lightning calls this even without a logger."""
        original(connector, metrics, step)
        trainer = connector.trainer
        is_evaluation_batch = step is not None
        if is_evaluation_batch or not trainer.is_global_zero:
            return
        metrics = {key: metrics[key] for key in metrics if key not in ("step", "epoch")}
        is_step = connector._first_loop_iter is not None
        stage = TRAIN if trainer.training else TEST if trainer.testing else VALID
        metrics = _without_suffix(trainer, metrics, "_step" if is_step else "_epoch")
        stages = by_stage(metrics, stage)
        if self._fit is None:
            if trainer.state.fn != "fit":
                record_separate_evaluation(stages)
        elif self._fit.trainer is trainer and self._fit.is_running:
            log = self._fit.training.metrics
            if stage != TRAIN:
                log.add_evaluation(trainer.global_step, stages)
            elif is_step:
                log.add_step(trainer.global_step, stages)
            else:
                log.end_epoch(stages)
