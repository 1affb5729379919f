"""Sending one XP to one tracker: what the run lacks, in batches, with the ledger kept in step."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from ..experiment.store import Store
from .base import Tracker, TrackerRun
from .ledger import Ledger
from .source import EPOCH, KINDS, MEDIA, Point, RunInfo, RunSource, Track

BATCH_POINTS = 10_000
BATCH_MEDIA = 20

Mark = list[Any]
"""How many points of a track were sent, then the last one's position, time, and value as text."""


def _mark(track: Track, count: int) -> Mark:
    last = count - 1
    time = None if track.kind == EPOCH else track.times[last]  # An epoch's is only an estimate.
    value = None if track.kind == MEDIA else repr(track.values[last])
    return [count, track.positions[last], time, value]


def _still_has(track: Track, mark: Mark) -> bool:
    """Whether the track still has the last point that was sent of it."""
    count = mark[0]
    return count <= len(track.positions) and _mark(track, count) == mark


def _first_change(track: Track | None, mark: Mark) -> int | None:
    """Return the position from which a track differs from what was sent, as after a resume."""
    if track and _still_has(track, mark):
        return None
    _, position, time, _ = mark
    if track is None or time is None:
        return 0
    kept = bisect_left(track.positions, position)
    while kept and track.times[kept - 1] > time:  # Logged after the last that was sent.
        kept -= 1
    return track.positions[kept - 1] + 1 if kept else 0


def _points(track: Track, start: int) -> Iterator[Point]:
    for index in range(start, len(track.positions)):
        yield Point(track.positions[index], track.times[index], track.values[index], track, index)


def _batches(tails: Sequence[Iterator[Point]], size: int) -> Iterator[list[Point]]:
    """Merge tracks' points by position, in batches. The points of one position stay together."""
    position = attrgetter("position")
    batch: list[Point] = []
    for _, row in groupby(heapq.merge(*tails, key=position), position):
        batch += row
        if len(batch) >= size:
            yield batch
            batch = []
    if batch:
        yield batch


class Export:
    """Sends an XP to a tracker. From its first sending until `close`, it holds the ledger's claim.

    Attributes:
        points: How many values it has sent.
        media: How many files it has sent.
    """

    def __init__(self, source: RunSource, tracker: Tracker, follows: bool = False) -> None:
        self.source, self.tracker = source, tracker
        self.points = self.media = 0
        self._follows = follows
        self._ledger = Ledger(Store.of(source.xp), tracker.key, source.run_id)
        self._is_claimed = False
        self._run: TrackerRun | None = None
        self._sent_fingerprint: str | None = None
        self._sent_state: str | None = None

    def send(self, info: RunInfo, force: bool = False) -> bool:
        """Bring the run up to date, and say if there was anything to do. An error closes it."""
        fingerprint, entry = self.source.fingerprint(info), self._ledger.entry
        if not force and entry.fingerprint == fingerprint and self.tracker.still_has(entry.place):
            return False
        try:
            if fingerprint == self._sent_fingerprint:
                self._ledger.renew()
                return False
            if not self._is_claimed:
                self._ledger.claim(self._follows)
                self._is_claimed = True
            tracks = self.source.tracks()  # First, so that a damaged XP makes no run.
            self._update(self._run or self._open(info), info, tracks)
        except BaseException:
            self._sent_fingerprint = None
            with suppress(Exception):
                self.close()
            raise
        self._sent_fingerprint = fingerprint
        return True

    def close(self) -> None:
        """Close the run. Only then does the XP count as sent: a library may hold points back."""
        run, fingerprint = self._run, self._sent_fingerprint
        self._run = self._sent_fingerprint = self._sent_state = None
        try:
            if run:
                run.close()
                self._ledger.entry.fingerprint = fingerprint
        finally:
            if self._is_claimed:
                self._is_claimed = False
                self._ledger.release()

    def _open(self, info: RunInfo) -> TrackerRun:
        entry = self._ledger.entry
        self._run = self.tracker.open(info, entry.place)
        if self._run.is_empty:
            entry.marks, entry.described = {}, None
        self._save(self._run)
        return self._run

    def _save(self, run: TrackerRun) -> None:
        self._ledger.entry.place = dict(run.place)
        self._ledger.save()

    def _update(self, run: TrackerRun, info: RunInfo, tracks: dict[str, Track]) -> None:
        entry = self._ledger.entry
        self._ledger.renew()
        if run.can_rewind:
            self._drop_redone_points(run, tracks)
        if entry.described != info.digest:
            run.describe(info)
            entry.described = info.digest
        for kind in KINDS:
            self._write(run, [track for track in tracks.values() if track.kind == kind], kind)
        if self._sent_state != info.state_text:
            run.set_state(info)
            self._sent_state = info.state_text
        self._save(run)

    def _drop_redone_points(self, run: TrackerRun, tracks: dict[str, Track]) -> None:
        """Rewind the run to before the first point that the XP no longer has."""
        entry = self._ledger.entry
        changes = [_first_change(tracks.get(key), mark) for key, mark in entry.marks.items()]
        first = min((change for change in changes if change is not None), default=None)
        if first is None:
            return
        cut = run.rewind(first)
        kept = {
            key: min(mark[0], bisect_left(tracks[key].positions, cut))
            for key, mark in entry.marks.items()
            if key in tracks
        }
        entry.marks = {key: _mark(tracks[key], count) for key, count in kept.items() if count}
        entry.described = self._sent_state = None
        self._save(run)

    def _write(self, run: TrackerRun, tracks: list[Track], kind: str) -> None:
        """Send the points of these tracks that the run lacks, noting each batch in the ledger."""
        marks, tails = self._ledger.entry.marks, []
        can_send_again = kind == MEDIA and run.overwrites_media
        for track in tracks:
            if can_send_again and track.key in marks and not _still_has(track, marks[track.key]):
                del marks[track.key]
            noted = marks[track.key][1] if track.key in marks else -math.inf
            tails.append(_points(track, bisect_right(track.positions, run.reached(track, noted))))
        for batch in _batches(tails, BATCH_MEDIA if kind == MEDIA else BATCH_POINTS):
            self._ledger.renew()
            run.write(batch)
            for track, last in {point.track: point.number for point in batch}.items():
                marks[track.key] = _mark(track, last + 1)
            self._save(run)
            if kind == MEDIA:
                self.media += len(batch)
            else:
                self.points += len(batch)
