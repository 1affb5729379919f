"""Masking secrets in a stream. As a script, it is the process that does so between a rank and its log.

It uses only the standard library, so that it starts in milliseconds.
"""

import json
import os
import re
import select
import sys

_CHUNK_BYTES = 1 << 16
_MOST_CHUNKS = 16
"""What the largest pipe holds. A child that never stops printing must not hold up the end of a job."""
_CONTEXT_CHARS = 4
"""How far the pattern looks behind a secret."""


class Sieve:
    """It holds back only an end of the text that may be the start of a secret. `pattern` finds the keys of `masks`."""

    def __init__(self, masks: dict[str, str], pattern: str) -> None:
        self._masks, self._pattern = masks, re.compile(pattern)
        self._passed, self._held = "", ""
        # Only what follows a weak password tells it from the start of a longer word or number.
        self._awaited = [f"{secret}.0" if secret.isalnum() else secret for secret in masks]

    def _open_end(self, text: str, start: int) -> int:
        end = len(text)
        for secret in self._awaited:
            at = text.find(secret[0], max(start, len(text) - len(secret) + 1), end)
            while at >= 0 and not secret.startswith(text[at:]):
                at = text.find(secret[0], at + 1, end)
            end = at if at >= 0 else end
        return end

    def feed(self, text: str, is_last: bool = False) -> str:
        if not self._masks:
            return text
        text, parts, done = self._passed + self._held + text, [], len(self._passed)
        end = len(text) if is_last else self._open_end(text, done)
        while (match := self._pattern.search(text, done)) and match.start() < end:
            parts += [text[done : match.start()], self._masks[match[0]]]
            if (done := match.end()) > end:
                end = self._open_end(text, done)
        self._passed, self._held = text[max(0, end - _CONTEXT_CHARS) : end], text[end:]
        return "".join([*parts, text[done:end]])


class Pump:
    """From a pipe to standard output. Latin-1 gives each byte a character, so any output passes unchanged."""

    def __init__(self, source: int, masks: dict[str, str], pattern: str) -> None:
        self.source = source
        masks = {self._text(secret): self._text(mask) for secret, mask in masks.items()}
        self._sieve = Sieve(masks, self._text(pattern))

    @staticmethod
    def _text(words: str) -> str:
        return os.fsencode(words).decode("latin-1")

    def _write(self, data: bytes, is_last: bool) -> None:
        left = self._sieve.feed(data.decode("latin-1"), is_last).encode("latin-1")
        while left:
            try:
                left = left[os.write(1, left) :]
            except BlockingIOError:
                select.select([], [1], [])
            except OSError:  # A full disk must not stop the job.
                return

    def move(self) -> bool:
        """False once every writer has gone."""
        data = os.read(self.source, _CHUNK_BYTES)
        self._write(data, not data)
        return bool(data)

    def drain(self) -> None:
        for _ in range(_MOST_CHUNKS):
            if not (select.select([self.source], [], [], 0)[0] and self.move()):
                break
        self._write(b"", True)


def main() -> None:
    """Standard input is a socket. It brings the masks, and then a byte whenever the rank waits for a drain."""
    os.dup2(given := int(sys.argv[1]), source := os.dup(0))  # `select` takes only low numbers.
    os.close(given)
    pump = Pump(source, *json.loads(sys.stdin.buffer.readline()))
    if os.fork():  # No longer the rank's child, it is spared when a rank's children are killed.
        return
    watched = [source, 0]
    while True:
        ready = select.select(watched, [], [])[0]
        if source in ready and not pump.move():
            return
        if 0 in ready:
            try:
                if os.read(0, 1):
                    pump.drain()
                    os.write(0, b".")
                    continue
            except OSError:
                pass
            watched.remove(0)


if __name__ == "__main__":
    main()
