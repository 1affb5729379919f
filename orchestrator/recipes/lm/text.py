"""The recipe's datasets: windows of a text, and noise to time a model on."""

import torch

from .corpus import Corpus, window_starts


class Windows(torch.utils.data.Dataset[torch.Tensor]):
    """A span of a corpus in windows of `context` + 1 bytes, so that each byte is predicted once."""

    deterministic = True

    def __init__(
        self, corpus: Corpus, context: int, start: int = 0, stop: int | None = None
    ) -> None:
        self._corpus, self._context = corpus, context
        self._starts = window_starts(start, len(corpus) if stop is None else stop, context)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> torch.Tensor:
        window = bytearray(self._corpus.read(self._starts[index], self._context + 1))
        return torch.frombuffer(window, dtype=torch.uint8).long()


class Noise(torch.utils.data.Dataset[torch.Tensor]):
    """Random tokens without end. Each sample's generator is seeded by the loader."""

    def __init__(self, vocab: int, context: int) -> None:
        self._vocab, self._context = vocab, context

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.randint(self._vocab, (self._context + 1,))
