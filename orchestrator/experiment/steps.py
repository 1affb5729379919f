"""Step metrics: each training attempt appends to a file of its own.

A file's header has the step that its attempt resumed after, and how long the earlier attempts'
files were then. Readers drop what a later attempt superseded. So whatever a worker writes after
it was given up for dead is never read, and no lock is needed.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RecordError
from ..util import records
from . import files, journal
from .journal import Journal, Row
from .series import Series, fits_a_float, series_by_metric
from .step_rows import (
    MAX_STEP,
    MAX_TAIL_BYTES,
    Newest,
    is_epoch_end,
    is_redone,
    is_step,
    newest_in,
    newest_points,
    note_newest,
    read_header,
)

_NEWEST_EVERY_ROWS = 50
_FLUSH_BYTES = 1 << 16
_MAX_HOLES = 16


def _training_folders(attempts: Path) -> list[Path]:
    names = [name for name in records.names_in(attempts) if name.isascii() and name.isdigit()]
    return [attempts / name for name in sorted(names, key=int)]


def _sizes_before(attempt_folder: Path) -> dict[str, int]:
    """Return how long the steps file of each earlier training attempt is."""
    if not attempt_folder.name.isdigit():
        return {}
    sizes = {}
    for folder in _training_folders(attempt_folder.parent):
        if int(folder.name) < int(attempt_folder.name):
            # Opened, since NFS answers a bare stat from its cache.
            with suppress(RecordError), journal.opened(folder / files.STEPS) as file:
                sizes[folder.name] = file.seek(0, os.SEEK_END) if file else 0
    return sizes


class StepWriter(Journal):
    """Writes the steps of an attempt. They supersede earlier attempts' after `first_step`.

    If that is `MAX_STEP`, each metric's own first step supersedes only that metric's.
    """

    def __init__(self, attempt_folder: Path, first_step: int) -> None:
        sizes = _sizes_before(attempt_folder)
        path = attempt_folder / files.STEPS
        super().__init__(path, first_step=first_step, sizes=sizes, has_newest=True)
        self.names: set[str] = set()
        """The metrics that `write` was given."""
        self._is_by_metric = first_step == MAX_STEP
        self._has_earlier = any(sizes.values())
        self._begun: set[str] = set()
        self._newest: Newest = {}
        self._rows_since_newest = 0
        if attempt_folder.name.isdigit():
            with suppress(RecordError):
                points = newest_points(attempt_folder.parent.parent, int(attempt_folder.name))
                self._newest = {name: at for name, at in points.items() if at[0] <= first_step}
        self._add_newest()
        with suppress(OSError):  # The next flush tries again, and tells.
            self.flush()

    def add(self, row: Row) -> None:
        super().add(row)
        note_newest(self._newest, row)
        self._rows_since_newest += 1
        if self._rows_since_newest >= max(_NEWEST_EVERY_ROWS, len(self._newest)):
            self._add_newest()

    def _add_newest(self) -> None:
        self._rows_since_newest = 0
        if self._newest:
            super().add({"newest": self._newest})

    def close(self) -> None:
        if self._rows_since_newest:
            self._add_newest()
        super().close()

    def write(self, step: int, metrics: Mapping[str, float], when: float | None = None) -> None:
        """Add a step. Metrics called `step` or `time` are stored as `step_` and `time_`."""
        self.names.update(metrics)
        self._write(step, metrics, when, self._is_by_metric)

    def write_point(self, step: int, name: str, value: float, when: float) -> None:
        """Add a point of a metric that may count steps in its own way, such as by epochs."""
        self._write(step, {name: value}, when, is_by_metric=True)

    def _write(
        self, step: int, metrics: Mapping[str, float], when: float | None, is_by_metric: bool
    ) -> None:
        if "step" in metrics or "time" in metrics:
            metrics = {
                f"{key}_" if key in ("step", "time") else key: value
                for key, value in metrics.items()
            }
        if is_by_metric and self._has_earlier:
            for name in metrics.keys() - self._begun:
                self._begun.add(name)
                self.add({"redone": name, "after": step - 1})
        self.add({"step": step, "time": round(time.time() if when is None else when, 4), **metrics})
        if len(self.waiting) > _FLUSH_BYTES:
            with suppress(OSError):
                self.flush()

    def end_epoch(self, epoch: int, step: int) -> None:
        self.add({"ended_epoch": epoch, "at": step})


@dataclass
class Span:
    """The part of an attempt's steps file that no later attempt has superseded."""

    path: Path
    identity: Any
    """Tells the file from one that had its path before the XP was cleared."""
    first_step: int
    last_step: float
    end: int
    """The offset at which the part ends."""


def spans(xp_folder: Path, last_attempt: float = math.inf) -> list[Span]:
    """Return the spans of the attempts up to `last_attempt` that recorded steps, oldest first."""
    newest_first, last_step = [], math.inf
    ends: dict[str, int] = {}
    for folder in reversed(_training_folders(Path(xp_folder, files.ATTEMPTS))):
        if int(folder.name) > last_attempt:
            continue
        path = folder / files.STEPS
        with journal.opened(path) as file:
            header = read_header(file, path) if file else None
            if file is None or header is None:
                continue
            size = file.seek(0, os.SEEK_END)
        end = min(size, ends.get(folder.name, size))
        newest_first.append(Span(path, header.get("id"), header["first_step"], last_step, end))
        last_step = min(last_step, header["first_step"])
        if isinstance(header.get("sizes"), dict):
            ends |= {name: size for name, size in header["sizes"].items() if isinstance(size, int)}
    return newest_first[::-1]


def _blocks(span: Span, start: int = 0) -> Iterator[bytes]:
    if start < span.end:
        with journal.opened(span.path) as file:
            yield from journal.blocks(file, start, span.end) if file else ()


class _Parsed(NamedTuple):
    steps: list[Row]
    epoch_ends: dict[int, int]
    redone: dict[str, int]
    """The step after which each of these metrics' points in earlier blocks are dropped."""


def _parse(block: bytes, last_step: float) -> _Parsed:
    """Return what a block says of the steps up to `last_step`."""
    steps, ends = [], {}
    redone: dict[str, int] = {}
    for row in journal.parse(block):
        if is_step(row):
            if row["step"] <= last_step:
                steps.append(row)
        elif is_epoch_end(row) and row["at"] <= last_step:
            ends[row["ended_epoch"]] = row["at"]
        elif is_redone(row):
            redone[row["redone"]] = min(row["after"], redone.get(row["redone"], MAX_STEP))
    return _Parsed(steps, ends, redone)


class StepReader:
    """An XP's step metrics, as of the last `refresh`. It starts empty."""

    def __init__(self, xp_folder: Path) -> None:
        self.xp_folder = xp_folder
        self.generation = 0
        """Goes up when points were dropped or replaced, and not just appended."""
        self._reset()

    def _reset(self) -> None:
        self.series: dict[str, Series] = {}
        self.epoch_ends: dict[int, int] = {}
        self._spans: list[Span] = []
        self._offsets: dict[Path, int] = {}
        """How far each file has been read."""
        self._holes: list[tuple[Path, int]] = []
        """Where NULs were read, which NFS fills in when the writer's pages arrive."""

    def refresh(self) -> bool:
        """Read what is new, and return whether anything changed."""
        current, generation, has_grown = spans(self.xp_folder), self.generation, False
        if not self._is_start_of(current):
            self.generation += bool(self.series or self.epoch_ends)
            self._reset()
        known, self._spans = len(self._spans), current
        if 0 < known < len(current):
            self._drop_after(current[known - 1].last_step)
        for span in current:
            for block in _blocks(span, self._offsets.setdefault(span.path, 0)):
                has_grown |= self._add(block, span)
        return has_grown or self.generation != generation

    def _is_start_of(self, current: list[Span]) -> bool:
        """Whether all that has been read is still so in the files."""
        known = [(span.path, span.identity) for span in self._spans]
        if [(span.path, span.identity) for span in current[: len(known)]] != known:
            return False
        if any(self._offsets.get(span.path, 0) > span.end for span in current):
            return False
        for path, offset in self._holes:
            with journal.opened(path) as file:
                if file is None or os.pread(file.fileno(), 1, offset) != b"\0":
                    return False
        return True

    def _drop_after(self, step: float) -> None:
        shortened = [series for series in self.series.values() if series.drop_after(step)]
        self.series = {name: series for name, series in self.series.items() if series}
        ends = {epoch: end for epoch, end in self.epoch_ends.items() if end <= step}
        if shortened or ends != self.epoch_ends:
            self.generation += 1
        self.epoch_ends = ends

    def _add(self, block: bytes, span: Span) -> bool:
        """Take in a block, and return whether it had any points or ends of epochs."""
        rows, ends, redone = _parse(block, span.last_step)
        for name in redone.keys() & self.series.keys():
            self.generation += self.series[name].drop_after(redone[name])
            if not self.series[name]:
                del self.series[name]
        self.epoch_ends |= ends
        new_points, has_replaced = series_by_metric(rows), False
        for name, points in new_points.items():
            has_replaced |= self.series.setdefault(name, Series()).extend(points)
        self.generation += has_replaced
        if b"\0" in block:
            self._holes.append((span.path, self._offsets[span.path] + block.index(b"\0")))
            del self._holes[:-_MAX_HOLES]
        self._offsets[span.path] += len(block)
        return bool(new_points or ends)


def read_steps(xp_folder: Path) -> dict[str, Series]:
    """Return each of an XP's step metrics, with its `steps`, `values` and `times`.

    Args:
        xp_folder: The XP's folder, such as `status.folder`.
    """
    reader = StepReader(xp_folder)
    reader.refresh()
    return reader.series


def epoch_ends(xp_folder: Path, last_attempt: float = math.inf) -> dict[int, int]:
    """Return the step at which each epoch, counted from 1, ended, where that was recorded."""
    ends: dict[int, int] = {}
    for span in spans(xp_folder, last_attempt):
        for block in _blocks(span):
            ends |= _parse(block, span.last_step).epoch_ends
    return ends


def newest_steps(xp_folder: Path, last_attempt: int) -> dict[str, Any]:
    """Return each step metric's newest value, and the last step as "step". Empty without steps.

    It reads only the end of one file. A metric whose newest point a later attempt has dropped is
    missing until it is logged again, unless that leaves none at all.

    Args:
        xp_folder: The XP's folder.
        last_attempt: The number of its newest training attempt.
    """
    points = newest_points(xp_folder, last_attempt)
    if not points and last_attempt > 1:
        all_series = read_steps(xp_folder).items()
        points = {name: (series.steps[-1], series.values[-1]) for name, series in all_series}
    if not points:
        return {}
    values = {name: value for name, (_, value) in points.items()}
    return {"step": max(step for step, _ in points.values()), **values}


def furthest_step(xp_folder: Path, last_attempt: int) -> int:
    """Return the highest step of any attempt up to this one, even if it was redone. -1 if none."""
    folders = (Path(xp_folder, files.ATTEMPTS, str(n)) for n in range(1, last_attempt + 1))
    of_each = filter(None, (newest_in(folder / files.STEPS) for folder in folders))
    return max((step for points in of_each for step, _ in points.values()), default=-1)


def recent_steps(attempt_folder: Path, most: int = 200) -> list[Row]:
    """Return an attempt's last steps, oldest first, reading only the end of its file."""
    path = Path(attempt_folder, files.STEPS)
    with journal.opened(path) as file:
        if file is None or most <= 0:
            return []
        journal.header(file, path)  # Raises if a later orch wrote the file.
        size, tail = file.seek(0, os.SEEK_END), min(256 * (most + 1), MAX_TAIL_BYTES)
        while True:
            file.seek(max(0, size - tail))
            by_step: dict[int, Row] = defaultdict(dict)
            for row in filter(is_step, journal.parse(file.read(tail))):
                numbers = {key: value for key, value in row.items() if fits_a_float(value)}
                by_step[row["step"]] |= numbers
            if len(by_step) > most or tail >= min(size, MAX_TAIL_BYTES):
                return [by_step[step] for step in sorted(by_step)[-most:]]
            tail = min(4 * tail, MAX_TAIL_BYTES)


def inherited(xp_folder: Path, last_attempt: float, last_step: int) -> Iterator[list[Row]]:
    """Yield, in batches, the rows that led up to a checkpoint, for the file of an XP it starts."""
    for span in spans(xp_folder, last_attempt):
        for block in _blocks(span):
            rows, ends, _ = _parse(block, min(last_step, span.last_step))
            yield rows + [{"ended_epoch": epoch, "at": step} for epoch, step in ends.items()]
