"""The base class of users' training code."""

import logging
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
from . import checks, optimizers, stages, strategies
from .accumulation import concatenate, on_host
from .attention import attention_backend, check_attention_backend
from .checkpoint import origin
from .checkpoint.reader import StoredCheckpoint
from .checkpoint.state import SolverState
from .data import Feeds, Splits, stage_of
from .hooks import Hook
from .layers import Layers
from .media_log import MediaLog
from .metrics import Formatter, Meter, Step, means, merge
from .modes import defaults
from .parallel import building
from .parallel.declaration import Parallelism
from .passes import own_batches
from .plugins import Plugin, Plugins
from .progress import Progress
from .randomness import SeededEntropy, derive, preserved_rng, seed_all
from .runtime import parse_device, set_up
from .step_log import StepLog
from .trainer import Trainer, UnknownLength
from .updates import Updates
from .weights import BestState, ModelEma

logger = logging.getLogger(__name__)


class Solver(flashy.BaseSolver):
    """Write `build_model`, `build_datasets` and `step`. The other methods are there to be overridden or called."""

    find_unused_parameters = False
    """Set it if some parameters get no gradient in some steps, which DDP must be told."""
    needed_splits: set[str] | None = None
    """If set, `build_datasets` may leave the others out."""

    def __init__(self, cfg: DictConfig) -> None:
        self.cfg, self.settings = cfg, load_settings(cfg)
        self._run = current_run() or Run(XP(Path("outputs/xps/unsaved").resolve()), Path.cwd())
        self.runtime = set_up(self.settings, self._run)
        self.device, self.dtype = self.runtime.device, self.runtime.dtype
        self.rank, self.world_size = (
            self.runtime.control_group.rank,
            self.runtime.control_group.size,
        )
        self.progress, self.meter, self.state = Progress(), Meter(), SolverState(self)
        self._trainer: Trainer | None = None
        # These and the strategy's have a prefix, so that no subclass has an attribute of the same name.
        self.orch_step_log = StepLog(self._run, self.device, self.runtime.control_group)
        self.orch_feeds, self.orch_wants_to_finish = Feeds(self, self._run.progressed), False
        self._start_flashy()
        check_attention_backend(self.settings.efficient_attention_backend, self.device, self.dtype)
        seed_all(self.settings.seed, self.device)
        self.orch_plugins = Plugins(self.own_plugins(), self.settings.plugins, self.is_training_run)
        self.model, self._orch_meshed = building.build(self)
        self.strategy, self.orch_layers = self.build_strategy(), Layers(self.model)
        if self.settings.compile and not self._orch_meshed:
            self.model.compile()
        self.optimizer = self.build_optimizer()
        self.register_stateful(
            "progress", "model", "orch_layers", *["optimizer"] * (self.optimizer is not None)
        )
        self.scheduler = self.build_scheduler()
        if isinstance(self.scheduler, ReduceLROnPlateau):
            optimizers.follow_direction(self.scheduler, self.settings.best.direction)
        self.scaler, self.best_state, self.ema = (
            self.strategy.scaler,
            BestState(self.settings.best),
            self._build_ema(),
        )
        self.register_stateful(
            *(
                n
                for n in ("scheduler", "scaler", "ema", "best_state")
                if getattr(self, n) is not None
            )
        )
        self.register_stateful(*["orch_plugins"] * bool(self.orch_plugins.stateful))
        self._built = {name: getattr(self, name) for name in checks.BUILT}

    def _start_flashy(self) -> None:
        """flashy's constructor makes folders. A solver that is only looked at gets a scratch XP for those."""
        run = self._run
        if run.attempt is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="orch-")
            run = Run(XP(Path(self._scratch.name, "xps", run.xp.sig)), run.root)
        with dora_xp(run, self.cfg).enter(stack=True):
            super().__init__()
        loggers = self.result_logger._experiment_loggers
        loggers["local"] = MediaLog(
            str(loggers["local"].save_dir), self._run, self.orch_step_log, self.progress
        )

    def _build_ema(self) -> ModelEma | None:
        ema = self.settings.optim.ema
        if not ema.use:
            return None
        is_with_model = ema.device in ("auto", "cuda") or self._run.attempt is None
        return ModelEma(
            self.model,
            ema.decay,
            self.device if is_with_model else parse_device(ema.device, "optim.ema.device"),
        )

    # What a solver must write.

    def build_model(self) -> nn.Module:
        raise UsageError(
            f"{type(self).__name__} has no build_model(). Add one that returns a torch.nn.Module."
        )

    def build_datasets(self) -> Mapping[str, Any]:
        """A dataset or a DataLoader for "train", and for "valid" (or "val") and "test" if there are any."""
        raise UsageError(
            f"{type(self).__name__} has no build_datasets(). Add one that returns {{'train': dataset}}."
        )

    def step(self, batch: Any) -> Step | torch.Tensor:
        """The mean loss of a batch, or a `Step`, in training and in validation: `self.model.training` tells which."""
        raise UsageError(
            f"{type(self).__name__} has no step(batch). Add one that returns the mean loss."
        )

    # What a solver may replace.

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return default_collate(samples)

    def build_optimizer(self) -> torch.optim.Optimizer | None:
        return optimizers.build_optimizer(self.model.parameters(), self.settings.optim, self.device)

    def build_scheduler(self) -> Any:
        """Anything with `step` and a state, stepped after each update, or None."""
        if self.optimizer is None:
            return None
        return optimizers.Scheduler(
            self.optimizer, self.settings.schedule, lambda: self.total_steps
        )

    def build_hooks(self) -> Iterable[Hook]:
        return []

    def own_plugins(self) -> Iterable[Plugin]:
        """Those that this solver uses whatever the config's `plugins` are. They come first."""
        return []

    def declare_parallelism(self) -> Parallelism | None:
        """How the model splits, which `parallel.tp`, `pp`, `cp` and `ep` need to know."""
        return None

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """Give the model these weights of a checkpoint, which may be another XP's."""
        self.state.assign_weights(stored, weights)

    def build_strategy(self) -> strategies.Strategy:
        if self._orch_meshed:
            return self._orch_meshed
        if self.world_size == 1:
            return strategies.Strategy(self.model, self.runtime)
        if self.settings.fsdp.use:
            return strategies.FsdpStrategy(self.model, self.runtime, self.fsdp_blocks())
        if self.overrides("update"):
            return strategies.ReplicatedStrategy(self.model, self.runtime)
        return strategies.DdpStrategy(self.model, self.runtime, self.find_unused_parameters)

    def fsdp_blocks(self) -> Iterable[nn.Module]:
        """The modules whose weights FSDP gathers one at a time. The rest is gathered for the whole step."""
        return strategies.repeated_blocks(self.model)

    def update(self, batches: Sequence[Any]) -> None:
        """One training step. With several optimizers, override it and call `optimize` for each."""
        assert self.optimizer is not None, "A solver without an optimizer must override update()"
        self.optimize(self.optimizer, self.step, batches)

    def valid(self) -> dict[str, Any]:
        return self.measure("valid")

    def evaluate(self) -> dict[str, Any]:
        return self.measure(self.datasets.default_for("evaluate") or "valid")

    def generate(self) -> dict[str, Any] | None:
        """Produce samples, for instance with `log_text`. Runs on every rank."""
        return None

    # For `orch predict` and `orch export`: one process, the whole model, the chosen weights, no gradients.

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """An output that JSON can hold for each input: a text, a record of a data file, or a Path."""
        return defaults.predict_numbers(self, inputs)

    def export_to(self, folder: Path, adapter: bool = False) -> None:
        """Write the model into this empty folder. orch adds config.yaml and export.json."""
        defaults.write_safetensors(self, folder, adapter)

    def export_program(self) -> "torch.export.ExportedProgram":
        """By default, the model as `step` calls it."""
        return defaults.capture_program(self)

    # What a solver can use.

    @cached_property
    def datasets(self) -> Splits:
        """Built on first use, so that opening a trained model needs no data."""
        with preserved_rng(self.device), SeededEntropy():
            seed_all(derive(self.settings.seed, "supplied datasets"))
            supplied = self.orch_plugins.datasets(self)
            seed_all(derive(self.settings.seed, "datasets"))
            needed = self.needed_splits
            is_enough = (TRAIN in supplied and needed != {"evaluate"}) or (
                needed and needed <= supplied.keys()
            )
            datasets = {} if is_enough else self.build_datasets()
        if not isinstance(datasets, Mapping):
            raise UsageError(
                f"build_datasets() returned a {type(datasets).__name__}. Return {{'train': ..., 'valid': ...}}."
            )
        own = {
            split: dataset for split, dataset in datasets.items() if stage_of(split) not in supplied
        }
        return Splits(
            {split: dataset for split, dataset in (own | supplied).items() if dataset is not None}
        )

    @property
    def folder(self) -> Path:
        return self._run.xp.folder

    @property
    def epoch(self) -> int:
        """Counted from 1. The stages that follow an early end belong to the epoch before them."""
        return len(self.history) + (0 if self._trainer and self._trainer.is_wrapping_up else 1)

    @property
    def global_step(self) -> int:
        """How many updates have been made."""
        return self.progress.step

    @cached_property
    def updates_per_epoch(self) -> int:
        if given := self.settings.optim.updates_per_epoch:
            return given
        if self.progress.updates_per_epoch and not self.is_training_run:
            return self.progress.updates_per_epoch  # A model must open where its data isn't.
        if steps := self.orch_feeds.get(TRAIN, trains=True).expected_steps():
            return steps
        raise UnknownLength(
            "The schedule needs the run's length, and only reading the train data tells how long a pass is. "
            "Set optim.updates_per_epoch, or use a schedule without an end, such as schedule.name=constant."
        )

    @property
    def total_steps(self) -> int:
        return self.updates_per_epoch * self.settings.optim.epochs

    def data_path(self, path: str | os.PathLike[str]) -> Path:
        """A path as it is on this machine: relative to the project, and mapped by the cluster's profile."""
        return self._run.data_path(path)

    def optimize(
        self,
        optimizer: torch.optim.Optimizer,
        step: Callable[[Any], Any],
        batches: Sequence[Any],
        name: str = "loss",
    ) -> None:
        """Update the optimizer's parameters on the loss that `step` gives, which the metrics call `name`."""
        self.orch_updates.optimize(optimizer, step, batches, name)

    def log_step(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add numbers to the step that is being taken, or else to the last one. A GPU is not waited for."""
        self.orch_step_log.log(metrics, step, self.global_step)

    def batches(self, split: str) -> Iterator[Any]:
        """This rank's batches of one pass over a split, on the device. No sample is repeated to fill the last one."""
        is_alone = not self.strategy.orch_runs_together
        for batch, size in own_batches(self, self.orch_feeds.get(split), self._run, is_alone):
            if size != 0:
                yield batch
            elif self.strategy.orch_runs_together:
                raise UsageError(
                    f"The last {split} batch has nothing for rank {self.rank}, and with shards all ranks must "
                    f"run the model together. Use self.measure({split!r}), or change dataset.{split}.batch_size."
                )

    def average(self, metrics: Mapping[str, Any], weight: float) -> dict[str, float]:
        """The mean over ranks of each rank's own means, which count by `weight`. All ranks call it together."""
        totals = (
            {key: [float(value) * weight, weight] for key, value in metrics.items()}
            if weight
            else {}
        )
        return means(merge(self.runtime.control_group.gather(totals)))

    def gather(self, batches: Any) -> Any:
        """The rows of all ranks, on the CPU. Each gives a tensor or an array, or a list of those for its batches, or
        a list of anything else. All ranks call it together, and all get the result."""
        own = on_host(batches)
        if isinstance(own, list) and own and all(hasattr(batch, "shape") for batch in own):
            own = concatenate(own)
        return concatenate(self.runtime.control_group.gather(own))

    def measure(self, split: str) -> dict[str, Any]:
        """The mean of `step`'s loss and metrics over a split and over all ranks, with the model's current weights."""
        with stages.evaluating(self, stage_of(split)):
            # A stage can be dropped and run again. A hook that is cut short would be lost.
            trainer = self._trainer if self._current_stage not in (None, TRAIN) else None
            check_in = trainer.check_in if trainer else lambda: None
            kept = (
                list(self.orch_updates.accumulation.paths.values())
                if self._current_stage == TRAIN
                else []
            )
            return self.strategy.call(
                lambda: stages.measure(self, split, self._run, check_in, kept)
            )

    def stop(self) -> None:
        """End the run early, as completed: after this step, and the stages that follow a last epoch. Any rank may."""
        if not self.trainer.is_fitting:
            raise UsageError(
                "stop() ends orch's own loop, and this solver's run() has another. Break out of that."
            )
        self.orch_wants_to_finish = True

    def show(self) -> None:
        parameters = list(self.model.parameters())
        learned = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        size = sum(parameter.nbytes for parameter in parameters) / 1e6
        print(
            f"{self.model}\n{sum(p.numel() for p in parameters):,} parameters, {learned:,} trained, {size:,.3f} MB"
        )

    # flashy's verbs.

    def run(self) -> None:
        if self.settings.show:
            return self.show()
        if self._run.attempt is None:
            raise UsageError(
                "This solver was opened for reading and can't train. Use `orch run`, or orchestrator.run()."
            )
        logger.info(
            "XP %s, rank %d of %d, on %s in %s",
            self.xp.sig,
            self.rank,
            self.world_size,
            self.device,
            self.dtype,
        )
        if self.settings.execute_only:
            added = [name for name in dir(type(self)) if not hasattr(Solver, name)]
            methods = [name for name in added if callable(getattr(type(self), name))]
            stages.execute_only(self, self.settings.execute_only, self._run, methods)
        else:
            with attention_backend(self.settings.efficient_attention_backend):
                self.trainer.fit()
        self.runtime.close()

    def train(self) -> dict[str, Any]:
        return self.trainer.train()

    def run_stage(
        self, stage_name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (
            stage_name in self.progress.restored
        ):  # It had finished when the run was stopped, later in this epoch.
            self.progress.restored.remove(stage_name)
            if stage_name in self.progress.pending:
                return self.progress.pending[stage_name]
        return super().run_stage(stage_name, method, *args, **kwargs)

    def restore(self) -> bool:
        """Load the XP's newest checkpoint, or else what `continue_from` or `resume_from` names."""
        if self._run.attempt:
            return self.trainer.restore()
        return bool(origin.resume(self._run, self.state, self.runtime.control_group))

    def commit(self, save_checkpoint: bool = True) -> None:
        """End the epoch: add it to the history, and start a checkpoint."""
        self.trainer.commit(save_checkpoint)

    def register_stateful(self, *args: str, write_only: bool = False) -> None:
        """Have these attributes saved and restored: modules, optimizers, random generators or plain values."""
        super().register_stateful(*args, write_only=write_only)
        self.state.note_optimizers()

    def get_formatter(self, stage_name: str) -> flashy.Formatter:
        return Formatter(default_format=".4g")

    def log_progress(
        self, stage_name: str, iterable: Iterable[Any], total: int | None = None, updates: int = 5
    ) -> Any:
        def watched() -> Iterator[Any]:
            for item in iterable:
                self._run.progressed()
                yield item

        return super().log_progress(
            stage_name,
            watched(),
            len(iterable) if total is None else total,  # type: ignore[arg-type]
            updates,
        )

    @property
    def _pending_metrics(self) -> dict[str, Any]:
        return self.progress.pending

    @_pending_metrics.setter
    def _pending_metrics(self, metrics: dict[str, Any]) -> None:
        self.progress.pending = metrics

    # What the loop asks of a solver.

    @property
    def trainer(self) -> Trainer:
        if not self.is_training_run:
            raise UsageError(
                "This solver was opened for reading, so it can't train or write a checkpoint."
            )
        if self._trainer is None:
            hooks = list(self.build_hooks())
            checks.check_before_training(self, self._built, [*hooks, *self.orch_plugins.all])
            self._trainer = Trainer(self, self._run, hooks)
        return self._trainer

    @cached_property
    def orch_updates(self) -> Updates:
        """Made on first use, when the subclass's constructor has set its attributes."""
        return Updates(self)

    @property
    def is_training_run(self) -> bool:
        return self._run.attempt is not None and self._run.attempt.spec.kind == TRAIN

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Solver, method) or callable(
            vars(self).get(method)
        )

    def has_stage(self, stage: str) -> bool:
        """Whether the stage has anything to do."""
        return self.overrides(stage) or (
            stage != "generate" and self.datasets.default_for(stage) is not None
        )

    def without_training(self, stage: str) -> Callable[[], Any]:
        return partial(stages.run_without_training, self, stage)
