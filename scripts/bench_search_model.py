"""The model of bench_search.py: a NumPy MLP that predicts the next character of Python's manual."""

import math
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

CONTEXT, EMBEDDING, CHARACTERS = 4, 8, 32
SAMPLES = 2048
"""In an epoch, and in the validation set."""
EPOCHS = 27
RANGES = {"lr": (1e-4, 1.0), "decay": (1e-4, 10.0), "init": (0.01, 10.0), "width": (16, 256)}
"""Each is searched on a logarithmic scale."""


def _windows() -> np.ndarray:
    text = " ".join(" ".join(topics.values()).lower().split()).encode("ascii", "ignore")
    codes = np.frombuffer(text, np.uint8)
    ranks = np.argsort(np.argsort(-np.bincount(codes, minlength=128), kind="stable"))
    tokens = np.minimum(ranks[codes], CHARACTERS - 1)
    return np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)


WINDOWS = _windows()
SPLIT = len(WINDOWS) * 9 // 10
VALID = WINDOWS[np.linspace(SPLIT + CONTEXT, len(WINDOWS) - 1, SAMPLES, dtype=int)]


def _forward(weights: list[np.ndarray], batch: np.ndarray) -> tuple[np.ndarray, ...]:
    inputs = weights[0][batch[:, :-1]].reshape(len(batch), -1)
    hidden = np.maximum(inputs @ weights[1], 0)
    logits = hidden @ weights[2]
    logits -= logits.max(1, keepdims=True)
    return inputs, hidden, logits - np.log(np.exp(logits).sum(1, keepdims=True))


def _gradients(weights: list[np.ndarray], batch: np.ndarray) -> list[np.ndarray]:
    inputs, hidden, log_probabilities = _forward(weights, batch)
    one_hot = np.eye(CHARACTERS, dtype=np.float32)
    d_logits = (np.exp(log_probabilities) - one_hot[batch[:, -1]]) / len(batch)
    d_hidden = (d_logits @ weights[2].T) * (hidden > 0)
    d_inputs = (d_hidden @ weights[1].T).reshape(-1, EMBEDDING)
    return [one_hot[batch[:, :-1].ravel()].T @ d_inputs, inputs.T @ d_hidden, hidden.T @ d_logits]


def initial_state(values: dict) -> dict:
    """The weights, AdamW's moments, and the number of finished epochs."""
    random, width = np.random.default_rng(0), values["width"]
    shapes = [(CHARACTERS, EMBEDDING), (CONTEXT * EMBEDDING, width), (width, CHARACTERS)]
    scales = [1, values["init"] / math.sqrt(CONTEXT * EMBEDDING), values["init"] / math.sqrt(width)]
    weights = [
        random.standard_normal(shape, np.float32) * scale
        for shape, scale in zip(shapes, scales, strict=True)
    ]
    moments = [[np.zeros_like(weight), np.zeros_like(weight)] for weight in weights]
    return {"weights": weights, "moments": moments, "epoch": 0}


def train(values: dict, state: dict, epoch_seconds: float = 0) -> Iterator[float]:
    """Train with AdamW and a cosine schedule, and yield the validation loss after each epoch.

    Each epoch is made to last `epoch_seconds`, as if a larger model trained on a GPU.
    """
    steps = 16
    while state["epoch"] < EPOCHS:
        end = time.monotonic() + epoch_seconds
        rows = np.random.default_rng(state["epoch"]).integers(SPLIT, size=(steps, SAMPLES // steps))
        with np.errstate(all="ignore"):
            for step, batch in enumerate(WINDOWS[rows], start=state["epoch"] * steps + 1):
                lr = values["lr"] * (1 + math.cos(math.pi * step / (EPOCHS * steps))) / 2
                gradients = _gradients(state["weights"], batch)
                for weight, (mean, square), gradient in zip(
                    state["weights"], state["moments"], gradients, strict=True
                ):
                    mean += 0.1 * (gradient - mean)
                    square += 0.01 * (gradient**2 - square)
                    size = np.sqrt(square / (1 - 0.99**step)) + 1e-8
                    weight -= lr * (mean / (1 - 0.9**step) / size + values["decay"] * weight)
            log_probabilities = _forward(state["weights"], VALID)[2]
        state["epoch"] += 1
        time.sleep(max(0, end - time.monotonic()))
        yield -float(log_probabilities[np.arange(SAMPLES), VALID[:, -1]].mean())
