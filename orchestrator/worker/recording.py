"""Logging from the user's code. Outside a job, and on any rank but 0, it does nothing.

A process that the worker has started, such as a command's, has no run. It appends its steps and
epochs to `$ORCH_METRICS`, and imports little to do so.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, did_you_mean
from ..text import say
from .loggable import (
    METRICS_VARIABLE,
    as_whole,
    checked_epoch,
    checked_name,
    checked_step,
    flat_metrics,
    nested_metrics,
    text_bytes,
)
from .process_rank import process_rank

if TYPE_CHECKING:
    from .context import Run
    from .pruner import Pruner
    from .recorder import Recorder

_renumberings: dict[str | None, Callable[[int], int]] = {}
"""By the attempt's file of metrics, since one process may run several attempts."""


def _current_run() -> "Run | None":
    context = sys.modules.get(f"{__package__}.context")
    return context.current_run() if context else None


def _recorder() -> "Recorder | None":
    run = _current_run()
    return run.recorder if run and run.recorder and run.recorder.is_open else None


def _pruner() -> "Pruner | None":
    run = _current_run()
    return run.pruner if run else None


def _appends_lines() -> bool:
    """Whether a process that has no recorder logs through `$ORCH_METRICS`."""
    run = _current_run()
    is_only_looking = run is not None and run.attempt is None
    is_first_rank = process_rank().rank == 0
    return bool(os.environ.get(METRICS_VARIABLE)) and is_first_rank and not is_only_looking


@functools.cache
def _warn_once(message: str) -> None:
    say(f"warning: {message}")


def _append_line(position: dict[str, int | None], metrics: dict[str, Any]) -> None:
    """Write a step's or an epoch's line in one call, so that no other writer's gets into it."""
    row = {"step_" if name == "step" else name: value for name, value in metrics.items()}
    path = os.environ[METRICS_VARIABLE]
    try:
        with open(path, "ab", buffering=0) as file:
            file.write(f"{json.dumps(position | row)}\n".encode())
    except OSError as error:
        _warn_once(f"Metrics can't be written to {path}: {error.strerror}. The run goes on.")


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    """Record numbers for a step. They are in the XP's folder when this returns.

    The first step that an attempt logs says where it resumed: from that step on, what earlier
    attempts logged is dropped. Two calls for one step are merged, and a metric's later value stays.

    Args:
        step: A whole number from 0.
        metrics: Numbers or one-element tensors by name. Nested mappings get dotted names.

    Raises:
        UsageError: If the step or a metric is of another kind.
    """
    recorder = _recorder()
    if recorder and recorder.takes_steps:
        step, checked = checked_step(step, "step"), flat_metrics(metrics)
        recorder.write_step(step, checked)
        if pruner := _pruner():
            pruner.after_step(step, checked)
    elif not recorder and _appends_lines():
        _append_line({"step": checked_step(step, "step")}, flat_metrics(metrics))


def log_epoch(metrics: Mapping[str, Any], *, epoch: int | None = None) -> None:
    """Record an epoch's metrics in the XP's history.

    Calls for one epoch are merged. The first epoch that an attempt logs says where it resumed: the
    later epochs of earlier attempts are dropped.

    Args:
        metrics: Numbers or one-element tensors by stage and name, as in `{"valid": {"loss": 0.5}}`.
        epoch: The epoch's number, counted from 0 or from 1. It may also be in `metrics`. Without
            it, orch has to infer where a requeued job resumed.

    Raises:
        UsageError: If the epoch or a metric is of another kind, or the code is a solver's.
    """
    record_epoch(metrics, epoch, _renumberings.get(os.environ.get(METRICS_VARIABLE)))


def renumber_epochs(renumber: Callable[[int], int]) -> None:
    """Turn the numbers that `log_epoch` gets into those of a framework that logs epochs too."""
    _renumberings[os.environ.get(METRICS_VARIABLE)] = renumber


def record_epoch(
    metrics: Mapping[str, Any], epoch: int | None, renumber: Callable[[int], int] | None = None
) -> None:
    """Do what `log_epoch` does. The epoch's number stays as it is, unless there is a `renumber`."""
    recorder = _recorder()
    if not (recorder.takes_steps if recorder else _appends_lines()):
        return
    checked = nested_metrics(metrics)
    if "epoch" in checked:
        named = checked.pop("epoch")
        epoch = as_whole(named) if epoch is None else epoch
    epoch = checked_epoch(epoch)
    if renumber and epoch is not None:
        epoch = renumber(epoch)
    if recorder:
        recorder.add_epoch(checked, epoch, is_from_this_process=True)
        recorder.flush()
        if pruner := _pruner():
            pruner.after_epoch()
    else:
        _append_line({"epoch": epoch}, checked)


def _log_media(
    kind: str,
    stage: str,
    key: str,
    step: int | None,
    epoch: int | None,
    encode: Callable[[str], bytes],
) -> None:
    """Record what `encode` gives. It gets the words by which an error should name the value."""
    recorder = _recorder()
    if recorder is None:
        return
    checked_name(stage, f"The stage of the {kind}")
    checked_name(key, f"The key of the {kind}")
    epoch = None if epoch is None else checked_step(epoch, "epoch")
    step = recorder.last_step if step is None else checked_step(step, "step")
    recorder.write_media(kind, stage, key, encode(f"The {kind} {key!r}"), epoch, step)


def log_text(
    stage: str, key: str, text: str, *, step: int | None = None, epoch: int | None = None
) -> None:
    """Record a text. It replaces one with the same stage, key, step and epoch.

    Args:
        stage: The stage that it belongs to, such as "generate".
        key: Its name.
        text: The text. Secrets in it are masked.
        step: By default, the last step that was logged.
        epoch: The epoch, if there are any.
    """
    _log_media("text", stage, key, step, epoch, lambda what: text_bytes(text, what))


def log_image(
    stage: str,
    key: str,
    image: Any,
    *,
    step: int | None = None,
    epoch: int | None = None,
    **options: Any,
) -> None:
    """Record an image as a PNG file, and a batch of images as a grid.

    Args:
        stage: The stage that it belongs to, such as "generate".
        key: Its name.
        image: A tensor, an array or a list of them. Floats go from 0 to 1, and integers to 255.
        step: By default, the last step that was logged.
        epoch: The epoch, if there are any.
        **options: `nrow`, `padding`, `normalize`, `value_range`, `scale_each` and `pad_value`, as
            in torchvision's `save_image`.
    """
    from .encoding import IMAGE_OPTIONS, png

    for name in options:
        if name not in IMAGE_OPTIONS:
            raise UsageError(
                f"log_image has no option {name!r}.{did_you_mean(name, IMAGE_OPTIONS)} "
                f"It has: {', '.join(IMAGE_OPTIONS)}."
            )
    _log_media("image", stage, key, step, epoch, lambda what: png(image, what, **options))


def log_audio(
    stage: str,
    key: str,
    audio: Any,
    sample_rate: int,
    *,
    step: int | None = None,
    epoch: int | None = None,
) -> None:
    """Record a sound as a WAV file.

    Args:
        stage: The stage that it belongs to, such as "generate".
        key: Its name.
        audio: A tensor or an array of samples from -1 to 1, of shape (T,), (C, T) or (T, C).
        sample_rate: In Hz.
        step: By default, the last step that was logged.
        epoch: The epoch, if there are any.
    """
    from .encoding import wav

    _log_media("audio", stage, key, step, epoch, lambda what: wav(audio, sample_rate, what))
