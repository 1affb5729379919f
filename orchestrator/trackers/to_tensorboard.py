"""TensorBoard: a folder of event files for each XP.

The files are written here and not through `EventFileWriter`, whose thread leaves it unknown what has reached the disk.
Each sync starts a file, and first cuts off whatever a killed one wrote past the ledger's account.
"""

import os
import re
import struct
import textwrap
import time
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ..experiment.media import Media
from ..experiment.state import State
from ..secrets.audience import audience_for
from .base import Place, Run, Tracker, keep_private
from .source import MEDIA, About, Point

VARIABLE = "ORCH_TENSORBOARD_DIR"
_FILES = "events.out.tfevents.*.orch"


def _file_name(serial: int) -> str:
    return _FILES.replace(
        "*", f"{serial:010}"
    )  # TensorBoard reads a run's files in the order of their names.


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w=.,+-]+", "_", text, flags=re.ASCII)[:100].strip("._")


def _text(tag: str, text: str) -> Summary:
    """TensorBoard renders Markdown, which leaves an indented block as it is."""
    return text_pb(tag, textwrap.indent("\n".join(text.splitlines()), "    ", lambda line: True))


def _media(tag: str, media: Media) -> Summary:
    data = media.path.read_bytes()
    if media.kind == "text":
        return _text(tag, data.decode(errors="replace"))
    if media.kind == "image":
        width, height = struct.unpack(">II", data[16:24])
        image = Summary.Image(width=width, height=height, encoded_image_string=data)
        return Summary(value=[Summary.Value(tag=tag, image=image)])
    with wave.open(str(media.path)) as sound:
        audio = Summary.Audio(
            sample_rate=sound.getframerate(),
            num_channels=sound.getnchannels(),
            length_frames=sound.getnframes(),
            encoded_audio_string=data,
            content_type="audio/wav",
        )
    return Summary(value=[Summary.Value(tag=tag, audio=audio)])


def _hparam(value: Any) -> Any:
    """The HParams tab holds numbers as doubles, and fails on one that isn't finite."""
    return (
        value
        if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**53)
        else str(value)
    )


class _Run(Run):
    can_rewind = True

    def __init__(self, folder: Path, sizes: dict[str, int], revision: int) -> None:
        found = sorted(folder.glob(_FILES))
        self.is_empty = not sizes
        for path in found:
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        self._name = _file_name(
            max([int(time.time()), *(int(path.name.split(".")[-2]) + 1 for path in found)])
        )
        self._file = (folder / self._name).open("xb")
        self._writer = RecordWriter(self._file)
        self.place = {"folder": str(folder), "sizes": sizes, "revision": revision}
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if self.is_empty:
            self.rewind(
                0
            )  # A reader takes a run's first START for its start, and only later ones for a purge.
        self._flush()

    def _add(self, event: Event) -> None:
        self._writer.write(event.SerializeToString())

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.place["sizes"] = self.place["sizes"] | {self._name: self._file.tell()}

    def _note(self, *summaries: Summary) -> None:
        """Texts have a step too, and the newest is shown first."""
        for summary in summaries:
            self._add(Event(wall_time=time.time(), step=self.place["revision"], summary=summary))
        self.place["revision"] += 1
        self._flush()

    def rewind(self, position: int) -> float:
        self._add(
            Event(
                wall_time=time.time(),
                step=position,
                session_log=SessionLog(status=SessionLog.START),
            )
        )
        self._flush()
        return position

    def describe(self, about: About) -> None:
        facts = {
            "XP": about.sig,
            "name": about.name,
            "grid": about.grid,
            "tags": ", ".join(about.tags),
        }
        lines = [f"{key}: {value}" for key, value in facts.items() if value]
        hparams = {key: _hparam(value) for key, value in about.settings.items()}
        self._note(
            _text("orch/about", "\n".join([*lines, *about.notes])),
            _text("orch/config", about.config_text),
            hparams_pb(hparams, trial_id=about.run_id, start_time_secs=about.started),
        )

    def write(self, points: Sequence[Point]) -> None:
        event = None
        for position, wall_time, value, track, _ in points:
            if track.kind == MEDIA:
                self._add(
                    Event(wall_time=wall_time, step=position, summary=_media(track.name, value))
                )
                continue
            if event is None or event.step != position:
                if event:
                    self._add(event)
                event = Event(wall_time=wall_time, step=position)
            event.summary.value.add(tag=track.name, simple_value=value)
        if event:
            self._add(event)
        self._flush()

    def set_state(self, about: About) -> None:
        summaries = [_text("orch/state", about.state_text)]
        if (
            about.state == State.COMPLETED
        ):  # The HParams tab keeps a run's first ending, and any other may be retried.
            end = plugin_data_pb2.SessionEndInfo(
                status=api_pb2.STATUS_SUCCESS, end_time_secs=about.ended or 0
            )
            data = metadata.create_summary_metadata(
                plugin_data_pb2.HParamsPluginData(session_end_info=end)
            )
            value = Summary.Value(
                tag=metadata.SESSION_END_INFO_TAG, metadata=data, tensor=metadata.NULL_TENSOR
            )
            summaries.append(Summary(value=[value]))
        self._note(*summaries)

    def close(self) -> None:
        self._file.close()


class Destination(Tracker):
    def __init__(self, default: Path, project: str) -> None:
        self._folder = Path(os.environ.get(VARIABLE) or default).expanduser().resolve()
        self._folder.mkdir(parents=True, exist_ok=True)
        self.destination, self.key = str(self._folder), f"tensorboard {self._folder}"

    def still_has(self, place: Place) -> bool:
        try:
            return all(
                os.path.getsize(f"{place['folder']}/{name}") >= size
                for name, size in place["sizes"].items()
            )
        except (OSError, KeyError):
            return False

    def open(self, about: About, place: Place) -> Run:
        is_open = audience_for(
            self._folder, [about.folder]
        ).is_everyone  # The folder's name shows to all.
        name = f"{about.run_id} {about.name}" if is_open else about.run_id
        own = self._folder / _folder_name(about.grid or "") / _folder_name(name)
        sizes = place["sizes"] if self.still_has(place) else {}
        folder = Path(place.get("folder", own))
        folder.mkdir(parents=True, exist_ok=True)
        keep_private(about, folder)
        return _Run(folder, sizes, place.get("revision", 0))
