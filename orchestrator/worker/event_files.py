"""TensorBoard's event files under an XP's folder: finding them, and naming their scalars."""

import functools
import itertools
import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import RecordError
from ..experiment import files, journal
from ..experiment.history import Epoch, flatten, is_finite
from .event_records import DamagedRecord, Scalar, read_record
from .loggable import MAX_METRICS, MAX_NAME_CHARS
from .metric_lines import Complain

MAX_DEPTH = 8
_ENTRIES_PER_TURN = 500
_BATCH_SIZE = 5000
_ORCHS_SUFFIX = ".orch"
"""Ends the names of the files that `orch sync` writes."""
_PLACEHOLDERS = ("hp_metric", "hparams_metrics")
"""Lightning and flashy log these as -1, for the tab of hyperparameters."""
_TRAIN = {"train", "training"}
_VALID = {"val", "valid", "validation", "eval", "evaluation"}
_SPLITS = _TRAIN | _VALID | {"test"}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


@functools.lru_cache(maxsize=4 * MAX_METRICS)
def meaning(name: str) -> str:
    """Return what the spellings of a metric share, such as `train/loss` and `loss`."""
    plain = name.removesuffix("_step")  # Lightning adds it where there is a value by epoch too.
    words = ["valid" if word in _VALID else word for word in _words(plain)]
    words = [word for word in words if word not in _TRAIN]
    return " ".join(sorted(words)).replace("learning rate", "lr") or name


def repeats_epochs(points: list[Scalar], epochs: list[Epoch]) -> bool:
    """Whether all of a tag's points are values that the history has under a like name."""

    def words(name: str) -> set[str]:
        return set(meaning(name).split()) - {"epoch"}

    tag = words(points[0].tag)
    named = (item for epoch in epochs for item in flatten(epoch).items())
    values = [value for name, value in named if is_finite(value) and words(name) == tag]
    # An event's value has single precision.
    return all(
        any(math.isclose(point.value, value, rel_tol=1e-6) for value in values) for point in points
    )


def _plain_name(folder: str, tag: str) -> str:
    """Return a tag with what its folder adds to it. Most folders only name a run."""
    # `add_scalars("loss", {"a": ...})` writes to loss_a in torch, and to loss/a in tensorboardX.
    starts = "|".join(map(re.escape, (f"{tag}/", f"{tag.replace('/', '_')}_")))
    if curve := re.search(rf"(?:^|/)(?:{starts})([^/]+)$", folder):
        return f"{tag}/{curve[1]}"
    if _SPLITS.isdisjoint(_words(tag)):
        for part in reversed(folder.split("/")):
            last_word = "".join(_words(part)[-1:])
            if last_word in _SPLITS:
                return f"{last_word}/{tag}"
    return tag


def _walk(top: Path) -> Iterator[list[str]]:
    """Yield the event files under a folder, by relative path, after each small piece of work.

    Folders take turns, so that one with a million samples keeps no other waiting.
    """
    waiting: deque[tuple[str, Any]] = deque([("", None)])
    with ExitStack() as long_listings:
        while waiting:
            folder, listing = waiting.popleft()
            found = []
            with suppress(OSError):
                is_new, listing = listing is None, listing or os.scandir(top / folder)
                entries = list(itertools.islice(listing, _ENTRIES_PER_TURN))
                for entry in entries:
                    path = f"{folder}{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        is_skipped = entry.name.startswith(".") or path in files.BOOKKEEPING
                        if not is_skipped and path.count("/") < MAX_DEPTH:
                            waiting.append((f"{path}/", None))
                    elif "tfevents" in entry.name and not path.endswith(_ORCHS_SUFFIX):
                        found += [path] if entry.is_file(follow_symlinks=False) else []
                if len(entries) == _ENTRIES_PER_TURN:
                    waiting.append((folder, listing))
                    if is_new:
                        long_listings.enter_context(listing)
            yield found


@dataclass
class EventCursor:
    """What has been read of an XP's event files. Paths are relative to the XP's folder."""

    offsets: dict[str, int] = field(default_factory=dict)
    """How far each of the attempt's own files has been read."""
    closed: list[str] = field(default_factory=list)
    """The files that were there before the attempt."""
    ignored: list[str] = field(default_factory=list)
    """Folders whose scalars only repeat the history. Each ends with a slash."""
    names: dict[str, dict[str, str]] = field(default_factory=dict)
    """For a plain name, the metric that each folder's scalars of that name go to."""

    def for_next_attempt(self) -> "EventCursor":
        return EventCursor({}, [*self.closed, *self.offsets], self.ignored, self.names)


class EventFiles:
    """Reads the new scalars in an XP's event files, and moves its cursor past them."""

    def __init__(self, xp_folder: Path, cursor: EventCursor, complain: Complain) -> None:
        self._xp_folder = xp_folder
        self._cursor = cursor
        self._complain = complain
        self._walk: Iterator[list[str]] | None = None
        self._names: dict[tuple[str, str], str] = {}
        """The metric of each folder and tag that this attempt has had."""

    def search(self, seconds: float, anew: bool = False) -> bool:
        """Look for new files for so long, from where the last call stopped. True once done."""
        if anew or self._walk is None:
            self._walk = _walk(self._xp_folder)
        deadline = time.monotonic() + seconds
        for paths in self._walk:
            for path in paths:
                if path not in self._cursor.offsets and path not in self._cursor.closed:
                    self._cursor.offsets[path] = 0
            if time.monotonic() > deadline:
                return False
        self._walk = None
        return True

    def batches(self, is_last: bool) -> Iterator[list[Scalar]]:
        """Yield the new scalars, with their metrics' names as tags.

        Args:
            is_last: Whether nothing more will come, so that damage is not just data on its way.
        """
        for path in sorted(self._cursor.offsets):
            if path.startswith(tuple(self._cursor.ignored)):
                continue
            try:
                yield from self._batches_of(path, is_last)
            except RecordError as error:
                self._complain(f"{error}.")

    def _batches_of(self, path: str, is_last: bool) -> Iterator[list[Scalar]]:
        offsets, folder = self._cursor.offsets, os.path.dirname(path)
        batch: list[Scalar] = []
        with journal.opened(self._xp_folder / path) as file:
            size = file.seek(0, os.SEEK_END) if file else 0
            try:
                while file and (record := read_record(file, offsets[path], size)):
                    scalars, offsets[path] = record
                    batch += self._named(folder, scalars)
                    if len(batch) >= _BATCH_SIZE:
                        yield batch
                        batch = []
            except DamagedRecord:
                if is_last:
                    self._complain(
                        f"{path} is damaged at byte {offsets[path]:,}, so the rest is skipped."
                    )
        if batch:
            yield batch

    def _named(self, folder: str, scalars: list[Scalar]) -> Iterator[Scalar]:
        for tag, step, value, when in scalars:
            if tag in _PLACEHOLDERS and value == -1:
                continue
            if not 0 < len(tag) <= MAX_NAME_CHARS:
                self._complain(f"A tag is skipped unless it has 1 to {MAX_NAME_CHARS} characters.")
            elif len(self._names) >= MAX_METRICS and (folder, tag) not in self._names:
                self._complain(f"Only the first {MAX_METRICS:,} tags are recorded.")
            else:
                when = when if 0 < when < 1e12 else time.time()
                yield Scalar(self._name(folder, tag), step, value, when)

    def _name(self, folder: str, tag: str) -> str:
        """Return the metric of a folder's tag.

        A requeued job often writes to a new folder, which goes on with the same metrics. Folders
        that one attempt writes to, such as those of folds, are kept apart from then on.
        """
        if (folder, tag) not in self._names:
            plain = _plain_name(folder, tag)
            by_folder = self._cursor.names.setdefault(plain, {})
            is_contested = plain in self._names.values() or set(by_folder.values()) - {plain}
            name = f"{os.path.basename(folder)}/{plain}".lstrip("/") if is_contested else plain
            if is_contested and name in by_folder.values():
                name = f"{folder or '.'}/{plain}"
            self._names[folder, tag] = by_folder.setdefault(folder, name)
        return self._names[folder, tag]
