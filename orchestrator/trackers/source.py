"""An XP as every tracker gets it: what it is, and its metrics and media as tracks of points."""

import hashlib
import math
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import RecordError
from ..experiment import media, steps
from ..experiment.annotations import notes_of, tags_of
from ..experiment.attempt import TRAIN, mode_of
from ..experiment.config import Config, from_yaml, leaves, to_yaml
from ..experiment.files import ATTEMPTS, HISTORY, MEDIA_INDEX, STEPS
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..secrets import without_typed_credentials
from ..states.names import name_of
from ..states.status import Status
from ..text import masked, printable
from ..util import records

KINDS = EPOCH, STEP, MEDIA = "epoch", "step", "media"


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


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    """As JSON holds it, apart from NaN and infinities."""
    if isinstance(value, dict):
        return {_encodable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | float) else _encodable(str(value))


def _masked(value: Any, key: str = "") -> Any:
    """A tracker's server has readers of its own, so it gets no credential that is typed into a config."""
    if isinstance(value, dict):
        return {name: _masked(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, key) for item in value]
    return without_typed_credentials(key, masked(value)) if isinstance(value, str) else value


def _hash(*parts: Any) -> str:
    return hashlib.sha1(ascii(parts).encode()).hexdigest()


@dataclass
class About:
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
        return self.state in (State.COMPLETED, State.FAILED, State.CANCELLED)

    @property
    def state_text(self) -> str:
        return f"{self.state}: {self.reason}" if self.reason else str(self.state)

    @cached_property
    def config(self) -> Config:
        return _plain(_parsed(self.config_text, self.sig))

    @property
    def settings(self) -> dict[str, Any]:
        return dict(leaves(self.config))

    @cached_property
    def digest(self) -> str:
        return _hash(self.name, self.folder, self.grid, self.tags, self.notes, self.config_text)


def _parsed(text: str, sig: str) -> Config:
    with suppress(yaml.YAMLError, ValueError):
        if isinstance(config := from_yaml(text), dict):
            return config
    raise RecordError(f"The stored config of XP {sig} can't be read: it is not a mapping in YAML")


def _config_text(status: Status) -> str:
    """The newest attempt's. Of an XP that only Dora has run, what Dora kept."""
    if status.attempt and status.attempt.number:
        return status.attempt.spec.config
    return to_yaml(status.xp.frozen_config() or dict(map(tuple, status.delta)))


def _shareable_config_text(status: Status) -> str:
    text = _config_text(status)
    if (
        _masked(text) == text and "passw" not in text.lower()
    ):  # Without quotes, a password looks like any word.
        return text  # Most configs needn't be parsed.
    config = _parsed(text, status.sig)
    shareable = _masked(config)
    return text if repr(shareable) == repr(config) else to_yaml(shareable)


def config_of(status: Status) -> Config:
    return _parsed(_config_text(status), status.sig)


def grids_by_sig(store: Store) -> dict[str, str]:
    """Of several grids that want an XP, the first by name."""
    grids: dict[str, str] = {}
    for name in reversed(store.grid_names()):
        with suppress(RecordError):
            if membership := store.membership(name):
                grids |= dict.fromkeys(membership.sigs, name)
    return grids


def _numbers(metrics: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308):
            yield f"{prefix}{key}", float(value)


def _free_name(name: str) -> str:
    """`step/` is for step metrics, and `orch/` for orch's own entries."""
    return printable(
        f"epoch/{name}" if name.startswith((f"{STEP}/", "orch/")) else name or "unnamed"
    )


def _tracks(kind: str, points: dict[str, list[tuple[int, Any, float]]]) -> Iterator[Track]:
    return (Track(kind, name, *zip(*rows, strict=True)) for name, rows in points.items())


class Source:
    """It keeps the steps that it has read, and reads only what is new."""

    def __init__(self, xp: XP) -> None:
        self.xp, self._steps = xp, steps.StepReader(xp.folder)
        identity = xp.identity
        self.run_id = f"{xp.sig}-{_hash(identity.digest, identity.created)[:6]}"
        """The same for all attempts, and another once the XP has been cleared."""
        self._started = 0.0
        self._result: dict[str, Any] | None = None

    def is_cleared(self) -> bool:
        return (
            XP(self.xp.folder).stored_identity() != self.xp.identity
            and self.xp.identity.digest != ""
        )

    def about(self, status: Status, grid: str | None) -> About | None:
        """None if it has never started, or only stands for a checkpoint from elsewhere."""
        if mode_of(status.kind):
            return None
        folder, own = (
            self.xp.folder,
            [one for one in self.xp.attempts() if one.spec.kind == status.kind],
        )
        exit_record, heartbeat = (
            own[-1].exit_record() if own else None,
            next(filter(None, (one.heartbeat() for one in own)), None),
        )
        history = folder / HISTORY
        if not (
            heartbeat
            or history.exists()
            or status.state in (State.RUNNING, State.COMPLETED, State.FAILED)
        ):
            return None
        self._started = (
            heartbeat.started
            if heartbeat
            else own[0].spec.created
            if own
            else history.stat().st_mtime
        )
        if status.kind != TRAIN and own and (last := own[-1].heartbeat()):
            self._result = last.result and {status.kind: last.result}
        return About(
            run_id=self.run_id,
            sig=self.xp.sig,
            name=printable(name_of([[key, _masked(value, key)] for key, value in status.delta])),
            folder=printable(str(folder)),
            grid=grid and printable(grid),
            tags=[printable(tag) for tag in tags_of(folder)],
            notes=[_encodable(note.text) for note in notes_of(folder)],
            config_text=_encodable(_shareable_config_text(status)),
            state=status.state,
            reason=status.reason and printable(status.reason),
            started=self._started,
            ended=exit_record.time if exit_record else None,
        )

    def fingerprint(self, about: About) -> str:
        """It changes whenever there is something to send, and takes no reading of metrics."""
        attempts, stamps = self.xp.folder / ATTEMPTS, []
        names = sorted(records.names_in(attempts))
        journals = (attempts / name / file for name in names for file in (STEPS, MEDIA_INDEX))
        for path in (self.xp.history_path, *journals):
            with suppress(FileNotFoundError, NotADirectoryError):
                stamps.append(_stamp(path))
        return _hash(about.digest, about.state_text, self._result, stamps)

    def tracks(self) -> dict[str, Track]:
        self._steps.refresh()
        of_steps = [
            Track(STEP, printable(f"{STEP}/{name}"), series.steps, series.values, series.times)
            for name, series in self._steps.series.items()
        ]
        return {track.key: track for track in (*self._epochs(), *of_steps, *self._media())}

    def _epochs(self) -> Iterator[Track]:
        """The history has no times. An epoch gets that of its last step, or else goes by the stages' durations."""
        points: dict[str, list[tuple[int, Any, float]]] = {}
        time, series = self._started, max(self._steps.series.values(), key=len, default=None)
        for epoch, entry in enumerate([self._result] if self._result else self.xp.history(), 1):
            values = {_free_name(name): value for name, value in _numbers(entry)}
            if series and epoch in self._steps.epoch_ends:
                time = series.times[
                    min(bisect_left(series.steps, self._steps.epoch_ends[epoch]), len(series) - 1)
                ]
            else:
                durations = (value for name, value in values.items() if name.endswith("/duration"))
                time += math.fsum(seconds for seconds in durations if 0 < seconds < 1e8)
            for name, value in values.items():
                points.setdefault(name, []).append((epoch, value, time))
        return _tracks(EPOCH, points)

    def _media(self) -> Iterator[Track]:
        """Each is at its step, or else its epoch, or else just after the one before."""
        points: dict[str, list[tuple[int, Any, float]]] = {}
        for one in media.list_media(self.xp.folder):
            rows = points.setdefault(
                printable("/".join(filter(None, [one.kind, one.stage, one.key]))), []
            )
            position = one.epoch or 0 if one.step is None else one.step
            rows.append((max(position, rows[-1][0] + 1 if rows else 0), one, one.time))
        return _tracks(MEDIA, points)


def _stamp(path: Path) -> tuple[int, int]:
    """The file is opened, since NFS answers a bare stat from its cache."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        stat = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return stat.st_size, stat.st_mtime_ns
