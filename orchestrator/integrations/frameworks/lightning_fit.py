"""One call of Lightning's `fit`: saving after a batch, and going on from exactly there.

Lightning's own resume starts an epoch's data again, and forgets the random state and the epoch's
metrics. So here it starts the epoch as if anew. In place of its first batch, the batches that were
trained on are read and dropped, and all is put back as it was after the last of them.
"""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...errors import UsageError
from ...experiment.checkpoints import is_another_users
from ...text import say
from ...worker import patches
from .folders import own_folder
from .random_state import RandomState, get_random_state, set_random_state
from .training import Training, running_attempt

_CHECKPOINT = "lightning.ckpt"


@dataclass
class _Epoch:
    """What it takes to read an epoch's batches again, in their order."""

    at_iter: RandomState
    """The random state as the loaders' iterators were made."""
    is_first: bool
    """No iterators were made before, so persistent workers drew their seeds too."""
    at_first_batch: RandomState = field(default_factory=dict)
    """Without workers, a sampler shuffles only then."""
    batches: int = 0


def _shared_objects(trainer: Any) -> dict[str, Any]:
    """What a rank's state may refer to, but mustn't hold a copy of."""
    modules = {f"module {name}": part for name, part in trainer.lightning_module.named_modules()}
    return {"strategy": trainer.strategy, **modules}


def _dump(state: dict[str, Any], path: Path, trainer: Any) -> None:
    names = {id(value): name for name, value in _shared_objects(trainer).items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value))

    with open(path, "wb") as file:
        Pickler(file).dump(state)


def _load(path: Path, trainer: Any) -> dict[str, Any]:
    if is_another_users(path):
        raise UsageError(
            f"Another user has saved {path.parent}, and loading it could run any code as you. "
            "Have them go on with this XP, or start it again with --clear."
        )
    shared = _shared_objects(trainer)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return shared[name]

    with open(path, "rb") as file:
        return Unpickler(file).load()


class Fit:
    """The methods that take `original` stand in for Lightning's, as `lightning._Hooks` sets up."""

    training: Training

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.is_running = False
        """Whether the training loop runs, and not a tuner's trial before it."""
        self._loop = trainer.fit_loop
        self._stack = ExitStack()
        self._has_training = False
        self._epoch: _Epoch | None = None
        self._pending: dict[str, Any] | None = None
        """This rank's saved state, until the loop has got back to it."""
        self._step_before_batch = -1
        self._max_steps = trainer.max_steps
        self._given_folders = {id(saver): saver.dirpath for saver in self._savers()}
        self._separate_folders()  # Before Lightning looks in them for ckpt_path="last".

    def close(self) -> None:
        self._stack.close()

    def _savers(self) -> list[Any]:
        return [saver for saver in self.trainer.checkpoint_callbacks if hasattr(saver, "dirpath")]

    def _separate_folders(self, resumed: object = None) -> None:
        attempt, _ = running_attempt()
        for saver in self._savers():
            if folder := self._given_folders.get(id(saver)) or saver.dirpath:
                saver.dirpath = own_folder(attempt, str(folder), resumed)

    def _loaders(self) -> list[Any]:
        return getattr(self._loop._combined_loader, "flattened", [])

    def _generators(self) -> list[torch.Generator]:
        """Those that the training's loaders and their samplers have been given."""
        owners = []
        for loader in self._loaders():
            batch_sampler = getattr(loader, "batch_sampler", None)
            owners += [loader, *(getattr(of, "sampler", None) for of in (loader, batch_sampler))]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def _torchmetrics(self) -> dict[str, Any]:
        modules = self.trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if hasattr(module, "metric_state")}

    # Saving.

    def _write(self, folder: Path) -> None:
        trainer, fetcher = self.trainer, self._loop._data_fetcher
        results = self._loop.epoch_loop._results
        keep_place = all(hasattr(loader, "load_state_dict") for loader in self._loaders())
        state = {
            "random": get_random_state(self._generators()),
            "epoch": vars(self._epoch) if self._epoch else None,
            "loaders": [loader.state_dict() for loader in self._loaders() if keep_place],
            "prefetched": getattr(fetcher, "batches", []),
            "fetched": (fetcher.fetched, fetcher.done) if fetcher else None,
            "results": {key: item for key, item in results.items() if not item.meta.sync.group},
            "torchmetrics": {
                name: {**metric.metric_state, "_update_count": metric._update_count}
                for name, metric in self._torchmetrics().items()
            },
            "callback_metrics": trainer._logger_connector._callback_metrics,
            "should_stop": trainer.should_stop,
            "folders": [saver.dirpath for saver in self._savers()],
        }
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        with ExitStack() as stack:
            # An asynchronous writer would return before the file is whole.
            if plain_writer := getattr(trainer.strategy.checkpoint_io, "checkpoint_io", None):
                patches.replace(stack, trainer.strategy, "_checkpoint_io", plain_writer)
            trainer.strategy.save_checkpoint(checkpoint, folder / _CHECKPOINT)
        _dump(state, folder / f"rank{self.training.rank}.pkl", trainer)

    def note_fetching(self, fetcher: Any) -> None:
        """Note the random state, if the training's loaders are about to begin an epoch."""
        if fetcher is self._loop._data_fetcher:
            self._epoch = _Epoch(get_random_state(self._generators()), fetcher.iterator is None)

    def advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Train on a batch, or get back to where the last attempt had just done so."""
        if not self.is_running:
            original(fetcher)
        elif self._pending:
            self._return_to_batch(self._pending, fetcher)
        else:
            assert self._epoch
            if not self._epoch.batches:
                self._epoch.at_first_batch = get_random_state(self._generators())
            self._step_before_batch = self.trainer.global_step
            batches_before = self._loop.epoch_loop.batch_progress.total.ready
            original(fetcher)
            self._epoch.batches += self._loop.epoch_loop.batch_progress.total.ready - batches_before

    def end_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Save and stop here if need be, and then let Lightning validate."""
        step = self.trainer.global_step
        # A checkpoint has no room for gradients that are still being accumulated.
        if not self.is_running or step == self._step_before_batch:
            original(fetcher)
            return
        will_validate = self._loop.epoch_loop._should_check_val_fx(fetcher)
        self.training.after_step(step, will_validate)
        if will_validate:
            with self.training.evaluating(step):
                original(fetcher)
        else:
            original(fetcher)

    # Resuming.

    def restore(self, original: Callable[..., None], path: Any = None, *args: Any) -> None:
        """Load the XP's checkpoint if it has one. Otherwise, that which the user's code named."""
        if self._has_training:
            original(path, *args)
            return
        trainer = self.trainer
        self.training = training = Training(
            trainer.lightning_module,
            [trainer.default_root_dir, *self._given_folders.values()],
            trainer.world_size,
            trainer.strategy.root_device,
            self._write,
        )
        self._has_training = True
        self._stack.callback(training.close)
        if not (training.checkpoint and training.saved):
            self._separate_folders(path)
            original(path, *args)
            return
        rank = training.rank if training.saved.ranks == training.ranks else 0
        self._pending = _load(training.checkpoint / f"rank{rank}.pkl", trainer)
        # In a new version_N folder, a ModelCheckpoint would forget which epoch was the best.
        for saver, folder in zip(self._savers(), self._pending["folders"], strict=False):
            saver.dirpath = folder
        with self._trusting():
            original(training.checkpoint / _CHECKPOINT)

    def _trusting(self) -> ExitStack:
        """Have torch load whatever a checkpoint holds, such as a config, during a block."""

        def load(original: Any, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **{**kwargs, "weights_only": False})

        stack = ExitStack()
        patches.wrap_method(stack, torch, "load", load)
        return stack

    def _forget_restart(self) -> None:
        """Keep Lightning from making up for a restart in its own way."""
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()

    def run(self, original: Callable[[], None]) -> None:
        """Run the training loop, or what is left of it."""
        trainer, training = self.trainer, self.training
        training.begin(trainer.global_step)
        if self._pending and training.is_finished:
            self._forget_restart()
            self._restore_rank(self._pending)
        else:
            if self._pending:
                self._prepare_epoch()
            if not self._pending:
                training.hold()
            self.is_running = True
            original()
            self.is_running = False
        training.finish(trainer.global_step)

    def _prepare_epoch(self) -> None:
        """Have the loop begin the epoch that it was saved in."""
        trainer, saved = self.trainer, self.training.saved
        assert saved
        self._forget_restart()
        self._loop.epoch_progress.current.reset_on_restart()
        self._loop.epoch_progress.total.reset_on_restart()
        patches.replace(self._stack, trainer, "num_sanity_val_steps", 0)
        if saved.ranks != self.training.ranks:
            say(f"The checkpoint is of {saved.ranks} ranks, so its epoch's data starts again.")
            self._pending = None
        elif 0 <= trainer.max_steps <= trainer.global_step:  # The last validation is still due.
            self._loop.epoch_loop.max_steps = trainer.global_step + 1

    def _return_to_batch(self, state: dict[str, Any], fetcher: Any) -> None:
        assert self.training.checkpoint
        epoch = _Epoch(**state["epoch"])
        if state["loaders"]:
            for loader, loader_state in zip(self._loaders(), state["loaders"], strict=True):
                loader.load_state_dict(loader_state)
            iter(fetcher)
            fetcher.batches = [*state["prefetched"], *getattr(fetcher, "batches", [])]
        else:
            self._skip_batches(epoch, fetcher, state["fetched"][0])
            fetcher.batches = state["prefetched"]
        fetcher.fetched, fetcher.done = state["fetched"]
        self._epoch = epoch
        # Once more, since the hooks at the start of the epoch have now run twice.
        with self._trusting():
            self.trainer._checkpoint_connector.restore(self.training.checkpoint / _CHECKPOINT)
        self._forget_restart()
        self._loop.epoch_loop.max_steps = self._max_steps
        self._restore_rank(state)
        self.trainer._logger_connector._first_loop_iter = False
        self._pending = None
        self.training.hold()

    def _skip_batches(self, epoch: _Epoch, fetcher: Any, fetched: int) -> None:
        if epoch.is_first:
            self._loop._combined_loader.reset()
        set_random_state(epoch.at_iter, self._generators())
        iter(fetcher)
        set_random_state(epoch.at_first_batch, self._generators())
        # A training_step that takes the iterator itself may read any number of batches.
        steps_iterator = getattr(fetcher, "iterator_wrapper", None)
        for _ in range(fetched if steps_iterator else epoch.batches):
            next(steps_iterator or fetcher, None)

    def _restore_rank(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        self._loop.epoch_loop._results.update(state["results"])
        for name, metric in self._torchmetrics().items():
            for attribute, value in state["torchmetrics"].get(name, {}).items():
                setattr(metric, attribute, value)
        trainer._logger_connector._callback_metrics.update(state["callback_metrics"])
        trainer.should_stop = state["should_stop"]
        set_random_state(state["random"], self._generators())
