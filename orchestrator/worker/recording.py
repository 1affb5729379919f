"""Logging from a project's own `main`. Outside a job, and on any rank but 0, these functions do nothing."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..experiment.steps import MAX_STEP
from ..text import shorten
from .context import current_run
from .recorder import Recorder

MAX_METRICS = 1000
MAX_NAME_CHARS = 200
MAX_TEXT_CHARS = 10_000_000


def _recorder() -> Recorder | None:
    run = current_run()
    return run.recorder if run and run.recorder and run.recorder.is_open else None


def _whole(value: Any, what: str) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(value)) <= MAX_STEP:
            return number
    raise UsageError(f"The {what} to log at is {shorten(repr(value))}, but must be a whole number from 0.")


def checked_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise UsageError(f"{what} is {shorten(repr(name))}, but must be text of 1 to {MAX_NAME_CHARS} characters.")
    return name


def as_number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError("text is not a number")
    return float(value.item() if hasattr(value, "item") else value)


def numbers(metrics: Any, convert: Callable[[Any], Any] = as_number, prefix: str = "") -> dict[str, Any]:
    """The metrics without those that are None. Those of a nested mapping get dotted names."""
    if not isinstance(metrics, Mapping):
        raise UsageError(f"log_step got {shorten(repr(metrics))} as its metrics. Give a dict, such as {{'loss': 0.5}}.")
    flat = {}
    for key, value in metrics.items():
        name = checked_name(f"{prefix}{key}", "A metric's name")
        if type(value) is float:
            flat[name] = value
        elif isinstance(value, Mapping):
            flat |= numbers(value, convert, f"{name}.")
        elif value is not None:
            try:
                flat[name] = convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                got = f"has shape {tuple(value.shape)}" if getattr(value, "shape", ()) else f"is {shorten(repr(value))}"
                raise UsageError(
                    f"The step metric {name!r} {got}, but must be one real number. "
                    "For anything else there are log_text, log_image and log_audio."
                ) from None
    if len(flat) > MAX_METRICS:
        raise UsageError(f"log_step got {len(flat):,} metrics, and the limit is {MAX_METRICS:,}. Log fewer.")
    return flat


def text_bytes(text: Any, what: str) -> bytes:
    if not isinstance(text, str):
        raise UsageError(f"{what} is a {type(text).__name__}, but must be a str.")
    if len(text) > MAX_TEXT_CHARS:
        raise UsageError(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Log a part of it.")
    return text.encode(errors="backslashreplace")


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    """Record numbers for a step. They are in the XP's folder when this returns.

    The first step that an attempt logs says where it resumed: from that step on, what earlier attempts logged is
    dropped. Two calls for one step are merged, and the later value of a metric stays.
    """
    if (recorder := _recorder()) and recorder.takes_steps:
        recorder.write_step(_whole(step, "step"), numbers(metrics))


def _log(kind: str, key: str, encode: Callable[[str], bytes], stage: str, epoch: int | None, step: int | None) -> None:
    if recorder := _recorder():
        stage, key = checked_name(stage, f"The stage of the {kind}"), checked_name(key, f"The key of the {kind}")
        epoch = None if epoch is None else _whole(epoch, "epoch")
        step = recorder.last_step if step is None else _whole(step, "step")
        recorder.write_media(kind, stage, key, encode(f"The {kind} {key!r}"), epoch, step)


def log_text(stage: str, key: str, text: str, *, step: int | None = None, epoch: int | None = None) -> None:
    """Record a text. `step` is by default the last one logged. It replaces a text with that key, step and epoch."""
    _log("text", key, lambda what: text_bytes(text, what), stage, epoch, step)


def log_image(
    stage: str, key: str, image: Any, *, step: int | None = None, epoch: int | None = None, **options: Any
) -> None:
    """Record a tensor or an array as a PNG file, and a batch as a grid. `options` are those of `make_grid`."""
    from .encoding import png

    _log("image", key, lambda what: png(image, what, **options), stage, epoch, step)


def log_audio(
    stage: str, key: str, audio: Any, sample_rate: int, *, step: int | None = None, epoch: int | None = None
) -> None:
    """Record a tensor or an array of samples from -1 to 1 as a WAV file."""
    from .encoding import wav

    _log("audio", key, lambda what: wav(audio, sample_rate, what), stage, epoch, step)
