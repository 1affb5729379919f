"""Logging from a project's own `main`. Outside a job, and on any rank but 0, these functions do nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError, did_you_mean
from .context import current_run
from .loggable import checked_name, numbers, text_bytes, whole
from .recorder import Recorder


def _recorder() -> Recorder | None:
    run = current_run()
    return run.recorder if run and run.recorder and run.recorder.is_open else None


def log_step(step: int, metrics: Mapping[str, Any]) -> None:
    """Record numbers for a step. They are in the XP's folder when this returns.

    The first step that an attempt logs says where it resumed: from that step on, what earlier attempts logged is
    dropped. Two calls for one step are merged, and the later value of a metric stays.
    """
    if (recorder := _recorder()) and recorder.takes_steps:
        recorder.write_step(whole(step, "step"), numbers(metrics))


def _log(
    kind: str,
    key: str,
    encode: Callable[[str], bytes],
    stage: str,
    epoch: int | None,
    step: int | None,
) -> None:
    if recorder := _recorder():
        stage, key = (
            checked_name(stage, f"The stage of the {kind}"),
            checked_name(key, f"The key of the {kind}"),
        )
        epoch = None if epoch is None else whole(epoch, "epoch")
        step = recorder.last_step if step is None else whole(step, "step")
        recorder.write_media(kind, stage, key, encode(f"The {kind} {key!r}"), epoch, step)


def log_text(
    stage: str, key: str, text: str, *, step: int | None = None, epoch: int | None = None
) -> None:
    """Record a text. `step` is by default the last one logged. It replaces a text with that key, step and epoch."""
    _log("text", key, lambda what: text_bytes(text, what), stage, epoch, step)


def log_image(
    stage: str,
    key: str,
    image: Any,
    *,
    step: int | None = None,
    epoch: int | None = None,
    **options: Any,
) -> None:
    """Record a tensor or an array as a PNG file, and a batch as a grid. `options` are as in torchvision."""
    from .encoding import IMAGE_OPTIONS, png

    for name in options.keys() - IMAGE_OPTIONS:
        raise UsageError(
            f"log_image has no option {name!r}.{did_you_mean(name, IMAGE_OPTIONS)} It has: {', '.join(IMAGE_OPTIONS)}."
        )
    _log("image", key, lambda what: png(image, what, **options), stage, epoch, step)


def log_audio(
    stage: str,
    key: str,
    audio: Any,
    sample_rate: int,
    *,
    step: int | None = None,
    epoch: int | None = None,
) -> None:
    """Record a tensor or an array of samples from -1 to 1 as a WAV file."""
    from .encoding import wav

    _log("audio", key, lambda what: wav(audio, sample_rate, what), stage, epoch, step)
