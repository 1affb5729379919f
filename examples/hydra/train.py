"""Fit a polynomial to noisy samples of a sine, by gradient descent.

python train.py lr=0.1 optimizer=momentum
"""

import json
import logging
import math
import random
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

log = logging.getLogger(__name__)

Sample = tuple[list[float], float]


def make_samples(count: int, degree: int, noise: float, rng: random.Random) -> list[Sample]:
    """The powers of random points, each with a noisy value of the sine there."""
    points = [rng.uniform(-1, 1) for _ in range(count)]
    return [
        ([x**power for power in range(degree + 1)], math.sin(3 * x) + rng.gauss(0, noise))
        for x in points
    ]


def error(weights: list[float], sample: Sample) -> float:
    powers, target = sample
    return sum(weight * power for weight, power in zip(weights, powers, strict=True)) - target


def mean_squared_error(weights: list[float], samples: list[Sample]) -> float:
    return sum(error(weights, sample) ** 2 for sample in samples) / len(samples)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    rng = random.Random(cfg.seed)
    train = make_samples(cfg.data.samples, cfg.degree, cfg.data.noise, rng)
    valid = make_samples(cfg.data.samples, cfg.degree, cfg.data.noise, rng)
    lr, momentum = cfg.lr, cfg.optimizer.momentum
    weights = [0.0] * (cfg.degree + 1)
    velocity = [0.0] * (cfg.degree + 1)

    for epoch in range(1, cfg.epochs + 1):
        rng.shuffle(train)
        for sample in train:
            difference = error(weights, sample)
            for index, power in enumerate(sample[0]):
                velocity[index] = momentum * velocity[index] + difference * power
                weights[index] -= lr * velocity[index]
        log.info("Epoch %d: training loss %.4f", epoch, mean_squared_error(weights, train))

    output = Path(HydraConfig.get().runtime.output_dir)
    (output / "weights.json").write_text(json.dumps(weights))
    return mean_squared_error(weights, valid)


if __name__ == "__main__":
    main()
