"""Sending one XP to one tracker: only what the run there lacks, in batches, with the ledger kept in step."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from ..experiment.store import Store
from .base import Run, Tracker
from .ledger import Ledger
from .source import KINDS, MEDIA, STEP, About, Point, Source, Track

BATCH_POINTS = 10_000
BATCH_MEDIA = 20

Mark = list[Any]
"""How many points were sent, then the last one's position, its time, and its value as text."""


def _mark(track: Track, count: int) -> Mark:
    last = count - 1
    time = (
        track.times[last] if track.kind in (STEP, MEDIA) else None
    )  # An epoch's time is only an estimate.
    return [
        count,
        track.positions[last],
        time,
        repr(track.values[last]) if track.kind != MEDIA else None,
    ]


def _holds(track: Track | None, mark: Mark) -> bool:
    return track is not None and mark[0] <= len(track.positions) and _mark(track, mark[0]) == mark


def _first_change(tracks: dict[str, Track], marks: dict[str, Mark]) -> int | None:
    """The first position at which what was sent is no longer what the XP has, as after a resume that redid steps."""
    changes = []
    for key, mark in marks.items():
        track, (_, position, time, _) = tracks.get(key), mark
        if _holds(track, mark):
            continue
        kept = bisect_left(track.positions, position) if track and time is not None else 0
        while track and kept and track.times[kept - 1] > time:
            kept -= 1
        changes.append(track.positions[kept - 1] + 1 if track and kept else 0)
    return min(changes, default=None)


def _points(track: Track, start: int) -> Iterator[Point]:
    for index in range(start, len(track.positions)):
        yield Point(track.positions[index], track.times[index], track.values[index], track, index)


def _batches(tails: Sequence[Iterator[Point]], size: int) -> Iterator[list[Point]]:
    """In the order of their positions. The points of one position stay together."""
    position, batch = attrgetter("position"), list[Point]()
    for _, row in groupby(heapq.merge(*tails, key=position), position):
        batch += row
        if len(batch) >= size:
            yield batch
            batch = []
    if batch:
        yield batch


class Export:
    """From its first `send` of anything until `close`, it holds the claim and keeps the run open."""

    def __init__(self, source: Source, tracker: Tracker, follows: bool = False) -> None:
        self.source, self.tracker, self._follows = source, tracker, follows
        self.points = self.media = 0
        self._ledger = Ledger(Store.of(source.xp), tracker.key, source.run_id)
        self._is_claimed = False
        self._run: Run | None = None
        self._fingerprint: str | None = None
        self._state: tuple[str, str | None] | None = None

    def send(self, about: About, force: bool = False) -> bool:
        """Bring the run up to date, and say whether there was anything to do. After an error, the export is closed."""
        fingerprint, ledger = self.source.fingerprint(about), self._ledger
        is_there = ledger.entry.fingerprint == fingerprint and self.tracker.still_has(
            ledger.entry.place
        )
        if is_there and not force:
            return False
        try:
            if fingerprint == self._fingerprint:
                ledger.renew()
                return False
            self._fingerprint = None
            if not self._is_claimed:
                ledger.claim(self._follows)
                self._is_claimed = True
            tracks = (
                self.source.tracks()
            )  # Before the run is opened, so that a damaged XP makes none.
            self._update(self._run or self._open(about), about, tracks)
        except BaseException:
            self._fingerprint = None
            with suppress(Exception):
                self.close()
            raise
        self._fingerprint = fingerprint
        return True

    def _open(self, about: About) -> Run:
        entry = self._ledger.entry
        self._run = run = self.tracker.open(about, entry.place)
        if run.is_empty:
            entry.marks, entry.described = {}, None
        self._save(run)
        return run

    def _save(self, run: Run) -> None:
        self._ledger.entry.place = dict(run.place)
        self._ledger.save()

    def _update(self, run: Run, about: About, tracks: dict[str, Track]) -> None:
        entry = self._ledger.entry
        self._ledger.renew()
        if run.can_rewind and (change := _first_change(tracks, entry.marks)) is not None:
            cut = run.rewind(change)
            sent = {key: mark[0] for key, mark in entry.marks.items() if key in tracks}
            kept = {
                key: min(count, bisect_left(tracks[key].positions, cut))
                for key, count in sent.items()
            }
            entry.marks = {key: _mark(tracks[key], count) for key, count in kept.items() if count}
            entry.described = self._state = None
            self._save(run)
        if entry.described != about.digest:
            run.describe(about)
            entry.described = about.digest
        for kind in KINDS:
            self._write(
                run, [track for track in tracks.values() if track.kind == kind], kind == MEDIA
            )
        if self._state != (about.state, about.reason):
            run.set_state(about)
            self._state = about.state, about.reason
        self._save(run)

    def _write(self, run: Run, tracks: list[Track], are_media: bool) -> None:
        marks, tails = self._ledger.entry.marks, []
        for track in tracks:
            if (
                are_media
                and run.overwrites_media
                and track.key in marks
                and not _holds(track, marks[track.key])
            ):
                del marks[track.key]
            reached = run.reached(track, marks[track.key][1] if track.key in marks else -math.inf)
            tails.append(_points(track, bisect_right(track.positions, reached)))
        for batch in _batches(tails, BATCH_MEDIA if are_media else BATCH_POINTS):
            self._ledger.renew()
            run.write(batch)
            for track, index in {point.track: point.number for point in batch}.items():
                marks[track.key] = _mark(track, index + 1)
            self._save(run)
            if are_media:
                self.media += len(batch)
            else:
                self.points += len(batch)

    def close(self) -> None:
        """Only now does the XP count as sent: a library may keep points in memory until its run is closed."""
        run, self._run = self._run, None
        fingerprint, self._fingerprint, self._state = self._fingerprint, None, None
        try:
            if run:
                run.close()
                self._ledger.entry.fingerprint = fingerprint
        finally:
            if self._is_claimed:
                self._is_claimed = False
                self._ledger.release()
