"""A config tree for benchmarks: 70 files, 300 keys in an XP, groups three deep, interpolations.

    python scripts/bench_tree.py FOLDER

Real Dora can use it as well as orch. Call `register_resolvers()` before composing.
"""

import sys
from pathlib import Path

# The first option of each group is its default.
GROUPS = {
    "model": ["base", "tiny", "small", "large", "huge"],
    "model/encoder": ["transformer", "conformer", "conv", "lstm"],
    "model/encoder/attention": ["full", "local", "linear", "sparse"],
    "model/encoder/norm": ["layer", "rms", "batch"],
    "model/decoder": ["transformer", "conv", "lstm", "linear"],
    "model/decoder/attention": ["causal", "cross", "sliding"],
    "data": ["web", "books", "code", "speech", "music"],
    "data/tokenizer": ["bpe", "unigram", "bytes", "words"],
    "data/augment": ["light", "heavy", "none", "mixed"],
    "data/augment/noise": ["white", "pink", "babble"],
    "optim": ["adamw", "sgd", "lion", "adafactor"],
    "optim/schedule": ["cosine", "linear", "step", "constant"],
    "loss": ["entropy", "focal", "hinge", "mixed"],
    "metrics": ["basic", "full", "fast"],
    "logging": ["plain", "verbose", "quiet"],
    "cluster": ["local", "small", "large", "spot"],
    "preset": ["none", "debug", "long", "ablation", "final"],
}
CHOICES = [
    [],
    ["model=small"],
    ["model=large", "model/encoder/attention=local"],
    ["data=books", "optim=lion"],
]
"""The choices of groups that `overrides` takes in turn."""

_PRIMARY = """\
defaults:
  - _self_
{defaults}

seed: 0
label: null
name: ${{model.kind}}-${{data.kind}}-s${{seed}}
root: ${{oc.env:BENCH_ROOT,/data}}
output: ${{root}}/runs/${{name}}
train:
  epochs: 10
  batch_size: 32
  steps_per_epoch: 1000
  steps: ${{bench_mul:${{.epochs}},${{.steps_per_epoch}}}}
  tokens: ${{bench_mul:${{.batch_size}},${{data.context}}}}
  workers: 4
  tags: [baseline]
slurm:
  gpus: 1
  time: 60
  partition: null
dora:
  dir: outputs
  exclude: [train.workers, logging.*]
"""
_OWN_KEYS = {
    "model": "dim: {size}\ndropout: 0.1\nhidden: ${{bench_mul:${{.dim}},4}}",
    "model/encoder": "dim: ${{model.dim}}\ndropout: ${{model.dropout}}\nlayers: 6",
    "model/encoder/attention": "dim: ${{..dim}}\ndropout: ${{..dropout}}\nheads: 8\n"
    "head_dim: ${{bench_div:${{.dim}},${{.heads}}}}",
    "model/encoder/norm": "dim: ${{..dim}}",
    "model/decoder": "dim: ${{model.encoder.dim}}\nvocabulary: ${{data.tokenizer.size}}",
    "model/decoder/attention": "dim: ${{..dim}}\nwindow: ${{data.context}}",
    "data": "path: ${{root}}/${{.kind}}\ncontext: {size}\nseed: ${{seed}}\n"
    "batch_size: ${{train.batch_size}}",
    "data/tokenizer": "size: 32000\nfile: ${{data.path}}/${{.kind}}.model",
    "data/augment": "seed: ${{data.seed}}",
    "data/augment/noise": "cache: ${{oc.env:BENCH_CACHE,/tmp}}/${{.kind}}",
    "optim": "lr: 0.001\nbetas: [0.9, 0.95]\nweight_decay: 0.01",
    "optim/schedule": "peak: ${{optim.lr}}\nfloor: ${{bench_mul:${{.peak}},0.1}}\n"
    "steps: ${{train.steps}}",
    "logging": "folder: ${{output}}/logs",
}
_PLAIN_KEYS = 14


def register_resolvers() -> None:
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("bench_mul", lambda a, b: a * b, replace=True)
    OmegaConf.register_new_resolver("bench_div", lambda a, b: a // b, replace=True)


def _children(parent: str) -> str:
    below = [group for group in GROUPS if group.rpartition("/")[0] == parent]
    return "\n".join(f"  - {group.rpartition('/')[2]}: {GROUPS[group][0]}" for group in below)


def _option(group: str, number: int) -> str:
    if group == "preset":
        return f"# @package _global_\ntrain:\n  epochs: {10 + number}\n"
    lines = [f"defaults:\n{_children(group)}\n  - _self_"] if _children(group) else []
    lines += [
        f"kind: {GROUPS[group][number]}",
        _OWN_KEYS.get(group, "").format(size=256 * (number + 1)),
    ]
    for index in range(_PLAIN_KEYS):
        n = index + number + len(group)
        values = [n, n / 8, f"text_{n}", str(n % 2 == 0).lower(), "null", [n, n + 1], n]
        lines.append(f"option_{index}: {values[index % 7]}")
    return "\n".join(filter(None, lines)) + "\n"


def write_tree(folder: Path) -> Path:
    """Write the config folder, and return its primary config."""
    for group, options in GROUPS.items():
        (folder / group).mkdir(parents=True, exist_ok=True)
        for number, option in enumerate(options):
            (folder / group / f"{option}.yaml").write_text(_option(group, number))
    (folder / "config.yaml").write_text(_PRIMARY.format(defaults=_children("")))
    return folder / "config.yaml"


def overrides(number: int) -> list[str]:
    """Return the overrides of XP `number`. Each gives another config, through interpolated keys."""
    return [
        *CHOICES[number % len(CHOICES)],
        f"seed={number}",
        f"optim.lr={(number % 97 + 1) / 10_000}",
        f"model.dropout={number % 5 / 10}",
        f"train.batch_size={16 << number % 3}",
        f"train.tags=[sweep,part_{number % 7}]",
    ]


if __name__ == "__main__":
    print(write_tree(Path(sys.argv[1])))
