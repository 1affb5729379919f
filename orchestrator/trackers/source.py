"""An XP as every tracker gets it: what it is, and its metrics and media as tracks of points."""

import hashlib
import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RecordError
from ..experiment.annotations import notes_of, tags_of
from ..experiment.attempt import TRAIN, Attempt, mode_of
from ..experiment.config import Config, leaves
from ..experiment.files import ATTEMPTS, MEDIA_INDEX, STEPS, XP_RESULT
from ..experiment.media import list_media
from ..experiment.results import result_metrics
from ..experiment.state import State
from ..experiment.steps import StepReader
from ..experiment.store import Store
from ..experiment.xp import XP
from ..states.names import name_of
from ..states.status import Status
from ..text import printable
from ..util import records
from . import configs

KINDS = EPOCH, STEP, MEDIA = "epoch", "step", "media"

_Rows = list[tuple[int, Any, float]]
"""The position, value and time of each point of a track."""


@dataclass(eq=False)
class Track:
    """One metric, or the media of one key. The positions are epochs or steps, and strictly rise."""

    kind: str
    name: str
    positions: Sequence[int]
    values: Sequence[Any]
    times: Sequence[float]

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}"


class Point(NamedTuple):
    position: int
    time: float
    value: Any
    track: Track
    number: int
    """Its index in the track."""


@dataclass
class RunInfo:
    """All that a tracker is told of an XP besides its points."""

    run_id: str
    sig: str
    name: str
    folder: str
    grid: str | None
    tags: list[str]
    notes: list[str]
    config_text: str = field(repr=False)
    """Unresolved, so that it holds no secret from the environment."""
    state: State
    reason: str | None
    started: float
    ended: float | None

    @property
    def title(self) -> str:
        return f"{self.sig} {self.name}".strip()

    @property
    def is_over(self) -> bool:
        return self.state in (State.COMPLETED, State.PRUNED, State.FAILED, State.CANCELLED)

    @property
    def state_text(self) -> str:
        return f"{self.state}: {self.reason}" if self.reason else str(self.state)

    @cached_property
    def config(self) -> Config:
        return configs.as_json(configs.parse(self.config_text, self.sig))

    @property
    def settings(self) -> dict[str, Any]:
        """The config by dotted key."""
        return dict(leaves(self.config))

    @cached_property
    def digest(self) -> str:
        """A hash of what `TrackerRun.describe` sends."""
        return _hash(self.name, self.folder, self.grid, self.tags, self.notes, self.config_text)


def grids_by_sig(store: Store) -> dict[str, str]:
    """Return each XP's grid. Of several that want an XP, it is the first by name."""
    grids: dict[str, str] = {}
    for name in reversed(store.grid_names()):
        with suppress(RecordError):
            if membership := store.membership(name):
                grids |= dict.fromkeys(membership.sigs, name)
    return grids


class RunSource:
    """Reads an XP for the trackers. It keeps the steps that it has read, and reads only new ones.

    Call `info` before `fingerprint` and `tracks`, which use the start and the result it has read.
    """

    def __init__(self, xp: XP) -> None:
        self.xp = xp
        self.run_id = f"{xp.sig}-{_hash(xp.identity.digest, xp.identity.created)[:6]}"
        """The same for all attempts, and another once the XP has been cleared."""
        self._steps = StepReader(xp.folder)
        self._started = 0.0
        self._result: dict[str, Any] | None = None
        """The metrics of an XP that only runs one stage, and so has no history."""

    def is_cleared(self) -> bool:
        """Whether the folder holds another XP of this signature than the one that was read."""
        is_orchs = self.xp.identity.digest != ""
        return is_orchs and XP(self.xp.folder).stored_identity() != self.xp.identity

    def info(self, status: Status, grid: str | None) -> RunInfo | None:
        """Describe the XP. None if it never started, or stands for a checkpoint from elsewhere."""
        if mode_of(status.kind):
            return None
        attempts = [attempt for attempt in self.xp.attempts() if attempt.spec.kind == status.kind]
        started = self._start_time(status, attempts)
        if started is None:
            return None
        self._started = started
        if status.kind != TRAIN and attempts and (heartbeat := attempts[-1].heartbeat()):
            self._result = heartbeat.result and {status.kind: heartbeat.result}
        exit_record = attempts[-1].exit_record() if attempts else None
        delta = [[key, configs.without_credentials(value, key)] for key, value in status.delta]
        return RunInfo(
            run_id=self.run_id,
            sig=self.xp.sig,
            name=printable(name_of(delta)),
            folder=printable(str(self.xp.folder)),
            grid=grid and printable(grid),
            tags=[printable(tag) for tag in tags_of(self.xp.folder)],
            notes=[configs.encodable(note.text) for note in notes_of(self.xp.folder)],
            config_text=configs.shareable_text(status),
            state=status.state,
            reason=status.reason and printable(status.reason),
            started=started,
            ended=exit_record.time if exit_record else None,
        )

    def _start_time(self, status: Status, attempts: list[Attempt]) -> float | None:
        for attempt in attempts:
            if heartbeat := attempt.heartbeat():
                return heartbeat.started
        history = self.xp.history_path
        if history.exists() or status.state in (State.RUNNING, State.COMPLETED, State.FAILED):
            return attempts[0].spec.created if attempts else history.stat().st_mtime
        return None

    def fingerprint(self, info: RunInfo) -> str:
        """Return a hash that changes whenever there is something to send. It reads no metrics."""
        attempts, stamps = self.xp.folder / ATTEMPTS, []
        names = sorted(records.names_in(attempts))
        journals = [attempts / name / file for name in names for file in (STEPS, MEDIA_INDEX)]
        for path in (self.xp.history_path, self.xp.folder / XP_RESULT, *journals):
            with suppress(FileNotFoundError, NotADirectoryError):
                stamps.append(_stamp(path))
        return _hash(info.digest, info.state_text, self._result, stamps)

    def tracks(self) -> dict[str, Track]:
        """Return all the XP's tracks, by key."""
        self._steps.refresh()
        of_steps = [
            Track(STEP, printable(f"{STEP}/{name}"), series.steps, series.values, series.times)
            for name, series in self._steps.series.items()
        ]
        return {track.key: track for track in (*self._epochs(), *of_steps, *self._media())}

    def _epochs(self) -> list[Track]:
        """The history has no times, so an epoch's is its last step's, or goes by its durations."""
        rows: dict[str, _Rows] = defaultdict(list)
        time, epoch_ends = self._started, self._steps.epoch_ends
        series = max(self._steps.series.values(), key=len, default=None)
        history = [self._result] if self._result else self.xp.history()
        if result := result_metrics(self.xp.folder, history):  # It is one point, at the last epoch.
            history = [*history[:-1], (history[-1] if history else {}) | result]
        for epoch, entry in enumerate(history, 1):
            values = {_epoch_metric_name(name): value for name, value in _numbers(entry)}
            if series and epoch in epoch_ends:
                last_step = min(bisect_left(series.steps, epoch_ends[epoch]), len(series) - 1)
                time = series.times[last_step]
            else:
                durations = (value for name, value in values.items() if name.endswith("/duration"))
                time += math.fsum(seconds for seconds in durations if 0 < seconds < 1e8)
            for name, value in values.items():
                rows[name].append((epoch, value, time))
        return _tracks(EPOCH, rows)

    def _media(self) -> list[Track]:
        """A file is at its step, or else its epoch, and in any case after the one before."""
        rows: dict[str, _Rows] = defaultdict(list)
        for media in list_media(self.xp.folder):
            track = rows[printable("/".join(filter(None, [media.kind, media.stage, media.key])))]
            position = (media.epoch or 0) if media.step is None else media.step
            first_free = track[-1][0] + 1 if track else 0
            track.append((max(position, first_free), media, media.time))
        return _tracks(MEDIA, rows)


def _hash(*parts: Any) -> str:
    return hashlib.sha1(ascii(parts).encode()).hexdigest()


def _numbers(metrics: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the metrics that a float can hold, with `/` between the parts of their names."""
    for key, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308):
            yield f"{prefix}{key}", float(value)


def _epoch_metric_name(name: str) -> str:
    """Keep a name out of `step/`, which is for step metrics, and of `orch/`, which is orch's."""
    is_reserved = name.startswith((f"{STEP}/", "orch/"))
    return printable(f"epoch/{name}" if is_reserved else name or "unnamed")


def _tracks(kind: str, rows: dict[str, _Rows]) -> list[Track]:
    return [Track(kind, name, *zip(*points, strict=True)) for name, points in rows.items()]


def _stamp(path: Path) -> tuple[int, int]:
    """Return a file's size and time. It is opened, since NFS answers a bare stat from its cache."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        stat = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return stat.st_size, stat.st_mtime_ns
