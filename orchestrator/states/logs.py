"""Reading and following an XP's logs."""

import codecs
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..backends.base import scheduler_log
from ..errors import UsageError
from ..experiment.store import Store
from ..text import printable, without_colours
from ..util import records
from .status import Status, observe_one


def _read_new(path: Path, offsets: dict[Path, int]) -> Iterator[str]:
    """Yield the file's text from its offset on, safe to print, and move the offset past it."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offsets.get(path, 0))
        while chunk := file.read(1 << 16):
            yield printable(without_colours(decoder.decode(chunk)), keep="\n\t\r")
        unfinished_character, _ = decoder.getstate()
        offsets[path] = file.tell() - len(unfinished_character)


def tail(path: Path, lines: int = 15) -> str:
    """Return the last lines of a log, or nothing if it is missing."""
    stat = records.current_stat(path)
    start = max(0, stat.st_size - 8192) if stat else 0
    return "\n".join("".join(_read_new(path, {path: start})).splitlines()[-lines:])


def _require_rank(status: Status, rank: int) -> None:
    """Raise unless the rank has a log, or may yet get one."""
    attempts = status.attempts_of_kind
    if rank == 0 or (status.live and rank > 0):
        return
    names = [name for attempt in attempts for name in records.names_in(attempt.folder)]
    ranks = [int(match[1]) for name in names if (match := re.fullmatch(r"rank(\d+)\.log", name))]
    if not any(attempt.log(rank).exists() for attempt in attempts):
        has = f"ranks {min(ranks)} to {max(ranks)}" if ranks else "no logs"
        raise UsageError(f"XP {status.sig} has no log of rank {rank}: it has {has}.")


def _read_attempts(
    status: Status, rank: int, first: int, offsets: dict[Path, int]
) -> Iterator[str]:
    """Yield what is new in the rank's log of each attempt."""
    attempts = [
        attempt
        for attempt in status.attempts_of_kind
        if attempt.number >= first and attempt.was_submitted()
    ]
    for attempt in attempts:
        path = attempt.log(rank)
        may_yet_log = status.live and attempt is attempts[-1]
        if rank == 0 and not may_yet_log and not records.exists(path):
            path = scheduler_log(attempt)  # No worker began, so that is where the cause is.
        records.look_again(path)
        if len(attempts) > 1 and path not in offsets and path.exists():
            yield f"--- attempt {attempt.number} ---\n"
        yield from _read_new(path, offsets)


def read_logs(
    status: Status,
    rank: int = 0,
    follow: bool = False,
    refresh: Callable[[], Status] | None = None,
    first: int = 0,
) -> Iterator[str]:
    """Yield the log of a rank, over all the XP's attempts.

    Args:
        status: The XP's status.
        rank: The rank.
        follow: Go on until the XP's job has ended.
        refresh: Returns the XP's status anew, and may submit it. With this, an XP that waits to be
            submitted is followed too.
        first: The number of the first attempt to read.
    """
    if status.attempt is None:
        raise UsageError(
            f"XP {status.sig} has no {status.kind} log, since that has not been run. "
            f"See `orch info {status.sig}`."
        )
    _require_rank(status, rank)
    observe = refresh or partial(observe_one, Store.of(status.xp), status.xp, status.kind)
    offsets: dict[Path, int] = {}
    last_asked = time.monotonic()
    while True:
        yield from _read_attempts(status, rank, first, offsets)
        expects_more = status.live or (refresh is not None and status.is_waiting)
        if not (follow and expects_more):
            return
        time.sleep(0.2)
        # The scheduler is asked seldom, unless the job is about to begin or to end.
        expects_change = status.attempt is None or status.attempt.exit_record() or not offsets
        pause = 1 if expects_change and not status.is_waiting else 10
        if time.monotonic() - last_asked > pause:
            status, last_asked = observe(), time.monotonic()
