"""A solver's text, images and audio, in place of flashy's local logger, which needs torchvision and torchaudio."""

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


def _harmless(path: str) -> Path:
    """A slash makes a folder, as with flashy, but nothing leads out of the one it starts in."""
    names = [
        re.sub("[\x00-\x1f\x7f\ud800-\udfff]", "_", name)
        for name in path.split("/")
        if name.strip(".")
    ]
    return Path(*(name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore") for name in names))


def _among(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """flashy gives every logger all options, also those that are meant for another."""
    return {name: options[name] for name in names if name in options}


class MediaLog(LocalFSLogger):
    def __init__(self, save_dir: str, run: Run, steps: StepLog, progress: Progress) -> None:
        super().__init__(save_dir, with_media_logging=True)
        self._run, self._steps, self._progress = run, steps, progress

    def _write(
        self, kind: str, stage: Any, key: Any, epoch: Any, encode: Callable[[str], bytes]
    ) -> None:
        recorder = self._run.recorder
        if recorder is None or not recorder.is_open:
            return
        stage, key = "_".join(stage) if isinstance(stage, list) else str(stage), str(key)
        content, number = encode(f"The {kind} {key!r}"), None if epoch is None else int(epoch)
        if path := recorder.write_media(
            kind, stage, key, content, number, self._steps.step_or(self._progress.step)
        ):
            folder, name = (
                (key, stage) if kind == "audio" else (stage, key)
            )  # flashy has these two swapped.
            folder += "" if epoch is None else f"_{epoch}"
            with recorder.guarded("Media"):
                self._link(path, _harmless(f"{folder}/{name}{path.suffix}"))

    def _link(self, path: Path, name: Path) -> None:
        """Put the file where flashy would have, too. Folders are made one by one, so a cleared XP stays cleared."""
        for folder in reversed(name.parents):
            (self.save_dir / folder).mkdir(exist_ok=True)
        (target := self.save_dir / name).unlink(missing_ok=True)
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
        own = _among(options, encoding.IMAGE_OPTIONS)
        self._write("image", prefix, key, step, lambda what: encoding.png(image, what, **own))

    def log_audio(
        self,
        prefix: Any,
        key: str,
        audio: Any,
        sample_rate: int,
        step: int | None = None,
        **options: Any,
    ) -> None:
        own = _among(options, encoding.AUDIO_OPTIONS)
        self._write(
            "audio", prefix, key, step, lambda what: encoding.wav(audio, sample_rate, what, **own)
        )
