"""An XP's logs."""

import codecs
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..backends.base import scheduler_log
from ..errors import UsageError
from ..experiment.attempt import Attempt
from ..experiment.store import Store
from ..text import printable, without_colours
from ..util import records
from .status import Status, observe_one


def _clean(text: str) -> str:
    return printable(without_colours(text), keep="\n\t\r")


def _read_from(path: Path, offsets: dict[Path, int]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    try:
        with open(path, "rb") as file:
            file.seek(offsets.get(path, 0))
            while chunk := file.read(1 << 16):
                yield _clean(decoder.decode(chunk))
            offsets[path] = file.tell() - len(decoder.getstate()[0])
    except FileNotFoundError:
        return


def tail(path: Path, lines: int = 15) -> str:
    found = records.current_stat(path)
    start = max(0, found.st_size - 8192) if found else 0
    return "\n".join("".join(_read_from(path, {path: start})).splitlines()[-lines:])


def _check_rank(status: Status, attempts: list[Attempt], rank: int) -> None:
    ranks = {
        name
        for attempt in attempts
        for name in records.names_in(attempt.folder)
        if name.endswith(".log")
    }
    numbers = sorted(
        int(match[1]) for name in ranks if (match := re.fullmatch(r"rank(\d+)\.log", name))
    )
    if (
        rank != 0
        and not any(attempt.log(rank).exists() for attempt in attempts)
        and not (status.live and rank > 0)
    ):
        has = f"ranks {numbers[0]} to {numbers[-1]}" if numbers else "no logs"
        raise UsageError(f"XP {status.sig} has no log of rank {rank}: it has {has}.")


def read_logs(
    status: Status,
    rank: int = 0,
    follow: bool = False,
    refresh: Callable[[], Status] | None = None,
    first: int = 0,
) -> Iterator[str]:
    """The log of a rank over all the XP's attempts. With `follow`, it goes on until the XP's job has ended.

    `refresh` gives the XP's status anew, and may submit it. Attempts with a number below `first` are left out.
    """
    if status.attempt is None:
        raise UsageError(
            f"XP {status.sig} has no {status.kind} log, since that has not been run. See `orch info {status.sig}`."
        )
    _check_rank(
        status, [attempt for attempt in status.attempts if attempt.spec.kind == status.kind], rank
    )
    offsets: dict[Path, int] = {}
    asked = time.monotonic()
    while True:
        attempts = [
            one for one in status.attempts if one.spec.kind == status.kind and one.was_submitted()
        ]
        attempts = [one for one in attempts if one.number >= first]
        for attempt in attempts:
            path = attempt.log(rank)
            if (
                not records.exists(path)
                and rank == 0
                and not (status.live and attempt is attempts[-1])
            ):
                path = scheduler_log(attempt)
            records.look_again(path)
            if len(attempts) > 1 and path not in offsets and path.exists():
                yield f"--- attempt {attempt.number} ---\n"
            yield from _read_from(path, offsets)
        if not (follow and (status.live or (refresh and status.is_waiting))):
            return
        time.sleep(0.2)
        # The scheduler is asked seldom, unless the worker has said that it is done.
        is_due = status.attempt is None or status.attempt.exit_record() or not offsets
        patience = 1 if is_due and not status.is_waiting else 10
        if time.monotonic() - asked > patience:
            status = (
                refresh() if refresh else observe_one(Store.of(status.xp), status.xp, status.kind)
            )
            asked = time.monotonic()
