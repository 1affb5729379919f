"""The thread that records what arrives in files: lines of JSON, and TensorBoard's events."""

import dataclasses
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RecordError, UsageError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.history import flatten
from ..text import printable
from ..util import records
from . import event_writers
from .event_files import EventCursor, EventFiles, meaning, repeats_epochs
from .event_records import Scalar
from .loggable import METRICS_VARIABLE
from .metric_lines import LineCursor, MetricLine, excerpt, parse_line
from .pruner import Pruner
from .recorder import Recorder

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SEARCH_EVERY_SECONDS = 3.0
SEARCH_SECONDS = 0.02
"""How much of each poll may go to looking for event files."""
WHOLE_SEARCH_SECONDS = 2.0
SECOND_SOURCE_SECONDS = 0.2
"""How long a new tag waits for `log_step` to bring the same metric."""
DRAIN_SECONDS = 20.0
MAX_COMPLAINTS = 20
_LINES_OF_RANK = re.compile(r"metrics\.(\d+)\.jsonl")


def export_metrics_file(attempt: Attempt, rank: int) -> None:
    """Set `$ORCH_METRICS`. Each rank has a file, since appends from two hosts clash on NFS."""
    name = f"metrics.{rank}.jsonl" if rank else files.METRIC_LINES
    is_training = attempt.spec.kind == TRAIN
    path = (attempt.folder / name).absolute() if is_training else os.devnull
    os.environ[METRICS_VARIABLE] = os.fspath(path)


@dataclass
class _Cursors:
    """How far an attempt's files have been recorded, for the next attempt to go on from."""

    lines: dict[str, dict[str, Any]] = field(default_factory=dict)
    events: dict[str, Any] = field(default_factory=dict)
    logged: list[str] = field(default_factory=list)
    """The meanings of the tags that are copies of other metrics."""


class _Sources:
    """Takes what is new in an attempt's files to a recorder."""

    def __init__(self, recorder: Recorder, cursors: _Cursors) -> None:
        self.event_cursor = EventCursor(**cursors.events)
        self.events = EventFiles(recorder.attempt.xp_folder, self.event_cursor, self._complain)
        self._recorder = recorder
        self._line_cursors = {name: LineCursor(**cursor) for name, cursor in cursors.lines.items()}
        self._copies = set(cursors.logged)
        self._stored = _Cursors(events=dataclasses.asdict(EventCursor()))
        self._next_search = 0.0
        self._tags: set[str] = set()
        self._causes: set[str] = set()

    def poll(self, is_last: bool) -> None:
        """Record all that is new. `is_last` says that the writers have ended, or are about to."""
        with self._recorder.guarded(f"The lines of ${METRICS_VARIABLE}"):
            self._record_lines(is_last)
        with self._recorder.guarded("TensorBoard's scalars"):
            self._search(is_last)
            for scalars in self.events.batches(is_last):
                self._record_scalars(scalars, is_last)
        self._recorder.flush()
        self.store()

    def store(self) -> None:
        """Write down how far the files have been recorded, if that has changed."""
        cursors = self._cursors()
        if cursors != self._stored and not self._recorder.attempt.is_superseded():
            records.write(self._recorder.folder / files.CURSORS, cursors)
            self._stored = cursors

    def _cursors(self) -> _Cursors:
        lines = {name: dataclasses.asdict(cursor) for name, cursor in self._line_cursors.items()}
        logged = sorted(self._logged()) if self.event_cursor.offsets else []
        return _Cursors(lines, dataclasses.asdict(self.event_cursor), logged)

    def _logged(self) -> set[str]:
        return self._copies | set(map(meaning, self._recorder.logged_names()))

    def _complain(self, cause: str, where: str = "Of TensorBoard's event files") -> None:
        """Say why something is skipped, unless that has been said of any other value."""
        kind = re.sub(r" is .*, but must", "", cause)
        if kind not in self._causes and len(self._causes) < MAX_COMPLAINTS:
            self._causes.add(kind)
            logger.warning("%s", printable(f"{where}: {cause} This is said only once."))

    def _lines_file(self) -> Path | None:
        """Return the file of the lowest rank that has written any line."""
        folder = self._recorder.folder
        with suppress(FileNotFoundError):
            if (folder / files.METRIC_LINES).stat().st_size:
                return folder / files.METRIC_LINES
        matches = filter(None, map(_LINES_OF_RANK.fullmatch, records.names_in(folder)))
        first = min(matches, key=lambda match: int(match[1]), default=None)
        return folder / first[0] if first else None

    def _lines(self, is_last: bool) -> Iterator[tuple[bytes, int]]:
        if path := self._lines_file():
            cursor = self._line_cursors.setdefault(path.name, LineCursor())
            for data in cursor.new_lines(path, is_last):
                if data.removeprefix(b"\xef\xbb\xbf").strip():
                    yield data, cursor.lines

    def _record_lines(self, is_last: bool) -> None:
        for data, number in self._lines(is_last):
            complain = partial(self._complain_of_line, data, number)
            try:
                self._record_line(parse_line(data, complain), complain)
            except UsageError as error:
                complain(str(error), "is skipped")

    def _complain_of_line(
        self, data: bytes, number: int, cause: str, fate: str = "has a value that is skipped"
    ) -> None:
        self._complain(cause, f"Line {number:,} of ${METRICS_VARIABLE}, {excerpt(data)}, {fate}")

    def _record_line(self, line: MetricLine, complain: Callable[..., None]) -> None:
        if line.step is not None:
            self._recorder.add_step(line.step, flatten(line.metrics))
        elif line.is_epoch:
            self._recorder.add_epoch(line.metrics, line.epoch)
        elif self._recorder.add_result(line.metrics):
            complain(
                'A line without "step" or "epoch" is the result, and replaces the value before. '
                "Add one of those for a curve.",
                "replaces a result",
            )

    def _search(self, is_last: bool) -> None:
        if is_last and not self.events.search(WHOLE_SEARCH_SECONDS, anew=True):
            self._complain("The XP's folder is so large that the newest may have been missed.")
        is_due = not is_last and time.monotonic() >= self._next_search
        if is_due and self.events.search(SEARCH_SECONDS):
            self._next_search = time.monotonic() + SEARCH_EVERY_SECONDS

    def _record_scalars(self, scalars: list[Scalar], is_last: bool) -> None:
        """Record those that aren't copies of what the code has logged in another way."""
        new_tags = {scalar.tag for scalar in scalars} - self._tags
        if new_tags and not is_last:
            time.sleep(SECOND_SOURCE_SECONDS)
            self._record_lines(is_last)
        self._tags |= new_tags
        for tag in new_tags:
            points = [scalar for scalar in scalars if scalar.tag == tag]
            if repeats_epochs(points, self._recorder.logged_epochs()):
                self._copies.add(meaning(tag))
        copies = self._logged()
        self._recorder.add_scalars([point for point in scalars if meaning(point.tag) not in copies])


class Follower:
    """Follows a training attempt's files, on rank 0."""

    def __init__(self, recorder: Recorder, pruner: Pruner | None = None) -> None:
        self._recorder = recorder
        self._pruner = pruner
        self._attempt = recorder.attempt
        self._sources: _Sources | None = None
        self._writers: list[Any] = []
        self._polling = threading.Lock()
        self._finished = threading.Event()

    def start(self, stack: ExitStack) -> None:
        """Follow until the stack closes. Call it before the user's code has made any file."""
        cursor = EventCursor()
        with self._recorder.guarded("What the last attempt left in files"):
            cursor = self._catch_up()
        self._sources = _Sources(self._recorder, _Cursors(events=dataclasses.asdict(cursor)))
        with self._recorder.guarded(f"The lines of ${METRICS_VARIABLE}"):
            if not self._attempt.is_superseded():
                self._sources.store()
                # This file also tells the next attempt that this one's files were followed.
                (self._attempt.folder / files.METRIC_LINES).touch()
        event_writers.note_writers(stack, self._writers.append)
        event_writers.note_flashy_folders(stack, self._ignore_folder)
        threading.Thread(target=self._keep_polling, name="orch-follower", daemon=True).start()
        stack.callback(self._finish)

    def _catch_up(self) -> EventCursor:
        """Record what a killed attempt wrote in its last moments, and return where that ends."""
        folders = (
            self._attempt.folder.with_name(str(number))
            for number in range(self._attempt.number - 1, 0, -1)
        )
        last = next((path for path in folders if records.exists(path / files.METRIC_LINES)), None)
        if last is None:  # Any event files are Dora's, or of an orch that didn't read them.
            cursor = EventCursor()
            EventFiles(self._attempt.xp_folder, cursor, logger.warning).search(WHOLE_SEARCH_SECONDS)
            return cursor.for_next_attempt()
        recorder = Recorder(self._attempt, last)
        try:
            sources = _Sources(recorder, _stored_cursors(last))
            sources.poll(is_last=True)
        finally:
            recorder.close()
        return sources.event_cursor.for_next_attempt()

    def _ignore_folder(self, folder: Path) -> None:
        """Skip a folder's event files, also for the next attempt if this one is killed at once."""
        assert self._sources
        if not self._recorder.is_open:
            return
        with self._polling, suppress(ValueError, OSError):
            relative = f"{folder.resolve().relative_to(self._attempt.xp_folder.resolve())}/"
            if relative not in self._sources.event_cursor.ignored:
                self._sources.event_cursor.ignored.append(relative.removeprefix("./"))
                self._sources.store()

    def _poll(self, is_last: bool) -> None:
        with self._polling, self._recorder.guarded("Metrics from files"):
            if self._sources and self._recorder.is_open and not self._attempt.is_superseded():
                self._sources.poll(is_last)

    def _keep_polling(self) -> None:
        started = time.monotonic()
        while not self._finished.wait(self._pause_seconds(time.monotonic() - started)):
            if not self._recorder.awaits_solver:
                self._poll(is_last=False)
                if self._pruner and not self._finished.is_set():
                    with self._recorder.guarded("Pruning"):
                        self._pruner.poll()

    def _pause_seconds(self, age_seconds: float) -> float:
        """A young job that may be pruned is looked at often, since its epochs may be short."""
        if self._pruner and self._pruner.is_on:
            return min(POLL_SECONDS, max(POLL_SECONDS / 10, age_seconds / 100))
        return POLL_SECONDS

    def drain(self) -> None:
        """Record what there is while the user's code still runs, and wait only so long for that."""

        def record() -> None:
            event_writers.call_each(self._writers, "flush")
            self._poll(is_last=True)
            self._recorder.sync()

        if not self._finished.is_set():
            self._finished.set()
            thread = threading.Thread(target=record, name="orch-drain", daemon=True)
            thread.start()
            thread.join(DRAIN_SECONDS)

    def _finish(self) -> None:
        """Record the rest, once the user's code has ended."""
        self._finished.set()
        if self._recorder.is_open:  # Not so in a fork that has left the user's code.
            event_writers.call_each(self._writers, "close")
            self._poll(is_last=True)


def _stored_cursors(attempt_folder: Path) -> _Cursors:
    with suppress(RecordError):
        return files.read(attempt_folder, files.CURSORS, _Cursors) or _Cursors()
    return _Cursors()
