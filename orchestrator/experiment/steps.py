"""Step metrics. Each training attempt appends to a file of its own, and readers drop what a later one superseded.

A file's header has the step that its attempt resumed after, and how long the earlier attempts' files were then. So
whatever a worker writes after it was given up for dead is never read, and no lock is needed.
"""

import math
import os
import re
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from operator import itemgetter, lt
from pathlib import Path
from typing import IO, Any

from ..errors import RecordError
from ..util import records
from . import journal
from .journal import Journal, Row

FILE = "steps.jsonl"
MAX_STEP = 2**63 - 1

_FLUSH_BYTES = 1 << 16
_MAX_TAIL_BYTES = 16 << 20
_MAX_HOLES = 16
_EPOCH_END = re.compile(rb'\{"ended_epoch":(\d{1,18}),"at":(\d{1,18})\}\n')


def _numbered(attempts: Path) -> list[Path]:
    names = [name for name in records.names_in(attempts) if name.isascii() and name.isdigit()]
    return [attempts / name for name in sorted(names, key=int)]


def _sizes_before(attempt_folder: Path) -> dict[str, int]:
    sizes = {}
    for folder in _numbered(attempt_folder.parent) if attempt_folder.name.isdigit() else ():
        if int(folder.name) < int(attempt_folder.name):
            # Opened, since NFS answers a bare stat from its cache.
            with suppress(RecordError), journal.opened(folder / FILE) as file:
                sizes[folder.name] = file.seek(0, os.SEEK_END) if file else 0
    return sizes


class StepWriter(Journal):
    """The steps of an attempt that resumed after `first_step`. It supersedes every later step of earlier attempts."""

    def __init__(self, attempt_folder: Path, first_step: int) -> None:
        super().__init__(
            attempt_folder / FILE, first_step=first_step, sizes=_sizes_before(attempt_folder)
        )
        with suppress(OSError):  # The next flush tries again, and tells.
            self.flush()

    def write(self, step: int, metrics: Mapping[str, float], when: float | None = None) -> None:
        """Metrics that are called `step` or `time` are stored as `step_` and `time_`."""
        if "step" in metrics or "time" in metrics:
            metrics = {
                f"{key}_" if key in ("step", "time") else key: value
                for key, value in metrics.items()
            }
        self.add({"step": step, "time": round(time.time() if when is None else when, 4), **metrics})
        if len(self.waiting) > _FLUSH_BYTES:
            with suppress(OSError):
                self.flush()

    def end_epoch(self, epoch: int, step: int) -> None:
        self.add({"ended_epoch": epoch, "at": step})


@dataclass
class Span:
    """The part of an attempt's file that counts."""

    path: Path
    identity: Any
    first_step: int
    size: int
    last_step: float = math.inf
    end: float = math.inf


def _is_step(row: Row) -> bool:
    step, when = row.get("step"), row.get("time")
    return (
        isinstance(step, int)
        and abs(step) <= MAX_STEP
        and isinstance(when, int | float)
        and abs(when) < 1e18
    )


def _header(file: IO[bytes], path: Path) -> Row | None:
    """If it is damaged, the first row that is whole tells where the attempt began."""
    header = journal.header(file, path)
    if header and isinstance(header.get("first_step"), int):
        return header
    rows = (row for block in journal.blocks(file, 0, math.inf) for row in journal.parse(block))
    return next(
        ({"id": row["time"], "first_step": row["step"] - 1} for row in rows if _is_step(row)), None
    )


def spans(xp_folder: Path, last_attempt: float = math.inf) -> list[Span]:
    """Those of the attempts up to `last_attempt` that have recorded steps, oldest first."""
    found, last_step, ends = [], math.inf, dict[str, float]()
    for folder in reversed(_numbered(Path(xp_folder, "attempts"))):
        if int(folder.name) > last_attempt:
            continue
        with journal.opened(path := folder / FILE) as file:
            if file is None or (header := _header(file, path)) is None:
                continue
            size, end = file.seek(0, os.SEEK_END), ends.get(folder.name, math.inf)
        found.append(Span(path, header.get("id"), header["first_step"], size, last_step, end))
        last_step = min(last_step, header["first_step"])
        if isinstance(sizes := header.get("sizes"), dict):
            ends |= {name: size for name, size in sizes.items() if isinstance(size, int)}
    return found[::-1]


def _blocks(span: Span, start: int = 0) -> Iterator[bytes]:
    if start < (end := min(span.size, span.end)):
        with journal.opened(span.path) as file:
            yield from journal.blocks(file, start, end) if file else ()


def _epoch_ends(block: bytes, last_step: float) -> dict[int, int]:
    return {
        int(epoch): int(step) for epoch, step in _EPOCH_END.findall(block) if int(step) <= last_step
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308)


@dataclass
class Series:
    """One metric's points. The steps strictly rise."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    times: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.steps)

    def _keep(self, count: int) -> None:
        del self.steps[count:], self.values[count:], self.times[count:]

    def _add(self, new: "Series", rises: bool) -> bool:
        """True if that changed points which were there. Of two values for a step, the later one stays."""
        start = size = len(self)
        if not rises or (size and new.steps[0] <= self.steps[-1]):
            start = bisect_left(self.steps, min(new.steps))
            points = zip(
                self.values[start:] + new.values, self.times[start:] + new.times, strict=True
            )
            merged = dict(zip(self.steps[start:] + new.steps, points, strict=True))
            steps = array("q", sorted(merged))
            new = Series(
                steps, *(array("d", [merged[step][part] for step in steps]) for part in (0, 1))
            )
            self._keep(start)
        self.steps += new.steps
        self.values += new.values
        self.times += new.times
        return start < size


def _column(rows: list[Row], key: str, kind: str = "d") -> "array[Any]":
    return array(kind, list(map(itemgetter(key), rows)))


def _rises(steps: "array[int]") -> bool:
    return all(map(lt, steps, steps[1:]))


def _columns(rows: list[Row], last_step: float) -> Iterator[tuple[str, Series, bool]]:
    """Each metric's points, and whether their steps rise. A metric that all rows have takes no loop in Python."""
    rows = [row for row in rows if "step" in row]
    try:
        steps, times = _column(rows, "step", "q"), _column(rows, "time")
        are_fit = max(steps, default=0) <= last_step and math.isfinite(sum(times))
    except (KeyError, TypeError, OverflowError):
        are_fit = False
    if not are_fit:
        rows = [row for row in rows if _is_step(row) and row["step"] <= last_step]
        steps, times = _column(rows, "step", "q"), _column(rows, "time")
    rises, done = _rises(steps), {"step", "time"}
    for key in rows[0] if rows else ():
        with suppress(KeyError, TypeError, OverflowError):
            if key not in done:
                yield key, Series(steps, _column(rows, key), times), rises
                done.add(key)
    having = defaultdict(list)
    for row in compress(rows, map(len(done).__lt__, map(len, rows))):
        for key in row:
            if key not in done and _is_number(row[key]):
                having[key].append(row)
    for key, some in having.items():
        steps = _column(some, "step", "q")
        yield key, Series(steps, _column(some, key), _column(some, "time")), _rises(steps)


class StepReader:
    """An XP's step metrics, as of the last `refresh`. It starts empty."""

    def __init__(self, xp_folder: Path) -> None:
        self.xp_folder = xp_folder
        self.series: dict[str, Series] = {}
        self.epoch_ends: dict[int, int] = {}
        self.generation = 0
        """Goes up when points were dropped or replaced, and not just appended."""
        self._spans: list[Span] = []
        self._offsets: dict[Path, int] = {}
        self._holes: list[tuple[Path, int]] = []

    def refresh(self) -> bool:
        """Read what is new. True if anything changed."""
        now, generation, grew = spans(self.xp_folder), self.generation, False
        if not self._goes_on_to(now):
            self.generation += bool(self.series or self.epoch_ends)
            self.series, self.epoch_ends, self._spans, self._offsets, self._holes = (
                {},
                {},
                [],
                {},
                [],
            )
        known, self._spans = len(self._spans), now
        if 0 < known < len(now):
            self._drop_after(now[known - 1].last_step)
        for span in now:
            for block in _blocks(span, self._offsets.setdefault(span.path, 0)):
                grew |= self._take(block, span)
        return grew or self.generation != generation

    def _goes_on_to(self, now: list[Span]) -> bool:
        """Whether all that has been read is still so in the files."""
        if [(s.path, s.identity) for s in now[: len(self._spans)]] != [
            (s.path, s.identity) for s in self._spans
        ]:
            return False
        if any(self._offsets.get(span.path, 0) > min(span.size, span.end) for span in now):
            return False
        for path, offset in self._holes:  # NFS fills them in when the writer's pages arrive.
            with journal.opened(path) as file:
                if file is None or os.pread(file.fileno(), 1, offset) != b"\0":
                    return False
        return True

    def _drop_after(self, step: float) -> None:
        dropped = [series for series in self.series.values() if series.steps[-1] > step]
        for series in dropped:
            series._keep(bisect_right(series.steps, step))
        self.series = {name: series for name, series in self.series.items() if series}
        ends = {epoch: end for epoch, end in self.epoch_ends.items() if end <= step}
        self.generation += bool(dropped) or ends != self.epoch_ends
        self.epoch_ends = ends

    def _take(self, block: bytes, span: Span) -> bool:
        ends = _epoch_ends(block, span.last_step)
        self.epoch_ends |= ends
        grew, replaced = bool(ends), False
        for name, points, rises in _columns(journal.parse(block), span.last_step):
            replaced |= self.series.setdefault(name, Series())._add(points, rises)
            grew = True
        self.generation += replaced
        if (hole := block.find(b"\0")) >= 0:
            self._holes = [
                *self._holes[1 - _MAX_HOLES :],
                (span.path, self._offsets[span.path] + hole),
            ]
        self._offsets[span.path] += len(block)
        return grew


def read_steps(xp_folder: Path) -> dict[str, Series]:
    reader = StepReader(xp_folder)
    reader.refresh()
    return reader.series


def epoch_ends(xp_folder: Path) -> dict[int, int]:
    """The step at which each epoch, counted from 1, ended, where that was recorded."""
    ends: dict[int, int] = {}
    for span in spans(xp_folder):
        for block in _blocks(span):
            ends |= _epoch_ends(block, span.last_step)
    return ends


def recent_steps(attempt_folder: Path, most: int = 200) -> list[Row]:
    """The attempt's last rows, oldest first, from the end of its file alone."""
    with journal.opened(path := Path(attempt_folder, FILE)) as file:
        if file is None or most <= 0:
            return []
        journal.header(file, path)
        size, tail = file.seek(0, os.SEEK_END), min(256 * (most + 1), _MAX_TAIL_BYTES)
        while True:
            file.seek(max(0, size - tail))
            merged: dict[int, Row] = defaultdict(dict)
            for row in filter(_is_step, journal.parse(file.read(tail))):
                merged[row["step"]] |= {
                    key: value for key, value in row.items() if _is_number(value)
                }
            if len(merged) > most or tail >= min(size, _MAX_TAIL_BYTES):
                return [merged[step] for step in sorted(merged)[-most:]]
            tail = min(4 * tail, _MAX_TAIL_BYTES)


def inherited(xp_folder: Path, last_attempt: float, last_step: int) -> Iterator[list[Row]]:
    """The lines that led up to a checkpoint of that attempt and step, in batches, for another XP's file."""
    for span in spans(xp_folder, last_attempt):
        limit = min(last_step, span.last_step)
        for block in _blocks(span):
            rows = [row for row in journal.parse(block) if _is_step(row) and row["step"] <= limit]
            yield rows + [
                {"ended_epoch": epoch, "at": step}
                for epoch, step in _epoch_ends(block, limit).items()
            ]
