"""Whether a lower or a higher value of a metric is better."""

import re
from collections.abc import Iterable

from ..experiment.attempt import Heartbeat

Goal = tuple[str, str]
"""A metric, and "min" or "max"."""

_LOWER = {"loss", "error", "err", "ppl", "perplexity", "nll", "ce", "bpb", "bpc"}
_LOWER |= {"mse", "mae", "rmse", "wer", "cer", "fid"}
_HIGHER = {"accuracy", "acc", "score", "reward", "f1", "auc", "precision", "recall", "iou"}
_HIGHER |= {"bleu", "rouge", "psnr", "snr", "sdr"}
_MINOR = ("step", "epoch", "lr", "learning_rate", "duration", "time_")


def goal_of(heartbeat: Heartbeat | None) -> Goal | None:
    """Return what a solver picks its best checkpoint by."""
    match heartbeat and heartbeat.best:
        case {"metric": str(metric), "mode": "min" | "max" as mode}:
            return metric, mode
    return None


def main_step_metrics(names: Iterable[str]) -> list[str]:
    """Return those of an XP's step metrics that a table should show, with the losses first.

    They are those that tell how good it is, or else all but counters and rates.
    """
    names = [name for name in names if re.split(r"[./]", name)[-1] not in _MINOR]
    judged = [name for name in names if mode_of(name)]
    return sorted(judged or names, key=lambda name: "loss" not in name.lower())


def _without_stage(metric: str) -> str:
    return metric.partition(".")[2] or metric


def mode_of(metric: str, goals: Iterable[Goal] = ()) -> str | None:
    """Return "min" or "max": as solvers say of the metric in any stage, or as its name suggests.

    It is None if the solvers disagree, or the name suggests nothing.
    """
    key = _without_stage(metric)
    modes = {mode for goal, mode in goals if _without_stage(goal) == key}
    if modes:
        return modes.pop() if len(modes) == 1 else None
    words = set(re.split(r"[\W_]+", key.lower()))
    if words & _LOWER:
        return "min"
    return "max" if words & _HIGHER else None
