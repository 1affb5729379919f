"""The models among which `orch plan --days` chooses, and how long one takes to train."""

import math
from itertools import pairwise

from .estimates import Estimate
from .models import Model, round_up

DAY_SECONDS = 86_400
TOKENS_PER_PARAMETER = 20
"""What gives the lowest loss for its compute, after Hoffmann et al. (arXiv 2203.15556)."""
_LEAST_DEPTH_BY_WIDTH = {
    256: 4, 512: 8, 768: 12, 1024: 16, 1536: 20, 2048: 24, 3072: 28, 4096: 32, 5120: 40, 6144: 48,
    8192: 64, 10240: 80, 12288: 96, 16384: 112, 20480: 128, 24576: 160, 32768: 192,
}  # fmt: skip
"""In the proportions of GPT-3 and Llama."""


def _llama(hidden: int, layers: int, vocab: int) -> Model:
    """Return a Llama of this width and depth. A large one's sizes divide among 8 GPUs."""
    if hidden >= 2048:
        heads, kv_heads = hidden // 128, 8
        ffn = 7 * hidden // 2
    else:
        heads = kv_heads = hidden // 64
        ffn = round_up(math.ceil(8 * hidden / 3), 128)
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
    """Return models of growing size. Each width gets deeper until the next width is as large."""
    models = []
    for (hidden, layers), wider in pairwise(_LEAST_DEPTH_BY_WIDTH.items()):
        limit = _llama(*wider, vocab).parameters
        while (model := _llama(hidden, layers, vocab)).parameters < limit:
            models.append(model)
            layers += 2 if layers < 32 else 4
    return models


def optimal_tokens(model: Model) -> int:
    """Return how many tokens a model is trained on if the user doesn't say."""
    return TOKENS_PER_PARAMETER * model.parameters


def days_of(estimate: Estimate, tokens: float) -> float:
    """Return how many days a layout takes for so many tokens."""
    return tokens / estimate.job.tokens * estimate.step_seconds / DAY_SECONDS
