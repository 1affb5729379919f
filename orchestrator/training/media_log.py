"""Recording a solver's text, images and audio.

This replaces flashy's local logger, which needs torchvision and torchaudio.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashy.loggers.localfs import LocalFSLogger

from ..worker import encoding
from ..worker.context import Run
from ..worker.loggable import text_bytes
from .progress import Progress
from .step_log import StepLog

_MAX_NAME_BYTES = 240
_UNFIT_FOR_NAMES = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def _safe_path(path: str) -> Path:
    """A relative path that stays inside its folder. A slash makes a folder, as with flashy."""
    names = [_UNFIT_FOR_NAMES.sub("_", name) for name in path.split("/") if name.strip(".")]
    return Path(*(name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore") for name in names))


def _only(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The options with these names. flashy gives every logger those of all the others too."""
    return {name: options[name] for name in names if name in options}


class MediaLog(LocalFSLogger):
    """A flashy logger that writes media through the attempt's recorder."""

    def __init__(self, save_dir: str, run: Run, step_log: StepLog, progress: Progress) -> None:
        super().__init__(save_dir, with_media_logging=True)
        self._run = run
        self._step_log = step_log
        self._progress = progress

    def _write(
        self, kind: str, stage: Any, key: Any, epoch: Any, encode: Callable[[str], bytes]
    ) -> None:
        """Record one item. `encode` is given words for it, for its error messages."""
        recorder = self._run.recorder
        if recorder is None or not recorder.is_open:
            return
        stage = "_".join(stage) if isinstance(stage, list) else str(stage)
        key = str(key)
        content = encode(f"The {kind} {key!r}")
        step = self._step_log.current_step(default=self._progress.step)
        epoch_number = None if epoch is None else int(epoch)
        path = recorder.write_media(kind, stage, key, content, epoch_number, step)
        if not path:
            return
        folder, name = (key, stage) if kind == "audio" else (stage, key)  # As flashy has them.
        if epoch is not None:
            folder += f"_{epoch}"
        with recorder.guarded("Media"):
            self._link(path, _safe_path(f"{folder}/{name}{path.suffix}"))

    def _link(self, path: Path, name: Path) -> None:
        """Put the file where flashy would have, too."""
        for folder in reversed(name.parents):  # One by one, so that a cleared XP stays cleared.
            (self.save_dir / folder).mkdir(exist_ok=True)
        target = self.save_dir / name
        target.unlink(missing_ok=True)
        try:
            os.link(path, target)
        except OSError:  # The user has linked the folder to another disk.
            shutil.copyfile(path, target)

    def log_text(
        self, prefix: Any, key: str, text: str, step: int | None = None, **options: Any
    ) -> None:
        self._write("text", prefix, key, step, lambda what: text_bytes(text, what))

    def log_image(
        self, prefix: Any, key: str, image: Any, step: int | None = None, **options: Any
    ) -> None:
        options = _only(options, encoding.IMAGE_OPTIONS)
        self._write("image", prefix, key, step, lambda what: encoding.png(image, what, **options))

    def log_audio(
        self,
        prefix: Any,
        key: str,
        audio: Any,
        sample_rate: int,
        step: int | None = None,
        **options: Any,
    ) -> None:
        def encode(what: str) -> bytes:
            return encoding.wav(audio, sample_rate, what, **_only(options, encoding.AUDIO_OPTIONS))

        self._write("audio", prefix, key, step, encode)
