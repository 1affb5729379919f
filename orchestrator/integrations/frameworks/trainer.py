"""The hooks in the Hugging Face Trainer: its ranks, its metrics, and resuming its training.

A checkpoint is written after a step, before the Trainer logs, evaluates and saves for that step.
Its own resume would leave those out, so the next attempt makes up for them as it begins.
"""

import inspect
import os
import re
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...errors import UsageError
from ...text import say
from ...worker import patches
from ...worker.process_rank import launched_ranks
from .folders import own_folder
from .metric_log import TEST, TRAIN, VALID, Stages, by_stage
from .random_state import RandomState, get_random_state, set_random_state
from .training import (
    Training,
    command_nodes,
    record_separate_evaluation,
    running_attempt,
)

_OLDEST = (4, 52)
_NO_RESULT = re.compile(r"epoch|.*_(runtime|per_second|model_preparation_time)")
_EVALUATIONS = {"on_evaluate": VALID, "on_predict": TEST}
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")

_running: list["_Train"] = []


def hook_arguments(stack: ExitStack) -> None:
    """Have `TrainingArguments` set up the job's ranks, until the stack closes."""
    arguments = sys.modules["transformers.training_args"].TrainingArguments
    patches.wrap_method(stack, arguments, "__post_init__", _set_up_ranks)


def hook_trainer(stack: ExitStack) -> None:
    """Hook the Trainer until the stack closes."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        say(f"warning: orch can't record or resume transformers {version}. Install 4.52 or later.")
        return
    module = sys.modules["transformers.trainer"]
    patches.wrap_method(stack, module.Trainer, "train", _train)
    patches.wrap_method(stack, module.CallbackHandler, "call_event", _call_event)


def _set_up_ranks(original: Any, arguments: Any) -> None:
    arguments.enable_jit_checkpoint = False  # It would take SIGTERM, and return as if finished.
    if launched_ranks() > 1 and not (torch.cuda.is_available() or _has_other_accelerator()):
        arguments.use_cpu = True  # Or each rank would train a copy of its own.
    is_alone = launched_ranks() == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
    needs_group = arguments.deepspeed or arguments.fsdp
    # With this variable, accelerate wraps the model for several ranks even if there is one.
    local_rank = os.environ.pop("LOCAL_RANK", None) if is_alone and not needs_group else None
    try:
        original(arguments)
    finally:
        if local_rank is not None:
            os.environ["LOCAL_RANK"] = local_rank


def _has_other_accelerator() -> bool:
    return hasattr(torch, "accelerator") and torch.accelerator.is_available()


def _refuse_copies(ranks: int) -> None:
    """Raise if the job's processes would each train by themselves."""
    if ranks < launched_ranks():
        raise UsageError(
            f"This job has {launched_ranks()} ranks, but the Trainer has found {ranks}. Make the "
            "TrainingArguments inside your main function, or give them use_cpu=True without GPUs."
        )
    if ranks < command_nodes():
        raise UsageError(
            f"This job has {command_nodes()} nodes, and the Trainer would train a copy on each. "
            "Start the script with torchrun in place of python."
        )


def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    if _running or call.arguments.get("trial") is not None:
        return original(trainer, *args, **kwargs)
    _refuse_copies(trainer.args.world_size)
    with ExitStack() as stack:
        train = _Train(stack, trainer, call.arguments.get("ignore_keys_for_eval"))
        given = call.arguments.get("resume_from_checkpoint")
        call.arguments["resume_from_checkpoint"] = train.choose_checkpoint(given)
        _running.append(train)
        stack.callback(_running.clear)
        return original(*call.args, **call.kwargs)


def _results(metrics: dict[str, Any], stage: str) -> Stages:
    results = {key: value for key, value in metrics.items() if not _NO_RESULT.fullmatch(key)}
    if "learning_rate" in results:
        results["lr"] = results.pop("learning_rate")
    return by_stage(results, stage)


def _call_event(
    original: Any, handler: Any, event: str, arguments: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    """Act on an event after every callback has, and with no place in the user's list of them."""
    train = _running[0] if _running and _running[0].trainer.callback_handler is handler else None
    if train and train.is_over and event.startswith("on_epoch"):
        return control
    control = original(handler, event, arguments, state, control, **kwargs)
    if train:
        train.trainer.control = control
        train.on_event(event, kwargs)
        return train.trainer.control
    if event in _EVALUATIONS and state.is_world_process_zero and not _running:
        record_separate_evaluation(_results(kwargs["metrics"] or {}, _EVALUATIONS[event]))
    return control


class _Train:
    """One call of `train`. It changes the trainer and its arguments until the stack closes."""

    def __init__(self, stack: ExitStack, trainer: Any, ignored_keys: list[str] | None) -> None:
        self.trainer = trainer
        self.is_over = False
        """The resumed training has no step left, which the Trainer's loop wouldn't notice."""
        self._stack = stack
        self._ignored_keys = ignored_keys
        arguments = trainer.args
        self._training = Training(
            trainer.model, arguments.output_dir, arguments.world_size, arguments.device, self._write
        )
        stack.callback(self._training.close)
        self._is_epoch_end = False
        self._epoch_random: RandomState = {}
        """The random state as the epoch began, which some samplers shuffle by."""
        self._resumed_random: RandomState = {}
        self._step_results: dict[str, Any] = {}
        self._carried_loss: torch.Tensor | None = None
        self._earlier_seconds = 0.0
        self._started = time.time()
        patches.wrap_method(stack, trainer, "_maybe_log_save_evaluate", self._end_step)

    def choose_checkpoint(self, given: Any) -> Any:
        """Return the XP's checkpoint if it has one. Otherwise, what the user's code has given."""
        trainer, training = self.trainer, self._training
        if trainer.args.save_strategy != "no":
            resumed = None if training.checkpoint else given
            folder = own_folder(running_attempt()[0], str(trainer.args.output_dir), resumed)
            patches.replace(self._stack, trainer, "_get_output_dir", lambda trial: folder)
        if not (training.checkpoint and training.saved):
            return given
        patches.replace(self._stack, trainer.args, "eval_on_start", False)
        return str(training.checkpoint / f"checkpoint-{training.saved.step}")

    def on_event(self, event: str, details: dict[str, Any]) -> None:
        training, step = self._training, self.trainer.state.global_step
        if event == "on_train_begin":
            training.begin(step)
            training.hold()
            if training.checkpoint:
                self._resume(training.checkpoint)
        elif event == "on_epoch_begin":
            self._begin_epoch()
        elif event == "on_epoch_end":
            self._is_epoch_end = True
        elif event == "on_train_end":
            training.finish(step)
        elif event == "on_log" and training.rank == 0 and "loss" in details["logs"]:
            training.metrics.add_step(step, _results(details["logs"], TRAIN))
        elif event in _EVALUATIONS and training.rank == 0:
            stages = _results(details["metrics"] or {}, _EVALUATIONS[event])
            training.metrics.add_evaluation(step, stages)

    def _begin_epoch(self) -> None:
        is_resumed_midway = self._resumed_random and self._epoch_random
        if is_resumed_midway:  # The Trainer loads the later state once it has skipped its batches.
            set_random_state(self._epoch_random)
        else:
            self._epoch_random = self._resumed_random or get_random_state()

    # Saving.

    def _end_step(
        self, original: Any, loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Save and stop here if need be. The Trainer calls it after each step and each epoch."""
        if self.is_over:
            return
        if self._carried_loss is not None:
            loss += self._carried_loss
            self._carried_loss = None
        rate = kwargs.get("learning_rate")
        self._step_results = {"loss": loss, "grad_norm": grad_norm, "learning_rate": rate}
        training, step = self._training, self.trainer.state.global_step
        will_evaluate = self.trainer.control.should_evaluate
        training.after_step(step, will_evaluate)
        with training.evaluating(step) if will_evaluate else nullcontext():
            original(loss, grad_norm, *args, **kwargs)
        if self._is_epoch_end and training.rank == 0:
            training.metrics.end_epoch({})
        self._is_epoch_end = False

    def _stateful_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        callbacks = self.trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, exportable)]

    def _write(self, folder: Path) -> None:
        trainer = self.trainer
        results = self._step_results.items()
        state = {
            "random": get_random_state(),
            "epoch_random": self._epoch_random,
            "is_epoch_end": self._is_epoch_end,
            "control": trainer.control.state()["args"],
            "callbacks": [
                callback.state()["attributes"] for callback in self._stateful_callbacks()
            ],
            "results": {key: None if value is None else float(value) for key, value in results},
            "counters": {name: getattr(trainer, name, 0) for name in _COUNTERS},
            "seconds": self._earlier_seconds + time.time() - self._started,
        }
        with ExitStack() as stack:
            patches.replace(stack, trainer, "_get_output_dir", lambda trial: str(folder))
            for name in ("save_only_model", "push_to_hub"):
                patches.replace(stack, trainer.args, name, False)
            # Or the Trainer might take this checkpoint for its best one.
            patches.replace(
                stack, trainer.args, "save_strategy", type(trainer.args.save_strategy)("no")
            )
            trainer._save_checkpoint(trainer.model_wrapped, None)
        torch.save(state, folder / f"rank{self._training.rank}.pt")

    # Resuming.

    def _resume(self, checkpoint: Path) -> None:
        trainer, training = self.trainer, self._training
        assert training.saved
        rank = training.rank % training.saved.ranks
        state = torch.load(checkpoint / f"rank{rank}.pt", weights_only=True)
        vars(trainer).update(state["counters"])
        vars(trainer.control).update(state["control"])
        for callback, values in zip(self._stateful_callbacks(), state["callbacks"], strict=False):
            vars(callback).update(values)
        self._earlier_seconds = state["seconds"]
        self._epoch_random = state["epoch_random"]
        set_random_state(state["random"])
        if not training.is_finished:
            self._make_up_for_step(state)
        self.is_over = training.is_finished or trainer.control.should_training_stop
        trainer.control.should_training_stop = self.is_over
        self._resumed_random = get_random_state()

        # The loader that skips batches doesn't pass the epoch on to a sharded sampler.
        loader = trainer.callback_handler.train_dataloader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(int(trainer.state.epoch))
        wrap = partial(patches.wrap_method, self._stack, trainer)
        wrap("_load_rng_state", self._load_random_state)
        wrap("get_batch_samples", self._get_batches)
        if hasattr(trainer, "_finalize_training"):
            wrap("_finalize_training", self._finalize)

    def _make_up_for_step(self, state: dict[str, Any]) -> None:
        """Log, evaluate and save as was due at the checkpoint, and end its epoch if it is over."""
        trainer, results = self.trainer, state["results"]
        loss = torch.tensor(results["loss"], device=trainer.args.device)
        end_step = partial(
            trainer._maybe_log_save_evaluate,
            *(loss, results["grad_norm"], trainer.model_wrapped, None, int(trainer.state.epoch)),
            *(self._ignored_keys, time.time()),
            learning_rate=results["learning_rate"],
        )
        self._is_epoch_end = state["is_epoch_end"]
        end_step()
        is_last_step = trainer.control.should_training_stop or trainer.state.epoch % 1 == 0
        if is_last_step and not state["is_epoch_end"]:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            end_step()
        if is_last_step or state["is_epoch_end"]:
            self._epoch_random = {}
        if trainer.control.should_training_stop:
            trainer._total_loss_scalar += loss.item()
        else:
            self._carried_loss = loss

    def _load_random_state(self, original: Any, checkpoint: str) -> None:
        original(checkpoint)  # For other accelerators than CUDA.
        if self._resumed_random:
            set_random_state(self._resumed_random)
            self._resumed_random = {}

    def _get_batches(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return ([], None) if self.is_over else original(*args, **kwargs)

    def _finalize(self, original: Any, trial: Any, samples: int, started: float) -> Any:
        """Have the Trainer's summary count the time of all attempts, as it does their steps."""
        return original(trial, samples, started - self._earlier_seconds)
