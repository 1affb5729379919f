"""Masking secrets in a stream. Run as a script, it does so between a rank and its log.

It uses only the standard library, so that it starts in milliseconds.
"""

import json
import os
import re
import select
import sys

_CHUNK_BYTES = 1 << 16
_MAX_DRAINED_CHUNKS = 16
"""What the largest pipe holds. A child that never stops printing must not hold up the job's end."""
_CONTEXT_CHARS = 4
"""How far the pattern looks behind a secret."""


class LogFilter:
    """Replaces secrets in text that arrives in pieces.

    It holds back only an end of the text that may be the start of a secret.

    Args:
        masks: For each secret, what is shown in its place.
        pattern: A regular expression that finds the secrets.
    """

    def __init__(self, masks: dict[str, str], pattern: str) -> None:
        self._masks = masks
        self._pattern = re.compile(pattern)
        self._context = ""
        self._held_back = ""
        # Only what follows a weak password tells it from the start of a longer word or number.
        self._awaited = [f"{secret}.0" if secret.isalnum() else secret for secret in masks]

    def _safe_end(self, text: str, start: int) -> int:
        """Where a secret may begin that the text breaks off in, or else the text's length."""
        end = len(text)
        for secret in self._awaited:
            position = text.find(secret[0], max(start, len(text) - len(secret) + 1), end)
            while position >= 0 and not secret.startswith(text[position:]):
                position = text.find(secret[0], position + 1, end)
            if position >= 0:
                end = position
        return end

    def feed(self, piece: str, is_last: bool = False) -> str:
        """The masked text that can be passed on once this piece has arrived."""
        if not self._masks:
            return piece
        text = self._context + self._held_back + piece
        position = len(self._context)
        end = len(text) if is_last else self._safe_end(text, position)
        parts = []
        while (match := self._pattern.search(text, position)) and match.start() < end:
            parts += [text[position : match.start()], self._masks[match[0]]]
            position = match.end()
            if position > end:
                end = self._safe_end(text, position)
        self._context = text[max(0, end - _CONTEXT_CHARS) : end]
        self._held_back = text[end:]
        return "".join([*parts, text[position:end]])


def _as_latin_1(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


class PipeFilter:
    """Copies a pipe to standard output, masked.

    Latin-1 gives each byte a character, so any output passes unchanged.
    """

    def __init__(self, source: int, masks: dict[str, str], pattern: str) -> None:
        self._source = source
        masks = {_as_latin_1(secret): _as_latin_1(mask) for secret, mask in masks.items()}
        self._filter = LogFilter(masks, _as_latin_1(pattern))

    def _write(self, data: bytes, is_last: bool) -> None:
        unwritten = self._filter.feed(data.decode("latin-1"), is_last).encode("latin-1")
        while unwritten:
            try:
                unwritten = unwritten[os.write(1, unwritten) :]
            except BlockingIOError:
                select.select([], [1], [])
            except OSError:  # A full disk must not stop the job.
                return

    def copy_chunk(self) -> bool:
        """Wait for output and copy it. Returns False once every writer has gone."""
        data = os.read(self._source, _CHUNK_BYTES)
        self._write(data, is_last=not data)
        return bool(data)

    def drain(self) -> None:
        """Copy what is in the pipe and what was held back, without waiting for more."""
        for _ in range(_MAX_DRAINED_CHUNKS):
            has_data = select.select([self._source], [], [], 0)[0]
            if not (has_data and self.copy_chunk()):
                break
        self._write(b"", is_last=True)


def _answer_drain(pipe: PipeFilter) -> bool:
    """Drain the pipe for the rank that asks. Returns False if the rank has gone."""
    try:
        if not os.read(0, 1):
            return False
        pipe.drain()
        os.write(0, b".")
    except OSError:
        return False
    return True


def main() -> None:
    """Filter the pipe whose descriptor is the argument, until its last writer has gone.

    Standard input is a socket. It brings the masks, and then a byte for each request to drain.
    """
    given = int(sys.argv[1])
    source = os.dup(given)  # `select` takes only low numbers.
    os.close(given)
    pipe = PipeFilter(source, *json.loads(sys.stdin.buffer.readline()))
    if os.fork():  # As an orphan, it is spared when a rank's children are killed.
        return
    watched = [source, 0]
    while True:
        ready = select.select(watched, [], [])[0]
        if source in ready and not pipe.copy_chunk():
            return
        if 0 in ready and not _answer_drain(pipe):
            watched.remove(0)


if __name__ == "__main__":
    main()
