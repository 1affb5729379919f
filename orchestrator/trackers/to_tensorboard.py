"""TensorBoard: a folder of event files for each XP.

`EventFileWriter` isn't used, since its thread leaves it unknown what has reached the disk. Each
sync starts a file, and first cuts off whatever a killed one wrote past the ledger's account.
"""

import os
import re
import struct
import time
import wave
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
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
from .base import Place, Tracker, TrackerRun, keep_private
from .source import MEDIA, Point, RunInfo

VARIABLE = "ORCH_TENSORBOARD_DIR"
_FILE_NAME = "events.out.tfevents.{}.orch"


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w=.,+-]+", "_", text, flags=re.ASCII)[:100].strip("._")


def _text(tag: str, text: str) -> Summary:
    """Return text as an indented block, which TensorBoard's Markdown leaves as it is."""
    return text_pb(tag, "\n".join(f"    {line}" for line in text.splitlines()))


def _media(tag: str, media: Media) -> Summary:
    data = media.path.read_bytes()
    if media.kind == "text":
        return _text(tag, data.decode(errors="replace"))
    if media.kind == "image":
        width, height = struct.unpack(">II", data[16:24])  # From the PNG's header.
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
    """Return a value for the HParams tab, which holds only finite doubles and text."""
    is_double = isinstance(value, int | float) and abs(value) < 2**53
    return value if is_double else str(value)


def _successful_end(ended: float) -> Summary:
    end = plugin_data_pb2.SessionEndInfo(status=api_pb2.STATUS_SUCCESS, end_time_secs=ended)
    data = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=end))
    tag = metadata.SESSION_END_INFO_TAG
    return Summary(value=[Summary.Value(tag=tag, metadata=data, tensor=metadata.NULL_TENSOR)])


class _TensorBoardRun(TrackerRun):
    can_rewind = True

    def __init__(self, folder: Path, sizes: dict[str, int], revision: int) -> None:
        """`sizes` has the bytes that the ledger accounts for in each file of the folder."""
        self.is_empty = not sizes
        self.place = {"folder": str(folder), "sizes": sizes, "revision": revision}
        serial = int(time.time())
        for path in sorted(folder.glob(_FILE_NAME.format("*"))):
            serial = max(serial, int(path.name.split(".")[-2]) + 1)
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        self._name = _FILE_NAME.format(f"{serial:010}")  # They are read in the order of names.
        self._file = (folder / self._name).open("xb")
        self._writer = RecordWriter(self._file)
        self._add(wall_time=time.time(), file_version="brain.Event:2")
        if self.is_empty:  # A reader takes only the STARTs after a run's first for a purge.
            self.rewind(0)
        self._flush()

    def _add(self, **fields: Any) -> None:
        self._writer.write(Event(**fields).SerializeToString())

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.place["sizes"] = self.place["sizes"] | {self._name: self._file.tell()}

    def _add_revision(self, *summaries: Summary) -> None:
        """Add texts at a step of their own, as the newest step is shown first."""
        for summary in summaries:
            self._add(wall_time=time.time(), step=self.place["revision"], summary=summary)
        self.place["revision"] += 1
        self._flush()

    def rewind(self, position: int) -> float:
        start = SessionLog(status=SessionLog.START)
        self._add(wall_time=time.time(), step=position, session_log=start)
        self._flush()
        return position

    def describe(self, info: RunInfo) -> None:
        facts = {"XP": info.sig, "name": info.name, "grid": info.grid, "tags": ", ".join(info.tags)}
        lines = [f"{key}: {value}" for key, value in facts.items() if value]
        hparams = {key: _hparam(value) for key, value in info.settings.items()}
        self._add_revision(
            _text("orch/about", "\n".join([*lines, *info.notes])),
            _text("orch/config", info.config_text),
            hparams_pb(hparams, trial_id=info.run_id, start_time_secs=info.started),
        )

    def write(self, points: Sequence[Point]) -> None:
        if points[0].track.kind == MEDIA:
            for point in points:
                summary = _media(point.track.name, point.value)
                self._add(wall_time=point.time, step=point.position, summary=summary)
        else:
            for position, group in groupby(points, attrgetter("position")):
                row, summary = list(group), Summary()
                for point in row:
                    summary.value.add(tag=point.track.name, simple_value=point.value)
                self._add(wall_time=row[0].time, step=position, summary=summary)
        self._flush()

    def set_state(self, info: RunInfo) -> None:
        summaries = [_text("orch/state", info.state_text)]
        # The HParams tab keeps a run's first ending, and any but this one may be retried.
        if info.state == State.COMPLETED:
            summaries.append(_successful_end(info.ended or 0))
        self._add_revision(*summaries)

    def close(self) -> None:
        self._file.close()


class TensorBoardTracker(Tracker):
    """The folder that ORCH_TENSORBOARD_DIR names, or else one in the XP folder."""

    def __init__(self, default: Path, project: str) -> None:
        self._folder = Path(os.environ.get(VARIABLE) or default).expanduser().resolve()
        self._folder.mkdir(parents=True, exist_ok=True)
        self.destination, self.key = str(self._folder), f"tensorboard {self._folder}"

    def still_has(self, place: Place) -> bool:
        try:
            folder, sizes = place["folder"], place["sizes"]
            return all(os.path.getsize(f"{folder}/{name}") >= size for name, size in sizes.items())
        except (OSError, KeyError):
            return False

    def open(self, info: RunInfo, place: Place) -> TrackerRun:
        # A folder's name shows to all, so that of a private XP is only its id.
        is_public = audience_for(self._folder, [info.folder]).is_everyone
        name = f"{info.run_id} {info.name}" if is_public else info.run_id
        new_folder = self._folder / _folder_name(info.grid or "") / _folder_name(name)
        sizes = place["sizes"] if self.still_has(place) else {}
        folder = Path(place.get("folder", new_folder))
        folder.mkdir(parents=True, exist_ok=True)
        keep_private(info, folder)
        return _TensorBoardRun(folder, sizes, place.get("revision", 0))
