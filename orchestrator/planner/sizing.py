"""The largest model that a budget trains."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from .estimates import Estimate
from .models import Model

DAY = 86_400
TOKENS_PER_PARAMETER = 20
"""What gives the lowest loss for its compute, after Hoffmann et al. (arXiv 2203.15556)."""
_STEPS = (
    *(
        (256, 4),
        (512, 8),
        (768, 12),
        (1024, 16),
        (1536, 20),
        (2048, 24),
        (3072, 28),
        (4096, 32),
        (5120, 40),
    ),
    *(
        (6144, 48),
        (8192, 64),
        (10240, 80),
        (12288, 96),
        (16384, 112),
        (20480, 128),
        (24576, 160),
        (32768, 192),
    ),
)
"""Widths and their least depths, in the proportions of GPT-3 and Llama."""


def _shape(hidden: int, layers: int, vocab: int) -> Model:
    """Llama's, with sizes that divide among 8 GPUs once the model is large enough to need that."""
    heads = hidden // (128 if hidden >= 2048 else 64)
    kv_heads, ffn = (
        (8, 7 * hidden // 2) if hidden >= 2048 else (heads, -(-8 * hidden // (3 * 128)) * 128)
    )
    return Model(
        "the proposed model",
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        ffn=ffn,
        vocab=vocab,
    )


def ladder(vocab: int) -> list[Model]:
    """Each width gets deeper until the next one is as large."""
    models = []
    for (hidden, layers), wider in pairwise(_STEPS):
        while (model := _shape(hidden, layers, vocab)).parameters < _shape(
            *wider, vocab
        ).parameters:
            models.append(model)
            layers += 2 if layers < 32 else 4
    return models


def days_of(best: Estimate, tokens: float) -> float:
    return tokens / best.job.tokens * best.step_seconds / DAY


def largest(
    vocab: int, days: float, tokens: float | None, best_of: Callable[[Model], Estimate | None]
) -> Model | None:
    """`best_of` gives a model's fastest layout that fits, if any."""

    def is_too_large(model: Model) -> bool:
        best = best_of(model)
        return (
            best is None or days_of(best, tokens or TOKENS_PER_PARAMETER * model.parameters) > days
        )

    models = ladder(vocab)
    place = bisect_left(models, True, key=is_too_large)
    return models[place - 1] if place else None
