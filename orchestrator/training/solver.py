"""The base class of users' training code."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import flashy
import torch
from omegaconf import DictConfig
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import default_collate

from ..config.settings import load_settings
from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..experiment.xp import XP
from ..worker.context import Run, current_run
from ..worker.dora_xp import dora_xp
from . import checks, optimizers, overview, passes, stages, strategies
from .attention import attention_backend, check_attention_backend
from .checkpoint import origin
from .checkpoint.reader import StoredCheckpoint
from .checkpoint.state import SolverState
from .data import Feeds, Splits, build_splits
from .gathering import gather_rows
from .hooks import Hook
from .layers import Layers
from .media_log import MediaLog
from .metrics import Formatter, Meter, Step, means_over_ranks
from .modes import defaults
from .parallel import building
from .parallel.declaration import Parallelism
from .plugins import Plugin, Plugins
from .progress import Progress
from .randomness import seed_all
from .runtime import parse_device, set_up
from .step_log import StepLog
from .trainer import Trainer, UnknownLength
from .updates import Updates
from .weights import BestState, ModelEma


class Solver(flashy.BaseSolver):
    """A training run: you write the model, the datasets and one step, and orch does the rest.

    Override `build_model`, `build_datasets` and `step`. The loop, DDP or FSDP, mixed precision,
    metrics and checkpoints follow from the config. The other `build_` methods, the stages (`valid`,
    `evaluate`, `generate`) and `update` have defaults that you can replace.

    Args:
        cfg: The XP's config. A subclass's constructor passes it on first.

    Attributes:
        model: What `build_model` returned, on `device`. It is never a wrapper.
        device, dtype: Where this rank computes, and the precision of autocast.
        rank, world_size: This process's index among the run's, and their number.
        history: A `{stage: {metric: value}}` for each finished epoch.
    """

    find_unused_parameters = False
    """Set it if some parameters get no gradient in some steps, which DDP must be told."""
    needed_splits: set[str] | None = None
    """If it is set, `build_datasets` may leave the other splits out."""

    def __init__(self, cfg: DictConfig) -> None:
        # The prefix orch_ keeps a subclass's own attributes from replacing these.
        self.cfg = cfg
        self.settings = settings = load_settings(cfg)
        self._run = current_run() or Run(XP(Path("outputs/xps/unsaved").resolve()), Path.cwd())
        self.runtime = set_up(settings, self._run)
        self.device, self.dtype = self.runtime.device, self.runtime.dtype
        group = self.runtime.control_group
        self.rank, self.world_size = group.rank, group.size
        self.progress = Progress()
        self.meter = Meter()
        self.state = SolverState(self)
        self._trainer: Trainer | None = None
        self.orch_step_log = StepLog(self._run, self.device, group)
        self.orch_feeds = Feeds(self, self._run.progressed)
        self._start_flashy()
        check_attention_backend(settings.efficient_attention_backend, self.device, self.dtype)

        seed_all(settings.seed, self.device)
        self.orch_plugins = Plugins(self.own_plugins(), settings.plugins, self.is_training_run)
        self.model, self._orch_mesh_strategy = building.build(self)
        self.strategy = self.build_strategy()
        self.orch_layers = Layers(self.model)
        if settings.compile and not self._orch_mesh_strategy:
            self.model.compile()
        self.optimizer = self.build_optimizer()
        self._register_built("progress", "model", "orch_layers", "optimizer")
        self.scheduler = self.build_scheduler()
        if isinstance(self.scheduler, ReduceLROnPlateau):
            optimizers.follow_direction(self.scheduler, settings.best.direction)
        self.scaler = self.strategy.scaler
        self.best_state = BestState(settings.best)
        self.ema = self._build_ema()
        self._register_built("scheduler", "scaler", "ema", "best_state")
        if self.orch_plugins.stateful:
            self.register_stateful("orch_plugins")
        self._built = {name: getattr(self, name) for name in checks.BUILT}

    def _start_flashy(self) -> None:
        """Run flashy's constructor. It makes folders, so a read-only solver gets a scratch XP."""
        run = self._run
        if run.attempt is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="orch-")
            run = Run(XP(Path(self._scratch.name, "xps", run.xp.sig)), run.root)
        with dora_xp(run, self.cfg).enter(stack=True):
            super().__init__()
        loggers = self.result_logger._experiment_loggers
        folder = str(loggers["local"].save_dir)
        loggers["local"] = MediaLog(folder, self._run, self.orch_step_log, self.progress)

    def _register_built(self, *names: str) -> None:
        self.register_stateful(*(name for name in names if getattr(self, name) is not None))

    def _build_ema(self) -> ModelEma | None:
        ema = self.settings.optim.ema
        if not ema.use:
            return None
        if ema.device in ("auto", "cuda") or self._run.attempt is None:
            return ModelEma(self.model, ema.decay, self.device)
        return ModelEma(self.model, ema.decay, parse_device(ema.device, "optim.ema.device"))

    # What a solver must write.

    def build_model(self) -> nn.Module:
        """Return the model. It holds all that is trained, and orch moves it to the device."""
        raise UsageError(
            f"{type(self).__name__} has no build_model(). Add one that returns a torch.nn.Module."
        )

    def build_datasets(self) -> Mapping[str, Any]:
        """Return a dataset or a DataLoader for "train", and maybe for "valid" and "test"."""
        raise UsageError(
            f"{type(self).__name__} has no build_datasets(). Add one that returns "
            "{'train': dataset}."
        )

    def step(self, batch: Any) -> Step | torch.Tensor:
        """Compute one batch's loss, in training and validation. `self.model.training` tells which.

        Args:
            batch: What `collate` made of this rank's samples, on the device.

        Returns:
            The mean loss, or a `Step` that also has its weight and other metrics.
        """
        raise UsageError(
            f"{type(self).__name__} has no step(batch). Add one that returns the mean loss."
        )

    # What a solver may replace.

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Make a batch of a list of samples. It may run in a loader worker."""
        return default_collate(samples)

    def build_optimizer(self) -> torch.optim.Optimizer | None:
        """Return the optimizer, by default that of `optim`. With None, override `update` too."""
        return optimizers.build_optimizer(self.model.parameters(), self.settings.optim, self.device)

    def build_scheduler(self) -> Any:
        """Return a scheduler, which is stepped after each update, or None."""
        if self.optimizer is None:
            return None
        schedule = self.settings.schedule
        return optimizers.Scheduler(self.optimizer, schedule, lambda: self.total_steps)

    def build_hooks(self) -> Iterable[Hook]:
        """Return the hooks to call during training, in their order."""
        return []

    def own_plugins(self) -> Iterable[Plugin]:
        """Return plugins that this solver always uses. They come before those of the config."""
        return []

    def declare_parallelism(self) -> Parallelism | None:
        """Return how the model splits, which `parallel.tp`, `pp`, `cp` and `ep` need to know."""
        return None

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """Load `weights`, a part of the skeleton of the checkpoint `stored`, into the model."""
        self.state.assign_weights(stored, weights)

    def build_strategy(self) -> strategies.Strategy:
        """Return what runs the backward pass and the update: on one process, with DDP or FSDP."""
        if self._orch_mesh_strategy:
            return self._orch_mesh_strategy
        if self.world_size == 1:
            return strategies.Strategy(self.model, self.runtime)
        if self.settings.fsdp.use:
            return strategies.FsdpStrategy(self.model, self.runtime, self.fsdp_blocks())
        if self.overrides("update"):
            return strategies.ReplicatedStrategy(self.model, self.runtime)
        return strategies.DdpStrategy(self.model, self.runtime, self.find_unused_parameters)

    def fsdp_blocks(self) -> Iterable[nn.Module]:
        """Return the modules that FSDP gathers one at a time. The rest is gathered for the step."""
        return strategies.repeated_blocks(self.model)

    def update(self, batches: Sequence[Any]) -> None:
        """Take one training step. With several optimizers, call `optimize` here for each.

        Args:
            batches: This rank's micro-batches, one for each step of gradient accumulation.
        """
        assert self.optimizer is not None, "A solver without an optimizer must override update()"
        self.optimize(self.optimizer, self.step, batches)

    def valid(self) -> dict[str, Any]:
        """Return the metrics that choose the best state. It runs on every rank, in eval mode."""
        return self.measure("valid")

    def evaluate(self) -> dict[str, Any]:
        """Return the metrics of the best state, by default on the test or the validation split."""
        return self.measure(self.datasets.default_for("evaluate") or "valid")

    def generate(self) -> dict[str, Any] | None:
        """Produce samples with the best state, say for `log_text`. It runs on every rank."""
        return None

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """Predict for `orch predict`: on one process, with the chosen weights and no gradients.

        Args:
            inputs: Texts, records of a data file, or Paths.

        Returns:
            An output for each input, of types that JSON can hold.
        """
        return defaults.predict_numbers(self, inputs)

    def export_to(self, folder: Path, adapter: bool = False) -> None:
        """Write the model for `orch export`, by default as safetensors.

        Args:
            folder: An empty folder. orch adds config.yaml and export.json.
            adapter: Whether to write only the LoRA adapter.
        """
        defaults.write_safetensors(self, folder, adapter)

    def export_program(self) -> "torch.export.ExportedProgram":
        """Return the program for the pt2 format, by default the model as `step` calls it."""
        return defaults.capture_program(self)

    # What a solver can use.

    @cached_property
    def datasets(self) -> Splits:
        """The datasets by split. They are built on first use, so a model opens without its data."""
        return build_splits(self)

    @property
    def folder(self) -> Path:
        """The XP's folder."""
        return self._run.xp.folder

    @property
    def epoch(self) -> int:
        """The current epoch, from 1. The stages after an early end belong to the last epoch."""
        return len(self.history) + (0 if self._trainer and self._trainer.is_ending_early else 1)

    @property
    def global_step(self) -> int:
        """How many updates have been made."""
        return self.progress.step

    @cached_property
    def updates_per_epoch(self) -> int:
        """`optim.updates_per_epoch`, or else the number of batches in the train split."""
        if configured := self.settings.optim.updates_per_epoch:
            return configured
        if self.progress.updates_per_epoch and not self.is_training_run:
            return self.progress.updates_per_epoch  # A model must open where its data isn't.
        if steps := self.orch_feeds.get(TRAIN, trains=True).expected_steps():
            return steps
        raise UnknownLength(
            "The schedule needs the run's length, and only reading the train data tells how long a "
            "pass is. Set optim.updates_per_epoch, or use a schedule without an end, such as "
            "schedule.name=constant."
        )

    @property
    def total_steps(self) -> int:
        """How many updates the whole run has."""
        return self.updates_per_epoch * self.settings.optim.epochs

    def data_path(self, path: str | os.PathLike[str]) -> Path:
        """Where `path`, from the project's root, is on this machine by the cluster's profile."""
        return self._run.data_path(path)

    def optimize(
        self,
        optimizer: torch.optim.Optimizer,
        step: Callable[[Any], Any],
        batches: Sequence[Any],
        name: str = "loss",
    ) -> None:
        """Make one update, with accumulation, mixed precision, clipping and the mean over ranks.

        Args:
            optimizer: The optimizer whose parameters are updated.
            step: A function from a batch to its loss, like `self.step`.
            batches: The micro-batches that `update` was given.
            name: The name of this loss in the metrics.
        """
        self.orch_updates.optimize(optimizer, step, batches, name)

    def log_step(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers for one step, without waiting for a GPU.

        Args:
            metrics: Numbers or scalar tensors, by name.
            step: By default the step that is being taken, or else the last one.
        """
        self.orch_step_log.log(metrics, step, self.global_step)

    def batches(self, split: str) -> Iterator[Any]:
        """Yield this rank's batches of one pass over `split`, on the device. No sample repeats."""
        return passes.batches_without_fillers(self, split, self._run)

    def average(self, metrics: Mapping[str, Any], weight: float) -> dict[str, float]:
        """The mean of each metric over the ranks, which all call this together.

        Args:
            metrics: This rank's own means.
            weight: How many samples or tokens they are over.
        """
        totals = {key: [float(mean) * weight, weight] for key, mean in metrics.items() if weight}
        return means_over_ranks(totals, self.runtime.control_group)

    def gather(self, batches: Any) -> Any:
        """The rows of all ranks, on the CPU. All ranks call it together, and all get the result.

        Args:
            batches: A tensor or an array, a list with one for each batch, or a list of any rows.
        """
        return gather_rows(batches, self.runtime.control_group)

    def measure(self, split: str) -> dict[str, Any]:
        """The loss and metrics of `step` over `split` and all ranks, with the current weights."""
        # A stop may cut a stage short, which then runs again. A hook's work would be lost.
        trainer = self._trainer if self._current_stage not in (None, TRAIN) else None
        check_in = trainer.check_in if trainer else lambda: None
        return stages.measure(self, split, self._run, check_in, self._current_stage == TRAIN)

    def stop(self) -> None:
        """End the run as completed, after this step and the final stages. Any rank may call it."""
        self.trainer.request_finish()

    def show(self) -> None:
        """Print the model and its size."""
        overview.print_model(self.model)

    # flashy's verbs.

    def run(self) -> None:
        """Train, or do what `show` or `execute_only` asks. Override it for a loop of your own."""
        if self.settings.show:
            return self.show()
        if self._run.attempt is None:
            raise UsageError(
                "This solver was opened for reading and can't train. Use `orch run`, or "
                "orchestrator.run()."
            )
        overview.log_rank(self)
        if self.settings.execute_only:
            stages.execute_only(self, self.settings.execute_only, self._run, base=Solver)
        else:
            with attention_backend(self.settings.efficient_attention_backend):
                self.trainer.fit()
        self.runtime.close()

    def train(self) -> dict[str, Any]:
        """Take the rest of this epoch's steps, and return their mean metrics."""
        return self.trainer.train_epoch()

    def run_stage(
        self, stage_name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call `method` and keep its metrics, unless an earlier attempt did so in this epoch."""
        if stage_name in self.progress.restored:
            self.progress.restored.remove(stage_name)
            if stage_name in self.progress.pending:
                return self.progress.pending[stage_name]
        return super().run_stage(stage_name, method, *args, **kwargs)

    def restore(self) -> bool:
        """Load the newest checkpoint, or else the parent's. Returns whether there was one."""
        if self._run.attempt:
            return self.trainer.restore()
        return bool(origin.resume(self._run, self.state, self.runtime.control_group))

    def commit(self, save_checkpoint: bool = True) -> None:
        """End the epoch: add it to the history, and start a checkpoint if `save_checkpoint`."""
        self.trainer.commit(save_checkpoint)

    def register_stateful(self, *args: str, write_only: bool = False) -> None:
        """Have attributes saved in checkpoints and restored. Call it in `__init__`.

        Args:
            *args: Their names. They hold modules, optimizers, random generators or plain values.
            write_only: Save them, but never restore them.
        """
        super().register_stateful(*args, write_only=write_only)
        self.state.note_initial_settings()

    def get_formatter(self, stage_name: str) -> flashy.Formatter:
        """Return what formats a stage's metrics for the log."""
        return Formatter(default_format=".4g")

    def log_progress(
        self, stage_name: str, iterable: Iterable[Any], total: int | None = None, updates: int = 5
    ) -> Any:
        """flashy's progress bar over `iterable`, whose items also count for the watchdog."""
        total = len(iterable) if total is None else total  # type: ignore[arg-type]

        def watched() -> Iterator[Any]:
            for item in iterable:
                self._run.progressed()
                yield item

        return super().log_progress(stage_name, watched(), total, updates)

    @property
    def _pending_metrics(self) -> dict[str, Any]:
        """flashy's metrics of this epoch, kept where a checkpoint holds them."""
        return self.progress.pending

    @_pending_metrics.setter
    def _pending_metrics(self, metrics: dict[str, Any]) -> None:
        self.progress.pending = metrics

    # What the loop asks of a solver. Its parts are made once a subclass's constructor is done.

    @property
    def trainer(self) -> Trainer:
        if not self.is_training_run:
            raise UsageError(
                "This solver was opened for reading, so it can't train or write a checkpoint."
            )
        if self._trainer is None:
            hooks = [*self.build_hooks(), *self.orch_plugins.all]
            checks.check_before_training(self, self._built, hooks)
            self._trainer = Trainer(self, self._run, hooks)
        return self._trainer

    @cached_property
    def orch_updates(self) -> Updates:
        return Updates(self)

    @property
    def is_training_run(self) -> bool:
        """Whether this solver trains, as opposed to a notebook's or that of `orch eval`."""
        return self._run.attempt is not None and self._run.attempt.spec.kind == TRAIN

    def overrides(self, method: str) -> bool:
        """Whether a subclass or this instance has replaced the method."""
        in_subclass = getattr(type(self), method) is not getattr(Solver, method)
        return in_subclass or callable(vars(self).get(method))

    def has_stage(self, stage: str) -> bool:
        """Whether the stage has anything to do."""
        if self.overrides(stage):
            return True
        return stage != "generate" and self.datasets.default_for(stage) is not None

    def without_training(self, stage: str) -> Callable[[], Any]:
        """The stage's method, wrapped to run in eval mode and without gradients."""
        return partial(stages.run_without_training, self, stage)
